"""Recognising one linear layer: `F.linear`, `x @ w.T + b`, or the `addmm` between two views that GPT-2 uses."""

from typing import Any, NamedTuple

from torch.fx import Node

from gemmsmith.torch.fusion.nodes import argument, example, only_user, operation


class Affine(NamedTuple):
    """x @ weight.T + bias, or x @ weight + bias if it `is_transposed`."""

    x: Node
    weight: Node
    bias: Node | None
    is_transposed: bool
    nodes: list[Node]  # The last gives the result.

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    @property
    def shape(self) -> tuple[Any, Any]:
        """The numbers of output and input features."""
        rows, columns = example(self.weight).shape
        return (columns, rows) if self.is_transposed else (rows, columns)


def affine_at(node: Node) -> Affine | None:
    """Return the layer whose product is `node`."""
    name = operation(node)
    if name == "linear":
        x, weight, bias = (argument(node, *place) for place in enumerate(("input", "weight", "bias")))
        return _checked(x, weight, bias, False, [node])
    if node.kwargs:
        return None
    if name == "addmm" and len(node.args) == 3:
        bias, x, weight = node.args
        layer = _checked(x, weight, bias, True, [node])
        return layer and _with_views(layer)
    if name in ("matmul", "mm"):
        layer = _checked(node.args[0], node.args[1], None, True, [node])
        return layer and _with_bias(layer)
    return None


def _checked(x: Any, weight: Any, bias: Any, is_transposed: bool, nodes: list[Node]) -> Affine | None:
    if operation(weight) == "t" or (operation(weight) == "getattr" and weight.args[1] in ("T", "mT")):
        weight, is_transposed = weight.args[0], not is_transposed
    values = example(weight)
    if not isinstance(x, Node) or values is None or values.ndim != 2:
        return None
    layer = Affine(x, weight, bias, is_transposed, nodes)
    return layer if values.dtype.is_floating_point and (bias is None or _is_bias(bias, layer)) else None


def _is_bias(node: Any, layer: Affine) -> bool:
    values = example(node)
    return values is not None and values.ndim == 1 and bool(values.shape[0] == layer.shape[0])


def _with_bias(layer: Affine) -> Affine:
    """A sum can promote the product's type, as under autocast, so it is a bias only where the types are known."""
    total = only_user(layer.result)
    if total is None or operation(total) != "add" or total.kwargs or example(total) is None:
        return layer
    bias = total.args[total.args[0] is layer.result]
    if _is_bias(bias, layer) and example(total).dtype == example(layer.result).dtype:
        return layer._replace(bias=bias, nodes=[*layer.nodes, total])
    return layer


def _with_views(layer: Affine) -> Affine:
    """Take in the views that fold the leading axes of x into rows, and unfold them again."""
    folded, unfolded = layer.x, only_user(layer.result)
    if unfolded is None or not all(operation(each) in ("view", "reshape") for each in (folded, unfolded)):
        return layer
    x = folded.args[0]
    if len(folded.users) == 1 and _keep_rows(x, folded, unfolded, layer.shape[0]):
        return layer._replace(x=x, nodes=[folded, *layer.nodes, unfolded])
    return layer


def _keep_rows(x: Node, folded: Node, unfolded: Node, features: Any) -> bool:
    if example(x) is not None:
        before, during, after = (example(each) for each in (x, folded, unfolded))
        is_retyped = during.dtype != before.dtype or after.dtype != example(unfolded.args[0]).dtype
        return not is_retyped and bool(after.shape == (*before.shape[:-1], features))
    # With no shapes, only x.view(-1, x.size(-1)) and y.view(x.size()[:-1] + (features,)) are sure to.
    sizes = ("size", x)
    leading = ("getitem", sizes, slice(None, -1))
    return _spelt(folded.args[1:], (-1, (*sizes, -1))) and _spelt(unfolded.args[1:], (("add", leading, (features,)),))


def _spelt(actual: Any, expected: Any) -> bool:
    """In `expected`, a tuple that starts with a name stands for a node of that operation, with those arguments."""
    if not isinstance(expected, tuple):
        return bool(actual == expected)
    if isinstance(expected[0], str):
        return operation(actual) == expected[0] and not actual.kwargs and _spelt(actual.args, expected[1:])
    return isinstance(actual, tuple) and len(actual) == len(expected) and all(map(_spelt, actual, expected))
