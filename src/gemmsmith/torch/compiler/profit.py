"""Whether a block is expected to run faster on our kernels than under Inductor.

    gain = the time of the passes over memory that fusion saves - our expected shortfall on the bare products

On Hopper, our short 16-bit products are ahead of cuBLAS. Among long ones some are level and some behind: on an H100,
taking Llama-8B's MLPs, which save 3% in training, lost time, and taking ViT-B's, which save 15%, gained. Unaligned
sizes earn nothing, since Inductor pads them within its own passes. On other chips nothing has been measured, so a
block must pay for a wider margin.
"""

import math
from typing import Any

import torch
from torch import Tensor

from gemmsmith.api.dispatch.devices import EMULATED_WORK
from gemmsmith.errors import Error
from gemmsmith.runtime import Device, open_device
from gemmsmith.torch.fusion.blocks import Block
from gemmsmith.torch.fusion.losses import Loss
from gemmsmith.torch.fusion.nodes import example
from gemmsmith.torch.routes import is_dense

SHORTFALL = {"sm_90a": 0.09}  # Of the products' time.
UNMEASURED_SHORTFALL = 0.15
FLOPS_PER_BYTE = 230  # Where a 16-bit product takes as long as a pass over memory, on an H100. Others are similar.
SHORT_ROWS = 256
MOST_EMULATED_WORK = EMULATED_WORK // 64
# How many times the hidden activations are not read or written: without a backward pass, and with one.
_SAVED_PASSES = {"linear": (2, 0), "mlp": (2, 3), "gated": (4, 4), "packed": (4, 4)}


def is_expected_to_win(block: Block) -> bool:
    x, result = example(block.layers[0].x), example(block.nodes[-1])
    tensors = [x, result, *(example(layer.weight) for layer in block.layers)]
    tensors += [] if block.residual is None else [example(block.residual)]
    if not all(isinstance(each, Tensor) and is_dense(each) for each in tensors):
        return False
    rows = math.prod(map(_likely, x.shape[:-1]))
    shapes = [tuple(map(_likely, layer.shape)) for layer in block.layers]
    if x.device.type == "cpu":  # For tests with no GPU. A model that is really meant for the CPU stays with Inductor.
        return all(0 < rows * n * k <= MOST_EMULATED_WORK for n, k in shapes) and result.dtype.itemsize > 1
    if not x.is_cuda or result.dtype not in (torch.float16, torch.bfloat16) or not (device := _device(x)):
        return False
    if device.target.name in SHORTFALL and 0 < rows <= SHORT_ROWS:
        return True
    trains = result.requires_grad
    hidden = shapes[-1][1] if block.kind != "linear" else shapes[0][0]
    saved = hidden * (_SAVED_PASSES[block.kind][trains] if block.activation else 0)
    saved += shapes[-1][0] * (block.residual is not None)
    flops = (3 if trains else 1) * sum(2 * n * k for n, k in shapes)
    shortfall = SHORTFALL.get(device.target.name, UNMEASURED_SHORTFALL)
    return bool(saved * result.dtype.itemsize > shortfall * flops / FLOPS_PER_BYTE)


def is_loss_expected_to_win(loss: Loss) -> bool:
    x, weight, logits = (example(each) for each in (loss.head.x, loss.head.weight, loss.head.result))
    if not all(map(is_dense, (x, weight, logits))):
        return False
    size = math.prod(map(_likely, logits.shape))
    if x.device.type == "cpu":
        return 0 < size * _likely(x.shape[-1]) <= MOST_EMULATED_WORK and logits.dtype.itemsize > 1
    return bool(x.is_cuda and logits.dtype is torch.bfloat16 and size >= 2**26 and _device(x))


def _likely(size: Any) -> int:
    """A dynamic size as it was when traced, with no guard on it. One that depends on data counts as 0."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def _device(tensor: Tensor) -> Device | None:
    try:
        return open_device(device=f"{'hip' if torch.version.hip else 'cuda'}:{tensor.device.index}")
    except Error:  # We have no kernels for it.
        return None
