"""Establishing that a module of experts computes what its flags and its `_apply_gate` say.

Transformers gives all such modules one `forward`, which runs the back end that the configuration names. Every back
end but "eager" is that definition. "eager" is the author's own loop, so it must first give the definition's values,
in float64, on small weights.
"""

import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn

from gemmsmith.torch.experts.backend import weight_names
from gemmsmith.torch.swapping.classes import stock_class

_TOKENS, _WIDTH = 6, 4


def follows_its_flags(module: nn.Module) -> bool:
    home = sys.modules.get("transformers.integrations.moe")
    forward = stock_class(module).forward
    captured = [cell.cell_contents for cell in getattr(forward, "__closure__", None) or ()]
    if home is None or not any(isinstance(each, home.ExpertsInterface) for each in captured):
        return False
    is_float = isinstance(module.down_proj, Tensor) and module.down_proj.element_size() > 1
    if not is_float or module.config._experts_implementation not in (None, "eager"):
        return True
    return _agree(module, forward.__wrapped__, home.batched_mm_experts_forward)


def _agree(module: nn.Module, *forwards: Callable[..., Tensor]) -> bool:
    generator, count = torch.Generator().manual_seed(0), len(module.down_proj)

    def random(*shape: int) -> Tensor:
        return 3 * torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")

    parameters = {}
    for name, outputs in zip(weight_names(module), (_WIDTH * (1 + module.has_gate), _WIDTH), strict=True):
        weight = random(count, outputs, _WIDTH)
        parameters[name] = weight.mT if module.is_transposed else weight
        parameters |= {f"{name}_bias": random(count, outputs)} if module.has_bias else {}
    small = object.__new__(stock_class(module))
    vars(small).update(vars(module), _parameters=parameters)
    x, chosen = random(_TOKENS, _WIDTH), random(_TOKENS, count).topk(min(2, count))
    try:
        first, second = (forward(small, x, chosen.indices, chosen.values) for forward in forwards)
        return bool(torch.allclose(first, second, rtol=1e-9, atol=1e-9))
    except Exception:  # It is the user's code, on sizes that it was not written for.
        return False
