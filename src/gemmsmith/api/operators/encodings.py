"""The arrays that the quantisers give, for sizes that may be symbolic."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from gemmsmith.api.arrays.libraries import element_type
from gemmsmith.api.arrays.spans import HOST, Span
from gemmsmith.api.operands import Quantized, Sparse, quantized_type
from gemmsmith.api.operands.checks import check_depth, normal_axis
from gemmsmith.api.operators.layouts import Layout
from gemmsmith.api.quantization.on_device import result_spans
from gemmsmith.problem.encoding import METADATA_DEPTH


def encoding_results(function: str, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    return ENCODINGS[function](*arguments, **options)


def unchecked_quantized(format: str, **arrays: Layout) -> Quantized:
    return Quantized._unchecked({**dict.fromkeys(Quantized._fields), **arrays, "format": format, "order": ""}, -1)


def _quantized(x: Layout, format: str, *, axis: Any = -1) -> Any:
    if isinstance(axis, tuple | list):
        return tuple(_quantized(x, format, axis=each) for each in axis)
    operand_type, axis = quantized_type(format), normal_axis("x", x.shape, axis)
    spans = result_spans(Span.dense(element_type("x", x.dtype), x.shape, HOST), operand_type, axis)
    result = unchecked_quantized(format, **{name: Layout.of_span(span) for name, span in spans.items()})
    return result if axis == -1 else result.mT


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
