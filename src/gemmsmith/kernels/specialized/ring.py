"""A ring of stages in shared memory, which a copy engine fills and multiplies drain.

Each side keeps its own cursor. A stage has two signals: `full` ends a phase when its bytes have
landed, and `empty` when every wave that reads it, in every work-group that shares it, is done.
"""

from dataclasses import dataclass

from gemmsmith import ir
from gemmsmith.ir import Operand, SharedBuffer, Signal, Value
from gemmsmith.kernels.scheduler.work import cluster_position, tile_extent
from gemmsmith.solution import SpecializedGeometry
from gemmsmith.solution.specialized.boxes import LINE_BYTES


class Cursor:
    """A place in a ring: the stage, and the parity of the laps before it."""

    def __init__(self, stages: Operand, phase: int = 0) -> None:
        self.stages, self.stage, self.phase = stages, ir.variable(0), ir.variable(phase)

    def advance(self) -> None:
        wraps = self.stage.eq(self.stages - 1)
        self.phase.set(self.phase ^ ir.select(wraps, 1, 0))
        self.stage.set(ir.select(wraps, 0, self.stage + 1))

    def skip(self, count: Value) -> None:
        ahead = self.stage + count
        self.phase.set(self.phase ^ ((ahead // self.stages) & 1))
        self.stage.set(ahead % self.stages)


@dataclass(frozen=True)
class StageRing:
    g: SpecializedGeometry
    buffer: SharedBuffer
    signals: SharedBuffer
    supplied: SharedBuffer  # Each stage's block scales and sparse metadata.

    @property
    def sharers(self) -> int:
        return self.g.solution.cluster_m * self.g.solution.cluster_n

    @property
    def stages(self) -> Operand:
        return ir.param("stages") if self.g.solution.tile_rows else self.g.stages

    def full(self, stage: Operand) -> Signal:
        return Signal(self.signals, stage)

    def empty(self, stage: Operand) -> Signal:
        return Signal(self.signals, stage + self.g.stage_slots)

    def offset(self, stage: Value, side: str) -> Value:
        g = self.g
        of_a = tile_extent(g.solution, "m") * LINE_BYTES if g.solution.tile_rows else g.boxes("a").size
        return stage * (of_a + g.boxes("b").size) + (0 if side == "a" else of_a)

    def supplied_offset(self, stage: Value, name: str) -> Value:
        return stage * self.g.supplied_bytes + self.g.supplied[name].offset

    def initialise(self) -> None:
        """Set up every stage's signals. One thread does all: hardware fences each if the address varies by lane."""
        copying_waves = bool(self.g.supplied) + bool(self.g.gathered) * len(self.g.producer_waves)
        for stage in range(self.g.stage_slots):
            self.full(stage).initialise(1 + copying_waves * self.g.target.lanes)
            self.empty(stage).initialise(self.sharers * self.g.tile_threads // self.g.target.lanes)

    def await_filled(self, cursor: Cursor) -> None:
        """Wait for a stage that `wgmma` will read. It sees what threads have copied only after a fence."""
        self.full(cursor.stage).wait(cursor.phase)
        if self.g.gathered:
            ir.asynchronous.fence_before_copies()

    def release(self, stage: Value, when: Value | bool = True) -> None:
        """This wave is done with `stage`. One lane tells each work-group that writes to it."""
        lane = ir.lane_id()
        rank = cluster_position(self.g)["k"] * self.sharers + lane % self.sharers if self.sharers > 1 else None
        self.empty(stage).arrive(mask=(lane < self.sharers) & when, rank=rank)

    def release_after_reads(self, stage: Value) -> None:
        """Release a stage that this wave's own threads have read."""
        ir.asynchronous.fence_before_copies()
        ir.wave_barrier()  # One lane releases the stage for all.
        self.release(stage)

    def drain(self, cursor: Cursor) -> None:
        """A work-group must outlive the last release that its peers send it."""
        if self.sharers > 1:
            for _ in ir.counted(self.stages):
                self.empty(cursor.stage).wait(cursor.phase)
                cursor.advance()
