"""Measures step times, and forecasts the steps that fit in `time_limit`."""

import collections
import math
from dataclasses import astuple, dataclass
from time import monotonic

# Fractions of `time_limit`.
TEARDOWN_FRACTION = 0.01  # reserved for the work after the last epoch
DEFAULT_EPOCH_END_FRACTION = 0.025  # assumed until an epoch's end has been timed
FORECAST_INTERVAL_FRACTION = 0.005
MIN_WINDOW_FRACTION = 0.015  # the moving-average window of the step time
MAX_SLACK_FRACTION = 0.04  # may remain after the curve's end without extending it
# Upper bounds on the time that `fit()` is assumed to spend before any callback.
MAX_SETUP_FRACTION, MAX_SETUP_SECONDS = 0.025, 2.0
# The fraction of the remaining time that a new plan reserves for jitter.
JITTER_MARGIN = 0.03
# The relative error in the remaining steps that justifies a recompilation. The fine
# one applies once the remaining time has halved since the last one.
COARSE_TOLERANCE, FINE_TOLERANCE = 0.35, 0.04


@dataclass(frozen=True)
class Forecast:
    """The steps that fit in the remaining time, and a plan's allowed error."""

    steps: float
    steps_if_replanned: float
    slack_steps: float
    tolerance: float

    def scale_steps(self, factor: int) -> Forecast:
        steps, replanned, slack = (factor * x for x in astuple(self)[:3])
        return Forecast(steps, replanned, slack, self.tolerance)


class RunTimer:
    """Times executions, compilations and epoch ends separately."""

    def __init__(self, limit: float, earliest_start: float) -> None:
        """`fit()` began between `earliest_start` and now."""
        self._limit = limit
        now = monotonic()
        self._last_event = self._last_forecast = self._last_batch_end = now
        setup = min(now - earliest_start, MAX_SETUP_FRACTION * limit, MAX_SETUP_SECONDS)
        self._deadline = now - setup + limit * (1 - TEARDOWN_FRACTION)
        # Seconds and steps of recent executions, and their sums.
        self._window: collections.deque[tuple[float, int]] = collections.deque()
        self._window_seconds, self._window_steps = 0.0, 0
        self._execution_time = self._first_execution_time = 0.0
        self._is_compiling = self._last_batch_may_compile = True
        self._window_start = self._fine_tolerance_time = math.inf
        # Seconds from an epoch's last batch to the next one's start.
        self._epoch_end_seconds: float | None = None
        self._validation_seconds = 0.0
        self._validation_period = 0
        self._validation_batch_ends: list[float] = []
        self._ended_epoch: int | None = None
        # The part of an epoch's end that callbacks listed after ours take.
        self._trailing_seconds = 0.0

    def expect_compilation(self) -> None:
        self._is_compiling = self._last_batch_may_compile = True

    def record_replan(self) -> None:
        self._fine_tolerance_time = self._time_left / 2

    def record_execution(self, count: int) -> None:
        now = self._last_batch_end = monotonic()
        seconds, self._last_event = now - self._last_event, now
        if self._is_compiling:
            self._is_compiling, self._first_execution_time = False, seconds
            self._window_start = min(self._window_start, now)
            return
        is_outlier = seconds > self._compile_time / 2 > 5 * self._execution_time > 0
        if is_outlier and self._last_batch_may_compile:
            # A partial last batch triggered a compilation.
            self._last_batch_may_compile = False
            return
        self._execution_time = seconds
        self._window.append((seconds, count))
        self._window_seconds += seconds
        self._window_steps += count
        window = max(MIN_WINDOW_FRACTION * self._limit, self._time_left / 12)
        while self._window_seconds - self._window[0][0] >= window:
            seconds, count = self._window.popleft()
            self._window_seconds -= seconds
            self._window_steps -= count

    def should_stop_validation(self) -> bool:
        batch_ends = self._validation_batch_ends
        batch_ends.append(monotonic())
        batch_time = batch_ends[-1] - batch_ends[-2] if len(batch_ends) > 1 else 0.0
        return self._time_left + self._limit * TEARDOWN_FRACTION / 2 < batch_time

    def record_epoch_end(self, epoch: int) -> None:
        self._ended_epoch, self._last_batch_may_compile = epoch, False
        self._last_event = monotonic()
        self._time_epoch_end(epoch, self._last_event + self._trailing_seconds)

    def record_epoch_begin(self) -> None:
        """Times the previous epoch's end again, to include later callbacks."""
        if self._ended_epoch is not None:
            now = monotonic()
            self._time_epoch_end(self._ended_epoch, now)
            self._trailing_seconds = now - self._last_event
            self._validation_batch_ends, self._last_event = [], now

    def _time_epoch_end(self, epoch: int, end_time: float) -> None:
        seconds, times = end_time - self._last_batch_end, self._validation_batch_ends
        if not times:
            self._epoch_end_seconds = seconds
            return
        self._validation_period = self._validation_period or epoch + 1
        if epoch + 1 == self._validation_period and len(times) > 1:
            # Excludes the compilation in the first validation's first batch.
            seconds -= max(times[0] - self._last_batch_end - (times[1] - times[0]), 0.0)
        self._validation_seconds = seconds
        self._epoch_end_seconds = self._epoch_end_seconds or 0.0

    @property
    def _time_left(self) -> float:
        return self._deadline - monotonic()

    @property
    def _seconds_per_step(self) -> float:
        return max(self._window_seconds / max(self._window_steps, 1), 1e-9)

    @property
    def _compile_time(self) -> float:
        return max(self._first_execution_time - self._execution_time, 0.0)

    def _estimate_epoch_end(self, epoch: int) -> float:
        """Returns the seconds of validation and callbacks at the end of `epoch`."""
        if self._epoch_end_seconds is None:
            return DEFAULT_EPOCH_END_FRACTION * self._limit
        period = self._validation_period
        has_validation = period and (epoch + 1) % period == 0
        return self._validation_seconds if has_validation else self._epoch_end_seconds

    def is_out_of_time(self, epoch: int, batches: int, length: int | None) -> bool:
        """Whether one more execution, and its epoch's end, would exceed the limit."""
        required = 1.25 * (self._execution_time or self._first_execution_time)
        if not batches:
            required += self._trailing_seconds
        if self._last_batch_may_compile and batches + 1 == length:
            required += self._compile_time
        return self._time_left < required + 1.1 * self._estimate_epoch_end(epoch)

    def is_forecast_due(self) -> bool:
        now = monotonic()
        # If epoch ends take most of the time, the window would fill too late.
        has_estimate = self._window_seconds >= MIN_WINDOW_FRACTION * self._limit or (
            self._window_steps > 0
            and self._ended_epoch is not None
            and now - self._window_start >= MIN_WINDOW_FRACTION * self._limit
        )
        interval = FORECAST_INTERVAL_FRACTION * self._limit
        if not has_estimate or now - self._last_forecast < interval:
            return False
        self._last_forecast = now
        return True

    def get_forecast(self, epoch: int, batches: int, length: int | None) -> Forecast:
        seconds, cursor = self._time_left, (epoch, batches, length)
        seconds_if_replanned = (seconds - self._compile_time) * (1 - JITTER_MARGIN)
        steps = self._count_steps(seconds, *cursor)
        return Forecast(
            steps,
            # The last step uses the rate at position `end - 1`.
            self._count_steps(seconds_if_replanned, *cursor) - 1,
            steps * MAX_SLACK_FRACTION * self._limit / seconds,
            FINE_TOLERANCE if seconds < self._fine_tolerance_time else COARSE_TOLERANCE,
        )

    def _count_steps(
        self, seconds: float, epoch: int, batches: int, length: int | None
    ) -> float:
        steps, step_time = 0.0, self._seconds_per_step
        if self._epoch_end_seconds is None:
            length = None
        if length:
            period = self._validation_period or 1
            end_seconds = sum(map(self._estimate_epoch_end, range(period)))
            cycle = period * length * step_time + end_seconds
            cycles = max(seconds // cycle - 1, 0)
            steps, seconds = cycles * period * length, seconds - cycles * cycle
        while True:
            end_seconds = self._estimate_epoch_end(epoch)
            capacity = max(seconds - 1.1 * end_seconds, 0.0) / step_time
            if not length or capacity <= length - batches:
                return steps + math.floor(capacity)
            steps += length - batches
            seconds -= (length - batches) * step_time + end_seconds
            epoch, batches = epoch + 1, 0
