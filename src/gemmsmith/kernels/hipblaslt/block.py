"""hipBLASLt's argument block, in version 2, and how the kernel's own arguments follow from it.

Its fields have the names that TensileLite gives them in a kernel's metadata, and nothing between them is padded. The
rest of the generator still asks for "a.k" in bytes, and gets it from "strideA0" in elements.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.ir import I32, I64, Param, Value
from gemmsmith.problem import ProblemType, dtypes
from gemmsmith.problem.epilogue.run_time import type_argument
from gemmsmith.solution import Geometry

_POINTERS = {
    "d": "D", "c": "C", "a": "A", "b": "B", "scale_a": "AddressScaleA", "scale_b": "AddressScaleB",
    "scale_c": "AddressScaleC", "scale_d": "AddressScaleD", "alpha_vector": "AddressScaleAlphaVec", "aux": "E",
}  # fmt: skip
_STRIDES = {"d": "strideD", "c": "strideC", "a": "strideA", "b": "strideB", "aux": "StrideE"}
_SIZES = {"m": "SizesFree0", "n": "SizesFree1", "batch": "SizesFree2", "stored_k": "SizesSum0"}
_SCALES = ("scale_a", "scale_b", "scale_c", "scale_d", "alpha_vector")
_BIAS_TYPES = {dtypes.F32: 0, dtypes.F16: 4, dtypes.BF16: 7}
# When DRelu was inserted into the enumeration, silu and clamp moved up by one. hipBLASLt never sends the
# activations that share their numbers, geluscaling and swish, so a kernel can take both.
_ACTIVATIONS = {"gelu_tanh": (3,), "relu": (5,), "sigmoid": (6,), "silu": (10, 11), "clamp": (12, 13)}
_WINDOW_BYTES = 2**31


class Field(NamedTuple):
    """Some bits of one word of the block."""

    word: str
    first: int
    width: int

    def read(self) -> Value:
        return (ir.param(self.word) >> self.first) & ((1 << self.width) - 1)


ARGUMENT_KIND = Field("Gemm info", 30, 2)  # Not 0 if the products lie in memory, or are arrays of pointers.
SPLIT = Field("kernel info0", 0, 14)
SLICES_LAST = Field("kernel info0", 14, 1)
CONTIGUOUS_SLICES = Field("kernel info0", 15, 1)
STAGGER = Field("kernel info0", 16, 8)
STAGGER_SHIFT = Field("kernel info0", 24, 5)
STAGGER_MAPPING = Field("kernel info0", 29, 3)
MAPPING = Field("kernel info1", 0, 16)
CHIPLETS = Field("kernel info1", 16, 6)
CHIPLET_GROUP = Field("kernel info1", 22, 10)


def _fields(problem_type: ProblemType) -> Iterator[tuple[str, str]]:
    tensors, scalar = problem_type.tensors, ir.register_type(problem_type.compute_type).name
    yield from ((name, "i32") for name in ("Gemm info", "kernel info0", "kernel info1", "numWG", *_SIZES.values()))
    yield from ((_POINTERS[name], "i64") for name in "dcab")
    yield from ((f"{_STRIDES[name]}{index}", "i32") for name in "dcab" for index in (0, 1))
    yield from (("alpha", scalar), ("beta", scalar))
    yield from ((_POINTERS[name], "i64") for name in _SCALES if name in tensors)
    if "bias" in tensors:
        yield from (("bias", "i64"), ("biasType", "i32"), ("StrideBias", "i32"))
    if "aux" in tensors:
        yield from (("E", "i64"), ("StrideE0", "i32"), ("StrideE1", "i32"))
    if problem_type.epilogue.activations:
        yield from (("activationAlpha", scalar), ("activationBeta", scalar), ("activationType", "i32"))


def layout_for(problem_type: ProblemType) -> tuple[Param, ...]:
    params: list[Param] = []
    for name, type in _fields(problem_type):
        params.append(Param(name, type, params[-1].offset + params[-1].size if params else 0))
    return tuple(params)


def _in_bytes(name: str, element_bytes: ir.Operand) -> Value:
    """Strides are unsigned, so the high word is zero."""
    return ir.concat([ir.param(name), ir.constant(0)], I64) * ir.widen(element_bytes)


def _looked_up(name: str, table: dict[int, int]) -> Value:
    """Any other number gives 0."""
    value = ir.constant(0)
    for number, result in table.items():
        value = ir.select(ir.param(name).eq(number), result, value)
    return value


def derived_arguments(problem_type: ProblemType) -> dict[str, Callable[[], Value]]:
    tensors, scalar = problem_type.tensors, ir.register_type(problem_type.compute_type)
    derived: dict[str, Callable[[], Value]] = {
        **{ours: partial(ir.param, theirs) for ours, theirs in _SIZES.items()},
        **{ours: partial(ir.param, theirs, I64) for ours, theirs in _POINTERS.items()},
        **{f"{name}.batch": partial(ir.constant, 0, I64) for name in _SCALES},  # A batch shares its scales.
        "k": lambda: ir.select(ir.param("alpha", scalar).eq(0), 0, ir.param("SizesSum0")),
        "mapping": lambda: (MAPPING.read() ^ 0x8000) - 0x8000,
        "activation_a": partial(ir.param, "activationAlpha", scalar),
        "activation_b": partial(ir.param, "activationBeta", scalar),
    }
    for name in _STRIDES.keys() & tensors.keys():
        for index, axis in enumerate((tensors[name].axes[0], "batch")):
            derived[f"{name}.{axis}"] = partial(_in_bytes, f"{_STRIDES[name]}{index}", tensors[name].dtype.bytes)
    names = [activation.name for activation in problem_type.epilogue.activations]
    choices = {number: index for index, name in enumerate(names) for number in _ACTIVATIONS.get(name, ())}
    derived["activation"] = partial(_looked_up, "activationType", choices)
    if (bias := problem_type.epilogue.bias) and problem_type.run_time:
        types = problem_type.run_time.types_of("bias", bias)
        indices = {_BIAS_TYPES[dtype]: index for index, dtype in enumerate(types)}
        sizes = {_BIAS_TYPES[dtype]: dtype.bytes for dtype in types}
        derived[type_argument("bias")] = partial(_looked_up, "biasType", indices)
        derived["bias.batch"] = lambda: _in_bytes("StrideBias", _looked_up("biasType", sizes))
    return derived


def is_served(g: Geometry) -> Value:
    """Say whether the call is one product whose tiles each lie within a buffer's 2 GiB.

    hipBLASLt's own predicates allow 4 GiB, and a custom kernel cannot narrow them.
    """
    served = ARGUMENT_KIND.read().eq(0)
    for name, tensor in g.problem_type.tensors.items():
        if name in _STRIDES:
            slow = tensor.axes[0]
            longest = _WINDOW_BYTES // (tensor.dtype.bytes * (g.solution.tile(slow) + 1))
            stride = ir.param(f"{_STRIDES[name]}0", I32)
            served &= ((stride >= 0) & (stride <= longest)) | (ir.param(slow) <= 1)
    return served
