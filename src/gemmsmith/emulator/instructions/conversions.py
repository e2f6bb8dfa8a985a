"""Conversions between number formats."""

from typing import Any

import ml_dtypes
import numpy as np

from gemmsmith.emulator.chips import Chip
from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.decoder import BF16, F16, F32, I16, I32, TYPES, U8, U16, U32, U64, Decoder, implements
from gemmsmith.emulator.instructions.functions import saturated
from gemmsmith.emulator.instructions.vector import define
from gemmsmith.emulator.memory import Array
from gemmsmith.emulator.steps import Run

_PAIRS = "f32_i32 f32_u32 f64_i32 f64_u32 f32_f16 f32_f64 f16_i16 f16_u16"


def small_float(chip: Chip, name: str) -> Any:
    """Return the chip's meaning of fp8 or bf8."""
    if name == "fp8":
        return ml_dtypes.float8_e4m3fnuz if chip.fnuz else ml_dtypes.float8_e4m3fn
    return ml_dtypes.float8_e5m2fnuz if chip.fnuz else ml_dtypes.float8_e5m2


def paired(low: Array, high: Array) -> Array:
    """Return two values side by side in an integer of twice their size."""
    narrow, wide = f"u{low.itemsize}", f"u{2 * low.itemsize}"
    pair: Array = low.view(narrow).astype(wide) | high.view(narrow).astype(wide) << (8 * low.itemsize)
    return pair


def _toward_zero(value: Array) -> Array:
    nearest = value.astype(F16)
    return np.where(np.abs(nearest) > np.abs(value), np.nextafter(nearest, F16(0)), nearest)


def _define_plain() -> None:
    for pair in _PAIRS.split():
        for result, source in (pair.split("_"), pair.split("_")[::-1]):
            convert = (lambda a: a) if result[0] == "f" else saturated(TYPES[result])
            define(f"v_cvt_{result}_{source}", (TYPES[result], TYPES[source]), convert)
    define("v_cvt_f32_bf16", (F32, BF16), lambda a: a)
    define("v_cvt_i32_i16", (I32, I16), lambda a: a)
    define("v_cvt_u32_u16", (U32, U16), lambda a: a)
    for byte in range(4):
        define(f"v_cvt_f32_ubyte{byte}", (F32, U32), lambda a, byte=byte: a >> (8 * byte) & 0xFF)
    define("v_pack_b32_f16", (U32, F16, F16), paired)
    for name, dtype in (("f16", F16), ("bf16", BF16)):
        define(f"v_cvt_pk_{name}_f32", (U32, F32, F32), lambda a, b, t=dtype: paired(a.astype(t), b.astype(t)))
    for opcode in ("v_cvt_pkrtz_f16_f32", "v_cvt_pk_rtz_f16_f32"):
        define(opcode, (U32, F32, F32), lambda a, b: paired(_toward_zero(a), _toward_zero(b)))
    for s in "iu":
        narrow = saturated(TYPES[f"{s}16"])
        define(f"v_cvt_pk_{s}16_{s}32", (U32, *[TYPES[f"{s}32"]] * 2), lambda a, b, f=narrow: paired(f(a), f(b)))


@implements("v_cvt_f32_fp8", "v_cvt_f32_bf8")
def _widen_byte(d: Decoder) -> Run:
    dtype, shift = small_float(d.chip, d.opcode[-3:]), 8 * d.number("byte_sel", 0, 3)
    write, read = d.result(0, F32), d.source(1)
    return lambda c: write(c, (read(c) >> shift).astype(U8).view(dtype))


@implements("v_cvt_pk_f32_fp8", "v_cvt_pk_f32_bf8")
def _widen_two_bytes(d: Decoder) -> Run:
    dtype = small_float(d.chip, d.opcode[-3:])
    write = d.result(0, U64)
    read = d.source(1, U16)
    return lambda c: write(c, paired(*((read(c) >> shift).astype(U8).view(dtype).astype(F32) for shift in (0, 8))))


@implements("v_cvt_scalef32_pk_f16_fp4", "v_cvt_scalef32_pk_bf16_fp4")
def _widen_two_nibbles(d: Decoder) -> Run:
    """op_sel names the byte, in binary. Of the scale, only the exponent counts."""
    dtype, (low, high) = TYPES[d.opcode.split("_")[4]], d.switches("op_sel")[:2]
    write, codes, scale = d.result(0, U32), d.source(1), d.source(2)

    def run(c: Cohort) -> None:
        factor = (scale(c) >> 23).astype(U8).view(ml_dtypes.float8_e8m0fnu).astype(F32)
        nibbles = (((codes(c) >> (8 * low + 16 * high + shift)) & 0xF).astype(U8) for shift in (0, 4))
        write(c, paired(*((each.view(ml_dtypes.float4_e2m1fn).astype(F32) * factor).astype(dtype) for each in nibbles)))

    return run


@implements("v_cvt_pk_fp8_f32", "v_cvt_pk_bf8_f32")
def _narrow_two(d: Decoder) -> Run:
    dtype = small_float(d.chip, d.opcode[9:12])
    a = d.source(1, F32)
    b = d.source(2, F32)
    write = d.result(0, U16, keeps_high=True)

    def run(c: Cohort) -> None:
        write(c, paired(a(c).astype(dtype), b(c).astype(dtype)))

    return run


_define_plain()
