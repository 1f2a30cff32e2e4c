import gc
import json

import keras
import numpy as np
import pytest
from keras import ops

from keras_taso import GOD, GODCallback
from keras_taso._backend import backend
from keras_taso._backend.reference import get_unit_sample_slice
from keras_taso.god import radii
from keras_taso.god.layout import infer_layouts
from tests.support import (
    apply_gradients,
    assert_arrays_equal,
    build_network,
    compile_model,
    create_zero_variables,
    fit_model,
    framework,
    get_values,
    requires_backend,
    torch_only,
)

parametrize_rules = pytest.mark.parametrize("rule", ["sign", "scaled"])


def get_initial_radii(optimizer, variables):
    optimizer.build(variables)
    return [radius[0] for radius in get_values(map(optimizer.radius, variables))]


@pytest.mark.parametrize(
    ("shape", "value", "sign", "sign_with_momentum", "scaled"),
    [
        ((4, 32), 0, 0.002 * 0.05**0.5, 0.0066 * 0.05**0.5, 0.00375),
        ((4, 32), 0.2, 0.002 * 0.2**0.5, 0.0066 * 0.2**0.5, 0.00375 * 2),
        ((300, 192), 0, 0.001 * 0.05**0.5, 0.00165 * 0.05**0.5, 0.00375 / 2),
        ((300, 2), 0, 0.002 * 0.05**0.5, 0.0066 * 0.05**0.5, 0.00375 / 4),
        ((7,), 0, 0.001, 0.0033, 0.0125),
        ((7,), -3, 0.003, 0.0099, 0.0375),
    ],
)
def test_the_auto_radius_formulas(shape, value, sign, sign_with_momentum, scaled):
    variables = [keras.Variable(np.full(shape, value, "float32"))]
    # Two more matrices, because a linear model starts at a larger distance.
    variables += create_zero_variables((2, 2), (2, 2))
    optimizers = [GOD(rule="sign"), GOD(rule="sign", momentum=0.9), GOD(lambda: 1.0)]
    actual = [get_initial_radii(optimizer, variables)[0] for optimizer in optimizers]
    assert actual == pytest.approx([sign, sign_with_momentum, 0.05 * scaled], rel=1e-5)


def test_paper_radius_of_a_vector_is_that_of_the_kernel_before_it():
    shapes = (7,), (3, 3, 2, 4), (4,), (4,), (5, 2), (2,)
    actual = radii.compute_paper_radii(infer_layouts(create_zero_variables(*shapes)))
    assert actual == [1 / 7, *[1 / 72] * 3, 0.1, 0.1]


@pytest.mark.parametrize("rows", [1, 31, 32, 33, 63, 64, 96, 784, 1152, 50_257])
def test_unit_sample_indices_are_distinct_and_spread(rows):
    indices = range(rows)[get_unit_sample_slice(rows)]
    assert len(indices) == min(rows, 32)
    assert 0 <= indices[0] <= indices[-1] < rows
    assert indices[-1] - indices[0] >= rows // 3


@parametrize_rules
@pytest.mark.parametrize("shape", [(16,), (8, 8)])
@pytest.mark.parametrize("masked", [1, 8])
def test_masked_entries_do_not_enlarge_the_radius(rule, shape, masked):
    plain, with_mask = np.zeros((2, *shape), "float32")
    with_mask.flat[:masked] = -1e9
    deltas = [
        apply_gradients(GOD(rule=rule, seed=0), [keras.Variable(start)], [1])[0].flat[
            masked:
        ]
        for start in (plain, with_mask)
    ]
    assert_arrays_equal(deltas[:1], deltas[1:])


@parametrize_rules
def test_radii_come_from_the_weights_at_the_first_step(rule):
    def train(build_first):
        keras.utils.set_random_seed(0)
        model = compile_model(GOD(rule=rule))
        if build_first:
            get_initial_radii(model.optimizer, model.weights)
        model.set_weights([9 * weights for weights in model.get_weights()])
        fit_model(model, [GODCallback()], epochs=1)
        return get_values([*model.weights, *map(model.optimizer.radius, model.weights)])

    assert_arrays_equal(train(True), train(False))


def test_a_radius_slot_is_live_and_is_the_size_of_the_next_step():
    optimizer, variables = GOD(momentum=0), create_zero_variables((3,))
    optimizer.build(variables)
    slot = optimizer.radius(variables[0])
    start = slot.numpy()
    for _ in range(20):
        expected = ops.convert_to_numpy(slot * 1)
        np.testing.assert_allclose(
            apply_gradients(optimizer, variables, [5])[0], expected, 1e-4
        )
    assert (slot.numpy() > 10 * start).all()
    slot.assign([0.5, 0.25, 0])
    np.testing.assert_allclose(
        apply_gradients(optimizer, variables, [5])[0], [0.5, 0.25, 0], 1e-4
    )


@requires_backend("torch")
@parametrize_rules
def test_a_wrapped_torch_layer_has_its_units_on_the_first_axis(rule):
    layer = keras.layers.TorchModuleWrapper(framework.nn.Conv2d(2, 5, 3, bias=False))
    optimizer = GOD(rule=rule, initial_radius=1)
    optimizer.build(layer.weights)
    optimizer.radius(layer.weights[0]).assign([0, 1, 0, 1, 1])
    for loss in (1, 2):
        (delta,) = apply_gradients(optimizer, layer.weights, [1])
        optimizer.end_epoch(loss)
    assert delta.any(axis=(1, 2, 3)).tolist() == [False, True, False, True, True]


@requires_backend("torch")
def test_a_wrapped_layer_is_recognized_after_gc_freeze():
    layer = keras.layers.TorchModuleWrapper(framework.nn.Linear(2, 5, bias=False))
    optimizer, variables = GOD(), [*layer.weights, *create_zero_variables((5, 2))]
    gc.freeze()
    try:
        optimizer.build(variables)
    finally:
        gc.unfreeze()
    assert [optimizer.radius(x).shape for x in variables] == [(5,), (2,)]


@requires_backend("torch")
def test_a_layer_wrapped_before_the_import_is_recognized():
    layer = keras.layers.TorchModuleWrapper(framework.nn.Linear(2, 5, bias=False))
    assert type(backend)().find_torch_variables(layer.weights) == [True]


@requires_backend("torch")
@pytest.mark.parametrize("rule", ["sign", "scaled", "whitened"])
@pytest.mark.parametrize(
    ("name", "sizes"), [("Embedding", (65_536, 4)), ("Linear", (4, 65_536))]
)
def test_a_wrapped_layer_with_the_rows_of_a_table_trains(rule, name, sizes):
    layer = keras.layers.TorchModuleWrapper(getattr(framework.nn, name)(*sizes))
    optimizer, variables = GOD(rule=rule), layer.weights[:1]
    for loss in (1, 2):
        (step,) = apply_gradients(optimizer, variables, [1])
        optimizer.end_epoch(loss)
    assert (step >= 0).all() and (step > 0).mean() > 0.9


def build_scaled_model(built):
    model = compile_model(GOD(initial_radius=1))
    if built:
        model.optimizer.build(model.weights)
    model.optimizer.scale_radii(0.5, model.get_layer("hidden").weights)
    model.optimizer.scale_radii(np.float32(4), var_names=["^bias$"])
    model.optimizer.scale_radii(0, var_names="out/kernel")
    return model


@pytest.mark.parametrize("built", [False, True])
def test_scale_radii_multiplies_and_survives_saving(built, tmp_path):
    model = build_scaled_model(built)
    json.dumps(model.optimizer.get_config())
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    resumed = build_scaled_model(False)
    resumed.load_weights(tmp_path / "model.weights.h5")
    for each in (model, keras.saving.load_model(tmp_path / "model.keras"), resumed):
        assert get_initial_radii(each.optimizer, each.weights) == [0.5, 2, 0, 4]


@torch_only
def test_scale_radii_after_loading_multiplies_what_was_loaded(tmp_path):
    build_scaled_model(True).save_weights(tmp_path / "model.weights.h5")
    model = compile_model(GOD(initial_radius=1))
    model.load_weights(tmp_path / "model.weights.h5")
    model.optimizer.scale_radii(3, var_names=["hidden"])
    assert get_initial_radii(model.optimizer, model.weights) == [1.5, 6, 0, 4]


@torch_only
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((-1, None, ["bias"]), "Received: factor=-1"),
        ((2,), "Received: var_list=None"),
        ((2, ["bias"]), "a list of variables"),
        ((2, None, ["("]), "regular expressions"),
        ((2, None, ["backbone"]), r"matches none.*var_names=\['backbone'\]"),
    ],
)
def test_scale_radii_names_bad_arguments(arguments, message):
    optimizer = GOD()
    with pytest.raises(ValueError, match=message):
        optimizer.scale_radii(*arguments)
        optimizer.build(build_network().weights)
