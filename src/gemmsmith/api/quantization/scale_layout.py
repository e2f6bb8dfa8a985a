"""Where the f32 scales of 1 x 128 blocks lie, whichever of `quantize` and an epilogue makes them.

A copy engine fetches one block's scales for a tile of rows as one aligned run. The rows of all batches follow each
other, so that a batch times one matrix can still run as one tall product. Scales of shape (2, 5, 3) are therefore the
first 10 columns of an array of shape (3, 12).
"""

import math
from dataclasses import replace
from typing import Any

from gemmsmith.api.arrays.spans import Span
from gemmsmith.arithmetic import round_up
from gemmsmith.problem.dtypes import F32
from gemmsmith.problem.tensor import MAX_ALIGN


def stored_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Give the shape of the dense array that holds scales of the shape (..., rows, blocks)."""
    return shape[-1], round_up(math.prod(shape[:-1]), MAX_ALIGN // F32.bytes)


def view_of(stored: Any, shape: tuple[int, ...]) -> Any:
    """Give the scales that such an array holds."""
    return stored[:, : math.prod(shape[:-1])].T.reshape(shape)


def span_of_view(shape: tuple[int, ...], place: str) -> Span:
    """Give the span that `view_of` will have."""
    rows, stored = Span.dense(F32, shape[:-1], place), Span.dense(F32, stored_shape(shape), place)
    return replace(rows, shape=shape, strides=(*rows.strides, stored.strides[0]))
