"""A bench for a target that is not present: times are modelled, and checks run in the emulator at a reduced size."""

import functools
from dataclasses import replace
from typing import Self

from gemmsmith.problem import Problem
from gemmsmith.problem.tensor import MAX_ALIGN
from gemmsmith.runtime import Device, Prepared
from gemmsmith.runtime.emulated import EmulatedDevice
from gemmsmith.runtime.host import check, sample_call
from gemmsmith.runtime.prepared import prepare_solution
from gemmsmith.selection import estimate_microseconds
from gemmsmith.solution import Solution
from gemmsmith.solution.requirements import conforming, required_scalars
from gemmsmith.targets import AmdTarget, Target
from gemmsmith.tuning.workers.cycle_model import modelled_microseconds
from gemmsmith.tuning.workers.timing import Timer

CHUNKS = 4  # Of K for each part of a split: enough to fill the pipeline, go round the loop and drain it.
MAX_SPLIT = 3


def reduced(problem: Problem, solution: Solution) -> Problem:
    """Return a problem of a little over one tile each way.

    Each size keeps its remainder by 16, and so its alignment.
    """
    parts = min(solution.split_k, MAX_SPLIT) * solution.cluster_k
    limits = {"m": solution.tile_m, "n": solution.tile_n, "k": solution.tile_k * CHUNKS * parts}
    m, n, k = (
        min(size, limit + 1 + (size - limit - 1) % MAX_ALIGN)
        for size, limit in ((problem.sizes[axis], limits[axis]) for axis in "mnk")
    )
    return Problem(problem.type, m, n, k, min(problem.batch, 2))


@functools.lru_cache(maxsize=1024)
def _mistakes(small: Problem, solution: Solution, target: Target) -> list[str]:
    """Many problems reduce to the same one."""
    call = sample_call(small)
    call.scalars.update(required_scalars(solution))
    return check(prepare_solution(small, EmulatedDevice(target), solution), call)


class ModelBench:
    def __init__(self, problem: Problem, device: Device) -> None:
        self.problem, self.device = problem, device

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        pass

    def check(self, prepared: Prepared) -> list[str]:
        # The count of slices is a run-time argument, so this is still the same kernel.
        solution = replace(prepared.solution, split_k=min(prepared.solution.split_k, MAX_SPLIT))
        return list(_mistakes(conforming(reduced(self.problem, solution), solution), solution, self.device.target))

    def timer(self, prepared: Prepared) -> Timer:
        g, target, chip = prepared.geometry, self.device.target, self.device.chip
        if isinstance(target, AmdTarget):
            microseconds = modelled_microseconds(self.problem, g, target, chip)
        else:
            microseconds = estimate_microseconds(self.problem, g, chip)
        return lambda: microseconds

    def vendor_timer(self) -> Timer | None:
        return None
