"""The LDS of some work-groups, and the races in it.

Two waves race if they touch one byte, one of them writes it, and no barrier lies between the *completion* of one
access and the start of the other. Accesses are logged, and judged together when a barrier opens: the writes are
painted with their wave's number, and every access must then find its own colour or none. The verdict is thus the
same in whichever order the emulator ran the waves. An access that was not waited for stays in the log.

Once a barrier in LDS has been used, the log is judged by the clocks of `lds_barriers` instead.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.counters import Ticket
from gemmsmith.emulator.faults import Fault, Findings
from gemmsmith.emulator.lds_barriers import BARRIER_BYTES, LdsBarriers, Shadow, Stamp
from gemmsmith.emulator.memory import Array, gather, scatter, windows

WIDEST = 16
_BEING_READ, _BEING_WRITTEN = 1, 2


class Access(NamedTuple):
    line: int
    ticket: Ticket
    size: int
    places: Array  # [wave, lane], in `Lds.data`.
    data: Array | None  # What a write wrote: [wave, lane, byte].
    stamp: Stamp | None = None

    def part(self, waves: Array) -> "Access":
        data = None if self.data is None else self.data[waves]
        stamp = self.stamp and self.stamp._replace(clocks=self.stamp.clocks[waves])
        return self._replace(places=self.places[waves], data=data, stamp=stamp)

    def covers(self, place: int) -> Array:
        return (self.places <= place) & (place < self.places + self.size)


class Lds:
    def __init__(self, groups: int, waves: int, size: int, findings: Findings, *, drops_far: bool) -> None:
        self._drops_far = drops_far
        self.size, self.waves, self._findings = size, waves, findings
        self._stride = -(-size // WIDEST) * WIDEST
        self._spare = groups * self._stride  # Past here each wave has a place for its idle lanes to touch.
        total = self._spare + groups * waves * WIDEST
        self.data, self._doubt = np.full(total, 0xFF, np.uint8), np.full(total, 0xFF, np.uint8)
        self.data[self._spare :] = self._doubt[self._spare :] = 0
        self._paint, self._busy = np.zeros(total, np.uint8), np.zeros(total, np.uint8)
        self._has_copies, self._groups = False, groups
        self._barriers: LdsBarriers | None = None
        self.on_access: Callable[[int, Array, Array, int, bool], None] | None = None

    def of_group(self, slot: int) -> Array:
        return self.data[slot * self._stride :][: self.size]

    def locate(self, c: Cohort, offsets: Array, size: int, lanes: Array | None, align: int) -> Array:
        """Return where in `data` the `lanes` find these byte offsets."""
        if self._drops_far and (is_far := offsets >= 2**31).any():
            lanes = ~is_far if lanes is None else lanes & ~is_far
        offsets = offsets if lanes is None else np.where(lanes, offsets, 0)
        if (lanes is None or lanes.any()) and int(offsets.max()) + size > self.size:
            wrong = (offsets > self.size - size) & (True if lanes is None else lanes)
            detail = f"{size} bytes at LDS address {offsets[wrong][0]} are beyond the {self.size} that it asked for"
            raise c.place(Fault("out of bounds", detail), wrong)
        if np.bitwise_or.reduce(offsets, axis=None) & (align - 1):
            wrong = offsets % align != 0
            raise c.place(Fault("misaligned", f"LDS address {offsets[wrong][0]} is no multiple of {align}"), wrong)
        places: Array = offsets + (c.slots * self._stride)[:, None]
        if lanes is None:
            return places
        return np.where(lanes, places, (self._spare + (c.slots * self.waves + c.waves) * WIDEST)[:, None])

    def read(self, c: Cohort, access: Access) -> tuple[Array, Array | None]:
        """Return the bytes, and their doubt if they have any."""
        self._log(c, access)
        if self._barriers:
            self._barriers.note_read(c, access)
        doubt = gather(self._doubt, access.places, access.size)
        return gather(self.data, access.places, access.size), doubt if np.count_nonzero(doubt) else None

    def write(self, c: Cohort, access: Access, doubt: Array | None = None) -> None:
        assert access.data is not None
        self._log(c, access)
        scatter(self.data, access.places, access.data)
        scatter(self._doubt, access.places, np.zeros_like(access.data) if doubt is None else doubt)
        self.data[self._spare :] = self._doubt[self._spare :] = 0

    def arrive(self, c: Cohort, line: int, done: Ticket, offsets: Array, lanes: Array, counts: Array) -> Array:
        """Each of the `lanes` arrives at a barrier in LDS. Returns what it found there."""
        barriers = self._barriers = self._barriers or LdsBarriers(self._groups, self.waves)
        places = self.locate(c, offsets, BARRIER_BYTES, lanes, BARRIER_BYTES)
        found = np.zeros(lanes.shape, np.uint64)
        # Arrivals do not race with each other or with polls, only with a write, just as reads do.
        self._log(c, Access(line, done, BARRIER_BYTES, places, None))
        if (is_unset := gather(self._doubt, places, BARRIER_BYTES) != 0).any():
            raise c.place(Fault("uninitialised", "nothing has written this barrier"), is_unset)
        for row, lane in np.argwhere(lanes).tolist():
            found[row, lane] = barriers.arrive(c, row, self.data, int(places[row, lane]), int(counts[row, lane]), done)
        return found

    def _log(self, c: Cohort, access: Access) -> None:
        if self._barriers:
            c.accesses.append(access._replace(stamp=self._barriers.stamp(c)))
            return
        if self._has_copies:
            # Loads to LDS that share a queue land in order.
            own = access.data is not None and access.ticket.queue == "load"
            tolerated = _BEING_WRITTEN if own else _BEING_READ if access.data is None else 0
            if (busy := gather(self._busy, access.places, access.size) > tolerated).any():
                place = int(access.places[busy.any(axis=2)][0])
                lines = [f" at line {copy.line}" for copy in c.copies if copy.covers(place).any()] or [""]
                detail = f"LDS address {place % self._stride} is used while the copy{lines[-1]} is still in flight"
                raise c.place(Fault("missing wait", detail), busy)
        c.accesses.append(access)
        if access.ticket.queue != "lds":
            self._has_copies = True
            c.copies.append(access)
            self._mark(access)

    def _mark(self, copy: Access) -> None:
        _fill(self._busy, copy, _BEING_READ if copy.data is None else _BEING_WRITTEN)
        self._busy[self._spare :] = 0

    def note_wait(self, c: Cohort) -> None:
        left = [copy for copy in c.copies if not c.counters.is_finished(copy.ticket)]
        if len(left) < len(c.copies):
            for copy in c.copies:
                _fill(self._busy, copy, 0)
            for copy in left:
                self._mark(copy)
            c.copies = left

    def check_races(self, cohorts: Sequence[Cohort]) -> None:
        """`cohorts` hold every logged access of their work-groups."""
        log = [(c, access) for c in cohorts for access in c.accesses]
        writes = [(c, access) for c, access in log if access.data is not None]
        if self._barriers and writes:
            self._check_clocks(log)
            return
        if self.waves == 1 or not writes:
            return
        colours = {c: (c.waves + 1).astype(np.uint8)[:, None, None] for c in cohorts}
        for c, access in writes:
            brush = np.repeat(colours[c], access.size, axis=2).view(f"V{access.size}")[..., 0]
            windows(self._paint, access.size)[access.places] = brush
        try:
            for c, access in log:
                found = gather(self._paint, access.places, access.size)
                if np.count_nonzero(found) and (foreign := (found != 0) & (found != colours[c])).any():
                    self._judge(c, access, foreign, writes)
        finally:
            self._paint[:] = 0

    def _check_clocks(self, log: list[tuple[Cohort, Access]]) -> None:
        shadow = Shadow(self._spare)
        for c, access in sorted(log, key=lambda entry: entry[1].stamp.order if entry[1].stamp else 0):
            for row, starts in enumerate(access.places):
                places = (np.unique(starts[starts < self._spare])[:, None] + np.arange(access.size)).ravel()
                if fault := shadow.touch(access, row, int(c.waves[row]), places):
                    raise fault.at(c.groups[row], c.waves[row], 0)

    def pass_barrier(self, cohorts: Sequence[Cohort]) -> None:
        """Forget the accesses that were done when their waves arrived at their work-group's barrier."""
        if self._barriers:
            self._barriers.pool(cohorts)
        for c in cohorts:
            arrival, c.arrival = c.arrival or c.counters, None
            c.accesses = [access for access in c.accesses if not arrival.is_finished(access.ticket)]
            if self._barriers:
                c.accesses = [access for access in c.accesses if not self._barriers.is_finished(c, access.ticket)]

    def _judge(self, c: Cohort, access: Access, foreign: Array, writes: list[tuple[Cohort, Access]]) -> None:
        if access.data is not None:  # Waves may write one value to one place.
            painted = self.data.copy()
            for _, write in writes:
                assert write.data is not None
                scatter(painted, write.places, write.data)
            foreign &= gather(painted, access.places, access.size) != access.data
            if not foreign.any():
                return
        wave, lane, byte = np.argwhere(foreign)[0]
        place = int(access.places[wave, lane] + byte)
        other = int(self._paint[place]) - 1
        line = next(w.line for owner, w in reversed(writes) if w.covers(place)[owner.waves == other].any())
        detail = (
            f"this {'read' if access.data is None else 'write'} of LDS address {place % self._stride} and wave"
            f" {other}'s write at line {line} need a wait and then a barrier between them"
        )
        self._findings.add(c.place(Fault("LDS race", detail, access.line), foreign))


def _fill(block: Array, access: Access, value: int) -> None:
    windows(block, access.size)[access.places] = np.void(bytes([value]) * access.size)
