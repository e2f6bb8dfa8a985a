"""Running an epilogue function once, on arrays that have only shapes, to learn what it computes.

    trace(swiglu, Product(batch=(), m=8192, n=28672), {})

The function builds a graph of `Traced` arrays. A `Reading` then asks its results for their elements, first taking the
product's columns singly, and then in each way of pairing them that the graph's shapes suggest.
"""

import inspect
import math
import numbers
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gemmsmith.api.epilogue.arrays import Index, Kind, Line, Shape, Traced, as_condition, at_line, elementwise
from gemmsmith.api.epilogue.quantizing import Quantizing
from gemmsmith.api.epilogue.reading import Placement, Reading
from gemmsmith.api.epilogue.reductions import CALL, Call, Pick, Product
from gemmsmith.api.epilogue.shaping import Mismatch, reshape
from gemmsmith.errors import Error, InvalidInput, Unsupported
from gemmsmith.problem import DType, Tensor
from gemmsmith.problem.dtypes import BOOL, F32, I64
from gemmsmith.problem.epilogue.columns import Columns
from gemmsmith.problem.epilogue.expression import ROUNDINGS, Expr, named
from gemmsmith.problem.epilogue.function import (
    MAX_ARGUMENTS,
    MAX_STEPS,
    NUMBER_NAMES,
    OUTPUT_NAMES,
    SCALE_NAMES,
    Function,
    Input,
    Output,
    Reduced,
    Steps,
    is_too_long,
)
from gemmsmith.problem.epilogue.program import Blocks

_PAIRS_ONLY = (
    "an epilogue takes all the columns, or pairs of them: halves, alternating columns, or the halves of each head, "
    "and in one way throughout; for other slices, slice b or the result"
)


class Parameter(NamedTuple):
    """An entry of `epilogue_args` that is passed at run time."""

    name: str  # Ours.
    shape: Shape | None  # None for a number.
    type_name: str  # NumPy's.


@dataclass(frozen=True)
class Result:
    name: str
    shape: Shape
    axes: str
    dtype: DType | None  # If the function chose one.
    placement: Placement
    format: str = ""
    scales: str = ""


@dataclass(frozen=True)
class Trace:
    function: Function  # Its tensors have their axes, but not yet their types.
    placements: tuple[tuple[str, Placement], ...]  # Of the inputs that it reads.
    results: tuple[Result, ...]
    is_tuple: bool
    sizes: tuple[tuple[str, float], ...]  # The numbers that follow from the shapes.
    picks: tuple[Pick, ...]


def trace(function: Callable[..., Any], product: Product, arguments: Mapping[str, Any]) -> Trace:
    """`arguments` are the function's keywords. Those that are no `Parameter` are passed as they are."""
    passed = [each for each in arguments.values() if isinstance(each, Parameter)]
    call = Call(product, numbers=sum(each.shape is None for each in passed))
    token = CALL.set(call)
    try:
        returned = _called(function, product, arguments)
    finally:
        CALL.reset(token)
    is_tuple = isinstance(returned, tuple | list) and not isinstance(returned, Quantizing)
    results = list(returned) if is_tuple else [returned]
    if not 0 < len(results) <= MAX_ARGUMENTS:
        raise InvalidInput(f"an epilogue returns from 1 to {MAX_ARGUMENTS} arrays, not {len(results)}")
    for result in results:
        if not isinstance(result, Traced | Quantizing):
            what = "a constant" if isinstance(result, numbers.Real) else f"a {type(result).__name__}"
            raise InvalidInput(
                f"the epilogue returns {what}; return an array that is made from acc, or a tuple of them"
            )
    try:
        return _first_reading(call, results, is_tuple)
    except RecursionError:
        raise _too_long() from None


def _too_long() -> Error:
    return Unsupported(f"the epilogue is too long to fuse, at most {MAX_STEPS} steps; apply part of it afterwards")


def _called(function: Callable[..., Any], product: Product, arguments: Mapping[str, Any]) -> Any:
    whole = Traced((*product.batch, product.m, product.n), "float", lambda index, r: r.sum(index), source="acc")
    acc = reshape(whole, product.shape)
    keywords = {label: _argument(label, value) for label, value in arguments.items()}
    try:
        return function(acc, **keywords)
    except Exception as error:
        lines = [line for frame in traceback.walk_tb(error.__traceback__) if (line := Line.of(*frame))]
        if isinstance(error, Error):
            raise at_line(lines[-1] if lines else None, str(error), type(error)) from None
        if not lines:
            wanted = f"it takes {inspect.signature(function)}, and epilogue_args has {list(arguments)}"
            raise InvalidInput(f"cannot call the epilogue ({error}); {wanted}") from error
        raise at_line(lines[-1], f"the epilogue raised {type(error).__name__}: {error}", InvalidInput) from error


def _argument(label: str, value: Any) -> Any:
    if not isinstance(value, Parameter):
        return value
    name, shape, type_name = value
    kind: Kind = "bool" if type_name == "bool" else "int" if "int" in type_name else "float"

    def element(index: Index, reading: Reading) -> Expr:
        number = named(name) if shape is None else reading.input(name, label, shape, index)
        return as_condition(number) if kind == "bool" else number

    return Traced(shape or (), kind, element, argument=name, stored_type=type_name)


def _first_reading(call: Call, results: Sequence[Traced | Quantizing], is_tuple: bool) -> Trace:
    product, mismatches = call.product, []
    spans = set[int]().union(*(_values(result).spans for result in results))
    pairings = Reading(product, 0, spans).pairings(product.n // 2) if product.n % 2 == 0 else []
    for pairs in (0, *pairings):
        try:
            return _read(Reading(product, pairs, spans), call, results, is_tuple)
        except Mismatch as mismatch:
            mismatches.append(mismatch)
    # An input or a constant is only reached once the product's own columns have been understood.
    best = max(mismatches, key=lambda each: (bool(each.text) and not each.text.startswith("a result"), bool(each.line)))
    raise at_line(best.line or _values(results[0]).line, best.text or _PAIRS_ONLY)


def _values(result: Traced | Quantizing) -> Traced:
    return result.values if isinstance(result, Quantizing) else result


def _read(reading: Reading, call: Call, results: Sequence[Traced | Quantizing], is_tuple: bool) -> Trace:
    steps, outputs, described = Steps(), list[Output](), list[Result]()
    for position, result in enumerate(results):
        values = _values(result)
        axes = values.source if values.source in ("m", "n") else "mn"
        name = "d" if axes == "mn" and all(each.name != "d" for each in outputs) else OUTPUT_NAMES[position]
        if values is result and values.cast in (BOOL, I64):
            remedy = "numpy.int8" if values.cast is BOOL else "numpy.int32"
            raise at_line(values.line, f"no kernel writes a result of {values.dtype}; use .astype({remedy})")
        columns, parts = _parts(reading, values, axes)
        placement = _placement(values.shape, axes, call.product)
        if isinstance(result, Quantizing):
            if placement.columns not in ((), (len(values.shape) - 1,)):
                raise at_line(values.line, "an epilogue quantizes whole rows; reshape this to the product's axes first")
            blocks = Blocks(result.block, SCALE_NAMES[position])
            outputs.append(Output(name, steps.add(parts), columns, blocks))
            described.append(Result(name, values.shape, axes, result.dtype, placement, result.format, blocks.scales))
        else:
            parts = tuple(_before_rounding(part, values.cast) for part in parts)
            outputs.append(Output(name, steps.add(parts), columns))
            described.append(Result(name, values.shape, axes, values.cast, placement))
    reduced = [
        Reduced(each.fold, "m" if each.kept == "m" else "n", steps.add(each.terms))
        for _, each in reading.reductions.values()
    ]
    if is_too_long(steps.nodes):
        raise _too_long()
    uses = dict(sorted(reading.uses.items()))
    tensors = {name: "m" * use.has_rows + "n" * bool(use.placement.columns) for name, use in uses.items()}
    tensors |= {name: each.axes for each in described for name in (each.name, each.scales) if name not in ("", "d")}
    function = Function(
        steps=steps.nodes,
        pairs=reading.pairs.pairs,
        inputs=tuple(Input(name, use.columns) for name, use in uses.items()),
        numbers=tuple(name for name in NUMBER_NAMES if ("input", name) in steps.nodes),
        reductions=tuple(reduced),
        outputs=tuple(outputs),
        tensors=tuple((name, Tensor(F32, axes)) for name, axes in tensors.items()),
    )
    placements = tuple((name, use.placement) for name, use in uses.items())
    picks = tuple(pick for pick in call.picks if pick.argument in uses)
    return Trace(function, placements, tuple(described), is_tuple, tuple(call.sizes.items()), picks)


def _before_rounding(value: Expr, stored: DType | None) -> Expr:
    """Leave out a last rounding to the type that is stored, since the store does that anyway."""
    return value.args[0] if stored and ROUNDINGS.get(value.op) is stored else value


def _parts(reading: Reading, result: Traced, axes: str) -> tuple[Columns, tuple[Expr, ...]]:
    product = reading.product
    numbers = elementwise(lambda value: value, [result], "float")
    placement = _placement(result.shape, axes, product)
    width = math.prod(result.shape[axis] for axis in placement.columns)
    leading = (*product.batch, product.m if "m" in axes else 1)
    found = tuple(1 if axis is None else result.shape[axis] for axis in placement.rows)
    if found != leading or (axes == "m" and width != 1):
        raise at_line(
            result.line,
            f"a result of shape {result.shape} does not line up with the product's, {product.shape}; an epilogue "
            "returns its rows and batches in their order, and each reduction as an array of its own",
        )
    matrix = reshape(numbers, (*leading, width))
    if axes == "m":
        return Columns(), (matrix.at((*product.rows, 0), reading),)
    return reading.parts(matrix, product.rows if "m" in axes else (*product.rows[:-1], 0))


def _placement(shape: Shape, axes: str, product: Product) -> Placement:
    """A result has the product's leading axes first, and then its columns. Axes of length 1 may come and go."""
    long = [axis for axis, size in enumerate(shape) if size != 1]
    leading = (*product.batch, product.m if "m" in axes else 1)
    rows = tuple(long.pop(0) if size != 1 and long else None for size in leading)
    return Placement(rows, tuple(long))
