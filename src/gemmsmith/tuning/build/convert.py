"""Logic files into a tuned library on disk, and a tuned library into logic files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gemmsmith.collector import paused_collector
from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.formats.tensile import Logic, read_file
from gemmsmith.formats.tensile.libraries import exported, has_tensile_type, imported
from gemmsmith.selection import Entry, Library, read_library, update_library
from gemmsmith.targets import Target, target_named
from gemmsmith.tuning.build.report import Reasons

_NO_TENSILE_TYPE = "Tensile has no type for low-bit integers, nvfp4, or block scales that cover a whole row"


@dataclass
class Import:
    entries: int = 0
    rejected: Reasons = field(default_factory=Reasons)  # Rows of the size tables.
    subsumed: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    def record(self) -> dict[str, Any]:
        return {
            "imported": self.entries,
            "rejected": self.rejected.counts(),
            "subsumed": sorted(self.subsumed),
            "notes": self.notes,
        }

    def text(self, library: Path) -> str:
        lines = [f"imported {self.entries} sizes into {library}"]
        lines += [f"{count} left out: {reason}" for reason, count in self.rejected.counts().items()]
        hints = [f"hints that our scheduler subsumes: {', '.join(sorted(self.subsumed))}"] * bool(self.subsumed)
        return "\n".join([*lines, *hints, *self.notes])


@dataclass(frozen=True)
class LogicExport:
    files: list[Path]
    refused: dict[str, int]  # The count of entries that were left out, for each reason.

    def record(self) -> dict[str, Any]:
        return {"files": list(map(str, self.files)), "refused": self.refused}

    def text(self) -> str:
        left_out = [f"{count} left out: {reason}" for reason, count in self.refused.items()]
        return "\n".join([*map(str, self.files), *left_out])


def import_logic(paths: Sequence[Path], library: Path, target: str | None = None) -> Import:
    """Add to the library, which is made if need be. Nothing is written unless every file can be read."""
    outcome, chosen = Import(), target_named(target) if target else None
    with paused_collector():
        entries = [entry for path in dict.fromkeys(paths) for entry in _entries(path, chosen, outcome)]
        if not entries and (reasons := outcome.rejected.counts()):
            raise Unsupported(f"nothing can be imported: {next(iter(reasons))}")
        outcome.entries = len(entries)
        update_library(library, entries)
    return outcome


def _entries(path: Path, target: Target | None, outcome: Import) -> Iterator[Entry]:
    logic = read_file(path)
    if not isinstance(logic, Logic):
        raise InvalidInput(f"{path} is a config, which holds no results; run `gemmsmith tune` on it")
    outcome.subsumed.update(logic.subsumed)
    outcome.notes += [note for note in logic.notes if note not in outcome.notes]
    try:
        ours = imported(logic, target)
    except Unsupported as refusal:
        outcome.rejected.add(f"{path.name}: {refusal}", max(1, len(logic.table)))
        return
    if not logic.table:
        outcome.notes.append(f"{path.name} has no size table; `gemmsmith build` makes its solutions")
    problem_type, solutions = ours.problem_types[0], {}
    for index, rows in Counter(index for _, index in logic.table).items():
        try:
            solutions[index] = ours.solution(index, problem_type)
        except Unsupported as refusal:
            outcome.rejected.add(str(refusal), rows)
    yield from ours.entries(solutions)


def entries_to_export(path: Path, target: str | None) -> Library:
    library = read_library(path).for_target(target_named(target).name) if target else read_library(path)
    if not len(library):
        raise InvalidInput(f"{path} has no entries{f' for {target}' * bool(target)}, so there is nothing to export")
    return library


def export_library(path: Path, folder: Path, target: str | None = None) -> LogicExport:
    from gemmsmith.runtime.bundle import write_files  # It brings the generator, which an import does not need.

    entries = entries_to_export(path, target)
    kept = Library(entry for entry in entries if has_tensile_type(entry.problem.type))
    if not len(kept):
        raise Unsupported(f"nothing can be exported: {_NO_TENSILE_TYPE}")
    files = write_files(folder, {name: text.encode() for name, text in exported(kept)})
    left_out = len(entries) - len(kept)
    return LogicExport(files, {_NO_TENSILE_TYPE: left_out} if left_out else {})
