"""Dequantising low-bit elements in registers, two at a time. Both main loops and the decoding kernel share it.

An integer becomes a float by being set into the mantissa of a power of two whose last place is worth 1. In bf16:

    (word & 0x000F000F) | 0x43004300     is the pair (128 + q0, 128 + q1)

One packed addition takes off 128 and the zero point, exactly, and one packed multiplication applies the scale. An
e2m1 code is moved to where its bits make the same number times a small power of two, which a multiplication undoes.
A target without packed arithmetic in the type goes through f32.
"""

from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.ir import F32, Bytes, Value
from gemmsmith.ir.pairs import BOTH_HALVES, masked_or, masked_xor, pair_add, pair_multiply, repeated_half, unpack_scaled
from gemmsmith.problem import DType, ProblemType, dtypes
from gemmsmith.problem.dtypes import BF16, E2M1, E8M0
from gemmsmith.problem.weights import rounds_scales
from gemmsmith.solution.operands.decoding import has_moderate_scales

_SIGN = 0x8000
_HEADROOM = 16  # Moderate scales reach 2^16, and times 2^126 they would overflow by as many binades.
_F32_WHOLE_NUMBERS = 0x4B000000  # 2^23, whose last place is worth 1.


class Code(NamedTuple):
    """Where one stored element sits: from `bit` on in `value`."""

    value: Value
    bit: int

    @staticmethod
    def within(unit: Bytes, bit: int = 0) -> "Code":
        return Code(unit.value, 8 * unit.offset + bit)

    @property
    def word(self) -> Value:
        return ir.extract(self.value, self.bit // 32)


class Group(NamedTuple):
    """The stored scale of some elements, and their zero point if they have one."""

    scale: Bytes
    zero: Bytes | None = None
    global_scale: Value | None = None  # In f32, where no epilogue applies it.


def _power_of_two(exponent: int, dtype: DType) -> int:
    """Return the bits of 2^exponent in a 16-bit type."""
    return (exponent + dtype.exponent_bias) << dtype.mantissa_bits


def _shifted_left(word: Value, by: int) -> Value:
    return word << by if by >= 0 else word >> -by


def _twice(entry: Bytes, size: int) -> Value:
    """Return a word with the entry in both halves. One of a single byte has zeros above it."""
    word, first = ir.extract(entry.value, entry.offset // 4), entry.offset % 4
    if size == 2:
        return repeated_half(word, first // 2)
    return ir.permute(word, ir.constant(0), (first, 4, first, 4))


@dataclass(frozen=True)
class Decoder:
    stored: DType
    scale_type: DType
    to: DType
    is_lowered: bool = False  # Its results are too small by `lowering`, which saves a multiplication for each pair.
    has_lone_scales: bool = False  # Each comes in a word of its own, with zeros above it.

    @property
    def lowering(self) -> float:
        """What the sums of its results must be multiplied by."""
        return 2.0**_HEADROOM if self.is_lowered else 1.0

    @staticmethod
    def of(problem_type: ProblemType, side: str, *, may_lower: bool = False) -> "Decoder":
        stored, scales = problem_type.tensors[side], problem_type.tensors[f"{side}_scales"]
        to = problem_type.factor_types["ab".index(side)]
        return Decoder(stored.dtype, scales.dtype, to, may_lower and has_moderate_scales(problem_type, side))

    def pair(self, low: Code, high: Code, group: Group) -> Value:
        """Return one word of two dequantised elements."""
        target, stored = ir.current().target, self.stored
        shares_a_byte = low.value is high.value and low.bit % 8 == 0 and high.bit == low.bit + 4
        if stored in target.scaled_unpacks and self.scale_type is E8M0 and shares_a_byte:
            exponent = _shifted_left(Code.within(group.scale).word, 23 - 8 * (group.scale.offset % 4))
            return unpack_scaled(low.word, low.bit % 32 // 8, exponent, stored, self.to)
        if not self.works_on_pairs or group.global_scale is not None:
            scale = self._wide_scale(group.scale)
            outer = 1.0 if group.global_scale is None else group.global_scale
            products = [self._number(code, group.zero) * scale * outer for code in (low, high)]
            is_short = rounds_scales(stored, self.scale_type) and group.global_scale is None
            return self._short_bf16(products) if is_short and self.to is BF16 else ir.pack(products, self.to)
        if stored is E2M1:
            numbers = self._e2m1_pair(*self._side_by_side(low, high))
        elif stored.bits > self.to.mantissa_bits:
            numbers = self._long_integer_pair(*self._side_by_side(low, high), group.zero)
        else:
            numbers = self._integer_pair(low, high, group.zero)
        return pair_multiply(numbers, self._scale_pair(group.scale), self.to)

    def _short_bf16(self, products: list[Value]) -> Value:
        """Round products of a code and a 16-bit scale. A NaN among them has no low bits, so it needs no care."""
        if BF16 in ir.current().target.packs:
            return ir.pack(products, BF16)
        words = [ir.extract(product, 0) for product in products]
        if self.stored.kind == "int" or self.scale_type not in (E8M0, dtypes.E4M3):  # Otherwise they are exact.
            words = [word + ((word >> 16) & 1) + 0x7FFF for word in words]
        return ir.gather([Bytes(word, 2) for word in words], 2)

    @property
    def works_on_pairs(self) -> bool:
        """Whether the arithmetic is in the 16-bit type, rather than in f32."""
        has_arithmetic = self.to in ir.current().target.pair_arithmetic
        return has_arithmetic and rounds_scales(self.stored, self.scale_type) and self.stored.bits != 6

    @property
    def _sign_bit(self) -> int:
        """That of a signed integer's code, and 0 for an unsigned one's."""
        return (1 << self.stored.bits) - 1 - int(self.stored.largest)

    def _side_by_side(self, low: Code, high: Code) -> tuple[Value, int]:
        """Return a word that has the two codes 16 bits apart, and the first one's bit.

        Prepacked codes lie so already.
        """
        if low.value is high.value and high.bit == low.bit + 16 and low.bit % 32 < 16:
            return low.word, low.bit % 32
        first, second = (code.bit % 32 // 8 for code in (low, high))
        picks = (first, first, 4 + second, 4 + second)
        return ir.permute(low.word >> (low.bit % 8), high.word >> (high.bit % 8), picks), 0

    def _integer_pair(self, low: Code, high: Code, zero: Bytes | None) -> Value:
        word, bit = self._side_by_side(low, high)
        bits = self.stored.bits
        # A code may stay higher up in the mantissa, under a smaller power of two, which saves a shift.
        place = bit % 8 if bit % 8 + bits <= self.to.mantissa_bits else 0
        base = _power_of_two(self.to.mantissa_bits - place, self.to)
        flip = self._sign_bit << place
        biased = masked_xor(word >> (bit - place), ((2**bits - 1) << place) * BOTH_HALVES, (base | flip) * BOTH_HALVES)
        offset = (_SIGN | base | flip) * BOTH_HALVES
        return pair_add(biased, offset if zero is None else (_twice(zero, 1) << place) | offset, self.to)

    def _long_integer_pair(self, word: Value, bit: int, zero: Bytes | None) -> Value:
        """Eight bits do not fit bf16's mantissa, so the top one chooses between taking off 128 and 256."""
        base = _power_of_two(7, BF16)

        def centred(codes: Value) -> Value:
            top = masked_xor(codes, 0x80 * BOTH_HALVES, (_SIGN | base | (0x80 ^ self._sign_bit)) * BOTH_HALVES)
            return pair_add(masked_or(codes, 0x7F * BOTH_HALVES, base * BOTH_HALVES), top, BF16)

        numbers = centred(word >> bit)
        return numbers if zero is None else pair_add(numbers, centred(_twice(zero, 1)) ^ (_SIGN * BOTH_HALVES), BF16)

    def _e2m1_pair(self, word: Value, bit: int) -> Value:
        low = self.to.mantissa_bits - 1  # Where the code's mantissa bit belongs.
        magnitudes, signs = (0x7 << low) * BOTH_HALVES, _SIGN * BOTH_HALVES
        if self.to is BF16:  # One integer product makes both shifts.
            codes = (word >> (bit & 8)) & ((0xF << (bit % 8)) * BOTH_HALVES)
            tiny = (codes * (((1 << low) + (1 << 12)) >> (bit % 8))) & (magnitudes | signs)
        else:
            tiny = masked_or(_shifted_left(word, low - bit), magnitudes, (word << (12 - bit)) & signs)
        if self.is_lowered:
            return tiny
        return pair_multiply(tiny, _power_of_two(self.to.exponent_bias - 1, self.to) * BOTH_HALVES, self.to)

    def _scale_pair(self, scale: Bytes) -> Value:
        if self.is_lowered:
            return self._raised_scale_pair(scale)
        if self.scale_type is self.to:
            return _twice(scale, 2)
        if self.scale_type is E8M0 and self.to is BF16:
            return _twice(Bytes(_e8m0_as_bf16(scale), scale.offset % 2 * 2), 2)
        number = self._stored_scale(scale)
        return ir.pack([number, number], self.to)

    def _raised_scale_pair(self, scale: Bytes) -> Value:
        """Multiply a normal scale by 2^(126 - headroom): move its bits into place, and add to its exponent."""
        shift = BF16.mantissa_bits - self.scale_type.mantissa_bits
        raised = _power_of_two(BF16.exponent_bias - 1 - _HEADROOM - self.scale_type.exponent_bias, BF16) * BOTH_HALVES
        if self.has_lone_scales:
            return scale.value * (BOTH_HALVES << shift) + raised
        return _twice(Bytes((_neighbours(scale) << shift) + raised, scale.offset % 2 * 2), 2)

    def _stored_scale(self, scale: Bytes) -> Value:
        return ir.unpack(scale.value, scale.offset // self.scale_type.bytes, self.scale_type)

    def _wide_scale(self, scale: Bytes) -> Value:
        """Return the scale as f32, and rounded as `problem.weights` says."""
        is_exact = self.scale_type in (self.to, dtypes.E4M3) or (self.scale_type, self.to) == (E8M0, BF16)
        if is_exact or not rounds_scales(self.stored, self.scale_type):
            return self._stored_scale(scale)
        return ir.unpack(ir.pack([self._stored_scale(scale)], self.to), 0, self.to)

    def _number(self, code: Code, zero: Bytes | None) -> Value:
        """Return the element less its zero point, as f32."""
        if self.stored.kind == "float":
            return ir.unpack(code.value, code.bit // self.stored.bits, self.stored)
        offset = _F32_WHOLE_NUMBERS | self._sign_bit
        biased = masked_xor(code.word >> (code.bit % 32), 2**self.stored.bits - 1, offset)
        taken = ir.constant(offset)
        if zero is not None:
            taken = masked_or(Code.within(zero).word >> (8 * (zero.offset % 4)), 0xFF, offset)
        return ir.extract(biased, 0, F32) - ir.extract(taken, 0, F32)


def _neighbours(scale: Bytes) -> Value:
    """Return the two bytes of the half word that holds this scale, one in each half of a word."""
    first = (scale.offset % 4) & 2
    return ir.permute(Code.within(scale).word, ir.constant(0), (first, 4, first + 1, 4))


def _e8m0_as_bf16(scale: Bytes) -> Value:
    """Return the scale and its neighbour in the same half word, as a pair.

    A code is a bf16's exponent field, but for 0, which means 2^-127, and 255, which means NaN. Both of those also
    have the top mantissa bit set.
    """
    codes = _neighbours(scale)
    # Adding 1 carries into bit 8 only from 255, and taking the code from 256 leaves that bit set only for 0.
    is_special = ((codes + BOTH_HALVES) | (0x100 * BOTH_HALVES - codes)) >> 2
    return masked_or(is_special, 0x40 * BOTH_HALVES, codes << BF16.mantissa_bits)
