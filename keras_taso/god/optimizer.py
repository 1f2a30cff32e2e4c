"""Gradient Omissive Descent."""

import math
import sys
import warnings
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_taso._backend import Tensor, Variable, apply_updates, backend
from keras_taso._backend.base_optimizer import WholeStepOptimizer
from keras_taso._backend.rounding import HALF_DTYPES, round_to_dtype
from keras_taso._backend.update_spec import UpdateSpec
from keras_taso._utils import validation
from keras_taso._utils.validation import (
    build_argument_error,
    validate_boolean,
    validate_number,
)
from keras_taso.god import migration, rng
from keras_taso.god.radii import RadiusView
from keras_taso.god.rules import RULES
from keras_taso.god.rules.base import RuleConfig, Step
from keras_taso.god.selection import RadiusScaling, VariableSelection


@keras.saving.register_keras_serializable(package="keras_taso")
class GOD(WholeStepOptimizer):
    """Gradient Omissive Descent: steps that omit the gradient's size.

        each step:  w -= learning_rate * R[unit] * u
        epoch end:  if the epoch's loss rose:
                        R[unit] *= shrink if the unit's cost rose else grow

    A unit is an index of a variable's last axis, and its cost is a mean of its
    squared gradients. `GODCallback` runs the epoch-end rule in `fit()`; a
    hand-written loop calls `end_epoch`. A large model stores nothing per weight.

    Args:
        learning_rate: Multiplies every radius. A number or a schedule, best
            `TASO.late(1.0)`.
        rule: What `u` is. `"sign"`: `U(0, 1) * sign(g)`, the paper's algorithm 1.
            `"scaled"`: `g` over the running rms of its row and of its column,
            bounded. `"whitened"`: that, with each hidden matrix replaced by its
            matrix sign. `"auto"`: `"sign"` for the paper's radius, else `"scaled"`.
        initial_radius: `"auto"` follows each variable's shape and scale, and but
            for the sign rule starts small and grows to what the run needs.
            `"paper"` is 1 / (fan-in x fan-out), and a number is used as it is.
        momentum: The decay of a running mean, which costs one slot per weight.
            `"auto"` is 0.9 where that costs little: for a model of up to 2**24
            weights, and else for its variables of up to 2**16. It leaves out
            lookup tables, and is 0 for the sign rule.
        dither: Rounds the scaled or whitened `u` at random to a whole number.
        update_in_backward: On torch, updates each variable as soon as its gradient
            is complete, and frees the gradient. Under XLA it changes nothing.
        shrink: The factor for a unit whose cost rose, above 0 and at most 1. By
            default 0.99 for the sign rule, and for the others 0.3, or less
            after a short epoch, down to a tenth of the radius.
        grow: The factor for the other units, 1 or more. By default 1.01 for the
            sign rule, and 1 for the others.
        seed: Fixes the random bits. `None` follows `keras.utils.set_random_seed`.
        name: The optimizer's name.
        **kwargs: The arguments of every Keras optimizer. `weight_decay` shrinks
            a weight by `learning_rate * R[unit] * weight_decay` a step, so that
            AdamW's usual values carry over.

    Example:

    >>> weights = keras.Variable([1.0, 1.0, 1.0])
    >>> optimizer = GOD(initial_radius=0.125, momentum=0)
    >>> optimizer.apply([keras.ops.array([300.0, -0.002, 0.0])], [weights])
    >>> weights.numpy().tolist()
    [0.875, 1.125, 1.0]

    Reference: Lado and Segura, "Gradient Omissive Descent is a Minimization
    Algorithm", 2019, doi:10.5121/ijscai.2019.8103. Only the sign rule is theirs.
    """

    def __init__(
        self,
        learning_rate: Any = 1.0,
        *,
        rule: str = "auto",
        initial_radius: str | float = "auto",
        momentum: str | float = "auto",
        dither: bool = False,
        update_in_backward: bool = False,
        shrink: float | None = None,
        grow: float | None = None,
        seed: int | None = None,
        name: str = "GOD",
        **kwargs: Any,
    ) -> None:
        if not callable(learning_rate):
            learning_rate = validation.validate_non_negative(
                "learning_rate", learning_rate
            )
        super().__init__(
            learning_rate=learning_rate,
            update_in_backward=validate_boolean(
                "update_in_backward", update_in_backward
            ),
            name=None if name is None else validation.validate_string("name", name),
            **validation.validate_optimizer_arguments(kwargs),
        )
        if not (
            isinstance(initial_radius, str) and initial_radius in ("auto", "paper")
        ):
            expected = '"auto", "paper" or a number above 0'
            initial_radius = validate_number(
                "initial_radius", initial_radius, expected, lambda x: x > 0
            )
        if seed is not None:
            seed = validation.validate_integer("seed", seed, minimum=0)
        if shrink is not None:
            expected = "above 0 and at most 1"
            shrink = validate_number("shrink", shrink, expected, lambda x: 0 < x <= 1)
        if grow is not None:
            grow = validate_number("grow", grow, "1 or more", lambda x: x >= 1)
        if not (isinstance(rule, str) and rule in ("auto", *RULES)):
            raise build_argument_error("rule", rule, f"one of {('auto', *RULES)}")
        self.initial_radius, self.seed = initial_radius, seed
        if not (isinstance(momentum, str) and momentum == "auto"):
            expected = '"auto", or at least 0 and under 1'
            momentum = validate_number(
                "momentum", momentum, expected, lambda x: 0 <= x < 1
            )
        self.momentum = momentum
        self.dither = validate_boolean("dither", dither)
        self._shrink, self._grow = shrink, grow
        self._infers_rule_on_load = rule == "auto"
        if rule == "auto":
            rule = "sign" if initial_radius == "paper" and not self.dither else "scaled"
        if self.dither and not RULES[rule].supports_dither:
            raise build_argument_error("dither", dither, f'False with rule="{rule}"')
        self.rule = rule

        # "int" is int64 on TensorFlow, which keeps int32 variables off the GPU.
        self._key = self._add_state("key", rng.create_key(seed), "int")
        self._epoch_start = self._add_state("epoch_start", 0, "int")
        self._last_loss = self._add_state("last_loss", np.inf)
        # The variables from this index on are the slots, which `build` adds.
        self._slot_start = len(self._variables)
        self._scalings: tuple[RadiusScaling, ...] = ()
        self._decay_exclusions = VariableSelection()
        # Slot values loaded before `build`, and how many scalings they include.
        self._pending_slots: tuple[np.ndarray, ...] = ()
        self._pending_scaling_count = 0

    @property
    def shrink(self) -> float:
        return self._shrink or RULES[self.rule].default_shrink

    @property
    def grow(self) -> float:
        return self._grow or RULES[self.rule].default_grow

    def _add_state(self, name: str, value: Any, dtype: str = "float32") -> Variable:
        def initialize(shape: Any, dtype: str) -> Any:
            return ops.convert_to_tensor(np.asarray(value, dtype))

        # A name that contained the model variable's would match that one's sharding.
        return self.add_variable(np.shape(value), initialize, dtype, name=name)

    def build(self, variables: Sequence[Variable]) -> None:
        """Creates a few floats for each row and each unit of `variables`."""
        if self.built:
            return
        factors = self._get_radius_factors(variables)
        self._decay_exclusions = exclusions = self._decay_exclusions.bind(variables)
        super().exclude_from_weight_decay(exclusions.variables, exclusions.patterns)
        super().build(variables)
        self._rule_start = len(self._variables)
        self._build_rule(factors)
        self._restore_pending_slots()

    def _get_radius_factors(self, variables: Sequence[Variable]) -> np.ndarray:
        factors = (scaling.get_factors(variables) for scaling in self._scalings)
        return math.prod(factors, start=np.ones(len(variables)))

    def _build_rule(self, radius_factors: np.ndarray) -> None:
        variables = self._get_model_variables()
        config = RuleConfig(
            initial_radius=self.initial_radius,
            momentum=self.momentum,
            dither=self.dither,
            shrink=self._shrink,
            grow=self._grow,
            has_weight_decay=list(map(self._has_weight_decay, variables)),
        )
        self._rule = RULES[self.rule](
            variables, config, radius_factors, self._add_state, self._add_slot
        )
        self._step_graph = backend.create_step_graph(GOD)
        attributes = migration.get_checkpoint_attributes(self._rule, self._get_slots())
        for name, value in attributes.items():
            setattr(self, name, value)

    def _get_slots(self) -> dict[str, Variable]:
        """Returns the rule's variables by name, in their saved order."""
        return {x.name: x for x in self._variables[self._rule_start :]}

    def _apply_step(
        self,
        gradients: dict[int, Tensor],
        learning_rate: Tensor,
        step: Step | None = None,
        finalize: bool = True,
    ) -> Step | None:
        rule = self._rule
        indices = [index for index in gradients if rule.layouts[index].size]
        has_schedule, weight_decay = self._has_schedule(), self.weight_decay or 0.0
        is_continued = step is None and self._record_step()

        def build_updates(rate: Tensor) -> tuple[Step, list[UpdateSpec]]:
            current = step or rule.begin_step(
                backend.read(self._key),
                backend.read(self.iterations),
                rate,
                has_schedule,
                weight_decay,
                may_be_first=not is_continued,
            )
            return current, [
                rule.build_update(current, i, gradients[i]) for i in indices
            ]

        def record_statistics(current: Step, statistics: list[Any]) -> None:
            current.statistics.update(zip(indices, statistics, strict=True))
            if finalize:
                rule.finalize_step(current)

        is_replayable = is_continued and finalize and self._step_graph
        if is_replayable and self._step_graph.run_step(
            (indices, has_schedule, weight_decay),
            [gradients[index] for index in indices],
            learning_rate,
            build_updates,
            record_statistics,
        ):
            return None
        current, specs = build_updates(learning_rate)
        record_statistics(current, apply_updates(specs))
        return current

    def _update_averages(self, averages: list[Variable | None], count: Tensor) -> None:
        rule, iterations = self._rule, backend.read(self.iterations)
        # Keras's first average is the weights themselves.
        rate = 1 - backend.cast(iterations > 0, "float32") * self.ema_momentum
        # Another key, for bits that are independent of the weights' rounding.
        table = rule.rng.generate_table(backend.read(self._key) + 1, count)
        unit_bits = rule.rng.compute_unit_bits(table)
        for index, (average, layout) in enumerate(
            zip(averages, rule.layouts, strict=True)
        ):
            if average is None:
                continue
            old, weights, step_rate = (
                backend.cast(x, layout.compute_dtype)
                for x in (
                    backend.read(average),
                    backend.read(rule.variables[index]),
                    rate,
                )
            )
            new = old + (weights - old) * step_rate
            if layout.dtype in HALF_DTYPES:
                bits = rule.rng.get_row_bits(table, index, rng.ROUNDING_STREAM)
                bits = bits * backend.reshape(unit_bits[index], layout.unit_shape)
                new = round_to_dtype(new, layout.dtype, bits)
            average.assign(new)

    def exclude_from_weight_decay(
        self, var_list: Any = None, var_names: Any = None
    ) -> None:
        """As for any Keras optimizer, and also saved in the config."""
        selection = VariableSelection.from_arguments(var_list, var_names)
        super().exclude_from_weight_decay(selection.variables, selection.patterns)
        self._decay_exclusions = selection

    def radius(self, variable: Variable) -> Variable:
        """Returns the slot that holds one float32 radius per unit of `variable`."""
        if not self.built:
            raise ValueError(
                "GOD has no radii before it is built. Train first, or call "
                "`optimizer.build(model.trainable_variables)`."
            )
        index, rule = self._get_index(variable), self._rule

        def get_factor() -> float:
            with backend.disable_gradients():
                scales = rule.get_weight_scales(backend.read(self.iterations))
                growth = rule.compute_growth(self._has_schedule())
                return float(backend.to_numpy(scales * growth)[index])

        return RadiusView(rule.radii[index], get_factor)

    @property
    def radius_growth(self) -> float:
        """The radii's mean fraction of their full size."""
        if not self.built:
            return math.nan
        with backend.disable_gradients():
            growth = self._rule.compute_growth(self._has_schedule())
        counts = self._rule.unit_counts
        growth = np.broadcast_to(ops.convert_to_numpy(growth), len(counts))
        return float(
            np.mean(np.repeat(growth, counts) * self._rule.get_radius_ratios())
        )

    def scale_radii(
        self, factor: float, var_list: Any = None, var_names: Any = None
    ) -> None:
        """Multiplies the radii of some variables, before or after `build`.

        Args:
            factor: 0 or more. The factors of several calls multiply.
            var_list: Variables.
            var_names: Regular expressions, searched for in each variable's name
                and path, such as `"bias"` or `"encoder/"`.
        """
        factor = validation.validate_non_negative("factor", factor)
        selection = VariableSelection.from_arguments(var_list, var_names)
        if not (selection.paths or selection.patterns):
            raise build_argument_error(
                "var_list", var_list, "given, or else `var_names`"
            )
        scaling = RadiusScaling(factor, selection)
        if self.built:
            factors = scaling.get_factors(self._rule.variables)
            self._rule.scale_radii(factors)
            self._rule.full_radii *= factors
        self._scalings = (*self._scalings, scaling)

    def end_epoch(self, loss: float) -> None:
        """Adapts the radii, given the mean training loss of the epoch just ended.

        Does nothing if no step was taken since the last call. An epoch with a
        non-finite loss is discarded, and changes no radius.
        """
        loss, epoch_steps = np.float32(float(loss)).item(), self._count_epoch_steps()
        if not epoch_steps:
            return
        if math.isfinite(loss):
            self._rule.end_epoch(
                epoch_steps, loss > float(backend.to_numpy(self._last_loss))
            )
            self._last_loss.assign(loss)
        self._rule.costs.assign(np.zeros(self._rule.costs.shape, "float32"))
        self._epoch_start.assign(backend.to_numpy(self.iterations))

    def _count_epoch_steps(self) -> int:
        return int(
            backend.to_numpy(self.iterations) - backend.to_numpy(self._epoch_start)
        )

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        super().finalize_variable_values(var_list)
        # JAX also calls this while an exception interrupts an epoch.
        is_required = RULES[self.rule].requires_end_epoch and sys.exception() is None
        if is_required and self._count_epoch_steps():
            warnings.warn(
                "GOD trained without adapting its radii. Pass "
                "`callbacks=[keras_taso.GODCallback()]` to fit().",
                stacklevel=2,
            )

    def _count_saved_variables(self) -> list[int]:
        formats = migration.list_formats(self._rule, self._get_slots())
        return [self._rule_start + len(shapes) for shapes in formats]

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        for index, value in enumerate(self._pending_slots, len(self.variables)):
            store[str(index)] = value

    def load_own_variables(self, store: Any) -> None:
        """Also loads older formats, and works if only one side was built."""
        if self.built and backend.to_numpy(self.iterations):
            self._infers_rule_on_load = False
        saved = [np.array(store[str(index)]) for index in range(len(store.keys()))]
        start = self._slot_start
        if not migration.assign_if_compatible(self.variables[:start], saved[:start]):
            warnings.warn(
                f"Skipping variable loading for optimizer '{self.name}', because the "
                "saved state is of another optimizer, or of other arguments.",
                stacklevel=2,
            )
            return
        self._pending_slots = tuple(saved[start:])
        self._pending_scaling_count = len(self._scalings)
        if self.built:
            self._restore_pending_slots()

    def _restore_pending_slots(self) -> None:
        saved, self._pending_slots = self._pending_slots, ()
        if not saved:
            return
        keras_slots = self._variables[self._slot_start : self._rule_start]
        variables, count = self._rule.variables, len(keras_slots)
        with backend.enter_init_scope(self):
            state = migration.parse_state(self._rule, self._get_slots(), saved[count:])
            if state and migration.assign_if_compatible(keras_slots, saved[:count]):
                name = migration.infer_rule_name(self._rule, state)
                if self._infers_rule_on_load and name and name != self.rule:
                    self.rule = name
                    self._remove_variables(self._rule_start)
                    self._build_rule(self._get_radius_factors(variables))
                has_trained = bool(backend.to_numpy(self.iterations))
                migration.restore_state(
                    self._rule, self._get_slots(), state, has_trained
                )
                for scaling in self._scalings[self._pending_scaling_count :]:
                    self._rule.scale_radii(scaling.get_factors(variables))
                return
            self._last_loss.assign(np.inf)
        warnings.warn(
            f"Optimizer '{self.name}' starts with fresh radii: the loaded "
            "state is for other trainable variables or other arguments.",
            stacklevel=2,
        )

    def __repr__(self) -> str:
        # All that Keras 2 shows when it refuses this optimizer.
        return f"<keras_taso.GOD {self.name!r}, for Keras 3 models and not tf_keras>"

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "rule": self.rule,
            "initial_radius": self.initial_radius,
            "momentum": self.momentum,
            "dither": self.dither,
            "update_in_backward": self.update_in_backward,
            "shrink": self._shrink,
            "grow": self._grow,
            "seed": self.seed,
            "scalings": [
                {"factor": x.factor, **x.selection.get_config()} for x in self._scalings
            ],
            "weight_decay_exclusions": self._decay_exclusions.get_config(),
            "format_version": validation.FORMAT_VERSION,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        current = migration.migrate_config(config)
        scalings = current.pop("scalings", ())
        exclusions = current.pop("weight_decay_exclusions", {})
        optimizer: Self = super().from_config(current, custom_objects)
        optimizer._decay_exclusions = VariableSelection(**exclusions)
        optimizer._scalings = tuple(
            RadiusScaling(x["factor"], VariableSelection(x["paths"], x["patterns"]))
            for x in scalings
        )
        return optimizer
