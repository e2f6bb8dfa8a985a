"""Worker processes for the host's cores. Importing this loads nothing of the generator."""

import os
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

from gemmsmith.tuning.workers.child import Child

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

PATIENCE_SECONDS = 600.0  # For work on the host: a compiler, the reference or the emulator.


class Pending(Protocol[T_co]):
    def result(self) -> T_co: ...


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Cores:
    """Processes for work that needs no GPU. Each starts when it is first needed."""

    def __init__(self, jobs: int | None) -> None:
        self.jobs = jobs or usable_cores()
        self._children = [Child() for _ in range(self.jobs)]
        self._idle = queue.LifoQueue[Child]()
        for child in self._children:
            self._idle.put(child)
        self._threads = ThreadPoolExecutor(self.jobs)

    def _run(self, function: Callable[..., T], *args: Any) -> T:
        child = self._idle.get()
        try:
            return child.call(function, *args, timeout=PATIENCE_SECONDS)
        finally:
            self._idle.put(child)

    def submit(self, function: Callable[..., T], *args: Any) -> Pending[T]:
        return self._threads.submit(self._run, function, *args)

    def close(self) -> None:
        for child in self._children:
            child.close()
        self._threads.shutdown(wait=False)
