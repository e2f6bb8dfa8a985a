"""The copies that are worth pricing for a contraction, and the product that each leaves."""

from collections.abc import Iterator, Mapping
from typing import Any

from gemmsmith.errors import Unsupported
from gemmsmith.problem import Problem, ProblemType
from gemmsmith.problem.tensor import MAX_ALIGN
from gemmsmith.solution.operands.matrices import can_be_gathered, is_matrix
from gemmsmith.solution.operands.reordering import reordering, reordering_refusals
from gemmsmith.solution.parameters import Reordered

_SIDES: tuple[Reordered, ...] = ("a", "b")


def reorderings(problem: Problem, fixed: Mapping[str, Any], workspace_bytes: int) -> Iterator[Reordered]:
    """Yield the values of `Solution.reorder`, other than none, that suit these sizes and could gain something."""
    awkward = [side for side in _SIDES if not _is_like_its_copy(problem.type, side)]
    if not awkward or fixed.get("requires") or not problem.flops:
        return
    offered: list[Reordered] = [*awkward, "ab"]
    for sides in offered:
        if any(reordering_refusals(problem.type, sides)):
            continue
        plan = reordering(problem.type, sides)
        try:
            plan.problem(problem)
        except Unsupported:
            continue
        if sum(plan.copy_bytes(problem, side) for side in sides) <= workspace_bytes:
            yield sides


def _is_like_its_copy(problem_type: ProblemType, side: str) -> bool:
    """Whether an operand is read in whole vectors already, as a matrix or through windows."""
    tensor, contraction = problem_type.tensors[side], problem_type.contraction
    assert contraction
    if contraction.padded_indices(side):
        return can_be_gathered(problem_type, side) and tensor.fastest == "k"
    return is_matrix(problem_type, side) and min(tensor.align, tensor.whole) >= MAX_ALIGN and not tensor.strided
