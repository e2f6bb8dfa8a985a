"""An operand of a contraction that is no matrix, such as a convolution's image. The producer's threads gather it.

As for gathered rows, eight neighbouring lanes copy one line of 128 bytes. An element's offset is a part for its row
plus a part for its depth, and so is its place in each padding. The first parts are worked out once for a tile.
"""

from itertools import product
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.ir import Pointer, Value
from gemmsmith.kernels.scheduler.work import WorkItem
from gemmsmith.kernels.specialized.ring import StageRing
from gemmsmith.kernels.specialized.row_copies import UNITS, ThreadCopies
from gemmsmith.solution.operands.plan import AXIS_OF
from gemmsmith.solution.specialized.boxes import LINE_BYTES
from gemmsmith.targets import MAX_ACCESS_BYTES


class _Part(NamedTuple):
    """What one position along one axis adds."""

    offset: Value
    paddings: list[Value]


class WindowCopies(ThreadCopies):
    def __init__(self, ring: StageRing, side: str, item: WorkItem) -> None:
        super().__init__(ring, side, item)
        assert self.view.indices
        self.indices, self.axis = self.view.indices, AXIS_OF[side]
        slow, fast = self.boxes.axes
        length = self.boxes.line_length
        self.origin = {slow: self.line, fast: self.unit * (length // UNITS)}
        self.steps = {slow: self.first_lines, fast: range(0, self.boxes.columns * length, length)}
        batch, last = self.indices.padding_parts("batch", item.product.index), item.product.size(self.axis) - 1
        last = last if self.axis == slow else last - (length // UNITS - 1)
        self.rows = {}
        for step in self.steps[self.axis]:  # Nothing is stored for rows past the edge, so they repeat the last one.
            row = self._part(self.axis, ir.minimum(self.origin[self.axis] + item.corner[self.axis] + step, last))
            starts = self.indices.padding_starts()
            paddings = [start + own + shared for start, own, shared in zip(starts, row.paddings, batch, strict=True)]
            self.rows[step] = _Part(row.offset + self.indices.below, paddings)
        self.base = self.view.address - ir.widen(self.indices.below)

    def _part(self, axis: str, position: Value) -> _Part:
        return _Part(self.view.offset(axis, position, wide=False), self.indices.padding_parts(axis, position))

    def start(self, chunk: Value, stage: Value) -> None:
        """Start this thread's copies, and arrive once they land. Paddings and the end of K arrive as zeros."""
        ring, boxes, (slow, fast) = self.ring, self.boxes, self.boxes.axes
        first = self.item.chunk_number(chunk) * ring.g.solution.tile_k + self.origin["k"]
        depths = {step: self._part("k", first + step) for step in self.steps["k"]}
        place = self._place(stage)
        for line, column in product(self.steps[slow], self.steps[fast]):
            steps = {slow: line, fast: column}
            row, depth = self.rows[steps[self.axis]], depths[steps["k"]]
            is_inside = self.indices.holds([x + y for x, y in zip(row.paddings, depth.paddings, strict=True)])
            is_inside = is_inside & (first + steps["k"] < self.item.product.size("k"))
            source = Pointer(ir.window(self.base), row.offset + depth.offset, mask=is_inside)
            target = place + (line * LINE_BYTES + column // boxes.line_length * boxes.box_bytes)
            with ir.when(self._takes_part(line)):
                ir.copy_to_shared(source, ring.buffer, target, MAX_ACCESS_BYTES)
        ring.full(stage).arrive_after_copies()
