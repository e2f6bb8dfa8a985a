"""The arrays of a call with `epilogue=`: their types, the results' memory, and how they line up with the product."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

from gemmsmith.api.arithmetic import result_type
from gemmsmith.api.arrays.spans import Span
from gemmsmith.api.epilogue.arguments import Fused, argument_of
from gemmsmith.api.epilogue.reading import Placement
from gemmsmith.api.epilogue.tracing import Result
from gemmsmith.api.options import ROLES, Arguments
from gemmsmith.api.quantization import scale_layout
from gemmsmith.arithmetic import ceil_div
from gemmsmith.errors import InvalidInput
from gemmsmith.problem import DType, dtype_named
from gemmsmith.problem.block_scales import SCALINGS
from gemmsmith.problem.dtypes import DTYPES, F32, U8, natural_accumulator
from gemmsmith.problem.operand_types import QUANTIZED
from gemmsmith.problem.piece_schemes import SCHEMES


@dataclass(frozen=True)
class Aligned:
    """An array with the product's axes: its batch axes, M, and one for all its columns."""

    span: Span
    axes: str


def fused_spans(arguments: Arguments, spans: dict[str, Span]) -> dict[str, Aligned]:
    """Add the results that are yet to be allocated to `spans`, and give all the function's arrays by argument."""
    fused: Fused = arguments["epilogue"]
    trace = fused.trace
    axes = {name: tensor.axes for name, tensor in fused.trace.function.tensors}
    if "out_dtype" in arguments and not any(each.axes == "mn" and not each.dtype for each in trace.results):
        raise InvalidInput("out_dtype is the type of the matrices that have no .astype, and the epilogue returns none")
    placements = dict(trace.placements)
    shapes = {each.name: each.shape for _, each in fused.parameters}
    for name in placements:
        if spans[name].shape != shapes[name]:
            raise InvalidInput(f"{fused.label(name)} has shape {spans[name].shape}, but the plan is for {shapes[name]}")
    for result in trace.results:
        name = argument_of(result)
        wanted = {name: _values(result, spans.get(name), arguments, spans)}
        if result.format:
            wanted[result.scales] = scales_span(result, spans["a"].place)
        for name, span in wanted.items():
            spans[name], placements[name] = _checked(fused.label(name), spans.get(name, span), span), result.placement
    return {
        name: Aligned(_aligned(fused.label(name), spans[name], placement), axes.get(ROLES[name], "mn"))
        for name, placement in placements.items()
    }


def _values(result: Result, given: Span | None, arguments: Arguments, spans: Mapping[str, Span]) -> Span:
    a, b, dtype = spans["a"], spans["b"], result.dtype
    if dtype is None and given and given.dtype.name not in DTYPES:
        raise InvalidInput(f"out holds {given.dtype}, which no kernel writes; use one of {', '.join(DTYPES)}")
    if dtype is None and result.axes == "mn":
        dtype = result_type(a.dtype, b.dtype, given.dtype if given else None, arguments)
        dtype = F32 if dtype.kind == "int" and not given and "out_dtype" not in arguments else dtype
    elif dtype is None:
        dtype = given.dtype if given else _reduced_type(a.dtype, arguments)
    shape = (*result.shape[:-1], dtype.bytes_of(result.shape[-1])) if dtype.is_sub_byte else result.shape
    return Span.dense(dtype, shape, a.place)


def _reduced_type(stored: DType, arguments: Arguments) -> DType:
    precision = arguments.get("precision")
    is_narrowed = stored.name == "f64" and precision is not None and str(precision).removeprefix("torch.") != "f64"
    is_narrowed &= str(precision) not in SCHEMES  # The problem's type refuses that.
    factor = dtype_named(precision[0] if isinstance(precision, list | tuple) else precision) if is_narrowed else stored
    total = natural_accumulator(factor)
    return F32 if total.kind == "int" else total


def scales_span(result: Result, place: str) -> Span:
    """Give the span of a quantised result's scales, which lie as `quantize` lays them out."""
    dtype, depth, _ = SCALINGS[QUANTIZED[result.format].scaling]
    shape = (*result.shape[:-1], ceil_div(result.shape[-1], depth))
    return scale_layout.span_of_view(shape, place) if dtype is F32 else Span.dense(dtype, shape, place)


def _checked(label: str, span: Span, wanted: Span) -> Span:
    span = replace(span, dtype=wanted.dtype) if span.dtype is U8 and wanted.dtype.name not in DTYPES else span
    if (span.dtype, span.shape) != (wanted.dtype, wanted.shape):
        raise InvalidInput(
            f"{label} is {span.dtype} of shape {span.shape}, "
            f"but the epilogue gives {wanted.dtype} of shape {wanted.shape}"
        )
    return span


def _aligned(label: str, span: Span, placement: Placement) -> Span:
    sizes, strides = span.shape, span.strides
    if span.size and any(
        strides[outer] != strides[inner] * sizes[inner] for outer, inner in pairwise(placement.columns)
    ):
        raise InvalidInput(f"the columns of {label} are not evenly spaced across its axes; pass a contiguous array")
    rows = [(1, 0) if axis is None else (sizes[axis], strides[axis]) for axis in placement.rows]
    width = math.prod(sizes[axis] for axis in placement.columns)
    shape, steps = zip(*rows, (width, strides[placement.columns[-1]] if placement.columns else 0), strict=True)
    return replace(span, shape=shape, strides=steps)
