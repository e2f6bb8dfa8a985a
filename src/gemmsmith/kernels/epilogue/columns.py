"""A thread's elements of a tensor whose columns are not the epilogue's places: pairs, a period, or half bytes.

The elements are numbered as slots: `2 * register + part` where the columns are pairs, and else by their registers.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

from gemmsmith import ir
from gemmsmith.ir import Operand, Pointer
from gemmsmith.kernels.access import TileAccess, interior_width, safe_width
from gemmsmith.problem import Tensor
from gemmsmith.problem.epilogue.columns import Columns
from gemmsmith.solution.epilogue.layouts import is_separable
from gemmsmith.targets import MAX_ACCESS_BYTES, Digit, Layout
from gemmsmith.targets.layout import Vectors

PART = "p"  # The axis that tells a pair's two columns apart.


def is_mapped(tensor: Tensor, columns: Columns) -> bool:
    return columns != Columns() or tensor.dtype.is_sub_byte


def alternates(tensor: Tensor, columns: Columns) -> bool:
    """Say whether the two parts of a place are neighbours in memory."""
    return columns.pairs == 1 and tensor.fastest == "n"


def with_parts(layout: Layout, columns: Columns) -> Layout:
    return replace(layout, register=(Digit(PART, columns.parts), *layout.register))


def vector_width(tensor: Tensor, columns: Columns, layout: Layout, *, interior: bool) -> int:
    """Return the most elements that one access can take. In a tile's `interior`, none can cross an edge."""
    if not is_mapped(tensor, columns) or tensor.fastest != "n":
        return (interior_width if interior else safe_width)(tensor, layout)
    per_byte = 8 // math.gcd(8, tensor.dtype.bits)
    allowed = math.gcd(tensor.aligned_elements, tensor.whole_elements, MAX_ACCESS_BYTES // tensor.dtype.bytes)
    if alternates(tensor, columns):
        return math.gcd(2 * layout.run("n"), allowed * per_byte)
    return math.gcd(layout.run("n"), allowed * per_byte, max(columns.pairs, 0))


@dataclass(frozen=True)
class ColumnAccess(TileAccess):
    """Its layout and its place count places. Every lane has a full address."""

    columns: Columns = field(kw_only=True)
    places: Operand = field(kw_only=True)  # Of the whole product.

    @cached_property
    def vectors(self) -> Vectors:
        tensor = self.view.tensor
        axes = tensor.axes + PART if alternates(tensor, self.columns) else PART + tensor.axes
        return with_parts(self.layout, self.columns).vectors(axes, self.width)

    @property
    def size(self) -> int:
        return self.view.tensor.dtype.bytes_of(self.width)

    def pointer(self, vector: int) -> Pointer:
        view, place, columns = self.view, self.place, self.columns
        start = dict(self.vectors.starts[vector])
        part, tensor = start.pop(PART), view.tensor
        first = {axis: ir.as_value(place.corner[axis]) + place.origin[axis] for axis in tensor.axes}
        if is_separable(self.layout, columns):
            column, further = columns.at(first["n"], part, self.places), columns.at(start["n"], 0, 0)
        else:
            column, further = columns.at(first["n"] + start["n"], part, self.places), 0
        if tensor.dtype.is_sub_byte:
            column, further = column * tensor.dtype.bits // 8, tensor.dtype.bytes_of(further)
        address = view.at({**first, "n": column})
        if start.get("m"):
            address = address + view.stride("m") * start["m"]
        reach = max(1, self.width // 2) if alternates(tensor, columns) else self.width
        mask = place.holds(start, reach) & self.is_open
        if view.is_unit("n"):
            return Pointer(address, mask=mask, immediate=further * tensor.dtype.bytes)
        return Pointer(address + view.stride("n") * further, mask=mask)
