"""From a block's largest magnitude to its scale, and from its values to the numbers that are rounded.

The results have the same bits as those of `api.quantization.blocks`, which divides in f32.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from gemmsmith import ir
from gemmsmith.ir import F32, Value
from gemmsmith.problem import DType, dtypes

_FRACTION_BITS, _BIAS = dtypes.F32.mantissa_bits, dtypes.F32.exponent_bias
_LEAST_NORMAL = 2.0 ** (1 - _BIAS)
_NAN_CODE, _NAN_BITS = 0xFF, 0x7FC00000
_NANS = {dtypes.BF16: 0x7FC0, dtypes.F16: 0x7E00, dtypes.E4M3: 0x7F}
_ROUNDER = 1.5 * 2.0**_FRACTION_BITS
_LIFT = 2.0**64  # Keeps the remainder of a small number's division from underflowing.


@dataclass(frozen=True)
class BlockScale:
    stored: Value  # In the low bytes of a word.
    is_finite: Value  # If it is not, the scale is NaN, and the block's elements must be stored as zeros.
    divided: Callable[[Value], Value]  # It takes one of the block's values to the number that is rounded.
    zero_point: Value | None = None  # In the low byte of a word.


def unscaled() -> BlockScale:
    return BlockScale(ir.constant(0), ir.as_value(True), lambda value: value)


def block_scale(peak: Value, dtype: DType, scale_type: DType) -> BlockScale:
    """Return the scale of a block whose largest magnitude is `peak`, for elements of `dtype`."""
    is_finite = peak < math.inf
    if scale_type is dtypes.E8M0:
        exponent = (ir.extract(peak, 0) >> _FRACTION_BITS) & 0xFF
        code = ir.maximum(exponent + (1 - math.frexp(dtype.largest)[1]), 0)
        inverse = _inverse_power(code)
        return BlockScale(ir.select(is_finite, code, _NAN_CODE), is_finite, lambda value: value * inverse)
    scale = ir.select(peak.eq(0.0), 1.0, ir.maximum(_over_constant(peak, dtype.largest), _LEAST_NORMAL))
    return BlockScale(ir.select(is_finite, ir.extract(scale, 0), _NAN_BITS), is_finite, _divider(scale))


def group_scale(high: Value, low: Value | None, dtype: DType, scale_type: DType, outer: Value | None) -> BlockScale:
    """As `api.quantization.weights` has it: the scale is rounded to its type before anything is divided by it.

    `high` is the largest magnitude. With zero points it is how far the group reaches above zero, and `low` how far
    below. nvfp4's values are first divided by `outer`.
    """
    peak = high if low is None else ir.maximum(high, low)
    is_finite = peak < math.inf
    reduced = (lambda value: value) if outer is None else _divider(outer)
    steps = _over_constant(high := reduced(high), dtype.largest)
    if low is not None:
        steps = steps + _over_constant(low, dtype.largest)
    steps = ir.minimum(ir.maximum(steps, max(scale_type.smallest, _LEAST_NORMAL)), scale_type.largest)
    stored = ir.pack([ir.select((high if low is None else peak).eq(0.0), 1.0, steps)], scale_type)
    divided = _divider(ir.unpack(stored, 0, scale_type))
    stored = ir.select(is_finite, stored, _NANS[scale_type])
    if dtype.kind != "int":
        return BlockScale(stored, is_finite, lambda value: divided(reduced(value)))
    # A bf16 scale is within 2^-8 of the true step, so only a zero point's own rounding can take 4 bits out of range.
    is_tight = dtype.is_sub_byte and scale_type is dtypes.BF16
    if low is None:
        ends = (None, None) if is_tight else (-dtype.largest - 1, dtype.largest)
        return BlockScale(stored, is_finite, lambda value: _whole(divided(value), *ends))
    shifted = _whole(divided(low), 0.0, dtype.largest)
    point = shifted - _ROUNDER
    least, most = None if is_tight else -point, -point + dtype.largest
    zero_point = ir.select(is_finite, ir.extract(shifted, 0), 0)
    return BlockScale(stored, is_finite, lambda value: _whole(divided(value), least, most) + point, zero_point)


def global_scale(peak: Value) -> Value:
    """nvfp4's, from the matrix's largest finite magnitude."""
    ratio = _over_constant(peak, dtypes.E2M1.largest * dtypes.E4M3.largest)
    return ir.select(peak.eq(0.0), 1.0, ir.maximum(ratio, _LEAST_NORMAL))


def _whole(value: Value, least: Value | float | None, most: Value | float | None) -> Value:
    """Clamp it, and round it to an integer, which is left in the result's low bits."""
    value = value if least is None else ir.maximum(value, least)
    return (value if most is None else ir.minimum(value, most)) + _ROUNDER


def _inverse_power(biased_exponent: Value) -> Value:
    return ir.extract((-biased_exponent + 2 * _BIAS) << _FRACTION_BITS, 0, F32)


def _quotient(value: Value, divisor: Value, reciprocal: Value) -> Value:
    """Markstein's correction makes it the rounded quotient. Written with these signs, it keeps that of a zero."""
    estimate = value * reciprocal
    excess = ir.fma(estimate, divisor, -value)
    return ir.fma(excess, -reciprocal, estimate)


def _over_constant(value: Value, divisor: float) -> Value:
    is_small = value < 1 / _LIFT
    lifted = value * ir.select(is_small, ir.constant(_LIFT, F32), 1.0)
    quotient = _quotient(lifted, ir.constant(divisor, F32), ir.constant(1 / divisor, F32))
    return quotient * ir.select(is_small, ir.constant(1 / _LIFT, F32), 1.0)


def _divider(scale: Value) -> Callable[[Value], Value]:
    """Both sides are first multiplied by the power of two that brings the scale between 1 and 2."""
    power = _inverse_power((ir.extract(scale, 0) >> _FRACTION_BITS) & 0xFF)
    divisor = scale * power
    rough = ir.unary("frcp", divisor)
    reciprocal = ir.fma(ir.fma(-divisor, rough, 1.0), rough, rough)
    return lambda value: _quotient(value * power, divisor, reciprocal)
