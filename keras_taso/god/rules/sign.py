"""The sign rule: algorithm 1 of Lado and Segura, 2019."""

import numpy as np

from keras_taso._backend import Tensor, backend
from keras_taso._backend.update_spec import Layout, UpdateSpec
from keras_taso.god.radii import MATRIX_RMS, REFERENCE_WIDTH
from keras_taso.god.rules.base import Rule, Step
from keras_taso.god.segments import concatenate_segments

# The base radius, and the power of the width by which it falls. A unit sums its
# weights' steps, so a wide layer needs shorter ones, more so when momentum aligns them.
RADIUS_WITHOUT_MOMENTUM, RADIUS_WITH_MOMENTUM = (0.002, 0.5), (0.0066, 1.0)


class SignRule(Rule):
    """`u = U(0, 1) * sign(g)`. A unit's cost is its sum of squared gradients."""

    default_shrink, default_grow = 0.99, 1.01
    supports_dither = False
    is_stochastic = requires_end_epoch = True

    def compute_auto_radius(self, layout: Layout) -> float:
        base, power = RADIUS_WITH_MOMENTUM if self.momentum else RADIUS_WITHOUT_MOMENTUM
        if layout.rank < 2:
            return base / 2
        width = max(min(layout.fan_in, layout.unit_count), REFERENCE_WIDTH)
        return float(base * MATRIX_RMS**0.5 * (REFERENCE_WIDTH / width) ** power)

    def build_update(self, step: Step, index: int, gradient: Tensor) -> UpdateSpec:
        spec = super().build_update(step, index, gradient)
        return spec._replace(use_sign=True, returns_unit_squares=True)

    def finalize_step(self, step: Step) -> None:
        super().finalize_step(step)
        costs = backend.read(self.costs)
        squares = {index: x.unit_squares for index, x in step.statistics.items()}
        joined = concatenate_segments(
            squares, self.unit_counts, backend.zeros_like(costs)
        )
        backend.write(self.costs, costs + joined)

    def compute_unit_costs(self, epoch_steps: int) -> np.ndarray:
        return np.asarray(backend.to_numpy(self.costs) / np.float32(epoch_steps))
