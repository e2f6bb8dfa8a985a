"""Multiplies: matrix instructions, dense, scaled or sparse, and what each lane does for itself."""

from gemmsmith.backends.amdgpu.machine import Ref, Unit
from gemmsmith.backends.amdgpu.select.emitter import Emitter, selects
from gemmsmith.errors import Unsupported
from gemmsmith.ir import Op
from gemmsmith.targets import MatrixInstruction


@selects("multiply")
def _multiply(e: Emitter, op: Op) -> None:
    instruction, acc = op.attrs["instruction"], e.place(op.args[0])
    operands = [e.in_vector(e.source(value), value.type.words) for value in op.args[1:]]
    is_matrix, start = instruction.d.threads > 1, len(e.code)
    if (acc.reg.file == "a") != is_matrix and (not is_matrix or e.target.only_accumulator_registers):
        needed = "accumulator" if is_matrix else "ordinary"
        raise Unsupported(f"on {e.target.name} this instruction adds only into {needed} registers; keep the sum there")
    if is_matrix:
        _in_wave(e, op, acc, operands)
    else:
        _in_lane(e, instruction, acc, *operands)
    for inst in e.code[start:]:
        inst.multiply = instruction


def _in_wave(e: Emitter, op: Op, acc: Ref, operands: list[Ref]) -> None:
    """Scales follow the addend. A sparse instruction adds in place, and names its indices instead."""
    (a, b, *extras), instruction, starts = operands, op.attrs["instruction"], op.attrs["starts"]
    inst = e.emit(instruction.mnemonic, Unit.MATRIX, (acc,), (a, b, 0 if e.adds_to_zero(op) else acc, *extras))
    if instruction.is_sparse:
        inst.uses, inst.implied = (a, b, *extras), (acc,)
    inst.modifiers = f"{_selectors(e, instruction, starts)} {instruction.modifiers}".strip()


def _selectors(e: Emitter, instruction: MatrixInstruction, starts: list[int]) -> str:
    """Return the fields that say which part of a register holds scales or indices that do not fill it."""
    if min(instruction.scale_or_index_bytes, default=4) >= 4:
        return ""
    if instruction.is_sparse:
        return f"{e.dialect.index_selector}:{starts[0] // instruction.scale_or_index_bytes[0]}" if starts[0] else ""
    a, b = starts
    return f"op_sel:[{a % 2},{b % 2},0] op_sel_hi:[{a // 2},{b // 2},0]"


def _in_lane(e: Emitter, instruction: MatrixInstruction, acc: Ref, a: Ref, b: Ref) -> None:
    if instruction.mnemonic and instruction.n == 1:
        e.emit(instruction.mnemonic, Unit.DOT, (acc,), (a, b, acc)).modifiers = instruction.modifiers
    elif instruction.mnemonic:
        for column in range(2):
            sums = acc.part(column * a.size, a.size)
            inst = e.emit(instruction.mnemonic, Unit.VALU, (sums,), (a, b, sums))
            inst.modifiers = f"op_sel:[0,{column},0] op_sel_hi:[1,{column},1]"
    elif instruction.acc_type.kind == "int":  # The factors were 8-bit.
        e.valu("v_mad_i32_i24", acc, a, b, acc)
    elif instruction.acc_type.name == "f32" and "v_fmac_f32" in e.target.extras:
        e.valu("v_fmac_f32", acc, a, b).implied = (acc,)
    else:
        e.valu(f"v_fma_{instruction.acc_type}", acc, a, b, acc)
