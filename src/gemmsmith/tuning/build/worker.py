"""What a build's worker processes do: compile a job, write its files and check it."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from gemmsmith.errors import ToolError
from gemmsmith.kernels import Launches
from gemmsmith.problem import ProblemType
from gemmsmith.runtime import Executable, open_device
from gemmsmith.runtime.bundle import write_bundle
from gemmsmith.runtime.cache import assembler_identity, generator_digest
from gemmsmith.runtime.device import KernelSource
from gemmsmith.runtime.emulated import EmulatedDevice
from gemmsmith.runtime.prepared import kernel_sources
from gemmsmith.solution import Solution, geometry
from gemmsmith.targets import Target
from gemmsmith.tuning.build.checks import check_job, prepare_example, scalars_for
from gemmsmith.tuning.build.manifest import checksums
from gemmsmith.tuning.build.plan import Job
from gemmsmith.tuning.build.report import Verdict
from gemmsmith.tuning.build.sizes import admitted, reduced
from gemmsmith.tuning.workers.child import Crash


class _Describing(EmulatedDevice):
    """Plans launches as the emulator would, without reading the assembly, which takes a fifth of a build's time."""

    def resident_groups(self, kernel: KernelSource) -> int:
        return self._groups_that_fit(kernel)

    def bind(self, kernels: Mapping[str, KernelSource], launches: Launches) -> Executable:
        return lambda *call: EmulatedDevice.bind(self, kernels, launches)(*call)


def stamp(target: Target) -> str:
    """Changes whenever the same job might give another kernel."""
    return hashlib.sha256(f"{generator_digest()} {assembler_identity(target)}".encode()).hexdigest()[:16]


def written(job: Job, name: str, folder: Path) -> dict[str, str]:
    """Return each file's checksum.

    The description beside the kernel launches a small size, which `emulate` runs quickly.
    """
    job = replace(job, solution=_for_dense_tensors(job.solution, job.problem_type))
    for source in kernel_sources(geometry(job.problem_type, job.solution, job.target)).values():
        try:
            source.compile()
        except ToolError as error:
            raise Crash(str(error)) from error
    example = reduced(admitted(job.sizes, job.problem_type, job.solution)[0], job.problem_type, job.solution)
    prepared = prepare_example(job, _Describing(job.target), [example])
    return checksums(write_bundle(folder, prepared, scalars_for(job, job.conditions), name))


def _for_dense_tensors(solution: Solution, problem_type: ProblemType) -> Solution:
    """A description launches dense tensors. Only the host tests a required stride, so no code changes."""
    met = [(f"{name}.{tensor.fastest}", "==", 1) for name, tensor in problem_type.tensors.items()]
    return replace(solution, requires=tuple(each for each in solution.requires if "." not in each[0] or each in met))


def checked(job: Job, name: str, device: str | None) -> Verdict:
    if job.solution.disable:
        return Verdict(skipped="DisableKernelPieces makes its results wrong on purpose")
    return check_job(job, open_device(job.target.id, device), int(name[-4:], 16))
