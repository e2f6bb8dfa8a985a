"""Running a spelt-out RMS norm as PyTorch's own fused one.

Eagerly such a norm is eight kernels forward and more backward. They take a twelfth of a Llama's step, and so much of
the host's time that the GPU waits for its products. A compiler fuses them itself, so it sees the author's code.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from gemmsmith.torch.fusion.norms import Norm, norm_in
from gemmsmith.torch.modes import autocast_type
from gemmsmith.torch.routes import UNFUSED, route
from gemmsmith.torch.swapping.classes import replacement, stock_class
from gemmsmith.torch.swapping.facts import Facts
from gemmsmith.torch.swapping.tracing import traced

_TYPES = (torch.float16, torch.bfloat16, torch.float32)


class _Established(NamedTuple):
    norm: Norm
    facts: Facts
    stock_forward: Callable[..., Any]


def fuse_norm(module: nn.Module) -> bool:
    """Say whether `module` is such a norm, and if so give it the fused `forward`."""
    parameters = list(module.parameters())
    if len(parameters) != 1 or nn.parameter.is_lazy(parameters[0]) or parameters[0].ndim != 1:
        return False
    if established := _established(module):
        module.__class__ = replacement(stock_class(module), _forward_for, _restore)
        module._gemmsmith = established
    return established is not None


def _established(module: nn.Module) -> _Established | None:
    trace = traced(module, module.training)
    if trace is None or (norm := norm_in(trace.graph)) is None:
        return None
    return _Established(norm, trace.facts, stock_class(module).forward)


def _restore(module: nn.Module) -> None:
    module._gemmsmith = _established(module)


def _forward_for(stock: Any) -> Callable[..., Any]:
    def forward(self: nn.Module, *arguments: Any, **options: Any) -> Any:
        if len(arguments) == 1 and not options and not torch.compiler.is_compiling():
            known = self._gemmsmith
            if known and stock.forward is known.stock_forward and known.facts.hold_for(self):
                x, weight = arguments[0], operator.attrgetter(known.norm.weight)(self)
                if _suit(x, weight):
                    return _normalised(x, weight, known.norm)
        return stock.forward(self, *arguments, **options)

    return forward


def _suit(x: Any, weight: Tensor) -> bool:
    """The fused result is contiguous, where the author's would keep the strides of x.

    Autocast widens some steps of a 16-bit norm, so the type of the author's result then depends on their casts.
    """
    if not isinstance(x, Tensor) or route((x, weight)) is UNFUSED:
        return False
    types = _TYPES if autocast_type(x) is None else (torch.float32,)
    return x.dtype is weight.dtype and x.dtype in types and x.shape[-1:] == weight.shape != () and x.is_contiguous()


def _normalised(x: Tensor, weight: Tensor, norm: Norm) -> Tensor:
    """In 16 bits, 1 + weight would lose most of a small weight."""
    if norm.adds_one:
        return functional.rms_norm(x.float(), weight.shape, weight.float() + 1, norm.eps).to(x.dtype)
    return functional.rms_norm(x, weight.shape, weight, norm.eps)
