"""A differentiable `matmul`. Its gradients are `matmul`s too, so it has derivatives of every order."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import gemmsmith
from gemmsmith.api.operators.definition import LIBRARY, Derivatives, define, product_tangent
from gemmsmith.api.operators.shapes import matmul_product, matmul_shape
from gemmsmith.torch.frozen_weights import FROZEN, Frozen
from gemmsmith.torch.modes import autocast_type, cast, check_one_device, check_tensors, precision, recorded_by_fx
from gemmsmith.torch.routes import DIRECT, has_foreign_function_mode, is_dense, route
from gemmsmith.torch.subclasses import are_distributed, beneath_function_modes, is_jagged, jagged_like


def matmul(a: Tensor, b: Tensor | Frozen) -> Tensor:
    """Multiply as `torch.matmul` does. b may also be the transpose of a quantised or prepacked weight."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        if isinstance(b, FROZEN):
            from gemmsmith.torch.layers import linear  # It builds on this module.

            return linear(a, b.mT)
        if (node := recorded_by_fx(matmul, a, b)) is not None:
            return node
    check_tensors(a=a, b=b)
    if route((a, b)) is DIRECT:
        dtype = autocast_type(a)
        a, b = cast(a, dtype), cast(b, dtype)
        is_recorded = (a.requires_grad or b.requires_grad) and torch.is_grad_enabled()
        return _Product.apply(a, b) if is_recorded else _product(a, b)
    if is_jagged(a) and is_dense(b) and b.ndim == 2:
        return jagged_like(matmul(a.values(), b), a)
    if not _is_ours(a, b):
        return torch.matmul(a, b)
    if has_foreign_function_mode():
        return _shown_as(torch.matmul, matmul, a, b)
    dtype = autocast_type(a)
    return _operator(cast(a, dtype), cast(b, dtype))


def unfused_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear`, under any transform or mode. A subclass that has its own `F.linear` gets that."""
    if not _is_ours(x, weight, *([] if bias is None else [bias])):
        return functional.linear(x, weight, bias)
    if has_foreign_function_mode():
        return _shown_as(functional.linear, unfused_linear, x, weight, bias)
    product = matmul(x, weight.t())
    return product if bias is None else product + bias.to(product.dtype)


def _is_ours(*tensors: Tensor) -> bool:
    return all(is_dense(tensor) for tensor in tensors) or are_distributed(*tensors)


def _shown_as(stock: Callable[..., Tensor], ours: Callable[..., Tensor], *arguments: Tensor | None) -> Tensor:
    if torch.compiler.is_dynamo_compiling():  # Dynamo cannot follow a change to the bottom of the modes' stack.
        return stock(*arguments)
    with beneath_function_modes(stock, ours):
        return stock(*arguments)


def _product(a: Tensor, b: Tensor) -> Tensor:
    return gemmsmith.matmul(a, b, precision=precision(a))


def _keep(context: Any, a: Tensor, b: Tensor) -> None:
    """Each operand is needed only for the other's gradient."""
    for_a, for_b = context.needs_input_grad[:2]
    context.shapes = a.shape, b.shape
    context.save_for_backward(a if for_b else None, b if for_a else None)


def _gradients(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (a, b), (shape_a, shape_b) = context.saved_tensors, context.shapes
    matrix_a = (1, *shape_a) if len(shape_a) == 1 else shape_a
    matrix_b = (*shape_b, 1) if len(shape_b) == 1 else shape_b
    gradient = (gradient.to_dense() if gradient.is_sparse else gradient).contiguous()
    if len(shape_b) == 1:
        gradient = gradient.unsqueeze(-1)
    if len(shape_a) == 1:
        gradient = gradient.unsqueeze(-2)
    of_a = of_b = None
    with torch._C._DisableAutocast():
        if b is not None:
            of_a = matmul(gradient, b.reshape(matrix_b).mH).sum_to_size(matrix_a).reshape(shape_a)
        if a is not None:
            a = a.reshape(matrix_a)
            if len(matrix_b) == 2:  # One product over all the rows, with no batch to sum afterwards.
                a, gradient = (each.reshape(math.prod(each.shape[:-1]), each.shape[-1]) for each in (a, gradient))
            of_b = matmul(a.mH, gradient).sum_to_size(matrix_b).reshape(shape_b)
    return of_a, of_b


class _Product(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, a: Tensor, b: Tensor) -> Tensor:
        _keep(context, a, b)
        return _product(a, b)

    backward = staticmethod(_gradients)


def _save(context: Any, operands: Sequence[Tensor], result: Tensor) -> None:
    _keep(context, *operands)
    context.save_for_forward(*operands)
    context.set_materialize_grads(False)


def _operator_gradients(context: Any, gradient: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    return (None, None) if gradient is None else _gradients(context, gradient)


def _shape_only(a: Tensor, b: Tensor) -> Tensor:
    check_one_device(a, b)
    return a.new_empty(matmul_shape(a.shape, b.shape))


def _mapped(_: Any, axes: Sequence[int | None], a: Tensor, b: Tensor) -> tuple[Tensor, int]:
    """Multiply under `torch.vmap`. The mapped axis becomes the outermost batch axis."""
    a, b = (
        each.unsqueeze(0) if axis is None else each.movedim(axis, 0) for each, axis in zip((a, b), axes, strict=True)
    )
    is_row, is_column = a.ndim == 2, b.ndim == 2
    a = a.unsqueeze(-2) if is_row else a
    b = b.unsqueeze(-1) if is_column else b
    rank = max(a.ndim, b.ndim)
    a, b = (each[(slice(None), *[None] * (rank - each.ndim))] for each in (a, b))
    result = _operator(a, b)
    result = result.squeeze(-2) if is_row else result
    return result.squeeze(-1) if is_column else result, 0


_operator = define(
    "matmul(Tensor a, Tensor b) -> Tensor",
    _product,
    shapes=_shape_only,
    products=lambda a, b: [matmul_product(a.shape, b.shape)],
    derivatives=Derivatives(_save, _operator_gradients, product_tangent),
)
torch.library.register_vmap(_operator, _mapped, lib=LIBRARY)
