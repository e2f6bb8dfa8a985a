"""Tensile's solution parameters: for each name, its legal values and what gemmsmith does with it.

A built name sets fields of `Solution`. A met name asks for what every kernel does. A subsumed name is a scheduling
hint, which our own scheduler replaces. A refused name is accepted only at the values that ask for nothing.
"""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any, Literal

Status = Literal["built", "met", "subsumed", "refused"]


@dataclass(frozen=True)
class Values:
    """The legal values of a name, and the words for them."""

    text: str
    holds: Callable[[Any], bool]


def one_of(*options: object) -> Values:
    return Values(", ".join(dict.fromkeys(map(str, options))), lambda value: value in options)


def between(low: int, high: int) -> Values:
    return Values(f"{low} to {high}", lambda value: isinstance(value, int) and low <= value <= high)


def numbers(*lengths: int) -> Values:
    def holds(value: Any) -> bool:
        is_list = isinstance(value, tuple) and len(value) in lengths
        return is_list and all(type(item) is int and 1 <= item <= 1024 for item in value)

    return Values(f"a list of {' or '.join(map(str, lengths))} numbers from 1 to 1024", holds)


OPERAND_SETS = ("", "a", "b", "ab")  # As TDMInst and TDMIterateMode number them.
FLAG = one_of(False, True)
ANY = Values("any", lambda value: True)
NUMBER = Values("a number", lambda value: isinstance(value, int | float))
PAIRS = Values(
    "a map of numbers",
    lambda value: (
        isinstance(value, tuple)
        and all(isinstance(pair, tuple) and list(map(type, pair)) == [int, int] for pair in value)
    ),
)
_WIDTH = one_of(-2, -1, 0, 1, 2, 3, 4, 6, 8, 16, 32)


@dataclass(frozen=True)
class Name:
    name: str
    status: Status
    values: Values
    meaning: str  # For a refused name, the reason.
    field: str = ""  # The field that takes the value as it is, or nothing if it is negative: "choose for me".
    neutral: Container[Any] = ()  # The values at which a refused name is accepted.


def _expanded(pattern: str) -> Iterator[tuple[str, str]]:
    """`LdsPad*` stands for LdsPadA and LdsPadB."""
    for word in pattern.split():
        yield from ((word.replace("*", side), side.lower()) for side in ("AB" if "*" in word else "-"))


def _built(pattern: str, values: Values, meaning: str, field: str = "") -> list[Name]:
    return [
        Name(name, "built", values, meaning.replace("*", side), field.replace("*", side))
        for name, side in _expanded(pattern)
    ]


def _met(pattern: str, values: Values, meaning: str) -> list[Name]:
    return [Name(name, "met", values, meaning) for name, _ in _expanded(pattern)]


def _subsumed(pattern: str, meaning: str, values: Values = NUMBER) -> list[Name]:
    return [Name(name, "subsumed", values, meaning) for name, _ in _expanded(pattern)]


def _refused(pattern: str, reason: str, *neutral: object) -> list[Name]:
    return [Name(name, "refused", ANY, reason, neutral=neutral or (0,)) for name, _ in _expanded(pattern)]


_TILE = (
    *_built("MatrixInstruction", numbers(0, 4, 9), "`instruction`; with 9 numbers also the tile and the workers"),
    *_built("MIBlock", numbers(0, 6), "`instruction` and `blocks_m`, as logic files store them"),
    *_built("MIWaveGroup", numbers(0, 2), "`workers_m` and `workers_n`"),
    *_built("MIWaveTile", numbers(0, 2), "Instructions for each wave, which give `tile_m` and `tile_n`"),
    *_built("WorkGroup", numbers(3), "`workers_m`, `workers_n` and `local_split`"),
    *_built("ThreadTile", numbers(2), "With WorkGroup, `tile_m` and `tile_n`"),
    *_built("MacroTile0", between(1, 1024), "", "tile_m"),
    *_built("MacroTile1", between(1, 1024), "", "tile_n"),
    *_built("DepthU", between(-16, 1024), "", "tile_k"),
    *_built("LocalSplitU", between(1, 256), "", "local_split"),
    *_built("WavefrontSize", one_of(-1, 32, 64), "`wave_lanes` on RDNA. Elsewhere it has to be the target's"),
    *_built("ISA", ANY, "Chooses the target, where a file is built without one"),
    *_built("SourceSwap", FLAG, "`swap`, if there is a matrix instruction"),
    *_built("MIArchVgpr", FLAG, "`accumulate_in_vgprs`, where the target has two register files"),
    *_built("VectorWidth", _WIDTH, "`vector_width_m`, unless VectorWidthA is given"),
    *_built("VectorWidthA", _WIDTH, "", "vector_width_m"),
    *_built("VectorWidthB", _WIDTH, "", "vector_width_n"),
)

_LOADS = (
    *_built("GlobalReadVectorWidth", _WIDTH, "`load_width_a` and `load_width_b`, unless they have their own"),
    *_built("GlobalReadVectorWidth* GlobalLoadVectorWidth*", _WIDTH, "", "load_width_*"),
    *_built("NumLoadsCoalesced*", between(-1, 64), "", "loads_coalesced_*"),
    *_built("WaveSeparateGlobalRead*", between(0, 2), "", "wave_separate_*"),
    *_built("BufferLoad", FLAG, "", "buffer_load"),
    *_built("DirectToLds", between(0, 3), "`direct_to_shared_a` and `direct_to_shared_b`: 1 both, 2 A, 3 B"),
    *_built("DirectToLds*", FLAG, "", "direct_to_shared_*"),
    *_built("DirectToVgpr*", FLAG, "", "direct_to_registers_*"),
    *_built("TransposeLDS", between(-1, 2), "`k_major_a` and `k_major_b`"),
    *_built("UnrollMajorLDS*", FLAG, "`k_major_*`"),
    *_built(
        "LDSTrInst",
        FLAG,
        "`transposing_reads_a` and `transposing_reads_b`, for a tile-contiguous operand of 8 or 16 bits whose vector "
        "width is 1, on chips that have them",
    ),
    *_built("LdsPad*", between(-1, 256), "", "pad_*"),
    *_built("LdsBlockSizePerPad*", between(-1, 8192), "", "pad_interval_*"),
    *_built("LdsBlockSizePerPad", between(-1, 8192), "Both intervals, unless they have their own"),
    *_built("1LDSBuffer", between(-1, 1), "`stages`"),
    *_built("DtlPlusLdsBuf", between(-1, 1), "One more of `stages`, if DirectToLds is on"),
    *_built(
        "LocalReadVectorWidth LocalReadVectorWidth*",
        _WIDTH,
        "`local_read_width`, unless both operands skip shared memory",
    ),
    *_built("PrefetchGlobalRead", between(0, 16), "", "prefetch_global"),
    *_built("PrefetchLocalRead", between(0, 128), "", "prefetch_local"),
    *_built("DepthULdsDivisor", one_of(1, 2, 4), "", "shared_parts"),
    *_built("LocalDotLayout", one_of(-1, 1, 2, 4, 8), "", "k_interleave"),
    *_built("PreloadKernArgs PreloadKernelArguments", between(-1, 1), "`preload_arguments`, on chips that have it"),
    *_built(
        "EdgeType",
        one_of("ShiftPtr", "Branch", "None"),
        "Every kernel guards its edge tiles; None `requires` whole tiles",
    ),
    *_built("LoopTail", FLAG, "False `requires` whole chunks of K"),
    *_met("FractionalLoad", between(0, 2), "a tile need not divide evenly among the threads"),
    *_met("Use64bShadowLimit Use64bShadowLimitMX", FLAG, "tensors may be larger than 4 GiB"),
)

_OPERANDS = (
    *_built(
        "PackBatchDims",
        between(0, 2),
        "In a file, makes the batch part of M (1) or N (2); the other operand is then the same for every batch",
    ),
    *_built("DirectToVgprSparseMetadata", FLAG, "", "direct_to_registers_metadata"),
    *_built("LdsPadMetadata", between(-1, 256), "", "pad_metadata"),
    *_built("LdsPadMXS*", between(-1, 256), "", "pad_scales_*"),
    *_built(
        "MXScaleFormat",
        one_of("Auto", "NoSwizzle", "InMemorySwizzle", "HostPreSwizzle"),
        "In a file, the order of the scales: Auto is InMemorySwizzle with TDMInst. Elsewhere it has to be the "
        "problem's",
    ),
    *_met("MXLoadInst", one_of("Auto", "BufferLoad", "GlobalLoad", "TDM"), "Has to be the route of the operands"),
    *_built(
        "TDMInst",
        between(0, 3),
        "`loop=copy_engine` and `engine_operands`: 1 A, 2 B, 3 both. StaggerU and their load widths are subsumed",
    ),
    *_built("TDMSplit", FLAG, "`engine_split`, if TDMInst is on"),
    *_built("TDMIterateMode", between(-1, 3), "`engine_iterate`, if TDMInst is on: 1 A, 2 B, 3 both"),
    *_built("ClusterDim", numbers(2), "`cluster_m` and `cluster_n`"),
)

_WORK = (
    *_built("GlobalSplitU", between(-1, 4096), "`split_k`; 0 is 1, and -1 leaves it to selection"),
    *_built(
        "GlobalSplitUAlgorithm",
        one_of("SingleBuffer", "MultipleBuffer", "MultipleBufferSingleKernel"),
        "`split_algorithm`. The default is MultipleBuffer in both dialects",
    ),
    *_built("GlobalSplitUSummationAssignmentRoundRobin", FLAG, "The opposite of `split_contiguous`"),
    *_built("GlobalSplitUCoalesced", FLAG, "`split_contiguous`"),
    *_built("GlobalSplitUWorkGroupMappingRoundRobin", FLAG, "`split_slices_last`"),
    *_met("GlobalSplitUAtomicAdd", FLAG, "atomic sums use the hardware's add where it has one"),
    *_met("VectorAtomicWidth", one_of(-1, 1, 2), "For a compare-and-swap loop; 2 is refused on chips that need one"),
    *_met("MinKForGSU", between(0, 2**20), "a split kernel takes any K"),
    *_built("StreamK", between(0, 5), "`stream_k`; 4 and 5 are 3, with WorkAssignment subsumed", "stream_k"),
    *_built(
        "TileProcessingStrategy",
        one_of("None", "DataParallel", "StreamK"),
        "The newer name: DataParallel is `persistent`, and StreamK is `stream_k=3`",
    ),
    *_built("StreamKForceDPOnly", FLAG, "`persistent` in place of `stream_k`"),
    *_built("StreamKAtomic", FLAG, "`stream_k_atomic`, if StreamK is on"),
    *_built(
        "StreamKXCCMapping PersistentXCCMapping",
        between(0, 8),
        "`chiplets`, if StreamK is on. WorkGroupMappingXCC and its group are then subsumed",
    ),
    *_built("PersistentKernel", between(-1, 512), "`persistent`, and a `grid` of that many groups a compute unit"),
    *_met("PersistentKernelAlongBatch", FLAG, "a persistent kernel's walk includes the batches"),
    *_built("PrefetchAcrossPersistent", FLAG, "`prefetch_across_tiles`, if the kernel is persistent"),
    *_built("WorkGroupMapping", between(-1024, 1024), "`mapping`; 0 leaves it to selection, and is 8 in a file"),
    *_built("WorkGroupMappingXCC", between(-1, 32), "`chiplets`; -1 is the target's count"),
    *_built("WorkGroupMappingXCCGroup", between(-1, 1024), "`chiplet_group`; -1 is the target's compute units"),
    *_built("StaggerU", one_of(0, 1, 2, 4, 8, 16, 32, 64), "", "stagger"),
    *_built("StaggerUStride", between(-1, 2048), "`stagger_stride`, if StaggerU is on"),
    *_built("StaggerUMapping", between(0, 4), "`stagger_mapping`, if StaggerU is on"),
)

_STORES = (
    *_built("BufferStore", FLAG, "", "buffer_store"),
    *_built("StoreVectorWidth", _WIDTH, "`store_width`, for direct stores"),
    *_built("VectorStore", between(-1, 1), "0 is `store_width=1`"),
    *_built("StoreRemapVectorWidth", _WIDTH, "`store=remap` and its `store_width`; -1 leaves it to selection"),
    *_built("AtomicAddC", FLAG, "", "atomic_add_c"),
    *_built("StoreCInUnroll", FLAG, "", "store_in_loop"),
    *_built("StoreCInUnrollInterval", between(0, 16), "`store_interval`, if StoreCInUnroll is on"),
    *_met("StoreCInUnrollPostLoop StoreCInUnrollExact", FLAG, "leftover stores follow the loop, for any K"),
    *_built(
        "AssertFree0ElementMultiple AssertFree1ElementMultiple AssertSummationElementMultiple",
        between(1, 1024),
        "`requires` M, N or K to be a multiple. Always met in a grouped product",
    ),
    *_built(
        "AssertSizeEqual AssertSizeGreaterThan AssertSizeLessThan AssertSizeMultiple",
        PAIRS,
        "`requires`, by index. Always met for an index that is only a part of M, N, K or the batch",
    ),
    *_built(
        "AssertStride*Equal AssertStrideCEqual AssertStrideDEqual",
        PAIRS,
        "`requires`, by position in the tensor. Always met in a contraction",
    ),
    *_built("AssertAlphaValue AssertBetaValue", one_of(False, 1, -1), "`requires` that value"),
    *_built("AssertCEqualsD", FLAG, "`requires` C to be D"),
    *_built("AssertAIGreaterThanEqual AssertAILessThanEqual", NUMBER, "`requires` that many flops a byte"),
    *_built("DisableKernelPieces", between(-7, 9), "`disable`; the results are wrong"),
    *_met("ActivationFused", FLAG, "the activation is part of the epilogue"),
)

_AMD = (
    *_built(
        "NonTemporal* NonTemporalC NonTemporalD",
        between(0, 7),
        "`cache_a` to `cache_d`, as bits: 1 is sc0 or glc, 2 is sc1 or slc, and 4 is nt where the chip has it",
    ),
    *_built("NonTemporalE", between(0, 7), "`cache_aux`, likewise"),
    *_built("NonTemporalWS", between(0, 7), "`cache_partials`, if K is divided"),
    *_built("NonTemporalMXS*", between(0, 7), "`cache_scales_*`"),
    *_built("NonTemporalMetadata", between(0, 7), "`cache_metadata`"),
    *_built("NonTemporal", between(-1, 7), "The same for A, B, C, D and the metadata, in place of their own"),
    *_built(
        "ForceStoreSC1",
        one_of("Auto", False, True),
        "True adds sc0 and sc1 to `cache_d`, `cache_aux` and `cache_partials`",
    ),
    *_built("StorePriorityOpt", FLAG, "`loop_priority`"),
    *_built(
        "AggressivePerfMode",
        between(0, 2),
        "`multiply_priority`, if there is no matrix instruction. 2 also gives f64 with a 4 x 4 ThreadTile and a "
        "16 x 16 WorkGroup `max_occupancy=2`",
    ),
    *_built("MaxVgprNumber", between(0, 1024), "`max_registers`, if it is below 256"),
    *_built("MaxOccupancy", between(1, 64), "`max_occupancy`, if it is below 40"),
    *_built(
        "CodeObjectVersion",
        one_of("default", "V2", "V3", "V4", "V5", "V6", "4", "5", "6", 4, 5, 6),
        "`code_object_version`; it may be a global parameter. One that LLVM or the chip no longer takes is the default",
    ),
)

_HINTS = (
    *_subsumed(
        "ScheduleIterAlg ScheduleGlobalRead ScheduleLocalWrite GlobalReadPerMfma LocalWritePerMfma InnerUnroll "
        "ClusterLocalRead ExtraMiLatencyLeft ExtraLatencyForLR PerformanceSyncLocation "
        "PerformanceWaitLocation PerformanceWaitCount UnrollLoopSwapGlobalReadOrder UnrollMemFence OptPreLoopVmcnt "
        "UseCustomMainLoopSchedule ForceDisableShadowInit ConvertAfterDS SwapGlobalReadOrder UsePLRPack "
        "ScheduleGROverBarrier MinGRIncPerMfma MbskPrefetchMethod MbskPrefetchOpt HalfPLR PrefetchGL2 "
        "InitCIterWmma SwInstructionPrefetch SplitGlobalRead PrefetchAcrossPersistentMode DelayRemainingArguments "
        "TDMFuse ExpertSchedulingMode ClusterBarrier",
        "The scheduler orders the main loop and counts its waits",
    ),
    *_subsumed(
        "ExpandPointerSwap SuppressNoLoadLoop OptNoLoadLoop LoopDoWhile TailloopInNll UnrollIncIsDepthU "
        "AdaptiveGemm AdaptiveGemmGSUA AdaptiveGemmNTAB UseSubtileImpl",
        "The generator shapes the loop, its last passes and its run-time branches",
    ),
    *_subsumed(
        "UseSgprForGRO UseInstOffsetForGRO ThreadSeparateGlobalRead* GlobalRead2* LocalWrite2* LocalRead2* "
        "GlobalReadCoalesceGroup* GlobalReadCoalesceVector* VgprForLocalReadPacking LdsInitCVgprs "
        "MagicDivAlg Fp8NoPackUpConversion MFMA_BF16_1K DisableVgprOverlapping PackGranularity UseDualFMAC "
        "LDSSegmentInterleave",
        "The back end selects instructions and address forms",
    ),
    *_subsumed(
        "LdsBlockSizePerPadMetadata LdsBlockSizePerPadMXS* WaveSeparateGlobalReadMetadata TransposeLDSMetadata "
        "DirectToLdsMetadata",
        "The generator lays out scales and metadata",
    ),
    *_subsumed("PackFreeDims PackSummationDims", "Free indices always share a tile, and summed ones a loop", FLAG),
    *_subsumed("MACInstruction", "Multiply-adds are always fused", one_of("FMA", "MAD")),
    *_subsumed("KernelLanguage", "Kernels are always assembly or PTX", one_of("Assembly", "Source")),
    *_subsumed("WorkGroupMappingType", "Tiles are visited in bands", one_of("B", "Z")),
    *_subsumed("WorkAssignment", "Work is dealt before the launch", one_of("StaticGrid", "DynamicWorkQueue", "Hybrid")),
    *_subsumed("WorkQueueStealing StreamKWorkStealing", "Work is dealt before the launch"),
    *_subsumed("SpaceFillingAlgo SFCWGM", "Tiles are visited in bands", ANY),
    *_subsumed(
        "WorkGroupReduction StreamKFixupTreeReduction WaveSplitK", "The generator chooses where partial sums meet"
    ),
    *_subsumed(
        "MinVgprNumber MaxLDS NoReject MacroTileShapeMin MacroTileShapeMax",
        "The target's own limits decide what fits",
    ),
    *_subsumed(
        "TemporalHint TemporalHint* TemporalHintC TemporalHintD TemporalHintE TemporalHintWS TemporalHintMXS* "
        "TemporalHintMetadata NonVolatile NonVolatile* NonVolatileC NonVolatileD NonVolatileE NonVolatileWS "
        "NonVolatileMXS* NonVolatileMetadata MemoryModifierFormat NonTemporalGate TemporalHintGate NonVolatileGate",
        "The generator sets the cache policy; `cache_a` and its like ask for one",
        ANY,
    ),
    *_subsumed(
        "NumElementsPerBatchStore StoreSyncOpt GroupLoadStore InterleaveAlpha LdcEqualsLdd "
        "ActivationFuncCall ActivationAlt CompactLoopStore",
        "The generator orders the epilogue",
    ),
    *_subsumed(
        "CheckTensorDimAsserts CheckDimOverflow AssertMinApproxSize", "Sizes are checked on the host, before a launch"
    ),
    *_subsumed("BenchmarkFork", "Has no bearing on the kernel's code", ANY),
)

_REFUSED = (
    *_refused("CustomKernelName ReplacementKernel", "hand-written kernels are not generated", "", 0),
    *_refused("Fp16AltImpl Fp16AltImplRound", "it changes the result, so it belongs in the problem type"),
    *_refused("DebugStreamK DebugPersistentKernelLoopForever DisableAtomicFail", "it makes the result wrong"),
    *_refused("DirectToVgprMXS*", "block scales take the route of their operand", -1, 0),
    *_refused("ReuseAcrossPersistent", "each tile loads its own operands"),
)

SECTIONS = {
    "The tile": _TILE,
    "Loads and shared memory": _LOADS,
    "Contractions, scales, sparsity and the Tensor Data Mover": _OPERANDS,
    "Dividing and ordering the work": _WORK,
    "Stores and predicates": _STORES,
    "Caches, priorities and limits, on AMD chips": _AMD,
    "Scheduling hints": _HINTS,
    "Refused": _REFUSED,
}
NAMES = {row.name: row for rows in SECTIONS.values() for row in rows}
AMD_NAMES = frozenset(row.name for row in _AMD)
