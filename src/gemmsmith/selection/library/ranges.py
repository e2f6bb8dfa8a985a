"""A library as a table of ranges of M, for launchers that have no cost model."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from gemmsmith.errors import Unsupported
from gemmsmith.problem import Problem
from gemmsmith.problem.problem import MAX_SIZE
from gemmsmith.selection.cost import estimate_microseconds
from gemmsmith.selection.library.entries import Entry
from gemmsmith.selection.library.lookup import CONSIDERED, doublings
from gemmsmith.selection.standard_sizes import standard_rows
from gemmsmith.solution import geometry
from gemmsmith.solution.requirements import check_problem
from gemmsmith.targets import Target

LAST_RANKED_ROWS = 8192  # Or twice the largest entry's M. The last range has no end.


class Range(NamedTuple):
    least_m: int
    most_m: int
    sizes: Problem  # Its N, K and batch.
    entry: Entry  # Its solution, and the type that it was built for.


def ranges(entries: Sequence[Entry], target: Target) -> list[Range]:
    """Return the ranges for entries of one family.

    Each is the choice at its own size; the cost model shares out the rest.
    Where ranges overlap, the first counts.
    """
    weights: dict[tuple[int, ...], list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: (entry.basis != "measured", entry.problem.m)):
        weights.setdefault((entry.problem.n, entry.problem.k, entry.problem.batch), []).append(entry)
    if entries[0].problem.type.batch_invariant:  # Another solution would sum in another order.
        return [Range(0, MAX_SIZE, first.problem, first) for first, *_ in weights.values()]
    found = [Range(each.problem.m, each.problem.m, each.problem, each) for own in weights.values() for each in own]
    for own in weights.values():
        near = heapq.nsmallest(CONSIDERED, entries, key=lambda entry: doublings(entry.problem, own[0].problem))
        found += _joined(_ranked_ranges(own, [*own, *near], target))
    return found


def _ranked_ranges(own: Sequence[Entry], rivals: Sequence[Entry], target: Target) -> Iterator[Range]:
    last = min(MAX_SIZE, max(LAST_RANKED_ROWS, 2 * max(entry.problem.m for entry in own)))
    distinct = list({(entry.problem.type, entry.solution): entry for entry in rivals}.values())
    least = 1
    while least <= last:
        most, sizes = standard_rows(least), own[0].problem
        inside = [entry for entry in own if least <= entry.problem.m <= most]
        if best := inside[0] if inside else _fastest(distinct, replace(sizes, m=most), target):
            yield Range(least, MAX_SIZE if most >= last else most, sizes, best)
        least = most + 1


def _fastest(entries: Sequence[Entry], sizes: Problem, target: Target) -> Entry | None:
    times = {}
    for index, entry in enumerate(entries):
        if sizes.batch > 1 and entry.problem.type.batching == "single":
            continue
        with suppress(Unsupported):
            problem = replace(sizes, type=entry.problem.type)
            check_problem(entry.solution, problem)
            times[index] = estimate_microseconds(problem, geometry(problem.type, entry.solution, target), target.chip)
    return entries[min(times, key=times.__getitem__)] if times else None


def _joined(separate: Iterator[Range]) -> Iterator[Range]:
    for _, run in itertools.groupby(separate, key=lambda each: (each.entry.problem.type, each.entry.solution)):
        first, *rest = run
        yield first._replace(most_m=rest[-1].most_m) if rest else first
