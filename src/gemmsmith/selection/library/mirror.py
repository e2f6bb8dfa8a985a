"""The same product seen transposed: D = A B is also D' = B' A', in the same memory.

That is how a column-major BLAS call becomes a row-major one. A and B change places, and so do M and N.
"""

from dataclasses import fields, replace
from typing import Any

from gemmsmith.arithmetic import round_up
from gemmsmith.problem import BlockScales, Epilogue, Problem, ProblemType, Tensor
from gemmsmith.solution import Solution
from gemmsmith.solution.specialized.stores import STORE_ROWS

_AXES = str.maketrans("mn", "nm")
_OPERANDS = str.maketrans("ab", "ba")
_NAMING_OPERANDS = ("evict_first", "engine_operands", "engine_iterate")
_OTHER = {"a": "b", "b": "a", "m": "n", "n": "m"}


def _other_name(name: str) -> str:
    stem, joint, last = name.rpartition("_")
    return stem + joint + _OTHER.get(last, last)


def _turned(value: Any) -> Any:
    if isinstance(value, BlockScales):
        return replace(value, tensor=_turned(value.tensor), zeros=_turned(value.zeros))
    return replace(value, axes=value.axes.translate(_AXES)) if isinstance(value, Tensor) else value


def _exchanged(value: Any) -> dict[str, Any]:
    """Return the fields of a dataclass, with each `x_a` for `x_b`, each `x_m` for `x_n`, and each tensor turned."""
    own = {field.name: _turned(getattr(value, field.name)) for field in fields(value)}
    return {name: own.get(_other_name(name), item) for name, item in own.items()}


def can_mirror(problem_type: ProblemType) -> bool:
    return problem_type.batching in ("single", "strided", "pointers") and not (
        problem_type.contraction or problem_type.epilogue.function
    )


def mirrored_problem(problem: Problem) -> Problem:
    problem_type = problem.type
    steps, own = _exchanged(problem_type.epilogue), _exchanged(problem_type)
    steps["bias_source"] = _other_name(problem_type.epilogue.bias_source)
    own |= {"sparse": _other_name(problem_type.sparse), "epilogue": Epilogue(**steps)}
    return replace(problem, type=ProblemType(**own), m=problem.n, n=problem.m)


def mirrored_solution(solution: Solution) -> Solution:
    s = solution
    if s.tile_rows and s.instruction:  # Only M can vary, so the mirror image is compiled for this one height.
        rows = min(round_up(s.tile_rows, STORE_ROWS), s.tile_m)
        s = replace(s, tile_m=rows, tile_rows=0, instruction=(s.instruction[0], rows, *s.instruction[2:]))
    changes = {
        "swap": s.instruction is not None and not s.swap,
        "blocks_m": max(1, s.instruction[3] // s.blocks_m) if s.instruction else 1,
        "lanes_m": 0,  # Its counterpart depends on the wave's width, so it is derived again.
        "mapping": -s.mapping,
        **{name: "".join(sorted(getattr(s, name).translate(_OPERANDS))) for name in _NAMING_OPERANDS},
        "stagger_mapping": 1 - s.stagger_mapping if s.stagger and s.stagger_mapping < 2 else s.stagger_mapping,
        "requires": tuple((_other_subject(subject), *rest) for subject, *rest in s.requires),
    }
    return Solution(**{**_exchanged(s), **changes})


def _other_subject(subject: str) -> str:
    return ".".join(_OTHER.get(part, part) for part in subject.split("."))
