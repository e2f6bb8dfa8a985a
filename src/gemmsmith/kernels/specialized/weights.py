"""Low-bit weights as the register operand of `wgmma`: read from a stage as they are stored, and dequantised.

A lane holds two rows, 8 apart, and of every 8 of K the pair that its place among four lanes names. Prepacked weights
have each lane's codes in whole words, which one matrix load deals out. Others are read a pair at a time.

Where an epilogue pairs the halves of the columns, a stage holds rows of one half and then those of the other. A lane
then takes its two rows from the two halves, so it ends with both sums of each pair.
"""

import math
from dataclasses import replace
from typing import TypeVar

from gemmsmith import ir
from gemmsmith.ir import Accumulator, Bytes, Value
from gemmsmith.kernels.operands.decoding import Code, Decoder, Group
from gemmsmith.kernels.scheduler.work import WorkItem
from gemmsmith.kernels.specialized.ring import StageRing
from gemmsmith.problem.orders import order_block, place_of
from gemmsmith.solution import SpecializedGeometry
from gemmsmith.solution.specialized.boxes import LINE_BYTES
from gemmsmith.targets import MAX_ACCESS_BYTES

Row = TypeVar("Row", int, Value)
UNIT_BYTES = 16  # What the swizzle moves as a whole, and one row of a matrix load.
_SPREAD_NIBBLES = 0x1001  # Times a byte, this has the byte's high half 16 bits above its low one.


def staged_decoder(g: SpecializedGeometry) -> Decoder:
    side = g.instruction_sides[0]
    has_lone_scales = g.supplied[f"{side}_scales"].tensor.fastest != "k"
    return replace(Decoder.of(g.kernel_type, side, may_lower=True), has_lone_scales=has_lone_scales)


def restore_sums(g: SpecializedGeometry, acc: Accumulator) -> None:
    """Multiply finished sums by the power of two that decoding left out of the weights, if it did."""
    if (lowering := staged_decoder(g).lowering) != 1:
        for register in range(acc.layout.registers):
            acc.set(register, (acc.get(register)[0] * lowering,))


class StagedWeights:
    """One stage, for one wave. Rows count from the thread's first, and nothing is read twice."""

    def __init__(self, ring: StageRing, item: WorkItem, stage: Value) -> None:
        g = self.g = ring.g
        self.ring, self.item, self.stage, self.side = ring, item, stage, g.instruction_sides[0]
        self.axis, self.boxes = g.operands[self.side].axis, g.boxes(self.side)
        self.decoder, self.order = staged_decoder(g), g.kernel_type.order(self.side)
        self.first_row = self._staged(ir.as_value(g.accumulator.origin(self.axis, ir.thread_id() % g.tile_threads)))
        self.read: dict[tuple[object, ...], Value] = {}

    def read_ahead(self, rows: list[int], depths: range) -> None:
        """Start the reads for the instructions at these rows and depths."""
        for depth in depths:
            for first_row in rows:
                for row, k in self._pairs(first_row, depth):
                    self._codes(row, k)
                    self._group(row, k)

    def factor(self, first_row: int, depth: int) -> Value:
        """Decode the registers of the instruction that starts at this row and depth."""
        pairs = self._pairs(first_row, depth)
        return ir.concat([self.decoder.pair(*self._codes(row, k), self._group(row, k)) for row, k in pairs])

    def _staged(self, row: Row) -> Row:
        """Return where the stage holds a row of the accumulator."""
        if self.boxes.halves == 1:
            return row
        return row % 16 // 8 * self.boxes.part.lines + row // 16 * 8 + row % 8

    def _pairs(self, first_row: int, depth: int) -> list[tuple[int, int]]:
        """Return where each word of an instruction's operand starts, for the first of four lanes."""
        layout = self.g.instruction.a
        points = list(zip(layout.offsets("m"), layout.offsets("k"), strict=True))
        return [(first_row + row, depth + k) for row, k in points[::2]]

    def _offset(self, row: Value, byte: Value, further_rows: int, further_bytes: int) -> Value:
        """Return where the copy engine has put a byte. `further_rows` are whole periods of its swizzle."""
        line = self.boxes.line_bytes
        column, further_bytes = divmod(further_bytes, line)
        units, rest = divmod(further_bytes, UNIT_BYTES)
        dense = row * line + byte
        swizzled = dense ^ (dense // LINE_BYTES % (line // UNIT_BYTES) * UNIT_BYTES) ^ (units * UNIT_BYTES)
        fixed = column * self.boxes.box_bytes + further_rows * line + rest
        return self.ring.offset(self.stage, self.side) + swizzled + fixed

    def _codes(self, row: int, k: int) -> tuple[Code, Code]:
        bits, lane = self.decoder.stored.bits, ir.lane_id()
        if self.order:
            block = order_block(self.order, bits)
            pair_of_units, unit = divmod(k // block, 2)
            key = (self.side, row // 16, pair_of_units)
            if key not in self.read:  # Four matrices: 16 rows of two units.
                named_row = self.first_row - lane // 4 + self._staged(lane % 16)
                offset = self._offset(
                    named_row, lane // 16 * UNIT_BYTES, self._staged(row // 16 * 16), pair_of_units * 2 * UNIT_BYTES
                )
                self.read[key] = ir.load_matrices(self.ring.buffer, offset, 4)
            word = 2 * unit + row % 16 // 8
            low, high = (32 * word + place_of(k % block + half, self.order, bits) * bits for half in (0, 1))
            return Code(self.read[key], low), Code(self.read[key], high)
        size, key = 2 * bits // 8, (self.side, row, k)
        if key not in self.read:
            offset = self._offset(self.first_row, lane % 4 * size, self._staged(row), k * bits // 8)
            self.read[key] = ir.load_shared(self.ring.buffer, offset, size)
        if bits == 4 and self.decoder.works_on_pairs:
            spread = self.read[key] * _SPREAD_NIBBLES
            return Code(spread, 0), Code(spread, 16)
        return Code(self.read[key], 0), Code(self.read[key], bits)

    def _group(self, row: int, k: int) -> Group:
        scales, zeros = f"{self.side}_scales", f"{self.side}_zeros"
        return Group(self._entry(scales, row, k), self._entry(zeros, row, k) if zeros in self.g.supplied else None)

    def _entry(self, name: str, row: int, k: int) -> Bytes:
        """Entries that are contiguous along K are read together."""
        g, tile = self.g, self.g.supplied[name]
        size, rows = tile.tensor.dtype.bytes, tile.blocks[self.axis]
        run = math.gcd(tile.extents["k"], MAX_ACCESS_BYTES // size) if tile.tensor.fastest == "k" else 1
        vector, within = divmod(k // tile.blocks["k"], run)
        if (name, row, vector) not in self.read:
            skipped = self.item.corner[self.axis] % rows if g.solution.tile(self.axis) % rows else 0
            half, further = divmod(self._staged(row), self.boxes.part.lines)
            line = (self.first_row + further + skipped) // rows
            place = half * tile.half_size + line * tile.stride(self.axis) + vector * run * tile.stride("k")
            offset = self.ring.supplied_offset(self.stage, name) + place
            self.read[name, row, vector] = ir.load_shared(self.ring.supplied, offset, run * size)
        return Bytes(self.read[name, row, vector], within * size)
