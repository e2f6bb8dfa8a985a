"""Compressing a 2:4 sparse matrix, and back. Values move as their bits, so every type takes the same code."""

import numbers
from typing import Any

from gemmsmith.api.arrays.math import converted, first_position, index_text, pieces, readable, readable_pair
from gemmsmith.api.operands import Sparse
from gemmsmith.api.operands.checks import check_depth, k_axis
from gemmsmith.api.operands.sparse import check_sparse_type
from gemmsmith.api.operators import as_operator, is_watched
from gemmsmith.errors import InvalidInput
from gemmsmith.problem.encoding import GROUP, METADATA_DEPTH, grouped, joined, metadata_of, spread


def compress(x: Any, *, axis: int = -1, metadata_layout: int = 1) -> Sparse:
    """Keep the two values of each four along `axis` that are not zero. A matrix that has more is refused.

    x is a NumPy array or a PyTorch tensor. `axis` is K: compress weights along their last axis, and multiply
    with `matmul(x, w.T)`. The metadata is contiguous along K in layout 0, and along the other axis in layout 1.
    """
    if is_watched(x):
        return as_operator("compress", x, axis=axis, metadata_layout=metadata_layout)  # type: ignore[no-any-return]
    axis = k_axis("x", x, axis)
    check_sparse_type("x", x)
    xp, x, span = readable("x", x)
    if not isinstance(metadata_layout, numbers.Integral) or int(metadata_layout) not in (0, 1):
        raise InvalidInput(f"metadata_layout={metadata_layout!r:.40} does not exist; use 0 or 1")
    bits = _bits(x.swapaxes(axis, -1), xp)
    *batch, rows, k = bits.shape
    check_depth(k, METADATA_DEPTH, "a sparse operand")
    values = xp.empty((*batch, rows, k // 2), dtype=bits.dtype, device=x.device)
    stored = (k // METADATA_DEPTH, rows) if metadata_layout else (rows, k // METADATA_DEPTH)
    metadata = xp.empty((*batch, *stored), dtype=xp.uint8, device=x.device).swapaxes(-1 - metadata_layout, -1)
    sign_bits = int(span.dtype.kind == "float" and span.dtype.has_negative_zero)
    for piece in pieces(bits.shape):
        groups = grouped(bits[piece], GROUP)
        is_kept = groups << sign_bits != 0
        if at := first_position(is_kept.sum(-1) > 2, piece, xp):
            start = at[-1] * GROUP
            held = converted(x.swapaxes(axis, -1)[tuple(at[:-1])][start : start + GROUP], xp.float64).tolist()
            raise InvalidInput(
                f"x is not 2:4 sparse: x{index_text([*at[:-1], f'{start}:{start + GROUP}'], axis)} holds "
                f"{', '.join(f'{value:.4g}' for value in held)}; set at least two of every four to zero"
            )
        values[piece], metadata[piece] = _compressed(groups, is_kept, xp)
    result = Sparse(values.view(x.dtype), metadata)
    return result if axis == -1 else result.mT


def decompress(x: Sparse) -> Any:
    """Return the dense array, of the same type, library and device."""
    if not isinstance(x, Sparse):
        raise InvalidInput(f"x is a {type(x).__name__}; pass a gemmsmith.Sparse")
    if is_watched(x):
        return as_operator("decompress", x)
    turned = x if x.axis == -1 else x.mT
    xp, values, metadata = readable_pair("values", turned.values, "metadata", turned.metadata)
    bits = _bits(values, xp)
    result = xp.empty(turned.shape, dtype=bits.dtype, device=bits.device)
    for piece in pieces(turned.shape):
        result[piece] = spread(bits[piece], metadata[piece], xp)
    return result.view(values.dtype).swapaxes(x.axis, -1)


def _bits(array: Any, xp: Any) -> Any:
    return array.view(getattr(xp, f"int{8 * array.itemsize}"))


def _compressed(groups: Any, is_kept: Any, xp: Any) -> tuple[Any, Any]:
    """Return the values and the metadata. A group with fewer than two values keeps its first zeros too."""
    at_1, at_2, at_3 = (is_kept[..., place] for place in range(1, GROUP))
    second = (at_3, 3), (at_2, 2)
    first = (at_2 & at_3, 2), (at_1 & (at_2 | at_3), 1)
    values, places = [], []
    for ((if_high, high), (if_low, low)), otherwise in ((first, 0), (second, 1)):
        value = xp.where(if_low, groups[..., low], groups[..., otherwise])
        values.append(xp.where(if_high, groups[..., high], value))
        places.append(converted(xp.where(if_high, high, xp.where(if_low, low, otherwise)), xp.uint8))
    return joined(xp.stack(values, -1)), metadata_of(joined(xp.stack(places, -1)), xp)
