"""The boxes in which Hopper's copy engine brings an operand into a stage.

The copy engine writes lines of 128 bytes. A K-major 128 x 64 tile of halves is one box of 128 lines;
in a cluster of two, each work-group fetches 64 of them for both. A tile that is contiguous along M
or N is fetched in whole boxes, so one of 160 halves brings 32 more that nothing multiplies. A sparse
operand holds half as much of K, so its lines may be 64 bytes.
"""

import math
from dataclasses import dataclass, replace

LINE_BYTES = 128
SWIZZLE_PERIOD_BYTES = 8 * LINE_BYTES
MAX_BOX_LINES = 256
GROUP_BOX_LINES = 32  # The end of a group is fetched in boxes of up to this many lines.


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
