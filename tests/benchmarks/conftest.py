import numpy as np
import pytest

from benchmarks import (
    runner,
)
from tests.examples.support import write_idx_dataset


@pytest.fixture(autouse=True)
def tiny_datasets(tmp_path, monkeypatch):
    for name in ("TFDS_DATA_DIR", "BENCHMARK_OUTPUT", "BENCHMARK_DATA"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("mnist", "fashion_mnist"):
        write_idx_dataset(tmp_path / name, image_count=8)


@pytest.fixture
def stub_training(monkeypatch):
    """Stubs training. Scores peak at a rate of 0.01, and test scores add the seed."""

    def train_stub(task, method, rate, seed):
        score = 90 - abs(np.log10(rate) + 2)
        return {
            "validation": score,
            "test": score + seed,
            "test_loss": 1.0,
            "state_bytes": 8.0,
            "curve": [score + 5, score][: task.epochs],
        }

    monkeypatch.setattr(runner, "train_and_evaluate", train_stub)
