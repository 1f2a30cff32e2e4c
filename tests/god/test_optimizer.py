import json
import math

import keras
import numpy as np
import pytest
from keras import ops

from keras_taso import GOD, TASO
from tests.support import (
    apply_gradients,
    assert_arrays_equal,
    create_zero_variables,
    enable_float64,
    get_values,
    parametrize_god_variants,
    torch_only,
)


def test_end_epoch_without_a_step_does_nothing():
    GOD().end_epoch(1.0)
    optimizer = GOD()
    apply_gradients(optimizer, create_zero_variables((2,)), [1])
    optimizer.end_epoch(1)
    before = get_values(optimizer.variables)
    optimizer.end_epoch(100)
    assert_arrays_equal(get_values(optimizer.variables), before)


@parametrize_god_variants
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_zero_infinite_and_nan_gradients(variant, dtype):
    variables = [keras.Variable(np.ones((64, 3)), dtype=dtype)]
    optimizer = GOD(initial_radius=0.5, **variant | {"momentum": 0})
    (delta,) = apply_gradients(optimizer, variables, [[0, math.inf, math.nan]])
    delta = delta.astype("float32")
    assert not delta[:, 0].any()
    assert 0.15 < delta[:, 1].mean() <= delta[:, 1].max() <= 0.5
    assert np.isnan(delta[:, 2]).all()


@parametrize_god_variants
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("start", [1.0, -3.0, 0.3])
def test_a_step_under_the_resolution_applies_on_average(variant, dtype, start):
    def compute_mean_delta(dtype):
        variables = [keras.Variable(np.full((400, 500), start), dtype=dtype)]
        optimizer = GOD(initial_radius=2e-4, seed=1, **variant)
        return apply_gradients(optimizer, variables, [1])[0].astype("float64").mean()

    assert compute_mean_delta(dtype) == pytest.approx(
        compute_mean_delta("float32"), rel=0.1
    )


@parametrize_god_variants
def test_float64_keeps_its_resolution(variant):
    with enable_float64():
        variables = [keras.Variable(np.ones((100, 100)), dtype="float64")]
        optimizer = GOD(initial_radius=1e-12, **variant)
        (delta,) = apply_gradients(optimizer, variables, [1e-3])
        assert optimizer.radius(variables[0]).dtype == "float32"
    assert 0.2e-12 < delta.mean() < 1.01e-12


def test_the_learning_rate_multiplies_the_radius():
    deltas = [
        apply_gradients(
            GOD(rate, initial_radius=radius, seed=0), create_zero_variables((9,)), [1]
        )[0]
        for rate, radius in [(1, 0.5), (4, 0.125), (lambda: 2.0, 0.25)]
    ]
    assert_arrays_equal(deltas[1:], deltas[:1] * 2)


def test_weight_decay_is_at_the_scale_of_the_radius_and_honours_exclusions():
    variables = [keras.Variable([8.0], name=name) for name in ("w", "bias", "listed")]
    optimizer = GOD(2, initial_radius=0.125, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(variables[2:], ["bias"])
    assert_arrays_equal(
        apply_gradients(optimizer, variables, [0, 0, 0]), [[1], [0], [0]]
    )


@pytest.mark.parametrize("rule", ["sign", "scaled", "whitened"])
def test_with_momentum_a_weight_converges_once_its_gradient_is_zero(rule):
    optimizer = GOD(rule=rule, initial_radius=1e-4, momentum=0.8)
    variables = create_zero_variables((20, 20))
    gradient = np.random.default_rng(0).normal(size=(20, 20))
    apply_gradients(optimizer, variables, [gradient])
    for _ in range(100):
        (delta,) = apply_gradients(optimizer, variables, [0])
    assert np.abs(delta).max() < 1e-12
    assert np.abs(get_values(variables)[0]).max() < 0.004


@parametrize_god_variants
def test_empty_and_scalar_weights(variant):
    optimizer, variables = (
        GOD(**variant),
        create_zero_variables((0,), (3, 0), (0, 3), (), (2,)),
    )
    for loss in range(10):
        apply_gradients(optimizer, variables, [1] * 5)
        optimizer.end_epoch(loss)
    *_, scalar, vector = get_values(variables)
    assert scalar < 0 and (vector < 0).all()


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("rule", ["sign", "scaled", "whitened"])
@torch_only
def test_nothing_but_momentum_is_stored_per_weight(rule, momentum):
    optimizer = GOD(rule=rule, momentum=momentum)
    optimizer.build(create_zero_variables((300, 200), (200,)))
    size = sum(math.prod(variable.shape) for variable in optimizer.variables)
    by_unit, by_line, sampled = 3 * 400 + 8, 700, 6 * 2 * 256 + 8
    expected = by_unit if rule == "sign" else by_unit + by_line + sampled
    assert size == expected + (60_200 if momentum else 0)


@torch_only
@pytest.mark.parametrize(
    ("rule", "largest_shape", "expected_indices"),
    [
        ("scaled", (4096, 4063), [1, 2, 3, 4]),
        ("whitened", (4096, 4063), [1, 2, 3, 4]),
        ("scaled", (4096, 4064), [2, 4]),
        ("sign", (4, 4), []),
    ],
)
def test_auto_momentum_has_buffers_where_they_are_small(
    rule, largest_shape, expected_indices
):
    table = keras.Variable("zeros", (100, 8), name="embeddings")
    others = create_zero_variables(largest_shape, (256, 256), (256, 257), (9,))
    optimizer = GOD(rule=rule)
    optimizer.build([table, *others])
    names = [x.name for x in optimizer.variables if x.name.startswith("momentum")]
    assert names == [f"momentum_{index}" for index in expected_indices]
    assert optimizer.get_config()["momentum"] == "auto"


@torch_only
def test_the_state_of_a_billion_weights_is_under_a_tenth_of_a_byte_each():
    layer = [(2048, 2048)] * 4 + [(2048, 8192), (8192, 2048)] + [(2048,)] * 8
    with keras.device("meta"):
        variables = create_zero_variables((128_256, 2048), *layer * 16)
        optimizer = GOD()
        optimizer.build(variables)
    weight_count, state_count = (
        sum(math.prod(x.shape) for x in group)
        for group in (variables, optimizer.variables)
    )
    assert weight_count > 1e9
    assert 4 * state_count / weight_count < 0.1


@pytest.mark.parametrize(
    ("arguments", "rule"),
    [
        ({}, "scaled"),
        ({"initial_radius": 0.1}, "scaled"),
        ({"initial_radius": "paper"}, "sign"),
        ({"initial_radius": "paper", "dither": True}, "scaled"),
    ],
)
def test_the_auto_rule(arguments, rule):
    assert GOD(**arguments).rule == rule


def test_the_sign_rule_has_no_dither():
    with pytest.raises(ValueError, match='`dither` must be False with rule="sign"'):
        GOD(rule="sign", dither=True)


def test_every_argument_survives_as_plain_json():
    arguments = {
        "rule": "whitened",
        "initial_radius": np.float32(0.5),
        "momentum": ops.array(0.75),
        "dither": np.True_,
        "shrink": np.float64(0.9),
        "grow": 2,
        "seed": np.int64(2**40),
        "name": "mine",
        "weight_decay": np.float32(0.25),
        "clipnorm": 3,
        "use_ema": True,
        "ema_momentum": np.float32(0.5),
        "ema_overwrite_frequency": np.int32(5),
        "loss_scale_factor": 8,
        "gradient_accumulation_steps": np.int64(2),
    }
    config = json.dumps(GOD(TASO(2), **arguments).get_config())
    restored = GOD.from_config(json.loads(config))
    assert all(getattr(restored, name) == value for name, value in arguments.items())
    assert json.dumps(restored.get_config()) == config


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("learning_rate", v) for v in (-1, math.nan, "1", None)],
        *[("initial_radius", v) for v in ("big", 0, -1, None, np.ones(3))],
        *[("momentum", v) for v in (1, -0.1, True)],
        *[("seed", v) for v in (-1, 0.5)],
        *[("shrink", v) for v in (0, 1.01)],
        *[("rule", v) for v in ("adam", None, ["sign"])],
        ("update_in_backward", "yes"),
        ("grow", 0.99),
        ("dither", 0.5),
        ("weight_decay", -1),
        ("clipnorm", math.nan),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be .*Received: {name}="):
        GOD(**{name: value})


def test_what_keras_2_prints_on_refusing_it_names_the_remedy():
    assert "for Keras 3 models" in f"{GOD()}"


def test_radius_needs_a_built_optimizer_and_a_known_variable():
    optimizer, (known, unknown) = GOD(), create_zero_variables((2,), (2,))
    with pytest.raises(ValueError, match="before it is built"):
        optimizer.radius(known)
    optimizer.build([known])
    with pytest.raises(ValueError, match="Unknown variable"):
        optimizer.radius(unknown)
