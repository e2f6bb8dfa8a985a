"""Our problem types and solutions under Tensile's names, as far as it has names for them."""

from collections.abc import Iterator
from typing import Any

from gemmsmith.formats.tensile.data_types import number_for
from gemmsmith.formats.tensile.problem_type import OUR_ACTIVATION
from gemmsmith.formats.tensile.size import Size
from gemmsmith.problem import ProblemType, Tensor
from gemmsmith.problem.contraction import AXES, Contraction
from gemmsmith.problem.dtypes import F16, F32, TF32, stored_as
from gemmsmith.solution import Solution
from gemmsmith.solution.tensile.amd_rules import amd_names
from gemmsmith.solution.tensile.predicates import MULTIPLES
from gemmsmith.solution.tensile.table import NAMES, OPERAND_SETS
from gemmsmith.targets import Target

_SYNONYMS = ("GlobalLoadVectorWidthA", "GlobalLoadVectorWidthB")
_ZERO_DERIVES = ("load_width", "vector_width", "loads_coalesced")


def type_record(problem_type: ProblemType) -> dict[str, Any]:
    epilogue, factors = problem_type.epilogue, problem_type.factor_types
    names = [activation.name for activation in epilogue.activations]
    theirs = {ours: name for name, ours in OUR_ACTIVATION.items()}
    bias = epilogue.bias or epilogue.bias_gradient
    scales = [scale for scale in (epilogue.scale_a, epilogue.scale_b) if scale]
    return {
        "OperationType": "GEMM",
        "TransposeA": problem_type.a.fastest == "k",
        "TransposeB": problem_type.b.fastest == "n",
        "Batched": problem_type.batching != "single",
        "StridedBatched": problem_type.batching != "pointers",
        "GroupedGemm": problem_type.batching in ("list", "ragged_m", "ragged_k"),
        "DataType": number_for(*map(stored_as, factors)),
        "DataTypeA": number_for(problem_type.a.dtype),
        "DataTypeB": number_for(problem_type.b.dtype),
        "DestDataType": number_for(problem_type.d.dtype),
        "ComputeDataType": number_for(F16 if problem_type.acc_type is F16 else problem_type.compute_type),
        "F32XdlMathOp": number_for(TF32 if factors[0] is TF32 else F32),
        "HighPrecisionAccumulate": problem_type.acc_type.bits > factors[0].bits,
        "ComplexConjugateA": problem_type.conjugate_a,
        "ComplexConjugateB": problem_type.conjugate_b,
        "UseBeta": epilogue.c is not None,
        "UseScaleAB": "" if not scales else "Vector" if any(scale.axes for scale in scales) else "Scalar",
        "UseScaleCD": bool(epilogue.scale_c or epilogue.scale_d),
        "UseScaleAlphaVec": _direction(epilogue.alpha_vector),
        "UseBias": _direction(bias),
        "BiasDataTypeList": [number_for(bias.dtype)] if bias else [],
        "BiasSrc": epilogue.bias_source.upper(),
        "Gradient": epilogue.is_gradient or epilogue.bias_gradient is not None,
        "UseE": epilogue.aux is not None,
        "DataTypeE": number_for((epilogue.aux or problem_type.d).dtype),
        "Activation": bool(names),
        "ActivationType": theirs.get(names[0], "all") if len(names) == 1 else "all" if names else "none",
        "OutputAmaxD": epilogue.amax is not None,
        "UseGateResidual": epilogue.gate is not None,
        "StochasticRounding": epilogue.stochastic_rounding,
        **dict(_encoding(problem_type)),
        **(_contraction(problem_type.contraction) if problem_type.contraction else {}),
    }


def _encoding(problem_type: ProblemType) -> Iterator[tuple[str, Any]]:
    for side, factor in zip("AB", problem_type.factor_types, strict=True):
        if problem_type.is_encoded:
            yield f"MacDataType{side}", number_for(stored_as(factor))
        if problem_type.shuffle(side.lower()):
            yield f"SwizzleTensor{side}", True
        if problem_type.shuffle(f"{side.lower()}_scales"):
            yield "MXScaleFormat", "HostPreSwizzle"
        if scales := problem_type.scales(side.lower()):
            yield f"MXBlock{side}", scales.depth
            yield f"MXBlockFree{side}", scales.rows
            yield f"DataTypeMXS{side}", number_for(scales.tensor.dtype)
    if problem_type.metadata:
        yield "Sparse", " ab".index(problem_type.sparse)
        yield "MetadataLayout", int(problem_type.metadata.fastest != "k")


def _numbered(contraction: Contraction) -> list[tuple[str, str]]:
    """Return the axis and letter of each of Tensile's indices. An axis with no index gets one of size 1."""
    axis_of = {letter: axis for axis in AXES for letter in contraction.along(axis)}
    pairs = [(axis_of[letter], letter) for letter in dict.fromkeys((*contraction.d[::-1], *axis_of))]
    pairs += [(axis, "") for axis in "mnk" if not contraction.along(axis)]
    return sorted(pairs, key=lambda pair: pair[0] == "k")


def _contraction(contraction: Contraction) -> dict[str, Any]:
    numbered = _numbered(contraction)
    record = dict[str, Any](OperationType="TensorContraction")
    number = {letter: index for index, (_, letter) in enumerate(numbered)}
    summed = [index for index, (axis, _) in enumerate(numbered) if axis == "k"]
    for side, other in (("a", "n"), ("b", "m")):
        own = [number[letter] for letter in reversed(contraction.indices_of(side))]
        own += [index for index, (axis, _) in enumerate(numbered) if axis != other and index not in own]
        mirrored = [number[letter] for letter in getattr(contraction, f"mirrored_{side}")]
        record[f"IndexAssignments{side.upper()}"] = own
        record[f"MirrorDims{side.upper()}"] = [index for index in summed if index in mirrored]
    pairs = (sorted(map(number.__getitem__, each.indices)) for each in contraction.padded if each.side == "a")
    record["ZeroPadA"] = [[*pair, -1, -1] for pair in pairs if [numbered[i][0] for i in pair] == ["m", "k"]]
    return record | {"NumIndicesC": summed[0]}


def size_record(problem_type: ProblemType, size: Size) -> list[int]:
    """Return the sizes by index. A library keeps only M, N, K and the batch, so each goes to its fastest index."""
    if contraction := problem_type.contraction:
        fastest = {axis: contraction.along(axis)[:1] for axis in AXES}
        return [getattr(size, axis) if letter == fastest[axis] else 1 for axis, letter in _numbered(contraction)]
    return [size.m, size.n, size.k] if problem_type.batching == "single" else [size.m, size.n, size.batch, size.k]


def _direction(vector: Tensor | None) -> int:
    return 0 if vector is None else 2 if vector.axes == "n" else 1


def solution_record(solution: Solution, target: Target) -> dict[str, Any]:
    names: dict[str, Any] = {}
    for row in NAMES.values():
        if row.field and row.name not in _SYNONYMS:
            value = getattr(solution, row.field)
            names[row.name] = -1 if value is None or (value == 0 and row.field.startswith(_ZERO_DERIVES)) else value
    names |= _tile(solution, target) | amd_names(solution)
    names |= {
        "GlobalSplitU": solution.split_k,
        "GlobalSplitUAlgorithm": solution.split_algorithm,
        "GlobalSplitUCoalesced": solution.split_contiguous,
        "GlobalSplitUWorkGroupMappingRoundRobin": solution.split_slices_last,
        "LocalReadVectorWidth": solution.local_read_width or -1,
        "StaggerUStride": solution.stagger_stride,
        "StaggerUMapping": solution.stagger_mapping,
        "StreamKAtomic": solution.stream_k_atomic,
        "PersistentKernel": -int(solution.persistent),
        "WorkGroupMapping": solution.mapping,
        "WorkGroupMappingXCC": solution.chiplets,
        "1LDSBuffer": {1: 1, 2: 0}.get(solution.stages, -1),
        "StoreVectorWidth": solution.store_width or -1,
        "StoreRemapVectorWidth": (solution.store_width or -1) if solution.store == "remap" else 0,
    }
    if solution.loop == "copy_engine" and target.copy_engine == "tdm":
        names |= {
            "TDMInst": OPERAND_SETS.index(solution.engine_operands),
            "TDMSplit": solution.engine_split,
            "TDMIterateMode": OPERAND_SETS.index(solution.engine_iterate),
            "ClusterDim": [solution.cluster_m, solution.cluster_n],
        }
    if solution.transposing_reads_a or solution.transposing_reads_b:
        names["LDSTrInst"] = True
    names |= {f"UnrollMajorLDS{s}": own for s in "AB" if (own := solution.of("k_major", s.lower())) is not None}
    names |= {
        MULTIPLES[axis]: n for axis, relation, n in solution.requires if relation == "multiple" and axis in MULTIPLES
    }
    legal = {name: tuple(value) if isinstance(value, list) else value for name, value in names.items()}
    return {name: value for name, value in names.items() if NAMES[name].values.holds(legal[name])}


def _tile(solution: Solution, target: Target) -> dict[str, Any]:
    workers, shape = [solution.workers_m, solution.workers_n], solution.instruction
    if shape is None:
        each = [solution.tile_m // workers[0], solution.tile_n // workers[1]]
        record: dict[str, Any] = {
            "MatrixInstruction": [],
            "WorkGroup": [*workers, solution.local_split],
            "ThreadTile": each,
        }
        return record | ({"WavefrontSize": solution.wave_lanes} if solution.wave_lanes else {})
    blocks = [solution.blocks_m, shape[3] // solution.blocks_m]
    spans = [shape[at] * blocks[at] * workers[at] for at in (0, 1)]
    record = {
        "MatrixInstruction": list(shape),
        "MIBlock": [*shape, *blocks],
        "MIWaveGroup": workers,
        "SourceSwap": solution.swap,
        "MIArchVgpr": solution.accumulate_in_vgprs,
        "WavefrontSize": solution.wave_lanes or target.lanes,
    }
    if solution.tile_m % spans[0] or solution.tile_n % spans[1]:  # A swapped instruction that is not square.
        return record
    return record | {"MIWaveTile": [solution.tile_m // spans[0], solution.tile_n // spans[1]]}
