"""Private parts of Keras. A test fails when Keras changes one of them."""

import inspect
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import keras

from keras_taso._backend import Variable, backend

# The model attribute through which `BackupAndRestore` overrides `initial_epoch`.
INITIAL_EPOCH_ATTRIBUTE = "_initial_epoch"
_FIT_CODE = inspect.unwrap(keras.Model.fit).__code__
# The parts of the `state` tuple of JAX's trainer.
_JAX_STATE_KEYS = ("trainable", "non_trainable", "optimizer", "metrics")


def find_optimizers(model: keras.Model) -> list[keras.optimizers.Optimizer]:
    """Returns the optimizers in the model's attributes, `model.optimizer` first."""
    # TensorFlow's `_self_` attributes hold its checkpoint dependencies.
    attributes = [x for name, x in vars(model).items() if not name.startswith("_self_")]
    values = [getattr(model, "optimizer", None)]
    for attribute in attributes:
        items = list(attribute.values()) if isinstance(attribute, dict) else attribute
        values.extend(items if isinstance(items, list | tuple) else [items])
    optimizers = [x for x in values if isinstance(x, keras.optimizers.Optimizer)]
    return list(dict.fromkeys(optimizers))


def flatten_optimizers(optimizer: Any) -> Iterator[keras.optimizers.Optimizer]:
    """Yields `optimizer`, or those in a `LossScaleOptimizer` or `MultiOptimizer`."""
    if hasattr(optimizer, "inner_optimizer"):
        yield from flatten_optimizers(optimizer.inner_optimizer)
    elif hasattr(optimizer, "optimizers"):
        yield from optimizer.optimizers
    elif optimizer is not None:
        yield optimizer


def get_batch_count(optimizer: keras.optimizers.Optimizer) -> int:
    """Returns the step that a schedule receives. `iterations` counts updates."""
    return int(backend.to_numpy(optimizer._iterations))


def get_step_id(optimizer: keras.optimizers.Optimizer) -> int:
    """Returns the `id` of the variable that a schedule receives."""
    return id(optimizer._iterations)


def get_schedule(optimizer: keras.optimizers.Optimizer) -> Any:
    return getattr(optimizer, "_learning_rate", None)


def set_schedule(optimizer: keras.optimizers.Optimizer, schedule: Any) -> None:
    # On TensorFlow, assigning `learning_rate` evaluates the old schedule first.
    optimizer._learning_rate = schedule


def has_custom_train_step(model: keras.Model) -> bool:
    return type(model).train_step is not keras.Model.train_step


def has_unbuilt_layer(model: keras.Model) -> bool:
    return not all(layer.built for layer in model._flatten_layers())


def is_metric_maximized(model: keras.Model, name: str) -> bool | None:
    """Whether higher values of metric `name` are better; None if unknown."""
    for group in model.metrics:
        for metric in getattr(group, "metrics", [group]):
            if metric.name == name and hasattr(metric, "_direction"):
                return bool(metric._direction == "up")
    return None


def _get_call_stack() -> list[FrameType]:
    # Without the caller's frame: a reference cycle would keep all locals alive.
    frames = [sys._getframe(2)]
    # `traceback.walk_stack` decodes each line number, which slows an eager step.
    while frame := frames[-1].f_back:
        frames.append(frame)
    return frames


def get_active_callback_list() -> keras.callbacks.CallbackList | None:
    """Returns the list whose `on_train_begin` is on the call stack."""
    code = keras.callbacks.CallbackList.on_train_begin.__code__
    return next(
        (f.f_locals["self"] for f in _get_call_stack() if f.f_code is code), None
    )


def is_applying_gradients() -> bool:
    """Whether an optimizer's update is on the call stack."""
    return any(
        f.f_code.co_name == "_backend_apply_gradients" for f in _get_call_stack()
    )


class FitCall:
    """The local variables of a `fit()` that is calling its train function."""

    def __init__(self, local_variables: Any) -> None:
        self.model, epoch = local_variables["self"], local_variables["epoch"]
        self.callbacks = local_variables["callbacks"].callbacks
        self.epochs: int = local_variables["epochs"]
        # 0 for data of unknown length.
        self.steps: int = local_variables["callbacks"].params.get("steps") or 0
        batches = (self.epochs - epoch) * self.steps
        self.remaining_batches: int = batches - local_variables["begin_step"]
        has_backup = getattr(self.model, INITIAL_EPOCH_ATTRIBUTE) is not None
        self.is_resumed = has_backup or local_variables["initial_epoch"] > 0
        # JAX's trainer moves all values out of the variables, and into this tuple.
        self._jax_state = local_variables.get("state")

    def get_batch_count(self, optimizer: keras.optimizers.Optimizer) -> int:
        """Returns the optimizer's step as a number, even during a trace."""
        if self._jax_state is None:
            with backend.enter_init_scope(optimizer):
                return get_batch_count(optimizer)
        variables = *self.model.non_trainable_variables, *self.model.optimizer.variables
        values = *self._jax_state[1], *self._jax_state[2]
        state = dict(zip(map(id, variables), values, strict=True))
        return int(state.get(get_step_id(optimizer), optimizer._iterations._value))

    def restore_state(self) -> None:
        """Makes JAX's trainer put the values back when an error ends the fit()."""
        if self._jax_state is not None:
            keys = (f"{key}_variables" for key in _JAX_STATE_KEYS)
            vars(self.model)["_jax_state"] = dict(
                zip(keys, self._jax_state, strict=True)
            )


def get_active_fit() -> FitCall | None:
    """Returns the `fit()` whose training step is the caller, if there is one."""
    frames = _get_call_stack()
    if threading.current_thread() is not threading.main_thread():
        # `tf.distribute` traces each replica in a thread of its own.
        for thread_id in sys._current_frames().keys() - {threading.get_ident()}:
            if top := sys._current_frames().get(thread_id):
                frames.extend(frame for frame, _ in traceback.walk_stack(top))
    for frame in frames:
        if frame.f_code.co_qualname.startswith("CallbackList."):
            break
        if frame.f_code is _FIT_CODE and "begin_step" in frame.f_locals:
            return FitCall(frame.f_locals)
    return None


def get_variable_optimizer(multi_optimizer: Any, variable: Variable) -> Any:
    return multi_optimizer._optimizer_map(variable)
