"""A gated activation and its gradients, for use inside epilogue functions."""

from typing import Any

import numpy as np

from gemmsmith.api.epilogue.arrays import elementwise
from gemmsmith.problem import Activation


def activated(x: Any, activation: str) -> Any:
    return elementwise(Activation(activation), [x], "float")


def gated(gate: Any, up: Any, activation: str) -> Any:
    return activated(gate, activation) * up


def gated_gradients(gradient: Any, gate: Any, up: Any, activation: str) -> tuple[Any, Any]:
    """Return the gradients of the gate and of up, from that of their product."""
    of_gate = elementwise(Activation(f"d{activation}").backward, [gate, gradient * up], "float")
    return of_gate, gradient * activated(gate, activation)


def gated_halves(acc: Any, *, activation: str, keeps: bool) -> Any:
    """Compute the epilogue of a product whose first half is the gate.

    If it `keeps` the halves, they follow the result.
    """
    gate, up = np.split(acc, 2, axis=-1)
    return (gated(gate, up, activation), gate, up) if keeps else (gated(gate, up, activation),)
