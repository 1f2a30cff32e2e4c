"""The tiles and the stacks of an update on torch."""

from unittest import mock

import numpy as np
import pytest
from keras import ops

from keras_taso import GOD
from keras_taso._backend import reference
from tests.support import (
    apply_gradients,
    assert_arrays_equal,
    create_zero_variables,
    framework,
    get_values,
    parametrize_god_variants,
    requires_backend,
)

pytestmark = requires_backend("torch")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(37, 11), (3, 200), (2, 3, 9, 7), (300,)])
def test_tiles_change_nothing(monkeypatch, shape, dtype):
    def train():
        optimizer = GOD(dither=True, momentum=0.5, weight_decay=0.1, seed=0)
        variables = create_zero_variables(shape, dtype=dtype)
        for gradient in np.random.default_rng(0).normal(size=(3, *shape)):
            apply_gradients(optimizer, variables, [gradient])
        return get_values([*variables, *optimizer.variables])

    expected = train()
    monkeypatch.setattr("keras_taso._backend.torch.tiled_update.CPU_TILE_SIZE", 50)
    assert_arrays_equal(train(), expected)


@parametrize_god_variants
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_stacks_change_nothing(monkeypatch, variant, dtype):
    shapes = [(), (7,), (37, 11), (3, 20), (2, 3, 5, 7)] * 3

    def train():
        optimizer, rng = (
            GOD(weight_decay=0.1, seed=0, **variant),
            np.random.default_rng(0),
        )
        variables = create_zero_variables(*shapes, dtype=dtype)
        optimizer.exclude_from_weight_decay(variables[1:3])
        with mock.patch.object(
            reference, "compute_update", wraps=reference.compute_update
        ) as spy:
            for _ in range(3):
                apply_gradients(
                    optimizer, variables, [rng.normal(size=x) for x in shapes]
                )
        return get_values([*variables, *optimizer.variables]), spy.call_count / 3

    actual, call_count = train()
    assert call_count == 5 + 2
    monkeypatch.setattr("keras_taso._backend.torch.tiled_update.CPU_STACK_SIZE", 0)
    expected, call_count = train()
    assert call_count == len(shapes)
    assert_arrays_equal(actual, expected)


@pytest.mark.parametrize("shape", [(8192, 1024), (300_000, 16), (16, 300_000)])
def test_no_temporary_is_larger_than_a_tile_of_floats(shape):
    from torch.utils._python_dispatch import TorchDispatchMode

    variables, sizes = create_zero_variables(shape, dtype="bfloat16"), []
    gradient = ops.ones(shape, "bfloat16")
    optimizer = GOD()
    optimizer.build(variables)
    inputs = gradient, *(x.value for x in (*variables, *optimizer.variables))
    input_pointers = {x.untyped_storage().data_ptr() for x in inputs}

    class SizeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if framework.is_tensor(result):
                storage = result.untyped_storage()
                sizes.append(
                    storage.nbytes() * (storage.data_ptr() not in input_pointers)
                )
            return result

    with SizeRecorder():
        optimizer.apply([gradient], variables)
    assert 0 < max(sizes) <= 4 * 2**20
