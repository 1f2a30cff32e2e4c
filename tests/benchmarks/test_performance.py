"""The logic of the speed and GPU benchmarks. Nothing is timed."""

import time

import keras
import numpy as np
import pandas as pd
import pytest

from benchmarks import (
    gpu,
    speed,
)
from tests.support import (
    get_values,
    torch_only,
)


@torch_only
def test_gpu_command_writes_each_outcome_of_backends_with_gpu(monkeypatch, tmp_path):
    def run_python(backend, arguments, *_, **__):
        return "failed" if backend == "tensorflow" or "fit" in arguments else "passed"

    monkeypatch.setenv("BENCHMARK_OUTPUT", str(tmp_path))
    monkeypatch.setattr(gpu, "run_python", run_python)
    with pytest.raises(SystemExit, match="True"):
        gpu.main([])
    results = pd.read_json(tmp_path / "gpu.jsonl", lines=True)
    assert results.backend.value_counts().to_dict() == {"torch": 6, "jax": 2}
    assert results.query("outcome != 'passed'").job.tolist() == ["fit"]


@torch_only
def test_gpu_command_stops_a_job_at_the_deadline():
    arguments = ["-c", "import time; time.sleep(60)"]
    assert gpu.run_python("torch", arguments, time.monotonic() + 0.1) == "timed out"


def test_speed_benchmark_applies_updates_and_computes_speedups(monkeypatch):
    shapes, optimizer = (
        speed.get_small_shapes(2),
        speed.GOD(initial_radius=1, momentum=0),
    )
    weights = speed.create_variables(shapes)
    before = get_values(weights)
    speed.build_step_function(optimizer, weights, speed.create_random_tensors(shapes))(
        3
    )
    if keras.backend.backend() != "jax":
        assert int(optimizer.iterations) == 3
        np.testing.assert_allclose(
            abs(get_values(weights)[1] - before[1]), 3, rtol=1e-4
        )
    monkeypatch.setattr(speed, "measure_seconds", lambda function: function())
    baseline_seconds, speedups = speed.measure_speedups(
        {"slow": lambda: 6.0, "fast": lambda: 2.0}, 3
    )
    assert (baseline_seconds, speedups.to_dict()) == (6, {"fast": 3})
