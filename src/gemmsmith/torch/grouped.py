"""A differentiable `grouped_matmul`. Its gradients are grouped products too, so it has derivatives of every order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith.api.arrays.torch_tensors import TORCH
from gemmsmith.api.operators.checkpointing import Product
from gemmsmith.api.operators.definition import Derivatives, define, product_tangent
from gemmsmith.api.shapes import Shapes
from gemmsmith.errors import InvalidInput
from gemmsmith.torch.experts.tables import clear_ungrouped_rows
from gemmsmith.torch.frozen_weights import FROZEN
from gemmsmith.torch.modes import autocast_type, cast, check_one_device, check_tensors, recorded_by_fx
from gemmsmith.torch.replay import Launcher, replayed


def grouped_matmul(a: Tensor, b: Tensor, offsets: Tensor | Sequence[int]) -> Tensor:
    """Multiply as `gemmsmith.grouped_matmul` does. Rows past the last offset give zeros, and get zero gradients."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        if (node := recorded_by_fx(grouped_matmul, a, b, offsets)) is not None:
            return node
        if isinstance(b, FROZEN):
            raise InvalidInput(
                "b is Quantized or prepacked; give frozen experts to gemmsmith.torch.moe or gemmsmith.grouped_matmul"
            )
    check_tensors(a=a, b=b)
    if isinstance(offsets, list | tuple):
        offsets = torch.tensor(offsets, device=a.device, dtype=None if offsets else torch.int32)
    if not isinstance(offsets, Tensor) or offsets.dtype not in (torch.int32, torch.int64):
        found = offsets.dtype if isinstance(offsets, Tensor) else type(offsets).__name__
        raise InvalidInput(f"offsets must be the groups' running ends, as int32 or int64, not {found}")
    dtype = autocast_type(a)
    return _operator(cast(a, dtype), cast(b, dtype), TORCH.as_offsets(offsets))


def _pass(on: Launcher, a: Tensor, b: Tensor, offsets: Tensor) -> list[Tensor]:
    result = on.grouped_matmul(a, b, offsets)
    if b.ndim == 3:
        clear_ungrouped_rows(on, result, offsets)
    return [result]


def _product(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    with torch.no_grad():
        return replayed(_pass, (a, b, offsets.contiguous()))[0]


def _shape_only(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    check_one_device(a, b, offsets)
    return a.new_empty(Shapes.of_groups(tuple(a.shape), tuple(b.shape), tuple(offsets.shape)).result)


def _save(context: Any, given: Sequence[Tensor], result: Tensor) -> None:
    """Each operand is needed only for the other's gradient."""
    (a, b, offsets), (for_a, for_b) = given, context.needs_input_grad[:2]
    context.sums_rows = b.ndim == 2
    context.save_for_backward(a if for_b else None, b if for_a else None, offsets)
    context.save_for_forward(*given)
    context.set_materialize_grads(False)


def _gradients(context: Any, gradient: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    if gradient is None:
        return None, None
    (a, b, offsets), gradient = context.saved_tensors, gradient.contiguous()
    of_a = of_b = None
    if b is not None:
        of_a = _operator(b, gradient.mH, offsets).mH if context.sums_rows else _operator(gradient, b.mH, offsets)
    if a is not None:
        of_b = _operator(a.mH, gradient, offsets)
    return of_a, of_b


_operator = define(
    "grouped_matmul(Tensor a, Tensor b, Tensor offsets) -> Tensor",
    _product,
    shapes=_shape_only,
    products=lambda a, b, offsets: [Product(a.shape[0], b.shape[-1], a.shape[1])],
    derivatives=Derivatives(_save, _gradients, product_tangent),
)
