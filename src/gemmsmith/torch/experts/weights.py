"""The experts' weights as an operator takes them: five tensors, and a text that says how to read them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gemmsmith.torch.frozen_weights import FROZEN, Frozen, assembled, parts_and_format

PLAIN, TURNED = "", "turned"  # Any other text is a format and an order, with a colon between.


def taken_apart(weight: Tensor | Frozen) -> tuple[tuple[Any, ...], str]:
    """A transposed view is passed as it is stored, so that its gradient is written that way."""
    if isinstance(weight, FROZEN):
        parts, format = parts_and_format(weight)
        return parts, format + ":" + weight.order
    if weight.stride(2) != 1 and weight.stride(1) == 1:
        return (weight.transpose(1, 2), None, None, None, None), TURNED
    return (weight, None, None, None, None), PLAIN


def put_together(parts: Sequence[Any], form: str) -> Any:
    """Return the (E, outputs, inputs) weights."""
    if form in (PLAIN, TURNED):
        return parts[0].transpose(1, 2) if form == TURNED else parts[0]
    format, _, order = form.partition(":")
    return assembled(parts, format, order)
