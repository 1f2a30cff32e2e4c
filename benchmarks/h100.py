"""Reports the peak memory, kernel count and compile time of a step on an H100.

It compiles ahead of time, without a GPU. `make h100` installs the CUDA compiler
and runs it.
"""

import argparse
import functools
import re
import time
from unittest import mock

import jax
import keras
import numpy as np
import pandas as pd
from jax.experimental import topologies

from benchmarks import models, reporting
from keras_taso import GOD
from keras_taso._backend import backend

# The published specifications of an H100 SXM, as XLA's GpuTargetConfigProto.
H100_TARGET_CONFIG = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
  device_memory_size: 84978434048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
OPTIMIZERS = {"SGD": keras.optimizers.SGD, "Adam": keras.optimizers.Adam, "GOD": GOD}
build_transformer = functools.partial(
    models.build_transformer, (32,), 4096, width=512, depth=8, head_count=8
)
# Each has over 2**24 weights, so that only its small variables have momentum buffers.
# The values are a builder, a batch size and a dtype policy.
MODELS = {
    "transformer": (build_transformer, 2, "float32"),
    "transformer-bfloat16": (build_transformer, 2, "bfloat16"),
    "transformer-gelu": (
        functools.partial(build_transformer, activation="gelu", has_positions=False),
        1,
        "float32",
    ),
    "mlp": (lambda: models.build_mlp((784,), 10, [1024] * 24), 64, "float32"),
    "lstm": (lambda: models.build_lstm((32,), 4096, width=2048), 2, "float32"),
    "vgg19": (lambda: models.build_vgg19((32, 32, 3), 10), 2, "float32"),
}


def compile_train_step(model, batch_size, device):
    sharding = jax.sharding.make_single_device_sharding(device)
    to_abstract_array = functools.partial(jax.ShapeDtypeStruct, sharding=sharding)
    inputs, logits = model.inputs[0], model.outputs[0]
    x = to_abstract_array((batch_size, *inputs.shape[1:]), inputs.dtype)
    y = to_abstract_array((batch_size, *logits.shape[1:-1]), "int32")
    model.optimizer.build(model.trainable_variables)
    model.compute_loss(y=np.zeros(1, "int32"), y_pred=np.zeros((1, 2), "float32"))
    groups = (
        *(model.trainable_variables, model.non_trainable_variables),
        *(model.optimizer.variables, model.metrics_variables),
    )
    state = tuple([to_abstract_array(v.shape, v.dtype) for v in g] for g in groups)
    step = jax.jit(backend.bypass_trace_cache(model.train_step), donate_argnums=0)
    return step.lower(state, (x, y)).compile()


def analyze_train_step(model, optimizer, batch_size, device):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss)
    start = time.process_time()
    step = compile_train_step(model, batch_size, device)
    seconds = time.process_time() - start
    memory, hlo = step.memory_analysis(), step.as_text()
    peak_bytes = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    peak_bytes += memory.output_size_in_bytes - memory.alias_size_in_bytes
    kernels = re.findall(r" (?:fusion|custom-call|copy)\(", hlo[hlo.index("ENTRY") :])
    return {
        "peak bytes a weight": peak_bytes / model.count_params(),
        "kernels": len(kernels),
        "CPU seconds to compile": seconds,
    }


def analyze_model(name, optimizer_names, device):
    build_model, batch_size, dtype = MODELS[name]
    keras.config.set_dtype_policy(dtype)
    model = build_model()
    rows = {
        label: analyze_train_step(model, OPTIMIZERS[label](), batch_size, device)
        for label in optimizer_names
    }
    title = f"{name}, {model.count_params() / 1e6:.0f} M weights"
    reporting.print_table(title, pd.DataFrame(rows).T.map("{:.4g}".format))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument(
        "--optimizers", nargs="+", choices=OPTIMIZERS, default=OPTIMIZERS
    )
    args = parser.parse_args()
    with (
        # JAX rejects the platform name unless such a device is present.
        mock.patch(
            "jax._src.xla_bridge.canonicalize_platform",
            lambda name: {"gpu": "cuda"}.get(name, name),
        ),
        mock.patch.object(backend, "is_on_accelerator", return_value=True),
    ):
        topology = topologies.get_topology_desc(
            platform="cuda", topology="1x1x1", target_config=H100_TARGET_CONFIG
        )
        for name in args.models:
            analyze_model(name, args.optimizers, topology.devices[0])


if __name__ == "__main__":
    main()
