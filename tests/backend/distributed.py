"""Trains on several devices or workers, and saves each replica's state.

Run by `test_distribution.py`: devices must be set up before the backend starts.
"""

import json
import os
import re
import sys
from pathlib import Path

import keras
import numpy as np

from keras_taso import GOD, TASO
from tests.support import (
    LossSpikeCallback,
    assert_arrays_equal,
    build_callbacks,
    compile_model,
    fit_model,
    framework,
    get_state,
    get_values,
    make_regression_data,
)

BUDGET = {"epochs": 4, "steps_per_epoch": 8}
OPTIMIZERS = {
    "taso": lambda: keras.optimizers.SGD(TASO(0.05, **BUDGET), momentum=0.5),
    "god": lambda: GOD(TASO(2, **BUDGET), weight_decay=0.01, shrink=0.9, seed=1),
    "combined": lambda: GOD(TASO(1, **BUDGET), dither=True, momentum=0.5, seed=1),
    "unseeded": lambda: GOD(20, rule="sign"),
}


def build_model(name, seed=0):
    keras.utils.set_random_seed(seed)
    return compile_model(OPTIMIZERS[name]())


def save_replica(directory, name, replica, values):
    np.savez(directory / f"{name}-{replica}.npz", *values)


def run_tensorflow_strategy(directory, strategy, train, worker=0):
    for name in OPTIMIZERS:
        with strategy.scope():
            model = build_model(name, seed=worker)
        train(model)
        variables = [*model.weights, *model.optimizer.variables]
        copies = [strategy.experimental_local_results(v.value) for v in variables]
        for device, replica in enumerate(zip(*copies, strict=True)):
            save_replica(directory, name, worker + device, [v.numpy() for v in replica])


def run_mirrored(directory):
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    logical_devices = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(cpu, logical_devices)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    run_tensorflow_strategy(
        directory, strategy, lambda m: fit_model(m, build_callbacks(m))
    )

    with strategy.scope():
        model = compile_model(keras.optimizers.LossScaleOptimizer(OPTIMIZERS["god"]()))
    fit_model(model, build_callbacks(model))
    model.save(directory / "model.keras")
    with strategy.scope():
        assert_arrays_equal(
            get_state(keras.saving.load_model(directory / "model.keras")),
            get_state(model),
        )


def run_jax_distribution(directory, distribution):
    keras.distribution.set_distribution(distribution)
    for name in OPTIMIZERS:
        model = build_model(name)
        fit_model(model, build_callbacks(model))
        for device in (0, 1):
            variables = [*model.weights, *model.optimizer.variables]
            copies = [
                v.value.addressable_data(device)
                if v.value.is_fully_replicated
                else v.value
                for v in variables
            ]
            save_replica(directory, name, device, copies)
        model.save(directory / "model.keras")
        loaded = keras.saving.load_model(directory / "model.keras")
        for each in (model, loaded):
            fit_model(each, build_callbacks(each), epochs=2)
        assert_arrays_equal(get_state(loaded), get_state(model))
        yield name, loaded


def run_data_parallel(directory):
    framework.config.update("jax_num_cpu_devices", 2)
    for _, model in run_jax_distribution(directory, keras.distribution.DataParallel()):
        assert all(len(v.value.devices()) == 2 for v in model.optimizer.variables)


def build_model_parallel():
    layouts = keras.distribution.LayoutMap(
        keras.distribution.DeviceMesh((1, 2), ["batch", "model"])
    )
    layouts[".*hidden.*kernel.*"] = (None, "model")
    layouts[".*out.*kernel.*"] = ("model", None)
    return keras.distribution.ModelParallel(
        layout_map=layouts, auto_shard_dataset=False
    )


def run_model_parallel(directory):
    framework.config.update("jax_num_cpu_devices", 2)
    for name, model in run_jax_distribution(directory, build_model_parallel()):
        assert not model.weights[0].value.is_fully_replicated
        if name == "combined":
            slot = next(v for v in model.optimizer.variables if v.name == "momentum_0")
            assert slot.value.sharding == model.weights[0].value.sharding


def run_tensorflow_workers(directory, worker, ports):
    """A custom loop: Keras's `fit` fails under this strategy, with its own SGD too."""
    import tensorflow as tf

    cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
    task = {"type": "worker", "index": worker}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    strategy = tf.distribute.MultiWorkerMirroredStrategy()

    def train(model):
        def replica_step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(x) - y)) / 2
            model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)
            return loss

        @tf.function
        def step(x, y):
            return strategy.reduce("SUM", strategy.run(replica_step, (x, y)), None)

        loss_spike = LossSpikeCallback()
        loss_spike.set_model(model)
        x, y = (np.split(array[worker::2], 8) for array in make_regression_data())
        for epoch in range(4):
            loss_spike.on_epoch_begin(epoch)
            loss = np.mean([step(*batch) for batch in zip(x, y, strict=True)])
            if isinstance(model.optimizer, GOD):
                model.optimizer.end_epoch(loss)

    run_tensorflow_strategy(directory, strategy, train, worker)


def run_torch_workers(directory, worker, ports, sharded=False):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    framework.distributed.init_process_group(
        "gloo", f"file://{directory}/store", rank=worker, world_size=2
    )
    if sharded:
        keras.distribution.set_distribution(build_model_parallel())
        check_torch_shards()
    for name in OPTIMIZERS:
        if sharded:
            model = build_model(name)
            fit_model(model, build_callbacks(model))
            assert model.weights[0].value.to_local().shape == (4, 4)
        else:
            # Other weights on each worker, until torch broadcasts the first one's.
            model = build_model(name, seed=worker)
            shard = [array[worker::2] for array in make_regression_data()]
            fit_model(model, build_callbacks(model), shard, batch_size=4)
        save_replica(directory, name, worker, get_state(model))
    framework.distributed.destroy_process_group()


def run_torch_sharded_workers(*arguments):
    run_torch_workers(*arguments, sharded=True)


def count_communicated_elements(function, *arguments):
    """Returns the total size of the collectives that `function` issues on torch."""
    from torch.utils._python_dispatch import TorchDispatchMode

    sizes = []

    class CollectiveRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if framework.distributed.tensor.DTensor in types:
                # `DTensor` then dispatches its local operations to this mode.
                return NotImplemented
            result = operator(*args, **kwargs or {})
            if "c10d" in operator.namespace and not re.search(
                "wait|wrap", operator.name()
            ):
                outputs = filter(framework.is_tensor, keras.tree.flatten(result))
                sizes.extend(output.numel() for output in outputs)
            return result

    # Below the mode of Keras, which converts plain tensors.
    distribution = keras.distribution.distribution()
    keras.distribution.set_distribution(None)
    with CollectiveRecorder():
        keras.distribution.set_distribution(distribution)
        function(*arguments)
        keras.distribution.set_distribution(None)
    keras.distribution.set_distribution(distribution)
    return sum(sizes)


def run_three_steps(shape, axis, dtype="float32", name="kernel", **arguments):
    """Returns the final state, and the most elements that a step communicated."""
    rng, layout, counts = np.random.default_rng(0), None, []
    weights, *gradients = keras.ops.array(rng.normal(size=(4, *shape)), dtype)
    if distribution := keras.distribution.distribution():
        axes = ["model" if i == axis else None for i in range(len(shape))]
        layout = keras.distribution.TensorLayout(axes, distribution.device_mesh)
        gradients = [keras.distribution.distribute_tensor(x, layout) for x in gradients]
    variable = keras.Variable(weights, dtype=dtype, name=name, layout=layout)
    optimizer = GOD(seed=0, **arguments)
    optimizer.build([variable])
    for gradient in gradients:
        counts.append(
            count_communicated_elements(optimizer.apply, [gradient], [variable])
        )
    state = get_values([variable, *optimizer.variables])
    return [x.astype("float64") for x in state], max(counts)


def check_torch_shards():
    """A sharded step equals a local one, and communicates under 5% of a variable."""
    distribution = keras.distribution.distribution()
    for shape, axis, arguments in [
        ((257, 128), 0, {}),
        ((128, 257), 1, {"dtype": "bfloat16", "weight_decay": 0.1}),
        ((128, 4, 48), 1, {"dither": True}),
        ((3, 3, 32, 64), 2, {"rule": "sign"}),
        ((300, 128), 0, {"name": "embeddings"}),
        # The second worker's shard is empty.
        ((1, 256, 128), 0, {}),
        ((128, 4, 48), 1, {"rule": "whitened"}),
    ]:
        keras.distribution.set_distribution(None)
        expected, _ = run_three_steps(shape, axis, **arguments)
        keras.distribution.set_distribution(distribution)
        actual, count = run_three_steps(shape, axis, **arguments)
        # Whitening also gathers the direction.
        fraction = count / np.prod(shape) - (arguments.get("rule") == "whitened")
        assert 0 < fraction < 0.05, (shape, count)
        for left, right in zip(actual, expected, strict=True):
            np.testing.assert_allclose(left, right, rtol=1e-4, atol=1e-6)


def run_jax_workers(directory, worker, ports):
    address = f"127.0.0.1:{ports[0]}"
    framework.distributed.initialize(
        address,
        2,
        worker,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    keras.distribution.set_distribution(
        keras.distribution.DataParallel(auto_shard_dataset=False)
    )
    for name in OPTIMIZERS:
        model = build_model(name)
        shard = [array[worker::2] for array in make_regression_data()]
        fit_model(model, build_callbacks(model), shard, batch_size=4)
        save_replica(directory, name, worker, get_state(model))


if __name__ == "__main__":
    engine, directory, *numbers = sys.argv[1:]
    worker, *ports = map(int, numbers or [0])
    globals()[f"run_{engine}"](Path(directory), *([worker, ports] if ports else []))
