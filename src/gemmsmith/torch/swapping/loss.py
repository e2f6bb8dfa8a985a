"""`fuse_loss=True`: while the model's `forward` runs, its head gives `Logits` in place of a tensor."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gemmsmith.errors import InvalidInput
from gemmsmith.torch.layers import linear
from gemmsmith.torch.modules import BaseLinear, Fp8Linear, Linear
from gemmsmith.torch.swapping.classes import replacement, stock_class
from gemmsmith.torch.swapping.facts import has_global_hooks, is_unwatched
from gemmsmith.torch.swapping.logits import Logits, replaced


class Head(BaseLinear):
    """The layer that makes a model's logits."""

    _given: list[Logits] | None = None  # A list while the model waits for logits.

    def forward(self, input: Tensor) -> Any:
        if self._given is None or not torch.is_grad_enabled():
            return linear(input, self.weight, self.bias)
        logits = Logits.of(input, self.weight, self.bias)
        self._given.append(logits)
        return logits


def head_of(model: nn.Module) -> str:
    """Return its name. A wrong guess could only miss the fusion, since `Logits` computes whatever is asked of it."""
    layers = {module: name for name, module in model.named_modules() if isinstance(module, nn.Linear) and name}
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if head is None:
        vocabularies = [each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)]
        head = next(reversed([each for each in layers if each.out_features in vocabularies] or [None, *layers]))
    if type(head) not in (nn.Linear, Linear, Fp8Linear, Head) or head not in layers:
        raise InvalidInput(
            "fuse_loss needs a model that ends in a plain nn.Linear and computes its own loss; "
            "otherwise call gemmsmith.torch.linear_cross_entropy on its hidden states"
        )
    return str(layers[head])


def fuse_head(model: nn.Module, name: str) -> None:
    model.get_submodule(name).__class__ = Head
    model.__class__ = replacement(stock_class(model), _forward_for)
    model._gemmsmith_head = tuple(name.split("."))


def _forward_for(stock: Any) -> Callable[..., Any]:
    names = list(inspect.signature(stock.forward).parameters)[1:]
    labels_at = names.index("labels") if "labels" in names else None

    def forward(self: nn.Module, *arguments: Any, **options: Any) -> Any:
        has_labels = labels_at is None or len(arguments) > labels_at or options.get("labels") is not None
        head = _unwatched_head(self) if has_labels and torch.is_grad_enabled() else None
        if head is None:
            return stock.forward(self, *arguments, **options)
        given: list[Logits] = []
        head._given = given
        try:
            result = stock.forward(self, *arguments, **options)
        finally:
            head._given = None
        if not torch.compiler.is_dynamo_compiling() and any(each._source.is_computed for each in given):
            message = "fuse_loss saves nothing here: the model uses its logits for more than F.cross_entropy"
            warnings.warn(message, stacklevel=2)
        return replaced(result, Logits.for_the_caller)

    return forward


def _unwatched_head(model: nn.Module) -> Head | None:
    """A hook on the way must see real logits, and one of FSDP's frees the weight as soon as the head returns."""
    module = model
    for name in model._gemmsmith_head:
        module = getattr(module, name, None)
        if module is None or not is_unwatched(module):
            return None
    return module if type(module) is Head and not has_global_hooks() else None
