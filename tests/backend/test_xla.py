"""The workarounds in `_backend/xla.py`. `make h100` measures those for a GPU."""

import re

import keras
import numpy as np
import pytest
from keras import ops

from keras_taso import GOD, GODCallback
from keras_taso._backend import backend, xla
from tests.support import (
    compile_model,
    create_zero_variables,
    fit_model,
    framework,
    get_state,
    get_values,
    make_regression_data,
    requires_backend,
)


@requires_backend("tensorflow", "jax")
@pytest.mark.parametrize(
    ("arguments", "is_gpu"),
    [({"dither": True}, True), ({"rule": "sign"}, False)],
    ids=str,
)
def test_freeing_gradients_early_changes_nothing(monkeypatch, arguments, is_gpu):
    def train():
        keras.utils.set_random_seed(0)
        model = compile_model(GOD(**arguments), jit_compile=True)
        fit_model(model, [GODCallback()], epochs=1)
        return get_state(model)

    expected = train()
    monkeypatch.setattr(xla, "MIN_FREED_SIZE", 1)
    monkeypatch.setattr(backend, "is_on_accelerator", lambda _: is_gpu)
    for left, right in zip(train(), expected, strict=True):
        np.testing.assert_allclose(left, right, rtol=1e-4, atol=1e-6)


@requires_backend("tensorflow")
def test_a_gpu_program_takes_sparse_rows_of_unknown_count(monkeypatch):
    gradient = np.random.default_rng(0).standard_normal((40, 32), "float32")

    def train():
        names = "embeddings", "kernel"
        variables = [keras.Variable("zeros", (40, 32), name=name) for name in names]
        optimizer, signature = GOD(seed=0), [framework.TensorSpec((None, 32))]

        @framework.function(jit_compile=True, input_signature=signature)
        def apply_step(values):
            indices = framework.range(framework.shape(values)[0])
            rows = framework.IndexedSlices(values, indices, (40, 32))
            optimizer.apply([rows, framework.constant(gradient)], variables)

        optimizer.build(variables)
        for step in range(3):
            apply_step(gradient[step : step + 16])
        return get_values([*variables, *optimizer.variables])

    expected = train()
    monkeypatch.setattr(xla, "MIN_FREED_SIZE", 1)
    monkeypatch.setattr(backend, "is_on_accelerator", lambda _: True)
    for left, right in zip(train(), expected, strict=True):
        np.testing.assert_allclose(left, right, rtol=1e-4, atol=1e-6)


def compile_update(optimizer, *shapes):
    """Returns the optimized HLO of a JAX update."""
    variables = create_zero_variables(*shapes)
    optimizer.build(variables)
    state, weights = get_values(optimizer.variables), get_values(variables)
    step = framework.jit(optimizer.stateless_apply).lower(state, weights, weights)
    return step.compile().as_text()


@requires_backend("jax")
def test_variables_of_one_shape_have_equal_kernels():
    program = compile_update(GOD(momentum=0), *[(24, 20)] * 4)
    kernels = re.findall(r"^%\S+ (\(.*-> f32\[24,20\] \{\n(?:  .*\n)+)", program, re.M)
    bodies = [re.sub(r"%\S+|param_\S+|metadata=.*", "", x) for x in kernels]
    assert len(bodies) == 4
    # The first variable differs: its offsets are all 0, and so are one operand.
    assert len(set(bodies)) <= 2


@requires_backend("jax")
def test_weight_scales_are_measured_under_a_conditional():
    assert " conditional(" in compile_update(GOD(), (3,))


@requires_backend("jax")
@pytest.mark.parametrize("rule", ["scaled", "sign"])
def test_xla_keeps_a_gradient_no_longer_than_for_sgd(rule):
    def measure_temporary_bytes(optimizer):
        widths = [keras.layers.Dense(width, "relu") for width in (512, 512, 1)]
        model = compile_model(optimizer, keras.Sequential([keras.Input((4,)), *widths]))
        fit_model(
            model,
            [GODCallback()] * isinstance(optimizer, GOD),
            make_regression_data(8),
            1,
        )
        groups = model.weights, [], optimizer.variables, model.metrics_variables
        values = tuple([variable.value for variable in group] for group in groups)
        step = framework.jit(model.train_step, donate_argnums=0)
        analysis = (
            step.lower(values, make_regression_data(8)).compile().memory_analysis()
        )
        return analysis.temp_size_in_bytes

    one_gradient = 4 * 512 * 512
    extra = measure_temporary_bytes(GOD(rule=rule)) - measure_temporary_bytes(
        keras.optimizers.SGD()
    )
    assert extra < one_gradient / 2


@requires_backend("jax")
def test_the_random_table_is_hashed_once_for_all_variables():
    program = compile_update(GOD(rule="sign"), (8, 4), (4,), (4, 2))
    hash_multiplier = str(0x21F0AAAD)
    assert program.count(hash_multiplier) == 1


@requires_backend("tensorflow")
def test_a_sparse_step_copies_no_array_of_the_tables_length():
    table = keras.Variable("zeros", (100_003, 4), name="embeddings")
    optimizer = GOD()
    optimizer.build([table])

    @framework.function(jit_compile=True)
    def apply_step(values, indices):
        optimizer.apply([framework.IndexedSlices(values, indices, table.shape)])

    arguments = ops.ones((3, 4)), ops.array([7, 100_000, 7])
    program = apply_step.experimental_get_compiler_ir(*arguments)("optimized_hlo")
    assert "[100003]" in program
    assert not re.findall(r"\[100003\S* copy\(", program)
