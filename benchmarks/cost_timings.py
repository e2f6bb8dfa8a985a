"""The timings that the warp-specialised cost model is fitted to.

A file of timings names its card and date, and lists each kernel once. A problem's entry has a row for each solution
that was timed: the kernel's number, its run-time `split_k` and `mapping`, and the microseconds.
"""

import functools
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gemmsmith.errors import Unsupported
from gemmsmith.problem import Problem
from gemmsmith.problem.records import from_record
from gemmsmith.selection.ranking import _buildable, _divided
from gemmsmith.selection.specialized.cost import estimates, specialized_tables
from gemmsmith.selection.specialized.demands import Sizes, Traits
from gemmsmith.solution import Solution, geometry
from gemmsmith.targets import Chip, target_named

TARGET = target_named("sm_90a")
VERSION = 1


class Timings(NamedTuple):
    """Each array has an entry for every timed launch."""

    card: Chip
    traits: Traits
    sizes: Sizes
    microseconds: np.ndarray
    problems: np.ndarray  # The number of its problem.

    def shares_of_best(self, predicted):
        """For each problem, the fastest time over that of the solution which `predicted` puts first."""
        own = [self.problems == number for number in np.unique(self.problems)]
        return np.array([self.microseconds[at].min() / self.microseconds[at][predicted[at].argmin()] for at in own])


@functools.cache
def _geometry(problem_type, solution):
    with suppress(Unsupported):
        return geometry(problem_type, solution, TARGET)


def _untimed(problem, card, timed, count):
    """The candidates of selection that were not timed in any form, and that the rates alone think best of."""
    forms = {replace(each, store_in_loop=False).name for each in timed}
    offered = [
        _geometry(problem.type, replace(g.solution, **division))
        for g in _buildable(problem.type, TARGET, (("loop", "copy_engine"),), False)
        for division in _divided(problem, g, card, ("", "split_k", "stream_k"), broad=False)
    ]
    others = [g for g in offered if g and replace(g.solution, store_in_loop=False).name not in forms]
    if not any(each.tile_rows for each in timed):  # Then nothing says that those would have lost.
        others = [g for g in others if not g.solution.tile_rows]
    prices = estimates(problem, others, replace(card, l2_bytes=0)) if others else []
    return [others[index] for index in np.argsort(prices)[:count]]


def read_timings(path, *, held_out, untimed=0):
    """With up to that many `untimed` candidates for each problem, whose times are NaN."""
    record = json.loads(Path(path).read_text())
    assert record["version"] == VERSION
    card, kernels, tables = from_record(Chip, record["card"]), [from_record(Solution, k) for k in record["kernels"]], []
    for entry in (entry for entry in record["problems"] if entry["held_out"] == held_out):
        problem = from_record(Problem, entry["problem"])
        solutions = [replace(kernels[number], split_k=slices) for number, slices, _, _ in entry["rows"]]
        others = _untimed(problem, card, solutions, untimed) if untimed else []
        geometries = [*(_geometry(problem.type, each) for each in solutions), *others]
        traits, sizes = specialized_tables(problem, geometries, card)
        sizes.mapping[: len(solutions)] = [mapping for _, _, mapping, _ in entry["rows"]]
        tables.append(np.array([*traits, *sizes, [*(row[-1] for row in entry["rows"]), *[np.nan] * len(others)]]).T)
    *columns, times = np.concatenate(tables).T
    problems = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
    traits, sizes = Traits._make(columns[: len(Traits._fields)]), Sizes._make(columns[len(Traits._fields) :])
    return Timings(card, traits, sizes, times, problems)
