"""Vector arithmetic on one value a lane."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.decoder import (
    F16,
    F32,
    F64,
    I32,
    I64,
    OPCODES,
    TYPES,
    U16,
    U32,
    U64,
    Decoder,
    Writer,
    implements,
)
from gemmsmith.emulator.instructions.functions import (
    BITWISE,
    FLOAT_COMPARISONS,
    INTEGER_COMPARISONS,
    ROUNDINGS,
    Binary,
    bit_field,
    fused,
    leading_zeros,
    reversed_bits,
    saturated,
    trailing_zeros,
)
from gemmsmith.emulator.memory import Array
from gemmsmith.emulator.registers import EXEC
from gemmsmith.emulator.steps import Run

_TRANSCENDENTAL: dict[str, Callable[[Array], Any]] = {
    "rcp": np.reciprocal,
    "rcp_iflag": np.reciprocal,
    "rsq": lambda a: 1 / np.sqrt(a),
    "sqrt": np.sqrt,
    "exp": np.exp2,
    "log": np.log2,
    "tanh": np.tanh,
}


def define(
    opcode: str, types: tuple[Any, ...], compute: Callable[..., Any], *, in_place: bool = False, trait: str = ""
) -> None:
    """`types` are the result's and then the sources'. `in_place`, the result is also the last source."""

    def decode(d: Decoder) -> Run:
        write = d.result(0, types[0], keeps_high=len(types) == 4 and not in_place)
        write = scaled_and_clamped(d, write) if d.modifiers and types[0] in (F16, F32, F64) else write
        count = len(types) - 1 - in_place
        reads = [d.source(index + 1, dtype) for index, dtype in enumerate(types[1 : count + 1])]
        reads += [d.source(0, types[0], slot=count)] if in_place else []
        if trait:
            d.mark(trait)
        return lambda c: write(c, compute(*[read(c) for read in reads]))

    OPCODES[opcode] = decode


def scaled_and_clamped(d: Decoder, write: Writer) -> Writer:
    scale, clamps = d.number("mul", 1, 4, 1) / d.number("div", 1, 2, 1), d.flag("clamp")
    if not clamps:
        return write if scale == 1 else lambda c, value: write(c, value * scale)
    return lambda c, value: write(c, np.fmin(np.fmax(value * scale, 0), 1))


def _define_sum(opcode: str, dtype: Any, compute: Binary) -> None:
    def decode(d: Decoder) -> Run:
        write, a, b = d.result(0, dtype), d.source(1, dtype), d.source(2, dtype)
        if d.flag("clamp"):
            return lambda c: write(c, saturated(dtype)(compute(a(c).astype(F64), b(c).astype(F64))))
        return lambda c: write(c, compute(a(c), b(c)))

    OPCODES[opcode] = decode


def _define_comparison(name: str, types: tuple[Any, Any], test: Binary) -> None:
    def decode(d: Decoder) -> Run:
        first = len(d.operands) - 2  # From gfx10, v_cmpx names no result.
        a, b = d.source(first, types[0], slot=0), d.source(first + 1, types[1], slot=1)
        writes = [d.mask_result(0)] if first else []
        writes += [d.mask_result(d.vcc._replace(first=EXEC))] if "cmpx" in d.opcode else []

        def run(c: Cohort) -> None:
            lanes = test(a(c), b(c))
            for write in writes:
                write(c, lanes)

        return run

    OPCODES[f"v_cmp_{name}"] = OPCODES[f"v_cmpx_{name}"] = decode


def _is_of_class(value: Array, classes: Array) -> Any:
    limits, size = np.finfo(value.dtype), np.abs(value)
    rank = (size > 0).astype(I32) + (size >= limits.tiny) + np.isinf(size)
    is_quiet = value.view(f"u{value.itemsize}") >> (limits.nmant - 1) & 1
    bit = np.where(value != value, is_quiet.astype(I32), np.where(np.signbit(value), 5 - rank, 6 + rank))
    return classes >> bit & 1 == 1


def _permuted_bytes(high: Array, low: Array, selector: Array) -> Any:
    pool, result = high.astype(U64) << 32 | low, U64(0)
    for index in range(4):
        pick = selector >> (8 * index) & 0xFF
        byte = pool >> (8 * (pick & 7)) & 0xFF
        if (pick > 7).any():  # 8 to 11 spread a sign, 12 gives zeros, and more gives ones.
            sign = pool >> (16 * (pick & 3) + 15) & 1
            byte = np.where(pick < 8, byte, np.where(pick < 12, sign, pick > 12) * 0xFF)
        result = result | byte << (8 * index)
    return result


def _median(a: Array, b: Array, c: Array) -> Array:
    middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return np.where(middle == middle, middle, np.fmin(np.fmin(a, b), c))


def _low24(a: Array) -> Array:
    return a << 8 >> 8


def _define_integers(bits: int) -> None:
    unsigned, signed, top = TYPES[f"u{bits}"], TYPES[f"i{bits}"], bits - 1
    count = U16 if bits == 16 else U32
    define(f"v_mov_b{bits}", (unsigned,) * 2, lambda a: a)
    define(f"v_not_b{bits}", (unsigned,) * 2, operator.invert)
    define(f"v_lshlrev_b{bits}", (unsigned, count, unsigned), lambda n, a: a << (n & top))
    define(f"v_lshrrev_b{bits}", (unsigned, count, unsigned), lambda n, a: a >> (n & top))
    define(f"v_ashrrev_i{bits}", (signed, count, signed), lambda n, a: a >> (n & top).astype(signed))
    define(f"v_mul_{'' if bits == 64 else 'lo_'}u{bits}", (unsigned,) * 3, operator.mul)
    define(f"v_lshl_add_u{bits}", (unsigned, unsigned, count, unsigned), lambda a, n, b: (a << (n & top)) + b)
    for name in ("and", "or", "xor", "xnor"):
        define(f"v_{name}_b{bits}", (unsigned,) * 3, BITWISE[name])
    for suffix, dtype in ((f"u{bits}", unsigned), (f"i{bits}", signed)):
        _define_sum(f"v_add_{suffix}", dtype, operator.add)
        _define_sum(f"v_sub_{suffix}", dtype, operator.sub)
        _define_sum(f"v_subrev_{suffix}", dtype, lambda a, b: b - a)
        define(f"v_mad_{suffix}", (dtype,) * 4, lambda a, b, c: a * b + c)
        _define_extremes(suffix, dtype)
        for name, test in INTEGER_COMPARISONS.items():
            _define_comparison(f"{name}_{suffix}", (dtype, dtype), test)


def _define_extremes(suffix: str, dtype: Any) -> None:
    define(f"v_min_{suffix}", (dtype,) * 3, np.fmin)
    define(f"v_max_{suffix}", (dtype,) * 3, np.fmax)
    define(f"v_min3_{suffix}", (dtype,) * 4, lambda a, b, c: np.fmin(np.fmin(a, b), c))
    define(f"v_max3_{suffix}", (dtype,) * 4, lambda a, b, c: np.fmax(np.fmax(a, b), c))
    define(f"v_minmax_{suffix}", (dtype,) * 4, lambda a, b, c: np.fmax(np.fmin(a, b), c))
    define(f"v_maxmin_{suffix}", (dtype,) * 4, lambda a, b, c: np.fmin(np.fmax(a, b), c))
    define(f"v_med3_{suffix}", (dtype,) * 4, _median)


def _define_words() -> None:
    two, three, four = (U32,) * 2, (U32,) * 3, (U32,) * 4
    for opcode in ("v_accvgpr_read_b32", "v_accvgpr_write_b32", "v_accvgpr_mov_b32"):
        define(opcode, two, lambda a: a)
        OPCODES[opcode.removesuffix("_b32")] = OPCODES[opcode]
    for s, dtype, wide in (("u", U32, U64), ("i", I32, I64)):
        define(f"v_mul_hi_{s}32", (dtype,) * 3, lambda a, b, wide=wide: (a.astype(wide) * b) >> 32)
        define(f"v_mul_{s}32_{s}24", (dtype,) * 3, lambda a, b: _low24(a) * _low24(b))
        define(f"v_mul_hi_{s}32_{s}24", (dtype,) * 3, lambda a, b, w=wide: (_low24(a).astype(w) * _low24(b)) >> 32)
        define(f"v_mad_{s}32_{s}24", (dtype,) * 4, lambda a, b, c: _low24(a) * _low24(b) + c)
        half = TYPES[f"{s}16"]
        define(f"v_mad_{s}32_{s}16", (dtype, half, half, dtype), lambda a, b, c: a.astype(c.dtype) * b + c)
        define(f"v_bfe_{s}32", (dtype, dtype, U32, U32), lambda a, first, width: bit_field(a, first & 31, width & 31))
    define("v_add3_u32", four, lambda a, b, c: a + b + c)
    define("v_add_lshl_u32", four, lambda a, b, n: (a + b) << (n & 31))
    define("v_lshl_or_b32", four, lambda a, n, b: a << (n & 31) | b)
    define("v_and_or_b32", four, lambda a, b, c: a & b | c)
    define("v_or3_b32", four, lambda a, b, c: a | b | c)
    define("v_xor3_b32", four, lambda a, b, c: a ^ b ^ c)
    define("v_xad_u32", four, lambda a, b, c: (a ^ b) + c)
    define("v_bfi_b32", four, lambda mask, a, b: mask & a | ~mask & b)
    define("v_bfm_b32", three, lambda width, first: ((1 << (width & 31)) - 1) << (first & 31))
    define("v_alignbit_b32", four, lambda high, low, n: (high.astype(U64) << 32 | low) >> (n & 31))
    define("v_alignbyte_b32", four, lambda high, low, n: (high.astype(U64) << 32 | low) >> (8 * (n & 3)))
    define("v_perm_b32", four, _permuted_bytes)
    define("v_bfrev_b32", two, reversed_bits)
    define("v_bcnt_u32_b32", three, lambda a, b: np.bitwise_count(a) + b)
    define("v_ffbh_u32", (I32, U32), leading_zeros)
    define("v_ffbl_b32", (I32, U32), trailing_zeros)


def _fixed_quotient(quotient: Array, divisor: Array, dividend: Array) -> Array:
    exact = dividend / divisor
    is_usual = np.isfinite(exact) & (np.abs(exact) >= np.finfo(exact.dtype).tiny) & np.isfinite(quotient)
    return np.where(is_usual, np.copysign(quotient, exact), exact)


def _define_floats(suffix: str, dtype: Any) -> None:
    two, three, four = (dtype,) * 2, (dtype,) * 3, (dtype,) * 4
    binary: dict[str, Binary] = {"add": np.add, "sub": np.subtract, "subrev": lambda a, b: b - a, "mul": np.multiply}
    binary.update(minimum=np.minimum, maximum=np.maximum)
    for name, compute in binary.items():
        define(f"v_{name}_{suffix}", three, compute)
    for name, rounding in ROUNDINGS.items():
        define(f"v_{name}_{suffix}", two, rounding)
    for name, function in _TRANSCENDENTAL.items():
        define(f"v_{name}_{suffix}", two, function, trait="transcendental")
    for name in ("fma", "fmaak", "fmamk", "div_fmas"):
        define(f"v_{name}_{suffix}", four, fused)
    for name in ("mad", "madak", "madmk"):
        define(f"v_{name}_{suffix}", four, lambda a, b, c: a * b + c)
    define(f"v_fmac_{suffix}", four, fused, in_place=True)
    define(f"v_mac_{suffix}", four, lambda a, b, c: a * b + c, in_place=True)
    define(f"v_minimum3_{suffix}", four, lambda a, b, c: np.minimum(np.minimum(a, b), c))
    define(f"v_maximum3_{suffix}", four, lambda a, b, c: np.maximum(np.maximum(a, b), c))
    define(f"v_fract_{suffix}", two, lambda a: a - np.floor(a))
    define(f"v_ldexp_{suffix}", (dtype, dtype, TYPES["i16"] if dtype is F16 else I32), np.ldexp)
    define(f"v_frexp_mant_{suffix}", two, lambda a: np.frexp(a)[0])
    define(f"v_frexp_exp_i32_{suffix}", (I32, dtype), lambda a: np.frexp(a)[1])
    define(f"v_div_fixup_{suffix}", four, _fixed_quotient)
    _define_extremes(suffix, dtype)
    _define_comparison(f"class_{suffix}", (dtype, U32), _is_of_class)
    for name, test in FLOAT_COMPARISONS.items():
        _define_comparison(f"{name}_{suffix}", two, test)


@implements("v_div_scale_f32", "v_div_scale_f64")
def _division_scale(d: Decoder) -> Run:
    """It never scales here, so `v_div_fmas` never has to undo it; `v_div_fixup` repairs the extreme quotients."""
    dtype = TYPES[d.opcode[-3:]]
    write = d.result(0, dtype)
    write_mask = d.mask_result(1)
    value, *_ = [d.source(i, dtype) for i in (2, 3, 4)]

    def run(c: Cohort) -> None:
        write(c, value(c))
        write_mask(c, np.zeros(1, bool))

    return run


@implements("v_cndmask_b32", "v_cndmask_b16")
def _select(d: Decoder) -> Run:
    dtype = TYPES[d.opcode[-3:]]
    mask = d.mask(3 if len(d.operands) > 3 else d.vcc)
    write, if_clear, if_set = d.result(0, dtype), d.source(1, dtype), d.source(2, dtype)
    return lambda c: write(c, np.where(mask(c), if_set(c), if_clear(c)))


@implements(*(f"v_{name}_co_u32" for name in ("add", "addc", "sub", "subb", "subrev", "subbrev")))
def _with_carry(d: Decoder) -> Run:
    name = d.opcode.split("_")[1]
    write = d.result(0)
    write_carry = d.mask_result(1)
    a = d.source(2, slot=0)
    b = d.source(3, slot=1)
    a, b = (b, a) if name.endswith("rev") else (a, b)
    carry = d.mask(4) if name.startswith(("addc", "subb")) else None

    def run(c: Cohort) -> None:
        second = b(c).astype(I64) + (carry(c) if carry else 0)
        total = a(c) + second if name.startswith("add") else a(c) - second
        write(c, total)
        write_carry(c, total >> 32 != 0)

    return run


@implements("v_mad_u64_u32", "v_mad_i64_i32")
def _wide_multiply_add(d: Decoder) -> Run:
    wide, narrow = (TYPES[name] for name in d.opcode.split("_")[2:])
    first = len(d.operands) - 3
    write, write_carry = d.result(0, wide), d.mask_result(1) if first == 2 else None
    a, b, addend = d.source(first, narrow), d.source(first + 1, narrow), d.source(first + 2, wide)

    def run(c: Cohort) -> None:
        product, start = a(c).astype(wide) * b(c), addend(c)
        write(c, total := product + start)
        if write_carry:
            write_carry(c, total < start if wide is U64 else product.astype(F64) + start < 0)

    return run


@implements("v_bitop3_b32", "v_bitop3_b16", "v_bitop2_b32")
def _truth_table(d: Decoder) -> Run:
    dtype, table = TYPES[d.opcode[-3:]], d.number("bitop3", 0, 255)
    write = d.result(0, dtype)
    reads = [d.source(index, dtype) for index in range(1, 1 + int(d.opcode[7]))]

    def run(c: Cohort) -> None:
        x, y, z, *_ = *(read(c) for read in reads), dtype(0)
        result = np.zeros((1, 1), dtype)
        for row in (row for row in range(8) if table >> row & 1):
            result = result | (x if row & 4 else ~x) & (y if row & 2 else ~y) & (z if row & 1 else ~z)
        write(c, result)

    return run


@implements("v_swap_b32", "v_swap_b16")
def _swap(d: Decoder) -> Run:
    dtype = TYPES[d.opcode[-3:]]
    reads, writes = [d.source(i, dtype, slot=i) for i in (0, 1)], [d.result(i, dtype) for i in (1, 0)]

    def run(c: Cohort) -> None:
        for write, value in zip(writes, [read(c).copy() for read in reads], strict=True):
            write(c, value)

    return run


for _bits in (16, 32, 64):
    _define_integers(_bits)
    _define_floats(f"f{_bits}", TYPES[f"f{_bits}"])
_define_words()
