"""Access to matplotlib, which is optional."""

from typing import Any


def get_labeled_axes(ax: Any, **labels: str) -> Any:
    """Returns `ax`, or the axes of a new figure, with `labels` set on it."""
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError(
                "Plots need matplotlib: install the extra `keras_taso[plot]`, or "
                "run `pip install matplotlib`."
            ) from error
        _, ax = pyplot.subplots(layout="constrained")
    ax.set(**labels)
    ax.grid(alpha=0.3)
    return ax
