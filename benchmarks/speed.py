"""Times GOD and TASO against Keras's optimizers, on the backend in KERAS_BACKEND.

Optimizers are interleaved in short rounds, so that drift in the machine's speed
affects them equally. Run it on an otherwise idle machine.
"""

import argparse
import functools
import importlib
import itertools
import math
import tempfile
import time

import keras
import numpy as np
import pandas as pd
from keras import optimizers

from benchmarks import models, reporting
from benchmarks.tasks import WORDS_3M_TASK
from keras_taso import GOD, TASO, TASOCallback

BACKEND = keras.backend.backend()
framework = importlib.import_module(BACKEND)
ADAM_AND_GOD = {"Adam": optimizers.Adam, "GOD": GOD}
OPTIMIZERS = ADAM_AND_GOD | {"SGD": optimizers.SGD}
GOD_VARIANTS = {
    "dither": lambda: GOD(dither=True),
    "momentum": lambda: GOD(momentum=0.9),
    "sign": lambda: GOD(rule="sign"),
}
ROUND_COUNT = 9


def get_transformer_shapes(width, depth):
    kernels = [(m * width, n * width) for m, n in [(1, 3), (1, 1), (1, 4), (4, 1)]]
    dense = [shape for kernel in kernels for shape in (kernel, kernel[1:])]
    return [(8 * width, width), *(dense + [(width,)] * 4) * depth]


def get_convnet_shapes(width, depth):
    widths = [width * 2**stage for stage in range(4) for _ in range(depth)]
    return [s for w in widths for s in ((3, 3, w, w), (w,), (w,))]


def get_small_shapes(variable_count):
    return [(32, 32), (32,)] * (variable_count // 2)


SHAPES = {
    "transformer-0.1M": get_transformer_shapes(48, 3),
    "transformer-6M": get_transformer_shapes(256, 7),
    "transformer-100M": get_transformer_shapes(768, 13),
    "transformer-1B": get_transformer_shapes(2048, 20),
    "convnet-0.1M": get_convnet_shapes(8, 2),
    "convnet-6M": get_convnet_shapes(64, 2),
    "convnet-25M": get_convnet_shapes(64, 8),
    "small-100": get_small_shapes(100),
    "small-1000": get_small_shapes(1000),
}


def create_random_tensors(shapes, dtype="float32"):
    return [keras.random.normal(shape, 0, 0.02, dtype, seed=0) for shape in shapes]


def _build_jax_step_function(apply, state, gradients):
    import jax

    # XLA copies donated buffers unless they are returned in the same order.
    apply = jax.jit(apply, donate_argnums=0)

    def run_steps(step_count):
        nonlocal state
        for _ in range(step_count):
            state = apply(state, gradients)
        jax.block_until_ready(state)

    return run_steps


def build_step_function(optimizer, weights, gradients):
    """Returns a function that runs `step_count` updates, in XLA or eager torch."""
    optimizer.build(weights)
    if BACKEND == "jax":
        state = tuple(
            [v.value for v in part] for part in (weights, optimizer.variables)
        )
        return _build_jax_step_function(
            lambda s, g: optimizer.stateless_apply(s[1], g, s[0]), state, gradients
        )

    def apply(gradients):
        optimizer.apply(gradients, weights)

    if BACKEND == "tensorflow":
        apply = framework.function(apply, jit_compile=True)
    else:
        apply = framework.no_grad()(apply)

    def run_steps(step_count):
        for _ in range(step_count):
            apply(gradients)
        int(optimizer.iterations)

    return run_steps


def create_variables(shapes, dtype="float32"):
    return [keras.Variable(tensor) for tensor in create_random_tensors(shapes, dtype)]


def measure_seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def measure_speedups(functions, round_count, *args):
    """Returns the first function's median time, and the others' median speedups."""
    rng, names = np.random.default_rng(0), list(functions)
    timings = [
        {
            name: measure_seconds(functions[name], *args)
            for name in rng.permutation(names)
        }
        for _ in range(round_count)
    ]
    times = pd.DataFrame(timings)[names]
    baseline_times = times.iloc[:, 0]
    speedups = times.iloc[:, 1:].rdiv(baseline_times, axis=0)
    return baseline_times.median(), speedups.median()


def benchmark_update(args):
    """Speed of one update, as a multiple of Adam's."""
    candidates = OPTIMIZERS | GOD_VARIANTS if args.variants else OPTIMIZERS
    for name, dtype in itertools.product(args.shapes, args.dtypes):
        gradients = create_random_tensors(SHAPES[name], dtype)
        steps = {
            label: build_step_function(
                build_optimizer(), create_variables(SHAPES[name], dtype), gradients
            )
            for label, build_optimizer in candidates.items()
        }
        for run_steps in steps.values():
            run_steps(2)
        step_count = math.ceil(0.04 / measure_seconds(steps["Adam"], 1))
        adam_seconds, speedups = measure_speedups(steps, ROUND_COUNT, step_count)
        step_milliseconds = 1000 * adam_seconds / step_count
        yield f"{name}, {dtype}", {"Adam, ms": step_milliseconds, **speedups}


def benchmark_first_call(args):
    """Time to build, trace, compile and take one step, as a multiple of Adam's."""

    def measure_cold_start(build_optimizer, shapes):
        if BACKEND == "jax":
            framework.clear_caches()
        weights, gradients = create_variables(shapes), create_random_tensors(shapes)
        return measure_seconds(
            lambda: build_step_function(build_optimizer(), weights, gradients)(1)
        )

    measure_cold_start(optimizers.Adam, get_small_shapes(2))
    for name in args.shapes:
        candidates = ADAM_AND_GOD.items()
        times = {
            label: measure_cold_start(build_optimizer, SHAPES[name])
            for label, build_optimizer in candidates
        }
        adam_seconds = times.pop("Adam")
        ratios = {label: seconds / adam_seconds for label, seconds in times.items()}
        yield name, {"Adam, s": adam_seconds} | ratios


def benchmark_end_epoch(args):
    """Milliseconds for an epoch-end rule that changes every radius."""
    for name in args.shapes:
        optimizer = GOD()
        optimizer.build(create_variables(SHAPES[name]))
        times = []
        for loss in range(8):
            optimizer.iterations.assign_add(1)
            times.append(1000 * measure_seconds(optimizer.end_epoch, loss))
        yield name, {"first call": times[1], "later calls": np.median(times[2:])}


def _build_fit_candidates():
    return {
        "Adam": (optimizers.Adam(), []),
        "GOD": (GOD(TASO.late(1.0, epochs=1000)), [TASOCallback()]),
        "Adam (control)": (optimizers.Adam(), []),
        "Adam, TASO": (optimizers.Adam(TASO(1e-3, epochs=1000)), [TASOCallback()]),
    }


def _build_fit_arguments(x, y, batch_size):
    if BACKEND != "tensorflow":
        return {"x": x, "y": y, "batch_size": batch_size}
    # Closing an iterator often blocks on the exponential backoff of tf.data's
    # autotuner. That rounds a fit() up to 0.31, 0.63 or 1.27 seconds.
    options = framework.data.Options()
    options.autotune.enabled = False
    batches = framework.data.Dataset.from_tensor_slices((x, y)).batch(batch_size)
    return {"x": batches.with_options(options), "shuffle": False}


def _measure_fit_speedups(
    build_model, candidates, x, y, batch_size, jit_compile, loss="mse"
):
    # After 8 compilations of one function, torch would run later optimizers eagerly.
    keras.utils.clear_session()
    fits, data = {}, _build_fit_arguments(x, y, batch_size)
    for label, (optimizer, callbacks) in candidates.items():
        model = build_model()
        model.compile(optimizer, loss, jit_compile=jit_compile)
        fits[label] = functools.partial(
            model.fit, **data, callbacks=callbacks, verbose=0
        )
        fits[label]()
    baseline_seconds, speedups = measure_speedups(fits, ROUND_COUNT)
    step_milliseconds = 1000 * baseline_seconds * batch_size / len(x)
    return {f"{next(iter(candidates))}, ms per step": step_milliseconds, **speedups}


def benchmark_fit(args):
    """Speed of a compiled `fit()` with its callbacks, as a multiple of Adam's."""
    rng = np.random.default_rng(0)
    for name, input_width, widths, batch_count in [
        ("mlp-1k", 16, (32, 16), 200),
        ("mlp-0.2M", 784, (256, 128), 100),
        ("mlp-6M", 784, (2048, 2048), 10),
    ]:
        x, y = (
            rng.standard_normal((64 * batch_count, n), "float32")
            for n in (input_width, 10)
        )
        build_model = functools.partial(models.build_mlp, (input_width,), 10, widths)
        candidates = _build_fit_candidates()
        yield name, _measure_fit_speedups(build_model, candidates, x, y, 64, args.jit)


def benchmark_sparse(args):
    """Speed of `fit()` with embeddings of a million rows, as a multiple of SGD's."""
    rng = np.random.default_rng(0)
    x, y = rng.integers(10**6, size=(512 * 50, 2)), rng.normal(size=(512 * 50, 1))
    build_model = functools.partial(models.build_recommender, None, 1, 10**6)
    for jit_compile in (False, True):
        candidates = {"SGD": (optimizers.SGD(), [])} | _build_fit_candidates()
        del candidates["Adam (control)"], candidates["Adam, TASO"]
        row = _measure_fit_speedups(build_model, candidates, x, y, 512, jit_compile)
        yield f"{jit_compile=}", row


def benchmark_whitened(args):
    """Speed of `fit()` on a transformer of 3 M parameters, as a multiple of Adam's."""
    rng, vocabulary_size = np.random.default_rng(0), WORDS_3M_TASK.output_count
    build_model = functools.partial(WORDS_3M_TASK.build_model, (32,), vocabulary_size)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    for batch_size in (2, 8, 32, 128):
        x, y = rng.integers(vocabulary_size, size=(2, max(3 * batch_size, 32), 32))
        candidates = {
            "Adam": (optimizers.Adam(), []),
            "GOD": (GOD(), []),
            "whitened": (GOD(rule="whitened"), []),
            "Muon": (optimizers.Muon(), []),
        }
        speedups = _measure_fit_speedups(
            build_model, candidates, x, y, batch_size, args.jit, loss
        )
        yield f"{32 * batch_size} tokens per batch", speedups


def benchmark_save_load(_):
    """Speed of saving and loading a `.keras` file, as a multiple of Adam's."""
    for name, widths in [("mlp-6M", (2048, 2048)), ("100 layers", (32,) * 100)]:
        round_trips = {}
        for label, build_optimizer in ADAM_AND_GOD.items():
            model = models.build_mlp((784,), 10, widths)
            model.compile(build_optimizer(), "mse")
            model.optimizer.build(model.trainable_variables)
            round_trips[label] = lambda path, model=model: (
                model.save(path),
                keras.saving.load_model(path),
            )
        with tempfile.TemporaryDirectory() as directory:
            adam_seconds, speedups = measure_speedups(
                round_trips, 3, f"{directory}/model.keras"
            )
        yield name, {"Adam, s": adam_seconds, **speedups}


BENCHMARKS = {
    function.__name__.removeprefix("benchmark_"): function
    for function in (
        *(benchmark_update, benchmark_first_call, benchmark_end_epoch),
        *(benchmark_fit, benchmark_sparse, benchmark_whitened, benchmark_save_load),
    )
}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="+", choices=BENCHMARKS)
    default_shapes = [name for name in SHAPES if not name.endswith("1B")]
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=default_shapes)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--variants", action="store_true", help="time GOD's options")
    parser.add_argument(
        "--jit", action="store_true", default=BACKEND != "torch", help="compile torch"
    )
    args = parser.parse_args(argv)
    for benchmark in map(BENCHMARKS.get, args.benchmarks):
        table = pd.DataFrame.from_dict(dict(benchmark(args)), orient="index")
        title = f"{BACKEND}: {benchmark.__doc__}"
        reporting.print_table(
            title, table.map(lambda x: f"{x:.{2 if x < 100 else 0}f}")
        )


if __name__ == "__main__":
    main()
