"""The geometry of the cooperative loop: who loads what, and where it waits until `steps` reads it back.

Layouts and widths count a tensor's stored units.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import ClassVar

from gemmsmith.arithmetic import ceil_div
from gemmsmith.problem.shuffles import SCALES
from gemmsmith.solution.cooperative.gathering import gathered_layout, widest_gather
from gemmsmith.solution.cooperative.load_layout import LoadPattern
from gemmsmith.solution.cooperative.shared_tile import SharedAccess, SharedTile
from gemmsmith.solution.cooperative.shuffled_tile import ShuffledTile
from gemmsmith.solution.cooperative.steps import Steps, remembered
from gemmsmith.solution.cooperative.swizzles import swizzled
from gemmsmith.solution.operands.plan import AXIS_OF
from gemmsmith.solution.operands.units import rescaled
from gemmsmith.solution.parameters import LoopName
from gemmsmith.targets import MAX_ACCESS_BYTES, Digit, Layout


@dataclass(frozen=True)
class CooperativeGeometry(Steps):
    loop: ClassVar[LoopName] = "cooperative"

    @property
    def threads(self) -> int:
        return self.tile_threads

    def stored_extent(self, side: str, axis: str) -> int:
        """Return what a stage takes from global memory."""
        if axis == "k":
            return max(1, self.operands[side].stored_depth(self.stage_k))
        return 1 if self.operands[side].has_one_row else self.solution.tile(axis)

    def shared_extent(self, side: str, axis: str) -> int:
        """The small tiles of scales and metadata have room for what spare threads write, so that none sits out."""
        if side not in AXIS_OF and not self.operands[side].by_engine:
            return self.load_layout(side).extent(axis)
        return self.stage_k if axis == "k" and self.operands[side].is_widened else self.stored_extent(side, axis)

    def widest_load(self, side: str) -> int:
        """Return the most elements that one access to global memory can take."""
        tensor = self.kernel_type.tensors[side]
        anywhere = self.target.unaligned_access and not tensor.strided
        widest = MAX_ACCESS_BYTES // tensor.dtype.bytes if anywhere else tensor.aligned_elements
        if self.gathers_pairs and tensor.fastest == "n":
            return math.gcd(widest, self.paired_vector(side))
        if side not in AXIS_OF and self.operands[side].source == "shuffled":  # Neighbours along K lie apart.
            return 1
        if side not in AXIS_OF and tensor.fastest != "k":  # Scales and metadata never overhang an edge.
            scales = self.scales.get(side)
            return (
                1
                if scales and scales.blocks.rows * scales.blocks.interleave > 1
                else math.gcd(widest, tensor.whole_elements)
            )
        return (
            math.gcd(widest, widest_gather(self.kernel_type, side, self.stage_k))
            if self.kernel_type.contraction
            else widest
        )

    @remembered
    def load_width(self, side: str) -> int:
        """Neighbouring units that a thread loads."""
        tensor, widest = self.kernel_type.tensors[side], self.widest_load(side)
        if asked := int(self.asked("load_width", side) or 0):
            return tensor.dtype.bytes_of(asked) if tensor.dtype.is_sub_byte else asked
        if self.operands[side].skips_shared:
            return math.gcd(widest, self.read_layout(side).run(tensor.fastest))
        group = (
            self.operands[side].density.numerator if self.operands[side].is_widened else 1
        )  # Bytes that hold whole elements.
        lines, length = (self.stored_extent(side, axis) for axis in tensor.axes)
        each = ceil_div(lines * length // group, self.threads)
        width = group * math.gcd(widest, length // group, 1 << (each.bit_length() - 1))
        if not self.operands[side].is_copied:
            return width
        widths = [size // tensor.dtype.bytes for size in self.target.direct_to_shared_bytes]
        fitting = max((n for n in widths if n <= width), default=min(widths, default=1))
        return 1 if self.transposes(side) else max(1, fitting)

    def access_width(self, side: str) -> int:
        """A load of 6 elements is three accesses of 2, and one of 32 bytes is two of 16.

        A load is also cut to the tensor's alignment and, straight to registers, to the lane's run of neighbours.
        """
        tensor = self.kernel_type.tensors[side]
        run = self.read_layout(side).run(tensor.fastest) if self.operands[side].skips_shared else 0
        return math.gcd(self.load_width(side), self.widest_load(side), run)

    @remembered
    def load_pattern(self, side: str) -> LoadPattern:
        axes = self.kernel_type.tensors[side].axes
        writes_blocks = self.transposes(side) and not self.operands[side].is_copied
        return LoadPattern(
            axes=axes,
            lines=self.stored_extent(side, axes[0]),
            line_length=self.stored_extent(side, axes[1]),
            width=self.load_width(side),
            threads=self.threads,
            lanes=self.target.lanes,
            loads_coalesced=self.asked("loads_coalesced", side) or 0,
            wave_separate=self.asked("wave_separate", side) or 0,
            transposed_width=MAX_ACCESS_BYTES // self.operands[side].shared_type.bytes
            if writes_blocks
            else self.interleave(side),
        )

    def load_layout(self, side: str) -> Layout:
        """Return what is loaded together: one stage, or one step of an operand that skips shared memory."""
        if self.operands[side].skips_shared:
            return self.read_layout(side)
        return gathered_layout(self.kernel_type, side, self.load_pattern(side).layout, self.load_width(side))

    @remembered
    def stays_shuffled(self, side: str) -> bool:
        """Say whether its tile has the shuffled order. For values that takes copies, and no say in who loads what."""
        plan, shuffle = self.operands[side], self.kernel_type.shuffle(side)
        if side not in AXIS_OF:
            return side in self.scales and self.picks_scales_from_words
        if not (shuffle and plan.is_copied and self.copies_in_lane_order):
            return False
        is_asked = any(self.asked(name, side) for name in ("pad", "pad_interval", "wave_separate"))
        is_whole = self.solution.tile(plan.axis) % shuffle.rows == self.stored_extent(side, "k") % shuffle.depth == 0
        return is_whole and not is_asked and self.asked("loads_coalesced", side) <= 1

    def copy_width(self, side: str) -> int:
        """Return the units in each of the main loop's accesses. Shuffled scales are copied a word at a time."""
        return 4 if side not in AXIS_OF and self.operands[side].is_copied else self.access_width(side)

    @remembered
    def copies_flat(self, side: str) -> bool:
        """Say whether copies fill the tile as one run of vectors, with no regard for where its lines end.

        That serves lines and tiles of any length, where no parameter says which thread is to load what.
        """
        if not (self.operands[side].is_copied and self.copies_in_lane_order):
            return False
        if self.stays_shuffled(side):
            return True
        pattern = self.load_pattern(side)
        is_regular = pattern.is_even and pattern.across == pattern.line_vectors
        return not (is_regular or pattern.wave_separate or pattern.loads_coalesced > 1)

    @remembered
    def fetch_layout(self, side: str) -> Layout:
        """Return what the main loop's loads name. A flat copy counts every element along the first line."""
        if self.operands[side].skips_shared:
            return self.transposed_layout(side) or self.load_layout(side)
        if not self.copies_flat(side):
            return self.load_layout(side)
        pattern, width = self.load_pattern(side), self.copy_width(side)
        fast, each = pattern.axes[1], self.threads * width
        copies = Digit(fast, ceil_div(pattern.lines * pattern.line_length, each), each)
        return Layout((Digit(fast, width), copies), (Digit(fast, self.threads, width),))

    def write_layout(self, side: str) -> Layout:
        """Return what was loaded, in the units that shared memory holds."""
        layout = self.load_layout(side)
        return rescaled(layout, 1 / self.operands[side].density) if self.operands[side].is_widened else layout

    def reads(self, side: str, tile: SharedTile) -> SharedAccess:
        if matrices := self.matrix_layout(side, tile):
            return SharedAccess(tile, matrices[0])
        if named := self.transposed_layout(side):
            return SharedAccess(tile, named, named.register[0].size * tile.dtype.bytes)
        width = self.solution.local_read_width if side in AXIS_OF and self.is_k_major(side) else 0
        limit = math.gcd(tile.dtype.bytes_of(width), MAX_ACCESS_BYTES)
        return SharedAccess(tile, tile.arranged(self.read_layout(side)), limit)

    def writes(self, side: str, tile: SharedTile) -> SharedAccess:
        limit = self.access_width(side) * tile.dtype.bytes if self.operands[side].is_copied else MAX_ACCESS_BYTES
        return SharedAccess(tile, tile.arranged(self.write_layout(side)), limit)

    def copies(self, side: str, tile: SharedTile) -> SharedAccess:
        """Return where the main loop's copies land.

        A swizzle changes what lanes in order fetch, and not where it goes.
        """
        if not self.copies_in_lane_order:
            return self.writes(side, tile)
        return SharedAccess(tile.unswizzled, self.fetch_layout(side), self.copy_width(side) * tile.dtype.bytes)

    def arrangements(self, side: str) -> Iterator[SharedTile]:
        """Yield the ways in which an operand may lie in shared memory, the smallest first."""
        rows, group = self.operands[side].axis, self.interleave(side)
        axes = rows + "k" if self.is_k_major(side) else "k" + rows
        lines, length = (self.shared_extent(side, axis) for axis in axes)
        dense = SharedTile(
            dtype=self.operands[side].shared_type,
            axes=axes,
            lines=lines // group,
            line_length=length * group,
            interleave=group,
        )
        if self.stays_shuffled(side):
            yield self._shuffled_tile(side, dense)
            return
        pad, interval = self.asked("pad", side), self.asked("pad_interval", side)
        if side not in AXIS_OF:
            pad, interval = pad or 0, 0
        size = self.access_width(side) * dense.dtype.bytes if self.operands[side].is_copied else 1
        run = self.target.lanes * size if self.operands[side].is_copied and self.copies_in_lane_order else 1
        if self.copies_flat(side):
            dense = replace(dense, spare=-lines * dense.line_bytes % (self.threads * size))
        elif run > 1 and not self.writes(side, dense).is_in_lane_order(self.target.lanes):
            return
        read = self.transposing_read(side)
        size = max(size, read.size if read else 1)
        for tile in dense.arrangements(pad, interval, least_interval=run):
            if tile.widest_access >= size and not (tile.pad and tile.interval % run):
                yield tile

    def _shuffled_tile(self, side: str, dense: SharedTile) -> SharedTile:
        tile = ShuffledTile.of(dense, self.kernel_type.shuffle(side) or SCALES)
        if not self.operands[side].is_copied:
            return tile
        copied = self.fetch_layout(side).extent("k") * tile.dtype.bytes
        return replace(tile, spare=max(0, copied - tile.lines * tile.line_bytes))

    @remembered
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
        least = ahead if self.transported_by("tdm") or self.transported_by("copy") else 1
        return max(least, 2 if 2 * self.least_stage_bytes <= self.shared_limit else 1)

    def _passes(self, side: str, tile: SharedTile) -> float:
        """Return the cycles of the shared-memory pipe that one wave's accesses to a stage of this tile take."""
        plan = self.operands[side]
        reading = self.reads(side, tile).passes(self.target, is_read=True) * self.steps
        if plan.by_engine:
            return reading
        writes = self.copies(side, tile) if plan.is_copied else self.writes(side, tile)
        return reading + writes.passes(self.target, is_read=False)

    def _costed_arrangements(self, side: str) -> list[tuple[float, SharedTile]]:
        plan, tiles = self.operands[side], list(self.arrangements(side))
        is_free = self.asked("pad", side) is None and self.asked("pad_interval", side) is None
        is_free &= not self.stays_shuffled(side)
        # AMD serves lanes in groups that are not neighbours, or has more banks than the usual swizzles span.
        if side in AXIS_OF and is_free and not plan.by_engine and self.target.vendor == "amd":
            tiles.append(swizzled(tiles[0], partial(self._passes, side)))

        def cost(tile: SharedTile) -> float:
            # A swizzle takes an address register for each step, but keeps a copied line within one row of banks.
            copies_lines = plan.is_copied and self.writes(side, tile).size == MAX_ACCESS_BYTES
            return self._passes(side, tile) * (1.02 if (tile.pad if copies_lines else tile.is_swizzled) else 1)

        return [(cost(tile), tile) for tile in tiles]

    def _crowding(self, stage_bytes: int) -> float:
        """Return the factor against pads that cost AMD's small LDS a work-group, where a swizzle would not."""
        if self.target.vendor != "amd" or not stage_bytes:
            return 1
        room = self.target.shared_bytes_per_unit // self.stages
        return 1.05 if room // stage_bytes < room // self.least_stage_bytes else 1

    @cached_property
    def tiles(self) -> dict[str, SharedTile]:
        """The arrangements that fit together and take the fewest cycles of the shared-memory pipe."""
        room = max(self.shared_limit // self.stages, self.least_stage_bytes)
        costed = (self._costed_arrangements(side) for side in self.shared_sides)
        choices = (
            (sum(cycles for cycles, _ in pair), sum(tile.size for _, tile in pair), [tile for _, tile in pair])
            for pair in product(*costed)
        )
        fitting = (choice for choice in choices if choice[1] <= room)
        best = min(fitting, key=lambda choice: (choice[0] * self._crowding(choice[1]), choice[1]))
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
        for side, plan in self.operands.items():
            axis = plan.axis
            layout = self.load_layout(side)
            width = self.access_width(side)
            tensor = self.kernel_type.tensors[side]
            if plan.skips_shared and (read := self.transposing_read(side)):
                layout, width = self.fetch_layout(side), read.width
            loads = (
                layout.registers
                // width
                * solution.shared_parts
                * (self.steps if self.operands[side].skips_shared else 1)
            )
            rows = len(set(layout.offsets(axis)))
            if not self.operands[side].by_engine:
                total += (rows if tensor.fastest == "k" else loads) * (2 - solution.buffer_load)
                staged = (9 if side in AXIS_OF else 2) + loads * ceil_div(width * tensor.dtype.bytes, 4)
                total += 0 if self.operands[side].is_copied else staged
            if contraction := self.kernel_type.contraction:
                # These hold each row's place in each padding, and the digits of a depth.
                total += 6 + rows * sum(padding.side == side for padding in contraction.padded)
            held = 1 if solution.ping_pong else min(1 + self.steps_ahead, self.steps)  # Steps in registers at once.
            if side in self.shared_sides and side not in AXIS_OF:
                is_halved = self.promotes and side in self.scales and self.scales[side].is_halved
                total += len(set(self.read_layout(side).offsets(axis))) * (held + is_halved)
            elif side in self.shared_sides:
                fragment = ceil_div(self.read_layout(side).registers * self.operands[side].shared_type.bytes, 4)
                doubled = self.pairs_parts and self._is_first(side)
                total += fragment * (held + doubled)
        return total
