"""From logical elements of K to the units in which a tensor is stored.

128 elements of K are 96 bytes of fp6, 64 kept values of a sparse operand, 16 bytes of its metadata and
4 MX scales. Their densities are 3/4, 1/2, 1/8 and 1/32.
"""

from dataclasses import replace
from fractions import Fraction

from gemmsmith.problem import ProblemType
from gemmsmith.problem.problem_type import BLOCK_PARTS
from gemmsmith.solution.folding import folded
from gemmsmith.targets import Digit, Layout

WHOLE, HALF = Fraction(1), Fraction(1, 2)
_WHOLE_BLOCKS = 1 << 20  # A size that no block of scales, metadata or packed bits cuts short.


def stored_per_element(problem_type: ProblemType, name: str, axis: str) -> Fraction:
    """Return the ratio along the tensor's own axis, where interleaved scales have four blocks of K in each row."""
    return Fraction(problem_type.stored_sizes(name, {axis: _WHOLE_BLOCKS})[axis], _WHOLE_BLOCKS)


def density(problem_type: ProblemType, name: str) -> Fraction:
    """Stored units of this tensor for each element of K, wherever they lie."""
    scales = problem_type.scales(name[0]) if name.endswith(BLOCK_PARTS) else None
    return Fraction(1, scales.depth) if scales else stored_per_element(problem_type, name, "k")


def in_blocks(layout: Layout, depth: int) -> Layout:
    """Each register is the block of K that its element lies in, so several may be the same."""
    return folded(layout, "k", depth, ("", 0), ("k", 1))


def rescaled(layout: Layout, ratio: Fraction) -> Layout:
    """Return the same data, with `ratio` units of K for each that `layout` has. A thread must hold whole units."""
    if ratio == 1:
        return layout
    groups = in_blocks(layout, ratio.denominator).stretched("k", ratio.numerator)
    return replace(groups, register=(Digit("k", ratio.numerator), *(d for d in groups.register if d.axis)))
