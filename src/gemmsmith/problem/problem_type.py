"""Everything that a kernel is compiled for, and why its parts may not fit together."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from gemmsmith.arithmetic import ceil_div
from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.problem import shuffles
from gemmsmith.problem.block_scales import BlockScales
from gemmsmith.problem.contraction import Contraction
from gemmsmith.problem.dtypes import C64, DTYPES, F16, F32, I32, U8, DType, can_multiply, natural_accumulator
from gemmsmith.problem.encoding import METADATA_DEPTH
from gemmsmith.problem.epilogue.checks import check_function
from gemmsmith.problem.epilogue.columns import gathers
from gemmsmith.problem.epilogue.expression import FUNCTIONS, walk
from gemmsmith.problem.epilogue.options import PIECE_SCALES, TENSOR_FIELDS, Epilogue
from gemmsmith.problem.epilogue.run_time import RunTimeChoices
from gemmsmith.problem.orders import LANES_OF_ORDER, order_block
from gemmsmith.problem.piece_schemes import SchemeName
from gemmsmith.problem.tensor import Tensor
from gemmsmith.problem.weights import HALF_TYPES, HAS_ZERO_POINTS, must_dequantize

Batching = Literal[
    "single",
    "strided",  # Matrix i of each tensor starts i strides past the first.
    "pointers",  # Each matrix-shaped tensor is an array of addresses.
    "ragged_m",  # `offsets` deals the rows of A and D among the matrices of B.
    "ragged_k",  # `offsets` deals K among the matrices of D: the weight gradient of ragged_m.
    "list",  # `records` holds the sizes, addresses and strides of each product.
]
_AXES = {"a": ("mk", "km"), "b": ("kn", "nk"), "d": ("mn", "nm"), "amax": ("",)}
_EPILOGUE_AXES = ("", "m", "n", "mn", "nm")
BLOCK_PARTS = ("_scales", "_zeros")  # The ends of the names of tensors that have an entry for each block.
_OPERAND_PARTS = frozenset(side + part for side in "ab" for part in ("", *BLOCK_PARTS))
_OWN_FIELDS = ("a", "b", "d", "metadata")


@dataclass(frozen=True, kw_only=True)
class ProblemType:
    a: Tensor
    b: Tensor
    d: Tensor
    epilogue: Epilogue = Epilogue()
    batching: Batching = "single"
    multiply_a: DType | None = None  # A is rounded to this type on the way in.
    multiply_b: DType | None = None
    input_rounding: Literal["nearest", "truncate", "ties_to_zero"] = "nearest"  # Of that step, to bf16.
    conjugate_a: bool = False
    conjugate_b: bool = False
    pieces: SchemeName = ""  # f32 and c64 factors are multiplied as sums of 16-bit pieces.
    promotes_sums: bool = False  # Sums leave an instruction that truncates after each chunk of K, where a loop can.
    accumulate: DType | None = None  # f16 on request; otherwise it follows from the inputs.
    compute: DType | None = None  # The epilogue's type; by default the accumulator's.
    fast_accumulate: bool = False  # Lets fp8 sums stay in Hopper's short accumulator.
    batch_invariant: bool = False  # A row's bits do not depend on M.
    scales_a: BlockScales | None = None  # Its tensor is called "a_scales".
    scales_b: BlockScales | None = None
    order_a: str = ""  # That in which `prepack` left its elements: one of `problem.orders`.
    order_b: str = ""
    shuffled_a: bool = False  # Its values lie as `problem.shuffles` says.
    shuffled_b: bool = False
    sparse: Literal["", "a", "b"] = ""  # This operand holds two of each four values along K,
    metadata: Tensor | None = None  # and this says which.
    gathered: Literal["", "a", "b"] = ""  # This operand's slow axis is read through the index "rows".
    contraction: Contraction | None = None  # M, N, K and the batch are each made of several indices.
    run_time: RunTimeChoices | None = None  # What each call may change about the epilogue's tensors.

    def __post_init__(self) -> None:
        _check_type(self)

    @property
    def factor_types(self) -> tuple[DType, DType]:
        return self.multiply_a or self.a.dtype, self.multiply_b or self.b.dtype

    @property
    def acc_type(self) -> DType:
        return self.accumulate or natural_accumulator(self.factor_types[0])

    @property
    def compute_type(self) -> DType:
        chosen = self.compute or self.acc_type
        return F32 if chosen is F16 else chosen

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        scales = {f"{side}_scales": found.tensor for side in "ab" if (found := self.scales(side))}
        scales |= {f"{side}_zeros": found.zeros for side in "ab" if (found := self.scales(side)) and found.zeros}
        metadata = {"metadata": self.metadata} if self.metadata else {}
        d = {"d": self.d} if self.epilogue.stores_d else {}
        return {"a": self.a, "b": self.b, **d, **scales, **metadata, **self.epilogue.tensors}

    def scales(self, side: str) -> BlockScales | None:
        return self.scales_a if side == "a" else self.scales_b

    def order(self, side: str) -> str:
        return self.order_a if side == "a" else self.order_b

    def shuffle(self, name: str) -> shuffles.Shuffle | None:
        """Return the order in which this tensor was shuffled, if it was."""
        if name in ("a", "b") and (self.shuffled_a if name == "a" else self.shuffled_b):
            return shuffles.of_values(self.tensors[name].dtype)
        scales = self.scales(name[0]) if name in ("a_scales", "b_scales") else None
        return shuffles.SCALES if scales and scales.shuffled else None

    def dequantizes(self, side: str) -> bool:
        """Say whether this operand's elements are scaled and rounded to 16 bits before they are multiplied."""
        scales = self.scales(side)
        return scales is not None and scales.dequantized

    def has_far_copy(self, side: str) -> bool:
        """Say whether a copy of this operand needs 64-bit offsets too, as paired columns count from its start."""
        return side == "b" and self.b.far and gathers(self.epilogue.pairs)

    def operand_of(self, name: str) -> str:
        """Say whether this tensor is part of "a" or "b", or of neither."""
        return self.sparse if name == "metadata" else name[0] if name in _OPERAND_PARTS else ""

    @property
    def is_encoded(self) -> bool:
        """Whether an operand is block-scaled, sub-byte or sparse."""
        return bool(self.scales_a or self.scales_b or self.sparse) or min(self.a.dtype.bits, self.b.dtype.bits) < 8

    @property
    def k_multiple(self) -> int:
        """K must fill whole bytes of packed values and of metadata, and whole blocks of a prepacked operand."""
        types = {"a": self.a.dtype, "b": self.b.dtype}
        multiples = (max(dtype.fills_bytes, order_block(self.order(side), dtype.bits)) for side, dtype in types.items())
        return METADATA_DEPTH if self.sparse else max(multiples)

    def stored_sizes(self, name: str, sizes: Mapping[str, int]) -> dict[str, int]:
        """Return those of `sizes` that are given, in the units that this tensor stores."""
        stored, side = dict(sizes), self.operand_of(name)
        if name.endswith(BLOCK_PARTS) and (scales := self.scales(side)):
            stored |= {axis: scales.stored_size(axis, sizes[axis]) for axis in scales.tensor.axes if axis in sizes}
        elif side and "k" in sizes:
            if name == "metadata" or name == self.sparse:
                stored["k"] = ceil_div(sizes["k"], METADATA_DEPTH if name == "metadata" else 2)
            elif self.tensors[name].dtype.is_sub_byte:
                stored["k"] = self.tensors[name].dtype.bytes_of(sizes["k"])
        elif not side and "n" in sizes and (function := self.epilogue.function) and name in self.tensors:
            width, dtype = function.width(name, sizes["n"]), self.tensors[name].dtype
            stored["n"] = dtype.bytes_of(width) if dtype.is_sub_byte else width
        if shuffle := self.shuffle(name):
            stored |= {axis: shuffle.padded(axis, stored[axis]) for axis in self.tensors[name].axes if axis in sizes}
        return stored

    @property
    def outputs(self) -> dict[str, Tensor]:
        return {"d": self.d, **self.epilogue.outputs} if self.epilogue.stores_d else self.epilogue.outputs

    @property
    def layout(self) -> str:
        pairs = ((self.a, "mk"), (self.b, "kn"), (self.d, "mn"))
        return "".join("r" if tensor.axes == row_major else "c" for tensor, row_major in pairs)

    @property
    def ragged_axis(self) -> str:
        return {"ragged_m": "m", "ragged_k": "k"}.get(self.batching, "")

    def has_batches(self, name: str) -> bool:
        """Say whether this tensor has a matrix for each batch or group, rather than one that they share."""
        shared = self.ragged_axis and self.ragged_axis in self.tensors[name].axes
        shared = shared or (self.ragged_axis == "m" and name in self.epilogue.across_groups)
        return self.batching != "single" and name not in self.epilogue.across_batches and not shared

    def is_indirect(self, name: str) -> bool:
        """Say whether this tensor is passed as an array of addresses."""
        return self.batching == "pointers" and len(self.tensors[name].axes) == 2

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "ProblemType":
        own: dict[str, Any] = {name: tensor for name, tensor in tensors.items() if name in _OWN_FIELDS}
        for side in "ab":
            if scales := self.scales(side):
                tensor, zeros = tensors.get(f"{side}_scales", scales.tensor), tensors.get(f"{side}_zeros", scales.zeros)
                own[f"scales_{side}"] = replace(scales, tensor=tensor, zeros=zeros)
        return replace(self, **own, epilogue=self.epilogue.with_tensors(tensors))

    def within_groups(self) -> "ProblemType":
        """A group may start and end anywhere along the ragged axis, so nothing is aligned along it."""
        ragged = {name: t for name, t in self.tensors.items() if t.axes and t.fastest == self.ragged_axis}
        loose = self.for_any_size().tensors if ragged else {}
        return self.with_tensors({name: loose[name] for name in ragged})

    def for_any_size(self) -> "ProblemType":
        """Return the same type with no promise of alignment beyond that of one element."""
        return self.with_tensors(
            {
                name: replace(t, align=min(t.align, t.dtype.bytes), whole=t.dtype.bytes)
                for name, t in self.tensors.items()
            }
        )


def _check_type(problem_type: ProblemType) -> None:
    _check_dequantizing(problem_type)
    _check_encoding(problem_type)
    _check_gathering(problem_type)
    _check_shuffles(problem_type)
    a, b = problem_type.factor_types
    if problem_type.pieces and {a, b, problem_type.a.dtype, problem_type.b.dtype} not in ({F32}, {C64}):
        raise InvalidInput(
            f"{problem_type.pieces} is for two f32 or two c64 operands, "
            f"not {problem_type.a.dtype} and {problem_type.b.dtype}; drop it"
        )
    if not can_multiply(a, b):
        raise InvalidInput(f"cannot multiply {a} by {b}; convert one, or name a type to multiply both in")
    kinds = ("float" if problem_type.dequantizes(side) else problem_type.tensors[side].dtype.kind for side in "ab")
    if tuple(kinds) != (a.kind, b.kind):
        raise InvalidInput(
            f"{problem_type.a.dtype} and {problem_type.b.dtype} cannot be multiplied as {a} and {b}, "
            "since a kernel does not convert between integer, real and complex types; convert the array first"
        )
    if problem_type.accumulate not in (None, natural_accumulator(a), *((F16,) if a is F16 else ())):
        raise InvalidInput(f"{a} cannot accumulate in {problem_type.accumulate}; use {natural_accumulator(a)}")
    if problem_type.compute not in (
        None,
        problem_type.acc_type,
        *((F32,) if problem_type.acc_type in (I32, F16) else ()),
    ):
        raise InvalidInput(f"the epilogue of a sum in {problem_type.acc_type} cannot compute in {problem_type.compute}")
    if problem_type.epilogue.stochastic_rounding and not problem_type.d.dtype.is_fp8:
        raise InvalidInput(f"stochastic rounding is for fp8 output, not {problem_type.d.dtype}")
    for name, tensor in problem_type.tensors.items():
        if tensor.axes not in (valid := _AXES.get(problem_type.operand_of(name) or name, _EPILOGUE_AXES)):
            raise InvalidInput(f"{name} cannot have the axes {tensor.axes!r}; use one of {valid}")
    _check_epilogue_types(problem_type)
    if problem_type.run_time:
        problem_type.run_time.check(problem_type.epilogue, by_pointers=problem_type.batching == "pointers")


def _check_dequantizing(problem_type: ProblemType) -> None:
    for side, factor in zip("ab", problem_type.factor_types, strict=True):
        dtype = problem_type.tensors[side].dtype
        scales = problem_type.scales(side)
        order = problem_type.order(side)
        if order and not (order in LANES_OF_ORDER and scales and dtype.bits in (4, 8)):
            raise InvalidInput(f"{side.upper()} of {dtype} cannot have the order {order!r:.40}; let prepack choose one")
        if not scales:
            continue
        if not scales.dequantized and (
            must_dequantize(dtype, scales, order) or scales.zeros or any(map(problem_type.dequantizes, "ab"))
        ):
            raise Unsupported(
                f"the sums cannot take the {scales.tensor.dtype} block scales of this {dtype} operand; dequantise it"
            )
        if scales.dequantized and (factor not in HALF_TYPES or dtype.bits > 8):
            raise InvalidInput(
                f"{dtype} with these scales is multiplied in f16 or bf16, not {factor}; name one of those"
            )
        if scales.dequantized and problem_type.sparse:
            raise Unsupported(f"{dtype} with these scales cannot multiply a sparse operand; decompress that")
        if scales.dequantized and problem_type.input_rounding != "nearest":
            raise Unsupported("low-bit weights are rounded to nearest; drop input_rounding")
        if bool(scales.zeros) != (dtype in HAS_ZERO_POINTS):
            raise InvalidInput(f"u4 and u8 elements have zero points, and no others do, but {side.upper()} is {dtype}")


def _check_shuffles(problem_type: ProblemType) -> None:
    for name, tensor in problem_type.tensors.items():
        if not problem_type.shuffle(name):
            continue
        side = problem_type.operand_of(name)
        if tensor.fastest != "k" or tensor.strided or tensor.backwards:
            raise InvalidInput(f"{name} is shuffled, so each of its matrices must be dense and contiguous along K")
        if name == side and (not shuffles.can_shuffle(tensor.dtype) or side == problem_type.sparse):
            raise Unsupported(f"{name} cannot be shuffled; use a dense operand of a real type other than fp6")
        if problem_type.contraction or problem_type.order(side) or problem_type.epilogue.program.operand_sums:
            raise Unsupported(
                f"{name} is shuffled, which rules out a contraction, another order, and a bias gradient from A or B; "
                "use the plain order"
            )
        if problem_type.ragged_axis and problem_type.ragged_axis in tensor.axes:
            raise Unsupported(f"a group may start inside a shuffled block of {name}; use the plain order")
        if side == "b" and (function := problem_type.epilogue.function) and function.has_halves_apart:
            raise Unsupported(f"{name} is shuffled, so its halves cannot be two arrays; use the plain order")


def _check_encoding(problem_type: ProblemType) -> None:
    for name, tensor in {
        "a": problem_type.a,
        "b": problem_type.b,
        "d": problem_type.d,
        **problem_type.epilogue.tensors,
    }.items():
        is_packed_float = tensor.dtype.is_sub_byte and tensor.dtype.kind == "float"
        may_be_encoded = name in ("a", "b") and (is_packed_float or problem_type.dequantizes(name))
        is_the_function_s = problem_type.epilogue.function and name not in ("a", "b", *TENSOR_FIELDS, *PIECE_SCALES)
        if tensor.dtype.name not in DTYPES and not is_the_function_s and not may_be_encoded:
            raise InvalidInput(f"{name} cannot have the type {tensor.dtype}; use one of {', '.join(DTYPES)}")
    if bool(problem_type.sparse) != bool(problem_type.metadata) or (
        problem_type.metadata and problem_type.metadata.dtype is not U8
    ):
        raise InvalidInput("a sparse operand and its metadata, of type u8, come together; give both")
    for side, factor in zip("ab", problem_type.factor_types, strict=True):
        tensor, scales = problem_type.tensors[side], problem_type.scales(side)
        if factor.name not in DTYPES and factor is not tensor.dtype:
            raise InvalidInput(f"{side.upper()} cannot be rounded to {factor} on the way in; quantize it first")
        if tensor.dtype.is_sub_byte and (tensor.fastest != "k" or tensor.strided):
            raise InvalidInput(
                f"{side.upper()} is {tensor.dtype}, packed along K, so K must be contiguous; "
                "use a row-major A and a column-major B"
            )
        if side == problem_type.sparse and (tensor.dtype.is_sub_byte or tensor.dtype.kind == "complex"):
            raise Unsupported(f"a sparse operand cannot be {tensor.dtype}; use a real type of 8 bits or more")
        if scales and problem_type.acc_type is not F32:
            raise Unsupported(
                f"block scales apply to sums in f32, not {problem_type.acc_type}; multiply and sum in f32"
            )
        if scales and scales.rows > 1 and (side, problem_type.ragged_axis) == ("a", "m"):
            raise Unsupported(f"a group may start inside a block of {scales.rows} rows of A; scale each row")
        if scales and scales.interleave > 1 and problem_type.batching in ("ragged_m", "list"):
            raise Unsupported("groups and lists take scales in plain order; use interleave=1")
    if problem_type.is_encoded and problem_type.ragged_axis == "k":
        raise Unsupported("groups along K may start inside a block or a byte; use plain, dense operands")
    if problem_type.is_encoded and problem_type.epilogue.program.operand_sums:
        raise Unsupported("a bias gradient from A or B needs plain, dense operands; take it from D")


def _check_gathering(problem_type: ProblemType) -> None:
    if not (side := problem_type.gathered):
        return
    tensor = problem_type.tensors[side]
    if problem_type.contraction or problem_type.ragged_axis not in ("", tensor.axes[0]):
        raise InvalidInput(f"the gathered rows of {side.upper()} must be its slow axis, and that of any groups")
    if problem_type.scales(side) or problem_type.sparse == side or tensor.dtype.is_sub_byte:
        raise Unsupported(f"only the rows of a plain matrix can be gathered, and {side.upper()} is encoded")
    if side == "b" and problem_type.epilogue.pairs:
        raise Unsupported("an epilogue cannot pair the columns of a gathered B; exchange the operands")


def _check_epilogue_types(problem_type: ProblemType) -> None:
    family, epilogue = problem_type.compute_type.kind, problem_type.epilogue
    if epilogue.function:
        is_contraction = problem_type.contraction is not None
        check_function(epilogue.function, problem_type.d, problem_type.compute_type, is_contraction=is_contraction)
    for name, tensor in {**problem_type.outputs, **epilogue.tensors}.items():
        is_output = name in problem_type.outputs
        if (tensor.dtype.kind == "complex") != (family == "complex") and (is_output or family != "complex"):
            raise InvalidInput(f"{name} is {tensor.dtype}, but the product is {problem_type.compute_type}; match them")
        if family == "int" and tensor.dtype.kind != "int":
            raise InvalidInput(f"{name} is {tensor.dtype}, but the epilogue computes in i32; compute in f32")
    if epilogue.amax and epilogue.amax.dtype is not F32:
        raise InvalidInput(f"amax is written as f32, not {epilogue.amax.dtype}")
    choices = range(max(1, len(epilogue.activations)))
    programs = [*map(epilogue.program_with, choices), *epilogue.program.finals.values()]
    nodes = [node for program in programs for node in walk(*program.expressions.values())]
    used = {node.op for node in nodes}
    if family == "complex" and used - {"input", "constant", "add", "sub", "mul", "neg"}:
        raise Unsupported("complex results take only sums and products in their epilogue; drop the other steps")
    if family == "int" and (real := used & {"div", *FUNCTIONS}):
        raise InvalidInput(f"the activation uses {min(real)}, which i32 lacks; compute in f32")
    for number in (float(node.leaf) for node in nodes if family == "int" and node.op == "constant"):
        if not (number.is_integer() and abs(number) < 2**31):
            raise InvalidInput(f"the activation uses {number}, which i32 cannot hold; compute in f32")
