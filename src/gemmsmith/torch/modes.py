"""What PyTorch's surrounding state asks of a product: autocast, TF32, and tracing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmsmith.errors import InvalidInput

_HAS_PRECISION_NAMES = hasattr(torch.backends, "fp32_precision")  # Since PyTorch 2.9.


def check_tensors(**given: object) -> None:
    for name, value in given.items():
        if not isinstance(value, Tensor):
            raise InvalidInput(f"{name} must be a tensor, not {type(value).__name__}; gemmsmith.matmul takes others")
        if not value.dtype.is_floating_point and not value.dtype.is_complex:
            raise InvalidInput(f"{name} is {value.dtype}, which has no gradient; give integers to gemmsmith.matmul")


def check_one_device(*tensors: Tensor | None) -> None:
    """Refuse a traced call whose tensors are on different devices. A launch checks this itself."""
    if len(devices := {str(tensor.device) for tensor in tensors if tensor is not None}) > 1:
        raise InvalidInput(f"the tensors are on {' and '.join(sorted(devices))}; move them to one device")


def recorded_by_fx(function: Callable[..., Tensor], *arguments: Any, **options: Any) -> Any:
    """Return a node that calls `function` under `torch.fx.symbolic_trace`, whose arguments are not tensors, or None."""
    for argument in (*arguments, *options.values()):
        if isinstance(argument, torch.fx.Proxy):
            return argument.tracer.create_proxy("call_function", function, arguments, options)
    return None


def autocast_type(tensor: Tensor) -> torch.dtype | None:
    kind = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Cast as autocast does: every real floating-point type but float64, so fp8 too."""
    if dtype is None or tensor.dtype is dtype or tensor.dtype is torch.float64 or not tensor.dtype.is_floating_point:
        return tensor
    return tensor.to(dtype)


def precision(tensor: Tensor) -> str | None:
    """TF32, where the user has allowed it for PyTorch's own products."""
    if tensor.dtype is not torch.float32 or not tensor.is_cuda:
        return None
    flags = torch.backends.cuda.matmul
    return "tf32" if (flags.fp32_precision == "tf32" if _HAS_PRECISION_NAMES else flags.allow_tf32) else None
