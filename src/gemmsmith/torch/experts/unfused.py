"""A layer of experts on differentiable grouped products and PyTorch's own functions.

It serves second derivatives, tangents and `torch.func`, and gate functions that cannot be fused.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from gemmsmith.torch.experts.passes import Experts
from gemmsmith.torch.frozen_weights import plain
from gemmsmith.torch.grouped import grouped_matmul


def unfused_experts(layer: Experts, gate: Callable[[Tensor], Tensor]) -> Tensor:
    x, index, weights, up_bias, down_bias, up, down = layer
    count, k = up.shape[0], index.shape[-1]
    experts, order = torch.where((index >= 0) & (index < count), index, count).flatten().sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(count, device=x.device, dtype=experts.dtype), right=True)
    is_taken = (experts < count).unsqueeze(1)

    def projected(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        product = grouped_matmul(rows, plain(weight, rows.dtype).transpose(1, 2), offsets)
        product = product if bias is None else product + bias[experts.clamp(max=count - 1)].to(product.dtype)
        return torch.where(is_taken, product, 0)

    z = projected(x.flatten(0, -2)[order // max(k, 1)], up, up_bias)
    rows = projected(gate(z), down, down_bias)
    weighted = rows * torch.where(is_taken, weights.flatten()[order].unsqueeze(1), 0)
    return weighted[order.argsort()].view(*index.shape, rows.shape[1]).sum(-2).to(rows.dtype)
