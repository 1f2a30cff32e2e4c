"""Computes an initial learning rate from the losses of a range test.

The rate of minimum loss is noisy. The lowest and highest rates at which the loss has
made half of its total decrease are stable, so the suggestion is derived from their
geometric mean.
"""

import warnings
from collections.abc import Sequence
from typing import Literal

import numpy as np

StopReason = Literal["divergence", "max_rate", "data"]

WINDOW_SIZE = 15
# Fitted on five tasks: TASO's best rate is this factor, times the geometric mean,
# times the square root of the clipped signal-to-noise ratio (SNR) of the decrease.
SGD_FACTOR, ADAPTIVE_FACTOR = 1.0, 0.2
REFERENCE_SNR, MAX_RELATIVE_SNR = 4.5, 25
# Divides the highest rate: the loss diverges some steps after a rate is unstable.
DIVERGENCE_MARGIN = 8
# Multiplies the lowest rate, for a lower bound. A pretrained model's interval is so
# narrow that `ADAPTIVE_FACTOR` would give a rate below it.
LOWER_BOUND_FACTOR = 2
# The assumed ratio of the highest to the lowest rate, if the loss never decreases.
DEFAULT_RATE_RATIO = 1000
_REMEDIES = {
    "max_rate": "Raise `max_rate`",
    "data": "The data ended first, so give more batches or lower `steps`",
}


def smooth_losses(losses: np.ndarray) -> np.ndarray:
    """Returns a centered moving median, which has no lag and ignores spikes."""
    padded = np.pad(losses, WINDOW_SIZE // 2, mode="reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, WINDOW_SIZE)
    return np.asarray(np.median(windows, axis=1))


def has_diverged(losses: Sequence[float]) -> bool:
    """Whether the last five losses are all far above the initial ones."""
    if len(losses) < 2 * WINDOW_SIZE:
        return False
    start = losses[:WINDOW_SIZE]
    # Uses only differences, so it is invariant to a constant added to the loss.
    return min(losses[-5:]) > max(start) + 3 * (max(start) - min(losses))


def suggest_rate(
    rates: np.ndarray, losses: np.ndarray, is_sgd: bool, stop_reason: StopReason
) -> float:
    """`is_sgd` is False for optimizers that rescale the gradient, such as Adam."""
    if len(losses) < WINDOW_SIZE:
        raise ValueError(
            f"The data ended after {len(losses)} steps. Give more batches."
            if stop_reason == "data"
            else f"The loss was not finite after {len(losses)} steps. Check the data, "
            "or lower `min_rate`."
        )
    smoothed = smooth_losses(losses)
    start, noise = np.median(losses[:WINDOW_SIZE]), np.std(losses[:WINDOW_SIZE])
    decrease = start - smoothed.min()
    is_stable = stop_reason != "divergence"
    if decrease > 2 * noise:
        low_rate, high_rate = rates[smoothed < start - decrease / 2][[0, -1]]
        if high_rate == rates[-1] and losses[-1] < start and is_stable:
            _warn_unreliable(f"never increased again. {_REMEDIES[stop_reason]}")
    else:
        high_rate = rates[smoothed <= start + 2 * noise][-1]
        low_rate = high_rate / DEFAULT_RATE_RATIO
        if is_stable and high_rate == rates[-1]:
            _warn_unreliable(f"never changed. {_REMEDIES[stop_reason]}")
        elif low_rate < rates[0]:
            _warn_unreliable("increased almost immediately. Lower `min_rate`")
        else:
            _warn_unreliable(
                "increased without first decreasing, as for a trained model. "
                "Larger batches may show a decrease"
            )
    best_index = int(smoothed.argmin())
    best_losses = losses[max(best_index - WINDOW_SIZE, 0) : best_index + WINDOW_SIZE]
    best_noise = max(np.median(np.abs(np.diff(best_losses))), np.finfo(float).eps)
    snr = np.clip(decrease / best_noise / REFERENCE_SNR, 1, MAX_RELATIVE_SNR)
    factor = SGD_FACTOR if is_sgd else ADAPTIVE_FACTOR
    mean_rate = np.sqrt(low_rate * high_rate)
    rate = min(factor * mean_rate * np.sqrt(snr), high_rate / DIVERGENCE_MARGIN)
    lower_bound = 0.0 if is_sgd else min(LOWER_BOUND_FACTOR * low_rate, mean_rate)
    return float(max(rate, lower_bound))


def _warn_unreliable(reason: str) -> None:
    warnings.warn(f"The suggestion is a rough guess: the loss {reason}.", stacklevel=4)
