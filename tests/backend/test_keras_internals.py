"""Fails when Keras changes a private part that `keras_taso._backend` relies on."""

import inspect

import keras
import pytest

from keras_taso import TASO
from keras_taso._backend import keras_internals
from keras_taso._backend.base_optimizer import WholeStepOptimizer
from tests.support import (
    apply_gradients,
    compile_model,
    create_zero_variables,
    fit_model,
    requires_backend,
    start_python,
    wait_for_process,
)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("_backend_update_step", 4),
        ("_apply_weight_decay", 2),
        ("_use_weight_decay", 2),
        ("_get_variable_index", 2),
        ("_check_variables_are_known", 2),
        ("_clip_gradients", 2),
        ("_untrack_variable", 2),
        ("_update_model_variables_moving_average", 2),
    ],
)
def test_private_methods_keep_their_parameters(name, count):
    method = getattr(keras.optimizers.Optimizer, name)
    assert len(inspect.signature(method).parameters) == count


def test_keras_passes_all_gradients_and_applies_no_decay():
    calls = []

    class RecordingOptimizer(WholeStepOptimizer):
        def _apply_step(self, gradients, learning_rate, step=None, finalize=True):
            calls.append((list(gradients), float(learning_rate), step, finalize))

    variables = [keras.Variable([1.0]) for _ in range(3)]
    optimizer = RecordingOptimizer(learning_rate=0.5, weight_decay=0.5)
    optimizer.build(variables)
    delta = apply_gradients(optimizer, [variables[2], variables[0]], [1, 1])
    assert calls == [([2, 0], 0.5, None, True)]
    assert not any(delta)
    assert list(map(id, optimizer._get_model_variables())) == list(map(id, variables))


@requires_backend("jax", "torch")
def test_a_variable_knows_its_sharding():
    assert hasattr(keras.Variable([1.0]), "_layout")


def test_the_schedule_and_its_step_are_reachable():
    schedule, variables = (
        TASO(1, epochs=1, steps_per_epoch=9),
        create_zero_variables((1,)),
    )
    optimizer = keras.optimizers.SGD(schedule, gradient_accumulation_steps=2)
    for _ in range(3):
        apply_gradients(optimizer, variables, [1])
    assert keras_internals.get_schedule(optimizer) is schedule
    assert keras_internals.get_batch_count(optimizer) == 3


def test_a_callback_sees_its_list_and_the_metrics_directions():
    seen = []
    callback = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: seen.append(keras_internals.get_active_callback_list())
    )
    model = compile_model("sgd", metrics=["binary_accuracy", "mae"])
    fit_model(model, [callback], epochs=1)
    assert seen[0].callbacks[0] is callback
    assert keras_internals.is_metric_maximized(model, "binary_accuracy") is True
    assert keras_internals.is_metric_maximized(model, "mae") is False
    assert keras_internals.INITIAL_EPOCH_ATTRIBUTE in vars(model)


@requires_backend("jax", "torch")
def test_trains_without_tensorflow():
    script = """
import sys
sys.modules["tensorflow"] = None
from tests.support import METHODS, assert_loss_decreased, compile_model, fit_model
optimizer, callbacks = METHODS["combined"]()
assert_loss_decreased(fit_model(compile_model(optimizer), callbacks))
"""
    wait_for_process(start_python("-c", script))
