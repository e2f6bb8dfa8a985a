"""Arithmetic that the scalar and vector units share."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gemmsmith.emulator.decoder import F64, I32, U8, U32
from gemmsmith.emulator.memory import Array

Binary = Callable[[Any, Any], Any]

_ORDER: dict[str, Binary] = {name: getattr(operator, name) for name in ("lt", "le", "eq", "gt", "ge")}
INTEGER_COMPARISONS: dict[str, Binary] = {**_ORDER, "ne": operator.ne, "lg": operator.ne}
_ORDERED: dict[str, Binary] = {**_ORDER, "lg": lambda a, b: (a < b) | (a > b), "o": lambda a, b: (a == a) & (b == b)}


def _negated(test: Binary) -> Binary:
    return lambda a, b: ~test(a, b)


FLOAT_COMPARISONS = {**_ORDERED, **{"u" if name == "o" else f"n{name}": _negated(f) for name, f in _ORDERED.items()}}
BITWISE: dict[str, Binary] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn1": lambda a, b: ~a & b,
    "andn2": lambda a, b: a & ~b,
    "orn1": lambda a, b: ~a | b,
    "orn2": lambda a, b: a | ~b,
    "nand": _negated(operator.and_),
    "nor": _negated(operator.or_),
    "xnor": _negated(operator.xor),
}
ROUNDINGS: dict[str, Callable[[Array], Any]] = {"trunc": np.trunc, "floor": np.floor, "ceil": np.ceil, "rndne": np.rint}
_REVERSED_BYTES = np.packbits(np.unpackbits(np.arange(256, dtype=U8)), bitorder="little")


def fused(a: Array, b: Array, c: Array) -> Any:
    """a * b + c in a wider type, for the caller to round."""
    return a.astype(np.longdouble if a.itemsize == 8 else F64) * b + c


def saturated(dtype: Any) -> Callable[[Array], Array]:
    limits = np.iinfo(dtype)
    return lambda x: np.clip(np.where(x == x, x.astype(F64), 0), limits.min, limits.max).astype(dtype)


def bit_field(value: Array, first: Array, width: Array) -> Array:
    """Sign-extended if `value` is signed."""
    bits = 8 * value.itemsize
    spare = (bits - np.minimum(width, bits)).astype(value.dtype)
    return np.where(width == 0, 0, value >> first.astype(value.dtype) << spare >> spare)


def reversed_bits(value: Array) -> Array:
    return _REVERSED_BYTES[value.byteswap().view(U8)].view(U32)


def trailing_zeros(value: Array) -> Array:
    return np.where(value == 0, -1, np.bitwise_count(~value & (value - 1)).astype(I32))


def leading_zeros(value: Array) -> Array:
    bits = 8 * value.itemsize
    for shift in (1, 2, 4, 8, 16, 32)[: bits.bit_length() - 1]:
        value = value | value >> shift
    return np.where(value == 0, -1, bits - np.bitwise_count(value).astype(I32))
