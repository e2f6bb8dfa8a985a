"""RDNA's hazards, which an instruction that waits settles, rather than distance. The rules are LLVM 22's.

- A matrix result that is the next matrix instruction's factor needs a vector instruction in between.
- On gfx110x, vector arithmetic must wait before it reads a transcendental result.
- On gfx12, once vector arithmetic has read a pair of scalar registers, a new value in them must be waited for.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from gemmsmith.backends.amdgpu.machine import (
    SCALAR_FROM_SCALAR,
    SCALAR_FROM_VECTOR,
    VECTOR_ALU,
    VECTOR_MEMORY,
    VECTOR_RESULTS,
    Inst,
    Program,
    Unit,
    dependency_wait,
    new,
)
from gemmsmith.backends.amdgpu.ordering.flow import rewrite_blocks
from gemmsmith.targets.amd_hazards import Hazards

_ORDINARY = new("s", 106, fixed=0).bits
_EVEN = _ORDINARY // 3


class Unsettled(NamedTuple):
    """Sets of registers."""

    matrix: int = 0
    transcendental: int = 0
    watched: int = 0  # Scalar pairs that vector arithmetic has read.
    from_scalar: int = 0
    from_vector: int = 0


def settle_dependencies(program: Program) -> Program:
    hazards = program.target.hazards
    if hazards.counts_wait_states or hazards.coexecutes:
        return program
    return replace(program, code=rewrite_blocks(program.code, Unsettled(), partial(_settle, hazards), _merge))


def _merge(a: Unsettled, b: Unsettled) -> Unsettled:
    return Unsettled(*(x | y for x, y in zip(a, b, strict=True)))


def _settle(hazards: Hazards, block: list[Inst], state: Unsettled) -> tuple[list[Inst], Unsettled]:
    code: list[Inst] = []
    matrix, transcendental, watched, from_scalar, from_vector = state
    for inst in block:
        is_vector, fields = inst.unit in VECTOR_ALU or inst.unit is Unit.MATRIX, 0
        if inst.unit is Unit.MATRIX and matrix & inst.reads & ~inst.writes:
            code.append(Inst("v_nop", Unit.VALU))
        if is_vector:
            matrix = inst.writes if inst.unit is Unit.MATRIX else 0
            if inst.reads & transcendental:
                code.append(dependency_wait(VECTOR_RESULTS))
                transcendental = 0
            if inst.unit is Unit.TRANSCENDENTAL and hazards.waits_for_transcendentals:
                transcendental |= inst.writes
        if (inst.unit in VECTOR_MEMORY or inst.unit is Unit.SCALAR_LOAD) and inst.reads & _ORDINARY:
            # To read its descriptor or address it waits for all of them. A 64-bit address in each lane needs none.
            from_scalar = from_vector = 0
        elif hazards.waits_for_scalar_writes and (is_vector or inst.unit is Unit.SALU):
            if inst.reads & from_scalar:
                fields, from_scalar = SCALAR_FROM_SCALAR, 0
            if is_vector and inst.reads & from_vector:
                fields, from_vector = fields | SCALAR_FROM_VECTOR, 0
            if fields:
                code.append(replace(dependency_wait(fields), op="s_wait_alu"))
            if is_vector:
                read = inst.reads & _ORDINARY
                watched |= ((read | (read >> 1)) & _EVEN) * 3
                from_vector |= inst.writes & watched
            else:
                from_scalar |= inst.writes & watched
        code.append(inst)
    return code, Unsettled(matrix, transcendental, watched, from_scalar, from_vector)
