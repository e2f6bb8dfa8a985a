"""The launches of a layer of experts, outside autograd. A row is one of a token's k choices, sorted by expert.

    forward     offsets, tokens, positions              Two small kernels sort the choices.
                z = x[tokens] @ up.T, h = gate(z)       One product gathers, and stores z only for training.
                y = sum of w * (h @ down.T)[positions]  A product, and a kernel that sums each token's rows.
    backward    the tables again
                dz, w * h and dw from dy[tokens] @ down The epilogue reads z, so h @ down.T is never kept.
                ddown = dy[tokens].T @ (w * h)          Both gather along the summed axis.
                dup = dz.T @ x[tokens]
                dx = sum of (dz @ up)[positions]

Nothing is atomic, and the host reads no value, so results repeat bit for bit and a graph can capture both passes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith.torch.differentiable import Tensors, Wanted, as_rows
from gemmsmith.torch.experts.gates import gate_backward, gate_forward
from gemmsmith.torch.experts.tables import Routing, routed, sum_rows
from gemmsmith.torch.experts.weights import TURNED, put_together
from gemmsmith.torch.frozen_weights import PARTS, readable_beside
from gemmsmith.torch.replay import Launcher, replayed

# The positions of the layer's tensors. Each weight has five.
X, INDEX, WEIGHTS, UP_BIAS, DOWN_BIAS, UP = range(6)
DOWN = UP + len(PARTS)
COUNT = DOWN + len(PARTS)


class Experts(NamedTuple):
    x: Tensor
    index: Tensor
    weights: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None
    up: Any
    down: Any

    @staticmethod
    def of(tensors: Tensors, up_form: str, down_form: str) -> "Experts":
        up, down = put_together(tensors[UP:DOWN], up_form), put_together(tensors[DOWN:COUNT], down_form)
        return Experts._make((*tensors[:UP], up, down))

    def multipliable(self) -> "Experts":
        """Return it with weights that a kernel can multiply by x."""
        up, down = (readable_beside(each, self.x.dtype) for each in (self.up, self.down))
        return self._replace(up=up, down=down)


def _by_expert(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.unsqueeze(1)


def _with_dense_routing(tensors: Tensors) -> list[Any]:
    return [each.contiguous() if place in (INDEX, WEIGHTS) else each for place, each in enumerate(tensors)]


def forward(*given: Any) -> list[Tensor]:
    return replayed(_forward_pass, _with_dense_routing(given[:COUNT]), *given[COUNT:])


def _forward_pass(on: Launcher, *given: Any) -> list[Tensor]:
    gate, up_form, down_form, trains = given[COUNT:]
    x, index, weights, up_bias, down_bias, up, down = Experts.of(given, up_form, down_form).multipliable()
    offsets, tokens, positions, _ = routed(on, index, up.shape[0])
    fused = {"epilogue": gate_forward, "epilogue_args": {"gate": gate, "keeps": trains}, "out_dtype": x.dtype}
    h, *kept = on.grouped_matmul(as_rows(x), up.mT, offsets, rows=tokens, bias=_by_expert(up_bias), **fused)
    rows = on.grouped_matmul(h, down.mT, offsets, bias=_by_expert(down_bias), out_dtype=x.dtype)
    y = on.empty(x, (*x.shape[:-1], down.shape[1]))
    return [sum_rows(on, rows, positions, index.shape[-1], weights, y), *kept]


def backward(gradient: Tensor, tensors: Tensors, kept: Tensors, *settings: Any) -> list[Tensor | None]:
    *forms, wanted = settings
    return replayed(
        _backward_pass, (*_with_dense_routing(tensors), gradient.contiguous(), *kept), *forms, tuple(wanted)
    )


def _backward_pass(on: Launcher, *given: Any) -> list[Tensor | None]:
    gradient, z, gate, up_form, down_form, wanted = given[COUNT:]
    layer, dy = Experts.of(given, up_form, down_form).multipliable(), as_rows(gradient)
    routing = routed(on, layer.index, layer.up.shape[0], layer.weights)
    assert routing.weights is not None
    found: list[Tensor | None] = [None] * COUNT
    parts = _through_the_gate(on, layer, routing, dy, z, gate, wanted)
    if wanted[DOWN]:
        found[DOWN] = _sum_over_rows(on, routing, dy, parts["h"], wanted[DOWN], is_turned=down_form == TURNED)
    if wanted[DOWN_BIAS]:
        column = routing.weights.to(dy.dtype).unsqueeze(1)
        found[DOWN_BIAS] = _sum_over_rows(on, routing, dy, column, wanted[DOWN_BIAS], is_turned=False).squeeze(2)
    if wanted[UP]:
        found[UP] = _sum_over_rows(on, routing, as_rows(layer.x), parts["z"], wanted[UP], is_turned=up_form != TURNED)
    if wanted[UP_BIAS]:
        ones = dy.new_ones((len(z), 1))
        found[UP_BIAS] = on.grouped_matmul(parts["z"].t(), ones, routing.offsets, out_dtype=wanted[UP_BIAS]).squeeze(2)
    if wanted[X]:
        rows = on.grouped_matmul(parts["z"], layer.up, routing.offsets, out_dtype=dy.dtype)
        dx = on.empty(dy, layer.x.shape, wanted[X])
        found[X] = sum_rows(on, rows, routing.positions, layer.index.shape[-1], None, dx)
    if wanted[WEIGHTS]:
        dw = on.empty(dy, layer.weights.shape, wanted[WEIGHTS])
        found[WEIGHTS] = sum_rows(on, parts["w"], routing.positions, 1, None, dw)
    return found


def _through_the_gate(
    on: Launcher, layer: Experts, routing: Routing, dy: Tensor, z: Tensor, gate: str, wanted: Wanted
) -> dict[str, Tensor]:
    """Return those results of `gate_backward` that the wanted gradients need."""
    users: dict[str, Sequence[int]] = {"z": (X, UP, UP_BIAS), "h": (DOWN,), "w": (WEIGHTS,)}
    if not (gives := "".join(name for name in users if any(wanted[place] for place in users[name]))):
        return {}
    assert routing.weights is not None
    of_bias, gathered = None, {"offsets": routing.offsets, "rows": routing.tokens}
    if "w" in gives and layer.down_bias is not None:
        column = layer.down_bias.to(dy.dtype).unsqueeze(2)
        wide = torch.promote_types(dy.dtype, torch.float32)
        of_bias = on.grouped_matmul(dy, column, out_dtype=wide, **gathered).squeeze(1)
    arguments = {"gate": gate, "z": z, "weights": routing.weights.unsqueeze(1), "of_bias": of_bias, "gives": gives}
    of_matrices = None if gives == "w" else dy.dtype  # The router's gradient alone is no matrix.
    fused = {"epilogue": gate_backward, "epilogue_args": arguments, "out_dtype": of_matrices}
    return dict(zip(gives, on.grouped_matmul(dy, layer.down, **gathered, **fused), strict=True))


def _sum_over_rows(
    on: Launcher, routing: Routing, of_tokens: Tensor, of_rows: Tensor, dtype: torch.dtype, *, is_turned: bool
) -> Tensor:
    """Return each expert's of_tokens[tokens].T @ of_rows, or its transpose."""
    a, b, side = (of_rows, of_tokens, "b") if is_turned else (of_tokens, of_rows, "a")
    return on.grouped_matmul(a.t(), b, routing.offsets, rows=routing.tokens, rows_of=side, out_dtype=dtype)
