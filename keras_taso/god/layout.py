"""Infers how each variable divides into the rows and columns of a matrix.

The shape decides, and a name is a hint where shapes are ambiguous. A wrong guess
changes a radius by a small factor, which the distance estimates can make up.
"""

import re
from collections.abc import Sequence

import keras

from keras_taso._backend import Variable, backend
from keras_taso._backend.update_spec import Layout, Shape
from keras_taso.god.selection import get_path

# From this row count, a tall matrix of any name is treated as a lookup table.
MIN_TABLE_ROWS = 2**16


def infer_layouts(variables: Sequence[Variable]) -> list[Layout]:
    is_torch_variable = backend.find_torch_variables(variables)
    next_names = [*(variable.name for variable in variables), ""][1:]
    return list(
        map(_infer_layout, variables, is_torch_variable, next_names, strict=True)
    )


def _infer_layout(
    variable: Variable, is_torch_variable: bool, next_name: str
) -> Layout:
    shape, rank = tuple(variable.shape), len(variable.shape)
    units_first = is_torch_variable and rank > 1
    # The names of the variable's own layer and of the variable.
    *_, layer, name = f"/{get_path(variable)}".split("/")
    row_rank, stack_size = (1, 1) if units_first else _infer_axes(shape, layer, name)
    # An output head and an adapter's second factor are wide, and are never tables.
    is_tall = rank == 2 and row_rank == 1 and shape[0] > shape[1]
    is_embedding = is_tall and "embedding" in name and "reverse" not in name
    return Layout(
        shape,
        keras.backend.standardize_dtype(variable.dtype),
        row_rank=row_rank,
        stack_size=stack_size,
        units_first=units_first,
        is_table=is_embedding or (is_tall and shape[0] >= MIN_TABLE_ROWS),
        is_embedding=is_embedding,
        # A normalization's gain comes next, where a bias would otherwise be.
        is_normalized=rank > 3 and next_name == "gamma",
    )


def _infer_axes(shape: Shape, layer: str, name: str) -> tuple[int, int]:
    """Returns a `Layout`'s `row_rank` and `stack_size`."""
    rank = len(shape)
    if rank < 2 or re.fullmatch(r"(bias|beta|gamma)(:0)?", name):
        return 0, 1
    if rank > 2 and shape[-1] == 1 < shape[0]:
        # A depthwise kernel, (window..., channels, 1).
        return rank - 2, 1
    if rank != 3 or "conv" in layer or "lora" in name:
        return rank - 1, 1
    first, middle, last = shape
    if "expert" in name or (middle > max(first, last) and "output" not in layer):
        # (experts, inputs, outputs), or attention's (heads, width, depth).
        return 2, first
    # Attention's (width, heads, depth), or else its (heads, depth, width).
    return 1 if first >= last or layer in ("query", "key", "value") else 2, 1
