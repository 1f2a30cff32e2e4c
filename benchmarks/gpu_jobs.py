"""The benchmarks that `benchmarks.gpu` runs, on the backend in KERAS_BACKEND."""

import argparse
import functools
import sysconfig
from pathlib import Path
from typing import NamedTuple

import keras
from keras import optimizers

from benchmarks import models, speed
from benchmarks.gpu import write_result
from benchmarks.speed import BACKEND, framework
from benchmarks.text_data import BYTE_VOCABULARY_SIZE, load_byte_sequences
from keras_taso import GOD, TASO, TASOCallback

WEIGHT_DECAY = 0.01
ADAMW_RATES = 3e-4, 1e-3, 3e-3


class Sizes(NamedTuple):
    update_shapes: str
    large_update_shapes: str
    width: int
    depth: int
    sequence_length: int
    batch_size: int
    step_count: int


GPU_SIZES = Sizes("transformer-100M", "transformer-1B", 512, 8, 256, 64, 400)
CPU_SIZES = Sizes("transformer-0.1M", "convnet-0.1M", 64, 1, 16, 16, 20)


class TorchAdamW(optimizers.Optimizer):
    """`torch.optim.AdamW` for `fit()`, with none of the overhead of Keras's `apply`."""

    def __init__(self, is_compiled):
        super().__init__(learning_rate=1e-3)
        self.is_compiled = is_compiled

    def build(self, variables):
        super().build(variables)
        parameters = [variable.value for variable in variables]
        choice = {"foreach" if self.is_compiled else "fused": True}
        inner = framework.optim.AdamW(parameters, weight_decay=WEIGHT_DECAY, **choice)
        step = framework.compile(inner.step) if self.is_compiled else inner.step

        def apply_step(gradients):
            for parameter, gradient in zip(parameters, gradients, strict=True):
                if parameter.grad is not gradient:
                    parameter.grad = gradient
            step()

        self.apply_step = apply_step

    def apply(self, grads, trainable_variables=None):
        self.apply_step(grads)


def get_candidates(includes_compiled=True):
    """Returns functions that build an optimizer, by name."""
    candidates = {
        "GOD": functools.partial(GOD, weight_decay=WEIGHT_DECAY),
        "Keras AdamW": functools.partial(optimizers.AdamW, weight_decay=WEIGHT_DECAY),
    }
    if BACKEND == "torch":
        candidates["fused AdamW"] = functools.partial(TorchAdamW, is_compiled=False)
        if includes_compiled:
            candidates["compiled AdamW"] = functools.partial(TorchAdamW, True)
    return candidates


def measure_milliseconds(functions, step_count, round_count):
    """Returns each function's median time per step, after a warm-up."""
    for function in functions.values():
        function()
    first_seconds, speedups = speed.measure_speedups(functions, round_count)
    ratios = {next(iter(functions)): 1.0, **speedups}
    milliseconds = 1000 * first_seconds / step_count
    return {name: round(milliseconds / x, 3) for name, x in ratios.items()}


def time_updates(name, step_count, candidates):
    shapes = speed.SHAPES[name]
    for dtype in ("float32", "bfloat16"):
        gradients, functions = speed.create_random_tensors(shapes, dtype), {}
        for label, build_optimizer in candidates.items():
            variables = speed.create_variables(shapes, dtype)
            run = speed.build_step_function(build_optimizer(), variables, gradients)
            functions[label] = functools.partial(run, step_count)
        times = measure_milliseconds(functions, step_count, speed.ROUND_COUNT)
        yield {"shapes": name, "dtype": dtype, "ms per step": times}


def benchmark_update(sizes):
    return time_updates(sizes.update_shapes, 30, get_candidates())


def benchmark_large_update(sizes):
    candidates = get_candidates(includes_compiled=False)
    return time_updates(sizes.large_update_shapes, 10, candidates)


def load_batches(sizes, batch_count):
    """Returns sequences of bytes from this interpreter's standard library."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = sorted([*root.glob("*.py"), *root.glob("*/*.py")])
    paths = [x for x in paths if x.parent.name not in ("site-packages", "test")]
    count = batch_count * sizes.batch_size
    x, y = load_byte_sequences(paths, sizes.sequence_length)
    if len(x) < count:
        raise ValueError(f"{root} has {len(x)} sequences, and {count} are needed.")
    return x[:count], y[:count]


def build_language_model(sizes, optimizer):
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy("mixed_bfloat16")
    shape, head_count = (sizes.sequence_length,), sizes.width // 64
    model = models.build_transformer(
        shape, BYTE_VOCABULARY_SIZE, sizes.width, sizes.depth, head_count
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss)
    optimizer.build(model.trainable_variables)
    return model


def benchmark_fit(sizes):
    """Times `fit()` at the full batch, and at one sequence, where updates dominate."""
    step_count, fits = 10, {}
    candidates = get_candidates() | {
        "GOD": lambda: GOD(TASO.late(1.0, epochs=1000), weight_decay=WEIGHT_DECAY),
        "whitened GOD": functools.partial(
            GOD, weight_decay=WEIGHT_DECAY, rule="whitened"
        ),
        "GOD in backward": functools.partial(
            GOD, weight_decay=WEIGHT_DECAY, update_in_backward=True
        ),
    }
    for name, build_optimizer in candidates.items():
        model = build_language_model(sizes, build_optimizer())
        callbacks = [TASOCallback()] * (name == "GOD")
        fits[name] = functools.partial(model.fit, callbacks=callbacks, verbose=0)
    for batch_size in (sizes.batch_size, 1):
        data = load_batches(sizes._replace(batch_size=batch_size), step_count)
        functions = {
            name: functools.partial(fit, *data, batch_size)
            for name, fit in fits.items()
        }
        yield {
            "tokens per batch": batch_size * sizes.sequence_length,
            "ms per step": measure_milliseconds(functions, step_count, 5),
        }


def benchmark_train(sizes):
    """Trains for one pass under late TASO. AdamW gets three rates, and GOD one."""
    x, y = load_batches(sizes, sizes.step_count + 16)
    split = sizes.step_count * sizes.batch_size
    runs = [("AdamW", optimizers.AdamW, rate) for rate in ADAMW_RATES]
    runs += [
        ("GOD", GOD, 1.0),
        ("whitened GOD", functools.partial(GOD, rule="whitened"), 1.0),
    ]
    for name, build_optimizer, rate in runs:
        optimizer = build_optimizer(TASO.late(rate), weight_decay=WEIGHT_DECAY)
        model = build_language_model(sizes, optimizer)
        options = {"batch_size": sizes.batch_size, "verbose": 0}
        callbacks = [TASOCallback()]
        model.fit(x[:split], y[:split], shuffle=False, callbacks=callbacks, **options)
        yield {
            "optimizer": name,
            "learning rate": rate,
            "weights": model.count_params(),
            "held-out loss": round(model.evaluate(x[split:], y[split:], **options), 4),
        }


BENCHMARKS = {
    "update": benchmark_update,
    "fit": benchmark_fit,
    "train": benchmark_train,
    "large_update": benchmark_large_update,
}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("--cpu", action="store_true", help="use small sizes")
    args = parser.parse_args(argv)
    for result in BENCHMARKS[args.benchmark](CPU_SIZES if args.cpu else GPU_SIZES):
        write_result(backend=BACKEND, job=args.benchmark, **result)


if __name__ == "__main__":
    main()
