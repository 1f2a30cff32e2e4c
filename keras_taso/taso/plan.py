"""The map from an optimizer's step to TASO's progress, and its saved state."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class Plan:
    """A piecewise-linear map from steps to progress, which is 1 at the curve's end.

    Attributes:
        knots: Pairs of (position, progress) after (0, 0). A position is a number
            of steps since `origin`. The last segment is extrapolated.
        steps_per_epoch: The positions in one epoch.
        origin: The optimizer's step at which the curve starts.
        warmup_scale: A factor on the schedule's `warmup_fraction`.
        period: If set, the curve restarts after this many steps, so that equal
            fit() calls share one compiled step. It is never saved.
        first_origin: The origin of the first of those calls.
    """

    knots: tuple[tuple[float, float], ...]
    steps_per_epoch: int
    origin: int = 0
    warmup_scale: float = 1.0
    period: int | None = None
    first_origin: int = field(init=False)

    def __post_init__(self) -> None:
        # Precomputed: torch.compile recompiles if it reads `origin`, which changes.
        first = self.origin % self.period if self.period else self.origin
        object.__setattr__(self, "first_origin", first)

    @classmethod
    def from_steps(cls, steps: float, steps_per_epoch: int) -> Self:
        return cls(((steps, 1.0),), steps_per_epoch)

    @property
    def end(self) -> float:
        """The position at which progress is 1, or infinity for a paused plan."""
        position, progress = self.knots[-1]
        return position if progress == 1 else float("inf")

    @property
    def is_resized(self) -> bool:
        return len(self.knots) > 1 and self.knots[-1][1] == 1

    def get_progress(self, position: Any, maximum: Any = np.maximum) -> Any:
        """Evaluates the map. For a tensor, pass its backend's `maximum`."""
        progress, previous_slope = 0.0, 0.0
        for (start, low), (end, high) in itertools.pairwise(((0, 0), *self.knots)):
            slope = (high - low) / (end - start)
            if start:
                progress += (slope - previous_slope) * maximum(position - start, 0.0)
            else:
                progress = slope * position
            previous_slope = slope
        return progress

    def replace_end(self, position: float, end: float) -> Self:
        """Returns a plan that is unchanged up to `position`, then linear to `end`."""
        before = [knot for knot in self.knots if knot[0] < position]
        current = [(position, float(self.get_progress(position)))] if position else []
        return replace(self, knots=(*before, *current, (end, 1.0)), period=None)

    def pause_at(self, position: float) -> Self:
        """Returns a plan whose progress is constant after `position`."""
        *knots, _ = self.replace_end(position, position + 1).knots
        return replace(
            self, knots=(*knots, (position + 1, min(knots[-1][1], 1 - 1e-9)))
        )

    def rescale_epochs(self, steps_per_epoch: int) -> Self:
        """Returns a plan with the same progress per epoch at another epoch length."""
        knots = tuple(
            (x * steps_per_epoch / self.steps_per_epoch, y) for x, y in self.knots
        )
        return replace(self, knots=knots, steps_per_epoch=steps_per_epoch)


@dataclass(frozen=True)
class StepLimit:
    """The optimizer steps that bound a curve whose rate decays to nearly 0.

    Attributes:
        end: The curve's end. No `fit()` may start at or after it.
        max_step: The first step that no `fit()` may take.
        stops_training: Whether `fit()` stops at `max_step` instead of raising.
    """

    end: float
    max_step: int
    stops_training: bool = False


@dataclass(frozen=True)
class PlateauState:
    """The best value of one monitor, and whether `patience` has been exceeded."""

    monitor: str
    best: float | None
    best_epoch: float
    reached: bool = False


@dataclass(frozen=True)
class RunState:
    """The state that `TASOCallback` infers, saved under the config key `inferred`."""

    plan: Plan
    plateaus: tuple[PlateauState, ...] = ()
    has_ended: bool = False

    def get_config(self) -> dict[str, Any]:
        return {
            "knots": [list(knot) for knot in self.plan.knots],
            "steps_per_epoch": self.plan.steps_per_epoch,
            "origin": self.plan.origin,
            "warmup_scale": self.plan.warmup_scale,
            "plateaus": [dict(vars(plateau)) for plateau in self.plateaus],
            "has_ended": self.has_ended,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        knots = tuple((position, progress) for position, progress in config["knots"])
        warmup_scale = config.get("warmup_scale", 1.0)
        plan = Plan(knots, config["steps_per_epoch"], config["origin"], warmup_scale)
        plateaus = tuple(PlateauState(**plateau) for plateau in config["plateaus"])
        return cls(plan, plateaus, config["has_ended"])

    @classmethod
    def from_format_1(cls, config: dict[str, Any]) -> Self:
        """Converts a config of format 1, whose unit is the epoch."""
        per_epoch = config["steps_per_epoch"]
        plan = Plan.from_steps(config["epochs"] * per_epoch, per_epoch)
        for start, end in config["resizes"]:
            plan = plan.replace_end(start * per_epoch, end * per_epoch)
        if config["held_at"] is not None:
            plan = plan.pause_at(config["held_at"] * per_epoch)
        plateaus = (PlateauState(**config["plateau"]),) if config["plateau"] else ()
        return cls(replace(plan, origin=-config["step_offset"]), plateaus)
