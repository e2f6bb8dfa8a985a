"""Operands that are more than one plain array: block-scaled, sub-byte and 2:4 sparse ones.

A wrapper checks that its arrays fit together, once, when it is made.
"""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gemmsmith.api.arrays.registry import library_of
from gemmsmith.api.arrays.spans import HOST
from gemmsmith.api.encoded import K_AXIS, Encoded, turned_shape
from gemmsmith.api.functions import matmul
from gemmsmith.api.operators import is_compiling
from gemmsmith.arithmetic import ceil_div
from gemmsmith.errors import InvalidInput, unknown
from gemmsmith.problem.block_scales import GROUP_SCALE_TYPES, SCALINGS, WHOLE_ROW
from gemmsmith.problem.dtypes import DTYPES, E8M0, Array
from gemmsmith.problem.encoding import GROUP, METADATA_DEPTH, positions_in
from gemmsmith.problem.operand_types import QUANTIZED, OperandType
from gemmsmith.problem.orders import LANES_OF_ORDER, order_block
from gemmsmith.problem.shuffles import SCALES, SHUFFLED
from gemmsmith.problem.weights import HAS_ZERO_POINTS

_SPARSE_TYPES = tuple(dict.fromkeys(dtype.numpy.name for dtype in DTYPES.values() if dtype.kind != "complex"))
_ELEMENT_BITS = {name: operand_type.dtype.bits for name, operand_type in QUANTIZED.items()}


class _Operand(Encoded):
    __array_ufunc__ = None  # So that NumPy leaves `array @ self` to us.

    def _check_while_compiling(self) -> None:
        from gemmsmith.api.operators.compile_time import while_compiling

        fields = [getattr(self, name) for name in self._fields]
        self._settle(while_compiling(_checked_axis, isinstance(self, Quantized), self.axis, *fields))

    def __matmul__(self, other: Any) -> Any:
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matmul(other, self)


@dataclass(frozen=True, eq=False)
class Quantized(_Operand):
    """A block-scaled or sub-byte operand. `quantize` makes one; build it yourself from arrays that you have.

    data     The elements. Those of 4 and 6 bits are packed into uint8 along `axis`, low bits first.
    scales   One for each block, with the axes of `data`. None for a format that has none.
    format   Such as "mxfp8", "mxfp6", "mxfp4", "nvfp4", "i4_1x128", "e4m3_1x128" or "e4m3_128x128".
    axis     -1 if K is the last axis, as in A or a weight matrix, and -2 if it is the one before, as in B.

    zeros          For u4 and u8: a zero point for each scale, as uint8.
    global_scale   For nvfp4: a further f32 factor for each matrix or row, with the axes of `data`.
    permutation    For weights that were sorted into their groups: the k of each stored column, as int32.
    order          What `prepack` did to `data`.
    """

    _arrays = "data", "scales", "zeros", "global_scale"
    _labels = "format", "order"
    _fields = (*_arrays, *_labels, "permutation")
    data: Any = field(repr=False)
    scales: Any = field(repr=False)
    format: str
    axis: int = field(default=-1, kw_only=True)
    zeros: Any = field(default=None, kw_only=True, repr=False)
    global_scale: Any = field(default=None, kw_only=True, repr=False)
    permutation: Any = field(default=None, kw_only=True, repr=False)
    order: str = field(default="", kw_only=True, repr=False)
    shape: tuple[int, ...] = field(init=False)

    def _depth(self, stored: int) -> int:
        return stored * 8 // _ELEMENT_BITS[self.format]

    def __post_init__(self) -> None:
        if is_compiling():
            return self._check_while_compiling()
        operand_type, axis = quantized_type(self.format), k_axis("data", self.data, self.axis)
        data = (
            _bytes_of(self.data)
            if _type_name(self.data) == "float4_e2m1fn_x2" and operand_type.dtype.bits == 4
            else self.data
        )
        _check_type(f"the data of {self.format}", data, [operand_type.dtype.stored_numpy.name])
        if data.shape[axis] * 8 % operand_type.dtype.bits:
            raise InvalidInput(
                f"data has {data.shape[axis]} bytes along K, but four {operand_type.dtype} values take 3; "
                "pass a multiple of 3"
            )
        vars(self).update(data=data)
        self._settle(axis)
        self._check_scales(operand_type)
        self._check_zeros(operand_type)
        self._check_global_scale(operand_type)
        self._check_arrangement(operand_type)

    @classmethod
    def from_gptq(
        cls,
        qweight: Any,
        qzeros: Any,
        scales: Any,
        g_idx: Any = None,
        bits: int = 4,
        version: int = 1,
        *,
        group_size: int | None = None,
    ) -> "Quantized":
        """The (N, K) weights of a GPTQ layer. `version` is 1 for the checkpoint format "gptq", and 2 for "gptq_v2"."""
        return _read_checkpoint("gptq", qweight, qzeros, scales, g_idx, bits, version, group_size)

    @classmethod
    def from_awq(cls, qweight: Any, qzeros: Any, scales: Any, *, group_size: int | None = None) -> "Quantized":
        """The (N, K) weights of an AWQ layer in its GEMM layout."""
        return _read_checkpoint("awq", qweight, qzeros, scales, group_size)

    @classmethod
    def from_compressed_tensors(
        cls,
        weight_packed: Any,
        weight_scale: Any,
        weight_shape: Any = None,
        weight_zero_point: Any = None,
        *,
        weight_global_scale: Any = None,
        weight_g_idx: Any = None,
        bits: int = 4,
        group_size: int | None = None,
    ) -> "Quantized":
        """Integers in the format "pack-quantized", or with `weight_global_scale`, which divides, nvfp4."""
        return _read_checkpoint(
            "compressed_tensors", weight_packed, weight_scale, weight_shape, weight_zero_point, weight_global_scale,
            weight_g_idx, bits, group_size,
        )  # fmt: skip

    @classmethod
    def from_gpt_oss(cls, blocks: Any, scales: Any) -> "Quantized":
        """The (E, N, K) mxfp4 weights of gpt-oss's experts."""
        return _read_checkpoint("gpt_oss", blocks, scales)

    @classmethod
    def from_modelopt(cls, weight: Any, weight_scale: Any, weight_scale_2: Any) -> "Quantized":
        """The (N, K) nvfp4 weights that NVIDIA's Model Optimizer writes, whose global scale multiplies."""
        return _read_checkpoint("modelopt", weight, weight_scale, weight_scale_2)

    @classmethod
    def from_deepseek(cls, weight: Any, weight_scale_inv: Any) -> "Quantized":
        """The (N, K) fp8 weights of DeepSeek and Qwen, in blocks of 128 x 128. The scale multiplies."""
        return _read_checkpoint("deepseek", weight, weight_scale_inv)

    def _beside(self, side: str, other: Any) -> tuple[Any, Any]:
        if self.permutation is None and self.axis == K_AXIS[side]:
            return self, other
        from gemmsmith.api.quantization.reordered import multipliable  # It builds on this module.

        return multipliable(self, side, other)

    def _in_plain_order(self) -> "Quantized":
        from gemmsmith.api.quantization.prepacking import unpacked  # It builds on this module.

        return unpacked(self)

    def _check_scales(self, operand_type: OperandType) -> None:
        if bool(operand_type.scaling) != (self.scales is not None):
            has, remedy = (
                ("has", "pass them") if operand_type.scaling else ("has no", "pass None, or name a format that has")
            )
            raise InvalidInput(f"{self.format} {has} scales; {remedy}")
        if not operand_type.scaling:
            return
        library_of("scales", self.scales)
        dtype, depth, rows = SCALINGS[operand_type.scaling]
        types = GROUP_SCALE_TYPES if operand_type.dtype.kind == "int" else (dtype,)
        names = [*(each.numpy.name for each in types), *["uint8"] * (dtype is E8M0)]
        _check_type(f"the scales of {self.format}", self.scales, names)
        block = (rows, depth) if self.axis == -1 else (depth, rows)
        wanted = (*self.shape[:-2], *map(ceil_div, self.shape[-2:], block))
        blocks = "" if depth == WHOLE_ROW else f", in blocks of {block},"
        _check_shape("scales", self.scales, wanted, f"{self.format} of shape {self.shape}{blocks}")

    def _check_zeros(self, operand_type: OperandType) -> None:
        dtype = operand_type.dtype
        if (dtype in HAS_ZERO_POINTS) != (self.zeros is not None):
            has = "has zero points; pass them as zeros=" if self.zeros is None else "has no zero points; drop zeros"
            raise InvalidInput(f"{self.format} {has}")
        if self.zeros is None:
            return
        _check_type(f"the zeros of {self.format}", self.zeros, ["uint8"])
        zeros = _on_the_host("zeros", self.zeros)
        _check_shape("zeros", self.zeros, tuple(self.scales.shape), f"{self.format} of shape {self.shape}")
        if zeros is not None and zeros.size and (top := zeros.max()) > dtype.largest:
            raise InvalidInput(f"zeros holds {top}, which is no {dtype}; give each zero point a byte of its own")

    def _check_global_scale(self, operand_type: OperandType) -> None:
        if self.global_scale is None:
            return
        if operand_type.scaling != "nv":
            raise InvalidInput(f"{self.format} has no global scale; drop global_scale")
        library_of("global_scale", self.global_scale)
        _check_type("global_scale", self.global_scale, ["float32"])
        single, by_row = (*self.shape[:-2], 1, 1), list(self.shape)
        by_row[self.axis] = 1
        if (shape := tuple(self.global_scale.shape)) not in (single, tuple(by_row)):
            raise InvalidInput(f"global_scale has shape {shape}; it must be {single}, or {tuple(by_row)} for each row")

    def _check_shuffled(self, operand_type: OperandType) -> None:
        rows, k = self.shape[-3 - self.axis], self.shape[self.axis]
        is_whole = rows % SCALES.rows == 0 and k % (SCALES.depth * SCALINGS["mx"].depth) == 0
        if operand_type.scaling != "mx" or not is_whole:
            raise InvalidInput(f"{self.format} of shape {self.shape} cannot be shuffled; let prepack choose an order")
        check_dense("data", self.data, self.axis)
        check_dense("scales", self.scales, self.axis)

    def _check_arrangement(self, operand_type: OperandType) -> None:
        k = self.shape[self.axis]
        if self.order == SHUFFLED:
            self._check_shuffled(operand_type)
        elif self.order and (self.order not in LANES_OF_ORDER or k % order_block(self.order, operand_type.dtype.bits)):
            raise InvalidInput(f"{self.format} with K = {k} has no order {self.order!r:.40}; let prepack choose one")
        if self.permutation is not None:
            library_of("permutation", self.permutation)
            _check_type("permutation", self.permutation, ["int32"])
            _check_shape("permutation", self.permutation, (*self.shape[:-2], k), f"a matrix of shape {self.shape}")


@dataclass(frozen=True, eq=False)
class Sparse(_Operand):
    """An operand with at most two values in each four along K. `compress` makes one.

    values     The two that are kept of each four.
    metadata   uint8. Each half of a byte, the low one first, has the places of two values in bits 1:0 and 3:2.
    axis       -1 if K is the last axis, as in A or a weight matrix, and -2 if it is the one before, as in B.
    """

    _arrays = _fields = "values", "metadata"
    values: Any = field(repr=False)
    metadata: Any = field(repr=False)
    axis: int = field(default=-1, kw_only=True)
    shape: tuple[int, ...] = field(init=False)

    def _depth(self, stored: int) -> int:
        return 2 * stored

    def __post_init__(self) -> None:
        if is_compiling():
            return self._check_while_compiling()
        axis, shape = k_axis("values", self.values, self.axis), list(self.values.shape)
        check_sparse_type("values", self.values)
        _check_type("metadata", self.metadata, ["uint8"])
        metadata = _on_the_host("metadata", self.metadata)
        shape[axis] *= 2
        check_depth(shape[axis], METADATA_DEPTH, "a sparse operand")
        vars(self).update(axis=axis, shape=tuple(shape))
        shape[axis] //= METADATA_DEPTH
        _check_shape("metadata", self.metadata, tuple(shape), f"a sparse operand of shape {self.shape}")
        if metadata is not None:
            _check_metadata(metadata)


def _checked_axis(is_quantized: bool, axis: int, *fields: Any) -> int:
    kind: Any = Quantized if is_quantized else Sparse
    return int(kind(**dict(zip(kind._fields, fields, strict=True)), axis=axis).axis)


def _on_the_host(name: str, array: Any) -> Array | None:
    """Its values, unless it is on a GPU or is being traced."""
    library = library_of(name, array)
    if type(array).__name__ in ("FakeTensor", "FunctionalTensor"):
        return None
    span = library.span(name, array)
    return span.at(span.address) if span.place == HOST else None


def _read_checkpoint(convention: str, *arguments: Any) -> Quantized:
    from gemmsmith.api.quantization import checkpoints  # It builds on this module.

    weights: Quantized = getattr(checkpoints, convention)(*arguments)
    return weights


def quantized_type(name: object) -> OperandType:
    if isinstance(name, str) and name in DTYPES:
        raise InvalidInput(
            f"{name} is a plain type, which needs no wrapper; convert the array, "
            "or name a format with scales, such as 'mxfp8' or 'e4m3_1x128'"
        )
    if not isinstance(name, str) or name not in QUANTIZED:
        raise unknown("format", name, QUANTIZED)
    return QUANTIZED[name]


def k_axis(name: str, array: Any, axis: object) -> int:
    """As -1 or -2."""
    library_of(name, array)
    if array.ndim < 2:
        raise InvalidInput(f"{name} has shape {tuple(array.shape)}, but must be a matrix or a batch; add an axis")
    if not isinstance(axis, numbers.Integral) or int(axis) not in (-1, -2, array.ndim - 1, array.ndim - 2):
        raise InvalidInput(f"axis={axis!r:.40} must be one of the last two, which K runs along; use -1 or -2")
    return int(axis) % int(array.ndim) - int(array.ndim)


def check_dense(name: str, array: Any, axis: int) -> None:
    """Refuse a shuffled array whose matrices are not each one run of memory, with K along `axis`."""
    span = library_of(name, array).span(name, array)
    if (span.strides[axis], span.strides[-3 - axis]) != (span.dtype.bytes, span.dtype.bytes * span.shape[axis]):
        raise InvalidInput(f"{name} is shuffled, so each matrix must be dense; pass it as prepack left it")


def check_depth(k: int, multiple: int, what: str) -> None:
    if k % multiple:
        raise InvalidInput(f"K is {k}, but {what} needs a multiple of {multiple} to fill its bytes; pad it with zeros")


def check_sparse_type(name: str, array: Any) -> None:
    if _type_name(array) not in _SPARSE_TYPES:
        raise InvalidInput(
            f"{name} holds {_type_name(array)}, which cannot be sparse; convert it to one of {', '.join(_SPARSE_TYPES)}"
        )


def _type_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def _bytes_of(tensor: Any) -> Any:
    import torch

    return tensor.view(torch.uint8)


def _check_type(what: str, array: Any, wanted: Sequence[str]) -> None:
    if library_of(what, array).name == "CuPy":  # It has no fp8 types.
        wanted = ["uint8" if name.startswith("float8") else name for name in wanted]
    if _type_name(array) not in wanted:
        raise InvalidInput(
            f"{what} must be {' or '.join(wanted)}, not {_type_name(array)}; "
            "convert it, or let gemmsmith.quantize or gemmsmith.compress encode the matrix"
        )


def _check_shape(name: str, array: Any, wanted: tuple[int, ...], owner: str) -> None:
    if (shape := tuple(array.shape)) != wanted:
        remedy = (
            "pass its transpose" if len(wanted) > 1 and shape == turned_shape(wanted) else "pass an array of that shape"
        )
        raise InvalidInput(f"{name} has shape {shape}, but {owner} needs {wanted}; {remedy}")


def _check_metadata(metadata: Array) -> None:
    places = positions_in(np.arange(256, dtype=np.uint8)[:, None])
    is_bad = (places[:, 0::2] >= places[:, 1::2]).any(1)[metadata]
    if is_bad.any():
        at = tuple(map(int, np.unravel_index(is_bad.argmax(), is_bad.shape)))
        first, second, *rest = places[metadata[at]].tolist()
        raise InvalidInput(
            f"metadata{list(at)} is {metadata[at]:#04x}, which keeps the places {(first, second)} and {tuple(rest)} "
            f"of two groups of {GROUP}; in each, the first must be below the second, as gemmsmith.compress writes them"
        )
