"""Timing kernels on a GPU.

Calls rotate through input sets that total three times the L2 cache, and about 3 ms of them are captured
in a graph, so neither the cache nor the host is what gets measured. A small kernel runs before each call, as one
would in a model, and its own time is taken off. The card throttles, so only timings that were interleaved compare.
"""

import importlib.util
import random
import statistics
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import Self, TypeVar

import numpy as np

from gemmsmith.arithmetic import ceil_div
from gemmsmith.errors import DeviceError
from gemmsmith.problem import Problem
from gemmsmith.runtime import Device, Prepared
from gemmsmith.runtime.gpu import Gpu, Stream
from gemmsmith.runtime.host import POISON
from gemmsmith.runtime.scalars import scalar_arguments
from gemmsmith.selection import estimate_microseconds
from gemmsmith.tuning.bench.suites import row_for
from gemmsmith.tuning.workers.periodic import periodic_call
from gemmsmith.tuning.workers.spacer import SPACER_BYTES, spacer

Timer = Callable[[], float]  # Microseconds for one product.
Key = TypeVar("Key", bound=Hashable)

GRAPH_MICROSECONDS = 3000
MAX_SETS = 128
ROUNDS = 15
SPACERS_ALONE = 400
LEAST_MICROSECONDS = 0.01  # The difference of two noisy times must stay positive.


def sets_needed(set_bytes: int, l2_bytes: int) -> int:
    return min(MAX_SETS, max(2, ceil_div(3 * l2_bytes, max(set_bytes, 1))))


def calls_per_graph(microseconds: float, sets: int, total: float = GRAPH_MICROSECONDS) -> int:
    """Whole turns through the sets."""
    return sets * max(1, round(total / (microseconds * sets)))


def interleaved_medians(timers: Mapping[Key, Timer], rounds: int = ROUNDS) -> dict[Key, float]:
    chance, times = random.Random(0), {key: list[float]() for key in timers}
    for _ in range(rounds):
        for key in chance.sample(list(timers), len(timers)):
            times[key].append(timers[key]())
    return {key: statistics.median(samples) for key, samples in times.items()}


def time_prepared(prepared: Prepared) -> float:
    with Workbench(prepared.problem, prepared.device) as bench:
        return interleaved_medians({"": bench.timer(prepared)})[""]


class SpacedGraphs:
    """Makes timers of calls that each follow a spacer, on one stream."""

    def __init__(self, device: Gpu, stream: Stream, stack: ExitStack) -> None:
        self._stream = stream
        self._spacer = spacer(device, stack.enter_context(device.allocation(SPACER_BYTES)))

    def _replay(self, call: Callable[[int], None], calls: int) -> Timer:
        def queue() -> None:
            for index in range(calls):
                self._spacer(self._stream.handle)
                call(index)

        replay = self._stream.timer(queue)
        return lambda: replay() / calls

    @cached_property
    def spacer_microseconds(self) -> float:
        return interleaved_medians({"": self._replay(lambda index: None, SPACERS_ALONE)}, rounds=5)[""]

    def timer(self, call: Callable[[int], None], calls: int) -> Timer:
        """`call` queues the call with this number."""
        replay, alone = self._replay(call, calls), self.spacer_microseconds
        return lambda: max(replay() - alone, LEAST_MICROSECONDS)


class Workbench:
    """One problem's dense inputs on a GPU, for checking and timing many solutions."""

    def __init__(self, problem: Problem, device: Device) -> None:
        if not isinstance(device, Gpu):
            raise DeviceError(f"{device.name} cannot time kernels; use a GPU")
        self.problem, self.device = problem, device
        self._host, self._verdict = periodic_call(problem)
        self._scalars = scalar_arguments(problem.type, self._host.scalars)
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        with self._stack as stack:
            self._stream = stack.enter_context(self.device.stream())
            self._graphs = SpacedGraphs(self.device, self._stream, stack)
            size = sum(array.nbytes for array in self._host.arrays.values())
            self._sets = [self._upload() for _ in range(sets_needed(size, self.device.chip.l2_bytes))]
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *failure: object) -> None:
        self._stack.close()

    def _upload(self) -> dict[str, int]:
        host, problem_type = self._host, self.problem.type
        arrays = host.arrays if host.offsets is None else {**host.arrays, "offsets": host.offsets}
        addresses = self._stack.enter_context(self.device.holding(arrays, ()))
        tables = {
            name: addresses[name] + host.strides[name].batch * np.arange(self.problem.batch)
            for name in filter(problem_type.is_indirect, problem_type.tensors)
        }
        self._outputs = {name: addresses[name] for name in problem_type.outputs}
        return {
            **addresses,
            **host.second_half(addresses),
            **self._stack.enter_context(self.device.holding(tables, ())),
        }

    def check(self, prepared: Prepared) -> list[str]:
        """Return what is wrong with its result, on a poisoned output."""
        outputs = [(address, self._host.arrays[name]) for name, address in self._outputs.items()]
        for address, array in outputs:
            self._stream.fill(address, POISON, array.nbytes)
        prepared.run(self._sets[-1], self._scalars, self._stream.handle)
        for address, array in outputs:
            self._stream.read(array, address)
        return self._verdict()

    def timer(self, prepared: Prepared, microseconds: float = GRAPH_MICROSECONDS) -> Timer:
        """Each call of the result replays about that long a graph. Use it while the workbench is open."""
        estimate = estimate_microseconds(self.problem, prepared.geometry, self.device.chip)
        calls = calls_per_graph(estimate, len(self._sets), microseconds)

        def call(index: int) -> None:
            prepared.run(self._sets[index % len(self._sets)], self._scalars, self._stream.handle)

        return self._graphs.timer(call, calls)

    def vendor_timer(self) -> Timer | None:
        """Time the same product by PyTorch's fastest way, on tensors of its own, or return None if we know of none."""
        row = row_for(self.problem)
        if row is None or self.device.target.vendor != "nvidia" or not importlib.util.find_spec("torch"):
            return None
        from gemmsmith.tuning.bench.run import fastest_peer

        return fastest_peer(row, self.device.index)
