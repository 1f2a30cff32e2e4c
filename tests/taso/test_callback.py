"""`TASOCallback`, tested on the rates that the optimizer applies."""

import json

import keras
import numpy as np
import pytest
from keras.callbacks import LambdaCallback, ModelCheckpoint

from keras_taso import GOD, TASO, TASOCallback
from tests.support import (
    compile_model,
    fit_model,
    get_values,
    requires_backend,
    torch_only,
)
from tests.taso.support import (
    TwoOptimizerModel,
    assert_rates,
    build_score_logger,
    build_unit_gradient_model,
    compute_full_curve,
    compute_rates,
    count_traces,
    generate_batches,
    make_ones,
    mean_output,
    record_rates,
)

pytestmark = pytest.mark.filterwarnings("ignore:Your input ran out", "error:time_limit")


def make_tf_dataset(known=True):
    import tensorflow as tf

    data = tf.data.Dataset.from_tensor_slices(make_ones(4)).batch(1)
    return data if known else data.filter(lambda *_: True)


def make_torch_loader(known=True):
    from torch.utils import data

    class Stream(data.IterableDataset):
        def __iter__(self):
            return zip(*make_ones(4), strict=True)

    return data.DataLoader(list(Stream()) if known else Stream())


class OnesDataset(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return make_ones(1)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        pytest.param(lambda: make_ones(7), {"batch_size": 2}, id="arrays"),
        pytest.param(lambda: make_ones(5), {"validation_split": 0.2}, id="split"),
        pytest.param(lambda: [make_tf_dataset()], {}, id="tf.data"),
        pytest.param(
            lambda: [make_tf_dataset(known=False)],
            {},
            id="tf.data-unknown",
        ),
        pytest.param(lambda: [OnesDataset()], {}, id="PyDataset"),
        pytest.param(
            lambda: [generate_batches()], {"steps_per_epoch": 4}, id="generator"
        ),
        pytest.param(
            lambda: [make_torch_loader()], {}, marks=requires_backend("torch")
        ),
        pytest.param(
            lambda: [make_torch_loader(False)], {}, marks=requires_backend("torch")
        ),
    ],
)
def test_budget_is_inferred_from_each_data_type(data, options):
    model = build_unit_gradient_model()
    assert_rates(
        record_rates(model, *data(), epochs=5, **options), compute_full_curve(20)
    )
    assert_rates(
        model.history.history["learning_rate"], compute_rates(np.arange(1, 6) / 5)
    )


@pytest.mark.parametrize(
    ("given", "length"),
    [
        ({"epochs": 2}, 8),
        ({"steps_per_epoch": 2}, 6),
        ({"epochs": 5, "steps_per_epoch": 3}, 15),
    ],
)
def test_explicit_budget_overrides_inferred_budget(given, length):
    schedule = TASO(1, **given)
    assert_rates(
        record_rates(build_unit_gradient_model(schedule), epochs=3),
        compute_rates(np.arange(12) / length),
    )
    config = json.loads(json.dumps(schedule.get_config()))
    for name in ("epochs", "steps_per_epoch"):
        assert config[name] == given.get(name)
    assert TASO.from_config(config).plan == schedule.plan


def test_with_epochs_inferred_each_fit_has_its_own_curve():
    model = build_unit_gradient_model()
    assert_rates(record_rates(model, epochs=3), compute_full_curve(12))
    assert_rates(record_rates(model, *make_ones(5), epochs=2), compute_full_curve(10))


def test_explicit_epochs_span_fits_with_different_epoch_lengths():
    model = build_unit_gradient_model(TASO(1, epochs=4))
    assert_rates(record_rates(model, epochs=2), compute_full_curve(16)[:8])
    assert_rates(record_rates(model, epochs=1), compute_full_curve(16)[8:12])
    assert_rates(
        record_rates(model, *make_ones(6), epochs=1), compute_full_curve(24)[18:]
    )


@pytest.mark.parametrize(
    "given", [{}, {"epochs": 5}, {"epochs": 5, "steps_per_epoch": 4}]
)
@pytest.mark.parametrize("used", [False, True])
def test_initial_epoch_sets_the_start_position(given, used):
    model = build_unit_gradient_model(TASO(1, **given))
    if used:
        record_rates(model, epochs=2)
    assert_rates(
        record_rates(model, epochs=5, initial_epoch=3), compute_full_curve(20)[12:]
    )


def test_accumulation_counts_batches():
    rates = record_rates(
        build_unit_gradient_model(gradient_accumulation_steps=2), epochs=5
    )
    assert_rates(rates[1::2], compute_full_curve(20)[1::2])


@pytest.mark.parametrize("given", [{}, {"steps_per_epoch": 4}])
def test_skipped_steps_do_not_delay_the_descent(given):
    x, y = make_ones(4)
    x[3] = np.inf
    rates = record_rates(
        build_unit_gradient_model(TASO(1, **given), scaled=True), x, y, epochs=5
    )
    assert_rates(rates, compute_full_curve(20) * np.tile([1, 1, 1, 0], 5))


def test_epoch_length_includes_steps_per_execution_overrun():
    model = build_unit_gradient_model(steps_per_execution=3)
    rates = record_rates(model, generate_batches(), steps_per_epoch=4, epochs=5)
    assert_rates(rates[2:], compute_full_curve(30).reshape(-1, 3).sum(axis=1)[2:])


def test_warmup_on_data_of_unknown_length():
    rates = record_rates(
        build_unit_gradient_model(TASO(1, warmup_fraction=0.4)),
        make_tf_dataset(False),
        epochs=5,
    )
    expected = compute_full_curve(20) * np.minimum(np.arange(1, 21) / 8, 1)
    assert (np.diff(rates[:8]) > 0).all()
    assert_rates(rates[4:], expected[4:])


@pytest.mark.parametrize("file", ["model.keras", "model.weights.h5"])
def test_resuming_on_data_of_unknown_length(tmp_path, file):
    path, weights_only = str(tmp_path / ("{epoch}" + file)), file.endswith("h5")
    callbacks = [ModelCheckpoint(path, save_weights_only=weights_only), TASOCallback()]
    record_rates(
        build_unit_gradient_model(),
        make_tf_dataset(False),
        epochs=5,
        callbacks=callbacks,
    )
    if weights_only:
        model = build_unit_gradient_model()
        model.load_weights(path.format(epoch=3))
    else:
        model = keras.saving.load_model(path.format(epoch=3))
    rates = record_rates(model, make_tf_dataset(False), epochs=5, initial_epoch=3)
    assert_rates(rates, compute_full_curve(20)[12:])


def compute_descent_curve(start, length, epochs=100):
    """The rates of a run that descends from epoch `start`, over `length` epochs."""
    epoch = np.arange(4 * (start + length)) / 4
    return compute_rates(
        np.interp(epoch, [0, start, start + length], [0, start / epochs, 1])
    )


@pytest.mark.parametrize(
    ("scores", "options", "start", "length"),
    [
        ([3, 2, 2, 1], {}, 6, 2),
        ([3, 2, 2.5], {"descent_epochs": 5}, 4, 5),
        ([3, 2.9, 2.8, 2.7], {"min_delta": 0.5}, 3, 2),
        ([1, 2, 1], {"mode": "max"}, 4, 2),
        ([np.nan], {}, 2, 2),
        ([1, 1, 1, 0, -1, -2], {}, 3, 2),
    ],
)
def test_patience_compresses_the_rest_of_the_curve(scores, options, start, length):
    callback = TASOCallback(
        **{"monitor": "score", "mode": "min", "patience": 2} | options
    )
    model = build_unit_gradient_model()
    # The second fit checks that no state leaks from the first.
    for _ in range(2):
        rates = record_rates(
            model, epochs=100, callbacks=[build_score_logger(scores), callback]
        )
        assert_rates(rates, compute_descent_curve(start, length))


def test_descent_does_not_exceed_fit_epochs():
    callback = TASOCallback(monitor="score", mode="min", patience=2, descent_epochs=9)
    rates = record_rates(
        build_unit_gradient_model(),
        epochs=5,
        callbacks=[build_score_logger([1]), callback],
    )
    assert_rates(rates, compute_full_curve(20))


def test_auto_mode_and_validation_freq():
    model = build_unit_gradient_model()
    model.compile(model.optimizer, mean_output, metrics=["binary_accuracy"])
    callback = TASOCallback(monitor="val_binary_accuracy", patience=3)
    options = {"validation_data": make_ones(2), "validation_freq": 2}
    rates = record_rates(model, epochs=100, callbacks=[callback], **options)
    assert_rates(rates, compute_descent_curve(6, 3))


@pytest.mark.parametrize("saved_at", [2, 4, 6])
def test_keras_file_restores_plateau_state_and_descent(tmp_path, saved_at):
    def callbacks():
        # The loss is -0 in every epoch, since `record_rates` resets the weight.
        return [TASOCallback(monitor="loss", patience=3, descent_epochs=4)]

    path = str(tmp_path / "{epoch}.keras")
    expected = record_rates(
        build_unit_gradient_model(),
        epochs=100,
        callbacks=[ModelCheckpoint(path), *callbacks()],
    )
    assert_rates(expected, compute_descent_curve(4, 4))
    model = keras.saving.load_model(path.format(epoch=saved_at))
    rest = record_rates(
        model, epochs=100, initial_epoch=saved_at, callbacks=callbacks()
    )
    np.testing.assert_array_equal(rest, expected[4 * saved_at :])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("patience", 0),
        ("patience", 1.5),
        ("descent_epochs", 3),
        ("time_limit", -1),
        ("time_limit", "1h"),
        ("min_delta", np.nan),
        ("mode", "up"),
        ("monitor", None),
        ("optimizer", "adam"),
    ],
)
def test_invalid_argument_error_names_the_argument(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be .*Received: {name}="):
        TASOCallback(**{name: value})


@pytest.mark.parametrize(
    ("options", "others", "epochs", "message"),
    [
        ({"patience": 2, "monitor": "loss"}, [], 1, "Received: epochs=1"),
        ({}, [keras.callbacks.ReduceLROnPlateau()], 9, r"TASOCallback\(patience"),
        ({}, [keras.callbacks.LearningRateScheduler(abs)], 9, "Remove it"),
    ],
)
def test_invalid_run_raises_before_the_first_step(options, others, epochs, message):
    model = build_unit_gradient_model()
    with pytest.raises(ValueError, match=message):
        record_rates(model, epochs=epochs, callbacks=[*others, TASOCallback(**options)])
    assert int(model.optimizer.iterations) == 0


def test_one_epoch_of_unknown_length_raises():
    with pytest.raises(ValueError, match="Pass `steps_per_epoch`"):
        record_rates(build_unit_gradient_model(), make_tf_dataset(known=False))


def test_missing_monitor_or_unknown_mode_raises():
    for monitor, message in [("lsos", "one of .*'loss'"), ("score", '"min" or "max"')]:
        callbacks = [build_score_logger([1]), TASOCallback(monitor=monitor, patience=2)]
        with pytest.raises(ValueError, match=message):
            record_rates(build_unit_gradient_model(), epochs=9, callbacks=callbacks)


def test_missing_schedule_raises():
    with pytest.raises(ValueError, match=r"with a `TASO`.*Found: \['Adam'\]"):
        fit_model(compile_model("adam"), [TASOCallback()])


def test_a_validation_metric_may_come_from_a_callback():
    score = LambdaCallback(on_epoch_end=lambda _, logs: logs.update(val_score=1))
    callback = TASOCallback(monitor="val_score", mode="min", patience=2)
    rates = record_rates(
        build_unit_gradient_model(), epochs=100, callbacks=[score, callback]
    )
    assert_rates(rates, compute_descent_curve(3, 2))


def test_missing_validation_metric_warns():
    with pytest.warns(UserWarning, match="Pass `validation_data`"):
        record_rates(
            build_unit_gradient_model(), epochs=3, callbacks=[TASOCallback(patience=2)]
        )


def test_new_curve_applies_while_old_train_function_is_referenced():
    model, held = build_unit_gradient_model(), []

    def interrupt(epoch, logs):
        held.append(model.train_function)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        callbacks = [TASOCallback(), LambdaCallback(on_epoch_end=interrupt)]
        record_rates(model, epochs=50, callbacks=callbacks)
    assert_rates(record_rates(model, epochs=3), compute_full_curve(12))


@pytest.mark.parametrize("given", [{}, {"epochs": 4}, {"total_steps": 16}])
def test_models_that_share_a_schedule_keep_their_own_curves(given):
    schedule = TASO(1, **given)
    models = build_unit_gradient_model(schedule), build_unit_gradient_model(schedule)
    for turn in range(2):
        for model in models:
            expected = (
                compute_full_curve(16)[8 * turn :][:8]
                if given
                else compute_full_curve(8)
            )
            assert_rates(record_rates(model, epochs=2), expected)
            assert_rates(model.history.history["learning_rate"][0], expected[4])


def test_schedule_with_full_budget_is_not_mutated():
    schedule = TASO(1, total_steps=400)
    callback = TASOCallback(monitor="loss", patience=2)
    rates = record_rates(
        build_unit_gradient_model(schedule), epochs=100, callbacks=[callback]
    )
    assert_rates(rates, compute_descent_curve(3, 2))
    assert schedule.get_config() == TASO(1, total_steps=400).get_config()


@pytest.mark.parametrize("action", ["fit", "compile", "load", "checkpoint"])
def test_fit_without_callback_raises_after_inferred_curve_ends(action, tmp_path):
    model, path = build_unit_gradient_model(), tmp_path / "model.keras"
    record_rates(model, epochs=2, callbacks=[ModelCheckpoint(path), TASOCallback()])
    if action == "compile":
        model.compile(model.optimizer, mean_output)
    if action == "load":
        model.save(path)
    if action in ("load", "checkpoint"):
        model = keras.saving.load_model(path)
    assert_rates(float(model.optimizer.learning_rate), compute_rates(1))
    with pytest.raises(ValueError, match=r"curve ended.*TASOCallback"):
        model.fit(*make_ones(4), verbose=0)


def test_one_epoch_per_fit_requires_explicit_epochs():
    model = build_unit_gradient_model()
    record_rates(model, epochs=1)
    with pytest.raises(ValueError, match=r"curve has ended.*TASO\(rate, epochs="):
        record_rates(model, epochs=2, initial_epoch=1)
    model = build_unit_gradient_model(TASO(1, epochs=3))
    rates = [record_rates(model, epochs=e + 1, initial_epoch=e) for e in range(3)]
    assert_rates(np.concatenate(rates), compute_full_curve(12))


@pytest.mark.parametrize(
    ("given", "later"),
    [({}, {"initial_epoch": 5, "epochs": 100}), ({"epochs": 100}, {"epochs": 95})],
)
def test_a_fit_after_a_descent_trains_and_descends_again(given, later):
    model = build_unit_gradient_model(TASO(1, **given))
    callbacks = [TASOCallback(monitor="loss", patience=2)]
    assert len(record_rates(model, epochs=100, callbacks=callbacks)) == 20
    rates = record_rates(model, callbacks=callbacks, **later)
    assert_rates(rates, compute_descent_curve(8, 2)[20:])


@pytest.mark.parametrize("order", [1, -1])
def test_two_callbacks_on_one_optimizer_descend(order):
    callbacks = [TASOCallback(monitor="loss", patience=2), TASOCallback()][::order]
    rates = record_rates(build_unit_gradient_model(), epochs=100, callbacks=callbacks)
    assert_rates(rates, compute_descent_curve(3, 2))


def test_a_multi_optimizer_from_a_callable_logs_each_rate():
    first, second = (keras.optimizers.SGD(TASO(r), name="sgd") for r in (0.1, 0.01))
    optimizer = keras.optimizers.MultiOptimizer(
        lambda variable: first if "hidden" in variable.path else second
    )
    history = fit_model(compile_model(optimizer), [TASOCallback()], epochs=2)
    assert_rates(history["learning_rate_sgd"], 0.1 * compute_rates([0.5, 1]))
    assert_rates(history["learning_rate_sgd_1"], 0.01 * compute_rates([0.5, 1]))


def test_single_batch_has_nonzero_rate_under_warmup():
    assert_rates(
        record_rates(build_unit_gradient_model(TASO.late(1)), *make_ones(1)), [1]
    )


def test_equal_calls_of_fit_share_a_compiled_step(monkeypatch):
    model, traces = build_unit_gradient_model(), count_traces(monkeypatch)
    for _ in range(6):
        assert_rates(record_rates(model, epochs=2), compute_full_curve(8))
        assert_rates(float(model.optimizer.learning_rate), compute_rates(1))
    assert len(traces) == 2


@torch_only
@pytest.mark.parametrize("epochs", [100, 10_000])
def test_cap_on_epochs_does_not_lengthen_the_warmup(epochs, tmp_path):
    model = build_unit_gradient_model(TASO(1, warmup_fraction=0.25))
    path = str(tmp_path / "{epoch}.keras")
    callback = TASOCallback(monitor="loss", patience=3, descent_epochs=4)
    rates = record_rates(
        model, epochs=epochs, callbacks=[ModelCheckpoint(path), callback]
    )
    # A quarter of the shortest run, which is 1 + 3 + 4 epochs of 4 steps.
    warmup = np.minimum(np.arange(1, 33) / 8, 1)
    assert_rates(rates, compute_descent_curve(4, 4, epochs) * warmup)
    loaded = keras.saving.load_model(path.format(epoch=1))
    assert_rates(float(loaded.optimizer.learning_rate), rates[4])


@requires_backend("tensorflow", "torch")
@pytest.mark.parametrize("epochs", [1, 2])
def test_one_callback_serves_each_optimizer_attribute(epochs):
    schedule = TASO(1)
    optimizers = [keras.optimizers.SGD(schedule, name=name) for name in "gd"]
    model = TwoOptimizerModel(*optimizers)
    history = fit_model(model, [TASOCallback()], make_ones(20), epochs, batch_size=1)
    for name, weight, steps in [("g", model.g, 20), ("d", model.d, 60)]:
        distance = compute_full_curve(steps * epochs).sum()
        assert_rates(get_values([weight])[0], [-distance])
        assert_rates(history[f"learning_rate_{name}"][-1], compute_rates(1))


@requires_backend("tensorflow", "torch")
def test_recommended_setting_serves_a_gan_and_logs_radius_growth():
    model = TwoOptimizerModel(*(GOD(TASO.late(1.0), name=name) for name in "gd"))
    history = fit_model(model, [TASOCallback()], make_ones(4), 2, batch_size=1)
    for optimizer in (model.g_optimizer, model.d_optimizer):
        assert history[f"radius_growth_{optimizer.name}"][-1] == optimizer.radius_growth
        assert_rates(float(optimizer.learning_rate), 1 / (1 + np.exp(3.5)))
    assert history["radius_growth"] == history["radius_growth_g"]
