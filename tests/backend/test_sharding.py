"""A compiled JAX update of sharded variables communicates only statistics.

The checks run in a subprocess: devices must be set up before the backend starts.
"""

import math
import re

import keras

from keras_taso import GOD
from tests.support import framework, requires_backend, start_python, wait_for_process

# By name: a shape of at least 2**21 elements, and the mesh axis of each of its axes.
VARIABLES = {
    "columns_kernel": ((1024, 2048), (None, "model")),
    "rows_kernel": ((2048, 1024), ("model", None)),
    "token_embeddings": ((2048, 1024), ("model", "batch")),
    "query_kernel": ((1024, 16, 128), ("batch", "model", None)),
    "experts_kernel": ((4, 1024, 1024), (None, "model", None)),
    "conv_kernel": ((3, 3, 256, 1024), (None, None, "model", None)),
}
CONFIGS = [
    ("float32", {"weight_decay": 0.1}),
    ("bfloat16", {"dither": True, "momentum": 0.0}),
    ("float32", {"rule": "sign"}),
]
COLLECTIVE = (
    r" = (.*) (?:all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)"
    r"(?:-start)?\("
)


def list_collective_sizes(optimizer, variables):
    """Returns the element count of each array that a collective produces."""
    weights, state = ([v.value for v in x] for x in (variables, optimizer.variables))
    shardings = tuple([x.sharding for x in values] for values in (weights, state))
    step = framework.jit(optimizer.stateless_apply, out_shardings=shardings)
    program = step.lower(state, weights, weights).compile().as_text()
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(re.findall(COLLECTIVE, program)))
    return [math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes]


def check_communication():
    framework.config.update("jax_num_cpu_devices", 4)
    mesh = keras.distribution.DeviceMesh((2, 2), ["batch", "model"])
    layouts = keras.distribution.LayoutMap(mesh)
    for name, (_, axes) in VARIABLES.items():
        layouts[name] = axes
    distribution = keras.distribution.ModelParallel(layout_map=layouts)
    keras.distribution.set_distribution(distribution)
    sizes = [math.prod(shape) for shape, _ in VARIABLES.values()]
    for dtype, arguments in CONFIGS:
        variables = [
            keras.Variable("zeros", shape, dtype, name=name)
            for name, (shape, _) in VARIABLES.items()
        ]
        assert not any(v.value.is_fully_replicated for v in variables)
        optimizer = GOD(**arguments)
        optimizer.build(variables)
        collective_sizes = list_collective_sizes(optimizer, variables)
        assert max(collective_sizes) < 0.05 * min(sizes), arguments
        assert sum(collective_sizes) < 0.05 * sum(sizes), arguments


@requires_backend("jax")
def test_under_5_percent_of_a_sharded_variable_crosses_devices():
    module = "tests.backend.test_sharding"
    wait_for_process(start_python("-m", module, JAX_PLATFORMS="cpu"))


if __name__ == "__main__":
    check_communication()
