"""`apply_updates` for torch: stacks small variables, and tiles large ones in place."""

import math
from collections.abc import Iterator, Sequence

import torch

from keras_taso._backend import Tensor, backend, reference
from keras_taso._backend.batching import group_specs
from keras_taso._backend.torch import sharding
from keras_taso._backend.torch.ops import is_sharded, materialize_tensor
from keras_taso._backend.update_spec import WINDOW_SIZE, GradientStatistics, UpdateSpec

# Weights per tile. A CPU's fit in its cache, and a GPU's keep the launch count low.
CPU_TILE_SIZE, DEVICE_TILE_SIZE = 2**18, 2**20
# Weights per stack on a CPU. Above this, its copies cost more than the calls it saves.
CPU_STACK_SIZE = 2**16
# From this size, a statistic that is a view is copied, so that the gradient is freed.
MIN_FREED_SIZE = 2**12
# Compiled torch recomputes an operand for each weight. From this size a copy is faster.
MIN_MATERIALIZED_SIZE = 2**17


def apply_updates(specs: Sequence[UpdateSpec]) -> list[GradientStatistics]:
    statistics, stack_size = list(map(_compute_statistics, specs)), 0
    if specs and not backend.is_compiling():
        stack_size = CPU_STACK_SIZE if specs[0].gradient.is_cpu else DEVICE_TILE_SIZE
    for indices in group_specs(specs, stack_size):
        if len(indices) > 1:
            _update_stack([specs[index] for index in indices])
        else:
            _update_variable(specs[indices[0]])
    return statistics


def _compute_statistics(spec: UpdateSpec) -> GradientStatistics:
    if is_sharded(spec.gradient):
        vectors = sharding.sum_over_shards(
            lambda x: reference.compute_statistics(spec._replace(gradient=x)),
            spec.gradient,
            is_lazy=min(spec.layout.matrix_shape) > WINDOW_SIZE,
        )
        return GradientStatistics(*vectors)
    statistics = reference.compute_statistics(spec)
    if spec.layout.size < MIN_FREED_SIZE:
        return statistics
    return GradientStatistics(
        *(x if x is None or x._base is None else x.clone() for x in statistics)
    )


def _update_stack(specs: list[UpdateSpec]) -> None:
    """Updates a batch from `group_specs` as one variable with another leading axis."""
    operands, stacks = [_get_tensors(spec) for spec in specs], {}
    for name, x in operands[0].items():
        stack = torch.stack([tensors[name] for tensors in operands])
        padding = (1,) * (specs[0].layout.rank - x.ndim)
        stacks[name] = stack.view(len(specs), *padding, *x.shape) if padding else stack
    variables = zip(*(spec.get_variables() for spec in specs), strict=True)
    values = [list(map(backend.read, group)) for group in variables]
    spec = specs[0]._replace(**stacks)
    results = reference.compute_update(spec, *map(torch.stack, values))
    for targets, result in zip(values, results, strict=True):
        torch._foreach_copy_(targets, result.to(targets[0].dtype).unbind())


def _update_variable(spec: UpdateSpec) -> None:
    variables = spec.get_variables()
    values = list(map(backend.read, variables))
    if is_sharded(values[0]):
        if spec.orthogonalize:
            # A matrix sign is not elementwise, so a shard alone does not define it.
            results = reference.compute_update(spec, *(x.clone() for x in values))
            for variable, result in zip(variables, results, strict=True):
                backend.write(variable, result)
            return
        shard, shape = sharding.get_shard_slices(values[0]), spec.layout.shape
        tensors = {
            name: x.to_local() if is_sharded(x) else x.expand(shape)[shard]
            for name, x in _get_tensors(spec).items()
        }
        spec, values = spec._replace(**tensors), [x.to_local() for x in values]
    size = values[0].numel()
    tile_size = CPU_TILE_SIZE if values[0].is_cpu else DEVICE_TILE_SIZE
    if size <= tile_size or spec.orthogonalize or backend.is_compiling():
        if size >= MIN_MATERIALIZED_SIZE:
            operands = spec.get_operands().items()
            spec = spec._replace(**{k: materialize_tensor(x) for k, x in operands})
        _update_in_place(spec, values)
        return
    tensors = _get_tensors(spec)
    for tile in _split_tiles(
        torch.broadcast_tensors(*tensors.values(), *values), tile_size
    ):
        tile_spec = spec._replace(**dict(zip(tensors, tile, strict=False)))
        _update_in_place(tile_spec, tile[len(tensors) :])


def _get_tensors(spec: UpdateSpec) -> dict[str, Tensor]:
    return spec.get_operands() | {"gradient": spec.gradient}


def _update_in_place(spec: UpdateSpec, values: Sequence[Tensor]) -> None:
    results = reference.compute_update(spec, *values)
    for value, result in zip(values, results, strict=True):
        if result is not value:
            value.copy_(result)


def _split_tiles(
    tensors: Sequence[Tensor], tile_size: int, axis: int = 0
) -> Iterator[Sequence[Tensor]]:
    """Splits tensors of one shape into corresponding views of up to `tile_size`."""
    width = tile_size // math.prod(tensors[0].shape[axis + 1 :])
    for tile in zip(*(x.split(width or 1, axis) for x in tensors), strict=True):
        yield from [tile] if width else _split_tiles(tile, tile_size, axis + 1)
