"""Tables and plots of benchmark results."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from benchmarks.data import get_output_directory


def format_mean(values, confidence_interval: bool = False) -> str:
    """Formats the mean ± the standard deviation, or ± a 95% confidence interval."""
    mean = np.mean(np.asarray(values))
    decimals = 2 if mean > 10 else 3 if mean > 0.1 else 5
    spec = ".2e" if mean < 1e-3 else f".{decimals}f"
    if len(values) == 1:
        return f"{mean:{spec}}"
    margin = np.std(values, ddof=1)
    if confidence_interval:
        margin *= stats.t.ppf(0.975, len(values) - 1) / len(values) ** 0.5
    return f"{mean:{spec}} ± {margin:{spec}}"


def pivot_runs(
    runs: pd.DataFrame, column: str = "test", aggregate=format_mean
) -> pd.DataFrame:
    """Aggregates `column` over seeds, with a row per method and a column per task."""
    table = runs.groupby(["method", "task"])[column].agg(aggregate).unstack()
    return table.loc[runs["method"].unique(), runs["task"].unique()]


def print_table(title: str, table: pd.DataFrame) -> None:
    print(f"\n{title}\n\n{table.to_markdown(disable_numparse=True)}")


def print_learning_rates(runs: pd.DataFrame) -> None:
    table = pivot_runs(runs, "learning_rate", lambda rates: f"{rates.iloc[0]:.2g}")
    print_table("Learning rates", table)


def plot_validation_curves(runs: pd.DataFrame, name: str) -> None:
    """Saves the mean validation curves to `name`.png, with a subplot per task."""
    runs_by_task = runs.groupby("task", sort=False)
    figure = Figure((3 + 4 * len(runs_by_task), 3.6), layout="constrained")
    axes = figure.subplots(1, len(runs_by_task), squeeze=False)[0]
    for ax, (task, task_runs) in zip(axes, runs_by_task, strict=True):
        curves_by_method = task_runs.groupby("method", sort=False)["curve"]
        for index, (method, curves) in enumerate(curves_by_method):
            curve = pd.DataFrame(curves.tolist()).mean()
            ax.plot(curve.index + 1, curve, "-" if index < 10 else "--", label=method)
        metric = task_runs["metric"].iloc[0]
        ax.set(title=task, xlabel="epoch", ylabel=f"held-out {metric}")
        ax.xaxis.get_major_locator().set_params(integer=True)
        ax.grid(alpha=0.3)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(get_output_directory() / f"{name}.png")
