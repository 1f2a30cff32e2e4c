"""The distance estimates: against a NumPy reference, and their invariances."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

from keras_taso import GOD
from keras_taso.god.rules.scaled import compute_sample_indices
from tests.support import apply_gradients, create_zero_variables, get_values, torch_only


def generate_reference_growths(gradients, learning_rate):
    """For vectors of equal radius that the sample covers, as the rows of a matrix."""
    shared, distances = 0.05, np.full((gradients.shape[1], 1), 0.05)
    growths, moments, buffers = distances, np.zeros(gradients.shape[1:]), 0
    decays = np.reshape([0.9995, 0.98], (2, 1, 1))
    numerators = sums = displacements = 0
    for step, gradient in enumerate(gradients, 1):
        if step > 1:
            limits = 4 * step**0.7 * moments.sum(1) / np.sum(gradient**2, 1)
            gradient = gradient * np.sqrt(np.minimum(limits, 1))[:, None]
        moments += (gradient**2 - moments) / step**0.7
        direction = gradient / np.sqrt(moments)
        buffers = 0.9 * buffers + 0.1 * direction
        update = (
            learning_rate
            * growths
            * np.stack([direction, 0.7 * buffers + 0.3 * direction])
        )

        weighted = learning_rate * distances**2 * gradient
        products = np.sum(weighted * displacements, -1, keepdims=True)
        numerators, sums = decays * numerators + products, decays * sums + weighted
        displacements = decays * displacements + update
        norms = np.abs(sums).sum(-1, keepdims=True)
        pooled = np.sum(numerators[0] / distances**2) / np.sum(norms[0] / distances**2)
        shared, own = max(shared, min(2 * pooled, 1)), numerators[1] / norms[1]
        own = np.max([0.98 * distances, np.minimum(own, 4), own / 10], 0)
        distances = np.maximum(own, max(shared, 2 * pooled / 10))
        growths = distances * (1 + step / (200 * min(shared, 1))) ** (-1 / 3)
        yield growths[:, 0]


@pytest.mark.parametrize("means", [(0.1, 0), (0, 0.5), (2, 0.1)], ids=str)
def test_matches_the_reference(means):
    gradients = np.random.default_rng(0).normal(np.c_[list(means)], size=(60, 2, 30))
    gradients *= [[1], [0.01]]
    gradients[15] *= 1e6
    gradients[40:] *= -1
    optimizer, variables = GOD(lambda: 0.7), create_zero_variables((30,), (30,))
    expected_growths = generate_reference_growths(gradients, 0.7)
    for gradient, expected in zip(gradients, expected_growths, strict=True):
        apply_gradients(optimizer, variables, gradient)
        radii = [radius[0] for radius in get_values(map(optimizer.radius, variables))]
        np.testing.assert_allclose(radii, 0.0125 * expected, rtol=2e-3)
        assert optimizer.radius_growth == pytest.approx(expected.mean(), rel=2e-3)


@torch_only
def test_a_variables_own_distance_rises_and_falls_again():
    optimizer, variables = GOD(lambda: 1.0), create_zero_variables((8,), (8,))

    def measure_radius_ratio(steps, own_sign):
        for step in range(steps):
            apply_gradients(optimizer, variables, [1e3 * (-1) ** step, own_sign**step])
        first, second = get_values(map(optimizer.radius, variables))
        return second[0] / first[0]

    assert measure_radius_ratio(20, own_sign=1) > 10
    assert measure_radius_ratio(500, own_sign=-1) == 1


@torch_only
@pytest.mark.parametrize(
    ("build_layers", "expected"),
    [
        (lambda: [layers.Conv2D(8, 3), layers.Dense(2)], 0.05),
        (
            lambda: [
                layers.Conv2D(8, 3, use_bias=False),
                layers.BatchNormalization(),
                layers.Dense(2),
            ],
            0.5,
        ),
        (
            lambda: [
                layers.Conv2D(8, 3, use_bias=False),
                layers.BatchNormalization(),
                layers.Dense(64),
            ],
            0.05,
        ),
        (lambda: [layers.Conv2D(8, 3, trainable=False), layers.Dense(2)], 4),
    ],
    ids=["network", "normalized convnet", "normalized stem", "linear model"],
)
def test_the_initial_distance(build_layers, expected):
    model = keras.Sequential([keras.Input((5, 5, 3)), *build_layers()])
    scheduled, unscheduled = GOD(lambda: 1.0), GOD()
    for optimizer in (scheduled, unscheduled):
        optimizer.build(model.trainable_variables)
    assert scheduled.radius_growth == pytest.approx(expected)
    assert unscheduled.radius_growth == pytest.approx(0.3 * expected)


@torch_only
def test_a_numeric_radius_does_not_grow():
    optimizer, variables = GOD(initial_radius=0.5), create_zero_variables((5, 4))
    for _ in range(10):
        apply_gradients(optimizer, variables, [1])
    assert optimizer.radius_growth == 1


@torch_only
def test_a_zero_radius_does_not_accumulate_a_distance():
    optimizer, variables = GOD(), create_zero_variables((8,))
    optimizer.scale_radii(0, variables)
    for _ in range(30):
        apply_gradients(optimizer, variables, [1])
    assert optimizer.radius_growth < 0.05


@torch_only
@given(st.integers(1, 700), st.integers(1, 700))
def test_the_sample_covers_every_index_of_the_major_axis(row_count, column_count):
    count = min(max(row_count, column_count, 256), row_count * column_count)
    rows, columns = compute_sample_indices((row_count, column_count), count)
    assert len(set(zip(rows, columns, strict=True))) == count
    assert set(rows) == set(range(row_count))
    assert set(columns) == set(range(column_count))


def train_factorization(names=("first", "second"), loss_scale=1.0, seed=0):
    """Fits a product of two matrices to a noisy target. Returns the relative error."""
    rng = np.random.default_rng(seed)
    target = rng.normal(size=(60, 4)) @ rng.normal(size=(4, 70))
    variables = [
        keras.Variable(np.float32(rng.normal(0, 0.05, shape)), name=name)
        for shape, name in zip([(60, 24), (24, 70)], names, strict=True)
    ]
    optimizer = GOD(lambda: 1.0)
    for _ in range(100):
        first, second = get_values(variables)
        error = loss_scale * (first @ second - target + rng.normal(size=target.shape))
        apply_gradients(optimizer, variables, [error @ second.T, first.T @ error])
    first, second = get_values(variables)
    return np.mean((first @ second - target) ** 2) / target.var()


@torch_only
@settings(max_examples=6)
@given(
    names=st.permutations(["embeddings", "reverse_embeddings", "kernel", "bias"]),
    loss_scale=st.sampled_from([1e-8, 1e-3, 1e3, 1e8]),
    seed=st.integers(0, 100),
)
def test_renaming_a_variable_or_scaling_the_loss_changes_little(
    names, loss_scale, seed
):
    expected = train_factorization(seed=seed)
    assert expected < 0.02
    scaled = train_factorization(loss_scale=loss_scale, seed=seed)
    assert scaled == pytest.approx(expected, rel=0.01)
    assert abs(train_factorization(names[:2], seed=seed) - expected) < 0.02
