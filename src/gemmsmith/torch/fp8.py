"""A linear layer whose three products are in e4m3 with block scales, as in DeepSeek-V3.

    y  = x  @ w.T       x in blocks of 1 x 128 along its features, w in blocks of 128 x 128
    dx = dy @ w         dy likewise
    dw = dy.T @ x       dy in blocks of 128 tokens x 1, x in blocks of 128 x 128

So each product has one operand with a scale for each row. With two, every sum would need a multiplication more.

Parameters and gradients keep their own types. x is quantised before the layer's operator, so that the compiler does
it once for the layers that share an input. Only its fp8 copy is kept. The weight is quantised again for the backward
pass, since a kept copy would undo FSDP's sharding.
"""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

import gemmsmith
from gemmsmith.api.operands import Quantized
from gemmsmith.api.operators.checkpointing import Product
from gemmsmith.errors import Unsupported
from gemmsmith.torch.differentiable import Layer, Tensors, Wanted, is_column_major, shape_only, with_shape
from gemmsmith.torch.modes import autocast_type
from gemmsmith.torch.passes import ACTIVATIONS
from gemmsmith.torch.replay import Launcher, replayed
from gemmsmith.torch.routes import UNFUSED, route
from gemmsmith.torch.subclasses import is_jagged, jagged_like

ACTIVATION_FORMAT, WEIGHT_FORMAT = "e4m3_1x128", "e4m3_128x128"


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None) -> Tensor:
    if is_jagged(x):
        return jagged_like(fp8_linear(x.values(), weight, bias, activation=activation), x)
    if route((x, weight, bias)) is UNFUSED:
        _refuse()
    rows = x.detach().reshape(-1, x.shape[-1])
    by_features, kept = gemmsmith.quantize(rows, ACTIVATION_FORMAT), (None, None)
    if weight.requires_grad and torch.is_grad_enabled():
        by_tokens = gemmsmith.quantize(rows, WEIGHT_FORMAT, axis=-2)
        kept = by_tokens.data, by_tokens.scales
    y = _FP8((x, weight, bias, by_features.data, by_features.scales, *kept), autocast_type(x) or x.dtype)
    return ACTIVATIONS[activation].function(y) if activation else y


def _refuse(*_: Any) -> NoReturn:
    raise Unsupported(
        "an fp8 layer takes no torch.func transform, tangent, second derivative or tensor subclass, such as a DTensor "
        "under tensor parallelism; swap without precision='fp8', or name the layer in skip"
    )


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, data: Tensor, scales: Tensor, *rest: Any) -> list[Tensor]:
    *_, dtype, _ = rest
    return replayed(_forward_pass, (data, scales, weight, bias), x.shape[:-1], dtype)


def _forward_pass(on: Launcher, *given: Any) -> list[Tensor]:
    data, scales, weight, bias, leading, dtype = given
    [columns] = on.quantize(weight, WEIGHT_FORMAT, -1)
    y = on.matmul(Quantized(data, scales, ACTIVATION_FORMAT), columns.mT, bias=bias, out_dtype=dtype)
    return [with_shape(y, (*leading, weight.shape[0]))]


def _backward(gradient: Tensor, tensors: Tensors, kept: Tensors, dtype: torch.dtype, wanted: Wanted) -> list[Any]:
    x, weight, *_, data, scales = tensors
    dx, dw = replayed(_backward_pass, (gradient, weight, data, scales), x.shape, wanted[0], wanted[1])
    dw = dw.t() if dw is not None and is_column_major(weight) else dw
    db = gradient.reshape(-1, gradient.shape[-1]).sum(0, dtype=wanted[2]) if wanted[2] else None
    return [dx, dw, db, *[None] * (len(tensors) - 3)]


def _backward_pass(on: Launcher, *given: Any) -> list[Tensor | None]:
    """A column-major weight's gradient comes out transposed. A float32 gradient must not bring TF32 with it."""
    gradient, weight, data, scales, shape, of_x, of_weight = given
    axes = (-1,) * bool(of_x) + (-2,) * bool(of_weight)
    dy, dx, dw = on.quantize(gradient.reshape(-1, gradient.shape[-1]), ACTIVATION_FORMAT, *axes), None, None
    if of_x:
        [by_outputs] = on.quantize(weight, WEIGHT_FORMAT, -2)
        dx = on.matmul(dy[0], by_outputs, out_dtype=of_x, precision=None).view(shape)
    if of_weight:
        inputs = Quantized(data, scales, WEIGHT_FORMAT, axis=-2)
        operands = (inputs.mT, dy[-1]) if is_column_major(weight) else (dy[-1].mT, inputs)
        dw = on.matmul(*operands, out_dtype=of_weight, precision=None)
    return [dx, dw]


def _saved(tensors: Tensors, kept: Tensors, *_: Any) -> tuple[Tensors, Tensors]:
    x, weight, bias, _, _, *by_tokens = tensors
    return (shape_only(x), weight, bias, None, None, *by_tokens), kept


def _shapes(x: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    *_, dtype, _ = rest
    return [x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)]


def _products(tensors: Tensors, dtype: torch.dtype, needed: Sequence[bool] | None) -> list[Product]:
    x, weight, bias, *_ = tensors
    product = Product(math.prod(x.shape[:-1]), weight.shape[0], weight.shape[1], bias is not None)
    return [product] * (1 if needed is None else needed[0] + needed[1])


_FP8 = Layer(
    "fp8_linear",
    tensors="Tensor x, Tensor weight, Tensor? bias, Tensor rows, Tensor row_scales, Tensor? kept, Tensor? kept_scales",
    settings="ScalarType dtype",
    autocast=(),
    is_rowwise=False,
    keeps_layout=(1,),
    forward=_forward,
    backward=_backward,
    saved=_saved,
    shapes=_shapes,
    products=_products,
    unfused=_refuse,
)
