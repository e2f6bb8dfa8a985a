"""Recognising an activation by what it computes.

    0.5 * z * (1 + tanh(0.7978845608 * (z + 0.044715 * z**3)))      is "gelu_tanh"
    z * sigmoid(1.702 * z)                                          is none of ours

The nodes that depend on z alone are run in float64, and compared with each activation that we can fuse.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes

from gemmsmith.torch.fusion.nodes import ELEMENTWISE, is_in_place, operation
from gemmsmith.torch.passes import ACTIVATIONS

TOLERANCE = 1e-9  # Authors write constants to ten digits. The two forms of GELU differ by 5e-4.


class Activated(NamedTuple):
    name: str
    nodes: list[Node]  # The last gives the result, and only it is used elsewhere.


def activation_after(z: Node) -> Activated | None:
    """Return the activation that is the only use of `z`."""
    following = _functions_of(z)
    for end in reversed(following):
        nodes = _ancestors(end, following)
        is_closed = all(user in nodes for node in (z, *nodes[:-1]) for user in node.users)
        # A corner at 0 is relu's own. One elsewhere could lie beyond the probes.
        is_probeable = len(nodes) == 1 or not any(operation(node) == "relu" or is_in_place(node) for node in nodes)
        if is_closed and is_probeable and (name := _name_of(z, nodes)):
            return Activated(name, nodes)
    return None


def _functions_of(z: Node) -> list[Node]:
    """Return the elementwise nodes whose only inputs are `z`, each other and constants, each after its inputs."""
    found = [z]
    for node in found:
        for user in node.users:
            is_elementwise = operation(user) in ELEMENTWISE or operation(user) == "relu"
            if is_elementwise and user not in found and all(each in found for each in user.all_input_nodes):
                found.append(user)
    return sorted(found[1:])


def _ancestors(end: Node, among: Sequence[Node]) -> list[Node]:
    needed = {end}
    for node in reversed(among):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in among if node in needed]


def _name_of(z: Node, nodes: Sequence[Node]) -> str | None:
    if any("rounding_mode" in node.kwargs for node in nodes):
        return None
    with _disable_current_modes():
        probes = torch.linspace(-10, 10, 401, dtype=torch.float64, device="cpu").sinh()  # Dense near 0, out to 11013.
        actual = _evaluated(z, nodes, probes.clone())
        for name, activation in ACTIVATIONS.items():
            expected = activation.function(probes)
            if actual.dtype == expected.dtype and torch.allclose(actual, expected, rtol=TOLERANCE, atol=TOLERANCE):
                return name
    return None


def _evaluated(z: Node, nodes: Sequence[Node], probes: Tensor) -> Tensor:
    values = {z: probes}
    for node in nodes:
        function = getattr(Tensor, node.target) if node.op == "call_method" else node.target
        values[node] = function(*map_arg(node.args, values.get), **map_arg(node.kwargs, values.get))
    return values[nodes[-1]]
