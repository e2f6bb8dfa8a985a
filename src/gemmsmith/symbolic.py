"""Running Python on integers that are unknown, along every path, to get arithmetic that another language can do.

    def tiles(m):                                   explored(lambda: tiles(m)) is the term
        return 1 if m <= 64 else -(-m // 128)           where(64 < m, -(-m // 128), 1)

Each `if` that the terms' bounds do not decide is run both ways, and the two results are merged. That doubles the
time, which `arithmetic.where`, `smaller` and `larger` avoid. `formulas` follows one path instead, from known values.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from gemmsmith.errors import Error, Unsupported
from gemmsmith.integer_like import COMMUTATIVE, IntegerLike, unchanged_operand

T = TypeVar("T")
Bounds = tuple[float, float]

MAX_PATHS = 2**14
LIMIT = 2**62  # No term's magnitude is greater, or the arithmetic has overflowed.
_ANYTHING = (-LIMIT, LIMIT)


class Term(IntegerLike):
    """An operation on terms and numbers. A comparison is a term too, and is 0 or 1."""

    __slots__ = ("high", "index", "is_real", "low", "may_overflow", "op", "operands", "terms")

    def __init__(self, terms: "Terms", op: str, operands: tuple[Any, ...], bounds: Bounds, index: int) -> None:
        self.terms, self.op, self.operands, self.index = terms, op, operands, index
        self.is_real: bool = op == "/" or (op not in ("<", "==") and any(map(_is_real, operands)))
        self.may_overflow = not self.is_real and (bounds[0] < -LIMIT or bounds[1] > LIMIT)
        self.low, self.high = (-math.inf, math.inf) if self.is_real else (max(bounds[0], -LIMIT), min(bounds[1], LIMIT))

    def __bool__(self) -> bool:
        if self.low > 0 or self.high < 0:
            return True
        if self.op == "==" and _is(self.operands[1], 0):
            return not self.operands[0]
        return self.terms.decide(self)

    def __index__(self) -> int:
        if (self.low, self.high) != (0, 1):
            raise TypeError("a size that is unknown was used as a count")
        return int(bool(self))

    def __format__(self, _: str) -> str:
        return "unknown"

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self if self.low >= 0 else self.terms.apply("max", self, -self)

    def bit_length(self) -> Any:
        return self.terms.apply("bit_length", abs(self))

    def _operate(self, symbol: str, left: Any, right: Any) -> Any:
        if symbol in ("<<", ">>"):
            power = self.terms.apply("power_of_two", right) if type(right) is Term else 1 << right
            return left * power if symbol == "<<" else left // power
        if symbol in COMMUTATIVE and left is not self:  # Both orders then give the same term.
            left, right = right, left
        return self.terms.apply(symbol, left, right)

    def __eq__(self, other: object) -> Any:
        return self.terms.apply("==", self, other) if isinstance(other, Term | int | float) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return (self == other) == 0

    def __lt__(self, other: Any) -> Any:
        return self.terms.apply("<", self, other)

    def __gt__(self, other: Any) -> Any:
        return self.terms.apply("<", other, self)

    def __le__(self, other: Any) -> Any:
        return (self > other) == 0

    def __ge__(self, other: Any) -> Any:
        return (self < other) == 0

    def __truediv__(self, other: Any) -> Any:
        return self.terms.apply("/", self, other)

    __hash__ = None  # type: ignore[assignment]  # A cache would keep it beyond its path.


def _is(value: object, number: int) -> bool:
    return isinstance(value, int) and value == number


def _is_real(value: object) -> bool:
    return value.is_real if isinstance(value, Term) else isinstance(value, float)


def bounds_of(value: Any) -> Bounds:
    return (value.low, value.high) if isinstance(value, Term) else (value, value)


def _at_corners(function: Callable[[Any, Any], Any], left: Bounds, right: Bounds) -> Bounds:
    values = [function(x, y) for x in left for y in right]
    return min(values), max(values)


def _quotient_bounds(left: Bounds, right: Bounds) -> Bounds:
    return _at_corners(operator.floordiv, left, right) if right[0] > 0 else _ANYTHING


_BOUNDS: dict[str, Callable[..., Bounds]] = {
    "+": lambda x, y: (x[0] + y[0], x[1] + y[1]),
    "-": lambda x, y: (x[0] - y[1], x[1] - y[0]),
    "*": lambda x, y: _at_corners(operator.mul, x, y),
    "/": lambda x, y: _ANYTHING,
    "//": _quotient_bounds,
    "%": lambda x, y: (0, y[1] - 1) if y[0] > 0 else _ANYTHING,
    "min": lambda x, y: _at_corners(min, x, y),
    "max": lambda x, y: _at_corners(max, x, y),
    "<": lambda x, y: (int(x[1] < y[0]), int(x[0] < y[1])),
    "==": lambda x, y: (0, int(x[0] <= y[1] and y[0] <= x[1])),
    "bit_length": lambda x: (0, int(x[1]).bit_length()),
    "power_of_two": lambda x: (1 << max(0, x[0]), 1 << min(63, x[1])),
    "where": lambda _, x, y: (min(x[0], y[0]), max(x[1], y[1])),
}


def _unchanged(op: str, left: Any, right: Any) -> Any:
    """Give the operand that is the result, if one is."""
    if op in ("min", "max"):
        for lower, upper in ((left, right), (right, left)):
            if bounds_of(lower)[1] <= bounds_of(upper)[0]:
                return lower if op == "min" else upper
    return unchanged_operand(op, left, right)


class Terms:
    """Equal operations give the same term, so paths that agree on a value merge with no `where`."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Any] = {}
        self._decided: dict[int, bool] = {}
        self._asked: list[Term] = []
        self._paths = 0

    def unknown(self, name: str, low: int, high: int) -> Any:
        """The caller must have checked that it lies within the bounds."""
        return self._known.setdefault((name,), Term(self, "unknown", (name,), (low, high), len(self._known)))

    def apply(self, op: str, *operands: Any) -> Any:
        key = (op, *((each.index,) if type(each) is Term else each for each in operands))
        if key not in self._known:
            self._known[key] = self._new(op, operands)
        return self._known[key]

    def _new(self, op: str, operands: tuple[Any, ...]) -> Any:
        if len(operands) == 2 and (same := _unchanged(op, *operands)) is not None:
            return same
        is_real = op not in ("<", "==") and any(map(_is_real, operands))
        low, high = _ANYTHING if is_real else _BOUNDS[op](*map(bounds_of, operands))
        return low if low == high else Term(self, op, operands, (low, high), len(self._known))

    def decide(self, condition: Term) -> bool:
        """Give the outcome on the path that is being run. A new condition is first taken to hold."""
        if condition.index not in self._decided:
            self._decided[condition.index] = True
            self._asked.append(condition)
        return self._decided[condition.index]

    def explored(self, run: Callable[[], T]) -> tuple[Any, T | None]:
        """Give the condition on which `run` raises no error of ours, and what it then returns."""
        self._paths = 0
        return self._explored(run, {})

    def _explored(self, run: Callable[[], T], decided: dict[int, bool]) -> tuple[Any, T | None]:
        if (paths := self._paths + 1) > MAX_PATHS:
            raise Unsupported(f"its launches depend on the sizes in more than {MAX_PATHS} ways")
        self._paths, self._decided, self._asked = paths, dict(decided), []
        found: tuple[Any, T | None]
        try:
            found = 1, run()
        except Error:
            found = 0, None
        asked = self._asked
        for depth in reversed(range(len(asked))):
            earlier = {condition.index: True for condition in asked[:depth]}
            other = self._explored(run, {**decided, **earlier, asked[depth].index: False})
            found = merged(asked[depth], found[0], other[0]), merged(asked[depth], found[1], other[1])
        return found


def merged(condition: Term, first: Any, second: Any) -> Any:
    """Give `first` where the condition is not zero, and `second` elsewhere. None is for a value that nothing reads."""
    if first is None or second is None or first is second:
        return second if first is None else first
    if type(first) is Term or type(second) is Term:
        return condition.terms.apply("where", condition, first, second)
    if isinstance(first, int | float):
        return first if first == second else condition.terms.apply("where", condition, first, second)
    if isinstance(first, dict):
        return {key: merged(condition, first.get(key), second.get(key)) for key in first | second}
    if isinstance(first, tuple) and len(first) == len(second):
        return tuple(merged(condition, *pair) for pair in zip(first, second, strict=True))
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        return dataclasses.replace(first, **merged(condition, vars(first), vars(second)))
    if isinstance(first, str) and first == second:
        return first
    raise Unsupported("the form of its launches depends on the sizes")


def in_order(values: Iterable[Any]) -> Iterator[Term]:
    """Give the terms that these need, each after its operands."""
    found, pending = {}, [value for value in values if type(value) is Term]
    while pending:
        if (term := pending.pop()).index not in found:
            found[term.index] = term
            pending += [each for each in term.operands if type(each) is Term]
    return (found[index] for index in sorted(found))
