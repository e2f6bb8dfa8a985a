"""Vector arithmetic on several values a lane: packed pairs, dot products, and mixed precision."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.decoder import (
    BF16,
    F16,
    F32,
    F64,
    I64,
    OPCODES,
    TYPES,
    U32,
    U64,
    Decoder,
    Reader,
    implements,
    signed,
)
from gemmsmith.emulator.instructions.conversions import paired, small_float
from gemmsmith.emulator.instructions.functions import fused, saturated
from gemmsmith.emulator.instructions.vector import scaled_and_clamped
from gemmsmith.emulator.memory import Array
from gemmsmith.emulator.registers import Register
from gemmsmith.emulator.steps import Run


def _half(d: Decoder, index: int, dtype: Any, high: int, changes: str = "") -> Reader:
    """Return one of the two values of a packed source. A constant fills only the low one."""
    size, operand = np.dtype(dtype).itemsize, d.operand(index)
    if isinstance(operand, float):
        constant = np.array([[0.0 if high else operand]]).astype(dtype if dtype is BF16 else f"f{size}").view(dtype)
        return signed(lambda c: constant, changes, dtype)
    read = d.words(index, U32 if size == 2 else U64)
    shift = 8 * size * high
    narrow = f"u{size}"
    if size == 4 and isinstance(operand, Register) and operand.file == "v":
        return signed(lambda c: c.v[operand.first + high].view(dtype), changes, dtype)
    return signed(lambda c: (read(c) >> shift).astype(narrow).view(dtype), changes, dtype)


def _halves(d: Decoder, sources: list[int], dtype: Any) -> list[list[Reader]]:
    """Return the sources of the low result, and those of the high one."""
    modifiers = ((d.switches("op_sel"), d.switches("neg_lo")), (d.switches("op_sel_hi", 1), d.switches("neg_hi")))
    return [
        [_half(d, index, dtype, selects[slot], "-" * negates[slot]) for slot, index in enumerate(sources)]
        for selects, negates in modifiers
    ]


def _define(name: str, suffix: str, sources: list[int], compute: Callable[..., Any]) -> None:
    dtype = TYPES[suffix]

    def decode(d: Decoder) -> Run:
        write = d.result(0, U64 if dtype is F32 else U32)
        halves = _halves(d, sources, dtype)
        return lambda c: write(c, paired(*[compute(*[read(c) for read in half]).astype(dtype) for half in halves]))

    OPCODES[f"v_pk_{name}_{suffix}"] = decode


def _define_all() -> None:
    for suffix in ("f16", "bf16", "f32", "i16", "u16"):
        binary = {"add": np.add, "sub": np.subtract, "min": np.fmin, "max": np.fmax}
        for name, compute in {**binary, "mul" if "f" in suffix else "mul_lo": np.multiply}.items():
            _define(name, suffix, [1, 2], compute)
    for suffix in ("f16", "bf16", "f32"):
        _define("fma", suffix, [1, 2, 3], fused)
    _define("fmac", "f16", [1, 2, 0], fused)
    for suffix in ("i16", "u16"):
        _define("mad", suffix, [1, 2, 3], lambda a, b, c: a * b + c)
    _define("lshlrev", "b16", [1, 2], lambda n, a: a << (n & 15))
    _define("lshrrev", "b16", [1, 2], lambda n, a: a >> (n & 15))
    _define("ashrrev", "i16", [1, 2], lambda n, a: a >> (n & 15))


@implements("v_pk_mov_b32")
def _move_pair(d: Decoder) -> Run:
    d.flag("op_sel_hi")
    write = d.result(0, U64)
    low, high = (_half(d, slot + 1, U32, d.switches("op_sel")[slot]) for slot in (0, 1))
    return lambda c: write(c, paired(low(c), high(c)))


def _dot_addend(d: Decoder, dtype: Any) -> Reader:
    """Call it once the factors have been read."""
    d.mark("dot")
    d.step.held = d.step.reads
    return d.source(0 if "c_" in d.opcode else 3, dtype, slot=2)


@implements(*(f"v_dot2{form}_f32_{name}" for form in ("", "c") for name in ("f16", "bf16")))
@implements("v_dot2_f16_f16", "v_dot2_bf16_bf16")
def _float_dot(d: Decoder) -> Run:
    result, dtype = (TYPES[name] for name in d.opcode.split("_")[2:])
    if result is F32:
        (a0, b0), (a1, b1) = _halves(d, [1, 2], dtype)
    else:
        a0, b0, a1, b1 = (_half(d, index, dtype, high) for high in (0, 1) for index in (1, 2))
    addend = signed(_dot_addend(d, result), "-" * d.switches("neg_lo")[2], result)
    write = d.result(0, result)
    return lambda c: write(c, a0(c).astype(F64) * b0(c).astype(F64) + a1(c).astype(F64) * b1(c).astype(F64) + addend(c))


def _elements(word: Array, dtype: Any, wide: Any) -> Array:
    elements: Array = np.ascontiguousarray(word)[..., None].view(dtype).astype(wide)
    return elements


@implements("v_dot4_i32_i8", "v_dot4c_i32_i8", "v_dot4_u32_u8", "v_dot4_i32_iu8")
@implements("v_dot2_i32_i16", "v_dot2c_i32_i16", "v_dot2_u32_u16")
def _integer_dot(d: Decoder) -> Run:
    result, name = TYPES[d.opcode.split("_")[2]], d.opcode.split("_")[3]
    names = [f"{'ui'[is_signed]}8" for is_signed in d.switches("neg_lo")[:2]] if name == "iu8" else [name] * 2
    a_type, b_type = (np.dtype(f"{name[0]}{int(name[1:]) // 8}") for name in names)
    a, b, clamps = d.source(1), d.source(2), d.flag("clamp")
    addend, write = _dot_addend(d, result), d.result(0, result)

    def run(c: Cohort) -> None:
        total = np.einsum("...k,...k", _elements(a(c), a_type, I64), _elements(b(c), b_type, I64)) + addend(c)
        write(c, saturated(result)(total) if clamps else total)

    return run


@implements(*(f"v_dot4_f32_{a}_{b}" for a in ("fp8", "bf8") for b in ("fp8", "bf8")))
def _byte_dot(d: Decoder) -> Run:
    a_type, b_type = (small_float(d.chip, name) for name in d.opcode.split("_")[3:])
    a, b = d.source(1), d.source(2)
    addend, write = _dot_addend(d, F32), d.result(0, F32)
    return lambda c: write(c, (_elements(a(c), a_type, F64) * _elements(b(c), b_type, F64)).sum(axis=2) + addend(c))


@implements(*(f"v_{name}_mix{form}" for name in ("fma", "mad") for form in ("_f32", "lo_f16", "hi_f16")))
def _mixed(d: Decoder) -> Run:
    """op_sel_hi says which sources are f16, and op_sel which half of those."""
    is_half, selects = d.switches("op_sel_hi"), d.switches("op_sel")
    a, b, addend = (
        _half(d, slot + 1, F16, selects[slot], getattr(d.operand(slot + 1), "changes", ""))
        if is_half[slot]
        else d.source(slot + 1, F32)
        for slot in range(3)
    )
    if "mixhi" in d.opcode:
        d.operands = (d.register(0, "v", 1, written=True)._replace(half=1), *d.operands[1:])
    write = scaled_and_clamped(d, d.result(0, TYPES[d.opcode[-3:]], keeps_high=True))
    return lambda c: write(c, fused(a(c), b(c), addend(c)))


_define_all()
