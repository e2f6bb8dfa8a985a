"""Our calls as PyTorch operators, which is how its compiler, tracers and dispatch modes come to see them.

This module alone does not import PyTorch, so that every public call can ask it.
"""

import sys
from typing import Any

_modules = sys.modules


def is_compiling() -> bool:
    """Say whether Dynamo is reading this code, rather than Python running it."""
    torch = _modules.get("torch")
    return torch is not None and bool(torch.compiler.is_dynamo_compiling())


def is_transforming() -> bool:
    """Say whether a transform of `torch.func` is running. It wraps every tensor that is made, views included."""
    torch = _modules.get("torch")
    return torch is not None and bool(torch._C._are_functorch_transforms_active())


def is_watched(*arguments: Any) -> bool:
    """Say whether a call with these arguments must go through the dispatcher."""
    if (torch := _modules.get("torch")) is None:
        return False
    if torch.compiler.is_dynamo_compiling():
        return True
    state = torch._C
    is_quiet = not (
        state._len_torch_dispatch_stack()
        or state._is_torch_function_mode_enabled()
        or state._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    )
    if is_quiet:
        return False
    from gemmsmith.api.operators.calls import needs_operator

    return needs_operator(arguments)


def as_operator(function: str, *arguments: Any, **options: Any) -> Any:
    """Call the public function of that name through the dispatcher."""
    from gemmsmith.api.operators.calls import dispatched

    return dispatched(function, arguments, options)


def outside_the_graph(function: Any, *arguments: Any, **options: Any) -> Any:
    """Break Dynamo's graph, and call `function` untraced. It would otherwise trace the whole generator."""
    return _modules["torch"].compiler.disable(function)(*arguments, **options)
