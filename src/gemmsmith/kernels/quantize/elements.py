"""Rounding finite numbers to the elements of a quantised operand: to nearest even, and saturating.

Where the target has no conversion, f32's own adder rounds. Adding 2^23 steps of the element type to a magnitude
leaves its count of steps in the sum's low bits. For e2m1, whose step at 2.6 is 1:

    2.6 + 2^23  ends in 3, and the exponent adds 2 to that: the code of 3.0 is 5
"""

from collections.abc import Sequence

from gemmsmith import ir
from gemmsmith.ir import F32, Bytes, Value
from gemmsmith.problem import DType, dtypes

_FRACTION_BITS, _BIAS = dtypes.F32.mantissa_bits, dtypes.F32.exponent_bias
_EXPONENT_MASK, _SIGNS = 0x7F800000, 0x80808080
_PER_WORD = 4
_TWINS = {dtypes.E4M3FNUZ: dtypes.E4M3, dtypes.E5M2FNUZ: dtypes.E5M2}


def encoded(values: Sequence[Value], dtype: DType, is_kept: Value | bool = True) -> list[Bytes]:
    """Return the stored bytes of neighbouring values, of which there are a multiple of four. Zeros unless `is_kept`.

    Values for an FNUZ type must be in range already, as their scale leaves them.
    """
    stored: list[Bytes] = []
    for start in range(0, len(values), _PER_WORD):
        four = values[start : start + _PER_WORD]
        word = ir.select(is_kept, _word(four, dtype), 0)
        stored += [Bytes(word, byte) for byte in range(dtype.bytes_of(_PER_WORD))]
    return stored


def _word(four: Sequence[Value], dtype: DType) -> Value:
    if dtype.kind == "int":  # `group_scale` has rounded them.
        codes = ir.gather([Bytes(ir.extract(value, 0), 0) for value in four], 1)
        return _closed_up(codes & 0x0F0F0F0F, dtype) if dtype.is_sub_byte else codes
    if dtype in (packs := ir.current().target.packs):
        return _converted(four, dtype)
    return _through_twin(four, dtype) if _TWINS.get(dtype) in packs else _closed_up(_codes(four, dtype), dtype)


def _through_twin(four: Sequence[Value], dtype: DType) -> Value:
    """An FNUZ code is the OCP code of twice the value. That can overflow, so large ones add one to the exponent."""
    plain, doubled = (_converted([value * factor for value in four], _TWINS[dtype]) for factor in (1.0, 2.0))
    is_large = ((plain & 0x40404040) >> 6) * 0xFF
    codes = (doubled & ~is_large) | ((plain & is_large) + ((0x01010101 << dtype.mantissa_bits) & is_large))
    return codes & (((codes & 0x7F7F7F7F) + 0x7F7F7F7F) | 0x7F7F7F7F)  # There is no negative zero.


def _converted(four: Sequence[Value], dtype: DType) -> Value:
    """The target's conversion takes two numbers, and saturates."""
    low, high = (ir.current().pure("pack", ir.I32, tuple(four[at : at + 2]), dtype=dtype) for at in (0, 2))
    return ir.permute(low, high, (0, 1, 4, 5))


def _magnitude_code(value: Value, dtype: DType) -> Value:
    """It lies in the word's low byte."""
    dropped = _FRACTION_BITS - dtype.mantissa_bits
    least_normal = (_BIAS + 1 - dtype.exponent_bias) << _FRACTION_BITS
    magnitude = ir.minimum(ir.unary("fabs", value), dtype.largest)
    binade = ir.maximum(ir.extract(magnitude, 0) & _EXPONENT_MASK, least_normal)
    steps = ir.extract(ir.fma(ir.extract(binade, 0, F32), 2.0**dropped, magnitude), 0)
    return steps + (binade >> dropped) - (least_normal >> dropped)


def _codes(four: Sequence[Value], dtype: DType) -> Value:
    """Each takes a byte of the word."""
    magnitudes = ir.gather([Bytes(_magnitude_code(value, dtype), 0) for value in four], 1)
    signs = ir.gather([Bytes(ir.extract(value, 0), 3) for value in four], 1) & _SIGNS
    if not dtype.has_negative_zero:  # A byte that is not zero carries into its top bit.
        signs = signs & (magnitudes + 0x7F7F7F7F)
    return magnitudes | (signs >> (8 - dtype.bits))


def _closed_up(codes: Value, dtype: DType) -> Value:
    """Sub-byte codes follow each other with no gaps, from the word's low end."""
    if not (gap := 8 - dtype.bits):
        return codes
    pairs = (codes & 0x00FF00FF) | ((codes & 0xFF00FF00) >> gap)
    return (pairs & 0xFFFF) | ((pairs & 0xFFFF0000) >> (2 * gap))
