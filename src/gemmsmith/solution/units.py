"""From logical elements of K to the units in which a tensor is stored.

128 elements of K are 96 bytes of fp6, 64 kept values of a sparse operand, 16 bytes of its metadata and
4 MX scales. Their densities are 3/4, 1/2, 1/8 and 1/32.
"""

from dataclasses import replace
from fractions import Fraction

from gemmsmith.problem import ProblemType
from gemmsmith.problem.encoding import METADATA_DEPTH
from gemmsmith.solution.folding import folded
from gemmsmith.targets import Digit, Layout

WHOLE, HALF = Fraction(1), Fraction(1, 2)


def density(kind: ProblemType, name: str) -> Fraction:
    """Stored units of this tensor for each element of K."""
    side = kind.operand_of(name)
    if name == "metadata":
        return Fraction(1, METADATA_DEPTH)
    if side != name and (scales := kind.scales(side)):
        return Fraction(1, scales.depth)
    dtype = kind.tensors[name].dtype
    return HALF if name == kind.sparse else Fraction(dtype.bits, 8) if dtype.is_sub_byte else WHOLE


def in_blocks(layout: Layout, depth: int) -> Layout:
    """Each register is the block of K that its element lies in, so several may be the same."""
    return folded(layout, "k", depth, ("", 0), ("k", 1))


def rescaled(layout: Layout, ratio: Fraction) -> Layout:
    """The same data, with `ratio` units of K for each that `layout` has. A thread must hold whole units."""
    if ratio == 1:
        return layout
    groups = in_blocks(layout, ratio.denominator).stretched("k", ratio.numerator)
    return replace(groups, register=(Digit("k", ratio.numerator), *(d for d in groups.register if d.axis)))
