"""Bringing chunks of one operand from global memory, into registers or straight to shared memory.

The main loop's loads carry no masks. A row past the edge is replaced by the last one inside, since its
products are never stored; a chunk past the end is loaded through a closed window. Only a chunk that K
ends in, or whose vectors might run off the tensor, is loaded with care.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from gemmsmith import ir
from gemmsmith.arithmetic import ceil_div
from gemmsmith.ir import Bytes, Operand, Pointer, Value
from gemmsmith.kernels.access import Place, TileAccess
from gemmsmith.kernels.operands.conversion import converted
from gemmsmith.kernels.scheduler.work import WorkItem
from gemmsmith.solution import CooperativeGeometry
from gemmsmith.solution.cooperative.shared_tile import SharedTile
from gemmsmith.solution.operands.plan import AXIS_OF
from gemmsmith.targets.layout import Layout, Vectors

MAX_WAVE_OFFSETS = 8  # Each takes a scalar register for the length of the loop.


@dataclass(frozen=True)
class Stream:
    """The loads of one work item: where its first chunk starts, the bytes to the next, and each load's offset."""

    start: Value
    step: Value
    offsets: list[list[Pointer]]  # For each slice of a chunk.
    address: Callable[[Value], Value] = ir.as_value  # Of a chunk, from `start` plus its steps.
    look_ahead: Callable[[Value, Value], None] = lambda address, is_open: None  # Told of each chunk before its loads.


class Loader:
    """A chunk is loaded in slices along K: a stage each, or a step each if the operand skips shared memory."""

    def __init__(self, g: CooperativeGeometry, side: str) -> None:
        self.g, self.side, self.plan = g, side, g.operands[side]
        self.axis = self.plan.axis
        self.tensor = g.kernel_type.tensors[side]
        self.layout = g.fetch_layout(side)
        self.width = self._width()
        self.vectors = self.layout.vectors(self.tensor.axes, self.width)
        self.size = self.width * self.tensor.dtype.bytes
        self.wide = not g.solution.buffer_load
        self.is_exact = side not in AXIS_OF or g.operands[side].is_widened  # Its guarded loads leave nothing out.
        self.can_straddle = self.tensor.whole_elements < self.width and not self.is_exact
        self.cache: ir.Cache = g.asked("cache", side) or "constant"
        steps = range(g.steps if g.operands[side].skips_shared else 1)
        depths = [part * g.stage_k + step * g.step_k for part in range(g.solution.shared_parts) for step in steps]
        self.depths = [g.operands[side].stored_depth(depth) for depth in depths]

    def _width(self) -> int:
        return self.g.access_width(self.side)

    def registers(self) -> list[list[ir.Var]]:
        """Make the registers for each slice."""
        type = ir.words(ceil_div(self.size, 4))
        initial = ir.constant(0, type) if "global_reads" in self.g.solution.disable else type
        return [[ir.variable(initial, uniform=False) for _ in self.vectors.starts] for _ in self.depths]

    def _origin(self, layout: Layout) -> dict[str, Operand]:
        return {axis: layout.origin(axis, ir.thread_id()) for axis in self.tensor.axes}

    def _stored(self, depth: Value) -> Value:
        """Convert from elements of K to this tensor's own units."""
        ratio = self.plan.density
        return depth // ratio.denominator * ratio.numerator

    def _stored_size(self, item: WorkItem, axis: str) -> Value:
        return self._stored(item.product.size(axis)) if axis == "k" else item.product.size(axis)

    @property
    def may_overhang(self) -> bool:
        """Whether a vector can cross the edge of M or N."""
        return self.tensor.fastest != "k" and self.can_straddle

    def unguarded_depth(self, item: WorkItem) -> Value:
        """Return how much of K can be loaded without masks. A vector that overhangs a row needs a row after it."""
        depth = item.product.size("k")
        if not self.may_overhang:
            return depth
        limit = item.limit(self.axis)
        overhangs = (limit < self.g.solution.tile(self.axis)) & (limit % self.width).ne(0)
        stride = item.product.view(self.side).stride("k")
        has_room = (ir.extract(stride, 1) > 0) | ((ir.extract(stride, 0) >= self.size) & ir.extract(stride, 1).eq(0))
        return ir.select(overhangs, ir.select(has_room, ir.maximum(depth - 1, 0), 0), depth)

    @property
    def _tile(self) -> SharedTile:
        return self.g.tiles[self.side]

    def _position(self, start: dict[str, int]) -> tuple[Operand, Operand, int]:
        """Return a vector's row, and its depth as a part for this thread and a part for all."""
        g = self.g
        origin = self._origin(self.layout)
        extent = self.g.stored_extent(self.side, "k")
        row, depth = origin[self.axis] + start[self.axis], origin["k"] + start["k"]
        if g.copies_flat(self.side) or (self.plan.is_copied and g.copies_in_lane_order and self._tile.is_swizzled):
            # Each lane's place is given, so it fetches the vector that belongs there. Spare lanes repeat the last line.
            position = self._tile.swizzled({self.axis: row, "k": depth})
            slow = self._tile.axes[0]
            if self._tile.spare:
                position[slow] = ir.minimum(position[slow], self._tile.lines - 1)
            return position[self.axis], position["k"], 0
        if start["k"] + self.layout.extent("k") - max(self.layout.offsets("k")) > extent:
            return row, ir.minimum(depth, extent - 1), 0  # Spare threads repeat the last line.
        return row, origin["k"], start["k"]

    def _last_row(self, item: WorkItem) -> Value:
        """Return the last of the tile at which a vector may start."""
        rows = self.g.solution.tile(self.axis)
        last = (ir.minimum(item.limit(self.axis), rows) if self.g.has_edge(self.axis) else ir.constant(rows)) - 1
        return last & -self.width if self.tensor.fastest == self.axis else last

    def stream(self, item: WorkItem) -> Stream:
        g, view = self.g, item.product.view(self.side)
        k_stride = view.stride("k", wide=self.wide)
        index, last = ir.widen if self.wide else ir.as_value, self._last_row(item)
        clamps = g.has_edge(self.axis) or self.layout.extent(self.axis) > g.solution.tile(self.axis)
        few = len({start["k"] for start in self.vectors.starts}) * len(self.depths) <= MAX_WAVE_OFFSETS

        def offset(start: dict[str, int], skipped: int) -> Pointer:
            row, depth, further = self._position(start)
            row = ir.minimum(row, last) if clamps else ir.as_value(row)
            row = row + item.corner[self.axis] if view.is_split else row
            own = view.offset(self.axis, row, wide=self.wide) + index(depth) * k_stride
            if view.is_unit("k"):
                return Pointer(own, immediate=(skipped + further) * self.tensor.dtype.bytes)
            if few and not self.wide:
                return Pointer(own, wave_offset=k_stride * (skipped + further))
            return Pointer(own + k_stride * (skipped + further))

        offsets = [[offset(start, skipped) for start in self.vectors.starts] for skipped in self.depths]
        chunk = self.plan.stored_depth(g.solution.tile_k)
        address = view.address + view.offset("k", item.first_chunk * chunk)
        if not view.is_split:  # Else the rows' offsets count from the tensor's start.
            address = view.at({self.axis: item.corner[self.axis], "k": item.first_chunk * chunk})
        return Stream(address, view.stride("k") * ir.widen(item.chunk_step * chunk), offsets)

    def pointer(self, offset: Pointer, address: Value, is_open: Value) -> Pointer:
        if self.wide:
            return Pointer(address + offset.base, mask=is_open, immediate=offset.immediate)
        return replace(offset, base=ir.window(address, is_open), lane_offset=offset.base)

    def load(self, offset: Pointer, address: Value, is_open: Value, into: ir.Var) -> None:
        """Start loading one vector of the chunk at `address`. Past the last chunk `is_open` is false."""
        ir.load(self.pointer(offset, address, is_open), self.size, into=into, cache=self.cache)

    def elements(self, loaded: Sequence[Value], vectors: Vectors | None = None) -> list[Bytes]:
        """Return the registers of the write layout, in the type that is multiplied."""
        places = (vectors or self.vectors).place
        stored = [Bytes(loaded[vector], place * self.tensor.dtype.bytes) for vector, place in places]
        if self.side not in AXIS_OF:
            return stored
        return converted(stored, self.g.kernel_type, self.side, self.plan.shared_type)

    def place(self, item: WorkItem, depth: Value) -> Place:
        """Return the stage that starts at `depth`. An extent is negative if the stage lies past the end of K."""
        corner = {self.axis: item.corner[self.axis], "k": self._stored(depth)}
        limit: dict[str, Operand] = {
            axis: ir.minimum(self._stored_size(item, axis) - corner[axis], self.g.stored_extent(self.side, axis))
            for axis in corner
        }
        return Place(corner, self._origin(self.g.load_layout(self.side)), limit)

    def load_guarded(self, item: WorkItem, depth: Value, *, exactly: bool = False) -> tuple[list[Value], Vectors]:
        """Load the vectors that lie wholly inside the tensor, and zeros for the rest. `exactly` lets none straddle."""
        layout, width = self.g.load_layout(self.side), self.g.access_width(self.side)
        view = item.product.view(self.side)
        width = math.gcd(width, self.tensor.whole_elements) if exactly or self.is_exact else width
        access = TileAccess(view, layout, self.place(item, depth), width, self.wide, cache=self.cache)
        return [access.load(vector) for vector in range(len(access.vectors.starts))], access.vectors

    def straddling_elements(self, item: WorkItem, depth: Value) -> Iterator[tuple[dict[str, Operand], Bytes]]:
        """Loads, an element at a time, the end of each line that `load_guarded` left out."""
        slow, fast = self.tensor.axes
        place, view = self.place(item, depth), item.product.view(self.side)
        length = ir.maximum(place.limit[fast], 0)
        for along in ir.counted(length, start=length & -self.width):
            for first_line in ir.counted(place.limit[slow], step=self.g.threads):
                position: dict[str, Operand] = {slow: first_line + ir.thread_id(), fast: along}
                with ir.when(ir.as_value(position[slow]) < place.limit[slow]):
                    address = view.at({axis: place.corner[axis] + position[axis] for axis in position})
                    element = Bytes(ir.load(Pointer(address), self.tensor.dtype.bytes, cache=self.cache), 0)
                    yield (
                        position,
                        converted([element], self.g.kernel_type, self.side, self.plan.shared_type)[0],
                    )
