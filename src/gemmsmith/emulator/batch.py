"""Work-groups that started together: which of their cohorts can run, and when their barriers open."""

from collections.abc import Callable

import numpy as np

from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.counters import QUEUES
from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.memory import Array
from gemmsmith.emulator.runner import Runner, Stop


class Batch:
    def __init__(self, first: Cohort) -> None:
        self.lds, self.clusters, self.yielded = first.lds, first.clusters, [first]
        self.waiting: list[Cohort] = []  # At their work-group's barrier.
        self.clustered: list[Cohort] = []  # At their cluster's.
        self.ended: list[Cohort] = []

    @property
    def resident(self) -> int:
        return len({slot for c in self.yielded + self.waiting + self.clustered for slot in c.slots.tolist()})

    def advance(self, runner: Runner) -> None:
        """Run until every wave has ended, has yielded, or is at a barrier with one that has yielded."""
        ready, self.yielded = self.yielded, []
        while ready:
            c = ready.pop()
            try:
                stop = runner.run(c, ready)
            except Fault as fault:
                if fault.kind in ("uninitialised", "out of bounds"):
                    self.check_races(c, *ready)
                raise
            if stop is Stop.END:
                self._retire(c)
            elif stop is Stop.CLUSTER_BARRIER:
                (self.clustered if self.clusters.size > 1 else ready).append(c)
            elif stop is not Stop.SPLIT:
                (self.waiting if stop is Stop.BARRIER else self.yielded).append(c)
            ready = ready or self._open_cluster_barriers(runner) or self._open_barriers()
        if not self.resident:
            self.clusters.check_requests()

    def check_races(self, *running: Cohort) -> None:
        """Call it before reporting a fault that a race could have caused."""
        self.lds.check_races([*running, *self.yielded, *self.waiting, *self.clustered, *self.ended])

    def _retire(self, c: Cohort) -> None:
        for queue in QUEUES:
            c.counters.wait(queue, 0)
        self.lds.note_wait(c)
        c.v = c.v[:0].copy()
        self.ended.append(c)

    def _open_cluster_barriers(self, runner: Runner) -> list[Cohort]:
        def is_open(c: Cohort) -> Array:
            return self.clusters.is_open(c, runner.kernel.steps[c.pc - 1].line)

        opened, self.clustered = _sifted(self.clustered, is_open)
        return opened

    def _open_barriers(self) -> list[Cohort]:
        """A work-group's barrier opens when none of its waves is anywhere else."""
        if elsewhere := self.yielded + self.clustered:
            held = np.concatenate([c.slots for c in elsewhere])
            opened, self.waiting = _sifted(self.waiting, lambda c: ~np.isin(c.slots, held))
            ended, self.ended = _sifted(self.ended, lambda c: ~np.isin(c.slots, held))
        else:
            opened, ended, self.waiting, self.ended = self.waiting, self.ended, [], []
        self.lds.check_races(opened + ended)
        if opened:
            opened[0].memory.note_barrier(opened + ended)
            self.lds.pass_barrier(opened)
        return opened


def _sifted(cohorts: list[Cohort], test: Callable[[Cohort], Array]) -> tuple[list[Cohort], list[Cohort]]:
    """Return the waves that pass the test, and the rest."""
    passed, failed = list[Cohort](), list[Cohort]()
    for c in cohorts:
        passes = test(c)
        for side, waves in ((passed, passes), (failed, ~passes)):
            if waves.any():
                side.append(c if waves.all() else c.part(waves))
    return passed, failed
