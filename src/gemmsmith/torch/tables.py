"""Launching the small kernels round a layer's products, so that a pass which uses them can be replayed."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from gemmsmith.api.arrays.spans import HOST, Span
from gemmsmith.api.arrays.torch_tensors import TORCH
from gemmsmith.api.dispatch.devices import device_for
from gemmsmith.problem import DType
from gemmsmith.runtime import Device, Executable
from gemmsmith.runtime.device import Addresses, Scalars
from gemmsmith.torch.replay import Launcher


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


def launch(
    on: Launcher,
    read: Mapping[str, Tensor | None],
    written: Mapping[str, Tensor | None],
    bind: Callable[..., Executable],
    *sizes: Hashable,
) -> None:
    """Launch what `bind(device, *sizes)` gives. The tensors are dense, and one that is None is not used."""
    tensors = {name: tensor for name, tensor in {**read, **written}.items() if tensor is not None}
    spans = {name: TORCH.span(name, tensor) for name, tensor in tensors.items()}
    place = next(iter(spans.values())).place
    device = device_for(place, None, None)
    stream = None if place == HOST else TORCH.stream(place)
    outputs = [name for name in written if name in tensors]
    on.launch(_Kernels(device, _bound(bind, device, *sizes), spans, outputs, place, stream), tensors)


def type_of(tensor: Tensor | None) -> DType | None:
    return None if tensor is None else TORCH.span("a table", tensor).dtype
