"""Tensile's Assert parameters, as the `requires` of a solution."""

from collections.abc import Iterator, Mapping
from typing import Any

from gemmsmith.errors import Unsupported
from gemmsmith.problem import ProblemType
from gemmsmith.problem.contraction import AXES

Predicates = Iterator[tuple[str, str, float]]

MULTIPLES = {
    "m": "AssertFree0ElementMultiple",
    "n": "AssertFree1ElementMultiple",
    "k": "AssertSummationElementMultiple",
}
_SIZE_TESTS = {"Equal": "==", "GreaterThan": ">", "LessThan": "<", "Multiple": "multiple"}


def requirements(asked: Mapping[str, Any], fields: Mapping[str, Any], problem_type: ProblemType | None) -> Predicates:
    # The host does not see a group's sizes, so its kernels take any.
    if not (problem_type and problem_type.batching == "list"):
        yield from ((axis, "multiple", asked[name]) for axis, name in MULTIPLES.items() if asked.get(name, 1) > 1)
    whole = "k" * (not asked.get("LoopTail", True)) + "mn" * (asked.get("EdgeType") == "None")
    for axis in whole:
        if f"tile_{axis}" not in fields:
            raise Unsupported(f"LoopTail=False and EdgeType=None are about whole tiles; give tile_{axis} too")
        yield axis, "multiple", fields[f"tile_{axis}"]
    yield from _sizes(asked, problem_type)
    yield from _strides(asked, problem_type)
    for name, subject in (("AssertAlphaValue", "alpha"), ("AssertBetaValue", "beta"), ("AssertCEqualsD", "c_is_d")):
        if asked.get(name):
            yield subject, "==", int(asked[name])
    for name, relation in (("AssertAIGreaterThanEqual", ">="), ("AssertAILessThanEqual", "<=")):
        if asked.get(name, -1) > 0:
            yield "intensity", relation, asked[name]


def _axes(problem_type: ProblemType | None) -> list[str]:
    """List the axes by Tensile's index, which has the batch between N and K. A part of an axis has none."""
    if not (problem_type and problem_type.contraction):
        return ["m", "n", "k"] if problem_type and problem_type.batching == "single" else ["m", "n", "batch", "k"]
    whole = {problem_type.contraction.along(axis): axis for axis in AXES}
    return [
        whole.get(letter, "") for letter in (*problem_type.contraction.d[::-1], *sorted(problem_type.contraction.k))
    ]


def _sizes(asked: Mapping[str, Any], problem_type: ProblemType | None) -> Predicates:
    axes = _axes(problem_type)
    for test, relation in _SIZE_TESTS.items():
        for index, value in asked.get(f"AssertSize{test}", ()):
            if not 0 <= index < len(axes) or (value == 0 and test == "Multiple"):
                raise Unsupported(f"AssertSize{test} has {index}: {value}; the indices run from 0 to {len(axes) - 1}")
            if value >= 0 and axes[index]:
                yield axes[index], relation, value


def _strides(asked: Mapping[str, Any], problem_type: ProblemType | None) -> Predicates:
    for tensor in "" if problem_type and problem_type.contraction else "abcd":
        name = f"AssertStride{tensor.upper()}Equal"
        for position, value in asked.get(name, ()):
            if problem_type is None or not 0 <= position <= 2:
                raise Unsupported(f"{name} needs a problem, and positions from 0 to 2; use `requires` instead")
            if value >= 0 and tensor in problem_type.tensors:
                yield f"{tensor}.{(*problem_type.tensors[tensor].axes[::-1], 'batch')[position]}", "==", value
