"""Which element of a matrix each register of each thread holds.

A register or thread number splits into digits, fastest first, and each digit moves along one axis by
a fixed step. This is the accumulator of a 16 x 8 `mma.sync`:

    Layout(
        register=(Digit("n", 2), Digit("m", 2, step=8)),
        thread=(Digit("n", 4, step=2), Digit("m", 8)),
    )

Thread 5 is digits (1, 1), so it starts at m = 1, n = 2; its register 3 adds n = 1 and m = 8. A digit
with no axis marks threads that hold copies. Sizes need not be powers of two.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Digit:
    axis: str
    size: int
    step: int = 1


Digits = tuple[Digit, ...]


def count(digits: Sequence[Digit]) -> int:
    return math.prod(digit.size for digit in digits)


def coordinate(digits: Sequence[Digit], index: Any, axis: str) -> Any:
    """The position along `axis` for an index below `count(digits)`: an int, an array or an IR value."""
    position, below, total = 0, 1, count(digits)
    for digit in digits:
        if digit.axis == axis and digit.size > 1:
            value = index // below
            position = position + (value if below * digit.size == total else value % digit.size) * digit.step
        below *= digit.size
    return position


def divide(digits: Sequence[Digit], size: int) -> tuple[Digits, Digits] | None:
    """Return the digits that count up to `size`, and the rest; None if the cut would fall unevenly within one."""
    low, high = list[Digit](), [digit for digit in digits if digit.size > 1]
    while size > 1:
        taken = math.gcd(high[0].size, size) if high else 0
        if not high or taken not in (high[0].size, size):
            return None
        digit = high.pop(0)
        low.append(replace(digit, size=taken))
        if taken < digit.size:
            high.insert(0, Digit(digit.axis, digit.size // taken, digit.step * taken))
        size //= taken
    return tuple(low), tuple(high)


class Vectors(NamedTuple):
    """A thread's elements, grouped into runs of neighbours in memory order."""

    width: int
    starts: list[dict[str, int]]  # Where each vector begins, relative to the thread's origin.
    members: list[list[int]]  # For each vector, a register that holds each of its elements.
    place: list[tuple[int, int]]  # For each register, its vector and its position in it.


@dataclass(frozen=True)
class Layout:
    register: Digits = ()
    thread: Digits = ()

    @property
    def registers(self) -> int:
        return count(self.register)

    @property
    def threads(self) -> int:
        return count(self.thread)

    def extent(self, axis: str) -> int:
        return 1 + sum((d.size - 1) * d.step for d in (*self.register, *self.thread) if d.axis == axis)

    @cached_property
    def _offsets(self) -> dict[str, list[int]]:
        return {}

    def offsets(self, axis: str) -> list[int]:
        """Return, for each register, how far along `axis` it lies from the thread's origin."""
        if axis not in self._offsets:
            offsets = [0]
            for digit in self.register:
                step = digit.step if digit.axis == axis else 0
                offsets = [offset + index * step for index in range(digit.size) for offset in offsets]
            self._offsets[axis] = offsets
        return self._offsets[axis]

    def origin(self, axis: str, thread: Any) -> Any:
        """Return where a thread's first register lies along `axis`."""
        return coordinate(self.thread, thread, axis)

    def run(self, axis: str) -> int:
        """Return the longest vector along `axis`, a power of two, that one thread holds."""
        length = 1
        for digit in sorted(self.register, key=lambda digit: digit.step):
            if digit.axis == axis and digit.step == length:
                length *= digit.size
        return length & -length

    def vectors(self, axes: str, width: int) -> Vectors:
        """Group the registers into vectors along the last of `axes`. Other axes are ignored."""
        points = list(zip(*map(self.offsets, axes), strict=True)) if axes else [()] * self.registers
        holder = {point: register for register, point in enumerate(points)}
        ordered = sorted(holder)
        rank = {point: divmod(index, width) for index, point in enumerate(ordered)}
        groups = [ordered[start : start + width] for start in range(0, len(ordered), width)]
        return Vectors(
            width,
            [dict(zip(axes, group[0], strict=True)) for group in groups],
            [[holder[point] for point in group] for group in groups],
            [rank[point] for point in points],
        )

    def renamed(self, axes: Mapping[str, str]) -> "Layout":
        return self._each(lambda digit: replace(digit, axis=axes.get(digit.axis, digit.axis)))

    def stretched(self, axis: str, factor: int, *, from_step: int = 1) -> "Layout":
        """Multiply the steps along `axis`, to leave room for a new digit of size `factor` at `from_step`."""
        return self._each(lambda d: replace(d, step=d.step * factor) if d.axis == axis and d.step >= from_step else d)

    def _each(self, change: Callable[[Digit], Digit]) -> "Layout":
        return Layout(tuple(map(change, self.register)), tuple(map(change, self.thread)))
