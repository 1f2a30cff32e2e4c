"""A counter-based generator that costs one multiplication per weight and step.

A weight's bits are the product, modulo 2**32, of two random odd integers: one for its
row and one for its unit. Such products are uniform and pairwise independent. Only the
short table of factors is hashed, from the key and the step, so there is no generator
state and no array of noise under XLA, and every backend gets the same bits.
"""

import random
from collections.abc import Sequence

import numpy as np

from keras_taso._backend import Tensor, backend, materialize_tensor, xla
from keras_taso._backend.base import SparseRows
from keras_taso._backend.update_spec import Layout
from keras_taso.god.segments import split_array

DIRECTION_STREAM, ROUNDING_STREAM = 0, 1
# Odd and irregular, so that consecutive steps differ in many bits.
_STEP_MULTIPLIER = 0x61C88647


def create_key(seed: int | None) -> np.ndarray:
    """Returns two 31-bit words. Consecutive seeds give unrelated keys."""
    if seed is None:
        # Workers need equal keys, or their replicas diverge.
        seed = 0 if backend.is_multiprocess() else random.getrandbits(64)
    return (np.random.SeedSequence(seed).generate_state(2) >> 1).astype("int32")


def _hash_bits(x: Tensor) -> Tensor:
    """A bijective 32-bit hash (Wellons's hash-prospector constants)."""
    x = (x ^ backend.shift_right(x, 16)) * 0x21F0AAAD
    x = (x ^ backend.shift_right(x, 15)) * 0x735A2D97
    return x ^ backend.shift_right(x, 15)


def _hash_range(start: int, count: int) -> Tensor:
    return _hash_bits(np.arange(start, start + count).astype(backend.bits_dtype))


class CounterBasedRng:
    """The random bits of a list of variables, in two independent streams."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self._layouts = layouts
        self._row_count = max((layout.fan_in for layout in layouts), default=0)
        self._unit_counts = unit_counts = [layout.unit_count for layout in layouts]
        table_size = 2 * self._row_count + max(unit_counts, default=0)
        self._counters = backend.create_constant(_hash_range(1, table_size))
        # Constant salts distinguish the variables. Unlike offsets into the table,
        # they let XLA compile one kernel for all the variables of a shape.
        salts = _hash_range(1, sum(unit_counts)) | 1
        self._salts = list(
            map(backend.create_constant, split_array(salts, unit_counts))
        )
        self._joined_salts = backend.create_constant(salts)
        starts = np.cumsum(unit_counts) - unit_counts
        indices = np.arange(len(salts)) - np.repeat(starts, unit_counts)
        self._unit_indices = backend.create_constant(indices.astype("int32"))

    def generate_table(self, key: Tensor, step: Tensor) -> Tensor:
        """Returns a step's factors: one per row for each stream, then one per unit."""
        key = backend.cast(key, backend.bits_dtype)
        offset = backend.cast(step, backend.bits_dtype) * _STEP_MULTIPLIER + key[0]
        return materialize_tensor(_hash_bits((offset ^ self._counters) + key[1]) | 1)

    def get_row_bits(
        self, table: Tensor, index: int, stream: int, rows: SparseRows | None = None
    ) -> Tensor:
        layout, start = self._layouts[index], stream * self._row_count
        table = xla.alias_tensor(table, layout, index)
        bits = backend.reshape(
            table[start : start + layout.fan_in], layout.fan_in_shape
        )
        return backend.gather(bits, rows.indices) if rows else bits

    def compute_unit_bits(self, table: Tensor) -> Sequence[Tensor]:
        """Returns a vector for each variable, with one factor per unit."""
        start = 2 * self._row_count
        if backend.prefers_joined_vectors():
            factors = backend.gather(table[start:], self._unit_indices)
            joined = factors * self._joined_salts
            return backend.split(joined, self._unit_counts)
        return [
            xla.alias_tensor(table, x, index)[start : start + x.unit_count]
            * self._salts[index]
            for index, x in enumerate(self._layouts)
        ]
