"""Launching a kernel: dispatch, branches, barriers, and waits that never end."""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial

import numpy as np

from gemmsmith.emulator.clusters import MAX_CLUSTER, Clusters
from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.counters import QUEUES
from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.hazards import Pipeline
from gemmsmith.emulator.initial_state import set_up
from gemmsmith.emulator.inspector import Inspector
from gemmsmith.emulator.kernel import Kernel, decode
from gemmsmith.emulator.lds import Lds
from gemmsmith.emulator.memory import Array, Memory
from gemmsmith.emulator.ordering import SharedMemory
from gemmsmith.emulator.parser import Program
from gemmsmith.emulator.registers import EXEC_BITS
from gemmsmith.emulator.steps import Step, Unit

RESIDENT_THREADS = 16384
MAX_THREADS = 1024
MAX_ARGUMENT_BYTES = 2**20
ARGUMENT_ALIGN = 64  # Compilers widen a load of the last arguments up to this boundary.
TURN = 50_000  # Instructions, after which other cohorts run.
IDLE_LAPS = 3  # A loop that changes no register for so long is waiting for another wave.
IDLE_ROUNDS = 3


class _Stop(Enum):
    SPLIT = auto()
    BARRIER = auto()
    CLUSTER_BARRIER = auto()
    YIELD = auto()
    END = auto()


_STOPS = {Unit.BARRIER: _Stop.BARRIER, Unit.CLUSTER_BARRIER: _Stop.CLUSTER_BARRIER, Unit.END: _Stop.END}


def launch(
    program: Program,
    arguments: bytes,
    *,
    groups: int,
    threads: int,
    memory: Memory,
    resident: int | None = None,
    seed: int | None = None,
    dynamic_lds: int = 0,
    cluster: int | None = None,
    inspector: Inspector | None = None,
    max_instructions: int | None = None,
) -> None:
    """Run `groups` work-groups, `resident` at a time; with a `seed`, in shuffled order. The first finding is raised.

    `dynamic_lds` adds to the descriptor's LDS bytes. `max_instructions` limits each wave. `cluster` work-groups
    start together, even if fewer are `resident`; by default as many as the metadata says.
    """
    kernel = decode(program)
    cluster = _cluster_size(program, kernel, cluster, groups)
    lds_bytes = kernel.descriptor.get("group_segment_fixed_size", 0) + dynamic_lds
    if not 0 <= lds_bytes <= kernel.chip.lds_bytes:
        raise Fault("bad launch", f"{program.target} has {kernel.chip.lds_bytes} bytes of LDS, not {lds_bytes}")
    if not 0 < threads <= MAX_THREADS or groups < 0 or (resident is not None and resident < 1):
        raise Fault("bad launch", f"threads must be 1 to {MAX_THREADS}, groups at least 0 and resident at least 1")
    if inspector and (empty := inspector.dump_lines - {step.line for step in kernel.steps}):
        raise Fault("nothing to dump", "this line holds no instruction", min(empty))
    if inspector and inspector.dump_lines and not 0 <= inspector.dump_group < groups:
        raise Fault("nothing to dump", f"there are {groups} work-groups, and none is number {inspector.dump_group}")
    if (size := max(len(arguments), kernel.descriptor.get("kernarg_size", 0), 1)) > MAX_ARGUMENT_BYTES:
        raise Fault("bad launch", f"the emulator takes {MAX_ARGUMENT_BYTES} bytes of arguments, not {size}")
    block = np.frombuffer(arguments.ljust(size + -size % ARGUMENT_ALIGN, b"\0"), np.uint8)
    memory.map(block)
    order = np.arange(groups).reshape(-1, cluster)
    order = (order if seed is None else order[np.random.default_rng(seed).permutation(len(order))]).ravel()
    resident = max(cluster, resident or RESIDENT_THREADS // threads)
    waves = -(-threads // kernel.lanes)
    shared = SharedMemory(memory, kernel.chip, groups, waves)

    def start(numbers: Array) -> Cohort:
        lds = Lds(len(numbers), waves, lds_bytes)
        lds.on_access = partial(inspector.note_lds, kernel.chip) if inspector else None
        shape = kernel.vector_registers, waves, kernel.lanes
        c = Cohort(numbers, shape, lds, Clusters(numbers, cluster), shared, Pipeline(kernel.chip))
        set_up(c, kernel, threads, block)
        return c

    runner, batches, idle = _Runner(kernel, inspector, max_instructions), list[_Batch](), 0
    with np.errstate(all="ignore"):
        while batches or len(order):
            before = runner.progress, shared.changes
            free = (resident - sum(batch.resident for batch in batches)) // cluster * cluster
            if free and len(order):
                batches.append(_Batch(start(order[:free])))
                order = order[free:]
            for batch in batches:
                batch.advance(runner)
            batches = [batch for batch in batches if batch.resident]
            idle = idle + 1 if before == (runner.progress, shared.changes) else 0
            if idle == IDLE_ROUNDS:
                batches[0].check_races()
                raise _deadlock(kernel, batches[0], len(order))


def _cluster_size(program: Program, kernel: Kernel, asked: int | None, groups: int) -> int:
    size = next(size for size in (asked, program.cluster, 1) if size is not None)
    if program.cluster not in (None, size):
        raise Fault("bad launch", f"the metadata asks for clusters of {program.cluster}, not {size}")
    largest = MAX_CLUSTER if kernel.chip.has_clusters else 1
    if not 1 <= size <= largest:
        raise Fault("bad launch", f"a cluster on {program.target} has 1 to {largest} work-groups, not {size}")
    if groups % size:
        raise Fault("bad launch", f"{groups} work-groups do not fill clusters of {size}")
    return size


def _deadlock(kernel: Kernel, batch: "_Batch", unstarted: int) -> Fault:
    if not batch.yielded:
        c, detail = batch.clustered[0], "not every work-group of the cluster will signal this barrier"
        return c.place(Fault("deadlock", detail, kernel.steps[c.pc - 1].line))
    c, detail = batch.yielded[0], "this loop waits for a change that no running wave will make"
    if unstarted:
        detail += f", and keeps {unstarted} work-group(s) from starting"
    return c.place(Fault("deadlock", detail, kernel.steps[c.pc].line))


class _Runner:
    def __init__(self, kernel: Kernel, inspector: Inspector | None, max_instructions: int | None) -> None:
        self.kernel, self.inspector, self.max_instructions = kernel, inspector, max_instructions
        self.progress = 0

    def run(self, c: Cohort, parts: list[Cohort]) -> _Stop:
        """Run until it must stop. If it splits, its `parts` take its place."""
        steps, counters, undefined, issue = self.kernel.steps, c.counters, c.undefined, c.pipeline.issue
        inspector, turn_ends = self.inspector, c.executed + TURN
        salu, valu, matrix, branch = Unit.SALU, Unit.VALU, Unit.MATRIX, Unit.BRANCH  # Locals are quicker.
        step = steps[-1]
        try:
            while c.pc < len(steps):
                step = steps[c.pc]
                c.pc += 1
                c.executed += 1
                if inspector:
                    inspector.note_step(c, step)
                unit, reads, writes = step.unit, step.reads, step.writes
                if (reads | writes) & counters.pending:
                    counters.check(reads, writes, step.queue)
                issue(step)
                if unit is valu or unit is matrix or unit is salu:
                    merges = step.merges or (c.active is not None and unit is valu)
                    if (reads | writes if merges else reads) & undefined.suspects:
                        undefined.run_twice(c, step)
                    else:
                        step.run(c)
                        undefined.suspects &= ~writes
                    if writes & EXEC_BITS:
                        c.note_exec()
                    if c.replay:
                        c.replay.issue(step, counters)
                    continue
                if unit is not branch:
                    step.run(c)
                if c.replay:
                    c.replay.issue(step, counters)
                if stop := self._branch(c, step, parts, turn_ends) if unit is branch else _STOPS.get(unit):
                    self.progress += stop is _Stop.END
                    return stop
            raise Fault("no end", "a wave ran past the last instruction")
        except Fault as fault:
            fault.line = fault.line or step.line
            if fault.wave is None:
                c.place(fault)
            raise

    def _branch(self, c: Cohort, step: Step, parts: list[Cohort], turn_ends: int) -> _Stop | None:
        c.undefined.require(c, step.reads, "the branch", step.line)
        taken, origin, target = step.run(c), c.pc, self.kernel.labels[step.label]
        if not taken.any():
            return None
        if not taken.all():
            parts += [c.part(~taken), c.part(taken)]
            parts[-1].pc = target
            return _Stop.SPLIT
        c.pc = target
        if target >= origin:
            return None
        if self.max_instructions is not None and c.executed > self.max_instructions:
            raise Fault("no end", f"a wave is still in this loop after {self.max_instructions} instructions")
        return _Stop.YIELD if self._is_idle(c, origin) or c.executed > turn_ends else None

    def _is_idle(self, c: Cohort, loop: int) -> bool:
        last_scalars, last_vectors, repeats = c.laps.get(loop, (0, 0, 0))
        scalars = hash(c.s.tobytes())
        vectors = hash(c.v.tobytes()) if scalars == last_scalars else 0
        repeats = repeats + 1 if (scalars, vectors) == (last_scalars, last_vectors) else 0
        c.laps[loop] = scalars, vectors, repeats
        self.progress += not repeats
        return repeats > 0 and repeats % IDLE_LAPS == 0


class _Batch:
    """Work-groups that started together."""

    def __init__(self, first: Cohort) -> None:
        self.lds, self.clusters, self.yielded = first.lds, first.clusters, [first]
        self.waiting: list[Cohort] = []  # At their work-group's barrier.
        self.clustered: list[Cohort] = []  # At their cluster's.
        self.ended: list[Cohort] = []

    @property
    def resident(self) -> int:
        return len({slot for c in self.yielded + self.waiting + self.clustered for slot in c.slots.tolist()})

    def advance(self, runner: _Runner) -> None:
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
            if stop is _Stop.END:
                self._retire(c)
            elif stop is _Stop.CLUSTER_BARRIER:
                (self.clustered if self.clusters.size > 1 else ready).append(c)
            elif stop is not _Stop.SPLIT:
                (self.waiting if stop is _Stop.BARRIER else self.yielded).append(c)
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

    def _open_cluster_barriers(self, runner: _Runner) -> list[Cohort]:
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
    """The waves that pass the test, and the rest."""
    passed, failed = list[Cohort](), list[Cohort]()
    for c in cohorts:
        passes = test(c)
        for side, waves in ((passed, passes), (failed, ~passes)):
            if waves.any():
                side.append(c if waves.all() else c.part(waves))
    return passed, failed
