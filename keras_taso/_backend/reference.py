"""The reference mathematics of an `UpdateSpec`, which every `apply_updates` follows."""

from collections.abc import Sequence

from keras import ops

from keras_taso._backend import Tensor, backend, rounding
from keras_taso._backend.update_spec import (
    WINDOW_SIZE,
    GradientStatistics,
    Layout,
    UpdateSpec,
)

# The momentum buffer's weight in the direction. The buffer alone would lag.
MOMENTUM_WEIGHT = 0.7
# Muon's quintic (Jordan et al., 2024), which brings singular values near 1.
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
NEWTON_SCHULZ_STEPS = 5
# An orthogonal update has no dominant direction to overshoot in, so it can be longer.
ORTHOGONAL_GAIN = 2.0
UNIT_SAMPLE_SIZE = 32
EPSILON = 1e-30


def compute_update(
    spec: UpdateSpec, weights: Tensor, buffer: Tensor | None = None
) -> list[Tensor]:
    """Returns the new values of `spec.get_variables()`, and may overwrite the old.

    Unless `spec.orthogonalize` is set it is elementwise, so it can run on a tile.
    """
    return compute_updates(
        [spec], [[weights] if buffer is None else [weights, buffer]]
    )[0]


def compute_updates(
    specs: Sequence[UpdateSpec], values: Sequence[Sequence[Tensor]]
) -> list[list[Tensor]]:
    """`compute_update` for a batch from `group_specs`, whitened as one stack."""
    outputs = [
        _compute_direction(x, *v[1:]) for x, v in zip(specs, values, strict=True)
    ]
    directions = [output.pop(0) for output in outputs]
    if specs[0].orthogonalize:
        directions = _orthogonalize_batch(directions, specs[0].layout)
    return [
        [_apply_direction(spec, value[0], direction), *buffers]
        for spec, value, direction, buffers in zip(
            specs, values, directions, outputs, strict=True
        )
    ]


def _compute_direction(spec: UpdateSpec, buffer: Tensor | None = None) -> list[Tensor]:
    """Returns the direction before whitening, and the new `buffer` if there is one."""
    layout, dtype = spec.layout, spec.layout.compute_dtype
    if spec.use_sign:
        gradient = backend.cast(spec.gradient, dtype)
        uniform = rounding.convert_to_uniform(spec.direction_bits * spec.unit_bits)
        uniform = backend.cast(uniform, dtype)
        if buffer is not None:
            # A decaying buffer keeps its sign, so a zero gradient masks the update.
            uniform *= abs(backend.sign(gradient))
            gradient = buffer = backend.lerp(buffer, gradient, 1 - spec.momentum)
        direction = uniform * backend.sign(gradient)
    else:
        major, minor = layout.swap_if_wide(spec.row_factors, spec.column_factors)
        direction = backend.multiply(spec.gradient, backend.cast(major, dtype))
        if minor is not None:
            direction *= backend.cast(minor, dtype)
        is_scalar = isinstance(spec.bound, float)
        bound = spec.bound if is_scalar else backend.cast(spec.bound, dtype)
        direction = backend.clip(direction, -bound, bound)
        if buffer is not None:
            buffer = backend.lerp(buffer, direction, 1 - spec.momentum)
            direction = backend.lerp(direction, buffer, MOMENTUM_WEIGHT)
    return [direction] if buffer is None else [direction, buffer]


def _apply_direction(spec: UpdateSpec, weights: Tensor, direction: Tensor) -> Tensor:
    layout, dtype = spec.layout, spec.layout.compute_dtype
    weights = backend.cast(weights, dtype)
    if spec.dither:
        bits = spec.direction_bits * spec.unit_bits
        direction = rounding.round_to_integer(direction, bits)
    if spec.weight_decay:
        direction = direction + spec.weight_decay * weights
    radius = backend.cast(spec.radius, dtype)
    weights = backend.subtract_product(weights, radius, direction)
    if spec.rounding_bits is not None:
        bits = spec.rounding_bits * spec.unit_bits
        weights = rounding.round_to_dtype(weights, layout.dtype, bits)
    return weights


def _orthogonalize_batch(directions: list[Tensor], layout: Layout) -> list[Tensor]:
    (rows, columns), shape = layout.matrix_shape, directions[0].shape
    stack = backend.concatenate(directions, 0) if directions[1:] else directions[0]
    # One gather communicates less than the products of a sharded matrix would.
    stack = backend.all_gather(stack)
    stack = backend.reshape(stack, (-1, rows // layout.stack_size, columns))
    stack = orthogonalize_matrices(stack, layout.compute_dtype)
    stack = backend.reshape(stack, (-1, *shape[1:]))
    if len(directions) == 1:
        return [stack]
    return list(backend.split(stack, [shape[0]] * len(directions)))


def orthogonalize_matrices(stack: Tensor, dtype: str) -> Tensor:
    """Approximates each matrix's sign, at `ORTHOGONAL_GAIN` times its norm.

    On an accelerator, a float32 `stack` is iterated in bfloat16, for its tensor cores.
    """
    is_wide, norms = stack.shape[1] <= stack.shape[2], _compute_norms(stack)
    x, (a, b, c) = stack / norms, NEWTON_SCHULZ_COEFFICIENTS
    if dtype == "float32" and backend.is_on_accelerator(stack):
        x = backend.cast(x, "bfloat16")
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ backend.transpose(x) if is_wide else backend.transpose(x) @ x
        polynomial = backend.add_matmul(gram, gram, gram, beta=b, alpha=c)
        left, right = (polynomial, x) if is_wide else (x, polynomial)
        x = backend.add_matmul(x, left, right, beta=a, alpha=1.0)
    x = backend.cast(x, dtype)
    return x * (ORTHOGONAL_GAIN * norms / _compute_norms(x))


def _compute_norms(stack: Tensor) -> Tensor:
    norms = backend.sqrt(backend.reduce_sum(stack * stack, (1, 2))) + EPSILON
    return backend.reshape(norms, (-1, 1, 1))


def compute_statistics(spec: UpdateSpec) -> GradientStatistics:
    gradient, row_squares, column_squares = spec.gradient, None, None
    if spec.window_starts is not None:
        squares = _compute_mean_squares(spec, gradient, spec.window_starts)
        row_squares, column_squares = spec.layout.swap_if_wide(*squares)
    return GradientStatistics(
        row_squares,
        column_squares,
        _compute_unit_squares(spec, gradient) if spec.returns_unit_squares else None,
        _sample_gradient(spec, gradient) if spec.sample_indices else None,
    )


def _compute_mean_squares(
    spec: UpdateSpec, gradient: Tensor, window_starts: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor | None]:
    """Returns the mean squares of the major axis and of the minor axis."""
    layout, axis = spec.layout, spec.layout.major_axis
    if layout.rank == 1:
        gradient = backend.cast(gradient, "float32")
        return gradient * gradient, None
    major_start, minor_start = layout.swap_if_wide(*window_starts)
    major_length, minor_length = layout.swap_if_wide(*layout.matrix_shape)
    factors, minor_factors = layout.swap_if_wide(spec.row_factors, spec.column_factors)
    if (layout.rank, layout.row_rank) != (2, 1):
        factors = backend.reshape(factors, (-1,) if axis else (-1, 1))
    window = _slice_window(gradient, layout, minor_start, 1 - axis)
    major = backend.sum_squares(window, 1 - axis) / min(minor_length, WINDOW_SIZE)
    if minor_factors is None:
        return major, None
    if spec.sparse_rows:
        offsets = spec.sparse_rows.indices - major_start
        in_window = backend.cast((offsets >= 0) & (offsets < WINDOW_SIZE), "float32")
        factors *= backend.reshape(in_window * spec.sparse_rows.is_first, (-1, 1))
    else:
        gradient = _slice_window(gradient, layout, major_start, axis)
        if major_length > WINDOW_SIZE:
            factors = backend.slice_axis(factors, major_start, WINDOW_SIZE, 0)
    scaled = backend.cast(gradient, "float32") * factors
    scaled = backend.clip(scaled, -spec.bound, spec.bound)
    return major, backend.sum_squares(scaled, axis) / min(major_length, WINDOW_SIZE)


def _slice_window(gradient: Tensor, layout: Layout, start: Tensor, axis: int) -> Tensor:
    if layout.matrix_shape[axis] <= WINDOW_SIZE:
        return backend.reshape_to_matrix(gradient, layout.row_rank)
    return backend.slice_matrix(gradient, layout.row_rank, start, WINDOW_SIZE, axis)


def get_unit_sample_slice(fan_in: int) -> slice:
    """Selects centred weights of a unit. An even stride would skip input channels."""
    stride = max(fan_in // UNIT_SAMPLE_SIZE - 1, 0) | 1
    count = min(fan_in, UNIT_SAMPLE_SIZE)
    start = (fan_in - 1 - stride * (count - 1)) // 2
    return slice(start, start + stride * count, stride)


def _compute_unit_squares(spec: UpdateSpec, gradient: Tensor) -> Tensor:
    layout, selected = spec.layout, get_unit_sample_slice(spec.layout.fan_in)
    if layout.rank < 2:
        gradient = backend.cast(gradient, "float32")
        squares = gradient * gradient
        return squares if layout.rank else backend.reshape(squares, (1,))
    row_rank, axis = (1, 1) if layout.units_first else (layout.rank - 1, 0)
    matrix = backend.slice_strided(gradient, row_rank, selected, axis)
    return backend.sum_squares(matrix, axis)


def _sample_gradient(spec: UpdateSpec, gradient: Tensor) -> Tensor:
    layout, size = spec.layout, spec.layout.sample_size
    if spec.sparse_rows:
        rows, is_first = spec.sparse_rows
        values = backend.gather_elements(gradient, 1, None, rows % layout.shape[1])
        values = backend.cast(values, "float32") * is_first
        return ops.segment_sum(values, rows % size, size)
    if layout.rank == 1:
        values = gradient
    elif not layout.is_matrix:
        values = backend.reshape(gradient, (-1,))
    else:
        indices = spec.sample_indices or ()
        values = backend.gather_elements(gradient, layout.row_rank, *indices)
    values = backend.cast(values, "float32")
    if layout.sampled_element_count == size:
        return values
    if padding := -layout.sampled_element_count % size:
        values = backend.concatenate([values, backend.zeros_like(values[:padding])], 0)
    return backend.reduce_sum(backend.reshape(values, (-1, size)), 0)
