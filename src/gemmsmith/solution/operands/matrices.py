"""Which tensors of a contraction are plain matrices, that a descriptor of the copy engine can hold."""

from dataclasses import replace

from gemmsmith.problem import ProblemType
from gemmsmith.problem.contraction import Contraction
from gemmsmith.solution.operands.plan import AXIS_OF

MAX_BATCH_RUNS = 3  # A descriptor has five dimensions.


def is_matrix(problem_type: ProblemType, name: str) -> bool:
    """Say whether one stride walks its rows and one its columns, with no padding. Its batch may take several."""
    if not (contraction := problem_type.contraction):
        return True
    runs = [len(contraction.runs(name, axis)) for axis in problem_type.tensors[name].axes]
    is_padded = any(padding.side == name for padding in contraction.padded)  # One with no index may hide it all.
    return max(runs, default=0) <= 1 and not is_padded and len(contraction.runs(name, "batch")) <= MAX_BATCH_RUNS


def can_be_gathered(problem_type: ProblemType, side: str) -> bool:
    """Say whether threads can copy it in units of 16 bytes, at offsets of 32 bits."""
    tensor, contraction = problem_type.tensors[side], problem_type.contraction
    is_spaced = side == "b" and contraction is not None and contraction.interleave > 1
    return min(tensor.align, tensor.whole) >= 16 and not (tensor.strided or tensor.far or is_spaced)


def with_packed(contraction: Contraction, side: str) -> Contraction:
    """Once it is packed, an operand walks each axis with one stride."""
    letters = "".join(contraction.along(axis)[1:] for axis in (AXIS_OF[side], "k", "batch"))
    joined = tuple(dict.fromkeys((*contraction.joined, *(f"{side}.{letter}" for letter in letters))))
    return replace(contraction, joined=joined, interleave=1 if side == "b" else contraction.interleave)
