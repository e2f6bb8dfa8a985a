"""Reaches vector registers beyond v255, which an instruction's fields cannot name.

A mode holds two more bits for each of the three sources and for the result, and the text names only the low eight:

    s_set_vgpr_msb 0x50
    v_wmma_f32_16x16x32_f16 v[0:7] /*v[256:263]*/, v[8:15], v[16:23], v[0:7] /*v[256:263]*/

The mode is zero wherever paths meet. The upper byte of the operand repeats the old mode, as LLVM's does.
"""

from dataclasses import replace

from gemmsmith.backends.amdgpu.machine import BANK_REGISTERS, Inst, Program, Ref, Source, Unit

_RESULT = 3  # The field after those of the sources.


def switch_banks(program: Program) -> Program:
    if program.used["v"] <= BANK_REGISTERS:
        return program
    needs = [_needed(inst) for inst in program.code]
    wishes, wish = [], 0  # For each field, what the next instruction that cares about it needs.
    for bits, cares in reversed(needs):
        wish = (wish & ~cares) | bits
        wishes.append(wish)
    code, mode = [], 0
    for inst, (bits, cares), wish in zip(program.code, needs, reversed(wishes), strict=True):
        if mode & cares != bits:
            code.append(Inst("s_set_vgpr_msb", Unit.SALU, uses=(hex((mode << 8) | wish),)))
            mode = wish
        code.append(inst)
    return replace(program, code=code)


def _fields(inst: Inst) -> dict[int, Source]:
    """A matrix instruction's scales have no field, and so must lie in the first bank."""
    if inst.op.startswith("buffer_") and inst.uses:  # The data is named once, as the result, whichever way it moves.
        *data, address = (inst.defs + inst.uses)[:-2]
        return {0: address, _RESULT: data[0]}
    return dict(enumerate(inst.uses[:_RESULT])) | ({_RESULT: inst.defs[0]} if inst.defs else {})


def _needed(inst: Inst) -> tuple[int, int]:
    """Return the bits of the mode, and which of them matter."""
    if inst.unit is Unit.LABEL or inst.unit is Unit.BRANCH:
        return 0, 0xFF
    bits = cares = 0
    for field, ref in _fields(inst).items():
        if type(ref) is Ref and ref.reg.file == "v":
            bits |= ((ref.reg.index + ref.offset) // BANK_REGISTERS) << (2 * field)
            cares |= 3 << (2 * field)
    return bits, cares
