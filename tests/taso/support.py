"""Helpers that measure the applied learning rate from a weight's updates."""

import keras
import numpy as np
from keras import ops
from keras.callbacks import LambdaCallback

from keras_taso import TASO, TASOCallback
from keras_taso._backend import backend, train_function


def compute_rates(progress):
    return 1 / (1 + np.exp(25 * (np.asarray(progress) - 0.7))) + 0.05


def compute_full_curve(steps):
    return compute_rates(np.arange(steps) / steps)


def assert_rates(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-5)


@keras.saving.register_keras_serializable("tests")
def mean_output(_, outputs):
    return ops.mean(outputs)


def build_unit_gradient_model(
    schedule=None, scaled=False, steps_per_execution=1, **arguments
):
    """The one weight's gradient is the input, so an update on ones equals the rate."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), dense])
    optimizer = keras.optimizers.SGD(schedule or TASO(1), **arguments)
    if scaled:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    model.compile(optimizer, mean_output, steps_per_execution=steps_per_execution)
    return model


def make_ones(count):
    return np.ones((count, 1), "float32"), np.ones((count, 1), "float32")


def record_rates(model, *data, callbacks=None, **kwargs):
    rates = []

    class RateRecorder(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            (weight,) = self.model.weights
            rates.append(-backend.to_numpy(weight).item())
            weight.assign(np.zeros((1, 1)))

        def on_epoch_begin(self, epoch, logs=None):
            # JAX undoes the last reset of an epoch of unknown length.
            self.model.weights[0].assign(np.zeros((1, 1)))

    callbacks = [RateRecorder(), *(callbacks or [TASOCallback()])]
    if len(data) != 1:
        kwargs = {"batch_size": 1} | kwargs
    data = data or make_ones(4)
    model.fit(*data, callbacks=callbacks, shuffle=False, verbose=0, **kwargs)
    return np.array(rates)


def generate_batches():
    while True:
        yield make_ones(1)


def build_score_logger(scores):
    """Logs `score`, repeating the last of `scores` once they run out."""

    def log(epoch, logs):
        logs["score"] = scores[min(epoch, len(scores) - 1)]

    return LambdaCallback(on_epoch_end=log)


def count_traces(monkeypatch):
    """Returns a list that gets an entry for each retrace of a train function."""
    traces, retrace = [], train_function.retrace
    monkeypatch.setattr(train_function, "retrace", lambda m: traces.append(retrace(m)))
    return traces


class TwoOptimizerModel(keras.Model):
    """Applies unit gradients: `d_optimizer` three times a batch, `g_optimizer` once."""

    def __init__(self, g_optimizer, d_optimizer):
        super().__init__()
        self.g_optimizer, self.d_optimizer = g_optimizer, d_optimizer
        self.g, self.d = (self.add_weight((1,), "zeros") for _ in range(2))
        self.built = True
        self.compile()

    def call(self, x):
        return x

    def train_step(self, data):
        self.g_optimizer.apply([keras.ops.ones(1)], [self.g])
        for _ in range(3):
            self.d_optimizer.apply([keras.ops.ones(1)], [self.d])
        return {}
