"""`gated_mlp`: SwiGLU and its relatives, with no pass outside a product.

forward     g, u = x @ gate.T, x @ up.T and h = f(g) * u     One launch, whose tiles take half from each weight.
            y = h @ down.T + residual
backward    dg, du from dy @ down                            The epilogue reads g and u.
            dx = dg @ gate + du @ up
            the weights' gradients: dg.T @ x, du.T @ x and dy.T @ h
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gemmsmith.api.operators.checkpointing import Product
from gemmsmith.errors import InvalidInput, unknown
from gemmsmith.torch.differentiable import Layer, Tensors, Wanted, as_rows
from gemmsmith.torch.gating import gated_gradients, gated_halves
from gemmsmith.torch.layers import check_residual
from gemmsmith.torch.modes import check_tensors, recorded_by_fx
from gemmsmith.torch.passes import ACTIVATIONS, result_type
from gemmsmith.torch.products import unfused_linear
from gemmsmith.torch.replay import Launcher, replayed


def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    activation: str = "silu",
    *,
    residual: Tensor | None = None,
) -> Tensor:
    """(activation(x @ gate_weight.T) * (x @ up_weight.T)) @ down_weight.T + residual.

    Activations: "silu", "gelu", "gelu_tanh" and "relu". The two weights may be the halves of one tensor.
    """
    tensors = x, gate_weight, up_weight, down_weight
    if not (isinstance(x, Tensor) and isinstance(gate_weight, Tensor)):
        node = recorded_by_fx(gated_mlp, *tensors, activation, residual=residual)
        if node is not None:
            return node
    check_tensors(x=x, gate_weight=gate_weight, up_weight=up_weight, down_weight=down_weight)
    if x.is_complex():
        raise InvalidInput(f"x is {x.dtype}, but a gate is a real function; use matmul")
    if activation not in ACTIVATIONS:
        raise unknown("activation", activation, ACTIVATIONS)
    has_axes = x.ndim > 0 and gate_weight.ndim == down_weight.ndim == 2 and up_weight.shape == gate_weight.shape
    if not has_axes or (down_weight.shape[1], x.shape[-1]) != tuple(gate_weight.shape):
        shapes = ", ".join([str(tuple(each.shape)) for each in tensors])
        raise InvalidInput(f"x and the weights must have shapes (..., d), (n, d), (n, d) and (out, n), not {shapes}")
    if residual is not None:
        check_residual(residual, x, down_weight)
    if gate_weight.shape[0] == 0:  # There are no columns to pair.
        return _unfused(*tensors, residual, activation)
    if residual is None:
        return _GATED(tensors, activation)
    return _WITH_RESIDUAL((*tensors, residual), activation)


def _forward(*given: Any) -> list[Tensor]:
    x, gate, up, down, *residual, activation, trains = given
    if gate.stride() != up.stride():
        gate, up = gate.contiguous(), up.contiguous()
    return replayed(_forward_pass, (x, gate, up, down, *(residual or [None])), activation, trains)


def _forward_pass(
    on: Launcher,
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    residual: Tensor | None,
    activation: str,
    trains: bool,
) -> list[Tensor]:
    arguments = {"activation": activation, "keeps": trains}
    h, *halves = on.matmul(x, gate.t(), b_second=up.t(), epilogue=gated_halves, epilogue_args=arguments)
    added = {} if residual is None else {"c": residual, "beta": 1, "out_dtype": result_type(x, residual)}
    y = on.matmul(h, down.t(), **added)
    return [y, *halves, h] if trains else [y]


def _backward(gradient: Tensor, tensors: Tensors, kept: Tensors, activation: str, wanted: Wanted) -> list[Any]:
    g, u, h, *_ = *kept, None
    found = replayed(_backward_pass, (gradient.contiguous(), *tensors[:4], g, u, h), activation, tuple(wanted[:4]))
    return found + [None] * (len(tensors) - len(found))


def _backward_pass(on: Launcher, *given: Any) -> list[Tensor | None]:
    dy, x, gate, up, down, g, u, h, activation, (of_x, of_gate, of_up, of_down) = given

    def weight_gradient(of_result: Tensor, operand: Tensor, dtype: Any) -> Tensor | None:
        return on.matmul(as_rows(of_result).t(), as_rows(operand), out_dtype=dtype) if dtype else None

    ddown = weight_gradient(dy, h, of_down)
    if not (of_x or of_gate or of_up):
        return [None, None, None, ddown]
    dg, du = on.matmul(dy, down, epilogue=gated_gradients, epilogue_args={"gate": g, "up": u, "activation": activation})
    dx = None
    if of_x:
        dx = on.matmul(dg, gate, out_dtype=of_x)
        on.matmul(du, up, c=dx, beta=1, out=dx)
    return [dx, weight_gradient(dg, x, of_gate), weight_gradient(du, x, of_up), ddown]


def _saved(tensors: Tensors, kept: Tensors, activation: str, wanted: Wanted) -> tuple[Tensors, Tensors]:
    """Only the last weight's gradient needs h."""
    return tensors, kept if wanted[3] else kept[:2]


def _shapes(*given: Any) -> list[Tensor]:
    x, gate, _, down, *residual, _, trains = given
    result = x.new_empty((*x.shape[:-1], down.shape[0]), dtype=result_type(x, residual[0] if residual else None))
    return [result, *(x.new_empty((*x.shape[:-1], gate.shape[0])) for _ in range(3 if trains else 0))]


def _products(tensors: Tensors, activation: str, needed: Sequence[bool] | None) -> list[Product]:
    x, gate, _, down, *_ = tensors
    first, second = (Product(math.prod(x.shape[:-1]), *weight.shape) for weight in (gate, down))
    if needed is None:
        return [first, first, second]
    return [first] * (2 * needed[0] + needed[1] + needed[2]) + [second] * (any(needed[:3]) + needed[3])


def _unfused(*given: Any) -> Tensor:
    x, gate, up, down, *residual, activation = given
    y = unfused_linear(ACTIVATIONS[activation].function(unfused_linear(x, gate)) * unfused_linear(x, up), down)
    return y + residual[0] if residual and residual[0] is not None else y


_TENSORS = "Tensor x, Tensor gate, Tensor up, Tensor down"
_layer = functools.partial(
    Layer,
    settings="str activation",
    autocast=(0, 1, 2, 3),
    is_rowwise=True,
    forward=_forward,
    backward=_backward,
    saved=_saved,
    shapes=_shapes,
    products=_products,
    unfused=_unfused,
)
_GATED = _layer("gated_mlp", tensors=_TENSORS)
_WITH_RESIDUAL = _layer("gated_mlp_with_residual", tensors=f"{_TENSORS}, Tensor residual", has_residual=True)
