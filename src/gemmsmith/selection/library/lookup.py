"""Choosing with a tuned library: the exact size, then a neighbour that is predicted to win, then the cost model.

A neighbour's solution won by some margin at its own size. The cost model says how much better or worse
it suits the new size than that one, and it is chosen if some of the margin is left.
"""

import heapq
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal

from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.problem import Problem, ProblemType
from gemmsmith.selection.cost import estimate_microseconds
from gemmsmith.selection.library.entries import Entry, Library
from gemmsmith.selection.library.mirror import can_mirror, mirrored_problem, mirrored_solution
from gemmsmith.selection.ranking import ranked, reserves
from gemmsmith.selection.standard_sizes import standard_problem
from gemmsmith.solution import Solution, geometry
from gemmsmith.solution.requirements import check_problem, restricts_calls
from gemmsmith.targets import Chip, Target

CONSIDERED = 16
NEIGHBOURS = 4
TRIES_BEFORE_RESERVES = 5
MAX_DOUBLINGS = 2.0  # Summed over the sizes. Further away, an entry says nothing.
LEAST_SIZE = 8  # Smaller sizes all fill a single row of the smallest tile.
DOUBT_PER_DOUBLING = 0.02
ASSUMED_MARGIN = 0.97  # Of an imported entry, which has no time for our default beside it.


@dataclass(frozen=True)
class Choice:
    solution: Solution
    reason: Literal["exact", "neighbour", "model"]
    entry: Entry | None = None


def choices(
    library: Library, problem: Problem, target: Target, chip: Chip, fixed: Mapping[str, Any] | None = None
) -> Iterator[Choice]:
    """Best first. The cost model runs only if the caller reads past an exact entry."""
    fixed = fixed or {}
    # A batch-invariant product must have one solution for every M, which entries by size would undo.
    related = [] if problem.type.batch_invariant else _nearest(library, problem, target, chip)
    exact = [entry for entry in related if _is_exact(entry, problem, chip)]
    for entry in sorted(exact, key=lambda entry: entry.basis != "measured"):
        if is_usable(entry.solution, problem, target, fixed):
            yield Choice(entry.solution, "exact", entry)
    if (standard := standard_problem(problem)) != problem and related:
        related = _nearest(library, standard, target, chip)
    modelled = ranked(standard, target, chip, fixed)
    predicted = [
        (_predicted_ratio(entry, standard, modelled[0], target, chip), entry)
        for entry in related[:NEIGHBOURS]
        if entry not in exact and is_usable(entry.solution, problem, target, fixed)
    ]
    for ratio, entry in sorted(predicted, key=lambda pair: pair[0]):
        if ratio < 1:
            yield Choice(entry.solution, "neighbour", entry)
    best, rest = modelled[:TRIES_BEFORE_RESERVES], modelled[TRIES_BEFORE_RESERVES:]
    spare = reserves(standard, target, chip, fixed) if best[0].loop == "copy_engine" else ()
    further = (solution for solution in spare if solution not in best)
    yield from (Choice(solution, "model") for solution in chain(best, further, rest))


def singled_out(library: Library, problem_type: ProblemType, target: Target) -> set[tuple[int, ...]] | None:
    """Give the M, N, K and batch for which `choices` may differ from the standard size's, or None if any may."""
    entries = library.related(target.name, problem_type)
    sizes = {tuple(entry.problem.sizes.values()) for entry in entries}
    if can_mirror(problem_type):
        mirrored = library.related(target.name, mirrored_problem(Problem(problem_type, 0, 0, 0)).type)
        sizes |= {tuple(mirrored_problem(entry.problem).sizes.values()) for entry in mirrored}
        entries += mirrored
    return None if any(entry.solution.requires for entry in entries) else sizes


def _nearest(library: Library, problem: Problem, target: Target, chip: Chip) -> list[Entry]:
    """Nearest first, among the entries for the product as it is and for its transpose."""

    def near(wanted: Problem, entries: list[Entry]) -> list[Entry]:
        def remoteness(entry: Entry) -> tuple[float, bool, bool]:
            own = entry.problem
            return (
                doublings(own, wanted),
                (own.m, own.n, own.k) != (wanted.m, wanted.n, wanted.k),
                entry.device != chip.name,
            )

        return heapq.nsmallest(CONSIDERED, entries, key=remoteness)

    found = near(problem, library.related(target.name, problem.type))
    if can_mirror(problem.type):
        mirror = mirrored_problem(problem)
        for entry in near(mirror, library.related(target.name, mirror.type)):
            found.append(
                replace(entry, problem=mirrored_problem(entry.problem), solution=mirrored_solution(entry.solution))
            )
    return near(problem, found)


def _is_exact(entry: Entry, problem: Problem, chip: Chip) -> bool:
    if entry.problem.sizes != problem.sizes or entry.device not in ("", chip.name):
        return False
    return entry.basis == "imported" or entry.problem == problem  # Other tools' keys say nothing of alignment.


def is_usable(solution: Solution, problem: Problem, target: Target, fixed: Mapping[str, Any]) -> bool:
    if any(getattr(solution, name) != value for name, value in fixed.items()):
        return False
    if solution.is_atomic and not fixed.keys() & {"split_algorithm", "stream_k_atomic"}:
        return False
    if solution.disable or restricts_calls(solution):  # Wrong on purpose, or right only for some calls.
        return False
    try:
        geometry(problem.type, solution, target)
        check_problem(solution, problem)
    except Unsupported:
        return False
    return True


def doublings(one: Problem, other: Problem) -> float:
    pairs = ((one.m, other.m), (one.n, other.n), (one.k, other.k))
    sizes = sum(abs(math.log2(max(x, LEAST_SIZE) / max(y, LEAST_SIZE))) for x, y in pairs)
    return sizes + abs(math.log2(max(one.batch, 1) / max(other.batch, 1)))


def _predicted_ratio(entry: Entry, problem: Problem, default: Solution, target: Target, chip: Chip) -> float:
    """Return the time of the entry's solution over that of the default, at the problem's size."""
    distance = doublings(entry.problem, problem)
    if distance > MAX_DOUBLINGS:
        return math.inf
    theirs, ours = (geometry(problem.type, solution, target) for solution in (entry.solution, default))
    try:
        here, there = (
            estimate_microseconds(size, theirs, chip) / estimate_microseconds(size, ours, chip)
            for size in (problem, replace(entry.problem, type=problem.type))
        )
    except (InvalidInput, Unsupported):  # An imported entry may have sizes that this type of product cannot.
        return math.inf
    margin = ASSUMED_MARGIN
    if entry.microseconds and entry.default_microseconds:
        margin = entry.microseconds / entry.default_microseconds
    # Where the model wrongly put the winner behind, it is forgiven as much here, but only for the same kernels.
    forgiven = max(there, 1) if entry.problem.type == problem.type or entry.basis == "imported" else 1
    return here / forgiven * margin * (1 + DOUBT_PER_DOUBLING * distance)
