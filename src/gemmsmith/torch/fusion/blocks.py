"""Recognising the blocks that we run as one layer.

    linear      f(first(x)), where f may be absent
    mlp         second(f(first(x)))
    gated       down(f(gate(x)) * up(x)), where gate and up may be the halves of one layer

Each may end by adding a residual, where shapes are known. Nothing outside a block may use a value from inside
it, and nothing between its nodes may have a side effect.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from torch.fx import Graph, Node

from gemmsmith.torch.fusion.activations import Activated, activation_after
from gemmsmith.torch.fusion.affine import Affine, affine_at
from gemmsmith.torch.fusion.nodes import argument, example, is_pure, only_user, operation


class Block(NamedTuple):
    kind: Literal["linear", "mlp", "gated", "packed"]  # "packed" is gated, with the gate and up in one weight.
    layers: tuple[Affine, ...]
    activation: str | None
    nodes: list[Node]  # The last gives the result.
    residual: Node | None = None


def blocks_in(graph: Graph) -> list[Block]:
    """Return every block, the larger kinds first. They overlap, so a caller takes one and drops those that it meets."""
    layers = [layer for node in graph.nodes if (layer := affine_at(node))]
    starting = {layer.nodes[0]: layer for layer in layers}
    ending = {layer.result: layer for layer in layers}
    candidates = [
        *(_gated(layer, starting, ending) for layer in layers),
        *(_packed(layer, starting) for layer in layers),
        *(_mlp(layer, starting) for layer in layers),
        *(_activated(layer) for layer in layers),
        *(Block("linear", (layer,), None, layer.nodes) for layer in layers),
    ]
    variants = [each for block in candidates if block for each in (_with_residual(block), block)]
    return [block for block in variants if block and can_move(block.nodes)]


def _with_residual(block: Block) -> Block | None:
    nodes = _with_idle_dropouts(block.nodes)
    total = only_user(nodes[-1])
    if total is None or operation(total) != "add" or total.kwargs or (block.kind == "linear" and block.activation):
        return None
    residual = total.args[total.args[0] is nodes[-1]]
    values, result = example(residual), example(nodes[-1])
    if values is None or result is None or residual is nodes[-1] or not values.dtype.is_floating_point:
        return None
    return block._replace(nodes=[*nodes, total], residual=residual) if values.shape == result.shape else None


def _activated(first: Affine) -> Block | None:
    found = activation_after(first.result)
    return found and Block("linear", (first,), found.name, [*first.nodes, *found.nodes])


def _mlp(first: Affine, starting: Mapping[Node, Affine]) -> Block | None:
    block = _activated(first)
    return block and _followed(block._replace(kind="mlp"), starting)


def _gated(gate: Affine, starting: Mapping[Node, Affine], ending: Mapping[Node, Affine]) -> Block | None:
    if not (gating := _gating(gate.result)):
        return None
    found, other, product = gating
    up = ending.get(other)
    if up is None or up.x is not gate.x or up.shape != gate.shape:
        return None
    return _followed(Block("gated", (gate, up), found.name, [*gate.nodes, *found.nodes, *up.nodes, product]), starting)


def _packed(both: Affine, starting: Mapping[Node, Affine]) -> Block | None:
    chunks = only_user(both.result)
    if chunks is None or operation(chunks) != "chunk" or both.shape[0] % 2:
        return None
    halves = {user.args[1]: user for user in chunks.users if operation(user) == "getitem" and user.args[1] in (0, 1)}
    is_halved = (argument(chunks, 1, "chunks"), argument(chunks, 2, "dim")) == (2, -1)
    if not is_halved or not len(halves) == len(chunks.users) == 2 or not (gating := _gating(halves[0])):
        return None
    found, other, product = gating
    nodes = [*both.nodes, chunks, *halves.values(), *found.nodes, product]
    return _followed(Block("packed", (both,), found.name, nodes), starting) if other is halves[1] else None


def _gating(gate: Node) -> tuple[Activated, Node, Node] | None:
    """Return the activation, the other factor and the product of f(gate) * other."""
    found = activation_after(gate)
    product = found and only_user(found.nodes[-1])
    if not found or product is None or operation(product) != "mul" or len(product.args) != 2:
        return None
    other = product.args[product.args[0] is found.nodes[-1]]
    return (found, other, product) if isinstance(other, Node) and len(other.users) == 1 else None


def _followed(block: Block, starting: Mapping[Node, Affine]) -> Block | None:
    """Return it with the layer that alone reads its result, after any dropout that drops nothing."""
    nodes = _with_idle_dropouts(block.nodes)
    readers = [user for user in nodes[-1].users if not _only_measures(user)]
    last = starting.get(readers[0]) if len(readers) == 1 else None
    if last is None or last.x is not nodes[-1] or last.x in (last.weight, last.bias):
        return None
    sizes = _sizes_from(last.x)
    if any(user not in (*sizes, *last.nodes) for size in sizes for user in size.users):
        return None
    return block._replace(layers=(*block.layers, last), nodes=[*nodes, *sizes, *last.nodes])


def _with_idle_dropouts(nodes: list[Node]) -> list[Node]:
    user = only_user(nodes[-1])
    return _with_idle_dropouts([*nodes, user]) if user is not None and _is_idle_dropout(user) else nodes


def _is_idle_dropout(node: Node) -> bool:
    if operation(node) != "dropout":
        return False
    return argument(node, 1, "p") == 0 or argument(node, 2, "training") is False


def _only_measures(node: Node) -> bool:
    return operation(node) == "size"


def _sizes_from(x: Node) -> list[Node]:
    """Return the nodes that work out shapes from that of `x`, as the views round an `addmm` need."""
    found = [user for user in x.users if _only_measures(user)]
    for node in found:
        found += [
            user for user in node.users if operation(user) in ("getitem", "add") and user.all_input_nodes == [node]
        ]
    return found


def can_move(nodes: list[Node]) -> bool:
    """The whole block will run where its last node is."""
    inside, node = set(nodes), min(nodes)
    while node is not nodes[-1]:
        if node not in inside and not is_pure(node):
            return False
        node = node.next
    return True
