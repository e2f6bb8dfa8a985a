"""The arrays that the quantisers give, for sizes that may be symbolic."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

import gemmsmith
from gemmsmith.api.arrays.libraries import element_type
from gemmsmith.api.arrays.spans import HOST, Span
from gemmsmith.api.operands import Quantized, Sparse, quantized_type
from gemmsmith.api.operands.checks import check_depth, normal_axis
from gemmsmith.api.operators.layouts import Layout
from gemmsmith.api.quantization.on_device import result_spans
from gemmsmith.api.quantization.weights import is_weight_format
from gemmsmith.arithmetic import ceil_div
from gemmsmith.problem.block_scales import SCALINGS
from gemmsmith.problem.encoding import METADATA_DEPTH

_SAMPLE_DEPTH = 256  # Every format takes it.


def encoding_results(function: str, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    return ENCODINGS[function](*arguments, **options)


def unchecked_quantized(format: str, **arrays: Layout) -> Quantized:
    return Quantized._unchecked({**dict.fromkeys(Quantized._fields), **arrays, "format": format, "order": ""}, -1)


def _quantized(x: Layout, format: str, *, axis: Any = -1) -> Any:
    if isinstance(axis, tuple | list):
        return tuple(_quantized(x, format, axis=each) for each in axis)
    operand_type, axis = quantized_type(format), normal_axis("x", x.shape, axis)
    if is_weight_format(operand_type):
        arrays = _weight_arrays(x.swapaxes(axis, -1), format)
    else:
        spans = result_spans(Span.dense(element_type("x", x.dtype), x.shape, HOST), operand_type, axis)
        arrays = dict(zip(("data", "scales"), map(Layout.of_span, spans), strict=False))
    result = unchecked_quantized(format, **arrays)
    return result if axis == -1 else result.mT


def _weight_arrays(x: Layout, format: str) -> dict[str, Layout]:
    (*batch, rows, k), operand_type = x.shape, quantized_type(format)
    _, depth, height = SCALINGS[operand_type.scaling]
    blocks = ceil_div(rows, height), ceil_div(k, depth)
    shapes = {"data": (rows, operand_type.dtype.bytes_of(k)), "scales": blocks, "zeros": blocks, "global_scale": (1, 1)}
    return {name: Layout((*batch, *shapes[name]), dtype) for name, dtype in _array_types(format, x.dtype).items()}


@functools.cache
def _array_types(format: str, dtype: torch.dtype) -> dict[str, torch.dtype]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        sample = gemmsmith.quantize(torch.ones(1, _SAMPLE_DEPTH, dtype=dtype, device="cpu"), format)
    return {name: array.dtype for name in Quantized._arrays if (array := getattr(sample, name)) is not None}


def _compressed(x: Layout, *, axis: int = -1, metadata_layout: int = 1) -> Sparse:
    axis = normal_axis("x", x.shape, axis)
    *batch, rows, k = x.swapaxes(axis, -1).shape
    check_depth(k, METADATA_DEPTH, "a sparse operand")
    stored = (k // METADATA_DEPTH, rows) if metadata_layout else (rows, k // METADATA_DEPTH)
    metadata = Layout((*batch, *stored), torch.uint8).swapaxes(-2 if metadata_layout else -1, -1)
    result = Sparse._unchecked({"values": Layout((*batch, rows, k // 2), x.dtype), "metadata": metadata}, -1)
    return result if axis == -1 else result.mT


def _decoded(x: Any, dtype: torch.dtype) -> Layout:
    """K is the contiguous axis."""
    return replace(Layout(x.shape, dtype).swapaxes(x.axis, -1), strides=None).swapaxes(x.axis, -1)


ENCODINGS: dict[str, Any] = {
    "quantize": _quantized,
    "dequantize": lambda x: _decoded(x, torch.float32),
    "compress": _compressed,
    "decompress": lambda x: _decoded(x, x.values.dtype),
}
