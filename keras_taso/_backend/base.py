"""The interface of a backend, with defaults in terms of `keras.ops`."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

type Tensor = Any
type Variable = Any
# From a learning rate to a step's shared values and its specs.
type BuildUpdates = Callable[[Tensor], tuple[Any, list[Any]]]
# Takes those shared values, and each spec's statistics.
type FinalizeStep = Callable[[Any, list[Any]], None]
type Context = contextlib.AbstractContextManager[Any]


class SparseRows(NamedTuple):
    """The rows of a sparse gradient. `indices` may repeat, so that shapes are static.

    Each repeat holds the row's whole gradient, and `is_first` is 1 for one of them.
    """

    indices: Tensor
    is_first: Tensor


def get_value(variable: Variable) -> Tensor:
    """Returns the backend's own tensor, or on TensorFlow its own variable."""
    return variable.value if isinstance(variable, keras.Variable) else variable


class Backend:
    """Operations with the same result on every backend.

    Subclasses bypass `keras.ops`, whose argument checks on torch cost more than a
    small operation, and which on TensorFlow adds operations without a GPU kernel.
    """

    bits_dtype = "int32"
    compiles_with_xla = True
    # The class behind `update_in_backward`, on a backend where that has an effect.
    gradient_release_class: Any = None

    def __init__(self, library: Any = ops) -> None:
        self.exp, self.floor, self.sqrt = library.exp, library.floor, library.sqrt
        self.reshape, self.zeros_like = library.reshape, library.zeros_like
        self.where, self.concatenate = library.where, ops.concatenate
        # `clip` may overwrite its first argument.
        self.cast, self.clip, self.reduce_sum = ops.cast, ops.clip, ops.sum
        self.maximum, self.minimum = ops.maximum, ops.minimum
        self.rsqrt, self.sign = ops.rsqrt, ops.sign

    # Tensors

    def create_constant(self, values: np.ndarray) -> Tensor:
        """Returns `values` in a form that a step can use without an upload."""
        return values

    def gather(self, vector: Tensor, indices: Tensor) -> Tensor:
        """Returns `vector[indices]`. All of `indices` are in range."""
        return ops.take(vector, indices, axis=0)

    def reshape_to_matrix(self, x: Tensor, row_rank: int) -> Tensor:
        """Merges the first `row_rank` axes into rows, and the others into columns."""
        if (len(x.shape), row_rank) == (2, 1):
            return x
        return self.reshape(x, (math.prod(x.shape[:row_rank]), -1))

    def gather_elements(
        self, x: Tensor, row_rank: int, rows: Tensor, columns: Tensor
    ) -> Tensor:
        """Returns `matrix[rows, columns]`. With sparse rows, None selects each row."""
        return self.reshape_to_matrix(x, row_rank)[rows, columns]

    def slice_matrix(
        self, x: Tensor, row_rank: int, start: Tensor, size: int, axis: int
    ) -> Tensor:
        """`slice_axis` of `x` as a matrix."""
        return self.slice_axis(self.reshape_to_matrix(x, row_rank), start, size, axis)

    def slice_strided(self, x: Tensor, row_rank: int, key: slice, axis: int) -> Tensor:
        """Returns the static slice `key` of an axis of `x` as a matrix."""
        matrix = self.reshape_to_matrix(x, row_rank)
        return matrix[:, key] if axis else matrix[key]

    def transpose(self, stack: Tensor) -> Tensor:
        """Swaps the last two axes."""
        return stack.mT

    def split(self, vector: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        ends = np.cumsum(sizes).tolist()
        return [vector[end - size : end] for end, size in zip(ends, sizes, strict=True)]

    def slice_axis(self, x: Tensor, start: Tensor, size: int, axis: int) -> Tensor:
        """Returns `size` consecutive indices of `axis`, from a dynamic `start`."""
        return ops.take(x, start + np.arange(size), axis=axis)

    def sum_squares(self, matrix: Tensor, axis: int) -> Tensor:
        """Returns the float32 sums of squares along `axis`."""
        matrix = self.cast(matrix, "float32")
        squares = matrix * matrix
        is_gpu_program = self.is_compiling() and self.is_on_accelerator(matrix)
        if is_gpu_program and squares.shape[axis] == 16:
            # XLA fuses no two sums of 16 or more terms into one kernel.
            x = squares
            squares = x[:, :8] + x[:, 8:] if axis else x[:8] + x[8:]
        return self.reduce_sum(squares, axis)

    def multiply(self, x: Tensor, factors: Tensor) -> Tensor:
        """Returns a new tensor `x * factors`, in the dtype of `factors`."""
        return self.cast(x, factors.dtype) * factors

    def subtract_product(self, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Returns `x - a * b`, and may overwrite `x`."""
        return x - a * b

    def lerp(self, start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
        """Returns `start + (end - start) * weight`, and may overwrite `start`."""
        return start + (end - start) * weight

    def add_matmul(
        self, x: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float
    ) -> Tensor:
        """Returns `beta * x + alpha * (a @ b)`, for stacks of matrices."""
        # In bfloat16, `beta` and `alpha` would be rounded too.
        dtype = keras.backend.standardize_dtype(x.dtype)
        sum_dtype = "float32" if dtype == "bfloat16" else dtype
        x, product = self.cast(x, sum_dtype), self.cast(a @ b, sum_dtype)
        return self.cast(beta * x + alpha * product, dtype)

    def is_on_accelerator(self, x: Tensor) -> bool:
        """Whether operations on `x` run on a device other than a CPU."""
        return False

    def compare_less(self, a: Tensor, b: Tensor) -> Tensor:
        """Returns 1 where `a < b` and 0 elsewhere, in the dtype of `b`."""
        return ops.cast(ops.cast(a, b.dtype) < b, b.dtype)

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        return x.view(dtype)

    def shift_right(self, bits: Tensor, count: int) -> Tensor:
        """A logical shift of a 32-bit tensor or NumPy array, signed or not."""
        shifted = bits >> count
        shifted &= 2 ** (32 - count) - 1
        return shifted

    def extract_high_bits(self, bits: Tensor) -> Tensor:
        """Returns `shift_right(bits, 16)`, and may overwrite `bits`."""
        return self.shift_right(bits, 16)

    def canonicalize_nan(self, bits: Tensor) -> Tensor:
        """Replaces a GPU's float32 NaN, 0x7FFFFFFF, which overflows when rounded."""
        return self.minimum(bits, 0x7FC00000)

    # Gradients

    def convert_to_dense(self, gradient: Tensor) -> Tensor:
        return ops.convert_to_tensor(gradient, sparse=False)

    def has_sparse_rows(self, gradient: Tensor) -> bool:
        """Whether `gradient` supports a sparse update. Only TensorFlow's do."""
        return False

    def sum_sparse_rows(self, rows: Tensor, dtype: str) -> tuple[Tensor, SparseRows]:
        """Sums the values of repeated indices, if `has_sparse_rows(rows)`."""
        raise NotImplementedError

    def ensure_shape(self, x: Tensor, shape: Sequence[int | None]) -> Tensor:
        """Supplies the static dimensions that a trace could not infer."""
        return x

    def disable_gradients(self) -> Context:
        return contextlib.nullcontext()

    # Variables

    def read(self, variable: Variable, rows: Tensor = None) -> Tensor:
        return get_value(variable) if rows is None else get_value(variable)[rows]

    def write(self, variable: Variable, value: Tensor, rows: Tensor = None) -> None:
        """Assigns `value`, or the sparse `rows`, and may skip Keras's checks."""
        variable.assign(value)

    def get_version(self, variable: Variable) -> tuple[int, int] | None:
        """Returns the identity of a variable's tensor and its count of assignments.

        Unlike the value, this needs no synchronization. None if it is unknown.
        """
        return None

    def to_numpy(self, variable: Variable) -> np.ndarray:
        return np.asarray(ops.convert_to_numpy(get_value(variable)))

    def multiply_vectors(self, vectors: Sequence[Variable], factors: Any) -> None:
        """Multiplies variables eagerly by consecutive segments of `factors`."""
        segments = np.split(factors, np.cumsum([v.shape[0] for v in vectors])[:-1])
        for vector, segment in zip(vectors, segments, strict=True):
            vector.assign(self.to_numpy(vector) * segment)

    def find_torch_variables(self, variables: Sequence[Variable]) -> list[bool]:
        """Returns whether each variable belongs to a `TorchModuleWrapper`."""
        return [False] * len(variables)

    def preserve_module_state(self, model: keras.Model) -> Context:
        """Restores on exit what training changes outside Keras's variables."""
        return contextlib.nullcontext()

    # Compilation

    def is_compiling(self) -> bool:
        """Whether a compiler will fuse the operations that are issued now."""
        return False

    def prefers_joined_vectors(self) -> bool:
        """Whether one operation on concatenated vectors beats one on each vector."""
        return False

    def create_step_graph(self, optimizer_class: Any) -> Any:
        """Returns an object that replays eager steps, if the backend has one."""
        return None

    def run_at_trace_time[F](self, function: F) -> F:
        """Decorates a function that a trace must call as Python, and not record."""
        return function

    def bypass_trace_cache(self, function: Any) -> Any:
        """Returns `function` in a form that matches no cached trace."""
        return function

    def is_traced(self, x: Tensor) -> bool:
        """Whether `x` is symbolic."""
        return self.is_compiling()

    def to_scalar_if_on_host(self, x: Tensor) -> Any:
        """Returns a Python number if that needs no synchronization, and else `x`."""
        return x

    def compute_if(
        self, condition: Tensor, compute: Callable[[], Tensor], default: Tensor
    ) -> Tensor:
        """Returns `compute()` if the scalar `condition` holds, and else `default`."""
        return self.where(condition, compute(), default)

    def add_optimization_barrier(self, tensors: list[Tensor]) -> list[Tensor]:
        """Makes XLA compute all of `tensors` before it uses any of them."""
        raise NotImplementedError

    def divide_integers(self, a: Tensor, b: Tensor) -> Tensor:
        """Divides with a single XLA instruction."""
        raise NotImplementedError

    def enter_init_scope(self, optimizer: keras.optimizers.Optimizer) -> Context:
        """Runs eagerly, even in a trace, and in the optimizer's strategy."""
        return contextlib.nullcontext()

    # Distribution

    def is_multiprocess(self) -> bool:
        return False

    def enter_strategy_scope(self, model: keras.Model) -> Context:
        return contextlib.nullcontext()

    def all_gather(self, x: Tensor) -> Tensor:
        """Returns all of a tensor that is sharded across processes."""
        return x

    def sample_variable(
        self, sample: Callable[[Tensor], Tensor], variable: Variable, rows: Tensor
    ) -> Tensor:
        """Returns `sample(read(variable, rows))`, and gathers no other element."""
        return sample(self.read(variable, rows))

    def run_on_replicas(
        self,
        step: Callable[[list[Tensor], Tensor], Any],
        gradients: list[Tensor],
        variables: list[Variable],
        learning_rate: Tensor,
    ) -> None:
        """Calls `step(summed_gradients, learning_rate)` for each variable replica."""
        step(gradients, learning_rate)
