"""Launching the kernels that route tokens and sum their rows, on dense tensors."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gemmsmith.api.arrays.spans import HOST, Span
from gemmsmith.api.arrays.torch_tensors import TORCH
from gemmsmith.api.dispatch.devices import device_for
from gemmsmith.kernels.experts.routing import RoutingSizes
from gemmsmith.problem import DType
from gemmsmith.runtime import Device, Executable, experts
from gemmsmith.runtime.device import Addresses, Scalars
from gemmsmith.torch.replay import Launcher


class Routing(NamedTuple):
    """The tables that `kernels.experts.routing` describes. Rows past the last offset hold nothing."""

    offsets: Tensor
    tokens: Tensor
    positions: Tensor
    weights: Tensor | None  # In the order of the rows.


@dataclass
class _Kernels:
    device: Device
    run: Executable
    spans: Mapping[str, Span]
    written: Sequence[str]
    place: str
    stream: Callable[[], int] | None

    def run_host_arrays(self, addresses: Addresses, scalars: Scalars, stream: int) -> None:
        arrays = {name: span.at(addresses[name]) for name, span in self.spans.items()}
        with self.device.holding(arrays, self.written) as held:
            self.run(held, scalars, stream)


@functools.lru_cache(maxsize=4096)
def _bound(bind: Callable[..., Executable], device: Device, *sizes: Hashable) -> Executable:
    return bind(device, *sizes)


def _launch(
    on: Launcher,
    read: Mapping[str, Tensor | None],
    written: Mapping[str, Tensor | None],
    bind: Callable[..., Executable],
    *sizes: Hashable,
) -> None:
    tensors = {name: tensor for name, tensor in {**read, **written}.items() if tensor is not None}
    spans = {name: TORCH.span(name, tensor) for name, tensor in tensors.items()}
    place = next(iter(spans.values())).place
    device = device_for(place, None, None)
    stream = None if place == HOST else TORCH.stream(place)
    outputs = [name for name in written if name in tensors]
    on.launch(_Kernels(device, _bound(bind, device, *sizes), spans, outputs, place, stream), tensors)


def _type_of(tensor: Tensor | None) -> DType | None:
    return None if tensor is None else TORCH.span("a table", tensor).dtype


def routed(on: Launcher, index: Tensor, count: int, weights: Tensor | None = None) -> Routing:
    """Sort the choices in `index` among `count` experts."""
    sizes = RoutingSizes(index.numel(), count, index.shape[-1])
    shapes = (sizes.blocks, count), (count,), (sizes.choices,), (sizes.choices,)
    counts, offsets, tokens, positions = (on.empty(index, shape, torch.int32) for shape in shapes)
    in_order = None if weights is None else on.empty(weights, (sizes.choices,))
    tables = {"counts": counts, "offsets": offsets, "tokens": tokens, "positions": positions}
    read, written = {"index": index, "weights": weights}, {**tables, "sorted_weights": in_order}
    _launch(on, read, written, experts.routing, sizes, _type_of(index), _type_of(weights))
    return Routing(offsets, tokens, positions, in_order)


def sum_rows(on: Launcher, source: Tensor, positions: Tensor, k: int, weights: Tensor | None, out: Tensor) -> Tensor:
    """Fill each row of `out` with the weighted sum of the `k` rows of `source` that its positions name."""
    length = source.shape[1] if source.ndim == 2 else 1
    sizes = out.numel() // max(length, 1), k, length, _type_of(source), _type_of(out), _type_of(weights)
    _launch(on, {"source": source, "positions": positions, "weights": weights}, {"out": out}, experts.row_sums, *sizes)
    return out


def clear_ungrouped_rows(on: Launcher, out: Tensor, offsets: Tensor) -> None:
    sizes = len(offsets), len(out), out.shape[1] * out.element_size()
    _launch(on, {"offsets": offsets}, {"out": out}, experts.ungrouped_rows_clearing, *sizes)
