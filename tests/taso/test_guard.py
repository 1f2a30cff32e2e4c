"""`fit()` never trains past the end of a curve at a rate near zero."""

import keras
import numpy as np
import pytest
from keras.callbacks import BackupAndRestore, EarlyStopping, LambdaCallback

from keras_taso import GOD, TASO, TASOCallback
from tests.support import (
    assert_arrays_equal,
    compile_model,
    fit_model,
    framework,
    get_state,
    get_values,
    requires_backend,
    torch_only,
)
from tests.taso.support import (
    assert_rates,
    build_unit_gradient_model,
    compute_full_curve,
    generate_batches,
    make_ones,
    mean_output,
    record_rates,
)

OVERRUN = r"curve ends at step .* near 0\. Give TASO a budget.*`load_weights`"
parametrize_callbacks = pytest.mark.parametrize(
    "callback_types", [[], [TASOCallback]], ids=["no-callback", "callback"]
)


def build_late_model(steps_per_execution=1, **budget):
    schedule = TASO.late(1, **budget)
    return build_unit_gradient_model(schedule, steps_per_execution=steps_per_execution)


def fit_epochs(model, callback_types, epochs=1, callbacks=(), **kwargs):
    """Trains for `epochs` of 4 steps."""
    callbacks = [*callbacks, *(create() for create in callback_types)]
    fit_model(model, callbacks, make_ones(4), epochs, batch_size=1, **kwargs)


def get_step(model):
    return int(model.optimizer.iterations)


@parametrize_callbacks
def test_weights_of_a_finished_run_raise_and_the_remedy_trains(
    callback_types, tmp_path
):
    path = tmp_path / "model.weights.h5"
    finished = compile_model(GOD(TASO.late(1.0, total_steps=1000)))
    finished.optimizer.build(finished.trainable_variables)
    finished.optimizer.iterations.assign(1000)
    finished.save_weights(path)
    model = compile_model(GOD(TASO.late(1.0, total_steps=32)))
    model.load_weights(path)
    before = get_values(model.weights)
    with pytest.raises(ValueError, match=OVERRUN):
        fit_model(model, [create() for create in callback_types])
    assert_arrays_equal(get_values(model.weights), before)
    assert get_step(model) == 1000

    compile_model(GOD(TASO.late(1.0, total_steps=32)), model)
    losses = fit_model(model, [create() for create in callback_types])["loss"]
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize(
    ("budget", "callback_types"),
    [
        ({"total_steps": 8}, []),
        ({"epochs": 2, "steps_per_epoch": 4}, [TASOCallback]),
        ({"epochs": 2}, [TASOCallback]),
    ],
)
def test_fit_after_the_budget_raises_and_keeps_the_state(budget, callback_types):
    model = build_late_model(**budget)
    for _ in range(2):
        fit_epochs(model, callback_types)
    before = get_state(model)
    for _ in range(2):
        with pytest.raises(ValueError, match=OVERRUN):
            fit_epochs(model, callback_types)
        assert_arrays_equal(get_state(model), before)
    assert_rates(float(model.optimizer.learning_rate), 1 / (1 + np.exp(3.5)))


def test_new_optimizer_applies_while_the_traceback_is_referenced():
    model = build_late_model(total_steps=4)
    fit_epochs(model, [])
    with pytest.raises(ValueError, match=OVERRUN) as error:
        fit_epochs(model, [])
    model.compile(keras.optimizers.SGD(TASO(1, total_steps=8)), mean_output)
    rates = record_rates(model, epochs=2, callbacks=[LambdaCallback()])
    assert_rates(rates, compute_full_curve(8))
    assert error.tb


def test_fit_without_callback_after_early_stopping_raises():
    model = build_late_model()
    stopper = EarlyStopping("loss", min_delta=100)
    fit_epochs(model, [TASOCallback], 5, [stopper])
    with pytest.raises(ValueError, match=r"step 20.*from step 8 to 28.*TASOCallback"):
        fit_epochs(model, [], 5)
    fit_epochs(model, [TASOCallback], 5)
    assert get_step(model) == 28


@torch_only
@pytest.mark.parametrize(
    ("budget", "callback_types"),
    [
        ({"total_steps": 8}, []),
        ({"total_steps": 8}, [TASOCallback]),
        ({"epochs": 2}, [TASOCallback]),
        ({"steps_per_epoch": 2}, [TASOCallback]),
    ],
)
def test_certain_overrun_raises_before_the_first_step(budget, callback_types):
    model = build_late_model(**budget)
    with pytest.raises(ValueError, match=OVERRUN):
        fit_epochs(model, callback_types, 3)
    assert get_step(model) == 0


@pytest.mark.parametrize("steps_per_execution", [1, 4])
def test_data_of_unknown_length_raises_where_the_rate_is_under_1_percent(
    steps_per_execution,
):
    model = build_late_model(steps_per_execution, total_steps=100)
    with pytest.raises(ValueError, match=OVERRUN):
        model.fit(generate_batches(), shuffle=False, verbose=0)
    schedule = TASO.late(1, total_steps=100)
    assert get_step(model) == 104
    assert schedule.compute_rate(103) > 0.01 > schedule.compute_rate(104)


def test_data_of_unknown_length_may_end_at_the_limit():
    model = build_late_model(total_steps=8, alpha=100)
    model.fit((make_ones(1) for _ in range(8)), shuffle=False, verbose=0)
    assert get_step(model) == 8


@torch_only
def test_callback_may_stop_a_fit_that_is_longer_than_the_budget():
    model = build_late_model(total_steps=20)
    fit_epochs(model, [], 100, [EarlyStopping("loss", min_delta=100)])
    assert get_step(model) == 8


@torch_only
@pytest.mark.parametrize("budget", [{"total_steps": 12}, {"epochs": 3}])
@pytest.mark.parametrize(
    "options", [{"monitor": "loss", "patience": 9}, {"time_limit": 1000}]
)
def test_patience_and_time_limit_stop_at_the_end_of_a_budget(budget, options):
    model = build_late_model(**budget)
    fit_epochs(model, [], 100, [TASOCallback(**options)])
    assert get_step(model) == 12
    with pytest.raises(ValueError, match=OVERRUN):
        fit_epochs(model, [], 100, [TASOCallback(**options)])


@torch_only
@parametrize_callbacks
def test_backup_from_mid_epoch_resumes_and_stops_with_the_curve(
    callback_types, tmp_path
):
    def interrupt(batch, logs):
        if get_step(model) == 7:
            raise KeyboardInterrupt

    backup = BackupAndRestore(str(tmp_path / "backup"), save_freq=1)
    model = build_late_model(total_steps=12)
    with pytest.raises(KeyboardInterrupt):
        interrupter = LambdaCallback(on_train_batch_end=interrupt)
        fit_epochs(model, callback_types, 3, [backup, interrupter])
    model = build_late_model(total_steps=12)
    fit_epochs(model, callback_types, 3, [backup])
    assert get_step(model) == 13


@torch_only
@pytest.mark.parametrize("final_rate", [None, 1e-5])
def test_final_rate_of_1_percent_or_more_trains_past_the_budget(final_rate):
    schedule = TASO(1e-3, total_steps=2, final_learning_rate=final_rate)
    rates = record_rates(build_unit_gradient_model(schedule), epochs=3)
    assert_rates(rates[-1], schedule.final_learning_rate)


@torch_only
def test_train_on_batch_may_pass_an_explicit_budget():
    model = build_late_model(total_steps=4)
    fit_epochs(model, [])
    for _ in range(4):
        model.train_on_batch(*make_ones(1))
    assert get_step(model) == 8


def test_custom_loop_raises_after_an_inferred_curve_has_ended():
    model = build_late_model()
    fit_epochs(model, [TASOCallback])
    with pytest.raises(ValueError, match="curve ended"):
        model.optimizer.apply([keras.ops.ones((1, 1))], model.trainable_variables)


@torch_only
def test_callback_reads_the_rate_past_the_budget():
    model, rates = build_late_model(total_steps=4), []
    model.optimizer.iterations.assign(100)
    reader = LambdaCallback(
        on_train_batch_begin=lambda _, logs: rates.append(model.optimizer.learning_rate)
    )
    with pytest.raises(ValueError, match=OVERRUN):
        fit_epochs(model, [], callbacks=[reader])
    assert rates == [pytest.approx(0)]


def test_missing_budget_keeps_the_weights():
    model = build_late_model()
    with pytest.raises(ValueError, match="does not know the length"):
        fit_epochs(model, [])
    fit_epochs(model, [TASOCallback])
    assert get_step(model) == 4


@requires_backend("torch")
def test_torch_compile_is_guarded():
    with framework.compiler.set_stance(force_backend="eager"):
        for step in (0, 100):
            model = build_late_model(total_steps=4)
            model.jit_compile = True
            model.optimizer.iterations.assign(step)
            if not step:
                fit_epochs(model, [])
            # Dynamo wraps an error from its first trace in a RuntimeError.
            with pytest.raises(RuntimeError if step else ValueError, match=OVERRUN):
                fit_epochs(model, [])
            assert get_step(model) == (step or 4)
