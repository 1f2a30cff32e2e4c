"""Trains and tunes methods on tasks. Results are cached on disk, so studies resume."""

import argparse
import itertools
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import keras
import numpy as np
import pandas as pd
from tqdm import tqdm

from benchmarks.data import get_output_directory
from benchmarks.tasks import Task
from keras_taso import GOD, TASO, GODCallback, TASOCallback
from keras_taso._backend import keras_internals

# The ratio of adjacent learning rates in the search grid.
GRID_RATIO = 10**0.5


@dataclass(frozen=True)
class Method:
    """An optimizer, its schedule and its callbacks.

    Attributes:
        build_optimizer: Maps `(learning_rate, total_steps)` to an optimizer.
        learning_rate: The fixed rate or, if `tuned`, the start of the grid search.
        initial_rates: Overrides the start of the search by task name, to shorten it.
        build_callbacks: Returns callbacks that replace `build_default_callbacks`.
        step_fraction: The fraction of the task's steps to train for.
    """

    name: str
    build_optimizer: Callable
    learning_rate: float = 1.0
    tuned: bool = False
    initial_rates: dict[str, float] = field(default_factory=dict)
    build_callbacks: Callable | None = None
    step_fraction: float = 1.0


def load_or_compute(namespace: str, key: str, compute: Callable[[], dict]) -> dict:
    """Returns the cached result for `key`, and calls `compute` on a cache miss."""
    filename = re.sub(r"[^\w.=+-]+", "_", key) + ".json"
    path = get_output_directory("runs", namespace) / filename
    if not path.exists():
        result = compute() | {"backend": keras.backend.backend()}
        # An atomic rename, so that an interruption leaves no partial file.
        temporary_path = path.with_suffix(".tmp")
        temporary_path.write_text(json.dumps(result))
        temporary_path.replace(path)
    return json.loads(path.read_text())


def build_default_callbacks(optimizer):
    has_taso = isinstance(keras_internals.get_schedule(optimizer), TASO)
    has_sign_rule = isinstance(optimizer, GOD) and optimizer.rule == "sign"
    return [TASOCallback()] * has_taso + [GODCallback()] * has_sign_rule


def enable_compilation_cache() -> None:
    """Lets runs on JAX share compiled functions, within and across processes."""
    if keras.backend.backend() == "jax":
        import jax

        directory = get_output_directory("jax-cache")
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _count_elements(variables):
    return sum(math.prod(variable.shape) for variable in variables)


def _count_bytes(variables):
    return sum(_count_elements([v]) * np.dtype(v.dtype).itemsize for v in variables)


def train_and_evaluate(
    task: Task, method: Method, learning_rate: float, seed: int
) -> dict:
    keras.utils.clear_session()
    keras.utils.set_random_seed(seed)
    total_steps = task.epochs * task.steps_per_epoch
    optimizer = method.build_optimizer(learning_rate, total_steps)
    model = task.build_compiled_model(optimizer)
    # Built in TensorFlow's trace, ScheduleFreeAdamW would start from zeroed weights.
    optimizer.build(model.trainable_variables)
    train, validation, test = task.splits
    if method.build_callbacks:
        callbacks = method.build_callbacks()
    else:
        callbacks = build_default_callbacks(optimizer)
    epochs = math.ceil(task.epochs * method.step_fraction)
    size = round(len(train[0]) * method.step_fraction * task.epochs / epochs)
    permute = task.permute_per_seed and seed
    indices = np.random.permutation(size) if permute else slice(size)
    history = model.fit(
        *(array[indices] for array in train),
        validation_data=validation,
        batch_size=task.batch_size,
        validation_batch_size=128,
        validation_freq=1 if task.validate_every_epoch else epochs,
        epochs=epochs,
        shuffle=task.shuffle,
        callbacks=callbacks,
        verbose=0,
    ).history
    test_logs = model.evaluate(*test, batch_size=128, verbose=0, return_dict=True)
    scale = 100 if task.metric == "accuracy" else 1
    curve = [scale * value for value in history[f"val_{task.metric}"]]
    parameter_count = _count_elements(model.trainable_variables)
    return {
        "validation": curve[-1],
        "test": scale * test_logs[task.metric],
        "test_loss": test_logs["loss"],
        "state_bytes": _count_bytes(optimizer.variables) / parameter_count,
        "radius_growth": getattr(optimizer, "radius_growth", None),
        "curve": curve,
        "training_loss": history["loss"],
    }


def run_trial(task: Task, method: Method, learning_rate: float, seed: int) -> dict:
    """Returns `train_and_evaluate`'s cached result, labelled with its arguments."""
    result = load_or_compute(
        task.name,
        f"{method.name} rate={learning_rate:.3g} epochs={task.epochs} seed={seed}",
        lambda: train_and_evaluate(task, method, learning_rate, seed),
    )
    labels = {"task": task.name, "metric": task.metric, "method": method.name}
    return result | labels | {"learning_rate": learning_rate}


def get_validation_score(task: Task, result: dict) -> float:
    """Returns the validation metric, signed so that higher is better. NaN is worst."""
    return float(np.nan_to_num(task.metric_sign * result["validation"], nan=-np.inf))


def tune_learning_rate(task: Task, method: Method) -> float:
    """Hill-climbs a grid of half decades to a local optimum of the validation score."""
    if not method.tuned:
        return method.learning_rate

    initial_rate = method.initial_rates.get(task.name, method.learning_rate)

    def compute_mean_score(index):
        results = [
            run_trial(task, method, initial_rate * GRID_RATIO**index, seed)
            for seed in range(task.tuning_seed_count)
        ]
        return np.mean([get_validation_score(task, result) for result in results])

    index = 0
    while (best := max(index, index - 1, index + 1, key=compute_mean_score)) != index:
        index = best
    return initial_rate * GRID_RATIO**index


def compare_methods(
    tasks: list[Task], methods: list[Method], seed_count: int
) -> pd.DataFrame:
    """Returns a row per task, method and seed, at the method's best learning rate."""
    rows = []
    for task, method in tqdm(list(itertools.product(tasks, methods)), unit="method"):
        rate = tune_learning_rate(task, method)
        rows += [run_trial(task, method, rate, seed) for seed in range(seed_count)]
    return pd.DataFrame(rows)


def build_argument_parser(
    description: str, task_names: list[str]
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tasks", nargs="+", choices=task_names, default=task_names)
    parser.add_argument("--seeds", type=int, default=3)
    return parser
