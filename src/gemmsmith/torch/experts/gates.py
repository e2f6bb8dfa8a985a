"""What stands between an expert's two products, as steps that run in an epilogue, backwards in one, or in PyTorch.

A gate is kept as text, so that it can be an operator's argument. This is SwiGLU:

    ["halves", [["silu", "0"], ["mul", "2", "1"]]]

The first entry says how the columns are paired. Strings number values: the gate's columns, the others, and then each
step's result. Numbers are constants, and the last step is the result.
"""

import functools
import json
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gemmsmith.api.epilogue.arrays import elementwise
from gemmsmith.problem import Activation
from gemmsmith.torch.gating import activated
from gemmsmith.torch.passes import ACTIVATIONS

Columns = Literal["halves", "alternating", "whole"]
Step = Sequence[str | float]


class Rule(NamedTuple):
    in_torch: Callable[..., Any]
    in_epilogue: Callable[..., Any]
    gradients: Sequence[Callable[..., Any]]  # For each operand: of the result's gradient, the result and the operands.


def _named(name: str) -> Rule:
    def gradient(g: Any, y: Any, x: Any) -> Any:
        return elementwise(Activation(f"d{name}").backward, [x, g], "float")

    return Rule(ACTIVATIONS[name].function, functools.partial(activated, activation=name), [gradient])


RULES = {
    **{name: _named(name) for name in ACTIVATIONS},
    "add": Rule(operator.add, operator.add, [lambda g, *_: g, lambda g, *_: g]),
    "sub": Rule(operator.sub, operator.sub, [lambda g, *_: g, lambda g, *_: -g]),
    "mul": Rule(operator.mul, operator.mul, [lambda g, y, a, b: g * b, lambda g, y, a, b: g * a]),
    "div": Rule(operator.truediv, operator.truediv, [lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b]),
    "pow": Rule(operator.pow, operator.pow, [lambda g, y, x, power: g * power * x ** (power - 1)]),
    "exp": Rule(torch.exp, np.exp, [lambda g, y, x: g * y]),
    "tanh": Rule(torch.tanh, np.tanh, [lambda g, y, x: g * (1 - y * y)]),
    "sigmoid": Rule(
        torch.sigmoid, functools.partial(activated, activation="sigmoid"), [lambda g, y, x: g * y * (1 - y)]
    ),
    "abs": Rule(torch.abs, np.abs, [lambda g, y, x: g * np.sign(x)]),
    "clamp_min": Rule(torch.clamp_min, np.maximum, [lambda g, y, x, limit: np.where(x >= limit, g, 0)]),
    "clamp_max": Rule(torch.clamp_max, np.minimum, [lambda g, y, x, limit: np.where(x <= limit, g, 0)]),
}


def gate_text(columns: Columns, steps: Sequence[Step]) -> str:
    return json.dumps([columns, steps])


NAMED_GATES = {
    (name, columns): gate_text(columns, [[name, "0"], ["mul", "2", "1"]])
    for name in ACTIVATIONS
    for columns in ("halves", "alternating")
}


@dataclass(frozen=True)
class Gate:
    columns: Columns
    steps: Sequence[Step]

    @staticmethod
    def of(text: str) -> "Gate":
        return Gate(*json.loads(text))

    def _parts(self, z: Any) -> list[Any]:
        if self.columns == "halves":
            return [z[..., : z.shape[-1] // 2], z[..., z.shape[-1] // 2 :]]
        return [z[..., 0::2], z[..., 1::2]] if self.columns == "alternating" else [z, None]

    def _values(self, z: Any) -> list[Any]:
        values = self._parts(z)
        for name, *operands in self.steps:
            rule = RULES[str(name)]
            values.append((rule.in_torch if isinstance(z, Tensor) else rule.in_epilogue)(*_read(operands, values)))
        return values

    def __call__(self, z: Any) -> Any:
        return self._values(z)[-1]

    def with_gradient(self, z: Any, gradient: Any) -> tuple[Any, Any]:
        """In an epilogue, return the result and the gradient of `z`."""
        values = self._values(z)
        found = {len(values) - 1: gradient}
        for number, (name, *operands) in reversed(list(enumerate(self.steps, 2))):
            for operand, rule in zip(operands, RULES[str(name)].gradients if number in found else (), strict=False):
                if isinstance(operand, str):
                    term = rule(found[number], values[number], *_read(operands, values))
                    found[int(operand)] = found[int(operand)] + term if int(operand) in found else term
        parts = [found[part] if part in found else np.zeros_like(gradient) for part in (0, 1)]
        if self.columns == "halves":
            return values[-1], np.concatenate(parts, axis=-1)
        return values[-1], np.stack(parts, axis=-1).reshape(z.shape) if self.columns == "alternating" else parts[0]


def _read(operands: Step, values: Sequence[Any]) -> list[Any]:
    return [values[int(operand)] if isinstance(operand, str) else operand for operand in operands]


def gate_forward(acc: Any, *, gate: str, keeps: bool) -> Any:
    """Compute the first product's epilogue. If it `keeps` the pre-activation, that follows the result."""
    return (Gate.of(gate)(acc), acc) if keeps else (Gate.of(gate)(acc),)


def gate_backward(acc: Any, *, gate: str, z: Any, weights: Any, of_bias: Any, gives: str) -> Any:
    """Compute the epilogue of dy @ down. Its results are those of these that it `gives`, in that order:

    z   The gradient of the pre-activation.
    h   The activation times the router's weight, which the gradient of `down` sums.
    w   The gradient of the router's weight. `of_bias` is the part that comes from the last bias, if there is one.
    """
    h, of_z = Gate.of(gate).with_gradient(z, acc * weights)
    of_weight = (acc * h).sum(-1)
    results = {"z": of_z, "h": h * weights, "w": of_weight if of_bias is None else of_weight + of_bias}
    return tuple(results[name] for name in gives)
