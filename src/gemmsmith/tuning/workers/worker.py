"""What a worker process does for the search: compile, and time and check on the problem that it has open."""

import os
import socket
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from gemmsmith.arithmetic import round_up
from gemmsmith.backends import CompiledKernel
from gemmsmith.problem import Problem, ProblemType
from gemmsmith.problem.tensor import MAX_ALIGN, describe
from gemmsmith.runtime import Device, Prepared, open_device
from gemmsmith.runtime.cache import cached, generator_digest
from gemmsmith.runtime.prepared import kernel_sources, prepare_solution
from gemmsmith.solution import Solution, geometry
from gemmsmith.targets import Chip, Target
from gemmsmith.tuning.search.halving import fastest_by_halving
from gemmsmith.tuning.workers.child import Moved
from gemmsmith.tuning.workers.modelled import ModelBench
from gemmsmith.tuning.workers.timing import Timer, Workbench, interleaved_medians

Kernels = dict[str, CompiledKernel]  # By key.
HOPELESS = 1.25  # A first sample this much over the anchor's needs no second.
REPORTED_ROUNDS = 7


class Bench(Protocol):
    def check(self, prepared: Prepared) -> list[str]: ...

    def timer(self, prepared: Prepared) -> Timer: ...

    def vendor_timer(self) -> Timer | None: ...


@dataclass(frozen=True)
class Worker:
    """A device, as any process can open it."""

    target: str | None = None
    device: str | None = None
    hang_seconds: float = 20.0

    def open(self) -> Device:
        return open_device(self.target, self.device)

    def compile(self, problem_type: ProblemType, solution: Solution, target: Target) -> Kernels:
        return compile_solution(problem_type, solution, target)

    def bench(self, problem: Problem) -> AbstractContextManager[Bench]:
        """Making one works only the host. Entering it puts the inputs on the device."""
        device = self.open()
        return ModelBench(problem, device) if device.is_emulated else Workbench(problem, device)


@dataclass(frozen=True)
class Hardware:
    target: Target
    chip: Chip
    is_emulated: bool
    gpu: str  # The same for all processes that share a card.
    generator: str


@dataclass(frozen=True)
class Verdict:
    solution: Solution
    microseconds: float
    anchor_microseconds: float
    vendor_microseconds: float | None = None


def find_hardware(worker: Worker) -> Hardware:
    device = worker.open()
    runtime, _, number = device.name.partition(":")
    index = int(number or 0)
    visible = os.environ.get(f"{runtime.upper()}_VISIBLE_DEVICES", "").split(",")
    card = visible[index].strip() if index < len(visible) and visible[index] else index
    return Hardware(
        device.target, device.chip, device.is_emulated, f"{socket.gethostname()}/{card}", generator_digest()
    )


def compile_solution(problem_type: ProblemType, solution: Solution, target: Target) -> Kernels:
    return {
        source.key: source.compile() for source in kernel_sources(geometry(problem_type, solution, target)).values()
    }


def dense_stand_in(problem: Problem) -> Problem:
    """Benches hold dense tensors. If the problem's rows were padded to align them, its sizes are padded here."""
    for name, tensor in problem.type.tensors.items():
        if (
            describe(tensor.dtype, tensor.axes, problem.stored_sizes(name), problem.dense_strides(name), 0).align
            < tensor.align
        ):
            padded = round_up(problem.sizes[tensor.fastest], _aligned_length(problem.type, name)) if tensor.axes else 0
            problem = replace(problem, **{tensor.fastest: padded}) if padded else problem  # type: ignore[arg-type]
    return problem


def _aligned_length(problem_type: ProblemType, name: str) -> int:
    """Return the fewest logical elements along the tensor's fastest axis that it stores in a multiple of 16 bytes."""
    axis, size, length = problem_type.tensors[name].fastest, problem_type.tensors[name].dtype.bytes, 1
    while problem_type.stored_sizes(name, {axis: length})[axis] * size % MAX_ALIGN:
        length *= 2
    return length


class _Session:
    def __init__(self, worker: Worker, problem: Problem) -> None:
        self.problem, self.device = dense_stand_in(problem), worker.open()
        self.unentered, self.stack = worker.bench(self.problem), ExitStack()
        self.bench: Bench
        self._prepared: dict[Solution, Prepared] = {}
        self._timers: dict[Solution, Timer] = {}

    def prepared(self, solution: Solution) -> Prepared:
        if solution not in self._prepared:
            self._prepared[solution] = prepare_solution(self.problem, self.device, solution)
        return self._prepared[solution]

    def timer(self, solution: Solution) -> Timer:
        if solution not in self._timers:
            self._timers[solution] = self.bench.timer(self.prepared(solution))
        return self._timers[solution]


_sessions: list[_Session] = []  # The open one, and for a moment the next.


def _session() -> _Session:
    if not _sessions:
        raise Moved("the worker was restarted")
    return _sessions[0]


def make_inputs(worker: Worker, problem: Problem) -> None:
    _sessions.append(_Session(worker, problem))


def load_inputs(worker: Worker) -> None:
    """Load the inputs, and free those of the previous problem.

    That stalls the card, so it needs the card's lock as well.
    """
    while len(_sessions) > 1:
        _sessions.pop(0).stack.close()
    session = _session()
    session.bench = session.stack.enter_context(session.unentered)


def time_beside(worker: Worker, solution: Solution, kernels: Kernels, anchor: Solution) -> tuple[float, float]:
    """Return the microseconds of the solution, and of the anchor in between."""
    session = _session()
    for key in kernels:  # They may have been compiled on another machine.
        cached(key, session.device.target, partial(kernels.__getitem__, key))
    timer, anchor_timer = session.timer(solution), session.timer(anchor)
    first, between = timer(), anchor_timer()
    own = first if first > HOPELESS * between else min(first, timer())
    return (own, own) if solution == anchor else (own, between)


def check_solution(worker: Worker, solution: Solution) -> list[str]:
    return _session().bench.check(_session().prepared(solution))


def run_final(worker: Worker, finalists: Sequence[Solution], anchor: Solution, with_vendor: bool) -> Verdict:
    """The winner's time is taken afresh, since the least of many noisy times flatters it."""
    session = _session()
    winner = fastest_by_halving({solution: session.timer(solution) for solution in finalists})
    timers: dict[Solution | str, Timer] = {solution: session.timer(solution) for solution in (winner, anchor)}
    if with_vendor and (vendor := session.bench.vendor_timer()):
        timers["vendor"] = vendor
    times = interleaved_medians(timers, REPORTED_ROUNDS)
    if anchor in finalists and times[anchor] <= times[winner]:
        winner = anchor
    return Verdict(winner, times[winner], times[anchor], times.get("vendor"))
