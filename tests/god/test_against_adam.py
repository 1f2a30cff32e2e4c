"""The default against tuned Adam, on jobs that a fixed or fragile step size fails."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_taso import GOD, TASO
from tests.support import get_values, requires_backend

pytestmark = requires_backend("jax")
ADAM_RATES = 1e-3, 1e-2, 1e-1


def compare_with_adam(build_model, loss, data, score, steps, batch_size=32):
    """Returns `score(model)` for GOD, and its minimum over Adam's rates."""
    x, y = keras.tree.map_structure(lambda array: array[: steps * batch_size], data)
    epochs = steps * batch_size // len(x)
    x, y = keras.tree.map_structure(lambda x: np.concatenate([x] * epochs), (x, y))

    def train(optimizer_class, rate):
        keras.utils.set_random_seed(0)
        model = build_model()
        model.compile(optimizer_class(TASO.late(rate, total_steps=steps)), loss)
        model.fit(x, y, batch_size, shuffle=False, verbose=0)
        return float(score(model))

    adam_scores = [train(keras.optimizers.Adam, rate) for rate in ADAM_RATES]
    return train(GOD, 1.0), min(adam_scores)


def build_mlp(input_size, *widths, activation="relu", **kwargs):
    hidden = [layers.Dense(width, activation) for width in widths[:-1]]
    output = layers.Dense(widths[-1], **kwargs)
    return keras.Sequential([keras.Input((input_size,)), *hidden, output])


def generate_regression(count=16_000):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((count, 8), "float32")
    noise = 0.1 * rng.standard_normal((count, 1), "float32")
    return x, np.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3] / 2 + noise


def measure_mse(x, y, column=slice(None)):
    return lambda model: np.mean(np.square(np.asarray(model(x)) - y)[:, column])


@pytest.mark.parametrize("spike_step", [1, 15])
def test_one_label_of_a_million(spike_step):
    x, y = generate_regression(17_000)
    score = measure_mse(x[16_000:], y[16_000:])
    y[32 * spike_step] = 1e6
    god, adam = compare_with_adam(
        lambda: build_mlp(8, 32, 1), "mse", (x, y), score, 500
    )
    assert god < 2 * adam
    # The variance of the labels is 0.7, and that of their noise 0.01.
    assert god < 0.1


@pytest.mark.parametrize("widths", [(1,), (32, 1)], ids=["linear", "mlp"])
def test_one_unrelated_feature_at_10_000_times_the_scale(widths):
    x, _ = generate_regression(17_000)
    y = x[:, :4].sum(1, keepdims=True) / 2 + x[:, 4:5] / 10
    x[:, 4], x[:, 7] = 0, 1e4 * x[:, 7]
    score = measure_mse(x[16_000:], y[16_000:])
    god, adam = compare_with_adam(
        lambda: build_mlp(8, *widths), "mse", (x, y), score, 500
    )
    assert god < 2 * adam


def test_12_active_inputs_of_8192():
    rng, x = np.random.default_rng(0), np.zeros((1_000, 8192), "float32")
    active = rng.choice(8192, 12, replace=False)
    x[:, active] = rng.normal(size=(1_000, 12))
    y = x[:, active] @ rng.normal(size=(12, 1)) + 0.1 * rng.normal(size=(1_000, 1))
    god, adam = compare_with_adam(
        lambda: build_mlp(8192, 1, use_bias=False),
        "mse",
        (x[:800], y[:800]),
        measure_mse(x[800:], y[800:]),
        steps=200,
        batch_size=8,
    )
    assert god < 2 * adam


def build_two_heads():
    """The first head is converged, since it defines its own targets."""
    inputs = keras.Input((8,))
    converged = layers.Dense(1, kernel_initializer="ones")(inputs)
    return keras.Model(inputs, ops.hstack([converged, build_mlp(8, 32, 1)(inputs)]))


@pytest.mark.parametrize(
    ("build_model", "loss_weight"),
    [(build_two_heads, 0.01), (lambda: build_mlp(8, 2), 0.001)],
    ids=["new head", "one column"],
)
def test_an_output_with_a_small_loss_weight(build_model, loss_weight):
    x, _ = generate_regression(17_000)
    y = np.stack([x.sum(1), x[:, 0] - 2 * x[:, 1]], 1)
    y += 0.1 * np.random.default_rng(1).normal(size=y.shape)

    def loss(y, predictions):
        return ops.square(y - predictions) @ ops.array([1, loss_weight])

    score = measure_mse(x[16_000:], y[16_000:], column=1)
    god, adam = compare_with_adam(build_model, loss, (x, y), score, 500)
    assert god < 2 * adam


def test_a_linear_probe_of_50_steps_on_unit_norm_embeddings():
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=5_600)
    x = 0.2 * rng.normal(size=(10, 384))[y] + rng.normal(size=384)
    x += rng.normal(size=x.shape) * rng.lognormal(0, 0.5, 384)
    x /= np.linalg.norm(x, axis=1, keepdims=True)

    def measure_error_rate(model):
        return np.mean(np.argmax(model(x[1_600:]), 1) != y[1_600:])

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    god, adam = compare_with_adam(
        lambda: build_mlp(384, 10), loss, (x, y), measure_error_rate, 50
    )
    assert god < adam + 0.02


def test_a_full_batch_fit_of_a_smooth_curve():
    x = np.linspace(-1, 1, 128, dtype="float32")[:, None]
    y = np.sin(3 * x) + np.cos(7 * x) / 2
    score = measure_mse(x[1:-1:2], y[1:-1:2])
    batches = [np.tile(array[::2], (1_000, 1)) for array in (x, y)]

    def train(optimizer, seed):
        keras.utils.set_random_seed(seed)
        model = build_mlp(1, 32, 32, 1)
        model.compile(optimizer, "mse")
        model.fit(*batches, batch_size=64, shuffle=False, verbose=0)
        return score(model)

    # Under either optimizer some seeds end on a plateau, so this compares medians. The
    # quality benchmark compares such a fit with tuned Adam.
    god = [train(GOD(TASO.late(1.0, total_steps=1_000)), seed) for seed in range(3)]
    adam = [train(keras.optimizers.Adam(), seed) for seed in range(3)]
    assert np.median(god) < 2 * np.median(adam)


class Lookup(layers.Layer):
    """An embedding whose variable's name does not say so."""

    def build(self, _):
        self.table = self.add_weight((2_000, 8), "uniform", name="factors")

    def call(self, ids):
        return ops.take(self.table, ids, axis=0)


def test_a_table_with_another_name():
    rng = np.random.default_rng(0)
    popularity = 1 / np.arange(10, 2_010)
    x = rng.choice(2_000, (68_000, 2), p=popularity / popularity.sum())
    factors = rng.normal(size=(2, 2_000, 2))
    y = (factors[0, x[:, 0]] * factors[1, x[:, 1]]).sum(1, keepdims=True)
    y += 0.3 * rng.normal(size=y.shape)

    def build_model():
        ids = keras.Input((2,), dtype="int32")
        products = Lookup()(ids[:, 0]) * Lookup()(ids[:, 1])
        return keras.Model(ids, ops.sum(products, 1, keepdims=True))

    data, score = (x[:64_000], y[:64_000]), measure_mse(x[64_000:], y[64_000:])
    god, adam = compare_with_adam(build_model, "mse", data, score, 1_000, 128)
    assert god < 2 * adam


@pytest.mark.parametrize("batch_size", [16, 192])
def test_a_language_model_with_an_untied_head(batch_size):
    # Each token is one of two successors of the token before it.
    rng, length = np.random.default_rng(0), 4
    successors, tokens = (
        rng.integers(256, size=(256, 2)),
        [rng.integers(256, size=30_000)],
    )
    for _ in range(length):
        tokens.append(successors[tokens[-1], rng.integers(2, size=30_000)])
    x, y = np.stack(tokens[:-1], 1), np.stack(tokens[1:], 1)

    def build_model():
        inputs = keras.Input((length,), dtype="int32")
        embedding = layers.ReversibleEmbedding(256, 32, tie_weights=False)
        hidden = embedding(inputs)
        hidden += layers.Dense(32, "gelu")(layers.RMSNormalization()(hidden))
        logits = embedding(layers.RMSNormalization()(hidden), reverse=True)
        return keras.Model(inputs, logits)

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def score(model):
        return loss(y[-1_000:], model(x[-1_000:]))

    god, adam = compare_with_adam(build_model, loss, (x, y), score, 150, batch_size)
    assert god < 1.05 * adam


def test_without_a_schedule_rare_labels_are_fitted_as_well_as_by_adam():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((12_000, 6), "float32")
    probabilities = 1 / (1 + np.exp(5 - x[:, :1]))
    y = np.float32(rng.random((12_000, 1)) < probabilities)
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    orders = [
        np.concatenate([rng.permutation(12_000) for _ in range(3)]) for _ in range(5)
    ]

    def measure_mean_loss(optimizer):
        model, losses = build_mlp(6, 24, 1), []
        model.compile(optimizer, loss)
        optimizer.build(model.weights)
        variables = [*model.weights, *optimizer.variables]
        initial_values = get_values(variables)
        for order in orders:
            for variable, value in zip(variables, initial_values, strict=True):
                variable.assign(value)
            model.fit(x[order], y[order], 16, shuffle=False, verbose=0)
            losses.append(loss(probabilities, model(x)))
        return np.mean(losses)

    god = measure_mean_loss(GOD())
    keras.utils.set_random_seed(0)
    assert god <= measure_mean_loss(keras.optimizers.Adam())
