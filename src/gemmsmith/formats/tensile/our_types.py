"""The `ProblemType`s that a Tensile problem type stands for.

Everything in Tensile is column-major, so D is `Tensor(dtype, "nm")`. One Tensile kernel may choose the
bias's type and direction at run time; here each choice is a `ProblemType` of its own, unless they are `merged`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.formats.tensile.data_types import dtype_of
from gemmsmith.formats.tensile.indices import Indices
from gemmsmith.formats.tensile.problem_type import OUR_ACTIVATION, TensileType
from gemmsmith.problem import Activation, Epilogue, ProblemType, Tensor
from gemmsmith.problem.block_scales import BlockScales
from gemmsmith.problem.contracted import contraction_type
from gemmsmith.problem.dtypes import BF16, F16, F32, TF32, U8, stored_as
from gemmsmith.problem.epilogue.run_time import RunTimeChoices
from gemmsmith.problem.problem_type import Batching
from gemmsmith.targets import Target

_INTERLEAVE = 4  # The scales of one instruction's 128 values of K.


def types_of(
    theirs: TensileType, target: Target, bias_types: Sequence[str] = (), sides: Sequence[int] = ()
) -> list[ProblemType]:
    """Return our types for any size and alignment. `bias_types` and `sides` narrow the run-time choices."""
    if theirs.refusal:
        raise Unsupported(theirs.refusal)
    choices = product(bias_types or theirs.bias_types, sides or (0, 1), theirs.gate_types)
    try:
        found = [_problem_type(theirs, target, _epilogue(theirs, target, *choice)).for_any_size() for choice in choices]
        if not theirs.indices.is_product or theirs.indices.pack > 1:
            found = [_contracted(problem_type, theirs.indices) for problem_type in found]
    except InvalidInput as error:
        raise Unsupported(str(error)) from error
    return list(dict.fromkeys(found))


def merged(problem_types: Sequence[ProblemType]) -> list[ProblemType]:
    """Leave the choice among them to run time, and skip what is null, as TensileLite's kernel does."""
    first = problem_types[0]
    if first.contraction or first.batching in ("list", "pointers"):
        raise Unsupported("a run-time epilogue needs a plain product or a strided batch; drop --run-time-epilogue")
    if len({each.epilogue.bias_gradient for each in problem_types}) > 1:
        raise Unsupported("a bias gradient has one type and direction for each kernel; drop --run-time-epilogue")
    choices = RunTimeChoices.covering([each.epilogue for each in problem_types])
    return [replace(first, run_time=choices if choices != RunTimeChoices() else None)]


def type_with(parameters: Mapping[str, Any], theirs: TensileType, problem_type: ProblemType) -> ProblemType:
    """Some of Tensile's solution parameters say what the tensors are, which here belongs to the problem type."""
    order = parameters.get("MXScaleFormat", theirs.options["MXScaleFormat"])
    try:
        if (mode := parameters.get("PackBatchDims")) and theirs.indices.along("batch"):
            if problem_type.batching != "strided":
                raise Unsupported(f"PackBatchDims={mode} needs a strided batch; use 0")
            problem_type = _contracted(problem_type, theirs.indices.folded("ab"[mode - 1]))
        for side, free, bit in (("a", "m", 1), ("b", "n", 2)):
            if order == "HostPreSwizzle" and (scales := problem_type.scales(side)):
                shuffled = replace(scales, tensor=replace(scales.tensor, axes=free + "k"), shuffled=True)
                problem_type = replace(problem_type, **dict[str, Any]({f"scales_{side}": shuffled}))
            is_moved = order == "Auto" and parameters.get("TDMInst", 0) & bit
            if (scales := problem_type.scales(side)) and (order == "InMemorySwizzle" or (is_moved and scales.is_mx)):
                scales = replace(scales, tensor=replace(scales.tensor, axes="k" + free), interleave=_INTERLEAVE)
                problem_type = (
                    replace(problem_type, scales_a=scales) if side == "a" else replace(problem_type, scales_b=scales)
                )
    except InvalidInput as error:
        raise Unsupported(str(error)) from error
    return _with_broadcasts(parameters, problem_type)


def _with_broadcasts(parameters: Mapping[str, Any], problem_type: ProblemType) -> ProblemType:
    """A solution that asserts a stride of zero within a matrix needs a kernel that takes one."""
    broadcast = {
        name: replace(problem_type.tensors[name], backwards=True)
        for name in problem_type.tensors.keys() & set("abc")
        if {(0, 0), (1, 0)} & set(parameters.get(f"AssertStride{name.upper()}Equal", ()))
    }
    return problem_type.with_tensors(broadcast) if broadcast and not problem_type.contraction else problem_type


def _contracted(problem_type: ProblemType, indices: Indices) -> ProblemType:
    problem_type = contraction_type(problem_type, indices.unpacked().contraction())
    packed = {side: replace(problem_type.tensors[side], align=indices.pack, whole=indices.pack) for side in "ab"}
    return problem_type.with_tensors(packed) if indices.pack > 1 else problem_type


def _problem_type(theirs: TensileType, target: Target, epilogue: Epilogue) -> ProblemType:
    options, types, fields = theirs.options, theirs.types, dict[str, Any]()
    for side in "ab":
        fields |= _operand(theirs, target, side)
    compute = types["ComputeDataType"]
    problem_type = ProblemType(
        **fields,
        d=_like_d(theirs, target, types["DestDataType"]),
        epilogue=epilogue,
        batching=_batching(options, theirs.indices.outputs),
        accumulate=F16 if compute == "H" else None,
        compute=F32 if compute == "S" and types["DataType"] in ("I8", "4xi8") else None,
    )
    if dtype_of(compute, target) not in (problem_type.compute_type, problem_type.acc_type):
        raise Unsupported(f"a sum in {problem_type.acc_type} cannot have ComputeDataType {compute}")
    return problem_type


def _operand(theirs: TensileType, target: Target, side: str) -> dict[str, Any]:
    """Return the fields of `ProblemType` that describe it."""
    options, types, indices = theirs.options, theirs.types, theirs.indices
    letter = side.upper()
    free, fields = "m" if side == "a" else "n", dict[str, Any]()
    stored = stored_as(dtype_of(types[f"DataType{letter}"], target))
    factor = dtype_of(types[f"MacDataType{letter}"], target)
    if factor is F32 and types["F32XdlMathOp"] == "X":
        factor = TF32
    if factor is F16 and (options["Fp16AltImpl"] or options["Fp16AltImplRound"]):
        factor, fields["input_rounding"] = BF16, "ties_to_zero" if options["Fp16AltImplRound"] else "truncate"
    axes = "k" + free if indices.of(side)[0] < indices.outputs else free + "k"
    skips = side == "a" and theirs.convolution is not None and theirs.convolution.skips_elements
    fields[side] = Tensor(stored, axes, strided=options["UseInitialStridesAB"] or options["UseInitialStrides"] or skips)
    fields[f"multiply_{side}"] = None if factor is stored else factor
    fields[f"shuffled_{side}"] = bool(options[f"SwizzleTensor{letter}"])
    fields[f"conjugate_{side}"] = options[f"ComplexConjugate{letter}"] and stored.kind == "complex"
    if block := theirs.blocks.get(side):
        rows, depth = block
        fields[f"scales_{side}"] = BlockScales(
            Tensor(dtype_of(types[f"DataTypeMXS{letter}"], target), axes), depth, rows
        )
    if theirs.sparse == side:
        fields |= {"sparse": side, "metadata": Tensor(U8, "k" + free if options["MetadataLayout"] else free + "k")}
    return fields


def _batching(options: Mapping[str, Any], outputs: int) -> Batching:
    if options["GroupedGemm"]:
        return "list"
    return "single" if outputs < 3 else "strided" if options["StridedBatched"] else "pointers"


def _like_d(theirs: TensileType, target: Target, letters: str) -> Tensor:
    strided = theirs.options["UseInitialStridesCD"] or theirs.options["UseInitialStrides"]
    return Tensor(stored_as(dtype_of(letters, target)), "nm", strided=strided)


def _epilogue(theirs: TensileType, target: Target, bias_type: str, side: int, gate_type: str) -> Epilogue:
    options, steps = theirs.options, dict[str, Any]()
    scalar = F32 if theirs.types["ComputeDataType"] == "H" else dtype_of(theirs.types["ComputeDataType"], target)

    def along(key: str) -> str:
        return "mn"[side if options[key] == 3 else options[key] - 1]

    if options["UseBeta"]:
        steps["c"] = _like_d(theirs, target, theirs.types["DestDataType"])
    if options["UseScaleAB"]:
        axes = ("m", "n") if options["UseScaleAB"] == "Vector" else ("", "")
        steps |= {"scale_a": Tensor(scalar, axes[0]), "scale_b": Tensor(scalar, axes[1])}
    if options["UseScaleCD"]:
        steps |= {"scale_c": Tensor(scalar, "") if options["UseBeta"] else None, "scale_d": Tensor(scalar, "")}
    if options["UseScaleAlphaVec"]:
        steps["alpha_vector"] = Tensor(scalar, along("UseScaleAlphaVec"))
    if options["UseBias"] and options["Gradient"]:
        source = options["BiasSrc"].lower()
        axis = {"a": "m", "b": "n"}.get(source) or along("UseBias")
        steps |= {"bias_gradient": Tensor(dtype_of(bias_type, target), axis), "bias_source": source}
    elif options["UseBias"]:
        steps["bias"] = Tensor(dtype_of(bias_type, target), along("UseBias"))
    if activations := tuple(Activation(OUR_ACTIVATION[name]) for name in theirs.activations):
        steps["activations"] = activations
    # Going backward, Tensile turns E on for an activation and off without one.
    if bool(activations) if options["Gradient"] else options["UseE"]:
        steps["aux"] = _like_d(theirs, target, theirs.types["DataTypeE"])
    if options["OutputAmaxD"]:
        steps["amax"] = Tensor(dtype_of(theirs.types["DataTypeAmaxD"], target), "")
    if options["UseGateResidual"]:
        steps["gate"] = _like_d(theirs, target, gate_type)
    rounds = options["StochasticRounding"] and dtype_of(theirs.types["DestDataType"], target).is_fp8
    return Epilogue(alpha=True, stochastic_rounding=rounds, **steps)
