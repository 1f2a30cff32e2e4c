# mypy: ignore-errors
"""The Triton kernels of `fused_update.py`, which restate `reference.py`.

A launch serves many variables. `table` holds a descriptor of int64 fields for each, and
from `work_start` on, the start of one descriptor for each program. A variable is a
matrix of `Layout.matrix_shape`. No two programs write one element, and none uses an
atomic operation, so results are deterministic.
"""

import triton
import triton.language as tl

from keras_taso._backend import reference, update_spec

_field_sizes = []


def _add_field(size=1):
    _field_sizes.append(size)
    return tl.constexpr(sum(_field_sizes) - size)


# Addresses, or 0 for an absent tensor. A pair has the rows' value and the columns'.
GRADIENT, WEIGHTS, BUFFER, RADIUS, BOUND = (_add_field() for _ in range(5))
ROUNDING_BITS, UNIT_BITS = _add_field(), _add_field()
FACTORS, WINDOW_STARTS, SAMPLE_INDICES = _add_field(2), _add_field(2), _add_field(2)
# The bits of a float32.
WEIGHT_DECAY, MOMENTUM_RATE = _add_field(), _add_field()
LENGTHS, MAJOR_AXIS, SAMPLED_COUNT = _add_field(2), _add_field(), _add_field()
# The columns divide into groups of this width, and no tile crosses a group's end. So a
# tile's random bits are an outer product, even if the columns span several axes.
GROUP_WIDTH, GROUP_COUNT, FIRST_TILE = _add_field(), _add_field(), _add_field()
# For the row squares, the column squares and the sample: the first program, and the
# start in the output.
FIRST_BLOCKS, OUTPUT_STARTS = _add_field(3), _add_field(3)
# The first axis of the rows, the first axis of the columns, and the axis count. From
# `AXES` on, each axis has its length and the strides of the first three tensors.
AXIS_BOUNDS, AXES = _add_field(3), _add_field(0)

WINDOW_SIZE = tl.constexpr(update_spec.WINDOW_SIZE)
SAMPLE_SIZE = tl.constexpr(update_spec.SAMPLE_SIZE)
DIRECTION_RATE = tl.constexpr(1 - reference.MOMENTUM_WEIGHT)
# A program of `compute_statistics` takes this many rows or columns, or of the sample,
# this many positions.
BLOCK_LENGTH, BLOCK_POSITIONS = tl.constexpr(128), tl.constexpr(16)
# What `IS_ALIGNED` promises of each address, in bytes, and of `GROUP_WIDTH`.
ADDRESS_ALIGNMENT, WIDTH_ALIGNMENT = tl.constexpr(16), tl.constexpr(8)


@triton.jit
def _load_operand(field, indices, mask, default, DTYPE: tl.constexpr):
    address = tl.load(field)
    pointers = address.to(tl.pointer_type(DTYPE)) + indices
    return tl.load(pointers, tl.where(mask, address, 0) != 0, default)


@triton.jit
def _load_scalar(field, DTYPE: tl.constexpr):
    address = tl.load(field)
    return tl.load(address.to(tl.pointer_type(DTYPE)), address != 0, 0)


@triton.jit
def _load_float_field(field):
    return tl.load(field).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _load_address(field, DTYPE: tl.constexpr, IS_ALIGNED: tl.constexpr = False):
    """bfloat16 is handled as int16, because GPUs before Ampere cannot convert it."""
    address = tl.load(field)
    if DTYPE == "bfloat16":
        pointer = address.to(tl.pointer_type(tl.int16))
    elif DTYPE == "float16":
        pointer = address.to(tl.pointer_type(tl.float16))
    else:
        pointer = address.to(tl.pointer_type(tl.float32))
    if IS_ALIGNED:
        pointer = tl.multiple_of(pointer, ADDRESS_ALIGNMENT)
    return pointer


@triton.jit
def _load_values(pointers, mask, DTYPE: tl.constexpr):
    stored = tl.load(pointers, mask, 0)
    if DTYPE == "bfloat16":
        values = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = stored.to(tl.float32)
    return values


@triton.jit
def _compute_offsets(descriptor, indices, matrix_axis, TENSOR: tl.constexpr):
    """Converts the indices of rows, or of columns, to offsets in a strided tensor."""
    first = tl.load(descriptor + AXIS_BOUNDS + matrix_axis)
    axis = tl.load(descriptor + AXIS_BOUNDS + matrix_axis + 1) - 1
    axes, offsets = descriptor + AXES, indices * 0
    while axis > first:
        length = tl.load(axes + 4 * axis)
        offsets += indices % length * tl.load(axes + 4 * axis + 1 + TENSOR)
        indices //= length
        axis -= 1
    return offsets + indices * tl.load(axes + 4 * first + 1 + TENSOR)


@triton.jit
def _locate_tile(
    descriptor,
    rows,
    columns,
    TENSOR: tl.constexpr,
    DTYPE: tl.constexpr,
    IS_ALIGNED: tl.constexpr,
):
    pointer = _load_address(descriptor + TENSOR, DTYPE, IS_ALIGNED)
    if IS_ALIGNED:
        rows *= tl.multiple_of(tl.load(descriptor + LENGTHS + 1), WIDTH_ALIGNMENT)
    else:
        rows = _compute_offsets(descriptor, rows, 0, TENSOR)
        columns = _compute_offsets(descriptor, columns, 1, TENSOR)
    return pointer + rows[:, None] + columns[None, :]


@triton.jit
def _clip(x, bound):
    return tl.clamp(x, -bound, bound, tl.PropagateNan.ALL)


@triton.jit
def _round_stochastically(values, bits, DTYPE: tl.constexpr):
    """Returns `rounding.round_to_dtype`'s result as it is stored."""
    pattern = values.to(tl.int32, bitcast=True)
    if DTYPE == "bfloat16":
        pattern = tl.minimum(pattern, 0x7FC00000) + ((bits >> 16) & 0xFFFF)
        stored = (pattern >> 16).to(tl.int16)
    else:
        power_of_two = (pattern & 0x7F800000).to(tl.float32, bitcast=True)
        spacing = tl.maximum(power_of_two * 2.0**-10, 2.0**-24)
        multiples = tl.div_rn(values, spacing)
        floor, uniform = tl.floor(multiples), tl.abs(bits.to(tl.float32)) * 2.0**-31
        floor += tl.where(uniform < multiples - floor, 1.0, 0.0)
        stored = (floor * spacing).to(tl.float16)
    return stored


@triton.jit(do_not_specialize=["work_start"])
def update_tiles(
    table,
    work_start,
    WEIGHT_DTYPE: tl.constexpr,
    GRADIENT_DTYPE: tl.constexpr,
    HAS_BUFFER: tl.constexpr,
    UNITS_FIRST: tl.constexpr,
    IS_ALIGNED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    """`reference.compute_update` for one tile, in place."""
    descriptor = table + tl.load(table + work_start + tl.program_id(0))
    width = tl.load(descriptor + GROUP_WIDTH)
    if IS_ALIGNED:
        width = tl.multiple_of(width, WIDTH_ALIGNMENT)
    # Tile indices fit in 32 bits, whose division is much faster.
    tile = tl.program_id(0) - tl.load(descriptor + FIRST_TILE).to(tl.int32)
    group_count = tl.load(descriptor + GROUP_COUNT).to(tl.int32)
    tiles_per_group = tl.cdiv(width, TILE_COLUMNS).to(tl.int32)
    strip = tile // tiles_per_group
    group = strip % group_count
    rows = (strip // group_count).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    lanes = (tile % tiles_per_group).to(tl.int64) * TILE_COLUMNS
    lanes += tl.arange(0, TILE_COLUMNS)
    columns = group * width + lanes
    row_mask, column_mask = rows < tl.load(descriptor + LENGTHS), lanes < width
    mask = row_mask[:, None] & column_mask[None, :]

    gradient = _load_values(
        _locate_tile(descriptor, rows, columns, GRADIENT, GRADIENT_DTYPE, IS_ALIGNED),
        mask,
        GRADIENT_DTYPE,
    )
    pointers = _locate_tile(
        descriptor, rows, columns, WEIGHTS, WEIGHT_DTYPE, IS_ALIGNED
    )
    weights = _load_values(pointers, mask, WEIGHT_DTYPE)
    factors = descriptor + FACTORS
    row_factors = _load_operand(factors, rows, row_mask, 1.0, tl.float32)
    column_factors = _load_operand(factors + 1, columns, column_mask, 1.0, tl.float32)
    if UNITS_FIRST:
        units, unit_mask, inputs, input_mask = rows, row_mask, lanes, column_mask
    else:
        units, unit_mask = lanes, column_mask
        inputs, input_mask = rows * group_count + group, row_mask
    radius = _load_operand(descriptor + RADIUS, units, unit_mask, 0.0, tl.float32)
    # The axis of the tile along which a unit's values repeat.
    INPUT_AXIS: tl.constexpr = 1 if UNITS_FIRST else 0
    if WEIGHT_DTYPE != "float32":
        field = descriptor + ROUNDING_BITS
        input_bits = _load_operand(field, inputs, input_mask, 0, tl.int32)
        unit_bits = _load_operand(descriptor + UNIT_BITS, units, unit_mask, 0, tl.int32)
        bits = tl.expand_dims(unit_bits, INPUT_AXIS)
        bits *= tl.expand_dims(input_bits, 1 - INPUT_AXIS)

    direction = gradient * row_factors[:, None] * column_factors[None, :]
    direction = _clip(direction, _load_scalar(descriptor + BOUND, tl.float32))
    if HAS_BUFFER:
        slots = _locate_tile(descriptor, rows, columns, BUFFER, "float32", IS_ALIGNED)
        buffer = tl.load(slots, mask, 0.0)
        buffer += (direction - buffer) * _load_float_field(descriptor + MOMENTUM_RATE)
        tl.store(slots, buffer, mask)
        direction = buffer + (direction - buffer) * DIRECTION_RATE
    weight_decay = _load_float_field(descriptor + WEIGHT_DECAY)
    if weight_decay != 0:
        direction += weight_decay * weights
    weights -= tl.expand_dims(radius, INPUT_AXIS) * direction
    if WEIGHT_DTYPE == "float32":
        tl.store(pointers, weights, mask)
    else:
        tl.store(pointers, _round_stochastically(weights, bits, WEIGHT_DTYPE), mask)


@triton.jit
def _compute_mean_squares(descriptor, output, block, axis, DTYPE: tl.constexpr):
    indices = block * BLOCK_LENGTH + tl.arange(0, BLOCK_LENGTH)
    index_mask = indices < tl.load(descriptor + LENGTHS + axis)
    other_axis = 1 - axis
    other_length = tl.load(descriptor + LENGTHS + other_axis)
    window = _load_scalar(descriptor + WINDOW_STARTS + other_axis, tl.int64)
    window += tl.arange(0, WINDOW_SIZE)
    window_mask = window < other_length
    pointers = _load_address(descriptor + GRADIENT, DTYPE)
    pointers += _compute_offsets(descriptor, indices, axis, GRADIENT)[None, :]
    pointers += _compute_offsets(descriptor, window, other_axis, GRADIENT)[:, None]
    values = _load_values(pointers, index_mask[None, :] & window_mask[:, None], DTYPE)
    if axis != tl.load(descriptor + MAJOR_AXIS):
        field = descriptor + FACTORS + other_axis
        values *= _load_operand(field, window, window_mask, 0.0, tl.float32)[:, None]
        values = _clip(values, _load_scalar(descriptor + BOUND, tl.float32))
    count = tl.minimum(other_length, WINDOW_SIZE).to(tl.float32)
    tl.store(output + indices, tl.sum(values * values, 0) / count, index_mask)


@triton.jit
def _sample_gradient(descriptor, output, block, DTYPE: tl.constexpr):
    positions = block * BLOCK_POSITIONS + tl.arange(0, BLOCK_POSITIONS)
    count, fields = tl.load(descriptor + SAMPLED_COUNT), descriptor + SAMPLE_INDICES
    gradient = _load_address(descriptor + GRADIENT, DTYPE)
    periods = tl.arange(0, BLOCK_LENGTH // 2) * SAMPLE_SIZE
    sums = tl.zeros((BLOCK_LENGTH // 2, BLOCK_POSITIONS), tl.float32)
    start = count * 0
    while start < count:
        indices = start + periods[:, None] + positions[None, :]
        mask = indices < count
        rows = _load_operand(fields, indices, mask, 0, tl.int64)
        columns = _load_operand(fields + 1, indices, mask, 0, tl.int64)
        offsets = _compute_offsets(descriptor, rows, 0, GRADIENT)
        offsets += _compute_offsets(descriptor, columns, 1, GRADIENT)
        sums += _load_values(gradient + offsets, mask, DTYPE)
        start += BLOCK_LENGTH // 2 * SAMPLE_SIZE
    tl.store(output + positions, tl.sum(sums, 0), positions < count)


@triton.jit(do_not_specialize=["work_start"])
def compute_statistics(table, work_start, output, GRADIENT_DTYPE: tl.constexpr):
    """One block of one of the vectors of `reference.compute_statistics`."""
    program = tl.program_id(0)
    descriptor = table + tl.load(table + work_start + program)
    first_blocks = descriptor + FIRST_BLOCKS
    vector = (program >= tl.load(first_blocks + 1)).to(tl.int32)
    vector += (program >= tl.load(first_blocks + 2)).to(tl.int32)
    block = program - tl.load(first_blocks + vector)
    output += tl.load(descriptor + OUTPUT_STARTS + vector)
    if vector < 2:
        _compute_mean_squares(descriptor, output, block, vector, GRADIENT_DTYPE)
    else:
        _sample_gradient(descriptor, output, block, GRADIENT_DTYPE)
