"""Updates many variables in a few Triton launches. It imports Triton."""

import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from keras_taso._backend import Tensor, backend
from keras_taso._backend.torch import fused_kernels as kernels
from keras_taso._backend.update_spec import GradientStatistics, UpdateSpec

LAUNCH_OPTIONS = {"num_warps": 4, "enable_fp_fusion": True}
TILE_SIZE = 4096
# A matrix takes the first of these that covers its width, or else the last.
TILE_WIDTHS = 16, 64, 128
VECTOR_TILE_SIZE = 1024


class Variant(NamedTuple):
    """The compile-time arguments of `kernels.update_tiles`. Each takes one launch."""

    weight_dtype: str
    gradient_dtype: str
    has_buffer: bool
    units_first: bool
    # Whether all tensors are contiguous, and allow loads of 16 bytes.
    is_aligned: bool
    tile_rows: int
    tile_columns: int


class _WorkList:
    """The programs of one launch, as runs of equal descriptors."""

    def __init__(self) -> None:
        self.descriptor_starts: list[int] = []
        self.counts: list[int] = []
        self.program_count = self.table_start = 0

    def add_programs(self, descriptor_start: int, count: int) -> int:
        """Returns the index of the first new program."""
        self.descriptor_starts.append(descriptor_start)
        self.counts.append(count)
        self.program_count += count
        return self.program_count - count


def _divide_up(a: int, b: int) -> int:
    return -(-a // b)


def _get_float_bits(value: float) -> int:
    return int(struct.unpack("i", struct.pack("f", value))[0])


def _are_aligned(addresses: Sequence[int]) -> bool:
    return not np.bitwise_or.reduce(addresses) % kernels.ADDRESS_ALIGNMENT.value


def _choose_tile_shape(row_count: int, width: int) -> tuple[int, int]:
    if row_count == 1:
        return 1, VECTOR_TILE_SIZE
    columns = next((x for x in TILE_WIDTHS if x >= width), TILE_WIDTHS[-1])
    return TILE_SIZE // columns, columns


def _describe_axes(spec: UpdateSpec, tensors: list[Tensor]) -> tuple[list[Any], ...]:
    """Returns the rows' axes and the columns' axes, as a length and three strides."""
    layout = spec.layout
    if all(x.is_contiguous() for x in tensors):
        rows, columns = layout.matrix_shape
        return [(rows, columns, columns, columns)], [(columns, 1, 1, 1)]
    axes = list(zip(layout.shape, *(x.stride() for x in tensors), strict=True))
    return axes[: layout.row_rank] or [(1, 0, 0, 0)], axes[layout.row_rank :]


class FusedUpdate:
    """The launches for a list of specs on one device. It holds no gradient.

    Attributes:
        statistics: For each spec, views of the buffer that `compute_statistics` fills.
        assigned_tensors: The weights and buffers that `update_weights` writes.
    """

    def __init__(self, specs: Sequence[UpdateSpec]) -> None:
        self.device = specs[0].gradient.device
        self.assigned_tensors: list[Tensor] = []
        self._operands: list[Tensor] = []
        self._output_sizes: list[int] = []
        self._output_size = 0
        self._tile_lists: dict[Variant, _WorkList] = defaultdict(_WorkList)
        self._block_lists: dict[str, _WorkList] = defaultdict(_WorkList)
        fields: list[int] = []
        starts = []
        for spec in specs:
            starts.append(len(fields))
            fields += self._add_spec(spec, len(fields))
        self._descriptors = np.array(fields, "int64")
        self._gradient_fields = np.array(starts) + kernels.GRADIENT.value
        self._gradient_addresses = [spec.gradient.data_ptr() for spec in specs]

        parts, size = [self._descriptors], len(fields)
        for work in (*self._tile_lists.values(), *self._block_lists.values()):
            parts.append(np.repeat(work.descriptor_starts, work.counts))
            work.table_start, size = size, size + work.program_count
        self._table = torch.empty(size, dtype=torch.int64, device=self.device)
        self._upload_table(np.concatenate(parts))
        self._output = self._table.new_empty(self._output_size, dtype=torch.float32)
        vectors = self._output.split_with_sizes(self._output_sizes)
        pairs = zip(vectors, self._output_sizes, strict=True)
        present = [vector if size else None for vector, size in pairs]
        self.statistics = [
            GradientStatistics(present[i], present[i + 1], sample=present[i + 2])
            for i in range(0, len(present), 3)
        ]

    def _get_address(self, operand: Any, dtype: Any = torch.float32) -> int:
        """Keeps `operand` alive. The kernels read a scalar at address 0 as 0."""
        if not isinstance(operand, torch.Tensor):
            if not operand:
                return 0
            # A step passes Python numbers only on a CPU, where this is no upload.
            operand = torch.tensor(operand, dtype=dtype, device=self.device)
        if operand.dtype != dtype or not operand.is_contiguous():
            raise TypeError(f"Expected a contiguous {dtype} operand, not {operand!r}.")
        self._operands.append(operand)
        return int(operand.data_ptr())

    def _add_spec(self, spec: UpdateSpec, start: int) -> list[int]:
        """Adds the programs for `spec`, and returns its descriptor."""
        layout, descriptor = spec.layout, [0] * kernels.AXES.value

        def set_fields(field: Any, *values: int) -> None:
            descriptor[field.value : field.value + len(values)] = values

        def set_operands(field: Any, dtype: Any, *operands: Any) -> None:
            set_fields(field, *(self._get_address(x, dtype) for x in operands))

        assigned = [backend.read(variable) for variable in spec.get_variables()]
        self.assigned_tensors += assigned
        # Without a buffer, its fields repeat the weights' and are unused.
        tensors = [spec.gradient, assigned[0], assigned[-1]]
        addresses = [x.data_ptr() for x in tensors]
        set_fields(kernels.GRADIENT, *addresses)
        set_operands(kernels.RADIUS, torch.float32, spec.radius)
        set_operands(kernels.BOUND, torch.float32, spec.bound)
        set_operands(kernels.ROUNDING_BITS, torch.int32, spec.rounding_bits)
        set_operands(kernels.UNIT_BITS, torch.int32, spec.unit_bits)
        factors = spec.row_factors, spec.column_factors
        set_operands(kernels.FACTORS, torch.float32, *factors)
        set_operands(kernels.WINDOW_STARTS, torch.int64, *spec.window_starts or ())
        set_operands(kernels.SAMPLE_INDICES, torch.int64, *spec.sample_indices or ())
        set_fields(kernels.WEIGHT_DECAY, _get_float_bits(spec.weight_decay))
        set_fields(kernels.MOMENTUM_RATE, _get_float_bits(1 - spec.momentum))
        set_fields(kernels.LENGTHS, *layout.matrix_shape)
        set_fields(kernels.MAJOR_AXIS, layout.major_axis)
        set_fields(kernels.SAMPLED_COUNT, layout.sampled_element_count)

        rows, columns = layout.matrix_shape
        width = columns if layout.units_first else layout.unit_count
        gradient_dtype = str(spec.gradient.dtype).removeprefix("torch.")
        variant = Variant(
            layout.dtype,
            gradient_dtype,
            spec.momentum_buffer is not None,
            layout.units_first,
            all(x.is_contiguous() for x in tensors)
            and width % kernels.WIDTH_ALIGNMENT.value == 0
            and _are_aligned(addresses),
            *_choose_tile_shape(rows, width),
        )
        tile_count = columns // width * _divide_up(width, variant.tile_columns)
        tile_count *= _divide_up(rows, variant.tile_rows)
        first_tile = self._tile_lists[variant].add_programs(start, tile_count)
        set_fields(kernels.GROUP_WIDTH, width)
        set_fields(kernels.GROUP_COUNT, columns // width)
        set_fields(kernels.FIRST_TILE, first_tile)

        vectors = [
            (rows, kernels.BLOCK_LENGTH, spec.row_factors),
            (columns, kernels.BLOCK_LENGTH, spec.column_factors),
            (layout.sample_size, kernels.BLOCK_POSITIONS, spec.sample_indices),
        ]
        first_blocks, output_starts = [], []
        for length, block_length, request in vectors:
            size, work = (
                length * (request is not None),
                self._block_lists[gradient_dtype],
            )
            count = _divide_up(size, block_length.value)
            first_blocks.append(work.add_programs(start, count))
            output_starts.append(self._output_size)
            self._output_sizes.append(size)
            self._output_size += size
        set_fields(kernels.FIRST_BLOCKS, *first_blocks)
        set_fields(kernels.OUTPUT_STARTS, *output_starts)

        row_axes, column_axes = _describe_axes(spec, tensors)
        axes = row_axes + column_axes
        set_fields(kernels.AXIS_BOUNDS, 0, len(row_axes), len(axes))
        return descriptor + [value for axis in axes for value in axis]

    def _upload_table(self, values: np.ndarray) -> None:
        """Copies from new pinned memory, so that the host does not wait."""
        source = torch.from_numpy(values)
        if self._table.is_cuda:
            source = source.pin_memory()
        self._table[: len(values)].copy_(source, non_blocking=True)

    def replace_gradients(self, addresses: list[int]) -> bool:
        """Switches to gradients of the same dtypes and strides, if they are aligned."""
        if addresses != self._gradient_addresses:
            if not _are_aligned(addresses):
                return False
            self._descriptors[self._gradient_fields] = addresses
            self._upload_table(self._descriptors)
            self._gradient_addresses = addresses
        return True

    def compute_statistics(self) -> None:
        for dtype, work in self._block_lists.items():
            launch = kernels.compute_statistics[(work.program_count,)]
            launch(self._table, work.table_start, self._output, dtype, **LAUNCH_OPTIONS)

    def update_weights(self) -> None:
        for variant, work in self._tile_lists.items():
            launch = kernels.update_tiles[(work.program_count,)]
            launch(self._table, work.table_start, *variant, **LAUNCH_OPTIONS)

    def mark_assigned(self) -> None:
        """Makes autograd reject a backward pass that saved the earlier weights."""
        torch.autograd.graph.increment_version(self.assigned_tensors)


def apply_updates(specs: Sequence[UpdateSpec]) -> list[GradientStatistics]:
    """Applies specs that `dispatch.is_fusable` accepts, all on one device."""
    with torch.cuda.device_of(specs[0].gradient):
        update = FusedUpdate(specs)
        update.compute_statistics()
        update.update_weights()
    update.mark_assigned()
    return update.statistics
