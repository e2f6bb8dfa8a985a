"""Defining an operator that PyTorch treats as it does its own products.

One `define` gives it a kernel, shapes for tracing, a count of its flops, a place in selective checkpointing,
and derivatives or a refusal to be differentiated. `torch.library.custom_op` would take several times as long
for each call, drops forward-mode tangents without a word, and cannot run under `torch.func`.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import _C, Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import _FlopCounterMode, flop_registry, register_flop_formula

from gemmsmith.api.operators.checkpointing import Product, follow_policies_for_products
from gemmsmith.errors import InvalidInput, Unsupported

LIBRARY = torch.library.Library("gemmsmith", "FRAGMENT")
_BACKENDS = (_C.DispatchKey.CPU, _C.DispatchKey.CUDA)


class Derivatives(NamedTuple):
    """The methods of an autograd `Function`: `setup_context`, `backward`, and `jvp`, which first takes the operator."""

    save: Callable[[Any, Sequence[Any], Any], None]
    backward: Callable[..., Sequence[Tensor | None]]
    jvp: Callable[..., Tensor] | None = None


def define(
    schema: str,
    run: Callable[..., Any],
    *,
    shapes: Callable[..., Any],
    products: Callable[..., Sequence[Product]] | None = None,
    derivatives: Derivatives | None = None,
    is_backward: bool = False,
) -> Any:
    """Return the new operator. `run`, `shapes` and `products` all take the arguments in `schema`.

    With no `derivatives` it refuses a tensor that requires a gradient. One that `is_backward` is given such tensors
    whenever a traced training step is replayed, so it refuses only when a gradient does arrive.
    """
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    packet = getattr(torch.ops.gemmsmith, name)
    operator = packet.default
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    LIBRARY.impl(name, _autograd_kernel(operator, run, derivatives, is_backward), "Autograd", with_keyset=True)
    torch.library.register_fake(operator, shapes, lib=LIBRARY)
    if products:

        def flops(*arguments: Any, out_val: Any = None) -> Any:
            return sum(2 * each.m * each.n * each.k for each in products(*arguments))

        register_flop_formula(packet, get_raw=True)(flops)
        torch.library.register_torch_dispatch(operator, _FlopCounterMode, _counted, lib=LIBRARY)
        follow_policies_for_products(operator, products, LIBRARY)
    return operator


def _counted(mode: Any, operator: Any, types: Any, arguments: Sequence[Any], options: Any) -> Any:
    """A counter copies the formulas when it is made, which may be before the first call has defined the operator."""
    mode.counter.flop_registry.setdefault(operator.overloadpacket, flop_registry[operator.overloadpacket])
    return mode.__torch_dispatch__(operator, types, arguments, options)


def product_tangent(operator: Any, context: Any, of_a: Tensor | None, of_b: Tensor | None, *_: None) -> Tensor:
    """Apply the product rule to an operator of a, b and any further tensors, which were all saved for forward mode."""
    a, b, *others = context.saved_tensors
    first, *rest = (operator(x, y, *others) for x, y in ((of_a, b), (a, of_b)) if x is not None and y is not None)
    return sum(rest, first)


def has_tangent(*values: Any) -> bool:
    return forward_ad._current_level >= 0 and any(
        isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None for value in tree_leaves(values)
    )


def _autograd_kernel(
    operator: Any, run: Callable[..., Any], derivatives: Derivatives | None, is_backward: bool
) -> Callable[..., Any]:
    def below_autograd(keys: Any, arguments: Sequence[Any]) -> Any:
        keys = keys & _C._after_autograd_keyset
        if keys.highestPriorityTypeId() in _BACKENDS:  # Nothing else is waiting for it, so save a second dispatch.
            return run(*arguments)
        with _C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys, *arguments)

    recorded = derivatives and _recorder(operator, below_autograd, derivatives)

    def kernel(keys: Any, *arguments: Any) -> Any:
        is_dual = has_tangent(*arguments)
        if not is_dual and not (_C.is_grad_enabled() and _C._any_requires_grad(*arguments)):
            return below_autograd(keys, arguments)
        if is_backward and not is_dual:
            tensors = [each for each in tree_leaves(arguments) if isinstance(each, Tensor)]
            return list(_LastDerivative.apply(lambda: below_autograd(keys, arguments), *tensors))
        if not recorded:
            raise InvalidInput(
                f"an argument of {operator} {'has a tangent' if is_dual else 'requires a gradient'}, which this call "
                "does not record; use gemmsmith.torch.matmul, torch.no_grad() or detach()"
            )
        if is_dual and not (derivatives and derivatives.jvp):
            raise Unsupported(
                f"{operator} was traced without forward-mode tangents, and cannot carry them; "
                "call the model itself, or trace it with the tangents"
            )
        return recorded(keys, arguments)

    return kernel


class _LastDerivative(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, run: Callable[[], Sequence[Tensor]], *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(run())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        raise Unsupported("a fused backward pass has no derivative; trace the step with create_graph=True")


def _recorder(operator: Any, below_autograd: Callable[..., Any], derivatives: Derivatives) -> Callable[..., Any]:
    """Record one level of autograd's graph, as a native operator does. `torch.func` calls again for each level."""

    def forward(context: Any, *given: Any) -> Any:
        *arguments, (keys, outer_modes) = given
        with outer_modes:
            result = below_autograd(keys, arguments)
        derivatives.save(context, arguments, result)
        return tuple(result) if isinstance(result, list) else result

    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        found = derivatives.backward(context, *gradients)
        return *found, *[None] * (len(context.needs_input_grad) - len(found))

    def jvp(context: Any, *tangents: Tensor | None) -> Tensor:
        assert derivatives.jvp
        return derivatives.jvp(operator, context, *tangents[:-1])

    methods = {method.__name__: staticmethod(method) for method in (forward, backward, jvp)}
    function: Any = type(f"Gemmsmith_{operator._opname}", (_SingleLevelFunction,), methods)

    def record(keys: Any, arguments: Sequence[Any]) -> Any:
        outer_modes = _differentiating() if _C._are_functorch_transforms_active() else contextlib.nullcontext()
        with enable_single_level_autograd_function():
            result = function.apply(*arguments, (keys, outer_modes))
        return list(result) if isinstance(result, tuple) else result

    return record


@contextlib.contextmanager
def _differentiating() -> Any:
    """A Function's forward pass runs with autograd off, but the outer levels of `torch.func` must still record."""
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        yield
