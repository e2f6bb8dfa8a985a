"""Scalar arithmetic."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.decoder import F16, F32, I32, I64, OPCODES, TYPES, U16, U32, U64, Decoder, implements
from gemmsmith.emulator.instructions.functions import (
    BITWISE,
    FLOAT_COMPARISONS,
    INTEGER_COMPARISONS,
    ROUNDINGS,
    bit_field,
    fused,
    leading_zeros,
    reversed_bits,
    saturated,
    trailing_zeros,
)
from gemmsmith.emulator.memory import Array
from gemmsmith.emulator.registers import EXEC, SCC, Register
from gemmsmith.emulator.steps import Run

_SCC = Register("s", SCC)


def _is_nonzero(result: Array, *sources: Array) -> Any:
    return result != 0


def _define(
    opcode: str,
    types: tuple[Any, ...],
    compute: Callable[..., Any],
    scc: Callable[..., Any] | None = None,
    *,
    takes_scc: bool = False,
    in_place: bool = False,
) -> None:
    """`types` are the result's and then the sources'. `scc` takes the result and the sources."""

    def decode(d: Decoder) -> Run:
        write = d.scalar_result(0, types[0])
        reads = [d.scalar(index, dtype) for index, dtype in enumerate(types[1:], 0 if in_place else 1)]
        reads += [d.scalar(_SCC)] if takes_scc else []
        write_scc = d.scalar_result(_SCC) if scc else write

        def run(c: Cohort) -> None:
            sources = [read(c) for read in reads]
            result = compute(*sources).astype(types[0], copy=False)
            if scc:
                write_scc(c, scc(result, *sources))
            write(c, result)

        return run

    OPCODES[opcode] = decode


def _define_comparison(opcode: str, dtype: Any, test: Callable[[Array, Array], Any]) -> None:
    def decode(d: Decoder) -> Run:
        write, a, b = d.scalar_result(_SCC), d.scalar(0, dtype), d.scalar(1, dtype)
        return lambda c: write(c, test(a(c), b(c)))

    OPCODES[opcode] = decode


def _define_short_form(opcode: str, long_form: str, *, is_signed: bool, in_place: bool = False) -> None:
    """Define the form of an instruction that has a 16-bit immediate."""

    def decode(d: Decoder) -> Run:
        value = d.immediate(1, -(2**15) if is_signed else 0, 2**16 - 1)
        value = (value + 2**15) % 2**16 - 2**15 if is_signed else value
        d.operands = (*[d.operands[0]] * (1 + in_place), value)
        return OPCODES[long_form](d)

    OPCODES[opcode] = decode


def _define_exec_update(opcode: str, dtype: Any, compute: Callable[[Array, Array], Any]) -> None:
    def decode(d: Decoder) -> Run:
        mask = Register("s", EXEC, np.dtype(dtype).itemsize // 4)
        save, source = d.scalar_result(0, dtype), d.scalar(1, dtype)
        read = d.scalar(mask, dtype)
        write = d.scalar_result(mask, dtype)
        write_scc = d.scalar_result(_SCC)

        def run(c: Cohort) -> None:
            before = read(c).copy()
            after = compute(source(c), before)
            save(c, before)
            write(c, after)
            write_scc(c, after != 0)

        return run

    OPCODES[opcode] = decode


def _long(value: Array) -> Array:
    return value.astype(I64)


def _define_integers() -> None:
    u, i = (U32,) * 3, (I32,) * 3
    _define("s_add_u32", u, operator.add, lambda r, a, b: r < a)
    _define("s_sub_u32", u, operator.sub, lambda r, a, b: b > a)
    _define("s_add_i32", i, operator.add, lambda r, a, b: _long(a) + b != r)
    _define("s_sub_i32", i, operator.sub, lambda r, a, b: _long(a) - b != r)
    _define("s_addc_u32", u, lambda a, b, c: a + b + c, lambda r, a, b, c: _long(a) + b + c != r, takes_scc=True)
    _define("s_subb_u32", u, lambda a, b, c: a - b - c, lambda r, a, b, c: _long(b) + c > a, takes_scc=True)
    _define("s_mul_i32", i, operator.mul)
    _define("s_mul_hi_u32", u, lambda a, b: (a.astype(U64) * b) >> 32)
    _define("s_mul_hi_i32", i, lambda a, b: (_long(a) * b) >> 32)
    _define("s_abs_i32", i[:2], np.abs, _is_nonzero)
    _define("s_sext_i32_i8", i[:2], lambda a: a << 24 >> 24)
    _define("s_sext_i32_i16", i[:2], lambda a: a << 16 >> 16)
    _define("s_brev_b32", u[:2], reversed_bits)
    _define("s_bfm_b32", u, lambda width, first: ((1 << (width & 31)) - 1) << (first & 31))
    _define("s_bfm_b64", (U64, U32, U32), lambda width, first: ((1 << (width & 63).astype(U64)) - 1) << (first & 63))
    for name in ("add", "sub", "mul"):
        _define(f"s_{name}_u64", (U64,) * 3, getattr(operator, name))
    for suffix, types in (("u32", u), ("i32", i)):
        _define(f"s_min_{suffix}", types, np.minimum, lambda r, a, b: a < b)
        _define(f"s_max_{suffix}", types, np.maximum, lambda r, a, b: a >= b)
    for suffix in ("u32", "i32", "u64", "i64"):
        _define(f"s_bfe_{suffix}", (TYPES[suffix], TYPES[suffix], U32), _scalar_field, _is_nonzero)
    for n in (1, 2, 3, 4):
        _define(f"s_lshl{n}_add_u32", u, lambda a, b, n=n: (a << n) + b, lambda r, a, b, n=n: (_long(a) << n) + b != r)
    for name in ("ll", "lh", "hl", "hh"):
        low, high = (16 * (half == "h") for half in name)
        _define(f"s_pack_{name}_b32_b16", u, lambda a, b, low=low, high=high: a >> low & 0xFFFF | b >> high << 16)
    for name, test in INTEGER_COMPARISONS.items():
        for suffix in ("i32", "u32", "u64"):
            _define_comparison(f"s_cmp_{name}_{suffix}", TYPES[suffix], test)
            _define_short_form(f"s_cmpk_{name}_{suffix}", f"s_cmp_{name}_{suffix}", is_signed=suffix == "i32")
    _define_comparison("s_bitcmp0_b32", U32, lambda a, bit: a >> (bit & 31) & 1 == 0)
    _define_comparison("s_bitcmp1_b32", U32, lambda a, bit: a >> (bit & 31) & 1 == 1)
    _define_short_form("s_movk_i32", "s_mov_b32", is_signed=True)
    _define_short_form("s_addk_i32", "s_add_i32", is_signed=True, in_place=True)
    _define_short_form("s_mulk_i32", "s_mul_i32", is_signed=True, in_place=True)


def _scalar_field(value: Array, field: Array) -> Array:
    return bit_field(value, field & (8 * value.itemsize - 1), field >> 16 & 127)


def _define_bits(bits: int, dtype: Any, signed: Any) -> None:
    three, top = (dtype,) * 3, bits - 1
    _define(f"s_mov_b{bits}", three[:2], lambda a: a)
    _define(f"s_not_b{bits}", three[:2], operator.invert, _is_nonzero)
    _define(f"s_cselect_b{bits}", three, lambda a, b, scc: np.where(scc, a, b), takes_scc=True)
    _define(f"s_cmov_b{bits}", three, lambda old, a, scc: np.where(scc, a, old), takes_scc=True, in_place=True)
    _define(f"s_lshl_b{bits}", (dtype, dtype, U32), lambda a, n: a << (n & top), _is_nonzero)
    _define(f"s_lshr_b{bits}", (dtype, dtype, U32), lambda a, n: a >> (n & top), _is_nonzero)
    _define(f"s_ashr_i{bits}", (signed, signed, I32), lambda a, n: a >> (n & top), _is_nonzero)
    _define(f"s_bitset1_b{bits}", (dtype, dtype, U32), lambda a, n: a | dtype(1) << (n & top), in_place=True)
    _define(f"s_bitset0_b{bits}", (dtype, dtype, U32), lambda a, n: a & ~(dtype(1) << (n & top)), in_place=True)
    _define(f"s_bcnt1_i32_b{bits}", (U32, dtype), np.bitwise_count, _is_nonzero)
    _define(f"s_ff1_i32_b{bits}", (I32, dtype), trailing_zeros)
    _define(f"s_flbit_i32_b{bits}", (I32, dtype), leading_zeros)
    for name, compute in BITWISE.items():
        _define(f"s_{name}_b{bits}", three, compute, _is_nonzero)
        _define_exec_update(f"s_{name}_saveexec_b{bits}", dtype, compute)


def _on_halves(compute: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *words: compute(*(word.astype(U16).view(F16) for word in words)).view(U16)


def _define_floats() -> None:
    for name, compute in {
        "add": np.add,
        "sub": np.subtract,
        "mul": np.multiply,
        "min": np.fmin,
        "max": np.fmax,
    }.items():
        _define(f"s_{name}_f32", (F32,) * 3, compute)
        _define(f"s_{name}_f16", (U32,) * 3, _on_halves(compute))
    for name, rounding in ROUNDINGS.items():
        _define(f"s_{name}_f32", (F32,) * 2, rounding)
    _define("s_fmac_f32", (F32,) * 4, lambda c, a, b: fused(a, b, c), in_place=True)
    _define("s_fmaak_f32", (F32,) * 4, fused)
    _define("s_fmamk_f32", (F32,) * 4, fused)
    for suffix in ("i32", "u32"):
        _define(f"s_cvt_f32_{suffix}", (F32, TYPES[suffix]), lambda a: a)
        _define(f"s_cvt_{suffix}_f32", (TYPES[suffix], F32), saturated(TYPES[suffix]))
    _define("s_cvt_f16_f32", (U32, F32), lambda a: a.astype(F16).view(U16))
    _define("s_cvt_f32_f16", (F32, U32), lambda a: a.astype(U16).view(F16))
    _define("s_cvt_hi_f32_f16", (F32, U32), lambda a: (a >> 16).astype(U16).view(F16))
    for name, test in FLOAT_COMPARISONS.items():
        _define_comparison(f"s_cmp_{name}_f32", F32, test)


@implements("v_s_rcp_f32")
def _scalar_reciprocal(d: Decoder) -> Run:
    write, read = d.scalar_result(0, F32), d.scalar(1, F32)
    return lambda c: write(c, 1 / read(c))


_define_integers()
_define_bits(32, U32, I32)
_define_bits(64, U64, I64)
_define_floats()
