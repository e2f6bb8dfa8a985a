"""`moe`: its arguments, and what autograd and the compiler need to know of it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith.api.operators.checkpointing import Product
from gemmsmith.api.operators.compile_time import while_compiling
from gemmsmith.errors import InvalidInput, unknown
from gemmsmith.torch.differentiable import Layer, Tensors
from gemmsmith.torch.experts import passes
from gemmsmith.torch.experts.gate_tracing import UNFUSABLE, traced_gate
from gemmsmith.torch.experts.gates import NAMED_GATES, Gate
from gemmsmith.torch.experts.passes import COUNT, DOWN, DOWN_BIAS, UP, UP_BIAS, WEIGHTS, Experts, X
from gemmsmith.torch.experts.unfused import unfused_experts
from gemmsmith.torch.experts.weights import taken_apart
from gemmsmith.torch.frozen_weights import FROZEN, PARTS, Frozen, check_axis
from gemmsmith.torch.modes import autocast_type, check_tensors, recorded_by_fx
from gemmsmith.torch.passes import ACTIVATIONS

_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def moe(
    x: Tensor,
    gate_up: Tensor | Frozen,
    down: Tensor | Frozen,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    activation: str | Callable[[Tensor], Tensor] = "silu",
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    alternating: bool = False,
) -> Tensor:
    """Return, for each token, the sum over its k experts e of weight * (gated(x @ gate_up[e].T) @ down[e].T).

    x                           (..., d).
    gate_up, down               (E, 2n, d) with the gate first, and (E, d, n). Either may be `Quantized`, or prepacked.
    top_k_index, top_k_weights  (..., k). An index that is negative, or E or more, adds nothing.
    activation                  "silu", "gelu", "gelu_tanh" or "relu", for activation(gate) * up. Or a function of
                                PyTorch's from all the first product's columns to the n that `down` takes.
    gate_up_bias, down_bias     (E, 2n) and (E, d).
    alternating                 With a named activation, the gate has the even columns.
    """
    if not isinstance(x, Tensor):
        options = {"gate_up_bias": gate_up_bias, "down_bias": down_bias, "alternating": alternating}
        node = recorded_by_fx(moe, x, gate_up, down, top_k_index, top_k_weights, activation, **options)
        if node is not None:
            return node
    layer = Experts(x, top_k_index, top_k_weights, gate_up_bias, down_bias, gate_up, down)
    check_experts(layer)
    columns, width = gate_up.shape[1], down.shape[2]
    if isinstance(activation, str):
        if activation not in ACTIVATIONS:
            raise unknown("activation", activation, ACTIVATIONS)
        if columns != 2 * width:
            raise InvalidInput(
                f"gate_up has shape {tuple(gate_up.shape)}, but down {tuple(down.shape)} takes {width} inputs, "
                f"so it needs {2 * width} rows for each expert: (E, 2n, d) and (E, d, n)"
            )
        return fused_experts(layer, NAMED_GATES[activation, "alternating" if alternating else "halves"])
    if not callable(activation):
        raise InvalidInput(f"activation must be a name or a function, not a {type(activation).__name__}")
    if alternating:
        raise InvalidInput("alternating is for a named activation, since a function picks its own columns; drop it")
    gate = while_compiling(traced_gate, activation, columns, width)
    return unfused_experts(layer, activation) if gate == UNFUSABLE else fused_experts(layer, gate)


def fused_experts(layer: Experts, gate: str) -> Tensor:
    (up, up_form), (down, down_form) = taken_apart(layer.up), taken_apart(layer.down)
    own = layer.x, layer.index, layer.weights, layer.up_bias, layer.down_bias
    return _LAYERS[isinstance(layer.up, FROZEN), isinstance(layer.down, FROZEN)](
        (*own, *up, *down), gate, up_form, down_form
    )


def check_experts(layer: Experts) -> None:
    x, index, weights, up_bias, down_bias, up, down = layer
    named = {"x": x, "top_k_weights": weights}
    for name, value in (("gate_up", up), ("down", down), ("gate_up_bias", up_bias), ("down_bias", down_bias)):
        if isinstance(value, FROZEN) and name in ("gate_up", "down"):
            check_axis(name, value)
        elif value is not None or name in ("gate_up", "down"):
            named[name] = value
    check_tensors(**named)
    if not isinstance(index, Tensor) or index.dtype not in (torch.int32, torch.int64):
        found = index.dtype if isinstance(index, Tensor) else type(index).__name__
        raise InvalidInput(f"top_k_index must be a tensor of int32 or int64, not {found}")
    for name, value in named.items():
        if value.dtype not in _TYPES:
            remedy = "; wrap fp8 weights and their scales in gemmsmith.Quantized" if value.element_size() == 1 else ""
            raise InvalidInput(f"{name} is {value.dtype}, but experts take real types of 16 bits or more{remedy}")
        if name in ("gate_up", "down") and value.dtype != x.dtype and autocast_type(x) is None:
            raise InvalidInput(f"x is {x.dtype} but {name} is {value.dtype}; convert one, or use torch.autocast")
    for name, value in (*named.items(), ("top_k_index", index)):
        if value.device != x.device:
            raise InvalidInput(f"x is on {x.device} but {name} is on {value.device}; move them to one device")
    _check_shapes(layer)


def _check_shapes(layer: Experts) -> None:
    x, index, weights, up_bias, down_bias, up, down = layer
    if up.ndim != 3 or down.ndim != 3 or up.shape[0] != down.shape[0] or up.shape[0] == 0:
        raise InvalidInput(
            f"gate_up has shape {tuple(up.shape)} and down {tuple(down.shape)}; "
            "they must be (E, 2n, d) and (E, d, n), for the same E experts"
        )
    if x.ndim < 2 or x.shape[-1] != up.shape[2]:
        raise InvalidInput(
            f"x has shape {tuple(x.shape)}, but gate_up {tuple(up.shape)} takes (tokens, {up.shape[2]}); "
            "pass weights that are stored as (E, d, 2n) as gate_up.mT"
        )
    if index.ndim != x.ndim or index.shape[:-1] != x.shape[:-1]:
        raise InvalidInput(f"top_k_index has shape {tuple(index.shape)}, but x {tuple(x.shape)}; give each token k")
    if weights.shape != index.shape:
        raise InvalidInput(f"top_k_weights has shape {tuple(weights.shape)}, but top_k_index {tuple(index.shape)}")
    for name, bias, weight in (("gate_up_bias", up_bias, up), ("down_bias", down_bias, down)):
        if bias is not None and tuple(bias.shape) != tuple(weight.shape[:2]):
            raise InvalidInput(f"{name} has shape {tuple(bias.shape)}; it must be {tuple(weight.shape[:2])}")


def _shapes(*given: Any) -> list[Tensor]:
    _, up_form, down_form, trains = given[COUNT:]
    x, index, _, _, _, up, down = Experts.of(given, up_form, down_form)
    y = x.new_empty((*x.shape[:-1], down.shape[1]))
    return [y, x.new_empty((index.numel(), up.shape[1]))] if trains else [y]


def _products(
    tensors: Tensors, gate: str, up_form: str, down_form: str, needed: Sequence[bool] | None
) -> list[Product]:
    layer = Experts.of(tensors, up_form, down_form)
    first, second = (Product(layer.index.numel(), *weight.shape[1:]) for weight in (layer.up, layer.down))
    if needed is None:
        return [first, second]
    passes_the_gate = any(needed[place] for place in (X, WEIGHTS, UP_BIAS, UP, DOWN))
    return [first] * (needed[X] + needed[UP]) + [second] * (passes_the_gate + needed[DOWN])


def _unfused(*given: Any) -> Tensor:
    gate, up_form, down_form = given[COUNT:]
    return unfused_experts(Experts.of(given, up_form, down_form), Gate.of(gate))


def _layer(up_is_frozen: bool, down_is_frozen: bool) -> Layer:
    """Autocast must leave fp8 weights as they are, so each case is a layer of its own."""
    parts = ", ".join(f"Tensor{'?' * (part != 'data')} {name}_{part}" for name in ("up", "down") for part in PARTS)
    return Layer(
        "moe" + "_quantized_up" * up_is_frozen + "_quantized_down" * down_is_frozen,
        tensors=f"Tensor x, Tensor index, Tensor weights, Tensor? up_bias, Tensor? down_bias, {parts}",
        settings="str gate, str up_form, str down_form",
        autocast=(X, UP_BIAS, DOWN_BIAS, *[UP] * (not up_is_frozen), *[DOWN] * (not down_is_frozen)),
        is_rowwise=True,
        forward=passes.forward,
        backward=passes.backward,
        shapes=_shapes,
        products=_products,
        unfused=_unfused,
    )


_LAYERS = {(up, down): _layer(up, down) for up in (False, True) for down in (False, True)}
