"""With a radius and gradients of 1, the sign rule's step is its uniform sample."""

import itertools

import keras
import numpy as np
import pytest
from scipy import stats

from keras_taso import GOD
from tests.support import apply_gradients, create_zero_variables, torch_only

ALPHA = 1e-4


def sample_uniform(shapes, steps=1, seed=0):
    """Returns each variable's samples, with the steps on the first axis."""
    optimizer, variables, samples = (
        GOD(rule="sign", initial_radius=1, seed=seed),
        create_zero_variables(*shapes),
        [],
    )
    for _ in range(steps):
        samples.append(apply_gradients(optimizer, variables, [1] * len(shapes)))
        for variable in variables:
            variable.assign(np.zeros(variable.shape, "float32"))
    return [
        np.array(steps_of_variable, "float64")
        for steps_of_variable in zip(*samples, strict=True)
    ]


def assert_independent(a, b):
    """A chi-squared test of the joint histogram, which sees more than correlation."""
    counts, *_ = np.histogram2d(a.ravel(), b.ravel(), bins=16, range=[[0, 1]] * 2)
    assert stats.chisquare(counts.ravel()).pvalue > ALPHA


def assert_standard_normal(scores):
    assert stats.kstest(scores.ravel(), "norm").pvalue > ALPHA
    assert np.abs(scores).max() < stats.norm.isf(ALPHA / scores.size)


@pytest.fixture(scope="module")
def matrices():
    return sample_uniform([(512, 512), (512, 512)], steps=3)


@pytest.mark.parametrize("shape", [(512, 512), (2**17,), (2**17, 1), (3, 3, 64, 128)])
def test_uniform_and_independent_of_adjacent_elements(shape):
    (u,) = sample_uniform([shape])
    assert 0 <= u.min() <= u.max() <= 1
    assert stats.kstest(u.ravel(), "uniform").pvalue > ALPHA
    assert_independent(u.ravel()[0::2], u.ravel()[1::2])


def test_independent_across_rows_variables_and_steps(matrices):
    first, second = matrices
    assert_independent(first[:, 0::2], first[:, 1::2])
    assert_independent(first, second)
    for one, other in itertools.combinations(first, 2):
        assert_independent(one, other)
    above = np.triu_indices(512, 1)
    assert_independent(first[0][above], first[0].T[above])


@torch_only
def test_independent_across_seeds_even_a_step_apart():
    runs = [sample_uniform([(256, 256)], steps=2, seed=seed)[0] for seed in (0, 1, 2)]
    for one, other in itertools.combinations(np.concatenate(runs), 2):
        assert_independent(one, other)


@pytest.mark.parametrize("axis", [0, 1])
def test_no_structure_along_rows_or_columns(matrices, axis):
    u = np.moveaxis(matrices[0][0], axis, 0)
    z = (u - 0.5) * 12**0.5
    assert_standard_normal(z.sum(axis=1) / 512**0.5)
    assert_standard_normal((z @ z.T)[np.triu_indices(512, 1)] / 512**0.5)


def test_no_low_rank_structure(matrices):
    u = matrices[0][0]
    # An independent matrix's top singular value is close to twice its side's root.
    assert np.linalg.norm((u - 0.5) * 12**0.5, 2) < 2.03 * 512**0.5
    corners = [u[r::2, c::2].ravel() for r in (0, 1) for c in (0, 1)]
    counts, _ = np.histogramdd(corners, bins=5, range=[[0, 1]] * 4)
    assert stats.chisquare(counts.ravel()).pvalue > ALPHA


@torch_only
def test_each_element_is_uniform_over_steps():
    series = np.hstack(
        [u.reshape(300, -1) for u in sample_uniform([(8, 8), (8,), ()], 300)]
    )
    assert stats.kstest(series, "uniform").pvalue.min() > ALPHA / series.shape[1]
    assert_independent(series[0::2], series[1::2])


def test_no_seed_follows_set_random_seed():
    def sample_first_step(global_seed):
        keras.utils.set_random_seed(global_seed)
        return [sample_uniform([(4,)], seed=None)[0].tolist() for _ in range(2)]

    one, next_one = sample_first_step(1)
    assert sample_first_step(1) == [one, next_one]
    assert one != next_one
    assert one != sample_first_step(2)[0]
