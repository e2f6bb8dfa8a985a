"""The geometry of the warp-specialised loop: its operands' boxes, its roles, and its stages."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from gemmsmith.arithmetic import ceil_div
from gemmsmith.problem import ProblemType
from gemmsmith.solution.instructions import matrix_instructions
from gemmsmith.solution.operands.decoding import mx_as_bf16
from gemmsmith.solution.operands.matrices import is_matrix
from gemmsmith.solution.operands.plan import AXIS_OF, OperandPlan
from gemmsmith.solution.parameters import LoopName
from gemmsmith.solution.specialized import varying_rows
from gemmsmith.solution.specialized.boxes import LINE_BYTES, Boxes
from gemmsmith.solution.specialized.registers import (
    LOOP_WORDS,
    REGISTER_STEP,
    WARPGROUP_WAVES,
    RegisterSplit,
    register_split,
)
from gemmsmith.solution.specialized.stores import MAX_STAGES, StoreGeometry
from gemmsmith.solution.specialized.supplied import SuppliedTile, supplied_tiles
from gemmsmith.targets import MatrixInstruction, Target

SHORT_DEPTH = 128  # As much of K as may be summed in a short accumulator.
DECODED_WORDS = 16  # Of the weights that a thread decodes for one batch of multiplies.
SIGNAL_BYTES = 1024  # Also covers what the driver reserves for each work-group beyond the first.


def specialized_instructions(
    problem_type: ProblemType, target: Target, *, swap: bool = False
) -> tuple[MatrixInstruction, ...]:
    """Return the instructions that read shared memory and can multiply these operands."""
    rows = matrix_instructions(problem_type, target, swap=swap, reads_shared=True)
    return tuple(row for row in rows if row.is_sparse == bool(problem_type.sparse))


@dataclass(frozen=True)
class SpecializedGeometry(StoreGeometry):
    loop: ClassVar[LoopName] = "specialized"

    @property
    def multiplies_from_shared(self) -> bool:
        return self.target.multiplies_from_shared

    @cached_property
    def multiplied_as(self) -> ProblemType:
        return mx_as_bf16(self.problem_type)

    def _routed(self, plan: OperandPlan) -> OperandPlan:
        if plan.name != plan.side:  # The supplier brings scales and metadata.
            return replace(plan, transport="copy")
        if plan.source == "gathered" or (plan.source == "contraction" and not is_matrix(self.kernel_type, plan.side)):
            return replace(plan, transport="copy", taken_from="shared", sharers=1)
        from_shared = self.instruction.reads_shared and "decode" not in plan.transforms
        return replace(plan, transport="tma", taken_from="shared" if from_shared else "registers")

    def narrowed(self, width: int) -> MatrixInstruction:
        """Return the same instruction on fewer columns. Its results are the first of the full one's registers."""
        family = specialized_instructions(self.multiplied_as, self.target, swap=self.solution.swap)
        return next(each for each in family if each.n == width)

    @property
    def index_sets(self) -> int:
        """The sparse instructions whose positions one register holds, each in lanes of its own."""
        layout = self.instruction.indices
        return math.prod(digit.size for digit in layout.thread if not digit.axis) if layout else 1

    def boxes(self, side: str) -> Boxes:
        return self._boxes[side]

    @cached_property
    def _boxes(self) -> dict[str, Boxes]:
        return {side: self._boxes_of(side) for side in "ab"}

    def _boxes_of(self, side: str) -> Boxes:
        tensor, solution = self.kernel_type.tensors[side], self.solution
        extents = {AXIS_OF[side]: solution.tile(AXIS_OF[side]), "k": self.operands[side].stored_depth(solution.tile_k)}
        lines, along = (extents[axis] for axis in tensor.axes)
        is_short = (
            side == self.problem_type.sparse and tensor.fastest == "k" and along * tensor.dtype.bytes % LINE_BYTES
        )
        line_bytes = LINE_BYTES // 2 if is_short else LINE_BYTES
        if side in self.decodes:  # Threads read it, so its lines may have any length that the engine can swizzle.
            line_bytes = math.gcd(LINE_BYTES, along)
        length = line_bytes // tensor.dtype.bytes
        sharers, halves = self.operands[side].sharers, 2 if side == "b" and self.gathers_pairs else 1
        return Boxes(tensor.axes, lines, ceil_div(along, length), length, line_bytes, sharers, halves)

    @property
    def pair_step(self) -> int:
        """Threads that decode gathered weights take one of each half as their two rows, which lie 8 apart."""
        return 8 if self.gathers_pairs and "b" in self.decodes else super().pair_step

    def has_edge(self, axis: str) -> bool:
        return super().has_edge(axis) or (axis == "m" and self.solution.tile_rows > 0)

    def fills_past_edge(self, side: str) -> bool:
        """Whether an edge tile comes whole, with zeros past the edge. Threads that read it need them, as do halves."""
        return side in self.decodes or self.boxes(side).halves > 1 or side == self.gathered

    @cached_property
    def gathered(self) -> str:
        """The operand that the producer's threads copy, if there is one."""
        return next((side for side in "ab" if not self.operands[side].by_engine), "")

    @property
    def engine_sides(self) -> list[str]:
        """The operands that the copy engine brings."""
        return [side for side in "ab" if self.operands[side].by_engine]

    @property
    def producer_waves(self) -> range:
        """The first starts the engine's copies. Gathering rows takes the whole warpgroup, or half beside a supplier."""
        first = self.consumer_waves
        if not self.gathered:
            return range(first, first + 1)
        return range(first + 2 * bool(self.supplied), first + WARPGROUP_WAVES)

    def has_short_box(self, side: str) -> bool:
        """Whether the lines of a tile that M or N ends in come through a descriptor of their own."""
        is_trimmed = self.has_edge(AXIS_OF[side]) and not self.fills_past_edge(side)
        return is_trimmed and self.kernel_type.tensors[side].fastest == "k"

    @cached_property
    def supplied(self) -> dict[str, SuppliedTile]:
        beside = [plan for plan in self.operands.values() if plan.name != plan.side]
        return supplied_tiles(beside, self.solution, self.target.lanes, self.boxes("b").halves)

    @property
    def supplied_bytes(self) -> int:
        """The bytes of scales and metadata in each stage."""
        return sum(tile.size for tile in self.supplied.values())

    @property
    def stage_bytes(self) -> int:
        return self.boxes("a").size + self.boxes("b").size

    @property
    def consumer_waves(self) -> int:
        return self.tile_threads // self.target.lanes * (2 if self.solution.ping_pong else 1)

    @property
    def promotes(self) -> bool:
        """Whether products are added to the accumulator outside the instruction: to scale them, or to keep bits."""
        return bool(self._depth_limits)

    @cached_property
    def _depth_limits(self) -> list[int]:
        is_short = self.instruction.short_accumulator and not self.kernel_type.fast_accumulate
        asked = [self.solution.tile_k] * self.kernel_type.promotes_sums
        return [SHORT_DEPTH] * is_short + asked + [scales.depth for scales in self.scales.values() if not self.decodes]

    @property
    def run_depth(self) -> int:
        """As much of K as is summed inside the instruction at a time."""
        return math.gcd(self.solution.tile_k, *self._depth_limits)

    def scale_span(self, side: str) -> int:
        """Aligned runs of this many rows (or columns) of a thread's results share one of the operand's scales."""
        scales, axis = self.kernel_type.scales(side), AXIS_OF[side]
        span = math.gcd(scales.rows if scales else 0, self.span(axis))
        if self.boxes(side).halves > 1:
            span = math.gcd(span, self.pair_step)
        return span if span % 8 == 0 else 1  # Threads start at up to 7 along either axis.

    @property
    def scale_words(self) -> int:
        """The scales that a thread reads for each run of K."""
        scaled = [side for side in "ab" if self.kernel_type.scales(side) and not self.decodes]
        return sum(len({x // self.scale_span(s) for x in self.accumulator.offsets(AXIS_OF[s])}) for s in scaled)

    @property
    def decoded_depth(self) -> int:
        """As much of K as is decoded while the batch of multiplies before it runs. A chunk has at least two."""
        words = self.factor(self.instruction_sides[0]).registers // 2
        return math.gcd(self.solution.tile_k // 2, self.instruction.k * max(1, DECODED_WORDS // words))

    @property
    def consumer_words(self) -> int:
        if self.decodes:  # Two decoded batches, and what the next is made from.
            batch = self.factor(self.decodes[0]).registers // 2 * self.decoded_depth // self.instruction.k
            return self.accumulator_words + 3 * batch
        scales = 2 * self.scale_words * (self.solution.tile_k // self.run_depth)  # This stage's and the next one's.
        return self.accumulator_words + (self.instruction.d.registers if self.promotes else 0) + scales

    @property
    def even_registers(self) -> int:
        """What each thread starts with. ptxas wants one instruction's operands to fit in that."""
        waves = WARPGROUP_WAVES * (self.consumer_waves // WARPGROUP_WAVES + 1)
        share = self.target.registers_per_unit // (self.solution.occupancy * waves * self.target.lanes)
        return share // REGISTER_STEP * REGISTER_STEP

    @property
    def supplies_groups(self) -> bool:
        """A supplier that also walks through groups spills with 24 registers, so it has none to give up."""
        return bool(self.supplied and self.problem_type.ragged_axis)

    @cached_property
    def register_split(self) -> RegisterSplit | None:
        return register_split(self)

    @property
    def spare_registers(self) -> int:
        """What a consumer's thread has left for addresses and the epilogue."""
        registers = self.register_split.consumer if self.register_split else self.even_registers
        return min(registers, self.target.registers) - self.consumer_words

    @property
    def held_words(self) -> int:
        """The registers in which results may wait for the next main loop."""
        return self.spare_registers - LOOP_WORDS

    @property
    def threads(self) -> int:
        """Registers move between whole warpgroups, so the producer is one if it gives any up."""
        is_whole = self.register_split or self.gathered
        return (self.consumer_waves + (WARPGROUP_WAVES if is_whole else 1 + bool(self.supplied))) * self.target.lanes

    @property
    def exchange_bytes(self) -> int:
        share = self.result.registers * self.partial_type.bytes * self.tile_threads
        return self.solution.cluster_k * share if self.teams > 1 else 0

    def _room_beside(self, epilogue_bytes: int) -> int:
        share = self.target.shared_bytes_per_unit // self.solution.occupancy - SIGNAL_BYTES
        return min(self.target.shared_bytes, share) - epilogue_bytes - self.exchange_bytes - SIGNAL_BYTES

    def _stages_beside(self, epilogue_bytes: int) -> int:
        return self._room_beside(epilogue_bytes) // (self.stage_bytes + self.supplied_bytes)

    @cached_property
    def most_stages(self) -> int:
        return self._stages_beside(self.staging_bytes + self.all_input_buffer_bytes)

    @property
    def stages(self) -> int:
        return self.solution.stages or min(self.most_stages, MAX_STAGES)

    @property
    def stage_slots(self) -> int:
        """The most stages that any launch has."""
        return varying_rows.MOST_VARYING_STAGES if self.solution.tile_rows and not self.solution.stages else self.stages

    @property
    def ring_bytes(self) -> int:
        return min(self.stage_slots * self.stage_bytes, self._room_beside(self.staging_bytes))

    def stages_for(self, rows: int) -> int:
        """Return the stages that fit when each tile takes that many rows, under `tile_rows`."""
        return varying_rows.stages_that_fit(rows, self.boxes("b").size, self.ring_bytes, self.stage_slots)
