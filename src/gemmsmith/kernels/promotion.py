"""Applying block scales to the sums of one step, where the instruction cannot.

Two E8M0 scales multiply to anything from 2^-254 to 2^254, which f32 cannot hold, though the result may
fit. So each is cut into two halves, and a sum is multiplied by one half of each scale and then by the others:

    2^127 * 2^-126 * sum  =  (2^63 * 2^-63) * sum * (2^64 * 2^-63)

Both brackets are powers of two that f32 holds, on the same side of 1, so nothing overflows on the way.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from itertools import zip_longest

from gemmsmith import ir
from gemmsmith.ir import F32, Accumulator, Bytes, Value
from gemmsmith.problem.dtypes import E8M0
from gemmsmith.solution import CooperativeGeometry

_BIAS, _NAN_CODE, _FRACTION_BITS = 127, 0xFF, 23


class Promotion:
    """`elements` hold a scale for each register of the accumulator."""

    def __init__(self, g: CooperativeGeometry, elements: Mapping[str, Sequence[Bytes]]) -> None:
        self.g, self.scales = g, {name: elements[name] for name in g.scales}
        self.decoded: dict[tuple[str, int, int], list[Value]] = {}

    def _factors(self, name: str, register: int) -> list[Value]:
        value, offset = self.scales[name][register]
        if (key := (name, id(value), offset)) not in self.decoded:
            word = ir.extract(value, offset // 4)
            if self.g.shared_type(name) is not E8M0:
                self.decoded[key] = [ir.extract(word, 0, F32)]
            elif len(self.scales) == 1:
                self.decoded[key] = [ir.unpack(word, offset % 4, E8M0)]
            else:  # A's smaller half meets B's larger one.
                self.decoded[key] = _halves(word >> offset % 4 * 8 & 0xFF)[:: 1 if name == "a_scales" else -1]
        return self.decoded[key]

    def add(self, acc: Accumulator, tile: int, sums: Value) -> None:
        for slot in range(acc.per_tile):
            register, term = tile * acc.per_tile + slot, ir.extract(sums, slot, F32)
            pairs = zip_longest(*(self._factors(name, register) for name in self.scales))
            *first, last = (functools.reduce(operator.mul, [x for x in pair if x is not None]) for pair in pairs)
            acc.set(register, (ir.fma(term * first[0] if first else term, last, acc.get(register)[0]),))


def _halves(code: Value) -> list[Value]:
    """2^floor(e / 2) and 2^ceil(e / 2), for the E8M0 code of 2^e."""
    smaller, larger = (code + _BIAS + up >> 1 << _FRACTION_BITS for up in (0, 1))
    return [ir.extract(bits, 0, F32) for bits in (smaller, ir.select(code.eq(_NAN_CODE), 0x7FC00000, larger))]
