"""gfx1250's clusters: work-groups that start together, and share a barrier and multicast loads.

The barrier opens when one wave of each work-group has signalled it. A multicast does not push data to anyone. Each
work-group that its mask names makes the same request, the hardware merges those that it sees in time, and each is
served into its own LDS under its own wait counter. So the requests must match, and nothing else is shared.
"""

from collections import Counter
from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np

from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.memory import Array

if TYPE_CHECKING:
    from gemmsmith.emulator.cohort import Cohort

MAX_CLUSTER = 16


class Clusters:
    """Work-groups that started together. Slot s is rank s % size of cluster s // size."""

    def __init__(self, groups: Array, size: int) -> None:
        self.size, self._groups = size, groups
        self._signals = np.zeros(len(groups), np.int64)
        self._requests: dict[tuple[int, int, Hashable], tuple[Counter[int], Fault]] = {}  # By cluster, mask and data.

    def _phases(self, c: "Cohort") -> Array:
        """Return how often each wave's cluster barrier has opened."""
        phases: Array = self._signals.reshape(-1, self.size).min(axis=1)[c.slots // self.size]
        return phases

    def signal(self, c: "Cohort") -> None:
        if self.size == 1:  # Outside a cluster its barrier does nothing.
            return
        is_early = self._signals[c.slots] > c.cluster_waits
        is_early[1:] |= c.slots[1:] == c.slots[:-1]
        if is_early.any():
            detail = "one wave of a work-group signals the cluster barrier, and waits for it before the next signal"
            raise c.place(Fault("broken barrier", detail), is_early)
        self._signals[c.slots] += 1

    def is_open(self, c: "Cohort", line: int) -> Array:
        """Say whether it is open, for each wave that has begun its wait, at `line`."""
        phases = self._phases(c)
        if (is_late := phases > c.cluster_waits).any():
            detail = "the cluster barrier has opened twice since this wave last waited for it"
            raise c.place(Fault("broken barrier", detail, line), is_late)
        is_open: Array = phases == c.cluster_waits
        return is_open

    def request(self, c: "Cohort", row: int, line: int, mask: int, data: Hashable) -> None:
        """Wave `row` of the cohort asks for `data` together with the ranks in `mask`, which is not 0."""
        cluster, rank = divmod(int(c.slots[row]), self.size)
        place = int(c.groups[row]), int(c.waves[row]), 0
        if mask >> self.size or not mask >> rank & 1:
            detail = f"the mask {mask:#b} must name rank {rank}, and none beyond a cluster of {self.size}"
            raise Fault("bad multicast", detail).at(*place)
        key = cluster, mask, data
        if key not in self._requests:
            self._requests[key] = Counter(), Fault("bad multicast", "", line).at(*place)
        counts = self._requests[key][0]
        counts[rank] += 1
        if len(counts) == mask.bit_count() and len(set(counts.values())) == 1:
            del self._requests[key]

    def check_requests(self) -> None:
        """Call it when every wave has ended."""
        for (cluster, mask, _), (counts, fault) in self._requests.items():
            rank = min((rank for rank in range(self.size) if mask >> rank & 1), key=counts.__getitem__)
            peer = self._groups[cluster * self.size + rank]
            fault.detail = f"the mask {mask:#b} names work-group {peer}, which does not ask for the same data with it"
            raise fault
