"""The launches of a linear layer and its cross-entropy, for a chunk of tokens at a time.

With z the logits of one token, t its target, and any offset o:

    E = exp(z - o)       S = sum of E       loss = log(S) + o - z[t]       dz = (E - S * onehot(t)) / S

One product writes E and S. One element of each row of E is then corrected, and both gradients are products of that
matrix, with 1 / S on the other operand or in the epilogue. So there are three products, and no pass over the logits.

The offset is z[t], which a small product gives beforehand. bf16 has the range for that unless a token's loss is above
`MOST_LOSS`. Then two more products, which otherwise find no rows to work on, redo the chunk with the log-sum-exp as
its offset. f16 lacks the range, and always takes that way.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import gemmsmith
from gemmsmith.arithmetic import round_up
from gemmsmith.torch.modes import precision

MOST_LOSS = 60  # 1 / S times an activation and a token's share of the mean must stay a normal number.
F16_HEADROOM = 14 * math.log(2)  # It lifts small probabilities clear of f16's underflow.
_ROW_MULTIPLE = 64  # Elements, so that rows of E are whole cache lines.
_DIAGONAL_BLOCK = 64


def _logits(acc: Any, cap: Any) -> tuple[Any, Any]:
    """Return the capped logits, and their derivative."""
    if cap is None:
        return acc, None
    squashed = np.tanh(acc / cap)
    return cap * squashed, 1 - squashed * squashed


def _log_sums(acc: Any, *, cap: Any, headroom: Any) -> Any:
    return np.logaddexp.reduce(_logits(acc, cap)[0], axis=-1) - headroom


def _exponentials(
    acc: Any, *, offset: Any, cap: Any, floor: Any, stores: bool, sums_logits: bool, gives_logits: bool = False
) -> Any:
    logits, slope = _logits(acc, cap)
    exponentials = np.exp(logits - offset[:, None])
    stored = exponentials if floor is None else exponentials - floor
    stored = stored if slope is None else stored * slope
    return (
        *[stored] * stores,
        exponentials.sum(-1),
        *([logits.sum(-1)] if sums_logits else []),
        *[logits] * gives_logits,
    )


def padded_classes(weight: Tensor) -> int:
    return round_up(weight.shape[0], _ROW_MULTIPLE)


def wide_type(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype is torch.float64 else torch.float32


class Chunk(NamedTuple):
    losses: Tensor
    sums: Tensor  # S. Each token's row of the matrix, over this, is the gradient of its loss.


@dataclass(frozen=True)
class Head:
    """The layer's parameters and settings. Its methods take a chunk of rows, and targets that are in range."""

    weight: Tensor
    bias: Tensor | None
    smoothing: float
    cap: float | None

    def _matmul(self, a: Tensor, b: Tensor, **options: Any) -> Any:
        return gemmsmith.matmul(a, b, precision=precision(a), **options)

    def _target_logits(self, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor | None]:
        """They are the diagonals of small products, and so are summed as the other logits are."""
        block = math.gcd(len(x), _DIAGONAL_BLOCK)
        own, weights = (each.unflatten(0, (-1, block)) for each in (x, self.weight.index_select(0, target)))
        logits = self._matmul(own, weights.mT, out_dtype=wide_type(x)).diagonal(0, 1, 2).flatten()
        logits = logits if self.bias is None else logits + self.bias.index_select(0, target)
        if self.cap is None:
            return logits, None
        squashed = torch.tanh(logits / self.cap)
        return self.cap * squashed, 1 - squashed * squashed

    def losses(self, x: Tensor, target: Tensor, matrix: Tensor | None, logits: Tensor | None = None) -> Chunk:
        """A `matrix`, of the padded width, is filled for the gradients, and `logits` with the capped logits."""
        classes, smoothing = len(self.weight), self.smoothing
        picked, slope = self._target_logits(x, target)
        offset = picked.clone(memory_format=torch.contiguous_format)
        sums, *logit_sums = (torch.empty_like(offset) for _ in range(1 + bool(smoothing)))
        stored = [] if matrix is None else [matrix[: len(x), :classes]]
        # A cap's slope multiplies the smoothing term too, which must then be subtracted before the store.
        is_exact = bool(stored) and (x.dtype is torch.float16 or bool(smoothing and self.cap))
        headroom = F16_HEADROOM if x.dtype is torch.float16 else 0.0
        floor = smoothing / classes * math.exp(headroom) if is_exact and smoothing else None
        arguments = {
            "offset": offset,
            "cap": self.cap,
            "floor": floor,
            "stores": bool(stored),
            "sums_logits": bool(smoothing),
        }
        finding = {"epilogue": _log_sums, "epilogue_args": {"cap": self.cap, "headroom": headroom}, "out": offset}
        summing: dict[str, Any] = {
            "epilogue": _exponentials,
            "epilogue_args": arguments,
            "out": (*stored, sums, *logit_sums),
        }
        first = summing
        if logits is not None:
            first = summing | {"epilogue_args": arguments | {"gives_logits": True}, "out": (*summing["out"], logits)}
        for options in (finding, first) if is_exact else (first,):
            self._matmul(x, self.weight.t(), bias=self.bias, **options)
        if not is_exact:
            ends = ((sums.amax(0, keepdim=True) < math.exp(MOST_LOSS)).logical_not_() * len(x)).int()
            for options in (finding, summing):
                gemmsmith.grouped_matmul(
                    x, self.weight.t()[None], ends, bias=self.bias, precision=precision(x), **options
                )
        if stored:
            own = torch.add((picked - offset).exp_(), sums, alpha=smoothing - 1 - smoothing / classes)
            if smoothing and not is_exact:
                torch.sub(stored[0], sums[:, None], alpha=smoothing / classes, out=stored[0])
            stored[0].scatter_(1, target[:, None], (own if slope is None else own * slope).to(x.dtype)[:, None])
        mean = torch.lerp(picked, logit_sums[0] / classes, smoothing) if smoothing else picked
        return Chunk(sums.log().add_(offset - mean), sums)

    def add_gradients(
        self,
        x: Tensor,
        matrix: Tensor,
        factor: Tensor,
        into: list[Any],
        earlier: list[Any],
        times: Tensor | None = None,
    ) -> None:
        """Write the gradients of x, the weight and the bias `into` those arrays that are not None.

        Each token's row of the matrix is multiplied by its `factor`. To the parameters' gradients are added the
        `earlier` ones, where there are any, `times` a number.
        """
        matrix, scale = matrix[: len(x), : len(self.weight)], None
        if into[0] is not None:
            self._matmul(matrix, self.weight, scale_a=factor[:, None], out=into[0])
        if x.dtype is torch.float16:  # It cannot hold factors this small, so their common size goes in the epilogue.
            scale = factor.abs().amax().clamp_(min=torch.finfo(factor.dtype).tiny)
            factor = factor / scale

        def add(a: Tensor, b: Tensor, out: Tensor, before: Tensor | None) -> None:
            added = {} if before is None else {"c": before, "beta": 1, "scale_c": times}
            self._matmul(a, b, scale_a=scale, out=out, **added)

        if into[1] is not None:
            add(matrix.t(), torch.mul(x, factor[:, None], out=x.new_empty(x.shape)), into[1], earlier[1])
        if into[2] is not None:
            add(factor.to(x.dtype), matrix, into[2], earlier[2])
