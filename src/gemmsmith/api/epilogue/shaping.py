"""The functions that move an array's elements. Each turns an index of its result into one of its operand."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gemmsmith.api.epilogue.arrays import Index, Line, Row, Shape, Traced, at_line, elementwise, lifted
from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.formulas import varies
from gemmsmith.problem.epilogue.expression import Expr

if TYPE_CHECKING:
    from gemmsmith.api.epilogue.reading import Reading

_WHOLE = slice(None)


class Mismatch(Exception):
    """The columns are not taken in the way that was tried. Another way may still fit."""

    def __init__(self, line: Line | None = None, text: str = "") -> None:
        self.line, self.text = line, text


def shape_only(shape: Shape) -> Any:
    """Return an array that takes no memory, on which NumPy works out shapes and refuses bad arguments."""
    return np.broadcast_to(np.int8(0), shape)


def _column(position: Any, size: int, line: Line | None) -> Any:
    """Return an index that is to be computed with, and so cannot be a row's."""
    if not isinstance(position, Row):
        return position
    if size == 1:
        return 0
    raise at_line(line, "an epilogue can rearrange columns, but not rows or batches; do this to its result or operand")


def _moved(x: Traced, shape: Shape, source: Callable[[Index], Index], *, takes_columns: bool = False) -> Traced:
    """Return `x` in another shape.

    If it `takes_columns`, it is the line to blame when they turn out not to be pairs.
    """
    line = Line.current()

    def element(index: Index, reading: "Reading") -> Expr:
        try:
            return x.at(source(index), reading)
        except Mismatch as mismatch:
            mismatch.line = mismatch.line or (line if takes_columns else None)
            raise

    return Traced(shape, x.kind, element, [x], cast=x.cast, argument=x.argument, stored_type=x.stored_type)


def _indexed_shape(shape: Shape, keys: Sequence[Any], written: tuple[Any, ...]) -> Shape:
    """NumPy judges the index. It never sees the sizes of the axes that are taken whole, which may vary."""
    is_whole = [each == _WHOLE for each in keys if each is not None]
    hidden = tuple(1 if whole else size for size, whole in zip(shape, is_whole, strict=False))
    found = shape_only(hidden)[written].shape
    kept = iter([size for size, whole in zip(shape, is_whole, strict=True) if whole])
    makers = [each for each in keys if each is None or isinstance(each, slice)]
    return tuple(next(kept) if each == _WHOLE else size for each, size in zip(makers, found, strict=True))


def getitem(x: Traced, key: Any) -> Traced:
    keys = list(key) if isinstance(key, tuple) else [key]
    if not all(each is None or each is ... or isinstance(each, slice | int | np.integer) for each in keys):
        raise Unsupported("an epilogue indexes with slices and numbers; to pick columns, use numpy.take_along_axis")
    written, line = (*keys, *([] if ... in keys else [...])), Line.current()
    skipped = [slice(None)] * (x.ndim - sum(each is not None and each is not ... for each in keys))
    gap = keys.index(...) if ... in keys else len(keys)
    keys[gap : gap + 1] = skipped
    shape = _indexed_shape(x.shape, keys, written)

    def source(index: Index) -> Index:
        positions, sizes, found = iter(index), iter(x.shape), list[Any]()
        for each in keys:
            if each is None:
                next(positions)
                continue
            size = next(sizes)
            if each == _WHOLE:
                found.append(next(positions))
            elif isinstance(taken := range(size)[each], int):
                found.append(taken)
            elif taken == range(size):
                found.append(next(positions))
            else:
                found.append(taken.start + taken.step * _column(next(positions), len(taken), line))
        return tuple(found)

    return _moved(x, shape, source, takes_columns=any(each not in (None, slice(None)) for each in keys))


def _matching_axes(new: Shape, old: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the shortest runs of axes that hold the same elements in both shapes. Axes of length 1 may be left out."""
    same = next((axis for axis, (x, y) in enumerate(zip(new, old, strict=False)) if x != y), min(len(new), len(old)))
    yield from (([axis], [axis]) for axis in range(same))
    left = [[axis for axis in range(same, len(shape)) if shape[axis] != 1] for shape in (new, old)]
    while all(left):
        runs = [left[0].pop(0)], [left[1].pop(0)]
        while (gap := math.prod(new[a] for a in runs[0]) - math.prod(old[a] for a in runs[1])) and left[gap > 0]:
            runs[gap > 0].append(left[gap > 0].pop(0))
        yield runs


def reshape(x: Traced, shape: Any) -> Traced:
    new = _completed(list(shape) if np.iterable(shape) else [shape], x)
    line = Line.current()

    def source(index: Index) -> Index:
        found: list[Any] = [0] * x.ndim
        for new_axes, old_axes in _matching_axes(new, x.shape):
            if len(new_axes) == len(old_axes) == 1:
                found[old_axes[0]] = index[new_axes[0]]
                continue
            flat: Any = 0
            for axis in new_axes:
                flat = flat * new[axis] + _column(index[axis], new[axis], line)
            for axis in reversed(old_axes):
                flat, found[axis] = divmod(flat, max(x.shape[axis], 1))
        return tuple(found)

    return _moved(x, new, source)


def _completed(sizes: Sequence[int], x: Traced) -> Shape:
    """Return the shape, with the size that -1 stands for."""
    rest = math.prod(size for size in sizes if size != -1)
    missing = x.size // rest if rest and -1 in sizes else -1
    missing = operator.index(missing) if -1 in sizes[1:] else missing  # Only a first axis is likely to count rows.
    shape = tuple(missing if size == -1 else size if varies(size) else operator.index(size) for size in sizes)
    if math.prod(shape) != x.size or any(size < 0 for size in shape) or sizes.count(-1) > 1:
        raise InvalidInput(f"an array of shape {x.shape} cannot be reshaped to {tuple(sizes)}")
    return shape


def _with_other_ones(a: Traced, function: Callable[[Any, Any], Any], axis: Any) -> Traced:
    """Apply a function that adds or removes axes of length 1. NumPy is shown only which those are."""
    long = iter([size for size in a.shape if size != 1])
    pattern = function(shape_only(tuple(1 if size == 1 else 2 for size in a.shape)), axis).shape
    return reshape(a, [1 if size == 1 else next(long) for size in pattern])


def expand_dims(a: Traced, axis: Any) -> Traced:
    return _with_other_ones(a, np.expand_dims, axis)


def squeeze(a: Traced, axis: Any = None) -> Traced:
    return _with_other_ones(a, np.squeeze, axis)


def broadcast_to(array: Traced, shape: Any) -> Traced:
    full = np.broadcast_to(shape_only(array.shape), shape).shape
    return Traced(
        full, array.kind, lambda index, reading: array.broadcast_at(index, full, reading), [array], cast=array.cast
    )


def _along(axis: int, key: Any) -> tuple[Any, ...]:
    return *[slice(None)] * axis, key


def flip(m: Traced, axis: int) -> Traced:
    return getitem(m, _along(normalize_axis_index(axis, m.ndim), slice(None, None, -1)))


def split(ary: Traced, indices_or_sections: Any, axis: int = 0) -> list[Traced]:
    axis = normalize_axis_index(axis, ary.ndim)
    length = ary.shape[axis]
    if np.ndim(indices_or_sections):
        cuts = [0, *indices_or_sections, length]
    elif length % indices_or_sections:
        raise InvalidInput(f"an axis of length {length} cannot be split into {indices_or_sections} equal parts")
    else:
        cuts = [length // indices_or_sections * part for part in range(indices_or_sections + 1)]
    return [getitem(ary, _along(axis, slice(start, end))) for start, end in pairwise(cuts)]


def unstack(x: Traced, *, axis: int = 0) -> tuple[Traced, ...]:
    axis = normalize_axis_index(axis, x.ndim)
    return tuple(getitem(x, _along(axis, position)) for position in range(x.shape[axis]))


def concatenate(arrays: Sequence[Any], axis: int = 0) -> Traced:
    parts, line = [lifted(array) for array in arrays], Line.current()
    if len({part.kind == "bool" for part in parts}) > 1:
        parts = [elementwise(lambda x: x, [part], "float") for part in parts]
    axis = normalize_axis_index(axis, parts[0].ndim)
    others = [(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts]
    if any(each != others[0] for each in others):
        shapes = " and ".join(str(part.shape) for part in parts)
        raise InvalidInput(f"arrays of shapes {shapes} cannot be joined along axis {axis}")
    ends = list(accumulate(part.shape[axis] for part in parts))

    def element(index: Index, reading: "Reading") -> Expr:
        position = _column(index[axis], ends[-1], line)
        owners: list[int] = np.unique(np.searchsorted(ends, position, side="right")).tolist() or [0]
        if len(owners) > 1:
            raise Mismatch(line)
        part = parts[owners[0]]
        return part.at((*index[:axis], position - (ends[owners[0]] - part.shape[axis]), *index[axis + 1 :]), reading)

    shape = (*parts[0].shape[:axis], ends[-1], *parts[0].shape[axis + 1 :])
    kinds, casts = {part.kind for part in parts}, {part.cast for part in parts}
    return Traced(
        shape,
        kinds.pop() if len(kinds) == 1 else "float",
        element,
        parts,
        cast=casts.pop() if len(casts) == 1 else None,
    )


def stack(arrays: Sequence[Any], axis: int = 0) -> Traced:
    return concatenate([expand_dims(lifted(array), axis) for array in arrays], axis)


def _stretched(x: Traced, axis: int, times: int, source: Callable[[Any], Any]) -> Traced:
    shape = (*x.shape[:axis], x.shape[axis] * times, *x.shape[axis + 1 :])
    line = Line.current()
    if x.shape[axis] == 1 or times == 1:
        return broadcast_to(x, shape)
    return _moved(
        x,
        shape,
        lambda index: (*index[:axis], source(_column(index[axis], shape[axis], line)), *index[axis + 1 :]),
        takes_columns=True,
    )


def repeat(a: Traced, repeats: int, axis: int) -> Traced:
    times = operator.index(repeats)
    return _stretched(a, normalize_axis_index(axis, a.ndim), times, lambda position: position // times)


def tile(x: Traced, reps: Any) -> Traced:
    counts = np.atleast_1d(reps).tolist()
    x = reshape(x, (*[1] * (len(counts) - x.ndim), *x.shape))
    for axis, times in enumerate(counts, x.ndim - len(counts)):
        x = _stretched(x, axis, times, _modulo(x.shape[axis]))
    return x


def _modulo(length: int) -> Callable[[Any], Any]:
    return lambda position: position % length
