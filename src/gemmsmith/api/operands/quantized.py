"""`Quantized`: elements of a few bits, with their scales."""

from dataclasses import dataclass, field
from typing import Any

from gemmsmith.api.arrays.registry import library_of
from gemmsmith.api.encoded import K_AXIS
from gemmsmith.api.operands.checks import check_dense, check_shape, check_type, k_axis, on_the_host, type_name
from gemmsmith.api.operands.operand import Operand
from gemmsmith.api.operators import is_compiling
from gemmsmith.arithmetic import ceil_div
from gemmsmith.errors import InvalidInput, unknown
from gemmsmith.problem.block_scales import GROUP_SCALE_TYPES, SCALINGS, WHOLE_ROW
from gemmsmith.problem.dtypes import DTYPES, E8M0
from gemmsmith.problem.operand_types import QUANTIZED, OperandType
from gemmsmith.problem.orders import LANES_OF_ORDER, order_block
from gemmsmith.problem.shuffles import SCALES, SHUFFLED
from gemmsmith.problem.weights import HAS_ZERO_POINTS

_ELEMENT_BITS = {name: operand_type.dtype.bits for name, operand_type in QUANTIZED.items()}


@dataclass(frozen=True, eq=False)
class Quantized(Operand):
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
        operand_type = quantized_type(self.format)
        axis = k_axis("data", self.data, self.axis)
        data = (
            _bytes_of(self.data)
            if type_name(self.data) == "float4_e2m1fn_x2" and operand_type.dtype.bits == 4
            else self.data
        )
        check_type(f"the data of {self.format}", data, [operand_type.dtype.stored_numpy.name])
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
        """Return the (N, K) weights of a GPTQ layer.

        `version` is 1 for the checkpoint format "gptq", and 2 for "gptq_v2".
        """
        return _read_checkpoint("gptq", qweight, qzeros, scales, g_idx, bits, version, group_size)

    @classmethod
    def from_awq(cls, qweight: Any, qzeros: Any, scales: Any, *, group_size: int | None = None) -> "Quantized":
        """Return the (N, K) weights of an AWQ layer in its GEMM layout."""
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
        """Return the (E, N, K) mxfp4 weights of gpt-oss's experts."""
        return _read_checkpoint("gpt_oss", blocks, scales)

    @classmethod
    def from_modelopt(cls, weight: Any, weight_scale: Any, weight_scale_2: Any) -> "Quantized":
        """Return the (N, K) nvfp4 weights that NVIDIA's Model Optimizer writes, whose global scale multiplies."""
        return _read_checkpoint("modelopt", weight, weight_scale, weight_scale_2)

    @classmethod
    def from_deepseek(cls, weight: Any, weight_scale_inv: Any) -> "Quantized":
        """Return the (N, K) fp8 weights of DeepSeek and Qwen, in blocks of 128 x 128. The scale multiplies."""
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
        check_type(f"the scales of {self.format}", self.scales, names)
        block = (rows, depth) if self.axis == -1 else (depth, rows)
        wanted = (*self.shape[:-2], *map(ceil_div, self.shape[-2:], block))
        blocks = "" if depth == WHOLE_ROW else f", in blocks of {block},"
        check_shape("scales", self.scales, wanted, f"{self.format} of shape {self.shape}{blocks}")

    def _check_zeros(self, operand_type: OperandType) -> None:
        dtype = operand_type.dtype
        if (dtype in HAS_ZERO_POINTS) != (self.zeros is not None):
            has = "has zero points; pass them as zeros=" if self.zeros is None else "has no zero points; drop zeros"
            raise InvalidInput(f"{self.format} {has}")
        if self.zeros is None:
            return
        check_type(f"the zeros of {self.format}", self.zeros, ["uint8"])
        zeros = on_the_host("zeros", self.zeros)
        check_shape("zeros", self.zeros, tuple(self.scales.shape), f"{self.format} of shape {self.shape}")
        if zeros is not None and zeros.size and (top := zeros.max()) > dtype.largest:
            raise InvalidInput(f"zeros holds {top}, which is no {dtype}; give each zero point a byte of its own")

    def _check_global_scale(self, operand_type: OperandType) -> None:
        if self.global_scale is None:
            return
        if operand_type.scaling != "nv":
            raise InvalidInput(f"{self.format} has no global scale; drop global_scale")
        library_of("global_scale", self.global_scale)
        check_type("global_scale", self.global_scale, ["float32"])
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
            check_type("permutation", self.permutation, ["int32"])
            check_shape("permutation", self.permutation, (*self.shape[:-2], k), f"a matrix of shape {self.shape}")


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
        # "int4" names the elements of several formats, but by its spelling it is nearest to "nvfp4".
        alike = [each for each, facts in QUANTIZED.items() if str(name) in (facts.dtype.name, facts.dtype.numpy.name)]
        raise unknown("format", name, alike or QUANTIZED)
    return QUANTIZED[name]


def _bytes_of(tensor: Any) -> Any:
    import torch

    return tensor.view(torch.uint8)
