"""gfx1250's vector registers past v255.

An operand field holds 8 bits. `s_set_vgpr_msb` supplies two more for each of four fields, until the next one: after
`s_set_vgpr_msb 0x41`, `v_mov_b32 v1, v2` copies v258 to v257. The mode is followed through the text before anything
runs, so that each instruction is decoded once, with the registers that it really names.
"""

import re

from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.parser import Instruction, Program
from gemmsmith.emulator.registers import BANK, BANKED, Register

_SOURCE_0, _SOURCE_1, _SOURCE_2, _RESULT = range(4)
_WITH_SCALAR_RESULT = re.compile(r"v_\w+_co_|v_div_scale")  # It comes second, and has no field.


def _fields(inst: Instruction) -> tuple[int | None, ...]:
    """Return the field of each operand. Operands past these, such as scales, are always in the first bank."""
    opcode, sources = inst.opcode, (_SOURCE_0, _SOURCE_1, _SOURCE_2)
    if opcode.startswith("buffer_"):
        return _RESULT, _SOURCE_0
    if "async" in opcode:
        return (_RESULT, _SOURCE_0) if "to_lds" in opcode else sources
    if opcode.startswith(("ds_", "global_", "cluster_")):
        returns = re.search("_load|_read|_rtn|permute|swizzle", opcode) or "RETURN" in inst.modifiers.get("th", "")
        return (_RESULT, *sources) if returns else sources
    if opcode.startswith("v_cmp") and len(inst.operands) == 2:
        return sources
    if "fmamk" in opcode:
        return _RESULT, _SOURCE_0, None, _SOURCE_2
    return (_RESULT, None, *sources) if _WITH_SCALAR_RESULT.match(opcode) else (_RESULT, *sources)


def _widened(inst: Instruction, mode: int) -> Instruction:
    operands, fields = list(inst.operands), dict(enumerate(_fields(inst)))
    for index, operand in enumerate(operands):
        if isinstance(operand, Register) and operand.file == "v":
            if operand.first >= BANK:
                raise Fault("bad operand", "this chip has no accumulation registers")
            bank = 0 if (field := fields.get(index)) is None else mode >> (2 * field) & 3
            operands[index] = operand._replace(first=BANKED + BANK * bank + operand.first)
    return inst._replace(operands=tuple(operands), partner=inst.partner and _widened(inst.partner, mode))


def _modes(program: Program) -> list[set[int]]:
    """Return every mode with which a wave may reach each instruction."""
    modes, reached = [set[int]() for _ in program.instructions], [(0, 0)]
    while reached:
        index, mode = reached.pop()
        if index >= len(modes) or mode in modes[index]:
            continue
        modes[index].add(mode)
        _, opcode, operands, *_ = program.instructions[index]
        if opcode == "s_set_vgpr_msb" and operands and isinstance(operands[0], int):
            mode = operands[0] & 0xFF  # The high byte only records the mode before.
        if opcode == "s_setreg_imm32_b32" and operands and isinstance(operands[0], int):
            # Whichever field of MODE it names, it also sets the banks from bits 19 to 12, the result's first.
            mode = operands[0] >> 14 & 0x3F | (operands[0] >> 12 & 3) << 6
        if "branch" in opcode and operands and operands[0] in program.labels:
            reached.append((program.labels[str(operands[0])], mode))
        if opcode not in ("s_branch", "s_endpgm"):
            reached.append((index + 1, mode))
    return modes


def with_banks(program: Program) -> list[Instruction]:
    instructions = []
    for inst, modes in zip(program.instructions, _modes(program), strict=True):
        try:
            first, *others = (_widened(inst, mode) for mode in modes or {0})
            if any(other != first for other in others):
                raise Fault("unsupported", "two paths reach this instruction with different s_set_vgpr_msb modes")
        except Fault as fault:
            fault.line = inst.line
            raise
        instructions.append(first)
    return instructions
