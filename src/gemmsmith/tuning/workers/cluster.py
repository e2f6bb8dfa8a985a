"""The pool of `pool`, on a Dask cluster.

Any worker compiles, and kernels travel with the trials, so the machines need share no disk. GPU slots are
pinned to workers, and workers that see the same GPU share its lock. Dask's workers run nothing themselves:
they pass each call to a child process, so a bad kernel never costs the cluster a worker.
"""

import threading
import time
import uuid
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, Generic, TypeVar

from gemmsmith.errors import DeviceError, Error, ToolError
from gemmsmith.runtime.cache import generator_digest
from gemmsmith.tuning.workers.child import Child, Crash, Moved, Stopped
from gemmsmith.tuning.workers.cores import PATIENCE_SECONDS, Pending
from gemmsmith.tuning.workers.pool import SLOTS_PER_GPU, one_kind
from gemmsmith.tuning.workers.worker import Hardware, Worker, find_hardware

T = TypeVar("T")

CONNECT_SECONDS = 10.0
WORKER_WAIT_SECONDS = 60.0  # For a first worker, or one to replace the last.
POLL_SECONDS = 0.5
IDLE_SECONDS = 300.0

_Key = tuple[str, object]  # A run, and a GPU slot or thread.
_children: dict[_Key, tuple[Child, threading.Timer]] = {}  # On a worker.


def _in_child(run: str, slot: int | None, timeout: float, function: Callable[..., Any], *args: Any) -> Any:
    """A failure is returned, since Dask would log one that was raised as a fault of its own."""
    key = run, ("thread", threading.get_ident()) if slot is None else slot
    # A run that is killed never says goodbye, and its children must not hold the GPU's memory for ever.
    reaper = threading.Timer(IDLE_SECONDS, _end_child, [key])
    reaper.daemon = True
    child, previous = _children.get(key) or (Child(), None)
    _children[key] = child, reaper
    if previous:
        previous.cancel()
    try:
        return child.call(function, *args, timeout=timeout)
    except Error as error:
        return error
    finally:
        reaper.start()


def _end_child(key: _Key) -> None:
    if found := _children.pop(key, None):
        found[1].cancel()
        found[0].close()


def _end_run(run: str) -> None:
    for key in list(_children):
        if key[0] == run:
            _end_child(key)


class _Task(Generic[T]):
    def __init__(self, pool: "ClusterPool", future: Any, address: str | None) -> None:
        self._pool, self._future, self._address = pool, future, address

    def result(self) -> T:
        while True:
            if self._pool.is_closed:
                raise Stopped("the run was stopped")
            try:
                value: T = self._future.result(timeout=POLL_SECONDS)
                break
            except TimeoutError:  # Dask would wait for ever for a worker that has gone.
                if self._address is None:
                    self._pool.await_workers()
                elif self._address not in self._pool.workers():
                    self._future.cancel()
                    raise Moved(f"the worker {self._address} was lost") from None
            except Exception as error:
                raise self._pool.failure(error) from error
        if isinstance(value, Error):
            raise value
        return value


class _ClusterSlot:
    def __init__(self, pool: "ClusterPool", number: int, address: str) -> None:
        self._pool, self._number, self.address, self.worker = pool, number, address, pool.worker

    def call(self, function: Callable[..., T], *args: Any, timeout: float, uses_gpu: bool = True) -> T:
        pool = self._pool
        try:
            with pool.locks[self.address] if uses_gpu and not pool.hardware.is_emulated else nullcontext():
                return pool.task(self.address, self._number, timeout, function, self.worker, *args).result()
        except Moved:
            self.address = pool.least_busy_worker()
            raise


class ClusterPool:
    def __init__(self, address: str, worker: Worker) -> None:
        try:
            from distributed import Client
        except ImportError as error:
            raise ToolError("--scheduler needs Dask; install gemmsmith's `cluster` extra") from error
        try:
            self._client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise ToolError(f"no Dask scheduler answers at {address} ({error}); start one, or correct it") from error
        self.worker, self.is_closed, self._address, self._run = worker, False, address, uuid.uuid4().hex
        self.locks: dict[str, threading.Lock] = {}
        self._found: dict[str, Hardware | Error] = {}
        self._gpu_locks: dict[str, threading.Lock] = {}
        self._surveying = threading.Lock()
        try:
            self._open_lanes()
        except BaseException:
            self.close()
            raise

    def _open_lanes(self) -> None:
        found = self._survey()
        if not found:
            raise DeviceError(f"no worker can serve: {next(iter(self._found.values()), 'all were lost')}")
        gpus = [hardware for hardware in found.values() if not hardware.is_emulated]
        self.hardware = one_kind(gpus or list(found.values()))
        self.jobs = max(1, sum(self.workers().values()))
        timing = list({each.gpu: address for address, each in found.items() if not each.is_emulated}.values())
        workers = timing * SLOTS_PER_GPU if gpus else list(found)
        self.slots = [_ClusterSlot(self, number, address) for number, address in enumerate(workers)]

    def _survey(self) -> dict[str, Hardware]:
        """Return the hardware of the workers that are alive. Each is asked once."""
        new = [address for address in self.await_workers() if address not in self._found]
        asked = {address: self.task(address, None, PATIENCE_SECONDS, find_hardware, self.worker) for address in new}
        for address, task in asked.items():
            try:
                self._found[address] = hardware = task.result()
            except (Moved, Crash) as error:
                self._found[address] = error
                continue
            if hardware.generator != generator_digest():
                raise ToolError(f"the worker {address} has another release of gemmsmith; install this one everywhere")
            self.locks[address] = self._gpu_locks.setdefault(hardware.gpu, threading.Lock())
        return {address: each for address in self.workers() if isinstance(each := self._found.get(address), Hardware)}

    def least_busy_worker(self) -> str:
        with self._surveying:
            deadline = time.monotonic() + WORKER_WAIT_SECONDS
            wanted = (self.hardware.is_emulated, self.hardware.chip)
            while time.monotonic() < deadline:
                if fit := [
                    address for address, each in self._survey().items() if (each.is_emulated, each.chip) == wanted
                ]:
                    return min(fit, key=[slot.address for slot in self.slots].count)
                time.sleep(POLL_SECONDS)
        raise self.failure(f"no worker with {self.hardware.chip.name} is left")

    def workers(self) -> dict[str, int]:
        """Return the workers, with the number of threads of each."""
        try:
            return dict(self._client.nthreads())
        except Exception as error:
            raise self.failure(error) from error

    def await_workers(self) -> dict[str, int]:
        deadline = time.monotonic() + WORKER_WAIT_SECONDS
        while not (workers := self.workers()):
            if time.monotonic() > deadline:
                raise self.failure("it has no worker")
            time.sleep(POLL_SECONDS)
        return workers

    def failure(self, cause: object) -> Stopped:
        return Stopped(f"the cluster at {self._address} failed: {cause}; mend it and run again, which resumes")

    def task(
        self, address: str | None, slot: int | None, timeout: float, function: Callable[..., T], *args: Any
    ) -> Pending[T]:
        placement = {"workers": [address], "allow_other_workers": False, "priority": 1} if address else {}
        try:
            work = _Work(self._run, slot, timeout, function, *args)
            return _Task(self, self._client.submit(work, key=f"gemmsmith-{uuid.uuid4().hex}", **placement), address)
        except Exception as error:
            raise self.failure(error) from error

    def submit(self, function: Callable[..., T], *args: Any) -> Pending[T]:
        return self.task(None, None, PATIENCE_SECONDS, function, *args)

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            with suppress(Exception):  # The cluster may be what failed.
                self._client.run(_end_run, self._run, on_error="ignore")
            self._client.close()


class _Work:
    """A call that Dask cannot see into: it would take our arguments apart in search of its own keys."""

    def __init__(self, *args: Any) -> None:
        self._args = args

    def __call__(self) -> Any:
        return _in_child(*self._args)
