"""Writes plans to schedules, copying a schedule that several optimizers share."""

import copy
import weakref
from dataclasses import replace
from typing import Any

from keras_taso._backend.keras_internals import get_schedule, set_schedule
from keras_taso.taso.plan import RunState
from keras_taso.taso.schedule import TASO


def acquire_schedule(optimizer: Any) -> TASO:
    """Returns the optimizer's TASO. Its previous owner gets a copy of it."""
    schedule: TASO = get_schedule(optimizer)
    owner = schedule.owner and schedule.owner()
    if schedule.given_plan and not schedule.run_state:
        return schedule
    if schedule.owner and owner is not optimizer:
        if owner is not None and get_schedule(owner) is schedule:
            _assign_copy(owner)
        schedule.run_state = None
    schedule.owner = weakref.ref(optimizer)
    return schedule


def _assign_copy(optimizer: Any) -> TASO:
    shared: TASO = get_schedule(optimizer)
    schedule = copy.copy(shared)
    set_schedule(optimizer, schedule)
    schedule.owner, schedule.has_callback = weakref.ref(optimizer), shared.has_callback
    return schedule


def publish_state(optimizer: Any, run_state: RunState) -> Any:
    """Stores `run_state`, and returns the constants that a trace depends on."""
    schedule: TASO = get_schedule(optimizer)
    given = schedule.given_plan
    if given and not schedule.run_state:
        if run_state.plan == given and not run_state.plateaus:
            return _get_trace_key(schedule)
        # A schedule with a full budget is never mutated.
        schedule = _assign_copy(optimizer)
    schedule.run_state, schedule.has_callback = run_state, True
    return _get_trace_key(schedule)


def _get_trace_key(schedule: TASO) -> Any:
    plan = replace(schedule.plan, origin=schedule.plan.first_origin)
    return schedule.get_config() | {"inferred": plan}


def release_schedule(optimizer: Any, has_ended: bool) -> None:
    """Reduces the state to what a saved model holds."""
    schedule: TASO = get_schedule(optimizer)
    if state := schedule.run_state:
        plan = replace(state.plan, period=None)
        has_ended |= state.has_ended
        schedule.run_state = RunState(plan, state.plateaus, has_ended)
        schedule.has_callback = False
