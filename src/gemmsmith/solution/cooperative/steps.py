"""Each tensor's route through the cooperative loop, and the registers that a step multiplies.

An operand takes one of three routes: through registers to shared memory, straight to shared memory, or
straight to the registers that the instruction reads. A `side` is any tensor in `operands`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from typing import Any, TypeVar

from gemmsmith.arithmetic import ceil_div, is_power_of_two
from gemmsmith.problem.dtypes import F32
from gemmsmith.problem.encoding import METADATA_DEPTH
from gemmsmith.problem.orders import order_block
from gemmsmith.problem.shuffles import SCALES
from gemmsmith.solution.cooperative.shared_tile import SharedTile
from gemmsmith.solution.cooperative.transposing import named_vectors
from gemmsmith.solution.operands.plan import AXIS_OF, OperandPlan, Transport
from gemmsmith.solution.operands.units import HALF, in_blocks, rescaled
from gemmsmith.solution.tiling import Tiling
from gemmsmith.targets import MAX_ACCESS_BYTES, Digit, Layout
from gemmsmith.targets.layout import divide
from gemmsmith.targets.target import TransposingRead

G = TypeVar("G")
T = TypeVar("T")
_SUFFIXES = {"a_scales": "scales_a", "b_scales": "scales_b"}
_SIDE_OF = {axis: side for side, axis in AXIS_OF.items()}


def remembered(method: Callable[[G, str], T]) -> Callable[[G, str], T]:
    """Cache a method of one operand or axis, as `cached_property` would. Selection asks hundreds of geometries."""

    @wraps(method)
    def remembering(self: G, key: str, /) -> T:
        known: dict[str, T] = vars(self).setdefault(f"_{method.__name__}", {})
        if key not in known:
            known[key] = method(self, key)
        return known[key]

    return remembering


@dataclass(frozen=True)
class Steps(Tiling):
    def asked(self, parameter: str, name: str) -> Any:
        """Return a parameter that comes once for each tensor. None where scales or metadata have no such parameter."""
        return getattr(self.solution, f"{parameter}_{_SUFFIXES.get(name, name)}", None)

    def _routed(self, plan: OperandPlan) -> OperandPlan:
        if plan.scales and self.promotes:  # The threads decode them on the way.
            return replace(plan, shared_type=F32)
        if plan.scales and plan.source == "shuffled" and self._can_copy_scales(plan):
            return replace(plan, transport="copy")
        if self.asked("direct_to_registers", plan.name):
            return replace(plan, transport="direct")
        return replace(plan, transport="copy") if self.asked("direct_to_shared", plan.name) else plan

    def _can_copy_scales(self, plan: OperandPlan) -> bool:
        """Return whether shuffled scales can go straight to shared memory, as an operand already does."""
        has_ring = self.solution.direct_to_shared_a or self.solution.direct_to_shared_b
        is_whole = self.solution.tile(plan.axis) % SCALES.rows == 0 and plan.tensor.align >= 4
        return has_ring and is_whole and self.picks_scales_from_words

    @cached_property
    def picks_scales_from_words(self) -> bool:
        """Whether scales wait in the shuffled order, in which one read brings those of several instructions.

        If either operand's scales are shuffled, the threads put the other's in that order too.
        """
        solution, instruction = self.solution, self.instruction
        blocks = [plan.blocks for plan in self.scales.values()]
        if not any(each.shuffled for each in blocks):
            return False
        takes_bytes = instruction.is_scaled and instruction.m == 16 and instruction.scale_or_index_bytes == (1, 1)
        is_deep = is_power_of_two(self.stage_k) and self.stage_k >= SCALES.depth * instruction.scale_depth
        is_free = not (solution.pad_scales_a or solution.pad_scales_b)
        return takes_bytes and is_deep and is_free and all(each.is_mx and each.interleave == 1 for each in blocks)

    def neighbouring_repeats(self, axis: str) -> int:
        """A word of shuffled scales serves two neighbouring tiles of rows."""
        return 2 if self.picks_scales_from_words and self.vector_width(axis) == 1 and self.repeats(axis) % 2 == 0 else 1

    def transported_by(self, transport: Transport) -> list[str]:
        return [name for name, plan in self.operands.items() if plan.transport == transport]

    @property
    def promotes(self) -> bool:
        """Whether the sum of each step is scaled, and then added to the accumulator, outside the instruction."""
        return bool(self.scales) and not (self.instruction.is_scaled or self.decodes)

    @property
    def expands(self) -> bool:
        return any("expand" in plan.transforms for plan in self.operands.values())

    @property
    def shortest_block(self) -> int:
        return min(scales.depth for scales in self.scales.values())

    def taken(self, name: str) -> Layout:
        """Return what one team takes of a tensor for one instruction's depth, with K in logical elements."""
        instruction, axis = self.instruction, self.operands[name].axis
        side = self.problem_type.operand_of(name)
        if name == "metadata" and instruction.indices:
            return _with_gaps(self._placed(instruction.indices, axis))
        if name in self.scales and self.decodes:  # A scale for each element.
            return self.factor(side).renamed({axis: ""} if self.operands[name].has_one_row else {})
        if name not in self.scales:
            return (
                _with_gaps(self.factor(side)) if instruction.is_sparse and self._is_first(side) else self.factor(side)
            )
        if own := instruction.a_scales if self._is_first(side) else instruction.b_scales:
            layout = self._placed(own, axis)
        else:  # A scale for each register of the accumulator.
            layout = self._placed(instruction.d, "mn").renamed({"mn".replace(axis, ""): ""})
        return layout.renamed({axis: ""}) if self.operands[name].has_one_row else layout

    @cached_property
    def shared_sides(self) -> tuple[str, ...]:
        return tuple(side for side in self.operands if not self.operands[side].skips_shared)

    @property
    def copies_in_lane_order(self) -> bool:
        """Whether a wave's copy fills one range of shared memory, rather than a place that each lane names."""
        return self.target.direct_to_shared_in_lane_order

    @property
    def stage_k(self) -> int:
        """The depth of what shared memory holds of one chunk at a time."""
        return self.solution.tile_k // self.solution.shared_parts

    @remembered
    def is_k_major(self, side: str) -> bool:
        asked: bool | None = self.asked("k_major", side)
        tensor = self.kernel_type.tensors[side]
        if asked is not None:
            return asked
        if side in self.scales and self.picks_scales_from_words:
            return True
        if side in self.scales and not self.decodes:  # The sums that a thread scales lie in neighbouring rows.
            return not self.promotes and (tensor.fastest == "k" or self.instruction.scale_or_index_bytes[0] > 1)
        if side not in AXIS_OF:
            return tensor.fastest == "k"
        cannot_transpose = self.operands[side].is_copied and (self.copies_in_lane_order or tensor.dtype.bytes < 4)
        # A thread that multiplies alone wants its rows side by side, whatever the order in global memory.
        wants_rows = self.instruction.d.threads == 1 or self.solution.k_interleave > 1
        wants_rows &= side not in self.decodes
        return tensor.fastest == "k" and (cannot_transpose or self.operands[side].skips_shared or not wants_rows)

    def interleave(self, side: str) -> int:
        if side not in AXIS_OF:  # The threads undo the interleave of scales, but a copy engine cannot.
            return self.scales[side].blocks.interleave if side in self.scales and self.operands[side].by_engine else 1
        return 1 if self.is_k_major(side) or self.operands[side].skips_shared else self.solution.k_interleave

    def transposes(self, side: str) -> bool:
        return self.is_k_major(side) != (self.kernel_type.tensors[side].fastest == "k")

    @remembered
    def vector_width(self, axis: str) -> int:
        """Return it in instruction tiles.

        By default it gives whole reads of a tile-contiguous operand, or stores of D.
        """
        side = _SIDE_OF[axis]
        packed = self.span(axis) if self.instruction.d.threads == 1 else 1
        if asked := int(self.solution.of("vector_width", axis)):
            return ceil_div(asked, packed)
        if self._could_load_matrices(side) or self.asked("transposing_reads", side) or self.picks_scales_from_words:
            return 1
        if not self.is_k_major(side):
            asked_load = self.solution.of("load_width", side) if self.operands[side].skips_shared else 0
            wanted = asked_load or MAX_ACCESS_BYTES // (self.operands[side].shared_type.bytes * self.interleave(side))
        elif self.kernel_type.d.fastest == axis and self.instruction.d.run("m" if self._is_first(side) else "n") == 1:
            wanted = 8 // self.kernel_type.d.dtype.bytes
        else:
            wanted = 1
        return math.gcd(max(1, wanted // packed), self.repeats(axis))

    def _could_load_matrices(self, side: str) -> bool:
        bits = self.operands[side].shared_type.bits
        suits = (bits == 16 or (8 <= bits <= 32 and self.is_k_major(side))) and self.interleave(side) == 1
        is_shared = side in AXIS_OF and side in self.shared_sides and side != self.kernel_type.sparse
        return suits and is_shared and "load" in self.target.matrix_transfers and self.instruction.d.threads > 1

    @cached_property
    def instructions_per_step(self) -> int:
        """Instructions along K that one batch of reads feeds."""
        least = METADATA_DEPTH // self.k_run if self.expands else 1  # A lane expands whole bytes of metadata.
        if self.picks_scales_from_words and self.stage_k // self.solution.local_split >= 4 * self.instruction.k:
            least = 2  # A word then serves a step, and a stage still has two steps.
        for side in self.decodes:  # A lane decodes whole words, and whole blocks of a prepacked order.
            bits = self.kernel_type.tensors[side].dtype.bits
            least = max(least, 32 // bits // self.k_run, order_block(self.kernel_type.order(side), bits) // self.k_run)
        return max(least, self._instructions_per_read(), self._instructions_per_promotion() if self.promotes else 1)

    def _step_words(self) -> int:
        """Return the registers that one instruction's depth of A and B takes."""
        return max(1, sum(self.factor(side).registers * self.operands[side].shared_type.bits for side in "ab") // 32)

    def _instructions_per_promotion(self) -> int:
        """Each step ends by scaling its sums, so it is as deep as a block and the registers allow."""
        depth = math.gcd(self.stage_k // self.solution.local_split, self.shortest_block)
        return math.gcd(max(1, depth // self.instruction.k), 1 << (max(1, 64 // self._step_words()).bit_length() - 1))

    def _instructions_per_read(self) -> int:
        solution, run = self.solution, self.k_run
        direct = [side for side in "ab" if self.operands[side].skips_shared and self.is_k_major(side)]
        loaded = (solution.of("load_width", side) * (2 if side == self.kernel_type.sparse else 1) for side in direct)
        asked = max([solution.local_read_width, *loaded])
        if asked or solution.k_interleave > 1:
            return max(1, max(asked, solution.k_interleave) // run)
        if any(map(self._could_load_matrices, "ab")) or not any(map(self.is_k_major, "ab")):
            return 1
        widest = MAX_ACCESS_BYTES // (run * (2 if self.decodes else self.operands["a"].shared_type.bytes))
        depth = self.stage_k // solution.local_split
        depth = math.gcd(depth, self.shortest_block) if self.promotes else depth
        affordable = max(1, 48 // self._step_words())  # Two steps are in registers at once.
        count = depth // self.instruction.k
        return math.gcd(max(1, widest), count, max(1, count // 2), 1 << (affordable.bit_length() - 1))

    @property
    def step_k(self) -> int:
        return self.instruction.k * self.instructions_per_step

    @property
    def steps(self) -> int:
        """In one stage."""
        return self.stage_k // (self.solution.local_split * self.step_k)

    @property
    def steps_ahead(self) -> int:
        """By which reads of shared memory lead the multiplies."""
        asked = self.solution.prefetch_local
        return asked % self.steps or min(asked, 1)

    @cached_property
    def k_run(self) -> int:
        """The neighbours along K that a lane gives one instruction.

        Instructions can deal a longer range among themselves in runs of this length, if all operands agree on it.
        Matrices are loaded in the instruction's own order, so a step of several of those leaves K as it is.
        """
        if self._loads_deep_matrices:
            return self.instruction.k
        if not self.problem_type.is_encoded:
            return self.instruction.a.run("k")
        runs = {self.taken(name).run("k") for name in self.operands if name not in self.scales}
        return runs.pop() if len(runs) == 1 and not self.instruction.is_scaled else self.instruction.k

    @property
    def _loads_deep_matrices(self) -> bool:
        return self.promotes and not self.solution.local_read_width and all(map(self._could_load_matrices, "ab"))

    def step_layout(self, side: str) -> Layout:
        """Return one step, in logical elements.

        Instruction j of repeat i takes the `i + j * repeats`-th run of registers.
        A wide read takes its K values in another order than the instruction's. A and B agree on it.
        """
        run, count = self.k_run, self.instructions_per_step
        layout = self.taken(side).stretched("k", count, from_step=run)
        teams = Digit("k", self.solution.local_split, self.stage_k // self.solution.local_split)
        deeper = () if self.promotes and side in self.scales else (Digit("k", count, run),)
        return Layout((*layout.register, *deeper), (*layout.thread, teams))

    @remembered
    def read_layout(self, side: str) -> Layout:
        """Return a step's layout in the units that shared memory holds."""
        if side in self.scales:
            return in_blocks(self.step_layout(side), self.scales[side].depth)
        return rescaled(self.step_layout(side), self.operands[side].shared_density)

    def transposing_read(self, side: str) -> TransposingRead | None:
        """Return the instruction that turns this operand as it is read, if that is asked for and the target has one."""
        if not self.asked("transposing_reads", side):
            return None
        plan = self.operands[side]
        memory, dtype = ("global", plan.tensor.dtype) if plan.skips_shared else ("shared", plan.shared_type)
        return self.target.transposing_read(memory, dtype)

    @remembered
    def transposed_layout(self, side: str) -> Layout | None:
        """Return the vectors that lanes name to receive `read_layout` from that instruction."""
        read = self.transposing_read(side)
        return named_vectors(self.read_layout(side), self.operands[side].axis, read) if read else None

    def matrix_layout(self, side: str, tile: SharedTile) -> tuple[Layout, int] | None:
        """Return the 16-byte rows that lanes name to load `read_layout` as 8 x 8 matrices, and how many a load has."""
        axis, layout = self.operands[side].axis, self.read_layout(side)
        plain = self.vector_width(axis) == 1 and (self.instructions_per_step == 1 or self._loads_deep_matrices)
        plain &= not 0 < self.solution.local_read_width < self.instruction.a.run("k")
        if not (plain and self._could_load_matrices(side) and tile.widest_access == MAX_ACCESS_BYTES):
            return None
        per_word = 4 // tile.dtype.bytes
        words, waves = divide(layout.register, per_word), divide(layout.thread, self.target.lanes)
        assert words
        assert waves
        count = math.gcd(4, layout.registers // per_word)
        while not (matrices := divide(words[1], count)):
            count //= 2
        rows = (Digit(tile.axes[0], 8), *matrices[0], Digit("", 4 // count))
        return Layout((Digit(tile.axes[1], 4 * per_word), *matrices[1]), (*rows, *waves[1])), count


def _with_gaps(kept: Layout) -> Layout:
    """Return a layout of kept values, as one of the elements that they were chosen from."""
    return rescaled(kept, 1 / HALF)
