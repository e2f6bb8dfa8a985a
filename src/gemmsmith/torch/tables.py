"""Launching the small kernels round a layer's products, so that a pass which uses them can be replayed."""

import functools
from collections.abc import Callable, Hashable, Mapping

from torch import Tensor

from gemmsmith.api.arrays.torch_tensors import TORCH
from gemmsmith.api.dispatch.bound import BoundKernels
from gemmsmith.api.dispatch.devices import device_for
from gemmsmith.problem import DType
from gemmsmith.runtime import Device, Executable
from gemmsmith.torch.replay import Launcher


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
    device = device_for(next(iter(spans.values())).place, None, None)
    on.launch(BoundKernels(_bound(bind, device, *sizes), device, TORCH, spans, set(written)), tensors)


def type_of(tensor: Tensor | None) -> DType | None:
    return None if tensor is None else TORCH.span("a table", tensor).dtype
