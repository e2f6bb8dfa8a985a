"""Rounding a matrix to integers in groups, to nvfp4, or to fp8 by rows, and back. K is the last axis throughout.

Each scale is rounded to the type that stores it before the elements are divided by it. For the group
[-0.7, 0.1, 0.8]:

    i4    the scale is 0.8 / 7, and the elements are [-6, 1, 7]
    u4    the scale is 1.5 / 15, the zero point is 7, and the elements are [0, 8, 15]
"""

import math
from typing import Any

import numpy as np

from gemmsmith.api.arrays.math import converted, pieces, readable, readable_pair, type_in
from gemmsmith.api.operands import Quantized, quantized_type
from gemmsmith.api.quantization.elements import decoded_elements, encoded_elements, reordered
from gemmsmith.api.quantization.shuffling import unshuffled_mx
from gemmsmith.arithmetic import ceil_div, round_up
from gemmsmith.problem import DType
from gemmsmith.problem.block_scales import SCALINGS
from gemmsmith.problem.dtypes import BF16, E2M1, E4M3, E8M0, F16, F32, U8
from gemmsmith.problem.encoding import grouped, joined
from gemmsmith.problem.operand_types import OperandType
from gemmsmith.problem.tensor import MAX_ALIGN
from gemmsmith.problem.weights import HAS_ZERO_POINTS

LEAST_NORMAL = 2.0 ** (1 - F32.exponent_bias)


def is_weight_format(operand_type: OperandType) -> bool:
    return operand_type.dtype.kind == "int" or operand_type.scaling in ("nv", "row")


def along_rows(shape: tuple[int, ...], dtype: Any, device: Any, xp: Any) -> Any:
    """Zeros of the shape (..., rows, blocks). Each block's entries are one aligned run, as a kernel fetches them."""
    *batch, rows, blocks = shape
    padded = xp.zeros((*batch, blocks, round_up(rows, MAX_ALIGN)), dtype=dtype, device=device)
    return padded[..., :rows].swapaxes(-1, -2)


def quantized(x: Any, format: str, xp: Any) -> Quantized:
    operand_type = quantized_type(format)
    dtype, (scale_type, depth, _) = operand_type.dtype, SCALINGS[operand_type.scaling]
    if scale_type is BF16 and x.dtype == xp.float16:
        scale_type = F16
    shape = (*x.shape[:-1], ceil_div(x.shape[-1], depth))
    data = xp.empty((*x.shape[:-1], dtype.bytes_of(x.shape[-1])), dtype=type_in(xp, dtype), device=x.device)
    if dtype.kind == "int":
        scales = along_rows(shape, type_in(xp, scale_type), x.device, xp)
    else:
        scales = xp.empty(shape, dtype=type_in(xp, scale_type), device=x.device)
    zeros = along_rows(shape, type_in(xp, U8), x.device, xp) if dtype in HAS_ZERO_POINTS else None
    with np.errstate(all="ignore"):
        outer = _global_scale(x, xp) if operand_type.scaling == "nv" else None
        for piece in pieces(x.shape):
            values = converted(x[piece], xp.float32)
            groups = _groups(values if outer is None else values / outer[piece[:-1]], depth, xp)
            elements, scales[piece], points = _rounded(groups, dtype, scale_type, xp)
            data[piece] = encoded_elements(joined(elements)[..., : x.shape[-1]], dtype, xp)
            if zeros is not None:
                zeros[piece] = converted(points, xp.uint8)
    return Quantized(data, scales, format, zeros=zeros, global_scale=outer)


def _groups(values: Any, depth: int, xp: Any) -> Any:
    """Return the values with the axes (..., group, k), and the last group filled up with zeros."""
    k = values.shape[-1]
    depth = min(depth, k)
    padded = xp.zeros((*values.shape[:-1], round_up(k, depth)), dtype=xp.float32, device=values.device)
    padded[..., :k] = values
    return grouped(padded, depth)


def _over(values: Any, number: float, xp: Any) -> Any:
    """PyTorch divides by a Python number through its reciprocal, which rounds differently from NumPy."""
    return values / xp.full_like(values, number)


def _global_scale(x: Any, xp: Any) -> Any:
    """Return, for each matrix, the factor that takes its largest finite magnitude to the largest that nvfp4 holds."""
    peaks = xp.zeros((*x.shape[:-2], 1, 1), dtype=xp.float32, device=x.device)
    for piece in pieces(x.shape):
        magnitudes = xp.nan_to_num(abs(converted(x[piece], xp.float32)), nan=0.0, posinf=0.0)
        peaks[piece[:-1]] = xp.maximum(peaks[piece[:-1]], xp.amax(magnitudes, (-2, -1))[..., None, None])
    return xp.where(peaks == 0, 1, xp.clip(_over(peaks, E2M1.largest * E4M3.largest, xp), LEAST_NORMAL, None))


def _rounded(groups: Any, dtype: DType, scale_type: DType, xp: Any) -> tuple[Any, Any, Any]:
    """Return the elements, scales and zero points. A group with an infinity or NaN is zeros with a NaN scale."""
    is_finite = xp.isfinite(groups).all(-1)
    groups = xp.where(is_finite[..., None], groups, 0)
    low, high = xp.clip(xp.amin(groups, -1), None, 0), xp.clip(xp.amax(groups, -1), 0, None)
    if dtype in HAS_ZERO_POINTS:
        steps = _over(high, dtype.largest, xp) - _over(low, dtype.largest, xp)
    else:
        steps = _over(xp.maximum(high, -low), dtype.largest, xp)
    steps = xp.where(low == high, 1, xp.clip(steps, max(scale_type.smallest, LEAST_NORMAL), scale_type.largest))
    scales = converted(xp.where(is_finite, steps, math.nan), type_in(xp, scale_type))
    steps = xp.where(is_finite, converted(scales, xp.float32), 1)
    elements = groups / steps[..., None]
    points = xp.clip(xp.round(-low / steps), 0, dtype.largest)
    if dtype.kind != "int":
        return xp.clip(elements, -dtype.largest, dtype.largest), scales, None
    elements = xp.round(elements) + (points[..., None] if dtype in HAS_ZERO_POINTS else 0)
    return xp.clip(elements, dtype.largest + 1 - 2**dtype.bits, dtype.largest), scales, points


def dequantized(q: Quantized) -> Any:
    """Return the matrix as f32, in the plain order of K."""
    q = unshuffled_mx(q)
    operand_type, k = quantized_type(q.format), q.shape[-1]
    xp, data, scales = readable_pair("data", q.data, "scales", q.scales)
    dtype = operand_type.dtype
    scale_type, depth, rows = SCALINGS[operand_type.scaling]
    scales = scales.view(type_in(xp, E8M0)) if scale_type is E8M0 else scales
    result = xp.empty(q.shape, dtype=xp.float32, device=data.device)
    block_of = xp.arange(k, device=data.device) // depth
    row_block_of = xp.arange(q.shape[-2], device=data.device) // rows
    with np.errstate(all="ignore"):
        for piece in pieces(q.shape):
            values = decoded_elements(reordered(data[piece], dtype, q.order, "", xp), dtype, xp)
            if q.zeros is not None:
                values = values - converted(q.zeros[piece], xp.float32)[..., block_of]
            factors = converted(scales[piece[:-1]], xp.float32)[..., row_block_of[piece[-1]], :]
            result[piece] = values * factors[..., block_of]
        if q.global_scale is not None:
            result *= readable("global_scale", q.global_scale)[1]
    return result if q.permutation is None else unsorted(result, q.permutation, xp)


def unsorted(columns: Any, permutation: Any, xp: Any) -> Any:
    """Put each stored column of each matrix back at its k."""
    take = np.take_along_axis if xp is np else xp.take_along_dim
    return take(columns, xp.argsort(permutation, -1)[..., None, :], -1)
