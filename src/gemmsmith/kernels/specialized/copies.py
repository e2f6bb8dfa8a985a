"""The copy engine's boxes of one operand, for one work item.

The engine fills what lies outside a tensor with zeros, but takes several times longer over such a line than
over a real one. Past the end of M or N nothing is stored, so zeros are not needed there, and those lines are
never asked for. A tile with 72 of its 128 rows inside comes through a second descriptor, whose box the host
made 72 lines long. Only the device knows where a group ends, so its last rows come in several short boxes.
Groups along K do need zeros past their ends, which `group_ends` sees to.
"""

from collections.abc import Iterator
from itertools import product

from gemmsmith import ir
from gemmsmith.arithmetic import ceil_div
from gemmsmith.ir import Operand, Value
from gemmsmith.kernels.operands.multicast import receivers
from gemmsmith.kernels.references import MAX_ELEMENT_BYTES
from gemmsmith.kernels.scheduler.work import WorkItem, cluster_position, tile_extent
from gemmsmith.kernels.specialized.group_ends import cut_at_group_end
from gemmsmith.kernels.specialized.ring import StageRing
from gemmsmith.problem.epilogue.columns import HALVES, part_name
from gemmsmith.solution import SpecializedGeometry
from gemmsmith.solution.operands.plan import AXIS_OF


def descriptor_names(g: SpecializedGeometry) -> list[str]:
    short = [f"{side}.short_map" for side in "ab" if g.has_short_box(side)]
    short += [f"{name}.short_map" for name in g.bulk_outputs if g.solution.tile_rows]
    operands = [f"{part_name(side, half)}.map" for side in g.engine_sides for half in range(g.boxes(side).halves)]
    return [*short, *operands, *(output_descriptor(g, name, columns) for name, columns, _ in output_boxes(g))]


def output_descriptor(g: SpecializedGeometry, part: str, columns: int) -> str:
    return f"{part}.{'group_map' if g.kernel_type.ragged_axis == 'm' else 'map'}{columns}"


def output_boxes(g: SpecializedGeometry) -> Iterator[tuple[str, int, int]]:
    """Yield each descriptor of bulk stores: its output or half of one, its places, and its bytes in a row."""
    for name in g.bulk_outputs:
        is_halved = g.kernel_type.epilogue.program.columns_of(name).pairs == HALVES
        for half, columns in product(range(2 if is_halved else 1), dict.fromkeys(g.box_columns)):
            yield part_name(name, half), columns, columns * g.place_bits(name) // 8


class TileCopies:
    def __init__(self, ring: StageRing, side: str, item: WorkItem) -> None:
        g = self.g = ring.g
        self.ring, self.side, self.item, self.axis, self.boxes = ring, side, item, AXIS_OF[side], g.boxes(side)
        self.sharer = cluster_position(g)["n" if self.axis == "m" else "m"]
        self.first_line = self.sharer * (0 if self.boxes.part.by_turns else self.boxes.part.fetched_lines)
        self.rows = ir.constant(g.solution.tile(self.axis))  # Those of the tile that lie inside.
        if g.has_edge(self.axis) and not g.fills_past_edge(side):
            self.rows = ir.maximum(ir.minimum(item.limit(self.axis), self.rows), 0)
        self.is_ragged = self.axis == g.kernel_type.ragged_axis

    @property
    def arriving_bytes(self) -> Value:
        """The bytes that land for each chunk, from this work-group's copies and its peers'."""
        boxes = self.boxes
        if boxes.axes[1] != "k":
            return ir.ceil_div(self.rows, boxes.line_length) * boxes.box_bytes
        step = boxes.group_lines if self.is_ragged else 1
        return ir.ceil_div(self.rows, step) * (step * boxes.columns * boxes.line_bytes)

    def prefetch(self, chunk: Value) -> None:
        for descriptor, position, _ in self._boxes(chunk):
            ir.prefetch_tile(descriptor, position)

    def start(self, chunk: Value, stage: Value) -> None:
        ring, eviction = self.ring, self.side in self.g.solution.evict_first
        for descriptor, position, offset in self._boxes(chunk):
            ir.copy_tile(
                descriptor,
                position,
                ring.buffer,
                ring.offset(stage, self.side) + offset,
                ring.full(stage),
                receivers=receivers(self.g, self.side),
                eviction="first" if eviction else "normal",
            )

    def _boxes(self, chunk: Value) -> Iterator[tuple[Value, list[Operand], Operand]]:
        """Yield each box's descriptor, its place in the tensor and its offset in the stage, under its own condition."""
        g, boxes, (slow, fast) = self.g, self.boxes, self.boxes.axes
        depth = self.item.chunk_number(chunk) * g.operands[self.side].stored_depth(g.solution.tile_k)
        corner, part = {self.axis: self.item.corner[self.axis] // boxes.halves, "k": depth}, boxes.part
        half_bytes = part.lines * part.line_bytes if fast == "k" else part.size
        with ir.when((chunk % boxes.sharers).eq(self.sharer) if part.by_turns else True):
            for half in range(boxes.halves):
                for descriptor, line in self._lines(half):
                    for column in range(part.columns):
                        position = {slow: corner[slow] + line, fast: corner[fast] + column * boxes.line_length}
                        offset = line * boxes.line_bytes + column * boxes.box_bytes + half * half_bytes
                        with ir.when(fast == "k" or self.rows > column * boxes.line_length):
                            yield descriptor, self._coordinates(position, depth), offset

    def _coordinates(self, position: dict[str, Operand], depth: Value) -> list[Operand]:
        product, tile_k = self.item.product, self.g.solution.tile_k
        if self.g.kernel_type.ragged_axis != "k":
            first, *others = product.descriptor_position(self.side, position)
            return [first * ceil_div(self.g.kernel_type.tensors[self.side].dtype.bytes, MAX_ELEMENT_BYTES), *others]
        return cut_at_group_end(product, position[self.axis], position["k"], depth, tile_k)

    def _lines(self, half: int) -> Iterator[tuple[Value, Value]]:
        """Yield the descriptor and the first line of each run of lines that this work-group fetches."""
        whole = ir.tensor_map(f"{part_name(self.side, half)}.map")
        if not self.g.has_short_box(self.side):
            yield whole, self.first_line
            return
        short = ir.tensor_map(f"{self.side}.short_map")
        varies = self.axis == "m" and self.g.solution.tile_rows
        lines = tile_extent(self.g.solution, "m") if varies else self.boxes.fetched_lines
        with ir.when(self.rows >= self.first_line + lines):
            yield whole, self.first_line
        with ir.otherwise():
            if self.is_ragged:
                for line in ir.counted(self.rows, start=self.first_line, step=self.boxes.group_lines):
                    yield short, line
            else:
                with ir.when(self.rows > self.first_line):
                    yield short, self.first_line
