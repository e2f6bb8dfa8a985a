"""What the float64 reference needs for a function's columns, reductions and blocks.

Values have the axes (..., M, places). Arrays may be NumPy's or PyTorch's; `xp` is the module that made them.
"""

import math
from collections.abc import Sequence
from typing import Any

from gemmsmith.arithmetic import ceil_div
from gemmsmith.problem.bounds import Expected, wrapped
from gemmsmith.problem.dtypes import E8M0, F32, DType
from gemmsmith.problem.epilogue.columns import Columns
from gemmsmith.problem.epilogue.program import Fold

_LOGSUMEXP_ROUNDINGS = 64  # Partial results pass through exp and log once for each step that joins them.


def part_of(whole: Expected, columns: Columns, part: int, places: Any) -> Expected:
    """`places` counts from 0 to their number."""
    if columns == Columns():
        return whole
    taken = columns.at(places, part, len(places))
    return Expected(whole.value[..., taken], whole.bound[..., taken])


def joined(parts: Sequence[Expected], columns: Columns, places: Any, xp: Any) -> Expected:
    """Return the inverse of `part_of`."""
    if len(parts) == 1:
        return parts[0]
    order = xp.argsort(xp.concatenate([columns.at(places, part, len(places)) for part in (0, 1)]))
    value, bound = (xp.concatenate([getattr(each, field) for each in parts], -1) for field in ("value", "bound"))
    return Expected(value[..., order], bound[..., order])


def reduced(fold: Fold, terms: Sequence[Expected], kept: str, compute: DType, xp: Any) -> Expected:
    axis = -1 if kept == "m" else -2
    value, bound = (xp.concatenate([getattr(each, field) for each in terms], axis) for field in ("value", "bound"))
    drift = 2 * math.sqrt(value.shape[axis]) * compute.unit_roundoff
    total = value.sum(axis, keepdims=True)
    if fold == "sum":
        bound = (bound + drift * abs(value)).sum(axis, keepdims=True)
        return Expected(wrapped(total) if compute.kind == "int" else total, bound)
    if not value.shape[axis]:
        return Expected(total + (math.inf if fold == "min" else -math.inf), total)
    peak = (xp.amin if fold == "min" else xp.amax)(value, axis, keepdims=True)
    bound = xp.amax(bound, axis, keepdims=True)
    if fold != "logsumexp":
        return Expected(peak, bound)
    peak = xp.where(xp.isfinite(peak), peak, 0)
    total = peak + xp.log(xp.exp(value - peak).sum(axis, keepdims=True))
    rounding = drift + _LOGSUMEXP_ROUNDINGS * compute.unit_roundoff * (1 + abs(total))
    return Expected(total, xp.where(xp.isfinite(total), bound + rounding, 0))


def in_blocks(exact: Expected, length: int, dtype: DType, scale_type: DType, xp: Any) -> tuple[Expected, Expected]:
    """The elements before they are rounded, and the scales. Where an MX scale is in doubt, so is its whole block."""
    width = exact.value.shape[-1]
    columns = xp.arange(ceil_div(width, length) * length, device=exact.value.device)
    taken = xp.clip(columns, 0, max(width - 1, 0)).reshape(-1, length)
    owner = columns[:width] // length
    peak, doubt = (xp.amax(each[..., taken], -1) for each in (abs(exact.value), exact.bound))

    def scale_of(peak: Any) -> Any:
        if scale_type is E8M0:
            exponent = xp.floor(xp.log2(peak)) - math.floor(math.log2(dtype.largest))
            return 2.0 ** xp.clip(exponent, -E8M0.exponent_bias, None)
        return xp.where(peak == 0, 1, xp.clip(peak / dtype.largest, 2.0 ** (1 - F32.exponent_bias), None))

    is_finite, scale = xp.isfinite(peak), scale_of(peak)
    low, high = scale_of(xp.clip(peak - doubt, 0, None)), scale_of(peak + doubt)
    error = xp.fmax(abs(high - scale), abs(scale - low)) + (scale_type is F32) * 2 * F32.unit_roundoff * scale
    value = exact.value / scale[..., owner]
    bound = (exact.bound + abs(value) * error[..., owner]) / xp.fmin(low, scale)[..., owner]
    elements = Expected(*(xp.where(is_finite[..., owner], each, 0) for each in (value, bound)))
    return elements, Expected(xp.where(is_finite, scale, math.nan), error)
