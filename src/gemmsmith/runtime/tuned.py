"""The tuned libraries and built folders that a process has chosen to use."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gemmsmith.backends import CompiledKernel
from gemmsmith.errors import ToolError, Unsupported
from gemmsmith.kernels import MAIN, build_kernel, roles
from gemmsmith.problem import Problem
from gemmsmith.runtime.built import LIBRARY, BuiltKernels
from gemmsmith.runtime.cache import assembler_identity, kernel_key
from gemmsmith.runtime.device import Device, KernelSource
from gemmsmith.selection import Choice, Library, choices, estimate_microseconds, read_library
from gemmsmith.selection.library_lookup import is_usable
from gemmsmith.solution import Geometry, geometry
from gemmsmith.targets import Target


class Tuned:
    """Each path is a library file or a folder from `gemmsmith build`. Between equals, later ones win."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self.library, self._folders = Library(), list[BuiltKernels]()
        for path in paths:
            for entry in read_library(path / LIBRARY if path.is_dir() else path):
                self.library.add(entry)
            if path.is_dir():
                self._folders.append(BuiltKernels(path))

    def kernel(self, key: str) -> CompiledKernel | None:
        return next((folder.read(key) for folder in self._folders if key in folder), None)

    def sources(self, g: Geometry) -> dict[str, KernelSource]:
        """A solution's kernels by role, if a folder has them all."""
        found = {role: self.kernel(kernel_key(g, role)) for role in roles(g)}
        sources = {
            role: KernelSource(kernel_key(g, role), partial(build_kernel, g, role), partial(replace, kernel))
            for role, kernel in found.items()
            if kernel
        }
        return sources if len(sources) == len(found) else {}

    def choices(self, problem: Problem, device: Device, fixed: Mapping[str, Any] | None = None) -> Iterator[Choice]:
        """Best first. With a built folder and no assembler, only those whose kernels are in the folder."""
        found = choices(self.library, problem, device.target, device.chip, fixed)
        if not self._folders or _has_assembler(device.target):
            yield from found
            return
        yield from (choice for choice in found if choice.entry and self._holds(problem, choice, device.target))
        yield from self._built_for_type(problem, device, fixed or {})
        stale = any(folder.is_stale for folder in self._folders)
        cause = "was built by another release of gemmsmith" if stale else "has no kernel for this problem type"
        raise ToolError(
            f"there is no assembler for {device.target.name}, and {self._folders[-1].folder} {cause}; "
            "run `gemmsmith build` on a library that covers it, or install the assembler"
        )

    def _holds(self, problem: Problem, choice: Choice, target: Target) -> bool:
        key = kernel_key(geometry(problem.type, choice.solution.compiled_part(), target), MAIN)
        return any(key in folder for folder in self._folders)

    def _built_for_type(self, problem: Problem, device: Device, fixed: Mapping[str, Any]) -> list[Choice]:
        """Sizes are run-time arguments, so a kernel built for any size of this type can serve."""
        costs = {}
        for entry in self.library.related(device.target.name, problem.type):
            choice = Choice(entry.solution, "neighbour", entry)
            if not is_usable(entry.solution, problem, device.target, fixed):
                continue
            try:
                if self._holds(problem, choice, device.target):
                    g = geometry(problem.type, entry.solution, device.target)
                    costs[choice] = estimate_microseconds(problem, g, device.chip)
            except Unsupported:
                continue
        return [] if problem.type.batch_invariant else sorted(costs, key=costs.__getitem__)


def _has_assembler(target: Target) -> bool:
    try:
        assembler_identity(target)
    except ToolError:
        return False
    return True
