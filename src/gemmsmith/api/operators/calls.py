"""The public products and quantisers as operators.

    gemmsmith::product       a product that makes its results
    gemmsmith::product_out   one that writes arrays that it is given, such as `out` or `amax_out`
    gemmsmith::results       the empty arrays for its other results, since an operator may not do both
    gemmsmith::encoding      `quantize`, `dequantize`, `compress` and `decompress`

Each takes a call as `trees` took it apart, and makes that very call when it runs.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import _C, Tensor
from torch._ops import _len_torch_dispatch_stack_pre_dispatch
from torch.utils._pytree import tree_leaves

import gemmsmith
from gemmsmith.api.encoded import stored_array
from gemmsmith.api.operators import outside_the_graph
from gemmsmith.api.operators.checkpointing import Product
from gemmsmith.api.operators.compile_time import while_compiling
from gemmsmith.api.operators.definition import define, has_tangent
from gemmsmith.api.operators.encodings import ENCODINGS, encoding_results
from gemmsmith.api.operators.layouts import Layout
from gemmsmith.api.operators.quantizing import repeated
from gemmsmith.api.operators.results import Outcome, product_results
from gemmsmith.api.operators.trees import Tree, as_text, flattened, from_text, rebuilt
from gemmsmith.api.options import OUTPUTS

Leaves = dict[str, list[Any]]
Layouts = Sequence[Layout]


def needs_operator(arguments: Sequence[Any]) -> bool:
    """Say whether the operator is needed, for a call that Python is running while some mode is on."""
    tensors = [array for each in tree_leaves(arguments) if isinstance(array := stored_array(each), Tensor)]
    is_traced = _C._len_torch_dispatch_stack() or _len_torch_dispatch_stack_pre_dispatch() or _C._is_tracing()
    return bool(tensors) and bool(is_traced or has_tangent(tensors))


def dispatched(function: str, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
    leaves: Leaves = {"tensor": [], "written": [], "number": []}
    named = [
        (name, flattened(each, leaves, "written" if name in OUTPUTS else "tensor")) for name, each in options.items()
    ]
    call = "tuple", ("value", function), flattened(arguments, leaves), ("dict", *named)
    tensors, written, numbers = leaves["tensor"], leaves["written"], leaves["number"]
    if not tensors:  # They are NumPy's arrays.
        return outside_the_graph(_called, function, arguments, options)
    if function in ENCODINGS:  # Rounding has no gradient.
        tensors = [tensor.detach() for tensor in tensors]
    text, tree, count = while_compiling(_described, call, tensors, written, numbers)
    if not written:
        operator = _encoding if function in ENCODINGS else _product
        return rebuilt(tree, {"tensor": operator(text, tensors, numbers)}, is_checked=False)
    if count:
        out = rebuilt(tree, {"tensor": _results(text, tensors, numbers, written), "written": written}, is_checked=False)
        return dispatched(function, arguments, {**options, "out": out})
    _product_out(text, tensors, numbers, written)
    return options["out"]


def _called(function: str, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    return (
        arguments[0](*arguments[1:], **options)
        if function == "plan"
        else getattr(gemmsmith, function)(*arguments, **options)
    )


def _described(call: Tree, tensors: list[Tensor], written: list[Tensor], numbers: list[Any]) -> tuple[str, Tree, int]:
    """Return the call as text, the tree of its results, and how many of those are new."""
    text = as_text(call)
    tree, layouts, _ = _outcome(text, tensors, numbers, written)
    return text, tree, len(layouts)


def _outcome(text: str, tensors: Sequence[Tensor], numbers: Sequence[Any], written: Sequence[Tensor] = ()) -> Outcome:
    given = text, (*map(Layout.of, tensors),), (*numbers,), (*map(Layout.of, written),)
    sizes = [size for tensor in (*tensors, *written) for size in tensor.shape]
    is_symbolic = any(isinstance(each, torch.SymInt | torch.SymFloat) for each in (*sizes, *numbers))
    return _worked_out.__wrapped__(*given) if is_symbolic else _worked_out(*given, (*map(type, numbers),))


@functools.lru_cache(maxsize=4096)
def _worked_out(
    text: str, tensors: Layouts, numbers: Sequence[Any], written: Layouts, number_types: Any = ()
) -> Outcome:
    """`number_types` only tells 1 from 1.0 in the cache."""
    call = from_text(text)
    leaves: Leaves = {"tensor": list(tensors), "written": list(written), "number": list(numbers)}
    if call[1][1] not in ENCODINGS:
        return product_results(call, leaves)
    found: Leaves = {"tensor": [], "number": []}
    tree = flattened(encoding_results(*rebuilt(call, leaves, is_checked=False)), found)
    return Outcome(tree, found["tensor"], [])


def _empty_results(text: str, tensors: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    return [layout.empty(tensors[0]) for layout in _outcome(text, tensors, *rest).layouts]


def _run(text: str, tensors: Sequence[Tensor], numbers: Sequence[Any], written: Sequence[Tensor] = ()) -> list[Tensor]:
    found: Leaves = {"tensor": [], "number": []}
    flattened(_called(*rebuilt(from_text(text), {"tensor": tensors, "written": written, "number": numbers})), found)
    return found["tensor"]


def _run_in_place(*arguments: Any) -> None:
    _run(*arguments)


def _run_encoding(text: str, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
    """The compiler relies on the strides that it was told, which are not those of every encoder."""
    if results := repeated(text, tensors, numbers):
        return results
    layouts = _outcome(text, tensors, numbers).layouts
    return [layout.holding(result) for layout, result in zip(layouts, _run(text, tensors, numbers), strict=True)]


def _products(*arguments: Any) -> list[Product]:
    return _outcome(*arguments).products


_CALL = "str call, Tensor[] tensors, Scalar[] numbers"
_product = define(f"product({_CALL}) -> Tensor[]", _run, shapes=_empty_results, products=_products)
_product_out = define(
    f"product_out({_CALL}, Tensor(a!)[] written) -> ()", _run_in_place, shapes=lambda *_: None, products=_products
)
_results = define(f"results({_CALL}, Tensor[] written) -> Tensor[]", _empty_results, shapes=_empty_results)
_encoding = define(f"encoding({_CALL}) -> Tensor[]", _run_encoding, shapes=_empty_results)
