"""The callback that runs GOD's epoch-end rule."""

from typing import Any

from keras_taso._utils import validation
from keras_taso._utils.optimizer_callback import Logs, OptimizerCallback
from keras_taso.god.optimizer import GOD


class GODCallback(OptimizerCallback):
    """Adapts GOD's radii after each epoch, from the training loss.

    It logs `radius_growth`, the mean ratio of the radii to their full size. Its
    index in the list does not matter: checkpoints hold the adapted radii.

    Args:
        optimizer: The only optimizer to serve. By default, every GOD in
            `model.optimizer` or in another attribute of the model.
        monitor: The logged value that `min_error` applies to. It also replaces the
            training loss of a model that logs no `loss`.
        min_error: Stops training once `monitor` is at or under this value.

    Example:

    >>> import keras, numpy as np
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> model.compile(GOD(initial_radius=0.05), "mse")
    >>> x = np.linspace(-1, 1, 256)[:, None]
    >>> stop = GODCallback(min_error=0.01)
    >>> history = model.fit(x, 2 * x, epochs=500, callbacks=[stop], verbose=0)
    >>> history.history["loss"][-1] <= 0.01 and len(history.epoch) < 500
    True
    """

    def __init__(
        self,
        *,
        optimizer: Any = None,
        monitor: str = "loss",
        min_error: float | None = None,
    ) -> None:
        super().__init__(optimizer, monitor)
        if min_error is not None:
            min_error = validation.validate_number("min_error", min_error)
        self.min_error = min_error

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin(logs)
        self._optimizers = [o for o in self._find_optimizers() if isinstance(o, GOD)]
        if not self._optimizers:
            raise self._build_missing_optimizer_error("a `keras_taso.GOD` optimizer")

    def finalize_epoch(self, epoch: int, logs: Logs) -> None:
        loss = logs.get("loss", logs.get(self.monitor))
        if loss is not None:
            for optimizer in self._optimizers:
                optimizer.end_epoch(loss)
        self._log_radius_growth(logs)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        super().on_epoch_end(epoch, logs)
        logs = logs or {}
        if self.min_error is not None or "loss" not in logs:
            self._validate_monitor(logs, epoch + 1 == self.params["epochs"])
        error = logs.get(self.monitor)
        if self.min_error is not None and error is not None and error <= self.min_error:
            self.model.stop_training = True
