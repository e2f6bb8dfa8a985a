"""Instructions that change a number's type, or rearrange bytes."""

import struct

from gemmsmith.backends.amdgpu.machine import Ref, Source, new
from gemmsmith.backends.amdgpu.select.arithmetic import integer
from gemmsmith.backends.amdgpu.select.emitter import Emitter, selects
from gemmsmith.ir import I32, Op
from gemmsmith.problem.dtypes import F16, DType
from gemmsmith.targets.amd_instructions import FP8_NAMES


@selects("convert", "truncate_unsigned")
def _convert(e: Emitter, op: Op) -> None:
    source, value, x = op.args[0], op.results[0], e.source(op.args[0])
    if op.name == "convert" and value.type is I32:  # The conversion itself truncates.
        e.valu(f"v_rndne_{source.type}", rounded := new("v", source.type.words), x)
        x = rounded
    e.valu(f"v_cvt_{value.type if op.name == 'convert' else 'u32'}_{source.type}", e.place(value), x)


@selects("permute")
def _permute(e: Emitter, op: Op) -> None:
    low, high = map(e.source, op.args)
    e.valu("v_perm_b32", e.place(op.results[0]), high, low, int.from_bytes(bytes(op.attrs["picks"]), "little"))


@selects("pack")
def _pack(e: Emitter, op: Op) -> None:
    dtype = op.attrs["dtype"]
    result = e.place(op.results[0])
    numbers = [e.source(arg) for arg in op.args]
    if dtype.is_fp8:
        numbers = [_saturated(e, number, dtype) for number in numbers]
        e.valu(f"v_cvt_pk_{FP8_NAMES[dtype]}_f32", result, numbers[0], numbers[-1])
    elif dtype is not F16 or "v_cvt_pk_f16_f32" in e.target.extras:
        e.valu(f"v_cvt_pk_{dtype}_f32", result, numbers[0], numbers[-1])
    else:
        halves = [new("v") for _ in numbers] if len(numbers) == 2 else [result]
        for half, number in zip(halves, numbers, strict=True):
            e.valu("v_cvt_f16_f32", half, number, short=True)
        if len(halves) == 2:
            e.valu("v_perm_b32", result, halves[1], halves[0], 0x05040100)


def _saturated(e: Emitter, number: Source, dtype: DType) -> Ref:
    """The conversion overflows to NaN or infinity, and the median loses NaN, so that is put back."""
    low, high = struct.unpack("<II", struct.pack("<ff", -dtype.largest, dtype.largest))
    number, clamped, is_nan = e.in_vector(number), new("v"), e.new_mask()
    e.valu("v_cmp_u_f32", is_nan, number, number)
    e.valu("v_med3_f32", clamped, number, low, high)
    e.valu("v_cndmask_b32", clamped, clamped, number, is_nan)
    return clamped


@selects("unpack")
def _unpack(e: Emitter, op: Op) -> None:
    dtype, position = op.attrs["dtype"], op.attrs["position"]
    result, word = e.place(op.results[0]), e.in_vector(e.source(op.args[0]))
    opcode = f"v_cvt_f32_{FP8_NAMES.get(dtype, dtype.name)}"
    if dtype.is_fp8:  # LLVM avoids the plain form on gfx942, where it is unreliable.
        suffix, choice = ("sdwa", "src0_sel:BYTE_") if e.dialect.byte_selects else ("e64", "byte_sel:")
        e.valu(f"{opcode}_{suffix}", result, word).modifiers = f"{choice}{position}"
    elif position and e.dialect.byte_selects:
        e.valu(f"{opcode}_sdwa", result, word).modifiers = "dst_sel:DWORD dst_unused:UNUSED_PAD src0_sel:WORD_1"
    else:
        e.valu(opcode, result, integer(e, "shr", new("v"), word, 16) if position else word)
