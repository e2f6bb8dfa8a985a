"""Gathered rows, which the copy engine cannot fetch. The producer's threads copy them to where it would have put them.

Eight neighbouring lanes copy one line of 128 bytes, so 128 threads take 16 rows at a time. Rows along M are looked up
once for a tile. Rows along K are looked up a chunk ahead, so that no copy waits for its address.
"""

from gemmsmith import ir
from gemmsmith.ir import Pointer, Value
from gemmsmith.kernels.operands.rows import named_row
from gemmsmith.kernels.scheduler.work import WorkItem
from gemmsmith.kernels.specialized.ring import StageRing
from gemmsmith.solution.operands.plan import AXIS_OF
from gemmsmith.solution.specialized.boxes import LINE_BYTES
from gemmsmith.targets import MAX_ACCESS_BYTES

UNITS = LINE_BYTES // MAX_ACCESS_BYTES  # In a line. The swizzle has as many lines in its period.


class ThreadCopies:
    """One work item's copies, for one of the producer's threads. It takes one unit of one line in each pass."""

    def __init__(self, ring: StageRing, side: str, item: WorkItem) -> None:
        g = ring.g
        self.ring, self.side, self.item, self.boxes = ring, side, item, g.boxes(side)
        self.view = item.product.view(side)
        threads = len(g.producer_waves) * g.target.lanes
        self.line, self.unit = ir.thread_id() % threads // UNITS, ir.thread_id() % UNITS
        self.first_lines = range(0, self.boxes.lines, threads // UNITS)  # Of each pass.

    def _place(self, stage: Value) -> Value:
        """Return where this thread's unit of the first pass belongs."""
        swizzled = self.line * LINE_BYTES + (self.unit ^ (self.line % UNITS)) * MAX_ACCESS_BYTES
        return self.ring.offset(stage, self.side) + swizzled

    def _takes_part(self, first_line: int) -> Value | bool:
        """Say whether this thread has a line in that pass. The last one may reach past the box."""
        lines_left = self.boxes.lines - first_line
        return self.first_lines.step <= lines_left or self.line < lines_left


class RowCopies(ThreadCopies):
    def __init__(self, ring: StageRing, side: str, item: WorkItem) -> None:
        super().__init__(ring, side, item)
        assert self.view.rows
        self.index, self.wide = self.view.rows, self.view.tensor.far
        self.is_along_k = self.boxes.axes[0] == "k"
        self.entries = [ir.variable(ir.I32, uniform=False) for _ in self.first_lines] if self.is_along_k else []
        if self.is_along_k:
            self._look_up(ir.constant(0))
        else:
            first = self.line + item.corner[AXIS_OF[side]]
            self.offsets = [self._offset(self.index.entry(first + further)) for further in self.first_lines]

    def _corner(self, chunk: Value) -> dict[str, Value]:
        axis, depth = AXIS_OF[self.side], self.item.chunk_number(chunk) * self.ring.g.solution.tile_k
        return {axis: ir.as_value(self.item.corner[axis]), "k": depth}

    def _look_up(self, chunk: Value) -> None:
        for entry, further in zip(self.entries, self.first_lines, strict=True):
            self.index.entry(self._corner(chunk)["k"] + self.line + further, into=entry)

    def _offset(self, entry: Value) -> Value:
        """Return the bytes from the start of the tensor to this thread's unit of a row's first line."""
        row, within = named_row(entry), self.unit * MAX_ACCESS_BYTES
        stride = self.view.stride(self.boxes.axes[0], wide=self.wide)
        return ir.widen(row) * stride + ir.widen(within) if self.wide else row * stride + within

    def start(self, chunk: Value, stage: Value) -> None:
        """Start this thread's copies, and arrive once they land. What lies past an edge arrives as zeros."""
        ring, boxes, (slow, fast), corner = self.ring, self.boxes, self.boxes.axes, self._corner(chunk)
        offsets = [self._offset(entry) for entry in self.entries] if self.is_along_k else self.offsets
        if self.is_along_k:
            self._look_up(chunk + 1)
        size = self.item.product.size
        rows_left = size(slow) - corner[slow] - self.line
        length_left = size(fast) - corner[fast] - self.unit * (boxes.line_length // UNITS)
        base = self.view.address + self.view.offset(fast, corner[fast])
        place = self._place(stage)
        for offset, further in zip(offsets, self.first_lines, strict=True):
            row = Pointer(base + offset) if self.wide else Pointer(ir.window(base), offset)
            with ir.when(self._takes_part(further)):
                for column in range(boxes.columns):
                    is_inside = (rows_left > further) & (length_left > column * boxes.line_length)
                    target = place + (further * LINE_BYTES + column * boxes.box_bytes)
                    source = (row + column * LINE_BYTES).masked(is_inside)
                    ir.copy_to_shared(source, ring.buffer, target, MAX_ACCESS_BYTES)
        ring.full(stage).arrive_after_copies()
