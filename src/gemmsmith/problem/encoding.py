"""How sub-byte and 2:4 sparse values lie in bytes. Everything here works along the last axis, which is K.

Sub-byte codes follow each other with no gaps, low bits first: the e2m1 codes 1, 7 are the byte 0x71.

Of each four values of a sparse row, two are kept, and four bits say where they were: bits 1:0 for the
first and 3:2 for the second. The even group of four has the low half of the byte:

    [0, 5, 0, 6,  7, 8, 0, 0]   is   the values [5, 6, 7, 8] and the metadata 0b0100_1101

Arrays may be NumPy's or PyTorch's; `xp` is the module that made them.
"""

import math
from typing import Any

import numpy as np

from gemmsmith.problem.dtypes import U8
from gemmsmith.problem.tensor import Tensor

GROUP = 4  # Elements of K, of which two are kept.
METADATA_DEPTH = 8  # Elements of K that one byte of metadata describes.


def grouped(array: Any, size: int) -> Any:
    return array.reshape(*array.shape[:-1], array.shape[-1] // size, size)


def joined(array: Any) -> Any:
    return array.reshape(*array.shape[:-2], array.shape[-2] * array.shape[-1])


def regrouped(codes: Any, bits: int, new_bits: int, xp: Any = np) -> Any:
    """Return the same stream of bits, cut into pieces of another width. Each piece is held in a uint8."""
    period = math.lcm(bits, new_bits)
    old, new = grouped(codes, period // bits), []
    for start in range(0, period, new_bits):
        piece = 0
        for index in range(start // bits, (start + new_bits - 1) // bits + 1):
            shift = index * bits - start
            piece = piece | (old[..., index] << shift if shift >= 0 else old[..., index] >> -shift)
        new.append(piece & (2**new_bits - 1))
    return joined(xp.stack(new, -1))


def metadata_tensor(side: str, layout: int) -> Tensor:
    """Contiguous along K in layout 0, and along the operand's other axis in layout 1."""
    free = "m" if side == "a" else "n"
    return Tensor(U8, "k" + free if layout else free + "k")


def metadata_of(positions: Any, xp: Any = np) -> Any:
    """Return the metadata, from the place, 0 to 3, that each kept value has in its group."""
    return regrouped(positions, 2, 8, xp)


def positions_in(metadata: Any, xp: Any = np) -> Any:
    return regrouped(metadata, 8, 2, xp)


def spread(values: Any, metadata: Any, xp: Any = np) -> Any:
    """Return the kept values in their places, with zeros between them."""
    pairs, places = grouped(values, 2), grouped(positions_in(metadata, xp), 2)
    zero = xp.zeros_like(pairs[..., 0])
    columns = [
        xp.where(places[..., 0] == place, pairs[..., 0], xp.where(places[..., 1] == place, pairs[..., 1], zero))
        for place in range(GROUP)
    ]
    return joined(xp.stack(columns, -1))
