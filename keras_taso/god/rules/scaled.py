"""The scaled rule, after Adafactor (arXiv:1804.04235)."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_taso._backend import Tensor, Variable, backend
from keras_taso._backend.reference import EPSILON
from keras_taso._backend.update_spec import Layout, UpdateSpec
from keras_taso.god.radii import REFERENCE_WIDTH
from keras_taso.god.rules.base import Rule, Step
from keras_taso.god.second_moment import FactoredSecondMoment, Preconditioner
from keras_taso.god.sparsity import SparsityDetector
from keras_taso.god.step_size import DistanceEstimator

MATRIX_RADIUS, VECTOR_RADIUS, EMBEDDING_RADIUS = 0.00375, 0.0125, 0.15
MIN_EMBEDDING_WIDTH = 8
# An embedding's lowest radius over a matrix's, so that a misleading name costs little.
MIN_EMBEDDING_RATIO = 0.25
# Below this output count the radius falls, since few errors do not average out.
REFERENCE_OUTPUT_COUNT = 32
# The default `shrink` applies in full after this many steps, down to this ratio.
FULL_SHRINK_STEPS, MIN_RADIUS_RATIO = 200, 0.1
# With `momentum="auto"`, a model up to the first size has buffers for all but its
# tables. In a larger one, only variables up to the second size have them.
AUTO_MOMENTUM, MAX_MOMENTUM_MODEL_SIZE, MAX_MOMENTUM_VARIABLE_SIZE = 0.9, 2**24, 2**16
# Without a schedule, the noise of the last steps stays in the model.
UNSCHEDULED_GROWTH = 0.3


def compute_sample_indices(
    matrix_shape: tuple[int, int], count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `count` elements on diagonals, which cover every row and column."""
    minor_length, major_length = sorted(max(length, 1) for length in matrix_shape)
    diagonal, major = np.divmod(np.arange(count), major_length)
    stride = minor_length // max(math.ceil(count / major_length), 1)
    minor = (major + diagonal * stride) % minor_length
    return (major, minor) if matrix_shape[0] >= matrix_shape[1] else (minor, major)


def _get_table_radius(layout: Layout) -> float:
    return EMBEDDING_RADIUS / max(layout.matrix_shape[1], MIN_EMBEDDING_WIDTH)


def _count_candidate_rows(layout: Layout) -> int:
    """Returns the row count of a tall matrix that may be a table, and else 0."""
    rows, columns = layout.matrix_shape
    is_tall = (layout.rank, layout.row_rank) == (2, 1) and rows > columns > 0
    return rows if is_tall and not layout.is_embedding else 0


def _create_sample_indices(shape: tuple[int, int], count: int) -> tuple[Tensor, Tensor]:
    rows, columns = map(backend.create_constant, compute_sample_indices(shape, count))
    return rows, columns


class ScaledRule(Rule):
    """`u = clip(g / rms)`, with `rms` factored into rows and columns."""

    default_shrink, default_grow = 0.3, 1.0

    def build(self, add_variable: Callable[..., Variable]) -> None:
        self.second_moment = FactoredSecondMoment(self.layouts, add_variable)
        # Unlike `iterations`, this counts only the steps that the moments include.
        self.step_count = add_variable("steps", 0, "int")
        self.estimator, self._sample_indices = None, {}
        if self.config.initial_radius == "auto":
            layouts, buffers = self.layouts, self.momentum_buffers
            momenta = [self.momentum * (i in buffers) for i in range(len(layouts))]
            self.estimator = DistanceEstimator(layouts, momenta, add_variable)
            self._sparsity = SparsityDetector(
                list(map(_count_candidate_rows, layouts)),
                [_get_table_radius(x) / self.compute_auto_radius(x) for x in layouts],
            )
            # Variables of one shape share the constants.
            create_indices = functools.cache(_create_sample_indices)
            for index, x in enumerate(self.layouts):
                indices = create_indices(x.matrix_shape, x.sampled_element_count)
                self._sample_indices[index] = indices

    def choose_auto_momentum(self) -> tuple[float, list[bool]]:
        size = sum(layout.size for layout in self.layouts if not layout.is_table)
        limit = size if size <= MAX_MOMENTUM_MODEL_SIZE else MAX_MOMENTUM_VARIABLE_SIZE
        return AUTO_MOMENTUM, [x.size <= limit and not x.is_table for x in self.layouts]

    def compute_auto_radius(self, layout: Layout) -> float:
        if not layout.is_matrix:
            return VECTOR_RADIUS
        rows, columns = layout.matrix_shape
        width = min(rows / layout.stack_size, columns * layout.stack_size)
        output_count = rows if layout.units_first else columns
        ratio = REFERENCE_WIDTH / max(width, REFERENCE_WIDTH)
        ratio *= min(max(output_count, 1) / REFERENCE_OUTPUT_COUNT, 1)
        radius = MATRIX_RADIUS * math.sqrt(ratio)
        if layout.is_embedding:
            return max(_get_table_radius(layout), MIN_EMBEDDING_RATIO * radius)
        return radius

    def compute_growth(self, has_schedule: bool) -> Tensor:
        if not self.estimator:
            return 1.0
        growth = self.estimator.compute_growth(backend.read(self.step_count))
        return growth if has_schedule else growth * UNSCHEDULED_GROWTH

    def supports_sparse_rows(self, layout: Layout) -> bool:
        return layout.is_table

    def begin_step(self, *args: Any, **kwargs: Any) -> Step:
        step = super().begin_step(*args, **kwargs)
        step.rule_data = Preconditioner(
            self.second_moment, backend.read(self.step_count)
        )
        return step

    def build_update(self, step: Step, index: int, gradient: Tensor) -> UpdateSpec:
        spec = super().build_update(step, index, gradient)
        preconditioner: Preconditioner = step.rule_data
        rows, columns, bound = preconditioner.get_factors(index, spec.sparse_rows)
        row_count, column_count = spec.layout.matrix_shape
        return spec._replace(
            row_factors=rows,
            column_factors=columns,
            bound=bound,
            window_starts=(
                preconditioner.get_window_start(row_count),
                preconditioner.get_window_start(column_count),
            ),
            sample_indices=self._sample_indices.get(index),
        )

    def finalize_step(self, step: Step) -> None:
        super().finalize_step(step)
        preconditioner: Preconditioner = step.rule_data
        spike_factors, ema_length = None, preconditioner.ema_length
        if self.estimator:
            samples = {index: x.sample for index, x in step.statistics.items()}
            gradient, spike_factors = self.estimator.clip_samples(samples, ema_length)
            self.estimator.update_distances(
                gradient,
                step.stored_radii,
                step.weight_scales,
                step.learning_rate,
                step.step_sizes,
                self._sparsity.compute_ratios(step.statistics),
                ema_length,
            )
        preconditioner.update_moments(step.statistics, spike_factors)
        backend.write(self.step_count, backend.read(self.step_count) + 1)

    def compute_unit_costs(self, epoch_steps: int) -> np.ndarray:
        step_count = int(backend.to_numpy(self.step_count))
        return self.second_moment.compute_unit_moments(step_count)

    def limit_radius_factors(self, factors: np.ndarray, epoch_steps: int) -> np.ndarray:
        """Keeps the default `shrink` from stopping a run whose loss is only noisy."""
        if self.config.shrink is not None:
            return factors
        ratios = np.maximum(self.get_radius_ratios(), EPSILON)
        factors = factors ** min(epoch_steps / FULL_SHRINK_STEPS, 1)
        minimum = np.minimum(MIN_RADIUS_RATIO / ratios, 1)
        return np.asarray(np.maximum(factors, minimum), "float32")
