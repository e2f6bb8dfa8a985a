"""Storing results with the copy engine, from a wave's own patch of shared memory.

A matrix instruction leaves each lane with a few neighbouring elements of many rows. A wave writes a box of them to
its patch and starts one copy, so no barrier between waves is needed. Where the wave's 16 rows lie along D, it writes
the box transposed, in lines of 32 bytes.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.arithmetic import ceil_div
from gemmsmith.ir import Number, Operand, SharedBuffer, Value
from gemmsmith.kernels.arguments import Product
from gemmsmith.kernels.epilogue.sinks import Writer, rounded
from gemmsmith.kernels.scheduler.work import tile_extent
from gemmsmith.kernels.specialized.copies import output_descriptor
from gemmsmith.kernels.specialized.group_ends import cut_at_group_end
from gemmsmith.problem.epilogue.columns import HALVES, part_name
from gemmsmith.solution import SpecializedGeometry
from gemmsmith.solution.epilogue.layouts import lane_bits
from gemmsmith.solution.specialized.boxes import LINE_BYTES
from gemmsmith.solution.specialized.stores import STORE_BUFFERS, STORE_ROWS
from gemmsmith.targets import MAX_ACCESS_BYTES, Layout

Piece = tuple[int, ...]  # The slots that one instruction writes to a buffer.


class WavePlace(NamedTuple):
    """Where a wave's part of a tile starts."""

    product: Product
    corner: dict[str, Operand]


def box_registers(g: SpecializedGeometry, most_columns: int = 0) -> list[list[int]]:
    """Return the registers of each box: a wave's 16 rows of some places of one instruction tile.

    With `most_columns`, each is cut into pieces of that many, which follow each other.
    """
    rows, columns = (g.places.offsets(axis) for axis in g.store_axes)
    ends, boxes = list(accumulate(g.box_columns)), dict[tuple[int, ...], list[int]]()
    for register in sorted(range(g.places.registers), key=lambda r: (columns[r] // 8, rows[r], columns[r])):
        tile, within = divmod(columns[register], ends[-1])
        piece = within // most_columns if most_columns else 0
        boxes.setdefault((tile, bisect_right(ends, within), rows[register] // STORE_ROWS, piece), []).append(register)
    # Boxes of the same columns follow each other, so that a bias is loaded once and then dropped.
    return [boxes[key] for key in sorted(boxes)]


def swizzled(row: Value, byte: Value, further_bytes: int, row_bytes: int, further_rows: int = 0) -> Value:
    """Return where the copy engine expects that byte of a box. No further part shares a bit with the lane's."""

    dense, skipped, units = row * row_bytes + byte, further_rows * row_bytes, row_bytes // 16
    own = dense ^ (dense // LINE_BYTES % units * 16)
    return (own ^ ((skipped // LINE_BYTES % units * 16) ^ further_bytes)) + skipped


@dataclass(frozen=True, eq=False)
class Box:
    """The slots of one output that one copy stores. The epilogue finishes boxes in the order of their numbers."""

    output: "OutputBoxes"
    number: int
    slots: list[int]

    def point(self, slot: int) -> tuple[int, int]:
        """Return the row and column of one of its slots, from those of its first."""
        output, parts = self.output, self.output.columns.parts
        (register, part), first = divmod(slot, parts), self.slots[0] // parts
        row, column = (offsets[register] - offsets[first] for offsets in output.offsets)
        return row, column * output.together + part % output.together

    @property
    def is_in_matrices(self) -> bool:
        """Whether `stmatrix` can write it. Four 8 x 8 matrices are 16 rows of 32 bytes."""
        output = self.output
        is_standard = output.run == 2 and output.lanes.origin(output.g.store_axes[1], 3) * output.together == 6
        return bool(output.dtype.bits == 16 and is_standard and len(self.slots) % 8 == 0)

    @cached_property
    def pieces(self) -> list[Piece]:
        points = {slot: self.point(slot) for slot in self.slots}
        if self.is_in_matrices:
            ordered, length = sorted(self.slots, key=lambda slot: (points[slot][1] // 8, *points[slot])), 8
        else:
            ordered, length = sorted(self.slots, key=points.__getitem__), self.output.run
        return [tuple(ordered[first : first + length]) for first in range(0, len(ordered), length)]

    @property
    def piece_type(self) -> ir.Type:
        return ir.words(ceil_div(len(self.pieces[0]) * self.output.dtype.bits, 32))

    @property
    def words(self) -> int:
        """The registers that a thread needs for its share, once that is rounded."""
        return len(self.pieces) * self.piece_type.words


class OutputBoxes:
    """How a wave's share of one output is cut into boxes."""

    def __init__(self, g: SpecializedGeometry, name: str) -> None:
        self.g, self.name, self.dtype = g, name, g.kernel_type.outputs[name].dtype
        self.columns = g.kernel_type.epilogue.program.columns_of(name)
        self.together = 2 if self.columns.pairs == 1 else 1  # The parts that share a box.
        parts, together = self.columns.parts, self.together
        self.lanes = Layout(thread=tuple(lane_bits(g.places, g.target.lanes)))
        self.run = min(g.places.run(g.store_axes[1]) * together, MAX_ACCESS_BYTES // self.dtype.bytes)
        self.offsets = [g.places.offsets(axis) for axis in g.store_axes]
        self.boxes = [
            Box(self, number, [each * parts + part for each in registers for part in range(first, first + together)])
            for number, registers in enumerate(box_registers(g))
            for first in range(0, parts, together)
        ]


class Staging:
    """A wave's buffers for bulk stores, used in turn."""

    def __init__(self, g: SpecializedGeometry, buffer: SharedBuffer) -> None:
        self.g, self.buffer, self.turn = g, buffer, 0
        self.stores = [ir.token_variable() for _ in range(STORE_BUFFERS)]
        self.start = ir.wave_id() * (STORE_BUFFERS * g.store_buffer_bytes)

    def store(self, box: Box, pieces: Sequence[Value], place: WavePlace) -> None:
        """Write a box's rounded pieces to the next buffer, and start its copy."""
        index, self.turn = self.turn, (self.turn + 1) % STORE_BUFFERS
        ir.wait(self.stores[index])
        g, output, start = self.g, box.output, self.start + index * self.g.store_buffer_bytes
        length = len(box.slots) * g.target.lanes // STORE_ROWS
        self._write(box, pieces, start, output.dtype.bytes_of(length))
        register, part = divmod(box.slots[0], output.columns.parts)
        corner = {axis: place.corner[axis] + g.places.offsets(axis)[register] for axis in "mn"}
        is_half = output.columns.pairs == HALVES  # Each half has a descriptor of its own, which ends where it does.
        corner["n"] = output.columns.at(corner["n"], 0 if is_half else part, 0)
        if output.dtype.is_sub_byte:
            corner["n"] = corner["n"] * output.dtype.bits // 8
        name = output_descriptor(g, part_name(output.name, part * is_half), length // output.together)
        if g.kernel_type.ragged_axis == "m":
            position = cut_at_group_end(place.product, corner["n"], corner["m"], corner["m"], STORE_ROWS)
        else:
            position = place.product.descriptor_position(output.name, corner)
        eviction: ir.Eviction = "first" if "d" in g.solution.evict_first else "normal"
        for descriptor in self._descriptors(box, name, length):
            ir.store_tile(ir.tensor_map(descriptor), position, self.buffer, start, eviction)
        self.stores[index].set(ir.commit("store"))

    def _descriptors(self, box: Box, whole: str, length: int) -> Iterator[str]:
        """Yield each that may store this box, under its own condition. Under `tile_rows` the tile may end in it."""
        if not self.g.solution.tile_rows:
            yield whole
            return
        inside = tile_extent(self.g.solution, "m") - self.g.places.offsets("m")[box.slots[0]]
        with ir.when(inside >= length):
            yield whole
        with ir.when((inside > 0) & (inside < length)):
            yield f"{box.output.name}.short_map"

    def _write(self, box: Box, pieces: Sequence[Value], start: Value, row_bytes: int) -> None:
        output, lane, (down, across) = box.output, ir.lane_id(), self.g.store_axes
        if self.g.transposes_boxes:
            # Lanes give the lines of four matrices: two halves of 8 lines, and then of the next 8.
            for index, value in enumerate(pieces):
                place = swizzled(lane % 8 + lane // 16 * 8, lane // 8 % 2 * 16, 0, 2 * STORE_ROWS, index * 16)
                ir.store_matrices(self.buffer, start + place, value, transpose=True)
            return
        if box.is_in_matrices:
            for index, value in enumerate(pieces):
                place = swizzled(lane % 16, lane // 16 * 16, index * 32, row_bytes)
                ir.store_matrices(self.buffer, start + place, value)
            return
        byte = output.lanes.origin(across, lane) * (output.together * output.dtype.bits) // 8
        for piece, value in zip(box.pieces, pieces, strict=True):
            row, column = box.point(piece[0])
            place = swizzled(output.lanes.origin(down, lane), byte, output.dtype.bytes_of(column), row_bytes, row)
            ir.store_shared(self.buffer, start + place, value, output.dtype.bytes_of(output.run))

    def drain(self) -> None:
        for store in self.stores:
            ir.wait(store)


class BulkWriter(Writer):
    """It hands each box of one output to `store` as soon as it has all of it."""

    def __init__(self, output: OutputBoxes, store: Callable[[Box, Sequence[Value]], None]) -> None:
        self.dtype, self.store, self.waiting = output.dtype, store, list(output.boxes)
        self.unrounded = [piece for box in output.boxes for piece in box.pieces]
        self.pieces: dict[Piece, Value] = {}
        self.numbers: dict[int, Number] = {}
        self.noises: dict[int, Value] = {}

    def write(self, numbers: Mapping[int, Number], noises: Mapping[int, Value] | None) -> None:
        self.numbers.update(numbers)
        self.noises.update(noises or {})
        # Numbers are rounded as they come, so that they wait for the rest of their box in fewer registers.
        for piece in [piece for piece in self.unrounded if all(slot in self.numbers for slot in piece)]:
            self.unrounded.remove(piece)
            own = [self.noises[slot] for slot in piece] if self.noises else None
            self.pieces[piece] = rounded([self.numbers.pop(slot) for slot in piece], self.dtype, own)
        for box in [box for box in self.waiting if all(piece in self.pieces for piece in box.pieces)]:
            self.waiting.remove(box)
            self.store(box, [self.pieces.pop(piece) for piece in box.pieces])
