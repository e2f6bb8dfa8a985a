"""What work-groups can see of each other's writes to global memory during one launch.

A plain store reaches another work-group only through a release by the writer and then an acquire by the
reader. Memory here is sequential, so a kernel without them would give the right answer; instead it is reported.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

from gemmsmith.errors import DeviceError
from gemmsmith.problem.dtypes import Array


class GlobalMemory(Protocol):
    def read(self, addresses: Array, size: int, groups: int) -> Array: ...
    def write(self, addresses: Array, data: Array, groups: int) -> None: ...


class WatchedMemory:
    """Only a kernel that `communicates` pays for tracking, which matches accesses by their first byte."""

    def __init__(self, memory: GlobalMemory, *, communicates: bool) -> None:
        self.memory, self.communicates = memory, communicates
        self.changes = 0
        self._written: dict[int, tuple[int, int]] = {}  # By which work-group, after how many of its releases.
        self._releases: dict[int, int] = defaultdict(int)
        self._acquired: dict[int, dict[int, int]] = {}  # For each work-group, the releases that it has seen.

    def read(self, addresses: Array, size: int, group: int, *, coherent: bool = False) -> Array:
        if self._written and not coherent:
            for writer, releases in {self._written.get(address, (group, 0)) for address in addresses.tolist()}:
                if writer != group and self._acquired.get(group, {}).get(writer, 0) <= releases:
                    raise DeviceError(
                        f"work-group {group} reads what work-group {writer} stored, with no release and acquire between"
                    )
        return self.memory.read(addresses, size, group)

    def write(self, addresses: Array, data: Array, group: int, *, coherent: bool = False, changes: bool = True) -> None:
        self.changes += changes
        if self.communicates and not coherent:
            self._written.update(dict.fromkeys(addresses.tolist(), (group, self._releases[group])))
        self.memory.write(addresses, data, group)

    def release(self, group: int) -> None:
        self._releases[group] += 1

    def acquire(self, group: int) -> None:
        self._acquired[group] = dict(self._releases)

    def next_change(self) -> Callable[[], bool]:
        """Return the next change, for a wave that polls, and can sleep until then."""
        seen = self.changes
        return lambda: self.changes > seen
