"""Narrow numbers in and out of 32-bit words.

    pack([x, y], BF16)            # One word: x rounded into its low half, y into its high half.
    unpack(word, 1, BF16)         # y again, as f32.

A conversion that the target lacks is written here in integer arithmetic, once for every vendor.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from gemmsmith.ir import fold
from gemmsmith.ir.builder import current
from gemmsmith.ir.core import F32, F64, I32, Type, Value, words
from gemmsmith.ir.fold import concat, convert, extract, permute, select
from gemmsmith.problem import DType, dtypes

_SIGN, _INFINITY = 0x80000000, 0x7F800000


def register_type(dtype: DType) -> Type:
    """Return the type in which one number, or one part of a complex number, is computed."""
    return I32 if dtype.kind == "int" else F64 if dtype.real is dtypes.F64 else F32


class Bytes(NamedTuple):
    """Where one stored element sits: `offset` bytes into `value`."""

    value: Value
    offset: int


def gather(elements: Sequence[Bytes], size: int) -> Value:
    """Return the elements, of `size` bytes each, side by side. Those that already lie so cost nothing."""
    first = elements[0]
    in_place = all(e.value is first.value and e.offset == first.offset + i * size for i, e in enumerate(elements))
    if in_place and first.offset % 4 == 0:
        return extract(first.value, first.offset // 4, words(max(1, len(elements) * size // 4)))
    if size >= 4:
        return concat([extract(e.value, e.offset // 4, words(size // 4)) for e in elements])
    sources = [(extract(e.value, e.offset // 4), e.offset % 4 + i) for e in elements for i in range(size)]
    return concat([_word_of(sources[start : start + 4]) for start in range(0, len(sources), 4)])


def _word_of(sources: Sequence[tuple[Value, int]]) -> Value:
    """Return one word from up to four (word, byte) pairs. Bytes beyond them are unspecified."""
    distinct = list(dict.fromkeys(word for word, _ in sources))
    if len(distinct) > 2:
        return permute(_word_of(sources[:2]), _word_of(sources[2:]), (0, 1, 4, 5))
    picks = [byte + 4 * (word is not distinct[0]) for word, byte in sources]
    if picks == list(range(len(picks))):
        return distinct[0]
    return permute(distinct[0], distinct[-1], picks + [0] * (4 - len(picks)))


def unpack(value: Value, index: int, dtype: DType) -> Value:
    """Element `index` of packed real numbers, in its `register_type`."""
    if dtype.bits >= 32:
        return extract(value, index * dtype.bits // 32, register_type(dtype))
    if dtype.is_sub_byte:
        return _widen_sub_byte(value, index, dtype)
    word = extract(value, index * dtype.bits // 32)
    position = index % (32 // dtype.bits)
    if dtype in current().target.unpacks:
        return current().pure("unpack", F32, (word,), dtype=dtype, position=position)
    if dtype is dtypes.BF16:
        return extract(word & 0xFFFF0000 if position else word << 16, 0, F32)
    if dtype is dtypes.I8:
        return fold.binary("sar", word << (24 - 8 * position), 24)
    byte = (word >> (8 * position)) & 0xFF
    if dtype is dtypes.E8M0:  # 2^-127 is subnormal in f32, and the code of infinity is NaN.
        return extract(select(byte.eq(0xFF), 0x7FC00000, fold.maximum(byte << 23, 1 << 22)), 0, F32)
    return _widen_fp8(byte, dtype)


def _widen_sub_byte(value: Value, index: int, dtype: DType) -> Value:
    """Its bits, set at the low end of f32's exponent, are the number times a power of two, subnormal ones too."""
    (word, start), spare = divmod(index * dtype.bits, 32), 32 - dtype.bits
    if start <= spare:
        top = extract(value, word) << (spare - start)
    else:
        top = (extract(value, word) >> (start - spare)) | (extract(value, word + 1) << (32 + spare - start))
    exponent_bits, low = dtype.bits - 1 - dtype.mantissa_bits, 23 - dtype.mantissa_bits
    bits = fold.binary("sar", top, 8 - exponent_bits) & (_SIGN | (((1 << (dtype.bits - 1)) - 1) << low))
    return extract(bits, 0, F32) * 2.0 ** (127 - dtype.exponent_bias)


def _widen_fp8(byte: Value, dtype: DType) -> Value:
    magnitude, fraction_bits = byte & 0x7F, dtype.mantissa_bits
    normal = (magnitude << (23 - fraction_bits)) + ((127 - dtype.exponent_bias) << 23)
    subnormal = extract(convert(magnitude, F32) * dtype.smallest, 0)
    bits = select(magnitude < 1 << fraction_bits, subnormal, normal)
    if dtype.has_infinity:
        bits = select(magnitude >= 0x7C, bits | _INFINITY, bits)
    else:
        bits = select(magnitude.eq(0x7F) if dtype.has_negative_zero else byte.eq(0x80), 0x7FC00000, bits)
    return extract(bits | ((byte & 0x80) << 24), 0, F32)


def pack(values: Sequence[Value], dtype: DType, noise: Sequence[Value] | None = None) -> Value:
    """Round to a real `dtype`, to nearest even, and pack. Finite fp8 and all int8 results are clamped.

    With a word of `noise` for each value, fp8 rounds up with the probability of the dropped fraction.
    """
    if dtype is dtypes.TF32:
        return concat([_round_tf32(convert(value, F32)) for value in values])
    if dtype.bits >= 32:
        return concat([convert(value, register_type(dtype)) for value in values])
    if dtype is dtypes.I8:
        clamped = [fold.maximum(fold.minimum(convert(value, I32), 127), -128) for value in values]
        return gather([Bytes(value, 0) for value in clamped], 1)
    values = [convert(value, F32) for value in values]
    if dtype in current().target.packs and noise is None:
        return _pack_natively(values, dtype)
    if dtype is dtypes.BF16:
        return gather([Bytes(_round_bf16(value), 2) for value in values], 2)
    noises: Sequence[Value | None] = noise or [None] * len(values)
    return gather([Bytes(_round_fp8(x, dtype, bits), 0) for x, bits in zip(values, noises, strict=True)], 1)


def _pack_natively(values: Sequence[Value], dtype: DType) -> Value:
    """The `pack` operation rounds two numbers into the low end of a word, and saturates fp8, infinity included."""
    if dtype.is_fp8 and not dtype.has_infinity:
        values = [fold.fma(value, 0.0, value) for value in values]  # Infinity becomes NaN; all else stays.
    elements = []
    for start in range(0, len(values), 2):
        pair = values[start : start + 2]
        word = current().pure("pack", I32, tuple(pair), dtype=dtype)
        if dtype.is_fp8 and dtype.has_infinity:  # Infinity is the code after the largest number.
            for position, value in enumerate(pair):
                word = word + select(fold.unary("fabs", value).eq(float("inf")), 1 << (8 * position), 0)
        elements += [Bytes(word, position * dtype.bytes) for position in range(len(pair))]
    return gather(elements, dtype.bytes)


def _round_bf16(value: Value) -> Value:
    bits = extract(value, 0)
    return select(value.ne(value), 0x7FFF0000, bits + ((bits >> 16) & 1) + 0x7FFF)


def _round_tf32(value: Value) -> Value:
    bits = extract(value, 0)
    return select(value.ne(value), 0x7FFFE000, (bits + 0x1000) & 0xFFFFE000)


def _f32_bits(number: float) -> int:
    return int.from_bytes(struct.pack("<f", number), "little")


def _round_fp8(value: Value, dtype: DType, noise: Value | None) -> Value:
    bits = extract(value, 0)
    magnitude, dropped = bits & ~_SIGN, 23 - dtype.mantissa_bits
    clamped = fold.minimum(magnitude, _f32_bits(dtype.largest))
    # Adding the least normal number to a subnormal one lines its fraction up with a normal one's.
    least_normal = 2.0 ** (1 - dtype.exponent_bias)
    is_subnormal = clamped < _f32_bits(least_normal)
    if noise is None:
        rounded = (clamped + ((clamped >> dropped) & 1) + ((1 << (dropped - 1)) - 1)) >> dropped
        subnormal = convert(extract(clamped, 0, F32) * (1 / dtype.smallest), I32)
    else:
        dither = noise >> (32 - dropped)
        rounded = (clamped + dither) >> dropped
        lifted = extract(extract(clamped, 0, F32) + least_normal, 0)
        subnormal = (lifted + dither - _f32_bits(least_normal)) >> dropped
    code = select(is_subnormal, subnormal, rounded - ((127 - dtype.exponent_bias) << dtype.mantissa_bits))
    sign = (bits >> 24) & 0x80
    if not dtype.has_negative_zero:
        return select(magnitude >= _INFINITY, 0x80, select(code.eq(0), 0, code | sign))
    special = select(magnitude.eq(_INFINITY), 0x7C, 0x7F) if dtype.has_infinity else 0x7F
    return select(magnitude >= _INFINITY, special, code) | sign
