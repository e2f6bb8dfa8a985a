"""Waves that are at the same instruction with the same history, and so can run as one array.

A cohort splits when its waves branch differently. Scalar registers are indexed [register, wave], and vector
registers [register, wave, lane].
"""

import copy
from typing import TYPE_CHECKING

import numpy as np

from gemmsmith.emulator.counters import Counters, Ticket
from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.memory import Array
from gemmsmith.emulator.registers import EXEC, NULL, SCALARS, Register
from gemmsmith.emulator.undefined import POISON, Undefined

if TYPE_CHECKING:
    from gemmsmith.emulator.clusters import Clusters
    from gemmsmith.emulator.hazards import Pipeline
    from gemmsmith.emulator.lds import Access, Lds
    from gemmsmith.emulator.ordering import Clock, SharedMemory
    from gemmsmith.emulator.replay import Replay


def lanes_of(words: Array) -> Array:
    """Mask registers, [word, wave], as booleans, [wave, lane]."""
    return np.unpackbits(np.ascontiguousarray(words.T).view(np.uint8), axis=1, bitorder="little").view(bool)


class Cohort:
    def __init__(
        self,
        groups: Array,
        shape: tuple[int, int, int],
        lds: "Lds",
        clusters: "Clusters",
        memory: "SharedMemory",
        pipeline: "Pipeline",
    ) -> None:
        """Start all waves of `groups`. `shape` is the vector registers, the waves of one group, and the lanes."""
        registers, waves, self.lanes = shape
        self.groups = np.repeat(groups, waves)
        self.waves = np.tile(np.arange(waves), len(groups))
        self.slots = np.repeat(np.arange(len(groups)), waves)  # Which part of `lds` each wave has.
        self.lds, self.clusters, self.memory, self.pipeline = lds, clusters, memory, pipeline
        self.replay: Replay | None = None
        self.pc = self.executed = self.cluster_waits = 0
        self.s = np.full((SCALARS, len(self)), POISON, np.uint32)
        self.s[NULL] = 0
        self.v = np.full((registers, len(self), self.lanes), POISON, np.uint32)
        self.active: Array | None = None  # The EXEC mask as booleans, or None when every lane is on.
        self.counters, self.undefined = Counters(), Undefined(SCALARS + registers)
        self.arrival: Counters | None = None  # The counters as they were at a barrier signal not yet waited for.
        self.accesses: list[Access] = []  # LDS accesses that no barrier has yet ordered.
        self.copies: list[Access] = []  # Those of them that a copy engine has yet to make.
        self.polls: list[tuple[Ticket, dict[int, Clock]]] = []  # Flags being read: what each wave will learn.
        self.write_backs: list[tuple[Ticket, Array, Array]] = []  # In flight: by which waves, and what they cover.
        self.laps: dict[int, tuple[int, int, int]] = {}  # For each loop: hashes of the last lap, and its repeats.

    def __len__(self) -> int:
        return len(self.groups)

    def part(self, waves: Array) -> "Cohort":
        part = copy.copy(self)
        part.groups, part.waves, part.slots = self.groups[waves], self.waves[waves], self.slots[waves]
        part.s, part.v = self.s.compress(waves, axis=1), self.v.compress(waves, axis=1)
        part.counters, part.undefined = self.counters.copy(), self.undefined.part(waves)
        part.pipeline, part.replay, part.laps = self.pipeline.copy(), self.replay and self.replay.copy(), {}
        part.accesses = [access.part(waves) for access in self.accesses]
        part.copies = [access.part(waves) for access in self.copies]
        part.polls, part.write_backs = list(self.polls), list(self.write_backs)
        part.note_exec()
        return part

    def note_exec(self) -> None:
        lanes = lanes_of(self.s[EXEC : EXEC + self.lanes // 32])
        self.active = None if lanes.all() else lanes

    @property
    def enabled(self) -> Array:
        return np.ones((len(self), self.lanes), bool) if self.active is None else self.active

    def row(self, number: int) -> Array:
        row: Array = self.s[number] if number < SCALARS else self.v[number - SCALARS]
        return row

    def bytes(self, source: Register) -> Array:
        """[wave, lane, byte] over all of an operand's registers."""
        return self.v[source.first : source.first + source.size].transpose(1, 2, 0).copy().view(np.uint8)

    def set_bytes(self, result: Register, data: Array) -> None:
        words = data.view(np.uint32).transpose(2, 0, 1)
        where = True if self.active is None else self.active
        np.copyto(self.v[result.first : result.first + result.size], words, where=where)

    def place(self, fault: Fault, where: Array | None = None) -> Fault:
        """Blame the first true element of `where`, which is [wave] or [wave, lane, ...]; by default an active lane."""
        where = self.enabled if where is None else where
        wave, *rest = np.unravel_index(where.argmax(), where.shape)
        return fault.at(self.groups[wave], self.waves[wave], int(rest[0]) if rest else 0)
