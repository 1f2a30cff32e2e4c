"""Training, learning rate tuning and the result cache."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks import (
    data,
    methods,
    quality,
    runner,
    tasks,
)
from tests.support import (
    torch_only,
)


@torch_only
@pytest.mark.parametrize(
    "name", sorted(set(quality.FROM_SCRATCH_TASK_NAMES) - {"words"})
)
def test_offline_task_trains(name, tmp_path):
    (tmp_path / "python").mkdir()
    (tmp_path / "python/module.py").write_text("print('é')\n" * 200, "utf-8")
    task = tasks.TASKS[name]
    truncated_task = replace(
        task,
        epochs=1,
        load_splits=lambda: data.truncate_splits(task.load_splits(), 4, 4, 4),
    )
    assert np.isfinite(
        runner.train_and_evaluate(truncated_task, methods.GOD_DEFAULT, 1.0, 0)[
            "test_loss"
        ]
    )


@torch_only
@pytest.mark.parametrize(("seeds", "expected"), [(1, 0.1), (3, 0.01)])
def test_tuning_averages_over_seeds(monkeypatch, seeds, expected):
    def train_stub(task, method, rate, seed):
        return {"validation": -abs(np.log10(rate) + (2 if seed else 1))}

    monkeypatch.setattr(runner, "train_and_evaluate", train_stub)
    task = replace(tasks.TASKS["digits"], tuning_seed_count=seeds)
    method = runner.Method("any", None, 0.1, tuned=True)
    assert runner.tune_learning_rate(task, method) == pytest.approx(expected)


@torch_only
def test_tuning_uses_validation_score_and_caches_trials(monkeypatch):
    rates = []

    def train_stub(task, method, rate, seed):
        rates.append(rate)
        return {"validation": np.nan if rate > 11 else rate, "test": -rate}

    monkeypatch.setattr(runner, "train_and_evaluate", train_stub)
    method = runner.Method("any", None, 0.1, tuned=True)
    for _ in range(2):
        assert runner.tune_learning_rate(tasks.TASKS["mlp"], method) == pytest.approx(
            10
        )
        assert len(rates) == 7


@torch_only
def test_validating_only_the_last_epoch_gives_the_same_score():
    task = replace(
        tasks.TASKS["full-batch"],
        load_splits=lambda: data.generate_curve_splits(256, 1),
        epochs=3,
    )
    last_only, every_epoch = (
        runner.train_and_evaluate(variant, methods.ADAM, 0.01, 0)["curve"]
        for variant in (task, replace(task, validate_every_epoch=True))
    )
    assert len(every_epoch) == 3
    assert last_only == every_epoch[-1:]
