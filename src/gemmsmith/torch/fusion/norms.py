"""Recognising an RMS norm that its author spelt out.

    x * rsqrt(mean(x ** 2, -1, keepdim=True) + eps) * weight        or, as in Gemma, ... * (1 + weight)

The factors may come in any order. Casts to float32 and back may stand anywhere, if the result has the type of x.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from gemmsmith.torch.fusion.nodes import argument, example, is_pure, operation


class Norm(NamedTuple):
    weight: str  # Its path in the module.
    eps: float
    adds_one: bool


def norm_in(graph: Graph) -> Norm | None:
    """Return the norm that the whole graph is, where x and the weight have one type."""
    *nodes, output = graph.nodes
    inputs, result = [node for node in nodes if node.op == "placeholder"], output.args[0]
    if len(inputs) != 1 or not all(map(is_pure, nodes)) or not isinstance(result, Node) or _is_wide(result):
        return None
    x, factors = inputs[0], _factors(result)
    roots = [each for each in factors if operation(each) == "rsqrt"]
    gains = [each for each in factors if each is not x and each not in roots]
    if len(factors) != 3 or len(roots) != 1 or len(gains) != 1:
        return None
    mean, eps = _without_constant(argument(roots[0], 0, "input"))
    weight, added = _without_constant(gains[0])
    is_vector = isinstance(weight, Node) and weight.op == "get_attr" and example(weight).ndim == 1
    return Norm(weight.target, eps, added == 1) if is_vector and added in (0, 1) and _is_mean_square(mean, x) else None


def _cast_type(node: Any) -> str | None:
    """Return "wide" for a cast to float32, and "own" for one to the type of x."""
    name = operation(node)
    if name not in ("float", "to", "type_as") or len(node.args) + len(node.kwargs) != 1 + (name != "float"):
        return None
    like = argument(node, 1, "other" if name == "type_as" else "dtype")
    if name == "float" or like is torch.float32:
        return "wide"
    if operation(like) == "getattr" and like.args[1] == "dtype":
        like = like.args[0]
    return "own" if isinstance(like, Node) and like.op == "placeholder" else None


def _is_wide(node: Node) -> bool:
    return cast == "wide" if (cast := _cast_type(node)) else any(map(_is_wide, node.all_input_nodes))


def _uncast(node: Any) -> Any:
    return _uncast(node.args[0]) if _cast_type(node) else node


def _factors(node: Any) -> list[Any]:
    node = _uncast(node)
    if operation(node) == "mul" and not node.kwargs:
        return [factor for each in node.args for factor in _factors(each)]
    if operation(node) == "square" or (operation(node) == "pow" and node.args[1:] == (2,)):
        return _factors(argument(node, 0, "input")) * 2
    return [node]


def _without_constant(node: Any) -> tuple[Any, float]:
    """Return the value to which a number is added, and that number."""
    node = _uncast(node)
    if operation(node) == "add" and len(node.args) == 2 and not node.kwargs:
        for value, number in (node.args, node.args[::-1]):
            if isinstance(number, int | float):
                return _uncast(value), float(number)
    return node, 0.0


def _is_mean_square(node: Any, x: Node) -> bool:
    if operation(node) != "mean" or len(node.args) + len(node.kwargs) != 3:
        return False
    is_by_row = (argument(node, 1, "dim"), argument(node, 2, "keepdim")) == (-1, True)
    return is_by_row and _factors(argument(node, 0, "input")) == [x, x]
