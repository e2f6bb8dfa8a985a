"""Arithmetic, simplified as it is built.

Constants are folded, and an added constant is kept outermost: `(x + 3) * 4 + y` becomes
`(x * 4 + y) + 12`. Addresses that differ by a constant then share one register, and the constant
becomes the instruction's offset.
"""

import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from gemmsmith.arithmetic import is_power_of_two
from gemmsmith.errors import InvalidInput
from gemmsmith.ir.builder import current
from gemmsmith.ir.core import F32, F64, I32, I64, PRED, Operand, Type, Value, Var, words

COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
_COMMUTATIVE = frozenset({"add", "mul", "mulhi", "and", "or", "xor", "min", "max", "eq", "ne"})
_ON_CONSTANTS: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor", *COMPARISONS)},
    "and": operator.and_,
    "or": operator.or_,
    "min": min,
    "max": max,
    "div": operator.floordiv,
    "shl": operator.lshift,
    "sar": operator.rshift,
    "shr": lambda a, b: (a & 0xFFFFFFFF) >> b,
    "mulhi": lambda a, b: ((a & 0xFFFFFFFF) * (b & 0xFFFFFFFF)) >> 32,
}


def constant(number: float, type: Type = I32) -> Value:
    if type is I32 and number.__class__ is int and (known := current().constants.get((I32, number))) is not None:
        return known  # By far the commonest case.
    if type is PRED:
        number = bool(number)
    elif type is F32:
        number = struct.unpack("f", struct.pack("f", number))[0] if abs(number) < 3.4028235e38 else number * 1e300
    elif type is F64:
        number = float(number)
    else:
        half = 1 << (32 * type.words - 1) if type.words else 1
        number = (operator.index(number) + half) % (2 * half) - half  # type: ignore[arg-type]
    return current().constant(type, number)


def as_value(operand: Operand, type: Type | None = None) -> Value:
    if isinstance(operand, Value):
        return operand
    return constant(
        operand, type or (PRED if isinstance(operand, bool) else F32 if isinstance(operand, float) else I32)
    )


def _same_type(name: str, a: Operand, b: Operand) -> tuple[Value, Value]:
    x = a if isinstance(a, Value) else as_value(a, b.type if isinstance(b, Value) else None)
    y = b if isinstance(b, Value) else constant(b, x.type)
    if x.type is not y.type:
        raise InvalidInput(f"cannot {name} {x.type} and {y.type}; convert one of them first")
    return x, y


def snapshot(value: Value) -> Value:
    """Return what `value` holds now, whatever is written to it later."""
    return current().pure("extract", value.type, (value,), word=0) if isinstance(value, Var) else value


def split_constant(value: Value) -> tuple[Value | None, int]:
    """Return `value` as a sum of another value, or none, and a constant."""
    if value.const is not None:
        return None, value.const
    if value.split and value.split[2] == current().stamp(value.split[0]):
        return value.split[0], value.split[1]
    return value, 0


def _plus(base: Value, number: int) -> Value:
    addend = constant(number, base.type)
    if addend.const == 0:
        return snapshot(base)
    result = current().pure("add", base.type, (base, addend))
    result.split = (base, addend.const, current().stamp(base))
    return result


def binary(name: str, a: Operand, b: Operand) -> Value:
    x, y = _same_type(name, a, b)
    type = PRED if name in COMPARISONS else x.type
    if x.const is not None and name in _COMMUTATIVE:
        x, y = y, x
    if x.type is F32 or x.type is F64:
        if name == "mul" and y.const == 1:
            return snapshot(x)
        return current().pure("f" + name, type, (x, y))
    if x.const is not None and y.const is not None:
        return constant(_ON_CONSTANTS[name](x.const, y.const), type)
    if name == "div" and y.const is None:
        return _quotient(x, y)
    simplified = _sum(name, x, y) if name in ("add", "sub") else None if y.const is None else _by_constant(name, x, y)
    return current().pure(name, type, (x, y)) if simplified is None else simplified


def _sum(name: str, x: Value, y: Value) -> Value | None:
    (p, first), (q, second) = split_constant(x), split_constant(y)
    total = first + second if name == "add" else first - second
    if p is q and name == "sub":
        return constant(total, x.type)
    if p is None:
        return _plus(q, total) if q is not None and name == "add" else None
    if q is None:
        return _plus(p, total)
    return _plus(current().pure(name, x.type, (p, q)), total) if first or second else None


def _by_constant(name: str, x: Value, y: Value) -> Value | None:
    number: int = y.const
    all_ones = True if x.type is PRED else -1
    if (number == 0 and name in ("mul", "and")) or (number == all_ones and name == "or"):
        return y
    if (
        (number == 0 and name in ("or", "xor", "shl", "shr", "sar"))
        or (number == 1 and name in ("mul", "div"))
        or (number == all_ones and name == "and")
    ):
        return snapshot(x)
    if name == "mul":
        base, addend = split_constant(x)
        if base is not None and addend:
            return _plus(base * number, addend * number)
        if x.type is I32 and is_power_of_two(number):
            return x << (number.bit_length() - 1)
    if name == "div":
        shift = (number - 1).bit_length()
        # The rounded-up reciprocal is exact for every dividend below 2^31 (Granlund and Montgomery).
        return x >> shift if is_power_of_two(number) else mulhi(x, (1 << (31 + shift)) // number + 1) >> (shift - 1)
    return None


def _quotient(x: Value, y: Value) -> Value:
    """No GPU divides integers. Take 2^32 / y from below in floats, refine it once, and correct the quotient twice."""
    estimate = unary("frcp", convert(y, F32)) * 4294966784.0
    inverse = current().pure("truncate_unsigned", I32, (estimate,))
    quotient = mulhi(x, inverse + mulhi(inverse, -y * inverse))
    rest = x - quotient * y
    return quotient + select(rest >= y, 1, 0) + select(rest - y >= y, 1, 0)


def remainder(x: Value, divisor: Operand) -> Value:
    number = as_value(divisor).const
    return x & (number - 1) if number is not None and is_power_of_two(number) else x - x // divisor * divisor


def negate(x: Value) -> Value:
    return unary("fneg", x) if x.type in (F32, F64) else binary("sub", 0, x)


def unary(name: str, x: Value) -> Value:
    """fneg, fabs and frint; on f32 also frcp, fsqrt, fexp2 and flog2, to hardware accuracy; on f64 also frcp."""
    return current().pure(name, x.type, (x,))


def mulhi(a: Operand, b: Operand) -> Value:
    return binary("mulhi", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """Return the lesser. Of floats it is NaN if either is."""
    return binary("min", a, b)


def maximum(a: Operand, b: Operand) -> Value:
    return binary("max", a, b)


def ceil_div(value: Operand, divisor: Operand) -> Value:
    return (as_value(value) + divisor - 1) // divisor


def fma(a: Value, b: Operand, c: Operand) -> Value:
    if a.type not in (F32, F64):
        return a * b + c
    return current().pure("fma", a.type, (a, as_value(b, a.type), as_value(c, a.type)))


def select(condition: Value | bool, if_true: Operand, if_false: Operand) -> Value:
    test, (x, y) = as_value(condition), _same_type("select between", if_true, if_false)
    if test.const is not None or x is y:
        return snapshot(x if test.const else y)
    return (test & x) | (~test & y) if x.type is PRED else current().pure("select", x.type, (test, x, y))


def widen(value: Operand) -> Value:
    x = as_value(value)
    if x.const is not None:
        return constant(x.const, I64)
    return x if x.type is I64 else current().pure("widen", I64, (x,))


def convert(value: Value, type: Type) -> Value:
    """Convert between i32, f32 and f64, to nearest. Conversion to i32 saturates, and gives 0 for NaN."""
    return snapshot(value) if value.type is type else current().pure("convert", type, (value,))


def extract(value: Value, word: int, type: Type = I32) -> Value:
    """Return the bits of `value` from `word` on, seen as a `type`."""
    if not 0 <= word <= value.type.words - type.words:
        raise InvalidInput(f"a {value.type} has no {type} at word {word}")
    if value.type is type:
        return snapshot(value)
    if value.const is not None:
        number = (bits_of(value) >> (32 * word)) & ((1 << (32 * type.words)) - 1)
        if type in (F32, F64):
            number = struct.unpack("<" + "fd"[type is F64], number.to_bytes(4 * type.words, "little"))[0]
        return constant(number, type)
    return current().pure("extract", type, (value,), word=word)


def bits_of(value: Value) -> int:
    """Return a constant's words, as one unsigned number."""
    if value.type in (F32, F64):
        return int.from_bytes(struct.pack("<" + "fd"[value.type is F64], value.const), "little")
    return int(value.const) & ((1 << (32 * value.type.words)) - 1)


def concat(parts: Sequence[Value], type: Type | None = None) -> Value:
    type = type or words(sum(part.type.words for part in parts))
    return extract(parts[0], 0, type) if len(parts) == 1 else current().pure("concat", type, tuple(parts))


def permute(low: Value, high: Value, picks: Sequence[int]) -> Value:
    """Return a word of the four bytes that `picks` names: 0 to 3 from `low`, 4 to 7 from `high`."""
    return current().pure("permute", I32, (low, high), picks=tuple(picks))


def variable(initial: Operand | Type, *, uniform: bool | None = None, accumulator: bool = False) -> Var:
    """Return a new Var, holding `initial`, or nothing yet when given a type."""
    builder = current()
    if isinstance(initial, Type):
        var = Var(initial, bool(uniform), builder.scope, accumulator)
        builder.emit("declare", (), (var,), pure=True)
        return var
    value = as_value(initial)
    var = Var(value.type, value.uniform if uniform is None else uniform, builder.scope, accumulator)
    var.set(value)
    return var


def assign(var: Var, operand: Operand, word: int) -> None:
    value = as_value(operand, var.type)
    if var.uniform and not value.uniform:
        raise InvalidInput("a uniform variable cannot take a per-lane value; declare it with uniform=False")
    if word + value.type.words > var.type.words or (value.type is PRED) != (var.type is PRED):
        raise InvalidInput(f"a {value.type} does not fit a {var.type} at word {word}")
    current().emit("assign", (value,), (var,), pure=True, word=word)
