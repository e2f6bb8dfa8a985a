"""The launches of a linear layer and its cross-entropy, for a chunk of tokens at a time.

With z the logits of one token, t its target, and any offset o:

    E = exp(z - o)       S = sum of E       loss = log(S) + o - z[t]       dz = (E - S * onehot(t)) / S

One product writes E and S. One element of each row of E is then corrected, and both gradients are products of that
matrix, with 1 / S on the other operand or in the epilogue. So there are three products, and no pass over the logits.

The offset is z[t], which a small product gives beforehand. bf16 has the range for that unless a token's loss is above
`MOST_LOSS`. Then two more products, which otherwise find no rows to work on, redo the chunk with the log-sum-exp as
its offset. f16 lacks the range, and always takes that way. `kernels/loss.py` does the work for each token.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import gemmsmith
from gemmsmith.arithmetic import round_up
from gemmsmith.kernels.loss import LossForm
from gemmsmith.problem import dtype_named
from gemmsmith.runtime import loss
from gemmsmith.torch.modes import precision
from gemmsmith.torch.replay import Launcher, replayed
from gemmsmith.torch.tables import launch, type_of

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
    acc: Any, *, offset: Any, cap: Any, floor: Any, stores: bool, sums_logits: bool, gives_logits: bool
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


class Settings(NamedTuple):
    ignore_index: int
    smoothing: float
    cap: float | None


class Chunk(NamedTuple):
    """Some tokens, and the arrays that their pass fills. All are dense but x."""

    x: Tensor
    targets: Tensor
    losses: Tensor
    factors: Tensor  # Each token's row of the matrix, times this, is the gradient of its loss.
    matrix: Tensor | None  # Of the padded width, for the gradients.
    logits: Tensor | None = None  # Capped.

    def part(self, cut: slice, matrix: Tensor | None) -> "Chunk":
        return Chunk(self.x[cut], self.targets[cut], self.losses[cut], self.factors[cut], matrix)


def _takes_two_products(chunk: Chunk, settings: Settings) -> bool:
    """A cap's slope multiplies the smoothing term too, which must then be subtracted before the store."""
    return chunk.matrix is not None and (chunk.x.dtype is torch.float16 or bool(settings.smoothing and settings.cap))


def _subtracts_afterwards(chunk: Chunk, settings: Settings) -> bool:
    return chunk.matrix is not None and settings.smoothing > 0 and not _takes_two_products(chunk, settings)


def _fill(on: Launcher, *given: Any) -> list[Tensor]:
    """Write a chunk's arrays, which come first. The `own` parameters are those of each token's class."""
    *arrays, weight, bias, classes, own_weights, own_biases, settings = given
    chunk = Chunk(*arrays)
    x, tokens = chunk.x, len(chunk.x)
    _, smoothing, cap = settings
    picked, offsets, sums = (on.empty(chunk.losses, (tokens,)) for _ in range(3))
    form = LossForm(dtype_named(sums.dtype), type_of(chunk.matrix), bias is not None, cap is not None, smoothing > 0)

    # The targets' logits are the diagonals of small products, and so are summed as the other logits are.
    block = math.gcd(tokens, _DIAGONAL_BLOCK)
    own, weights = (each.unflatten(0, (-1, block)) for each in (x, own_weights))
    read = {"squares": on.matmul(own, weights.mT, out_dtype=sums.dtype), "biases": own_biases}
    launch(on, read, {"picked": picked, "offsets": offsets}, loss.picking, form, tokens, block, cap)

    logit_sums = on.empty(sums, (tokens,)) if smoothing else None
    _exponentiate(on, chunk, weight, bias, offsets, sums, logit_sums, settings)
    if chunk.matrix is not None and _subtracts_afterwards(chunk, settings):
        stored = chunk.matrix[:, : len(weight)]
        torch.sub(stored, sums[:, None], alpha=smoothing / len(weight), out=stored)

    read = {"targets": chunk.targets, "classes": classes, "picked": picked}
    read |= {"offsets": offsets, "sums": sums, "logit_sums": logit_sums}
    written = {"losses": chunk.losses, "factors": chunk.factors, "matrix": chunk.matrix}
    launch(on, read, written, loss.finishing, form, tokens, len(weight), padded_classes(weight), *settings)
    return []


def _exponentiate(
    on: Launcher,
    chunk: Chunk,
    weight: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    sums: Tensor,
    logit_sums: Tensor | None,
    settings: Settings,
) -> None:
    """Write E and S. The offsets start as the targets' logits, and become the log-sum-exps where those would not do."""
    x, is_exact = chunk.x, _takes_two_products(chunk, settings)
    _, smoothing, cap = settings
    stored = None if chunk.matrix is None else chunk.matrix[:, : len(weight)]
    headroom = F16_HEADROOM if x.dtype is torch.float16 else 0.0
    floor = smoothing / len(weight) * math.exp(headroom) if is_exact and smoothing else None
    finding = {"epilogue": _log_sums, "epilogue_args": {"cap": cap, "headroom": headroom}, "out": offsets}

    def summing(logits: Tensor | None) -> dict[str, Any]:
        wanted = {"stores": stored is not None, "sums_logits": smoothing > 0, "gives_logits": logits is not None}
        return {
            "epilogue": _exponentials,
            "epilogue_args": {"offset": offsets, "cap": cap, "floor": floor, **wanted},
            "out": tuple(each for each in (stored, sums, logit_sums, logits) if each is not None),
        }

    if is_exact:
        on.matmul(x, weight.t(), bias=bias, **finding)
    on.matmul(x, weight.t(), bias=bias, **summing(chunk.logits))
    if not is_exact:
        ends = on.empty(sums, (1,), torch.int32)
        launch(on, {"sums": sums}, {"ends": ends}, loss.overflow_finding, type_of(sums), len(x))
        for options in (finding, summing(None)):
            on.grouped_matmul(x, weight.t()[None], ends, bias=bias, **options)


def _average(on: Launcher, losses: Tensor, targets: Tensor, ignore_index: int) -> list[Tensor]:
    written = {"mean": on.empty(losses, ()), "share": on.empty(losses, ())}
    read = {"losses": losses, "targets": targets}
    launch(on, read, written, loss.averaging, type_of(losses), len(losses), ignore_index)
    return [*written.values()]


def mean_and_share(losses: Tensor, targets: Tensor, ignore_index: int) -> list[Tensor]:
    """Return the mean loss of the tokens that count, and each one's share of it."""
    return replayed(_average, (losses, targets), ignore_index)


@dataclass(frozen=True)
class Head:
    """The layer's parameters and settings."""

    weight: Tensor
    bias: Tensor | None
    settings: Settings

    def _matmul(self, a: Tensor, b: Tensor, **options: Any) -> Any:
        return gemmsmith.matmul(a, b, precision=precision(a), **options)

    def fill(self, chunk: Chunk) -> None:
        """Write the chunk's arrays. It has at least one token."""
        classes = chunk.targets.clamp(0, self.weight.shape[0] - 1)
        biases = None if self.bias is None else self.bias.index_select(0, classes).to(chunk.losses.dtype)
        tensors = *chunk, self.weight, self.bias, classes, self.weight.index_select(0, classes), biases
        if _subtracts_afterwards(chunk, self.settings):  # PyTorch does that, so it cannot be replayed.
            _fill(Launcher(precision(chunk.x)), *tensors, self.settings)
        else:
            replayed(_fill, tensors, self.settings)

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
        matrix, scale = matrix[:, : self.weight.shape[0]], None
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
