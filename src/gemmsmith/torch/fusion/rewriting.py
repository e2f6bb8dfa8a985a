"""Putting a call of one of our layers in the place of each block that a caller wants."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from gemmsmith.torch.fusion.affine import Affine
from gemmsmith.torch.fusion.blocks import Block, blocks_in
from gemmsmith.torch.fusion.nodes import is_pure, operation


class Functions(NamedTuple):
    """What blocks become. Each has the arguments of our function of that name, and is None where there is none."""

    linear: Callable[..., Tensor]
    mlp: Callable[..., Tensor] | None = None
    gated_mlp: Callable[..., Tensor] | None = None


def rewrite(graph: Graph, functions: Functions, is_wanted: Callable[[Block], bool]) -> list[Block]:
    """Change `graph` in place, and return the blocks that were replaced."""
    taken: list[Block] = []
    used: set[Node] = set()
    for block in blocks_in(graph):
        if used.isdisjoint(block.nodes) and _has_function(block, functions) and is_wanted(block):
            taken.append(block)
            used.update(block.nodes)
    # From the end, so that a block's inputs are still the nodes that it was found with.
    for block in sorted(taken, key=lambda block: block.nodes[-1], reverse=True):
        result = block.nodes[-1]
        with graph.inserting_before(result):
            call = _call(graph, block, functions)
        call.meta = dict(result.meta)
        result.replace_all_uses_with(call)
        erase(graph, block.nodes)
    return taken


def _has_function(block: Block, functions: Functions) -> bool:
    if block.kind in ("gated", "packed"):
        return functions.gated_mlp is not None and all(layer.bias is None for layer in block.layers)
    return block.kind == "linear" or functions.mlp is not None


def _call(graph: Graph, block: Block, functions: Functions) -> Node:
    x = block.layers[0].x
    options: dict[str, Any] = {"activation": block.activation}
    options |= {} if block.residual is None else {"residual": block.residual}
    weights = [weight_of(graph, layer) for layer in block.layers]
    if block.kind == "packed":
        halves = graph.call_method("chunk", (weights[0], 2))
        weights[:1] = [graph.call_function(operator.getitem, (halves, index)) for index in range(2)]
    if block.kind in ("gated", "packed"):
        return graph.call_function(functions.gated_mlp, (x, *weights), options)
    parameters = [each for weight, layer in zip(weights, block.layers, strict=True) for each in (weight, layer.bias)]
    return graph.call_function(functions.mlp if block.kind == "mlp" else functions.linear, (x, *parameters), options)


def weight_of(graph: Graph, layer: Affine) -> Node:
    return graph.call_method("t", (layer.weight,)) if layer.is_transposed else layer.weight


def erase(graph: Graph, nodes: list[Node]) -> None:
    """Erase these, and the transposes and shapes that only they used."""
    left = set(nodes)
    while left:
        node = max(left)
        left.remove(node)
        inputs = node.all_input_nodes
        graph.erase_node(node)
        helpers = (each for each in inputs if operation(each) in ("t", "getattr", "size", "getitem", "add"))
        left.update(each for each in helpers if not each.users and is_pure(each))
