"""A compiled graph's repeated call of `quantize`, without putting the call together or taking its result apart."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from gemmsmith.api.arrays.torch_tensors import TORCH
from gemmsmith.api.functions import ROUTINES
from gemmsmith.api.operators.layouts import Layout
from gemmsmith.api.operators.trees import flattened, from_text, rebuilt
from gemmsmith.api.quantization.blocks import quantizer_for, wrapped

_known: dict[Hashable, Any] = ROUTINES.shortcuts  # Dropped with the routines, such as when a library is loaded.


def _label(text: str, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Hashable:
    facts = TORCH.plain_facts(tensors[0]) if len(tensors) == 1 else None
    return facts and ("encoding", text, facts, *numbers)


def repeated(text: str, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
    """Return the operator's results, or nothing unless `repeatable` has seen such a call."""
    if not (known := _known.get(_label(text, tensors, numbers))):
        return []
    quantizer, views = known
    made = quantizer.launch({"x": tensors[0].data_ptr()})
    return [made[role].as_strided(shape, strides) for role, shape, strides in views]


def repeatable(text: str, tensors: Sequence[Tensor], numbers: Sequence[Any], layouts: Sequence[Layout]) -> list[Tensor]:
    """Return the operator's results and note how they lie, or nothing unless the call is one known launch."""
    function, arguments, options = rebuilt(from_text(text), {"tensor": tensors, "number": numbers}, is_checked=False)
    if function != "quantize" or not (quantizer := quantizer_for(*arguments, **options)):
        return []
    made = quantizer.launch(addresses := {"x": tensors[0].data_ptr()})
    found: list[Tensor] = []
    flattened(wrapped(quantizer.views(made), arguments[1], quantizer.axes), {"tensor": found})
    results = [layout.holding(tensor) for layout, tensor in zip(layouts, found, strict=True)]
    roles = {addresses[role]: role for role in made}
    if all(each.data_ptr() in roles for each in results) and (label := _label(text, tensors, numbers)):  # No copies.
        _known[label] = quantizer, [(roles[each.data_ptr()], each.shape, each.stride()) for each in results]
    return results
