"""An array of any library, reduced to the memory that it spans."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np

from gemmsmith.errors import InvalidInput
from gemmsmith.problem import DType
from gemmsmith.problem.dtypes import Array

HOST = "cpu"
_OVERLAP_EFFORT = 100_000  # Candidates that NumPy's exact test may try: a few milliseconds.


@dataclass(frozen=True, kw_only=True)
class Span:
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.
    address: int
    place: str  # HOST, or a device such as "cuda:0".
    is_writable: bool = True
    is_conjugate: bool = False  # The library reads these bytes as their complex conjugate.

    @staticmethod
    def dense(dtype: DType, shape: tuple[int, ...], place: str) -> "Span":
        """Return a row-major array that is yet to be allocated."""
        strides = tuple(
            math.prod(max(size, 1) for size in shape[axis + 1 :]) * dtype.bytes for axis in range(len(shape))
        )
        return Span(dtype=dtype, shape=shape, strides=strides, address=0, place=place)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def reach(self) -> tuple[int, int]:
        """Its first byte and the one past its last, counted from `address`."""
        ends = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends) + self.dtype.bytes

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, with 0 for those that are never used."""
        return tuple(stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))

    def with_axis(self, position: int) -> "Span":
        """Return the span with an axis of length one before the last `position` axes."""
        at = max(0, len(self.shape) - position)
        shape, strides = self.shape, self.strides
        return replace(self, shape=(*shape[:at], 1, *shape[at:]), strides=(*strides[:at], 0, *strides[at:]))

    def at(self, address: int) -> Array:
        """Return a NumPy view of this layout at `address`. Only host memory may be read through it."""
        if not self.size:
            return np.empty(self.shape, self.dtype.numpy)
        layout = {"shape": self.shape, "strides": self.strides, "typestr": f"|V{self.dtype.bytes}"}
        memory = SimpleNamespace(__array_interface__={**layout, "data": (address, False), "version": 3})
        return np.asarray(memory).view(self.dtype.numpy)


def check_writable(name: str, span: Span) -> None:
    if not span.is_writable:
        raise InvalidInput(f"{name} is read-only; pass an array that may be written")
    if span.size and _overlaps_itself(span):
        raise InvalidInput(f"elements of {name} share memory (it is broadcast or overlaps itself); pass a plain array")


def _overlaps_itself(span: Span) -> bool:
    if span.steps == Span.dense(span.dtype, span.shape, span.place).steps:
        return False
    view = span.at(2**48)
    for axis in range(view.ndim):  # Two elements that collide first differ along some axis; shift one of them to 0.
        rest = view[(0,) * axis]
        if _share(rest[:1], rest[1:]):
            return True
    return False


def _share(first: Array, second: Array) -> bool:
    try:
        return np.shares_memory(first, second, max_work=_OVERLAP_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def check_apart(output: str, other: str, spans: Mapping[str, Span], addresses: tuple[int, int]) -> None:
    """Interleaved arrays are apart, and C may be the very same matrix as the result."""
    first, second = spans[output], spans[other]
    same = (first.dtype.bytes, first.shape, first.steps) == (second.dtype.bytes, second.shape, second.steps)
    if (output, other) == ("out", "c") and same and addresses[0] == addresses[1]:
        return
    check_separate(output, first.at(addresses[0]), other, second.at(addresses[1]))


def check_separate(output: str, first: Array, other: str, second: Array) -> None:
    if _share(first, second):
        raise InvalidInput(
            f"{output} overlaps {other}; give it memory of its own (only c may be the same array as out)"
        )
