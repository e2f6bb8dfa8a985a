"""AMD targets, one row of facts each. A row starts from its nearest relative and states what differs.

On RDNA a "compute unit" is a work-group processor: four SIMDs and their LDS, as HIP counts them. Limits
and instruction sets are what LLVM 22 accepts; product sizes and rates are nominal, and only rank kernels.
"""

import functools
from dataclasses import dataclass, field, replace
from typing import Literal

from gemmsmith.errors import InvalidInput
from gemmsmith.problem.dtypes import BF16, E2M1, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, F16, F32, F64, I32
from gemmsmith.targets import amd_dialects as dialects
from gemmsmith.targets import amd_hazards
from gemmsmith.targets import amd_instructions as rows
from gemmsmith.targets.amd_hazards import Hazards
from gemmsmith.targets.target import KIB, Chip, Target

SIMDS_PER_UNIT = 4
Crossing = Literal["ds_bpermute_b32", "v_permlane64_b32", "v_readlane_b32"]

# Measured on hardware by the amd-shark-ai project, docs/empirical-lds.
_CROSSED_QUADS = tuple(
    (*range(first, first + 4), *range(second, second + 4)) for first, second in ((0, 20), (4, 16), (8, 28), (12, 24))
)
_CROSSED_HALVES = tuple((*_CROSSED_QUADS[first], *_CROSSED_QUADS[3 - first]) for first in (0, 1))


@dataclass(frozen=True, kw_only=True)
class Wave64:
    """What differs when a chip whose waves have 32 lanes runs a kernel in waves of 64."""

    instructions: rows.Rows = ()
    sparse_instructions: rows.Rows = ()
    waits_between_halves: bool = False
    crosses_halves: Crossing


@dataclass(frozen=True, kw_only=True, eq=False)
class AmdTarget(Target):
    """What only the assembly writer needs to know."""

    dialect: dialects.Dialect = field(repr=False)
    hazards: Hazards = field(repr=False)
    switches: tuple[str, ...] = ()  # Features that a target id may turn on or off.
    features: tuple[str, ...] = ()  # Those that this one's id does, such as "xnack-".
    waves_per_simd: int
    register_granule: int  # A wave is given a multiple of this many.
    joint_register_file: bool = False  # Accumulator registers follow the others, and loads and stores reach them.
    even_tuples: bool = False  # Several vector registers that make one operand start at an even one.
    preloaded_words: int = 0  # Of the arguments, that a launch can put straight into scalar registers.
    group_id_in: int | Literal["ttmp9"] = 2  # The scalar register in which the work-group's number arrives.
    vector_issue_cycles: int  # For which an ordinary vector instruction occupies a SIMD.
    extras: frozenset[str] = frozenset()  # Opcodes that it has and some other targets lack.
    barrier_backs_off: bool = True  # A wave that waits at a barrier can still serve a page fault of its loads.
    atomic_adds_return: bool = True  # Float ones can also return what memory held.
    crosses_halves: Crossing = "ds_bpermute_b32"  # What takes a value to the other half of a wave of 64.
    wave64: Wave64 | None = field(default=None, repr=False)
    usual: "AmdTarget | None" = field(default=None, repr=False)  # If these are the facts for its other width of wave.

    def with_lanes(self, lanes: int) -> "AmdTarget":
        usual = self.usual or self
        return _in_waves_of_64(usual, usual.wave64) if lanes == 64 and usual.wave64 else usual

    def __reduce__(self) -> tuple[object, ...]:
        return (AmdTarget.with_lanes, (self.usual, self.lanes)) if self.usual else super().__reduce__()

    @property
    def id(self) -> str:
        return ":".join((self.name, *self.features))

    @property
    def shared_bytes_per_cycle(self) -> int:
        """A word from each bank. A work-group processor has two sets of banks."""
        return 4 * self.shared_banks * (self.shared_bytes_per_unit // self.shared_bytes)

    @property
    def pairs_units(self) -> bool:
        """Whether a work-group spreads over a work-group processor, which is two of AMD's compute units."""
        return self.shared_bytes_per_unit > self.shared_bytes

    @property
    def replays_accesses(self) -> bool:
        """After a page fault a run of memory instructions starts again, so none may spoil another's address."""
        return "xnack" in self.switches and "xnack-" not in self.features


def with_features(target: AmdTarget, features: list[str]) -> AmdTarget:
    """Return the target for a target id such as gfx942:sramecc+:xnack-. A feature that is left out means "either"."""
    for feature in features:
        if feature[:-1] not in target.switches or feature[-1] not in "+-":
            valid = ", ".join(switch + sign for switch in target.switches for sign in "+-")
            remedy = f"choose from {valid}" if valid else f"it has none, so write just {target.name}"
            raise InvalidInput(f"{target.name} has no feature {feature!r}; {remedy}")
    if len({feature[:-1] for feature in features}) < len(features):
        raise InvalidInput(f"a feature of {target.name} is given twice in {':'.join(features)}; keep one")
    return _variant(target, tuple(sorted(features)))


@functools.cache  # Targets compare by identity.
def _variant(target: AmdTarget, features: tuple[str, ...]) -> AmdTarget:
    return replace(target, features=features)


@functools.cache
def _in_waves_of_64(target: AmdTarget, changes: Wave64) -> AmdTarget:
    """A register is twice as wide, and a vector instruction takes two passes."""
    return replace(
        target,
        usual=target,
        lanes=64,
        register_granule=target.register_granule // 2,
        vector_issue_cycles=2 * target.vector_issue_cycles,
        hazards=replace(target.hazards, waits_between_halves=changes.waits_between_halves),
        crosses_halves=changes.crosses_halves,
        instructions=changes.instructions,
        sparse_instructions=changes.sparse_instructions,
        lane_instructions=tuple(replace(row, cycles=2 * row.cycles) for row in target.lane_instructions),
        transposing_reads=(),
    )


def _chip(name: str, units: int, clock_ghz: float, gb_per_s: float, l2_mib: int, chiplets: int = 1) -> Chip:
    return Chip(
        name=name, compute_units=units, clock_ghz=clock_ghz, memory_gb_per_s=gb_per_s, l2_bytes=l2_mib * KIB * KIB,
        chiplets=chiplets,
    )  # fmt: skip


GFX900 = AmdTarget(
    name="gfx900",
    vendor="amd",
    chip=_chip("MI25", 64, 1.5, 484, 4),
    dialect=dialects.GFX9,
    hazards=amd_hazards.GCN5,
    switches=("xnack",),
    barrier_backs_off=False,
    lanes=64,
    shared_bytes=64 * KIB,
    shared_bytes_per_unit=64 * KIB,
    registers=256,
    registers_per_unit=64 * KIB,
    waves_per_simd=10,
    register_granule=4,
    vector_issue_cycles=4,
    instructions=(),
    lane_instructions=(rows.packed(F16, 64),),
    packs=frozenset({F16}),
    unpacks=frozenset({F16}),
    atomic_adds=frozenset({I32}),
    unaligned_access=True,
    direct_to_shared_bytes=(4,),
    direct_to_shared_in_lane_order=True,
    verified="assembled by LLVM and checked in the emulator",
)
GFX803 = replace(
    GFX900,
    name="gfx803",
    chip=_chip("R9 Nano", 64, 1.0, 512, 2),
    dialect=dialects.GFX8,
    hazards=amd_hazards.GCN3,
    switches=(),
    lane_instructions=(),
    pair_arithmetic=frozenset(),
)
GFX906 = replace(
    GFX900,
    name="gfx906",
    chip=_chip("MI50", 60, 1.7, 1024, 4),
    switches=("sramecc", "xnack"),
    lane_instructions=(*rows.dots(64), rows.packed(F16, 64)),
    extras=frozenset({"v_fmac_f32", "v_fma_mix_f32"}),
)
GFX908 = replace(
    GFX906,
    name="gfx908",
    chip=_chip("MI100", 120, 1.5, 1229, 8),
    dialect=dialects.GFX908,
    hazards=amd_hazards.CDNA1,
    accumulator_registers=256,
    only_accumulator_registers=True,
    registers_per_unit=128 * KIB,  # Half of them in each file.
    instructions=rows.CDNA1_MFMA,
    atomic_adds=frozenset({I32, F32}),
    atomic_adds_return=False,
)
GFX90A = replace(
    GFX908,
    name="gfx90a",
    chip=_chip("MI210", 104, 1.7, 1638, 8),
    dialect=dialects.GFX90A,
    hazards=amd_hazards.CDNA2,
    only_accumulator_registers=False,
    joint_register_file=True,
    even_tuples=True,
    preloaded_words=14,
    waves_per_simd=8,
    register_granule=8,
    instructions=rows.CDNA2_MFMA,
    lane_instructions=(*GFX908.lane_instructions, rows.packed(F32, 64)),
    atomic_adds=frozenset({I32, F32, F64}),
    atomic_adds_return=True,
    barrier_backs_off=True,
)
GFX942 = replace(
    GFX90A,
    name="gfx942",
    # AMD's best bf16 product on it makes 708 TFLOP/s while multiplying 94% of the time, which implies this clock.
    chip=replace(_chip("MI300X", 304, 1.21, 5300, 32, chiplets=8), clock_share=1.21 / 2.1),
    dialect=dialects.GFX94,
    hazards=amd_hazards.CDNA3,
    instructions=rows.CDNA3_MFMA,
    sparse_instructions=rows.CDNA3_SPARSE,
    packs=frozenset({F16, E4M3FNUZ, E5M2FNUZ}),
    unpacks=frozenset({F16, E4M3FNUZ, E5M2FNUZ}),
    wide_read_lanes=_CROSSED_QUADS,
)
GFX950 = replace(
    GFX942,
    name="gfx950",
    chip=_chip("MI355X", 256, 2.4, 8000, 32, chiplets=8),
    hazards=amd_hazards.CDNA4,
    shared_bytes=160 * KIB,
    shared_bytes_per_unit=160 * KIB,
    shared_banks=64,
    wide_read_lanes=_CROSSED_HALVES,
    instructions=rows.CDNA4_MFMA,
    scaled_instructions=rows.CDNA4_SCALED,
    sparse_instructions=rows.CDNA4_SPARSE,
    packs=frozenset({F16, BF16, E4M3, E5M2}),
    unpacks=frozenset({F16, E4M3, E5M2}),
    scaled_unpacks=frozenset({E2M1}),
    extras=GFX942.extras | {"v_cvt_pk_f16_f32"},
    direct_to_shared_bytes=(4, 16),
    transposing_reads=rows.CDNA4_TRANSPOSES,
)

GFX1030 = replace(
    GFX906,
    name="gfx1030",
    chip=_chip("RX 6900 XT", 40, 2.25, 512, 4),
    dialect=dialects.GFX10,
    hazards=amd_hazards.NONE,
    switches=(),
    barrier_backs_off=True,
    lanes=32,
    shared_bytes_per_unit=128 * KIB,
    registers_per_unit=128 * KIB,
    waves_per_simd=16,
    register_granule=16,
    vector_issue_cycles=1,
    lane_instructions=(*rows.dots(32), rows.packed(F16, 32)),
    direct_to_shared_bytes=(),
    direct_to_shared_in_lane_order=False,
    wave64=Wave64(crosses_halves="v_readlane_b32"),
)
GFX1010 = replace(
    GFX1030,
    name="gfx1010",
    chip=_chip("RX 5700 XT", 20, 1.9, 448, 4),
    hazards=amd_hazards.RDNA1,
    switches=("xnack",),
    waves_per_simd=20,
    register_granule=8,
    lane_instructions=(rows.packed(F16, 32),),
)
GFX1103 = replace(
    GFX1030,
    name="gfx1103",
    chip=_chip("Radeon 780M", 6, 2.7, 90, 2),
    dialect=dialects.GFX11,
    hazards=amd_hazards.RDNA3,
    instructions=rows.RDNA3_WMMA,
    wave64=Wave64(instructions=rows.RDNA3_WMMA_64, waits_between_halves=True, crosses_halves="v_permlane64_b32"),
    lane_instructions=(*rows.RDNA3_DOTS, rows.packed(F16, 32)),
    atomic_adds=frozenset({I32, F32}),
    wide_read_lanes=_CROSSED_QUADS,
)
GFX1101 = replace(
    GFX1103,
    name="gfx1101",
    chip=_chip("RX 7800 XT", 30, 2.4, 624, 4),
    registers_per_unit=192 * KIB,
    register_granule=24,
)
# These two start a wave wrongly unless sixteen scalar registers are initialised.
GFX1100 = replace(GFX1101, name="gfx1100", chip=_chip("RX 7900 XTX", 48, 2.5, 960, 6), group_id_in=15)
GFX1102 = replace(GFX1103, name="gfx1102", chip=_chip("RX 7600", 16, 2.6, 288, 2), group_id_in=15)
GFX1150 = replace(GFX1103, name="gfx1150", chip=_chip("Radeon 890M", 8, 2.9, 120, 2), hazards=amd_hazards.NONE)
GFX1151 = replace(GFX1101, name="gfx1151", chip=_chip("Radeon 8060S", 20, 2.9, 256, 2), hazards=amd_hazards.NONE)
GFX1201 = replace(
    GFX1101,
    name="gfx1201",
    chip=_chip("Radeon AI PRO R9700", 32, 2.9, 640, 8),
    dialect=dialects.GFX12,
    hazards=amd_hazards.RDNA4,
    group_id_in="ttmp9",
    instructions=rows.RDNA4_WMMA,
    sparse_instructions=rows.RDNA4_SPARSE,
    wave64=Wave64(
        instructions=rows.RDNA4_WMMA_64, sparse_instructions=rows.RDNA4_SPARSE_64, crosses_halves="ds_bpermute_b32"
    ),
    transposing_reads=rows.RDNA4_TRANSPOSES,
    packs=frozenset({F16, E4M3, E5M2}),
    unpacks=frozenset({F16, E4M3, E5M2}),
    wide_read_lanes=(),
)
GFX1200 = replace(GFX1201, name="gfx1200", chip=_chip("RX 9060 XT", 16, 3.1, 320, 4))
GFX1250 = replace(
    GFX1201,
    name="gfx1250",
    chip=_chip("MI455X", 256, 2.4, 19600, 32, chiplets=8),  # The clock and the cache are taken to be MI355X's.
    dialect=dialects.GFX125,
    hazards=amd_hazards.CDNA5,
    wave64=None,
    shared_bytes=320 * KIB,
    shared_bytes_per_unit=320 * KIB,
    shared_banks=64,
    registers=1024,
    registers_per_unit=128 * KIB,
    register_granule=16,
    even_tuples=True,
    instructions=rows.CDNA5_WMMA,
    scaled_instructions=rows.CDNA5_SCALED,
    sparse_instructions=rows.CDNA5_SPARSE,
    transposing_reads=rows.CDNA5_TRANSPOSES,
    lane_instructions=(rows.RDNA3_DOTS[-1], rows.packed(F16, 32), rows.packed(F32, 32)),
    packs=GFX950.packs,
    extras=GFX950.extras,
    atomic_adds=GFX950.atomic_adds,
    copy_engine="tdm",
    max_cluster=16,
    experimental=True,
    verified="experimental: assembled by LLVM and checked in the emulator; some layouts have only one source",
)

AMD_TARGETS = (
    GFX803, GFX900, GFX906, GFX908, GFX90A, GFX942, GFX950,
    GFX1010, GFX1030, GFX1100, GFX1101, GFX1102, GFX1103, GFX1150, GFX1151, GFX1200, GFX1201, GFX1250,
)  # fmt: skip
