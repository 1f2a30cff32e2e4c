"""The scaled and whitened rules, against a NumPy reference."""

import keras
import numpy as np
import pytest

from keras_taso import GOD
from keras_taso.god.layout import infer_layouts
from tests.support import (
    apply_gradients,
    assert_arrays_equal,
    create_zero_variables,
    get_values,
    torch_only,
)


def infer_layout(shape):
    return infer_layouts(create_zero_variables(shape))[0]


class ScaledReference:
    """The scaled rule for one matrix, whose rows are its major axis."""

    def __init__(self, shape, is_table):
        self.major, self.minor, self.steps = np.zeros(shape[0]), np.ones(shape[1]), 0
        self.is_table = is_table

    def get_window(self, length):
        count = -(-length // 16)
        start = self.steps % count * max(length - 16, 0) // max(count - 1, 1)
        return slice(start, start + 16)

    def compute_direction(self, g):
        rows, columns = map(self.get_window, g.shape)
        self.steps += 1
        ema_length = major_ema_length = self.steps**0.7
        if self.is_table:
            major_ema_length = 1000 * (1 - 0.999**self.steps)
        bound = major_ema_length**0.5
        by_row = g / np.sqrt(self.major[:, None] + 1e-30)
        minor, squares = self.minor, np.clip(by_row[rows], -bound, bound) ** 2
        weight = squares.mean() / (ema_length + squares.mean())
        self.minor = minor + weight * (squares.mean(0) / (squares.mean() or 1) - minor)
        self.major += ((g[:, columns] ** 2).mean(1) - self.major) / major_ema_length
        return np.clip(by_row / np.sqrt(minor), -bound, bound)


@pytest.mark.parametrize(
    ("shape", "matrix", "name"),
    [
        ((40, 20), (40, 20), "kernel"),
        ((20, 40), (20, 40), "kernel"),
        ((3, 3, 4, 5), (36, 5), "kernel"),
        ((24, 3, 6), (24, 18), "kernel"),
        ((7,), (1, 7), "bias"),
        ((40, 20), (40, 20), "embeddings"),
    ],
)
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_matches_the_reference(shape, matrix, name, momentum):
    rng, is_table = np.random.default_rng(0), name == "embeddings"
    orient = np.transpose if matrix[0] < matrix[1] else np.asarray
    reference = ScaledReference(orient(np.empty(matrix)).shape, is_table)
    optimizer, buffer = GOD(0.5, initial_radius=0.25, momentum=momentum), 0
    variables = [keras.Variable("zeros", shape, name=name)]
    scales = np.outer(*(rng.lognormal(size=length) for length in matrix))
    for _ in range(12):
        gradient = np.float32(scales * rng.normal(size=matrix))
        gradient[rng.random(matrix[0]) < 0.3] = 0
        (delta,) = apply_gradients(optimizer, variables, [gradient.reshape(shape)])
        direction = orient(reference.compute_direction(orient(gradient)))
        buffer = momentum * buffer + (1 - momentum) * direction
        expected = (0.7 * buffer + 0.3 * direction).reshape(shape) / 8
        np.testing.assert_allclose(delta, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("rule", ["scaled", "whitened"])
def test_the_gradients_size_is_omitted(rule):
    gradients = np.random.default_rng(0).normal(0.5, size=(6, 20, 30))

    def train(scale):
        optimizer, variables = GOD(rule=rule), create_zero_variables((20, 30))
        for gradient in gradients:
            apply_gradients(optimizer, variables, [gradient * scale])
        return get_values(variables)[0]

    np.testing.assert_allclose(train(2.0**-20), train(2.0**20), rtol=1e-4, atol=1e-8)


def test_a_variable_without_a_gradient_keeps_its_moments():
    optimizer, variables = (
        GOD(initial_radius=1, momentum=0),
        create_zero_variables((3, 2), (2,)),
    )
    for _ in range(3):
        apply_gradients(optimizer, variables, [2, 2])
    for _ in range(20):
        apply_gradients(optimizer, variables[1:], [2])
    np.testing.assert_allclose(
        apply_gradients(optimizer, variables, [2, 2])[0], 1, rtol=1e-5
    )


@pytest.mark.parametrize("shape", [(3, 2), (2,), (1, 2)])
def test_the_epoch_end_rule_shrinks_the_units_whose_cost_rose(shape):
    optimizer, variables = (
        GOD(initial_radius=1, shrink=0.7),
        create_zero_variables(shape),
    )
    for gradient, loss in [([1, 1], 1), ([1.4, 0.1], 2)]:
        for _ in range(3):
            apply_gradients(optimizer, variables, [gradient])
        optimizer.end_epoch(loss)
    assert_arrays_equal(
        get_values([optimizer.radius(variables[0])]), np.float32([[0.7, 1]])
    )


@torch_only
def test_by_default_noisy_short_epochs_cannot_stop_a_run():
    optimizer, variables = GOD(initial_radius=1), create_zero_variables((1,))
    ratios = []
    for epoch in range(1, 42):
        for _ in range(10):
            apply_gradients(optimizer, variables, [epoch])
        optimizer.end_epoch(epoch)
        ratios.append(optimizer.radius_growth)
    assert ratios[20] == pytest.approx(0.3, rel=1e-4)
    assert ratios[-1] == pytest.approx(0.1)


def test_dither_rounds_to_integer_radii_without_bias():
    gradient = np.tile([0.1, -0.4, 0.0, 3.0], 8)[:, None] * np.logspace(-6, 3, 8000)
    deltas = []
    for dither in (False, True):
        optimizer, variables = (
            GOD(initial_radius=0.25, dither=dither),
            create_zero_variables((32, 8000)),
        )
        for _ in range(8):
            (delta,) = apply_gradients(optimizer, variables, [gradient])
        deltas.append(4 * delta)
    plain, dithered = deltas
    assert (dithered % 1 == 0).all() and (np.abs(dithered - plain) < 1).all()
    np.testing.assert_allclose(dithered.mean(1), plain.mean(1), atol=0.025)


@pytest.mark.parametrize("shape", [(24, 40), (40, 24), (24, 4, 10), (2, 2, 10, 24)])
def test_whitening_equalizes_the_singular_values_and_doubles_the_rms(shape):
    rng, deltas = np.random.default_rng(0), {}
    gradient = rng.normal(0.5, size=shape)
    for rule in ("scaled", "whitened"):
        (delta,) = apply_gradients(
            GOD(rule=rule, initial_radius=1), create_zero_variables(shape), [gradient]
        )
        deltas[rule] = np.linalg.svd(delta.reshape(infer_layout(shape).matrix_shape))
    (left, before, right), (new_left, after, new_right) = deltas.values()
    assert before[0] / before[-1] > 5 > 2 > after[0] / after[-1]
    assert np.linalg.norm(after) == pytest.approx(2 * np.linalg.norm(before), rel=1e-4)
    polar, new_polar = left[:, :24] @ right[:24], new_left[:, :24] @ new_right[:24]
    np.testing.assert_allclose(new_polar, polar, atol=1e-3)


def test_embeddings_and_narrow_matrices_are_not_whitened():
    def compute_deltas(rule):
        table = keras.Variable("zeros", (30, 20), name="embeddings")
        return apply_gradients(
            GOD(rule=rule),
            [table, *create_zero_variables((30, 16))],
            [1, np.eye(30, 16)],
        )

    assert_arrays_equal(compute_deltas("whitened"), compute_deltas("scaled"))


def test_stacked_experts_are_whitened_separately():
    gradient = np.random.default_rng(0).normal(0.5, size=(3, 20, 24))
    experts = keras.Variable("zeros", gradient.shape, name="expert_kernel")
    (delta,) = apply_gradients(GOD(rule="whitened"), [experts], [gradient])
    singular_values = np.linalg.svd(delta, compute_uv=False)
    # Each of the three matrices has all its singular values near the largest one.
    assert (singular_values[:, -2] > singular_values[:, 0] / 2).all()
