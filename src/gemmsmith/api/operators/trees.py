"""Taking a call apart into the tensors and numbers that an operator can take, and text that holds the rest.

    matmul(x, w, bias=b, alpha=0.5, activation="gelu")

has the tensors [x, w, b], the numbers [0.5], and the tree

    ("tuple", ("tuple", ("tensor", 0), ("tensor", 1)),
              ("dict", ("bias", ("tensor", 2)), ("alpha", ("number", 0)), ("activation", ("value", "gelu"))))

Dynamo traces `flattened` and `rebuilt`, so they keep to simple Python.
"""

import ast
import functools
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith.api.encoded import Encoded
from gemmsmith.api.operands import Quantized, Sparse
from gemmsmith.api.operators.layouts import Layout
from gemmsmith.api.quantization.shuffling import Shuffled
from gemmsmith.errors import InvalidInput

Tree = tuple[Any, ...]
WRAPPERS: dict[str, Any] = {"Quantized": Quantized, "Sparse": Sparse, "Shuffled": Shuffled}
_objects: dict[str, Any] = {}  # What text cannot hold, such as a function. A graph may be run at any later time.
_names: dict[int, str] = {}


def flattened(value: Any, leaves: Mapping[str, list[Any]], kind: str = "tensor", known: Sequence[Any] = ()) -> Tree:
    """Tensors are added to `leaves[kind]`, unless they are among the `known` written ones, and numbers likewise."""
    if isinstance(value, (Tensor, Layout)):
        for position, written in enumerate(known):
            if value is written:
                return "written", position
        leaves[kind].append(value)
        return kind, len(leaves[kind]) - 1
    if isinstance(value, (int, float, complex, torch.SymInt, torch.SymFloat)) and not isinstance(value, bool):
        leaves["number"].append(value)
        return "number", len(leaves["number"]) - 1
    if isinstance(value, (list, tuple)):
        return "list" if isinstance(value, list) else "tuple", *[flattened(item, leaves, kind, known) for item in value]
    if isinstance(value, dict):
        return "dict", *[(name, flattened(item, leaves, kind, known)) for name, item in value.items()]
    if isinstance(value, Encoded):
        fields = [(name, flattened(getattr(value, name), leaves, kind, known)) for name in value._fields]
        wrapper = next(name for name, each in WRAPPERS.items() if isinstance(value, each))
        return wrapper, ("axis", ("value", value.axis)), *fields
    return "value", value


def rebuilt(tree: Tree, leaves: Mapping[str, Sequence[Any]], *, is_checked: bool = True) -> Any:
    """Return the inverse of `flattened`. Only wrappers of real arrays can be checked."""
    kind, *parts = tree
    if kind in leaves:
        return leaves[kind][parts[0]]
    if kind == "value":
        return parts[0]
    if kind in ("list", "tuple"):
        items = [rebuilt(part, leaves, is_checked=is_checked) for part in parts]
        return items if kind == "list" else tuple(items)
    fields = {name: rebuilt(part, leaves, is_checked=is_checked) for name, part in parts}
    if kind == "dict":
        return fields
    axis = fields.pop("axis")
    return WRAPPERS[kind](**fields, axis=axis) if is_checked else WRAPPERS[kind]._unchecked(fields, axis)


def as_text(tree: Tree) -> str:
    return repr(_mapped(tree, _stored))


@functools.lru_cache(maxsize=4096)
def from_text(text: str) -> Tree:
    return _mapped(ast.literal_eval(text), _loaded)


def _mapped(tree: Tree, function: Any) -> Tree:
    kind, *parts = tree
    if kind in ("value", "dtype", "object"):
        return function(kind, parts[0])  # type: ignore[no-any-return]
    if kind in ("list", "tuple"):
        return kind, *(_mapped(part, function) for part in parts)
    if kind in ("dict", *WRAPPERS):
        return kind, *((name, _mapped(part, function)) for name, part in parts)
    return tree


def _stored(kind: str, value: Any) -> Tree:
    if value is None or type(value) in (bool, int, str):
        return kind, value
    if isinstance(value, torch.dtype):
        return "dtype", str(value).removeprefix("torch.")
    if id(value) not in _names:
        # The name is new in each process, so that the compiler's caches never mistake one function for another.
        _names[id(value)] = name = f"{getattr(value, '__name__', type(value).__name__)} {uuid.uuid4().hex}"
        _objects[name] = value
    return "object", _names[id(value)]


def _loaded(kind: str, value: Any) -> Tree:
    if kind == "object" and value not in _objects:
        raise InvalidInput(f"this graph was traced in another process, which held {value.split()[0]}; trace it again")
    return "value", _objects[value] if kind == "object" else getattr(torch, value) if kind == "dtype" else value
