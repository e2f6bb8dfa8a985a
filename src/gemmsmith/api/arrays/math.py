"""What encoding a matrix needs of NumPy and PyTorch. Both go by the same code, with `xp` for the module."""

import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from gemmsmith.api.arrays.libraries import NUMPY
from gemmsmith.api.arrays.registry import library_of
from gemmsmith.api.arrays.spans import Span
from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.problem import DType

PIECE_ELEMENTS = 2**24  # Worked on at a time. Temporaries take some twenty bytes for each.
PIECE_ROWS = 128  # A piece has a multiple of these, so that it cuts no block of scales.


def in_module(name: str, array: Any) -> tuple[Any, Any]:
    """Return the module, and the array without its autograd history."""
    library = library_of(name, array)
    if library is NUMPY:
        return np, np.asarray(array)
    if library.name != "PyTorch":
        raise Unsupported(f"{name} is from {library.name}, but encoding takes NumPy and PyTorch arrays; convert it")
    return sys.modules["torch"], array.detach()


def readable(name: str, array: Any) -> tuple[Any, Any, Span]:
    """Return the module, the array without its autograd history, and its span."""
    xp, array = in_module(name, array)
    return xp, array, library_of(name, array).span(name, array)


def readable_pair(name: str, array: Any, other_name: str, other: Any) -> tuple[Any, Any, Any]:
    (xp, array, span), (other_xp, other, other_span) = readable(name, array), readable(other_name, other)
    if (xp, span.place) != (other_xp, other_span.place):
        raise InvalidInput(f"{name} and {other_name} differ in their library or device; move them to one")
    return xp, array, other


def type_in(xp: Any, dtype: DType) -> Any:
    return dtype.stored_numpy if xp is np else getattr(xp, dtype.stored_numpy.name)


def converted(array: Any, dtype: Any) -> Any:
    return array.astype(dtype) if isinstance(array, np.ndarray | np.generic) else array.to(dtype)


def pieces(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Slices of every axis but the last, which together cover an array of this shape."""
    steps, size = list[int](), shape[-1]
    for length in reversed(shape[:-1]):
        multiple = 1 if steps else PIECE_ROWS
        steps.append(max(1, PIECE_ELEMENTS // max(size * multiple, 1)) * multiple)
        size *= length
    cuts = (
        [slice(start, start + step) for start in range(0, length, step)]
        for length, step in zip(shape[:-1], reversed(steps), strict=True)
    )
    return itertools.product(*cuts) if math.prod(shape) else iter(())


def first_position(is_wrong: Any, piece: tuple[slice, ...], xp: Any) -> list[int] | None:
    """Return the first such position in the whole array. On a GPU this waits for the device."""
    if not is_wrong.any():
        return None
    within = np.unravel_index(int(converted(is_wrong, xp.uint8).argmax()), tuple(is_wrong.shape))
    return [start + int(index) for start, index in zip((*(cut.start for cut in piece), 0), within, strict=True)]


def index_text(position: list[Any], axis: int) -> str:
    """Return a position that has K last, as it is written for an array whose K is `axis`."""
    ordered = position if axis == -1 else [*position[:-2], position[-1], position[-2]]
    return f"[{', '.join(map(str, ordered))}]"
