"""Global memory as work-groups share it: data may pass between them only through a release and an acquire.

A wave's stores are numbered by its wait counter. A *clock* says, for other waves, up to which store each is known to
have completed, and up to which it has been written back. Any store may be a flag, so each carries its writer's clock;
a device-scope load or an atomic that reads it learns that clock; and a cache invalidation makes what was learnt good
for plain loads. Barriers pool all this within a work-group. Reading another work-group's store needs a clock that
covers it.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from gemmsmith.emulator.chips import Chip
from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.counters import Ticket
from gemmsmith.emulator.faults import Fault, Findings
from gemmsmith.emulator.memory import Array, Memory, OutOfBounds

Clock = dict[tuple[int, bool], int]  # From a wave, and whether written back or only completed, to a store's number.
PAGE_BITS = 12
FLAGS_PER_WAVE = 4  # An atomic on more addresses than this is taken for arithmetic.
_SEEN = "seen"
T = TypeVar("T")


class Transfer(NamedTuple):
    line: int
    ticket: Ticket
    lanes: Array  # [wave, lane]: which take part.
    addresses: Array  # One for each of those.
    size: int
    coherent: bool  # Of device scope.


class _Store(NamedTuple):
    line: int
    serial: int
    coherent: bool
    waves: Array
    completed: Array  # [wave, wave of its group]: the clock that it carries.
    written_back: Array
    seen: dict[int, Clock]


def _joined(*clocks: Clock) -> Clock:
    joined: Clock = {}
    for clock in clocks:
        joined.update({key: serial for key, serial in clock.items() if serial > joined.get(key, 0)})
    return joined


class _Authors:
    """Which store wrote each byte last. Pages are painted only when something is read back."""

    def __init__(self) -> None:
        self.unpainted: list[tuple[Array, int, Array]] = []
        self._pages: dict[int, int] = {}
        self._paint = np.zeros(1 << PAGE_BITS, np.int32)  # Page 0 stands for every page that was never written.

    def _places(self, addresses: Array, *, adding: bool) -> Array:
        pages, which = np.unique(addresses >> PAGE_BITS, return_inverse=True)
        known = self._pages
        slots = [known.setdefault(p, len(known) + 1) if adding else known.get(p, 0) for p in pages.tolist()]
        if (len(known) + 1) << PAGE_BITS > len(self._paint):
            self._paint = np.concatenate([self._paint, np.zeros(len(known) << PAGE_BITS, np.int32)])
        places: Array = np.array(slots)[which] << PAGE_BITS | addresses & ((1 << PAGE_BITS) - 1)
        return places

    def of(self, addresses: Array) -> Array:
        for starts, size, authors in self.unpainted:
            aligned = size & (size - 1) == 0 and not (starts & (size - 1)).any()
            if aligned:  # No access crosses a page.
                places = self._places(starts, adding=True)[:, None] + np.arange(size)
            else:
                places = self._places((starts[:, None] + np.arange(size)).ravel(), adding=True).reshape(-1, size)
            self._paint[places] = authors[:, None]
        self.unpainted.clear()
        authors = self._paint[self._places(addresses, adding=False)]
        return authors


class SharedMemory:
    def __init__(self, memory: Memory, chip: Chip, groups: int, waves: int, findings: Findings) -> None:
        self._findings = findings
        self.host, self._chip, self._waves = memory, chip, waves
        self._is_shared = groups > 1
        self.store_queue = "load" if chip.generation <= 9 else "store"
        self.changes = 0
        self._written: set[int] = set()
        self._authors = _Authors()
        self._stores: list[_Store] = []
        self._first_authors = [1]  # Each store takes one author number for each of its waves.
        self._completed = np.zeros(groups * waves, np.int64)  # What each wave had completed at its last barrier.
        self._written_back = np.zeros((groups * waves, waves), np.int64)  # As each wave knows it of its group.
        self._views: dict[str, dict[int, Clock]] = {view: {} for view in (_SEEN, *chip.invalidates)}
        self._counters: dict[int, Clock] = {}  # The clocks that atomics have gathered at an address.

    def _ids(self, c: Cohort) -> Array:
        ids: Array = c.groups * self._waves + c.waves
        return ids

    def _peers(self, c: Cohort) -> Array:
        peers: Array = np.add.outer(c.groups * self._waves, np.arange(self._waves))
        return peers

    def _on_host(self, c: Cohort, t: Transfer, action: Callable[[Array | int], T]) -> T:
        try:
            return action(c.groups[t.lanes.nonzero()[0]] if self.host.observer else 0)
        except OutOfBounds as fault:
            wave, lane = np.argwhere(t.lanes)[fault.index]
            raise fault.at(c.groups[wave], c.waves[wave], lane) from None

    def read(self, c: Cohort, t: Transfer) -> Array:
        data = self._on_host(c, t, lambda groups: self.host.read(t.addresses, t.size, groups))
        if self._written and len(t.addresses) and self._written & self.host.buffers_near(t.addresses):
            self._check_read(c, t)
        return data

    def write(self, c: Cohort, t: Transfer, data: Array) -> None:
        self._on_host(c, t, lambda groups: self.host.write(t.addresses, data, groups))
        if len(t.addresses):
            self.changes += 1
            if self._counters:
                for address in self._counters.keys() & t.addresses.tolist():
                    del self._counters[address]
            self._record(c, t)

    def update(self, c: Cohort, t: Transfer, combine: Callable[[Array, Array], Array]) -> Array:
        """Run an atomic, and return the old bytes. `combine` takes those, and which accesses they belong to."""
        old, left = self.read(c, t), np.arange(len(t.addresses))
        groups = c.groups[t.lanes.nonzero()[0]]
        while len(left):  # Lanes that meet at one address take turns.
            first = np.unique(t.addresses[left], return_index=True)[1]
            turn, is_later = left[first], len(left) < len(old)
            if is_later:
                old[turn] = self.host.read(t.addresses[turn], t.size, groups[turn])
            new = combine(old[turn], turn)
            self.changes += not np.array_equal(new, old[turn])
            self.host.write(t.addresses[turn], new, groups[turn])
            left = np.delete(left, first)
        if len(old) and self._is_shared:
            self._record(c, t)
            self._pass_counters(c, t)
        return old

    def _pass_counters(self, c: Cohort, t: Transfer) -> None:
        rows, learnt = t.lanes.nonzero()[0], dict[int, Clock]()
        if len(set(t.addresses.tolist())) > FLAGS_PER_WAVE * t.lanes.any(axis=1).sum():
            return
        for row, address in dict.fromkeys(zip(rows.tolist(), t.addresses.tolist(), strict=True)):
            wave, before = int(self._stores[-1].waves[row]), self._counters.get(address, {})
            learnt[wave] = _joined(learnt.get(wave, {}), before)
            self._counters[address] = _joined(before, self._clock(self._stores[-1], row))
        c.polls.append((t.ticket, learnt))

    def _record(self, c: Cohort, t: Transfer) -> None:
        if not self._is_shared:
            return
        self._settle(c)
        ids, finished = self._ids(c), c.counters.finished[self.store_queue]
        completed = self._completed[self._peers(c)]
        completed[np.arange(len(c)), c.waves] = finished
        serial = t.ticket.serial if t.ticket.queue == self.store_queue else finished  # Else it returns a value.
        coherent = t.coherent or not self._chip.writes_back
        seen = dict(self._views[_SEEN])
        self._stores.append(_Store(t.line, serial, coherent, ids, completed, self._written_back[ids], seen))
        self._authors.unpainted.append((t.addresses, t.size, self._first_authors[-1] + t.lanes.nonzero()[0]))
        self._first_authors.append(self._first_authors[-1] + len(c))
        self._written |= self.host.buffers_near(t.addresses)

    def _clock(self, store: _Store, row: int) -> Clock:
        wave = int(store.waves[row])
        first = wave - wave % self._waves
        own = {
            (first + peer, written_back): serial
            for written_back, serials in ((False, store.completed), (True, store.written_back))
            for peer, serial in enumerate(serials[row].tolist())
        }
        return _joined(own, store.seen.get(wave, {}))

    def _check_read(self, c: Cohort, t: Transfer) -> None:
        self._settle(c)
        rows, lanes = t.lanes.nonzero()
        ids = self._ids(c).tolist()
        learnt = dict[int, Clock]()
        ends = (0, t.size - 1) if t.size > 4 else (0,)
        authors = self._authors.of(np.concatenate([t.addresses + end for end in ends])).astype(np.int64)
        pairs, where = np.unique(authors * len(c) + np.tile(rows, len(ends)), return_index=True)
        for pair, index in zip(pairs.tolist(), (where % len(rows)).tolist(), strict=True):
            author, row = divmod(pair, len(c))
            if not author:
                continue
            number = bisect_right(self._first_authors, author) - 1
            store = self._stores[number]
            writer_row = author - self._first_authors[number]
            reader = ids[row]
            if t.coherent and store.coherent:
                gathered = self._counters.get(int(t.addresses[index]), {})
                learnt[reader] = _joined(learnt.get(reader, {}), self._clock(store, writer_row), gathered)
            elif fault := self._unordered(store, int(store.waves[writer_row]), reader, t.coherent):
                self._findings.add(fault.at(c.groups[row], c.waves[row], lanes[index]), t.line)
        if learnt:
            c.polls.append((t.ticket, learnt))

    def _unordered(self, store: _Store, writer: int, reader: int, coherent: bool) -> Fault | None:
        if writer // self._waves == reader // self._waves:
            return None
        for view in (_SEEN,) if coherent else self._views:
            if self._views[view].get(reader, {}).get((writer, not store.coherent), -1) >= max(store.serial, 1):
                continue
            what = f"this reads what work-group {writer // self._waves} stored at line {store.line}"
            if view != _SEEN:
                return Fault("missing acquire", f"{what}, with no {view} since the flag arrived")
            steps = "waited for" if store.coherent else "waited for and written back"
            return Fault(
                "missing release",
                f"{what}, but has read, at device scope, no flag that was raised after that store was {steps}",
            )
        return None

    def _settle(self, c: Cohort) -> None:
        """Take in the polls and write-backs that have been waited for."""
        if not (c.polls or c.write_backs):
            return
        seen, ids = self._views[_SEEN], set(self._ids(c).tolist())
        for ticket, learnt in c.polls:
            for wave in learnt.keys() & ids if c.counters.is_finished(ticket) else ():
                seen[wave] = _joined(seen.get(wave, {}), learnt[wave])
        for ticket, waves, serials in c.write_backs:
            if c.counters.is_finished(ticket):
                own = [wave in ids for wave in waves.tolist()]
                self._written_back[waves[own]] = np.maximum(self._written_back[waves[own]], serials[own])
        c.polls = [poll for poll in c.polls if not c.counters.is_finished(poll[0])]
        c.write_backs = [entry for entry in c.write_backs if not c.counters.is_finished(entry[0])]

    def write_back(self, c: Cohort, ticket: Ticket) -> None:
        """It follows the wave's own stores, and those that other waves completed before a barrier."""
        serials = self._completed[self._peers(c)]
        serials[np.arange(len(c)), c.waves] = ticket.serial
        c.write_backs.append((ticket, self._ids(c), serials))

    def invalidate(self, c: Cohort, view: str) -> None:
        self._settle(c)
        if seen := self._views[_SEEN]:
            self._views[view].update({wave: seen[wave] for wave in self._ids(c).tolist() if wave in seen})

    def note_barrier(self, cohorts: Sequence[Cohort]) -> None:
        for c in cohorts:
            self._settle(c)
            self._completed[self._ids(c)] = (c.arrival or c.counters).finished[self.store_queue]
        if self._chip.writes_back and self._stores:
            by_group = self._written_back.reshape(-1, self._waves, self._waves)
            groups = np.concatenate([c.groups for c in cohorts])
            by_group[groups] = by_group[groups].max(axis=1, keepdims=True)
        if not self._views[_SEEN]:
            return
        for group in {group for c in cohorts for group in c.groups.tolist()}:
            waves = range(group * self._waves, (group + 1) * self._waves)
            for clocks in self._views.values():
                if known := list({id(clocks[wave]): clocks[wave] for wave in waves if wave in clocks}.values()):
                    clocks.update(dict.fromkeys(waves, known[0] if len(known) == 1 else _joined(*known)))
