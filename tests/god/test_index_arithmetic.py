"""No index overflows int32, up to 2^31 steps and 2^31 weights in a variable."""

import keras
import numpy as np
import pytest
from keras import ops

from keras_taso import GOD
from keras_taso._backend import backend
from keras_taso.god import rng
from keras_taso.god.second_moment import compute_window_start
from tests.support import apply_gradients, framework, get_values, requires_backend

MAX_INT32 = 2**31 - 1


@pytest.mark.parametrize("length", [17, 40, 256_000, 256_001, MAX_INT32, 2**31])
def test_window_starts_equal_those_of_unbounded_integers(length):
    count = -(-length // 16)
    steps = [0, 1, 8_390, count // 2, count - 2, count - 1, count, MAX_INT32]
    starts = compute_window_start(ops.array(steps, "int32"), length)
    expected = [step % count * (length - 16) // (count - 1) for step in steps]
    assert ops.convert_to_numpy(starts).tolist() == expected


def test_counters_wrap_past_int32():
    counters = np.arange(2**31 - 2, 2**31 + 2).astype(backend.bits_dtype)
    assert (rng._hash_range(2**31 - 2, 4) == rng._hash_bits(counters)).all()


def test_the_last_steps_before_the_int32_limit_have_the_size_of_the_radius():
    variables = [keras.Variable("zeros", (40, 20), name=x) for x in ("embeddings", "w")]
    optimizer = GOD(initial_radius=1, momentum=0, dither=True)
    optimizer.build(variables)
    for variable in optimizer.variables:
        if variable.name in ("iteration", "steps", "row_steps_0"):
            variable.assign(np.full(variable.shape, MAX_INT32 - 3))
        elif variable.name in ("major_moments", "row_squares_0"):
            variable.assign(
                np.full(variable.shape, 1000 if "row" in variable.name else 1)
            )
    for _ in range(3):
        steps = apply_gradients(optimizer, variables, [1, 1])
        np.testing.assert_allclose(np.mean(steps, (1, 2)), 1, rtol=0.02)
    assert get_values([optimizer.iterations]) == [MAX_INT32]


@requires_backend("jax")
@pytest.mark.parametrize("rule", ["sign", "scaled"])
def test_a_step_on_2_to_the_31_weights_lowers(rule):
    shape = 2**16, 2**15
    # Under a stateless scope a variable allocates nothing.
    scope = keras.StatelessScope(initialize_variables=False).__enter__()
    variable = keras.Variable("zeros", shape, "bfloat16")
    scope.__exit__(None, None, None)
    optimizer = GOD(rule=rule)
    optimizer.build([variable])
    weights = [framework.ShapeDtypeStruct(shape, "bfloat16")]
    step = framework.jit(optimizer.stateless_apply)
    lowered = step.lower(get_values(optimizer.variables), weights, weights)
    assert lowered.out_info[0][0].shape == shape
