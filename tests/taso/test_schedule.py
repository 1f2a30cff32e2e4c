import json
import math
import sys

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

from keras_taso import TASO
from tests.support import compile_model, fit_model, torch_only


@given(
    rate=st.floats(1e-5, 10),
    final=st.floats(0, 1),
    alpha=st.floats(1, 60),
    beta=st.floats(0.1, 1.2),
    epochs=st.integers(1, 300),
    per_epoch=st.integers(1, 5000),
    fraction=st.floats(0, 1),
    staircase=st.booleans(),
)
def test_equation_3_1(rate, final, alpha, beta, epochs, per_epoch, fraction, staircase):
    step = int(fraction * epochs * per_epoch)
    k = step // per_epoch if staircase else step / per_epoch
    expected = rate / (1 + math.exp(alpha * (k / epochs - beta))) + final
    schedule = TASO(
        rate,
        epochs=epochs,
        steps_per_epoch=per_epoch,
        final_learning_rate=final,
        alpha=alpha,
        beta=beta,
        staircase=staircase,
    )
    assert float(schedule(step)) == pytest.approx(expected, rel=3e-5, abs=0)
    assert schedule.compute_rate(step) == pytest.approx(expected, rel=1e-9, abs=0)


def test_is_hyperbolic_tangent_decay():
    lower, upper, steps = -7, 3, np.arange(1001)
    expected = 0.1 / 2 * (1 - np.tanh(lower + (upper - lower) * steps / 1000))
    schedule = TASO(
        0.1, epochs=10, steps_per_epoch=100, final_learning_rate=0, alpha=20
    )
    actual = ops.convert_to_numpy(schedule(ops.array(steps)))
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("per_epoch", [3, 41, 391, 60_000])
def test_staircase_changes_at_epoch_boundaries(per_epoch):
    shape = {"epochs": 200, "steps_per_epoch": per_epoch, "alpha": 2}
    stairs, smooth = TASO(1, staircase=True, **shape), TASO(1, **shape)
    starts = ops.array(np.arange(200) * per_epoch)
    for steps in (starts, starts + (per_epoch - 1)):
        actual, expected = map(ops.convert_to_numpy, (stairs(steps), smooth(starts)))
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_default_final_rate_is_a_twentieth():
    schedule = TASO(0.2, epochs=1, steps_per_epoch=1)
    assert float(schedule(2**31 - 1)) == pytest.approx(0.01)


@pytest.mark.parametrize("staircase", [False, True])
def test_warmup_rises_linearly_to_the_curve(staircase):
    shape = {"epochs": 10, "steps_per_epoch": 10, "staircase": staircase}
    warm, cold = TASO(1, warmup_fraction=0.2, **shape), TASO(1, **shape)
    ratios = [float(warm(step) / cold(step)) for step in (0, 4, 9, 19, 20, 90)]
    assert ratios == pytest.approx([0.05, 0.25, 0.5, 1, 1, 1])


def test_steps_beyond_float16_are_counted():
    keras.config.set_floatx("float16")
    schedule = TASO(1, epochs=10, steps_per_epoch=100_000)
    assert float(schedule(700_000)) == pytest.approx(0.55)


def test_total_steps_equals_epochs_times_steps_per_epoch():
    by_steps = TASO(1, total_steps=np.int64(60), warmup_fraction=0.1)
    by_epochs = TASO(1, epochs=6, steps_per_epoch=10, warmup_fraction=0.1)
    assert [float(by_steps(i)) for i in range(70)] == [
        float(by_epochs(i)) for i in range(70)
    ]
    assert TASO.from_config(by_steps.get_config()).total_steps == 60
    with pytest.raises(ValueError, match="`total_steps` must be omitted with `epochs`"):
        TASO(1, total_steps=60, epochs=6)
    with pytest.raises(ValueError, match="`steps_per_epoch` must be given"):
        TASO(1, total_steps=60, staircase=True)


def test_late_defaults_can_be_overridden():
    shape = {"beta": 0.9, "final_learning_rate": 0, "warmup_fraction": 0.05}
    assert TASO.late(2).get_config() == TASO(2, alpha=35, **shape).get_config()
    assert TASO.late(2, alpha=9).get_config() == TASO(2, alpha=9, **shape).get_config()
    assert float(TASO.late(2, total_steps=1)(0)) == pytest.approx(2)


def test_config_round_trips_through_json():
    given = {
        "initial_learning_rate": np.float32(0.5),
        "epochs": np.int64(3),
        "steps_per_epoch": ops.array(7),
        "final_learning_rate": 0,
        "alpha": 10,
        "beta": ops.array(0.25),
        "warmup_fraction": np.array(0.125),
        "staircase": np.True_,
        "name": "mine",
    }
    config = json.loads(json.dumps(TASO(**given).get_config()))
    restored = TASO.from_config(config)
    assert all(getattr(restored, name) == value for name, value in given.items())
    assert restored.get_config() == config


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("initial_learning_rate", v) for v in (-1, 0, math.nan, math.inf, "1", None)],
        *[("epochs", v) for v in (0, -3, True, [1, 2])],
        *[("steps_per_epoch", v) for v in (0, -1, -2, 46.9)],
        *[("total_steps", v) for v in (0, -2, 1.5)],
        ("final_learning_rate", -0.1),
        ("alpha", 0),
        ("beta", -0.5),
        ("warmup_fraction", 1),
        ("staircase", "no"),
        ("name", 3),
    ],
)
def test_invalid_argument_error_names_the_argument(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be .*Received: {name}="):
        TASO(**{"initial_learning_rate": 0.1, name: value})


def test_negative_tf_data_cardinality_error_has_a_hint():
    with pytest.raises(ValueError, match=r"-2 for an unknown length.*TASOCallback"):
        TASO(0.1, steps_per_epoch=ops.array(-2))


def test_missing_budget_raises_at_the_first_step():
    model = compile_model(keras.optimizers.SGD(TASO(0.1, epochs=3)))
    with pytest.raises(ValueError, match=r"TASOCallback.*`steps_per_epoch`"):
        fit_model(model, [])


def test_keras_2_optimizer_raises():
    # Keras 2 takes a schedule that is not its own for a function of no arguments.
    with pytest.raises(ValueError, match="Use Keras 3"):
        TASO(0.1)()


@pytest.mark.parametrize(
    ("budget", "end"),
    [
        ({}, 1),
        ({"epochs": 8}, 8),
        ({"total_steps": 9}, 9),
        ({"epochs": 8, "steps_per_epoch": 3}, 8),
    ],
)
@torch_only
def test_plot_draws_the_curve(budget, end):
    x, y = TASO(0.1, **budget).plot().lines[0].get_data()
    assert (x[-1], y[0], y[700]) == pytest.approx((end, 0.105, 0.055))


def test_plot_without_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"keras_taso\[plot\]"):
        TASO(0.1).plot()
