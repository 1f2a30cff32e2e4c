"""Measures `patience`, `time_limit` and `find_learning_rate` on real tasks."""

import argparse
import itertools
import time
from dataclasses import replace

import keras
import numpy as np
import pandas as pd
from keras import optimizers
from keras.callbacks import EarlyStopping, ReduceLROnPlateau

from benchmarks import reporting, runner
from benchmarks.runner import Method
from benchmarks.tasks import TASKS
from keras_taso import TASO, TASOCallback, find_learning_rate

PATIENCE, MAX_EPOCHS = 3, 300

TIME_LIMIT_SECONDS = 30
# Repetitions of the task's data per epoch. None is an infinite generator.
DATA_REPETITIONS = {"short epochs": 1, "long epochs": 20, "infinite": None}

# Name: (optimizer factory, start of the rate search).
OPTIMIZERS = {
    "SGD": (lambda rate: optimizers.SGD(rate, momentum=0.9), 10**-1.5),
    "Adam": (optimizers.Adam, 10**-2.5),
}


def _build_early_stopping(patience):
    return EarlyStopping(patience=patience, restore_best_weights=True)


def run_patience_study(tasks, seed_count):
    """Uses Adam's default rate. Only the baselines restore their best weights."""
    methods = [
        Method(
            "TASO, patience",
            lambda rate, _: optimizers.Adam(TASO(rate)),
            build_callbacks=lambda: [TASOCallback(patience=PATIENCE)],
        ),
        Method(
            "EarlyStopping",
            lambda rate, _: optimizers.Adam(rate),
            build_callbacks=lambda: [_build_early_stopping(PATIENCE)],
        ),
        Method(
            "ReduceLROnPlateau, EarlyStopping",
            lambda rate, _: optimizers.Adam(rate),
            build_callbacks=lambda: [
                ReduceLROnPlateau(patience=PATIENCE),
                _build_early_stopping(2 * PATIENCE),
            ],
        ),
    ]
    tasks = tasks or ["mlp", "convnet", "tabular"]
    tasks = [
        replace(TASKS[name], epochs=MAX_EPOCHS, validate_every_epoch=True)
        for name in tasks
    ]
    runs = runner.compare_methods(
        tasks, [replace(m, learning_rate=1e-3) for m in methods], seed_count
    )
    runs["epochs"] = runs["curve"].map(len)
    reporting.print_table("Test accuracy or loss", reporting.pivot_runs(runs))
    reporting.print_table(
        "Epochs", reporting.pivot_runs(runs, "epochs", lambda e: f"{e.mean():.1f}")
    )


def _repeat_batches(x, y, batch_size):
    while True:
        for start in range(0, len(x) - batch_size + 1, batch_size):
            yield x[start : start + batch_size], y[start : start + batch_size]


def run_time_limit_study(tasks, _):
    rows = []
    for name, scenario in itertools.product(tasks or ["language"], DATA_REPETITIONS):
        task = TASKS[name]
        training, validation, _ = task.splits
        if scenario == "infinite":
            data = [_repeat_batches(*training, task.batch_size)]
            options = {"shuffle": False}
        else:
            data = [np.concatenate([x] * DATA_REPETITIONS[scenario]) for x in training]
            options = {"batch_size": task.batch_size, "epochs": 10_000}
            options["validation_data"] = validation
        model = task.build_compiled_model(optimizers.Adam(TASO(1e-3)))
        callback, start = TASOCallback(time_limit=TIME_LIMIT_SECONDS), time.monotonic()
        history = model.fit(*data, callbacks=[callback], verbose=0, **options).history
        elapsed = time.monotonic() - start
        rows.append(
            {
                "run": f"{name}, {scenario}",
                "fraction of limit used": f"{elapsed / TIME_LIMIT_SECONDS:.1%}",
                "epochs started": len(history["loss"]),
                "final learning rate": f"{history['learning_rate'][-1]:.2g}",
            }
        )
    title = f"{TIME_LIMIT_SECONDS} seconds of TASO(1e-3), whose final rate is 5e-05"
    reporting.print_table(title, pd.DataFrame(rows).set_index("run"))


def _run_range_test(task, build_optimizer, seed):
    keras.utils.set_random_seed(seed)
    model = task.build_compiled_model(build_optimizer(1.0))
    return find_learning_rate(
        model, *task.splits[0], batch_size=task.batch_size, verbose=0
    )


def run_range_test_study(tasks, seed_count):
    """Compares TASO at the suggested rate with the best of a half-decade grid."""
    rows = {}
    for name in tasks or ["mlp", "convnet", "language", "tabular", "digits", "minilm"]:
        task = TASKS[name]
        for label, (build_optimizer, initial_rate) in OPTIMIZERS.items():
            if (name, label) == ("minilm", "SGD"):
                continue  # Transformers are not fine-tuned with SGD in practice.
            method = Method(
                f"{label}, TASO without warmup",
                lambda rate, _, build=build_optimizer: build(TASO(rate)),
                initial_rate / 10**1.5 if name == "minilm" else initial_rate,
                tuned=True,
            )
            best_rate = runner.tune_learning_rate(task, method)
            suggestions = [
                _run_range_test(task, build_optimizer, seed).suggestion
                for seed in range(seed_count)
            ]
            scores = [
                [
                    runner.run_trial(task, method, rate, seed)["test"]
                    for seed, rate in enumerate(rates)
                ]
                for rates in (suggestions, [best_rate] * seed_count)
            ]
            rows[f"{name}, {label}"] = {
                "suggestion": f"{np.median(suggestions):.2g}",
                "score at suggestion": reporting.format_mean(scores[0]),
                "grid optimum": f"{best_rate:.2g}",
                "score at grid optimum": reporting.format_mean(scores[1]),
            }
    reporting.print_table("Test accuracy or loss", pd.DataFrame(rows).T)


STUDIES = {
    "patience": run_patience_study,
    "time_limit": run_time_limit_study,
    "range_test": run_range_test_study,
}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--tasks", nargs="+", choices=TASKS)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args(argv)
    STUDIES[args.study](args.tasks, args.seeds)


if __name__ == "__main__":
    main()
