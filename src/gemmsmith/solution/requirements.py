"""What a solution requires of the calls that it serves. Its kernels may rely on it, so it is always checked.

    requires=(("k", "multiple", 64), ("beta", "==", 0))     # No code for the end of K, and none to read C.

The subjects are the sizes, strides in elements such as "a.m", "alpha" and "beta", "c_is_d" (1 or 0), and
"intensity": flops for each byte of A, B and D, with C counted too if the problem has one.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from gemmsmith.arithmetic import round_up
from gemmsmith.errors import Unsupported
from gemmsmith.problem import Problem, ProblemType, Strides
from gemmsmith.problem.tensor import MAX_ALIGN
from gemmsmith.solution.parameters import Requirement, Solution
from gemmsmith.solution.refusals import Refusal, Refusals

SIZES = ("m", "n", "k", "batch")
_OF_A_CALL = ("alpha", "beta", "c_is_d")
_RELATIONS: dict[str, Callable[[Any, Any], bool]] = {
    "multiple": lambda actual, value: actual % value == 0,
    "==": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def requirements(solution: Solution) -> tuple[Requirement, ...]:
    """Return those that were asked for, and those that other parameters bring."""
    implied: tuple[Requirement, ...] = (("beta", "==", 1), ("c_is_d", "==", 1)) if solution.atomic_add_c else ()
    return (*solution.requires, *implied)


def known_multiple(solution: Solution, axis: str) -> int:
    """Return a number that is sure to divide this size."""
    facts = (
        value for subject, relation, value in solution.requires if subject == axis and relation in ("multiple", "==")
    )
    return math.lcm(*(max(1, int(value)) for value in facts))


def required_scalars(solution: Solution) -> dict[str, float]:
    return {s: value for s, relation, value in requirements(solution) if s in ("alpha", "beta") and relation == "=="}


def with_known_multiples(problem_type: ProblemType, solution: Solution) -> ProblemType:
    """Return `problem_type` with the longer whole vectors that the required sizes allow."""
    tensors = {}
    for name, tensor in problem_type.tensors.items() if solution.requires and not problem_type.contraction else ():
        length = known_multiple(solution, tensor.fastest)
        one, many = (
            problem_type.stored_sizes(name, {tensor.fastest: n})[tensor.fastest] for n in (length, 1024 * length)
        )
        is_exact = many == 1024 * one  # Rather than rounded up to a block or a byte.
        whole = math.gcd(MAX_ALIGN, (one if is_exact else 1) * tensor.dtype.bytes)
        if whole > tensor.whole:
            tensors[name] = replace(tensor, whole=whole)
    return problem_type.with_tensors(tensors) if tensors else problem_type


def requirement_refusals(problem_type: ProblemType, solution: Solution) -> Refusals:
    for requirement in requirements(solution):
        subject, relation, value = requirement
        said, tensor = _phrase(requirement), subject.partition(".")[0]
        is_count = subject not in ("alpha", "beta", "intensity")
        if not math.isfinite(value) or (is_count and value != int(value)):
            yield Refusal(
                f"the requirement {said} needs a {'whole' if is_count else 'finite'} number; correct it", ["requires"]
            )
        if relation == "multiple" and (value < 1 or not is_count):
            yield Refusal(
                f"the requirement {said} needs a size or stride, and a number of at least 1; correct it", ["requires"]
            )
        if subject in _OF_A_CALL and relation != "==":
            yield Refusal(
                f"the requirement {said} is not one that a kernel can use; compare {subject} with ==", ["requires"]
            )
        if subject not in ("alpha", "beta", "batch") and (
            problem_type.batching == "list" or subject == problem_type.ragged_axis
        ):
            yield Refusal(
                f"the requirement {said} cannot be checked for each group "
                f"of a {problem_type.batching} product; drop it",
                ["requires"],
            )
        if (subject == "c_is_d" or tensor == "c") and not problem_type.epilogue.c:
            yield Refusal(f"the requirement {said} is about C, which this product lacks; drop it", ["requires"])
        if (
            subject in ("alpha", "beta")
            and subject not in problem_type.epilogue.scalars
            and value != (subject == "alpha")
        ):
            yield Refusal(
                f"the requirement {said} cannot hold, as this product has no {subject}; drop it", ["requires"]
            )


def _phrase(requirement: Requirement) -> str:
    subject, relation, value = requirement
    return f"{subject} {'a multiple of' if relation == 'multiple' else relation} {value}"


def _check(solution: Solution, facts: Mapping[str, complex]) -> None:
    for requirement in requirements(solution):
        subject, relation, value = requirement
        if subject in facts and not _RELATIONS[relation](facts[subject], value):
            raise Unsupported(
                f"this solution requires {_phrase(requirement)}, but {subject} is {facts[subject]:.10g}; "
                "use a solution without that requirement"
            )


def check_problem(solution: Solution, problem: Problem, strides: Mapping[str, Strides] | None = None) -> None:
    """Refuse sizes, and strides if they are given, that break a requirement."""
    if not solution.requires:
        return
    problem_type, sizes = problem.type, problem.sizes
    matrices = {name: problem_type.tensors[name] for name in "abcd" if name in problem_type.tensors}
    moved = problem.batch * sum(
        math.prod(problem.stored_sizes(name)[axis] for axis in t.axes) * t.dtype.bytes for name, t in matrices.items()
    )
    facts: dict[str, complex] = {**sizes, "intensity": problem.flops / max(moved, 1)}
    for name, tensor in matrices.items():
        for axis in (*tensor.axes, "batch"):
            if strides and sizes[axis] > 1:  # The stride of an axis of length one is never used.
                facts[f"{name}.{axis}"] = strides[name].along(axis) * 8 / tensor.dtype.bits
        if tensor.dtype.is_sub_byte and f"{name}.k" in facts:
            facts[f"{name}.k"] = 1
    _check(solution, facts)


def restricts_calls(solution: Solution) -> bool:
    """Say whether `check_call` has anything to check."""
    return any(subject in _OF_A_CALL for subject, _, _ in requirements(solution))


def check_call(
    solution: Solution, addresses: Mapping[str, int], strides: Mapping[str, Strides], scalars: Mapping[str, float]
) -> None:
    """Refuse a call whose scalars, as kernels take them, or whose C and D break a requirement."""
    facts: dict[str, complex] = {}
    for name in scalars.keys() & {"alpha", "beta"}:
        imaginary = scalars.get(f"{name}.imag", 0)
        facts[name] = complex(scalars[name], imaginary) if imaginary else scalars[name]
    if "c" in strides:
        facts["c_is_d"] = int(addresses.get("c") == addresses["d"] and strides["c"] == strides["d"])
    _check(solution, facts)


def conforming(problem: Problem, solution: Solution) -> Problem:
    """Return a dense problem of the same type, with sizes near these, that meets the requirements on sizes."""

    def candidates(axis: str, own: list[Requirement]) -> Iterator[int]:
        step = math.lcm(known_multiple(solution, axis), problem.type.k_multiple if axis == "k" else 1)
        yield round_up(problem.sizes[axis], step)
        for _, _, value in own:
            yield from (round_up(int(value), step) + more for more in (0, step, -step))

    sizes = {}
    for axis in SIZES:
        own = [requirement for requirement in solution.requires if requirement[0] == axis]
        passing = (n for n in candidates(axis, own) if n >= 0 and all(_RELATIONS[r](n, v) for _, r, v in own))
        if (size := next(passing, None)) is None:
            raise Unsupported(f"no {axis} meets all of {', '.join(map(_phrase, own))}; drop one of them")
        sizes[axis] = size
    return replace(problem, m=sizes["m"], n=sizes["n"], k=sizes["k"], batch=sizes["batch"])
