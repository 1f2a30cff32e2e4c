"""Trains with a copy of a model's optimizer, then restores all state."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_taso._backend import (
    backend,
    keras_internals,
    train_function,
)


def _get_initial_rate(optimizer: Any) -> float:
    schedule = keras_internals.get_schedule(optimizer)
    rate = getattr(schedule, "initial_learning_rate", None)
    return float(optimizer.learning_rate if rate is None else rate)


def _clone_with_ramp(optimizer: Any, start: float, growth: float) -> Any:
    batches = optimizer.gradient_accumulation_steps or 1
    schedules = keras.optimizers.schedules
    ramp = schedules.ExponentialDecay(start, batches, growth, staircase=True)
    config = optimizer.get_config() | {"learning_rate": schedules.serialize(ramp)}
    return type(optimizer).from_config(config)


def _clone_optimizer(
    optimizer: Any, model: keras.Model, start: float, growth: float
) -> tuple[Any, list[Any]]:
    """Returns a copy whose rates grow from `start`, and its unwrapped optimizers."""
    if hasattr(optimizer, "inner_optimizer"):
        inner = optimizer.inner_optimizer
        inner, leaves = _clone_optimizer(inner, model, start, growth)
        scaling = optimizer.initial_scale, optimizer.dynamic_growth_steps
        return type(optimizer)(inner, *scaling), leaves
    if not hasattr(optimizer, "optimizers"):
        copy = _clone_with_ramp(optimizer, start, growth)
        return copy, [copy]
    owners = {
        id(variable): keras_internals.get_variable_optimizer(optimizer, variable)
        for variable in model.trainable_variables
    }
    rates = {owner: _get_initial_rate(owner) for owner in owners.values()}
    max_rate = max(rates.values())
    copies = {
        owner: _clone_with_ramp(
            owner, start * (rate / max_rate if max_rate else 1), growth
        )
        for owner, rate in rates.items()
    }
    copy = type(optimizer)(
        lambda variable: copies[owners[id(variable)]], optimizer.loss_scale_factor
    )
    return copy, list(copies.values())


@contextlib.contextmanager
def trial_scope(model: keras.Model, start: float, growth: float) -> Iterator[list[Any]]:
    """Installs the copied optimizer, and restores the model on exit."""
    rng_states = random.getstate(), np.random.get_state()
    with backend.enter_strategy_scope(model):
        optimizer, leaves = _clone_optimizer(model.optimizer, model, start, growth)
    # Through `vars`, so that neither Keras nor TensorFlow tracks the copy.
    attributes = vars(model)
    overrides = {"optimizer": optimizer, "steps_per_execution": 1}
    overrides[keras_internals.INITIAL_EPOCH_ATTRIBUTE] = None
    names = (*overrides, "train_function", "history", "stop_training")
    originals = {name: attributes[name] for name in names if name in attributes}
    variables = [*model.variables, *model.metrics_variables]
    values = [backend.to_numpy(variable).copy() for variable in variables]
    attributes.update(overrides)
    try:
        with backend.enter_strategy_scope(model):
            optimizer.build(model.trainable_variables)
        train_function.retrace(model)
        with backend.preserve_module_state(model):
            yield leaves
    finally:
        random.setstate(rng_states[0])
        np.random.set_state(rng_states[1])
        for name in names:
            attributes.pop(name, None)
        attributes.update(originals)
        model.reset_metrics()
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
