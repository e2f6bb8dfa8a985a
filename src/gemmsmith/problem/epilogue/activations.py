"""The named activations, each written once as an expression.

`a` and `b` are the two run-time arguments that some of them take. Forms are chosen to keep their
relative accuracy in the tails: 0.5 * (1 + tanh(u)) is written as sigmoid(2u), which does not cancel.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from gemmsmith.errors import unknown
from gemmsmith.problem.epilogue.expression import Expr, Node, call, flatten, named, trace, unflatten

_CUBIC = 0.044715
_TWICE_ROOT = 2 * math.sqrt(2 / math.pi)


def _gelu_tanh_gate(x: Expr) -> Expr:
    return call("sigmoid", x * (x * x * (_TWICE_ROOT * _CUBIC) + _TWICE_ROOT))


def _normal_cdf(x: Expr) -> Expr:
    return call("erf", x * math.sqrt(0.5)) * 0.5 + 0.5


def _dgelu_tanh(x: Expr) -> Expr:
    gate = _gelu_tanh_gate(x)
    return gate * (1 - gate) * x * (x * x * (3 * _TWICE_ROOT * _CUBIC) + _TWICE_ROOT) + gate


def _dgelu(x: Expr) -> Expr:
    return x * call("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi)) + _normal_cdf(x)


def _dsilu(x: Expr) -> Expr:
    gate = call("sigmoid", x)
    return gate * ((1 - gate) * x + 1)  # As a product, it underflows to -0 on the left, as PyTorch's does.


@dataclass(frozen=True)
class Formula:
    of: Callable[[Expr, Expr, Expr], Expr]
    defaults: tuple[float, ...] = ()  # One for each run-time argument.
    is_gradient: bool = False  # Then `of` takes the auxiliary tensor, and the incoming gradient in place of `a`.


FORMULAS = {
    "none": Formula(lambda x, a, b: x),
    "abs": Formula(lambda x, a, b: abs(x)),
    "relu": Formula(lambda x, a, b: call("max", x, 0)),
    "leakyrelu": Formula(lambda x, a, b: call("where", x > 0, x, a * x), (0.01,)),
    "clippedrelu": Formula(lambda x, a, b: call("where", x > a, call("min", x, b), call("min", b, 0)), (0.0, 6.0)),
    "clamp": Formula(lambda x, a, b: call("max", a, call("min", x, b)), (-1.0, 1.0)),
    "gelu": Formula(lambda x, a, b: x * _normal_cdf(x)),
    "gelu_tanh": Formula(lambda x, a, b: x * _gelu_tanh_gate(x)),
    "geluscaling": Formula(lambda x, a, b: a * (x * _gelu_tanh_gate(x)), (1.0,)),
    "sigmoid": Formula(lambda x, a, b: call("sigmoid", x)),
    "tanh": Formula(lambda x, a, b: b * call("tanh", a * x), (1.0, 1.0)),
    "silu": Formula(lambda x, a, b: x * call("sigmoid", x)),
    "swish": Formula(lambda x, a, b: x * call("sigmoid", a * x), (1.0,)),
    # It selects, since an infinite gradient times 0 would be NaN. As in PyTorch, a NaN input lets the gradient pass.
    "drelu": Formula(lambda x, gradient, b: call("where", x <= 0, 0, gradient), is_gradient=True),
    "dgelu": Formula(lambda x, gradient, b: gradient * _dgelu(x), is_gradient=True),
    "dgelu_tanh": Formula(lambda x, gradient, b: gradient * _dgelu_tanh(x), is_gradient=True),
    "dsilu": Formula(lambda x, gradient, b: gradient * _dsilu(x), is_gradient=True),
}


@dataclass(frozen=True)
class Activation:
    """A row of `FORMULAS`, or a user's function as the `steps` that tracing it gave."""

    name: str
    steps: tuple[Node, ...] = ()

    def __post_init__(self) -> None:
        if self.steps:
            unflatten(self.steps, named("x"))
        elif self.name not in FORMULAS:
            raise unknown("activation", self.name, FORMULAS)

    @staticmethod
    def of(function: str | Callable[..., object]) -> "Activation":
        return Activation("traced", flatten(trace(function))) if callable(function) else Activation(function)

    @property
    def defaults(self) -> tuple[float, ...]:
        return () if self.steps else FORMULAS[self.name].defaults

    @property
    def is_gradient(self) -> bool:
        return not self.steps and FORMULAS[self.name].is_gradient

    def __call__(self, x: Expr) -> Expr:
        if self.steps:
            return unflatten(self.steps, x)
        return FORMULAS[self.name].of(x, named("activation_a"), named("activation_b"))

    def backward(self, x: Expr, gradient: Expr) -> Expr:
        """Return what a gradient activation makes of the incoming gradient, if the forward pass had input `x`."""
        return FORMULAS[self.name].of(x, gradient, named("activation_b")) if self.is_gradient else gradient
