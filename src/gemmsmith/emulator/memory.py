"""Global memory: host arrays, each at its own host address, with nothing in between.

Nothing is copied, so an array with huge strides costs only the pages that are touched.
"""

import ctypes
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmsmith.emulator.faults import Fault

Array = NDArray[Any]
Observer = Callable[[str, Array, Array, int], None]  # "read" or "write", work-groups, addresses, bytes each.


def windows(block: Array, size: int) -> Array:
    """Return `block` as overlapping items: item i is the `size` bytes from byte i.

    One index then moves a whole access.
    """
    return np.ndarray((max(0, len(block) - size + 1),), f"V{size}", block.data, strides=(1,))


def gather(block: Array, places: Array, size: int) -> Array:
    data: Array = np.ascontiguousarray(windows(block, size)[places]).view(np.uint8).reshape(*places.shape, size)
    return data


def scatter(block: Array, places: Array, data: Array) -> None:
    size = data.shape[-1]
    windows(block, size)[places] = np.ascontiguousarray(data).view(f"V{size}")[..., 0]


class OutOfBounds(Fault):
    def __init__(self, detail: str, index: int) -> None:
        super().__init__("out of bounds", detail)
        self.index = index  # Which of the addresses.


class _Region(NamedTuple):
    start: int
    end: int
    block: Array
    owner: Array


class Memory:
    def __init__(self, observer: Observer | None = None) -> None:
        self.observer = observer
        self._regions: list[_Region] = []

    def map(self, array: Array) -> int:
        """Make the bytes from the array's first to its last reachable. Returns the address of element zero."""
        if array.size:
            low, high = np.lib.array_utils.byte_bounds(array)
            block = np.frombuffer(memoryview((ctypes.c_uint8 * (high - low)).from_address(low)), np.uint8)
            self._regions.append(_Region(low, high, block, array))
        return int(array.ctypes.data)

    def map_constant(self, address: int, content: bytes) -> None:
        """Make these bytes readable at an address that is not their own."""
        block = np.frombuffer(content, np.uint8)
        self._regions.append(_Region(address, address + len(block), block, block))

    def buffers_near(self, addresses: Array) -> set[int]:
        """Return a name for each buffer that lies between the least and the greatest of the addresses."""
        low, high = int(addresses.min()), int(addresses.max())
        return {region.start for region in self._regions if region.start <= high and low < region.end}

    def _locate(
        self, kind: str, addresses: Array, size: int, groups: Array | int
    ) -> Iterator[tuple[Array, Any, Array]]:
        """Yield each buffer that is touched, which accesses touch it, and where."""
        if not len(addresses):
            return
        if self.observer:
            self.observer(kind, np.broadcast_to(groups, addresses.shape), addresses, size)
        regions = self._regions if kind == "read" else [r for r in self._regions if r.owner.flags.writeable]
        low, high = int(addresses.min()), int(addresses.max())
        for start, end, block, _ in regions:
            if start <= low and high + size <= end:
                yield block, slice(None), addresses - start
                return
        left = np.ones(len(addresses), bool)
        for start, end, block, _ in regions:
            if (inside := left & (addresses >= start) & (addresses <= end - size)).any():
                yield block, inside, addresses[inside] - start
                left &= ~inside
        if left.any():
            index = int(left.argmax())
            buffer = "buffer" if kind == "read" else "writable buffer"
            raise OutOfBounds(f"a {kind} of {size} bytes at {addresses[index]:#x} is outside every {buffer}", index)

    def read(self, addresses: Array, size: int, groups: Array | int = 0) -> Array:
        """Return one row of `size` bytes for each address."""
        data = np.empty((len(addresses), size), np.uint8)
        for block, which, places in self._locate("read", addresses, size, groups):
            data[which] = gather(block, places, size)
        return data

    def write(self, addresses: Array, data: Array, groups: Array | int = 0) -> None:
        for block, which, places in self._locate("write", addresses, data.shape[1], groups):
            scatter(block, places, data[which].view(np.uint8))
