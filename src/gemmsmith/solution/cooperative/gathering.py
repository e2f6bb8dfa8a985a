"""Which vectors of a contraction's operand the threads load.

Where A and B are contiguous along different summed indices, K starts with a short piece of A's, and B's comes
next. With `interleave` = 2, B's neighbours in memory lie two apart along K. It is loaded in vectors all the same,
whose elements part in shared memory:

    position along K    0 1 2 3 4 5 6 7
    A's vector          0 0 1 1 2 2 3 3
    B's vector          0 1 0 1 0 1 0 1
"""

import math

from gemmsmith.problem import ProblemType
from gemmsmith.solution.folding import folded
from gemmsmith.targets import Layout


def _spacing(problem_type: ProblemType, side: str) -> int:
    return problem_type.contraction.interleave if problem_type.contraction and side == "b" else 1


def widest_gather(problem_type: ProblemType, side: str, stage_k: int) -> int:
    """A vector stays within one run of indices, and within one stage."""
    whole = problem_type.tensors[side].whole_elements
    spacing = _spacing(problem_type, side)
    return whole if spacing == 1 else 1 if stage_k % spacing else math.gcd(whole, stage_k // spacing)


def gathered_layout(problem_type: ProblemType, side: str, layout: Layout, width: int) -> Layout:
    """`layout` has vectors of `width` side by side. The result has them where they lie in the tile."""
    spacing = _spacing(problem_type, side)
    if 1 in (spacing, width):
        return layout
    vectors = folded(layout, "k", width, ("k", spacing), ("vector", 1))
    return folded(vectors, "vector", spacing, ("k", 1), ("k", spacing * width))
