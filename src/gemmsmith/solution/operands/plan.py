"""How each tensor that is streamed along K gets from global memory to the matrix instruction.

    source ▶ transport ▶ transforms ▶ the instruction, from shared memory or from registers

There is a plan for "a" and "b", and for their "a_scales", "b_scales" and "metadata" if they have any. Both main
loops read them. For example, mxfp4 weights on gfx942 are dense, come by threads, and are widened to f16 before they
are written to shared memory. The instruction takes them from registers.

A tensor is counted in its own stored units, as `units` describes.
"""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from gemmsmith.problem import DType, Tensor
from gemmsmith.problem.encoding import METADATA_DEPTH
from gemmsmith.solution.operands.scales import ScalePlan
from gemmsmith.solution.operands.units import WHOLE
from gemmsmith.targets.target import Place

AXIS_OF = {"a": "m", "b": "n"}

Source = Literal[
    "dense",  # A matrix, where the caller has it.
    "packed",  # The copy that an auxiliary kernel left in the workspace.
    "shuffled",  # A matrix in the order of `problem.shuffles`.
    "gathered",  # A matrix whose rows are picked by an index.
    "contraction",  # A tensor whose rows and depths are each made of several indices.
]
Transport = Literal[
    "threads",  # Loaded into registers, and then written to shared memory.
    "direct",  # Loaded into the registers that the instruction reads.
    "copy",  # Copied by the threads straight to shared memory: `cp.async`, or direct-to-LDS.
    "tma",
    "tdm",
]
Transform = Literal[
    "convert",  # It is rounded or widened to another type.
    "unpack",  # Its sub-byte values are given whole bytes.
    "expand",  # The zeros of a sparse operand are put back, for an instruction that is dense.
    "decode",  # It stays as it is stored until it is in the instruction's registers, and is dequantised there.
]


@dataclass(frozen=True, kw_only=True)
class OperandPlan:
    name: str
    side: str  # The operand that it is, or belongs to.
    tensor: Tensor  # As the main kernel reads it.
    density: Fraction  # Stored units for each element of K.
    source: Source
    transport: Transport = "threads"
    transforms: frozenset[Transform] = frozenset()
    shared_type: DType  # In which it waits in shared memory.
    taken_from: Place = "registers"  # By the instruction.
    scales: ScalePlan | None = None  # Set where this tensor is an operand's scales or zero points.
    sharers: int = 1  # The work-groups of a cluster that need the same tile of it.

    @property
    def axis(self) -> str:
        """The axis of its rows."""
        return AXIS_OF[self.side]

    @property
    def is_copied(self) -> bool:
        return self.transport == "copy"

    @property
    def by_engine(self) -> bool:
        """Whether a copy engine brings it, so that no thread loads it."""
        return self.transport in ("tma", "tdm")

    @property
    def skips_shared(self) -> bool:
        return self.transport == "direct"

    @property
    def is_widened(self) -> bool:
        return "unpack" in self.transforms

    @property
    def has_one_row(self) -> bool:
        """Whether one scale serves all the tile's rows."""
        return self.scales is not None and self.scales.has_one_row

    @property
    def shared_density(self) -> Fraction:
        return WHOLE if self.is_widened else self.density

    def stored_depth(self, depth: int) -> int:
        """Return the units that it stores for this much of K."""
        return depth * self.density.numerator // self.density.denominator

    def block(self, axis: str) -> int:
        """Return the elements of the operand, along `axis`, that one scale or one byte of metadata describes."""
        if self.scales:
            return self.scales.blocks.block(axis)
        return METADATA_DEPTH if self.name == "metadata" and axis == "k" else 1
