"""The warp-specialised loop on a chip that has TMA but no `wgmma`, such as sm_120.

The producer and the ring are Hopper's. A worker is one warp, which takes both factors from the stage with matrix loads
and multiplies them with `mma.sync`. Eight warps on a 128 x 128 tile hold 64 sums a thread, so no registers move.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from gemmsmith.arithmetic import round_up
from gemmsmith.problem import ProblemType
from gemmsmith.problem.dtypes import F32, I32
from gemmsmith.solution.instructions import matrix_instructions
from gemmsmith.solution.parameters import LoopName
from gemmsmith.solution.refusals import Refusal, Refusals
from gemmsmith.solution.specialized.checks import specialized_refusals
from gemmsmith.solution.specialized.geometry import SpecializedGeometry
from gemmsmith.solution.specialized.registers import REGISTER_STEP
from gemmsmith.targets import MatrixInstruction, Target

SCHEDULERS = 4  # Each has a quarter of the registers, for every fourth warp.


def warp_instruction(problem_type: ProblemType, target: Target) -> MatrixInstruction | None:
    """The instruction for these operands, if matrix loads can feed it with them as they are stored."""
    scales = [found for side in "ab" if (found := problem_type.scales(side))]
    is_plain = not (problem_type.sparse or problem_type.a.dtype.is_sub_byte or problem_type.b.dtype.is_sub_byte)
    if not is_plain or any(found.tensor.dtype is not F32 or found.dequantized for found in scales):
        return None
    rows = matrix_instructions(problem_type, target, swap=False) if problem_type.acc_type in (F32, I32) else ()
    return rows[0] if rows else None


@dataclass(frozen=True)
class WarpGeometry(SpecializedGeometry):
    loop: ClassVar[LoopName] = "specialized warps"

    def fills_past_edge(self, side: str) -> bool:
        return True

    @property
    def consumer_words(self) -> int:
        """The sums, and the factors and scales of the step that is multiplied and of the one that is being read."""
        factors = sum(self.factor(side).registers * self.multiplied_type(side).bytes // 4 for side in "ab")
        return self.accumulator_words + 2 * (factors + self.scale_words)

    @property
    def even_registers(self) -> int:
        waves = self.solution.occupancy * self.threads // self.target.lanes
        share = self.target.registers_per_unit // (round_up(waves, SCHEDULERS) * self.target.lanes)
        return share // REGISTER_STEP * REGISTER_STEP

    @cached_property
    def register_split(self) -> None:
        return None


def warp_refusals(g: WarpGeometry) -> Refusals:
    sources = {g.operands[side].source for side in "ab"}
    if not warp_instruction(g.problem_type, g.target) or g.instruction.d.threads == 1 or sources - {"dense", "packed"}:
        yield Refusal(
            f"on {g.target.name} the copy engine feeds only matrix instructions, with dense matrices of 8 to 32 bits "
            "and block scales in f32; use loop=cooperative",
            ["loop", "instruction"],
        )
    if g.solution.store == "bulk":
        yield Refusal("store=bulk needs wide boxes, but a warp's instruction has 8 columns; use store=remap", ["store"])
    yield from specialized_refusals(g)
