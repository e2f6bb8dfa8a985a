"""What to compute.

A `ProblemType` is everything that a kernel is compiled for. A `Problem` adds the sizes, which a
kernel takes at run time, so one kernel serves every problem of its type:

    dense_problem(4096, 4096, 1024, BF16, layout="rcr")     # x @ w.T
    dense_problem(4096, 4096, 1024, E4M3, dtype_b=E2M1, scaling="mx")

Sizes always count logical elements. `stored_sizes` gives a tensor's own extents: bytes of a sub-byte
operand, kept values of a sparse one, blocks of scales.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from gemmsmith.arithmetic import round_up
from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.problem.block_scales import named_scales
from gemmsmith.problem.contraction import Extents, extents_or_flat
from gemmsmith.problem.dtypes import BF16, F32, I32, TF32, DType, stored_as
from gemmsmith.problem.encoding import metadata_tensor
from gemmsmith.problem.epilogue.checks import check_sizes
from gemmsmith.problem.epilogue.columns import HALVES, gathers
from gemmsmith.problem.epilogue.function import Function
from gemmsmith.problem.indexed import WINDOW_BYTES, IndexStrides, dense_index_strides, describe_indexed
from gemmsmith.problem.piece_schemes import SCHEMES, TERM_MULTIPLE
from gemmsmith.problem.problem_type import BLOCK_PARTS, ProblemType
from gemmsmith.problem.tensor import MAX_ALIGN, NEAR_BYTES, Strides, Tensor, describe, packed_strides
from gemmsmith.problem.weights import dequantizing_fields

MAX_SIZE = 2**31 - 2**16  # Kernels count in 32 bits, and round sizes up to whole tiles.


@dataclass(frozen=True)
class Problem:
    """With ragged batching, the ragged size is the total and `batch` counts the groups."""

    type: ProblemType
    m: int
    n: int
    k: int
    batch: int = 1
    extents: Extents | None = None  # Of a contraction's indices.

    def __post_init__(self) -> None:
        for axis, size in self.sizes.items():
            if not 0 <= size <= MAX_SIZE:
                raise InvalidInput(f"{axis}={size} is out of range; sizes run from 0 to {MAX_SIZE}")
        if self.batch > 1 and self.type.batching == "single":
            raise InvalidInput(f"batch={self.batch} needs a batched problem type")
        if self.k % (multiple := self.type.k_multiple):
            raise InvalidInput(
                f"k={self.k} would end inside a byte of packed values or metadata; use a multiple of {multiple}"
            )
        if function := self.type.epilogue.function:
            check_sizes(function, self.type.epilogue.program, self.m, self.n, self.type.compute_type)
            self._check_paired_blocks(function)

    def _check_paired_blocks(self, function: Function) -> None:
        """Where the partners of a tile's columns lie far away, their scales must start a block as its own do."""
        scales = self.type.scales_b
        distance = self.places if function.pairs == HALVES else function.pairs
        if function.has_halves_apart and (scales or self.type.sparse == "b"):
            raise Unsupported("the halves of a quantized or sparse b must be one array; join them")
        if scales and gathers(function.pairs) and (scales.interleave > 1 or distance % scales.rows):
            raise Unsupported(
                f"columns that lie {distance} apart cannot be paired under scales that are interleaved, or that cover "
                f"blocks of {scales.rows} columns; quantize each half of b by itself, or use scales for each column"
            )
        for shuffle in filter(None, map(self.type.shuffle, ("b", "b_scales"))):
            if not shuffle.holds_pairs(function.pairs, self.n):
                raise Unsupported(
                    f"columns that lie {distance} apart cannot be paired in a b that is shuffled in groups of "
                    f"{shuffle.rows}; use the plain order"
                )

    @property
    def places(self) -> int:
        """N, with a pair of columns counted as one where the epilogue takes them so."""
        return self.n // 2 if self.type.epilogue.pairs else self.n

    @property
    def sizes(self) -> dict[str, int]:
        return {"m": self.m, "n": self.n, "k": self.k, "batch": self.batch}

    @property
    def flops(self) -> int:
        products = 1 if self.type.ragged_axis else self.batch
        return 2 * self.type.acc_type.parts**2 * self.m * self.n * self.k * products

    @property
    def index_extents(self) -> Extents:
        assert self.type.contraction
        return extents_or_flat(self.type.contraction, self.extents, self.sizes)

    def batches_of(self, name: str) -> int:
        return self.batch if self.type.has_batches(name) else 1

    def stored_sizes(self, name: str) -> dict[str, int]:
        return self.type.stored_sizes(name, {**self.sizes, "batch": self.batches_of(name)})

    def dense_strides(self, name: str) -> Strides:
        """Scales that run along M or N are padded, so that a copy engine can start at any block of K."""
        tensor = self.type.tensors[name]
        if self.type.contraction:
            return dense_index_strides(
                self.type.contraction,
                self.index_extents,
                name,
                tensor,
                is_batched=name not in self.type.epilogue.across_batches,
            )
        is_padded = name.endswith(BLOCK_PARTS) and tensor.fastest != "k"
        return packed_strides(tensor, self.stored_sizes(name), pad_to=MAX_ALIGN if is_padded else 1)

    def densely_packed(self) -> "Problem":
        """Return the same product on freshly allocated tensors, with the alignment that those have."""
        tensors = {}
        for name, tensor in self.type.tensors.items():
            if contraction := self.type.contraction:
                strides = cast(IndexStrides, self.dense_strides(name))
                tensors[name] = describe_indexed(contraction, self.index_extents, name, tensor, strides, address=0)
                continue
            found = describe(tensor.dtype, tensor.axes, self.stored_sizes(name), self.dense_strides(name), address=0)
            if found.axes != tensor.axes:  # An axis of length one: either order describes it.
                found = replace(tensor, align=tensor.dtype.bytes, whole=tensor.dtype.bytes, far=found.far)
            tensors[name] = found
        return replace(self, type=self.type.with_tensors(tensors).within_groups()).within_parts()

    def within_parts(self, strides: Mapping[str, Strides] | None = None) -> "Problem":
        """Keep only the alignment that both halves have, in the tensors whose columns are paired so."""
        if not (tensors := self._in_parts(strides)):
            return self
        return replace(self, type=self.type.with_tensors(tensors))

    def check_parts(self, strides: Mapping[str, Strides]) -> None:
        for name, tensor in self._in_parts(strides).items():
            raise InvalidInput(f"with n={self.n}, the halves of {name} are {tensor}; describe it as it is")

    def _in_parts(self, strides: Mapping[str, Strides] | None) -> dict[str, Tensor]:
        """Return the tensors whose description promises too much, as they are."""
        problem_type, function, found = self.type, self.type.epilogue.function, {}
        for name, tensor in problem_type.tensors.items() if function and not problem_type.contraction else ():
            assert function
            is_of_b, sizes = problem_type.operand_of(name) == "b", self.stored_sizes(name)
            pairs = function.pairs if is_of_b else problem_type.epilogue.program.columns_of(name).pairs
            own, half = tensor, sizes["n"] // 2 * tensor.dtype.bytes
            if pairs == HALVES and tensor.fastest == "n":
                own = replace(own, align=math.gcd(own.align, half), whole=math.gcd(own.whole, half))
            if pairs and is_of_b and not own.far:  # A tile's two halves are then reached from the start of B.
                steps = strides[name] if strides else self.dense_strides(name)
                reach = sum(steps.along(axis) * sizes[axis] for axis in tensor.axes)
                is_long = reach >= NEAR_BYTES or (name == "b" and self._has_long_copy_of_b)
                own = replace(own, far=bool(is_long) or function.has_halves_apart)
            if own != tensor:
                found[name] = own
        return found

    @property
    def _has_long_copy_of_b(self) -> bool:
        """Whether B outgrows 32-bit offsets once it is decoded, or cut into pieces, in the workspace."""
        scheme = SCHEMES.get(self.type.pieces or ("bf16x3" if self.type.factor_types[1] is TF32 else ""))
        if not (scheme or self.type.dequantizes("b")):
            return False
        row_bytes = round_up(self.k, TERM_MULTIPLE) * BF16.bytes * (len(scheme.terms) if scheme else 1)
        return self.n * row_bytes >= WINDOW_BYTES


def dense_problem(
    m: int,
    n: int,
    k: int,
    dtype: DType,
    *,
    out_dtype: DType | None = None,
    layout: str = "rcr",
    batch: int = 1,
    dtype_b: DType | None = None,
    scaling: str | tuple[str, str] = "",
    metadata_layout: int = 0,
    **options: Any,
) -> Problem:
    """Return a product of packed tensors. `options` are further fields of `ProblemType`.

    `scaling` names the block scales of both operands, or of each. With `sparse`, the metadata is contiguous
    along K in layout 0, and along the other axis in layout 1.
    """
    if len(layout) != 3 or set(layout) - set("rc"):
        raise InvalidInput(f"layout {layout!r} must be three letters, r or c, for A, B and D, such as 'rcr'")
    a, b, d = (axes if order == "r" else axes[::-1] for axes, order in zip(("mk", "kn", "mn"), layout, strict=True))
    stored, stored_b = stored_as(dtype), stored_as(dtype_b or dtype)
    encoding = _encoding(scaling, options.get("sparse", ""), metadata_layout)
    is_scaled = any({**encoding, **options}.get(f"scales_{side}") for side in "ab")
    fields: dict[str, Any] = {
        "a": Tensor(stored, a),
        "b": Tensor(stored_b, b),
        "d": Tensor(stored_as(out_dtype or default_output(stored, stored_b, is_scaled=is_scaled)), d),
        "batching": "single" if batch <= 1 else "strided",
        **({"multiply_a": TF32, "multiply_b": TF32} if dtype is TF32 else {}),
        **encoding,
        **options,
    }
    fields |= dequantizing_fields(fields)
    is_real = fields["d"].dtype.kind != "int" or ("epilogue" in fields and fields["epilogue"].function)
    if dtype.kind == "int" and not is_scaled and is_real:
        fields.setdefault("compute", F32)
    return Problem(ProblemType(**fields), m, n, k, batch).densely_packed()


def _encoding(scaling: str | tuple[str, str], sparse: str, metadata_layout: int) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for side, name in zip("ab", (scaling, scaling) if isinstance(scaling, str) else scaling, strict=True):
        if name:
            fields[f"scales_{side}"] = named_scales(name, side)
        if side == sparse:
            fields["metadata"] = metadata_tensor(side, metadata_layout)
    return fields


def default_output(*operands: DType, is_scaled: bool = False) -> DType:
    widest = max(operands, key=lambda dtype: dtype.bits)
    if widest.bits <= 8 and (is_scaled or any(dtype.is_sub_byte for dtype in operands)):
        return BF16
    if any(dtype.bits == widest.bits and dtype is not widest for dtype in operands):
        return F32
    return I32 if widest.kind == "int" else widest
