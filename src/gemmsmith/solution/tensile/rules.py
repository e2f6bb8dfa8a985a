"""Tensile's parameters whose fields depend on one another, on the target or on the problem.

As in Tensile, a name for one operand overrides the name for both, and the options of a feature that is
off describe nothing: GlobalSplitUAlgorithm with GlobalSplitU=1 is the same kernel whatever its value.
"""

from collections.abc import Iterator, Mapping
from typing import Any, get_args

from gemmsmith.errors import Unsupported
from gemmsmith.problem import ProblemType
from gemmsmith.problem.block_scales import BlockScales
from gemmsmith.problem.dtypes import F32
from gemmsmith.solution.parameters import Ablated
from gemmsmith.solution.tensile.amd_rules import amd_settings
from gemmsmith.solution.tensile.table import OPERAND_SETS
from gemmsmith.solution.tensile.tile import Settings, tile_settings
from gemmsmith.targets import Target

Asked = Mapping[str, Any]


# They say how threads load an operand, so the Tensor Data Mover leaves them nothing to say.
LOAD_NAMES = tuple(
    stem + side
    for stem in ("GlobalReadVectorWidth", "GlobalLoadVectorWidth", "NumLoadsCoalesced", "WaveSeparateGlobalRead")
    for side in "AB"
)
_ABOUT_SHARED_MEMORY = ("LdsPad", "LdsBlockSizePerPad", "NumLoadsCoalesced", "WaveSeparateGlobalRead")


def idle_names(asked: Asked, problem_type: ProblemType | None) -> Iterator[str]:
    """Yield the names that set a field directly, and belong to a feature that is off."""
    moved = OPERAND_SETS[asked.get("TDMInst", 0)].upper()
    yield from (name for name in LOAD_NAMES if name[-1] in moved)
    yield from ("StaggerU",) if moved else ()
    yield from (stem + side for stem in _ABOUT_SHARED_MEMORY for side in "AB" if asked.get(f"DirectToVgpr{side}"))
    if asked.get("StreamKForceDPOnly"):
        yield "StreamK"
    if problem_type:
        yield from (f"LdsPadMXS{side}" for side in "AB" if not problem_type.scales(side.lower()))
        yield from () if problem_type.sparse else ("DirectToVgprSparseMetadata", "LdsPadMetadata")
    if asked.get("DirectToVgprSparseMetadata"):
        yield "LdsPadMetadata"


def dependent_settings(asked: Asked, target: Target | None, problem_type: ProblemType | None) -> Settings:
    lanes = _lanes(asked, target)
    if (
        target
        and asked.get("WavefrontSize", -1) > 0
        and (asked.get("wave_lanes") or lanes != target.with_lanes(0).lanes)
    ):
        yield "WavefrontSize", "wave_lanes", lanes
    target = target and target.with_lanes(lanes)
    tile = list(tile_settings(asked, lanes))
    yield from tile
    has_matrix_instruction = not any((field, value) == ("instruction", None) for _, field, value in tile)
    yield from amd_settings(asked, target, problem_type, has_matrix_instruction=has_matrix_instruction)
    if has_matrix_instruction:
        yield from _matrix_options(asked, target)
        yield from _transposing_reads(asked, target, problem_type)
    for side in "AB":
        yield from _operand(asked, side, problem_type)
    if asked.get("VectorWidth", -1) > 0 and asked.get("VectorWidthA", -1) <= 0:
        yield "VectorWidth", "vector_width_m", asked["VectorWidth"]
    prefetches = asked.get("PrefetchGlobalRead", asked.get("prefetch_global", 1))
    if asked.get("DtlPlusLdsBuf", -1) > 0 and asked.get("DirectToLds") and prefetches and asked.get("1LDSBuffer") != 1:
        yield "DtlPlusLdsBuf", "stages", max(prefetches, 2) + 1
    elif asked.get("1LDSBuffer", -1) >= 0:
        yield "1LDSBuffer", "stages", 1 if asked["1LDSBuffer"] or not prefetches else 2 if prefetches <= 2 else 0
    yield from _mover(asked, target)
    _check_encoding(asked, problem_type)
    yield from _split(asked, target)
    yield from _order(asked, target)
    yield from _stores(asked)
    yield from _stagger(asked)
    for name in asked.keys() & {"PreloadKernArgs", "PreloadKernelArguments"}:
        # In Tensile too, it asks for preloading only where the chip has it.
        if asked[name] >= 0 and (target is None or getattr(target, "preloaded_words", 0)):
            yield name, "preload_arguments", bool(asked[name])
    if piece := asked.get("DisableKernelPieces"):
        pieces = get_args(Ablated)
        yield (
            "DisableKernelPieces",
            "disable",
            (pieces[max(-piece, 0) - 1],) if piece < 0 or piece > 7 else pieces[:piece],
        )


def _lanes(asked: Asked, target: Target | None) -> int:
    lanes: int = asked.get("WavefrontSize", -1)
    if lanes < 0 and asked.get("wave_lanes"):
        return int(asked["wave_lanes"])
    if target and lanes not in (-1, target.with_lanes(lanes).lanes):
        raise Unsupported(f"WavefrontSize={lanes}, but kernels for {target.name} have waves of {target.lanes}; drop it")
    return lanes if lanes > 0 else target.lanes if target else 64


def _matrix_options(asked: Asked, target: Target | None) -> Settings:
    if "SourceSwap" in asked:
        yield "SourceSwap", "swap", bool(asked["SourceSwap"])
    if "MIArchVgpr" in asked and (target is None or target.accumulator_registers):
        yield "MIArchVgpr", "accumulate_in_vgprs", bool(asked["MIArchVgpr"])


def _transposing_reads(asked: Asked, target: Target | None, problem_type: ProblemType | None) -> Settings:
    """As in Tensile, the one name applies to those operands that such a read can serve."""
    if "LDSTrInst" not in asked or not (target and problem_type):
        return
    for side, factor in zip("AB", problem_type.factor_types, strict=True):
        is_turned = asked.get(f"UnrollMajorLDS{side}") or asked.get("TransposeLDS") == 2
        is_tile_contiguous = problem_type.tensors[side.lower()].fastest != "k" and not is_turned
        width = max(asked.get(f"VectorWidth{side}", 1), asked.get("VectorWidth", 1) if side == "A" else 1)
        if not asked.get(f"DirectToVgpr{side}"):
            can_serve = is_tile_contiguous and width <= 1 and target.transposing_read("shared", factor) is not None
            yield "LDSTrInst", f"transposing_reads_{side.lower()}", bool(asked["LDSTrInst"]) and can_serve


def _operand(asked: Asked, side: str, problem_type: ProblemType | None) -> Settings:
    ours = side.lower()
    is_moved = ours in OPERAND_SETS[asked.get("TDMInst", 0)]
    own_widths = (asked.get(f"Global{verb}VectorWidth{side}", -1) for verb in ("Read", "Load"))
    if asked.get("GlobalReadVectorWidth", -1) > 0 and max(own_widths) <= 0 and not is_moved:
        yield "GlobalReadVectorWidth", f"load_width_{ours}", asked["GlobalReadVectorWidth"]
    if asked.get(f"DirectToVgpr{side}"):
        return  # The rest is about shared memory.
    if "DirectToLds" in asked and f"DirectToLds{side}" not in asked:
        yield "DirectToLds", f"direct_to_shared_{ours}", asked["DirectToLds"] in (1, 2 if side == "A" else 3)
    reading = f"LocalReadVectorWidth{side if asked.get(f'LocalReadVectorWidth{side}', -1) > 0 else ''}"
    if asked.get(reading, -1) > 0:
        yield reading, "local_read_width", asked[reading]
    if asked.get("LdsBlockSizePerPad", -1) >= 0 and asked.get(f"LdsBlockSizePerPad{side}", -1) < 0:
        yield "LdsBlockSizePerPad", f"pad_interval_{ours}", asked["LdsBlockSizePerPad"]
    order, own = asked.get("TransposeLDS", -1), asked.get(f"UnrollMajorLDS{side}")
    if own or (own is not None and order < 0):
        yield f"UnrollMajorLDS{side}", f"k_major_{ours}", bool(own)
    elif order == 1:
        yield "TransposeLDS", f"k_major_{ours}", problem_type.tensors[ours].fastest == "k" if problem_type else None
    elif order >= 0:
        yield "TransposeLDS", f"k_major_{ours}", order == 2


def _mover(asked: Asked, target: Target | None) -> Settings:
    moved = OPERAND_SETS[asked.get("TDMInst", 0)]
    has_tdm = target is None or target.copy_engine == "tdm"
    if moved and not has_tdm:
        raise Unsupported(f"TDMInst={asked['TDMInst']} needs the Tensor Data Mover of gfx1250; use 0, or that target")
    if "TDMInst" in asked and has_tdm:
        yield "TDMInst", "loop", "copy_engine" if moved else "cooperative"
    if moved:
        yield "TDMInst", "engine_operands", moved
    if moved or "TDMInst" not in asked:
        if asked.get("TDMSplit"):
            yield "TDMSplit", "engine_split", True
        if iterated := max(asked.get("TDMIterateMode", 0), 0) & asked.get("TDMInst", 3):
            yield "TDMIterateMode", "engine_iterate", OPERAND_SETS[iterated]
    if "ClusterDim" in asked:
        yield from (("ClusterDim", f"cluster_{axis}", n) for axis, n in zip("mn", asked["ClusterDim"], strict=True))


def scale_order(scales: BlockScales) -> str:
    """Return the MXScaleFormat that names the order of these scales in memory."""
    return "HostPreSwizzle" if scales.shuffled else "NoSwizzle" if scales.interleave == 1 else "InMemorySwizzle"


def _check_encoding(asked: Asked, problem_type: ProblemType | None) -> None:
    """These names say what the tensors are. A file's reader has put that into the problem type."""
    order, route = asked.get("MXScaleFormat", "Auto"), asked.get("MXLoadInst", "Auto")
    for scales in filter(None, map(problem_type.scales, "ab")) if problem_type else ():
        if order not in ("Auto", own := scale_order(scales)):
            raise Unsupported(f"MXScaleFormat={order}, but these scales are in the order {own}; use that")
        if route != "Auto" and (route == "TDM") != bool(asked.get("TDMInst")):
            raise Unsupported(f"MXLoadInst={route}, but scales take the route of their operand; use Auto")
    if asked.get("PackBatchDims") and problem_type and problem_type.batching != "single":
        raise Unsupported("PackBatchDims changes the tensors' shapes, so it is only for files; use einsum")


def _split(asked: Asked, target: Target | None) -> Settings:
    slices, stream_k = asked.get("GlobalSplitU", -1), asked.get("StreamK", asked.get("stream_k"))
    if slices >= 0:
        yield "GlobalSplitU", "split_k", max(slices, 1)
    if slices not in (0, 1):
        for name, field, convert in (
            ("GlobalSplitUAlgorithm", "split_algorithm", str),
            ("GlobalSplitUCoalesced", "split_contiguous", bool),
            ("GlobalSplitUSummationAssignmentRoundRobin", "split_contiguous", lambda value: not value),
            ("GlobalSplitUWorkGroupMappingRoundRobin", "split_slices_last", bool),
        ):
            if name in asked:
                yield name, field, convert(asked[name])
        swaps = asked.get("GlobalSplitUAlgorithm") == "SingleBuffer" and target and F32 not in target.atomic_adds
        if swaps and asked.get("VectorAtomicWidth") == 2:
            raise Unsupported("VectorAtomicWidth=2, but a compare-and-swap takes one element; use 1 or -1")
    if "StreamKAtomic" in asked and stream_k != 0 and not asked.get("StreamKForceDPOnly"):
        yield "StreamKAtomic", "stream_k_atomic", bool(asked["StreamKAtomic"])


def _order(asked: Asked, target: Target | None) -> Settings:
    def chip(name: str, fact: str) -> int:
        if target is None:
            raise Unsupported(f"{name}={asked[name]} depends on the chip; name a target")
        return int(getattr(target.chip, fact))

    stream_k, groups = asked.get("StreamK", asked.get("stream_k")), asked.get("PersistentKernel")
    if stream_k and asked.get("StreamKForceDPOnly"):
        yield "StreamKForceDPOnly", "persistent", True
    elif groups is not None:
        yield "PersistentKernel", "persistent", groups != 0
    if groups and groups > 0:
        yield "PersistentKernel", "grid", groups * chip("PersistentKernel", "compute_units")
    if "PrefetchAcrossPersistent" in asked and (groups != 0 or stream_k):
        yield "PrefetchAcrossPersistent", "prefetch_across_tiles", bool(asked["PrefetchAcrossPersistent"])
    if "WorkGroupMapping" in asked:
        yield "WorkGroupMapping", "mapping", asked["WorkGroupMapping"] or 1
    chiplets, run = asked.get("WorkGroupMappingXCC"), asked.get("WorkGroupMappingXCCGroup")
    if asked.get("StreamKXCCMapping") and stream_k != 0:
        yield "StreamKXCCMapping", "chiplets", asked["StreamKXCCMapping"]
        chiplets = chiplets if chiplets and chiplets > 1 else None  # At rest, it leaves the choice to the other.
    if chiplets is not None:
        yield (
            "WorkGroupMappingXCC",
            "chiplets",
            chip("WorkGroupMappingXCC", "chiplets") if chiplets < 0 else chiplets or 1,
        )
    if run is not None and asked.get("WorkGroupMappingXCC") not in (0, 1):
        name = "WorkGroupMappingXCCGroup"
        yield name, "chiplet_group", chip(name, "compute_units") if run < 0 else run


def _stores(asked: Asked) -> Settings:
    remap = asked.get("StoreRemapVectorWidth", -1)
    if remap >= 0:
        yield "StoreRemapVectorWidth", "store", "remap" if remap else "direct"
    if remap > 0:
        yield "StoreRemapVectorWidth", "store_width", remap
    elif asked.get("VectorStore") == 0:
        yield "VectorStore", "store_width", 1
    elif asked.get("StoreVectorWidth", -1) > 0:
        yield "StoreVectorWidth", "store_width", asked["StoreVectorWidth"]
    if asked.get("StoreCInUnrollInterval") and asked.get("StoreCInUnroll", asked.get("store_in_loop")):
        yield "StoreCInUnrollInterval", "store_interval", asked["StoreCInUnrollInterval"]


def _stagger(asked: Asked) -> Settings:
    if asked.get("StaggerU", asked.get("stagger")) not in (0, 1) and not asked.get("TDMInst"):
        for name, field in (("StaggerUStride", "stagger_stride"), ("StaggerUMapping", "stagger_mapping")):
            if asked.get(name, -1) >= 0:
                yield name, field, asked[name]
