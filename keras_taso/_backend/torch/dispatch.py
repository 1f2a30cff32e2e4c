"""`apply_updates` for torch: the fused update where it applies, or the plain one."""

import functools
import importlib.util
import os
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from keras_taso._backend import Tensor, backend, reference
from keras_taso._backend.torch import tiled_update
from keras_taso._backend.torch.ops import is_sharded, materialize_tensor
from keras_taso._backend.update_spec import GradientStatistics, Layout, UpdateSpec

__all__ = ["apply_updates", "materialize_tensor"]

FUSED_DTYPES = torch.float32, torch.bfloat16, torch.float16


def apply_updates(specs: Sequence[UpdateSpec]) -> list[GradientStatistics]:
    if backend.is_compiling():
        return tiled_update.apply_updates(specs)
    # The positions of the specs, by their device if they are fusable.
    groups: dict[Any, list[int]] = defaultdict(list)
    for position, spec in enumerate(specs):
        groups[spec.gradient.device if is_fusable(spec) else None].append(position)
    statistics: dict[int, GradientStatistics] = {}
    for device, positions in groups.items():
        module = tiled_update if device is None else import_fused_update()
        results = module.apply_updates([specs[position] for position in positions])
        statistics.update(zip(positions, results, strict=True))
    return [statistics[position] for position in range(len(specs))]


def import_fused_update() -> Any:
    return importlib.import_module("keras_taso._backend.torch.fused_update")


def is_fusable(spec: UpdateSpec) -> bool:
    gradient = spec.gradient
    if spec.use_sign or spec.orthogonalize or spec.dither or not can_launch(gradient):
        return False
    return gradient.dtype in FUSED_DTYPES and all(
        x.dtype in FUSED_DTYPES
        and not is_sharded(x)
        and (x.device, x.shape) == (spec.radius.device, gradient.shape)
        for x in (gradient, *map(backend.read, spec.get_variables()))
    )


def can_launch(x: Tensor) -> bool:
    """Whether the kernels can run now on the device of `x`."""
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        # A caller's CUDA graph would not repeat the upload of the descriptors.
        return False
    return has_kernels(x.device)


@functools.cache
def has_kernels(device: torch.device) -> bool:
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != ("cpu" if is_interpreted else "cuda"):
        return False
    if importlib.util.find_spec("triton") is None:
        return False
    try:
        _check_kernels(device)
    # Triton has no common error class. It needs a C compiler and a supported GPU.
    except Exception as error:
        warnings.warn(
            f"GOD's fused update failed its self-check on device {device}, so GOD uses "
            f"its slower plain update. The error was: {error!r}",
            stacklevel=2,
        )
        return False
    return True


@torch.no_grad()
def _check_kernels(device: torch.device) -> None:
    """Raises unless the kernels match the reference on two small matrices."""
    for dtype, shape in ("float32", (70, 19)), ("bfloat16", (40, 136)):
        spec = _create_test_spec(Layout(shape, dtype, row_rank=1), device)
        copies = [x.clone() for x in spec.get_variables()]
        expected = reference.compute_update(spec, *copies)
        (statistics,) = import_fused_update().apply_updates([spec])
        torch.testing.assert_close(statistics, reference.compute_statistics(spec))
        for actual, values in zip(spec.get_variables(), expected, strict=True):
            # The default tolerance for bfloat16 allows for a different rounding.
            torch.testing.assert_close(actual, values.to(actual.dtype))


def _create_test_spec(layout: Layout, device: torch.device) -> UpdateSpec:
    generator = torch.Generator().manual_seed(0)

    def draw_floats(shape: Sequence[int], dtype: str = "float32") -> Tensor:
        values = torch.randn(shape, generator=generator, device="cpu")
        return values.to(device, getattr(torch, dtype))

    def draw_bits(shape: Sequence[int]) -> Tensor:
        is_rounded = layout.dtype != "float32"
        return draw_floats(shape).view(torch.int32) if is_rounded else None

    positions = torch.arange(layout.sampled_element_count, device=device)
    rows, columns = layout.matrix_shape
    return UpdateSpec(
        variable=draw_floats(layout.shape, layout.dtype),
        gradient=draw_floats(layout.shape, layout.dtype),
        layout=layout,
        sparse_rows=None,
        radius=draw_floats(layout.unit_shape),
        weight_decay=0.1,
        momentum_buffer=draw_floats(layout.shape),
        momentum=0.9,
        row_factors=draw_floats(layout.row_shape),
        column_factors=draw_floats(layout.column_shape),
        bound=1.5,
        unit_bits=draw_bits(layout.unit_shape),
        rounding_bits=draw_bits(layout.fan_in_shape),
        window_starts=(5, 2),
        sample_indices=(positions % rows, positions % columns),
    )
