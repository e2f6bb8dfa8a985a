"""gfx1250's barriers in LDS, and the order that they give to LDS accesses.

A barrier is 8 bytes: the arrivals still due, less one, in bits 28 to 0; a phase that counts down in bits 31 to 29;
and the count to start again from in bits 47 to 32. Waves and finished copies arrive; a wave waits by reading the phase.

A *clock* says, for each wave of a work-group and each of its queues, up to which operation is known to be done. An
arrival hands its clock to the barrier, and whoever reads the barrier learns the clocks of its finished phases. Two
accesses race if neither's clock covers the other.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gemmsmith.emulator.counters import Ticket
from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.memory import Array

if TYPE_CHECKING:
    from gemmsmith.emulator.cohort import Cohort
    from gemmsmith.emulator.lds import Access

BARRIER_BYTES = 8
_QUEUES = ("lds", "async", "tensor")
_DUE_BITS = 29
_DUE_MASK = (1 << _DUE_BITS) - 1


class Stamp(NamedTuple):
    order: int
    clocks: Array  # [wave of the cohort, wave of its group, queue].


class LdsBarriers:
    def __init__(self, groups: int, waves: int) -> None:
        self._known = np.zeros((groups, waves, waves, len(_QUEUES)), np.int64)
        self._clocks: dict[int, Array] = {}  # By place: of the finished phases, and of every arrival.
        self._accesses = 0

    def _now(self, c: "Cohort") -> Array:
        own = c.slots, c.waves, c.waves
        self._known[own] = np.maximum(self._known[own], [c.counters.finished[queue] for queue in _QUEUES])
        clocks: Array = self._known[c.slots, c.waves]
        return clocks

    def stamp(self, c: "Cohort") -> Stamp:
        self._accesses += 1
        return Stamp(self._accesses, self._now(c))

    def arrive(self, c: "Cohort", row: int, data: Array, place: int, count: int, done: Ticket) -> int:
        """`done`, and all before it in its queue, is finished by then. Returns the barrier as it was."""
        clock = self._now(c)[row]
        clock[c.waves[row], _QUEUES.index(done.queue)] = done.serial
        finished, arrived = self._clocks.setdefault(place, np.zeros((2, *clock.shape), np.int64))
        np.maximum(arrived, clock, out=arrived)
        before = int.from_bytes(data[place : place + BARRIER_BYTES].tobytes(), "little")
        state = (before - count) & 0xFFFFFFFF
        if state >> (_DUE_BITS - 1) & 1:
            state, finished[...] = state & ~_DUE_MASK | before >> 32 & 0xFFFF, arrived
        data[place : place + 4] = list(state.to_bytes(4, "little"))
        return before

    def note_read(self, c: "Cohort", access: "Access") -> None:
        for place, (finished, _) in self._clocks.items():
            rows = access.covers(place + 3).any(axis=1)
            readers = c.slots[rows], c.waves[rows]
            self._known[readers] = np.maximum(self._known[readers], finished)

    def pool(self, cohorts: Sequence["Cohort"]) -> None:
        """At a work-group's own barrier its waves learn what any of them knows."""
        slots = np.concatenate([c.slots for c in cohorts])
        self._known[slots] = self._known[slots].max(axis=1, keepdims=True)

    def is_finished(self, c: "Cohort", ticket: Ticket) -> bool:
        """Say whether it has finished, as all waves of the work-groups know it."""
        return bool((self._known[c.slots, :, c.waves, _QUEUES.index(ticket.queue)] >= ticket.serial).all())


class _Touch(NamedTuple):
    """One wave's part of an access."""

    line: int
    wave: int
    queue: int
    serial: int


class Shadow:
    """For each byte of LDS, its last write and each wave's last read in each queue, as indices into `_touches`."""

    def __init__(self, size: int) -> None:
        self._touches = [_Touch(0, 0, 0, 0)]
        self._writes = np.zeros(size, np.int32)
        self._reads: dict[tuple[int, int], Array] = {}

    def touch(self, access: "Access", row: int, wave: int, places: Array) -> Fault | None:
        """Accesses come in the order that they ran. One with no stamp came before any barrier was in use."""
        new = _Touch(access.line, wave, _QUEUES.index(access.ticket.queue), access.ticket.serial)
        is_read = access.data is None
        for marks in (self._writes,) if is_read else (self._writes, *self._reads.values()):
            for old in (self._touches[index] for index in np.unique(marks[places]).tolist() if index):
                if old.wave == wave and (not access.stamp or old.queue == 0):  # LDS instructions run in order.
                    continue
                if not access.stamp or access.stamp.clocks[row, old.wave, old.queue] < old.serial:
                    detail = (
                        f"no barrier orders this {'read' if is_read else 'write'} after wave {old.wave}'s"
                        f" {'write' if marks is self._writes else 'read'} at line {old.line}"
                    )
                    return Fault("LDS race", detail, access.line)
        if is_read and (wave, new.queue) not in self._reads:
            self._reads[wave, new.queue] = np.zeros_like(self._writes)
        (self._reads[wave, new.queue] if is_read else self._writes)[places] = len(self._touches)
        self._touches.append(new)
        return None
