"""`linear` on a frozen weight, which is quantised or prepacked. It has gradients for x and the bias."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

import gemmsmith
from gemmsmith.api.operands import Quantized, quantized_type
from gemmsmith.api.operators.checkpointing import Product
from gemmsmith.api.operators.layouts import torch_type
from gemmsmith.errors import Unsupported
from gemmsmith.torch.differentiable import Layer, Tensors, Wanted, shape_only, with_shape
from gemmsmith.torch.fp8 import ACTIVATION_FORMAT
from gemmsmith.torch.frozen_weights import (
    UNQUANTIZED,
    Frozen,
    assembled,
    check_axis,
    parts_and_format,
    plain,
    readable_beside,
)
from gemmsmith.torch.products import unfused_linear
from gemmsmith.torch.replay import Launcher, replayed


def frozen_linear(x: Tensor, weight: Frozen, bias: Tensor | None) -> Tensor:
    check_axis("the weight", weight)
    arrays, format = parts_and_format(weight)
    return LOW_BIT((x, bias, *arrays), format, weight.order, False)


def weight_of(arrays: Tensors, format: str, order: str) -> Any:
    """Return the weight, once its arrays have been checked."""
    return replace(_unchecked_weight(arrays, format, order))


def _unchecked_weight(arrays: Tensors, format: str, order: str) -> Any:
    """Return the weight. Quantised data may be any view of the same bytes that keeps the rows."""
    data, *beside = arrays
    if format != UNQUANTIZED:
        data = data.flatten(1).view(torch_type(quantized_type(format).dtype))
    return assembled((data, *beside), format, order)


def _operands(on: Launcher, rows: Tensor, weight: Frozen, is_fp8: bool) -> tuple[Any, Any]:
    if is_fp8:
        return on.quantize(rows.reshape(-1, rows.shape[-1]), ACTIVATION_FORMAT, -1)[0], weight
    return rows, readable_beside(weight, rows.dtype)


def _forward_pass(on: Launcher, x: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    *arrays, format, order, is_fp8 = rest
    rows, weight = _operands(on, x, weight_of(arrays, format, order), is_fp8)
    precision = None if is_fp8 else on.precision  # PyTorch's setting would ask for TF32 beside float32.
    y = on.matmul(rows, weight.mT, bias=bias, out_dtype=x.dtype, precision=precision)
    return [with_shape(y, (*x.shape[:-1], weight.shape[0]))]


def _forward(*given: Any) -> list[Tensor]:
    *tensors, format, order, is_fp8, _ = given
    return replayed(_forward_pass, tensors, format, order, is_fp8)


def _backward(
    gradient: Tensor, tensors: Tensors, kept: Tensors, format: str, order: str, is_fp8: bool, wanted: Wanted
) -> list[Tensor | None]:
    found: list[Tensor | None] = [None] * len(tensors)
    dy = gradient.reshape(-1, gradient.shape[-1]).contiguous()
    if wanted[0]:
        weight = weight_of(tensors[2:], format, order)
        if is_fp8:  # Square blocks are as good along one axis as along the other.
            weight = Quantized(weight.data, weight.scales, format, axis=-2)
        operands = _operands(Launcher(None), dy, weight, is_fp8)
        found[0] = gemmsmith.matmul(*operands, out_dtype=wanted[0]).view(tensors[0].shape)
    if wanted[1]:
        found[1] = dy.sum(0, dtype=wanted[1])
    return found


def _shapes(x: Tensor, bias: Tensor | None, data: Tensor, *_: Any) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], data.shape[0]))]


def _products(tensors: Tensors, format: str, order: str, is_fp8: bool, needed: Sequence[bool] | None) -> list[Product]:
    x, bias, data, *_ = tensors
    product = Product(math.prod(x.shape[:-1]), data.shape[0], x.shape[-1], bias is not None)
    return [product] if needed is None or needed[0] else []


def _unfused(x: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    *arrays, format, order, is_fp8 = rest
    if is_fp8:
        raise Unsupported("an fp8 layer takes no torch.func transform, tangent, second derivative or tensor subclass")
    return unfused_linear(x, plain(_unchecked_weight(arrays, format, order), x.dtype), bias)


LOW_BIT = Layer(
    "low_bit_linear",
    tensors="Tensor x, Tensor? bias, Tensor data, Tensor? scales, Tensor? zeros, Tensor? global_scale, Tensor? columns",
    settings="str format, str order, bool is_fp8",
    autocast=(0,),
    is_rowwise=True,
    forward=_forward,
    backward=_backward,
    saved=lambda tensors, kept, *_: ((shape_only(tensors[0]), *tensors[1:]), kept),
    shapes=_shapes,
    products=_products,
    unfused=_unfused,
)
