"""The geometry of the warp-specialised loop: the boxes that it copies, and what fills shared memory.

The copy engine writes lines of 128 bytes. A K-major 128 x 64 tile of halves is one box of 128 lines;
in a cluster of two, each work-group fetches 64 of them for both. A tile that is contiguous along M
or N is fetched in whole boxes, so one of 160 halves brings 32 more that nothing multiplies. A sparse
operand holds half as much of K, so its lines may be 64 bytes.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from gemmsmith.arithmetic import ceil_div
from gemmsmith.problem import ProblemType, Tensor
from gemmsmith.solution.instructions import matrix_instructions
from gemmsmith.solution.operands.decoding import mx_as_bf16
from gemmsmith.solution.operands.matrices import is_matrix
from gemmsmith.solution.operands.plan import AXIS_OF, OperandPlan
from gemmsmith.solution.parameters import LoopName
from gemmsmith.solution.specialized.supplied import SuppliedTile, supplied_tiles
from gemmsmith.solution.tiling import Tiling
from gemmsmith.targets import MatrixInstruction, Target

LINE_BYTES = 128
SWIZZLE_PERIOD_BYTES = 8 * LINE_BYTES
MAX_BOX_LINES = 256
MAX_STAGES = 16
FEW_STAGES, AMPLE_STAGES = 4, 5
GROUP_BOX_LINES = 32  # The end of a group is fetched in boxes of up to this many lines.
SHORT_DEPTH = 128  # As much of K as may be summed in a short accumulator.
DECODED_WORDS = 16  # Of the weights that a thread decodes for one batch of multiplies.
STORE_ROWS = 16  # What one wave holds of an instruction tile, and stores with one bulk copy.
STORE_BUFFERS = 2
LOOP_WORDS = 28  # What a consumer's main loop needs besides its sums, when it also stores.
MOST_WIDE_OUTPUTS = 2
INPUT_ROW_BYTES = 64  # Of the boxes in which the epilogue's matrices are staged,
INPUT_DEPTHS = (4, 3, 2)  # and how many of those a wave may have room for.
REMAP_BYTES = 2560  # For each wave.
SIGNAL_BYTES = 1024  # Also covers what the driver reserves for each work-group beyond the first.


@dataclass(frozen=True)
class Boxes:
    """One operand's share of a stage: `columns` boxes side by side, each `lines` x `line_bytes`."""

    axes: str
    lines: int
    columns: int
    line_length: int
    line_bytes: int
    sharers: int  # Work-groups of the cluster that need this same tile.
    halves: int = 1  # 2 if each half of the tile is fetched from columns of its own.

    @property
    def box_bytes(self) -> int:
        return self.lines * self.line_bytes

    @property
    def size(self) -> int:
        return self.columns * self.box_bytes

    @property
    def part(self) -> "Boxes":
        """What is fetched through one descriptor."""
        if self.axes[1] == "k":
            return replace(self, lines=self.lines // self.halves, halves=1)
        return replace(self, columns=self.columns // self.halves, halves=1)

    @property
    def by_turns(self) -> bool:
        """Lines that do not deal evenly, in swizzled eights, are fetched whole, by one sharer for each chunk."""
        return self.lines % (8 * self.sharers) != 0

    @property
    def fetched_lines(self) -> int:
        return self.lines if self.by_turns else self.lines // self.sharers

    @property
    def group_lines(self) -> int:
        return math.gcd(self.fetched_lines, GROUP_BOX_LINES if self.fetched_lines > GROUP_BOX_LINES else 8)


def specialized_instructions(
    problem_type: ProblemType, target: Target, *, swap: bool = False
) -> tuple[MatrixInstruction, ...]:
    """Those that read shared memory and can multiply these operands."""
    rows = matrix_instructions(problem_type, target, swap=swap, reads_shared=True)
    return tuple(row for row in rows if row.is_sparse == bool(problem_type.sparse))


@dataclass(frozen=True)
class SpecializedGeometry(Tiling):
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
        """The same instruction on fewer columns. Its results are the first of the full one's registers."""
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
        return range(first + 2 * bool(self.supplied), first + 4)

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
        """For each stage."""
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
        return (
            self.target.registers_per_unit // (128 * self.solution.occupancy * (self.consumer_waves // 4 + 1)) // 8 * 8
        )

    @property
    def supplies_groups(self) -> bool:
        """A supplier that also walks through groups spills with 24 registers, so it has none to give up."""
        return bool(self.supplied and self.problem_type.ragged_axis)

    @cached_property
    def register_split(self) -> tuple[int, int] | None:
        """Registers for the producer's and the consumers' threads, where an even split is too few.

        The margins here and in the checks estimate what addresses and the epilogue take. ptxas has the last word.
        """
        consumers, even = self.consumer_waves // 4, self.even_registers
        held = LOOP_WORDS + self.result_words if self.solution.store_in_loop else 0
        if self.consumer_words + max(64, held) <= min(even, self.target.registers) or even > self.target.registers:
            return None
        splits = [(few, min(240, (even * (consumers + 1) - few) // consumers // 8 * 8)) for few in (40, 24, 56)]
        if side := self.gathered:  # Each of the producer's threads keeps several rows' addresses.
            has_more = self.supplied or self.kernel_type.contraction or self.kernel_type.tensors[side].far
            return splits[2] if has_more or self.boxes(side).lines > 128 else splits[0]
        epilogue = self.kernel_type.epilogue
        margin = 28 if not epilogue.inputs else 76 if epilogue.function else 44
        is_tight = self.consumer_words + max(margin, held) > splits[0][1]
        return splits[is_tight and not self.supplies_groups]

    @property
    def spare_registers(self) -> int:
        """What a consumer's thread has left for addresses and the epilogue."""
        return min((self.register_split or (0, self.even_registers))[1], self.target.registers) - self.consumer_words

    @property
    def result_words(self) -> int:
        """The registers that a thread's rounded results would take, for all bulk stores."""
        outputs, program = self.kernel_type.outputs, self.kernel_type.epilogue.program
        bits = sum(program.columns_of(name).parts * max(outputs[name].dtype.bits, 16) for name in self.bulk_outputs)
        return self.places.registers * bits // 32

    @property
    def held_words(self) -> int:
        """The registers in which results may wait for the next main loop."""
        return self.spare_registers - LOOP_WORDS

    @property
    def threads(self) -> int:
        """Registers move between whole warpgroups, so the producer is one if it gives any up."""
        is_whole = self.register_split or self.gathered
        return (self.consumer_waves + (4 if is_whole else 1 + bool(self.supplied))) * self.target.lanes

    @property
    def bulk_outputs(self) -> list[str]:
        is_final = not (self.has_finishing_kernel or self.solution.is_atomic)
        outputs, sinks = self.kernel_type.outputs, self.kernel_type.epilogue.program.sinks
        matrices = [name for name, tensor in outputs.items() if len(tensor.axes) == 2 and name in sinks]
        matrices = [name for name in matrices if name not in self._unsettled]
        return matrices if self.solution.store == "bulk" and is_final else []

    @property
    def _unsettled(self) -> set[str]:
        """The tensors that a call may leave null or change, for which no descriptor or buffer can be made."""
        return self.kernel_type.run_time.names if self.kernel_type.run_time else set()

    @property
    def store_axes(self) -> str:
        """Those of a box of results: its rows, and its columns."""
        return "nm" if self.solution.swap else "mn"

    @property
    def store_span(self) -> int:
        """The places that a wave holds side by side: those of one instruction tile."""
        return self.instruction.n // 2 if 0 < self.pair_step < self.instruction.n else self.instruction.n

    @cached_property
    def store_columns(self) -> int:
        """Of the widest box of results. Wide boxes store faster, but their buffers must not cost a stage."""
        widest = LINE_BYTES * 8 // max(map(self.place_bits, self.bulk_outputs))
        program = self.kernel_type.epilogue.program
        outputs = sum(program.columns_of(name).parts for name in self.bulk_outputs)
        if outputs > MOST_WIDE_OUTPUTS and self._stageable_inputs and self.gathered:
            widest //= 2  # Each box waits in registers until it is whole, and a gathering producer has none to spare.
        runs = [pairs for name in self.bulk_outputs if (pairs := program.columns_of(name).pairs) > 1]
        even = math.gcd(widest, self.store_span, *runs)
        if runs:
            return even
        inputs = len(self._stageable_inputs) * self.consumer_waves * INPUT_DEPTHS[-1] * STORE_ROWS * INPUT_ROW_BYTES
        least = even if even >= widest // 4 else widest // 2  # Rows of less than a sector are never worth a stage.
        most = self._stages_beside(self._patches(least) + inputs)
        wanted = self.solution.stages or min(max(most, FEW_STAGES), AMPLE_STAGES)
        widths = [columns for columns in (widest, widest // 2) if columns <= self.store_span]
        return next(
            (columns for columns in widths if self._stages_beside(self._patches(columns) + inputs) >= wanted), even
        )

    @property
    def box_columns(self) -> list[int]:
        """The boxes in which an instruction tile is stored, side by side: 176 places are 64, 64, 32 and 16."""
        whole, rest = divmod(self.store_span, self.store_columns)
        return [self.store_columns] * whole + [columns for columns in (128, 64, 32, 16, 8, 4) if rest & columns]

    def place_bits(self, name: str) -> int:
        """What each place takes of a box of this output. Alternating columns share their boxes."""
        is_alternating = self.kernel_type.epilogue.program.columns_of(name).pairs == 1
        return self.kernel_type.outputs[name].dtype.bits * (2 if is_alternating else 1)

    def _box_bytes(self, columns: int) -> int:
        return STORE_ROWS * columns * max(map(self.place_bits, self.bulk_outputs)) // 8

    @property
    def store_buffer_bytes(self) -> int:
        return self._box_bytes(self.store_columns)

    @property
    def widest_box_words(self) -> int:
        """A thread's share of a box, once it is rounded. A register holds at most two results."""
        outputs = self.kernel_type.outputs
        bits = max(self.place_bits(name) * max(1, 16 // outputs[name].dtype.bits) for name in self.bulk_outputs)
        return STORE_ROWS * self.store_columns * bits // 32 // self.target.lanes

    def _patches(self, columns: int) -> int:
        return self.consumer_waves * STORE_BUFFERS * self._box_bytes(columns)

    @property
    def staging_bytes(self) -> int:
        if self.bulk_outputs:
            return self._patches(self.store_columns)
        return self.consumer_waves * REMAP_BYTES if self.solution.store == "remap" else 0

    def input_columns(self, name: str) -> int:
        """Of each box in which a staged input arrives."""
        return math.gcd(INPUT_ROW_BYTES // self.kernel_type.tensors[name].dtype.bytes, *self.box_columns)

    def input_box_bytes(self, name: str) -> int:
        return STORE_ROWS * self.input_columns(name) * self.kernel_type.tensors[name].dtype.bytes

    @property
    def batch_columns(self) -> int:
        """The places that the epilogue works on at a time, if not a whole box. Fewer take fewer registers."""
        is_heavy = self.kernel_type.epilogue.function or self.kernel_type.epilogue.program.reductions
        return min((self.input_columns(name) for name, _ in self.staged_inputs), default=32 if is_heavy else 0)

    @property
    def _stageable_inputs(self) -> list[tuple[str, int]]:
        """Each tensor and part whose runs of eight places are vectors, and lie as a matrix load deals them."""
        program, found = self.kernel_type.epilogue.program, list[tuple[str, int]]()
        for name, tensor in program.inputs.items() if self.pair_step % 8 == 0 else ():
            columns, is_plain = program.columns_of(name), tensor == Tensor(tensor.dtype, self.kernel_type.d.axes)
            is_plain &= not self.kernel_type.contraction
            has_policy = name == "c" and self.solution.cache_c  # Copies take none.
            if (
                tensor.dtype.bits in (16, 32)
                and is_plain
                and max(columns.pairs, 0) % 8 == 0
                and not has_policy
                and name not in self._unsettled
            ):
                found += [(name, part) for part in range(columns.parts)]
        return found

    @cached_property
    def staged_inputs(self) -> list[tuple[str, int]]:
        """The epilogue's matrices that are staged in shared memory: aligned ones of 16 or 32 bits, if 4 stages fit."""
        names = self._stageable_inputs if self.bulk_outputs else []
        if any(self.input_box_bytes(name) < STORE_ROWS * 32 for name, _ in names):
            return []
        stages = self._stages_beside(self.staging_bytes + self._input_bytes(names, INPUT_DEPTHS[-1])) if names else 0
        return names if stages >= max(FEW_STAGES, self.solution.stages) else []

    def _input_bytes(self, inputs: list[tuple[str, int]], depth: int) -> int:
        return self.consumer_waves * depth * sum(self.input_box_bytes(name) for name, _ in inputs)

    @cached_property
    def input_depth(self) -> int:
        """The boxes of each staged input that are on their way at once: as many as cost no stage."""

        def stages(depth: int) -> int:
            return self._stages_beside(self.staging_bytes + self._input_bytes(self.staged_inputs, depth))

        return max(INPUT_DEPTHS, key=lambda depth: min(stages(depth), self.solution.stages or MAX_STAGES))

    @property
    def all_input_buffer_bytes(self) -> int:
        return self._input_bytes(self.staged_inputs, self.input_depth) if self.staged_inputs else 0

    @property
    def exchange_bytes(self) -> int:
        return self.solution.cluster_k * self.result.registers * 4 * self.tile_threads if self.teams > 1 else 0

    def _stages_beside(self, epilogue_bytes: int) -> int:
        share = self.target.shared_bytes_per_unit // self.solution.occupancy - SIGNAL_BYTES
        room = min(self.target.shared_bytes, share) - epilogue_bytes - self.exchange_bytes - SIGNAL_BYTES
        return room // (self.stage_bytes + self.supplied_bytes)

    @cached_property
    def most_stages(self) -> int:
        return self._stages_beside(self.staging_bytes + self.all_input_buffer_bytes)

    @property
    def stages(self) -> int:
        return self.solution.stages or min(self.most_stages, MAX_STAGES)
