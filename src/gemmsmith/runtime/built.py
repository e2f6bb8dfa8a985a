"""A library compiled ahead of time: a folder that runs where there is no assembler, in this release and later ones.

It holds `library.json`, a source and a binary for each kernel, and `kernels.json`, which is written after them
and lists the programs. A program is all the kernels of one solution. They share a workspace whose layout only
they know, so they are used together or not at all. Files are named by their checksums and never replaced,
so a build that is interrupted, or that runs beside a server, spoils nothing.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gemmsmith.backends import CompiledKernel, suffixes
from gemmsmith.backends.ptx.assembler import repaired
from gemmsmith.errors import Error, InvalidInput
from gemmsmith.ir import Signature
from gemmsmith.kernels import build_kernel
from gemmsmith.problem import Problem, ProblemType
from gemmsmith.problem.records import from_record, to_record
from gemmsmith.runtime.cache import generator_digest
from gemmsmith.runtime.device import KernelSource
from gemmsmith.runtime.errata import ERRATA, Erratum
from gemmsmith.runtime.probes import Probe, is_called_alike, take_probes
from gemmsmith.selection.library.file import replace_file
from gemmsmith.solution import Geometry, Solution, geometry
from gemmsmith.targets import Target

FORMAT = "gemmsmith-kernels"
VERSION = 1
LIBRARY, MANIFEST = "library.json", "kernels.json"

_Identity = tuple[str, ProblemType, Solution]


def _checksum(source: bytes, binary: bytes) -> str:
    return hashlib.sha256(source + binary).hexdigest()[:32]


@dataclass(frozen=True)
class _Kernel:
    role: str
    checksum: str
    signature: Signature
    registers: int


@dataclass(frozen=True, kw_only=True)
class _Program:
    target: str
    type: ProblemType
    solution: Solution
    generator: str
    kernels: tuple[_Kernel, ...]
    probes: tuple[Probe, ...]
    corrected: tuple[str, ...] = ()  # The errata that its generator was free of.


def _identity(target: str, problem_type: ProblemType, solution: Solution) -> _Identity:
    return target, problem_type, solution.compiled_part()


class BuiltKernels:
    """The programs in a folder. One with no manifest has none yet."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._records = self._read_manifest() if (folder / MANIFEST).exists() else {}
        self._usable: dict[_Identity, _Program | None] = {}

    def _read_manifest(self) -> dict[_Identity, object]:
        """Most of a record is left unread until its program is wanted."""
        try:
            manifest = json.loads((self.folder / MANIFEST).read_bytes())
            if manifest["format"] == FORMAT and manifest["version"] <= VERSION:
                return {
                    _identity(
                        record["target"],
                        from_record(ProblemType, record["type"]),
                        from_record(Solution, record["solution"]),
                    ): record
                    for record in manifest["programs"]
                }
        except (OSError, ValueError, TypeError, KeyError, RecursionError, Error) as error:
            raise self._damaged(MANIFEST) from error
        raise InvalidInput(f"{self.folder / MANIFEST} has a format that this release cannot read; upgrade gemmsmith")

    def _damaged(self, name: str) -> InvalidInput:
        return InvalidInput(
            f"{name} in {self.folder} is damaged or missing; "
            f"run `gemmsmith build {self.folder / LIBRARY}` into a new folder"
        )

    def has(self, g: Geometry) -> bool:
        """Say whether it holds this program, be it usable or not."""
        return _identity(g.target.id, g.asked_type, g.solution) in self._records

    def sources(self, g: Geometry) -> dict[str, KernelSource]:
        """Return the sources by role.

        There are none if the program is absent, or if this release would call it wrongly.
        """
        program = self._program(g)
        return {
            kernel.role: KernelSource(
                kernel.checksum, partial(build_kernel, g, kernel.role), partial(self._read, kernel, g.target)
            )
            for kernel in (program.kernels if program else ())
        }

    def errata(self, g: Geometry) -> list[Erratum]:
        """Return the wrong results that the stored program is known to give."""
        program = self._program(g)
        return [each for each in ERRATA if program and each.name not in program.corrected and each.affects(g)]

    def _program(self, g: Geometry) -> _Program | None:
        identity = _identity(g.target.id, g.asked_type, g.solution)
        if identity in self._records and identity not in self._usable:
            self._usable[identity] = self._if_usable(self._records[identity], g.target)
        return self._usable.get(identity)

    def _if_usable(self, record: object, target: Target) -> _Program | None:
        try:
            program = from_record(_Program, record)
        except Error as error:
            raise self._damaged(MANIFEST) from error
        signatures = {kernel.role: kernel.signature for kernel in program.kernels}
        is_own = not program.probes and program.generator == generator_digest()
        return program if is_own or is_called_alike(program.probes, target, signatures) else None

    def _files(self, checksum: str, target: Target) -> list[Path]:
        return [self.folder / (checksum + suffix) for suffix in suffixes(target)]

    def _read(self, kernel: _Kernel, target: Target) -> CompiledKernel:
        try:
            source, binary = (path.read_bytes() for path in self._files(kernel.checksum, target))
        except (OSError, ValueError) as error:
            raise self._damaged(f"the kernel {kernel.checksum}") from error
        if _checksum(source, binary) != kernel.checksum:
            raise self._damaged(f"the kernel {kernel.checksum}")
        if target.vendor == "nvidia":  # Release 0.1.0 stored what ptxas gave it, unchecked.
            binary = repaired(binary, target)
        return CompiledKernel(
            signature=kernel.signature, source=source.decode(), binary=binary, registers=kernel.registers
        )

    def add(self, problem: Problem, solution: Solution, target: Target, kernels: Mapping[str, CompiledKernel]) -> None:
        """The kernels come by role. They count once `commit` has run."""
        program = _Program(
            target=target.id,
            type=problem.type,
            solution=solution.compiled_part(),
            generator=generator_digest(),
            kernels=tuple(self._write(role, kernel, target) for role, kernel in kernels.items()),
            probes=take_probes(problem, solution, target, {role: each.signature for role, each in kernels.items()}),
            corrected=tuple(each.name for each in ERRATA if each.affects(geometry(problem.type, solution, target))),
        )
        identity = _identity(target.id, problem.type, solution)
        self._records[identity], self._usable[identity] = to_record(program), program

    def _write(self, role: str, kernel: CompiledKernel, target: Target) -> _Kernel:
        contents = kernel.source.encode(), kernel.binary
        checksum = _checksum(*contents)
        for path, content in zip(self._files(checksum, target), contents, strict=True):
            draft = path.with_name(f".{path.name}.new")
            draft.write_bytes(content)
            draft.replace(path)
        return _Kernel(role, checksum, kernel.signature, kernel.registers)

    def commit(self) -> None:
        lines = ",\n".join(sorted(f"  {json.dumps(record)}" for record in self._records.values()))
        replace_file(
            self.folder / MANIFEST, f'{{"format": "{FORMAT}", "version": {VERSION}, "programs": [\n{lines}\n]}}\n'
        )
