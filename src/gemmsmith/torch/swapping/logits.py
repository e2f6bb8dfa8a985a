"""Logits that are not worked out unless something other than their cross-entropy needs them.

The model's own code runs on this object in place of a tensor. Casts, scaling, a soft cap, and views that keep the
last axis are noted. `F.cross_entropy` then becomes `linear_cross_entropy`. Any other use computes the real tensor
and repeats the noted steps on it. So the loss is fused only where the model has shown what it computes.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gemmsmith.torch.cross_entropy import linear_cross_entropy
from gemmsmith.torch.layers import linear
from gemmsmith.torch.modes import autocast_type


class Form(NamedTuple):
    """The logits are z = scale * (hidden @ weight.T + bias), or cap * tanh(z) if there is a cap."""

    hidden: Tensor
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None

    def changed(self, **changes: Any) -> "Form":
        """This is `_replace`, which Dynamo 2.8 cannot trace."""
        fields = {"hidden": self.hidden, "dtype": self.dtype, "scale": self.scale, "cap": self.cap, **changes}
        return Form(fields["hidden"], fields["dtype"], fields["scale"], fields["cap"])


class Source:
    """The call of the head, which all views of its logits share."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.hidden, self.weight, self.bias = hidden, weight, bias
        self.autocast = autocast_type(hidden)
        self.is_computed = self.is_in_a_loss = False

    def as_called(self) -> Any:
        return torch.autocast(self.hidden.device.type, self.autocast, enabled=self.autocast is not None)


class Logits:
    def __init__(self, source: Source, form: Form, step: tuple[Any, ...] | None = None) -> None:
        """`step` is how they came from other logits: those, a function, and its further arguments."""
        self._source, self._form, self._step = source, form, step
        self._tensor: Tensor | None = None

    @staticmethod
    def of(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> "Logits":
        source = Source(hidden, weight, bias)
        is_cast = source.autocast is not None and hidden.dtype != torch.float64
        return Logits(source, Form(hidden, source.autocast if is_cast else hidden.dtype))

    def tensor(self) -> Tensor:
        if self._tensor is None and self._step is not None:
            before, function, arguments = self._step
            self._tensor = function(before.tensor(), *arguments)
        elif self._tensor is None:
            source = self._source
            source.is_computed = True
            with source.as_called(), torch.enable_grad():
                self._tensor = linear(source.hidden, source.weight, source.bias)
        return self._tensor

    def for_the_caller(self) -> Tensor | None:
        """Return the logits, or None if only the loss needed them."""
        return None if self._source.is_in_a_loss and not self._source.is_computed else self.tensor()

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._form.hidden.shape[:-1], self._source.weight.shape[0]))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self._form.dtype

    @property
    def device(self) -> torch.device:
        return self._form.hidden.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def _then(self, form: Form | None, function: Callable[..., Tensor], *arguments: Any) -> Any:
        """Note a step that leads to `form`. With no form, take it."""
        if form is None or self._source.is_computed or not torch.is_grad_enabled():
            return function(self.tensor(), *arguments)
        return Logits(self._source, form, (self, function, arguments))

    def contiguous(self) -> Any:
        return self._then(self._form, Tensor.contiguous)

    def to(self, *arguments: Any, **options: Any) -> Any:
        given = (*arguments, *options.values())
        if len(given) != 1 or not isinstance(given[0], torch.dtype) or given[0] not in (self.dtype, torch.float32):
            return self.tensor().to(*arguments, **options)
        return self._then(self._form.changed(dtype=given[0]), Tensor.to, given[0])

    def view(self, *shape: Any) -> Any:
        return self._then(self._reshaped(shape), Tensor.view, *shape)

    def reshape(self, *shape: Any) -> Any:
        return self._then(self._reshaped(shape), Tensor.reshape, *shape)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Any:
        hidden = self._form.hidden
        form = None if end_dim in (-1, self.ndim - 1) else self._form.changed(hidden=hidden.flatten(start_dim, end_dim))
        return self._then(form, Tensor.flatten, start_dim, end_dim)

    def _reshaped(self, shape: Sequence[Any]) -> Form | None:
        shape = shape[0] if isinstance(shape[0], (tuple, list)) else shape
        hidden = self._form.hidden
        if len(shape) < 2 or shape[-1] != self.shape[-1]:
            return None
        return self._form.changed(hidden=hidden.reshape(*shape[:-1], hidden.shape[-1]))

    def __getitem__(self, index: Any) -> Any:
        form = self._form.changed(hidden=self._form.hidden[index]) if _selects_rows(index, self.ndim) else None
        return self._then(form, operator.getitem, index)

    def __mul__(self, other: Any) -> Any:
        return self._then(self._scaled(other) if _is_positive(other) else None, operator.mul, other)

    def __rmul__(self, other: Any) -> Any:
        return self * other

    def __truediv__(self, other: Any) -> Any:
        return self._then(self._scaled(1 / other) if _is_positive(other) else None, operator.truediv, other)

    def _scaled(self, factor: float) -> Form:
        form = self._form
        return form.changed(scale=form.scale * factor) if form.cap is None else form.changed(cap=form.cap * factor)

    def tanh(self) -> Any:
        return self._then(self._form.changed(cap=1.0) if self._form.cap is None else None, torch.tanh)

    def _cross_entropy(
        self,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor | None:
        """Compute the loss, or return None if it is not the one that we fuse."""
        source, (hidden, dtype, scale, cap) = self._source, self._form
        is_usual = weight is None and size_average is None and reduce is None and isinstance(target, Tensor)
        if not is_usual or self.ndim != 2 or target.dtype != torch.int64 or source.is_computed:
            return None
        bias, factor = source.bias, scale * (cap or 1)  # The fused cap divides by itself before the tanh.
        if not math.isclose(factor, 1, rel_tol=1e-12):
            hidden, bias = hidden * factor, None if bias is None else bias * factor
        source.is_in_a_loss = True
        is_widened = autocast_type(hidden) is not None and dtype != torch.float64
        with source.as_called():
            loss = linear_cross_entropy(
                hidden,
                source.weight,
                target,
                bias,
                ignore_index,
                reduction,
                label_smoothing=label_smoothing,
                soft_cap=cap,
            )
        return loss.to(torch.float32 if is_widened else dtype)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Sequence[Any] = (), options: Mapping[str, Any] | None = None
    ) -> Any:
        options = options or {}
        if arguments and isinstance(arguments[0], Logits):
            if function is torch.tanh and not options:
                return arguments[0].tanh()
            if function is functional.cross_entropy:
                loss = arguments[0]._cross_entropy(*arguments[1:], **options)
                if loss is not None:
                    return loss
        return function(*replaced(arguments, Logits.tensor), **replaced(options, Logits.tensor))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    def float(self) -> Any:  # It is last, since it hides the type of that name.
        return self.to(torch.float32)


def _passed_on(name: str) -> Callable[..., Any]:
    return lambda logits, *arguments: getattr(logits.tensor(), name)(*replaced(arguments, Logits.tensor))


_ARITHMETIC = ("add", "sub", "pow", "matmul", "floordiv", "mod")
_IN_PLACE = ("iadd", "isub", "imul", "itruediv", "setitem")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
for _name in (*_ARITHMETIC, *(f"r{each}" for each in _ARITHMETIC), *_IN_PLACE, *_COMPARISONS):
    setattr(Logits, f"__{_name}__", _passed_on(f"__{_name}__"))
for _name in ("rtruediv", "neg", "abs", "len", "iter"):
    setattr(Logits, f"__{_name}__", _passed_on(f"__{_name}__"))


def _is_positive(value: Any) -> bool:
    return isinstance(value, (int, float)) and 0 < value < math.inf


def _selects_rows(index: Any, ndim: int) -> bool:
    """Say whether it slices only the leading axes, as `[..., :-1, :]` and `[:, :-1]` do."""
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is Ellipsis or isinstance(part, (slice, int)) for part in parts):
        return False
    if len(parts) < ndim and not any(part is Ellipsis for part in parts):
        return True
    last = parts[-1]
    return isinstance(last, slice) and last.start is None and last.stop is None and last.step is None


def replaced(value: Any, function: Callable[[Logits], Any]) -> Any:
    """Return `value`, with `function` of any logits that it holds in tuples, lists, mappings or dataclasses."""
    if isinstance(value, Logits):
        return function(value)
    if not _holds_logits(value):
        return value
    if isinstance(value, (tuple, list)):
        items = [replaced(item, function) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    fields = {name: replaced(item, function) for name, item in _fields_of(value).items()}
    return type(value)(**fields) if hasattr(value, "__dataclass_fields__") else type(value)(fields)


def _holds_logits(value: Any) -> bool:
    items = value if isinstance(value, (tuple, list)) else _fields_of(value).values()
    return isinstance(value, Logits) or any(_holds_logits(item) for item in items)


def _fields_of(value: Any) -> Mapping[str, Any]:
    if isinstance(value, dict):
        return dict(value.items())
    return {name: getattr(value, name) for name in getattr(type(value), "__dataclass_fields__", ())}
