"""Arithmetic on the two 16-bit halves of a word at once, and the bit operations that fill them.

Only the types in a target's `pair_arithmetic` and `scaled_unpacks` may be used.
"""

from gemmsmith.ir.builder import current
from gemmsmith.ir.core import I32, Operand, Value
from gemmsmith.ir.fold import as_value, permute
from gemmsmith.problem import DType

BOTH_HALVES = 0x00010001  # Times a 16-bit pattern, it gives that pattern twice.


def pair_add(a: Value, b: Operand, dtype: DType) -> Value:
    return current().pure("pair_add", I32, (a, as_value(b)), dtype=dtype)


def pair_multiply(a: Value, b: Operand, dtype: DType) -> Value:
    return current().pure("pair_mul", I32, (a, as_value(b)), dtype=dtype)


def repeated_half(word: Value, half: int) -> Value:
    """Return that half of the word, twice."""
    return permute(word, word, (2 * half, 2 * half + 1) * 2)


def masked_or(x: Value, mask: int, bits: Operand) -> Value:
    """(x & mask) | bits, in one instruction."""
    return current().pure("masked_or", I32, (x, as_value(mask), as_value(bits)))


def masked_xor(x: Value, mask: int, bits: int) -> Value:
    """(x & mask) ^ bits, in one instruction."""
    return current().pure("masked_xor", I32, (x, as_value(mask), as_value(bits)))


def unpack_scaled(word: Value, byte: int, scale: Value, stored: DType, dtype: DType) -> Value:
    """Return the two 4-bit numbers in that byte, as a pair of `dtype`, times the e8m0 in bits 30 to 23 of `scale`."""
    return current().pure("unpack_scaled", I32, (word, scale), byte=byte, stored=stored, dtype=dtype)
