"""The base class of `TASOCallback` and `GODCallback`."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import keras

from keras_taso._backend import backend, keras_internals
from keras_taso._utils import validation

Logs = dict[str, Any]
# A validation metric that is missing for this many epochs gives a warning.
MONITOR_TIMEOUT_EPOCHS = 10


class _EpochEndHook(keras.callbacks.Callback):
    """Runs `owner.finalize_epoch` first in the list, before any checkpoint is saved."""

    def __init__(self, owner: OptimizerCallback) -> None:
        super().__init__()
        self.owner = owner

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self.owner.finalize_epoch(epoch, {} if logs is None else logs)


class OptimizerCallback(keras.callbacks.Callback):
    """A callback whose epoch-end updates precede every checkpoint and logger."""

    def __init__(self, optimizer: Any, monitor: str) -> None:
        super().__init__()
        if not isinstance(optimizer, keras.optimizers.Optimizer | None):
            raise validation.build_argument_error(
                "optimizer", optimizer, "a Keras 3 optimizer"
            )
        self.optimizer = optimizer
        self.monitor = validation.validate_string("monitor", monitor)
        self._callbacks: list[keras.callbacks.Callback] = []

    def finalize_epoch(self, epoch: int, logs: Logs) -> None:
        """Runs before all other callbacks, and again at this one's own index.

        The second call sees the logs that callbacks listed earlier have added.
        """
        raise NotImplementedError

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        validation.validate_keras_3_model(self.model)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._epochs_without_monitor: int | None = 0
        self._build_multi_optimizer(
            self.optimizer or getattr(self.model, "optimizer", None)
        )
        callback_list = keras_internals.get_active_callback_list()
        if callback_list is not None:
            self._callbacks = [
                other
                for other in callback_list.callbacks
                if not (isinstance(other, _EpochEndHook) and other.owner is self)
            ]
            # A new list: Keras is iterating over the old one.
            callback_list.callbacks = [_EpochEndHook(self), *self._callbacks]

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self.finalize_epoch(epoch, {} if logs is None else logs)

    def _build_multi_optimizer(self, outer: Any) -> None:
        """A `MultiOptimizer` with a callable has no optimizers until it is built."""
        inner = getattr(outer, "inner_optimizer", outer)
        if getattr(inner, "optimizers", None) == [] and not inner.built:
            if not self.model.built:
                expected = "built, to find the optimizers of its MultiOptimizer"
                raise validation.build_argument_error("model", self.model, expected)
            with backend.enter_strategy_scope(self.model):
                outer.build(self.model.trainable_variables)

    def _find_outer_optimizers(self) -> list[Any]:
        if self.optimizer:
            return [self.optimizer]
        return keras_internals.find_optimizers(self.model)

    def _find_optimizers(self) -> list[Any]:
        """Returns each optimizer once, without Keras's wrappers."""
        groups = map(keras_internals.flatten_optimizers, self._find_outer_optimizers())
        return list(dict.fromkeys(itertools.chain.from_iterable(groups)))

    def _log_radius_growth(self, logs: Logs) -> None:
        found = [
            o for o in self._find_optimizers() if hasattr(type(o), "radius_growth")
        ]
        self._log_values(logs, "radius_growth", found, [o.radius_growth for o in found])

    def _log_values(
        self, logs: Logs, key: str, optimizers: Sequence[Any], values: Sequence[float]
    ) -> None:
        """Logs the first value as `key`, and several by their optimizers' names."""
        if values:
            logs[key] = values[0]
        if self.optimizer or len(optimizers) > 1:
            names = [optimizer.name for optimizer in optimizers]
            for index, (name, value) in enumerate(zip(names, values, strict=True)):
                index_suffix = names[:index].count(name)
                logs[f"{key}_{name}" + f"_{index_suffix}" * bool(index_suffix)] = value

    def _build_missing_optimizer_error(self, expected: str) -> ValueError:
        found = [type(optimizer).__name__ for optimizer in self._find_optimizers()]
        return ValueError(
            f"{type(self).__name__} needs {expected}. Compile the model with one, "
            f"make it a model attribute, or pass `optimizer=`. Found: {found}"
        )

    def _validate_monitor(self, logs: Logs, is_last: bool) -> None:
        has_validation = any(name.startswith("val_") for name in logs)
        if self.monitor in logs:
            self._epochs_without_monitor = None
        elif not self.monitor.startswith("val_") or has_validation:
            validation.validate_choice("monitor", self.monitor, tuple(sorted(logs)))
        elif self._epochs_without_monitor is not None:
            # Not an error: `validation_freq` leaves some epochs without such logs.
            self._epochs_without_monitor += 1
            if is_last or self._epochs_without_monitor == MONITOR_TIMEOUT_EPOCHS:
                self._epochs_without_monitor = None
                warnings.warn(
                    f"{type(self).__name__} has not seen monitor={self.monitor!r}. "
                    'Pass `validation_data` to fit(), or monitor "loss".',
                    stacklevel=2,
                )
