"""The paper's algorithm."""

import functools
import math

import keras
import numpy as np
import pytest
from keras import ops

import keras_taso
from tests.support import (
    apply_gradients,
    assert_arrays_equal,
    create_zero_variables,
    get_values,
)

GOD = functools.partial(keras_taso.GOD, rule="sign")
SHAPES = [(5, 4), (4,), (3, 2, 4), (4,), (), (5, 4), ()]


class Algorithm1:
    """The paper's algorithm in plain NumPy, given the uniform samples."""

    def __init__(self, weights, radii):
        self.weights = [w.astype("float64") for w in weights]
        self.radii = [
            np.full(w.shape[-1:] or 1, r) for w, r in zip(weights, radii, strict=True)
        ]
        self.costs, self.last_costs, self.last_loss = [], None, math.inf

    def step(self, gradients, samples):
        for i, (g, u) in enumerate(zip(gradients, samples, strict=True)):
            self.weights[i] = self.weights[i] - self.radii[i] * u * np.sign(g)
        pairs = zip(gradients, self.radii, strict=True)
        self.costs.append([np.square(g).reshape(-1, len(r)).sum(0) for g, r in pairs])

    def end_epoch(self, loss):
        costs = [np.mean(steps, axis=0) for steps in zip(*self.costs, strict=True)]
        if loss > self.last_loss:
            for i, cost in enumerate(costs):
                self.radii[i] *= np.where(cost > self.last_costs[i], 0.99, 1.01)
        self.costs, self.last_costs, self.last_loss = [], costs, loss


def test_matches_algorithm_1():
    rng = np.random.default_rng(0)
    variables = [keras.Variable(np.float32(rng.normal(size=s))) for s in SHAPES]
    optimizer = keras_taso.GOD(initial_radius="paper", seed=7)
    paper = [1 / 20, 1 / 20, 1 / 24, 1 / 24, 1 / 24, 1 / 20, 1 / 20]
    reference = Algorithm1(get_values(variables), paper)
    # With this seed, and a radius and gradients of 1, a step is the sample.
    sampler, probes = GOD(initial_radius=1, seed=7), create_zero_variables(*SHAPES)

    for epoch, loss in enumerate([3, 2, 2.5, 2.6, 2.6, 1, 4]):
        for _ in range(2 + epoch % 3):
            gradients = [rng.normal(size=s) * (rng.random(s) > 0.2) for s in SHAPES]
            apply_gradients(optimizer, variables, gradients)
            reference.step(
                gradients, apply_gradients(sampler, probes, [1] * len(SHAPES))
            )
        optimizer.end_epoch(loss)
        reference.end_epoch(loss)
        for i, variable in enumerate(variables):
            radius, weights = get_values([optimizer.radius(variable), variable])
            np.testing.assert_allclose(radius, reference.radii[i], rtol=1e-6)
            np.testing.assert_allclose(weights, reference.weights[i], atol=2e-6)
    assert len(set(reference.radii[0])) > 1


def train_two_epochs(second_gradient, second_loss):
    optimizer, variables = (
        GOD(initial_radius=1, shrink=0.5, grow=2),
        create_zero_variables((1, 2)),
    )
    for gradient, loss in [([1, 1], 1), (second_gradient, second_loss)]:
        apply_gradients(optimizer, variables, [gradient])
        optimizer.end_epoch(loss)
    return optimizer, variables, optimizer.radius(variables[0])


@pytest.mark.parametrize(
    ("gradient", "loss", "expected"),
    [
        ([3, 0.5], 2, [0.5, 2]),
        ([3, 0.5], ops.array(2.0), [0.5, 2]),
        ([3, 0.5], 1, [1, 1]),
        ([3, 0.5], math.nan, [1, 1]),
        ([3, 0.5], math.inf, [1, 1]),
        ([math.inf, 0.5], 2, [0.5, 2]),
    ],
)
def test_the_epoch_end_rule_factors(gradient, loss, expected):
    *_, radius = train_two_epochs(gradient, loss)
    assert_arrays_equal(get_values([radius]), [expected])


@pytest.mark.parametrize(
    ("gradient", "loss"), [([math.inf, math.inf], 0.5), ([9, 0], math.nan)]
)
def test_a_non_finite_epoch_does_not_affect_the_next(gradient, loss):
    optimizer, variables, radius = train_two_epochs(gradient, loss)
    apply_gradients(optimizer, variables, [[3, 0.5]])
    optimizer.end_epoch(2)
    assert_arrays_equal(get_values([radius]), [[0.5, 2]])


def test_a_wide_unit_has_the_cost_of_32_of_its_weights():
    # Of 100 rows, 3, 6, ... 96 count. The others are large, and fall where those rise.
    gradient = np.full((100, 2), 9.0)
    gradient[3:97:3] = 1
    optimizer, variables = (
        GOD(initial_radius=1, shrink=0.5, grow=2),
        create_zero_variables((100, 2)),
    )
    apply_gradients(optimizer, variables, [gradient])
    assert_arrays_equal(get_values([optimizer._rule.costs]), [[32, 32]])
    optimizer.end_epoch(1)
    gradient[:, 0], gradient[:, 1] = 0, 99
    gradient[3:97:3] = 2, 0.5
    apply_gradients(optimizer, variables, [gradient])
    optimizer.end_epoch(2)
    assert_arrays_equal(get_values([optimizer.radius(variables[0])]), [[0.5, 2]])


def test_momentum_follows_the_sign_of_the_running_mean():
    optimizer, variables = GOD(momentum=0.9), create_zero_variables((3,))
    apply_gradients(optimizer, variables, [[1, 1, 1]])
    (delta,) = apply_gradients(optimizer, variables, [[-0.8, -1, 0]])
    assert np.sign(delta).tolist() == [1, -1, 0]


def test_a_step_on_some_variables_adds_cost_only_to_their_units():
    optimizer, variables = (
        GOD(initial_radius=1, shrink=0.5, grow=2),
        create_zero_variables((2,), (3,)),
    )
    optimizer.build(variables)
    for loss in (1, 2):
        apply_gradients(optimizer, variables[1:], [loss])
        optimizer.end_epoch(loss)
    assert_arrays_equal(
        get_values(map(optimizer.radius, variables)), [[2] * 2, [0.5] * 3]
    )
