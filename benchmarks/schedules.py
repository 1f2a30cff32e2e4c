"""Compares TASO with common schedules, all on Adam and with the same rate search."""

from dataclasses import replace

import numpy as np
import pandas as pd
from keras import ops, optimizers
from scipy import stats

from benchmarks import reporting, runner
from benchmarks.runner import Method
from benchmarks.tasks import TASKS
from keras_taso import TASO

WARMUP_FRACTION = 0.05
SCHEDULE_FREE = Method(
    "ScheduleFreeAdamW, tuned",
    lambda rate, total_steps: optimizers.ScheduleFreeAdamW(
        rate, warmup_steps=int(WARMUP_FRACTION * total_steps)
    ),
    1e-2,
    tuned=True,
)
INITIAL_RATES = {
    "mlp": 1e-3,
    "language": 10**-2.5,
    "finetune": 10**-2.5,
    "digits": 10**-1.5,
}


class MultiplierSchedule(optimizers.schedules.LearningRateSchedule):
    """Returns `learning_rate * multiplier_fn(step / total_steps)`."""

    def __init__(self, learning_rate, total_steps, multiplier_fn):
        self.learning_rate = learning_rate
        self.total_steps = total_steps
        self.multiplier_fn = multiplier_fn

    def __call__(self, step):
        progress = ops.cast(step, "float32") / self.total_steps
        return self.learning_rate * self.multiplier_fn(progress)


def _ramp_linear(progress, start, stop):
    return ops.clip((progress - start) / (stop - start), 0, 1)


def _ramp_cosine(progress, start, stop):
    return (1 - ops.cos(np.pi * _ramp_linear(progress, start, stop))) / 2


MULTIPLIERS = {
    "constant": lambda t: _ramp_linear(t, 0, WARMUP_FRACTION),
    "cosine": lambda t: (
        _ramp_linear(t, 0, WARMUP_FRACTION) - _ramp_cosine(t, WARMUP_FRACTION, 1)
    ),
    "linear": lambda t: (
        _ramp_linear(t, 0, WARMUP_FRACTION) - _ramp_linear(t, WARMUP_FRACTION, 1)
    ),
    "warmup-stable-decay": lambda t: (
        _ramp_linear(t, 0, WARMUP_FRACTION) - _ramp_linear(t, 0.8, 1)
    ),
    "one-cycle": lambda t: (
        0.04 + 0.96 * _ramp_cosine(t, 0, 0.3) - _ramp_cosine(t, 0.3, 1)
    ),
}


def _create_taso_method(name, **kwargs):
    def build_optimizer(rate, _):
        return optimizers.Adam(TASO(rate, warmup_fraction=WARMUP_FRACTION, **kwargs))

    return Method(name, build_optimizer, tuned=True)


def _create_baseline_method(name, multiplier_fn):
    def build_optimizer(rate, total_steps):
        return optimizers.Adam(MultiplierSchedule(rate, total_steps, multiplier_fn))

    return Method(name, build_optimizer, tuned=True)


METHODS = [
    _create_taso_method("Adam, TASO, tuned"),
    _create_taso_method("Adam, late TASO", alpha=35, beta=0.9, final_learning_rate=0),
    *(
        _create_baseline_method(name, multiplier_fn)
        for name, multiplier_fn in MULTIPLIERS.items()
    ),
    SCHEDULE_FREE,
]


def find_epochs_to_match(task, constant_runs, method, seed_count):
    """Finds the fewest epochs in which `method` matches the constant rate's best."""
    curve = np.mean(constant_runs["curve"].tolist(), axis=0)
    best_epoch = np.argmax(task.metric_sign * curve)
    rate = runner.tune_learning_rate(task, method)
    row = {
        "constant-rate best": f"{curve[best_epoch]:.3f}",
        "at epoch": best_epoch + 1,
    }
    for epochs in range(max(task.epochs // 3, 1), task.epochs + 1):
        shortened_task = replace(task, epochs=epochs)
        runs = [
            runner.run_trial(shortened_task, method, rate, seed)
            for seed in range(seed_count)
        ]
        score = np.mean([run["validation"] for run in runs])
        if task.metric_sign * score >= task.metric_sign * curve[best_epoch]:
            return row | {"TASO score": f"{score:.3f}", "TASO epochs": epochs}
    return row | {"TASO score": f"{score:.3f}", "TASO epochs": "not reached"}


def main(argv=None):
    args = runner.build_argument_parser(__doc__, list(INITIAL_RATES)).parse_args(argv)
    all_runs, epoch_comparisons, p_values = [], {}, {}
    for name in args.tasks:
        task = replace(TASKS[name], validate_every_epoch=True)
        methods = [
            replace(method, learning_rate=INITIAL_RATES[name]) for method in METHODS
        ]
        runs = runner.compare_methods([task], methods, args.seeds)
        all_runs.append(runs)
        constant = runs[runs["method"] == "constant"]
        epoch_comparisons[name] = find_epochs_to_match(
            task, constant, methods[0], args.seeds
        )
        scores = runs.groupby("method")["test"].agg(list)
        decaying = scores.drop(["constant", SCHEDULE_FREE.name])
        p_values[name] = {
            "all": stats.kruskal(*scores).pvalue,
            "the decaying schedules": stats.kruskal(*decaying).pvalue,
        }
    runs = pd.concat(all_runs)
    table = reporting.pivot_runs(
        runs, aggregate=lambda x: reporting.format_mean(x, confidence_interval=True)
    )
    reporting.print_table("Test accuracy or loss, with 95% intervals", table)
    reporting.print_learning_rates(runs)
    reporting.print_table(
        "Kruskal-Wallis p", pd.DataFrame(p_values).map("{:.2g}".format)
    )
    reporting.print_table(
        "Validation score against a constant rate", pd.DataFrame(epoch_comparisons).T
    )
    reporting.plot_validation_curves(runs, "schedules")


if __name__ == "__main__":
    main()
