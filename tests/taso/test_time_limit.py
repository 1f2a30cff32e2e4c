"""`time_limit`, on a clock that the tests control."""

import datetime

import keras
import numpy as np
import pytest

from keras_taso import TASO, TASOCallback
from keras_taso.taso import callback as taso_callback
from keras_taso.taso import time_limit
from keras_taso.taso.planner import Planner
from tests.support import torch_only
from tests.taso.support import (
    assert_rates,
    build_unit_gradient_model,
    compute_full_curve,
    count_traces,
    generate_batches,
    make_ones,
    record_rates,
)

pytestmark = pytest.mark.filterwarnings("error:time_limit", "error:Training ended")


class FakeClock(keras.callbacks.Callback):
    """Advances by `step_time(now)` per batch, plus validation and compilation."""

    def __init__(self, monkeypatch, step_time, compilation=0.0, validation=0.0):
        super().__init__()
        self.now, self.traces, self._trace_count = 0.0, count_traces(monkeypatch), 0
        self._step_time, self._compilation, self._validation = (
            step_time,
            compilation,
            validation,
        )
        for module in (time_limit, taso_callback):
            monkeypatch.setattr(module, "monotonic", lambda: self.now)

    def on_train_batch_begin(self, batch, logs=None):
        self.now += self._compilation * (len(self.traces) > self._trace_count)
        self.now += self._step_time(self.now)
        self._trace_count = len(self.traces)

    def on_test_batch_begin(self, batch, logs=None):
        self.now += self._validation / 2


def get_constant_step_time(_):
    return 0.4


def build_slowdown(time):
    return lambda now: 0.3 if now < time else 0.6


def get_jittered_step_time(now):
    return 0.4 + 0.15 * np.sin(now**2)


def assert_anneals_in_time(monkeypatch, costs, data, **arguments):
    time = FakeClock(monkeypatch, **costs)
    callbacks = [time, TASOCallback(time_limit=datetime.timedelta(seconds=100))]
    if "validation" in costs:
        arguments["validation_data"] = make_ones(2)
    rates = record_rates(
        build_unit_gradient_model(), *data, callbacks=callbacks, **arguments
    )
    assert 95 <= time.now <= 100
    assert rates[-1] < 0.055
    assert (np.diff(rates) <= 1e-6).all()
    assert len(time.traces) <= 7


def test_infinite_generator_anneals_in_time(monkeypatch):
    assert_anneals_in_time(
        monkeypatch,
        {"step_time": build_slowdown(50), "compilation": 2},
        [generate_batches()],
    )


@torch_only
@pytest.mark.parametrize(("length", "epochs"), [(4, 1000), (90, 1000), (1000, 1)])
@pytest.mark.parametrize(
    "costs",
    [
        pytest.param({"step_time": get_constant_step_time}, id="constant"),
        pytest.param(
            {"step_time": get_jittered_step_time, "compilation": 1}, id="jitter"
        ),
        pytest.param(
            {"step_time": get_constant_step_time, "compilation": 20},
            id="slow-compilation",
        ),
        pytest.param(
            {"step_time": get_constant_step_time, "validation": 0.9}, id="validation"
        ),
        pytest.param(
            {"step_time": build_slowdown(40), "compilation": 3}, id="slows-down"
        ),
        pytest.param({"step_time": build_slowdown(91)}, id="slows-at-the-end"),
        pytest.param(
            {"step_time": lambda now: 0.9 if now < 40 else 0.3}, id="speeds-up"
        ),
    ],
)
def test_each_timing_profile_anneals_in_time(monkeypatch, costs, length, epochs):
    assert_anneals_in_time(monkeypatch, costs, make_ones(length), epochs=epochs)


@torch_only
@pytest.mark.parametrize("every", [1, 5])
def test_forecast_includes_validation_time(monkeypatch, every):
    costs = {"step_time": get_constant_step_time, "validation": 4, "compilation": 1}
    assert_anneals_in_time(
        monkeypatch, costs, make_ones(8), epochs=1000, validation_freq=every
    )


@torch_only
@pytest.mark.parametrize(("steps", "replans"), [(950, False), (700, True)])
def test_compile_time_alone_does_not_trigger_a_replan(steps, replans):
    planner = Planner(TASO(1.0), step=0, epoch=0, epochs=1, steps=1000)
    forecast = time_limit.Forecast(steps, steps - 400, slack_steps=40, tolerance=0.35)
    assert planner.fit_to_deadline(0, forecast) == replans


@torch_only
def test_setup_time_counts_toward_the_limit(monkeypatch):
    time = FakeClock(monkeypatch, get_constant_step_time)
    callbacks = [time, TASOCallback(time_limit=100)]
    time.now += 2
    record_rates(build_unit_gradient_model(), epochs=1000, callbacks=callbacks)
    assert 95 <= time.now <= 100


@torch_only
def test_unreached_time_limit_leaves_the_curve_unchanged(monkeypatch):
    callbacks = [
        FakeClock(monkeypatch, get_constant_step_time),
        TASOCallback(time_limit=100),
    ]
    assert_rates(
        record_rates(build_unit_gradient_model(), epochs=5, callbacks=callbacks),
        compute_full_curve(20),
    )


@torch_only
def test_insufficient_time_limit_warns(monkeypatch):
    time = FakeClock(monkeypatch, lambda _: 45)
    with pytest.warns(UserWarning, match="time_limit=100 seconds was too short"):
        record_rates(
            build_unit_gradient_model(),
            epochs=50,
            callbacks=[time, TASOCallback(time_limit=100)],
        )
    assert time.now <= 100


@torch_only
def test_overrunning_validation_is_truncated_with_a_warning(monkeypatch):
    time = FakeClock(monkeypatch, get_constant_step_time, validation=0.4)
    callbacks = [time, TASOCallback(time_limit=100)]
    with pytest.warns(UserWarning, match="truncated the last validation"):
        record_rates(
            build_unit_gradient_model(),
            *make_ones(999),
            validation_data=make_ones(99),
            callbacks=callbacks,
        )
    assert time.now <= 100


@torch_only
def test_exhausted_generator_warns(monkeypatch):
    callbacks = [
        FakeClock(monkeypatch, get_constant_step_time),
        TASOCallback(time_limit=100),
    ]
    with pytest.warns(UserWarning, match="repeat it or give its length"):
        record_rates(
            build_unit_gradient_model(TASO.late(1)),
            (make_ones(1) for _ in range(30)),
            callbacks=callbacks,
        )


@torch_only
def test_time_limit_does_not_stretch_a_descent_that_patience_began(monkeypatch):
    callback = TASOCallback(monitor="loss", patience=3, time_limit=100)
    callbacks = [FakeClock(monkeypatch, get_constant_step_time), callback]
    assert (
        len(record_rates(build_unit_gradient_model(), epochs=1000, callbacks=callbacks))
        == 4 * 7
    )


@torch_only
@pytest.mark.parametrize("epoch_end_seconds", [2.7, 8])
def test_run_that_is_mostly_callbacks_anneals_in_time(monkeypatch, epoch_end_seconds):
    time = FakeClock(monkeypatch, lambda _: 0.001)

    def sleep(epoch, logs):
        # The first is slower, so the first plan is too short.
        time.now += epoch_end_seconds * (1 if epoch else 2)

    sleeper = keras.callbacks.LambdaCallback(on_epoch_end=sleep)
    callbacks = [time, TASOCallback(time_limit=100), sleeper]
    rates = record_rates(build_unit_gradient_model(), epochs=1000, callbacks=callbacks)
    assert 95 <= time.now <= 100
    assert rates[-1] < 0.055


def test_rate_is_readable_after_a_run_on_infinite_data(monkeypatch):
    model = build_unit_gradient_model(TASO.late(1))
    time = FakeClock(monkeypatch, get_constant_step_time)
    callbacks = [time, TASOCallback(time_limit=100)]
    rates = record_rates(model, generate_batches(), callbacks=callbacks)
    assert 95 <= time.now <= 100
    assert 0.01 < rates[-1] < 0.05
    assert float(model.optimizer.learning_rate) < rates[-1]
