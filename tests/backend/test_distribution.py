import socket

import numpy as np
import pytest

from tests.backend.distributed import OPTIMIZERS, build_model
from tests.support import (
    BACKEND,
    assert_arrays_equal,
    build_callbacks,
    fit_model,
    get_state,
    requires_backend,
    start_python,
    wait_for_process,
)


def assert_replicas_match_one_device(directory):
    for name in OPTIMIZERS:
        first, second = (
            np.load(directory / f"{name}-{i}.npz").values() for i in (0, 1)
        )
        assert_arrays_equal(first, second)
        if name != "unseeded":
            model = build_model(name)
            fit_model(model, build_callbacks(model))
            for actual, expected in zip(first, get_state(model), strict=True):
                np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "engine",
    [
        pytest.param("mirrored", marks=requires_backend("tensorflow")),
        pytest.param("data_parallel", marks=requires_backend("jax")),
        pytest.param("model_parallel", marks=requires_backend("jax")),
    ],
)
def test_two_devices(engine, tmp_path):
    wait_for_process(
        start_python(
            "-m", "tests.backend.distributed", engine, tmp_path, JAX_PLATFORMS="cpu"
        )
    )
    assert_replicas_match_one_device(tmp_path)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize(
    "kind",
    ["workers", pytest.param("sharded_workers", marks=requires_backend("torch"))],
)
def test_two_workers_on_loopback(kind, tmp_path):
    command = ("-m", "tests.backend.distributed", f"{BACKEND}_{kind}", tmp_path)
    ports = find_free_port(), find_free_port()
    workers = [start_python(*command, i, *ports, JAX_PLATFORMS="cpu") for i in (0, 1)]
    try:
        for worker in workers:
            wait_for_process(worker)
    finally:
        for worker in workers:
            worker.kill()
    assert_replicas_match_one_device(tmp_path)
