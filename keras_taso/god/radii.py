"""The parts of a radius that all rules share, and the view that `GOD.radius` gives."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_taso._backend import Tensor, Variable, backend
from keras_taso._backend.update_spec import SAMPLE_SIZE, Layout
from keras_taso.god.segments import Segments

# Up to this rms, an auto radius depends on the shape alone. Biases and gains act on
# activations, whose scale is about 1.
MATRIX_RMS, VECTOR_RMS = 0.05, 1.0
# Excludes weights above this multiple of the harmonic mean magnitude, such as masks.
OUTLIER_RATIO = 20
# Above this width, an auto radius falls with the width.
REFERENCE_WIDTH = 48


def compute_paper_radii(layouts: Sequence[Layout]) -> list[float]:
    """1 / (fan-in x fan-out). A vector takes the value of the kernel before it."""
    radii, kernel_size = [], None
    for layout in layouts:
        size = max(layout.size, 1)
        if layout.rank > 1:
            kernel_size = size
        radii.append(1 / (kernel_size or size))
    return radii


class WeightScaleEstimator:
    """Measures the factor of each auto radius that depends on the weights' size."""

    def __init__(
        self, variables: Sequence[Variable], layouts: Sequence[Layout]
    ) -> None:
        self._sources = list(zip(variables, map(_select_rows, layouts), strict=True))
        self._segments = Segments([min(x.size, SAMPLE_SIZE) for x in layouts])
        is_matrix = np.array([layout.is_matrix for layout in layouts], bool)
        self._is_matrix = backend.create_constant(is_matrix)
        rms = np.where(is_matrix, MATRIX_RMS, VECTOR_RMS).astype("float32")
        self._base_rms = backend.create_constant(np.repeat(rms, self._segments.sizes))

    def measure_scales(self) -> Tensor:
        """Returns one factor, 1 or more, for each variable."""
        values = (backend.sample_variable(_sample_elements, *x) for x in self._sources)
        samples = [backend.cast(x, "float32") for x in values]
        segments, sizes = self._segments, abs(backend.concatenate(samples, 0))
        sizes = sizes / self._base_rms
        inverse_mean = segments.compute_means(1 / backend.maximum(sizes, 1.0))
        is_inlier = sizes * segments.repeat_values(inverse_mean) <= OUTLIER_RATIO
        squares = backend.where(is_inlier, sizes * sizes, backend.zeros_like(sizes))
        rms = backend.sqrt(backend.maximum(segments.compute_means(squares), 1.0))
        # The root, because initializers' scales vary more than the best step sizes do.
        return backend.where(self._is_matrix, backend.sqrt(rms), rms)


def _sample_elements(x: Tensor) -> Tensor:
    """Returns up to `SAMPLE_SIZE` evenly spaced elements of `x`."""
    size = math.prod(x.shape)
    if size <= SAMPLE_SIZE:
        return x if x.ndim == 1 else backend.reshape(x, (-1,))
    stride = size // SAMPLE_SIZE
    # A stride that shares a factor with an axis would miss most of its indices.
    while math.gcd(stride, size) > 1:
        stride -= 1
    span = stride * (SAMPLE_SIZE - 1) + 1
    start = (size - span) // 2
    column = backend.slice_strided(x, x.ndim, slice(start, start + span, stride), 0)
    return backend.reshape(column, (-1,))


def _select_rows(layout: Layout) -> Tensor | None:
    """Returns a table's rows to sample: TensorFlow copies a table to read it all."""
    if not (layout.is_table and layout.size):
        return None
    length, width = layout.shape
    count = min(max(math.ceil(SAMPLE_SIZE / width), 16), length)
    return backend.create_constant(np.linspace(0, length - 1, count).astype("int64"))


class RadiusView(keras.Variable):
    """A live view of a variable's radii: the stored ones times a shared factor."""

    def __init__(self, stored: Variable, get_factor: Callable[[], float]) -> None:
        self._stored, self._get_factor = stored, get_factor
        name = stored.name
        super().__init__("zeros", stored.shape, "float32", trainable=False, name=name)

    @property
    def value(self) -> Tensor:
        return ops.convert_to_tensor(self.numpy())

    def numpy(self) -> np.ndarray:
        return np.asarray(
            backend.to_numpy(self._stored) * np.float32(self._get_factor())
        )

    def assign(self, value: Any) -> Tensor:
        self._stored.assign(ops.cast(value, "float32") / self._get_factor())
        return self.value
