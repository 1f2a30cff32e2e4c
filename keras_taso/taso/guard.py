"""Keeps `fit()` from training past the end of a curve, with or without a callback.

A compiled step runs no Python, and raising from inside one would need a host
callback on every step. So the checks are in a wrapper of `model.train_function`.
`TASOCallback` installs it, or else the schedule does when the step is traced.
"""

import math
from typing import Any

import keras

from keras_taso._backend import backend, keras_internals, train_function
from keras_taso._backend.keras_internals import FitCall
from keras_taso.taso.plan import StepLimit


class GuardedTrainFunction:
    """A model's train function, with step checks. `compile()` discards it."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._function = model, model.train_function
        # The keys of these dictionaries come from `keras_internals.get_step_id`.
        self._optimizers: dict[int, Any] = {}
        self._trace_keys: dict[int, Any] = {}
        self._reset_fit_state()

    @classmethod
    def install(cls, model: keras.Model) -> GuardedTrainFunction:
        if not isinstance(model.train_function, cls):
            vars(model)["train_function"] = cls(model)
        return model.train_function  # type: ignore[no-any-return]

    def _reset_fit_state(self) -> None:
        # Each fit() has a new `History`.
        self._history = getattr(self._model, "history", None)
        self._callback_limits: dict[int, StepLimit | None] = {}
        self._start_steps: dict[int, int] = {}
        self._call_count, self._next_check = 0, 0.0

    def _detect_new_fit(self) -> None:
        if getattr(self._model, "history", None) is not self._history:
            self._reset_fit_state()

    def _retrace(self) -> None:
        train_function.retrace(self._model)
        self._function = self._model.train_function
        vars(self._model)["train_function"] = self

    def set_curve(
        self, optimizer: Any, trace_key: Any, limit: StepLimit | None
    ) -> bool:
        """Sets the limit for this fit(). Returns whether `trace_key` was new."""
        self._detect_new_fit()
        step_id = keras_internals.get_step_id(optimizer)
        self._optimizers[step_id], self._callback_limits[step_id] = optimizer, limit
        self._next_check = 0
        if is_stale := self._trace_keys.get(step_id) != trace_key:
            self._trace_keys[step_id] = trace_key
            self._retrace()
        return bool(is_stale)

    def add_optimizer(self, step_id: int, fit: FitCall) -> None:
        """Starts to guard the model's optimizer that has `step_id`."""
        if step_id in self._optimizers:
            return
        for outer in keras_internals.find_optimizers(self._model):
            for optimizer in keras_internals.flatten_optimizers(outer):
                if keras_internals.get_step_id(optimizer) == step_id:
                    self._optimizers[step_id] = optimizer
                    try:
                        self._check_optimizer(step_id, fit)
                    except ValueError:
                        fit.restore_state()
                        raise

    def __call__(self, *args: Any) -> Any:
        self._detect_new_fit()
        if self._call_count >= self._next_check:
            fit = keras_internals.get_active_fit()
            fit = fit if fit and fit.model is self._model else None
            try:
                counts = [self._check_optimizer(x, fit) for x in self._optimizers]
            except ValueError:
                # Data of unknown length ends with this `StopIteration`, and no step.
                next(iter(args[-1]))
                if fit:
                    fit.restore_state()
                # While a traceback holds the old function, JAX would reuse its trace
                # after the next `compile()`.
                self._retrace()
                raise
            self._next_check = self._call_count + min(counts, default=0)
        self._call_count += 1
        return self._function(*args)

    def _check_optimizer(self, step_id: int, fit: FitCall | None) -> float:
        """Raises if the next step must not run. Returns the calls until a recheck."""
        optimizer = self._optimizers[step_id]
        schedule = keras_internals.get_schedule(optimizer)
        if not hasattr(schedule, "get_step_limit"):
            return math.inf
        if fit is None:
            if not schedule.has_callback:
                schedule.validate_run_state()
            return 0
        if step_id in self._callback_limits:
            limit = self._callback_limits[step_id]
        else:
            schedule.validate_run_state()
            limit = schedule.get_step_limit(schedule.plan)
        if limit is None:
            return math.inf
        step = fit.get_batch_count(optimizer)
        elapsed_steps = step - self._start_steps.setdefault(step_id, step)
        # A backup from mid-epoch replays that epoch, so the curve ends before fit().
        is_replay = fit.is_resumed and fit.epochs * fit.steps <= limit.max_step
        stops_training = limit.stops_training or is_replay
        last_step = step if stops_training else step + _count_further_steps(fit)
        if (step >= limit.end and not elapsed_steps) or (
            last_step >= limit.max_step and not stops_training
        ):
            raise _build_overrun_error(optimizer, limit, step, last_step)
        steps_per_call = max(
            elapsed_steps / max(self._call_count, 1), self._model.steps_per_execution
        )
        remaining_calls = (limit.max_step - step) / steps_per_call
        if stops_training and remaining_calls <= 1:
            self._model.stop_training = True
        # Reading the step waits for the device, so do it O(log n) times.
        return float(min(remaining_calls // 2, self._call_count))


@backend.run_at_trace_time
def guard_update(step_id: int) -> bool:
    """Guards the optimizer with `step_id` if `fit()` is updating it.

    Returns whether the caller is another kind of update, such as a custom loop's.
    """
    if fit := keras_internals.get_active_fit():
        GuardedTrainFunction.install(fit.model).add_optimizer(step_id, fit)
    return fit is None and keras_internals.is_applying_gradients()


def _count_further_steps(fit: FitCall) -> int:
    """Returns the steps that are certain to follow the next one."""
    has_custom_step = keras_internals.has_custom_train_step(fit.model)
    if has_custom_step or any(map(_may_stop_training, fit.callbacks)):
        return 0
    return max(fit.remaining_batches - 1, 0)


def _may_stop_training(callback: keras.callbacks.Callback) -> bool:
    stopping_classes = keras.callbacks.EarlyStopping, keras.callbacks.LambdaCallback
    return (
        isinstance(callback, stopping_classes)
        or getattr(callback, "min_error", None) is not None
        or not type(callback).__module__.startswith(("keras.", "keras_taso."))
    )


def _build_overrun_error(
    optimizer: Any, limit: StepLimit, step: int, last_step: int
) -> ValueError:
    schedule = keras_internals.get_schedule(optimizer)
    remedy = "Pass `callbacks=[keras_taso.TASOCallback()]` to fit() for a new curve."
    if schedule.total_steps or schedule.epochs or schedule.has_callback:
        remedy = (
            "Give TASO a budget that covers every fit(), or lower fit()'s `epochs`. "
            "For a new curve, compile with a new optimizer, and do so after any "
            "`load_weights`, which also restores the optimizer's step."
        )
    return ValueError(
        f"TASO's curve ends at step {limit.end:.0f}, and this fit() would take "
        f"optimizer {optimizer.name!r} from step {step} to {last_step + 1} or more, at "
        f"a learning rate near 0. {remedy} Received: total_steps="
        f"{schedule.total_steps}, epochs={schedule.epochs}, "
        f"steps_per_epoch={schedule.steps_per_epoch}"
    )
