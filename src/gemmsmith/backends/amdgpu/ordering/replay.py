"""Keeps memory instructions safe to run again after a page fault.

gfx9 replays a run of adjacent memory instructions, so a run is broken wherever it would spoil its own operands.

gfx1250 replays any whose address has yet to be translated, and counts those. So nothing may overwrite what such an
instruction reads, the lane mask included, before a wait on that counter. These rules are LLVM 22's:

- Vector accesses are translated in order and scalar ones are not. One of either kind drains those of the other.
- A load that has returned has been translated.
- An atomic must not be replayed along with an earlier access.
"""

from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

from gemmsmith.backends.amdgpu.machine import EXEC_BIT, MARKERS, VECTOR_MEMORY, Inst, Program, Unit
from gemmsmith.backends.amdgpu.ordering.flow import rewrite_blocks
from gemmsmith.targets.amd_dialects import Dialect

_STORE_BIT = EXEC_BIT << 1  # Marks the accesses that the load counter does not count. No register has it.


class Untranslated(NamedTuple):
    vector: tuple[int, ...] = ()  # The registers that each access reads, youngest first.
    scalar: int = 0


def protect_replays(program: Program) -> Program:
    dialect = program.target.dialect
    if "translation" in dialect.counters:
        return replace(program, code=rewrite_blocks(program.code, Untranslated(), partial(_await, dialect), _merge))
    return replace(program, code=_break_runs(program.code)) if program.target.replays_accesses else program


def _break_runs(code: list[Inst]) -> list[Inst]:
    """A run must not overwrite what it reads, nor store after loading."""
    result, kind, reads, writes = [], 0, 0, 0
    for inst in code:
        if inst.unit not in MARKERS:
            mine = 1 if inst.unit in VECTOR_MEMORY else 2 * (inst.unit is Unit.SCALAR_LOAD)
            if mine and mine == kind and writes:
                stores = inst.unit in (Unit.STORE, Unit.COPY) or "atomic" in inst.op
                if stores or (writes | inst.writes) & (reads | inst.reads):
                    result.append(Inst("s_nop", Unit.NOP, uses=(0,)))
                    kind = 0
            reads, writes = (reads | inst.reads, writes | inst.writes) if mine == kind else (inst.reads, inst.writes)
            kind = mine
        result.append(inst)
    return result


def _merge(a: Untranslated, b: Untranslated) -> Untranslated:
    return Untranslated(tuple(x | y for x, y in zip_longest(a.vector, b.vector, fillvalue=0)), a.scalar | b.scalar)


def _await(dialect: Dialect, block: list[Inst], state: Untranslated) -> tuple[list[Inst], Untranslated]:
    counter = dialect.counters["translation"]
    code = list[Inst]()
    vector, scalar = state
    loads, scalars = dialect.counters["load"].name, dialect.counters["scalar"].name
    for inst in block:
        is_access = inst.unit in (Unit.LOAD, Unit.STORE) and inst.reads
        if (counts := inst.counts or {}).get(scalars) == 0 or is_access:
            scalar = 0
        if loads in counts and not any(read & _STORE_BIT for read in vector):
            vector = vector[: counts[loads]]
        if inst.unit is Unit.SCALAR_LOAD:
            vector = ()
        written = inst.writes | (EXEC_BIT * inst.sets_lanes)
        if written & scalar or (vector and is_access and "atomic" in inst.op):
            count: int | None = 0
        else:
            count = None if is_access else next((age for age, read in enumerate(vector) if read & written), None)
        if count is not None:
            code.append(Inst(counter.form, Unit.WAIT, counts={counter.name: count}))
            vector, scalar = vector[:count], scalar if count else 0
        if is_access:
            vector = (inst.reads | EXEC_BIT | (_STORE_BIT * (inst.unit is Unit.STORE)), *vector)
            if len(vector) > counter.largest:  # The counter cannot tell older ones apart.
                vector = (*vector[:-2], vector[-2] | vector[-1])
        elif inst.unit is Unit.SCALAR_LOAD:
            scalar |= inst.reads
        code.append(inst)
    return code, Untranslated(vector, scalar)
