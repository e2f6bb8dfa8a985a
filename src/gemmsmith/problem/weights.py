"""Products in which a low-bit operand is dequantised to 16 bits, and then multiplied as a plain one.

    weight = round16((element - zero point) * scale)

The scale is first rounded to the 16-bit type too, unless it is f32 or the elements are fp8.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gemmsmith.errors import InvalidInput
from gemmsmith.problem.block_scales import BlockScales
from gemmsmith.problem.dtypes import BF16, E8M0, F16, F32, U4, U8, Array, DType, quantize

HALF_TYPES = (F16, BF16)
HAS_ZERO_POINTS = (U4, U8)


def rounds_scales(elements: DType, scales: DType) -> bool:
    """Say whether the scale is rounded before it is applied. Those of fp8 elements are too small for that in f16."""
    return scales is not F32 and not elements.is_fp8


def must_dequantize(elements: DType, scales: BlockScales | None, order: str) -> bool:
    """Say whether no matrix instruction takes this operand as it is stored."""
    return scales is not None and (elements.kind == "int" or scales.tensor.dtype not in (E8M0, F32) or bool(order))


def dequantizing_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return what to add to the `fields` of a `ProblemType`, so that low-bit operands are multiplied in 16 bits.

    That happens beside an f16 or bf16 operand, in its type, and wherever there is no other way, in bf16. A caller
    that names the type to multiply fp8 or MX elements in keeps their scales on the sums.
    """
    types = {side: fields[side].dtype for side in "ab"}
    scales = {side: found for side in "ab" if (found := fields.get(f"scales_{side}"))}
    is_forced = any(must_dequantize(types[side], scales[side], fields.get(f"order_{side}", "")) for side in scales)
    plain = [types[side] for side in "ab" if side not in scales and not types[side].is_sub_byte]
    is_mixed = len(plain) == 1 and plain[0] in HALF_TYPES
    added: dict[str, Any] = {}
    if "multiply_a" not in fields and "multiply_b" not in fields and (is_forced or is_mixed):
        if plain and plain[0] not in HALF_TYPES and not plain[0].is_fp8:
            raise InvalidInput(
                f"low-bit weights multiply f16, bf16 or fp8, not {plain[0]}; convert it"
                + (", or pass precision='bf16'" if plain[0].kind == "float" else "")
            )
        factor = plain[0] if is_mixed else BF16
        added = {f"multiply_{side}": factor for side in "ab" if types[side] is not factor}
        is_forced |= all(types[side].bits in (4, 8) for side in scales) and not fields.get("sparse")
    for side, found in scales.items() if is_forced else ():
        zeros = found.zeros or (replace(found.tensor, dtype=U8) if types[side] in HAS_ZERO_POINTS else None)
        added[f"scales_{side}"] = replace(found, dequantized=True, zeros=zeros)
    return added


def dequantized(elements: Array, scales: Array, stored: DType, scale_type: DType, factor: DType) -> Array:
    """Return the weights as a kernel makes them, in float64. The zero points have been taken off `elements`."""
    if rounds_scales(stored, scale_type):
        scales = quantize(scales, factor).astype(np.float64)
    return quantize(quantize(elements * scales, F32), factor).astype(np.float64)
