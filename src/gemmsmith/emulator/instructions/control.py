"""Branches, waits, and instructions that only steer the hardware."""

import re

import numpy as np

from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.decoder import U32, U64, Decoder, implements
from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.registers import EXEC, SCC, Register
from gemmsmith.emulator.replay import Replay
from gemmsmith.emulator.steps import Run, Unit, nothing

_QUEUES = {
    "vmcnt": ("load",),
    "lgkmcnt": ("lds", "scalar"),
    "vscnt": ("store",),
    "loadcnt": ("load",),
    "storecnt": ("store",),
    "dscnt": ("lds",),
    "kmcnt": ("scalar",),
    "asynccnt": ("async",),
    "tensorcnt": ("tensor",),
    "expcnt": (),
    "xcnt": (),
}
_ALU_WAITS = {  # The first bit and the width of each field of s_wait_alu.
    "sa_sdst": (0, 1),
    "va_vcc": (1, 1),
    "vm_vsrc": (2, 3),
    "hold_cnt": (7, 1),
    "va_ssrc": (8, 1),
    "va_sdst": (9, 3),
    "va_vdst": (12, 4),
}


@implements("s_endpgm")
def _end(d: Decoder) -> Run:
    d.step.unit = Unit.END
    return nothing


@implements("s_branch", *(f"s_cbranch_{when}" for when in ("scc0", "scc1", "vccz", "vccnz", "execz", "execnz")))
def _branch(d: Decoder) -> Run:
    d.step.unit, d.step.label = Unit.BRANCH, str(d.operand(0))
    if d.opcode == "s_branch":
        return lambda c: np.ones(len(c), bool)
    tested = Register("s", SCC) if "scc" in d.opcode else d.vcc if "vcc" in d.opcode else d.vcc._replace(first=EXEC)
    read = d.scalar(tested, U64 if tested.size == 2 else U32)
    if_set = d.opcode.endswith(("1", "nz"))
    return lambda c: (read(c) != 0) == if_set


def _waiting(d: Decoder, counts: dict[str, int]) -> Run:
    d.step.unit = Unit.WAIT
    for name, count in counts.items():
        d.fitted(name, count, 0, d.chip.largest_count.get(name, 63))
        if not count:
            d.mark(f"no {name}")
    waits = [(queue, count) for name, count in counts.items() for queue in _QUEUES[name]]

    def run(c: Cohort) -> None:
        for queue, count in waits:
            c.counters.wait(queue, count)
        if c.replay and "xcnt" in counts:
            c.replay.wait(counts["xcnt"])
        if c.copies:
            c.lds.note_wait(c)

    return run


@implements("s_waitcnt")
def _wait(d: Decoder) -> Run:
    d.require(d.chip.generation < 12)
    if not d.operands:
        names = [name for name in ("vmcnt", "lgkmcnt", "expcnt") if name in d.modifiers]
        return _waiting(d, {name: d.number(name, 0, 7 if name == "expcnt" else 2**16) for name in names})
    word = d.immediate(0, 0, 0xFFFF)
    if d.chip.generation == 11:
        counts = {"vmcnt": word >> 10, "lgkmcnt": word >> 4 & 63}
    else:
        counts = {"vmcnt": word & 15 | word >> 14 << 4, "lgkmcnt": word >> 8 & d.chip.largest_count["lgkmcnt"]}
    return _waiting(d, {name: count for name, count in counts.items() if count < d.chip.largest_count[name]})


@implements("s_waitcnt_vscnt", "s_waitcnt_vmcnt", "s_waitcnt_lgkmcnt")
def _wait_for_one(d: Decoder) -> Run:
    d.require(9 < d.chip.generation < 12)
    if not d.register(0, "s", 1).is_null:
        raise Fault("unsupported", f"the first operand of {d.opcode} must be null")
    return _waiting(d, {d.opcode.rpartition("_")[2]: d.immediate(1, 0, 0xFFFF)})


@implements(*(f"s_wait_{name}" for name in list(_QUEUES)[3:]), "s_wait_loadcnt_dscnt", "s_wait_storecnt_dscnt")
def _wait_gfx12(d: Decoder) -> Run:
    d.require(d.chip.generation >= 12)
    names, word = d.opcode.split("_")[2:], d.immediate(0, 0, 0xFFFF)
    return _waiting(d, dict(zip(names, divmod(word, 256) if len(names) == 2 else (word,), strict=True)))


@implements("s_wait_alu")
def _wait_for_arithmetic(d: Decoder) -> Run:
    d.step.unit = Unit.WAIT
    word = d.immediate(0, 0, 0xFFFF) if d.operands else 0xFFFF
    for name, (first, width) in _ALU_WAITS.items():
        largest = (1 << width) - 1
        if d.number(f"depctr_{name}", 0, largest, word >> first & largest) == 0:
            d.mark(name)
    return nothing


@implements("s_nop")
def _pad(d: Decoder) -> Run:
    d.step.unit, d.step.states = Unit.WAIT, d.immediate(0, 0, 15 if d.chip.generation < 12 else 127) + 1
    return nothing


@implements("v_nop")
def _vector_pad(d: Decoder) -> Run:
    return nothing


@implements("s_setprio")
def _priority(d: Decoder) -> Run:
    d.step.unit = Unit.WAIT
    d.immediate(0, 0, 3)
    return nothing


@implements("s_sleep", "s_clause", "s_delay_alu", "s_inst_prefetch", "s_set_inst_prefetch_distance", "s_dcache_inv")
@implements("global_prefetch_b8")
def _hint(d: Decoder) -> Run:
    d.step.unit = Unit.WAIT
    for index in range(len(d.operands)):
        d.operand(index)
    for name in d.modifiers:
        d.flag(name)
    return nothing


@implements("s_code_end", "s_trap")
def _trap(d: Decoder) -> Run:
    def run(c: Cohort) -> None:
        raise Fault("trap", f"a wave reached {d.opcode}")

    _hint(d)
    return run


@implements("s_sendmsg")
def _message(d: Decoder) -> Run:
    d.step.unit = Unit.WAIT
    d.mark("frees registers")
    d.mark("drains")
    d.choice("sendmsg", {"MSG_DEALLOC_VGPRS": None}, "")
    return nothing


@implements("s_set_vgpr_msb")
def _set_banks(d: Decoder) -> Run:
    """`banks` has already applied it."""
    d.require(d.chip.generation == 12.5)
    d.step.unit = Unit.WAIT
    d.mark("drains")
    d.immediate(0, 0, 0xFFFF)
    return nothing


def _hardware_field(d: Decoder, fields: dict[str, str]) -> str:
    """`fields` are by register, first bit and width."""
    d.require(d.chip.generation == 12.5)
    d.mark("drains")
    text = re.sub(r"\s|HW_REG_(WAVE_)?", "", d.text("hwreg"))
    if text not in fields:
        raise Fault("unsupported", f"the emulator has no hwreg({d.text('hwreg')})")
    return fields[text]


@implements("s_setreg_imm32_b32")
def _set_mode(d: Decoder) -> Run:
    """Of the modes it takes only gfx1250's way of replaying a faulted access."""
    d.step.unit = Unit.WAIT
    _hardware_field(d, {"MODE,25,1": "replay"})
    replays_groups = d.immediate(0, 0, 2**32 - 1) & 1

    def run(c: Cohort) -> None:
        c.replay = Replay() if replays_groups else None

    return run


@implements("s_getreg_b32")
def _get_cluster(d: Decoder) -> Run:
    field = _hardware_field(d, {"IB_STS2,6,4": "in a cluster", "IB_STS2,21,4": "rank"})
    write = d.scalar_result(0)
    if field == "rank":
        return lambda c: write(c, c.groups % c.clusters.size)
    return lambda c: write(c, np.array([c.clusters.size > 1], U32))
