"""Weights that are quantised or prepacked, and so have no gradient. An operator takes one as five tensors."""

from collections.abc import Sequence
from typing import Any

import torch

import gemmsmith
from gemmsmith.api.operands import Quantized
from gemmsmith.api.operators import as_operator, is_transforming
from gemmsmith.api.quantization.shuffling import Shuffled
from gemmsmith.errors import InvalidInput

Frozen = Quantized | Shuffled
FROZEN = (Quantized, Shuffled)  # Dynamo follows `isinstance` with a tuple.
PARTS = ("data", "scales", "zeros", "global_scale", "permutation")
UNQUANTIZED = ""  # In place of a format, for plain weights that `prepack` has shuffled.


def check_axis(name: str, weight: Frozen) -> None:
    """Refuse a weight whose K is not its last axis."""
    if weight.axis == -1:
        return
    if isinstance(weight, Shuffled):
        raise InvalidInput(f"{name} is prepacked along its outputs; prepack its transpose")
    raise InvalidInput(f"{name} is quantised along its outputs; quantise it with axis=-1")


def parts_and_format(weight: Frozen) -> tuple[tuple[Any, ...], str]:
    """Return its arrays in the order of `PARTS`, with None for those that it lacks, and its format."""
    if isinstance(weight, Shuffled):
        return (weight.data, None, None, None, None), UNQUANTIZED
    return (weight.data, weight.scales, weight.zeros, weight.global_scale, weight.permutation), weight.format


def assembled(parts: Sequence[Any], format: str, order: str) -> Any:
    """Put a weight together again, without checking its arrays."""
    if format == UNQUANTIZED:
        return Shuffled._unchecked({"data": parts[0], "order": order}, -1)
    return Quantized._unchecked({**dict(zip(PARTS, parts, strict=True)), "format": format, "order": order}, -1)


def plain(weight: Any, dtype: torch.dtype) -> Any:
    """Return a frozen weight as a tensor of this type. A tensor stays as it is."""
    if isinstance(weight, Shuffled):
        return weight._in_plain_order().to(dtype)
    if not isinstance(weight, Quantized):
        return weight
    # Only the dispatcher can reach the memory of a tensor that `torch.func` has wrapped.
    values = as_operator("dequantize", weight) if is_transforming() else gemmsmith.dequantize(weight)
    return values.to(dtype)


def readable_beside(weight: Any, dtype: torch.dtype) -> Any:
    """Return the weight, or a plain copy if no kernel multiplies it by this type. Kernels decode only to 16 bits."""
    is_readable = weight.data.dtype is dtype if isinstance(weight, Shuffled) else dtype.itemsize == 2
    return weight if is_readable else plain(weight, dtype)
