"""`update_in_backward`."""

import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_taso import GOD, TASO, GODCallback, TASOCallback
from tests.support import (
    assert_arrays_equal,
    compile_model,
    create_zero_variables,
    fit_model,
    framework,
    get_state,
    get_values,
    make_regression_data,
    requires_backend,
)


class IrregularModel(keras.Model):
    """Has tied, unused, constrained and rematerialized weights."""

    def __init__(self, dtype=None):
        super().__init__(dtype=dtype)
        self.first = layers.Dense(20, "tanh", dtype=dtype)
        self.tied = layers.Dense(20, "tanh", dtype=dtype)
        self.last = layers.Dense(1, kernel_constraint="max_norm", dtype=dtype)
        self.unused = self.add_weight((3,))
        self(np.zeros((1, 4), "float32"))

    def call(self, x):
        return self.last(self.tied(keras.remat(self.tied)(self.first(x))))


@requires_backend("torch")
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize(
    ("dtype", "arguments"),
    [
        ("float32", {}),
        ("bfloat16", {"weight_decay": 0.1}),
        ("float32", {"rule": "whitened", "momentum": 0.5, "clipnorm": 0.1}),
        ("float32", {"rule": "sign", "use_ema": True}),
    ],
)
def test_equals_the_ordinary_step_and_holds_no_gradient(dtype, arguments):
    states = []
    for update_in_backward in (False, True):
        keras.utils.set_random_seed(0)
        optimizer = GOD(
            TASO.late(1.0), update_in_backward=update_in_backward, **arguments
        )
        model = compile_model(optimizer, IrregularModel(dtype))
        fit_model(model, [TASOCallback(), GODCallback()], epochs=2)
        assert all(w.value.grad is None for w in model.weights) == update_in_backward
        states.append(get_state(model))
    assert_arrays_equal(*states)


@requires_backend("torch")
@pytest.mark.parametrize("rule", ["scaled", "sign"])
def test_a_gradients_memory_is_freed_before_the_step_ends(rule):
    weights, storages = create_zero_variables((100, 100), (10_000,)), []
    optimizer = GOD(rule=rule, update_in_backward=True)
    optimizer.build(weights)
    for weight in weights:
        weight.value.register_post_accumulate_grad_hook(
            lambda x: storages.append(weakref.ref(x.grad.untyped_storage()))
        )
    optimizer.scale_loss(sum(ops.sum(weight * 2) for weight in weights)).backward()
    assert [storage() for storage in storages] == [None, None]


@requires_backend("tensorflow", "jax")
def test_changes_nothing_under_xla():
    states = []
    for update_in_backward in (False, True):
        keras.utils.set_random_seed(0)
        model = compile_model(
            GOD(update_in_backward=update_in_backward, global_clipnorm=1)
        )
        fit_model(model, [], epochs=1)
        states.append(get_state(model))
    assert_arrays_equal(*states)


def build_trained_model():
    model = compile_model(GOD(update_in_backward=True))
    fit_model(model, [], epochs=1)
    return model, lambda: ops.mean(model(make_regression_data()[0]))


@requires_backend("torch")
def test_only_the_optimizers_own_backward_pass_updates_weights():
    model, loss = build_trained_model()
    before = get_state(model)
    loss().backward()
    original_loss = loss()
    scaled_loss = model.optimizer.scale_loss(original_loss)
    loss().backward()
    original_loss.backward(retain_graph=True)
    assert_arrays_equal(get_state(model), before)
    scaled_loss.backward()
    assert (get_values(model.weights)[0] != before[0]).any()
    updated = get_state(model)
    loss().backward()
    assert_arrays_equal(get_state(model), updated)


@requires_backend("torch")
def test_an_interrupted_backward_pass_leaves_no_active_hook():
    model, loss = build_trained_model()

    def interrupt(_):
        raise KeyboardInterrupt

    hook = model.weights[0].value.register_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit_model(model, [], epochs=1)
    hook.remove()
    before = get_state(model)
    loss().backward()
    assert_arrays_equal(get_state(model), before)
    fit_model(model, [], epochs=1)
    assert int(model.optimizer.iterations) == 16


@requires_backend("torch")
def test_what_needs_all_the_gradients_is_rejected_by_name(monkeypatch):
    for name in ("global_clipnorm", "gradient_accumulation_steps", "loss_scale_factor"):
        with pytest.raises(ValueError, match=f"update_in_backward=True.*{name}=2"):
            GOD(update_in_backward=True, **{name: 2})
    model, loss = build_trained_model()
    model.optimizer.scale_loss(loss()).backward()
    with pytest.raises(ValueError, match="several backward passes"):
        model.optimizer.scale_loss(loss())
    monkeypatch.setattr(framework.distributed, "is_initialized", lambda: True)
    with pytest.raises(ValueError, match="several workers"):
        model.optimizer.scale_loss(loss())
    keras.config.set_dtype_policy("mixed_float16")
    with pytest.raises(ValueError, match="loss scaling"):
        compile_model(GOD(update_in_backward=True))


class SharedLayerModel(keras.Model):
    """Applies `shared` through `first_use(shared, x)`, and then directly."""

    def __init__(self, first_use):
        super().__init__()
        self.first, self.shared = layers.Dense(6, "tanh"), layers.Dense(6, "tanh")
        self.last, self.first_use = layers.Dense(1), first_use
        self.shared.build((None, 6))
        self(np.zeros((1, 4), "float32"))

    def call(self, x):
        return self.last(self.shared(self.first_use(self.shared, self.first(x))))


def apply_stopped_kernel(layer, x):
    return ops.tanh(x @ ops.stop_gradient(layer.kernel))


def apply_reentrant(function, x):
    return framework.utils.checkpoint.checkpoint(function, x, use_reentrant=True)


@requires_backend("torch")
@pytest.mark.parametrize(
    "first_use",
    [
        apply_stopped_kernel,
        apply_reentrant,
        lambda layer, x: apply_reentrant(lambda x: apply_stopped_kernel(layer, x), x),
    ],
)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_weight_that_the_backward_pass_reads_again_is_updated_after_it(first_use):
    states = []
    for update_in_backward in (False, True):
        keras.utils.set_random_seed(0)
        optimizer = GOD(update_in_backward=update_in_backward)
        model = compile_model(optimizer, SharedLayerModel(first_use))
        fit_model(model, [], epochs=1)
        assert (model.first.kernel.value.grad is None) == update_in_backward
        states.append(get_state(model))
    assert_arrays_equal(*states)


@requires_backend("torch")
def test_recomputing_from_an_updated_weight_raises():
    def first_use(layer, x):
        return keras.remat(lambda x: apply_stopped_kernel(layer, x))(x)

    model = compile_model(GOD(update_in_backward=True), SharedLayerModel(first_use))
    with pytest.raises(ValueError, match=r"updated before.*stop_gradient"):
        fit_model(model, [], epochs=1)
    assert np.isfinite(fit_model(compile_model(GOD(), model), [], epochs=1)["loss"])


@requires_backend("torch")
def test_a_sparse_gradient_is_released():
    states = []
    for update_in_backward in (False, True):
        keras.utils.set_random_seed(0)
        table = layers.TorchModuleWrapper(framework.nn.Embedding(9, 1, sparse=True))
        optimizer = GOD(update_in_backward=update_in_backward)
        optimizer.build(table.weights)
        optimizer.scale_loss(table(ops.array([1, 1, 4])).sum()).backward()
        optimizer.apply([table.weights[0].value.grad])
        states.append(get_values([*table.weights, *optimizer.variables]))
    assert_arrays_equal(*states)
