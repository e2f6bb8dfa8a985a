"""Lets a branch reach further than its 16-bit field, by way of islands that only pass it on."""

from dataclasses import replace
from itertools import count

from gemmsmith.backends.amdgpu.machine import Inst, Program, Unit

LONGEST_INSTRUCTION_BYTES = 16
REACH = 4 * (2**15 - 1) // LONGEST_INSTRUCTION_BYTES  # In instructions.


def shorten_branches(program: Program, reach: int = REACH) -> Program:
    code, numbers = list(program.code), count(1)
    while len(code) > reach:
        labels = {inst.op: index for index, inst in enumerate(code) if inst.unit is Unit.LABEL}
        jumps = (
            (i, labels[str(inst.uses[0])]) for i, inst in enumerate(code) if inst.unit is Unit.BRANCH and inst.uses
        )
        if not (far := next(((at, to) for at, to in jumps if abs(to - at) > reach), None)):
            break
        (at, to), number = far, next(numbers)
        island, past = f".Lisland_{number}", f".Lpast_island_{number}"
        onward, code[at] = code[at].uses, replace(code[at], uses=(island,))
        place = at + (1 if to > at else -1) * min(reach * 3 // 4, abs(to - at) // 2)
        code[place:place] = [
            Inst("s_branch", Unit.BRANCH, uses=(past,)),
            Inst(island, Unit.LABEL),
            Inst("s_branch", Unit.BRANCH, uses=onward),
            Inst(past, Unit.LABEL),
        ]
    return replace(program, code=code)
