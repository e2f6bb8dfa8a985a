"""The tuned libraries and built folders that a process has chosen to use."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from gemmsmith.errors import ToolError, Unsupported
from gemmsmith.problem import Problem
from gemmsmith.runtime.built import LIBRARY, BuiltKernels
from gemmsmith.runtime.cache import assembler_identity
from gemmsmith.runtime.device import Device, KernelSource
from gemmsmith.runtime.discovery import open_device
from gemmsmith.selection import Choice, Library, choices, estimate_microseconds, read_library
from gemmsmith.selection.library.lookup import is_usable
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
        self._targets = {entry.target for entry in self.library}

    def device_as_stored(self, device: Device) -> Device:
        """Give the GPU the target that earlier releases did, if there are entries for that and none for its own."""
        earlier = device.target.supersedes
        if not device.is_emulated and earlier in self._targets and device.target.name not in self._targets:
            return open_device(earlier, device.name)
        return device

    def sources(self, g: Geometry) -> dict[str, KernelSource]:
        """Return a solution's kernels by role, if a folder has them ready.

        Those with a known fault serve only where nothing can compile them again, and then with a warning.
        """
        folders = [folder for folder in reversed(self._folders) if folder.sources(g)]
        if sound := next((folder for folder in folders if not folder.errata(g)), None):
            return sound.sources(g)
        if not folders or has_assembler(g.target):
            return {}
        faulty = folders[0]
        warnings.warn(
            f"an earlier release built a kernel in {faulty.folder} that "
            f"{', and '.join(each.effect for each in faulty.errata(g))}; "
            f"renew it with `gemmsmith build {faulty.folder / LIBRARY} -o {faulty.folder}`, or install the assembler",
            RuntimeWarning,
            stacklevel=1,
        )
        return faulty.sources(g)

    def choices(self, problem: Problem, device: Device, fixed: Mapping[str, Any] | None = None) -> Iterator[Choice]:
        """Best first. With a built folder and no assembler, only those whose kernels are in the folder."""
        found = choices(self.library, problem, device.target, device.chip, fixed)
        target = device.target
        if not self._folders or has_assembler(target):
            yield from found
            return
        yield from (
            each for each in found if each.entry and self.sources(geometry(problem.type, each.solution, target))
        )
        built = self._built_for_type(problem, device, fixed or {})
        ready = [each for each in built if self.sources(geometry(problem.type, each.solution, target))]
        yield from ready
        cause = "has no kernel for this problem type"
        if len(ready) < len(built):
            cause = "has its kernel for this problem type from a release that launched it in another way"
        raise ToolError(
            f"there is no assembler for {target.name}, and {self._folders[-1].folder} {cause}; "
            "run `gemmsmith build` on a library that covers it, or install the assembler"
        )

    def _built_for_type(self, problem: Problem, device: Device, fixed: Mapping[str, Any]) -> list[Choice]:
        """Sizes are run-time arguments, so a kernel built for any size of this type can serve."""
        costs = {}
        for entry in self.library.related(device.target.name, problem.type):
            if is_usable(entry.solution, problem, device.target, fixed):
                g = geometry(problem.type, entry.solution, device.target)
                with suppress(Unsupported):
                    if any(folder.has(g) for folder in self._folders):
                        costs[Choice(entry.solution, "neighbour", entry)] = estimate_microseconds(
                            problem, g, device.chip
                        )
        return [] if problem.type.batch_invariant else sorted(costs, key=costs.__getitem__)


def has_assembler(target: Target) -> bool:
    try:
        assembler_identity(target)
    except ToolError:
        return False
    return True
