"""Chooses the variables that an update processes together."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_taso._backend import backend
from keras_taso._backend.update_spec import UpdateSpec

# The most weights that are whitened together. On torch, each takes up to 40 bytes.
MAX_WHITENED_BATCH_SIZE = 2**23


def is_model_parallel() -> bool:
    distribution = keras.distribution.distribution()
    return isinstance(distribution, keras.distribution.ModelParallel)


def group_specs(specs: Sequence[UpdateSpec], max_size: int = 0) -> list[list[int]]:
    """Partitions the indices of `specs` into batches that differ only in tensors.

    A batch of several variables has at most `max_size` weights, unless it is whitened.
    """
    # Joining variables that are sharded on different axes would redistribute them.
    if is_model_parallel():
        return [[index] for index in range(len(specs))]
    batches: list[list[int]] = []
    open_batches: dict[Any, list[int]] = {}
    for index, spec in enumerate(specs):
        x, limit = spec.layout, max_size
        if spec.orthogonalize:
            # A CPU gains nothing from a batch, which overflows its cache.
            limit = MAX_WHITENED_BATCH_SIZE * backend.is_on_accelerator(spec.gradient)
        axes = x.shape, x.row_rank, x.stack_size, x.units_first, x.is_table
        key = axes, x.dtype, spec.weight_decay, spec.momentum_buffer is None
        batch = open_batches.get(key)
        if batch is None or (len(batch) + 1) * x.size > limit:
            batch = open_batches[key] = []
            batches.append(batch)
        batch.append(index)
    return batches
