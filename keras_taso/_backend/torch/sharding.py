"""Samples and reduces a `DTensor` without gathering it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from keras_taso._backend.base import Tensor


def get_shard_slices(x: Tensor) -> tuple[slice, ...]:
    """Returns the part of `x` that this process holds."""
    shape, starts = compute_local_shape_and_global_offset(
        x.shape, x.device_mesh, x.placements
    )
    return tuple(slice(i, i + n) for i, n in zip(starts, shape, strict=True))


@dataclass
class _PaddedShard:
    """A local shard, indexed as a whole tensor with zeros in the other shards.

    Only the selected elements are allocated. `shape` is the shape after `reshape`.
    """

    source: Tensor
    shape: tuple[int, ...]

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any, *__: Any) -> Any:
        return getattr(args[0], function.__name__)(*args[1:])

    @property
    def device(self) -> Any:
        return self.source.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reshape(self, shape: Sequence[int]) -> Self:
        return replace(
            self, shape=torch.empty(self.shape, device="meta").view(shape).shape
        )

    def narrow(self, axis: int, start: int, size: int) -> Tensor:
        return self.index_select(axis, slice(start, start + size))

    def index_select(self, axis: int, indices: Any) -> Tensor:
        if axis or isinstance(indices, slice):
            return self[(slice(None),) * axis + (indices,)]
        return self[indices[:, None], :]

    def __getitem__(self, key: Any) -> Tensor:
        """Takes a slice or an index tensor for each axis. The tensors broadcast."""
        key = key if isinstance(key, tuple) else (key,)
        key += (slice(None),) * (len(self.shape) - len(key))
        positions = 0
        for axis, (part, length) in enumerate(zip(key, self.shape, strict=True)):
            if isinstance(part, slice):
                part = torch.arange(*part.indices(length), device=self.device)
                part = part.reshape(-1, *[1] * (len(key) - axis - 1))
            positions = positions * length + part
        local, indices, is_local = self.source.to_local(), [], True
        for axis, part in enumerate(get_shard_slices(self.source)):
            stride = math.prod(self.source.shape[axis + 1 :])
            index = positions // stride % self.source.shape[axis] - part.start
            indices.append(index.clamp(0, local.shape[axis] - 1))
            is_local &= index == indices[-1]
        return torch.where(is_local, local[tuple(indices)], 0)


def sum_over_shards(
    function: Callable[[Tensor], Sequence[Tensor | None]], x: Tensor, is_lazy: bool
) -> list[Tensor | None]:
    """Returns the vectors `function(x)`, and communicates nothing else.

    Args:
        function: Each result is a sum of terms of one element of `x`, which are 0 if
            that element is 0.
        x: A `DTensor` without a pending reduction.
        is_lazy: Whether `function` only reshapes and indexes its argument. If not, it
            gets a copy of the shard, padded to the size of `x`.
    """
    local = x.to_local()
    if is_lazy and local.numel():
        padded: Tensor = _PaddedShard(x, tuple(x.shape))
    else:
        padded = local.new_zeros(x.shape)
        padded[get_shard_slices(x)] = local
    results = function(padded)
    vectors = [result for result in results if result is not None]
    placements = [Partial() if part.is_shard() else part for part in x.placements]
    sums = DTensor.from_local(torch.cat(vectors), x.device_mesh, placements)
    parts = iter(sums.full_tensor().split([len(vector) for vector in vectors]))
    return [None if result is None else next(parts) for result in results]
