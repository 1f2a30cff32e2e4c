"""Updates one schedule's plan during one `fit()`, from step counts alone."""

import math
from dataclasses import replace

import numpy as np

from keras_taso.taso.plan import Plan, PlateauState, RunState, StepLimit
from keras_taso.taso.schedule import TASO
from keras_taso.taso.time_limit import Forecast

# The epoch length assumed for data of unknown length, until an epoch is counted.
DEFAULT_STEPS_PER_EPOCH = 100
# The progress at which such a plan pauses until the first `time_limit` forecast.
MAX_PROGRESS_BEFORE_FORECAST = 0.02
# Each correction recompiles the step, so drift under this fraction is ignored.
DRIFT_TOLERANCE = 0.01
# A larger relative change of the epoch length discards earlier measurements.
LENGTH_RESET_THRESHOLD = 0.3
EPSILON = 1e-6


class Planner:
    """Creates a plan, and corrects it as training proceeds.

    Attributes:
        plan: The plan for the coming steps.
        position: The plan position at which the current epoch starts.
        epoch_length: The expected optimizer steps per `fit()` epoch, if known.
        steps_per_batch: The optimizer's steps in one call of `train_step`.
    """

    def __init__(
        self,
        schedule: TASO,
        *,
        step: int,
        epoch: int,
        epochs: int,
        steps: int | None,
        steps_per_execution: int = 1,
        skips_steps: bool = False,
        has_time_limit: bool = False,
        min_epochs: int | None = None,
    ) -> None:
        """Starts with the optimizer at `step` and `fit()` at `epoch` of `epochs`.

        With `patience`, `min_epochs` is the length of the shortest possible run.
        """
        # A copy, since another optimizer may take ownership of the schedule.
        self._schedule = TASO.from_config(schedule.get_config())
        self._step, self._epoch, self._epochs = step, epoch, epochs
        self._batches_per_epoch, self._min_epochs = steps, min_epochs
        self._steps_per_execution = steps_per_execution
        self._skips_steps, self._has_time_limit = skips_steps, has_time_limit
        self._has_full_budget = schedule.given_plan is not None
        # Whether `position` advances by optimizer steps, or by whole epochs.
        self._counts_steps = self._has_full_budget or bool(schedule.steps_per_epoch)
        self._epoch_lengths: list[int] = []
        self._epochs_since_rescale = 0
        self._create_plan(steps_per_batch=1)

    def _create_plan(self, steps_per_batch: int) -> None:
        schedule, step, epoch = self._schedule, self._step, self._epoch
        self.steps_per_batch = steps_per_batch
        self._plateaus: dict[str, PlateauState] = {}
        steps = self._batches_per_epoch and self._batches_per_epoch * steps_per_batch
        spans_fits = bool(schedule.epochs or schedule.total_steps)
        previous = schedule.run_state if epoch or (spans_fits and step) else None
        self.epoch_length = self._estimate_epoch_length(previous, steps)
        length = self.epoch_length or DEFAULT_STEPS_PER_EPOCH
        per_epoch = schedule.steps_per_epoch or length
        self.plan = schedule.given_plan or Plan.from_steps(
            (schedule.epochs or self._epochs) * per_epoch, per_epoch
        )
        if self._min_epochs and not spans_fits:
            # `epochs` is only a cap, so the warmup is sized for the shortest run.
            scale = min(self._min_epochs / self._epochs, 1.0)
            self.plan = replace(self.plan, warmup_scale=scale)
        self._budget_epochs = self.plan.end / self.plan.steps_per_epoch
        self.position = self._get_start_position(previous, spans_fits)
        if previous:
            self._restore_state(previous, spans_fits)
        self._align_origin()
        self._unpaused_plan: Plan | None = None
        if not (self.epoch_length or self._counts_steps):
            self._pause_until_counted()
        elif schedule.run_state and not (spans_fits or epoch or self._skips_steps):
            self._set_period(schedule.run_state.plan)

    def measure_steps_per_batch(self, step: int, batches: int) -> None:
        """Replans if the first `batches` brought the optimizer several steps each."""
        steps_per_batch = (step - self._step) // batches
        if steps_per_batch > self.steps_per_batch:
            self._create_plan(steps_per_batch)

    def _estimate_epoch_length(
        self, previous: RunState | None, steps: int | None
    ) -> int | None:
        """Returns `steps`, unless earlier epochs give a more exact count."""
        counted = None
        if previous and previous.plan.end < math.inf and not self._counts_steps:
            counted = previous.plan.steps_per_epoch
        elif self._epoch and self._step and self._step % self._epoch == 0:
            counted = self._step // self._epoch
        # On infinite data, Keras rounds an epoch up to whole executions.
        if steps and not (counted and 0 <= counted - steps < self._steps_per_execution):
            return steps
        return counted

    def _get_start_position(self, previous: RunState | None, spans_fits: bool) -> float:
        step, epoch, per_epoch = self._step, self._epoch, self.plan.steps_per_epoch
        has_total_steps = bool(self._schedule.total_steps)
        if previous and (not epoch or has_total_steps):
            elapsed_steps = step - previous.plan.origin
            return elapsed_steps * per_epoch / previous.plan.steps_per_epoch
        if not epoch:
            return step if spans_fits else 0
        if has_total_steps:
            return step or epoch * (self.epoch_length or 0)
        return step if step == epoch * (self.epoch_length or 0) else epoch * per_epoch

    def _restore_state(self, previous: RunState, spans_fits: bool) -> None:
        """Restores a descent in progress, and the plateau state up to `position`."""
        plan = previous.plan.rescale_epochs(self.plan.steps_per_epoch)
        now = self.position + EPSILON
        if plan.end <= now or (previous.has_ended and plan.is_resized):
            if not (spans_fits or plan.is_resized) and now < plan.end + 1:
                self._check_extension()
            return
        if plan.is_resized and plan.knots[-2][0] > now:
            return
        if plan.is_resized:
            end = self.plan.end
            is_shorter = now < end < plan.end
            self.plan = plan.replace_end(self.position, end) if is_shorter else plan
        now_in_epochs = now / plan.steps_per_epoch
        self._plateaus = {
            p.monitor: p for p in previous.plateaus if p.best_epoch <= now_in_epochs
        }

    def _check_extension(self) -> None:
        is_past_beta = self.plan.get_progress(self.position) >= self._schedule.beta
        if is_past_beta or self._epochs == self._epoch + 1:
            raise ValueError(
                "TASO inferred its budget from the previous fit()'s `epochs`, and its "
                "curve has ended. To train in several calls, pass their total as "
                "`TASO(rate, epochs=...)`. For a new curve, omit "
                f"`initial_epoch`. Received: initial_epoch={self._epoch}, "
                f"epochs={self._epochs}"
            )

    def _pause_until_counted(self) -> None:
        if self._budget_epochs <= 1 and not self._has_time_limit:
            raise ValueError(
                "TASO cannot fit a curve to one epoch of data of unknown length. "
                "Pass `steps_per_epoch` to fit(), `total_steps` to TASO or "
                "`time_limit` to TASOCallback. Received: epochs=1"
            )
        self._unpaused_plan, step_count = self.plan, float(DEFAULT_STEPS_PER_EPOCH)
        if self._has_time_limit:
            step_count = min(step_count, MAX_PROGRESS_BEFORE_FORECAST * self.plan.end)
        self.plan = self.plan.pause_at(self.position + step_count)

    def _set_period(self, previous: Plan) -> None:
        """Makes the plan periodic if it equals `previous`, to avoid recompiling."""
        period = int(self.plan.end)
        if previous.knots == self.plan.knots and not self._counts_steps:
            self.plan = replace(self.plan, period=period)

    def _align_origin(self) -> None:
        """Sets the plan's origin so that the optimizer's step maps to `position`."""
        # Quantized, so that a run resumed from weights alone gets the same origin.
        grid = max(int(self.plan.end * DRIFT_TOLERANCE), 1) if self._skips_steps else 1
        origin = round((self._step - round(self.position)) / grid) * grid
        self.plan = replace(self.plan, origin=origin)

    def end_epoch(
        self, epoch: int, step: int, batches: int, is_complete: bool = True
    ) -> None:
        """Advances past `epoch`, which ended at optimizer step `step`. Idempotent.

        `batches` is Keras's count, which is rounded up to whole executions. An
        incomplete epoch does not update `epoch_length`.
        """
        if epoch < self._epoch:
            return
        length, self._step, self._epoch = step - self._step, step, epoch + 1
        if self._skips_steps and not self._has_full_budget:
            min_length = batches - self._steps_per_execution + 1
            length = max(length, min_length, min(self.epoch_length or batches, batches))
        if length != self.epoch_length:
            self.plan = replace(self.plan, period=None)
        if self._counts_steps or not is_complete:
            max_length = DEFAULT_STEPS_PER_EPOCH if self._unpaused_plan else length
            self.position += min(length, max_length)
            self.epoch_length = length if is_complete and length else self.epoch_length
        else:
            self.position += self.plan.steps_per_epoch
            self._record_epoch_length(length)
        if self._skips_steps and self.plan.end < math.inf:
            self._align_origin()

    def _record_epoch_length(self, length: int) -> None:
        """Records an epoch's length, and rescales the plan if it has drifted."""
        self._epoch_lengths.append(length)
        self._epochs_since_rescale += 1
        drift = sum(self._epoch_lengths[-self._epochs_since_rescale :])
        drift -= self._epochs_since_rescale * self.plan.steps_per_epoch
        if not self._unpaused_plan and abs(drift) <= DRIFT_TOLERANCE * self.plan.end:
            return
        self.plan, self._unpaused_plan = self._unpaused_plan or self.plan, None
        if abs(length / self.plan.steps_per_epoch - 1) > LENGTH_RESET_THRESHOLD:
            self._epoch_lengths = [length]
        self.epoch_length = max(round(np.mean(self._epoch_lengths)), 1)
        self.position = self.position * self.epoch_length / self.plan.steps_per_epoch
        self.plan = self.plan.rescale_epochs(self.epoch_length)
        self._epochs_since_rescale = 0
        self._align_origin()

    @property
    def _epoch_stride(self) -> int:
        """The plan positions per `fit()` epoch."""
        return (self._counts_steps and self.epoch_length) or self.plan.steps_per_epoch

    def update_plateau_state(
        self, monitor: str, score: float, min_delta: float, patience: int, descent: int
    ) -> None:
        """Ends the curve in `descent` epochs once `score` has reached a plateau."""
        if self._is_descending:
            return
        now = self.position / self.plan.steps_per_epoch
        stride = self._epoch_stride / self.plan.steps_per_epoch
        plateau = self._plateaus.get(monitor, PlateauState(monitor, None, now - stride))
        best = math.inf if plateau.best is None else plateau.best
        if math.isfinite(score) and score < best - min_delta:
            plateau = PlateauState(monitor, score, now)
        elif now - plateau.best_epoch >= patience * stride - EPSILON:
            plateau = replace(plateau, reached=True)
        self._plateaus[monitor] = plateau
        end = self.position + descent * self._epoch_stride
        if plateau.reached and end < self.plan.end:
            self.plan = self.plan.replace_end(self.position, end)

    def fit_to_deadline(self, batches: int, forecast: Forecast) -> bool:
        """Resizes the rest of the curve to `forecast`. Returns whether it did."""
        batches *= self.steps_per_batch
        forecast = forecast.scale_steps(self.steps_per_batch)
        now, length = self.position + batches, self.epoch_length
        planned_steps = self.plan.end - now
        max_steps = fit_steps = math.inf
        if length:
            fit_steps = (self._epochs - self._epoch) * length - batches
        if self._is_descending:
            max_steps = planned_steps
        elif self._has_full_budget:
            max_steps = self._budget_epochs * self.plan.steps_per_epoch - now
        elif length and (self._schedule.epochs or self._schedule.steps_per_epoch):
            per_epoch = self._schedule.steps_per_epoch or length
            max_steps = self._budget_epochs * per_epoch - now
        finishes_in_time = forecast.steps >= fit_steps and not self.plan.is_resized
        if planned_steps <= 0 or finishes_in_time:
            return False
        target_steps = min(forecast.steps_if_replanned, max_steps, fit_steps)
        final_progress = self.plan.get_progress(now + min(forecast.steps, fit_steps))
        is_too_long = final_progress < 1 - DRIFT_TOLERANCE
        is_too_short = target_steps - planned_steps > forecast.slack_steps
        if target_steps < 1 or not (is_too_long or is_too_short):
            return False
        # The time that a recompilation takes must not itself trigger one.
        steps = forecast.steps if is_too_long else target_steps
        feasible_steps = min(steps, max_steps, fit_steps)
        if abs(planned_steps / feasible_steps - 1) < forecast.tolerance:
            return False
        self.plan = self.plan.replace_end(now, now + target_steps)
        self._counts_steps, self._unpaused_plan = True, None
        return True

    @property
    def _is_descending(self) -> bool:
        return any(plateau.reached for plateau in self._plateaus.values())

    @property
    def _has_ended(self) -> bool:
        return self.position >= self.plan.end - EPSILON

    @property
    def _is_epochs_a_cap(self) -> bool:
        return self._has_time_limit or bool(self._min_epochs)

    @property
    def step_limit(self) -> StepLimit | None:
        """The limit for the coming epoch, if it needs one."""
        plan = self._unpaused_plan or self.plan
        limit = self._schedule.get_step_limit(plan)
        if limit and not self._counts_steps and self.position < plan.end - EPSILON:
            # The budget is in epochs, so an epoch that is longer may overrun it.
            epochs = 1 if self._is_epochs_a_cap else self._epochs - self._epoch
            position = self.position + epochs * plan.steps_per_epoch
            if self._unpaused_plan or position <= plan.end + EPSILON:
                return None
        if not (limit and self._is_epochs_a_cap):
            return limit
        # A plan from a forecast has a margin, which is still worth training on.
        has_margin = (
            self._has_time_limit and plan.is_resized and not self._is_descending
        )
        max_step = limit.max_step if has_margin else math.ceil(limit.end)
        return StepLimit(limit.end, max_step, stops_training=True)

    @property
    def should_stop(self) -> bool:
        """Whether the curve has ended, and the run should end with it."""
        if self.plan.is_resized:
            return self._has_ended and (self._is_descending or not self._has_time_limit)
        return self._has_ended and self._is_epochs_a_cap and bool(self.step_limit)

    @property
    def run_state(self) -> RunState:
        return RunState(self.plan, tuple(self._plateaus.values()), self._has_ended)

    def _compute_rate(self, position: float) -> float:
        self._schedule.run_state = RunState(self.plan)
        return float(self._schedule.compute_rate(max(position, 0)))

    @property
    def rate(self) -> float:
        """The rate of the next step."""
        return self._compute_rate(self._step - self.plan.origin)

    @property
    def is_annealed(self) -> bool:
        """Whether at most 5% of `initial_learning_rate` is left to descend."""
        progress = self.plan.get_progress(self.position)
        warmup_end = self._schedule.warmup_fraction * self.plan.warmup_scale
        if self.plan.end == math.inf or progress < warmup_end:
            return False
        excess_rate = self.rate - self._compute_rate(self.plan.end)
        return excess_rate <= 0.05 * self._schedule.initial_learning_rate
