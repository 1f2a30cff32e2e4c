"""Joins one short vector per variable, so that one operation serves them all."""

from collections.abc import Sequence

import numpy as np

from keras_taso._backend import Tensor, backend


def split_array(array: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    """Returns consecutive segments of a NumPy vector, one for each of `sizes`."""
    return np.split(array, np.cumsum(sizes, dtype="int64"))[:-1]


def concatenate_segments(
    segments: dict[int, Tensor], sizes: Sequence[int], default: Tensor
) -> Tensor:
    """Joins `segments` by index. A missing one is taken from the vector `default`."""
    parts, start = [], 0
    for index, size in enumerate(sizes):
        if size:
            part = (
                segments[index] if index in segments else default[start : start + size]
            )
            parts.append(backend.cast(part, "float32"))
        start += size
    return backend.concatenate(parts, 0) if parts else default


class Segments:
    """Segment operations on a vector that joins one short vector per variable."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes, self.total_size = tuple(sizes), sum(sizes)
        self._ids = backend.create_constant(np.repeat(np.arange(len(sizes)), sizes))
        # Padded to a matrix, because a GPU's segment sum is not deterministic.
        lengths = np.array(sizes, "int64")[:, None]
        starts = np.cumsum(lengths)[:, None] - lengths
        offsets = np.arange(max(sizes, default=0))
        indices = np.maximum(starts + np.minimum(offsets, lengths - 1), 0)
        self.padded_shape = indices.shape
        self._padded_indices = backend.create_constant(indices.ravel())
        self._mask = backend.create_constant((offsets < lengths).astype("float32"))
        counts = np.maximum(sizes, 1).astype("float32")
        self._counts = backend.create_constant(counts)

    def pad(self, vector: Tensor) -> Tensor:
        """Returns one row for each segment, padded with zeros."""
        padded = backend.gather(vector, self._padded_indices)
        return backend.reshape(padded, self.padded_shape) * self._mask

    def compute_means(self, vector: Tensor) -> Tensor:
        return backend.reduce_sum(self.pad(vector), 1) / self._counts

    def repeat_values(self, values: Tensor) -> Tensor:
        """Repeats one value per segment over that segment's elements."""
        return backend.gather(values, self._ids)
