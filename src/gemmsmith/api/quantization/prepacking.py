"""Putting weights and their scales, once, in the order that a target's kernels read fastest."""

from dataclasses import replace
from typing import Any

from gemmsmith.api.arrays.math import pieces, readable, readable_pair
from gemmsmith.api.arrays.registry import library_of
from gemmsmith.api.dispatch.devices import device_for
from gemmsmith.api.encoded import Encoded, stored_array
from gemmsmith.api.operands import Quantized, quantized_type
from gemmsmith.api.operators import is_compiling, outside_the_graph
from gemmsmith.api.quantization.elements import reordered
from gemmsmith.api.quantization.shuffling import shuffled_array, shuffled_mx, suits_shuffling, unshuffled_mx
from gemmsmith.api.quantization.weights import along_rows
from gemmsmith.problem.block_scales import SCALINGS
from gemmsmith.problem.dtypes import E2M1
from gemmsmith.problem.encoding import grouped
from gemmsmith.problem.operand_types import OperandType
from gemmsmith.problem.orders import MODERATE, MODERATE_SCALES, order_block
from gemmsmith.targets import Target

_MAGNITUDE_BITS = 0x77  # Of two e2m1 codes.


def prepack(weights: Any, target: str | None = None) -> Any:
    """Return the same weights, laid out for the kernels of `target`: by default those of the device that holds them.

    The result stands for the same matrix, and works on any target. Its layout may change from one release to the
    next, so store the weights as they were. What is best as it is comes back as it is.
    """
    if is_compiling():
        return outside_the_graph(prepack, weights, target)
    array = stored_array(weights)
    chosen = device_for(library_of("weights", array).span("weights", array).place, target, None).target
    if not isinstance(weights, Encoded):
        return shuffled_array(weights, chosen)
    if not isinstance(weights, Quantized) or weights.scales is None:
        return weights
    weights = unshuffled_mx(weights)
    turned = weights if weights.axis == -1 else weights.mT
    if suits_shuffling(turned, chosen):
        packed = shuffled_mx(unpacked(turned))
        return packed if weights.axis == -1 else packed.mT
    operand_type = quantized_type(weights.format)
    if operand_type.dtype.kind != "int" and operand_type.dtype.bits != 4:  # Matrix instructions take these as they are.
        return weights
    order = _order_for(operand_type, turned.shape[-1], chosen)
    packed = _in_order(turned, MODERATE if order == "quads" and _has_moderate_scales(turned) else order)
    # Hopper copies scales in whole words, and only nvfp4 has one of them in each row of even the shallowest chunk.
    fills_words = operand_type.scaling == "nv" and packed.scales.shape[-1] % 4 == 0
    if packed.scales.itemsize > 1 or (chosen.multiplies_from_shared and not fills_words):
        packed = replace(packed, scales=_along_rows(packed.scales))
    if packed.zeros is not None:
        packed = replace(packed, zeros=_along_rows(packed.zeros))
    return packed if weights.axis == -1 else packed.mT


def unpacked(weights: Quantized) -> Quantized:
    """Return the weights with their elements in the plain order, which is the one to store."""
    if not weights.order:
        return weights
    return _in_order(weights, "") if weights.axis == -1 else _in_order(weights.mT, "").mT


def _order_for(operand_type: OperandType, k: int, target: Target) -> str:
    dtype = operand_type.dtype
    if operand_type.scaling == "mx" and dtype in target.scaled_unpacks:
        return ""
    order = "quads" if target.multiplies_from_shared else "pairs"
    return "" if k % order_block(order, dtype.bits) else order


def _has_moderate_scales(weights: Quantized) -> bool:
    """Say whether the scales suit the moderate order. On a GPU this waits for the device."""
    operand_type = quantized_type(weights.format)
    scaling = SCALINGS[operand_type.scaling]
    if operand_type.dtype is not E2M1:
        return False
    xp, data, scales = readable_pair("data", weights.data, "scales", weights.scales)
    moderate, codes = MODERATE_SCALES[scaling.dtype], scales.view(xp.uint8)
    is_small = codes < moderate.start
    if (codes >= moderate.stop).any():
        return False
    for piece in pieces(weights.shape) if is_small.any() else ():
        magnitudes = reordered(data[piece], E2M1, weights.order, "", xp) & _MAGNITUDE_BITS
        if (grouped(magnitudes, scaling.depth // 2).any(-1) & is_small[piece]).any():
            return False
    return True


def _in_order(weights: Quantized, order: str) -> Quantized:
    weights = unshuffled_mx(weights)
    xp, data, _ = readable("data", weights.data)
    dtype = quantized_type(weights.format).dtype
    result = xp.empty(data.shape, dtype=data.dtype, device=data.device)
    for piece in pieces(weights.shape):
        result[piece] = reordered(data[piece], dtype, weights.order, order, xp)
    return replace(weights, data=result, order=order)


def _along_rows(entries: Any) -> Any:
    xp, entries, _ = readable("scales", entries)
    bits = entries.view(getattr(xp, f"int{8 * entries.itemsize}"))  # PyTorch cannot fill every float type.
    result = along_rows(tuple(entries.shape), bits.dtype, entries.device, xp)
    result[...] = bits
    return result.view(entries.dtype)
