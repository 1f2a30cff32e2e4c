"""The factored second moment of a gradient, which the scaled rule divides by.

With `ema` a moving average over steps, and windows of 16 indices that advance on
each step:

    major = ema(mean of g**2 over a window of the minor axis)
    minor = ema(mean of g**2 / major over a window of the major axis), over its mean
    rms   = sqrt(major * minor)

A step uses the moments of earlier steps, so that an update waits for no reduction.
The current gradient counts through the bound: no term of a mean of n squares exceeds
sqrt(n) times the rms. `minor` starts at 1, and weights each window by its mean square,
so that a window without a gradient leaves it unchanged.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_taso._backend import Tensor, Variable, backend, xla
from keras_taso._backend.base import SparseRows
from keras_taso._backend.reference import EPSILON
from keras_taso._backend.update_spec import WINDOW_SIZE, GradientStatistics, Layout
from keras_taso.god.segments import Segments, concatenate_segments, split_array

# After t steps the EMA's length is t**0.7, much like Adafactor's, up to the maximum.
MAX_EMA_LENGTH, EMA_LENGTH_POWER = 1000.0, 0.7
# Table rows use a fixed decay, because most of them rarely get a gradient.
TABLE_DECAY = 1 - 1 / MAX_EMA_LENGTH
_LOG_TABLE_DECAY = math.log(TABLE_DECAY)


def compute_window_start(step: Tensor, length: int) -> Tensor:
    """Spaces windows evenly over an axis, so that the last one ends at `length`."""
    return _locate_window(step, *_get_window_spacing(length))


def _get_window_spacing(length: Any) -> tuple[Any, Any, Any]:
    """Returns the window count, the gap count, and the total of the (negative) gaps."""
    count = -(-length // WINDOW_SIZE)
    return count, count - 1, length - count * WINDOW_SIZE


def _locate_window(step: Tensor, count: Any, gap_count: Any, gap_total: Any) -> Tensor:
    index = step % count
    # Equals index * (length - WINDOW_SIZE) // gap_count, which overflows int32.
    return index * WINDOW_SIZE + index * gap_total // gap_count


def compute_table_moments(
    sums: np.ndarray, last_steps: np.ndarray, step_count: int
) -> np.ndarray:
    """Returns the second moment of each row of a table, from its stored sums."""
    length = MAX_EMA_LENGTH * -math.expm1(_LOG_TABLE_DECAY * max(step_count, 1))
    return np.asarray(
        sums * np.exp(_LOG_TABLE_DECAY * (step_count - last_steps)) / length
    )


class FactoredSecondMoment:
    """The moments. Variables share two buffers, since each buffer slows a step."""

    def __init__(
        self, layouts: Sequence[Layout], add_variable: Callable[..., Variable]
    ) -> None:
        self.layouts = layouts
        self.major_sizes = [layout.major_moment_size for layout in layouts]
        minor_sizes = [layout.minor_moment_size for layout in layouts]
        self.minor_segments = Segments(minor_sizes)
        ids = np.repeat(np.arange(len(layouts)), self.major_sizes)
        self.major_ids = backend.create_constant(ids)
        lengths = {n for x in layouts for n in x.matrix_shape if n > WINDOW_SIZE}
        self.window_lengths = sorted(lengths)
        spacing = _get_window_spacing(np.array(self.window_lengths, "int64"))
        self.window_spacing = list(map(backend.create_constant, spacing))
        self.major = add_variable("major_moments", np.zeros(sum(self.major_sizes)))
        self.minor = add_variable("minor_moments", np.ones(sum(minor_sizes)))
        # Each row's decayed sum of squares, and the step of its last update. The decay
        # is applied on the next read, so a row without a gradient costs nothing.
        self.tables = {
            index: (
                add_variable(f"row_squares_{index}", np.zeros(layout.shape[0])),
                add_variable(f"row_steps_{index}", np.zeros(layout.shape[0]), "int"),
            )
            for index, layout in enumerate(layouts)
            if layout.is_table
        }

    def compute_unit_moments(self, step_count: int) -> np.ndarray:
        """Returns the second moment of each unit of each variable."""
        majors = split_array(backend.to_numpy(self.major), self.major_sizes)
        minors = split_array(backend.to_numpy(self.minor), self.minor_segments.sizes)
        moments = []
        for index, layout in enumerate(self.layouts):
            major, minor = majors[index], minors[index]
            if not layout.size:
                moments.append(np.zeros(layout.unit_count))
                continue
            if layout.is_table:
                sums, last_steps = map(backend.to_numpy, self.tables[index])
                major = compute_table_moments(sums, last_steps, step_count)
            minor = minor if minor.size else np.ones(1)
            rows, columns = layout.swap_if_wide(major, minor)
            units, other = (rows, columns) if layout.units_first else (columns, rows)
            moments.append(units.reshape(-1, layout.unit_count).mean(0) * other.mean())
        return np.concatenate(moments).astype("float32")


class Preconditioner:
    """One step's factors, from the moments after `step_count` steps."""

    def __init__(self, moment: FactoredSecondMoment, step_count: Tensor) -> None:
        self._moment, self._step_count = moment, step_count
        self._window_step = backend.to_scalar_if_on_host(step_count)
        self._step_number = backend.cast(step_count, "float32") + 1
        length = self._step_number**EMA_LENGTH_POWER
        self.ema_length = backend.minimum(length, MAX_EMA_LENGTH)
        self._bound = backend.to_scalar_if_on_host(backend.sqrt(self.ema_length))
        factors = backend.rsqrt(backend.read(moment.major) + EPSILON)
        self._major_factors = xla.split_vector(
            factors, moment.major_sizes, moment.layouts
        )
        factors = backend.rsqrt(backend.read(moment.minor) + EPSILON)
        self._minor_factors = xla.split_vector(
            factors, moment.minor_segments.sizes, moment.layouts
        )
        self._window_starts: dict[int, Tensor] = {}
        if backend.prefers_joined_vectors() and not isinstance(self._window_step, int):
            starts = _locate_window(step_count, *moment.window_spacing)
            self._window_starts.update(zip(moment.window_lengths, starts, strict=True))
        self._table_reads: dict[int, tuple[Tensor, Tensor]] = {}

    def get_window_start(self, length: int) -> Tensor:
        if length <= WINDOW_SIZE:
            return 0
        if length not in self._window_starts:
            self._window_starts[length] = compute_window_start(
                self._window_step, length
            )
        return self._window_starts[length]

    def get_factors(
        self, index: int, rows: SparseRows | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns a variable's row factors, column factors and bound."""
        layout = self._moment.layouts[index]
        major_shape, minor_shape = layout.swap_if_wide(
            layout.row_shape, layout.column_shape
        )
        major, minor, bound = self._major_factors[index], None, self._bound
        if layout.is_table:
            major, bound = self._compute_table_factors(index, rows and rows.indices)
        elif layout.rank != 1:
            major = backend.reshape(major, major_shape)
        if self._moment.minor_segments.sizes[index]:
            minor = backend.reshape(self._minor_factors[index], minor_shape)
        return *layout.swap_if_wide(major, minor), bound

    def _compute_table_factors(self, index: int, rows: Tensor) -> tuple[Tensor, Tensor]:
        sums, last_steps = (backend.read(x, rows) for x in self._moment.tables[index])
        idle_steps = backend.cast(self._step_count - last_steps, "float32")
        sums = sums * backend.exp(_LOG_TABLE_DECAY * idle_steps)
        self._table_reads[index] = sums, rows
        length = MAX_EMA_LENGTH * (
            1 - backend.exp(_LOG_TABLE_DECAY * self._step_number)
        )
        previous_length = backend.maximum((length - 1) / TABLE_DECAY, 1.0)
        factors = backend.rsqrt(sums / previous_length + EPSILON)
        bound = backend.to_scalar_if_on_host(backend.sqrt(length))
        return backend.reshape(factors, (-1, 1)), bound

    def update_moments(
        self, statistics: dict[int, GradientStatistics], spike_factors: Tensor | None
    ) -> None:
        """A variable that is not in `statistics` keeps its moments.

        Args:
            statistics: By variable index.
            spike_factors: One factor per variable for its major mean squares, if any.
        """
        moment, majors, minors = self._moment, {}, {}
        for index, x in statistics.items():
            squares = x.row_squares, x.column_squares
            majors[index], minors[index] = moment.layouts[index].swap_if_wide(*squares)
        for index, (sums, rows) in self._table_reads.items():
            row_sums, last_steps = moment.tables[index]
            factor = 1.0 if spike_factors is None else spike_factors[index]
            backend.write(row_sums, sums * TABLE_DECAY + majors[index] * factor, rows)
            # Written after the read, so that XLA does not copy the array.
            backend.write(
                last_steps, xla.add_dependency(self._step_count + 1, sums), rows
            )
        if any(moment.major_sizes):
            old = backend.read(moment.major)
            new = concatenate_segments(majors, moment.major_sizes, old)
            if spike_factors is not None:
                new = new * backend.gather(spike_factors, moment.major_ids)
            backend.write(moment.major, old + (new - old) / self.ema_length)
        if (segments := moment.minor_segments).total_size:
            old = backend.read(moment.minor)
            new = concatenate_segments(minors, segments.sizes, old)
            means = segments.repeat_values(segments.compute_means(new))
            change = (new - old * means) / (self.ema_length + means)
            backend.write(moment.minor, old + change)
