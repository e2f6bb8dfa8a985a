"""Weights and scales that were shuffled in advance, so that a wave reads its MFMA operand as one run of memory.

Values lie as hipBLASLt's SwizzleTensorA and SwizzleTensorB have them, and MX scales as its HostPreSwizzle:

    values    [row // 16][byte // 16][row % 16][byte % 16]
    scales    [row // 32][block // 8][block % 4][row % 16][block // 4 % 2][row // 16 % 2]

So lane l of a 16 x 16 x 128 instruction finds, in word l, its scales for two tiles of rows and two steps of K.

Such a tensor keeps the shape of its matrix, with the rows filled up to whole groups, and K to 64 bytes or 8 blocks.
Each matrix is dense. The filler may hold anything.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from gemmsmith.arithmetic import round_up
from gemmsmith.problem.dtypes import DType
from gemmsmith.problem.epilogue.columns import HALVES, gathers

SHUFFLED = "shuffled"  # The name of this order.
_VECTOR_BYTES, _PADDED_BYTES = 16, 64


class Place(NamedTuple):
    """One digit of a row's or a depth's number, and the stored units by which it moves."""

    size: int
    step: int


@dataclass(frozen=True)
class Shuffle:
    """An order within blocks of `rows` by `depth` stored units. Blocks follow each other along K first."""

    row_digits: tuple[Place, ...]  # Fastest first.
    k_digits: tuple[Place, ...]
    padding: int  # K is filled up to a multiple of this many units.

    @property
    def rows(self) -> int:
        return math.prod(digit.size for digit in self.row_digits)

    @property
    def depth(self) -> int:
        return math.prod(digit.size for digit in self.k_digits)

    def padded(self, axis: str, size: int) -> int:
        return round_up(size, self.padding if axis == "k" else self.rows)

    def holds_pairs(self, pairs: int, n: int) -> bool:
        """Say whether a kernel can read n rows that an epilogue pairs in this way. It gathers only whole groups."""
        return not gathers(pairs) or (n // 2 if pairs == HALVES else pairs) % self.rows == 0

    def position(self, row: Any, k: Any) -> Any:
        """Return the units from the start of the row's group to this element, for ints, arrays or IR values."""
        position = k // self.depth * (self.rows * self.depth)
        for number, digits in ((row, self.row_digits), (k, self.k_digits)):
            for size, step in digits:
                position, number = position + number % size * step, number // size
        return position

    def applied(self, matrices: Any, xp: Any, *, undo: bool = False) -> Any:
        """Return dense (..., row, k) matrices in this order, or with `undo` in the plain one. `xp` is their library."""
        *batch, rows, depth = matrices.shape
        block = self.rows * self.depth
        plain = [Place(rows // self.rows, self.rows * depth), *self.row_digits[::-1]]
        plain += [Place(depth // self.depth, block), *self.k_digits[::-1]]
        order = sorted(range(len(plain)), key=lambda axis: -plain[axis].step)
        shuffled_axes = [axis - len(plain) for axis in order]
        plain_axes = range(-len(plain), 0)
        if undo:
            split = matrices.reshape(*batch, *(plain[axis].size for axis in order))
            return xp.moveaxis(split, tuple(plain_axes), tuple(shuffled_axes)).reshape(matrices.shape)
        split = matrices.reshape(*batch, *(digit.size for digit in plain))
        return xp.moveaxis(split, tuple(shuffled_axes), tuple(plain_axes)).reshape(matrices.shape)


SCALES = Shuffle((Place(16, 4), Place(2, 1)), (Place(4, 64), Place(2, 2)), padding=8)


def of_values(dtype: DType) -> Shuffle:
    vector = _VECTOR_BYTES // dtype.bytes
    return Shuffle((Place(16, vector),), (Place(vector, 1),), padding=_PADDED_BYTES // dtype.bytes)


def can_shuffle(dtype: DType) -> bool:
    return dtype.kind != "complex" and dtype.bits in (4, 8, 16, 32, 64)
