"""Whether a block is expected to run faster on our kernels than under Inductor.

    gain = the time of the passes over memory that fusion saves
           - our expected shortfall on the bare products
           - a charge for the host's time in an operator, unless a CUDA graph hides that

On Hopper, our long 16-bit products are about level with cuBLAS's, and our short ones are ahead. On other chips nothing
has been measured, so a block must pay for a wide margin. Times are in microseconds, at an H100's rates.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gemmsmith.api.dispatch.devices import EMULATED_WORK
from gemmsmith.errors import Error
from gemmsmith.runtime import open_device
from gemmsmith.torch.fusion.blocks import Block
from gemmsmith.torch.fusion.losses import Loss
from gemmsmith.torch.fusion.nodes import example
from gemmsmith.torch.routes import is_dense

BYTES_PER_MICROSECOND, FLOPS_PER_MICROSECOND = 3e6, 7e8
SHORTFALL = {"sm_90a": 0.015}  # Of the products' time.
UNMEASURED_SHORTFALL = 0.15
SHORT_ROWS, SHORT_LEAD = 256, 0.1  # Up to so many rows, Hopper's kernels save that share of reading the weights.
# The charge for an operator's host time: without a backward pass, and with one. It is about a third of what the host
# spends beyond Inductor's own calls, since the host is usually ahead of the GPU.
BLOCK_HOST_TIME, LOSS_HOST_TIME = (10, 40), (300, 400)
MOST_EMULATED_WORK = EMULATED_WORK // 64
_ALIGNED_COLUMNS = 8
# How many times the hidden activations are not read or written: without a backward pass, and with one.
_SAVED_PASSES = {"linear": (2, 0), "mlp": (2, 3), "gated": (4, 4), "packed": (4, 4)}
# The same for logits that only the loss uses, and for those that are returned. The latter's gradient is zeros.
_SAVED_LOGITS, _SAVED_RETURNED_LOGITS = (2, 3), (1, 4)


@dataclass(frozen=True, kw_only=True)
class Work:
    """What a block or a loss amounts to."""

    rows: int
    weights: list[tuple[int, int]]  # Their output and input features.
    trains: bool
    saved_elements: int  # For each row.
    host_time: float


def gain(work: Work, target: str) -> float:
    """Return the microseconds that we expect to save in 16 bits, which may be negative."""
    weights = sum(n * k for n, k in work.weights) * (3 if work.trains else 1)
    saved = 2 * work.rows * work.saved_elements / BYTES_PER_MICROSECOND
    reading, multiplying = 2 * weights / BYTES_PER_MICROSECOND, 2 * work.rows * weights / FLOPS_PER_MICROSECOND
    if target in SHORTFALL and work.rows <= SHORT_ROWS:
        return saved + SHORT_LEAD * reading - work.host_time
    return saved - SHORTFALL.get(target, UNMEASURED_SHORTFALL) * max(reading, multiplying) - work.host_time


def is_expected_to_win(block: Block, *, is_captured: bool) -> bool:
    x, result = example(block.layers[0].x), example(block.nodes[-1])
    tensors = [x, result, *(example(layer.weight) for layer in block.layers)]
    tensors += [] if block.residual is None else [example(block.residual)]
    if not all(isinstance(each, Tensor) and is_dense(each) for each in tensors):
        return False
    weights = [(_likely(layer.shape[0]), _likely(layer.shape[1])) for layer in block.layers]
    trains = result.requires_grad
    hidden = weights[-1][1] if block.kind != "linear" else weights[0][0]
    saved = hidden * (_SAVED_PASSES[block.kind][trains] if block.activation else 0)
    saved += weights[-1][0] * (block.residual is not None)
    is_returned = any(user.op == "output" for user in block.nodes[-1].users)
    if is_returned and not trains and weights[-1][0] % _ALIGNED_COLUMNS:  # Inductor pads it, and then copies it back.
        saved += 2 * weights[-1][0]
    host_time = 0 if is_captured else BLOCK_HOST_TIME[trains]
    work = Work(rows=_rows(x), weights=weights, trains=trains, saved_elements=saved, host_time=host_time)
    return _wins(work, result, (torch.float16, torch.bfloat16))


def is_loss_expected_to_win(loss: Loss, *, is_captured: bool) -> bool:
    """In float16, or with a cap and smoothing, the loss takes a fourth product, which nothing pays for."""
    x, weight, logits = (example(each) for each in (loss.head.x, loss.head.weight, loss.head.result))
    if not all(map(is_dense, (x, weight, logits))) or (loss.options["soft_cap"] and loss.options["label_smoothing"]):
        return False
    classes, features = map(_likely, loss.head.shape)
    trains = logits.requires_grad
    passes = (_SAVED_RETURNED_LOGITS if loss.logits else _SAVED_LOGITS)[trains]
    passes -= 2 * (trains and bool(loss.options["label_smoothing"]))  # It is subtracted in a pass of its own.
    host_time = LOSS_HOST_TIME[trains] / (4 if is_captured else 1)  # Its small kernels take the GPU some time too.
    work = Work(
        rows=_rows(x),
        weights=[(classes, features)],
        trains=trains,
        saved_elements=passes * classes,
        host_time=host_time,
    )
    return _wins(work, logits, (torch.bfloat16,))


def _wins(work: Work, result: Tensor, types: tuple[torch.dtype, ...]) -> bool:
    if result.device.type == "cpu":  # For tests with no GPU. A model that is meant for the CPU stays with Inductor.
        return all(0 < work.rows * n * k <= MOST_EMULATED_WORK for n, k in work.weights) and result.dtype.itemsize > 1
    if not result.is_cuda or result.dtype not in types or not work.rows:
        return False
    try:
        device = open_device(device=f"{'hip' if torch.version.hip else 'cuda'}:{result.device.index}")
    except Error:  # We have no kernels for it.
        return False
    return gain(work, device.target.name) > 0


def _rows(x: Tensor) -> int:
    return math.prod(map(_likely, x.shape[:-1]))


def _likely(size: Any) -> int:
    """Return a dynamic size as it was when traced, with no guard on it. One that depends on data counts as 0."""
    return size if isinstance(size, int) else int(size.node.hint or 0)
