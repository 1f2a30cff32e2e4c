"""What both methods must do, in every way that people train with Keras."""

import csv
import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_taso import GOD, TASO, GODCallback, TASOCallback
from keras_taso._backend import backend
from keras_taso.god.rules import whitened
from tests.support import (
    BACKEND,
    METHODS,
    LossSpikeCallback,
    apply_gradients,
    assert_arrays_equal,
    assert_loss_decreased,
    build_network,
    compile_model,
    create_zero_variables,
    enable_float64,
    fit_model,
    framework,
    get_state,
    get_values,
    make_regression_data,
    parametrize_methods,
    requires_backend,
    torch_only,
)

pytestmark = pytest.mark.filterwarnings("error:GOD trained without")
METHODS_WITH_SIGN = METHODS | {"sign": lambda: (GOD(6.0, rule="sign"), [GODCallback()])}


@pytest.fixture(autouse=True)
def whiten_small_matrices(monkeypatch):
    """Affects only the whitened rule, which would skip all of these small layers."""
    monkeypatch.setattr(whitened, "MAX_NARROW_WIDTH", 2)


@pytest.fixture
def limit_torch_codegen(method):
    """Generates torch's C++, which is slow, only for the recommended setting."""
    if BACKEND != "torch" or method is METHODS["god"]:
        yield
        return
    with framework.compiler.set_stance(force_backend="aot_eager"):
        yield


@pytest.mark.usefixtures("limit_torch_codegen")
@pytest.mark.parametrize("method", METHODS_WITH_SIGN.values(), ids=METHODS_WITH_SIGN)
def test_compiled_and_eager_steps_agree(method):
    def train(**mode):
        keras.utils.set_random_seed(0)
        optimizer, callbacks = method()
        model = compile_model(optimizer, **mode)
        assert_loss_decreased(fit_model(model, callbacks))
        return get_values(model.weights)

    for left, right in zip(
        train(run_eagerly=True), train(jit_compile=True), strict=True
    ):
        np.testing.assert_allclose(left, right, atol=1e-4)


@pytest.mark.usefixtures("limit_torch_codegen")
@parametrize_methods
def test_a_plain_run_compiles_once(method):
    def count_traces(optimizer, callbacks, epochs):
        traces = []

        class CountingModel(keras.Sequential):
            def train_step(self, *args):
                traces.append(None)
                return super().train_step(*args)

        model = CountingModel([keras.Input((4,)), *build_network().layers])
        compile_model(optimizer, model, jit_compile=True)
        fit_model(model, callbacks, epochs=epochs)
        return len(traces)

    optimizer, callbacks = method()
    if BACKEND == "torch":
        # Dynamo replays side effects, so only its own counter is reliable.
        framework.compiler.reset()
        counters = framework._dynamo.utils.counters["stats"]
        counters.clear()
        fit_model(compile_model(optimizer, jit_compile=True), callbacks, epochs=5)
        assert counters["unique_graphs"] == 1
    else:
        # TensorFlow traces twice for any optimizer that creates variables in the step.
        baseline = count_traces(keras.optimizers.Adam(), [], epochs=1)
        assert 0 < count_traces(optimizer, callbacks, epochs=5) <= baseline <= 2


@requires_backend("torch")
def test_equal_calls_of_fit_share_torchs_compiled_graph():
    model = compile_model(keras.optimizers.SGD(TASO(0.01)), jit_compile=True)
    framework.compiler.reset()
    graphs = []
    with framework.compiler.set_stance(force_backend="eager"):
        for _ in range(4):
            fit_model(model, [TASOCallback()], epochs=1)
            graphs.append(framework._dynamo.utils.counters["stats"]["unique_graphs"])
    assert graphs[0] < graphs[1] == graphs[-1]


@parametrize_methods
@pytest.mark.parametrize(
    "policy", ["mixed_float16", "mixed_bfloat16", "bfloat16", "float16"]
)
def test_precision(method, policy):
    keras.config.set_dtype_policy(policy)
    optimizer, callbacks = method()
    assert_loss_decreased(fit_model(compile_model(optimizer), callbacks))
    if policy == "mixed_float16":
        assert 0 < int(optimizer.iterations) < 32, "no step was skipped"


@parametrize_methods
def test_float64(method):
    with enable_float64():
        optimizer, callbacks = method()
        model = compile_model(optimizer, build_network("float64"))
        assert_loss_decreased(fit_model(model, callbacks))
        assert get_values(model.weights)[0].dtype == "float64"


@parametrize_methods
@pytest.mark.parametrize(
    "arguments",
    [
        {"weight_decay": 0.1, "global_clipnorm": 1.0, "loss_scale_factor": 64.0},
        {"use_ema": True, "ema_overwrite_frequency": 16, "ema_momentum": 0.5},
    ],
    ids=lambda arguments: "+".join(arguments),
)
def test_optimizer_arguments(method, arguments):
    optimizer, callbacks = method(**arguments)
    assert_loss_decreased(fit_model(compile_model(optimizer), callbacks))


@pytest.mark.parametrize("name", ["clipvalue", "clipnorm", "global_clipnorm"])
def test_clipping_equals_gradients_that_were_clipped_before(name):
    def get_last_delta(second, **arguments):
        optimizer, variables = (
            GOD(initial_radius=1, momentum=0, **arguments),
            create_zero_variables((1,)),
        )
        return [
            apply_gradients(optimizer, variables, [g]) for g in (0.9, 0.9, second, 0.5)
        ][-1]

    assert get_last_delta(100, **{name: 1})[0] == pytest.approx(get_last_delta(1)[0])
    assert get_last_delta(100)[0] < get_last_delta(1)[0] / 10


@pytest.mark.parametrize("name", ["god", "combined"])
def test_ema_ends_on_the_average_and_allows_another_fit(name):
    optimizer, callbacks = METHODS[name](use_ema=True, ema_momentum=0.5)
    model = compile_model(optimizer)
    assert_loss_decreased(fit_model(model, callbacks))
    averages = [v for v in optimizer.variables if v.name.endswith("average")]
    assert_arrays_equal(get_values(model.weights), get_values(averages))
    assert np.isfinite(fit_model(model, callbacks, epochs=2)["loss"]).all()


def test_accumulation_is_a_larger_batch():
    def train(batch_size, **arguments):
        keras.utils.set_random_seed(0)
        optimizer = GOD(initial_radius=2**-5, shrink=0.5, **arguments)
        model = compile_model(optimizer)
        fit_model(
            model, [LossSpikeCallback(), GODCallback()], batch_size=batch_size, epochs=6
        )
        return get_values([*model.weights, *map(optimizer.radius, model.weights)])

    accumulated = train(8, gradient_accumulation_steps=4)
    for left, right in zip(accumulated, train(32), strict=True):
        np.testing.assert_allclose(left, right, atol=1e-5)
    assert (accumulated[4] != 2**-5).any(), "the radii never changed"


@parametrize_methods
def test_steps_per_execution_changes_nothing(method):
    def train(count):
        keras.utils.set_random_seed(0)
        optimizer, callbacks = method()
        model = compile_model(optimizer, steps_per_execution=count)
        fit_model(model, callbacks)
        return get_values(model.weights)

    for left, right in zip(train(3), train(1), strict=True):
        np.testing.assert_allclose(left, right, atol=1e-5)


@parametrize_methods
def test_multi_optimizer(method, tmp_path):
    (first, callbacks), (second, _) = method(name="first"), method(name="second")
    optimizer_map = keras.optimizers.OptimizerMap(first, {".*out/.*": second})
    model = compile_model(keras.optimizers.MultiOptimizer(optimizer_map))
    assert_loss_decreased(fit_model(model, callbacks))
    model.save(tmp_path / "model.keras")
    assert_arrays_equal(
        get_state(keras.saving.load_model(tmp_path / "model.keras")), get_state(model)
    )


@parametrize_methods
def test_constraints_hold(method):
    dense = layers.Dense(1, kernel_constraint="non_neg")
    optimizer, callbacks = method()
    fit_model(
        compile_model(optimizer, keras.Sequential([keras.Input((4,)), dense])),
        callbacks,
    )
    assert get_values([dense.kernel])[0].min() >= 0


class ScalarGain(layers.Layer):
    def build(self, _):
        self.gain = self.add_weight((), "ones")

    def call(self, x):
        return x * self.gain


def build_all_layers_model():
    """Every family of layer, in parallel, on 16 tokens."""
    tokens = keras.Input((16,), dtype="int32")
    sequence = layers.Embedding(5, 2, embeddings_initializer="glorot_normal")(tokens)
    image, volume = (
        layers.Reshape((4, 4, 2))(sequence),
        layers.Reshape((2, 2, 4, 2))(sequence),
    )
    tokens_4x8 = layers.Reshape((4, 8))(sequence)
    branches = [
        *(kind(2, 2)(sequence) for kind in (layers.Conv1D, layers.Conv1DTranspose)),
        *(kind(2, 2)(image) for kind in (layers.Conv2D, layers.Conv2DTranspose)),
        *(kind(2, 2)(volume) for kind in (layers.Conv3D, layers.Conv3DTranspose)),
        layers.SeparableConv1D(2, 2)(sequence),
        layers.SeparableConv2D(2, 2)(image),
        layers.DepthwiseConv1D(2)(sequence),
        layers.DepthwiseConv2D(2)(image),
        layers.MultiHeadAttention(2, 2, use_bias=False)(tokens_4x8, tokens_4x8),
        layers.EinsumDense("abc,dc->abd", (4, 3), bias_axes="d")(tokens_4x8),
        *(kind(2)(tokens_4x8) for kind in (layers.SimpleRNN, layers.GRU, layers.LSTM)),
        layers.BatchNormalization()(sequence),
        layers.LayerNormalization()(tokens_4x8),
        layers.GroupNormalization(2)(tokens_4x8),
        ScalarGain()(sequence),
        layers.Dense(2, name="frozen", trainable=False)(tokens_4x8),
        layers.Dense(2, name="adapted")(tokens_4x8),
    ]
    concatenated = layers.Concatenate()([layers.Flatten()(x) for x in branches])
    model = keras.Model(tokens, layers.Dense(1)(concatenated * 0.2))
    model.get_layer("adapted").enable_lora(1)
    return model


@parametrize_methods
def test_every_layer_trains_and_frozen_ones_do_not(method):
    tokens = np.random.default_rng(0).integers(5, size=(64, 16))
    optimizer, callbacks = method()
    model = compile_model(optimizer, build_all_layers_model())
    frozen = [*model.get_layer("frozen").weights, model.get_layer("adapted").weights[0]]
    before, frozen_before = get_values(model.trainable_weights), get_values(frozen)
    assert_loss_decreased(fit_model(model, callbacks, (tokens, tokens[:, :1] / 2)))
    for variable, old in zip(model.trainable_weights, before, strict=True):
        assert (backend.to_numpy(variable) != old).any(), variable.path
    assert_arrays_equal(get_values(frozen), frozen_before)


@parametrize_methods
@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_sequential_without_input_equals_one_with(method, steps_per_execution):
    def train(*start):
        keras.utils.set_random_seed(0)
        dense = layers.Dense(1, kernel_initializer=keras.initializers.HeNormal(1))
        model = keras.Sequential([*start, dense])
        keras.utils.set_random_seed(0)
        optimizer, callbacks = method()
        compile_model(optimizer, model, steps_per_execution=steps_per_execution)
        fit_model(model, callbacks, epochs=2)
        return get_state(model)

    assert_arrays_equal(train(), train(keras.Input((4,))))


def build_custom_step(model, optimizer):
    def compute_loss(y, predictions):
        return ops.mean(ops.square(predictions - ops.convert_to_tensor(y)))

    weights = model.trainable_variables
    if BACKEND == "tensorflow":

        @framework.function(jit_compile=True)
        def take_step(x, y):
            with framework.GradientTape() as tape:
                loss = compute_loss(y, model(x))
            optimizer.apply(tape.gradient(loss, weights), weights)
            return loss

    elif BACKEND == "torch":

        def take_step(x, y):
            model.zero_grad()
            loss = compute_loss(y, model(x))
            loss.backward()
            with framework.no_grad():
                optimizer.apply([w.value.grad for w in weights], weights)
            return loss.detach()

    else:
        optimizer.build(weights)

        @framework.jit
        def pure_step(current, slots, x, y):
            loss, gradients = framework.value_and_grad(
                lambda w: compute_loss(y, model.stateless_call(w, [], x)[0])
            )(current)
            return loss, optimizer.stateless_apply(slots, gradients, current)

        def take_step(x, y):
            groups = (weights, optimizer.variables)
            loss, new = pure_step(*([v.value for v in g] for g in groups), x, y)
            keras.tree.map_structure(lambda v, value: v.assign(value), groups, new)
            return loss

    return take_step


@pytest.mark.parametrize("loop", ["hand-written", "train_on_batch"])
@pytest.mark.parametrize("name", ["taso", "god"])
def test_other_loops_equal_fit(loop, name):
    def build_model():
        keras.utils.set_random_seed(0)
        schedule = TASO({"taso": 0.1, "god": 3}[name], epochs=6, steps_per_epoch=8)
        optimizer = {"taso": keras.optimizers.SGD, "god": GOD}[name](schedule)
        return compile_model(optimizer), optimizer

    expected, _ = build_model()
    fit_model(expected, [GODCallback()] * (name == "god"), epochs=6)

    model, optimizer = build_model()
    take_step = build_custom_step(model, optimizer)
    if loop == "train_on_batch":

        def take_step(x, y):
            model.reset_metrics()
            return model.train_on_batch(x, y)

    for _ in range(6):
        batches = zip(
            *(np.split(array, 8) for array in make_regression_data()), strict=True
        )
        loss = np.mean([float(take_step(x, y)) for x, y in batches])
        if name == "god":
            optimizer.end_epoch(loss)
    for left, right in zip(get_state(model), get_state(expected), strict=True):
        np.testing.assert_allclose(left, right, rtol=1e-3, atol=1e-5)


class GAN(keras.Model):
    """Holds two optimizers of its own, and logs no `loss`."""

    def __init__(self, optimizers):
        super().__init__()
        self.networks = [build_network(), build_network()]
        self.own_optimizers = optimizers
        self.tracker = keras.metrics.Mean("d_loss")
        self.built = True

    def train_step(self, data):
        x, y = data
        generator, critic = self.networks

        def compute_critic_loss():
            real, fake = (critic(x * v) for v in (y, generator(x)))
            return ops.mean(ops.softplus(-real) + ops.softplus(fake))

        for network, optimizer, sign in zip(
            self.networks, self.own_optimizers, (-1, 1), strict=True
        ):
            weights = network.trainable_weights
            if BACKEND == "tensorflow":
                with framework.GradientTape() as tape:
                    loss = sign * compute_critic_loss()
                gradients = tape.gradient(loss, weights)
            else:
                loss = sign * compute_critic_loss()
                gradients = framework.autograd.grad(loss, [w.value for w in weights])
            optimizer.apply(gradients, weights)
        # A loss that rises in every epoch, so that only the critic's radii adapt.
        self.tracker.update_state(ops.cast(optimizer.iterations, "float32"))
        return {"d_loss": self.tracker.result(), "g_loss": -self.tracker.result()}

    def call(self, x):
        return self.networks[0](x)


@requires_backend("tensorflow", "torch")
def test_a_gan_with_two_optimizers():
    optimizers = [
        GOD(TASO(rate), initial_radius=2**-8, shrink=0.5, grow=1.5, name=name)
        for rate, name in [(20, "g"), (2, "d")]
    ]
    model = GAN(optimizers)
    model.compile()
    callbacks = [
        kind(optimizer=optimizer, monitor=f"{optimizer.name}_loss")
        for optimizer in optimizers
        for kind in (TASOCallback, GODCallback)
    ]
    history = fit_model(model, callbacks, epochs=6)
    assert history["learning_rate_g"][-1] == pytest.approx(1.011, rel=1e-3)
    assert history["learning_rate_d"][-1] == pytest.approx(0.1011, rel=1e-3)
    for optimizer, network in zip(optimizers, model.networks, strict=True):
        radii = backend.to_numpy(optimizer.radius(network.weights[0]))
        assert (radii != 2**-8).any() == (optimizer.name == "d")


@parametrize_methods
def test_unfreezing_and_compiling_again(method):
    model = build_network()
    hidden = model.get_layer("hidden")
    for hidden.trainable in (False, True):
        before = get_values(hidden.weights)[0]
        optimizer, callbacks = method()
        fit_model(compile_model(optimizer, model), callbacks)
        assert (get_values(hidden.weights)[0] != before).any() == hidden.trainable


@parametrize_methods
@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_an_endless_generator(method):
    def generate_batches():
        while True:
            yield from zip(
                *(np.split(array, 8) for array in make_regression_data()), strict=True
            )

    optimizer, callbacks = method()
    options = {"batch_size": None, "steps_per_epoch": 8}
    assert_loss_decreased(
        fit_model(compile_model(optimizer), callbacks, [generate_batches()], **options)
    )


def test_loggers_listed_first_get_the_rate_and_the_growth(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    optimizer, callbacks = METHODS["combined"]()
    loggers = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TensorBoard(tmp_path),
    ]
    history = fit_model(compile_model(optimizer), [*loggers, *callbacks])
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    events = EventAccumulator(str(tmp_path / "train")).Reload()
    for name in ("learning_rate", "radius_growth"):
        assert [float(row[name]) for row in rows] == history[name]
        assert f"epoch_{name}" in events.Tags()["tensors"]


@torch_only
def test_keras_tuner(tmp_path):
    import keras_tuner

    def build(hp):
        return compile_model(GOD(TASO(hp.Choice("rate", [1e-6, 6.0]))))

    tuner = keras_tuner.GridSearch(build, "loss", directory=tmp_path)
    callbacks = [TASOCallback(), GODCallback()]
    tuner.search(
        *make_regression_data(), epochs=4, batch_size=4, callbacks=callbacks, verbose=0
    )
    assert tuner.get_best_hyperparameters()[0]["rate"] == 6.0
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Skipping variable loading")
        (best,) = tuner.get_best_models()
    assert int(best.optimizer.iterations) > 0


@requires_backend("tensorflow", "jax")
def test_export_serves_the_trained_model(tmp_path):
    import tensorflow as tf

    optimizer, callbacks = METHODS["combined"]()
    model = compile_model(optimizer)
    fit_model(model, callbacks, epochs=2)
    model.export(str(tmp_path), verbose=False)
    x, _ = make_regression_data()
    served = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(served.serve(x), model.predict(x, verbose=0), atol=1e-5)


@parametrize_methods
@requires_backend("jax")
def test_the_step_lowers_for_cuda_and_stays_on_the_device(method):
    optimizer, callbacks = method()
    model = compile_model(optimizer)
    fit_model(model, callbacks, epochs=2)
    optimizer.learning_rate = TASO.late(0.1, total_steps=9)
    groups = ("trainable_variables", "non_trainable_variables")
    current = [get_values(getattr(model, group)) for group in groups]
    current += [get_values(optimizer.variables), get_values(model.metrics_variables)]
    export = framework.export.export(
        framework.jit(model.train_step), platforms=["cuda"]
    )
    exported = export(tuple(current), make_regression_data())
    assert exported.platforms == ("cuda",)
    assert "custom_call" not in exported.mlir_module()


@pytest.mark.parametrize(
    "kind", [{"rule": "sign"}, {"dither": True}, {"weight_decay": 0.1}]
)
@requires_backend("jax")
def test_the_compiled_update_holds_no_array_of_noise(kind):
    weights = [keras.Variable("ones", (2048, 512))]
    optimizer = GOD(**kind)
    optimizer.build(weights)
    update = framework.jit(optimizer.stateless_apply, donate_argnums=2)
    lowered = update.lower(get_values(optimizer.variables), *[get_values(weights)] * 2)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 2048 * 512 / 4
