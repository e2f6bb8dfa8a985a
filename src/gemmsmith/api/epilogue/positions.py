"""Recognising an array that an epilogue function made for itself as a formula of each element's position.

NumPy has worked such an array out before the tracer sees it, so only its values are left. They are matched with a few
straight segments, along the rows, the columns or the diagonals:

    np.arange(n) * 2                            is    place * 2
    np.arange(n) <= np.arange(m)[:, None]       is    where(place - row < 1, 1, 0)
"""

from collections.abc import Mapping

import numpy as np

from gemmsmith.problem.dtypes import Array
from gemmsmith.problem.epilogue.expression import Expr, call, named

MOST_SEGMENTS = 4  # A window of distances, with a constant on each side of it.


def is_uniform(values: Array, axis: int | None = None) -> bool:
    """Say whether the values are all the same, or the same along this axis."""
    first = values.ravel()[:1] if axis is None else values.take([0], axis)
    return bool(((values == first) | ((values != values) & (first != first))).all())


def of_matrix(matrix: Array, columns: Array, counters: Mapping[str, Array]) -> Expr | None:
    """Give the formula for a row of `matrix` at these columns, one for each place, or None if there is none.

    `counters` holds the value at each place of every input that numbers the places.
    """
    rows, width = matrix.shape
    if is_uniform(matrix, axis=0):
        is_segmented = _segmented(matrix[0], np.arange(width), named("place")) is not None
        return _of_places(matrix[0, columns], counters, MOST_SEGMENTS if is_segmented else 1)
    if is_uniform(matrix[:, columns], axis=1):
        return _segmented(matrix[:, columns[0]], np.arange(rows), named("row"))
    column = _of_places(columns, counters, 1)
    if column is None or not np.array_equal(matrix[1:, 1:], matrix[:-1, :-1]):
        return None
    diagonals = np.concatenate([matrix[:0:-1, 0], matrix[0]])
    return _segmented(diagonals, np.arange(1 - rows, width), column - named("row"))


def _of_places(values: Array, counters: Mapping[str, Array], most: int) -> Expr | None:
    """Match one value for each place, by the counter that needs the fewest segments."""
    for count in range(1, most + 1):
        for name, counter in counters.items():
            if (formula := _segmented(values, counter, named(name), count)) is not None:
                return formula
    return None


def _segmented(values: Array, positions: Array, position: Expr, most: int = MOST_SEGMENTS) -> Expr | None:
    """Match values at rising `positions` with at most that many segments. `position` is the formula for those."""
    values = values.astype(np.float64)
    length, first = _first_segment(values, positions, position)
    if length == len(values):
        return first
    if most == 1 or (rest := _segmented(values[length:], positions[length:], position, most - 1)) is None:
        return None
    return call("where", position < float(positions[length]), first, rest)


def _first_segment(values: Array, positions: Array, position: Expr) -> tuple[int, Expr]:
    """Give the length of the straight segment with which the values start, and its formula."""
    if is_uniform(values):
        return len(values), Expr("constant", leaf=float(values[0]))
    with np.errstate(all="ignore"):
        slope = (values[1] - values[0]) / (positions[1] - positions[0])
        intercept = values[0] - slope * positions[0]
        sloped = _leading_run(values == intercept + slope * positions)
    if slope == 0 or sloped < min(3, len(values)):  # Any two values lie on a line, though they may be just a step.
        return max(1, _leading_run(values == values[0])), Expr("constant", leaf=float(values[0]))
    scaled = position if slope == 1 else position * float(slope)
    return sloped, scaled + float(intercept) if intercept else scaled


def _leading_run(is_true: Array) -> int:
    return len(is_true) if is_true.all() else int(is_true.argmin())
