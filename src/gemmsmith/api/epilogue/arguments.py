"""Putting a call with `epilogue=` in the flat form that every other call has.

    {"epilogue": residual, "epilogue_args": {"h": h, "eps": 1e-6}, "out": (y, squares)}

becomes {"epilogue": Fused(...), "in0": h, "number0": 1e-6, "out": y, "out1": squares}. From there on the arrays and
numbers are keyed, checked and passed as `bias` and `alpha` are.
"""

import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from gemmsmith.api.arrays.registry import library_of
from gemmsmith.api.arrays.spans import HOST, Span
from gemmsmith.api.einsum.indices import Indexing
from gemmsmith.api.einsum.subscripts import parse
from gemmsmith.api.encoded import Encoded, stored_array
from gemmsmith.api.epilogue.identity import Changeable, identity_of
from gemmsmith.api.epilogue.reductions import Product
from gemmsmith.api.epilogue.tracing import Parameter, Result, Trace, trace
from gemmsmith.api.options import FUSED_OUTPUTS, Arguments, Options
from gemmsmith.api.rows import gathered_shapes, gathered_side, shape_of
from gemmsmith.api.shapes import Shapes
from gemmsmith.errors import InvalidInput, Unsupported, unknown
from gemmsmith.formulas import Formulas
from gemmsmith.formulas import Trace as SizeTrace
from gemmsmith.memo import Memo
from gemmsmith.problem.dtypes import F32
from gemmsmith.problem.epilogue.function import INPUT_NAMES, MAX_ARGUMENTS, NUMBER_NAMES, SECOND_HALF

# A function takes the place of these options.
_REPLACED = (
    "activation", "activation_args", "activation_index", "aux", "aux_out", "amax_out", "scale_d", "gate",
    "bias_gradient_out", "bias_gradient_of", "stochastic_rounding", "seed",
)  # fmt: skip
_FLAT_NAMES = frozenset((*INPUT_NAMES, *NUMBER_NAMES, *FUSED_OUTPUTS))  # Only `flattened` may supply these.


@dataclass(frozen=True)
class Fused:
    """A function as it was traced for one call's shapes."""

    trace: Trace
    product: Product
    parameters: tuple[tuple[str, Parameter], ...]  # By the user's names.
    # They give the same function for other batches and rows, from `product.rows_and_batches`.
    formulas: Formulas[None] | None = field(default=None, compare=False)

    @cached_property
    def _hash(self) -> int:
        return hash((len(self.trace.function.steps), self.product))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def names(self) -> dict[str, str]:
        """Our name for each of the user's that the function reads."""
        used = {*(each.name for each in self.trace.function.inputs), *self.trace.function.numbers}
        return {label: parameter.name for label, parameter in self.parameters if parameter.name in used}

    def with_result_types(self, spans: Mapping[str, Span]) -> "Fused":
        """Return it as if the function had converted each result to the type of its span."""
        results = tuple(replace(result, dtype=spans[argument_of(result)].dtype) for result in self.trace.results)
        return replace(self, trace=replace(self.trace, results=results), formulas=None)

    def label(self, name: str) -> str:
        """Return what the user calls one of the flat arguments."""
        labels = {ours: f"epilogue_args[{label!r}]" for label, ours in self.names.items()}
        for position, result in enumerate(self.trace.results):
            where = f"out[{position}]" if self.trace.is_tuple else "out"
            labels |= {argument_of(result): where, result.scales: f"{where}.scales"}
        return labels.get(name, name)


_TRACED = Memo[Hashable, Fused](1024)
_FORMULAS = Memo[Hashable, Formulas[None]](1024)
PATHS_PER_FUNCTION = 8


def argument_of(result: Result) -> str:
    return "out" if result.name == "d" else result.name


def flattened(arguments: Arguments) -> Arguments:
    """Put a call in the flat form, tracing its function. A plan's is traced already, and gets only what changes."""
    flat = dict(arguments)
    function, passed = flat.pop("epilogue", None), flat.pop("epilogue_args", None)
    if function is None:
        if passed is not None:
            raise InvalidInput("epilogue_args are the keywords of the function in epilogue=; pass one, or drop them")
        return flat
    if not isinstance(passed, Mapping | None):
        raise InvalidInput(f"epilogue_args must be a dict of the function's keywords, not a {type(passed).__name__}")
    passed = {label: _as_builtin(value) for label, value in (passed or {}).items()}
    if isinstance(fused := function, Fused):
        _check_changes(fused, passed)
        if not isinstance(flat.get("out"), tuple | list | Encoded):
            return {**flat, "epilogue": fused, **{fused.names[k]: v for k, v in passed.items() if k in fused.names}}
    else:
        fused = _traced(function, passed, flat)
        flat.update(size for size in fused.trace.sizes if size[0] in fused.trace.function.numbers)
    flat["epilogue"] = fused
    flat.update((name, passed[label]) for label, name in fused.names.items() if label in passed)
    if (out := flat.pop("out", None)) is not None:
        flat.update(_outputs(fused, out))
    return flat


def _as_builtin(value: Any) -> Any:
    """Convert a NumPy scalar to Python's, since one of bf16 or fp8 is no `numbers.Real`."""
    return value.item() if isinstance(value, np.generic) else value


def _check_changes(fused: Fused, passed: Mapping[str, Any]) -> None:
    known = dict(fused.parameters)
    for label, value in passed.items():
        if label not in known or _is_static(value) or (known[label].shape is None) != isinstance(value, numbers.Real):
            raise InvalidInput(
                f"a plan's call may replace the arrays and numbers of epilogue_args; for {label!r}, make another plan"
            )


def _outputs(fused: Fused, out: Any) -> Iterator[tuple[str, Any]]:
    results = fused.trace.results
    given = out if isinstance(out, tuple | list) else (out,)
    if len(given) != len(results):
        raise InvalidInput(
            f"the epilogue returns {len(results)} arrays, but out has {len(given)}; "
            "pass a tuple with an array, or None, for each"
        )
    for result, array in zip(results, given, strict=True):
        if array is not None and not result.format:
            yield argument_of(result), array
        elif array is not None:
            if (getattr(array, "format", None), getattr(array, "axis", None)) != (result.format, -1):
                label = fused.label(argument_of(result))
                raise InvalidInput(f"{label} must be a gemmsmith.Quantized of {result.format}, along its last axis")
            yield from ((argument_of(result), array.data), (result.scales, array.scales))


def _is_static(value: Any) -> bool:
    """Say whether this keyword steers the function while it is traced, and so is part of the kernel."""
    return value is None or isinstance(value, bool | str) or (callable(value) and not hasattr(value, "shape"))


def _keywords(passed: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each array and number by the `Parameter` that stands for it."""
    keywords = {}
    number_names, input_names = iter(NUMBER_NAMES), iter(INPUT_NAMES)
    for label, value in passed.items():
        if _is_static(value):
            keywords[label] = value
            continue
        is_number = isinstance(value, numbers.Real)
        if not (name := next(number_names if is_number else input_names, None)):
            raise Unsupported(f"an epilogue takes up to {MAX_ARGUMENTS} arrays, and as many numbers")
        if is_number:
            keywords[label] = Parameter(name, None, "int64" if isinstance(value, numbers.Integral) else "float64")
        else:
            library_of(f"epilogue_args[{label!r}]", value)
            keywords[label] = Parameter(name, tuple(value.shape), str(value.dtype).removeprefix("torch."))
    return keywords


def _traced(function: Callable[..., Any], passed: Mapping[str, Any], arguments: Arguments) -> Fused:
    if not callable(function):
        raise InvalidInput(
            f"epilogue must be a function, not {function!r:.40}; for a name such as 'gelu', use activation"
        )
    for name in _FLAT_NAMES.intersection(arguments):
        raise unknown("argument", name, Options.__annotations__)
    for name in arguments.keys() & _REPLACED:
        if arguments[name] is not None and arguments[name] is not False:
            raise InvalidInput(f"epilogue takes the place of {name}; write that step in the function")
    keywords = _keywords(passed)
    if not (key := _trace_key(function, keywords, arguments)):
        return _fused(function, _product(arguments), keywords)
    if not (fused := _TRACED.get(key)):
        fused = _TRACED[key] = _for_any_rows(function, key[0], _product(arguments), keywords)
    return fused


def _trace_key(function: Callable[..., Any], keywords: Mapping[str, Any], arguments: Arguments) -> tuple[Any, ...]:
    """List all that a trace depends on, the function's identity first. It is empty if the trace cannot be kept."""
    subscripts = str(arguments.get("subscripts"))
    if arguments.get("sizes") is not None or "(" in subscripts:  # The operands' shapes do not settle the product's.
        return ()
    shapes = (getattr(arguments.get(name), "shape", None) for name in ("a", "b", SECOND_HALF))
    offsets = arguments.get("offsets")
    groups = offsets is not None and (len(offsets) if isinstance(offsets, list | tuple) else np.shape(offsets))
    rows = shape_of(arguments.get("rows")), str(arguments.get("rows_of"))
    try:
        return identity_of(function), subscripts, groups, rows, *shapes, *_identities(keywords)
    except Changeable:
        return ()


def _identities(keywords: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((label, each if type(each) is Parameter else identity_of(each)) for label, each in keywords.items())


def _fused(function: Callable[..., Any], product: Product, keywords: Mapping[str, Any]) -> Fused:
    parameters = tuple((label, each) for label, each in keywords.items() if isinstance(each, Parameter))
    return Fused(trace(function, product, keywords), product, parameters)


def _for_any_rows(function: Callable[..., Any], identity: Any, product: Product, keywords: Mapping[str, Any]) -> Fused:
    """Trace the function with the batches and rows left open, so that a formula serves any others."""
    sizes = product.rows_and_batches

    def with_sizes(replacements: Sequence[Any]) -> dict[str, Any]:
        """An input's axis that is as long as one of the product's leading axes is taken to vary with it."""
        other = {size: new for size, new in zip(sizes, replacements, strict=True) if size != 1}
        return {
            label: each._replace(shape=tuple([other.get(size, size) for size in each.shape]))
            if type(each) is Parameter and each.shape
            else each
            for label, each in keywords.items()
        }

    marked = with_sizes(range(-len(sizes), 0))  # Negative sizes stand for the axes that vary.
    key = (identity, len(sizes), product.n, product.dropped, *_identities(marked))
    if not (formulas := _FORMULAS.get(key)):
        formulas = _FORMULAS[key] = Formulas(PATHS_PER_FUNCTION)
    if not (found := formulas.apply(sizes)):
        plain = _fused(function, product, keywords)

        def run(open: SizeTrace) -> tuple[Fused, None]:
            resized = replace(product, batch=tuple(open.sizes[:-1]), m=open.sizes[-1])
            return replace(_fused(function, resized, with_sizes(open.sizes)), formulas=formulas), None

        formulas.learn(sizes, plain, run)
        if not (found := formulas.apply(sizes)):
            return plain
    fused: Fused = found[0]
    return fused


def _product(arguments: Arguments) -> Product:
    for side in "ab":
        library_of(side, stored_array(arguments[side]))
    if "subscripts" in arguments:
        spans = {side: Span.dense(F32, tuple(arguments[side].shape), HOST) for side in "ab"}  # Only shapes count.
        shape = Indexing(parse(arguments["subscripts"]), spans, arguments["sizes"]).result_shape
        m, n = (1, 1, *shape)[-2:]
        return Product(shape[:-2], m, n, "mn"[: max(2 - len(shape), 0)])
    a, b = tuple(arguments["a"].shape), tuple(arguments["b"].shape)
    if SECOND_HALF in arguments:
        b = (*b[:-1], 2 * b[-1])
    if gathered := gathered_side(arguments):
        a, b = gathered_shapes(a, b, gathered, shape_of(arguments["rows"]))
    if (offsets := arguments.get("offsets")) is None:
        shapes = Shapes.of_matmul(a, b)
    else:
        shapes = Shapes.of_groups(a, b, tuple(np.shape(offsets)))
    return Product(() if shapes.ragged == "m" else shapes.batch, shapes.m, shapes.n, shapes.dropped)
