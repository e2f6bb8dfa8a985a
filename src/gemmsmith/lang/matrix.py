"""Tiles of a matrix in global memory.

Tiles are numbered, not placed, so vectors are aligned by construction. Whatever lies outside the matrix
loads as zero and is not stored, so no kernel can stray from its arguments.
"""

from gemmsmith import ir
from gemmsmith.errors import InvalidInput
from gemmsmith.ir import I32, I64, Bytes
from gemmsmith.kernels.access import Place, TileAccess, safe_width
from gemmsmith.kernels.arguments import View
from gemmsmith.lang.tiling import Level, Role, holds_first_copy, origin
from gemmsmith.lang.tracing import current, expect, statement
from gemmsmith.lang.values import Fragment, Packed, Scalar, TileRole, element_type, single
from gemmsmith.problem import DType, Tensor
from gemmsmith.targets import Layout

TileIndex = tuple[Scalar | int, Scalar | int]


class Matrix:
    """A two-dimensional argument of a kernel. Its sizes and strides are known when the kernel runs."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        self._name, self._tensor = name, tensor

    @property
    def dtype(self) -> DType:
        return self._tensor.dtype

    @property
    def shape(self) -> tuple[Scalar, Scalar]:
        return Scalar(ir.param(f"{self._name}.size.m")), Scalar(ir.param(f"{self._name}.size.n"))

    def _access(self, role: TileRole, layout: Layout, index: TileIndex) -> TileAccess:
        if not isinstance(index, tuple) or len(index) != 2:
            raise InvalidInput("give the tile's place as a pair: (tiles down, tiles across)")
        corner = dict[str, ir.Operand]()
        limit = dict[str, ir.Operand]()
        exists = ir.as_value(True)
        for axis, extent, size, count in zip("mn", role.shape, self.shape, index, strict=True):
            number = single(count, I32, "a tile's place", uniform=True)
            exists &= (number >= 0) & (number < ir.ceil_div(size._value, extent))
            corner[axis], limit[axis] = number * extent, size._value - number * extent
        name, tensor = self._name, self._tensor
        view = View(tensor, ir.param(name, I64), lambda axis: ir.param(f"{name}.{axis}", I64))
        place = Place(corner, origin(layout), limit)
        return TileAccess(view, layout, place, safe_width(tensor, layout), wide=tensor.far, is_open=exists)


def load(matrix: Matrix, role: Role, index: TileIndex, *, level: Level | None = None) -> Fragment:
    """Tile number `index` of `matrix`, with zeros past the edges.

    Without a `level` each wave reads all that it multiplies. With one, the waves that need a unit of
    that size read a part of it each, and must then pool their parts in a `Shared`.
    """
    statement()
    dtype = element_type(expect(matrix, Matrix, "the first argument").dtype)
    expect(role, Role, "the second argument, such as tiling.a,")
    layout = role.layout if level is None else role.shared_load(level, matrix._tensor)
    access = matrix._access(role, layout, index)
    loaded = [access.load(vector) for vector in range(len(access.vectors.starts))]
    return Packed(role, layout, dtype, [Bytes(loaded[vector], at * dtype.bytes) for vector, at in access.vectors.place])


def store(matrix: Matrix, index: TileIndex, fragment: Fragment) -> None:
    """Round `fragment` to the matrix's type, and write the part of tile number `index` that lies inside."""
    statement()
    dtype = element_type(expect(matrix, Matrix, "the first argument").dtype)
    layout = expect(fragment, Fragment, "the third argument")._layout
    current().written.add(matrix._name)
    access = matrix._access(fragment._role, layout, index)
    with ir.when(holds_first_copy(layout)):
        for vector, value in enumerate(fragment._vectors(access.vectors.members, dtype)):
            access.store(vector, value)
