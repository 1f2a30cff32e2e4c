"""Unbiased stochastic rounding, for `dither` and for 16-bit weights."""

import numpy as np

from keras_taso._backend import Tensor, backend

HALF_DTYPES = ("bfloat16", "float16")
_EXPONENT_MASK = 0x7F800000
_BFLOAT16_MASK = np.array(0xFFFF0000).astype(backend.bits_dtype).item()


def convert_to_uniform(bits: Tensor) -> Tensor:
    """Converts 32 random bits to a float32 between 0 and 1."""
    return abs(backend.cast(backend.bitcast(bits, "int32"), "float32")) * 2.0**-31


def round_to_integer(values: Tensor, bits: Tensor) -> Tensor:
    floor = backend.floor(values)
    return floor + backend.compare_less(convert_to_uniform(bits), values - floor)


def round_to_dtype(values: Tensor, dtype: str, bits: Tensor) -> Tensor:
    """Rounds float32 `values` to float32 values that `dtype` represents exactly.

    May overwrite `bits`.
    """
    pattern = backend.bitcast(values, backend.bits_dtype)
    if dtype == "bfloat16":
        # 16 random bits, added to the 16 that bfloat16 lacks, may carry.
        rounded = backend.extract_high_bits(bits)
        rounded += backend.canonicalize_nan(pattern)
        rounded &= _BFLOAT16_MASK
        return backend.bitcast(rounded, "float32")
    power_of_two = backend.bitcast(pattern & _EXPONENT_MASK, "float32")
    spacing = backend.maximum(power_of_two * 2.0**-10, 2.0**-24)
    return round_to_integer(values / spacing, bits) * spacing
