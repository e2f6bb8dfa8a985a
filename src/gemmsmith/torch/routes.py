"""Which way a call takes, so that whatever is watching PyTorch sees it as it would see `nn.Linear`."""

import enum
from collections.abc import Iterable

import torch
from torch import _C, Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

_PLAIN = (Tensor, torch.nn.Parameter)
_TRACED = (*_PLAIN, FakeTensor, FunctionalTensor)
_WRAPPING_ONLY = (Tensor.__torch_function__.__func__, _C._disabled_torch_function_impl)


class Route(enum.Enum):
    DIRECT = enum.auto()  # Straight to the launches, because nothing is watching.
    OPERATOR = enum.auto()  # As one operator, for the compiler, a tracer or a dispatch mode.
    UNFUSED = enum.auto()  # One product at a time, each of which knows `torch.func`, tangents and subclasses.


DIRECT, OPERATOR, UNFUSED = Route


def route(tensors: Iterable[Tensor | None]) -> Route:
    if _C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return UNFUSED
    if is_dynamo_compiling() or _C._len_torch_dispatch_stack() or _C._is_tracing() or _has_function_mode():
        return _watched_route(tensors)
    try:
        for tensor in tensors:
            if tensor is None:
                continue
            # Meta tensors and autograd's lazy zeros have no address.
            if type(tensor) not in _PLAIN or not tensor.data_ptr() or tensor.is_nested or tensor.is_neg():
                return _watched_route(tensors)
    except RuntimeError:  # It has no storage: it is sparse, or a batch of gradients.
        return UNFUSED
    return DIRECT


def _has_function_mode() -> bool:
    """`torch.set_default_device` is a mode too, but it looks only at factories."""
    return bool(_C._is_torch_function_mode_enabled()) and any(
        type(mode) is not DeviceContext for mode in _get_current_function_mode_stack()
    )


def _watched_route(tensors: Iterable[Tensor | None]) -> Route:
    is_ordinary = all(tensor is None or is_dense(tensor) for tensor in tensors)
    return OPERATOR if is_ordinary and not has_foreign_function_mode() else UNFUSED


def has_foreign_function_mode() -> bool:
    """A user's mode may give `F.linear` a meaning of its own. PyTorch's own modes only trace."""
    are_modes_on = is_dynamo_compiling() or bool(_C._is_torch_function_mode_enabled())  # Dynamo 2.8 cannot ask.
    return are_modes_on and any(
        type(mode).__module__.partition(".")[0] not in ("torch", "gemmsmith")
        for mode in _get_current_function_mode_stack()
    )


def is_dense(tensor: Tensor) -> bool:
    """Say whether it is, or stands for, a strided array whose class gives no function a meaning of its own."""
    kind = type(tensor)
    if kind not in _TRACED and not _only_wraps(kind):
        return False
    return tensor.layout == torch.strided and not tensor.is_nested


def _only_wraps(kind: type[Tensor]) -> bool:
    if not issubclass(kind, Tensor) or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    return getattr(kind.__torch_function__, "__func__", kind.__torch_function__) in _WRAPPING_ONLY
