import functools
import pickle
import signal

import keras
import numpy as np
import pytest

from keras_taso import GOD, GODCallback
from tests.interrupted import (
    EPOCHS,
    KILLED_AT,
    RUNS,
    build_model,
    create_checkpoint,
)
from tests.support import (
    assert_arrays_equal,
    build_callbacks,
    build_network,
    compile_model,
    fit_model,
    get_state,
    get_values,
    requires_backend,
    start_python,
    wait_for_process,
)

pytestmark = pytest.mark.filterwarnings("error:Skipping variable loading")


@pytest.fixture(scope="module")
def saved_runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("killed")
    wait_for_process(start_python("-m", "tests.interrupted", root), -signal.SIGKILL)
    return root


@functools.cache
def train_uninterrupted(name):
    model = build_model(name)
    has_increased = (
        np.diff(fit_model(model, build_callbacks(model), epochs=EPOCHS)["loss"]) > 0
    )
    if name != "taso":
        assert has_increased[KILLED_AT - 2], (
            "the last saved epoch must change the radii"
        )
    return get_state(model)


def load_keras_file(directory, name):
    return keras.saving.load_model(directory / "model.keras")


def load_pickle(directory, name):
    return pickle.loads((directory / "model.pickle").read_bytes())


def load_weights_file(directory, name):
    model = build_model(name, seed=99)
    if name == "taso":
        # Keras's own optimizers drop their state unless they are built first.
        model.optimizer.build(model.trainable_variables)
    model.load_weights(directory / "model.weights.h5")
    return model


def load_checkpoint(directory, name):
    model = build_model(name, seed=99)
    model.optimizer.build(model.trainable_variables)
    create_checkpoint(model).read(str(directory / "checkpoint"))
    return model


@pytest.mark.parametrize(("name", "order"), RUNS)
@pytest.mark.parametrize(
    "load",
    [
        load_keras_file,
        load_pickle,
        load_weights_file,
        pytest.param(load_checkpoint, marks=requires_backend("tensorflow")),
    ],
)
def test_continues_bit_for_bit(saved_runs, name, order, load):
    model = load(saved_runs / f"{name}-{order}", name)
    fit_model(model, build_callbacks(model), epochs=EPOCHS, initial_epoch=KILLED_AT)
    assert_arrays_equal(get_state(model), train_uninterrupted(name))


@pytest.mark.parametrize(("name", "order"), RUNS)
def test_backup_and_restore_continues_bit_for_bit(saved_runs, name, order):
    model = build_model(name, seed=99)
    backup = keras.callbacks.BackupAndRestore(
        str(saved_runs / f"{name}-{order}/backup")
    )
    callbacks = [backup, *build_callbacks(model)][
        :: 1 if order == "savers-first" else -1
    ]
    assert len(fit_model(model, callbacks, epochs=EPOCHS)["loss"]) == EPOCHS - KILLED_AT
    assert_arrays_equal(get_state(model), train_uninterrupted(name))


def test_importing_the_package_is_enough_and_loads_nothing_more(saved_runs):
    script = """
import sys, warnings
import keras
before = set(sys.modules)
import keras_taso
assert {name.split(".")[0] for name in set(sys.modules) - before} == {"keras_taso"}
warnings.simplefilter("error", UserWarning)
optimizer = keras.saving.load_model(sys.argv[1]).optimizer
assert type(optimizer) is keras_taso.GOD and int(optimizer.iterations) == 32
"""
    wait_for_process(
        start_python("-c", script, saved_runs / "combined-savers-first/model.keras")
    )


def test_a_model_saved_before_training_takes_its_radii_from_the_saved_weights(tmp_path):
    model = compile_model(GOD())
    model.set_weights([w / 3 for w in model.get_weights()])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, loaded):
        fit_model(each, [GODCallback()], epochs=1)
    assert_arrays_equal(get_state(loaded), get_state(model))


def test_state_loaded_before_building_survives_another_save(saved_runs, tmp_path):
    directory = saved_runs / "god-savers-first"
    load_weights_file(directory, "god").save(tmp_path / "model.keras")
    assert_arrays_equal(
        *(get_state(load_keras_file(f, "god")) for f in (tmp_path, directory))
    )


def test_state_for_other_variables_is_dropped_with_a_warning(saved_runs):
    model = load_weights_file(saved_runs / "god-savers-first", "god")
    model.get_layer("hidden").trainable = False
    with pytest.warns(UserWarning, match="fresh radii"):
        fit_model(model, [GODCallback()], epochs=1)
    assert_arrays_equal(
        get_values([model.optimizer.radius(model.weights[-1])]), [[0.25]]
    )


def test_another_optimizers_state_is_not_taken(tmp_path):
    other = compile_model("adam")
    fit_model(other, [], epochs=1)
    other.save_weights(tmp_path / "adam.weights.h5")
    model = compile_model(GOD(), build_network())
    before = get_values(model.optimizer.variables)
    with pytest.warns(UserWarning, match="Skipping variable loading"):
        model.load_weights(tmp_path / "adam.weights.h5")
    assert_arrays_equal(get_values(model.optimizer.variables), before)
