"""The callback that makes TASO aware of the training run."""

import datetime
import math
import warnings
from time import monotonic
from typing import Any

import keras

from keras_taso._backend import backend, keras_internals
from keras_taso._backend.keras_internals import get_schedule
from keras_taso._utils import validation
from keras_taso._utils.optimizer_callback import Logs, OptimizerCallback
from keras_taso.taso import ownership
from keras_taso.taso.guard import GuardedTrainFunction
from keras_taso.taso.planner import Planner
from keras_taso.taso.schedule import TASO
from keras_taso.taso.time_limit import RunTimer

_RATE_SETTING_CALLBACKS = (
    keras.callbacks.ReduceLROnPlateau,
    keras.callbacks.LearningRateScheduler,
)


class TASOCallback(OptimizerCallback):
    """Fits TASO's curve to `fit()`, and logs `learning_rate`.

    It fills in whichever of `epochs` and `steps_per_epoch` the schedule lacks.
    With `epochs` inferred, each `fit()` has a curve of its own; with `epochs`
    given, the curve spans several calls. `initial_epoch` sets the start in both.
    For a GOD optimizer, it also logs `radius_growth`.

    Args:
        optimizer: The only optimizer to serve. By default, every one with a TASO
            in `model.optimizer` or in another attribute of the model.
        monitor: The logged value that `patience` applies to.
        mode: `"min"`, `"max"` or `"auto"`: the direction of improvement.
        patience: After this many epochs without improvement, the rest of the
            curve is compressed into `descent_epochs`, and training then stops.
            `fit()`'s `epochs` is then only a cap, and does not lengthen the warmup.
        min_delta: The minimum change that counts as an improvement.
        descent_epochs: The length of that descent. By default, `patience`.
        time_limit: Seconds or a `timedelta`. The curve is sized from the
            measured step time, so that `fit()` ends annealed and in time, even in
            mid-epoch or on infinite data.

    Example:

    >>> import numpy as np
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> model.compile(keras.optimizers.SGD(TASO(0.1)), "mse")
    >>> x = np.linspace(-1, 1, 64)[:, None]
    >>> history = model.fit(x, x, epochs=4, callbacks=[TASOCallback()], verbose=0)
    >>> [round(rate, 3) for rate in history.history["learning_rate"]]
    [0.105, 0.104, 0.027, 0.005]
    """

    def __init__(
        self,
        *,
        optimizer: Any = None,
        monitor: str = "val_loss",
        mode: str = "auto",
        patience: int | None = None,
        min_delta: float = 0.0,
        descent_epochs: int | None = None,
        time_limit: float | datetime.timedelta | None = None,
    ) -> None:
        super().__init__(optimizer, monitor)
        self.mode = validation.validate_choice("mode", mode, ("auto", "min", "max"))
        self.min_delta = validation.validate_non_negative("min_delta", min_delta)
        self.patience = self.descent_epochs = self.time_limit = None
        if patience is not None:
            self.patience = validation.validate_integer("patience", patience)
            descent = patience if descent_epochs is None else descent_epochs
            self.descent_epochs = validation.validate_integer("descent_epochs", descent)
        elif descent_epochs is not None:
            raise validation.build_argument_error(
                "descent_epochs", descent_epochs, "omitted unless `patience` is set"
            )
        if isinstance(time_limit, datetime.timedelta):
            time_limit = time_limit.total_seconds()
        if time_limit is not None:
            self.time_limit = validation.validate_positive("time_limit", time_limit)
        self._timer: RunTimer | None = None
        self._creation_time = monotonic()
        self._planners: dict[int, Planner] = {}

    @property
    def async_safe(self) -> bool:
        """Batch hooks may run asynchronously, unless they enforce `time_limit`."""
        return self.time_limit is None

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if self.time_limit:
            self._timer = RunTimer(self.time_limit, self._creation_time)
        super().on_train_begin(logs)
        # `self.model` would synchronize JAX's state on every access.
        self._trainer = self.model
        self._optimizers = [
            o for o in self._find_optimizers() if isinstance(get_schedule(o), TASO)
        ]
        self._validate_run()
        self._planners = {}
        self._last_monitored_epoch = self._last_finalized_epoch = -1
        self._timed_out = self._validation_truncated = False
        # Only a custom `train_step` can apply an optimizer several times.
        self._counts_updates = keras_internals.has_custom_train_step(self.model)

    def _validate_run(self) -> None:
        if not self._optimizers:
            raise self._build_missing_optimizer_error("an optimizer with a `TASO`")
        compiled = keras_internals.flatten_optimizers(self.model.optimizer)
        is_scheduled = any(optimizer in self._optimizers for optimizer in compiled)
        for other in self._callbacks:
            if isinstance(other, _RATE_SETTING_CALLBACKS) and is_scheduled:
                raise ValueError(
                    f"{type(other).__name__} cannot set a rate that TASO schedules. "
                    "Remove it; `TASOCallback(patience=...)` descends on a plateau."
                )
        if self.patience and self.params["epochs"] == 1:
            raise ValueError(
                "`patience` acts between epochs, and fit()'s `epochs` is its cap. "
                "Pass a larger value. Received: epochs=1"
            )
        with backend.enter_strategy_scope(self.model):
            if self.time_limit and backend.is_multiprocess():
                expected = "omitted with several workers, whose clocks differ"
                raise validation.build_argument_error(
                    "time_limit", self.time_limit, expected
                )

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch, self._batch_count = epoch, 0
        if not self._planners:
            # `initial_epoch` and a restored backup are not available earlier.
            self._planners = {id(o): self._get_planner(o) for o in self._optimizers}
            self._publish_plans()
        if self._timer:
            self._timer.record_epoch_begin()

    def _get_planner(self, optimizer: Any) -> Planner:
        """Callbacks that share an optimizer share its planner."""
        callbacks = [self, *(x for x in self._callbacks if isinstance(x, TASOCallback))]
        for other in callbacks:
            if id(optimizer) in other._planners:
                return other._planners[id(optimizer)]
        wrappers = [
            x for x in self._find_outer_optimizers() if hasattr(x, "inner_optimizer")
        ]
        min_epochs = [
            1 + x.patience + x.descent_epochs
            for x in callbacks
            if x.patience and x.descent_epochs and optimizer in x._optimizers
        ]
        return Planner(
            ownership.acquire_schedule(optimizer),
            step=keras_internals.get_batch_count(optimizer),
            epoch=self._epoch,
            epochs=self.params["epochs"],
            steps=self.params.get("steps"),
            steps_per_execution=self.model.steps_per_execution,
            skips_steps=any(
                optimizer in keras_internals.flatten_optimizers(x) for x in wrappers
            ),
            has_time_limit=any(other.time_limit for other in callbacks),
            min_epochs=min(min_epochs, default=None),
        )

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        if self._counts_updates and batch:
            self._counts_updates = False
            for optimizer, step in zip(
                self._optimizers, self._read_steps(), strict=True
            ):
                self._planners[id(optimizer)].measure_steps_per_batch(step, batch)
            self._publish_plans()

    def _read_steps(self) -> list[int]:
        _ = self.model  # On JAX, this synchronizes the variables.
        return [keras_internals.get_batch_count(o) for o in self._optimizers]

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        count = batch + 1 - self._batch_count
        self._batch_count += max(count, 0)
        if self._timer:
            self._timer.record_execution(count)
            self._enforce_time_limit(self._timer)

    def _enforce_time_limit(self, timer: RunTimer) -> None:
        planners = self._planners.values()
        first = next(iter(planners))
        length = first.epoch_length and first.epoch_length // first.steps_per_batch
        cursor = self._epoch, self._batch_count, length
        if timer.is_out_of_time(*cursor):
            self._trainer.stop_training = self._timed_out = True
        elif timer.is_forecast_due():
            forecast = timer.get_forecast(*cursor)
            changes = [p.fit_to_deadline(self._batch_count, forecast) for p in planners]
            if any(changes):
                timer.record_replan()
                self._publish_plans()

    def on_test_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if self._timer and self._planners and self._timer.should_stop_validation():
            self._trainer.stop_evaluating = self._validation_truncated = True

    def finalize_epoch(self, epoch: int, logs: Logs) -> None:
        if epoch > self._last_finalized_epoch:
            self._last_finalized_epoch, self._counts_updates = epoch, False
            is_complete = not self.model.stop_training
            for optimizer, step in zip(
                self._optimizers, self._read_steps(), strict=True
            ):
                planner = self._planners[id(optimizer)]
                planner.end_epoch(epoch, step, self._batch_count, is_complete)
        if self.monitor in logs and epoch > self._last_monitored_epoch:
            self._last_monitored_epoch = epoch
            self._update_plateaus(float(logs[self.monitor]))
        self._publish_plans()
        rates = [planner.rate for planner in self._planners.values()]
        self._log_values(logs, "learning_rate", self._optimizers, rates)
        self._log_radius_growth(logs)
        if all(planner.should_stop for planner in self._planners.values()):
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        super().on_epoch_end(epoch, logs)
        is_last = epoch + 1 == self.params["epochs"]
        if self.patience:
            self._validate_monitor(logs or {}, is_last)
        if self._timer:
            self._timer.record_epoch_end(epoch)
            if not is_last and self._timer.is_out_of_time(epoch + 1, 0, None):
                self.model.stop_training = self._timed_out = True

    def on_train_end(self, logs: Logs | None = None) -> None:
        planners, self._planners = self._planners.values(), {}
        for optimizer in self._optimizers:
            ownership.release_schedule(optimizer, has_ended=self._timed_out)
        if self._validation_truncated:
            warnings.warn(
                f"time_limit={self.time_limit:g} seconds truncated the last "
                "validation, so its logs cover part of the data. Call `evaluate`.",
                stacklevel=2,
            )
        if self._timed_out and not all(planner.is_annealed for planner in planners):
            warnings.warn(
                f"time_limit={self.time_limit:g} seconds was too short: training "
                "stopped before the rate had descended. Increase `time_limit`.",
                stacklevel=2,
            )
        elif self.time_limit and any(
            p.plan.end == math.inf or (p.plan.is_resized and not p.is_annealed)
            for p in planners
        ):
            warnings.warn(
                "Training ended before `time_limit`, and before the rate had "
                "descended. If the data ran out, repeat it or give its length.",
                stacklevel=2,
            )

    def _update_plateaus(self, value: float) -> None:
        if not (self.patience and self.descent_epochs):
            return
        score = -value if self._is_monitor_maximized() else value
        for planner in self._planners.values():
            planner.update_plateau_state(
                self.monitor, score, self.min_delta, self.patience, self.descent_epochs
            )

    def _is_monitor_maximized(self) -> bool:
        if self.mode != "auto" or self.monitor.endswith("loss"):
            return self.mode == "max"
        is_maximized = keras_internals.is_metric_maximized(
            self.model, self.monitor.removeprefix("val_")
        )
        if is_maximized is None:
            expected = f'"min" or "max" for monitor={self.monitor!r}'
            raise validation.build_argument_error("mode", self.mode, expected)
        return is_maximized

    def _publish_plans(self) -> None:
        """Writes each plan to its schedule, and retraces if a curve changed."""
        function = GuardedTrainFunction.install(self.model)
        for optimizer in self._optimizers:
            planner = self._planners[id(optimizer)]
            trace_key = ownership.publish_state(optimizer, planner.run_state)
            if (
                function.set_curve(optimizer, trace_key, planner.step_limit)
                and self._timer
            ):
                self._timer.expect_compilation()
