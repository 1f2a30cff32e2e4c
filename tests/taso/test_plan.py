"""The plan and its planner, without `fit()`."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_taso import TASO
from keras_taso.taso.plan import Plan, RunState
from keras_taso.taso.planner import Planner
from tests.support import torch_only

pytestmark = torch_only


@given(st.lists(st.tuples(st.floats(0.05, 0.9), st.floats(5, 500)), max_size=4))
def test_replace_end_is_continuous_and_reaches_full_progress(changes):
    plan, start = Plan.from_steps(1000, 10), 0
    for fraction, length in changes:
        start += fraction * (plan.end - start)
        resized, before = plan.replace_end(start, start + length), np.linspace(0, start)
        assert resized.get_progress(before) == pytest.approx(plan.get_progress(before))
        plan = resized
    assert plan.get_progress(plan.end) == pytest.approx(1)
    assert plan.rescale_epochs(30).get_progress(3 * start) == pytest.approx(
        plan.get_progress(start)
    )
    saved = json.dumps(RunState(plan).get_config())
    assert RunState.from_config(json.loads(saved)).plan == plan


def test_paused_plan_has_constant_progress():
    plan = Plan.from_steps(40, 10).pause_at(10)
    assert plan.get_progress(np.array([5, 10, 10**6])) == pytest.approx(
        [0.125, 0.25, 0.25]
    )


def test_format_1_epochs_convert_to_steps():
    saved = {"epochs": 100, "steps_per_epoch": 4, "step_offset": -8, "held_at": None}
    plateau = {"monitor": "loss", "best": 1.0, "best_epoch": 1, "reached": True}
    inferred = RunState.from_format_1(saved | {"resizes": [[3, 5]], "plateau": plateau})
    assert inferred.plan == Plan(
        ((12, pytest.approx(0.03)), (20, 1)), steps_per_epoch=4, origin=8
    )
    assert inferred.plateaus[0].reached


@pytest.mark.parametrize("epochs", [40, 400])
@pytest.mark.parametrize("seed", range(5))
def test_epochs_of_varying_length_need_few_plans(epochs, seed):
    planner = Planner(TASO(1), step=0, epoch=0, epochs=epochs, steps=None)
    step, plans = 0, {planner.plan}
    for epoch, length in enumerate(
        np.random.default_rng(seed).integers(45, 56, epochs)
    ):
        step += length
        planner.end_epoch(epoch, step, length)
        plans.add(planner.plan)
        progress = planner.plan.get_progress(step - planner.plan.origin)
        assert progress == pytest.approx((epoch + 1) / epochs, abs=0.0101)
    assert len(plans) <= 6
