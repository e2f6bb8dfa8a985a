"""Compiling a library ahead of time, into a folder that runs with no assembler."""

from collections import deque
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from gemmsmith.backends import CompiledKernel
from gemmsmith.errors import InvalidInput, ToolError, Unsupported
from gemmsmith.runtime.built import LIBRARY, BuiltKernels
from gemmsmith.runtime.prepared import kernel_sources
from gemmsmith.selection import Entry, Library, read_library, update_library
from gemmsmith.solution import geometry
from gemmsmith.targets import target_named
from gemmsmith.tuning.workers.child import Crash
from gemmsmith.tuning.workers.cores import Cores


@dataclass(frozen=True)
class Built:
    built: list[Entry] = field(default_factory=list)
    rejected: dict[Entry, str] = field(default_factory=dict)


def build_library(library: Library, folder: Path, jobs: int | None = None) -> Built:
    """Add to what the folder holds. An entry that cannot be compiled is left out, with the reason."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"), closing(Cores(jobs)) as cores:
            if (folder / LIBRARY).exists():
                read_library(folder / LIBRARY)  # Refuses a damaged one before any work is done.
            return _build(library, BuiltKernels(folder), cores)
    except OSError as error:
        raise ToolError(f"cannot write to {folder}: {error.strerror}; choose another folder") from error


def _compile(entry: Entry) -> dict[str, CompiledKernel]:
    g = geometry(entry.problem.type, entry.solution, target_named(entry.target))
    return {role: source.compile() for role, source in kernel_sources(g).items()}


def _build(library: Library, kernels: BuiltKernels, cores: Cores) -> Built:
    sharing: dict[object, list[Entry]] = {}
    for entry in library:
        sharing.setdefault((entry.target, entry.problem.type, entry.solution.compiled_part()), []).append(entry)
    work = deque((entries, cores.submit(_compile, entries[0])) for entries in sharing.values())
    outcome = Built()
    while work:
        entries, compiling = work.popleft()
        try:
            first = entries[0]
            kernels.add(first.problem, first.solution, target_named(first.target), compiling.result())
            outcome.built.extend(entries)
        except (Unsupported, InvalidInput, Crash) as refusal:
            outcome.rejected.update(dict.fromkeys(entries, str(refusal)))
    kernels.commit()
    update_library(kernels.folder / LIBRARY, outcome.built)
    return outcome
