"""Bringing the matrices that an epilogue reads to it through a wave's patch of shared memory.

Read straight into the accumulator's layout, each load would touch eight cache lines for 128 bytes, and
take that many turns of the pipe that feeds the multiplies. So a wave copies narrow boxes in whole sectors,
a few boxes ahead, and deals each out when the epilogue comes to it.
"""

from dataclasses import dataclass, field
from functools import cached_property

from gemmsmith import ir
from gemmsmith.ir import Fragment, SharedBuffer, Value
from gemmsmith.kernels.access import Place, TileAccess
from gemmsmith.kernels.epilogue.columns import PART
from gemmsmith.kernels.epilogue.tile import TileEpilogue
from gemmsmith.kernels.specialized.bulk_stores import box_registers, swizzled
from gemmsmith.solution import SpecializedGeometry
from gemmsmith.solution.epilogue.layouts import cut_at
from gemmsmith.solution.specialized.stores import STORE_ROWS
from gemmsmith.targets import MAX_ACCESS_BYTES, Digit, Layout
from gemmsmith.targets.layout import Vectors


class InputBuffer:
    """A wave's ring of boxes for one of `staged_inputs`: a tensor, or one part of its pairs of columns."""

    def __init__(self, g: SpecializedGeometry, buffer: SharedBuffer, index: int) -> None:
        self.g, self.buffer = g, buffer
        self.name, self.part = g.staged_inputs[index]
        self.copied = [ir.token_variable() for _ in range(g.input_depth)]
        before = sum(g.input_box_bytes(name) for name, _ in g.staged_inputs[:index]) * g.input_depth
        self.start = ir.wave_id() * (g.all_input_buffer_bytes // g.consumer_waves) + before
        self.size, self.length = g.kernel_type.tensors[self.name].dtype.bytes, g.input_columns(self.name)
        self.row_bytes, self.boxes = self.length * self.size, box_registers(g, self.length)
        self.rows, self.columns = g.store_axes
        self.vector = MAX_ACCESS_BYTES // self.size
        across = self.length // self.vector
        down = g.target.lanes // across
        spans = {self.rows: STORE_ROWS, self.columns: self.length}
        of_boxes = [d for d in cut_at(g.places.register, self.columns, self.length) if d.step >= spans[d.axis]]
        self.copies = Layout(
            (Digit(self.columns, self.vector), Digit(self.rows, STORE_ROWS // down, down), *of_boxes),
            (Digit(self.columns, across, self.vector), Digit(self.rows, down)),
        )

    def _start_of(self, box: int) -> Value:
        return self.start + box % len(self.copied) * STORE_ROWS * self.row_bytes

    def request(self, epilogue: TileEpilogue, wave_origin: dict[str, ir.Operand], box: int) -> None:
        """Start copying this box, if there is one."""
        if box >= len(self.boxes):
            return
        lane = {axis: self.copies.origin(axis, ir.lane_id()) for axis in "mn"}
        place = Place(epilogue.corner, {axis: wave_origin[axis] + lane[axis] for axis in "mn"}, epilogue.limit)
        access = epilogue.access_at(self.name, self.copies, place, self.vector)
        first_row, first_column = (self.g.places.offsets(axis)[self.boxes[box][0]] for axis in self.g.store_axes)
        for vector, start in enumerate(access.vectors.starts):
            row = start[self.rows] - first_row
            if (start.get(PART, 0), start[self.columns]) == (self.part, first_column) and 0 <= row < STORE_ROWS:
                offset = swizzled(lane[self.rows], lane[self.columns] * self.size, 0, self.row_bytes, row)
                ir.copy_to_shared(access.pointer(vector), self.buffer, self._start_of(box) + offset, MAX_ACCESS_BYTES)
        self.copied[box % len(self.copied)].set(ir.commit("copy"))

    def drain(self) -> None:
        for token in self.copied:
            ir.wait(token)

    def collect(self, box: int) -> Value:
        """Wait for this box, and return it in register order."""
        lane, row_bytes, start = ir.lane_id(), self.row_bytes, self._start_of(box)
        ir.wait(self.copied[box % len(self.copied)])
        ir.wave_barrier()
        runs = range(0, row_bytes, 32)  # Each is 16 columns of halves, or 8 of words.
        if self.size == 2:
            places = (swizzled(lane % 16, lane // 16 * 16, further, row_bytes) for further in runs)
            values = [ir.load_matrices(self.buffer, start + place, 4) for place in places]
        else:
            places = (swizzled(lane // 4, lane % 4 * 8, further, row_bytes, row) for further in runs for row in (0, 8))
            values = [ir.load_shared(self.buffer, start + place, 8) for place in places]
        ir.wave_barrier()
        return ir.concat(values)


@dataclass(frozen=True)
class _Boxes(TileAccess):
    """Each "vector" is one part of a whole box. They are loaded in order."""

    source: "StagedEpilogue" = field(kw_only=True)
    input_buffers: list[InputBuffer] = field(kw_only=True)  # For each part.
    is_near = True

    @cached_property
    def vectors(self) -> Vectors:
        parts, boxes = len(self.input_buffers), self.input_buffers[0].boxes
        members = [[register * parts + part for register in box] for box in boxes for part in range(parts)]
        place = {slot: (index, at) for index, box in enumerate(members) for at, slot in enumerate(box)}
        return Vectors(len(boxes[0]), [], members, [place[slot] for slot in sorted(place)])

    def load(self, vector: int, into: ir.Var | None = None) -> Value:
        box, part = divmod(vector, len(self.input_buffers))
        input_buffer = self.input_buffers[part]
        value = input_buffer.collect(box)
        input_buffer.request(self.source, self.source.wave_origin, box + len(input_buffer.copied))
        return value


@dataclass(frozen=True, kw_only=True)
class StagedEpilogue(TileEpilogue):
    """The first boxes of each input buffer have been requested."""

    input_buffers: list[InputBuffer]
    wave_origin: dict[str, ir.Operand]

    def access(self, name: str, fragment: Fragment) -> TileAccess:
        direct = super().access(name, fragment)
        if not (own := [each for each in self.input_buffers if each.name == name]):
            return direct
        return _Boxes(direct.view, direct.layout, direct.place, direct.width, source=self, input_buffers=own)
