"""Fewer and shorter instructions for the same results. An epilogue repeats each of these hundreds of times.

v_cvt_f32_f16 t, h     v_fma_f32 d, a, t, c    ->  v_fma_mix_f32 d, a, h, c
v_mul_f32 t, x, y      v_fma_f32 d, a, b, t    ->  v_mul_f32 d, x, y      v_fmac_f32 d, a, b
v_lshrrev_b32 t, 16, x v_and_b32 d, 1, t       ->  v_bfe_u32 d, x, 16, 1
s_and_b64 m, p, q      v_cndmask_b32 d, 0, x, m    with VCC as m, which halves the second
"""

from collections import Counter
from dataclasses import replace

from gemmsmith.arithmetic import is_power_of_two
from gemmsmith.backends.amdgpu.machine import VCC, VCC_LO, Inst, Program, Ref, Reg, Source, Unit, file_of, is_literal


class _Fusing:
    def __init__(self, program: Program) -> None:
        self.code: list[Inst | None] = list(program.code)
        self.defs = Counter(ref.reg for inst in program.code for ref in inst.defs + inst.tied if type(ref) is Ref)
        self.uses = Counter(ref.reg for inst in program.code for ref in inst.uses + inst.implied if type(ref) is Ref)
        self.made_at: dict[Reg, int] = {}  # Within this block.

    def maker(self, source: Source) -> tuple[int, Inst] | None:
        """Return the instruction of this block that made a value for this one use."""
        if type(source) is not Ref or source.reg not in self.made_at or source.size != source.reg.size:
            return None
        index = self.made_at[source.reg]
        inst = self.code[index]
        return (index, inst) if inst and self.defs[source.reg] == self.uses[source.reg] == 1 else None

    def never_changes(self, source: Source) -> bool:
        return type(source) is Ref and self.defs[source.reg] == 1

    def mixed(self, inst: Inst) -> Inst | None:
        sources, is_half, is_high = list(inst.uses), [0, 0, 0], [0, 0, 0]
        for position, source in enumerate(sources if all(type(source) is Ref for source in sources) else ()):
            found = self.maker(source)
            if found and found[1].op.startswith("v_cvt_f32_f16") and self.never_changes(found[1].uses[0]):
                self.code[found[0]], sources[position] = None, found[1].uses[0]
                is_half[position], is_high[position] = 1, int("WORD_1" in found[1].modifiers)
        if not any(is_half):
            return None
        modifiers = f"op_sel:{is_high} op_sel_hi:{is_half}".replace(", ", ",")
        return replace(inst, op="v_fma_mix_f32", uses=tuple(sources), modifiers=modifiers)

    def accumulating(self, inst: Inst) -> Inst | None:
        (a, b, addend), result = inst.uses, inst.written[0]
        found, (a, b) = self.maker(addend), (a, b) if file_of(b) == "v" else (b, a)
        if not (found and found[1].unit is Unit.VALU and file_of(addend) == file_of(b) == "v"):
            return None
        if not self.never_changes(result) or found[1].implied or found[1].masked != inst.masked:
            return None
        self.code[found[0]] = replace(found[1], defs=(result, *found[1].defs[1:]))
        return replace(inst, op="v_fmac_f32", uses=(a, b), implied=(result,))

    def bit_field(self, inst: Inst) -> Inst | None:
        mask, found = inst.uses[0], self.maker(inst.uses[1])
        if not (isinstance(mask, int) and is_power_of_two(mask + 1) and mask < 2**31):
            return None
        if not (found and found[1].op == "v_lshrrev_b32" and self.never_changes(word := found[1].uses[1])):
            return None
        if not isinstance(shift := found[1].uses[0], int) or shift + mask.bit_length() > 32:
            return None
        self.code[found[0]] = None
        return replace(inst, op="v_bfe_u32", uses=(word, shift, mask.bit_length()))


def shrink(program: Program) -> Program:
    """Shrink the instructions. It is for code outside hot loops, whose order is final."""
    f, target, labels = _Fusing(program), program.target, program.label_positions()
    hot = {i for loop in program.loops if loop.hot for i in range(labels[loop.head], labels[loop.end])}
    vcc = VCC if target.lanes == 64 else VCC_LO
    needs_waits = target.hazards.waits_for_scalar_writes or target.hazards.waits_between_halves
    vcc_free_from = len(f.code) if needs_waits or not target.dialect.plain_adds else 0  # Without those, adds write it.
    for index, inst in enumerate(program.code):
        if inst.unit is Unit.LABEL or inst.unit is Unit.BRANCH or index in hot:
            f.made_at.clear()
            continue
        if inst.op == "v_fma_f32" and not inst.multiply:
            mixed = f.mixed(inst) if "v_fma_mix_f32" in target.extras else None
            f.code[index] = mixed or (f.accumulating(inst) if "v_fmac_f32" in target.extras else None) or inst
        elif inst.op == "v_and_b32":
            f.code[index] = f.bit_field(inst) or inst
        elif inst.op == "v_cndmask_b32" and file_of(inst.uses[1]) == "v" and not is_literal(inst.uses[0]):
            found = f.maker(inst.uses[2])
            if found and found[0] >= vcc_free_from and found[1].op.startswith(("v_cmp", "s_and_b", "s_or_b")):
                f.code[found[0]] = replace(found[1], defs=(vcc,))
                f.code[index], vcc_free_from = replace(inst, uses=(*inst.uses[:2], vcc)), index
        if inst.defs and type(inst.defs[0]) is Ref:
            f.made_at[inst.defs[0].reg] = index
    return replace(program, code=[inst for inst in f.code if inst])
