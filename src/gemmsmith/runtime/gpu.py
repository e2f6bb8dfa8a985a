"""What real GPUs have beyond `Device`, and the host-side work that is the same for both vendors."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Protocol, runtime_checkable

import numpy as np

from gemmsmith.kernels import Launches
from gemmsmith.problem.dtypes import Array
from gemmsmith.runtime.arguments import Binder
from gemmsmith.runtime.device import Device, KernelSource
from gemmsmith.runtime.workspace import Workspaces

KEPT_ALIGNMENT = 256


class Stream(Protocol):
    """A queue of our own, for checking and timing."""

    handle: int

    def fill(self, address: int, byte: int, size: int) -> None: ...

    def read(self, array: Array, address: int) -> None:
        """Copy into a dense array, once everything queued has run."""

    def timer(self, queue: Callable[[], None]) -> Callable[[], float]:
        """Capture what `queue` launches here. Each call of the result replays that, and gives its microseconds."""


@runtime_checkable
class Gpu(Device, Protocol):
    index: int
    lock: "threading.RLock"  # Held while a call's launches are queued.
    workspaces: Workspaces

    def current(self) -> AbstractContextManager[None]:
        """Direct this thread's calls of the driver to this GPU."""

    def binder(self, kernels: Mapping[str, KernelSource], launches: Launches) -> Binder:
        """Load the kernels, for these launches and any others that differ only in their numbers."""

    def stream(self) -> AbstractContextManager[Stream]: ...

    def allocation(self, size: int) -> AbstractContextManager[int]: ...

    def upload(self, address: int, host_address: int, size: int) -> None: ...

    def download(self, host_address: int, address: int, size: int) -> None: ...

    def synchronize(self) -> None: ...


@contextmanager
def staged(gpu: Gpu, arrays: Mapping[str, Array], written: Sequence[str]) -> Iterator[dict[str, int]]:
    """Do as `Device.holding` does, by copying. Views of one array stay views of one allocation."""
    bounds = {name: np.lib.array_utils.byte_bounds(array) for name, array in arrays.items() if array.size}
    with ExitStack() as stack:
        shifts: dict[str, int] = {}
        for low, high in _merged(list(bounds.values())):
            start = stack.enter_context(gpu.allocation(high - low + low % KEPT_ALIGNMENT)) + low % KEPT_ALIGNMENT
            gpu.upload(start, low, high - low)
            shifts |= {name: start - low for name, (first, _) in bounds.items() if low <= first < high}
        gpu.synchronize()
        yield {name: array.ctypes.data + shifts[name] if name in shifts else 0 for name, array in arrays.items()}
        gpu.synchronize()
        for name in bounds.keys() & set(written):
            low, high = bounds[name]
            gpu.download(low, low + shifts[name], high - low)


def _merged(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low < merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], high)
        else:
            merged.append((low, high))
    return merged
