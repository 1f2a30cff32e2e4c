"""The data that `apply_updates` takes and returns."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from keras_taso._backend.base import SparseRows, Tensor, Variable

WINDOW_SIZE = 16
SAMPLE_SIZE = 256
_OPERAND_FIELDS = (
    *("radius", "row_factors", "column_factors"),
    *("unit_bits", "direction_bits", "rounding_bits"),
)

type Shape = tuple[int, ...]


@dataclass
class Layout:
    """How a variable divides into units, and into the rows and columns of a matrix.

    Attributes:
        row_rank: The number of leading axes that form the rows; 0 for a vector.
        stack_size: The number of separate matrices that the rows divide into.
        units_first: Whether a unit is an index of the first axis, not the last.
        is_table: Whether a batch may touch only a few of the rows.
        is_embedding: Whether the variable's name marks it as an embedding.
        is_normalized: Whether it is a convolution's kernel that feeds a normalization.
        unit_shape, fan_in_shape: Broadcast one value per unit, or per unit's weight.
        row_shape, column_shape: Broadcast one value per row, or per column.
        major_axis: The longer axis of `matrix_shape`.
        major_moment_size, minor_moment_size: The variable's part of the shared vectors
            of second moments. A table keeps its rows' moments separately.
        sampled_element_count: How many elements are summed into the sample.
    """

    shape: Shape
    dtype: str
    row_rank: int
    stack_size: int = 1
    units_first: bool = False
    is_table: bool = False
    is_embedding: bool = False
    is_normalized: bool = False

    def __post_init__(self) -> None:
        self.rank, self.size = len(self.shape), math.prod(self.shape)
        self.compute_dtype = "float64" if self.dtype == "float64" else "float32"
        if self.units_first:
            self.unit_shape, self.fan_in_shape = self._split_shape(1)
        else:
            self.fan_in_shape, self.unit_shape = self._split_shape(
                max(self.rank - 1, 0)
            )
        self.unit_count = math.prod(self.unit_shape)
        self.fan_in = math.prod(self.fan_in_shape)
        self.row_shape, self.column_shape = self._split_shape(self.row_rank)
        rows, columns = math.prod(self.row_shape), math.prod(self.column_shape)
        self.matrix_shape = rows, columns
        self.major_axis = 0 if rows >= columns else 1
        major, minor = self.swap_if_wide(rows, columns)
        self.major_moment_size = 0 if self.is_table else major
        self.minor_moment_size = minor if minor > 1 and major else 0
        self.is_matrix = self.row_rank > 0
        minimum = 0 if self.is_table else SAMPLE_SIZE
        self.sampled_element_count = min(max(rows, columns, minimum), self.size)
        self.sample_size = min(self.sampled_element_count, SAMPLE_SIZE)

    def _split_shape(self, axis: int) -> tuple[Shape, Shape]:
        return self.shape[:axis] + (1,) * (self.rank - axis), self.shape[axis:]

    def swap_if_wide[T](self, first: T, second: T) -> tuple[T, T]:
        """Converts a (row, column) pair to a (major, minor) pair, or back."""
        return (second, first) if self.major_axis else (first, second)


class UpdateSpec(NamedTuple):
    """One variable's update. `reference.compute_update` defines the fields' effects."""

    variable: Variable
    gradient: Tensor
    layout: Layout
    # If set, `gradient`, `row_factors` and the row bits cover only these rows.
    sparse_rows: SparseRows | None
    # Per unit, and multiplied by the learning rate.
    radius: Tensor
    weight_decay: float = 0.0
    momentum_buffer: Variable | None = None
    momentum: float = 0.0
    # Inverse rms values. The minor axis has none if its length is 1.
    row_factors: Tensor = None
    column_factors: Tensor = None
    bound: Tensor = None
    use_sign: bool = False
    orthogonalize: bool = False
    dither: bool = False
    # A weight's random bits are `unit_bits` times one of the two row-bit factors.
    unit_bits: Tensor = None
    direction_bits: Tensor = None
    rounding_bits: Tensor = None
    # These request the fields of `GradientStatistics`.
    window_starts: tuple[Tensor, Tensor] | None = None
    returns_unit_squares: bool = False
    # The row and the column of each element that the sample includes.
    sample_indices: tuple[Tensor, Tensor] | None = None

    def get_variables(self) -> list[Variable]:
        """Returns the variables that the update assigns."""
        return [x for x in (self.variable, self.momentum_buffer) if x is not None]

    def get_operands(self) -> dict[str, Tensor]:
        """Returns, by field name, the small tensors that broadcast over `gradient`."""
        values = {name: getattr(self, name) for name in _OPERAND_FIELDS}
        return {name: value for name, value in values.items() if value is not None}


class GradientStatistics(NamedTuple):
    """The vectors that a rule keeps of a gradient. None unless the spec asked."""

    # Mean squares over a window of the other axis. For the minor axis, they are of
    # the gradient times the major axis's factors, clipped to `bound`.
    row_squares: Tensor = None
    column_squares: Tensor = None
    # Each unit's sum of squares, over at most 32 of its weights.
    unit_squares: Tensor = None
    # The elements at `sample_indices`, summed by position modulo `SAMPLE_SIZE`.
    sample: Tensor = None
