"""Tests, times and trains on the available GPU, in at most 9 minutes.

It uses each backend that detects a GPU. Each result is appended to `gpu.jsonl` in the
output directory as it arrives.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.data import get_output_directory

TIMEOUT_SECONDS = 530
# In order of precedence. The first backend with a GPU runs every job.
GPU_PROBES = {
    "torch": "import torch; assert torch.cuda.is_available()",
    "tensorflow": "import tensorflow as t; assert t.config.list_logical_devices('GPU')",
    "jax": "import jax; jax.devices('gpu')",
}
CONTRACT_TESTS = "tests/test_contract.py"
KERNEL_TESTS = "tests/backend/test_fused_update.py"
# These need TensorFlow or KerasTuner under another backend.
TEST_FILTER = "not (test_loggers or test_export or test_keras_tuner)"
TIMED_JOBS = "update", "fit", "large_update"


def write_result(**result):
    line = json.dumps(result)
    with (get_output_directory() / "gpu.jsonl").open("a") as file:
        print(line, file=file)
    print(line, flush=True)


def run_python(backend, arguments, deadline, **options):
    """Runs the interpreter on `backend`, and returns its outcome."""
    # By default, these two backends reserve most of a GPU's memory.
    environment = os.environ | {
        "KERAS_BACKEND": backend,
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    }
    command, timeout = [sys.executable, *arguments], deadline - time.monotonic()
    try:
        process = subprocess.run(command, env=environment, timeout=timeout, **options)
    except subprocess.TimeoutExpired:
        return "timed out"
    return "failed" if process.returncode else "passed"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="use small sizes on a CPU")
    parser.add_argument("--backends", nargs="+", choices=GPU_PROBES, default=GPU_PROBES)
    args = parser.parse_args(argv)
    deadline = time.monotonic() + TIMEOUT_SECONDS

    def has_gpu(backend):
        probe = ["-c", GPU_PROBES[backend]]
        return run_python(backend, probe, deadline, capture_output=True) == "passed"

    def run_job(backend, name):
        arguments = ["-m", "benchmarks.gpu_jobs", name, *["--cpu"] * args.cpu]
        if name in (CONTRACT_TESTS, KERNEL_TESTS):
            arguments = ["-m", "pytest", "-q", "--disable-warnings", name]
            arguments += ["-k", TEST_FILTER]
        start = time.monotonic()
        outcome = run_python(backend, arguments, deadline)
        seconds = round(time.monotonic() - start)
        write_result(backend=backend, job=name, outcome=outcome, seconds=seconds)
        return outcome

    backends = [backend for backend in args.backends if args.cpu or has_gpu(backend)]
    if not backends:
        sys.exit(f"None of the backends {list(args.backends)} detects a GPU.")
    # These jobs time nothing, so on a GPU they run concurrently.
    jobs = [(backend, CONTRACT_TESTS) for backend in backends]
    jobs += [(backends[0], "train")] + [("torch", KERNEL_TESTS)] * ("torch" in backends)
    with ThreadPoolExecutor(1 if args.cpu else len(jobs)) as executor:
        outcomes = list(executor.map(lambda job: run_job(*job), jobs))
    outcomes += [run_job(backends[0], name) for name in TIMED_JOBS]
    outcomes += [run_job(backend, "update") for backend in backends[1:]]
    sys.exit(set(outcomes) != {"passed"})


if __name__ == "__main__":
    main()
