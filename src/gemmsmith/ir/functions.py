"""Transcendental functions, built from the few that hardware has.

In f32 they rest on exp2, log2 and the reciprocal, and are good to a few units in the last place.
Hardware has none of those in f64, so there they are series.
"""

import math
from collections.abc import Sequence

from gemmsmith.ir.control import counted
from gemmsmith.ir.core import F32, F64, I32, Value
from gemmsmith.ir.fold import concat, constant, convert, extract, fma, maximum, minimum, select, unary, variable

_LOG2_E = math.log2(math.e)
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # The first has 21 trailing zero bits.
_HALF_PI = {  # As a sum of three numbers that the type holds.
    F32: (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
    F64: (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33),
}

# log2(erfc(x)) / x on [0, 4], highest power first: a minimax fit, weighted for the error of erf.
_LOG2_ERFC = (
    -4.53444543e-05,
    0.0004454067,
    -0.00148915944,
    -0.000775024058,
    0.0282539725,
    -0.148481726,
    -0.918416374,
    -1.62790859,
)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = fma(x, coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        total = fma(total, x, coefficient)
    return total


def _with_sign_of(magnitude: Value, x: Value) -> Value:
    return select(x < 0, -magnitude, magnitude)


def divide(a: Value, b: Value) -> Value:
    return a * unary("frcp", b)


def exp(x: Value) -> Value:
    if x.type is F32:
        return unary("fexp2", x * _LOG2_E)
    clamped = maximum(minimum(x, 710.0), -746.0)
    whole = unary("frint", clamped * _LOG2_E)
    rest = fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, clamped))
    series = _polynomial(rest, [1 / math.factorial(n) for n in range(13, -1, -1)])
    half = convert(whole * 0.5, I32)  # Two steps, so that neither power leaves the exponent's range.
    return series * _power_of_two(half) * _power_of_two(convert(whole, I32) - half)


def _power_of_two(exponent: Value) -> Value:
    return concat([constant(0), (exponent + 1023) << 20], F64)


def log(x: Value) -> Value:
    if x.type is F32:
        return unary("flog2", x) * math.log(2)
    is_tiny = x < 2.0**-1000
    scaled = select(is_tiny, x * 2.0**100, x)
    exponent = ((extract(scaled, 1) + 0x95F62) >> 20) - 1023  # Leaves a fraction between sqrt(1/2) and sqrt(2).
    fraction = concat([extract(scaled, 0), extract(scaled, 1) - (exponent << 20)], F64)
    ratio = divide(fraction - 1.0, fraction + 1.0)
    series = ratio * _polynomial(ratio * ratio, [2 / n for n in range(23, 0, -2)])
    result = fma(convert(exponent - select(is_tiny, 100, 0), F64), math.log(2), series)
    return select((x > 0) & (x < math.inf), result, select(x.eq(0.0), -math.inf, select(x < 0, math.nan, x)))


def log1p(x: Value) -> Value:
    """Near zero it is 2 * atanh(x / (2 + x)), whose series loses nothing to cancellation."""
    ratio = divide(x, x + 2.0)
    series = ratio * _polynomial(ratio * ratio, [2 / n for n in range(11 if x.type is F32 else 29, 0, -2)])
    return select((x > -0.4) & (x < 0.7), series, log(x + 1.0))


def rint(x: Value) -> Value:
    return unary("frint", x)


def sin(x: Value, quarter_turns: int = 0) -> Value:
    """Whole quarter turns are taken off first, in three steps (Cody and Waite), which leaves a short series."""
    turns, rest = rint(x * (2 / math.pi)), x
    for piece in _HALF_PI[x.type]:
        rest = fma(turns, -piece, rest)
    rest = maximum(minimum(rest, 1.0), -1.0)  # Where the turns no longer count exactly, the result stays in range.
    square, terms = rest * rest, range(4 if x.type is F32 else 9, -1, -1)
    sine = rest * _polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in terms])
    cosine = _polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in terms])
    quadrant = convert(fma(rint(turns * 0.25), -4.0, turns), I32) + quarter_turns
    magnitude = select((quadrant & 1).eq(0), sine, cosine)
    return select((quadrant & 2).eq(0), magnitude, -magnitude)


def cos(x: Value) -> Value:
    return sin(x, quarter_turns=1)


def sqrt(x: Value) -> Value:
    if x.type is F32:
        return unary("fsqrt", x)
    root = exp(log(x) * 0.5)
    return select((x > 0) & (x < math.inf), (root + divide(x, root)) * 0.5, root)


def sigmoid(x: Value) -> Value:
    return unary("frcp", (unary("fexp2", x * -_LOG2_E) if x.type is F32 else exp(-x)) + 1.0)


def tanh(x: Value) -> Value:
    # Near zero 2 * sigmoid(2x) - 1 cancels, so a convergent of Lambert's continued fraction takes over.
    square = x * x
    if x.type is F32:
        near_zero = fma(x * square, _polynomial(square, (62 / 2835, -17 / 315, 2 / 15, -1 / 3)), x)
    else:
        above = _polynomial(square, (1.0, 990.0, 135135.0, 4729725.0, 34459425.0))
        near_zero = divide(x * above, _polynomial(square, (45.0, 13860.0, 945945.0, 16216200.0, 34459425.0)))
    return select(square < (0.09 if x.type is F32 else 0.5), near_zero, fma(sigmoid(x + x), 2.0, -1.0))


def erf(x: Value) -> Value:
    """In f32 the error is absolute, about 1e-7, which is what 1 + erf needs."""
    if x.type is F32:
        magnitude = minimum(unary("fabs", x), 4.0)
        return _with_sign_of(1.0 - unary("fexp2", magnitude * _polynomial(magnitude, _LOG2_ERFC)), x)
    # 2/sqrt(pi) * exp(-x^2) * sum of x * (2x^2)^n / (2n + 1)!!, whose terms all have one sign.
    clamped = maximum(minimum(x, 6.0), -6.0)
    square, total = clamped * clamped, variable(constant(1.0, F64), uniform=False)
    for step in counted(110):
        total.set(fma(divide(square + square, convert(221 - 2 * step, F64)), total, 1.0))
    return clamped * total * exp(-square) * (2 / math.sqrt(math.pi))
