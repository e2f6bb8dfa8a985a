"""Low-bit weights that a kernel cannot walk along the product's K as they are stored.

Where their columns were sorted into groups, the activations are gathered into the same order. Where the product
sums over their rows, as the gradient for the input does, they are decoded into a temporary first.
"""

from typing import Any

from gemmsmith.api.arrays.registry import library_of
from gemmsmith.api.encoded import K_AXIS, Encoded
from gemmsmith.api.operands import Quantized
from gemmsmith.api.quantization.decoding import decoded
from gemmsmith.api.quantization.shuffling import unshuffled_mx
from gemmsmith.problem.dtypes import BF16
from gemmsmith.problem.weights import HALF_TYPES


def multipliable(weights: Quantized, side: str, other: Any) -> tuple[Any, Any]:
    """Return the weights and the other operand, for one call. Whatever does not fit is left for lowering to refuse."""
    weights = unshuffled_mx(weights)
    if isinstance(other, Encoded):
        return (decoded(weights, BF16) if weights.axis == K_AXIS[side] else weights), other
    other_side = "b" if side == "a" else "a"
    span = library_of(other_side, other).span(other_side, other)
    if weights.axis != K_AXIS[side]:
        return (decoded(weights, span.dtype) if span.dtype in HALF_TYPES else weights), other
    if weights.ndim > 2:  # Each matrix has an order of its own.
        return decoded(weights, span.dtype if span.dtype in HALF_TYPES else BF16), other
    axis = max(K_AXIS[other_side], -len(span.shape))
    if not span.shape or span.shape[axis] != weights.shape[weights.axis]:
        return weights, other
    if library_of("permutation", weights.permutation).span("permutation", weights.permutation).place != span.place:
        return weights, other
    take = getattr(other, "index_select", None)
    return weights, take(axis, weights.permutation) if take else other.take(weights.permutation, axis)
