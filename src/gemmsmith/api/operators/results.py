"""The arrays that a product gives, for sizes that may be symbolic.

Only lowering knows them for every kind of call, and it takes plain numbers. So it is run on the sizes that were
traced, and again with each symbol changed. A result's size that moves exactly with a symbol is that symbol. A symbol
that has any other effect, or that cannot change alone, is fixed by a guard, and the graph is compiled again for its
next value.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from gemmsmith.api.arrays.libraries import element_type
from gemmsmith.api.arrays.outlines import Outline
from gemmsmith.api.arrays.registry import LIBRARIES
from gemmsmith.api.arrays.spans import HOST, Span
from gemmsmith.api.einsum.lowering import lower_einsum
from gemmsmith.api.encoded import K_AXIS, Encoded, parts_of, turned_shape
from gemmsmith.api.epilogue.arguments import argument_of
from gemmsmith.api.epilogue.arguments import flattened as fused_arguments
from gemmsmith.api.epilogue.lowering import scales_span
from gemmsmith.api.epilogue.tracing import Result
from gemmsmith.api.lists import separate_calls
from gemmsmith.api.lowering import Lowered, lower
from gemmsmith.api.operands import Quantized
from gemmsmith.api.operators.checkpointing import Product
from gemmsmith.api.operators.encodings import unchecked_quantized
from gemmsmith.api.operators.layouts import Layout, torch_type
from gemmsmith.api.operators.trees import Tree, flattened, rebuilt
from gemmsmith.api.options import SCALES, Arguments, given
from gemmsmith.api.quantization.shuffling import Shuffled
from gemmsmith.errors import Error

_OPERANDS = {"grouped_matmul": ("a", "b", "offsets"), "einsum": ("subscripts", "a", "b"), "plan": ("plan", "a", "b")}
_STEPS = (1, 1024)
_UNKNOWN_SIZE = 4099  # For a size that depends on data.


class Outcome(NamedTuple):
    tree: Tree
    layouts: list[Layout]  # Of the new arrays.
    products: list[Product]


def product_results(call: Tree, leaves: Mapping[str, list[Any]]) -> Outcome:
    sizes = [size for layout in (*leaves["tensor"], *leaves["written"]) for size in layout.shape]
    symbols = {str(each): each for each in (*sizes, *leaves["number"]) if isinstance(each, torch.SymInt)}
    traced = {name: symbol.node.hint or _UNKNOWN_SIZE for name, symbol in symbols.items()}
    outcome = _concrete(call, leaves, traced)
    shapes = [list(layout.shape) for layout in outcome.layouts]
    while symbols:
        name, symbol = symbols.popitem()
        twins = [other for other in symbols if traced[other] == traced[name]]
        moving = _moving_with([name], call, leaves, traced, outcome)
        if (
            moving is None
            and twins
            and (moving := _moving_with([name, *twins], call, leaves, traced, outcome)) is not None
        ):
            for twin in twins:
                torch._check(symbols.pop(twin) == symbol)
        if moving is None:
            int(symbol)  # This adds the guard.
        for result, axis in moving or ():
            shapes[result][axis] = symbol
    layouts = [layout.resized(tuple(shape)) for layout, shape in zip(outcome.layouts, shapes, strict=True)]
    return outcome._replace(layouts=layouts)


def _moving_with(
    names: Sequence[str], call: Tree, leaves: Mapping[str, list[Any]], traced: dict[str, int], outcome: Outcome
) -> list[tuple[int, int]] | None:
    """Return the results' axes whose sizes are that of these symbols, if they have no other effect."""
    found, before = [], traced[names[0]]
    for step in _STEPS:
        try:
            changed = _concrete(call, leaves, traced | dict.fromkeys(names, before + step))
        except Error:
            return None
        if changed.tree != outcome.tree:
            return None
        moved = []
        for result, (old, new) in enumerate(zip(outcome.layouts, changed.layouts, strict=True)):
            if (old.dtype, old.ndim) != (new.dtype, new.ndim):
                return None
            for axis, sizes in enumerate(zip(old.shape, new.shape, strict=True)):
                if sizes == (before, before + step):
                    moved.append((result, axis))
                elif sizes[0] != sizes[1]:
                    return None
        found.append(moved)
    return found[0] if found[0] == found[1] else None


@dataclass(frozen=True)
class _Array(Outline):
    dtype: torch.dtype

    @staticmethod
    def of(shape: Sequence[int], dtype: torch.dtype) -> "_Array":
        return _Array(Span.dense(element_type("an array", dtype), tuple(shape), HOST), dtype)

    def swapaxes(self, first: int, second: int) -> "_Array":
        """Only the last two are ever exchanged."""
        span = self.span
        return replace(self, span=replace(span, shape=turned_shape(span.shape), strides=turned_shape(span.strides)))


LIBRARIES[_Array] = LIBRARIES[Outline]


def _concrete(call: Tree, leaves: Mapping[str, list[Any]], values: Mapping[str, int]) -> Outcome:
    def plain(number: Any) -> Any:
        if isinstance(number, torch.SymFloat):
            return float(number)
        return values[str(number)] if isinstance(number, torch.SymInt) else number

    layouts = {
        kind: [Layout(tuple(map(plain, each.shape)), each.dtype) for each in leaves[kind]]
        for kind in ("tensor", "written")
    }
    function, positional, options = rebuilt(
        call, {**layouts, "number": [*map(plain, leaves["number"])]}, is_checked=False
    )
    arguments = dict(zip(_OPERANDS.get(function, ("a", "b")), positional, strict=True)) | options
    if function == "plan":
        arguments = arguments.pop("plan")._completed(arguments)
    calls = separate_calls(given(arguments, ("a", "b"))) if function == "matmul_list" else [arguments]
    found = [_lowered(each) for each in calls]
    results = [result for result, _ in found]
    made: dict[str, list[Any]] = {"tensor": [], "number": []}
    tree = flattened(results if function == "matmul_list" else results[0], made, known=layouts["written"])
    problems = [lowered.problem for _, lowered in found]
    counts = [math.prod(axis.size for axis in lowered.batches.outer) for _, lowered in found]
    products = [
        Product(count * each.m * (1 if each.type.ragged_axis else each.batch), each.n, each.k)
        for count, each in zip(counts, problems, strict=True)
    ]
    return Outcome(tree, made["tensor"], products)


def _lowered(arguments: Arguments) -> tuple[Any, Lowered]:
    """Return the call's result, in layouts."""
    outlined = {name: _outlined(name, value, arguments) for name, value in arguments.items()}
    operands = [name for name in ("a", "b", "offsets", "subscripts", "sizes") if name in arguments]
    flat = given(fused_arguments(outlined | parts_of(outlined["a"], outlined["b"])), operands)
    lowered = lower_einsum(flat) if "subscripts" in flat else lower(flat)
    out = arguments.get("out")
    if "epilogue" not in flat:
        return out or _dense(lowered.spans["out"]), lowered
    trace = flat["epilogue"].trace
    outs = out if isinstance(out, tuple | list) else [out] * len(trace.results)
    results = [out or _fused_result(result, lowered.spans) for out, result in zip(outs, trace.results, strict=True)]
    return tuple(results) if trace.is_tuple else results[0], lowered


def _dense(span: Span) -> Layout:
    return Layout(span.shape, torch_type(span.dtype))


def _fused_result(result: Result, spans: Mapping[str, Span]) -> Layout | Quantized:
    values = _dense(spans[argument_of(result)])
    if not result.format:
        return values

    def strides_for(shape: Sequence[Any]) -> Any:
        return Layout.of_span(scales_span(replace(result, shape=(*shape[:-1], result.shape[-1])), HOST)).strides

    scales = replace(_dense(spans[result.scales]), strides_for=strides_for)
    return unchecked_quantized(result.format, data=values, scales=scales)


def _outlined(name: str, value: Any, arguments: Arguments) -> Any:
    """Return what lowering would be given, once lists and numbers had become arrays and weights had been decoded."""
    if name == "offsets" and value is not None:
        return _Array.of(value.shape if isinstance(value, Layout) else [len(value)], torch.int32)
    if name == "rows" and isinstance(value, list | tuple | range):
        return _Array.of([len(value)], torch.int32)
    if name in SCALES and isinstance(value, int | float):
        is_double = getattr(arguments["a"], "dtype", None) in (torch.float64, torch.complex128)
        return _Array.of((), torch.float64 if is_double else torch.float32)
    if isinstance(value, Shuffled):  # The order that `prepack` chose has no bearing on the results.
        return _as_arrays(value.data)
    if isinstance(value, Quantized) and value.order:
        value = value._unchecked({**{field: getattr(value, field) for field in value._fields}, "order": ""}, value.axis)
    if (
        name in K_AXIS
        and isinstance(value, Quantized)
        and (value.permutation is not None or value.axis != K_AXIS[name])
    ):
        return _Array.of(value.shape, getattr(arguments["b" if name == "a" else "a"], "dtype", torch.bfloat16))
    return _as_arrays(value)


def _as_arrays(value: Any) -> Any:
    if isinstance(value, Layout):
        return _Array.of(value.shape, value.dtype)
    if isinstance(value, Encoded):  # Packed values must be contiguous along K.
        turned = value if value.axis == -1 else value.mT
        turned = turned._unchecked({name: _as_arrays(getattr(turned, name)) for name in value._fields}, -1)
        return turned if value.axis == -1 else turned.mT
    if isinstance(value, dict):
        return {name: _as_arrays(item) for name, item in value.items()}
    return type(value)(map(_as_arrays, value)) if type(value) in (list, tuple) else value
