"""A benchmark config of either dialect: problem types, each with searches over candidates and sizes."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from gemmsmith.errors import Unsupported
from gemmsmith.formats.tensile import conditions
from gemmsmith.formats.tensile.adjustments import HAND_WRITTEN, HAND_WRITTEN_NOTE
from gemmsmith.formats.tensile.architectures import architecture_in, target_for
from gemmsmith.formats.tensile.candidates import Space, read_space, scattered
from gemmsmith.formats.tensile.completion import completed
from gemmsmith.formats.tensile.conditions import Conditions, read_conditions
from gemmsmith.formats.tensile.document import Map, shown
from gemmsmith.formats.tensile.our_types import type_with, types_of
from gemmsmith.formats.tensile.problem_type import (
    HINTS,
    KEYS,
    LITE_KEYS,
    OUR_ACTIVATION,
    TensileType,
    activation_named,
    read_type,
    type_list,
)
from gemmsmith.formats.tensile.sizes import BY_INDEX, Sizes, read_sizes
from gemmsmith.problem import ProblemType
from gemmsmith.solution import Geometry, geometry
from gemmsmith.solution.tensile.names import checked_value, subsumed_names
from gemmsmith.solution.tensile.table import NAMES
from gemmsmith.targets import TARGETS, Target

MAX_SEARCHES = 10_000
MAX_TOTAL_SIZES = 5_000_000

_TOP_KEYS = ("GlobalParameters", "BenchmarkProblems", "LibraryLogic", "LibraryClient", "TestParameters", "Backend")
_RETIRED = ("InitialSolutionParameters", "BenchmarkForkParameters", "JoinParameters", "BenchmarkJoinParameters")
_SEARCH_KEYS = (
    "BenchmarkCommonParameters", "ForkParameters", "BenchmarkFinalParameters", "CustomKernels", "InternalSupportParams",
    *_RETIRED,
)  # fmt: skip
_FINAL_KEYS = ("ProblemSizes", "BiasTypeArgs", "ActivationArgs", "FactorDimArgs", "ICacheFlush", "GateTypeArgs")
_LOGIC_KEYS = ("ScheduleName", "ArchitectureName", "DeviceNames", "SolutionImportanceMin", "LibraryType", "CUCount")
_NEWEST_VERSION = 5
_USUAL_TARGETS = ("gfx942", "gfx90a", "gfx950", "gfx908", "gfx1100", "gfx1201", "gfx1200", "gfx1250")
_OTHER_TARGETS = ("gfx1151", "gfx1150", "gfx1103")  # For a file that skips all the usual ones.
_PROBES = 12
_GLOBAL_SCALE_ORDER = "MXScaleFormat among the ForkParameters sets the order of block scales; the global one does not"


@dataclass(frozen=True, kw_only=True)
class Search:
    type: TensileType
    space: Space
    sizes: Sizes
    bias_types: tuple[str, ...] = ()
    sides: tuple[int, ...] = ()  # FactorDimArgs.
    activations: tuple[str, ...] = ()  # Those to run, under our names.
    custom_kernels: int = 0
    misplaced: tuple[str, ...] = ()  # Keys that stand where Tensile does not look for them.

    def problem_types(self, target: Target) -> list[ProblemType]:
        return types_of(self.type, target, self.bias_types, self.sides)

    def candidate(self, index: int, problem_type: ProblemType, target: Target) -> Geometry:
        """Its own problem type may refine `problem_type`. Raises `Unsupported` if it cannot be built."""
        parameters = self.space[index]
        problem_type = type_with(parameters, self.type, problem_type)
        return geometry(problem_type, completed(parameters, problem_type, target, self.type.indices), target)


@dataclass(frozen=True, kw_only=True)
class Config:
    path: Path
    problems: dict[str, tuple[Search, ...]]  # By Tensile's name for the type, numbered as in the file.
    conditions: Conditions
    architecture: str | None
    skipped: frozenset[str]  # Chips that upstream's test runner is told to leave out.
    subsumed: tuple[str, ...]
    unused: tuple[str, ...]  # Global parameters.

    @property
    def searches(self) -> list[Search]:
        return [search for searches in self.problems.values() for search in searches]

    @property
    def notes(self) -> list[str]:
        lacking = {
            name
            for search in self.searches
            for name in set(search.activations) - {"none", *map(OUR_ACTIVATION.get, search.type.activations)}
        }
        misplaced = sorted({key for search in self.searches for key in search.misplaced})
        notes = {
            f"ignored, as in Tensile, because of where they stand: {', '.join(misplaced)}": bool(misplaced),
            HAND_WRITTEN_NOTE: any(search.space.names.get(key) for search in self.searches for key in HAND_WRITTEN),
            f"{BY_INDEX}, so kernels are checked at a size of our own": any(
                search.sizes.has_others for search in self.searches
            ),
            f"ActivationArgs that the problem type lacks are not run: {', '.join(sorted(lacking))}": bool(lacking),
            _GLOBAL_SCALE_ORDER: "MXScaleFormat" in self.unused and any(search.type.blocks for search in self.searches),
            "a K that would end inside a byte of packed values or metadata is rounded up": any(
                search.sizes.rounds_k for search in self.searches
            ),
        }
        return [note for note, applies in notes.items() if applies]

    def target(self) -> Target:
        """Return the chip that the file names. Failing that, the first that suits it, and by choice one not skipped."""
        if self.architecture:
            return target_for(self.architecture)
        allowed = [TARGETS[name] for name in _USUAL_TARGETS if name in TARGETS and name not in self.skipped]
        allowed = allowed or [TARGETS[name] for name in _OTHER_TARGETS if name not in self.skipped]
        if not allowed:
            raise Unsupported("the file skips every chip that has kernels; name one with --target")
        skipped = [TARGETS[name] for name in _USUAL_TARGETS if name in TARGETS and name in self.skipped]
        return next((target for target in (*allowed, *skipped) if self.suits(target)), allowed[0])

    def suits(self, target: Target) -> bool:
        for search in self.searches[:_PROBES]:
            for index in islice(scattered(search.space.count), _PROBES):
                with suppress(Unsupported):
                    return bool(search.candidate(index, search.problem_types(target)[0], target))
        return False


def is_config(document: Any) -> bool:
    return isinstance(document, Map) and "Solutions" not in document


def read_config(top: Map) -> Config:
    for key in [key for key in top if str(key).startswith(".")]:  # By custom, such a key only holds an anchor.
        del top[key]
    entries = [_alternate_entry(top)] if "ProblemType" in top else _entries(top)
    settings, logic = top.section("GlobalParameters"), top.section("LibraryLogic")
    logic.only("key of LibraryLogic", _LOGIC_KEYS)
    _check_version(settings)
    if sum(len(groups) for _, groups in entries) > MAX_SEARCHES:
        raise top.error(f"there are more searches than the limit of {MAX_SEARCHES:,}; split the file")
    problems, hints, room = {}, set[str](), MAX_TOTAL_SIZES
    for number, (entry, groups) in enumerate(entries):
        entry.only("key of a problem type", KEYS)
        tensile_type = read_type(entry, None if LITE_KEYS.isdisjoint(entry) else "lite")
        searches = []
        for group in groups:
            search = _search(group, tensile_type)
            searches.append(replace(search, space=Space((*_global_axes(settings), *search.space.axes))))
            if (room := room - len(searches[-1].sizes)) < 0:
                raise group.error(f"the file has more sizes than the limit of {MAX_TOTAL_SIZES:,}; split it")
        problems[f"{tensile_type.name}_{number:02}"] = tuple(searches)
        hints |= entry.keys() & set(HINTS)
        hints |= {name for search in searches for name in subsumed_names(search.space.names)}
        hints.update(tensile_type.convolution.hints if tensile_type.convolution else ())
    isas = (c.get("ISA") for all in problems.values() for s in all for axis in s.space.axes for c in axis)
    named = [settings.get("Architecture"), *settings.listed("ISA"), settings.get("ISA"), *filter(None, isas)]
    named += [logic.get("ArchitectureName"), logic.get("ScheduleName")]
    marks = [mark for mark in top.section("TestParameters").listed("marks") if isinstance(mark, str)]
    return Config(
        path=top.path,
        problems=problems,
        conditions=read_conditions(settings),
        architecture=next(filter(None, map(architecture_in, named)), None),
        skipped=frozenset(mark.removeprefix("skip-") for mark in marks),
        subsumed=tuple(sorted(hints)),
        unused=tuple(_unused(settings)),
    )


def _global_axes(settings: Map) -> Iterator[tuple[dict[str, Any]]]:
    """Yield the one global parameter that is part of each solution, unless it asks for the default."""
    if settings.get(name := "CodeObjectVersion") not in (None, "default"):
        with settings.at(name):
            value = checked_value(name, settings[name])
        yield ({name: value},)


def _entries(top: Map) -> list[tuple[Map, list[Map]]]:
    top.only("top-level key of a Tensile config", _TOP_KEYS)
    entries = []
    for item in top.listed("BenchmarkProblems"):
        parts = [part for part in item if part is not None] if isinstance(item, list) else []
        if not parts or not all(isinstance(part, Map) for part in parts):
            message = "each of BenchmarkProblems must be a list: a problem type, then its searches"
            raise item.error(message) if isinstance(item, Map) else top.error(message, "BenchmarkProblems")
        entries.append((parts[0], parts[1:] or [Map(top.path, parts[0].line)]))
    if not entries:
        raise top.error("there are no BenchmarkProblems, so there is nothing to build", "BenchmarkProblems")
    return entries


def _alternate_entry(top: Map) -> tuple[Map, list[Map]]:
    """Read the form of `Tensile --alternate-format`: one problem type and one search, at the top level."""
    top.only("top-level key of a Tensile config", (*_TOP_KEYS, *_SEARCH_KEYS, "ProblemType", "ProblemSizes"))
    group = Map(top.path, top.line)
    group.update({key: top[key] for key in _SEARCH_KEYS if key in top})
    group.lines = top.lines
    if "ProblemSizes" in top:
        sizes = Map(top.path, top.lines["ProblemSizes"])
        sizes["ProblemSizes"] = top["ProblemSizes"]
        group["BenchmarkFinalParameters"] = [sizes, *top.maps("BenchmarkFinalParameters")]
    return top.section("ProblemType"), [group]


def _check_version(settings: Map) -> None:
    major = re.match(r"[0-9]{1,9}", str(settings.get("MinimumRequiredVersion")))
    if major and int(major[0]) > _NEWEST_VERSION:
        raise settings.error(
            f"the file needs Tensile {major[0]}, and formats up to {_NEWEST_VERSION} are read; upgrade gemmsmith",
            "MinimumRequiredVersion",
        )


def _unused(settings: Map) -> Iterator[str]:
    """As in Tensile, an unknown global parameter is only a warning: hundreds have come and gone."""
    unused = [key for key in settings if key not in conditions.USED]
    for key in unused[:200]:
        near = difflib.get_close_matches(str(key), conditions.USED, n=1, cutoff=0.92)
        if near and not re.fullmatch(r"DataInitType(D|E|MXS[AB]|Gate\w*|ScaleDVec|e?ScaleE)", str(key)):
            raise settings.error(f"unknown global parameter {shown(key)}; did you mean {near[0]!r}?", key)
    yield from (key if str(key).isidentifier() else shown(key) for key in unused[:200])


def unused_notes(names: Iterable[str]) -> list[str]:
    listed = ", ".join(sorted(set(names)))
    return [f"global parameters that do not bear on our kernels or their results: {listed}"] * bool(listed)


def _search(group: Map, tensile_type: TensileType) -> Search:
    misplaced = [key for key in group if key not in _SEARCH_KEYS and (key in KEYS or key in NAMES)]
    group.only("key of a search", (*_SEARCH_KEYS, *misplaced))
    sections = (*group.maps("BenchmarkCommonParameters"), *group.maps("ForkParameters"))
    misplaced += ["ProblemSizes"] * any("ProblemSizes" in entry for entry in sections)
    for key in _RETIRED:
        if group.get(key):
            raise group.error(f"Tensile has retired {key}; move its parameters to ForkParameters", key)
    final = Map(group.path, group.line)
    for entry in group.maps("BenchmarkFinalParameters"):
        entry.only("key of BenchmarkFinalParameters", _FINAL_KEYS)
        if twice := entry.keys() & final.keys():
            raise entry.error(f"{min(twice)} is given twice; join the two", min(twice))
        final.update(entry)
        final.lines |= entry.lines
    sides = final.listed("FactorDimArgs")
    if not all(side in (0, 1) for side in sides):
        raise final.error(f"FactorDimArgs takes 0 and 1, not {shown(sides)}", "FactorDimArgs")
    only_custom = group.get("CustomKernels") and not group.get("ForkParameters")
    return Search(
        type=tensile_type,
        space=Space(((),)) if only_custom else read_space(group),
        sizes=read_sizes(final, "ProblemSizes", tensile_type),
        bias_types=type_list(final, "BiasTypeArgs", tensile_type.dialect),
        sides=tuple(dict.fromkeys(map(int, sides))) or (0,),
        activations=tuple(dict.fromkeys(_activations(final))),
        custom_kernels=len(group.listed("CustomKernels")),
        misplaced=tuple(misplaced),
    )


def _activations(final: Map) -> Iterator[str]:
    for item in final.listed("ActivationArgs"):
        parts = item if isinstance(item, list) else [item]
        if not parts or not isinstance(parts[0], Map) or "Enum" not in parts[0]:
            raise final.error(f"each of ActivationArgs must be like [Enum: relu], not {shown(item)}", "ActivationArgs")
        with parts[0].at("Enum"):
            name = activation_named(parts[0]["Enum"])
        yield OUR_ACTIVATION[name]
