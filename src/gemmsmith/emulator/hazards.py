"""Pairs of instructions that software must keep apart, because the hardware does not.

On gfx9 the distance is in wait states: each instruction in between is one, and `s_nop n` is n + 1. From gfx11 on only
vector instructions count. The figures are those that LLVM 22's hazard recogniser pads to.
"""

import copy

from gemmsmith.emulator.chips import Chip
from gemmsmith.emulator.errata import errata_of
from gemmsmith.emulator.faults import Fault, Findings
from gemmsmith.emulator.registers import (
    ACCUMULATORS,
    EXEC_BITS,
    M0,
    SCALAR_BITS,
    SCALARS,
    TTMP,
    VCC_BITS,
    first_name,
)
from gemmsmith.emulator.steps import Multiply, Step, Unit

_VECTOR = (Unit.VALU, Unit.MATRIX)
_MEMORY = (Unit.MEMORY, Unit.LDS)
_GENERAL_SCALARS = (1 << TTMP) - 1  # With VCC.
_EVEN_SCALARS = _GENERAL_SCALARS // 3
_TRANSCENDENTAL_WINDOW = 6
_ASYNC_ARRIVAL = "ds_atomic_async_barrier_arrive_b64"


def _mfma_distances(chip: Chip, m: Multiply) -> tuple[int, int, int, int, int]:
    """D read by arithmetic, D read by memory, D overwritten, D overlapping the next C, and C overwritten."""
    p = m.passes
    if m.inputs == "f64":
        return (6, 9, 6, 4, 0) if m.size == 4 else (19, 18, 11, 17, 0) if chip.cdna == 4 else (11, 18, 11, 9, 0)
    if chip.cdna == 1:
        return p + 2, p + 2, p - 1, 2, max(0, p - 3)
    if chip.cdna == 2:
        return p + 3, p + 3, p + 3, p, p - 1
    if m.inputs == "f32":
        return p + 2, p + 2, p + 2, p, 0
    read = p + 3 + (chip.cdna == 4 and p > 2)
    return read, read, read, p + 1 + (chip.cdna == 4), p - 1


def _after_mfma(chip: Chip, first: Step, second: Step) -> int:
    assert first.multiply
    m, after = first.multiply, second.multiply
    if after and first.writes == after.addend and not first.writes & after.factors:
        return 4 if (m.inputs, m.size) == ("f64", 4) else 2 * (m.passes == 2 and chip.cdna > 2)
    read, stored, overwritten, overlap, addend = _mfma_distances(chip, m)
    if after:
        if first.writes & after.factors:
            return 4 if chip.cdna == 1 else read
        return overlap if first.writes & after.addend else 0
    return max(
        (stored if second.unit in _MEMORY else read) if first.writes & second.reads else 0,
        overwritten if first.writes & second.writes else 0,
        addend if m.addend & second.writes else 0,
    )


def _after_scalar_result(chip: Chip, first: Step, second: Step) -> int:
    written = first.writes & SCALAR_BITS
    if written & EXEC_BITS and ("dpp" in second.traits or second.multiply):
        return 4 if second.multiply else 5
    if written & EXEC_BITS and "lane access" in second.traits and chip.cdna > 2:
        return 4
    if not written & second.reads:
        return 0
    if second.unit is Unit.MEMORY:
        return 5
    if chip.forwards_masks and not written & second.reads & ~second.lane_mask:
        return 0
    if second.unit in _VECTOR:
        return 4 if written & second.held else 2 * (chip.cdna > 2)
    return 0


def _after_vector_result(chip: Chip, first: Step, second: Step) -> int:
    written = first.writes & ~SCALAR_BITS
    read = written & second.reads
    if "dot" in first.traits and chip.cdna > 1:
        is_chain = second.opcode == first.opcode and not read & second.held
        if not is_chain and (read or (second.unit is Unit.VALU and written & second.writes)):
            return 3
    if not read:
        return 0
    if chip.cdna == 1:
        if read >> (SCALARS + ACCUMULATORS):
            return 1 if second.multiply and not read & second.multiply.factors else 3
        if second.opcode.startswith("v_accvgpr_write") or ("accvgpr_read" in first.opcode and second.unit in _MEMORY):
            return 2
    if second.multiply or "dpp" in second.traits:
        return 2
    if chip.cdna < 3 or second.unit is not Unit.VALU:
        return 0
    forwarded = "transcendental" in first.traits and "transcendental" not in second.traits
    return int(forwarded or "shifted result" in first.traits or "lane read" in second.traits)


def _gfx9_distance(chip: Chip, first: Step, second: Step) -> int:
    if first.multiply:
        return _after_mfma(chip, first, second)
    if first.unit is Unit.VALU:
        return max(_after_scalar_result(chip, first, second), _after_vector_result(chip, first, second))
    if first.unit is Unit.SALU:
        return int("to lds" in second.traits and chip.generation == 9)
    return 1 + (chip.cdna > 2) if second.unit in _VECTOR and first.held & second.writes else 0


def _rdna_distance(chip: Chip, first: Step, second: Step) -> int:
    if second.unit not in _VECTOR:
        return 0
    if first.multiply:
        distance = first.multiply.passes
        if second.multiply:
            return distance + 1 if first.writes & second.multiply.factors else 0
        # LLVM leaves C out, which is reported to give wrong results (llvm-project issue 222932).
        inputs = first.multiply.factors | first.multiply.addend
        clash = first.writes & (second.reads | second.writes) or inputs & second.writes
        return distance if clash else 0
    if chip.transcendental_hazard:
        return _TRANSCENDENTAL_WINDOW if first.writes & second.reads else 0
    return int("transcendental" not in second.traits and bool(first.writes & second.reads))


def reach(chip: Chip, step: Step) -> int:
    """Return the longest distance that anything may have to keep from it."""
    if chip.generation > 9:
        if step.multiply:
            return step.multiply.passes + 1
        if "transcendental" not in step.traits:
            return 0
        return _TRANSCENDENTAL_WINDOW if chip.transcendental_hazard else int(chip.generation == 12.5)
    if step.multiply:
        return max(_mfma_distances(chip, step.multiply))
    if step.unit is Unit.VALU:
        return 5 if step.writes & SCALAR_BITS else 3
    if step.unit is Unit.SALU:
        return step.writes >> M0 & 1
    return 2 if step.unit is Unit.MEMORY and step.held else 0


class Pipeline:
    """The recent instructions of a cohort."""

    def __init__(self, chip: Chip, lanes: int, findings: Findings) -> None:
        self._chip, self._findings, self._now = chip, findings, 0
        self._is_gfx9, self._errata = chip.generation <= 9, errata_of(chip, lanes)
        self._distance = _gfx9_distance if self._is_gfx9 else _rdna_distance
        self._recent: list[tuple[Step, int, int]] = []  # With when it ended, and the registers that matter.
        self._last: Step | None = None
        self._clause = 0, 0  # What the latest run of memory instructions has read, and written.
        self._watched = 0  # gfx12: scalar pairs that a vector instruction has read.
        self._unsettled = {"sa_sdst": 0, "va_sdst": 0, "va_vcc": 0}  # Those written since, by the wait that they need.

    def copy(self) -> "Pipeline":
        twin = copy.copy(self)
        twin._recent, twin._unsettled = list(self._recent), dict(self._unsettled)
        twin._errata = copy.copy(self._errata)
        return twin

    def issue(self, step: Step) -> None:
        now, recent = self._now, self._recent
        while recent and now - recent[0][1] >= recent[0][0].reach:
            del recent[0]
        touched = step.reads | step.writes | EXEC_BITS
        for first, ended, registers in recent:
            if registers & touched and now - ended < (needed := self._needed(first, step)):
                unit = "wait states" if self._is_gfx9 else "vector instructions"
                detail = (
                    f"{step.opcode} needs {needed} {unit} after {first.opcode} at line {first.line}, because of"
                    f" {first_name(registers & touched)}, and has {now - ended}"
                )
                self._findings.add(Fault("hazard", detail), step.line)
        if self._chip.forwards_masks and step.unit is Unit.SALU and step.writes & EXEC_BITS:
            recent[:] = [(first, ended, registers & ~step.writes) for first, ended, registers in recent]
        if self._is_gfx9:
            self._now += step.states
        else:
            self._issue_rdna(step)
        if self._errata and (detail := self._errata.issue(step)):
            self._findings.add(Fault("hazard", detail), step.line)
        if self._chip.replays and step.unit in (Unit.MEMORY, Unit.SCALAR_LOAD):
            self._check_clause(step)
        self._last = step
        if step.reach:
            m = step.multiply
            kept = step.held if not m else m.addend if self._is_gfx9 else m.addend | m.factors
            self._recent.append((step, self._now, step.writes | kept))

    def _needed(self, first: Step, second: Step) -> int:
        needed = self._distance(self._chip, first, second)
        between = self._last and self._last.multiply
        if self._chip.cdna == 2 and between and between.inputs == "f64" and first.unit is Unit.VALU:
            # On gfx90a an f64 MFMA defeats the interlock between a vector result and a memory instruction.
            return max(needed, 2 * bool(second.unit in _MEMORY and first.writes & second.reads))
        return needed

    def _check_clause(self, step: Step) -> None:
        reads, writes = self._clause if self._last and self._last.unit is step.unit else (0, 0)
        self._clause = reads | step.reads, writes | step.writes
        if writes and ((clash := self._clause[0] & self._clause[1]) or "stores" in step.traits):
            harm = f"overwrites {first_name(clash)}, which it reads" if clash else "stores after it has loaded"
            detail = f"XNACK cannot replay a run of memory instructions that {harm}; split it with s_nop"
            self._findings.add(Fault("hazard", detail), step.line)

    def _issue_rdna(self, step: Step) -> None:
        follows_nop = self._last and self._last.opcode == "s_nop"
        if "frees registers" in step.traits and self._chip.generation < 12.5 and not follows_nop:
            self._findings.add(Fault("hazard", "MSG_DEALLOC_VGPRS needs an s_nop just before it"), step.line)
        last = self._last
        if last and _ASYNC_ARRIVAL in (last.opcode, step.opcode) and "vm_vsrc" not in last.traits | step.traits:
            self._findings.add(
                Fault("hazard", f"{_ASYNC_ARRIVAL} needs s_wait_alu depctr_vm_vsrc(0) just before and after it"),
                step.line,
            )
        self._now += step.unit in _VECTOR
        if self._chip.transcendental_hazard and self._recent:
            if step.unit in _MEMORY or "va_vdst" in step.traits:
                self._recent = [entry for entry in self._recent if entry[0].multiply]
            elif "transcendental" in step.traits:  # The third one in a row has seen the first finish.
                older = [entry for entry in self._recent if not entry[0].multiply][:-1]
                self._recent = [entry for entry in self._recent if all(entry is not old for old in older)]
        if self._chip.generation == 12:
            self._check_scalar_forwarding(step)

    def _check_scalar_forwarding(self, step: Step) -> None:
        """Once a vector instruction has read a scalar pair, a new value in it needs `s_wait_alu`."""
        unsettled = self._unsettled
        if step.unit in (Unit.WAIT, Unit.BRANCH):
            unsettled.update(dict.fromkeys(step.traits & unsettled.keys(), 0))
            return
        read, written = step.reads & _GENERAL_SCALARS, step.writes & _GENERAL_SCALARS
        if step.unit in (Unit.MEMORY, Unit.SCALAR_LOAD):
            if read:  # These wait for every scalar result by themselves.
                unsettled.update(dict.fromkeys(unsettled, 0))
            return
        for wait in unsettled if step.unit in _VECTOR else ("sa_sdst",):
            if clash := unsettled[wait] & read:
                detail = f"{step.opcode} needs s_wait_alu depctr_{wait}(0) since {first_name(clash)} was written"
                self._findings.add(Fault("hazard", detail), step.line)
        if step.unit in _VECTOR:
            self._watched |= ((read | read >> 1) & _EVEN_SCALARS) * 3
            unsettled["va_vcc"] |= written & self._watched & VCC_BITS
            unsettled["va_sdst"] |= written & self._watched & ~VCC_BITS
        else:
            if read & VCC_BITS:
                unsettled["va_vcc"] = 0
            if read & ~VCC_BITS:  # A scalar read waits for every scalar result of the vector unit.
                unsettled["va_sdst"] = 0
            unsettled["sa_sdst"] |= written & self._watched
