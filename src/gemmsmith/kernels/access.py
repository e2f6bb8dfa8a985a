"""A thread's elements of one tile of a tensor in global memory.

Vectors that would cross an edge are masked off whole, so a caller that may meet a ragged edge asks
for `safe_width`. Every load and store outside the main loop goes through here.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from gemmsmith import ir
from gemmsmith.ir import Number, Operand, Pointer, Value
from gemmsmith.kernels.arguments import View
from gemmsmith.problem import DType, Tensor
from gemmsmith.targets import MAX_ACCESS_BYTES, Layout
from gemmsmith.targets.layout import Vectors


def interior_width(tensor: Tensor, layout: Layout) -> int:
    """Return the longest vector for a tile that lies wholly inside the tensor."""
    widest = MAX_ACCESS_BYTES // tensor.dtype.bytes
    allowed = widest if ir.current().target.unaligned_access and not tensor.strided else tensor.aligned_elements
    return math.gcd(layout.run(tensor.fastest), allowed) if tensor.axes else 1


def safe_width(tensor: Tensor, layout: Layout) -> int:
    return math.gcd(interior_width(tensor, layout), tensor.whole_elements)


@dataclass(frozen=True)
class Place:
    """A tile, and one thread in it."""

    corner: dict[str, Operand]
    origin: dict[str, Operand]  # From the corner to the thread's first element.
    limit: dict[str, Operand]  # From the corner to the edge. An axis that is not here has no edge.

    def holds(self, start: dict[str, int], width: int = 1) -> Value:
        """Say whether the vector at `start`, along its last axis, lies inside."""
        tests = [
            ir.as_value(self.limit[axis]) - self.origin[axis] > offset + (width - 1 if index == len(start) else 0)
            for index, (axis, offset) in enumerate(start.items(), 1)
            if axis in self.limit
        ]
        return functools.reduce(operator.and_, tests) if tests else ir.as_value(True)


def numbers_in(value: Value, index: int, dtype: DType) -> Number:
    return tuple(ir.unpack(value, index * dtype.parts + part, dtype.real) for part in range(dtype.parts))


def packed(numbers: Sequence[Number], dtype: DType, noise: Sequence[Value] | None = None) -> Value:
    return ir.pack([part for number in numbers for part in number], dtype.real, noise)


@dataclass(frozen=True)
class TileAccess:
    view: View
    layout: Layout
    place: Place
    width: int
    wide: bool = False  # 64-bit addresses in each lane.
    is_open: Value | bool = True
    cache: ir.Cache = ""
    is_near: ClassVar[bool] = False  # Whether its loads are quick enough to be made just when they are needed.

    @cached_property
    def vectors(self) -> Vectors:
        return self.layout.vectors(self.view.tensor.axes, self.width)

    @property
    def size(self) -> int:
        return self.width * self.view.tensor.dtype.bytes

    @cached_property
    def _first(self) -> Pointer:
        view, place = self.view, self.place
        if self.wide:
            return Pointer(view.at({axis: place.corner[axis] + place.origin[axis] for axis in view.tensor.axes}))
        lane_offset = sum(place.origin[axis] * view.stride(axis, wide=False) for axis in view.tensor.axes)
        return Pointer(ir.window(view.at(place.corner), self.is_open), lane_offset)

    @cached_property
    def _strides(self) -> dict[str, Value]:
        return {axis: self.view.stride(axis, wide=self.wide) for axis in self.view.tensor.axes}

    def pointer(self, vector: int) -> Pointer:
        if self.view.is_split:
            return self._split_pointer(self.vectors.starts[vector])
        start, first, strides = self.vectors.starts[vector], self._first, self._strides
        jump: Operand = 0
        step = 0
        for axis, offset in start.items():
            if self.view.is_unit(axis):
                step = offset * self.view.tensor.dtype.bytes
            elif offset:
                jump = strides[axis] * offset + jump
        mask = self.place.holds(start, self.width)
        if self.wide:
            return Pointer(first.base + jump, mask=mask & self.is_open, immediate=step)
        return Pointer(first.base, first.lane_offset, jump, mask, step)

    def _split_pointer(self, start: dict[str, int]) -> Pointer:
        """Each row and each column is divided into its indices once, since equal expressions are shared."""
        view, place, mask = self.view, self.place, self.place.holds(start, self.width)
        offset = functools.reduce(
            operator.add,
            (
                view.offset(axis, place.corner[axis] + place.origin[axis] + start[axis], wide=self.wide)
                for axis in start
            ),
        )
        if self.wide:
            return Pointer(view.address + offset, mask=mask & self.is_open)
        return Pointer(ir.window(view.address, self.is_open), offset, mask=mask)

    def load(self, vector: int, into: ir.Var | None = None) -> Value:
        return ir.load(self.pointer(vector), self.size, into=into, cache=self.cache)

    def store(self, vector: int, value: Value) -> None:
        ir.store(self.pointer(vector), value, self.size, cache=self.cache)
