"""Cutting an f32 number into 16-bit pieces.

An infinity or NaN must meet only the other factor's first piece, or a zero or a wrong sign in a later one would
turn it into NaN. So the first piece comes in two forms: the leading term's keeps such a value, and every other
term has zero in its place. For the same reason, a first piece is never zero unless its number is.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.ir import F32, Value
from gemmsmith.problem import DType, dtypes
from gemmsmith.problem.piece_schemes import PEAK_EXPONENT, Scheme

_FRACTION_BITS, _BIAS = dtypes.F32.mantissa_bits, dtypes.F32.exponent_bias


class Pieces(NamedTuple):
    """Of neighbouring numbers, packed."""

    leading: Value
    finite: list[Value]  # The largest first.


def finite_or_zero(value: Value) -> Value:
    return ir.select(ir.unary("fabs", value) < math.inf, value, 0.0)


def row_factors(peak: Value) -> tuple[Value, Value]:
    """Return what a row is multiplied by, and the square root of what undoes that.

    Two rows' roots multiply within f32.
    """
    biased = (ir.extract(peak, 0) >> _FRACTION_BITS) & 0xFF
    root = ir.maximum((biased + (_BIAS + 1 - PEAK_EXPONENT)) >> 1, (_BIAS + 1) // 2)  # A biased exponent too.
    factor = (-2 * root + 3 * _BIAS) << _FRACTION_BITS
    return ir.extract(factor, 0, F32), ir.extract(root << _FRACTION_BITS, 0, F32)


def _in_range(value: Value, is_zero: Value, dtype: DType) -> Value:
    """Return the nearest normal number of `dtype`'s range. Some chips take subnormal factors for zeros."""
    magnitude = ir.minimum(ir.maximum(ir.unary("fabs", value), 2.0 ** (1 - dtype.exponent_bias)), dtype.largest)
    signed = ir.extract(magnitude, 0) | (ir.extract(value, 0) & (1 << 31))
    return ir.select(is_zero, 0.0, ir.extract(signed, 0, F32))


def pieces_of(values: Sequence[Value], factor: Value | None, scheme: Scheme) -> Pieces:
    """The values are first multiplied by `factor`, if there is one."""
    dtype, finite = scheme.dtype, [finite_or_zero(value) for value in values]
    rests = finite if factor is None else [value * factor for value in finite]
    firsts = [_in_range(rest, value.eq(0.0), dtype) for rest, value in zip(rests, finite, strict=True)]
    leading = [
        ir.select(ir.unary("fabs", value) < math.inf, first, value) for first, value in zip(firsts, values, strict=True)
    ]
    pieces = [ir.pack(firsts, dtype)]
    while len(pieces) < scheme.pieces:
        rests = [rest - ir.unpack(pieces[-1], index, dtype) for index, rest in enumerate(rests)]
        pieces.append(ir.pack(rests, dtype))
    return Pieces(ir.pack(leading, dtype), pieces)
