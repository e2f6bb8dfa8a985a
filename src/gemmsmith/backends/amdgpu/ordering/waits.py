"""Inserts a wait before the first touch of a register that a load has yet to fill.

The operations of one counter finish in issue order, so waiting for one lets every younger one stay in
flight. Scalar loads finish in any order: only a count of 0 covers one. A wait also takes in what the next
few instructions will need, if that should have arrived by then, so that they need no wait of their own.

A copy to LDS fills no register, so it is given a spare bit, which moves up one place at each commit.
"""

import math
from dataclasses import replace
from functools import reduce
from itertools import accumulate, zip_longest
from operator import or_
from typing import NamedTuple

from gemmsmith.backends.amdgpu.machine import COUNTED_AS, FIRST_SPARE_BIT, Inst, Program, Unit
from gemmsmith.backends.amdgpu.ordering.flow import rewrite_blocks
from gemmsmith.backends.amdgpu.timing import LDS_LATENCY, MEMORY_LATENCY, issue_cycles
from gemmsmith.targets import AmdTarget

LOOK_AHEAD_CYCLES = 128
TOGETHER_CYCLES = 32  # Operations issued this close together arrive about together.
MAX_BATCHES = 32  # Older batches of copies are not told apart.
_COPY_BIT = 1 << FIRST_SPARE_BIT
_OLDEST_BATCH = _COPY_BIT << MAX_BATCHES

Queue = tuple[int, ...]  # The registers that each operation in flight will write, youngest first.


class InFlight(NamedTuple):
    queues: tuple[Queue, ...]  # One for each counter.
    scalar: int = 0


def insert_wait_counts(program: Program) -> Program:
    start = InFlight(((),) * len({counter.name for counter in program.target.dialect.counters.values()}))
    code = rewrite_blocks(program.code, start, lambda block, state: _Block(program.target, state).run(block), _merge)
    return replace(program, code=code)


def _merge(a: InFlight, b: InFlight) -> InFlight:
    pairs = zip(a.queues, b.queues, strict=True)
    return InFlight(
        tuple(tuple(x | y for x, y in zip_longest(*pair, fillvalue=0)) for pair in pairs), a.scalar | b.scalar
    )


class _Block:
    def __init__(self, target: AmdTarget, state: InFlight) -> None:
        self.target, self.counters = target, target.dialect.counters
        names = list(dict.fromkeys(counter.name for counter in self.counters.values()))
        self.queues = {name: list(queue) for name, queue in zip(names, state.queues, strict=True)}
        # When each was issued. What an earlier block issued is taken to be spread over the time before this one.
        self.issued = {name: [-TOGETHER_CYCLES * age for age in range(len(self.queues[name]))] for name in names}
        self.scalar = state.scalar
        self.code: list[Inst] = []

    def _pending(self) -> int:
        return reduce(or_, (writes for queue in self.queues.values() for writes in queue), self.scalar)

    def run(self, block: list[Inst]) -> tuple[list[Inst], InFlight]:
        target, pending = self.target, self._pending()
        costs = (inst.multiply.cycles if inst.multiply else issue_cycles(inst, target) for inst in block)
        times = [0, *accumulate(costs)]
        for index, inst in enumerate(block):
            touched = inst.reads | inst.writes
            if inst.counts is not None:
                self._wait_as_asked(inst.counts)
                pending = self._pending()
                continue
            if inst.unit is Unit.BARRIER and target.replays_accesses and not target.barrier_backs_off:
                self._wait_as_asked(dict.fromkeys(self.counters, 0))
                pending = self._pending()
            if touched & pending:
                # Arithmetic that takes over the register of a load that nothing read will take its neighbours' too.
                reclaims = inst.unit is Unit.VALU and not inst.reads & pending
                soon, later = touched, index + 1
                while later < len(block) and times[later] - times[index] <= LOOK_AHEAD_CYCLES:
                    soon, later = soon | (block[later].writes if reclaims else block[later].reads), later + 1
                self._wait(self._counts_for(touched, soon, math.inf if reclaims else times[index]))
                pending = self._pending()
            if inst.unit in COUNTED_AS:
                self._issue(inst, times[index])
                pending |= inst.writes
            elif inst.unit is Unit.SCALAR_LOAD:
                self.scalar |= inst.writes
                pending |= inst.writes
            elif inst.unit is Unit.COMMIT:
                for queue in self.queues.values():
                    queue[:] = [_committed(writes) for writes in queue]
            self.code.append(inst)
        return self.code, InFlight(tuple(map(tuple, self.queues.values())), self.scalar)

    def _issue(self, inst: Inst, now: int) -> None:
        counter = self.counters[COUNTED_AS[inst.unit]]
        queue, issued = self.queues[counter.name], self.issued[counter.name]
        if counter.most_in_flight and len(queue) >= counter.most_in_flight:
            self._wait({counter.name: counter.most_in_flight - 1})
        queue.insert(0, _COPY_BIT if inst.unit in (Unit.COPY, Unit.TENSOR) else inst.writes)
        issued.insert(0, now)
        if len(queue) > counter.largest:  # The counter cannot tell older ones apart, so they share the last place.
            oldest = queue.pop()
            queue[-1] |= oldest
            issued.pop()

    def _counts_for(self, touched: int, soon: int, now: float) -> dict[str, int]:
        counts = {self.counters["scalar"].name: 0} if self.scalar & touched else {}
        for name, queue in self.queues.items():
            needed = next((age for age, writes in enumerate(queue) if writes & touched), None)
            if needed is not None and name not in counts:
                issued = self.issued[name]
                latency = LDS_LATENCY if name == self.counters["lds"].name else MEMORY_LATENCY
                arrived = max(now - latency, issued[needed] + TOGETHER_CYCLES)
                counts[name] = next(age for age, writes in enumerate(queue) if writes & soon and issued[age] <= arrived)
        return counts

    def _wait_as_asked(self, asked: dict[str, int]) -> None:
        counts: dict[str, int] = {}
        for kind, count in asked.items():
            if kind == "batches":
                old = _COPY_BIT << min(count + 1, MAX_BATCHES)
                for name, queue in self.queues.items():
                    counts |= next(({name: age} for age, writes in enumerate(queue) if writes >= old), {})
            elif self.scalar if kind == "scalar" else len(self.queues[self.counters[kind].name]) > count:
                counts[self.counters[kind].name] = count
        self._wait(counts)

    def _wait(self, counts: dict[str, int]) -> None:
        scalar = self.counters["scalar"].name
        if self.scalar and scalar in counts:
            counts[scalar], self.scalar = 0, 0
        for name, count in counts.items():
            del self.queues[name][count:], self.issued[name][count:]
        forms = {counter.name: counter.form for counter in self.counters.values()}
        for name, count in counts.items():
            op, last = forms[name] or "s_waitcnt", self.code[-1] if self.code else None
            if last and last.op == op and last.counts is not None:
                last.counts[name] = count
            else:
                self.code.append(Inst(op, Unit.WAIT, counts={name: count}))


def _committed(writes: int) -> int:
    batches = (writes >> FIRST_SPARE_BIT) << FIRST_SPARE_BIT
    return (writes ^ batches) | ((batches << 1) & (2 * _OLDEST_BATCH - 1)) | (batches & _OLDEST_BATCH)
