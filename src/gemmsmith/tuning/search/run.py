"""Tuning many problems: the heaviest first, each with its share of the time, on every GPU slot of a pool.

results = tune([dense_problem(16, 4096, 4096, BF16)], Path("llama.json"), budget=60)
"""

import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from gemmsmith.errors import InvalidInput
from gemmsmith.problem import Problem
from gemmsmith.selection import Entry, Library, read_library, update_library
from gemmsmith.solution import Solution
from gemmsmith.tuning.search.candidates import every_candidate
from gemmsmith.tuning.search.problem_search import ProblemSearch, Request, Result
from gemmsmith.tuning.search.roofline import least_microseconds
from gemmsmith.tuning.search.store import TrialStore
from gemmsmith.tuning.workers.cluster import ClusterPool
from gemmsmith.tuning.workers.cores import Pending
from gemmsmith.tuning.workers.pool import GpuSlot, LocalPool, Pool
from gemmsmith.tuning.workers.worker import Hardware, Worker

HEATS_SHARE = 0.65  # Of a problem's time. The rest is for its final and its check.
SAVE_SECONDS = 2.0
OUT_OF_TIME = "the budget ran out; run again to go on"

Observer = Callable[[Result], None]


def trials_path(library: Path) -> Path:
    return library.with_name(library.name + ".trials")


def workers_for(target: str | None, device: str | None) -> list[Worker]:
    """`device` may list several GPUs, with commas between them."""
    return [Worker(target, name) for name in (dict.fromkeys(device.split(",")) if device else [None])]


def check_limits(workers: Sequence[Worker], budget: float | None, jobs: int | None, scheduler: str | None) -> None:
    if budget is not None and not budget > 0:
        raise InvalidInput(f"the budget is {budget}; give a positive number of seconds")
    if scheduler and (jobs or len(workers) > 1):
        raise InvalidInput("a cluster's workers set the cores and GPUs; drop --jobs and the list of devices")


def tune(
    problems: Iterable[Problem] | Mapping[Problem, int],
    library: Path,
    *,
    target: str | None = None,
    device: str | None = None,
    budget: float | None = None,
    jobs: int | None = None,
) -> list[Result]:
    """Search for each problem's best solution, and merge the winners into the library. A mapping gives calls."""
    calls = problems if isinstance(problems, Mapping) else dict.fromkeys(problems, 1)
    requests = [Request(problem, count) for problem, count in calls.items()]
    return search(requests, workers_for(target, device), library=library, budget=budget, jobs=jobs)[1]


def search(
    requests: Sequence[Request],
    workers: Sequence[Worker],
    *,
    library: Path | None = None,
    store: Path | None = None,
    budget: float | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    observer: Observer = lambda result: None,
) -> tuple[Hardware, list[Result]]:
    """Results come in the order of the requests. With a library, the store lies beside it."""
    check_limits(workers, budget, jobs, scheduler)
    deadline = time.monotonic() + (budget or math.inf)
    known = read_library(library) if library and library.exists() else Library()
    results = [Result(request.problem, request.calls, failure=OUT_OF_TIME) for request in requests]
    unsaved, saved_at = list[Entry](), -math.inf
    with (
        closing(TrialStore(store or (library and trials_path(library)))) as trials,
        closing(ClusterPool(scheduler, workers[0]) if scheduler else LocalPool(workers, jobs)) as pool,
    ):
        seeded = [replace(request, incumbent=_incumbent(known, request, pool.hardware)) for request in requests]
        try:
            for index, result in _Run(seeded, pool, trials, deadline).results():
                results[index] = result
                unsaved += [result.entry] if result.entry else []
                if library and unsaved and time.monotonic() > saved_at + SAVE_SECONDS:
                    update_library(library, unsaved)
                    unsaved, saved_at = [], time.monotonic()
                observer(result)
        finally:
            if library and unsaved:
                update_library(library, unsaved)
    return pool.hardware, results


def _incumbent(library: Library, request: Request, hardware: Hardware) -> Solution | None:
    """Return the solution that this search would replace, so that a short run never undoes a long one."""
    for entry in library.entries_for(hardware.target.name, request.problem):
        if entry.device == ("" if hardware.is_emulated else hardware.chip.name) and entry.basis != "imported":
            return entry.solution
    return None


class _Run:
    def __init__(self, requests: Sequence[Request], pool: Pool, store: TrialStore, deadline: float) -> None:
        self._requests, self._pool, self._store, self._deadline = requests, pool, store, deadline
        hardware = pool.hardware
        loads = [each.calls * least_microseconds(each.problem, hardware.target, hardware.chip) for each in requests]
        # Every problem needs a certain time to get anywhere, so only a third goes by its share of the load.
        total = sum(loads) or 1
        self._shares = [2 / len(loads) + load / total for load in loads]
        self._waiting = deque(sorted(range(len(requests)), key=lambda index: -loads[index]))
        self._unstarted, self._lock = sum(self._shares), threading.Lock()
        self._ends: dict[int, float] = {}  # By GPU slot: when its present problem should be done.
        self._rankings: dict[int, Pending[list[Solution]]] = {}
        self._finished = queue.SimpleQueue[tuple[int, Result] | BaseException]()

    def results(self) -> Iterator[tuple[int, Result]]:
        """Yield the results as they finish, until the deadline.

        The caller then closes the pool, which stops the GPU slots.
        """
        for number, slot in enumerate(self._pool.slots):
            threading.Thread(target=self._work, args=(number, slot), daemon=True).start()
        with suppress(queue.Empty):
            for _ in self._requests:
                left = max(0.0, self._deadline - time.monotonic())
                finished = self._finished.get(timeout=min(left, threading.TIMEOUT_MAX))
                if isinstance(finished, BaseException):
                    raise finished
                yield finished

    def _work(self, number: int, slot: GpuSlot) -> None:
        try:
            while claimed := self._claim(number):
                index, heats_end = claimed
                problem_search = ProblemSearch(self._requests[index], self._pool, slot, self._store, heats_end)
                self._finished.put((index, problem_search.run(self._rankings.pop(index, None))))
        except BaseException as error:
            self._finished.put(error)

    def _rank_ahead(self) -> None:
        """Ranking takes about as long as a heat, so it is done before a GPU slot needs it."""
        hardware = self._pool.hardware
        for index in islice(self._waiting, 1 + self._pool.jobs // 3):
            if index not in self._rankings and (request := self._requests[index]).given is None:
                self._rankings[index] = self._pool.submit(
                    every_candidate, request.problem, hardware.target, hardware.chip
                )

    def _claim(self, number: int) -> tuple[int, float] | None:
        """Take the next problem, and say when its heats must end.

        It gets its share of the time that no GPU slot has claimed.
        """
        with self._lock:
            now = time.monotonic()
            if not self._waiting or now > self._deadline:
                return None
            self._rank_ahead()
            index = self._waiting.popleft()
            if self._deadline == math.inf:
                return index, math.inf
            self._ends[number] = now
            free = sum(self._deadline - max(now, self._ends.get(slot, now)) for slot in range(len(self._pool.slots)))
            seconds = min(free * self._shares[index] / self._unstarted, self._deadline - now)
            self._ends[number], self._unstarted = now + seconds, self._unstarted - self._shares[index]
            return index, now + HEATS_SHARE * seconds
