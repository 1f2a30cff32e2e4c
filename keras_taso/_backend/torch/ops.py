"""Torch's implementation of the backend interface."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import torch

from keras_taso._backend.base import Backend, Tensor, Variable, get_value
from keras_taso._backend.torch import sharding
from keras_taso._backend.torch.gradient_release import GradientRelease
from keras_taso._backend.update_spec import SAMPLE_SIZE

# The most elements that `sum_squares` squares at once.
SUM_TILE_SIZE = 2**20


def is_sharded(x: Tensor) -> bool:
    return hasattr(x, "placements")


def _cast(x: Tensor, dtype: str) -> Tensor:
    target = getattr(torch, dtype)
    return x if x.dtype == target else x.to(target)


def _sign(x: Tensor) -> Tensor:
    # `torch.sign` maps NaN to 0, which would hide divergence.
    return (x * torch.finfo(x.dtype).max).clamp_(-1, 1)


@torch.library.custom_op("keras_taso::opaque_copy", mutates_args=())
def _copy_opaquely(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


_copy_opaquely.register_fake(torch.empty_like)


def materialize_tensor(x: Tensor) -> Tensor:
    # Torch has no sharding rule for the custom operator.
    is_inlined = torch.compiler.is_compiling() and not is_sharded(x)
    return _copy_opaquely(x) if is_inlined else x


class TorchBackend(Backend):
    compiles_with_xla = False
    gradient_release_class = GradientRelease

    def __init__(self) -> None:
        super().__init__(torch)
        self.cast, self.clip, self.reduce_sum = _cast, torch.clamp_, torch.sum
        self.maximum, self.minimum = torch.clamp_min, torch.clamp_max
        self.rsqrt, self.sign = torch.rsqrt, _sign
        self.concatenate = torch.cat
        # A wrapper's variable has no attribute that tells it from any other unnamed
        # variable. So wrappers are recorded as torch registers their modules, and
        # those that predate this import are found as referrers of their class.
        self._wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        torch.nn.modules.module.register_module_module_registration_hook(self._record)
        wrapper = keras.layers.TorchModuleWrapper
        for referrer in gc.get_referrers(wrapper, *wrapper.__subclasses__()):
            self._record(referrer)

    def _record(self, owner: Any, *_: Any) -> None:
        if issubclass(type(owner), keras.layers.TorchModuleWrapper):
            self._wrappers.add(owner)

    def find_torch_variables(self, variables: Sequence[Variable]) -> list[bool]:
        wrapped = {id(v) for wrapper in self._wrappers for v in wrapper.weights}
        return [id(variable) in wrapped for variable in variables]

    def create_constant(self, values: np.ndarray) -> Tensor:
        return keras.ops.convert_to_tensor(values, values.dtype.name)

    def gather(self, vector: Tensor, indices: Tensor) -> Tensor:
        return vector.index_select(0, indices)

    def split(self, vector: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        return list(vector.split_with_sizes(sizes))

    def slice_axis(self, x: Tensor, start: Tensor, size: int, axis: int) -> Tensor:
        if isinstance(start, int):
            return x.narrow(axis, start, size)
        return x.index_select(axis, torch.arange(size, device=x.device) + start)

    def sum_squares(self, matrix: Tensor, axis: int) -> Tensor:
        if matrix.numel() > SUM_TILE_SIZE > matrix.shape[axis]:
            tiles = matrix.split(SUM_TILE_SIZE // matrix.shape[axis], 1 - axis)
            return torch.cat([self.sum_squares(tile, axis) for tile in tiles])
        return super().sum_squares(matrix, axis)

    def multiply(self, x: Tensor, factors: Tensor) -> Tensor:
        is_same_dtype = x.dtype == factors.dtype
        return x * factors if is_same_dtype else x.to(factors.dtype).mul_(factors)

    def subtract_product(self, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return x.addcmul_(a, b, value=-1)

    def lerp(self, start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
        return start.lerp_(end, weight)

    def add_matmul(
        self, x: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float
    ) -> Tensor:
        return torch.baddbmm(x, a, b, beta=beta, alpha=alpha)

    def is_on_accelerator(self, x: Tensor) -> bool:
        return not x.is_cpu

    def compare_less(self, a: Tensor, b: Tensor) -> Tensor:
        # Boolean tensors are several times as slow.
        return (b - a).sign_().clamp_min_(0)

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        return x.view(getattr(torch, dtype))

    def extract_high_bits(self, bits: Tensor) -> Tensor:
        return bits.bitwise_right_shift_(16).bitwise_and_(0xFFFF)

    def canonicalize_nan(self, bits: Tensor) -> Tensor:
        return bits if bits.is_cpu else super().canonicalize_nan(bits)

    def convert_to_dense(self, gradient: Tensor) -> Tensor:
        if isinstance(gradient, torch.Tensor):
            return gradient if gradient.layout == torch.strided else gradient.to_dense()
        return super().convert_to_dense(gradient)

    def disable_gradients(self) -> Any:
        return torch.no_grad()

    def write(self, variable: Variable, value: Tensor, rows: Tensor = None) -> None:
        if keras.distribution.distribution() is None:
            get_value(variable).copy_(value)
        else:
            variable.assign(value)

    def get_version(self, variable: Variable) -> tuple[int, int] | None:
        value = get_value(variable)
        if self.is_compiling() or value.is_inference():
            return None
        return id(value), value._version

    @contextlib.contextmanager
    def preserve_module_state(self, model: keras.Model) -> Iterator[None]:
        modules = [x for layer in model._flatten_layers() for x in layer.modules()]
        buffers = [(x, x.clone()) for module in modules for x in module.buffers(False)]
        gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
        modes = [(module, module.training) for module in modules]
        try:
            # Dropout uses the global generator.
            with torch.random.fork_rng():
                yield
        finally:
            for buffer, saved in buffers:
                buffer.copy_(saved)
            for parameter, gradient in gradients:
                parameter.grad = gradient
            for module, is_training in modes:
                module.training = is_training

    def is_compiling(self) -> bool:
        return bool(torch.compiler.is_compiling())

    def prefers_joined_vectors(self) -> bool:
        return not self.is_compiling()

    def create_step_graph(self, optimizer_class: Any) -> Any:
        # Imported late, because it uses this backend.
        from keras_taso._backend.torch.step_graph import StepGraph

        return StepGraph(optimizer_class)

    def run_at_trace_time[F](self, function: F) -> F:
        torch.compiler.assume_constant_result(function)
        return function

    def to_scalar_if_on_host(self, x: Tensor) -> Any:
        is_on_host = x.is_cpu and not torch.compiler.is_compiling()
        return x.item() if is_on_host else materialize_tensor(x)

    def is_multiprocess(self) -> bool:
        return bool(torch.distributed.is_initialized())

    def all_gather(self, x: Tensor) -> Tensor:
        return x.full_tensor() if is_sharded(x) else x

    def sample_variable(
        self, sample: Callable[[Tensor], Tensor], variable: Variable, rows: Tensor
    ) -> Tensor:
        if not is_sharded(value := get_value(variable)):
            return super().sample_variable(sample, variable, rows)
        return sharding.sum_over_shards(
            lambda x: [sample(x if rows is None else x.index_select(0, rows))],
            value,
            is_lazy=value.numel() > SAMPLE_SIZE,
        )[0]

    def run_on_replicas(
        self,
        step: Callable[[list[Tensor], Tensor], Any],
        gradients: list[Tensor],
        variables: list[Variable],
        learning_rate: Tensor,
    ) -> None:
        with torch.no_grad():
            if self.is_multiprocess():
                gradients = [
                    gradient.redistribute(placements=variable.value.placements)
                    if is_sharded(gradient) and is_sharded(variable.value)
                    else self.all_gather(gradient)
                    for gradient, variable in zip(gradients, variables, strict=True)
                ]
            step(gradients, learning_rate)
