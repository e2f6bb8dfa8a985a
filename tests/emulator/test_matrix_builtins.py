"""Every scaled, sparse and gfx1250 matrix instruction, as clang emits it from its builtin.

clang chooses the opcode, the registers, the modifiers and the padding. It knows no layouts, so those are spelt here a
second time, as the bits of k: "L" picks the lane, and "s" the slot in it, from the lowest bit up.
"""

import re
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from emulator.compiled_products import Case, clang, small_integers
from numpy.testing import assert_array_equal

from gemmsmith import emulator

TYPES = {  # NumPy's type, the bits, and the type of a builtin's vector.
    "f32": (np.float32, 32, "float"),
    "i32": (np.int32, 32, "int"),
    "f16": (np.float16, 16, "half"),
    "bf16": (ml_dtypes.bfloat16, 16, "__bf16"),
    "bf16s": (ml_dtypes.bfloat16, 16, "short"),
    "i8": (np.int8, 8, "int"),
    "u8": (np.uint8, 8, "int"),
    "i4": (ml_dtypes.int4, 4, "int"),
    "fp8": (ml_dtypes.float8_e4m3fn, 8, "int"),
    "bf8": (ml_dtypes.float8_e5m2, 8, "int"),
    "fp8z": (ml_dtypes.float8_e4m3fnuz, 8, "int"),
    "bf8z": (ml_dtypes.float8_e5m2fnuz, 8, "int"),
    "fp6": (ml_dtypes.float6_e2m3fn, 6, "int"),
    "bf6": (ml_dtypes.float6_e3m2fn, 6, "int"),
    "fp4": (ml_dtypes.float4_e2m1fn, 4, "int"),
}
FORMATS = ("fp8", "bf8", "fp6", "bf6", "fp4")
SOURCE = """
#define VECTOR(name, type, count) typedef type name __attribute__((ext_vector_type(count)));
{types}
KERNEL({lanes}) form(__global A *as, __global B *bs, __global C *cs, __global D *ds,
                    __global long *xs, __global int *z) {{
    A a = as[THREAD]; B b = bs[THREAD]; C c = cs[THREAD];
    long x = xs[THREAD], y = xs[{lanes} + THREAD];
    __asm volatile("" :: "v"(a), "v"(b), "v"(c), "v"(x), "v"(y));
    __builtin_amdgcn_sched_barrier(0);
    D d = {call};
    __builtin_amdgcn_sched_barrier(0);
    int first = *(int *)&d + 1;
    __builtin_amdgcn_sched_barrier(0);
    z[THREAD] = first;
    ds[THREAD] = d;
}}
"""


class Form(NamedTuple):
    target: str
    call: str
    types: str  # Of A, B, C and D.
    layouts: str  # Of A, B and, if A is sparse, its positions. Those of a sparse A count kept values.
    change: object = lambda product, c: product + c
    index_shift: int = 0
    scales: tuple = ()  # For A and B: their format, and where they lie.
    words: tuple = (0, 0)  # A builtin for any format takes vectors of one length.


def by_lane(matrix, layout, size):
    """[row, k] as [lane, slot]. Rows past `size` follow in the slots."""
    digits = matrix.reshape(-1, size, *[2] * len(layout))
    lane, slot = ([2 + n for n, letter in enumerate(layout[::-1]) if letter == kind] for kind in "Ls")
    return digits.transpose(*lane, 1, 0, *slot).reshape(size << len(lane), -1)


def packed(codes, bits, words=0):
    spread = (codes.astype(np.uint64)[..., None] >> np.arange(bits, dtype=np.uint64) & 1).reshape(len(codes), -1)
    data = np.packbits(spread.astype(np.uint8), axis=1, bitorder="little")
    return np.pad(data, ((0, 0), (0, max(0, 4 * words - data.shape[1]))))


def stored(values, name, words=0):
    dtype, bits, _ = TYPES[name]
    return packed(values.astype(dtype).view(f"u{np.dtype(dtype).itemsize}"), bits, words)


def scale_words(seed, rows, blocks, lanes, kind, place):
    """`place` is the byte on gfx950, and the half of the lanes on gfx1250. Every other byte holds another scale."""
    exponents = np.random.default_rng(seed).integers(-2, 3, (lanes, 8))
    codes = {"e8m0": 127 + exponents, "e4m3": (7 + exponents) * 8 + 4, "e5m3": (15 + exponents) * 8 + 4}[kind]
    used = exponents[:, place].reshape(blocks, rows).T if lanes == 64 else exponents[16 * place :][:rows, :blocks]
    return codes.astype(np.uint8), 2.0**used * (1 if kind == "e8m0" else 1.5)


def built(form):
    rows, size, depth = map(int, re.search(r"(\d+)x(\d+)x(\d+)", form.call).groups())
    names, layouts, lanes = form.types.split(), form.layouts.split(), 64 if form.target.startswith("gfx9") else 32
    is_sparse, extra = len(layouts) == 3, np.zeros((2, lanes, 8), np.uint8)
    a, b, c = small_integers(1, rows, depth >> is_sparse), small_integers(2, size, depth), small_integers(3, rows, size)
    a, b = (np.abs(values) if name == "u8" else values for values, name in zip((a, b), names, strict=False))
    images = [stored(by_lane(x, layouts[n], size), names[n], form.words[n]) for n, x in enumerate((a, b))]
    if is_sparse:
        positions = np.sort(np.random.default_rng(4).random((rows, depth // 4, 4)).argsort()[..., :2])
        index = packed(by_lane(positions, layouts[2], size), 2)
        extra[0, :, form.index_shift :][:, : index.shape[1]] = index
        np.put_along_axis(spread := np.zeros((rows, depth // 4, 4)), positions, a.reshape(positions.shape), axis=2)
        a = spread.reshape(rows, depth)
    for side, (values, how) in enumerate(zip((a, b), form.scales, strict=False)):
        block = 16 if "scale16" in form.call else 32
        extra[side], scales = scale_words(side, len(values), depth // block, lanes, *how)
        values *= scales.repeat(block, axis=1)
    result = {(16, 16, 32): "sssL", (32, 16, 32): "sssLs", (16, 16, 64): "ssLL", (32, 32, 64): "ssLss"}[
        rows, size, lanes
    ]
    c_image, expected = (
        stored(by_lane(x.T, result, size), name)
        for x, name in zip((c, form.change(a @ b.T, c)), names[2:], strict=True)
    )
    types = ""
    for letter, name, image in zip("ABCD", names, (*images, c_image, expected), strict=True):
        count = image.shape[1] // (2 if TYPES[name][1] == 16 else 4)
        types += f"VECTOR({letter}, {TYPES[name][2]}, {count})" if count > 1 else f"typedef int {letter};"
    call = f"__builtin_amdgcn_{form.call}"
    if form.target == "gfx1250" and is_sparse and depth == 128:  # clang 22's builtin has room for half of the index.
        name, arguments = form.call[:-1].split("(")
        parameters = ", ".join({"x": "long", "0": "bool", "1": "bool"}.get(x, x.upper()) for x in arguments.split(", "))
        types += (
            f'D intrinsic({parameters}) __asm("llvm.amdgcn.{name.replace("_", ".")}.v8{names[3]}.v8i32.v16i32.i64");'
        )
        call = f"intrinsic({arguments})"
    text = clang(SOURCE.format(types=types, lanes=lanes, call=call), form.target)
    arguments = (*images, c_image, np.zeros_like(expected), extra, np.zeros(lanes, np.int32))
    return Case(text, arguments, 3, expected, threads=lanes)


def _sparse_mfma():
    for target, deeper, fp8, bf8 in (("gfx942", 0, "fp8z", "bf8z"), ("gfx950", 1, "fp8", "bf8")):
        for size, groups in ((16, "LL"), (32, "L")):
            kinds = {"f16": "f16 f16", "bf16": "bf16 bf16" if deeper else "bf16s bf16s", "i8": "i8 i8"}
            for name, types in (kinds | {"fp8_bf8": f"{fp8} {bf8}", "bf8_fp8": f"{bf8} {fp8}"}).items():
                slots, result = "sss" + "s" * ("16" not in name), "i32" if name == "i8" else "f32"
                kept, chosen = slots[1 - deeper :] + groups, (32 >> len(slots) + deeper) - 1
                call = f"smfmac_{result}_{size}x{size}x{2 << len(kept)}_{name}(a, b, c, x, 0, {chosen})"
                layouts = f"{kept} {slots}{groups}{'s' * deeper} {kept}"
                yield Form(target, call, f"{types} {result} {result}", layouts, index_shift=4 - 4 // (chosen + 1))


def _scaled():
    for n, (a, b) in enumerate((("fp8", "fp6"), ("bf6", "bf8"), ("fp4", "bf6"), ("fp6", "fp4"), ("bf8", "fp8"))):
        i, j, types = FORMATS.index(a), FORMATS.index(b), f"{a} {b} f32 f32"
        shape, wide, narrow = (("16x16x128", "ssssLLs", "sssssLL"), ("32x32x64", "ssssLs", "sssssL"))[n % 2]
        layouts, places = " ".join(wide if "8" in name else narrow for name in (a, b)), (n % 4, (n + 1) % 4)
        call = f"mfma_scale_f32_{shape}_f8f6f4(a, b, c, {i}, {j}, {places[0]}, x, {places[1]}, y)"
        yield Form("gfx950", call, types, layouts, scales=tuple(("e8m0", p) for p in places), words=(8, 8))
        layouts, halves = " ".join("ssssLss" if "8" in name else "sssssLs" for name in (a, b)), (n % 2, n // 2 % 2)
        kinds = [n - 1 if name == "fp4" else 0 for name in (a, b)]
        scales = tuple((("e8m0", "e5m3", "e4m3")[kind], half) for kind, half in zip(kinds, halves, strict=True))
        selectors = f"{halves[0]}, {kinds[0]}, x, {halves[1]}, {kinds[1]}, y, 0, 0"
        call = f"wmma_scale{'16' * (n % 2)}_f32_16x16x128_f8f6f4({i}, a, {j}, b, 0, c, {selectors})"
        yield Form("gfx1250", call, types, layouts, scales=scales, words=(16, 16))


def _gfx1250(call, types, layouts, *rest, **named):
    return Form("gfx1250", call, types, layouts, *rest, **named)


def _gfx1201(call, types, layouts):
    return Form("gfx1201", call.replace("(", "_w32("), types, layouts)


HALVES, BYTES, NIBBLES = "sssLs sssLs", "ssssLss ssssLss", "sssssLs sssssLs"
SPARSE_HALVES, SPARSE_BYTES = "sssLs ssssLs ssssL", "ssssLs sssssLs sssssL"
FORMS = [
    *_sparse_mfma(),
    *_scaled(),
    _gfx1201("swmmac_f32_16x16x32_f16(a, b, c, x)", "f16 f16 f32 f32", "ssLs sssLs ssLs"),
    _gfx1201("swmmac_f16_16x16x32_f16(a, b, c, x)", "f16 f16 f16 f16", "ssLs sssLs ssLs"),
    _gfx1201("swmmac_f32_16x16x32_bf16(a, b, c, x)", "bf16s bf16s f32 f32", "ssLs sssLs ssLs"),
    _gfx1201("swmmac_f32_16x16x32_bf8_fp8(a, b, c, x)", "bf8 fp8 f32 f32", "sssL ssssL sssL"),
    _gfx1201("swmmac_i32_16x16x32_iu8(0, a, 1, b, c, x, 0)", "u8 i8 i32 i32", "sssL ssssL sssL"),
    _gfx1201("swmmac_i32_16x16x32_iu4(1, a, 1, b, c, x, 0)", "i4 i4 i32 i32", "sssL ssssL sssL"),
    _gfx1201("swmmac_i32_16x16x64_iu4(1, a, 1, b, c, x, 0)", "i4 i4 i32 i32", "sssLs ssssLs sssLs"),
    _gfx1250("wmma_f32_16x16x4_f32(1, a, 0, b, 3, c, 0, 0)", "f32 f32 f32 f32", "sL sL", lambda p, c: -p - abs(c)),
    _gfx1250("wmma_f16_16x16x32_f16(0, a, 1, b, 2, c, 1, 0)", "f16 f16 f16 f16", HALVES, lambda p, c: abs(c) - p),
    _gfx1250("wmma_bf16f32_16x16x32_bf16(0, a, 0, b, 1, c, 0, 1)", "bf16 bf16 f32 bf16", HALVES, lambda p, c: p - c),
    _gfx1250("wmma_f16_16x16x64_fp8_bf8(a, b, 0, c, 0, 0)", "fp8 bf8 f16 f16", "sssLss sssLss"),
    _gfx1250("wmma_f32_16x16x128_bf8_fp8(a, b, 0, c, 0, 0)", "bf8 fp8 f32 f32", BYTES),
    _gfx1250("wmma_i32_16x16x64_iu8(1, a, 0, b, c, 0, 0)", "i8 u8 i32 i32", "sssLss sssLss"),
    _gfx1250("wmma_f32_16x16x128_f8f6f4(4, a, 1, b, 0, c)", "fp4 bf8 f32 f32", "sssssLs ssssLss", words=(16, 16)),
    _gfx1250("wmma_f32_32x16x128_f4(a, b, 0, c)", "fp4 fp4 f32 f32", NIBBLES),
    _gfx1250(
        "wmma_scale16_f32_32x16x128_f4(a, b, 0, c, 0, 2, x, 1, 2, y, 0, 0)",
        "fp4 fp4 f32 f32",
        NIBBLES,
        scales=(("e4m3", 0), ("e4m3", 1)),
    ),
    _gfx1250("swmmac_f32_16x16x64_f16(1, a, 0, b, c, x, 0, 0)", "f16 f16 f32 f32", SPARSE_HALVES, lambda p, c: c - p),
    _gfx1250("swmmac_bf16_16x16x64_bf16(0, a, 0, b, c, x, 0, 0)", "bf16 bf16 bf16 bf16", SPARSE_HALVES),
    _gfx1250("swmmac_f32_16x16x128_fp8_bf8(a, b, c, x, 0, 0)", "fp8 bf8 f32 f32", SPARSE_BYTES),
    _gfx1250("swmmac_i32_16x16x128_iu8(1, a, 0, b, c, x, 0, 0, 0)", "i8 u8 i32 i32", SPARSE_BYTES),
]


@pytest.mark.parametrize("form", FORMS, ids=lambda form: f"{form.target}-{form.call.partition('(')[0]}")
def test_the_result_is_exact_and_needs_all_of_clangs_padding(form):
    case = built(form)
    program = emulator.parse(case.text)
    assert_array_equal(case.run(program), case.expected)
    # The no-op after the instruction is one that the addition cannot do without.
    opcodes = [inst.opcode for inst in program.instructions]
    place = next(index for index, opcode in enumerate(opcodes) if re.search("mfma|wmma|swmmac", opcode))
    padding = [inst.line for inst in program.instructions[place:] if inst.opcode.endswith("_nop")]
    assert bool(padding) == (form.target != "gfx1201" and "x4_f32" not in form.call)
    for line in padding[:1]:
        with pytest.raises(emulator.Fault, match="hazard"):
            case.run(program.without(line))
