"""`linear` and `mlp`: the launches of `passes`, as a differentiable layer."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gemmsmith.api.operators.checkpointing import Product
from gemmsmith.errors import InvalidInput, unknown
from gemmsmith.torch import passes
from gemmsmith.torch.differentiable import Layer, Tensors, Wanted, shape_only
from gemmsmith.torch.frozen_weights import FROZEN, Frozen
from gemmsmith.torch.low_bit import frozen_linear
from gemmsmith.torch.modes import check_tensors, recorded_by_fx
from gemmsmith.torch.products import unfused_linear


def linear(
    x: Tensor,
    weight: Tensor | Frozen,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(x @ weight.T + bias) + residual. Activations: "relu", "gelu", "gelu_tanh" and "silu".

    A weight that is `Quantized`, or that `prepack` has reordered, is frozen.
    """
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)):
        node = recorded_by_fx(linear, x, weight, bias, activation=activation, residual=residual)
        if node is not None:
            return node
    check_tensors(x=x)
    check_layer("", weight, bias, (Tensor, *FROZEN))
    if activation is not None and activation not in passes.ACTIVATIONS:
        raise unknown("activation", activation, passes.ACTIVATIONS)
    if residual is not None:
        check_residual(residual, x, weight)
    if isinstance(weight, FROZEN):
        y = frozen_linear(x, weight, bias)
        y = passes.ACTIVATIONS[activation].function(y) if activation else y
    elif residual is None or activation:
        y = _LAYERS((x, weight, bias, None, None), activation)
    else:
        return _WITH_RESIDUAL((x, weight, bias, None, None, residual), None)
    return y if residual is None else y + residual


def mlp(
    x: Tensor,
    weight1: Tensor,
    bias1: Tensor | None,
    weight2: Tensor,
    bias2: Tensor | None,
    *,
    activation: str,
    residual: Tensor | None = None,
) -> Tensor:
    """Apply two `linear`s with `activation` between them, whose derivative is fused into the backward pass too."""
    tensors = x, weight1, bias1, weight2, bias2
    if not (isinstance(x, Tensor) and isinstance(weight1, Tensor)):
        node = recorded_by_fx(mlp, *tensors, activation=activation, residual=residual)
        if node is not None:
            return node
    check_tensors(x=x)
    check_layer("1", weight1, bias1)
    check_layer("2", weight2, bias2)
    if activation not in passes.ACTIVATIONS:
        raise unknown("activation", activation, passes.ACTIVATIONS)
    if residual is None:
        return _LAYERS(tensors, activation)
    check_residual(residual, x, weight2)
    return _WITH_RESIDUAL((*tensors, residual), activation)


def check_residual(residual: Tensor, x: Tensor, weight: Tensor) -> None:
    check_tensors(residual=residual)
    if residual.shape != (shape := (*x.shape[:-1], weight.shape[0])):
        raise InvalidInput(f"residual has shape {tuple(residual.shape)}; it must have the result's, {shape}")


def check_layer(suffix: str, weight: Any, bias: Tensor | None, kinds: Any = Tensor) -> None:
    if not isinstance(weight, kinds) or weight.ndim != 2:
        if isinstance(weight, FROZEN) and weight.ndim == 2:
            raise InvalidInput(f"weight{suffix} is quantised or prepacked, which only linear, matmul and moe take")
        raise InvalidInput(f"weight{suffix} must be a tensor of shape (out, in); for other shapes use matmul")
    if bias is not None and (not isinstance(bias, Tensor) or bias.shape != weight.shape[:1]):
        raise InvalidInput(f"bias{suffix} must be None or a tensor of shape ({weight.shape[0]},)")


def _unfused(*given: Any) -> Tensor:
    x, w1, b1, w2, b2, *residual, activation = given
    y = unfused_linear(x, w1, b1)
    y = passes.ACTIVATIONS[activation].function(y) if activation else y
    y = y if w2 is None else unfused_linear(y, w2, b2)
    return y + residual[0] if residual and residual[0] is not None else y


def _saved(tensors: Tensors, kept: Tensors, activation: str | None, wanted: Wanted) -> tuple[Tensors, Tensors]:
    """A frozen weight needs no gradient, and so no input. A second derivative of an activation does need x."""
    if not wanted[1] and not activation:
        tensors = (shape_only(tensors[0]), *tensors[1:])
    return tensors, kept if wanted[3] else kept[:1]


def _shapes(*given: Any) -> list[Tensor]:
    x, w1, _, w2, _, *residual, activation, trains = given
    for features, weight in ((x.shape[-1], w1), (w1.shape[0], w2)):
        if weight is not None and weight.shape[1] != features:
            raise InvalidInput(f"a weight of shape {tuple(weight.shape)} cannot take {features} features")
    dtype = passes.result_type(x, residual[0] if residual else None)
    result = x.new_empty((*x.shape[:-1], (w1 if w2 is None else w2).shape[0]), dtype=dtype)
    kept = (1 if w2 is None else 2) if trains and activation else 0
    return [result, *(x.new_empty((*x.shape[:-1], w1.shape[0])) for _ in range(kept))]


def _products(tensors: Tensors, activation: str | None, needed: Sequence[bool] | None) -> list[Product]:
    x, w1, b1, w2, b2, *_ = tensors
    rows = math.prod(x.shape[:-1])
    first = Product(rows, w1.shape[0], w1.shape[1], b1 is not None)
    second = [] if w2 is None else [Product(rows, w2.shape[0], w2.shape[1], b2 is not None)]
    if needed is None:
        return [first, *second]
    return [first] * (needed[0] + needed[1]) + second * (any(needed[:3]) + needed[3])


_TENSORS = "Tensor x, Tensor w1, Tensor? b1, Tensor? w2, Tensor? b2"
_layer = functools.partial(
    Layer,
    settings="str? activation",
    autocast=(0, 1, 3),
    is_rowwise=True,
    keeps_layout=(1, 3),
    backward=passes.backward,
    saved=_saved,
    shapes=_shapes,
    products=_products,
    unfused=_unfused,
)
_LAYERS = _layer("layers", tensors=_TENSORS, forward=passes.forward)
_WITH_RESIDUAL = _layer(
    "layers_with_residual",
    tensors=f"{_TENSORS}, Tensor residual",
    has_residual=True,
    forward=passes.forward_with_residual,
)
