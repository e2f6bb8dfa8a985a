"""The barriers of a work-group and of a cluster, and arrivals at barriers in LDS."""

import numpy as np

from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.decoder import I64, U8, U32, Decoder, implements
from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.instructions.widths import Width, loader
from gemmsmith.emulator.lds_barriers import BARRIER_BYTES
from gemmsmith.emulator.registers import SCC, Register
from gemmsmith.emulator.steps import Run, Unit, nothing

_WORK_GROUP, _CLUSTER = -1, -3


@implements("s_barrier")
def _barrier(d: Decoder) -> Run:
    d.require(d.chip.generation < 12)
    d.step.unit = Unit.BARRIER
    return nothing


def _is_of_cluster(d: Decoder) -> bool:
    d.require(d.chip.generation >= 12)
    d.mark("drains")
    number = (d.immediate(0, -(2**15), 2**16 - 1) + 2**15) % 2**16 - 2**15
    if number != _WORK_GROUP and (number != _CLUSTER or not d.chip.has_clusters or "isfirst" in d.opcode):
        raise Fault("unsupported", "the emulator has the work-group's barrier, -1, and on gfx1250 the cluster's, -3")
    return number == _CLUSTER


def _signal_group(c: Cohort) -> None:
    if c.arrival:
        raise Fault("broken barrier", "a wave signals the barrier again without having waited for it")
    c.arrival = c.counters.copy()


@implements("s_barrier_signal")
def _signal(d: Decoder) -> Run:
    d.step.unit = Unit.WAIT
    if not _is_of_cluster(d):
        return _signal_group
    return lambda c: c.clusters.signal(c)


@implements("s_barrier_signal_isfirst")
def _signal_and_elect(d: Decoder) -> Run:
    """Any wave may be the first. Here it is the last, which a kernel is the least likely to count on."""
    _is_of_cluster(d)
    d.step.unit, scc = Unit.WAIT, Register("s", SCC)
    write = d.scalar_result(scc)

    def run(c: Cohort) -> None:
        _signal_group(c)
        write(c, c.waves == c.lds.waves - 1)
        c.undefined.loaded(c, scc)

    return run


@implements("s_barrier_wait")
def _wait(d: Decoder) -> Run:
    def wait_for_cluster(c: Cohort) -> None:
        c.cluster_waits += 1

    def wait_for_group(c: Cohort) -> None:
        if not c.arrival:
            raise Fault("deadlock", "a wave waits for a barrier that it has not signalled")

    d.step.unit = Unit.CLUSTER_BARRIER if _is_of_cluster(d) else Unit.BARRIER
    return wait_for_group if d.step.unit is Unit.BARRIER else wait_for_cluster


@implements("ds_atomic_barrier_arrive_rtn_b64", "ds_atomic_async_barrier_arrive_b64")
def _arrive(d: Decoder) -> Run:
    """Each lane arrives. The asynchronous form does so when the wave's asynchronous copies are done."""
    d.require(d.chip.generation == 12.5)
    d.step.unit, line, returns = Unit.LDS, d.line, "rtn" in d.opcode
    address, immediate = d.register(int(returns), "v", 1), d.number("offset", 0, 0xFFFF)
    count = d.register(2, "v", 2) if returns else None
    operands = d.step.reads
    load = loader(d, 0, Width(BARRIER_BYTES)) if returns else None

    def run(c: Cohort) -> None:
        c.undefined.require(c, operands, "the arrival", line)
        ticket = c.counters.issue("lds" if load else "async", line, d.step.writes)
        offsets = c.v[address.first]
        counts = c.v[count.first] if count else np.ones_like(offsets)
        before = c.lds.arrive(c, line, ticket, (offsets + U32(immediate)).astype(I64), c.enabled, counts)
        if load:
            load(c, before[..., None].view(U8), None)

    return run
