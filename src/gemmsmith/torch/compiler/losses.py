"""Putting the fused loss in the place of a head and its cross-entropy, in a graph that may return the logits too.

A compiled graph is given a gradient for each result that could have one. For logits that nobody differentiates, that
is a matrix of zeros, which is filled, read and added. So our graph returns them with no gradient, and returns the
head's operands beside them. Outside the graph they are tied to those again, where an absent gradient costs nothing.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph

from gemmsmith.torch.cross_entropy import linear_cross_entropy, loss_and_logits
from gemmsmith.torch.fusion.losses import Loss
from gemmsmith.torch.fusion.nodes import example
from gemmsmith.torch.fusion.rewriting import erase, weight_of
from gemmsmith.torch.layers import linear


class Returned(NamedTuple):
    """Logits among a graph's results. The head's operands follow the graph's own results."""

    places: list[int]
    operands: int  # x, the weight and any bias.
    product_type: torch.dtype
    factor: float
    cap: float | None


def replace_loss(graph: Graph, loss: Loss) -> Returned | None:
    head, result, output = loss.head, loss.nodes[-1], graph.output_node()
    with graph.inserting_before(result):
        operands = [head.x, weight_of(graph, head), *([head.bias] if head.bias else [])]
        types = [example(each).dtype for each in (result, loss.logits) if each]
        call = graph.call_function(_fused, (loss.target, loss.factor, types, *operands), loss.options)
        for index, stock in enumerate(each for each in (result, loss.logits) if each):
            ours = graph.call_function(operator.getitem, (call, index))
            ours.meta = dict(stock.meta)
            stock.replace_all_uses_with(ours, lambda user: user not in loss.nodes)
    returned = None
    if loss.logits:
        places = [place for place, each in enumerate(output.args[0]) if each is ours]
        returned = Returned(places, len(operands), example(head.result).dtype, loss.factor, loss.options["soft_cap"])
        with graph.inserting_before(call):  # The graph may go on to overwrite x. If it does not, Inductor drops this.
            operands[0] = graph.call_method("clone", (head.x,))
        output.args = ((*output.args[0], *operands),)
    erase(graph, loss.nodes)
    return returned


def _scaled(factor: float, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Any, ...]:
    if math.isclose(factor, 1, rel_tol=1e-12):
        return x, weight, bias
    return x * factor, weight, None if bias is None else bias * factor


def _fused(target: Tensor, factor: float, types: Sequence[torch.dtype], *operands: Tensor, **options: Any) -> Any:
    """Return the loss, and the logits if there is a second of `types`."""
    x, weight, bias = _scaled(factor, *operands)
    arguments = x, weight, target.reshape(x.shape[:-1]), bias
    loss, *logits = (
        loss_and_logits(*arguments, **options) if types[1:] else [linear_cross_entropy(*arguments, **options)]
    )
    loss = loss.flatten() if options["reduction"] == "none" else loss
    return [each.to(dtype) for each, dtype in zip((loss, *logits), types, strict=True)]


def with_logits_tied(compiled: Callable[..., Any], returned: Returned) -> Callable[..., Any]:
    def run(*inputs: Any) -> list[Any]:
        given = compiled(*inputs)
        results, operands = list(given[: -returned.operands]), given[-returned.operands :]
        logits = _Tied.apply(returned, [results[returned.places[0]]], *operands)
        for place in returned.places:
            results[place] = logits
        return results

    return run


class _Tied(torch.autograd.Function):  # type: ignore[misc]
    """The logits come in a list. As an argument of their own they would count as a view, which cannot be written."""

    @staticmethod
    def forward(context: Any, returned: Returned, logits: list[Tensor], *operands: Tensor) -> Tensor:
        context.returned = returned
        context.save_for_backward(*operands)
        return logits[0].detach()

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        returned, needed = context.returned, context.needs_input_grad[2:]
        operands = [
            each.detach().requires_grad_(is_needed)
            for each, is_needed in zip(context.saved_tensors, needed, strict=True)
        ]
        with torch.enable_grad(), torch._C._DisableAutocast():
            logits = linear(*_scaled(returned.factor, *(each.to(returned.product_type) for each in operands)))
            logits = logits if returned.cap is None else returned.cap * torch.tanh(logits / returned.cap)
        sources = [each for each in operands if each.requires_grad]
        found = iter(torch.autograd.grad(logits, sources, gradient.to(logits.dtype)))
        return None, None, *(next(found) if is_needed else None for is_needed in needed)
