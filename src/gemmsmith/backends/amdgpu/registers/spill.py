"""Parks scalar registers in the lanes of vector registers, when there are too few.

    s_mul_i32 s7, s4, s5                      v_readlane_b32 s9, v40, 3
    v_writelane_b32 v40, s7, 3      ...       s_add_u32 s2, s2, s9

Both instructions ignore the lane mask and keep SCC, so they can go anywhere.
"""

from dataclasses import replace

import numpy as np

from gemmsmith.backends.amdgpu.machine import Inst, Program, Ref, Reg, Source, Unit, new
from gemmsmith.backends.amdgpu.registers.lives import Life

HOT_MENTION_COST = 1000
REUSE_DISTANCE = 8  # Instructions for which a value that was fetched back stays in its scalar register.


def spill_scalars(program: Program, lives: dict[Reg, Life], limit: int) -> Program:
    """So that no more than `limit` are alive at once, if spilling can achieve that."""
    lanes: dict[Reg, list[tuple[Ref, int]]] = {}
    taken, holder = 0, new("v")
    for reg in sorted(_victims(program, lives, limit), key=lambda reg: lives[reg].start):
        if taken + reg.size > program.target.lanes:
            taken, holder = 0, new("v")
        lanes[reg] = [(holder, taken + word) for word in range(reg.size)]
        taken += reg.size
    return replace(program, code=_rewritten(program.code, lanes))


def _victims(program: Program, lives: dict[Reg, Life], limit: int) -> list[Reg]:
    """Choose, at the most crowded point, the register that is mentioned least for the length of its life, and so on."""
    scalars = {reg: life for reg, life in lives.items() if reg.file == "s"}
    cost = {reg: life.mentions for reg, life in scalars.items() if not reg.fixed and life.end - life.start > 2}
    labels = program.label_positions()
    for loop in (loop for loop in program.loops if loop.hot):
        for inst in program.code[labels[loop.head] : labels[loop.end]]:
            for ref in inst.read + inst.written:
                if ref.reg in cost:
                    cost[ref.reg] += HOT_MENTION_COST
    pressure = np.zeros(len(program.code) + 1, int)
    for reg, life in scalars.items():
        pressure[life.start : life.end + 1] += reg.size
    candidates = sorted(cost, key=lambda reg: cost[reg] / (lives[reg].end - lives[reg].start))
    victims = []
    while pressure[peak := int(pressure.argmax())] > limit:
        victim = next((reg for reg in candidates if lives[reg].start < peak < lives[reg].end), None)
        if victim is None:
            break
        candidates.remove(victim)
        victims.append(victim)
        pressure[lives[victim].start + 1 : lives[victim].end] -= victim.size
    return victims


def _rewritten(code: list[Inst], lanes: dict[Reg, list[tuple[Ref, int]]]) -> list[Inst]:
    result: list[Inst] = []
    fetched: dict[Ref, tuple[Ref, int]] = {}

    def use(source: Source) -> Source:
        if type(source) is not Ref or source.reg not in lanes:
            return source
        if source not in fetched or len(result) - fetched[source][1] > REUSE_DISTANCE:
            copy = new("s", source.size)
            for word, place in zip(copy.words, lanes[source.reg][source.offset :], strict=False):
                result.append(Inst("v_readlane_b32", Unit.VALU, (word,), place))
            fetched[source] = copy, len(result)
        return fetched[source][0]

    for inst in code:
        if inst.unit is Unit.LABEL:
            fetched.clear()
        if not any(ref.reg in lanes for ref in inst.read + inst.written):
            result.append(inst)
        elif inst.unit is Unit.COMMENT:  # Where a variable's life begins.
            result.append(replace(inst, tied=(lanes[inst.tied[0].reg][0][0],)))
        else:
            copies = {ref: new("s", ref.size) for ref in inst.written if ref.reg in lanes}
            defs = tuple(copies.get(ref, ref) if isinstance(ref, Ref) else ref for ref in inst.defs)
            uses = tuple(map(use, inst.uses))
            result.append(replace(inst, defs=defs, uses=uses))
            for ref, copy in copies.items():
                fetched.clear()
                for word, (holder, lane) in zip(copy.words, lanes[ref.reg][ref.offset :], strict=False):
                    result.append(Inst("v_writelane_b32", Unit.VALU, (holder,), (word, lane), masked=True))
    return result
