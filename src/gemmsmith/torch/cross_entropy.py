"""`linear_cross_entropy`: a language model's last layer and its loss, without keeping all the logits.

Tokens go through `softmax_passes` a chunk at a time. The first chunk's matrix is made last, and is kept for the
backward pass. The later chunks share another, which is freed before that. Their gradients are summed during the forward
pass, and are scaled in the first chunk's products, once the loss's own gradient is known. Only with reduction="none" is
that impossible, and their matrices are made again.

For the compiler's back end, the first product can write the logits too. Chunks would then save little, so there is one.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gemmsmith.api.operators.checkpointing import Product
from gemmsmith.arithmetic import ceil_div, round_up
from gemmsmith.errors import InvalidInput, unknown
from gemmsmith.torch.differentiable import Layer, Tensors, with_shape
from gemmsmith.torch.layers import check_layer
from gemmsmith.torch.modes import check_tensors, recorded_by_fx
from gemmsmith.torch.products import unfused_linear
from gemmsmith.torch.softmax_passes import Chunk, Head, Settings, mean_and_share, padded_classes, wide_type

REDUCTIONS = ("mean", "sum", "none")
CHUNK_BYTES = 2**30  # Of a chunk's matrix, at the most. Up to half of this, all tokens are one chunk.
CHUNK_STEP = 512


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    *,
    label_smoothing: float = 0.0,
    soft_cap: float | None = None,
) -> Tensor:
    """Return the cross-entropy of the logits x @ weight.T + bias, first capped to soft_cap * tanh(z / soft_cap).

    x is (..., d), weight is (classes, d), and target holds a class for each token. The loss is float32, or float64 for
    float64 inputs. A target that is out of range is refused on the CPU, and gives a loss of NaN on a GPU.
    """
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)):
        options = {"label_smoothing": label_smoothing, "soft_cap": soft_cap}
        node = recorded_by_fx(linear_cross_entropy, x, weight, target, bias, ignore_index, reduction, **options)
        if node is not None:
            return node
    return _LOSS(
        (x, weight, bias, target),
        *_settings(x, weight, target, bias, ignore_index, reduction, label_smoothing, soft_cap),
        False,
    )


def loss_and_logits(
    x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor]:
    """Return `linear_cross_entropy`, and the capped logits, which have no gradient. Every option must be given."""
    loss, *_, logits = _LOSS.with_kept((x, weight, bias, target), *_settings(x, weight, target, bias, **options), True)
    return loss, logits


def _settings(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    soft_cap: float | None,
) -> tuple[Any, ...]:
    """Check the arguments, and return the layer's settings but for the last."""
    check_tensors(x=x, weight=weight)
    check_layer("", weight, bias)
    if x.is_complex() or x.ndim == 0 or x.shape[-1] != weight.shape[1] or weight.shape[0] == 0:
        raise InvalidInput(
            f"x must be real, of shape (..., d), and weight of shape (classes, d), "
            f"not {x.dtype} of {tuple(x.shape)} and {tuple(weight.shape)}"
        )
    if not isinstance(target, Tensor) or target.dtype not in (torch.int64, torch.int32) or target.shape != x.shape[:-1]:
        raise InvalidInput(f"target must be a tensor of int64 or int32 classes, of shape {tuple(x.shape[:-1])}")
    if ignore_index != int(ignore_index) or not -(2**63) <= ignore_index < 2**63:
        raise InvalidInput(f"ignore_index={ignore_index} must be an int64, as the targets are")
    if reduction not in REDUCTIONS:
        raise unknown("reduction", reduction, REDUCTIONS)
    if not 0 <= label_smoothing <= 1:
        raise InvalidInput(f"label_smoothing={label_smoothing} must lie between 0 and 1")
    if soft_cap is not None and not 0 < soft_cap < math.inf:
        raise InvalidInput(f"soft_cap={soft_cap} must be a positive number; for no cap, pass None")
    needs = x.requires_grad, weight.requires_grad, bias is not None and bias.requires_grad
    cap = None if soft_cap is None else float(soft_cap)
    return int(ignore_index), reduction, float(label_smoothing), cap, *needs


def _rows_and_targets(x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    return x.reshape(target.numel(), x.shape[-1]), target.flatten().long().contiguous()


def _check_range(targets: Tensor, classes: int, ignore_index: int) -> None:
    if len(bad := targets[((targets < 0) | (targets >= classes)) & (targets != ignore_index)]):
        raise InvalidInput(
            f"target holds {int(bad[0])}, but the classes run from 0 to {classes - 1}; "
            f"tokens to leave out must hold ignore_index, {ignore_index}"
        )


def _most_rows(weight: Tensor) -> int:
    rows = CHUNK_BYTES // (padded_classes(weight) * weight.element_size())
    return max(rows // CHUNK_STEP, 1) * CHUNK_STEP


def _first_rows(tokens: int, weight: Tensor, reduction: str) -> int:
    """Return the length of the first chunk.

    Chunks need a second gradient of the weight, which is as large as the matrix of d tokens, so few tokens stay whole.
    The first chunk is short, because its matrix is alive together with both of those gradients.
    """
    most = _most_rows(weight)
    if tokens <= max(most if reduction == "none" else most // 2, CHUNK_STEP, 2 * weight.shape[1]):
        return tokens
    short = torch.sym_max(3 * tokens // (16 * CHUNK_STEP), 1) * CHUNK_STEP
    return most if reduction == "none" else torch.sym_min(most, short)


def _later_chunks(first: int, tokens: int, weight: Tensor) -> list[slice]:
    """Return two chunks of about one length, or more if those would be too long."""
    count = max(2, ceil_div(tokens - first, _most_rows(weight)))
    step = max(round_up(ceil_div(tokens - first, count), CHUNK_STEP), CHUNK_STEP)
    return [slice(start, min(start + step, tokens)) for start in range(first, tokens, step)]


def _matrix(x: Tensor, weight: Tensor, cut: slice) -> Tensor:
    return x.new_empty((cut.stop - cut.start, padded_classes(weight)))


def _early_gradients(x: Tensor, weight: Tensor, later: int, reduction: str, needs: Sequence[bool]) -> list[Tensor]:
    """Return room for the gradients of the `later` tokens' summed loss. One that is not made early is empty."""
    wide = wide_type(x)
    # Rounding after each of three chunks makes the error of rounding once 1.4 times as large. More would add to it.
    partial = wide if later > 2 * _most_rows(weight) or x.dtype is torch.float16 else x.dtype
    shapes = (later, x.shape[-1]), weight.shape, weight.shape[:1]
    return [
        x.new_empty(shape if is_needed and later > 0 and reduction != "none" else 0, dtype=dtype)
        for shape, dtype, is_needed in zip(shapes, (wide, partial, wide), needs, strict=True)
    ]


def _shapes(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *settings: Any) -> list[Tensor]:
    """Return the loss, and in training the first chunk's matrix, the factors, a token's share and the early gradients.

    Any logits come last.
    """
    _, reduction, _, _, *needs, gives_logits, trains = settings
    tokens, wide = target.numel(), wide_type(x)
    loss = x.new_empty(target.shape if reduction == "none" else (), dtype=wide)
    logits = [x.new_empty((*x.shape[:-1], weight.shape[0]))] if gives_logits else []
    if not trains:
        return [loss, *logits]
    first = tokens if gives_logits else _first_rows(tokens, weight, reduction)
    factors, share = (x.new_empty(shape, dtype=wide) for shape in (tokens, ()))
    early = _early_gradients(x, weight, tokens - first, reduction, needs)
    return [loss, _matrix(x, weight, slice(0, first)), factors, share, *early, *logits]


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *settings: Any) -> list[Tensor]:
    ignore_index, reduction, smoothing, cap, *needs, gives_logits, trains = settings
    (rows, targets), tokens = _rows_and_targets(x, target), target.numel()
    if not targets.is_cuda:
        _check_range(targets, weight.shape[0], ignore_index)
    head = Head(weight, bias, Settings(ignore_index, smoothing, cap))
    losses, factors = (x.new_empty(tokens, dtype=wide_type(x)) for _ in range(2))
    first = slice(0, tokens if gives_logits else _first_rows(tokens, weight, reduction))
    early = _early_gradients(x, weight, tokens - first.stop, reduction, needs) if trains else []
    whole = Chunk(rows, targets, losses, factors, None)
    if first.stop < tokens:
        _fill_later_chunks(head, whole, first.stop, early)
    matrix = _matrix(x, weight, first) if trains else None
    logits = [x.new_empty((*x.shape[:-1], weight.shape[0]))] if gives_logits else []
    if tokens:
        head.fill(whole.part(first, matrix)._replace(logits=logits[0].view(tokens, -1) if logits else None))
    if reduction == "mean":
        loss, share = mean_and_share(losses, targets, ignore_index)
    else:
        loss = with_shape(losses, target.shape) if reduction == "none" else losses.sum()
        share = losses.new_ones(())
    return [loss, *([] if matrix is None else [matrix, factors, share, *early]), *logits]


def _fill_later_chunks(head: Head, whole: Chunk, first: int, early: Sequence[Tensor]) -> None:
    """With no gradient to make early, the chunks only bound the partial sums' workspace."""
    later = _later_chunks(first, len(whole.x), head.weight)
    shared = _matrix(whole.x, head.weight, later[0]) if any(each.numel() for each in early) else None
    for number, cut in enumerate(later):
        matrix = None if shared is None else shared[: cut.stop - cut.start]
        head.fill(chunk := whole.part(cut, matrix))
        if matrix is not None:
            of_rows = early[0][cut.start - first : cut.stop - first]
            into = [each if each.numel() else None for each in (of_rows, *early[1:])]
            head.add_gradients(chunk.x, matrix, chunk.factors, into, into if number else [None] * 3)


def _saved(tensors: Tensors, kept: Tensors, *settings: Any) -> tuple[Tensors, Tensors]:
    *_, gives_logits, _ = settings
    return tensors, kept[:-1] if gives_logits else kept


def _backward(gradient: Tensor, tensors: Tensors, kept: Tensors, *settings: Any) -> list[Tensor | None]:
    (x, weight, bias, target), (matrix, factors, share, *early) = tensors, kept
    ignore_index, _, smoothing, cap, *_, wanted = settings
    head = Head(weight, bias, Settings(ignore_index, smoothing, cap))
    step, tokens = matrix.shape[0], target.numel()
    found = [
        dtype and each.new_empty(each.shape, dtype=dtype) for each, dtype in zip(tensors[:3], wanted, strict=False)
    ]
    if not tokens:
        return [*(each if each is None else each.zero_() for each in found), None]
    rows, of_loss = x.reshape(tokens, x.shape[-1]), gradient.to(share.dtype) * share
    of_tokens = of_loss.flatten().expand(tokens)
    of_rows, times = None if found[0] is None else found[0].view(rows.shape), None
    if tokens == step:
        early = [None] * 3
    elif all(own.numel() for own, each in zip(early, found, strict=True) if each is not None):
        times = of_loss
        if of_rows is not None:
            torch.mul(early[0], of_loss, out=of_rows[step:])
    else:
        later, targets = _later_chunks(step, tokens, weight), _rows_and_targets(x, target)[1]
        again = _matrix(x, weight, later[0])
        early = [None, *(each if each is None else torch.empty_like(each, dtype=share.dtype) for each in found[1:])]
        for number, cut in enumerate(later):
            losses, own = (torch.empty_like(factors[cut]) for _ in range(2))
            head.fill(Chunk(rows[cut], targets[cut], losses, own, own_matrix := again[: len(own)]))
            into = [None if of_rows is None else of_rows[cut], *early[1:]]
            head.add_gradients(rows[cut], own_matrix, own * of_tokens[cut], into, into if number else [None] * 3)
    into = [None if of_rows is None else of_rows[:step], *found[1:]]
    head.add_gradients(rows[:step], matrix, factors[:step] * of_tokens[:step], into, early, times)
    return [*found, None]


def _products(tensors: Tensors, *settings: Any) -> list[Product]:
    """Gradients that are made early still count for the backward pass."""
    _, weight, bias, target = tensors
    needed: Sequence[bool] | None = settings[-1]
    return [Product(target.numel(), weight.shape[0], weight.shape[1], bias is not None)] * (
        1 if needed is None else sum(needed[:2])
    )


def _unfused(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *settings: Any) -> Tensor:
    ignore_index, reduction, smoothing, cap, *_ = settings
    logits = unfused_linear(x, weight, bias)
    logits = logits.to(wide_type(logits)).reshape(-1, len(weight))
    logits = logits if cap is None else cap * torch.tanh(logits / cap)
    options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": smoothing}
    loss = functional.cross_entropy(logits, target.flatten().long(), **options)
    return loss.view(target.shape) if reduction == "none" else loss


_LOSS = Layer(
    "linear_cross_entropy",
    tensors="Tensor x, Tensor weight, Tensor? bias, Tensor target",
    settings="int ignore_index, str reduction, float smoothing, float? cap, "
    "bool of_x, bool of_weight, bool of_bias, bool gives_logits",
    autocast=(0, 1),
    is_rowwise=False,
    forward=_forward,
    backward=_backward,
    saved=_saved,
    shapes=_shapes,
    products=_products,
    unfused=_unfused,
)
