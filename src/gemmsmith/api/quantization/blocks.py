"""Rounding a matrix to a block-scaled or sub-byte format, and back.

An MX block follows section 6.3 of the OCP Microscaling specification, v1.0: its scale is the largest power of
two in its largest magnitude, over the largest that the element type holds. For e2m1, whose top values are 4 and 6:

    [0.3, -1.1, 1.9, ...]   has the scale 1 / 4, and the elements [1, -4, 6, ...]

An f32 scale takes the block's largest magnitude to the type's. Elements round to nearest even, and saturate.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, cast, overload

import numpy as np

from gemmsmith.api.arrays.libraries import NUMPY, Library
from gemmsmith.api.arrays.math import converted, first_position, index_text, pieces, readable, readable_pair, type_in
from gemmsmith.api.arrays.registry import LIBRARIES, library_of
from gemmsmith.api.arrays.spans import HOST, Span
from gemmsmith.api.dispatch.devices import device_for
from gemmsmith.api.epilogue.arrays import Traced
from gemmsmith.api.epilogue.quantizing import quantizing
from gemmsmith.api.functions import ROUTINES
from gemmsmith.api.operands import Quantized, quantized_type
from gemmsmith.api.operands.checks import check_depth, k_axis
from gemmsmith.api.operators import as_operator, is_watched
from gemmsmith.api.quantization import scale_layout, weights
from gemmsmith.api.quantization.elements import decoded_elements, encoded_elements
from gemmsmith.api.quantization.on_device import Quantizer, takes_one_pass
from gemmsmith.arithmetic import ceil_div, round_up
from gemmsmith.errors import DeviceError, InvalidInput
from gemmsmith.problem import DType
from gemmsmith.problem.block_scales import SCALINGS
from gemmsmith.problem.dtypes import E8M0
from gemmsmith.runtime import Device
from gemmsmith.runtime.tuned import has_assembler

_NAN_SCALE = 255
_BLANK = {**dict.fromkeys(Quantized._fields), "order": ""}
# By ("quantize", format, axis, the facts of x). They are dropped with the routines, such as when a library is loaded.
QUANTIZERS: dict[Hashable, Any] = ROUTINES.shortcuts


@overload
def quantize(x: Any, format: str, *, axis: int = -1) -> Quantized: ...
@overload
def quantize(x: Any, format: str, *, axis: tuple[int, ...]) -> tuple[Quantized, ...]: ...
def quantize(x: Any, format: str, *, axis: int | tuple[int, ...] = -1) -> Quantized | tuple[Quantized, ...]:
    """Round an array, on its own device, to a format such as "mxfp4" or "e4m3_1x128".

    `axis` is K. Quantize activations and weights along their last axis, and multiply with `matmul(x, w.T)`.
    With `axis=(-1, -2)` it gives a result for each, as training needs, and a GPU reads `x` once for both.
    """
    if is_watched(x):
        return as_operator("quantize", x, format, axis=axis)  # type: ignore[no-any-return]
    if isinstance(x, Traced):  # Inside an epilogue. The call gives a `Quantized` in its place.
        return cast(Quantized, quantizing(x, format, quantized_type(format), cast(int, axis)))
    if quantizer := quantizer_for(x, format, axis):
        found = wrapped(quantizer.views(quantizer.launch({"x": x.data_ptr()})), format, quantizer.axes)
        return tuple(found) if type(axis) is tuple else found[0]
    operand_type = quantized_type(format)
    library, given = library_of("x", x), x
    is_several = isinstance(axis, tuple | list)
    axes = [k_axis("x", x, each) for each in (axis if isinstance(axis, tuple | list) else [axis])]
    if len(set(axes)) < len(axes):
        raise InvalidInput(f"axis={axis!r:.40} must name each axis once; use -1, -2 or (-1, -2)")
    span = library.span("x", x := x.detach() if library.name == "PyTorch" else x)
    if span.dtype.kind != "float":
        raise InvalidInput(f"x holds {span.dtype}, but only real floats are quantized; convert it to float32")
    for each in axes:
        check_depth(span.shape[each], operand_type.dtype.fills_bytes, format)
    device = _kernel_device(span, library) if span.size and axes else None
    passes = [axes] if takes_one_pass(operand_type) else [[each] for each in axes]
    quantizers = [Quantizer(x, span, library, operand_type, each, device) for each in passes] if device else []
    found = _by_kernels(quantizers, x, span.address, format)
    if len(quantizers) == 1 and operand_type.scaling and (label := _label(given, format, axis)):
        QUANTIZERS[label] = quantizers[0]
    found = found or [_by_library(x, library, format, each) for each in axes]
    return tuple(found) if is_several else found[0]


def quantizer_for(x: Any, format: str, axis: Any) -> Quantizer | None:
    """Give what an earlier call of this very kind left, if it was one launch that needed no answer from the device."""
    return QUANTIZERS.get(_label(x, format, axis))


def _label(x: Any, format: str, axis: Any) -> Hashable:
    """Return all that a call on a PyTorch tensor depends on, or None. As keys, -1.0 and True would equal axes."""
    is_plain = type(axis) is int or (type(axis) is tuple and all(type(each) is int for each in axis))
    library = LIBRARIES.get(type(x))
    if not (is_plain and type(format) is str and library and library.name == "PyTorch"):
        return None
    facts = library.plain_facts(x)
    return facts and ("quantize", format, axis, facts)


def wrapped(found: list[dict[str, Any]], format: str, axes: Sequence[int]) -> list[Quantized]:
    """Make the results from a kernel's arrays, which have K last."""
    results = (Quantized._unchecked({**_BLANK, **arrays, "format": format}, -1) for arrays in found)
    return [result if axis == -1 else result.mT for result, axis in zip(results, axes, strict=True)]


def _kernel_device(span: Span, library: Library) -> Device | None:
    """Give nothing where the library must do it: on the host, or on a GPU that is no target."""
    if span.place == HOST or (library.name == "PyTorch" and not _has_kernels(span.place)):
        return None
    return device_for(span.place, None, None)


def _by_kernels(quantizers: Sequence[Quantizer], x: Any, address: int, format: str) -> list[Quantized]:
    """Give nothing if the format cannot hold some input, which the library then names."""
    found = []
    for quantizer in quantizers:
        arrays, is_held = quantizer.quantized(x, address)
        if not is_held:
            return []
        found += wrapped(arrays, format, quantizer.axes)
    return found


@functools.cache
def _has_kernels(place: str) -> bool:
    try:
        return has_assembler(device_for(place, None, None).target)
    except DeviceError:
        return False


def _by_library(x: Any, library: Library, format: str, axis: int) -> Quantized:
    """NumPy works for those that have no arithmetic of their own here."""
    if library is NUMPY or library.name == "PyTorch":
        return _elementwise(x, format, axis)
    result = _elementwise(np.asarray(x.get() if library.name == "CuPy" else x), format, axis)
    arrays = {name: getattr(result, name) for name in Quantized._arrays}
    return replace(result, **{name: library.from_host(each, x) for name, each in arrays.items() if each is not None})


def _elementwise(x: Any, format: str, axis: int) -> Quantized:
    operand_type, (xp, x, _) = quantized_type(format), readable("x", x)
    x, dtype = x.swapaxes(axis, -1), operand_type.dtype
    if weights.is_weight_format(operand_type):
        result = weights.quantized(x, format, xp)
        return result if axis == -1 else result.mT
    data = xp.empty((*x.shape[:-1], dtype.bytes_of(x.shape[-1])), dtype=type_in(xp, dtype), device=x.device)
    scales = _empty_scales(x, operand_type.scaling, xp) if operand_type.scaling else None
    with np.errstate(all="ignore"):
        for piece in pieces(x.shape):
            if scales is None:
                values = converted(x[piece], xp.float32)
                if at := first_position(~xp.isfinite(values), piece, xp):
                    raise InvalidInput(f"x{index_text(at, axis)} is not finite, as {dtype} must be; use an MX format")
            else:
                values, scales[_in_blocks(piece, operand_type.scaling)] = _scaled_down(
                    x[piece], dtype, operand_type.scaling, xp
                )
            data[piece] = encoded_elements(xp.clip(values, -dtype.largest, dtype.largest), dtype, xp)
    result = Quantized(data, scales, format)
    return result if axis == -1 else result.mT


def dequantize(x: Quantized) -> Any:
    """Return each element times its scale, as float32 of the same library and device."""
    if not isinstance(x, Quantized):
        raise InvalidInput(f"x is a {type(x).__name__}; pass a gemmsmith.Quantized")
    if is_watched(x):
        return as_operator("dequantize", x)
    operand_type, turned = quantized_type(x.format), x if x.axis == -1 else x.mT
    if weights.is_weight_format(operand_type) or x.order or x.permutation is not None:
        return weights.dequantized(turned).swapaxes(x.axis, -1)
    xp, data, scales = readable_pair(
        "data", turned.data, "scales", turned.scales if operand_type.scaling else turned.data
    )
    result = xp.empty(turned.shape, dtype=xp.float32, device=data.device)
    with np.errstate(all="ignore"):
        for piece in pieces(turned.shape):
            values = decoded_elements(data[piece], operand_type.dtype, xp)
            if operand_type.scaling:
                own = scales[_in_blocks(piece, operand_type.scaling)].view(
                    type_in(xp, SCALINGS[operand_type.scaling][0])
                )
                blocks = _blocks(values, operand_type.scaling, xp) * converted(own, xp.float32)[..., None, :, None]
                values = _matrix(blocks, values.shape)
            result[piece] = values
    return result.swapaxes(x.axis, -1)


def _empty_scales(x: Any, scaling: str, xp: Any) -> Any:
    (*batch, m, k), (dtype, depth, rows) = x.shape, SCALINGS[scaling]
    shape = (*batch, ceil_div(m, rows), ceil_div(k, depth))
    if scaling != "1x128":
        return xp.empty(shape, dtype=type_in(xp, dtype), device=x.device)
    return scale_layout.view_of(xp.zeros(scale_layout.stored_shape(shape), dtype=xp.float32, device=x.device), shape)


def _in_blocks(piece: tuple[slice, ...], scaling: str) -> tuple[slice, ...]:
    _, _, rows = SCALINGS[scaling]
    return *piece[:-1], slice(piece[-1].start // rows, piece[-1].stop // rows)


def _blocks(x: Any, scaling: str, xp: Any) -> Any:
    """Return `x` as f32, filled up with zeros, with the axes (..., block of rows, row, block of K, k)."""
    (*batch, m, k), (_, depth, rows) = x.shape, SCALINGS[scaling]
    padded = xp.zeros((*batch, round_up(m, rows), round_up(k, depth)), dtype=xp.float32, device=x.device)
    padded[..., :m, :k] = x
    return padded.reshape(*batch, ceil_div(m, rows), rows, ceil_div(k, depth), depth)


def _matrix(blocks: Any, shape: tuple[int, ...]) -> Any:
    return blocks.reshape(*shape[:-2], blocks.shape[-4] * blocks.shape[-3], -1)[..., : shape[-2], : shape[-1]]


def _scaled_down(x: Any, dtype: DType, scaling: str, xp: Any) -> tuple[Any, Any]:
    """Return the values over their scales, and the scales.

    A block with an infinity or NaN is zeros with a NaN scale.
    """
    blocks = _blocks(x, scaling, xp)
    peaks = xp.amax(abs(blocks), (-3, -1))
    is_finite = xp.isfinite(peaks)
    if scaling == "mx":
        exponents = xp.frexp(peaks)[1] - math.frexp(dtype.largest)[1]
        codes = xp.where(peaks == 0, 0, xp.clip(exponents + E8M0.exponent_bias, 0, None))
        scales = converted(xp.where(is_finite, codes, _NAN_SCALE), xp.uint8).view(type_in(xp, E8M0))
    else:  # PyTorch divides by a Python number through its reciprocal, which rounds differently.
        ratios = xp.clip(peaks / xp.full_like(peaks, dtype.largest), weights.LEAST_NORMAL, None)
        scales = xp.where(is_finite, xp.where(peaks == 0, 1, ratios), math.nan)
    values = xp.where(is_finite[..., None, :, None], blocks / converted(scales, xp.float32)[..., None, :, None], 0)
    return _matrix(values, x.shape), scales
