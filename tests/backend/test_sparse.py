"""Sparse gradients give the dense result, and on TensorFlow stay sparse."""

import keras
import numpy as np
import pytest
from keras import ops

from keras_taso import GOD
from tests.support import apply_gradients, framework, get_values, requires_backend


def create_sparse_gradient(rows, values, shape):
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.IndexedSlices(*map(tf.constant, (values, rows, shape)))
    if keras.backend.backend() == "torch":
        import torch

        return torch.sparse_coo_tensor([rows], values, shape, check_invariants=True)
    from jax.experimental import sparse

    return sparse.BCOO((ops.array(values), ops.array(rows)[:, None]), shape=shape)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"dither": True},
        {"rule": "sign"},
        {"momentum": 0.5, "weight_decay": 0.1},
        {"clipvalue": 0.5},
        {"global_clipnorm": 1},
    ],
    ids=str,
)
def test_repeated_sparse_indices_give_the_dense_result(arguments):
    rng, shape = np.random.default_rng(0), (40, 20)
    optimizer, dense_optimizer = GOD(seed=0, **arguments), GOD(seed=0, **arguments)
    tables = [keras.Variable("zeros", shape, name="embeddings") for _ in range(2)]
    for _ in range(8):
        rows, values = rng.integers(40, size=12), np.float32(rng.normal(size=(12, 20)))
        dense = np.zeros(shape, "float32")
        np.add.at(dense, rows, values)
        optimizer.apply(
            [create_sparse_gradient(rows.tolist(), values, shape)], tables[:1]
        )
        apply_gradients(dense_optimizer, tables[1:], [dense])
    np.testing.assert_allclose(*get_values(tables), rtol=1e-4, atol=1e-7)


@requires_backend("tensorflow")
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_sparse_step_makes_nothing_as_long_as_the_table(jit_compile):
    table = keras.Variable("zeros", (100_003, 4), name="embeddings")
    optimizer = GOD()

    @framework.function(jit_compile=jit_compile)
    def train(ids):
        with framework.GradientTape() as tape:
            loss = ops.sum(ops.take(table, ids, 0))
        optimizer.apply(tape.gradient(loss, [table]), [table])

    ids = framework.constant([7, 100_000, 7])
    train(ids)
    assert np.flatnonzero(get_values([table])[0].any(1)).tolist() == [7, 100_000]
    graph = train.get_concrete_function(ids).graph
    optimizer_ops = [op for op in graph.get_operations() if op.name.startswith("GOD/")]
    assert len(optimizer_ops) > 50
    for op in optimizer_ops:
        for output in op.outputs:
            assert 100_003 not in (output.shape.dims or ()), op.name


@requires_backend("tensorflow")
@pytest.mark.parametrize("rule", ["scaled", "whitened", "sign"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_gradient_of_unknown_shape_gives_the_same_step(rule, is_sparse):
    shape, name = (6, 12), "embeddings" if is_sparse else "kernel"
    gradient = np.random.default_rng(0).standard_normal(shape, "float32")
    optimizer, dense_optimizer = (GOD(rule=rule, seed=0) for _ in range(2))
    weights = [keras.Variable("zeros", shape, name=name) for _ in range(2)]

    @framework.function(input_signature=[framework.TensorSpec((None, None))])
    def train(g):
        if is_sparse:
            g = framework.IndexedSlices(g, framework.range(6), framework.shape(g))
        optimizer.apply([g], weights[:1])

    for _ in range(3):
        train(gradient)
        apply_gradients(dense_optimizer, weights[1:], [gradient])
    assert get_values(weights)[0].any()
    np.testing.assert_allclose(*get_values(weights), rtol=1e-4, atol=1e-7)
