"""What all rules share: radii, momentum, random bits and the epoch-end update."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from keras_taso._backend import Tensor, Variable, backend, xla
from keras_taso._backend.rounding import HALF_DTYPES
from keras_taso._backend.update_spec import GradientStatistics, Layout, UpdateSpec
from keras_taso.god import radii, rng
from keras_taso.god.layout import infer_layouts


class RuleConfig(NamedTuple):
    """GOD's arguments of the same names, and whether each variable decays."""

    initial_radius: str | float
    momentum: str | float
    dither: bool
    shrink: float | None
    grow: float | None
    has_weight_decay: Sequence[bool]


@dataclass
class Step:
    """The values that one step's updates share. It holds no gradient."""

    learning_rate: Tensor
    # Per variable: the learning rate times the growth.
    step_sizes: Tensor
    # By variable: each unit's radius, times the step size and the weight scale.
    radii: Sequence[Tensor]
    # The stored radii of all the units, concatenated.
    stored_radii: Tensor
    weight_scales: Tensor
    weight_decay: float
    random_table: Tensor | None
    unit_bits: Sequence[Tensor]
    statistics: dict[int, GradientStatistics] = field(default_factory=dict)
    rule_data: Any = None


class Rule(abc.ABC):
    """The state and the mathematics of `w -= learning_rate * R[unit] * u`.

    `R[unit]` is the unit's entry in `radii`, times its variable's entry in
    `weight_scales`, times its variable's growth. A step changes only the last two.
    Keras saves variables by position, so their order here is the saved format.
    """

    default_shrink: float
    default_grow: float
    supports_dither = True
    # Whether `u` is random even without `dither`.
    is_stochastic = False
    # Whether the radii adapt only in `end_epoch`.
    requires_end_epoch = False

    def __init__(
        self,
        variables: Sequence[Variable],
        config: RuleConfig,
        radius_factors: np.ndarray,
        add_variable: Callable[..., Variable],
        add_slot: Callable[[str, Variable, str], Variable],
    ) -> None:
        self.variables, self.config = variables, config
        self.layouts = layouts = infer_layouts(variables)
        if isinstance(config.momentum, str):
            self.momentum, has_momentum = self.choose_auto_momentum()
        else:
            self.momentum = config.momentum
            has_momentum = [config.momentum > 0] * len(layouts)
        self.unit_counts = [layout.unit_count for layout in layouts]
        unit_ids = np.repeat(np.arange(len(layouts), dtype="int32"), self.unit_counts)
        self._unit_ids = backend.create_constant(unit_ids)
        self._scale_estimator = None
        if config.initial_radius == "auto":
            self._scale_estimator = radii.WeightScaleEstimator(variables, layouts)
            initial_radii = list(map(self.compute_auto_radius, layouts))
        elif config.initial_radius == "paper":
            initial_radii = radii.compute_paper_radii(layouts)
        else:
            initial_radii = [float(config.initial_radius)] * len(layouts)
        self.full_radii = radius_factors * initial_radii
        self._has_random_direction = self.is_stochastic or config.dither
        has_half_dtype = any(layout.dtype in HALF_DTYPES for layout in layouts)
        self._is_random = self._has_random_direction or has_half_dtype
        self.rng = rng.CounterBasedRng(layouts if self._is_random else [])

        self.radii = [
            add_variable(f"radius_{index}", np.full(count, self.full_radii[index]))
            for index, count in enumerate(self.unit_counts)
        ]
        self.costs = add_variable("costs", np.zeros(sum(self.unit_counts)))
        self.last_costs = add_variable("last_costs", np.zeros(sum(self.unit_counts)))
        self.momentum_buffers = {
            index: add_slot(f"momentum_{index}", variables[index], layout.compute_dtype)
            for index, layout in enumerate(layouts)
            if has_momentum[index]
        }
        self.weight_scales = add_variable("weight_scales", np.ones(len(layouts)))
        self.build(add_variable)

    def build(self, add_variable: Callable[..., Variable]) -> None:  # noqa: B027
        """Adds the rule's own variables, with `add_variable(name, value, dtype)`."""

    @abc.abstractmethod
    def compute_auto_radius(self, layout: Layout) -> float:
        """Returns the full size of an auto radius, for weights of the base rms."""

    @abc.abstractmethod
    def compute_unit_costs(self, epoch_steps: int) -> np.ndarray:
        """Returns each unit's cost after an epoch of `epoch_steps` steps."""

    def choose_auto_momentum(self) -> tuple[float, list[bool]]:
        """Returns the decay of `momentum="auto"`, and whether each variable has it."""
        return 0.0, [False] * len(self.layouts)

    def compute_growth(self, has_schedule: bool) -> Tensor:
        """Returns each variable's fraction of its full radius, or one for them all."""
        return 1.0

    def supports_sparse_rows(self, layout: Layout) -> bool:
        """Whether a row without a gradient keeps its weights and its state."""
        return False

    def begin_step(
        self,
        key: Tensor,
        iterations: Tensor,
        learning_rate: Tensor,
        has_schedule: bool,
        weight_decay: float,
        may_be_first: bool,
    ) -> Step:
        scales = backend.read(self.weight_scales)
        if may_be_first:
            scales = self.get_weight_scales(iterations)
        step_sizes = learning_rate * self.compute_growth(has_schedule)
        step_radii, stored_radii = self._multiply_radii(scales * step_sizes)
        table = self.rng.generate_table(key, iterations) if self._is_random else None
        unit_bits = [] if table is None else self.rng.compute_unit_bits(table)
        return Step(
            learning_rate,
            step_sizes,
            step_radii,
            stored_radii,
            scales,
            weight_decay,
            table,
            unit_bits,
        )

    def _multiply_radii(self, factors: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        """Returns a `Step`'s `radii` and `stored_radii`, for per-variable `factors`."""
        stored = [backend.read(radius) for radius in self.radii]
        joined = backend.concatenate(stored, 0)
        if backend.prefers_joined_vectors():
            products = joined * backend.gather(factors, self._unit_ids)
            return backend.split(products, self.unit_counts), joined
        parts = xla.split_vector(factors, [1] * len(stored), self.layouts)
        pairs = zip(stored, parts, strict=True)
        return [radius * factor for radius, factor in pairs], joined

    def build_update(self, step: Step, index: int, gradient: Tensor) -> UpdateSpec:
        """Returns a variable's spec, to which a subclass adds the fields of `u`."""
        layout, buffer = self.layouts[index], self.momentum_buffers.get(index)
        weight_decay = step.weight_decay if self.config.has_weight_decay[index] else 0.0
        rows, shape = None, layout.shape
        if backend.has_sparse_rows(gradient):
            if (
                self.supports_sparse_rows(layout)
                and buffer is None
                and not weight_decay
            ):
                gradient, rows = backend.sum_sparse_rows(gradient, layout.compute_dtype)
            else:
                gradient = backend.convert_to_dense(gradient)
        gradient = backend.ensure_shape(gradient, (None, *shape[1:]) if rows else shape)
        radius = step.radii[index]
        if layout.units_first or not layout.rank:
            radius = backend.reshape(radius, layout.unit_shape)
        bits, table = {}, step.random_table
        if self._has_random_direction:
            stream = rng.DIRECTION_STREAM
            bits["direction_bits"] = self.rng.get_row_bits(table, index, stream, rows)
        if layout.dtype in HALF_DTYPES:
            stream = rng.ROUNDING_STREAM
            bits["rounding_bits"] = self.rng.get_row_bits(table, index, stream, rows)
        if bits:
            bits["unit_bits"] = backend.reshape(
                step.unit_bits[index], layout.unit_shape
            )
        return UpdateSpec(
            variable=self.variables[index],
            gradient=gradient,
            layout=layout,
            sparse_rows=rows,
            radius=radius,
            weight_decay=weight_decay,
            momentum_buffer=buffer,
            momentum=self.momentum,
            dither=self.config.dither,
            **bits,
        )

    def finalize_step(self, step: Step) -> None:
        """Updates the rule's state from `step.statistics`."""
        backend.write(self.weight_scales, step.weight_scales)

    def get_weight_scales(self, iterations: Tensor) -> Tensor:
        """The scales follow the weights until the first step, and are then fixed."""
        stored = backend.read(self.weight_scales)
        is_first = backend.to_scalar_if_on_host(backend.cast(iterations, "float32")) < 1
        if not self._scale_estimator or is_first is False:
            return stored
        measure = self._scale_estimator.measure_scales
        if is_first is True:
            return measure()
        return backend.compute_if(is_first, measure, stored)

    def scale_radii(self, factors: np.ndarray) -> None:
        """Multiplies each variable's stored radii by its entry in `factors`."""
        unit_factors = np.repeat(factors, self.unit_counts).astype("float32")
        backend.multiply_vectors(self.radii, unit_factors)

    def get_radius_ratios(self) -> np.ndarray:
        """Returns each unit's stored radius over its full radius."""
        stored = np.concatenate([backend.to_numpy(radius) for radius in self.radii])
        full = np.repeat(self.full_radii, self.unit_counts)
        return np.asarray(np.divide(stored, full, np.ones(len(full)), where=full > 0))

    def end_epoch(self, epoch_steps: int, has_loss_increased: bool) -> None:
        """The epoch-end half of algorithm 1. A NaN cost counts as an increase."""
        costs = self.compute_unit_costs(epoch_steps)
        last_costs = backend.to_numpy(self.last_costs)
        if has_loss_increased:
            shrink = self.config.shrink or self.default_shrink
            grow = self.config.grow or self.default_grow
            factors = np.where(costs <= last_costs, grow, shrink).astype("float32")
            factors = self.limit_radius_factors(factors, epoch_steps)
            backend.multiply_vectors(self.radii, factors)
        self.last_costs.assign(np.where(np.isfinite(costs), costs, last_costs))

    def limit_radius_factors(self, factors: np.ndarray, epoch_steps: int) -> np.ndarray:
        return factors
