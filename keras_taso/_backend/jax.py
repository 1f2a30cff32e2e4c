"""The JAX backend."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from keras_taso._backend.base import Backend, Tensor, Variable, get_value


def _unravel_indices(indices: Tensor, shape: Sequence[int]) -> list[Tensor]:
    """`unravel_index` without its handling of negative and out-of-range indices."""
    result: list[Tensor] = []
    for length in reversed(shape[1:]):
        result.insert(0, jax.lax.rem(indices, length))
        indices = jax.lax.div(indices, length)
    return [indices, *result]


class JaxBackend(Backend):
    def __init__(self) -> None:
        super().__init__(jax.numpy)

    def gather(self, vector: Tensor, indices: Tensor) -> Tensor:
        elements = jax.numpy.asarray(vector).at[indices]
        return elements.get(mode="promise_in_bounds", wrap_negative_indices=False)

    # XLA would gather all of a sharded array to reshape or slice it. These three index
    # the array's own axes, so that only the selected elements cross devices.

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def gather_elements(
        self, x: Tensor, row_rank: int, rows: Tensor, columns: Tensor
    ) -> Tensor:
        rows = _unravel_indices(rows, x.shape[:row_rank])
        return self.gather(x, (*rows, *_unravel_indices(columns, x.shape[row_rank:])))

    @functools.partial(jax.jit, static_argnums=(0, 2, 4, 5))
    def slice_matrix(
        self, x: Tensor, row_rank: int, start: Tensor, size: int, axis: int
    ) -> Tensor:
        shape = x.shape[row_rank:] if axis else x.shape[:row_rank]
        indices = _unravel_indices(start + jax.numpy.arange(size), shape)
        return self._gather_axis(x, indices, axis)

    @functools.partial(jax.jit, static_argnums=(0, 2, 3, 4))
    def slice_strided(self, x: Tensor, row_rank: int, key: slice, axis: int) -> Tensor:
        shape = x.shape[row_rank:] if axis else x.shape[:row_rank]
        indices = np.arange(*key.indices(math.prod(shape)))
        return self._gather_axis(x, np.unravel_index(indices, shape), axis)

    def _gather_axis(self, x: Tensor, indices: Sequence[Tensor], axis: int) -> Tensor:
        if axis:
            return self.gather(x, (..., *indices)).reshape(-1, len(indices[0]))
        return self.gather(x, tuple(indices)).reshape(len(indices[0]), -1)

    def slice_axis(self, x: Tensor, start: Tensor, size: int, axis: int) -> Tensor:
        return jax.lax.dynamic_slice_in_dim(
            x, start, size, axis, allow_negative_indices=False
        )

    def is_on_accelerator(self, x: Tensor) -> bool:
        # A traced array has no device.
        return bool(jax.default_backend() != "cpu")

    def to_numpy(self, variable: Variable) -> np.ndarray:
        value = get_value(variable)
        if not value.is_fully_addressable:
            from jax.experimental import multihost_utils

            value = multihost_utils.process_allgather(value, tiled=True)
        return super().to_numpy(value)

    def is_compiling(self) -> bool:
        return True

    def bypass_trace_cache(self, function: Any) -> Any:
        # JAX reuses the trace of an equal method while its old function is referenced.
        return functools.partial(function)

    def is_traced(self, x: Tensor) -> bool:
        return isinstance(x, jax.core.Tracer)

    def compute_if(
        self, condition: Tensor, compute: Callable[[], Tensor], default: Tensor
    ) -> Tensor:
        if self.is_traced(condition):
            return jax.lax.cond(condition, compute, lambda: default)
        return compute() if condition else default

    def add_optimization_barrier(self, tensors: list[Tensor]) -> list[Tensor]:
        return list(jax.lax.optimization_barrier(tensors))

    def divide_integers(self, a: Tensor, b: Tensor) -> Tensor:
        return jax.lax.div(a, b)

    def is_multiprocess(self) -> bool:
        return bool(jax.process_count() > 1)
