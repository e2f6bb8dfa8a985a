"""Pads with `s_nop` where hardware does not wait for a result by itself. The distances are the target's."""

from dataclasses import replace
from functools import partial

from gemmsmith.backends.amdgpu.machine import (
    ACCUMULATOR_BITS,
    M0,
    MARKERS,
    SCALAR_BITS,
    VECTOR_ALU,
    VECTOR_MEMORY,
    Inst,
    Program,
    Unit,
)
from gemmsmith.backends.amdgpu.ordering.flow import rewrite_blocks
from gemmsmith.targets.amd_hazards import Hazards

Recent = frozenset[tuple[Inst, int]]  # Instructions that may still matter, and the wait states since each.
MAX_NOP_STATES = 16
_MEMORY = VECTOR_MEMORY | {Unit.LDS}
_ARITHMETIC = VECTOR_ALU | {Unit.MATRIX}
_M0_BIT = M0.bits


def pad_hazards(program: Program) -> Program:
    hazards = program.target.hazards
    if not hazards.counts_wait_states:
        return program
    return replace(program, code=rewrite_blocks(program.code, Recent(), partial(_pad, hazards), frozenset.union))


def _after_matrix(hazards: Hazards, first: Inst, second: Inst) -> int:
    assert first.multiply
    after = hazards.after(first.multiply)
    if second.unit is not Unit.MATRIX:
        return (
            after.stored if second.unit in _MEMORY else after.read if first.writes & second.reads else after.overwritten
        )
    if first.writes & second.reads & ~second.writes:
        return after.read
    return after.accumulated if second.op == first.op and second.writes == first.writes else after.overlapped


def _after_vector(hazards: Hazards, first: Inst, second: Inst) -> int:
    read = first.writes & second.reads
    if first.unit is Unit.DOT and (second.op != first.op or read & ~second.writes):
        return hazards.dot_to_other
    if read & SCALAR_BITS:
        vector = hazards.scalar_result_to_vector * (second.unit in VECTOR_ALU)
        return hazards.scalar_result_to_memory if second.unit in VECTOR_MEMORY else vector
    if not read:
        return 0
    if second.unit is Unit.MATRIX:
        return hazards.vector_to_matrix
    if second.unit in _MEMORY:
        return hazards.accumulator_move_to_memory * bool(first.reads & ACCUMULATOR_BITS)
    return max(
        hazards.accumulator_write_to_read * bool(read & ACCUMULATOR_BITS),
        hazards.vector_to_accumulator_write * bool(second.writes & ACCUMULATOR_BITS),
        hazards.vector_to_lane_read * second.op.startswith(("v_readlane", "v_readfirstlane")),
        hazards.transcendental_to_vector * (first.unit is Unit.TRANSCENDENTAL and second.unit is not first.unit),
    )


def _stored_data(inst: Inst) -> int:
    """Return the registers of a store that is too wide to read them all as it issues."""
    return next((ref.bits for ref in inst.read if ref.size > 2 and ref.reg.file != "s"), 0)


def distance(hazards: Hazards, first: Inst, second: Inst) -> int:
    """Return the wait states that must lie between the two."""
    if first.unit in VECTOR_MEMORY:
        return hazards.wide_store_to_overwrite * bool(
            second.unit in _ARITHMETIC and _stored_data(first) & second.writes
        )
    if not first.writes & (second.reads | second.writes):
        return 0
    if first.unit is Unit.MATRIX:
        return _after_matrix(hazards, first, second)
    if first.unit is Unit.SALU:
        return hazards.m0_to_copy * (second.unit is Unit.COPY)
    return _after_vector(hazards, first, second)


def _reach(hazards: Hazards, inst: Inst) -> int:
    """Return no less than the longest distance that anything may have to keep from it."""
    if inst.unit in VECTOR_ALU:
        return 5 if inst.writes & SCALAR_BITS else 3
    if inst.multiply:
        return max(hazards.after(inst.multiply))
    if inst.unit is Unit.SALU:
        return int(inst.writes == _M0_BIT)
    return 2 if inst.unit in VECTOR_MEMORY and _stored_data(inst) else 0


def _across(hazards: Hazards, recent: list[tuple[Inst, int, int]], access: Inst) -> int:
    """Return when a memory instruction may issue, given what lies between it and the arithmetic that feeds it."""
    ready = 0
    for first, written, _ in recent:
        if first.unit in VECTOR_ALU and first.writes & access.reads:
            for between, ended in ((inst, ended) for inst, ended, _ in recent if ended > written):
                if between.multiply and between.multiply.a_type.bits == 64:
                    ready = max(ready, written + hazards.vector_to_memory_across_f64)
                elif hazards.accumulator_move_to_memory and between.op.startswith("v_accvgpr"):
                    ready = max(ready, ended + 1)
    return ready


def _pad(hazards: Hazards, block: list[Inst], before: Recent) -> tuple[list[Inst], Recent]:
    code, now = [], 0
    recent = [(inst, -since, _reach(hazards, inst) - since) for inst, since in before]  # When it ended, and expires.
    looks_across = hazards.vector_to_memory_across_f64 or hazards.accumulator_move_to_memory
    for inst in block:
        if inst.unit not in MARKERS:
            recent = [entry for entry in recent if entry[2] > now]
            ready = _across(hazards, recent, inst) if looks_across and inst.unit in _MEMORY else 0
            touched = inst.reads | inst.writes
            for first, ended, _ in recent:
                if first.writes & touched or first.unit in VECTOR_MEMORY:
                    ready = max(ready, ended + distance(hazards, first, inst))
            while now < ready:
                states = min(ready - now, MAX_NOP_STATES)
                code.append(Inst("s_nop", Unit.NOP, uses=(states - 1,)))
                now += states
            now += 1
            if reach := _reach(hazards, inst):
                recent.append((inst, now, now + reach))
        code.append(inst)
    return code, frozenset((inst, now - ended) for inst, ended, expires in recent if expires > now)
