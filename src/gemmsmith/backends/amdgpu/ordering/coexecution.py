"""Pads with `v_nop` where vector arithmetic runs beside a longer instruction, as it does on gfx1250.

A matrix or transcendental instruction goes on reading its sources and writing its result while the next few vector
instructions run. Only those count towards the distance; scalar and memory instructions, and `s_nop`, do not.
"""

from dataclasses import replace
from functools import partial

from gemmsmith.backends.amdgpu.machine import SCALAR_BITS, VECTOR_ALU, Inst, Program, Unit
from gemmsmith.backends.amdgpu.ordering.flow import rewrite_blocks
from gemmsmith.targets.amd_hazards import Hazards

Running = frozenset[tuple[Inst, int]]  # With the vector instructions since each.


def separate_vector_work(program: Program) -> Program:
    hazards = program.target.hazards
    if not hazards.coexecutes:
        return program
    return replace(program, code=rewrite_blocks(program.code, Running(), partial(_pad, hazards), frozenset.union))


def _beside(hazards: Hazards, inst: Inst) -> int:
    """Return the vector instructions that may run before it has finished."""
    if inst.unit is Unit.MATRIX and inst.multiply:
        return hazards.beside_matrix(inst.multiply)
    return int(inst.unit is Unit.TRANSCENDENTAL)


def vector_distance(hazards: Hazards, first: Inst, second: Inst) -> int:
    """Return the vector instructions that must lie between the two."""
    if first.unit is second.unit is Unit.MATRIX:
        return (_beside(hazards, first) + 1) * bool(first.writes & second.reads & ~second.writes)
    touched = (first.writes & second.reads) | ((first.reads | first.writes) & second.writes)
    return _beside(hazards, first) * bool(touched & ~SCALAR_BITS and first.unit is not second.unit)


def _pad(hazards: Hazards, block: list[Inst], before: Running) -> tuple[list[Inst], Running]:
    code, running = [], list(before)
    for inst in block:
        if inst.unit in VECTOR_ALU or inst.unit is Unit.MATRIX:
            missing = max([0, *(vector_distance(hazards, first, inst) - since for first, since in running)])
            code += [Inst("v_nop", Unit.VALU) for _ in range(missing)]
            aged = ((first, since + missing + 1) for first, since in running)
            running = [(first, since) for first, since in aged if since <= _beside(hazards, first)]
            if inst.unit in (Unit.MATRIX, Unit.TRANSCENDENTAL):
                running.append((inst, 0))
        code.append(inst)
    return code, frozenset(running)
