"""NVIDIA targets. Layouts follow the fragment figures of the PTX ISA, under `mma` and `wgmma`."""

from dataclasses import replace

from gemmsmith.problem.dtypes import BF16, E4M3, E5M2, F16, F32, F64, I8, I32, TF32, DType
from gemmsmith.targets.layout import Digit, Layout
from gemmsmith.targets.target import KIB, Chip, MatrixInstruction, Target

MOST_PRODUCER_REGISTERS = 56  # A role that asks for more takes registers from the pool; any other gives some back.
PTX_TYPE_NAMES = {I8: "s8", I32: "s32"}


def ptx_type(dtype: DType) -> str:
    return PTX_TYPE_NAMES.get(dtype, dtype.name)


def _accumulator(m: int, n: int) -> Layout:
    """Lane 5 of the first warp holds row 1, columns 2 and 3, in registers 0 and 1."""
    return Layout(
        register=(Digit("n", 2), Digit("m", min(m, 16) // 8, step=8), Digit("n", n // 8, step=8)),
        thread=(Digit("n", 4, step=2), Digit("m", 8), Digit("m", max(1, m // 16), step=16)),
    )


def _factor(axis: str, rows: int, k: int, dtype: DType) -> Layout:
    """Four lanes share a row, a word each. Of 16-bit values, lane 5 starts with columns 2 and 3 of row 1."""
    run = max(1, 32 // dtype.bits)
    return Layout(
        register=(Digit("k", run), Digit(axis, min(rows, 16) // 8, step=8), Digit("k", k // (4 * run), step=4 * run)),
        thread=(Digit("k", 4, step=run), Digit(axis, 8), Digit(axis, max(1, rows // 16), step=16)),
    )


def _mma(m: int, k: int, dtype: DType, acc: DType, cycles: int, b_type: DType | None = None) -> MatrixInstruction:
    b_type = b_type or dtype
    types = ".".join(map(ptx_type, (acc, dtype, b_type, acc)))
    return MatrixInstruction(
        mnemonic=f"mma.sync.aligned.m{m}n8k{k}.row.col.{types}",
        m=m,
        n=8,
        k=k,
        a_type=dtype,
        b_type=b_type,
        acc_type=acc,
        a=_factor("m", m, k, dtype),
        b=_factor("n", 8, k, dtype),
        d=_accumulator(m, 8),
        cycles=cycles,
    )


def _wgmma(n: int, a: DType, b: DType, acc: DType) -> MatrixInstruction:
    k = 256 // a.bits
    return MatrixInstruction(
        mnemonic=f"wgmma.mma_async.sync.aligned.m64n{n}k{k}.{ptx_type(acc)}.{ptx_type(a)}.{ptx_type(b)}",
        m=64,
        n=n,
        k=k,
        a_type=a,
        b_type=b,
        acc_type=acc,
        a=_factor("m", 64, k, a),
        b=Layout(),
        d=_accumulator(64, n),
        cycles=n // 2,
        a_from=("shared", "registers"),
        b_from=("shared",),
        short_accumulator=a.is_fp8,
    )


def _sparse_wgmma(n: int, a: DType, b: DType, acc: DType) -> MatrixInstruction:
    """Twice the depth in the same time. With 16-bit types only one pair of lanes in each four gives positions."""
    dense = _wgmma(n, a, b, acc)
    rows = Digit("m", 8), Digit("m", 4, step=16)
    indices = (
        Layout((Digit("k", 8), Digit("m", 2, step=8)), (Digit("k", 2, step=8), Digit("", 2), *rows))
        if a.bits == 16
        else Layout((Digit("k", 16),), (Digit("m", 2, step=8), Digit("k", 2, step=16), *rows))
    )
    mnemonic = dense.mnemonic.replace(".sync", ".sp.sync").replace(f"k{dense.k}.", f"k{2 * dense.k}.")
    return replace(dense, mnemonic=mnemonic, k=2 * dense.k, indices=indices, a_from=("shared",))


def _mma_sync(cycles: int) -> tuple[MatrixInstruction, ...]:
    rows = ((16, F16, F32), (16, BF16, F32), (8, TF32, F32), (32, I8, I32))
    return tuple(_mma(16, k, dtype, acc, cycles) for k, dtype, acc in rows)


def _geforce_instructions(*, short_fp8_sums: bool) -> tuple[MatrixInstruction, ...]:
    """Give them a GeForce card's rates: sums in f32 run at half the speed of integers, and f64 barely runs."""
    floats = (_mma(16, k, dtype, F32, 32) for k, dtype in ((16, F16), (16, BF16), (8, TF32)))
    fp8 = (_mma(16, 32, a, F32, 32, b) for a in (E4M3, E5M2) for b in (E4M3, E5M2))
    return (
        *floats,
        *(replace(each, short_accumulator=short_fp8_sums) for each in fp8),
        _mma(16, 32, I8, I32, 16),
        _mma(8, 4, F64, F64, 512),
    )


_WGMMA = (
    *(_wgmma(n, dtype, dtype, F32) for dtype in (F16, BF16, TF32) for n in range(8, 257, 8)),
    *(_wgmma(n, a, b, F32) for a in (E4M3, E5M2) for b in (E4M3, E5M2) for n in range(8, 257, 8)),
    *(_wgmma(n, I8, I8, I32) for n in (8, 16, 24, *range(32, 257, 16))),
)
_SPARSE_WGMMA = tuple(_sparse_wgmma(i.n, i.a_type, i.b_type, i.acc_type) for i in _WGMMA if i.a_type is not TF32)

SM80 = Target(
    name="sm_80",
    vendor="nvidia",
    chip=Chip(name="A100", compute_units=108, clock_ghz=1.41, memory_gb_per_s=1700, l2_bytes=40 * KIB * KIB),
    lanes=32,
    shared_bytes=99 * KIB,  # What the smaller chips that run this code, sm_86 and sm_89, allow.
    shared_bytes_per_unit=164 * KIB,
    registers=255,
    registers_per_unit=64 * KIB,
    instructions=(*_mma_sync(cycles=8), _mma(8, 4, F64, F64, cycles=16)),
    packs=frozenset({F16, BF16}),
    unpacks=frozenset({F16}),
    pair_arithmetic=frozenset({F16, BF16}),
    atomic_adds=frozenset({F32, F64, I32}),
    matrix_transfers=frozenset({"load"}),
    direct_to_shared_bytes=(4, 8, 16),
    capability=(8, 0),
    least_capability=(8, 0),
    verified="assembled by ptxas; its PTX run on Hopper",
)

SM89 = replace(
    SM80,
    name="sm_89",
    chip=Chip(name="RTX 4090", compute_units=128, clock_ghz=2.52, memory_gb_per_s=900, l2_bytes=72 * KIB * KIB),
    shared_bytes_per_unit=100 * KIB,
    instructions=_geforce_instructions(short_fp8_sums=True),
    packs=frozenset({F16, BF16, E4M3, E5M2}),
    unpacks=frozenset({F16, E4M3, E5M2}),
    capability=(8, 9),
    least_capability=(8, 9),
    supersedes=SM80.name,
)

SM120 = replace(
    SM89,
    name="sm_120",
    chip=Chip(name="RTX 5090", compute_units=170, clock_ghz=2.41, memory_gb_per_s=1600, l2_bytes=96 * KIB * KIB),
    instructions=_geforce_instructions(short_fp8_sums=False),
    matrix_transfers=frozenset({"load", "store"}),
    copy_engine="tma",
    dependent_launch=True,
    capability=(12, 0),
    least_capability=(9, 0),
    ptx_version="8.7",
)

SM90A = Target(
    name="sm_90a",
    vendor="nvidia",
    chip=Chip(
        name="H100", compute_units=132, clock_ghz=1.6, memory_gb_per_s=3000, l2_bytes=50 * KIB * KIB, clock_share=0.808
    ),
    lanes=32,
    shared_bytes=227 * KIB,
    shared_bytes_per_unit=228 * KIB,
    registers=255,
    registers_per_unit=64 * KIB,
    instructions=(*_mma_sync(cycles=6), *(_mma(16, k, F64, F64, cycles=4 * k) for k in (8, 4, 16)), *_WGMMA),
    sparse_instructions=_SPARSE_WGMMA,
    packs=frozenset({F16, BF16, E4M3, E5M2}),
    unpacks=frozenset({F16, E4M3, E5M2}),
    pair_arithmetic=frozenset({F16, BF16}),
    atomic_adds=frozenset({F32, F64, I32}),
    matrix_transfers=frozenset({"load", "store"}),
    direct_to_shared_bytes=(4, 8, 16),
    copy_engine="tma",
    max_cluster=8,
    dependent_launch=True,
    capability=(9, 0),
    verified="run on the GPU",
)

NVIDIA_TARGETS = (SM80, SM89, SM90A, SM120)


def runs_cubin(capability: tuple[int, int], target: Target) -> bool:
    """Say whether a card can load the target's binaries. They serve later cards of their own major version too."""
    if target.least_capability is None:
        return capability == target.capability
    return capability[0] == target.capability[0] and capability >= target.capability


def targets_for(capability: tuple[int, int]) -> list[Target]:
    """Return the targets that a card can run, the best first. Where no binary fits, the driver compiles the PTX."""
    native = [each for each in reversed(NVIDIA_TARGETS) if runs_cubin(capability, each)]
    portable = [each for each in NVIDIA_TARGETS if each.least_capability and capability >= each.least_capability]
    return list(dict.fromkeys(native + portable))
