"""`apply_updates` for TensorFlow and JAX, and the workarounds for XLA.

`make h100` shows the effect of those for a GPU, and `test_xla.py` that of the others.
"""

import itertools
import math
from collections.abc import Sequence

import keras
import numpy as np

from keras_taso._backend import Tensor, backend, reference
from keras_taso._backend.batching import group_specs, is_model_parallel
from keras_taso._backend.update_spec import GradientStatistics, Layout, UpdateSpec

# A smaller gradient is not worth freeing early.
MIN_FREED_SIZE = 2**17
# The most variables whose statistics share a GPU kernel.
MAX_GROUP_LENGTH = 12


def apply_updates(specs: Sequence[UpdateSpec]) -> list[GradientStatistics]:
    specs = [_alias_sample_indices(spec, index) for index, spec in enumerate(specs)]
    statistics = list(map(reference.compute_statistics, specs))
    groups = _group_statistics(specs)
    for indices in group_specs(specs):
        batch = [specs[index] for index in indices]
        outputs = reference.compute_updates(batch, list(map(_read_variables, batch)))
        for index, spec, results in zip(indices, batch, outputs, strict=True):
            if group := groups.get(index):
                statistics[group], results[0] = _add_barrier(
                    statistics[group], results[0], spec
                )
            for variable, result in zip(spec.get_variables(), results, strict=True):
                backend.write(variable, result, _get_rows(spec))
    return statistics


def _is_xla_program() -> bool:
    return backend.compiles_with_xla and backend.is_compiling()


def _is_gpu_program(x: Tensor) -> bool:
    return _is_xla_program() and backend.is_on_accelerator(x)


def _is_freed_early(spec: UpdateSpec) -> bool:
    is_large = spec.layout.size >= MIN_FREED_SIZE and not spec.sparse_rows
    return is_large and _is_xla_program()


def _get_rows(spec: UpdateSpec) -> Tensor:
    return spec.sparse_rows and spec.sparse_rows.indices


def _read_variables(spec: UpdateSpec) -> list[Tensor]:
    return [backend.read(x, _get_rows(spec)) for x in spec.get_variables()]


def alias_tensor(x: Tensor, layout: Layout, tag: int) -> Tensor:
    """Returns `x`, uncopied, as an operand that XLA identifies with no other `tag`'s.

    A GPU merges kernels that share an operand, and then needs all their gradients.
    That is harmless for a small `layout`, which gets `x` itself.
    """
    if layout.size < MIN_FREED_SIZE or not _is_gpu_program(x):
        return x
    return backend.add_optimization_barrier([x, np.int32(tag)])[0]


def _alias_sample_indices(spec: UpdateSpec, tag: int) -> UpdateSpec:
    if not spec.sample_indices:
        return spec
    rows, columns = (alias_tensor(x, spec.layout, tag) for x in spec.sample_indices)
    return spec._replace(sample_indices=(rows, columns))


def _group_statistics(specs: Sequence[UpdateSpec]) -> dict[int, slice]:
    """Returns, by its first index, each run of statistics that shares a barrier.

    On a GPU, small variables join the large one before them, whose gradient is later.
    """
    if not (specs and _is_gpu_program(specs[0].gradient)):
        return {i: slice(i, i + 1) for i, x in enumerate(specs) if _is_freed_early(x)}
    starts = [0]
    for index, spec in enumerate(specs[1:], 1):
        if _is_freed_early(spec) or index - starts[-1] == MAX_GROUP_LENGTH:
            starts.append(index)
    return {i: slice(i, end) for i, end in itertools.pairwise([*starts, len(specs)])}


def _add_barrier(
    statistics: list[GradientStatistics], weights: Tensor, spec: UpdateSpec
) -> tuple[list[GradientStatistics], Tensor]:
    """Makes each use of `statistics` wait for the new `weights` of a large variable.

    XLA would compute all the statistics first, and keep each gradient for its update.
    """
    fields = [x for each in statistics for x in each if x is not None]
    vectors = [backend.cast(x, "float32") for x in fields]
    sizes = [x.shape[0] for x in vectors]
    # Concatenated, they take one GPU kernel. A count of sparse rows may be unknown.
    is_joined = _is_gpu_program(weights) and all(sizes)
    tensors = [backend.concatenate(vectors, 0)] if is_joined else vectors
    if _is_freed_early(spec):
        # A conversion after the barrier would be another pass over the weights. That
        # includes one from a convolution's memory layout, which a vector cannot have.
        weights = backend.cast(weights, spec.layout.dtype)
        if spec.layout.rank > 3 and not is_model_parallel():
            weights = backend.reshape(weights, (-1,))
        *tensors, weights = backend.add_optimization_barrier([*tensors, weights])
        weights = backend.reshape(weights, spec.layout.shape)
    else:
        tensors = backend.add_optimization_barrier(tensors)
    parts = iter(backend.split(tensors[0], sizes) if is_joined else tensors)
    return [
        GradientStatistics(*(None if x is None else next(parts) for x in each))
        for each in statistics
    ], weights


def split_vector(
    vector: Tensor, sizes: Sequence[int], layouts: Sequence[Layout]
) -> Sequence[Tensor]:
    """Returns one part for each variable, which may be None if it is empty.

    XLA cannot inline the offsets, so it compiles one kernel for each variable shape.
    """
    if not _is_xla_program():
        return backend.split(vector, sizes)
    starts = np.cumsum(sizes) - sizes

    def slice_part(start: np.int32, size: int, layout: Layout) -> Tensor:
        source = alias_tensor(vector, layout, int(start))
        (offset,) = backend.add_optimization_barrier([start])
        return backend.slice_axis(source, offset, size, 0)

    parts = zip(starts.astype("int32"), sizes, layouts, strict=True)
    return [slice_part(start, size, x) if size else None for start, size, x in parts]


def add_dependency(x: Tensor, dependency: Tensor) -> Tensor:
    """Returns `x` plus zeros that XLA can compute only after `dependency`."""
    dtype = keras.backend.standardize_dtype(x.dtype)
    return x + backend.cast(dependency < -math.inf, dtype)


def materialize_tensor(x: Tensor) -> Tensor:
    """Returns the 32-bit tensor `x`, which XLA then computes only once.

    XLA inlines cheap operations into each consumer, on a CPU even through its own
    barriers, but never an integer division. This one is by a 1 that it cannot infer.
    """
    if not backend.is_compiling():
        return x
    bits = backend.bitcast(x, backend.bits_dtype)
    return backend.bitcast(backend.divide_integers(bits, (bits | 1) & 1), x.dtype)
