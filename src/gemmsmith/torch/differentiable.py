"""Making a pair of fused passes into a layer that autograd, the compiler and every mode of PyTorch know.

A layer is stated once, as a `Layer`, and each call takes the cheapest of the routes in `routes.py` that is right:

    direct      an autograd.Function round the passes, with no trip through the dispatcher
    operator    gemmsmith::NAME and gemmsmith::NAME_backward, which run the same passes
    unfused     the layer's formula, on `unfused_linear` and PyTorch's own functions
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith.api.operators.checkpointing import Product
from gemmsmith.api.operators.definition import Derivatives, define
from gemmsmith.torch.modes import autocast_type, cast, check_one_device
from gemmsmith.torch.routes import DIRECT, OPERATOR, UNFUSED, Route, route
from gemmsmith.torch.subclasses import is_jagged, jagged_like

Tensors = Sequence[Any]  # Each is a tensor or None. The first is the activations, and is never None.
Wanted = Sequence[torch.dtype | None]


class Layer:
    """A function of some tensors and some hashable settings, with one result.

    tensors, settings   Their declarations in an operator's schema, such as "Tensor x, Tensor? bias".
    autocast            The positions of the tensors that autocast casts.
    is_rowwise          Each row of the result depends on that row of the first tensor alone, which may be jagged.
    has_residual        The last tensor is added to the result. Its gradient is not the backward pass's concern.
    forward             (*tensors, *settings, trains) gives the result, and then what the backward pass needs kept.
    backward            (gradient, tensors, kept, *settings, wanted) gives a gradient for each tensor, in the type
                        that is `wanted` for it, or None where that is None.
    saved               Optional. (tensors, kept, *settings, wanted) gives those two again, less what the backward
                        pass will not read. `shape_only` can stand for a tensor that `unfused` needs no values of.
    shapes              Takes what `forward` takes, and gives empty tensors like those that it gives.
    products            (tensors, *settings, needed) gives the sizes of the forward pass's products if `needed` is
                        None, and else of those that make the needed gradients.
    unfused             (*tensors, *settings) gives the result.

    Both passes give new, contiguous tensors. Only the gradient of a weight in `keeps_layout` is column-major, if
    that weight is.
    """

    def __init__(
        self,
        name: str,
        *,
        tensors: str,
        settings: str = "",
        autocast: Sequence[int],
        is_rowwise: bool,
        has_residual: bool = False,
        keeps_layout: Sequence[int] = (),
        forward: Callable[..., list[Tensor]],
        backward: Callable[..., list[Tensor | None]],
        saved: Callable[..., tuple[Tensors, Tensors]] | None = None,
        shapes: Callable[..., list[Tensor]],
        products: Callable[..., Sequence[Product]],
        unfused: Callable[..., Tensor],
    ) -> None:
        self.count = tensors.count(",") + 1
        self.autocast = tuple(autocast)
        self.is_rowwise = is_rowwise
        self.forward, self.backward, self.shapes, self.unfused = forward, backward, shapes, unfused
        self.has_residual, self.keeps_layout, self.saved = has_residual, keeps_layout, saved
        settings, count = settings and f"{settings}, ", self.count
        self.operator = define(
            f"{name}({tensors}, {settings}bool trains) -> Tensor[]",
            forward,
            shapes=self._checked_shapes,
            products=lambda *given: products(given[:count], *given[count:-1], None),
            derivatives=Derivatives(self._save, self._operator_gradients),
        )
        self.backward_operator = define(
            f"{name}_backward(Tensor gradient, Tensor?[] inputs, Tensor[] kept, {settings}bool[] needed) -> Tensor[]",
            self._needed_gradients,
            shapes=self._gradient_shapes,
            products=lambda gradient, inputs, kept, *rest: products(inputs, *rest),
            is_backward=True,
        )

    def __call__(self, tensors: Tensors, *settings: Any) -> Tensor:
        way = route(tensors)
        if way is UNFUSED:
            x = tensors[0]
            if self.is_rowwise and is_jagged(x):
                return jagged_like(self([each.values() if is_jagged(each) else each for each in tensors], *settings), x)
            return self.unfused(*tensors, *settings)
        dtype = autocast_type(tensors[0])
        trains = torch.is_grad_enabled() and _any_requires_grad(tensors)
        if trains and way is DIRECT:
            results = _apply(*tensors, (self, dtype, settings))
            return results if dtype is None else results[0]
        run = self.forward if way is DIRECT else self.operator
        return run(*(tensors if dtype is None else self.cast(tensors, dtype)), *settings, trains)[0]

    def with_kept(self, tensors: Tensors, *settings: Any) -> list[Tensor]:
        """Return the result and all that `forward` gives beside it, which has no gradient. The tensors are dense."""
        dtype = autocast_type(tensors[0])
        trains = torch.is_grad_enabled() and _any_requires_grad(tensors)
        return list(self.operator(*(tensors if dtype is None else self.cast(tensors, dtype)), *settings, trains))

    def cast(self, tensors: Tensors, dtype: torch.dtype) -> Tensors:
        tensors = list(tensors)
        for position in self.autocast:
            if tensors[position] is not None:
                tensors[position] = cast(tensors[position], dtype)
        return tensors

    def keep(self, context: Any, tensors: Tensors, kept: Tensors) -> None:
        if self.has_residual:
            tensors = (*tensors[:-1], None)
        if self.saved:
            tensors, kept = self.saved(tensors, kept, *context.settings, context.wanted)
        context.save_for_backward(*tensors, *kept)

    def gradients(self, context: Any, gradient: Tensor) -> Sequence[Tensor | None]:
        """The backward pass chooses its own route, since a mode may have begun or ended since the forward pass."""
        saved, wanted = context.saved_tensors, context.wanted
        tensors, kept = saved[: self.count], saved[self.count :]
        way = UNFUSED if torch.is_grad_enabled() or not context.has_kept else route((gradient, tensors[0]))
        if not self.has_residual:
            return self._gradients(way, gradient, tensors, kept, context.settings, wanted)
        found = [None] * self.count
        if any(wanted[:-1]):
            narrow = gradient.to(tensors[0].dtype)
            found = self._gradients(way, narrow, tensors, kept, context.settings, (*wanted[:-1], None))
        return *found[:-1], gradient if wanted[-1] else None

    def _gradients(
        self, way: Route, gradient: Tensor, tensors: Tensors, kept: Tensors, settings: Sequence[Any], wanted: Wanted
    ) -> list[Any]:
        if way is DIRECT:
            return self.backward(gradient, tensors, kept, *settings, wanted)
        needed = [dtype is not None for dtype in wanted]
        if way is OPERATOR:
            # The compiler can fuse this copy into whatever made the gradient.
            found = iter(self.backward_operator(gradient.contiguous(), tensors, kept, *settings, needed))
        else:
            found = iter(self._unfused_gradients(gradient, tensors, settings, needed))
        return [next(found) if is_needed else None for is_needed in needed]

    def _unfused_gradients(
        self, gradient: Tensor, tensors: Tensors, settings: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor]:
        """Repeat the forward pass unfused, and let autograd go back through it."""
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), torch._C._DisableAutocast():
            # Views, so that each gradient counts only its direct use even when one input was made from another.
            views: Tensors = [None if each is None else each.view_as(each) for each in tensors]
            sources = [view for view, is_needed in zip(views, needed, strict=True) if is_needed]
            for source in sources:
                if not source.requires_grad:  # Only its shape was saved.
                    source.requires_grad_()
            result = self.unfused(*views, *settings)
        return torch.autograd.grad(result, sources, gradient, create_graph=create_graph)  # type: ignore[no-any-return]

    def _checked_shapes(self, *given: Any) -> list[Tensor]:
        check_one_device(*given[: self.count])
        return self.shapes(*given)

    def _save(self, context: Any, given: Sequence[Any], results: Sequence[Tensor]) -> None:
        tensors = given[: self.count]
        context.settings, context.wanted = given[self.count : -1], _wanted(tensors, context.needs_input_grad)
        context.has_kept = given[-1]  # Not if the graph was traced for inference.
        context.mark_non_differentiable(*results[1:])
        context.set_materialize_grads(False)
        self.keep(context, tensors, results[1:])

    def _operator_gradients(self, context: Any, gradient: Tensor | None, *_: None) -> Sequence[Tensor | None]:
        return () if gradient is None else self.gradients(context, gradient)

    def _needed_gradients(self, gradient: Tensor, tensors: Tensors, kept: Tensors, *rest: Any) -> list[Tensor]:
        tensors = [each if each is None else each.resolve_neg() for each in tensors]  # The dispatcher skips this list.
        found = self.backward(gradient, tensors, kept, *rest[:-1], _wanted(tensors, rest[-1]))
        return [each for each in found if each is not None]

    def _gradient_shapes(self, gradient: Tensor, tensors: Tensors, kept: Tensors, *rest: Any) -> list[Tensor]:
        return [
            each.new_empty(each.shape[::-1]).t()
            if position in self.keeps_layout and is_column_major(each)
            else each.new_empty(each.shape)
            for position, (each, is_needed) in enumerate(zip(tensors, rest[-1], strict=True))
            if is_needed
        ]


def shape_only(tensor: Tensor) -> Tensor:
    """Return a stand-in that keeps none of the tensor's memory alive, and lets it be overwritten."""
    return tensor.new_empty_strided(tensor.shape, [0] * tensor.ndim)


def as_rows(tensor: Tensor) -> Tensor:
    """Return it as a matrix whose rows are all of its leading axes."""
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def with_shape(result: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshape a pass's new result without making a view of it, which autograd would not let users change in place."""
    return torch.ops.aten._unsafe_view(result, shape)


def is_column_major(weight: Tensor) -> bool:
    return bool(weight.stride(1) != 1 and weight.stride(0) == 1)


def _wanted(tensors: Tensors, needed: Sequence[bool]) -> Wanted:
    return tuple([each.dtype if is_needed else None for each, is_needed in zip(tensors, needed)])  # noqa: B905


def _any_requires_grad(tensors: Tensors) -> bool:
    for tensor in tensors:  # noqa: SIM110  (A generator takes three times as long.)
        if tensor is not None and tensor.requires_grad:
            return True
    return False


class _Direct(torch.autograd.Function):  # type: ignore[misc]
    """Autocast's casts are in here, so that the gradients are written in the inputs' types, with no cast back.

    Only the casts are kept. They are further outputs, which is what ties them to the inputs for a second derivative.
    """

    @staticmethod
    def forward(context: Any, *given: Any) -> Any:
        *tensors, (layer, dtype, settings) = given
        context.layer, context.settings, context.has_kept = layer, settings, True
        context.wanted = _wanted(tensors, context.needs_input_grad)
        if dtype is None:
            result, *kept = layer.forward(*tensors, *settings, True)
            layer.keep(context, tensors, kept)
            return result
        narrow = layer.cast(tensors, dtype)
        result, *kept = layer.forward(*narrow, *settings, True)
        layer.keep(context, narrow, kept)
        context.set_materialize_grads(False)
        return result, *[None if after is before else after for before, after in zip(tensors, narrow, strict=True)]

    @staticmethod
    def backward(context: Any, gradient: Tensor | None, *of_casts: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return *of_casts, None
        found = list(context.layer.gradients(context, gradient))
        for position, of_cast in enumerate(of_casts):
            if of_cast is not None and found[position] is not None:
                found[position] = found[position] + of_cast
        return *found, None


# Function.apply first prepares for torch.func, which takes as long as the launch.
_apply = super(torch.autograd.Function, _Direct).apply
