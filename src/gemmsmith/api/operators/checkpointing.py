"""Selective checkpointing of our operators, by policies that were written for PyTorch's.

Policies name `aten.mm` and `aten.addmm`, and would recompute everything of ours. So where a policy shows no wish to
save one of our operators, it is asked about the stock products that the operator stands for.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import checkpoint
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

_INDIFFERENT = (False, CheckpointPolicy.PREFER_RECOMPUTE)


class Product(NamedTuple):
    """The sizes of one of an operator's products. A batch counts as further rows."""

    m: int
    n: int
    k: int
    has_bias: bool = False


def follow_policies_for_products(operator: Any, products: Callable[..., Sequence[Product]], library: Any) -> None:
    def rule(mode: Any, function: Any, types: Any, arguments: Sequence[Any], options: Any) -> Any:
        policy = mode.policy_fn
        like = next(each for each in tree_leaves(arguments) if isinstance(each, Tensor))
        stock_calls = [_stock_call(product, like) for product in products(*arguments)]

        def extended(context: Any, asked: Any, *given: Any, **named: Any) -> Any:
            answer = policy(context, asked, *given, **named)
            if asked is not operator or answer not in _INDIFFERENT:
                return answer
            # A policy may count the products that it sees, so it is asked about every one.
            answers = [policy(context, *call) for call in stock_calls]
            return next((each for each in answers if each not in _INDIFFERENT), answer)

        mode.policy_fn = extended
        try:
            return mode.__torch_dispatch__(function, types, arguments, options)
        finally:
            mode.policy_fn = policy

    def rule_if_asking(mode: Any, function: Any, types: Any, arguments: Sequence[Any], options: Any) -> Any:
        if hasattr(mode, "policy_fn"):
            return rule(mode, function, types, arguments, options)
        return mode.__torch_dispatch__(function, types, arguments, options)

    torch.library.register_torch_dispatch(operator, checkpoint._CachingTorchDispatchMode, rule, lib=library)
    # Older releases ask the policy again while they recompute.
    torch.library.register_torch_dispatch(operator, checkpoint._CachedTorchDispatchMode, rule_if_asking, lib=library)


def _stock_call(product: Product, like: Tensor) -> tuple[Any, ...]:
    """Return the operator and its arguments, which have the right shapes and no memory."""
    m, n, k, has_bias = product
    bias, a, b = (torch.empty(shape, dtype=like.dtype, device="meta") for shape in ((n,), (m, k), (k, n)))
    return (torch.ops.aten.addmm.default, bias, a, b) if has_bias else (torch.ops.aten.mm.default, a, b)
