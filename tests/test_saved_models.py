"""Every released format opens whole and continues as it did when it was saved.

To add a format, run `python -m tests.test_saved_models` on TensorFlow and the oldest
supported Keras, which cannot read a newer one's layers.
Never rewrite a released format's files.
"""

from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_taso import GOD, TASO, TASOCallback
from keras_taso._utils.validation import FORMAT_VERSION
from tests.support import (
    BACKEND,
    assert_arrays_equal,
    assert_loss_decreased,
    build_callbacks,
    compile_model,
    fit_model,
    get_state,
    get_values,
    make_regression_data,
)

SAVED = Path(__file__).parent / "saved"
# Each format's models, as the program that saved them makes their optimizers.
FORMAT_1 = {
    "taso": lambda: keras.optimizers.SGD(TASO(0.02, warmup_fraction=0.1), momentum=0.5),
    "god": lambda: GOD(10),
    "god-paper": lambda: GOD(initial_radius="paper", weight_decay=0.1),
    "god-dither": lambda: GOD(TASO(2), dither=True),
    "god-momentum": lambda: GOD(TASO(2), momentum=0.9),
}
FORMAT_2 = {
    "taso": FORMAT_1["taso"],
    "god": lambda: GOD(TASO.late(1.0)),
    "god-sign": lambda: GOD(10, rule="sign"),
    "god-momentum": lambda: GOD(TASO(2), rule="whitened", momentum=0.9),
}
FORMAT_3 = dict(FORMAT_2)
FORMAT_2["god-layouts"] = FORMAT_2["god"]
FORMATS = {1: FORMAT_1, 2: FORMAT_2, 3: FORMAT_3}
# The models of the scaled and whitened rules, whose state and steps format 3 changed.
MIGRATED = [(2, "god"), (2, "god-momentum"), (2, "god-layouts")]
ALL_MODELS = [(version, name) for version, names in FORMATS.items() for name in names]
parametrize_files = pytest.mark.parametrize("file", ["keras", "weights.h5"])
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def build_layout_model():
    """Has a variable of each kind whose matrix differs between formats 2 and 3."""
    inputs = keras.Input((4,))
    tokens = ops.cast(ops.clip(4 * inputs + 10, 0, 19), "int32")
    embedding = layers.ReversibleEmbedding(20, 6, tie_weights=False)
    x = embedding(tokens) + layers.Embedding(2, 6)(tokens % 2)
    x = layers.LayerNormalization()(x)
    x += layers.MultiHeadAttention(2, 6)(x, x)
    x = layers.Conv1D(4, 5, padding="same")(layers.DepthwiseConv1D(2)(x))
    x = layers.Reshape((3, 6))(layers.EinsumDense("abc,dce->abde", (3, 2, 3))(x))
    return keras.Model(
        inputs, layers.Dense(1)(layers.Flatten()(embedding(x, reverse=True)))
    )


def build_model(version, name):
    network = build_layout_model() if name == "god-layouts" else None
    return compile_model(FORMATS[version][name](), network)


def continue_training(model):
    fit_model(model, build_callbacks(model), epochs=4, initial_epoch=2)


def load_fixture(version, name, file):
    path = SAVED / f"format-{version}" / f"{name}.{file}"
    if file == "keras":
        model = keras.saving.load_model(path)
        # Another backend may have saved it uncompiled, which is slow on JAX.
        model.jit_compile = BACKEND == "jax"
        return model
    model = build_model(version, name)
    if name == "taso":
        model.optimizer.build(model.weights)
    model.load_weights(path)
    if not model.optimizer.built:
        model.optimizer.build(model.weights)
    return model


def load_recorded_state(version, name):
    return list(np.load(SAVED / f"format-{version}" / f"{name}.npz").values())


@parametrize_files
@pytest.mark.parametrize(
    ("version", "name"), [x for x in ALL_MODELS if x not in MIGRATED]
)
def test_opens_and_continues(version, name, file):
    model, saved = (
        load_fixture(version, name, file),
        load_recorded_state(version, f"{name}-saved"),
    )
    # For these models, a later format only adds variables at the end.
    assert_arrays_equal(get_state(model)[: len(saved)], saved)
    if (version, name) == (1, "god-dither"):
        return assert_dither_became_scaled(model, saved[8:12])
    continue_training(model)
    expected = load_recorded_state(version, f"{name}-continued")
    # Not bit for bit: the file may come from another backend and processor.
    for left, right in zip(get_state(model)[: len(saved)], expected, strict=True):
        np.testing.assert_allclose(left, right, rtol=1e-4, atol=1e-6)


@parametrize_files
@pytest.mark.parametrize(("version", "name"), MIGRATED)
def test_migrates_and_continues_without_a_jump(version, name, file):
    model = load_fixture(version, name, file)
    saved = load_recorded_state(version, f"{name}-saved")
    slots = {variable.name: variable for variable in model.optimizer.variables}
    # The weights, the counters, the key, the radii and the costs come first.
    count = len(model.weights) + list(slots).index("last_costs") + 1
    assert_arrays_equal(get_state(model)[:count], saved[:count])
    assert get_values([slots["steps"]]) == [16]
    assert (get_values([slots["distances"]])[0] == saved[-5]).all()
    if name == "god-momentum":
        assert_arrays_equal(get_state(model)[count:][:5], saved[count:][:5])
    # A config keeps its `momentum=0.0`, and a new optimizer has "auto".
    assert ("momentum_3" in slots) == (name == "god-momentum" or file != "keras")

    if name == "god-layouts":
        loss = model.evaluate(*make_regression_data(), verbose=0)
        history = fit_model(model, [TASOCallback()], epochs=4, initial_epoch=2)
        assert max(history["loss"]) < 1.01 * loss
        assert history["loss"][-1] < loss
        return
    continue_training(model)
    continued = load_recorded_state(version, f"{name}-continued")
    kernels = [index for index, x in enumerate(model.weights) if x.name != "bias"]
    for index, weights in zip(
        kernels, get_values(model.weights[i] for i in kernels), strict=True
    ):
        actual, expected = (x - saved[index] for x in (weights, continued[index]))
        assert np.sum(actual * expected) > 0
        assert 1 / 3 < np.linalg.norm(actual) / np.linalg.norm(expected) < 3


@parametrize_files
def test_each_changed_layout_keeps_its_radii_and_its_second_moments(file):
    model = load_fixture(2, "god-layouts", file)
    radii = get_values(map(model.optimizer.radius, model.weights))
    for actual, expected in zip(
        radii, load_recorded_state(2, "god-layouts-radii"), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)
    # The units' costs are their second moments, which format 2 also reported.
    costs = model.optimizer._rule.compute_unit_costs(1)
    (expected,) = load_recorded_state(2, "god-layouts-costs")
    ends = np.cumsum([len(radius) for radius in radii])[:-1]
    for actual, old in zip(
        np.split(costs, ends), np.split(expected, ends), strict=True
    ):
        assert actual.mean() == pytest.approx(old.mean(), rel=1e-3, abs=1e-20)


@parametrize_files
def test_format_2_opens_whole_in_a_multi_optimizer(file):
    path = SAVED / "format-2" / f"multi.{file}"
    if file == "keras":
        model = keras.saving.load_model(path)
    else:
        routes = {".*out/.*": keras.optimizers.SGD(0.01, 0.5)}
        routes = keras.optimizers.OptimizerMap(GOD(name="first"), routes)
        model = compile_model(keras.optimizers.MultiOptimizer(routes))
        model.optimizer.build(model.weights)
        model.load_weights(path)
    optimizers = model.optimizer, *model.optimizer.optimizers
    assert [int(optimizer.iterations) for optimizer in optimizers] == [8] * 3
    variables = model.optimizer.variables
    assert get_values(x for x in variables if x.name == "steps") == [8]


def assert_dither_became_scaled(model, radii):
    optimizer = model.optimizer
    assert (optimizer.rule, optimizer.dither) == ("scaled", True)
    assert_arrays_equal(get_values(map(optimizer.radius, model.weights)), radii)
    before = model.evaluate(*make_regression_data(), verbose=0)
    history = fit_model(model, [TASOCallback()], epochs=4, initial_epoch=2)
    full_schedule = TASO(2, total_steps=32)
    expected = [float(full_schedule(step)) for step in (24, 32)]
    assert history["learning_rate"] == pytest.approx(expected, rel=1e-4)
    assert model.evaluate(*make_regression_data(), verbose=0) < before


def test_format_1_opens_whole_under_loss_scaling():
    model, saved = (
        load_fixture(1, "loss-scaled", "keras"),
        load_recorded_state(1, "loss-scaled-saved"),
    )
    *before_buffers, _, _, _, _ = saved
    assert_arrays_equal(get_state(model)[: len(before_buffers)], before_buffers)
    # The momentum keeps its direction, in the scaled rule's units.
    for buffer, old in zip(
        get_values(model.optimizer.inner_optimizer._rule.momentum_buffers.values()),
        saved[-4:],
        strict=True,
    ):
        np.testing.assert_allclose(buffer * 3 * np.mean(old**2) ** 0.5, old, rtol=1e-5)
    assert_loss_decreased(fit_model(model, [TASOCallback()], epochs=6))


def test_a_run_that_took_the_sign_rule_from_a_file_resumes_again(tmp_path):
    model = load_fixture(1, "god", "weights.h5")
    model.save_weights(tmp_path / "again.weights.h5")
    again = compile_model(GOD(10))
    again.optimizer.build(again.weights)
    again.load_weights(tmp_path / "again.weights.h5")
    assert again.optimizer.rule == "sign"
    for each in (model, again):
        continue_training(each)
    assert_arrays_equal(get_state(again), get_state(model))


@pytest.mark.parametrize("saved", [GOD, lambda: TASO(1)])
def test_a_newer_format_asks_for_an_upgrade(saved):
    config = saved().get_config()
    assert config["format_version"] == FORMAT_VERSION
    with pytest.raises(ValueError, match="Upgrade keras_taso"):
        type(saved()).from_config(config | {"format_version": FORMAT_VERSION + 1})


def write_format(directory):
    directory.mkdir(parents=True)
    for name in FORMATS[FORMAT_VERSION]:
        keras.utils.set_random_seed(0)
        model = build_model(FORMAT_VERSION, name)

        def save(epoch, _, model=model, path=directory / name):
            if epoch == 1:
                model.save(f"{path}.keras")
                model.save_weights(f"{path}.weights.h5")
                np.savez(f"{path}-saved.npz", *get_state(model))

        saver = keras.callbacks.LambdaCallback(on_epoch_end=save)
        fit_model(model, [*build_callbacks(model), saver], epochs=4)
        np.savez(directory / f"{name}-continued.npz", *get_state(model))


if __name__ == "__main__":
    write_format(SAVED / f"format-{FORMAT_VERSION}")
