"""Launching the kernels that route tokens and sum their rows, on dense tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from gemmsmith.kernels.experts.routing import RoutingSizes
from gemmsmith.runtime import experts
from gemmsmith.torch.replay import Launcher
from gemmsmith.torch.tables import launch, type_of


class Routing(NamedTuple):
    """The tables that `kernels.experts.routing` describes. Rows past the last offset hold nothing."""

    offsets: Tensor
    tokens: Tensor
    positions: Tensor
    weights: Tensor | None  # In the order of the rows.


def routed(on: Launcher, index: Tensor, count: int, weights: Tensor | None = None) -> Routing:
    """Sort the choices in `index` among `count` experts."""
    sizes = RoutingSizes(index.numel(), count, index.shape[-1])
    shapes = (sizes.blocks, count), (count,), (sizes.choices,), (sizes.choices,)
    counts, offsets, tokens, positions = (on.empty(index, shape, torch.int32) for shape in shapes)
    in_order = None if weights is None else on.empty(weights, (sizes.choices,))
    tables = {"counts": counts, "offsets": offsets, "tokens": tokens, "positions": positions}
    read, written = {"index": index, "weights": weights}, {**tables, "sorted_weights": in_order}
    launch(on, read, written, experts.routing, sizes, type_of(index), type_of(weights))
    return Routing(offsets, tokens, positions, in_order)


def sum_rows(on: Launcher, source: Tensor, positions: Tensor, k: int, weights: Tensor | None, out: Tensor) -> Tensor:
    """Fill each row of `out` with the weighted sum of the `k` rows of `source` that its positions name."""
    length = source.shape[1] if source.ndim == 2 else 1
    sizes = out.numel() // max(length, 1), k, length, type_of(source), type_of(out), type_of(weights)
    launch(on, {"source": source, "positions": positions, "weights": weights}, {"out": out}, experts.row_sums, *sizes)
    return out


def clear_ungrouped_rows(on: Launcher, out: Tensor, offsets: Tensor) -> None:
    sizes = len(offsets), len(out), out.shape[1] * out.element_size()
    launch(on, {"offsets": offsets}, {"out": out}, experts.ungrouped_rows_clearing, *sizes)
