"""State that Keras keeps for GOD is neither rounded away nor lost in a file."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_taso import GOD
from tests.support import (
    apply_gradients,
    assert_arrays_equal,
    compile_model,
    create_zero_variables,
    fit_model,
    get_state,
    get_values,
    torch_only,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
parametrize_half_dtypes = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


@parametrize_half_dtypes
def test_a_half_precision_average_follows_increments_under_its_resolution(dtype):
    variables = [keras.Variable("ones", (200, 200), dtype)]
    optimizer = GOD(0.0, use_ema=True, ema_momentum=0.999)
    apply_gradients(optimizer, variables, [1])
    variables[0].assign(np.full((200, 200), 1.25))
    for _ in range(20):
        apply_gradients(optimizer, variables, [1])
    optimizer.finalize_variable_values(variables)
    increment = get_values(variables)[0].astype("float64").mean() - 1
    assert increment == pytest.approx(0.25 * (1 - 0.999**20), rel=0.03)


def test_swapping_half_precision_averages_still_works():
    keras.config.set_dtype_policy("bfloat16")
    model = compile_model(GOD(use_ema=True, gradient_accumulation_steps=2))
    swap = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
    assert np.isfinite(fit_model(model, [swap], epochs=2)["loss"]).all()


@parametrize_half_dtypes
def test_accumulation_keeps_gradients_under_the_resolution_of_the_sum(dtype):
    optimizer = GOD(initial_radius=0.5, momentum=0, gradient_accumulation_steps=4)
    variables = create_zero_variables((2,), dtype=dtype)
    for gradient in (4096, [1, -1], -4096, 0):
        apply_gradients(optimizer, variables, [gradient])
    assert get_values(variables)[0].tolist() == [-0.5, 0.5]


@torch_only
def test_half_precision_accumulators_of_an_older_file_are_widened():
    variables = create_zero_variables((2,), dtype="bfloat16")
    saved, loaded = (GOD(gradient_accumulation_steps=2) for _ in range(2))
    apply_gradients(saved, variables, [3])
    store = {}
    saved.save_own_variables(store)
    assert saved.variables[5].name.endswith("gradient_accumulator")
    store["5"] = store["5"].astype("bfloat16")
    loaded.load_own_variables(store)
    loaded.build(variables)
    assert_arrays_equal(get_values(loaded.variables), get_values(saved.variables))


@keras.saving.register_keras_serializable("tests")
class AutoNamedModel(keras.Model):
    """Its variables get other paths each time that it is loaded."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden, self.out = layers.Dense(3), layers.Dense(1)
        self(np.zeros((1, 4), "float32"))

    def call(self, x):
        return self.out(self.hidden(x))


@torch_only
@pytest.mark.parametrize(
    ("build_model", "epochs"),
    [(lambda: None, 0), (lambda: None, 1), (AutoNamedModel, 1)],
)
def test_weight_decay_exclusions_survive_saving(build_model, epochs, tmp_path):
    model = compile_model(GOD(weight_decay=50.0, momentum=0), build_model())
    model.optimizer.exclude_from_weight_decay(model.weights[:1], ["bias"])
    if epochs:
        fit_model(model, [], epochs=epochs)
    model.save(tmp_path / "model.keras")
    keras.saving.load_model(tmp_path / "model.keras").save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, loaded):
        steps = apply_gradients(each.optimizer, each.weights, [0] * 4)
        assert [step.any() for step in steps] == [False, False, True, False]
    assert_arrays_equal(get_state(loaded), get_state(model))


def test_a_weights_only_file_restores_the_loss_scale(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    model, resumed = compile_model(GOD()), compile_model(GOD())
    fit_model(model, [], epochs=2)
    assert 1 < float(model.optimizer.dynamic_scale) < model.optimizer.initial_scale
    model.save_weights(tmp_path / "model.weights.h5")
    resumed.load_weights(tmp_path / "model.weights.h5")
    for each in (model, resumed):
        fit_model(each, [], epochs=1)
    assert_arrays_equal(get_state(resumed), get_state(model))
