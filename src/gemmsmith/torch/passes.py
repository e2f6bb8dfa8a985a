"""The launches of one or two linear layers with an activation after the first, outside autograd.

    forward     z = x @ w1.T + b1, h = f(z)             One launch writes both.
                y = h @ w2.T + b2 + residual
    backward    dw2 = dy.T @ h, db2 = sum of dy         The bias gradient is an output of the product,
                dz = (dy @ w2) * f'(z)                  and the activation's derivative is its epilogue.
                dw1 = dz.T @ x, db1 = sum of dz
                dx = dz @ w1

With one layer, no product comes before f', so that is a pass of its own.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gemmsmith.arithmetic import round_up
from gemmsmith.torch.differentiable import is_column_major
from gemmsmith.torch.replay import Launcher, replayed

_VECTOR_BYTES, _LINE_BYTES = 16, 128
# A product's own bias gradient saves the host a call, but does not divide the rows among work-groups. In a step of
# training on an H200, 50,432 rows of 768 took it about three times as long as PyTorch's sum, which does.
MOST_SUMMED_ROWS = 2048


class Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # Of the gradient and the function's input.


ACTIVATIONS = {
    "relu": Activation(functional.relu, functools.partial(torch.ops.aten.threshold_backward, threshold=0)),
    "gelu": Activation(functional.gelu, torch.ops.aten.gelu_backward),
    "gelu_tanh": Activation(
        functools.partial(functional.gelu, approximate="tanh"),
        functools.partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    ),
    "silu": Activation(functional.silu, torch.ops.aten.silu_backward),
}


def forward(
    x: Tensor, w1: Tensor, b1: Tensor | None, w2: Tensor | None, b2: Tensor | None, activation: str | None, trains: bool
) -> list[Tensor]:
    """Return the result, and if it `trains`, those of z and h that the backward pass needs."""
    return replayed(_forward, (x, w1, b1, w2, b2, None), activation, trains)


def forward_with_residual(*given: Any) -> list[Tensor]:
    """Do as `forward` does, with a residual after the parameters. A lone layer then has no activation."""
    return replayed(_forward, given[:-2], *given[-2:])


def _forward(
    on: Launcher,
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor | None,
    b2: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    trains: bool,
) -> list[Tensor]:
    added = {} if residual is None else {"c": residual, "beta": 1, "out_dtype": result_type(x, residual)}
    z = on.empty(x, (*x.shape[:-1], w1.shape[0])) if trains and activation else None
    h = on.matmul(x, w1.t(), bias=b1, activation=activation, aux_out=z, **(added if w2 is None else {}))
    if w2 is None:
        return [h] if z is None else [h, z]
    y = on.matmul(h, w2.t(), bias=b2, **added)
    return [y] if z is None else [y, z, h]


def result_type(x: Tensor, residual: Tensor | None) -> torch.dtype:
    """Under autocast the residual stream is often float32, and so is the sum."""
    return x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)


def backward(
    gradient: Tensor,
    inputs: Sequence[Tensor | None],
    kept: Sequence[Tensor],
    activation: str | None,
    wanted: Sequence[torch.dtype | None],
) -> list[Tensor | None]:
    """Return the gradients of x, w1, b1, w2 and b2, each in its `wanted` type. One with no type is left out."""
    x, w1, _, w2, *_ = inputs
    z, h, *_ = *kept, None, None
    last_bias, inside = 2 if w2 is None else 4, list(wanted[:5])
    if (w2 is not None or not activation) and not _is_summed_by_product(gradient):
        inside[last_bias] = None  # PyTorch's sum would keep the pass from being replayed.
    found = replayed(_backward, (gradient, x, w1, w2, z, h), activation, tuple(inside))
    if wanted[last_bias] and not inside[last_bias]:
        found[last_bias] = _rows(gradient).sum(0, dtype=wanted[last_bias])
    for position, weight in ((1, w1), (3, w2)):
        if found[position] is not None and is_column_major(weight):
            found[position] = found[position].t()
    return found + [None] * (len(inputs) - len(found))


def _backward(
    on: Launcher,
    gradient: Tensor,
    x: Tensor,
    w1: Tensor,
    w2: Tensor | None,
    z: Tensor | None,
    h: Tensor | None,
    activation: str | None,
    wanted: Sequence[torch.dtype | None],
) -> list[Tensor | None]:
    dz, db1, second = _rows(gradient.resolve_conj()), None, [None, None]
    if w2 is not None:
        dy = _laid_out(dz, is_read_twice=bool(wanted[3] and any(wanted[:3])))
        second = _parameter_gradients(on, dy, h, w2, *wanted[3:])
        if not any(wanted[:3]):
            return [None, None, None, *second]
        db1 = on.empty(dy, w1.shape[:1], wanted[2]) if wanted[2] and len(dy) > MOST_SUMMED_ROWS else None
        dz = on.matmul(dy, w2, activation=f"d{activation}", aux=_rows(z), bias_gradient_out=db1)
    elif activation:
        dz = ACTIVATIONS[activation].backward(dz, _rows(z))
    dz = _laid_out(dz, is_read_twice=bool(wanted[0] and wanted[1]))
    dx = on.matmul(dz, w1.conj(), out_dtype=wanted[0]).view(x.shape) if wanted[0] else None
    dw1, sums = _parameter_gradients(on, dz, x, w1, wanted[1], wanted[2] if db1 is None else None)
    return [dx, dw1, sums if db1 is None else db1, *second]


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]


def _is_summed_by_product(gradient: Tensor) -> bool:
    return bool(gradient.numel() <= gradient.shape[-1] * MOST_SUMMED_ROWS)


def _laid_out(gradient: Tensor, *, is_read_twice: bool) -> Tensor:
    """With rows of an odd length, such as 50257 logits, each product would make an aligned copy. Make one for both."""
    (rows, length), size = gradient.shape, gradient.element_size()
    if is_read_twice and length * size % _VECTOR_BYTES and length * size > _LINE_BYTES:
        return gradient.new_empty((rows, round_up(length, _LINE_BYTES // size)))[:, :length].copy_(gradient)
    return gradient if gradient.stride(0) == 1 and gradient.stride(1) >= rows else gradient.contiguous()


def _parameter_gradients(
    on: Launcher, dz: Tensor, x: Tensor, weight: Tensor, weight_type: torch.dtype | None, bias_type: torch.dtype | None
) -> list[Tensor | None]:
    """Under autocast these come out in the parameters' own type, with no rounding on the way.

    A column-major weight's gradient comes out transposed. Autograd would otherwise copy it into that order.
    """
    if not weight_type:
        return [None, dz.sum(0, dtype=bias_type) if bias_type else None]
    if bias_type and not _is_summed_by_product(dz):
        return [_parameter_gradients(on, dz, x, weight, weight_type, None)[0], dz.sum(0, dtype=bias_type)]
    sums = on.empty(dz, dz.shape[1:], bias_type) if bias_type else None
    if is_column_major(weight):
        fused = {} if sums is None else {"bias_gradient_out": sums[None], "bias_gradient_of": "b"}
        return [on.matmul(_rows(x).mH, dz, out_dtype=weight_type, **fused), sums]
    fused = {} if sums is None else {"bias_gradient_out": sums[:, None], "bias_gradient_of": "a"}
    return [on.matmul(dz.t(), _rows(x).conj(), out_dtype=weight_type, **fused), sums]
