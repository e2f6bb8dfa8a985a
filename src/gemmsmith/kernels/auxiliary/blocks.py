"""Dealing a matrix among the work-groups of an auxiliary kernel."""

import math
from dataclasses import dataclass

from gemmsmith import ir
from gemmsmith.arithmetic import ceil_div
from gemmsmith.ir import Operand
from gemmsmith.kernels.access import Place
from gemmsmith.targets import Layout


@dataclass(frozen=True)
class Blocks:
    """Work-groups that each cover one `layout` of a larger rectangle, counted along `axes[1]` first."""

    layout: Layout
    axes: str

    def count(self, axis: str, size: Operand) -> Operand:
        return (size + (self.layout.extent(axis) - 1)) // self.layout.extent(axis)

    def place(self, number: ir.Value, sizes: dict[str, Operand]) -> tuple[ir.Value, Place]:
        """Return which rectangle work-group `number` is in, and where."""
        slow, fast = self.axes
        across, down = self.count(fast, sizes[fast]), self.count(slow, sizes[slow])
        row = number // across
        corner: dict[str, Operand] = {
            slow: row % down * self.layout.extent(slow),
            fast: number % across * self.layout.extent(fast),
        }
        origin = {axis: self.layout.origin(axis, ir.thread_id()) for axis in self.axes}
        return row // down, Place(corner, origin, {axis: sizes[axis] - corner[axis] for axis in self.axes})

    def groups(self, sizes: dict[str, int]) -> int:
        return math.prod(ceil_div(sizes[axis], self.layout.extent(axis)) for axis in self.axes)
