"""A step must not wait for a GPU's host. Neither check needs a GPU."""

import keras
import pytest
from keras import ops

from keras_taso import GOD, TASO
from tests.support import framework, requires_backend

SHAPES = {
    "embeddings": (50, 20),
    "kernel": (3, 40, 20),
    "bias": (20,),
    "unused": (2, 2),
}
parametrize_configs = pytest.mark.parametrize(
    ("dtype", "arguments"),
    [
        ("float32", {}),
        ("bfloat16", {"dither": True, "momentum": 0.9, "weight_decay": 0.1}),
        ("float16", {"rule": "whitened"}),
        ("float32", {"rule": "sign"}),
    ],
)
pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")


def build_optimizer(dtype, arguments):
    variables = [keras.Variable("ones", s, dtype, name=n) for n, s in SHAPES.items()]
    optimizer = GOD(TASO.late(1.0, total_steps=9), **arguments)
    optimizer.build(variables)
    return optimizer, variables


def has_gpu_kernel(op):
    """Whether a GPU kernel takes the op's dtypes, and leaves its results there."""
    from tensorflow.python.framework import kernels

    results = {result.name for result in op.op_def.output_arg}
    for kernel in kernels.get_registered_kernels_for_op(op.type).kernel:
        takes_dtypes = all(
            op.get_attr(constraint.name).as_datatype_enum
            in constraint.allowed_values.list.type
            for constraint in kernel.constraint
            if constraint.allowed_values.list.type
        )
        if kernel.device_type in ("GPU", "DEFAULT") and takes_dtypes:
            return not results & set(kernel.host_memory_arg)
    return False


@requires_backend("tensorflow")
@parametrize_configs
def test_every_operation_on_the_state_has_a_gpu_kernel(dtype, arguments):
    optimizer, variables = build_optimizer(dtype, arguments)

    @framework.function
    def update(ids, rows, *dense):
        table = framework.IndexedSlices(rows, ids, SHAPES["embeddings"])
        optimizer.apply([table, *dense, None], variables)

    ids, rows = ops.zeros((7,), "int64"), ops.ones((7, 20), dtype)
    dense = [ops.ones_like(variable) for variable in variables[1:3]]
    graph = update.get_concrete_function(ids, rows, *dense).graph
    # What follows from constants and shapes alone is ready before the step.
    varying, on_host = set(), set()
    for op in graph.get_operations():
        if op.type == "Placeholder":
            varying.add(op)
        elif op.type != "Shape" and any(x.op in varying for x in op.inputs):
            varying.add(op)
            on_host |= set() if has_gpu_kernel(op) else {op.name}
    assert len(varying) > 50
    assert not on_host


@requires_backend("torch")
@parametrize_configs
def test_a_step_uploads_nothing_and_reads_nothing_back(dtype, arguments):
    from torch.utils._python_dispatch import TorchDispatchMode

    calls, from_host = [], []

    class TransferRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.append(function)
            if any(getattr(x, "is_cpu", False) for x in keras.tree.flatten(args)):
                from_host.append(function)
            return function(*args, **kwargs or {})

    # A meta tensor has no values, so reading one back raises.
    with keras.device("meta"):
        optimizer, variables = build_optimizer(dtype, arguments)
        gradients = [*map(ops.ones_like, variables[:3]), None]
        with TransferRecorder():
            optimizer.apply(gradients, variables)
    assert len(calls) > 50
    assert not from_host
