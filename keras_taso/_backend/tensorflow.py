"""The TensorFlow backend."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from keras_taso._backend.base import Backend, SparseRows, Tensor, Variable, get_value


class TensorFlowBackend(Backend):
    # TensorFlow multiplies int32 tensors on a GPU's host.
    bits_dtype = "uint32"

    def __init__(self) -> None:
        super().__init__(tf)
        self.cast, self.clip, self.reduce_sum = tf.cast, tf.clip_by_value, tf.reduce_sum
        self.maximum, self.minimum = tf.maximum, tf.minimum
        self.concatenate = tf.concat

    def gather(self, vector: Tensor, indices: Tensor) -> Tensor:
        if vector.dtype == tf.uint32:  # It has no GPU kernel.
            return tf.bitcast(tf.gather(tf.bitcast(vector, "int32"), indices), "uint32")
        return tf.gather(vector, indices)

    def gather_elements(
        self, x: Tensor, row_rank: int, rows: Tensor, columns: Tensor
    ) -> Tensor:
        matrix = self.reshape_to_matrix(x, row_rank)
        if rows is None:
            return tf.gather(matrix, columns, batch_dims=1)
        return tf.gather_nd(matrix, tf.stack([rows, columns], 1))

    def transpose(self, stack: Tensor) -> Tensor:
        return tf.linalg.matrix_transpose(stack)

    def split(self, vector: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        return list(tf.split(vector, list(sizes)))

    def slice_axis(self, x: Tensor, start: Tensor, size: int, axis: int) -> Tensor:
        if self.is_compiling() and len(x.shape) == 1:
            return xla.dynamic_slice(x, tf.reshape(start, [1]), [size])
        # A slice would copy `start` from the GPU, or make XLA compile for each value.
        return tf.gather(x, start + np.arange(size), axis=axis)

    def is_on_accelerator(self, x: Tensor) -> bool:
        # A traced tensor has no device until the graph is placed.
        return any(d.device_type != "CPU" for d in tf.config.get_visible_devices())

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        return tf.bitcast(x, dtype)

    def shift_right(self, bits: Tensor, count: int) -> Tensor:
        if tf.is_tensor(bits):
            return tf.bitwise.right_shift(bits, count)
        return bits >> count

    def canonicalize_nan(self, bits: Tensor) -> Tensor:
        quiet_nan = tf.constant(0x7FC00000, "uint32")
        return tf.where(tf.equal(bits, 0x7FFFFFFF), quiet_nan, bits)

    def convert_to_dense(self, gradient: Tensor) -> Tensor:
        if self.has_sparse_rows(gradient):
            return tf.convert_to_tensor(gradient)
        return super().convert_to_dense(gradient)

    def has_sparse_rows(self, gradient: Tensor) -> bool:
        return isinstance(gradient, tf.IndexedSlices)

    def sum_sparse_rows(self, rows: Tensor, dtype: str) -> tuple[Tensor, SparseRows]:
        indices = tf.cast(rows.indices, "int64")
        count = tf.shape(indices)[0]
        indices, order = tf.math.top_k(indices, count)
        is_first = tf.not_equal(indices, tf.concat([indices[:1] + 1, indices[:-1]], 0))
        segments = tf.cumsum(tf.cast(is_first, "int64")) - 1
        values = tf.gather(tf.cast(rows.values, dtype), order)
        sums = tf.gather(
            tf.math.unsorted_segment_sum(values, segments, count), segments
        )
        return sums, SparseRows(indices, tf.cast(is_first, "float32"))

    def ensure_shape(self, x: Tensor, shape: Sequence[int | None]) -> Tensor:
        return x if x.shape.is_fully_defined() else tf.ensure_shape(x, shape)

    def read(self, variable: Variable, rows: Tensor = None) -> Tensor:
        value = get_value(variable)
        return tf.convert_to_tensor(value) if rows is None else tf.gather(value, rows)

    def write(self, variable: Variable, value: Tensor, rows: Tensor = None) -> None:
        target = get_value(variable)
        value = tf.cast(value, target.dtype)
        if rows is None:
            target.assign(value, read_value=False)
        else:
            target.scatter_update(tf.IndexedSlices(value, rows))

    def to_numpy(self, variable: Variable) -> np.ndarray:
        return np.asarray(get_value(variable).numpy())

    def multiply_vectors(self, vectors: Sequence[Variable], factors: Any) -> None:
        values = [get_value(vector) for vector in vectors]
        if any(isinstance(x, tf.distribute.DistributedValues) for x in values):
            return super().multiply_vectors(vectors, factors)
        products = tf.split(
            tf.concat(values, 0) * factors, [x.shape[0] for x in values]
        )
        for value, product in zip(values, products, strict=True):
            tf.raw_ops.AssignVariableOp(resource=value.handle, value=product)

    def is_compiling(self) -> bool:
        return tf.__internal__.get_enclosing_xla_context() is not None

    def is_traced(self, x: Tensor) -> bool:
        return not tf.executing_eagerly()

    def compute_if(
        self, condition: Tensor, compute: Callable[[], Tensor], default: Tensor
    ) -> Tensor:
        if self.is_compiling():
            return tf.cond(condition, compute, lambda: default)
        # Without XLA, a conditional copies `condition` from the GPU.
        return super().compute_if(condition, compute, default)

    def add_optimization_barrier(self, tensors: list[Tensor]) -> list[Tensor]:
        return list(xla.optimization_barrier(*tensors))

    def divide_integers(self, a: Tensor, b: Tensor) -> Tensor:
        return tf.truncatediv(a, b)

    @contextlib.contextmanager
    def enter_init_scope(self, optimizer: keras.optimizers.Optimizer) -> Iterator[None]:
        with tf.init_scope(), contextlib.ExitStack() as stack:
            if not tf.distribute.has_strategy():
                stack.enter_context(optimizer._distribution_strategy.scope())
            yield

    def is_multiprocess(self) -> bool:
        resolver = tf.distribute.get_strategy().cluster_resolver
        return resolver is not None and bool(resolver.cluster_spec())

    def enter_strategy_scope(self, model: keras.Model) -> Any:
        return model.distribute_strategy.scope()

    def run_on_replicas(
        self,
        step: Callable[[list[Tensor], Tensor], Any],
        gradients: list[Tensor],
        variables: list[Variable],
        learning_rate: Tensor,
    ) -> None:
        if not tf.distribute.has_strategy():
            return super().run_on_replicas(step, gradients, variables, learning_rate)

        def run_step(_: Variable, *args: Any) -> None:
            step(*args)

        def dispatch(strategy: Any, *args: Any) -> None:
            strategy.extended.update(get_value(variables[0]), run_step, args=args)

        context = tf.distribute.get_replica_context()
        summed = context.all_reduce("SUM", list(map(self.convert_to_dense, gradients)))
        context.merge_call(dispatch, args=(summed, learning_rate))
