"""The TASO learning rate schedule."""

import copy
import math
import weakref
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_taso._backend import Tensor, backend
from keras_taso._utils import validation
from keras_taso._utils.plotting import get_labeled_axes
from keras_taso.taso import guard
from keras_taso.taso.plan import Plan, RunState, StepLimit

# Past the curve's end, `fit()` may not train below this fraction of the initial rate.
MIN_RATE_FRACTION = 0.01
_UNKNOWN_LENGTH_HINT = (
    " (tf.data gives -1 for infinite data and -2 for an unknown length: count the "
    "batches, or omit it and use `TASOCallback`)"
)


@keras.saving.register_keras_serializable(package="keras_taso")
class TASO(keras.optimizers.schedules.LearningRateSchedule):
    """Training Aware Sigmoid Optimization: a high rate, then a smooth descent.

        epoch = step / steps_per_epoch
        rate  = initial_learning_rate / (1 + exp(alpha * (epoch / epochs - beta)))
                + final_learning_rate

    `TASOCallback` reads `epochs` and `steps_per_epoch` from `fit()`. With both
    given here, or with `total_steps`, no callback is needed, and the schedule is a
    pure function of the step. A `fit()` raises rather than train past the budget
    at under 1% of `initial_learning_rate`.

    Args:
        initial_learning_rate: The height of the descent. A run starts near the
            sum of the two rates.
        epochs: The length of the curve.
        steps_per_epoch: Batches in an epoch, with or without accumulation.
        total_steps: The length of the curve in batches, in place of `epochs`.
        final_learning_rate: The rate that the curve converges to. By default, a
            twentieth of the initial one.
        alpha: The steepness of the descent.
        beta: The fraction of the budget at which the descent is half done.
        warmup_fraction: The fraction of the budget over which the rate rises
            linearly to the curve. The first batch already trains.
        staircase: Whether the curve moves only at whole epochs.
        name: The schedule's name.

    Example:

    >>> schedule = TASO(0.1, epochs=10, steps_per_epoch=100)
    >>> [round(float(schedule(step)), 4) for step in (0, 700, 1000)]
    [0.105, 0.055, 0.0051]

    Reference: Leuchtenberg, "Time Aware Sigmoid Optimization: A New Learning
    Rate Scheduling Method", 2019, equation 3.1. The curve is also that of
    hyperbolic-tangent decay (Hsueh et al., arXiv:1806.01593).
    """

    def __init__(
        self,
        initial_learning_rate: float,
        *,
        epochs: float | None = None,
        steps_per_epoch: int | None = None,
        total_steps: int | None = None,
        final_learning_rate: float | None = None,
        alpha: float = 25.0,
        beta: float = 0.7,
        warmup_fraction: float = 0.0,
        staircase: bool = False,
        name: str = "TASO",
    ) -> None:
        self.initial_learning_rate = validation.validate_positive(
            "initial_learning_rate", initial_learning_rate
        )
        self.epochs = self.steps_per_epoch = self.total_steps = None
        if epochs is not None:
            self.epochs = validation.validate_positive("epochs", epochs)
        if steps_per_epoch is not None:
            self.steps_per_epoch = _validate_steps("steps_per_epoch", steps_per_epoch)
        if total_steps is not None:
            self.total_steps = _validate_steps("total_steps", total_steps)
        if final_learning_rate is None:
            final_learning_rate = self.initial_learning_rate / 20
        self.final_learning_rate = validation.validate_non_negative(
            "final_learning_rate", final_learning_rate
        )
        self.alpha = validation.validate_positive("alpha", alpha)
        self.beta = validation.validate_positive("beta", beta)
        self.warmup_fraction = validation.validate_fraction(
            "warmup_fraction", warmup_fraction
        )
        self.staircase = validation.validate_boolean("staircase", staircase)
        self.name = validation.validate_string("name", name)
        if self.total_steps and self.epochs:
            raise validation.build_argument_error(
                "total_steps", total_steps, "omitted with `epochs`"
            )
        if self.total_steps and self.staircase and not self.steps_per_epoch:
            expected = "given for a `staircase` over `total_steps`"
            raise validation.build_argument_error(
                "steps_per_epoch", steps_per_epoch, expected
            )
        # Set by `TASOCallback`. `owner` is the optimizer that `run_state` belongs to.
        self.run_state: RunState | None = None
        self.owner: weakref.ref[Any] | None = None
        self.has_callback = False

    @classmethod
    def late(cls, initial_learning_rate: float, **kwargs: Any) -> Self:
        """Returns the recommended shape: a short warmup, and a late descent to 0.

        It is `alpha=35, beta=0.9, final_learning_rate=0, warmup_fraction=0.05`.
        `kwargs` go to `TASO`, and override these values.
        """
        shape = {"alpha": 35, "beta": 0.9, "final_learning_rate": 0}
        kwargs = shape | {"warmup_fraction": 0.05} | kwargs
        return cls(initial_learning_rate, **kwargs)

    @property
    def given_plan(self) -> Plan | None:
        """The plan that the constructor arguments define, if they are complete."""
        per_epoch = self.steps_per_epoch
        if self.total_steps:
            return Plan.from_steps(self.total_steps, per_epoch or self.total_steps)
        if self.epochs and per_epoch:
            return Plan.from_steps(self.epochs * per_epoch, per_epoch)
        return None

    @property
    def plan(self) -> Plan:
        """The plan that `TASOCallback` last set, or else `given_plan`."""
        plan = self.run_state.plan if self.run_state else self.given_plan
        if plan is None:
            raise self._build_budget_error("TASO does not know the length of the run")
        return plan

    def _build_budget_error(self, cause: str) -> ValueError:
        return ValueError(
            f"{cause}. Pass `callbacks=[keras_taso.TASOCallback()]` to fit(), or give "
            "TASO `total_steps`, or both `epochs` and `steps_per_epoch`. Received: "
            f"epochs={self.epochs}, steps_per_epoch={self.steps_per_epoch}"
        )

    def validate_run_state(self) -> None:
        """Raises if a budget that `TASOCallback` inferred has been used up."""
        if self.run_state and self.run_state.has_ended and not self.given_plan:
            raise self._build_budget_error("TASO's curve ended with an earlier fit()")

    def get_step_limit(self, plan: Plan) -> StepLimit | None:
        """Returns None if the rate stays above `MIN_RATE_FRACTION` after `plan`."""
        final_fraction = self.final_learning_rate / self.initial_learning_rate
        height = MIN_RATE_FRACTION - final_fraction
        if height < 1e-9 or plan.end == math.inf:
            return None
        # The inverse of the sigmoid, then of the plan's last segment.
        progress = self.beta + math.log(1 / height - 1) / self.alpha
        slope = plan.get_progress(plan.end + 1) - 1
        end = plan.origin + plan.end
        return StepLimit(end, math.ceil(end + max(progress - 1, 0) / slope))

    def __call__(self, step: Tensor = None) -> Tensor:
        if step is None:
            raise ValueError(
                "TASO was called without a step, as a Keras 2 optimizer does. Use "
                "Keras 3 (`import keras`, not `tf_keras`) for optimizer and model."
            )
        if not isinstance(step, keras.Variable):
            step = ops.convert_to_tensor(step)
        elif guard.guard_update(id(step)) and not self.has_callback:
            self.validate_run_state()
        plan = self.plan
        # Integer arithmetic, so that a resumed run rounds identically.
        position = backend.read(step)
        is_periodic = plan.period and backend.is_traced(position)
        if origin := plan.first_origin if is_periodic else plan.origin:
            position = backend.maximum(position - origin, 0)
        if is_periodic:
            position = position % plan.period
        value = position if position.shape else backend.to_scalar_if_on_host(position)
        if isinstance(value, int | float):
            rate = float(self.compute_rate(value))
            return ops.convert_to_tensor(rate, _get_float_dtype())
        return self._evaluate_curve(plan, position, backend, _cast_to_float)

    def compute_rate(self, position: Any) -> Any:
        """Returns the rate `position` steps into the curve, for numbers and arrays."""
        return self._evaluate_curve(self.plan, position, np, lambda x: x)

    def _evaluate_curve(self, plan: Plan, position: Any, xp: Any, to_float: Any) -> Any:
        stair = position
        if self.staircase:
            stair = position - position % plan.steps_per_epoch
        progress = plan.get_progress(to_float(stair), xp.maximum)
        exponent = self.alpha * (progress - self.beta)
        height = self.initial_learning_rate / (1 + xp.exp(xp.minimum(exponent, 80.0)))
        rate = height + self.final_learning_rate
        if self.warmup_fraction:
            # Progress at the end of the step, so that step 0 has a nonzero rate.
            progress = plan.get_progress(to_float(position) + 1, xp.maximum)
            warmup_end = self.warmup_fraction * plan.warmup_scale
            rate = rate * xp.minimum(progress / warmup_end, 1.0)
        return rate

    def plot(self, ax: Any = None) -> Any:
        """Draws the rate over the run, and returns the matplotlib axes.

        Before the budget is known, the x axis is the fraction of the run.
        """
        schedule, xlabel = copy.copy(self), "epoch"
        if self.total_steps:
            xlabel = "step"
        elif not (self.run_state or self.given_plan):
            xlabel = "epoch" if self.epochs else "fraction of the run"
            schedule.staircase &= bool(self.epochs)
            schedule.epochs, schedule.steps_per_epoch = self.epochs or 1, 1000
        plan = schedule.plan
        positions = np.linspace(0, plan.knots[-1][0], 1001)
        unit = 1 if self.total_steps else plan.steps_per_epoch
        ax = get_labeled_axes(ax, xlabel=xlabel, ylabel="learning rate")
        ax.plot(positions / unit, schedule.compute_rate(positions), label=self.name)
        ax.update_datalim([(0, 0)])
        ax.autoscale_view()
        return ax

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"owner": None, "has_callback": False}

    def get_config(self) -> dict[str, Any]:
        return {
            "initial_learning_rate": self.initial_learning_rate,
            "epochs": self.epochs,
            "steps_per_epoch": self.steps_per_epoch,
            "total_steps": self.total_steps,
            "final_learning_rate": self.final_learning_rate,
            "alpha": self.alpha,
            "beta": self.beta,
            "warmup_fraction": self.warmup_fraction,
            "staircase": self.staircase,
            "name": self.name,
            "inferred": self.run_state and self.run_state.get_config(),
            "format_version": validation.FORMAT_VERSION,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        is_format_1 = config.get("format_version") == 1
        config = validation.strip_format_version(config)
        run_state = config.pop("inferred", None)
        schedule = cls(**config)
        parse = RunState.from_format_1 if is_format_1 else RunState.from_config
        schedule.run_state = run_state and parse(run_state)
        return schedule


def _validate_steps(name: str, value: Any) -> int:
    return validation.validate_integer(name, value, hint=_UNKNOWN_LENGTH_HINT)


def _get_float_dtype() -> str:
    # Never float16, whose largest value is 65,504.
    return "float64" if keras.config.floatx() == "float64" else "float32"


def _cast_to_float(position: Tensor) -> Tensor:
    return backend.cast(position, _get_float_dtype())
