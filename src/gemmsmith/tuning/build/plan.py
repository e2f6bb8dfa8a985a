"""What a file asks to have built: for each problem type, a lazy stream of jobs and rejections."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, zip_longest
from pathlib import Path

from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.formats.tensile import Config, Logic, Search, read_file
from gemmsmith.formats.tensile.candidates import scattered
from gemmsmith.formats.tensile.conditions import Conditions
from gemmsmith.formats.tensile.libraries import Imported, imported
from gemmsmith.formats.tensile.our_types import merged
from gemmsmith.formats.tensile.size import Size, for_type
from gemmsmith.problem import ProblemType
from gemmsmith.problem.records import to_record
from gemmsmith.selection import Entry, Library
from gemmsmith.solution import Solution
from gemmsmith.solution.tensile.names import foreign_names
from gemmsmith.targets import Target, target_named

MAX_CHECKED_SIZES = 64  # For one kernel, spread evenly over the file's.


@dataclass(frozen=True, kw_only=True)
class Job:
    origin: str  # The problem type and the solution's number in the file.
    problem_type: ProblemType
    solution: Solution
    target: Target
    sizes: tuple[Size, ...]
    activations: tuple[str, ...] = ()  # Those to check; by default all.
    conditions: Conditions = field(default_factory=Conditions)

    @property
    def name(self) -> str:
        """For its files. No text of the user's is part of it."""
        identity = json.dumps([self.target.id, to_record(self.problem_type), to_record(self.solution)])
        product = self.problem_type
        stem = f"gemm_{product.factor_types[0]}_{product.d.dtype}_{product.layout}_{self.solution.name}"
        return f"{stem}_{hashlib.sha256(identity.encode()).hexdigest()[:10]}"


Outcomes = Iterator[Job | Unsupported]
Types = Callable[[list[ProblemType]], list[ProblemType]]


@dataclass(frozen=True)
class Section:
    label: str
    count: int
    outcomes: Outcomes


@dataclass(frozen=True)
class Plan:
    sections: list[Section]
    subsumed: Sequence[str] = ()
    notes: Sequence[str] = ()
    unused: Sequence[str] = ()  # Global parameters.


def plan_file(path: Path, target: Target | None, index: int | None = None, *, run_time: bool = False) -> Plan:
    """With `run_time`, each solution gets one kernel for all its epilogues."""
    file, chosen_types = read_file(path), merged if run_time else list
    if isinstance(file, Logic):
        hints = [*file.subsumed, *foreign_names(file.parameter_names, target)]
        return Plan([_logic_section(file, target, index, chosen_types)], hints, file.notes)
    if index is not None:
        raise InvalidInput(f"--solution picks from a logic file, and {path} is a config; use --limit")
    try:
        chosen: Target | Unsupported = target or file.target()
    except Unsupported as refusal:
        chosen = refusal
    sections = [_config_section(file, label, chosen, chosen_types) for label in file.problems]
    hints = [*file.subsumed, *(name for each in file.searches for name in foreign_names(each.space.names, target))]
    return Plan(sections, hints, file.notes, file.unused)


def _refused(label: str, count: int, refusal: Unsupported) -> Section:
    """One outcome stands for all of its candidates."""
    return Section(label, count, iter([WholeSection(str(refusal))]))


class WholeSection(Unsupported):
    """The problem type or the chip has no kernels, whatever the solution."""


def _config_section(config: Config, label: str, target: Target | Unsupported, chosen_types: Types) -> Section:
    searches, label = config.problems[label], f"{config.path.name}: {label}"
    try:
        if refusal := searches[0].type.refusal or (isinstance(target, Unsupported) and str(target)):
            raise Unsupported(refusal)
        assert isinstance(target, Target)
        typed = [(search, chosen_types(search.problem_types(target))) for search in searches]
        count = sum(search.space.count * len(types) + search.custom_kernels for search, types in typed)
    except Unsupported as whole:
        return _refused(label, sum(search.space.count for search in searches), whole)
    streams = [_search_outcomes(*pair, f"{label}.{n}", target, config.conditions) for n, pair in enumerate(typed)]
    return Section(label, count, filter(None, chain.from_iterable(zip_longest(*streams))))


def spread(sizes: Iterable[Size], count: int) -> tuple[Size, ...]:
    return tuple(islice(sizes, 0, None, max(1, -(-count // MAX_CHECKED_SIZES))))


def _search_outcomes(
    search: Search, problem_types: list[ProblemType], label: str, target: Target, conditions: Conditions
) -> Outcomes:
    sizes = spread(search.sizes, len(search.sizes))
    for number in scattered(search.space.count * len(problem_types), seed=label.rpartition(" ")[2]):
        index = number // len(problem_types)
        problem_type = problem_types[number % len(problem_types)]
        try:
            g = search.candidate(index, problem_type, target)
            yield Job(
                origin=f"{label}, candidate {index}",
                problem_type=g.asked_type,
                solution=g.solution,
                target=target,
                sizes=tuple(for_type(size, search.type.indices, g.asked_type) for size in sizes),
                activations=search.activations,
                conditions=conditions,
            )
        except Unsupported as refusal:
            yield refusal
    for _ in range(search.custom_kernels):
        yield Unsupported("CustomKernels are hand-written, so they are not generated")


def _logic_section(logic: Logic, target: Target | None, index: int | None, chosen_types: Types) -> Section:
    if index is not None and index not in logic.solutions:
        known = f"from {min(logic.solutions)} to {max(logic.solutions)}" if logic.solutions else "absent"
        raise InvalidInput(f"{logic.path} has no solution {index}; its indices are {known}")
    label = f"{logic.path.name}: {logic.type.name}"
    indices = list(logic.solutions) if index is None else [index]
    try:
        ours = imported(logic, target)
        ours = replace(ours, problem_types=chosen_types(ours.problem_types))
    except Unsupported as whole:
        return _refused(label, len(indices), whole)
    return Section(label, len(indices) * len(ours.problem_types), _logic_outcomes(ours, label, indices))


def _unlisted(problem_type: ProblemType) -> list[Size]:
    """Return the job for a solution that no row names."""
    m, n = (bool(not problem_type.contraction or problem_type.contraction.along(axis)) for axis in "mn")
    return [Size(1000 if m else 1, 520 if n else 1, 1096), Size(2048 if m else 1, 1024 if n else 1, 4096)]


def _logic_outcomes(ours: Imported, label: str, indices: Sequence[int]) -> Outcomes:
    won: dict[int, list[Size]] = {}
    for size, index in ours.table():
        won.setdefault(index, []).append(size)
    for problem_type in ours.problem_types:
        for index in map(indices.__getitem__, scattered(len(indices))):
            sizes: Sequence[Size] = won.get(index) or _unlisted(problem_type)
            try:
                g, numbering = ours.solution(index, problem_type), ours.logic.type.indices
                sizes = spread(sizes, len(sizes))
                yield Job(
                    origin=f"{label}, solution {index}",
                    problem_type=g.asked_type,
                    solution=g.solution,
                    target=ours.target,
                    sizes=sizes if ours.origin else tuple(for_type(size, numbering, g.asked_type) for size in sizes),
                )
            except Unsupported as refusal:
                yield refusal


def library_sections(library: Library, label: str, limit: int | None) -> Iterator[tuple[str, list[Entry]]]:
    """Yield the entries of each target and problem type, with at most `limit` solutions among them."""
    groups: dict[tuple[str, ProblemType], dict[Solution, list[Entry]]] = {}
    for entry in library:
        groups.setdefault((entry.target, entry.problem.type), {}).setdefault(entry.solution, []).append(entry)
    for number, ((target, problem_type), solutions) in enumerate(groups.items()):
        name = f"{label}: {target}_{problem_type.a.dtype}_{problem_type.d.dtype}_{problem_type.layout}_{number:02}"
        yield name, list(chain.from_iterable(islice(solutions.values(), limit)))


def entry_jobs(label: str, entries: Iterable[Entry]) -> list[Job]:
    """Return the jobs for entries of one target and problem type."""
    sharing: dict[Solution, list[Entry]] = {}
    for entry in entries:
        sharing.setdefault(entry.solution, []).append(entry)
    return [
        Job(
            origin=label,
            problem_type=same[0].problem.type,
            solution=solution,
            target=target_named(same[0].target),
            sizes=spread((Size.of(entry.problem) for entry in same), len(same)),
        )
        for solution, same in sharing.items()
    ]
