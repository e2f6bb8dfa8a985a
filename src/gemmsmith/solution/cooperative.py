"""The geometry of the cooperative loop: who loads what, where it waits, and who reads it back.

An operand takes one of three routes: through registers to shared memory, straight to shared memory, or
straight to the registers that the instruction reads. A `side` is any tensor in `carried`, and its layouts
and widths count its stored units.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, wraps
from itertools import product
from typing import TypeVar

from gemmsmith.arithmetic import ceil_div
from gemmsmith.problem.encoding import METADATA_DEPTH
from gemmsmith.solution.carried import CarriedTensors
from gemmsmith.solution.load_layout import LoadPattern
from gemmsmith.solution.shared_tile import SharedAccess, SharedTile
from gemmsmith.solution.tiling import AXIS_OF
from gemmsmith.solution.units import in_blocks, rescaled
from gemmsmith.targets import MAX_ACCESS_BYTES, Digit, Layout
from gemmsmith.targets.layout import divide

G = TypeVar("G")
T = TypeVar("T")
_SIDE_OF = {axis: side for side, axis in AXIS_OF.items()}


def _remembered(method: Callable[[G, str], T]) -> Callable[[G, str], T]:
    """`cached_property` for a method of one operand or axis. Selection asks hundreds of geometries."""

    @wraps(method)
    def remembering(self: G, key: str, /) -> T:
        known: dict[str, T] = vars(self).setdefault(f"_{method.__name__}", {})
        if key not in known:
            known[key] = method(self, key)
        return known[key]

    return remembering


@dataclass(frozen=True)
class CooperativeGeometry(CarriedTensors):
    @property
    def threads(self) -> int:
        return self.tile_threads

    def is_copied(self, side: str) -> bool:
        return bool(self.asked("direct_to_shared", side))

    @property
    def moved(self) -> tuple[str, ...]:
        """The tensors that a copy engine brings to shared memory, so that no thread loads them. See `mover`."""
        return ()

    def skips_shared(self, side: str) -> bool:
        return bool(self.asked("direct_to_registers", side))

    @cached_property
    def shared_sides(self) -> tuple[str, ...]:
        return tuple(side for side in self.carried if not self.skips_shared(side))

    @property
    def copies_in_lane_order(self) -> bool:
        """Whether a wave's copy fills one range of shared memory, rather than a place that each lane names."""
        return self.target.direct_to_shared_in_lane_order

    @property
    def stage_k(self) -> int:
        """The depth of what shared memory holds of one chunk at a time."""
        return self.solution.tile_k // self.solution.shared_parts

    def stored_extent(self, side: str, axis: str) -> int:
        """What a stage takes from global memory."""
        if axis == "k":
            return max(1, self.stored_depth(side, self.stage_k))
        return 1 if self.has_one_row(side) else self.solution.tile(axis)

    def shared_extent(self, side: str, axis: str) -> int:
        """The small tiles of scales and metadata have room for what spare threads write, so that none sits out."""
        if side not in AXIS_OF and side not in self.moved:
            return self.load_layout(side).extent(axis)
        return self.stage_k if axis == "k" and self.is_widened(side) else self.stored_extent(side, axis)

    @_remembered
    def is_k_major(self, side: str) -> bool:
        asked: bool | None = self.asked("k_major", side)
        tensor = self.kind.tensors[side]
        if asked is not None:
            return asked
        if side in self.scales:  # The sums that a thread scales lie in neighbouring rows.
            return not self.promotes and (tensor.fastest == "k" or self.instruction.extra_bytes[0] > 1)
        if side not in AXIS_OF:
            return tensor.fastest == "k"
        cannot_transpose = self.is_copied(side) and (self.copies_in_lane_order or tensor.dtype.bytes < 4)
        # A thread that multiplies alone wants its rows side by side, whatever the order in global memory.
        wants_rows = self.instruction.d.threads == 1 or self.solution.k_interleave > 1
        return tensor.fastest == "k" and (cannot_transpose or self.skips_shared(side) or not wants_rows)

    def interleave(self, side: str) -> int:
        if side not in AXIS_OF:  # The threads undo the interleave of scales, but a copy engine cannot.
            return self.scales[side].interleave if side in self.scales and side in self.moved else 1
        return 1 if self.is_k_major(side) or self.skips_shared(side) else self.solution.k_interleave

    def transposes(self, side: str) -> bool:
        return self.is_k_major(side) != (self.kind.tensors[side].fastest == "k")

    @_remembered
    def vector_width(self, axis: str) -> int:
        """In instruction tiles. By default enough for whole reads of a tile-contiguous operand, or stores of D."""
        side, packed = _SIDE_OF[axis], self.span(axis) if self.instruction.d.threads == 1 else 1
        if asked := int(self.solution.of("vector_width", axis)):
            return ceil_div(asked, packed)
        if self._could_load_matrices(side):
            return 1
        if not self.is_k_major(side):
            asked_load = self.solution.of("load_width", side) if self.skips_shared(side) else 0
            wanted = asked_load or MAX_ACCESS_BYTES // (self.shared_type(side).bytes * self.interleave(side))
        elif self.kind.d.fastest == axis and self.instruction.d.run("m" if self._is_first(side) else "n") == 1:
            wanted = 8 // self.kind.d.dtype.bytes
        else:
            wanted = 1
        return math.gcd(max(1, wanted // packed), self.repeats(axis))

    def _could_load_matrices(self, side: str) -> bool:
        bits = self.shared_type(side).bits
        suits = (bits == 16 or (8 <= bits <= 32 and self.is_k_major(side))) and self.interleave(side) == 1
        is_shared = side in AXIS_OF and side in self.shared_sides and side != self.kind.sparse
        return suits and is_shared and "load" in self.target.matrix_transfers and self.instruction.d.threads > 1

    @cached_property
    def instructions_per_step(self) -> int:
        """Instructions along K that one batch of reads feeds."""
        least = METADATA_DEPTH // self.k_run if self.expands else 1  # A lane expands whole bytes of metadata.
        return max(least, self._instructions_per_read(), self._instructions_per_promotion() if self.promotes else 1)

    def _step_words(self) -> int:
        """The registers that one instruction's depth of A and B takes."""
        return max(1, sum(self.factor(side).registers * self.shared_type(side).bits for side in "ab") // 32)

    def _instructions_per_promotion(self) -> int:
        """Each step ends by scaling its sums, so it is as deep as a block and the registers allow."""
        depth = math.gcd(self.stage_k // self.solution.local_split, self.shortest_block)
        return math.gcd(max(1, depth // self.instruction.k), 1 << max(1, 64 // self._step_words()).bit_length() - 1)

    def _instructions_per_read(self) -> int:
        solution, run = self.solution, self.k_run
        direct = [side for side in "ab" if self.skips_shared(side) and self.is_k_major(side)]
        loaded = (solution.of("load_width", side) * (2 if side == self.kind.sparse else 1) for side in direct)
        asked = max([solution.local_read_width, *loaded])
        if asked or solution.k_interleave > 1:
            return max(1, max(asked, solution.k_interleave) // run)
        if any(map(self._could_load_matrices, "ab")) or not any(map(self.is_k_major, "ab")):
            return 1
        widest, depth = MAX_ACCESS_BYTES // (run * self.shared_type("a").bytes), self.stage_k // solution.local_split
        depth = math.gcd(depth, self.shortest_block) if self.promotes else depth
        affordable = max(1, 48 // self._step_words())  # Two steps are in registers at once.
        count = depth // self.instruction.k
        return math.gcd(max(1, widest), count, max(1, count // 2), 1 << affordable.bit_length() - 1)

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
        """Matrices are loaded in the instruction's own order, so a step of several leaves K as it is."""
        return self.instruction.k if self._loads_deep_matrices else super().k_run

    @property
    def _loads_deep_matrices(self) -> bool:
        return self.promotes and not self.solution.local_read_width and all(map(self._could_load_matrices, "ab"))

    def step_layout(self, side: str) -> Layout:
        """One step, in logical elements. Instruction j of repeat i takes the `i + j * repeats`-th run of registers.

        A wide read takes its K values in another order than the instruction's. A and B agree on it.
        """
        run, count = self.k_run, self.instructions_per_step
        layout = self.taken(side).stretched("k", count, from_step=run)
        teams = Digit("k", self.solution.local_split, self.stage_k // self.solution.local_split)
        deeper = () if self.promotes and side in self.scales else (Digit("k", count, run),)
        return Layout((*layout.register, *deeper), (*layout.thread, teams))

    @_remembered
    def read_layout(self, side: str) -> Layout:
        """The same, in the units that shared memory holds."""
        if side in self.scales:
            return in_blocks(self.step_layout(side), self.scales[side].depth)
        return rescaled(self.step_layout(side), self.shared_density(side))

    def matrix_layout(self, side: str, tile: SharedTile) -> tuple[Layout, int] | None:
        """The 16-byte rows that lanes name to load `read_layout` as 8 x 8 matrices, and the matrices in a load."""
        axis, layout = self.carried[side], self.read_layout(side)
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

    def widest_load(self, side: str) -> int:
        """The most elements that one access to global memory can take."""
        tensor = self.kind.tensors[side]
        anywhere = self.target.unaligned_access and not tensor.strided
        widest = MAX_ACCESS_BYTES // tensor.dtype.bytes if anywhere else tensor.aligned_elements
        if side not in AXIS_OF and tensor.fastest != "k":  # Scales and metadata never overhang an edge.
            scales = self.scales.get(side)
            return 1 if scales and scales.rows * scales.interleave > 1 else math.gcd(widest, tensor.whole_elements)
        return math.gcd(widest, tensor.whole_elements) if self.kind.contraction else widest

    @_remembered
    def load_width(self, side: str) -> int:
        """Neighbouring units that a thread loads."""
        tensor, widest = self.kind.tensors[side], self.widest_load(side)
        if asked := int(self.asked("load_width", side) or 0):
            return tensor.dtype.bytes_of(asked) if tensor.dtype.is_sub_byte else asked
        if self.skips_shared(side):
            return math.gcd(widest, self.read_layout(side).run(tensor.fastest))
        group = self.densities[side].numerator if self.is_widened(side) else 1  # Bytes that hold whole elements.
        lines, length = (self.stored_extent(side, axis) for axis in tensor.axes)
        each = ceil_div(lines * length // group, self.threads)
        width = group * math.gcd(widest, length // group, 1 << each.bit_length() - 1)
        if not self.is_copied(side):
            return width
        widths = [size // tensor.dtype.bytes for size in self.target.direct_to_shared_bytes]
        fitting = max((n for n in widths if n <= width), default=min(widths, default=1))
        return 1 if self.transposes(side) else max(1, fitting)

    def access_width(self, side: str) -> int:
        """A load of 6 elements is three accesses of 2, and one of 32 bytes is two of 16.

        A load straight to registers is also cut where the lane's run of neighbours ends.
        """
        tensor = self.kind.tensors[side]
        run = self.read_layout(side).run(tensor.fastest) if self.skips_shared(side) else 0
        return math.gcd(self.load_width(side), MAX_ACCESS_BYTES // tensor.dtype.bytes, run)

    @_remembered
    def load_pattern(self, side: str) -> LoadPattern:
        axes, writes_blocks = self.kind.tensors[side].axes, self.transposes(side) and not self.is_copied(side)
        return LoadPattern(
            axes=axes,
            lines=self.stored_extent(side, axes[0]),
            line_length=self.stored_extent(side, axes[1]),
            width=self.load_width(side),
            threads=self.threads,
            lanes=self.target.lanes,
            loads_coalesced=self.asked("loads_coalesced", side) or 0,
            wave_separate=self.asked("wave_separate", side) or 0,
            transposed_width=MAX_ACCESS_BYTES // self.shared_type(side).bytes
            if writes_blocks
            else self.interleave(side),
        )

    def load_layout(self, side: str) -> Layout:
        """What is loaded together: one stage, or one step of an operand that skips shared memory."""
        return self.read_layout(side) if self.skips_shared(side) else self.load_pattern(side).layout

    def write_layout(self, side: str) -> Layout:
        """What was loaded, in the units that shared memory holds."""
        layout = self.load_layout(side)
        return rescaled(layout, 1 / self.densities[side]) if self.is_widened(side) else layout

    def reads(self, side: str, tile: SharedTile) -> SharedAccess:
        if matrices := self.matrix_layout(side, tile):
            return SharedAccess(tile, matrices[0])
        width = self.solution.local_read_width if side in AXIS_OF and self.is_k_major(side) else 0
        limit = math.gcd(tile.dtype.bytes_of(width), MAX_ACCESS_BYTES)
        return SharedAccess(tile, tile.arranged(self.read_layout(side)), limit)

    def writes(self, side: str, tile: SharedTile) -> SharedAccess:
        limit = self.access_width(side) * tile.dtype.bytes if self.is_copied(side) else MAX_ACCESS_BYTES
        return SharedAccess(tile, tile.arranged(self.write_layout(side)), limit)

    def arrangements(self, side: str) -> Iterator[SharedTile]:
        """The ways in which an operand may lie in shared memory, the smallest first."""
        rows, group = self.carried[side], self.interleave(side)
        axes = rows + "k" if self.is_k_major(side) else "k" + rows
        lines, length = (self.shared_extent(side, axis) for axis in axes)
        dense = SharedTile(
            dtype=self.shared_type(side), axes=axes, lines=lines // group, line_length=length * group, interleave=group
        )
        pad, interval = self.asked("pad", side), self.asked("pad_interval", side)
        if side not in AXIS_OF:
            pad, interval = pad or 0, 0
        size = self.access_width(side) * dense.dtype.bytes if self.is_copied(side) else 1
        run = self.target.lanes * size if self.is_copied(side) and self.copies_in_lane_order else 1
        if run > 1 and not self.writes(side, dense).is_in_lane_order(self.target.lanes):
            return
        for tile in dense.arrangements(pad, interval, least_interval=run):
            if tile.widest_access >= size and not (tile.pad and tile.interval % run):
                yield tile

    @_remembered
    def smallest_tile(self, side: str) -> SharedTile | None:
        return next(self.arrangements(side), None)

    @cached_property
    def least_stage_bytes(self) -> int:
        return sum(tile.size for tile in map(self.smallest_tile, self.shared_sides) if tile)

    @property
    def shared_limit(self) -> int:
        return min(self.target.shared_bytes, self.target.shared_bytes_per_unit // self.solution.occupancy)

    @property
    def stages(self) -> int:
        ahead = self.solution.prefetch_global
        if self.solution.stages or not ahead:
            return self.solution.stages or 1
        least = ahead if self.moved or any(map(self.is_copied, "ab")) else 1
        return max(least, 2 if 2 * self.least_stage_bytes <= self.shared_limit else 1)

    @cached_property
    def tiles(self) -> dict[str, SharedTile]:
        """The arrangements that fit together and take the fewest cycles of the shared-memory pipe."""

        def cost(side: str, tile: SharedTile) -> float:
            reading = self.reads(side, tile).passes(self.target, is_read=True) * self.steps
            if side in self.moved:
                return reading
            total = reading + self.writes(side, tile).passes(self.target, is_read=False)
            # A swizzle takes an address register for each step, but keeps a copied line within one row of banks.
            copies_lines = self.is_copied(side) and self.writes(side, tile).size == MAX_ACCESS_BYTES
            return total * (1.02 if (tile.pad if copies_lines else tile.swizzle > 1) else 1)

        room = max(self.shared_limit // self.stages, self.least_stage_bytes)
        costed = ([(cost(side, tile), tile) for tile in self.arrangements(side)] for side in self.shared_sides)
        choices = (
            (sum(cycles for cycles, _ in pair), sum(tile.size for _, tile in pair), [tile for _, tile in pair])
            for pair in product(*costed)
        )
        best = min((choice for choice in choices if choice[1] <= room), key=lambda choice: choice[:2])
        return dict(zip(self.shared_sides, best[2], strict=True))

    @property
    def stage_bytes(self) -> int:
        return sum(tile.size for tile in self.tiles.values())

    @property
    def uses_accumulator_registers(self) -> bool:
        has_them = self.target.accumulator_registers and self.instruction.d.threads > 1
        return bool(has_them) and not (self.solution.accumulate_in_vgprs or self.promotes)

    @cached_property
    def loop_words(self) -> int:
        """About how many registers the main loop keeps besides the accumulator."""
        solution = self.solution
        total = 2 + (self.accumulator_words + 24) * solution.store_in_loop
        total += (2 * self.instruction.d.registers + 8) * self.promotes + 16 * self.expands
        for side, axis in self.carried.items():
            layout, width, tensor = self.load_layout(side), self.access_width(side), self.kind.tensors[side]
            loads = layout.registers // width * solution.shared_parts * (self.steps if self.skips_shared(side) else 1)
            rows = len(set(layout.offsets(axis)))
            if side not in self.moved:
                total += (rows if tensor.fastest == "k" else loads) * (2 - solution.buffer_load)
                staged = (9 if side in AXIS_OF else 2) + loads * ceil_div(width * tensor.dtype.bytes, 4)
                total += 0 if self.is_copied(side) else staged
            if contraction := self.kind.contraction:  # Each row's place in each padding, and the digits of a depth.
                total += 6 + rows * sum(padding.side == side for padding in contraction.padded)
            if side in self.shared_sides and side not in AXIS_OF:
                total += len(set(self.read_layout(side).offsets(axis))) * (2 + self.promotes)
            elif side in self.shared_sides:
                fragment = ceil_div(self.read_layout(side).registers * self.shared_type(side).bytes, 4)
                doubled = self.pairs_parts and self._is_first(side)
                total += fragment * (min(1 + self.steps_ahead, self.steps) + doubled)
        return total
