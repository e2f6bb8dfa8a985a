"""A Tensile problem type as its file states it: checked, with every default filled in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gemmsmith.errors import unknown
from gemmsmith.formats.tensile.convolution import Convolution, read_convolution
from gemmsmith.formats.tensile.data_types import K_MULTIPLES, Dialect, for_operand, letters_of, refusal_of
from gemmsmith.formats.tensile.document import Map, shown
from gemmsmith.formats.tensile.indices import LETTERS, Indices, letters, read_indices
from gemmsmith.problem.encoding import METADATA_DEPTH

MAX_STRIDE = 2**48

_FLAGS = {
    "TransposeA": False, "TransposeB": True, "Batched": False, "StridedBatched": True, "GroupedGemm": False,
    "UseBeta": True, "UseInitialStrides": False, "UseInitialStridesAB": False, "UseInitialStridesCD": False,
    "HighPrecisionAccumulate": False, "ComplexConjugateA": False, "ComplexConjugateB": False,
    "StochasticRounding": False, "Fp32toFp8SWClip": True, "Fp16AltImpl": False, "Fp16AltImplRound": False,
    "UseScaleCD": False, "UseE": False, "Gradient": False, "UseGateResidual": False, "Activation": False,
    "OutputAmaxD": False, "UseScaleDVec": False, "SwizzleTensorA": False, "SwizzleTensorB": False, "SparseA": False,
}  # fmt: skip
_OPERATIONS = (
    "GEMM",
    "TensorContraction",
    "ConvolutionForward",
    "ConvolutionBackwardData",
    "ConvolutionBackwardWeights",
)
_CHOICES: dict[str, tuple[Any, ...]] = {
    "OperationType": _OPERATIONS,
    "UseScaleAB": ("", "Scalar", "Vector", False, True),
    "UseScaleAlphaVec": (0, 1, 2, 3),
    "UseBias": (0, 1, 2, 3),
    "BiasSrc": ("D", "A", "B"),
    "Sparse": (0, 1, 2),
    "MetadataLayout": (0, 1),
    "MXScaleFormat": ("Auto", "NoSwizzle", "HostPreSwizzle", "InMemorySwizzle"),
}
_TYPES = (
    "DataType", "DataTypeA", "DataTypeB", "MacDataTypeA", "MacDataTypeB", "DestDataType", "ComputeDataType",
    "DataTypeE", "DataTypeAmaxD", "DataTypeMXSA", "DataTypeMXSB", "ActivationComputeDataType", "F32XdlMathOp",
)  # fmt: skip
_TYPE_LISTS = ("BiasDataTypeList", "GateResidualDataTypeList")
_WITHOUT_KERNELS = {
    "B2BGemm": "a kernel computes one product",
    "ZeroPadB": "as in Tensile, only A is padded",
    **dict.fromkeys(("UseScaleD", "UseScaleDVec"), "D takes one scale, not a vector; use UseScaleCD"),
}
# These change no result: a guard that dgelu does not need here, instruction choices, and host-side options.
HINTS = (
    "ActivationNoGuard", "ActivationGuard", "ActivationHPA", "Fp8NoPackUpConversion", "SupportUserArgs",
    "TileAwareSelection", "SilentHighPrecisionAccumulate", "AllowNoFreeDims", "BetaOnlyUseBias",
    "ActivationFuncCall", "ActivationAlt", "ActivationFused",
)  # fmt: skip
_DERIVED = (
    "AssignedDerivedParameters", "Index0", "Index1", "Index01A", "Index01B", "IndexAssignmentsLD",
    "IndexAssignmentsMetadata", "IndexAssignmentsMXSA", "IndexAssignmentsMXSB", "IndexUnroll", "IndexUnrollA",
    "IndexUnrollB", "IndexUnrollM", "IndexUnrollMXSA", "IndexUnrollMXSB", "IndicesBatch", "IndicesFree",
    "IndicesSummation", "NumIndicesBatch", "NumIndicesFree", "NumIndicesLD", "NumIndicesSummation", "TLUA", "TLUB",
    "TLUMetadata", "TLUMXSA", "TLUMXSB", "Tensor0", "Tensor1", "TileA", "TileB", "TotalIndices", "MirrorDimsMetadata",
    "MirrorDimsMXSA", "MirrorDimsMXSB", "DataTypeMetadata", "Index01MXSA", "Index01MXSB", "isMixMode",
    "Int4EncodingA",  # It has a value in every type, and describes only int4 weights, which are not read.
)  # fmt: skip
KEYS = {
    *_FLAGS, *_CHOICES, *_TYPES, *_TYPE_LISTS, *_WITHOUT_KERNELS, *HINTS, *_DERIVED, "ActivationType", "NumIndicesC",
    "IndexAssignmentsA", "IndexAssignmentsB", "SetConstStrideA", "SetConstStrideB", "SetConstStrideBias",
    "ConvolutionConfig", "MirrorDimsA", "MirrorDimsB", "ZeroPadA", "MXBlockA", "MXBlockB", "MXBlockFreeA",
    "MXBlockFreeB",
}  # fmt: skip
LITE_KEYS = {
    "Activation", "UseBias", "UseScaleAB", "UseScaleAlphaVec", "UseE", "GroupedGemm", "SupportUserArgs", "Sparse",
}  # fmt: skip

_FOR_INTEGERS = ("none", "abs", "relu", "leakyrelu", "clippedrelu", "clamp")
_FORWARD = (*_FOR_INTEGERS, "gelu", "geluscaling", "sigmoid", "tanh", "silu", "swish")
_BACKWARD = ("none", "dgelu", "drelu")
_HIPBLASLT = ("none", "relu", "clamp", "gelu", "sigmoid", "silu", "dgelu", "drelu")
OUR_ACTIVATION = {name: name for name in (*_FORWARD, *_BACKWARD)} | {"gelu": "gelu_tanh", "dgelu": "dgelu_tanh"}


def activation_named(name: object, sets: Sequence[str] = ()) -> str:
    if (lower := str(name).lower()) not in (*OUR_ACTIVATION, *sets):
        raise unknown("activation", str(name)[:40], [*OUR_ACTIVATION, *sets])
    return lower


@dataclass(frozen=True, kw_only=True)
class TensileType:
    """`options` holds the flags and choices, and `types` the letters."""

    options: dict[str, Any]
    types: dict[str, str]
    bias_types: tuple[str, ...]
    gate_types: tuple[str, ...]
    activation: str
    indices: Indices
    convolution: Convolution | None
    blocks: dict[str, tuple[int, int]]  # For an operand with block scales, the rows and the K that share one.
    constant_strides: dict[str, int]  # By "a.1": position 1 of A.
    refusal: str | None
    dialect: Dialect

    @property
    def sparse(self) -> str:
        return ("", "a", "b")[self.options["Sparse"] or int(self.options["SparseA"])]

    @property
    def k_multiple(self) -> int:
        """K must fill whole bytes of packed values and of metadata."""
        return METADATA_DEPTH if self.sparse else max(K_MULTIPLES.get(self.types[f"DataType{x}"], 1) for x in "AB")

    @property
    def name(self) -> str:
        """As Tensile begins it, such as Cijk_Alik_Bljk_HHS_BH."""
        a, b = (letters(self.indices.of(x)) + "C" * self.options[f"ComplexConjugate{x.upper()}"] for x in "ab")
        own = [self.types[key].removesuffix("O") for key in ("DataType", "DestDataType", "ComputeDataType")]
        flags = "B" * self.options["UseBeta"] + "H" * self.options["HighPrecisionAccumulate"]
        types = own[0] + flags if len(set(own)) == 1 else f"{''.join(own)}_{flags}".rstrip("_")
        return f"C{LETTERS[: self.indices.outputs]}_A{a}_B{b}_{types}"

    @property
    def activations(self) -> tuple[str, ...]:
        """Under Tensile's names, in the order of the kernel's run-time index."""
        if self.activation not in ("all", "hipblaslt_all"):
            return () if self.activation == "none" else (self.activation,)
        is_real = self.types["ComputeDataType"] in "SH"
        names = _BACKWARD if self.options["Gradient"] else _FORWARD if is_real else _FOR_INTEGERS
        return tuple(name for name in names if self.activation == "all" or name in _HIPBLASLT)


def read_type(entry: Map, dialect: Dialect) -> TensileType:
    """Keys that are not in `KEYS` are for the caller to judge."""
    options: dict[str, Any] = {key: entry.flag(key, default) for key, default in _FLAGS.items()}
    options |= {key: entry.choice(key, choices) for key, choices in _CHOICES.items()}
    types = _types(entry, options, dialect)
    wide = [own for key in ("ComputeDataType", "DestDataType", "DataTypeA") if (own := types[key]).isalpha()]
    with entry.at("ActivationType"):
        named = entry.get("ActivationType") or "all"
        activation = activation_named(named, ("all", "hipblaslt_all")) if options["Activation"] else "none"
    operation, convolution = options["OperationType"], None
    if operation.startswith("Convolution") and "IndexAssignmentsA" not in entry:  # A logic file has its contraction.
        convolution = read_convolution(entry, operation.removeprefix("Convolution"))
        options["UseBeta"] = entry.flag("UseBeta")
    indices = convolution.indices if convolution else read_indices(entry, is_gemm=operation == "GEMM")
    parsed = TensileType(
        options=options,
        types=types,
        bias_types=type_list(entry, "BiasDataTypeList", dialect) or tuple(dict.fromkeys(wide)) or ("S",),
        gate_types=type_list(entry, "GateResidualDataTypeList", dialect) or (types["DestDataType"],),
        activation=activation,
        indices=replace(indices, pack=4) if types["DataType"] == "4xi8" else indices,
        convolution=convolution,
        blocks=dict(_blocks(entry)),
        # In a convolution these would count Tensile's own indices, and the convolution itself settles every stride.
        constant_strides={} if convolution else dict(_constant_strides(entry, indices)),
        refusal=None,
        dialect=dialect,
    )
    return replace(parsed, refusal=next(_refusals(parsed, entry), None))


def type_list(entry: Map, key: str, dialect: Dialect) -> tuple[str, ...]:
    with entry.at(key):
        return tuple(dict.fromkeys(for_operand(letters_of(item, dialect), "a") for item in entry.listed(key)))


def _types(entry: Map, options: dict[str, Any], dialect: Dialect) -> dict[str, str]:
    types = {}
    for key in _TYPES:
        if entry.get(key) is not None:
            with entry.at(key):
                types[key] = letters_of(entry[key], dialect)
    data = types.setdefault("DataType", "S")
    for side in "AB":
        for key in (f"DataType{side}", f"MacDataType{side}"):
            types[key] = for_operand(types.get(key, data), side.lower())
    output = types["DestDataType"] = for_operand(types.get("DestDataType", data), "b")
    compute = types.get("ComputeDataType", output)
    if data in ("I8", "4xi8"):
        compute = "I" if compute in ("I", "I8", "4xi8") else "S"
    elif compute not in "SDCZ" and (options["HighPrecisionAccumulate"] or (data, compute) != ("H", "H")):
        compute = "S"  # Older files name the narrow type here, and mean f32.
    defaults = {"DataTypeE": output, "DataTypeAmaxD": "S", "F32XdlMathOp": "S", "ActivationComputeDataType": compute}
    defaults |= {"DataTypeMXSA": "E8", "DataTypeMXSB": "E8"}
    types = defaults | types | {"ComputeDataType": compute}
    return types | {key: for_operand(types[key], "b") for key in ("DataTypeE", "DataTypeAmaxD")}


def _blocks(entry: Map) -> Iterator[tuple[str, tuple[int, int]]]:
    for side in "AB":
        value = entry.get(f"MXBlock{side}") or 0
        block = value if isinstance(value, list) else [entry.integer(f"MXBlockFree{side}", 1) or 1, value]
        if list(map(type, block)) != [int, int] or not 0 <= min(block) <= max(block) <= 1024:
            raise entry.error(
                f"MXBlock{side} is {shown(value)}; it takes the length of a block, such as 32, or [rows, length]",
                f"MXBlock{side}",
            )
        if block[1]:
            yield side.lower(), (block[0], block[1])


def _constant_strides(entry: Map, indices: Indices) -> Iterator[tuple[str, int]]:
    for side, own in (("A", indices.a), ("B", indices.b)):
        key = f"SetConstStride{side}"
        for pair in entry.listed(key):
            is_pair = isinstance(pair, list) and list(map(type, pair)) == [int, int]
            if not (is_pair and pair[0] in own and 0 <= pair[1] <= MAX_STRIDE):
                raise entry.error(f"{key} takes [index, stride] for an index of {side}, not {shown(pair)}", key)
            yield f"{side.lower()}.{own.index(pair[0])}", pair[1]
    if [2, 0] in entry.listed("SetConstStrideBias"):
        yield "bias.2", 0


def _refusals(parsed: TensileType, entry: Map) -> Iterator[str]:
    options, types = parsed.options, parsed.types
    yield from (f"{reason} ({key})" for key, reason in _WITHOUT_KERNELS.items() if entry.get(key))
    operands = ("DataTypeA", "DataTypeB", "MacDataTypeA", "MacDataTypeB", "DestDataType")
    yield from filter(None, (refusal_of(types[key]) for key in operands))
    for side in parsed.blocks:
        if types[key := f"DataTypeMXS{side.upper()}"] not in ("E8", "S"):
            yield f"block scales are E8 or S, not {types[key].removesuffix('O')} ({key})"
    if parsed.convolution and parsed.convolution.refusal:
        yield parsed.convolution.refusal
    if not parsed.indices.is_product and (options["GroupedGemm"] or not options["StridedBatched"]):
        yield "a contraction takes strided batches; drop GroupedGemm and StridedBatched"
    if not options["StridedBatched"] and parsed.indices.outputs < 3:
        yield "StridedBatched: False needs Batched: True"
    if not options["Fp32toFp8SWClip"] and types["DestDataType"][:2] in ("F8", "B8"):
        yield "fp8 results are always clamped; drop Fp32toFp8SWClip: False"
    if parsed.activations and types["ActivationComputeDataType"] != types["ComputeDataType"]:
        yield "activations are computed in ComputeDataType; drop ActivationComputeDataType"
