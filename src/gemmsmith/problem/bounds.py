"""Arithmetic on values that carry a bound on their error (running error analysis).

Each primitive of an expression passes on the errors of its arguments and adds its own rounding:

    (3 ± 0.1) * (2 ± 0)  =  6 ± (0.2 + 6.2 u)

A comparison whose sides overlap could go either way, so a `where` on it may give either branch.
Arrays may be NumPy's or PyTorch's; `xp` is the module that made them.
"""

import math
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gemmsmith.problem.dtypes import DType
from gemmsmith.problem.epilogue.expression import ROUNDINGS

# In units of the unit roundoff. Hardware reciprocals, roots and exponentials are good to two units in the last place.
_ROUNDINGS = {"add": 1, "sub": 1, "mul": 1, "div": 6, "sqrt": 4, "exp": 6, "sigmoid": 8, "log": 8, "tanh": 32, "erf": 0}
_ROUNDINGS |= {"log1p": 24, "sin": 8, "cos": 8}
_COMPLEX_PRODUCT_ROUNDINGS = 3
_ERF_ROUNDINGS = {32: 4, 64: 64}  # Absolute, by the width of the type.


@dataclass(frozen=True)
class Expected:
    """For a condition, `bound` says where it is in doubt."""

    value: Any
    bound: Any
    may_overflow: Any = None  # Where the infinity of the same sign is right too.

    def wrong(self, actual: Any, xp: Any = np) -> Any:
        """Return where `actual` is out of bounds. NaN is right only where the reference has it."""
        with np.errstate(all="ignore"):
            close = xp.isfinite(self.value) & xp.isfinite(actual) & (abs(actual - self.value) <= self.bound)
            if self.may_overflow is not None:
                close = close | (self.may_overflow & (actual == self.value * math.inf))
        return ~(close | (actual == self.value) | (xp.isnan(actual) & xp.isnan(self.value)))


def wrapped(whole_numbers: Any) -> Any:
    """Wrap the value, as 32-bit integers overflow."""
    return (whole_numbers + 2.0**31) % 2.0**32 - 2.0**31


@dataclass(frozen=True)
class Arithmetic:
    """The primitives, as a kernel that computes in `dtype` performs them."""

    dtype: DType
    xp: Any

    def apply(self, op: str, *args: Expected) -> Expected:
        if op in ("lt", "le", "eq"):
            a, b = args
            return Expected(getattr(operator, op)(a.value, b.value), abs(a.value - b.value) < a.bound + b.bound)
        if op == "not":
            return Expected(~args[0].value, args[0].bound)
        if op in ("and", "or"):
            return Expected(getattr(operator, f"{op}_")(args[0].value, args[1].value), args[0].bound | args[1].bound)
        if op in ROUNDINGS:
            return self._narrowed(args[0], ROUNDINGS[op])
        value = self._value(op, *(arg.value for arg in args))
        if self.dtype.kind == "int":
            return Expected(wrapped(value), args[-1].bound)
        bound = self._inherited(op, value, *args)
        if op in _ROUNDINGS:
            bound = bound + self._rounding(op, abs(value) + bound, args[0].value)
        bound = self.xp.where(self.xp.isnan(bound), math.inf, bound)  # Near a pole, nothing is known.
        return Expected(value, self.xp.where(self.xp.isfinite(value), bound, 0.0))

    def _narrowed(self, x: Expected, dtype: DType) -> Expected:
        """Return a value that is rounded to a narrower type on its way. fp8 is clamped, and the others overflow."""
        xp, is_large = self.xp, abs(x.value) + x.bound > dtype.largest
        value = xp.clip(x.value, -dtype.largest, dtype.largest) if dtype.is_fp8 else x.value
        bound = x.bound + dtype.unit_roundoff * (abs(value) + x.bound) + dtype.smallest / 2
        return Expected(value, xp.where(is_large & (not dtype.is_fp8), math.inf, bound))

    def _value(self, op: str, *args: Any) -> Any:
        if op == "mul" and self.dtype.kind == "int":  # In halves, since a whole product can pass 2^53.
            low = args[1] % 2.0**16
            return wrapped(args[0] * ((args[1] - low) / 2.0**16)) * 2.0**16 + args[0] * low
        if op in ("add", "sub", "mul", "neg", "abs", "div"):
            return getattr(operator, "truediv" if op == "div" else op)(*args)
        if op == "sigmoid":
            return 1 / (1 + self.xp.exp(-args[0]))
        if op == "erf" and self.xp is np:
            return np.vectorize(math.erf, otypes=[np.float64])(args[0])
        return getattr(self.xp, {"max": "maximum", "min": "minimum", "rint": "round"}.get(op, op))(*args)

    def _inherited(self, op: str, value: Any, *args: Expected) -> Any:
        """Return how far the arguments' errors can move the value."""
        xp, a, b = self.xp, args[0], args[-1]
        if op in ("neg", "abs", "sin", "cos"):
            return a.bound
        if op in ("add", "sub"):
            return a.bound + b.bound
        if op == "mul":
            return abs(a.value) * b.bound + (abs(b.value) + b.bound) * a.bound
        if op == "div":
            return (a.bound + abs(value) * b.bound) / xp.clip(abs(b.value) - b.bound, 0, None)
        if op in ("max", "min"):  # The argument that loses counts only as far as it could overtake.
            return xp.fmax(*(xp.nan_to_num(x.bound - abs(x.value - value), nan=0.0) for x in args))
        if op == "where":
            either = xp.fmax(*(x.bound + abs(x.value - value) for x in args[1:]))
            return xp.where(a.bound, either, xp.where(a.value, args[1].bound, args[2].bound))
        if op == "erf":
            return a.bound * (2 / math.sqrt(math.pi)) * xp.exp(-(xp.clip(abs(a.value) - a.bound, 0, None) ** 2))
        low = xp.clip(a.value - a.bound, 0, None) if op in ("log", "sqrt") else a.value - a.bound
        return xp.fmax(value - self._value(op, low), self._value(op, a.value + a.bound) - value)  # The rest all rise.

    def _rounding(self, op: str, magnitude: Any, argument: Any) -> Any:
        dtype = self.dtype
        relative: Any = _COMPLEX_PRODUCT_ROUNDINGS if (op, dtype.kind) == ("mul", "complex") else _ROUNDINGS[op]
        if op in ("exp", "sigmoid"):  # The argument is rounded when it is scaled to base two.
            growing = abs(argument) if op == "exp" else self.xp.clip(-argument, 0, None)
            relative = relative + 2 * self.xp.clip(growing, 0, 1000)
        absolute = _ERF_ROUNDINGS[dtype.real.bits] if op == "erf" else 4 * (op in ("log", "sin", "cos"))
        least_normal = 2.0 ** (1 - dtype.exponent_bias)  # Below it, hardware functions give zero.
        return dtype.unit_roundoff * (relative * magnitude + absolute) + least_normal
