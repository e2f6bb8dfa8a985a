"""The geometry of the copy-engine loop where the engine is a Tensor Data Mover.

It is the cooperative loop with a fourth route: each wave describes a slab of a tile's lines, and the TDM brings it.
A tile of 64 lines on four waves is four slabs of 16, or eight descriptors of 8 lines with engine_split.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from fractions import Fraction
from typing import ClassVar, Literal

from gemmsmith.arithmetic import round_up
from gemmsmith.solution.cooperative.geometry import CooperativeGeometry
from gemmsmith.solution.cooperative.shared_tile import SharedTile
from gemmsmith.solution.operands.plan import AXIS_OF, OperandPlan
from gemmsmith.solution.operands.units import density, stored_per_element
from gemmsmith.solution.parameters import LoopName
from gemmsmith.solution.tiling import UNPACKABLE_BATCHINGS
from gemmsmith.targets import MAX_ACCESS_BYTES
from gemmsmith.targets.tdm import MAX_ITERATIONS, PAD_BYTES, PAD_INTERVAL_BYTES, UNIT_BYTES


@dataclass(frozen=True, kw_only=True)
class TdmTile(SharedTile):
    iterates: bool = False

    @property
    def padding(self) -> Literal["none", "fields", "longer lines", "iteration"] | None:
        """How a descriptor makes the pads, if it can. A line that outruns its extent ends in a pad of zeros."""
        if self.pad and self.pad not in PAD_BYTES:
            return None
        if self.iterates:
            return "iteration" if self.interval % self.line_bytes == self.dense_bytes % self.interval == 0 else None
        if not self.pad:
            return "none"
        if self.interval in PAD_INTERVAL_BYTES:
            return "fields"
        return "longer lines" if self.interval == self.line_bytes else None

    @property
    def dense_bytes(self) -> int:
        return self.lines * self.line_bytes

    @property
    def size(self) -> int:
        if self.padding == "longer lines":
            return round_up(self.lines * (self.line_bytes + self.pad), MAX_ACCESS_BYTES)
        return super().size

    def padded(self, dense_bytes: int) -> int:
        return dense_bytes + dense_bytes // self.interval * self.pad

    def can_be_cut(self, parts: int) -> bool:
        """A descriptor counts its intervals from its own start, so each part must start on one."""
        each, is_periodic = self.dense_bytes // parts, bool(self.pad or self.iterates)
        if self.lines % parts or (self.iterates and each > MAX_ITERATIONS * self.interval):
            return False
        return parts == 1 or not (each % MAX_ACCESS_BYTES or (is_periodic and each % self.interval))


@dataclass(frozen=True)
class TdmGeometry(CooperativeGeometry):
    loop: ClassVar[LoopName] = "tdm"

    def _routed(self, plan: OperandPlan) -> OperandPlan:
        plan = super()._routed(plan)
        is_moved = plan.side in self.solution.engine_operands and (plan.name == plan.side or self._goes_along(plan))
        return replace(plan, transport="tdm") if is_moved else plan

    def _goes_along(self, plan: OperandPlan) -> bool:
        """Scales and metadata go with their operand, where a stage holds whole blocks just as they are stored."""
        is_repeated = plan.block(plan.axis) > 1 and not plan.has_one_row
        is_whole = (self.stored_per_element(plan.name, "k") * self.stage_k).denominator == 1
        is_readable = not plan.tensor.backwards and plan.tensor.dtype is plan.shared_type
        return is_whole and is_readable and not (is_repeated or plan.skips_shared)

    def can_pack(self, side: str) -> bool:
        return density(self.problem_type, side) == 1 and self.problem_type.batching not in UNPACKABLE_BATCHINGS

    def stored_per_element(self, name: str, axis: str) -> Fraction:
        return stored_per_element(self.kernel_type, name, axis)

    def unit_bytes(self, name: str) -> int:
        """Return what its descriptors count: an element, or as much of one as its addresses are aligned to."""
        tensor = self.kernel_type.tensors[name]
        return min(tensor.dtype.bytes, tensor.align, UNIT_BYTES[-1])

    def moves_elements(self, name: str) -> bool:
        """Say whether a line in shared memory is not contiguous in the tensor.

        A third dimension then steps along it.
        """
        return self.kernel_type.tensors[name].strided or self.transposes(name)

    def is_k_major(self, side: str) -> bool:
        if not self.operands[side].by_engine:
            return super().is_k_major(side)
        asked: bool | None = self.asked("k_major", side)
        return self.kernel_type.tensors[side].fastest == "k" if asked is None else asked

    @property
    def issuing_waves(self) -> int:
        """The waves that serve each operand."""
        return self.threads // self.target.lanes // (2 if self.solution.engine_separate_waves else 1)

    def halves(self, name: str) -> int:
        return 2 if self.solution.engine_split and name in AXIS_OF else 1

    def slabs(self, name: str, tile: TdmTile) -> int:
        """Return as many slabs as the waves can share evenly, or 0 if not even one can be described."""
        return next(
            (count for count in range(self.issuing_waves, 0, -1) if tile.can_be_cut(count * self.halves(name))), 0
        )

    def unchecked_arrangements(self, name: str) -> Iterator[TdmTile]:
        iterates = name in AXIS_OF and name in self.solution.engine_iterate
        for tile in super().arrangements(name):
            if tile.swizzle == 1:
                yield TdmTile(**{field.name: getattr(tile, field.name) for field in fields(tile)}, iterates=iterates)

    def arrangements(self, side: str) -> Iterator[SharedTile]:
        if not self.operands[side].by_engine:
            return super().arrangements(side)
        return (tile for tile in self.unchecked_arrangements(side) if tile.padding and self.slabs(side, tile))
