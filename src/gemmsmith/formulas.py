"""Turning Python that works out numbers from sizes into straight-line arithmetic.

The code runs once on `Size`s, which act as integers and note what is done with them. Each comparison becomes a guard:

    def tiles(m):                                   def formula(v0):
        return 1 if m <= 64 else -(-m // 128)           if v0 <= 64: return None
                                                        v1 = -v0; v2 = v1 // 128; v3 = -v2
                                                        return v3

So wherever a formula gives a result, the code would have taken the same path and given the same. Any other use of a
size, such as hashing it or handing it to NumPy, *pins* it: the guard is then that it has this very value.
"""

import dataclasses
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from gemmsmith.errors import Error
from gemmsmith.integer_like import IntegerLike, unchanged_operand

T = TypeVar("T")
Formula = Callable[..., Any]  # It takes the numbers, and gives None if a guard fails.

_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod,
    "<<": operator.lshift, ">>": operator.rshift, "&": operator.and_, "|": operator.or_,
}  # fmt: skip


class _Step(NamedTuple):
    name: str  # Of the value that it defines. A guard has none.
    text: str
    operands: tuple[str, ...]


class Trace:
    """The steps of one run. Pass `sizes` to the code in place of `values`."""

    def __init__(self, values: Sequence[int]) -> None:
        self.sizes: list[Any] = [Size(self, f"v{index}", value) for index, value in enumerate(values)]
        self._steps: list[_Step] = []
        self._known: dict[str, Any] = {}  # By text, so that nothing is worked out or checked twice.
        self.is_closed = False

    def _spelled(self, form: str, operands: Sequence[Any]) -> tuple[str, tuple[str, ...]]:
        if self.is_closed:
            raise RuntimeError("a size outlived its trace, in a closure or a cache that no formula can rebuild")
        words = (each.name if type(each) is Size else f"({each})" for each in operands)
        return form.format(*words), tuple(each.name for each in operands if type(each) is Size)

    def derive(self, form: str, value: int, *operands: Any) -> "Size":
        text, names = self._spelled(form, operands)
        if text not in self._known:
            self._known[text] = Size(self, f"t{len(self._steps)}", value)
            self._steps.append(_Step(self._known[text].name, text, names))
        size: Size = self._known[text]
        return size

    def guard(self, form: str, is_true: bool, *operands: Any) -> None:
        """Note that the comparison came out as `is_true`."""
        text, names = self._spelled(form, operands)
        if text not in self._known:
            self._known[text] = is_true
            self._steps.append(_Step("", f"not {text}" if is_true else text, names))

    def formula(self, result: object) -> Formula:
        """Compile a function that builds `result`, which may hold sizes in its containers and dataclasses."""
        self.is_closed = True
        builder = _Builder()
        returned = builder.expression(result)
        needed, lines = builder.names, []
        for name, text, operands in reversed(self._steps):
            if not name or name in needed:
                needed.update(operands)
                lines.append(f"{name} = {text}" if name else f"if {text}: return None")
        head = f"def formula({', '.join(size.name for size in self.sizes)}):"
        source = "\n ".join([head, *reversed(lines), f"return {returned}"])
        exec(source, builder.constants)  # Only integers and our own names are spelled in it.
        formula: Formula = builder.constants["formula"]
        return formula


def _rebuilt(kind: type, fields: dict[str, Any]) -> object:
    """Make a dataclass without its constructor. The guards stand for whatever that checks."""
    made: object = object.__new__(kind)
    made.__dict__.update(fields)
    return made


class _Builder:
    """A writer of the expression for a structure. Parts that hold no size are shared, not rebuilt."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.constants: dict[str, Any] = {"rebuilt": _rebuilt}
        self._written: dict[int, str | None] = {}

    def expression(self, value: object) -> str:
        return self.varying(value) or (repr(value) if type(value) is int else self._constant(value))

    def _constant(self, value: object) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def varying(self, value: Any) -> str | None:
        if type(value) is Size:
            self.names.add(value.name)
            return str(value.value if value.is_pinned else value.name)
        if id(value) not in self._written:
            self._written[id(value)] = self._container(value)
        return self._written[id(value)]

    def _container(self, value: Any) -> str | None:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            inside = self._container(fields)
            return inside and f"rebuilt({self._constant(type(value))}, {inside})"
        items = list(value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ())
        if not any(map(self.varying, items)):
            return None
        if isinstance(value, dict):
            return "{" + "".join(f"{self._constant(key)}: {self.expression(value[key])}, " for key in value) + "}"
        listed = "".join(f"{self.expression(item)}, " for item in items)
        if type(value) in (tuple, list):
            return f"({listed})" if type(value) is tuple else f"[{listed}]"
        return f"{self._constant(type(value))}({listed})"  # A named tuple.


def varies(value: object) -> bool:
    """Say whether there is a size in it, which a formula must rebuild."""
    return _Builder().varying(value) is not None


def _operand(value: Any, trace: Trace) -> Any:
    """Give a size that may vary, a plain integer, or NotImplemented."""
    if type(value) is Size:
        return value if value.trace is trace and not value.is_pinned else int(value)
    return int(value) if isinstance(value, numbers.Integral) else NotImplemented


def _comparison(function: Callable[[Any, Any], bool], symbol: str) -> Callable[..., Any]:
    form = f"{{}} {symbol} {{}}"

    def compare(self: "Size", other: Any) -> Any:
        own, theirs = _operand(self, self.trace), _operand(other, self.trace)
        if theirs is NotImplemented:
            if not isinstance(other, float):
                return function(int(self), other) if isinstance(other, numbers.Number) else NotImplemented
            return function(self.value if abs(other) == float("inf") else int(self), other)
        outcome = function(self.value, _value(theirs))
        if own is not theirs and Size in (type(own), type(theirs)):
            self.trace.guard(form, outcome, own, theirs)
            if symbol == "==" and outcome and int in (type(own), type(theirs)):
                (own if type(own) is Size else theirs).is_pinned = True
        return outcome

    return compare


def _value(operand: Any) -> int:
    value: int = operand.value if type(operand) is Size else operand
    return value


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(int(self), *others)


class Size(IntegerLike):
    """An integer whose uses are noted. It is no subclass of `int`, which C code could read without asking."""

    __slots__ = ("is_pinned", "name", "trace", "value")

    def __init__(self, trace: Trace, name: str, value: int) -> None:
        self.trace, self.name, self.value, self.is_pinned = trace, name, value, False

    def __index__(self) -> int:
        if not self.is_pinned:
            self.trace.guard("{} == {}", True, self, self.value)
            self.is_pinned = True
        return self.value

    def _unary(self, form: str, value: int) -> Any:
        return value if self.is_pinned else self.trace.derive(form, value, self)

    def __neg__(self) -> Any:
        return self._unary("-{}", -self.value)

    def __abs__(self) -> Any:
        return self._unary("abs({})", abs(self.value))

    def bit_length(self) -> Any:
        return self._unary("{}.bit_length()", self.value.bit_length())

    def _operate(self, symbol: str, left: Any, right: Any) -> Any:
        function = _FUNCTIONS[symbol]
        operands = [_operand(each, self.trace) for each in (left, right)]
        if any(each is NotImplemented for each in operands) or Size not in map(type, operands):
            return function(*(int(each) if type(each) is Size else each for each in (left, right)))
        if (same := unchanged_operand(symbol, *operands)) is not None:
            return same
        return self.trace.derive(f"{{}} {symbol} {{}}", function(*map(_value, operands)), *operands)

    def __and__(self, other: Any) -> Any:
        return self._operate("&", self, other)

    def __or__(self, other: Any) -> Any:
        return self._operate("|", self, other)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(int(self), dtype)

    def __bool__(self) -> bool:
        return self != 0

    __rand__, __ror__ = __and__, __or__
    __eq__ = _comparison(operator.eq, "==")
    __lt__, __le__ = _comparison(operator.lt, "<"), _comparison(operator.le, "<=")
    __gt__, __ge__ = _comparison(operator.gt, ">"), _comparison(operator.ge, ">=")
    __hash__, __float__, __repr__, __format__ = map(_pinning, (hash, float, repr, format))
    __truediv__, __pow__ = _pinning(operator.truediv), _pinning(operator.pow)
    __rtruediv__ = _pinning(lambda own, other: other / own)


numbers.Integral.register(Size)


class Formulas(Generic[T]):
    """The formulas for the paths that one piece of code has taken, each with whatever else is fixed along that path."""

    def __init__(self, limit: int) -> None:
        self._limit, self._attempts = limit, 0
        self._known: tuple[tuple[Formula, T], ...] = ()

    @property
    def can_learn(self) -> bool:
        return self._attempts < self._limit

    def apply(self, values: Sequence[int]) -> tuple[Any, T] | None:
        for formula, fixed in self._known:
            if (result := formula(*values)) is not None:
                return result, fixed
        return None

    def learn(self, values: Sequence[int], expected: object, run: Callable[[Trace], tuple[object, T]]) -> None:
        """Add a formula for what `run` gives. On plain integers the same code gave `expected`.

        Code that takes a size for an `int` in some way that it cannot follow gets no formula, and stays as slow as it
        was. So does code that pins what varies, once it has used up the limit.
        """
        if not self.can_learn:
            return
        self._attempts += 1
        try:
            result, fixed = run(trace := Trace(values))
        except (Error, TypeError, AttributeError, ValueError):
            return
        if (formula := trace.formula(result))(*values) == expected:
            self._known = (*self._known, (formula, fixed))
