"""Problems that are contractions, from an ordinary problem type and the sizes of the indices.

problem_type = contraction_type(dense_problem(1, 1, 1, F32).type, Contraction.of(a="ikl", b="ljk", d="ij"))
contraction_problem(problem_type, {"i": 64, "j": 32, "k": 3, "l": 8}).densely_packed()
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gemmsmith.problem.contraction import AXES, Bound, Contraction, Extents
from gemmsmith.problem.problem import Problem
from gemmsmith.problem.problem_type import ProblemType


def contraction_type(problem_type: ProblemType, contraction: Contraction) -> ProblemType:
    """Return the types and epilogue of `problem_type`, for any sizes.

    A matrix that `problem_type` has as strided stays so.
    """
    tensors = {}
    for name, tensor in problem_type.tensors.items():
        letters = contraction.indices_of(name)
        axes = "".join(sorted(tensor.axes, key=lambda axis: letters.find(contraction.along(axis)[:1] or " ")))
        leading = contraction.along(axes[-1])[:1] if axes else ""
        mirrored = getattr(contraction, f"mirrored_{name}", "")
        dense = [letter for letter in letters if letter in contraction.batch + "".join(map(contraction.along, axes))]
        is_unit = [leading] == dense[-1:] and leading not in mirrored + contraction.padded_indices(name)
        tensors[name] = replace(tensor, axes=axes, strided=tensor.strided or bool(leading and not is_unit))
    problem_type = replace(problem_type, contraction=contraction, batching="strided" if contraction.batch else "single")
    return problem_type.with_tensors(tensors).for_any_size()


def contraction_problem(problem_type: ProblemType, sizes: Mapping[str, int], bounds: Sequence[Bound] = ()) -> Problem:
    assert problem_type.contraction
    extents = Extents(tuple(sorted(sizes.items())), tuple(bounds))
    m, n, k, batch = (extents.size(problem_type.contraction.along(axis)) for axis in AXES)
    problem = Problem(problem_type, m, n, k, batch, extents)
    extents.check(problem_type.contraction, problem.sizes)
    return problem
