"""The base class that connects GOD to the private hooks of Keras's optimizer."""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_taso._backend import Tensor, Variable, backend
from keras_taso._backend.keras_internals import flatten_optimizers
from keras_taso._backend.rounding import HALF_DTYPES

# Discards a wrapper's copy of a value. Keras then loads the inner optimizer's own copy.
_PLACEHOLDER = SimpleNamespace(assign=lambda _: None)


def _is_half(x: Tensor | None) -> bool:
    return x is not None and keras.backend.standardize_dtype(x.dtype) in HALF_DTYPES


def _read_loss_scale(wrapper: Any, store: Any) -> list[np.ndarray]:
    """Returns a saved `LossScaleOptimizer`'s step counter and scale, if it is one.

    Once built, it saves `iteration`, a learning rate of 0, those two, and then its
    inner optimizer's `iteration`.
    """
    if not isinstance(wrapper, keras.optimizers.LossScaleOptimizer):
        return []
    saved = [np.array(store[str(i)]) for i in range(min(len(store.keys()), 5))]
    is_match = [x.shape for x in saved] == [()] * 5 and saved[1] == 0 and saved[3] >= 1
    return saved[2:4] if is_match else []


def _assign_loss_scale(wrapper: Any, counter: np.ndarray, scale: np.ndarray) -> None:
    if hasattr(wrapper, "dynamic_scale"):
        wrapper.step_counter.assign(counter)
        wrapper.dynamic_scale.assign(scale)


class _StepHistory:
    """Detects, without reading it, whether only steps have assigned a counter."""

    def __init__(self) -> None:
        self._next_version: tuple[int, int] | None = None

    def record_step(self, counter: Variable, increment_count: int) -> bool:
        version = backend.get_version(counter)
        if version is None:
            return False
        is_continued = version == self._next_version
        self._next_version = version[0], version[1] + increment_count
        return is_continued


class WholeStepOptimizer(keras.optimizers.Optimizer):
    """An optimizer that receives all of a step's gradients, and applies its decay."""

    def __init__(self, *, update_in_backward: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.update_in_backward = update_in_backward
        self._gradient_release: Any = None
        self._is_wrapped = False
        self._step_history = _StepHistory()
        self._restore_loss_scale: Callable[[], None] | None = None
        names = "global_clipnorm", "gradient_accumulation_steps", "loss_scale_factor"
        for name in names:
            if kwargs.get(name) is not None:
                self._reject_gradient_release(f"{name}={kwargs[name]!r}")

    def _apply_step(
        self,
        gradients: dict[int, Tensor],
        learning_rate: Tensor,
        step: Any = None,
        finalize: bool = True,
    ) -> Any:
        """Applies gradients by variable index.

        With `update_in_backward` a step takes several calls. Each passes the last
        one's result as `step`, and only the final call sets `finalize`.
        """
        raise NotImplementedError

    def _update_averages(self, averages: list[Variable | None], count: Tensor) -> None:
        """Updates `use_ema`'s averages after `count` batches, if any has 16 bits."""
        raise NotImplementedError

    def _count_saved_variables(self) -> list[int]:
        """Returns the variable count of each format that this optimizer loads."""
        raise NotImplementedError

    def _update_model_variables_moving_average(self, variables: list[Variable]) -> None:
        if not any(map(_is_half, variables)):
            super()._update_model_variables_moving_average(variables)
        elif self.use_ema:
            with backend.disable_gradients():
                count = backend.read(self._iterations)
                self._update_averages(self._model_variables_moving_average, count)

    def add_variable(self, *args: Any, **kwargs: Any) -> Variable:
        # A 16-bit sum would drop every gradient under its resolution.
        is_accumulator = str(kwargs.get("name")).endswith("_gradient_accumulator")
        if (
            is_accumulator
            and keras.backend.standardize_dtype(kwargs["dtype"]) in HALF_DTYPES
        ):
            kwargs["dtype"] = "float32"
        return super().add_variable(*args, **kwargs)

    def build(self, variables: Sequence[Variable]) -> None:
        super().build(variables)
        if self._restore_loss_scale:
            with backend.enter_init_scope(self):
                self._restore_loss_scale()
            self._restore_loss_scale = None

    @property
    def variables(self) -> list[Variable]:
        """Also keeps a wrapping optimizer's own state while that loads a file.

        A wrapper counts these variables among its own, and drops its state if the
        total differs from the file's: before `build`, and for an older format.
        """
        variables: list[Variable] = super().variables
        frame = inspect.currentframe() if self._is_wrapped else None
        code = keras.optimizers.Optimizer.load_own_variables.__code__
        while frame is not None and frame.f_code is not code:
            frame = frame.f_back
        if frame is None:
            return variables
        wrapper, store = frame.f_locals["self"], frame.f_locals["store"]
        if saved := _read_loss_scale(wrapper, store):
            restore = functools.partial(_assign_loss_scale, wrapper, *saved)
            if wrapper.built:
                restore()
            else:
                wrapper.initial_scale, self._restore_loss_scale = (
                    float(saved[1]),
                    restore,
                )
            if wrapper.inner_optimizer is self:
                return [_PLACEHOLDER] * (len(store.keys()) - len(wrapper._variables))
        inner = getattr(wrapper, "inner_optimizer", wrapper)
        members = {wrapper, inner, *flatten_optimizers(wrapper)}
        built = [x for x in members if isinstance(x, WholeStepOptimizer) and x.built]
        if self in built:
            remainder = len(store.keys()) - sum(
                len(x._variables) for x in members - {*built}
            )
            all_counts = (x._count_saved_variables() for x in (self, *built))
            for count, *counts in zip(*all_counts, strict=True):
                if sum(counts) == remainder:
                    return [_PLACEHOLDER] * count
        return variables

    def _get_model_variables(self) -> list[Variable]:
        return list(self._trainable_variables)

    def _record_step(self) -> bool:
        """Returns whether this step is known to follow the previous call's step."""
        increment_count = self.gradient_accumulation_steps or 1
        return self._step_history.record_step(self._iterations, increment_count)

    def _has_schedule(self) -> bool:
        return not isinstance(self._learning_rate, keras.Variable)

    def _get_index(self, variable: Variable) -> int:
        self._check_variables_are_known([variable])
        return int(self._get_variable_index(variable))

    def _has_weight_decay(self, variable: Variable) -> bool:
        return bool(self._use_weight_decay(variable))

    def _add_slot(self, name: str, variable: Variable, dtype: str) -> Variable:
        """Adds a variable with the shape and sharding of `variable`."""
        layout = getattr(variable, "_layout", None)
        return self.add_variable(variable.shape, dtype=dtype, layout=layout, name=name)

    def _remove_variables(self, start: int) -> None:
        for variable in self._variables[start:]:
            self._untrack_variable(variable)

    def __setattr__(self, name: str, value: Any) -> None:
        # This assignment is the only signal that Keras's wrapping optimizers give.
        if name == "loss_scale_factor" and hasattr(self, "_is_wrapped"):
            self._is_wrapped = True
            self._reject_gradient_release(
                "a MultiOptimizer, or loss scaling (LossScaleOptimizer, which "
                "mixed_float16 adds; mixed_bfloat16 needs none)"
            )
        super().__setattr__(name, value)

    def _reject_gradient_release(self, cause: str) -> None:
        if self.update_in_backward and backend.gradient_release_class:
            raise ValueError(
                f"`update_in_backward=True` cannot be used with {cause}, which needs "
                "all the gradients at once. Remove one of the two."
            )

    def scale_loss(self, loss: Tensor) -> Tensor:
        """Also marks the optimizer's own backward pass, which Keras runs next."""
        loss, release_class = super().scale_loss(loss), backend.gradient_release_class
        if not (self.update_in_backward and release_class) or backend.is_compiling():
            return loss
        if backend.is_multiprocess():
            self._reject_gradient_release("several workers")
        previous = self._close_gradient_release()
        if previous and previous.is_complete and previous.updated:
            self._reject_gradient_release("several backward passes for one `apply`")
        if not (self.built and getattr(loss, "requires_grad", False)):
            return loss
        variables = self._trainable_variables
        self._gradient_release = release_class(loss, variables, self._apply_released)
        return self._gradient_release.loss

    def _apply_released(self, gradients: dict[int, Tensor], step: Any) -> Any:
        clipped = self._clip_gradients(
            list(map(backend.convert_to_dense, gradients.values()))
        )
        rate = None if step else ops.cast(self.learning_rate, "float32")
        gradients = dict(zip(gradients, clipped, strict=True))
        return self._apply_step(gradients, rate, step, finalize=False)

    def _close_gradient_release(self) -> Any:
        release = self._gradient_release
        if release:
            release.close()
            self._gradient_release = None
        return release

    def apply(self, grads: Sequence[Tensor], trainable_variables: Any = None) -> None:
        # Repeated sparse indices must be summed before Keras clips them.
        is_clipped = self.clipnorm or self.clipvalue or self.global_clipnorm
        allow_sparse = not (is_clipped or self.gradient_accumulation_steps)
        grads = [
            gradient
            if gradient is None or (allow_sparse and backend.has_sparse_rows(gradient))
            else backend.convert_to_dense(gradient)
            for gradient in grads
        ]
        if self.gradient_accumulation_steps:
            grads = [ops.cast(x, "float32") if _is_half(x) else x for x in grads]
        try:
            if self._gradient_release:
                variables = trainable_variables or self._trainable_variables
                grads = self._insert_placeholders(grads, variables)
            super().apply(grads, trainable_variables)
        finally:
            self._close_gradient_release()

    def _insert_placeholders(self, grads: list[Tensor], variables: Any) -> list[Tensor]:
        """Replaces released gradients, so that Keras still applies constraints."""
        placeholder = ops.zeros(())
        for position, variable in enumerate(variables):
            if self._get_index(variable) in self._gradient_release.updated:
                if grads[position] is not None:
                    cause = "several backward passes for one `apply`"
                    self._reject_gradient_release(cause)
                grads[position] = placeholder
        return grads

    def _apply_weight_decay(self, variables: Sequence[Variable]) -> None:
        """Does nothing, because `_apply_step` includes the weight decay."""

    def _backend_update_step(
        self, grads: list[Tensor], variables: list[Variable], learning_rate: Tensor
    ) -> None:
        indices = [self._get_variable_index(variable) for variable in variables]
        release = self._gradient_release
        step, updated = (release.step, release.updated) if release else (None, ())

        def apply_step(gradients: list[Tensor], rate: Tensor) -> None:
            pairs = zip(indices, gradients, strict=True)
            self._apply_step({i: g for i, g in pairs if i not in updated}, rate, step)

        rate = ops.cast(learning_rate, "float32")
        backend.run_on_replicas(apply_step, grads, variables, rate)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        super().finalize_variable_values(var_list)
        if self.use_ema:
            # On JAX a weight now shares its average's buffer, and the next fit()
            # would crash on donating that buffer twice.
            for variable in var_list:
                variable.assign(ops.copy(backend.read(variable)))
