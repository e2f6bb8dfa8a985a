"""A compiled graph's repeated call of `quantize`, without putting the call together or taking its result apart."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gemmsmith.api.arrays.torch_tensors import TORCH
from gemmsmith.api.operators.trees import from_text, rebuilt
from gemmsmith.api.quantization.blocks import QUANTIZERS


def repeated(text: str, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
    """Return the operator's results, or nothing unless `quantize` remembers such a call."""
    start = _start_of_label(text, *numbers)
    if not (start and (quantizer := QUANTIZERS.get((*start, TORCH.plain_facts(tensors[0]))))):
        return []
    made = quantizer.launch({"x": tensors[0].data_ptr()})
    return [made[role].as_strided(shape, strides) for role, shape, strides in quantizer.strided_views]


@functools.lru_cache(maxsize=1024, typed=True)
def _start_of_label(text: str, *numbers: Any) -> tuple[Any, ...]:
    """Return the function, format and axis of a call, or nothing if `quantize` cannot have remembered it."""
    _, (_, function), arguments, options = from_text(text)
    if function != "quantize":
        return ()
    leaves = {"tensor": [None], "number": numbers}
    _, format = rebuilt(arguments, leaves)
    axis = rebuilt(options, leaves)["axis"]
    return () if isinstance(axis, list) else (function, format, axis)
