"""`rows=`: a grouped product that reads one operand's rows through an index."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from gemmsmith.api.arrays.libraries import Library
from gemmsmith.api.arrays.spans import Span
from gemmsmith.api.options import Arguments
from gemmsmith.errors import InvalidInput, Unsupported, unknown
from gemmsmith.problem import Strides, Tensor
from gemmsmith.problem.dtypes import I32, I64, Array
from gemmsmith.problem.problem import MAX_SIZE
from gemmsmith.problem.tensor import MAX_TILE, NEAR_BYTES

Shape = tuple[int, ...]


def clamped_to_i32(integers: Iterable[Any]) -> Array:
    """Make an array of offsets or indices, in which one that is far out of range stays out of range."""
    return np.array([min(max(each, -(2**31)), 2**31 - 1) for each in integers], np.int32)


def as_index(rows: Any, library: Library, like: Any) -> Any:
    """A list of integers becomes an array beside `like`."""
    if isinstance(rows, list | tuple | range) and all(isinstance(row, numbers.Integral) for row in rows):
        return library.from_host(clamped_to_i32(rows), like)
    return rows


def shape_of(rows: Any) -> Shape:
    return (len(rows),) if isinstance(rows, list | tuple | range) else tuple(getattr(rows, "shape", ()))


def gathered_side(arguments: Arguments) -> Literal["", "a", "b"]:
    side = arguments.get("rows_of")
    if arguments.get("rows") is None:
        if side is not None:
            raise InvalidInput("rows_of says which operand rows= indexes; pass rows, or drop it")
        return ""
    if side not in (None, "a", "b"):
        raise unknown("value of rows_of", side, ("a", "b"))
    return "b" if side == "b" else "a"


def row_axis(side: str, b: Shape) -> int:
    """The rows of a weight gradient's first operand are its columns."""
    return int(side == "a" and len(b) == 2)


def gathered_shapes(a: Shape, b: Shape, side: str, index: Shape) -> tuple[Shape, Shape]:
    """Return the operands' shapes once the rows of one are gathered. Shapes of no grouped product stay as they are."""
    if len(index) != 1:
        raise InvalidInput(f"rows has shape {index}; give one index for each row of the groups, as shape (rows,)")
    if len(a) != 2 or len(b) not in (2, 3):
        return a, b
    if len(b) == 3:
        if side == "b":
            raise InvalidInput(f"rows_of='b' is for a weight gradient, but b has shape {b}; drop it")
        return (index[0], a[1]), b
    other, length = ("b", b[0]) if side == "a" else ("a", a[1])
    if length != index[0]:
        raise InvalidInput(
            f"rows picks {index[0]} rows of {side} to sum over, but {other} has {length}; "
            f"make them equal, or pass rows_of={other!r} to index that"
        )
    return ((a[0], length), b) if side == "a" else (a, (length, b[1]))


@dataclass(frozen=True)
class Gather:
    side: str
    count: int  # The rows that the operand has.
    step: int  # Bytes between the index's entries.

    @staticmethod
    def of(side: str, spans: Mapping[str, Span]) -> "Gather":
        index, operand = spans["rows"], spans[side]
        if index.dtype not in (I32, I64):
            raise InvalidInput(f"rows holds {index.dtype}; pass indices of int32 or int64")
        if any(name.startswith(f"{side}.") for name in spans) or operand.dtype.is_sub_byte:
            raise Unsupported(f"rows= reads a plain array, but {side} is quantized or sparse; gather it first")
        count, step = operand.shape[row_axis(side, spans["b"].shape)], index.steps[0]
        if index.size and not count:
            raise InvalidInput(f"rows has {index.size} indices, but {side} has no rows to pick from")
        if not 0 <= step < NEAR_BYTES // MAX_TILE:
            raise Unsupported(f"the entries of rows lie {step} bytes apart; pass a contiguous copy")
        if count > MAX_SIZE:
            raise Unsupported(f"{side} has {count} rows, but rows= can pick from {MAX_SIZE}; pass a part of it")
        return Gather(side, count, step)

    @property
    def scalars(self) -> dict[str, int]:
        return {"rows.count": self.count, "rows.step": self.step}

    def described(self, tensor: Tensor, ragged_axis: str, strides: Strides, sizes: Mapping[str, int]) -> Tensor:
        """Its rows are its slow axis whatever their stride, and one tile may reach any of them."""
        if tensor.fastest == ragged_axis:
            size = tensor.dtype.bytes
            tensor = replace(tensor, axes=tensor.axes[::-1], align=size, whole=size, strided=True)
        reach = sum(abs(strides.along(axis)) * sizes[axis] for axis in tensor.axes)
        return replace(tensor, far=bool(tensor.far or reach >= NEAR_BYTES))

    def check(self, index: Array, ends: Sequence[int]) -> None:
        """Refuse entries that are out of range, where the host can read them. Those past the last group are unused."""
        used = index[: ends[-1] if len(ends) else 0]
        for at in np.flatnonzero((used < -self.count) | (used >= self.count))[:1]:
            raise InvalidInput(f"rows[{at}] is {used[at]}, out of range for the {self.count} rows of {self.side}")
