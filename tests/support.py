"""Small models, data and methods that the tests share."""

import contextlib
import importlib
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_taso import GOD, TASO, GODCallback, TASOCallback
from keras_taso._backend import backend, keras_internals

ROOT = Path(__file__).parent.parent
BACKEND = keras.backend.backend()
framework = importlib.import_module(BACKEND)

# Each builds an optimizer and its callbacks from Keras's optimizer arguments. The
# second is the recommended setting, and the third combines GOD's options.
METHODS = {
    "taso": lambda **kwargs: (
        keras.optimizers.SGD(TASO(0.03), momentum=0.5, **kwargs),
        [TASOCallback()],
    ),
    "god": lambda **kwargs: (GOD(TASO.late(1.0), **kwargs), [TASOCallback()]),
    "combined": lambda **kwargs: (
        GOD(TASO(3.0), rule="whitened", dither=True, momentum=0.5, **kwargs),
        [TASOCallback(), GODCallback()],
    ),
}
parametrize_methods = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
GOD_VARIANTS = {
    "scaled": {},
    "dither": {"dither": True},
    "momentum": {"momentum": 0.9},
    "sign": {"rule": "sign"},
}
parametrize_god_variants = pytest.mark.parametrize(
    "variant", GOD_VARIANTS.values(), ids=GOD_VARIANTS
)


def requires_backend(*backends):
    return pytest.mark.skipif(BACKEND not in backends, reason=f"needs {backends}")


# For backend-independent code. Torch starts a model fastest.
torch_only = requires_backend("torch")


def make_regression_data(count=64):
    x = np.random.default_rng(0).standard_normal((count, 4), "float32")
    return x, x @ np.array([[1.0], [-1.0], [0.5], [0.0]], "float32")


def build_network(dtype=None):
    return keras.Sequential(
        [
            keras.Input((4,)),
            layers.Dense(8, "tanh", name="hidden", dtype=dtype),
            layers.Dense(1, name="out", dtype=dtype),
        ],
        name="network",
    )


def compile_model(optimizer, model=None, **kwargs):
    model = build_network() if model is None else model
    model.compile(optimizer, "mse", **kwargs)
    return model


def fit_model(model, callbacks, data=None, epochs=4, **kwargs):
    kwargs = {"batch_size": 8, "shuffle": False, "verbose": 0} | kwargs
    data = data or make_regression_data()
    return model.fit(*data, epochs=epochs, callbacks=callbacks, **kwargs).history


class LossSpikeCallback(keras.callbacks.Callback):
    """Makes the loss of every odd epoch rise, so that GOD's radii really change."""

    def on_epoch_begin(self, epoch, logs=None):
        if epoch % 2:
            bias = self.model.weights[-1]
            bias.assign(backend.to_numpy(bias) + 5)


def build_callbacks(model):
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    has_taso = isinstance(keras_internals.get_schedule(optimizer), TASO)
    callbacks = [TASOCallback()] * has_taso + [GODCallback()] * isinstance(
        optimizer, GOD
    )
    return [LossSpikeCallback(), *callbacks]


def assert_loss_decreased(history):
    assert history["loss"][-1] < 0.8 * history["loss"][0]


def get_values(variables):
    return [backend.to_numpy(variable).copy() for variable in variables]


def get_state(model):
    return get_values([*model.weights, *model.optimizer.variables])


def assert_arrays_equal(actual, expected):
    for left, right in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(left, right)


def apply_gradients(optimizer, variables, gradients):
    """Applies NumPy gradients, and returns the decrease of each weight."""
    before = get_values(variables)
    tensors = [
        ops.convert_to_tensor(np.broadcast_to(g, v.shape).copy(), v.dtype)
        for g, v in zip(gradients, variables, strict=True)
    ]
    optimizer.apply(tensors, variables)
    return [old - new for old, new in zip(before, get_values(variables), strict=True)]


def create_zero_variables(*shapes, dtype="float32"):
    return [keras.Variable("zeros", shape, dtype) for shape in shapes]


def enable_float64():
    if BACKEND == "jax":
        return framework.enable_x64()
    return contextlib.nullcontext()


def start_python(*arguments, cwd=ROOT, **environment):
    """Starts another interpreter on this backend."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"KERAS_BACKEND": BACKEND} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_process(process, status=0):
    try:
        output, _ = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output
