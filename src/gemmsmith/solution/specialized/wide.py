"""The warp-specialised loop for the types that `wgmma` lacks: f32, f64 and complex.

The producer and the ring are the usual ones. A worker is a warp with `mma.sync` in f64, or a single thread with
multiply-adds. It reads its factors from the swizzled stages with plain loads, so either axis of an operand may be the
contiguous one. The consumers meet at no barrier, and work out no global address.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from gemmsmith.problem import Tensor
from gemmsmith.solution.operands.plan import AXIS_OF
from gemmsmith.solution.parameters import LoopName
from gemmsmith.solution.refusals import Refusal, Refusals, not_a_multiple
from gemmsmith.solution.specialized.boxes import LINE_BYTES
from gemmsmith.solution.specialized.checks import specialized_refusals
from gemmsmith.solution.specialized.geometry import SpecializedGeometry
from gemmsmith.solution.specialized.pair_checks import SWIZZLED_LINES
from gemmsmith.solution.specialized.registers import WARPGROUP_WAVES
from gemmsmith.targets import MAX_ACCESS_BYTES

PASS_MULTIPLY_ADDS = 1024  # 16 KiB of code. An H100 runs twice as many 1 to 2% slower, and four times as many 10%.

# The lanes of a matrix instruction take a line's depths in another order, on which A and B agree, so that no read has
# a bank conflict in either layout. By an element's bytes: where each bit of the instruction's depth leads, under xor.
_DEPTH_BITS = {8: (3, 12, 2, 4), 16: (2, 4, 1)}


@dataclass(frozen=True)
class WideGeometry(SpecializedGeometry):
    loop: ClassVar[LoopName] = "specialized wide"

    @property
    def multiplies_from_shared(self) -> bool:
        return False

    def fills_past_edge(self, side: str) -> bool:
        return True

    def _packed(self, side: str) -> Tensor:
        """With `k_major=False` it is turned, unless a group or a half would then start in the middle of a vector."""
        packed, axis = super()._packed(side), AXIS_OF[side]
        starts_anywhere = axis == self.problem_type.ragged_axis or (side == "b" and self.gathers_pairs)
        is_turned = self.solution.of("k_major", side) is False and not starts_anywhere
        return replace(packed, axes="k" + axis) if is_turned else packed

    @property
    def has_lone_workers(self) -> bool:
        """Whether each thread multiplies for itself."""
        return self.instruction.d.threads == 1

    @property
    def element_bytes(self) -> int:
        return self.problem_type.acc_type.bytes

    def read_width(self, side: str) -> int:
        """Return the neighbouring elements that one read brings. A matrix instruction's lie in distant registers."""
        if not self.has_lone_workers:
            return 1
        axis, widest = AXIS_OF[side], MAX_ACCESS_BYTES // self.element_bytes
        return widest if self.kernel_type.tensors[side].fastest == "k" else math.gcd(widest, self.repeats(axis))

    def vector_width(self, axis: str) -> int:
        side = "a" if axis == "m" else "b"
        return self.read_width(side) if self.kernel_type.tensors[side].fastest == axis else 1

    @property
    def pass_depth(self) -> int:
        """As much of K as the consumer's innermost code multiplies: a line, unless multiply-adds make that too long."""
        line, widest = LINE_BYTES // self.element_bytes, MAX_ACCESS_BYTES // self.element_bytes
        if not self.has_lone_workers:
            return line
        affordable = PASS_MULTIPLY_ADDS // (self.accumulator.registers * self.problem_type.acc_type.parts**2)
        return min(line, 1 << (max(affordable, widest).bit_length() - 1))

    def offset(self, side: str, row: Any, depth: Any) -> Any:
        """Return the bytes from the start of an operand's boxes to an element, for ints, arrays or IR values."""
        boxes = self.boxes(side)
        line, along = (row, depth) if boxes.axes[1] == "k" else (depth, row)
        swizzled = (along % boxes.line_length * self.element_bytes) ^ (line % SWIZZLED_LINES * MAX_ACCESS_BYTES)
        return along // boxes.line_length * boxes.box_bytes + line * boxes.line_bytes + swizzled

    def permuted(self, depth: Any) -> Any:
        """Return the depth, within a pass, that the instruction counts as `depth`."""
        if self.has_lone_workers:
            return depth
        result = 0
        for bit, image in enumerate(_DEPTH_BITS[self.element_bytes]):
            result = result ^ (((depth >> bit) & 1) * image)
        return result

    @cached_property
    def consumer_words(self) -> int:
        """The sums, the factors of the step that is multiplied, and those of one operand that are being read."""
        words = [self.factor(side).registers * self.element_bytes // 4 for side in "ab"]
        return self.accumulator_words + sum(words) + max(words)


def wide_refusals(g: WideGeometry) -> Refusals:
    kernel_type = g.kernel_type
    if g.gathered or kernel_type.is_encoded or kernel_type.ragged_axis == "k":
        yield Refusal(
            f"in {kernel_type.acc_type} the copy engine takes only whole dense matrices; use loop=cooperative", ["loop"]
        )
    if g.consumer_waves % WARPGROUP_WAVES:
        yield Refusal(
            f"workers_m x workers_n makes {g.consumer_waves} waves; use a multiple of {WARPGROUP_WAVES}",
            ["workers_m", "workers_n"],
        )
    for name in ("workers_m", "workers_n") if g.has_lone_workers else ():
        yield from not_a_multiple(name, getattr(g.solution, name), SWIZZLED_LINES, "the swizzle's period")
    if g.solution.store == "bulk":
        yield Refusal("store=bulk needs the wide boxes of wgmma's results; use store=direct", ["store"])
    yield from specialized_refusals(g)
