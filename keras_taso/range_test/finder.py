"""The learning rate range test."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_taso._backend import keras_internals
from keras_taso._utils import validation
from keras_taso._utils.plotting import get_labeled_axes
from keras_taso.range_test import trial
from keras_taso.range_test.suggestion import (
    StopReason,
    has_diverged,
    smooth_losses,
    suggest_rate,
)


@dataclass(frozen=True)
class RangeTest:
    """The result of `find_learning_rate`.

    Attributes:
        suggestion: An initial rate for TASO.
        rates: The rate of each step taken.
        losses: The training loss of each step's batch, before that step.
    """

    suggestion: float
    rates: np.ndarray = field(repr=False)
    losses: np.ndarray = field(repr=False)

    def plot(self, ax: Any = None) -> Any:
        """Draws the loss over the rate, and returns the matplotlib axes."""
        ax = get_labeled_axes(ax, xlabel="learning rate", ylabel="loss", xscale="log")
        smoothed = smooth_losses(self.losses)
        ax.plot(self.rates, self.losses, color="C0", alpha=0.25, label="batch")
        ax.plot(self.rates, smoothed, color="C0", label="smoothed")
        label = f"suggestion: {self.suggestion:.2g}"
        ax.axvline(self.suggestion, color="C1", linestyle="--", label=label)
        # Excludes the divergence, which would dominate the y axis.
        span = smoothed[0] - smoothed.min()
        if span > 0:
            ax.set_ylim(smoothed.min() - 0.15 * span, smoothed[0] + 0.4 * span)
        ax.legend()
        return ax


def find_learning_rate(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    batch_size: int | None = None,
    min_rate: float = 1e-7,
    max_rate: float = 10.0,
    steps: int = 300,
    verbose: int | str = "auto",
) -> RangeTest:
    """Trains at an increasing rate until the loss diverges, and suggests a rate.

    It uses a fresh copy of the compiled model's optimizer, and leaves the model
    and its optimizer as they were, even when interrupted. The rates of a
    `MultiOptimizer` keep their ratios, and the result is for the largest.

    Args:
        model: A compiled model.
        x: Training data, as for `fit()`. Short data is repeated, but a
            generator ends the test when it ends.
        y: Targets, as for `fit()`.
        batch_size: As for `fit()`. Use the one that you will train with.
        min_rate: The rate of the first step.
        max_rate: The rate of the last step, unless the loss diverges first.
        steps: The maximum number of updates, each several batches with accumulation.
        verbose: 0 hides the progress bar.

    Example:

    >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
    >>> model.compile("sgd", "mse")
    >>> x = np.random.default_rng(0).normal(size=(4096, 8))
    >>> result = find_learning_rate(model, x, x.sum(axis=1), verbose=0)
    >>> 0.01 < result.suggestion < 1
    True

    Reference: Smith, "Cyclical Learning Rates for Training Neural Networks",
    arXiv:1506.01186.
    """
    validation.validate_keras_3_model(model)
    if getattr(model, "optimizer", None) is None:
        raise validation.build_argument_error(
            "model", model, "compiled with an optimizer"
        )
    names = [optimizer.name for optimizer in keras_internals.find_optimizers(model)]
    if len(names) > 1 and keras_internals.has_custom_train_step(model):
        # The test could neither set the others' rates nor restore their state.
        expected = f"a model that holds only `model.optimizer`, not {names}"
        raise validation.build_argument_error("model", model, expected)
    min_rate = validation.validate_positive("min_rate", min_rate)
    max_rate = validation.validate_number(
        "max_rate", max_rate, f"above min_rate={min_rate:g}", lambda x: x > min_rate
    )
    steps = validation.validate_integer("steps", steps, minimum=20)
    if batch_size is not None:
        batch_size = validation.validate_integer("batch_size", batch_size)
    validation.validate_choice("verbose", verbose, ("auto", 0, 1, 2))

    # A model can be marked as built while a layer has no weights yet.
    if keras_internals.has_unbuilt_layer(model):
        model.evaluate(x, y, batch_size=batch_size, steps=1, verbose=0)
    growth = (max_rate / min_rate) ** (1 / (steps - 1))
    with trial.trial_scope(model, min_rate, growth) as optimizers:
        recorder = _LossRecorder(
            optimizers[0], steps, 1 if verbose == "auto" else int(verbose)
        )
        # Keras would repeat the first batches of a generator that has ended.
        epochs = 1 if isinstance(x, Iterator) else steps * recorder.batches_per_step
        with warnings.catch_warnings():
            # Both concern fit() arguments that the caller cannot set.
            warnings.filterwarnings("ignore", "GOD trained without|`shuffle=True` was")
            model.fit(x, y, batch_size, epochs, verbose=0, callbacks=[recorder])
    rates = min_rate * growth ** np.array(recorder.steps)
    losses = np.array(recorder.losses)
    is_sgd = all(isinstance(o, keras.optimizers.SGD) for o in optimizers)
    suggestion = suggest_rate(rates, losses, is_sgd, recorder.stop_reason)
    return RangeTest(suggestion, rates, losses)


class _LossRecorder(keras.callbacks.Callback):
    """Records the loss of each update, and stops training when the test ends."""

    def __init__(self, optimizer: Any, max_steps: int, verbose: int) -> None:
        super().__init__()
        self._optimizer, self._max_steps = optimizer, max_steps
        self._progress_bar = keras.utils.Progbar(
            max_steps, verbose=verbose, stateful_metrics=["loss"]
        )
        self.batches_per_step: int = optimizer.gradient_accumulation_steps or 1
        self.losses: list[float] = []
        self.steps: list[int] = []
        self.stop_reason: StopReason = "data"
        self._batch_losses: list[float] = []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._has_data = False

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Keras logs a running mean.
        self.model.reset_metrics()
        # A step that loss scaling skips does not advance the rate.
        self._batch_count = keras_internals.get_batch_count(self._optimizer)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._has_data = True
        self._batch_losses.append(float(ops.convert_to_numpy(logs["loss"])))
        if len(self._batch_losses) < self.batches_per_step:
            return
        loss, self._batch_losses = float(np.mean(self._batch_losses)), []
        if math.isfinite(loss):
            self.losses.append(loss)
            self.steps.append(self._batch_count // self.batches_per_step)
        if not math.isfinite(loss) or has_diverged(self.losses):
            self.stop_reason = "divergence"
        elif len(self.losses) >= self._max_steps:
            self.stop_reason = "max_rate"
        self.model.stop_training = is_done = self.stop_reason != "data"
        self._progress_bar.update(len(self.losses), [("loss", loss)], finalize=is_done)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self._has_data:
            self.model.stop_training = True
