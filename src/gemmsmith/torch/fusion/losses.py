"""Recognising a linear layer whose result goes into `F.cross_entropy`, in a graph whose shapes are known.

    z = head(x)     z = cap * tanh(z / cap)     loss = cross_entropy(z.float().view(-1, classes), target)

Between the two may stand casts, positive factors, one tanh, and views that keep the last axis. The graph may return
the logits too, as the models of transformers do. Nothing else may use them.
"""

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from gemmsmith.torch.cross_entropy import REDUCTIONS
from gemmsmith.torch.fusion.affine import Affine, affine_at
from gemmsmith.torch.fusion.blocks import can_move
from gemmsmith.torch.fusion.nodes import argument, example, operation

_ARITHMETIC = ("mul", "div", "tanh")
_REARRANGING = ("view", "reshape", "flatten", "contiguous", "to", "float")
_PARAMETERS = {
    "input": None,
    "target": None,
    "weight": None,
    "size_average": None,
    "ignore_index": -100,
    "reduce": None,
    "reduction": "mean",
    "label_smoothing": 0.0,
}


class Loss(NamedTuple):
    head: Affine
    target: Node
    factor: float  # It multiplies the head's result, before any cap.
    options: dict[str, Any]  # Keywords of `linear_cross_entropy`.
    logits: Node | None  # The step that the graph returns.
    nodes: list[Node]  # The last gives the loss.


def losses_in(graph: Graph) -> list[Loss]:
    """List them from the last, so that each one's inputs are still in the graph when it is replaced."""
    heads = {layer.result: layer for node in graph.nodes if (layer := affine_at(node))}
    found = (_loss_at(node, heads) for node in reversed(graph.nodes) if node.target is functional.cross_entropy)
    return [loss for loss in found if loss and can_move(loss.nodes)]


def _loss_at(node: Node, heads: dict[Node, Affine]) -> Loss | None:
    given = {name: argument(node, at, name, default) for at, (name, default) in enumerate(_PARAMETERS.items())}
    options = {name: given.pop(name) for name in ("ignore_index", "reduction", "label_smoothing")}
    steps, target = [given.pop("input")], given.pop("target")
    is_usual = all(value is None for value in given.values()) and not any(isinstance(x, Node) for x in options.values())
    is_usual &= options["reduction"] in REDUCTIONS
    if not is_usual or example(steps[0]).ndim != 2 or example(target).dtype != torch.int64:
        return None
    while steps[0] not in heads:
        if (before := _step_before(steps[0])) is None:
            return None
        steps.insert(0, before)
    head, nodes = heads[steps[0]], [*steps, node]
    used = [step for step, following in zip(steps, nodes[1:], strict=True) if step.users.keys() != {following}]
    form = _factor_and_cap(steps[1:])
    if form is None or len(used) > 1 or (used and not _is_only_returned(used[0], steps)):
        return None
    return Loss(
        head, target, form[0], options | {"soft_cap": form[1]}, used[0] if used else None, head.nodes + nodes[1:]
    )


def _step_before(node: Node) -> Node | None:
    """Return the logits that `node` is made from, if it keeps their rows and loses none of their precision."""
    tensors = [each for each in node.all_input_nodes if example(each) is not None]
    if operation(node) not in (*_ARITHMETIC, *_REARRANGING) or len(tensors) != 1:
        return None
    before, after = example(tensors[0]), example(node)
    is_cast = operation(node) in ("to", "float") and after.dtype == torch.promote_types(before.dtype, torch.float32)
    is_alike = after.device == before.device and (after.dtype == before.dtype or is_cast)
    return tensors[0] if is_alike and before.ndim and after.ndim and after.shape[-1] == before.shape[-1] else None


def _factor_and_cap(steps: list[Node]) -> tuple[float, float | None] | None:
    """Say with which numbers the steps are cap * tanh(factor * z / cap), or factor * z, if they are either."""
    scales = [1.0]  # Before the tanh, and after it.
    for step in steps:
        name = operation(step)
        if name == "tanh":
            scales.append(1.0)
        elif name in _ARITHMETIC:
            if step.kwargs:
                return None
            number = step.args[0] if name == "mul" and isinstance(step.args[1], Node) else step.args[1]
            if not isinstance(number, int | float) or not 0 < number < math.inf:
                return None
            scales[-1] *= number if name == "mul" else 1 / number
    return (math.prod(scales), scales[1] if scales[1:] else None) if len(scales) <= 2 else None


def _is_only_returned(logits: Node, steps: list[Node]) -> bool:
    """Say whether its one other user is the graph's output, and it has the loss's values in the head's shape."""
    is_final = not any(operation(step) in _ARITHMETIC for step in steps[steps.index(logits) + 1 :])
    is_returned = len(logits.users) == 2 and any(user.op == "output" for user in logits.users)
    return is_final and is_returned and bool(example(logits).shape == example(steps[0]).shape)
