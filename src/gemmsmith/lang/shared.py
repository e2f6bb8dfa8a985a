"""Tiles in shared memory, in three layouts.

"nt" keeps A as it is and B transposed, so K is contiguous in both; "tn" is the reverse. Either is padded or
swizzled, whichever way reads with the fewest bank conflicts. "rf" keeps the order of the registers that read it.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

from gemmsmith import ir
from gemmsmith.errors import InvalidInput, Unsupported, unknown
from gemmsmith.ir import I32, Bytes
from gemmsmith.kernels.cooperative.shared_operand import thread_offsets
from gemmsmith.lang.tiling import Role, holds_first_copy
from gemmsmith.lang.tracing import expect, statement
from gemmsmith.lang.values import Fragment, Packed, Scalar, element_type, single
from gemmsmith.solution.cooperative.shared_tile import SharedAccess, SharedTile
from gemmsmith.targets import Digit, Layout
from gemmsmith.targets.layout import Digits

SharedLayout = Literal["nt", "tn", "rf"]
LAYOUTS = ("nt", "tn", "rf")


@dataclass(frozen=True, kw_only=True)
class _RegisterOrder(SharedTile):
    """Each thread's first vector, side by side; then each thread's second; and so on."""

    digits: Digits

    @staticmethod
    def of(dense: SharedTile, layout: Layout) -> "_RegisterOrder":
        fast, width = dense.axes[1], SharedAccess(dense, layout).vectors.width
        further = []
        for digit in layout.register:
            inside = min(digit.size & -digit.size, max(1, width // digit.step)) if digit.axis == fast else 1
            further.append(replace(digit, size=digit.size // inside, step=digit.step * inside))
        digits = (Digit(fast, width), *(digit for digit in layout.thread if digit.axis), *further)
        lines, length = dense.lines * dense.line_length // width, width
        return _RegisterOrder(dtype=dense.dtype, axes=dense.axes, lines=lines, line_length=length, digits=digits)

    def offset(self, position: dict[str, Any]) -> Any:
        total, step = 0, self.dtype.bytes
        for digit in self.digits:
            total = total + position[digit.axis] // digit.step % digit.size * step
            step *= digit.size
        return total


class Shared:
    """Room in shared memory for `buffers` tiles. Buffer numbers wrap around, so a step number can pick one."""

    def __init__(self, role: Role, *, layout: SharedLayout = "nt", buffers: int = 1, dtype: object = None) -> None:
        statement()
        self._role = expect(role, Role, "the first argument, such as tiling.a,")
        self._buffers = buffers
        if layout not in LAYOUTS:
            raise unknown("layout", layout, LAYOUTS)
        if expect(buffers, int, "buffers") < 1:
            raise InvalidInput(f"buffers={buffers} must be at least 1")
        natural = role.tiling._sum_type if role.name == "accumulator" else role.tiling.dtype
        axes = "nm" if (role.name == "b") != (layout == "tn") else "mn"
        lines, length = (role.shape["mn".index(axis)] for axis in axes)
        dense = SharedTile(dtype=element_type(dtype or natural), axes=axes, lines=lines, line_length=length)
        builder = ir.current()
        target, room = builder.target, builder.target.shared_bytes - builder.shared_bytes
        options = [_RegisterOrder.of(dense, role.layout)] if layout == "rf" else dense.arrangements(None, None)
        if not (fitting := [tile for tile in options if tile.size * buffers <= room]):
            raise Unsupported(
                f"this needs {dense.size * buffers} bytes of shared memory, and {target.name} has {room} of "
                f"{target.shared_bytes} left; use fewer buffers or a smaller tile"
            )
        self._tile = min(fitting, key=lambda t: (SharedAccess(t, role.layout).passes(target, is_read=True), t.size))
        self._memory = ir.shared(f"shared{len(builder.buffers)}", self._tile.size * buffers)

    def _offsets(self, access: SharedAccess, buffer: Scalar | int) -> list[ir.Value]:
        number = single(Scalar(single(buffer, I32, "the buffer", uniform=True)) % self._buffers, I32, "the buffer")
        return [offset + number * self._tile.size for offset in thread_offsets(access, access.vectors.starts)]

    def write(self, fragment: Fragment, buffer: Scalar | int = 0) -> None:
        """Write any fragment of this shape, rounded to this type. Other waves may read it after a `barrier`."""
        statement()
        if expect(fragment, Fragment, "what is written").shape != self._role.shape:
            raise InvalidInput(f"{fragment} does not fit this {self._role}; write it to a Shared of its own shape")
        access = SharedAccess(self._tile, fragment._layout)
        values = fragment._vectors(access.vectors.members, self._tile.dtype)
        offsets = self._offsets(access, buffer)
        with ir.when(holds_first_copy(fragment._layout)):
            for offset, value in zip(offsets, values, strict=True):
                ir.store_shared(self._memory, offset, value, access.size)

    def read(self, buffer: Scalar | int = 0) -> Fragment:
        """Return the tile, as `mma` wants it."""
        statement()
        access, dtype = SharedAccess(self._tile, self._role.layout), self._tile.dtype
        loaded = [ir.load_shared(self._memory, offset, access.size) for offset in self._offsets(access, buffer)]
        elements = [Bytes(loaded[vector], at * dtype.bytes) for vector, at in access.vectors.place]
        return Packed(self._role, self._role.layout, dtype, elements)
