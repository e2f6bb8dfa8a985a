"""The geometry of one operand's block scales, for a tile of any loop."""

from dataclasses import dataclass
from typing import Any

from gemmsmith.problem import BlockScales, ProblemType
from gemmsmith.problem.dtypes import E8M0


@dataclass(frozen=True, kw_only=True)
class ScalePlan:
    blocks: BlockScales
    axis: str  # That of the operand's rows.
    has_one_row: bool  # A whole tile lies in one block of rows.
    is_halved: bool  # Each scale is applied to the sums in two halves, which keeps products of scales in range.

    @property
    def depth(self) -> int:
        return self.blocks.depth

    def entry(self, row: Any, block: Any) -> dict[str, Any]:
        """Return where the tensor holds the scale of this row and this block of K, for ints or IR values."""
        group = self.blocks.interleave
        return {self.axis: row // self.blocks.rows * group + block % group, "k": block // group}


def scale_plan(problem_type: ProblemType, side: str, axis: str, tile_rows: int) -> ScalePlan | None:
    if not (blocks := problem_type.scales(side)):
        return None
    both_are_scaled = bool(problem_type.scales_a and problem_type.scales_b)
    return ScalePlan(
        blocks=blocks,
        axis=axis,
        has_one_row=blocks.rows > 1 and blocks.rows % tile_rows == 0,
        is_halved=both_are_scaled and blocks.tensor.dtype is E8M0 and not blocks.dequantized,
    )
