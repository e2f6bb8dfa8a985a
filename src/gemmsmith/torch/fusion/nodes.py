"""What a node of an FX graph does, whichever way its author spelt it: `x * y`, `torch.mul(x, y)` or `x.mul(y)`."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

# But for relu these are analytic, so two formulas in them that agree at many points are one function.
ELEMENTWISE = frozenset({"add", "sub", "mul", "div", "neg", "pow", "exp", "tanh", "erf", "sigmoid", "silu", "gelu"})
_OTHERS = ("relu", "dropout", "linear", "addmm", "mm", "matmul", "chunk", "view", "reshape", "t", "size", "getitem")
_AROUND_A_LOSS = ("to", "float", "long", "contiguous", "flatten", "pad")
_IN_A_NORM = ("mean", "rsqrt", "square", "type_as")
_NAMES = (*ELEMENTWISE, *_OTHERS, *_AROUND_A_LOSS, *_IN_A_NORM)
_FUNCTIONS: dict[Any, str] = {
    **{getattr(home, name): name for name in _NAMES for home in (operator, torch, functional) if hasattr(home, name)},
    operator.truediv: "div",
    torch._C._nn.pad: "pad",
    getattr: "getattr",
}


def operation(node: Any) -> str | None:
    """Return its name, if it is one of the operations that patterns are made of."""
    if not isinstance(node, Node) or "out" in node.kwargs:
        return None
    if node.op == "call_method":
        return node.target if node.target in _NAMES else None
    return _FUNCTIONS.get(node.target) if node.op == "call_function" else None


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def is_in_place(node: Node) -> bool:
    position = {"relu": 1, "silu": 1, "dropout": 3}.get(operation(node) or "")
    return position is not None and bool(argument(node, position, "inplace"))


def is_pure(node: Node) -> bool:
    """Say whether it is known to write no tensor and to change no mode, so that a product may move past it."""
    return node.op in ("placeholder", "get_attr") or (operation(node) is not None and not is_in_place(node))


def example(node: Any) -> Any:
    """Return a tensor like the node's, or None. Dynamo knows every node's, and `swap` only those of parameters."""
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    return value if isinstance(value, Tensor) else None


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None
