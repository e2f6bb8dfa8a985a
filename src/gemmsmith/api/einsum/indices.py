"""Matching subscripts with arrays: the size of every index, and how far it moves in each array.

Diagonals, broadcasts, mirrors and windows all end as strides. In "ii", i moves by the sum of both axes' strides;
in "(2*h + r)", h moves by twice the stride of that axis. Only an axis that can be read outside its length needs
more, a `Window`.
"""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from gemmsmith.api.arrays.spans import Span
from gemmsmith.api.einsum.subscripts import Subscript, Subscripts, refusal
from gemmsmith.errors import InvalidInput


@dataclass(frozen=True)
class Window:
    """An axis of a or b that is read at start + the sum of step * index."""

    side: Literal["a", "b"]
    steps: dict[str, int]
    start: int
    length: int
    meets_array: bool
    is_alone: bool  # None of its indices moves along another axis of the array.


class Indexing:
    """An index is a letter, or for the axes of an ellipsis "axis -1 of '...'" and so on."""

    def __init__(self, subscripts: Subscripts, spans: Mapping[str, Span], sizes: object) -> None:
        self.text, self.sizes = subscripts.text, dict[str, int]()
        self._axes = {side: self._spelt_out(side, getattr(subscripts, side), spans[side].shape) for side in "ab"}
        for side in "ab":
            self._take_sizes(side, spans[side].shape)
        self.result = self._result(subscripts.result)
        self._take_given_sizes({} if sizes is None else sizes)
        if "out" in spans and len(spans["out"].shape) == len(self.result):
            self.sizes = dict(zip(self.result, spans["out"].shape, strict=True)) | self.sizes
        for axis in self._axes["a"] + self._axes["b"]:
            for index in (index for index in axis.steps if index not in self.sizes):
                remedy = f"pass sizes={{{index!r}: ...}}"
                raise refusal(self.text, axis.position, f"no array gives the size of {index!r}; {remedy}")

    def _spelt_out(self, side: str, axes: list[Subscript], shape: tuple[int, ...]) -> list[Subscript]:
        """A subscript for each axis."""
        named = [axis for axis in axes if not axis.is_ellipsis]
        spare = len(shape) - len(named)
        if spare < 0 or (spare and len(named) == len(axes)):
            start = 0 if side == "a" else self.text.index(",") + 1
            position = named[spare].position if spare < 0 else axes[0].position if axes else start
            reason = f"{side} has shape {shape} but {len(named)} subscripts; give one for each axis, or use '...'"
            raise refusal(self.text, position, reason)
        return [each for axis in axes for each in (_ellipsis(axis.position, spare) if axis.is_ellipsis else [axis])]

    def _take_sizes(self, side: str, shape: tuple[int, ...]) -> None:
        own: dict[str, int] = {}
        for axis, size in zip(self._axes[side], shape, strict=True):
            if axis.is_sum:
                continue
            index, known = axis.index, self.sizes.get(axis.index, 1)
            if own.setdefault(index, size) != size:
                reason = f"{index} has sizes {own[index]} and {size} in {side}; a diagonal needs them equal"
                raise refusal(self.text, axis.position, reason)
            if size != known and 1 not in (size, known):
                reason = f"{index} has size {known} in a but {size} in b; make them equal, or one of them 1"
                raise refusal(self.text, axis.position, reason)
            self.sizes[index] = known if size == 1 else size

    def _result(self, axes: list[Subscript]) -> list[str]:
        unnamed = _ellipsis(0, sum(len(index) > 1 for index in self.sizes))
        if unnamed and not any(axis.is_ellipsis for axis in axes):
            reason = "the result leaves out the axes of '...'; add '...' to it, or give them letters to sum them"
            raise refusal(self.text, self.text.index("->") + 2, reason)
        return [each.index for axis in axes for each in (unnamed if axis.is_ellipsis else [axis])]

    def _take_given_sizes(self, sizes: object) -> None:
        if not isinstance(sizes, Mapping):
            raise InvalidInput(f"sizes must be a mapping such as {{'h': 28}}, not a {type(sizes).__name__}")
        for index, size in sizes.items():
            if not any(index in axis.steps for axis in self._axes["a"] + self._axes["b"]):
                raise InvalidInput(f"sizes names {index!r:.20}, which is no index of {self.text!r}; drop it")
            if not isinstance(size, numbers.Integral) or int(size) < 0:
                raise InvalidInput(f"sizes gives {index} as {size!r:.40}; give a whole number, 0 or more")
            if self.sizes.setdefault(index, int(size)) != size:
                raise InvalidInput(f"sizes gives {index} as {size}, but the arrays have {self.sizes[index]}; drop it")

    @property
    def result_shape(self) -> tuple[int, ...]:
        return tuple(self.sizes[index] for index in self.result)

    def operand_steps(self, side: str, span: Span) -> tuple[dict[str, int], int]:
        """Bytes for each index, and from the array's address to where all indices are 0."""
        steps, start = dict.fromkeys(self.sizes, 0), 0
        for axis, stride in zip(self._axes[side], span.steps, strict=True):
            start += axis.start * stride
            for index, step in axis.steps.items():
                steps[index] += step * stride
        return steps, start

    def result_steps(self, span: Span) -> dict[str, int]:
        """For an array that broadcasts against the result."""
        return dict.fromkeys(self.sizes, 0) | dict(zip(self.result[::-1], span.steps[::-1], strict=False))

    def windows(self, side: str, span: Span, *, with_overlaps: bool = False) -> list[Window]:
        """The axes that some element is read outside of, and if asked those that are read more than once."""
        found, axes = [], self._axes[side]
        for axis, length in zip(axes, span.shape, strict=True):
            ends = [step * (self.sizes[index] - 1) for index, step in axis.steps.items()]
            low, high = (axis.start + sum(bound(end, 0) for end in ends) for bound in (min, max))
            if axis.is_sum and (low < 0 or high >= length or (with_overlaps and self._overlaps(axis))):
                is_alone = not any(axis.steps.keys() & other.steps for other in axes if other is not axis)
                meets_array = high >= 0 and low < length
                found.append(Window("a" if side == "a" else "b", axis.steps, axis.start, length, meets_array, is_alone))
        return found

    def _overlaps(self, axis: Subscript) -> bool:
        positions = 1 + sum(abs(step) * (self.sizes[index] - 1) for index, step in axis.steps.items())
        return positions < math.prod(self.sizes[index] for index in axis.steps)

    def slides_along_rows(self, side: str, span: Span) -> bool:
        """Whether an operand's contiguous axis is read more than once, as that of a channels-first image is."""
        steps = zip(self._axes[side], span.steps, strict=True)
        return any(axis.is_sum and step == span.dtype.bytes and self._overlaps(axis) for axis, step in steps)


def _ellipsis(position: int, count: int) -> list[Subscript]:
    return [Subscript(position, {f"axis {place} of '...'": 1}) for place in range(-count, 0)]
