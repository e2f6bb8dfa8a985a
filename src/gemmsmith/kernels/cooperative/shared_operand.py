"""One operand's tile in shared memory: filling it, and reading it back for the instruction."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gemmsmith import ir
from gemmsmith.arithmetic import ceil_div
from gemmsmith.ir import Bytes, Operand, Pointer, SharedBuffer, Value, Var
from gemmsmith.solution import CooperativeGeometry
from gemmsmith.solution.cooperative.shared_tile import SharedAccess
from gemmsmith.solution.cooperative.transposing import received_places
from gemmsmith.solution.operands.plan import AXIS_OF


def thread_offsets(access: SharedAccess, starts: Sequence[dict[str, int]], thread: Value | None = None) -> list[Value]:
    """Return this thread's offset for each vector, or that of `thread`.

    Offsets that differ by the same constant in every thread share a register. Which do is found by
    trying all threads, so it holds for any padding or swizzle.
    """
    table = access.offsets(starts)
    origin = {
        axis: access.layout.origin(axis, ir.thread_id() if thread is None else thread) for axis in access.tile.axes
    }
    families: dict[bytes, tuple[Value, int]] = {}
    offsets = [ir.constant(0)] * len(starts)
    for index in np.argsort(table[:, 0], kind="stable"):
        first, pattern = int(table[index, 0]), (table[index] - table[index, 0]).tobytes()
        if pattern not in families:
            position = {axis: origin[axis] + starts[index][axis] for axis in origin}
            families[pattern] = ir.as_value(access.tile.offset(position)), first
        offsets[index] = families[pattern][0] + (first - families[pattern][1])
    return offsets


class SharedOperand:
    def __init__(self, g: CooperativeGeometry, side: str, buffer: SharedBuffer) -> None:
        self.g, self.side, self.buffer, self.tile = g, side, buffer, g.tiles[side]
        self.start = sum(g.tiles[name].size for name in g.shared_sides[: g.shared_sides.index(side)])
        self.writes, self.reads = g.writes(side, self.tile), g.reads(side, self.tile)
        self.matrices, self.pattern = g.matrix_layout(side, self.tile), g.load_pattern(side)
        self.write_offsets = (
            [] if g.operands[side].by_engine else thread_offsets(self.writes, self.writes.vectors.starts)
        )
        self.read_count = len(self.reads.vectors.starts)
        depths = (int(step * g.step_k * g.operands[side].shared_density) for step in range(g.steps))
        shifts = (self.tile.interleaved({g.operands[side].axis: 0, "k": depth}) for depth in depths)
        starts = [{axis: at[axis] + by[axis] for axis in at} for by in shifts for at in self.reads.vectors.starts]
        self.read_offsets = thread_offsets(self.reads, starts)
        moves = set(np.diff(self.reads.offsets(starts).reshape(g.steps, self.read_count, -1), axis=0).ravel().tolist())
        self.step_bytes: int = moves.pop() if len(moves) == 1 else 0  # From step to step, if all reads move alike.
        self.copy_offsets = self._copy_offsets(g.copies(side, self.tile)) if g.operands[side].is_copied else []

    def _copy_offsets(self, copies: SharedAccess) -> list[Value]:
        """Return an offset for each vector that is loaded.

        Where lanes land side by side, the offset is the wave's first.
        """
        g, starts = self.g, self.g.fetch_layout(self.side).vectors(self.pattern.axes, copies.vectors.width).starts
        return thread_offsets(copies, starts, ir.wave_id() * g.target.lanes if g.copies_in_lane_order else None)

    @cached_property
    def _read_bytes(self) -> int:
        return 4 * self.matrices[1] if self.matrices else self.reads.size

    def _takes_part(self, line: int) -> Value | bool:
        """Say whether this thread has a place in the tile for the vector that is `line` lines past its first."""
        pattern, slow = self.pattern, self.pattern.axes[0]
        if pattern.is_even or self.side not in AXIS_OF:
            return True
        lines = min(pattern.down, pattern.lines - line)
        return lines * pattern.across == pattern.threads or pattern.layout.origin(slow, ir.thread_id()) < lines

    def write(self, elements: Sequence[Bytes], stage: Operand) -> None:
        """`elements` are the registers of the write layout, in the shared type."""
        lines = self.g.write_layout(self.side).offsets(self.pattern.axes[0])
        for members, offset in zip(self.writes.vectors.members, self.write_offsets, strict=True):
            value = ir.gather([elements[i] for i in members], self.tile.dtype.bytes)
            place = offset + stage + self.start
            with ir.when(self._takes_part(lines[members[0]])):
                ir.store_shared(self.buffer, place, value, self.writes.size)

    def copy(self, vector: int, start: dict[str, int], source: Pointer, stage: Operand) -> None:
        place = self.copy_offsets[vector] + stage + self.start
        size = self.g.copies(self.side, self.tile).size
        cache: ir.Cache = self.g.asked("cache", self.side) or ""
        with ir.when(self.g.copies_flat(self.side) or self._takes_part(start[self.pattern.axes[0]])):
            ir.copy_to_shared(source, self.buffer, place, size, cache=cache)

    def write_element(self, position: dict[str, Operand], element: Bytes) -> None:
        size = self.tile.dtype.bytes
        offset = self.tile.offset(self.tile.interleaved(position))
        ir.store_shared(self.buffer, offset + self.start, ir.gather([element], size), size)

    def registers(self) -> list[Var]:
        """Room for one step's reads."""
        type = ir.words(ceil_div(self._read_bytes, 4))
        initial = ir.constant(0, type) if "shared_reads" in self.g.solution.disable else type
        return [ir.variable(initial, uniform=False) for _ in range(self.read_count)]

    def read(self, step: int, index: int, stage: Operand, into: Var | None = None) -> Value:
        offset = self.read_offsets[step * self.read_count + index] + stage + self.start
        if self.matrices:
            transpose = self.tile.axes[0] == "k"
            return ir.load_matrices(self.buffer, offset, self.matrices[1], transpose=transpose, into=into)
        if read := self.g.transposing_read(self.side):
            return ir.load_shared_transposed(read, self.buffer, offset, into=into)
        return ir.load_shared(self.buffer, offset, self.reads.size, into=into)

    @cached_property
    def sources(self) -> list[tuple[int, int]]:
        """For each register of the read layout, the read that holds it and the byte offset in that."""
        size, vectors = self.tile.dtype.bytes, self.reads.vectors
        if not self.matrices:
            received = received_places(vectors) if self.g.transposing_read(self.side) else vectors.place
            return [(vector, position * size) for vector, position in received]
        places = (
            divmod(register * size, self._read_bytes) for register in range(self.g.read_layout(self.side).registers)
        )
        return [(vectors.place[load * vectors.width][0], offset) for load, offset in places]
