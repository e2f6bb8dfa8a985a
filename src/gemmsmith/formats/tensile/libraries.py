"""Logic files as entries of a tuned library, and a tuned library as logic files.

Tensile's D is always column-major, so a row-major product is exported as its transpose. What Tensile has no
name for (alignment, an erf GELU, a cluster) goes under a `Gemmsmith` key, which makes the file read back the same.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.formats.tensile.architectures import SCHEDULES
from gemmsmith.formats.tensile.completion import completed
from gemmsmith.formats.tensile.document import Map
from gemmsmith.formats.tensile.logic import OUR_KEY, Logic
from gemmsmith.formats.tensile.our_types import type_with, types_of
from gemmsmith.formats.tensile.problem_type import read_type
from gemmsmith.formats.tensile.records import size_record, solution_record, type_record
from gemmsmith.formats.tensile.size import Size, for_type
from gemmsmith.problem import Problem, ProblemType
from gemmsmith.problem.block_scales import WHOLE_ROW
from gemmsmith.problem.dtypes import E8M0, F32, I4, U4, U8
from gemmsmith.problem.records import field_types, from_record, read_value, to_record
from gemmsmith.selection.library.entries import Basis, Entry, Library
from gemmsmith.selection.library.mirror import can_mirror, mirrored_problem, mirrored_solution
from gemmsmith.solution import Geometry, Solution, geometry
from gemmsmith.solution.tensile.names import checked_value
from gemmsmith.solution.tensile.rules import scale_order
from gemmsmith.targets import Target, target_named

VERSION = 1


@dataclass(frozen=True, kw_only=True)
class _Origin:
    """What an exported file keeps of the entries that it came from."""

    version: int
    target: str
    device: str
    basis: Basis
    type: ProblemType
    # M, N, K and batch, then the three times of an `Entry`.
    times: tuple[tuple[int, int, int, int, float | None, float | None, float | None], ...]


@dataclass(frozen=True)
class Imported:
    """A logic file in our terms, for one target."""

    logic: Logic
    target: Target
    problem_types: list[ProblemType]
    origin: _Origin | None

    @property
    def is_transposed(self) -> bool:
        return self.origin is not None and _needs_transposing(self.origin.type)

    def solution(self, index: int, problem_type: ProblemType) -> Geometry:
        """Its own problem type may refine `problem_type`. Raises `Unsupported` if it cannot be built."""
        parameters, theirs = self.logic.parameters(index), self.logic.type
        if self.origin:
            found = completed(parameters, _as_tensile(problem_type), self.target)
            found = mirrored_solution(found) if self.is_transposed else found
        else:
            problem_type = type_with(parameters, theirs, problem_type)
            found = completed(parameters, problem_type, self.target, theirs.indices)
        own = self.logic.solutions[index].section(OUR_KEY)
        with own.at():
            own.only("field of a solution", field_types(Solution))
            found = replace(found, **{name: checked_value(name, value) for name, value in own.items()})
        return geometry(problem_type, found, self.target)

    def table(self) -> list[tuple[Size, int]]:
        rows = self.logic.table
        if not self.origin:
            return rows
        turn = self.is_transposed
        return [(Size(*((s.n, s.m) if turn else (s.m, s.n)), s.k, s.batch), index) for s, index in rows]

    def entries(self, solutions: dict[int, Geometry]) -> Iterator[Entry]:
        """Yield the entries for the rows of `solutions`.

        Tensile's speeds are of its own kernels, so they are dropped.
        """
        origin, name, indices = self.origin, self.target.name, self.logic.type.indices
        times = {row[:4]: row[4:] for row in origin.times} if origin else {}
        device, basis = (origin.device, origin.basis) if origin and origin.target == name else ("", "imported")
        problem_types = {
            g.asked_type: g.asked_type for g in solutions.values()
        }  # A library adds runs of one object quickly.
        chosen = {index: (problem_types[g.asked_type], g.solution) for index, g in solutions.items()}
        for size, index in self.table():
            if index in chosen:
                problem_type, solution = chosen[index]
                own, default, vendor = times.get((size.m, size.n, size.k, size.batch), (None, None, None))
                yield Entry(
                    target=name,
                    device=device,
                    problem=(size if origin else for_type(size, indices, problem_type)).problem(problem_type),
                    solution=solution,
                    basis=basis,
                    microseconds=own,
                    default_microseconds=default,
                    vendor_microseconds=vendor,
                )


def imported(logic: Logic, target: Target | None = None) -> Imported:
    """Raise `Unsupported` if the file's problem type or chip has no kernels."""
    if OUR_KEY not in logic.entry:
        if logic.type.refusal:
            raise Unsupported(logic.type.refusal)
        target = target or logic.target()
        return Imported(logic, target, types_of(logic.type, target), None)
    with logic.entry.at(OUR_KEY):
        record = logic.entry.section(OUR_KEY)
        if read_value(int, record.get("version"), "version") > VERSION:
            raise InvalidInput(f"a later release wrote this file, in version {record['version']}; upgrade gemmsmith")
        origin = from_record(_Origin, record)
        for key, value in type_record(_as_tensile(origin.type)).items():
            if logic.entry.get(key) != value:
                raise logic.entry.error(f"{key} no longer agrees with the {OUR_KEY} key; restore it or drop that", key)
        return Imported(logic, target or target_named(origin.target), [origin.type], origin)


def _needs_transposing(problem_type: ProblemType) -> bool:
    return problem_type.d.axes == "mn" and can_mirror(problem_type) and not problem_type.contraction


def _as_tensile(problem_type: ProblemType) -> ProblemType:
    return mirrored_problem(Problem(problem_type, 0, 0, 0)).type if _needs_transposing(problem_type) else problem_type


def has_tensile_type(problem_type: ProblemType) -> bool:
    """Say whether a logic file can state this type. Tensile has no name for most formats of low-bit weights."""
    if any(tensor.dtype in (I4, U4, U8) for tensor in (problem_type.a, problem_type.b)):
        return False
    scales = filter(None, (problem_type.scales_a, problem_type.scales_b))
    return all(each.tensor.dtype in (E8M0, F32) and each.depth != WHOLE_ROW for each in scales)


def exported(library: Library) -> Iterator[tuple[str, str]]:
    """Yield the name and text of a logic file for each chip and problem type."""
    groups: dict[tuple[str, str, Basis, ProblemType], list[Entry]] = {}
    for entry in library:
        groups.setdefault((entry.target, entry.device, entry.basis, entry.problem.type), []).append(entry)
    for (name, device, basis, problem_type), entries in groups.items():
        target = target_named(name)
        identity = json.dumps([name, device, basis, to_record(problem_type)])
        times = tuple(
            (*entry.problem.sizes.values(), entry.microseconds, entry.default_microseconds, entry.vendor_microseconds)
            for entry in entries
            if entry.microseconds or entry.default_microseconds or entry.vendor_microseconds
        )
        origin = _Origin(version=VERSION, target=name, device=device, basis=basis, type=problem_type, times=times)  # type: ignore[arg-type]
        fields = Map(Path(), 0)
        fields.update(type_record(_as_tensile(problem_type)))
        schedule = next((code for code, chip in SCHEDULES.items() if chip == name), target.name)
        indices = {solution: index for index, solution in enumerate(dict.fromkeys(e.solution for e in entries))}
        document = [
            {"MinimumRequiredVersion": "4.33.0"},
            schedule,
            target.name,
            "fallback",
            {**fields, OUR_KEY: to_record(origin)},
            [_solution_entry(solution, index, problem_type, target) for solution, index in indices.items()],
            [2, 3, 0, 1],
            [_row(entry, indices[entry.solution]) for entry in entries],
            None,
            None,
            "DeviceEfficiency",
            "Equality",
        ]
        stem = f"{schedule}_{read_type(fields, 'lite').name}_{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
        dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
        yield f"{stem}.yaml", yaml.dump(document, Dumper=dumper, default_flow_style=None, sort_keys=False, width=120)


def _solution_entry(solution: Solution, index: int, problem_type: ProblemType, target: Target) -> dict[str, Any]:
    turned = mirrored_solution if _needs_transposing(problem_type) else replace
    names = solution_record(turned(solution), target)
    orders = {scale_order(scales) for scales in map(problem_type.scales, "ab") if scales and scales.is_mx}
    if len(orders) == 1:  # Left out, it would be Auto, whose meaning varies with the chip and with Tensile's version.
        (names["MXScaleFormat"],) = orders
    checked = {name: checked_value(name, value) for name, value in names.items()}
    read_back = asdict(turned(completed(checked, _as_tensile(problem_type), target)))
    rest = {name: to_record(value) for name, value in asdict(solution).items() if read_back[name] != value}
    return {"SolutionIndex": index, "SolutionNameMin": solution.name, **names, **({OUR_KEY: rest} if rest else {})}


def _row(entry: Entry, index: int) -> list[list[float]]:
    problem = entry.problem
    m, n = (problem.n, problem.m) if _needs_transposing(problem.type) else (problem.m, problem.n)
    time = entry.microseconds if entry.basis == "measured" else None
    key: list[float] = [*size_record(problem.type, Size(m, n, problem.k, problem.batch))]
    return [key, [index, round(problem.flops / time / 1e3, 2) if time else 0.0]]
