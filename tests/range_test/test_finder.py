import keras
import numpy as np
import pytest
from keras import layers

from keras_taso import GOD, TASO, TASOCallback, find_learning_rate
from keras_taso.range_test import suggestion
from tests.support import (
    METHODS,
    assert_arrays_equal,
    build_network,
    compile_model,
    fit_model,
    framework,
    get_state,
    get_values,
    make_regression_data,
    requires_backend,
    torch_only,
)
from tests.taso.support import TwoOptimizerModel, make_ones, mean_output

DATA = make_regression_data(512)
SHORT_TEST = {"steps": 60, "min_rate": 1e-4, "verbose": 0}


def build_stateful_model(method):
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.1)]
    model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1)])
    optimizer, callbacks = method()
    fit_model(
        compile_model(optimizer, model, steps_per_execution=2),
        callbacks,
        epochs=2,
    )
    return model, callbacks


@pytest.mark.filterwarnings("ignore:The suggestion is a rough guess")
@pytest.mark.parametrize(("name", "interrupted"), [("taso", True), ("combined", False)])
def test_training_state_is_restored(name, interrupted, monkeypatch):
    method = METHODS[name]
    model, callbacks = build_stateful_model(method)
    optimizer, history = model.optimizer, model.history
    metrics = get_values(model.metrics_variables)
    if interrupted:

        def interrupt(self, done, *args, **kwargs):
            if done == 5:
                raise KeyboardInterrupt

        monkeypatch.setattr(keras.utils.Progbar, "update", interrupt)
        with pytest.raises(KeyboardInterrupt):
            find_learning_rate(model, *DATA, **SHORT_TEST)
    else:
        find_learning_rate(model, *DATA, **SHORT_TEST)
    assert model.optimizer is optimizer
    assert model.history is history
    assert_arrays_equal(get_values(model.metrics_variables), metrics)
    fit_model(model, callbacks, epochs=2, shuffle=True)
    reference, _ = build_stateful_model(method)
    fit_model(reference, callbacks, epochs=2, shuffle=True)
    assert_arrays_equal(get_state(model), get_state(reference))


@pytest.mark.filterwarnings("ignore:The suggestion is a rough guess")
def test_losses_are_per_batch_at_geometric_rates():
    # With one weight w and a loss of w**2, a step multiplies w by 1 - 2 * rate.
    dense = layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = compile_model("sgd", keras.Sequential([keras.Input((1,)), dense]))
    x = np.ones((7, 1))
    # On JAX, the trace of an earlier fit() must not be reused.
    model.fit(x, x, batch_size=1, verbose=0)
    result = find_learning_rate(
        model, x, 0 * x, batch_size=1, max_rate=0.1, **SHORT_TEST
    )
    np.testing.assert_allclose(result.rates, np.geomspace(1e-4, 0.1, 60))
    expected = np.cumprod([1, *(1 - 2 * result.rates[:-1])]) ** 2
    np.testing.assert_allclose(result.losses, expected, rtol=1e-3)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.SGD(momentum=0.9),
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()),
    ],
)
def test_taso_trains_well_at_the_suggestion(optimizer, capsys):
    # Not built yet, as a model without `Input` is.
    model = keras.Sequential([layers.Dense(16, "relu"), layers.Dense(1)])
    result = find_learning_rate(compile_model(optimizer(), model), *DATA)
    assert "loss" in capsys.readouterr().out
    assert len(result.losses) <= 300
    fresh = optimizer()
    inner = getattr(fresh, "inner_optimizer", fresh)
    config = inner.get_config() | {"learning_rate": TASO(result.suggestion)}
    compile_model(type(inner).from_config(config), model)
    assert (
        fit_model(model, [TASOCallback()], DATA, 10, batch_size=32)["loss"][-1] < 0.02
    )

    batch, _, marker = result.plot().lines
    assert_arrays_equal(batch.get_data(), [result.rates, result.losses])
    assert marker.get_xdata()[0] == result.suggestion


RATES = np.geomspace(1e-7, 10, 300)
NOISE = 0.01 * np.random.default_rng(0).standard_normal(300)


@torch_only
@pytest.mark.parametrize(
    ("losses", "stop_reason", "remedy"),
    [
        (NOISE, "max_rate", "never changed. Raise `max_rate`"),
        (NOISE - (RATES > 1e-4), "max_rate", "never increased again. Raise `max_rate`"),
        (NOISE - (RATES > 1e-4), "data", "never increased again. The data ended"),
        (NOISE + (RATES > 1e-6), "divergence", "Lower `min_rate`"),
        (NOISE + (RATES > 0.1), "divergence", "trained model"),
    ],
)
def test_warning_matches_the_loss_curve(losses, stop_reason, remedy):
    with pytest.warns(UserWarning, match=remedy):
        suggestion.suggest_rate(RATES, losses, True, stop_reason)


@torch_only
@pytest.mark.parametrize(("noise", "factor"), [(1 / 4.5, 1), (1 / 18, 2), (0, 5)])
@pytest.mark.parametrize("shift", [-5, 0, 100])
def test_suggestion_depends_on_rate_interval_and_noise(noise, factor, shift):
    inside = (RATES > 1e-4) & (RATES < 1)
    losses = shift + np.where(inside, noise * 100 * NOISE, 1.0)
    rate = suggestion.suggest_rate(RATES, losses, True, "max_rate")
    assert rate == pytest.approx(0.01 * factor, rel=0.3)


@torch_only
@pytest.mark.parametrize(
    ("high_rate", "is_sgd", "expected"),
    [(5e-4, False, 1e-4), (1.5e-4, False, 8.7e-5), (5e-4, True, 5e-4 / 8)],
)
def test_lower_bound_applies_to_adaptive_optimizers_only(high_rate, is_sgd, expected):
    inside = (RATES > 5e-5) & (high_rate > RATES)
    losses = np.where(inside, 20 * NOISE, 1.0)
    rate = suggestion.suggest_rate(RATES, losses, is_sgd, "divergence")
    assert rate == pytest.approx(expected, rel=0.15)


def suggest_on_noisy_data(loss="mse", batch_size=128, **arguments):
    keras.utils.set_random_seed(0)
    x, y = make_regression_data(4096)
    y = y + np.random.default_rng(1).normal(0, 0.3, y.shape)
    model = build_network()
    model.compile(keras.optimizers.Adam(**arguments), loss)
    options = {"batch_size": batch_size, "min_rate": 1e-5, "steps": 100, "verbose": 0}
    return find_learning_rate(model, x, y, **options).suggestion


@requires_backend("jax")
def test_suggestion_is_invariant_to_loss_offset_and_accumulation():
    plain = suggest_on_noisy_data()
    shifted = suggest_on_noisy_data(
        lambda y, p: keras.losses.mean_squared_error(y, p) - 5
    )
    accumulated = suggest_on_noisy_data(batch_size=8, gradient_accumulation_steps=16)
    assert shifted == pytest.approx(plain, rel=0.1)
    assert 0.5 < accumulated / plain < 2


@pytest.mark.filterwarnings("ignore:The suggestion is a rough guess")
def test_a_multi_optimizer_keeps_its_ratios_and_its_own_state():
    optimizers = {
        "kernel": keras.optimizers.SGD(0.5),
        "bias": keras.optimizers.SGD(TASO(0.05)),
    }
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    model.compile(
        keras.optimizers.MultiOptimizer(lambda v: optimizers[v.name]), mean_output
    )
    result = find_learning_rate(
        model, *make_ones(7), batch_size=1, max_rate=0.1, **SHORT_TEST
    )
    # Both gradients are 1, so the loss falls by the sum of the two rates.
    np.testing.assert_allclose(-np.diff(result.losses), 1.1 * result.rates[:-1], 1e-2)
    assert not any(optimizer.built for optimizer in optimizers.values())


@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_exhausted_generator_ends_the_test():
    batches = zip(*(np.split(array, 32) for array in DATA), strict=True)
    with pytest.warns(UserWarning, match="The data ended first"):
        result = find_learning_rate(
            compile_model("sgd"), (b for b in batches), verbose=0
        )
    assert len(result.losses) == 32


@requires_backend("torch")
def test_a_wrapped_torch_layer_keeps_its_statistics():
    norm = framework.nn.BatchNorm1d(4)
    wrapped = layers.TorchModuleWrapper(norm, output_shape=(None, 4))
    model = compile_model(
        "sgd", keras.Sequential([keras.Input((4,)), wrapped, layers.Dense(1)])
    )
    before = get_values(norm.buffers())
    find_learning_rate(model, *DATA, **SHORT_TEST)
    assert_arrays_equal(get_values(norm.buffers()), before)


@requires_backend("torch")
def test_layers_after_a_wrapper_without_output_shape_are_built():
    wrapped = layers.TorchModuleWrapper(framework.nn.Linear(8, 8))
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(8), wrapped, layers.Dense(1)]
    )
    result = find_learning_rate(compile_model("sgd", model), *DATA, **SHORT_TEST)
    assert result.losses.min() < 0.1 * result.losses[0]


def test_suggestion_is_stable_when_loss_decreases_until_divergence():
    # Full-batch descent on an ill-conditioned quadratic, which is unstable above 0.2.
    rates, curvatures = np.geomspace(1e-7, 10, 300), np.array([10, 0.1])
    errors, losses = np.array([1.0, 30.0]), []
    roundings = 1e-7 * np.random.default_rng(0).standard_normal(300)
    for rate, rounding in zip(rates, roundings, strict=True):
        losses.append(errors**2 @ curvatures)
        errors = errors * (1 - rate * curvatures) + rounding
    losses = np.array(losses)
    assert 0.02 < suggestion.suggest_rate(rates, losses, True, "max_rate") < 0.2


def test_nan_data_raises():
    with pytest.raises(ValueError, match="not finite"):
        find_learning_rate(compile_model("sgd"), DATA[0] * np.nan, DATA[1], verbose=0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("min_rate", 0),
        ("max_rate", 1e-9),
        ("steps", 3),
        ("batch_size", 0),
        ("verbose", 7),
    ],
)
def test_invalid_argument_error_names_the_argument(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be .*Received: {name}="):
        find_learning_rate(compile_model(GOD()), *DATA, **{name: value})


def test_model_with_optimizer_attributes_raises():
    model = TwoOptimizerModel(GOD(name="g"), GOD(name="d"))
    with pytest.raises(ValueError, match=r"only `model.optimizer`, not .*'g', 'd'"):
        find_learning_rate(model, *DATA)


def test_uncompiled_model_raises():
    with pytest.raises(ValueError, match="compiled with an optimizer"):
        find_learning_rate(keras.Sequential([layers.Dense(1)]), *DATA)
