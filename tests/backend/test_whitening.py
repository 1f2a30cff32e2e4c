"""Whitening as an accelerator runs it: in bfloat16, and in batches."""

import weakref

import keras
import numpy as np
import pytest

from keras_taso import GOD
from keras_taso._backend import backend, batching
from tests.support import (
    apply_gradients,
    create_zero_variables,
    framework,
    requires_backend,
)

SHAPES = [(24, 40), (40, 24), (24, 40), (40,), (2, 48, 20), (2, 48, 20), (24, 40)]


def run_step(monkeypatch, is_on_accelerator):
    """Returns the weights' changes, and each whitened stack's shape and dtype."""
    calls, add_matmul = [], backend.add_matmul

    def record_call(x, *args, beta, alpha):
        if alpha == 1:
            calls.append((tuple(x.shape), keras.backend.standardize_dtype(x.dtype)))
        return add_matmul(x, *args, beta=beta, alpha=alpha)

    rng = np.random.default_rng(0)
    gradients = [rng.normal(0.5, size=shape) for shape in SHAPES]
    with monkeypatch.context() as patch:
        patch.setattr(backend, "add_matmul", record_call)
        if is_on_accelerator:
            patch.setattr(backend, "is_on_accelerator", lambda _: True)
        optimizer = GOD(rule="whitened", initial_radius=1)
        changes = apply_gradients(optimizer, create_zero_variables(*SHAPES), gradients)
    return changes, calls[::5]


def test_bfloat16_batches_match_a_cpus_float32_matrices(monkeypatch):
    expected, stacks = run_step(monkeypatch, is_on_accelerator=False)
    assert [dtype for _, dtype in stacks] == ["float32"] * 6
    # Two matrices of the first shape fit in a batch, and three do not.
    monkeypatch.setattr(batching, "MAX_WHITENED_BATCH_SIZE", 3 * 24 * 40 - 1)
    actual, stacks = run_step(monkeypatch, is_on_accelerator=True)
    shapes = [(2, 24, 40), (1, 40, 24), (2, 48, 20), (2, 48, 20), (1, 24, 40)]
    assert stacks == [(shape, "bfloat16") for shape in shapes]
    for left, right in zip(actual, expected, strict=True):
        assert np.linalg.norm(left - right) < 0.05 * np.linalg.norm(right)
        assert np.linalg.norm(left) == pytest.approx(np.linalg.norm(right), rel=1e-5)


@requires_backend("torch")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_temporaries_of_batches_stay_within_the_documented_bound(dtype):
    from torch.utils._python_dispatch import TorchDispatchMode

    storages, totals = weakref.WeakSet(), []

    class MemoryRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            is_alias = any(x.alias_info for x in function._schema.returns)
            if framework.is_tensor(result) and not is_alias:
                storages.add(result.untyped_storage())
                totals.append(sum(storage.nbytes() for storage in storages))
            return result

    # The meta device counts as an accelerator, and allocates nothing.
    with keras.device("meta"):
        variables = create_zero_variables(*[(1024, 1024)] * 24, dtype=dtype)
        gradients = list(map(keras.ops.ones_like, variables))
        optimizer = GOD(rule="whitened", momentum=0.9, dither=True, weight_decay=0.1)
        optimizer.build(variables)
        with MemoryRecorder():
            optimizer.apply(gradients, variables)
    assert 100 * 2**20 < max(totals) < 320 * 2**20
