"""Recognizes a lookup table under any name, by its rows without a gradient."""

from collections.abc import Sequence

import numpy as np

from keras_taso._backend import Tensor, backend
from keras_taso._backend.update_spec import GradientStatistics
from keras_taso.god.segments import Segments, concatenate_segments


class SparsityDetector:
    """Divides a radius by the fraction of its variable's rows that have a gradient."""

    def __init__(self, row_counts: Sequence[int], max_ratios: Sequence[float]) -> None:
        """`max_ratios` holds each variable's radius as a table over its own radius."""
        self._sizes = [n * (x > 1) for n, x in zip(row_counts, max_ratios, strict=True)]
        self._segments = Segments([size for size in self._sizes if size])
        self._zeros = backend.create_constant(np.zeros(sum(self._sizes), "float32"))
        ids = np.maximum(np.cumsum(np.sign(self._sizes)) - 1, 0)
        self._segment_ids = backend.create_constant(ids)
        limits = np.where(self._sizes, max_ratios, 1).astype("float32")
        self._max_ratios = backend.create_constant(limits)

    def compute_ratios(self, statistics: dict[int, GradientStatistics]) -> Tensor:
        """Returns one factor per variable, which is 1 if it has no gradient at all."""
        if not self._segments.total_size:
            return 1.0
        squares = {index: x.row_squares for index, x in statistics.items()}
        squares = concatenate_segments(squares, self._sizes, self._zeros)
        densities = self._segments.compute_means(backend.cast(squares > 0, "float32"))
        densities = backend.gather(densities, self._segment_ids)
        ratios = backend.where(densities > 0, 1 / densities, 1.0)
        return backend.minimum(ratios, self._max_ratios)
