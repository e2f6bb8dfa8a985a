"""Elements to and from the bits that store them, along the last axis of a NumPy array or a PyTorch tensor."""

from typing import Any

from gemmsmith.api.arrays.math import converted, type_in
from gemmsmith.problem import DType
from gemmsmith.problem.encoding import grouped, joined, regrouped
from gemmsmith.problem.orders import order_block, place_of, stored_depths


def encoded_elements(values: Any, dtype: DType, xp: Any) -> Any:
    """Values that are in range, as they are stored. PyTorch has no conversion to fewer than 8 bits."""
    if not dtype.is_sub_byte:
        return converted(values, type_in(xp, dtype))
    if dtype.kind == "int":
        return regrouped(converted(converted(values, xp.int8) & (2**dtype.bits - 1), xp.uint8), dtype.bits, 8, xp)
    steps, magnitudes = 2**dtype.mantissa_bits, abs(values)
    fractions, exponents = xp.frexp(magnitudes)
    # A rounded fraction has the leading one in it, which adds one to the exponent field, or two if it carries.
    normal = xp.round(fractions * (2 * steps)) + converted(exponents + dtype.exponent_bias - 2, xp.float32) * steps
    codes = xp.where(magnitudes < steps * dtype.smallest, xp.round(magnitudes / dtype.smallest), normal)
    signs = converted(xp.signbit(values), xp.uint8) << (dtype.bits - 1)
    return regrouped(converted(codes, xp.uint8) | signs, dtype.bits, 8, xp)


def decoded_elements(data: Any, dtype: DType, xp: Any) -> Any:
    """Stored elements as f32."""
    if not dtype.is_sub_byte:
        return converted(data, xp.float32)
    codes = converted(regrouped(data, 8, dtype.bits, xp), xp.int16)
    sign = 2 ** (dtype.bits - 1)
    if dtype.kind == "int":
        return converted(xp.where(codes > dtype.largest, codes - 2 * sign, codes), xp.float32)
    shifts = xp.clip(((codes % sign) >> dtype.mantissa_bits) - 1, 0, None)
    magnitudes = converted((codes % sign - (shifts << dtype.mantissa_bits)) << shifts, xp.float32) * dtype.smallest
    return xp.where(codes < sign, magnitudes, -magnitudes)


def reordered(data: Any, dtype: DType, old: str, new: str, xp: Any) -> Any:
    """Stored elements that lie in the order `old`, in the order `new`."""
    if old == new:
        return data
    codes = regrouped(data.view(xp.uint8), 8, dtype.bits, xp)
    places = [place_of(k, old, dtype.bits) for k in range(order_block(old, dtype.bits))]
    for picks in (places, list(stored_depths(new, dtype.bits))):
        codes = joined(grouped(codes, len(picks))[..., picks])
    return regrouped(codes, dtype.bits, 8, xp).view(data.dtype)
