"""Tuning from Tensile configs: exactly their candidates at their sizes, and a results CSV for each search."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.formats.tensile import Config, Search, read_file
from gemmsmith.formats.tensile.conditions import Conditions
from gemmsmith.formats.tensile.config import unused_notes
from gemmsmith.formats.tensile.results import results_csv
from gemmsmith.formats.tensile.size import Size, for_type
from gemmsmith.formats.tensile.sizes import BY_INDEX
from gemmsmith.problem import Problem, ProblemType
from gemmsmith.runtime import open_device
from gemmsmith.runtime.bundle import write_files
from gemmsmith.selection.cost import resident_groups
from gemmsmith.solution import Solution, geometry
from gemmsmith.solution.requirements import check_problem
from gemmsmith.solution.schedule import schedule, slot_bytes
from gemmsmith.targets import Target
from gemmsmith.tuning.build.report import Reasons
from gemmsmith.tuning.search.problem_search import Request, Result

MAX_TRIALS = 2_000_000  # Candidates times sizes, in one run.
_CONFIG_KEY = re.compile(rb"(BenchmarkProblems|ForkParameters)[\"']? *:")


def is_config(path: Path) -> bool:
    """Say whether the file claims to be one, whole or not. A pipe is not read, as that would use it up."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return bool(_CONFIG_KEY.search(file.read(2**20)))
    except OSError:
        return False


@dataclass(frozen=True)
class _Table:
    name: str
    problem_type: ProblemType
    solutions: list[Solution]
    sizes: list[Size]
    conditions: Conditions


@dataclass
class ConfigSearches:
    target: Target
    tables: list[_Table] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    rejected: Reasons = field(default_factory=Reasons)
    subsumed: set[str] = field(default_factory=set)
    notes: dict[str, None] = field(default_factory=dict)

    def account(self) -> tuple[dict[str, Any], list[str]]:
        """Return an account for --json, and for people."""
        count = sum(len(t.solutions) for t in self.tables)
        rejected = self.rejected.counts()
        hints = sorted(self.subsumed)
        lines = [f"{count} candidates for {self.target.name}."]
        lines += [f"  {times} rejected: {reason}" for reason, times in rejected.items()]
        lines += [f"Hints that our scheduler subsumes: {', '.join(hints)}"] * bool(hints)
        record = {"candidates": count, "rejected": rejected, "subsumed": hints, "notes": list(self.notes)}
        return record, [*lines, *self.notes]

    def write_results(self, results: Sequence[Result], library: Path, compute_units: int, modelled: bool) -> list[Path]:
        """Write the results into a folder beside the library.

        Tensile's columns cannot say "modelled", so the file's name does.
        """
        times = {
            (result.problem, trial.solution): trial.microseconds
            for result in results
            for trial in result.trials
            if trial.status == "ok"
        }
        files = {}
        for table in self.tables:
            names = [f"{table.name}_MT{solution.name}_{index}" for index, solution in enumerate(table.solutions)]
            rows = [
                (size, [times.get((size.problem(table.problem_type), s)) for s in table.solutions])
                for size in table.sizes
            ]
            stem = table.name + "_modelled" * modelled + "_CSVWinner" * table.conditions.exports_winner
            files[f"{stem}.csv"] = results_csv(
                table.problem_type, names, rows, table.conditions, compute_units
            ).encode()
        return write_files(library.with_name(f"{library.name}.results"), files)


def read_searches(paths: Sequence[Path], target: str | None, device: str | None) -> ConfigSearches:
    """With no target or device, a GPU that is present is used if the first file suits it and names no chip."""
    configs = [read_file(path) for path in dict.fromkeys(paths)]
    if not all(isinstance(config, Config) for config in configs):
        raise InvalidInput("a logic file holds results, not a search; import it with `gemmsmith convert`")
    first, place = configs[0], open_device(target, device)
    assert isinstance(first, Config)
    stays = target or (not place.is_emulated and (device or (not first.architecture and first.suits(place.target))))
    found = ConfigSearches(place.target if stays else first.target())
    searches = [
        (f"{number}_" * (len(configs) > 1) + label + f"_{part}" * (len(group) > 1), search, config)
        for number, config in enumerate(configs)
        if isinstance(config, Config)
        for label, group in config.problems.items()
        for part, search in enumerate(group)
    ]
    if sum(search.space.count * len(search.sizes) for _, search, _ in searches) > MAX_TRIALS:
        raise InvalidInput(
            f"the candidates times the sizes are more than the limit of {MAX_TRIALS:,}; split the search"
        )
    for name, search, config in searches:
        found.subsumed.update(config.subsumed)
        found.notes |= dict.fromkeys([*config.notes, *unused_notes(config.unused)])
        _add_search(found, name, search, config.conditions)
    found.requests = _requests(found.tables, found.target)
    if not found.requests:
        raise Unsupported(
            f"nothing can be tuned: {next(iter(found.rejected.counts()), 'no candidate serves any size')}"
        )
    return found


def _add_search(found: ConfigSearches, name: str, search: Search, conditions: Conditions) -> None:
    try:
        problem_types = search.problem_types(found.target)
        if problem_types[0].batching == "list":
            raise Unsupported("grouped products are built and checked by `gemmsmith build`, but are not timed")
        if search.sizes.has_others:
            raise Unsupported(f"{BY_INDEX}; give Conv sizes")
    except Unsupported as refusal:
        found.rejected.add(str(refusal), search.space.count)
        return
    sizes, solutions = list(search.sizes), dict[ProblemType, dict[Solution, None]]()
    for problem_type, index in product(problem_types, range(search.space.count)):
        try:
            g = search.candidate(index, problem_type, found.target)
            solutions.setdefault(g.asked_type, {})[g.solution] = None
        except Unsupported as refusal:
            found.rejected.add(str(refusal))
    if any(size.strides for size in sizes):
        found.notes["sizes are timed on dense tensors, whatever their strides in the file"] = None
    for number, (problem_type, own) in enumerate(solutions.items()):
        stated = (for_type(size, search.type.indices, problem_type) for size in sizes)
        # A contraction keeps its strides, since its pads depend on them.
        dense = [size if problem_type.contraction else replace(size, strides=()) for size in stated]
        suffix = f"_{number}" if len(solutions) > 1 else ""
        found.tables.append(_Table(name + suffix, problem_type, list(own), dense, conditions))
    if search.custom_kernels:
        found.rejected.add("CustomKernels are hand-written, so they are not generated", search.custom_kernels)


def _requests(tables: Sequence[_Table], target: Target) -> list[Request]:
    """Searches that share a problem compete in one search, as their winners would in Tensile's logic."""
    rivals: dict[Problem, dict[Solution, None]] = {}
    for table in tables:
        for problem in (size.problem(table.problem_type) for size in table.sizes):
            for solution in table.solutions:
                with suppress(Unsupported):
                    check_problem(solution, problem)
                    if _fits_workspace(problem, solution, target, table.conditions.workspace_bytes):
                        rivals.setdefault(problem, {})[solution] = None
    return [Request(problem, given=tuple(solutions), checks_each=True) for problem, solutions in rivals.items()]


def _fits_workspace(problem: Problem, solution: Solution, target: Target, limit: int | None) -> bool:
    if limit is None or not (solution.split_k > 1 or solution.stream_k):
        return True
    g = geometry(problem.type, solution, target)
    return schedule(problem, g, resident_groups(g, target.chip)).slots * slot_bytes(g) <= limit
