"""AMD's matrix, dot and packed instructions.

Layouts and cycles up to gfx942 and gfx12 are those of AMD's matrix instruction calculator. Later layouts are Triton's
and those of rocjitsu, AMD's own emulator, and later cycles are LLVM 22's. In each family the deepest instruction of a
type comes first, and single blocks before several.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Literal

from gemmsmith.problem.dtypes import (
    BF16,
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E4M3FNUZ,
    E5M2,
    E5M2FNUZ,
    F16,
    F32,
    F64,
    I8,
    I32,
    TF32,
    DType,
)
from gemmsmith.targets.layout import Digit, Layout
from gemmsmith.targets.target import MatrixInstruction, TransposingRead

Rows = tuple[MatrixInstruction, ...]
Types = tuple[DType, DType]
FP8_NAMES = {E4M3FNUZ: "fp8", E5M2FNUZ: "bf8", E4M3: "fp8", E5M2: "bf8"}
MX_DEPTH = 32
_FNUZ, _OCP = (E4M3FNUZ, E5M2FNUZ), (E4M3, E5M2)
_FORMATS = {E4M3: "FP8", E5M2: "BF8", E2M3: "FP6", E3M2: "BF6", E2M1: "FP4"}  # In the order of their codes.
_FORMAT_PAIRS = tuple((a, b) for a in _FORMATS for b in _FORMATS)
_SIGNED = "neg_lo:[1,1,0]"


def _accumulator_type(factor: DType) -> DType:
    return {I8: I32, F64: F64}.get(factor, F32)


def _digits(*digits: Digit) -> tuple[Digit, ...]:
    return tuple(digit for digit in digits if digit.size > 1)


@cache
def _factor(size: int, k: int, groups: int, run: int, blocks: int = 1) -> Layout:
    """Each group of lanes holds runs of K."""
    return Layout(
        register=_digits(Digit("k", run), Digit("k", k // (run * groups), step=run * groups)),
        thread=_digits(Digit("m", size), Digit("b", blocks), Digit("k", groups, step=run)),
    )


@cache
def _as_b(layout: Layout) -> Layout:
    return layout.renamed({"m": "n"})


@cache
def _result(size: int, blocks: int, lanes: int, rows: int) -> Layout:
    """Each group of lanes holds runs of rows. Blocks lie in lanes if one does not fill the wave, else in registers."""
    groups = min(lanes // size, size // rows)
    side_by_side = lanes // (size * groups)
    return Layout(
        register=_digits(
            Digit("m", rows),
            Digit("m", size // (rows * groups), step=rows * groups),
            Digit("b", blocks // side_by_side),
        ),
        thread=_digits(Digit("n", size), Digit("b", side_by_side), Digit("m", groups, step=rows)),
    )


def _row(
    mnemonic: str, shape: tuple[int, int, int], types: Types, factors: list[Layout], d: Layout, cycles: int
) -> MatrixInstruction:
    """Both `factors` are written as layouts of A."""
    size, k, blocks = shape
    return MatrixInstruction(
        mnemonic=mnemonic, m=size, n=size, k=k, blocks=blocks, a_type=types[0], b_type=types[1],
        acc_type=_accumulator_type(types[0]), a=factors[0], b=_as_b(factors[1]), d=d, cycles=cycles,
        modifiers=_SIGNED if mnemonic.endswith("iu8") else "",
    )  # fmt: skip


def _longest_run(dtype: DType) -> int:
    """Count the neighbours along K that one lane holds: 16 bytes, or a whole block of the types below 8 bits."""
    return 128 // dtype.bits if dtype.bits >= 8 else MX_DEPTH


def _fp8_pairs(types: Types) -> list[tuple[Types, str]]:
    return [((a, b), f"_{FP8_NAMES[a]}_{FP8_NAMES[b]}") for a in types for b in types]


def _narrow_pairs(fp8: Types, integer: str) -> list[tuple[Types, str]]:
    return [((F16, F16), "_f16"), ((BF16, BF16), "_bf16"), ((I8, I8), integer), *_fp8_pairs(fp8)]


def _scaled(rows: Rows, name: str, depth: int, scales: Mapping[int, Layout]) -> Rows:
    """`scales` has A's layout for each size."""
    return tuple(
        replace(
            row,
            mnemonic=row.mnemonic.replace("_f32", f"_{name}_f32"),
            scale_depth=depth,
            a_scales=scales[row.m],
            b_scales=_as_b(scales[row.m]),
        )
        for row in rows
    )


# MFMA: 64 lanes.


def _mfma(suffix: str, size: int, k: int, blocks: int, types: Types, cycles: int) -> MatrixInstruction:
    acc, groups = _accumulator_type(types[0]), 64 // (size * blocks)
    factors = [_factor(size, k, groups, min(k // groups, _longest_run(dtype)), blocks) for dtype in types]
    suffix = f"_{blocks}b{suffix}" if blocks > 1 and suffix.startswith("_") else suffix
    d = _result(size, blocks, 64, rows=1 if acc is F64 else 4)
    return _row(f"v_mfma_{acc.name}_{size}x{size}x{k}{suffix}", (size, k, blocks), types, factors, d, cycles)


def _single(suffix: str, k: int, a: DType, cycles: int, b: DType | None = None) -> Rows:
    """Return the 16 x 16 x k instruction, and the 32 x 32 one of half the depth."""
    types = (a, b or a)
    return _mfma(suffix, 16, k, 1, types, cycles), _mfma(suffix, 32, k // 2, 1, types, 2 * cycles)


def _blocked(suffix: str, k: int, dtype: DType) -> Rows:
    shapes = ((16, 4, 32), (32, 2, 64), (4, 16, 8))
    return tuple(_mfma(suffix, size, k, blocks, (dtype, dtype), cycles) for size, blocks, cycles in shapes)


def _doubles(suffix: str, cycles: int) -> Rows:
    return _mfma(suffix, 16, 4, 1, (F64, F64), cycles), _mfma(suffix, 4, 4, 4, (F64, F64), cycles // 2)


def _mfma_formats() -> Iterator[MatrixInstruction]:
    """Yield one opcode for all pairs; two fields name the formats. It runs twice as fast if neither has 8 bits."""
    for a, b in _FORMAT_PAIRS:
        codes = {"cbsz": [*_FORMATS].index(a), "blgp": [*_FORMATS].index(b)}
        modifiers = " ".join(f"{name}:{code}" for name, code in codes.items() if code)
        for row in _single("_f8f6f4", 128, a, 32 if 8 in (a.bits, b.bits) else 16, b):
            yield replace(row, modifiers=modifiers)


def _older(depths: Mapping[tuple[str, DType], int]) -> Rows:
    return tuple(
        row
        for (suffix, dtype), k in depths.items()
        for row in (*_single(suffix, k, dtype, 32), *_blocked(suffix, k // 4, dtype))
    )


def _newer(fp8: Types) -> Rows:
    return (
        *(row for (a, b), suffix in _narrow_pairs(fp8, "_i8") for row in _single(suffix, 256 // a.bits, a, 16, b)),
        *_single("_f32", 4, F32, 32),
        *(row for dtype in (F16, BF16, I8, F32) for row in _blocked(f"_{dtype}", 1 if dtype is F32 else 4, dtype)),
    )


def _smfmac(fp8: Types, row_bits: int) -> Iterator[MatrixInstruction]:
    """`row_bits` are those of a column of B in the 16 x 16 form. A lane's kept values are neighbours."""
    for (a, b), suffix in _narrow_pairs(fp8, "_i8"):
        for row in _single(suffix, row_bits // a.bits, a, 16, b):
            groups = 64 // row.m
            kept = _factor(row.m, row.k // 2, groups, run=row.k // 2 // groups)
            yield replace(row, mnemonic=row.mnemonic.replace("mfma", "smfmac"), a=kept, indices=kept)


_CDNA4_FORMATS = tuple(_mfma_formats())
CDNA1_MFMA = _older({("f16", F16): 16, ("bf16", BF16): 8, ("i8", I8): 16, ("f32", F32): 4})
CDNA2_MFMA = (*_older({("bf16_1k", BF16): 16}), *CDNA1_MFMA, *_doubles("f64", 32))
CDNA3_MFMA = (*_newer(_FNUZ), *_single("_xf32", 8, TF32, 16), *_doubles("_f64", 32))
CDNA3_SPARSE = tuple(_smfmac(_FNUZ, 512))
CDNA4_MFMA = (
    *(row for dtype in (F16, BF16, I8) for row in _single(f"_{dtype}", 512 // dtype.bits, dtype, 16)),
    *_CDNA4_FORMATS,
    *_newer(_OCP),
    *_doubles("_f64", 64),
)
CDNA4_SPARSE = (*_smfmac(_OCP, 1024), *_smfmac(_OCP, 512))
_SCALE_IN_EACH_LANE = {size: Layout(thread=(Digit("m", size), Digit("k", 64 // size, MX_DEPTH))) for size in (16, 32)}
CDNA4_SCALED = _scaled(_CDNA4_FORMATS, "scale", MX_DEPTH, _SCALE_IN_EACH_LANE)


# WMMA: always 16 x 16. These rows are for waves of 32.


def _wmma(suffix: str, k: int, types: Types, factors: list[Layout], cycles: int, rows: int = 8) -> MatrixInstruction:
    mnemonic = f"v_wmma_{_accumulator_type(types[0]).name}_16x16x{k}{suffix}"
    return _row(mnemonic, (16, k, 1), types, factors, _result(16, 1, 32, rows), cycles)


def _in_halves(k: int, run: int) -> Layout:
    """The two halves of the wave take runs of K in turn."""
    return _factor(16, k, 2, min(run, k // 2))


def _swmmac(suffix: str, k: int, types: Types, run: int, index_run: int, cycles: int) -> MatrixInstruction:
    """`run` counts kept values. A run of B is twice as long, and so covers the same K."""
    row = _wmma(suffix, k, types, [_in_halves(k // 2, run), _in_halves(k, 2 * run)], cycles)
    return replace(row, mnemonic=row.mnemonic.replace("wmma", "swmmac"), indices=_in_halves(k // 2, index_run))


def _cdna5_wmma(suffix: str, k: int, types: Types, cycles: int) -> MatrixInstruction:
    return _wmma(suffix, k, types, [_in_halves(k, _longest_run(dtype)) for dtype in types], cycles)


def _wmma_formats() -> Iterator[MatrixInstruction]:
    for types in _FORMAT_PAIRS:
        named = ((side, dtype) for side, dtype in zip("ab", types, strict=True) if dtype is not E4M3)
        modifiers = " ".join(f"matrix_{side}_fmt:MATRIX_FMT_{_FORMATS[dtype]}" for side, dtype in named)
        cycles = 8 if types == (E2M1, E2M1) else 16  # LLVM 22 has 8 for 6-bit types too, and later versions 16.
        yield replace(_cdna5_wmma("_f8f6f4", 128, types, cycles), modifiers=modifiers)


def _scaled_wmma(name: str, depth: int) -> Rows:
    """A lane of the first half has all the scales of its row. Those of the second half are not read."""
    scales = Layout(register=(Digit("k", 128 // depth, depth),), thread=(Digit("m", 16), Digit("", 2)))
    return _scaled(_CDNA5_FORMATS, name, depth, {16: scales})


def _with_f16_sums(rows: Rows, *, spread: bool = False) -> Rows:
    """Add the f16 row's twin that also sums in f16. It has the same layouts."""
    row = next(row for row in rows if row.a_type is F16)
    return *rows, replace(row, mnemonic=row.mnemonic.replace("_f32", "_f16"), acc_type=F16, spreads_sums=spread)


_WMMA_PAIRS = _narrow_pairs(_OCP, "_iu8")
_IN_BOTH_HALVES = Layout(register=(Digit("k", 16),), thread=(Digit("m", 16), Digit("", 2)))
_CDNA5_FORMATS = tuple(_wmma_formats())
RDNA3_WMMA = _with_f16_sums(
    tuple(
        _wmma(suffix, 16, (a, b), [_IN_BOTH_HALVES] * 2, 32, rows=1) for (a, b), suffix in _WMMA_PAIRS if not a.is_fp8
    ),
    spread=True,
)
RDNA4_WMMA = _with_f16_sums(
    tuple(
        _wmma(suffix, 16, (a, b), [_in_halves(16, 64 // a.bits)] * 2, cycles=a.bits) for (a, b), suffix in _WMMA_PAIRS
    )
)
RDNA4_SPARSE = tuple(
    _swmmac(suffix, 32, (a, b), 64 // a.bits, index_run=64 // a.bits, cycles=a.bits) for (a, b), suffix in _WMMA_PAIRS
)
CDNA5_WMMA = _with_f16_sums(
    (
        *(_cdna5_wmma(suffix, 128, types, 8) for types, suffix in _fp8_pairs(_OCP)),
        *(_cdna5_wmma(suffix, 512 // a.bits, (a, b), 16 if a is I8 else 8) for (a, b), suffix in _WMMA_PAIRS),
        *(row for row in _CDNA5_FORMATS if not (row.a_type.is_fp8 and row.b_type.is_fp8)),
        _cdna5_wmma("_f32", 4, (F32, F32), 16),
    )
)
CDNA5_SPARSE = tuple(
    _swmmac(suffix, 1024 // a.bits, (a, b), _longest_run(a), index_run=256 // a.bits, cycles=16 if a is I8 else 8)
    for (a, b), suffix in _WMMA_PAIRS
)
CDNA5_SCALED = (*_scaled_wmma("scale", MX_DEPTH), *_scaled_wmma("scale16", 16))


# WMMA in waves of 64. Each lane holds half as many sums.


def _in_quarters(row: MatrixInstruction) -> MatrixInstruction:
    """Deal K among the quarters of the wave, as gfx12 does. For 8-bit types it does so in another order."""
    a, b = (_factor(16, k, 4, k // 4) for k in (row.k // 2 if row.is_sparse else row.k, row.k))
    d = Layout(register=(Digit("m", 4),), thread=(Digit("n", 16), Digit("m", 2, step=8), Digit("m", 2, step=4)))
    return replace(row, a=a, b=_as_b(b), d=d, indices=a if row.is_sparse else None)


_IN_EACH_QUARTER = Layout(register=(Digit("k", 16),), thread=(Digit("m", 16), Digit("", 4)))
RDNA3_WMMA_64 = tuple(
    replace(row, a=_IN_EACH_QUARTER, b=_as_b(_IN_EACH_QUARTER), d=_result(16, 1, 64, rows=1)) for row in RDNA3_WMMA
)
RDNA4_WMMA_64 = tuple(map(_in_quarters, RDNA4_WMMA))
RDNA4_SPARSE_64 = tuple(map(_in_quarters, RDNA4_SPARSE))


# Transposing reads. Those of LDS are as Triton uses them, and the global ones move elements in the same way.


CDNA4_TRANSPOSES = (
    TransposingRead(
        mnemonic="ds_read_b64_tr_b16", memory="shared", element_bytes=2, width=4, source=(("lane", 4), ("element", 4))
    ),
    TransposingRead(
        mnemonic="ds_read_b64_tr_b8", memory="shared", element_bytes=1, width=8, source=(("lane", 2), ("element", 8))
    ),
)
RDNA4_TRANSPOSES = (
    TransposingRead(
        mnemonic="global_load_tr_b128", memory="global", element_bytes=2, width=8, source=(("element", 8),)
    ),
    TransposingRead(
        mnemonic="global_load_tr_b64",
        memory="global",
        element_bytes=1,
        width=8,
        source=(("element", 4), ("lane", 2), ("element", 2)),
    ),
)
_CDNA5_MEMORIES: dict[str, Literal["shared", "global"]] = {"ds": "shared", "global": "global"}
CDNA5_TRANSPOSES = tuple(
    replace(row, mnemonic=f"{prefix}_load_tr{8 * row.element_bytes}_b{8 * row.size}", memory=memory)
    for row in RDNA4_TRANSPOSES
    for prefix, memory in _CDNA5_MEMORIES.items()
)


# Each lane for itself.


def _dot(mnemonic: str, dtype: DType, lanes: int) -> MatrixInstruction:
    k = 32 // dtype.bits
    return _row(mnemonic, (1, k, 1), (dtype, dtype), [Layout(register=(Digit("k", k),))] * 2, Layout(), lanes // 32)


def packed(dtype: DType, lanes: int) -> MatrixInstruction:
    """Return two rows times two columns, as one packed multiply-add for each column. Halves lie two to a register."""
    factor, d = Layout(register=(Digit("m", 2),)), Layout(register=(Digit("m", 2), Digit("n", 2)))
    row = _row(f"v_pk_fma_{dtype}", (2, 1, 1), (dtype, dtype), [factor] * 2, d, cycles=2 * lanes // 32)
    return replace(row, acc_type=dtype)


def dots(lanes: int) -> Rows:
    return _dot("v_dot2_f32_f16", F16, lanes), _dot("v_dot4_i32_i8", I8, lanes)


RDNA3_DOTS = (_dot("v_dot2_f32_f16", F16, 32), _dot("v_dot2_f32_bf16", BF16, 32), _dot("v_dot4_i32_iu8", I8, 32))
