"""The documented settings, on data that once gave wrong models without an error."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_taso import GOD, TASO, TASOCallback
from tests.support import apply_gradients, requires_backend

SETTINGS = {
    "late": lambda: GOD(TASO.late(1.0)),
    "thesis": lambda: GOD(TASO(1.0)),
    "dither": lambda: GOD(TASO(1.0), dither=True),
    "bare": GOD,
}
pytestmark = [requires_backend("jax"), pytest.mark.parametrize("setting", SETTINGS)]


def train_model(model, setting, loss, *data, **arguments):
    model.compile(SETTINGS[setting](), loss)
    callbacks = [TASOCallback()] * (setting != "bare")
    # Keras's versions shuffle differently, and the data is in random order already.
    model.fit(*data, callbacks=callbacks, shuffle=False, verbose=0, **arguments)


@pytest.mark.parametrize("target", ["labels", "counts"])
def test_rare_targets_are_predicted_at_their_mean(setting, target):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(12_000, 6))
    y = rng.random(12_000) < 1 / (1 + np.exp(5 - x[:, 0]))
    output, loss = "sigmoid", "binary_crossentropy"
    if target == "counts":
        y, output, loss = y * rng.poisson(3, 12_000), "exponential", "poisson"
    model = keras.Sequential([layers.Dense(24, "relu"), layers.Dense(1, output)])
    train_model(model, setting, loss, x, y.astype("float32"), batch_size=16, epochs=3)
    assert 2 / 3 < np.mean(model(x)) / y.mean() < 1.5


def test_a_trained_model_does_not_degrade(setting):
    # Deep and wide, and at its minimum but for noise, as a pretrained model is.
    hidden = [
        layers.Dense(256, "gelu", kernel_initializer="he_normal") for _ in range(4)
    ]
    model = keras.Sequential([keras.Input((32,)), *hidden, layers.Dense(8)])
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1280, 32)).astype("float32")
    exact = ops.convert_to_numpy(model(x))
    train_model(model, setting, "mse", x, exact + rng.normal(0, 0.3, exact.shape))
    assert np.mean(np.square(model(x) - exact)) < 0.02 * exact.var()


def test_an_embedding_row_with_one_gradient_stops_updating(setting):
    config = SETTINGS[setting]().get_config() | {
        "learning_rate": 1.0,
        "initial_radius": 0.02,
    }
    optimizer = GOD.from_config(config)
    table = [keras.Variable("zeros", (2, 8), name="embeddings")]
    apply_gradients(optimizer, table, [1])
    deltas = [apply_gradients(optimizer, table, [[[0], [1]]])[0][0] for _ in range(120)]
    assert np.sum(deltas[:100], 0).max() < 0.08
    assert np.abs(deltas[100:]).sum() < 1e-4
