"""A matrix spread over the registers of a work-group."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from gemmsmith.ir.control import counted, when
from gemmsmith.ir.core import Operand, Value, Var, words
from gemmsmith.ir.fold import constant, extract, snapshot, variable
from gemmsmith.ir.packing import pack, register_type, unpack
from gemmsmith.problem.dtypes import F16, DType
from gemmsmith.targets import Layout
from gemmsmith.targets.layout import coordinate, count, divide

Number = tuple[Value, ...]  # One value, or the two parts of a complex number.


@dataclass(frozen=True)
class Fragment:
    """`element(i)` is the number at `origin + layout.offsets(axis)[i]`, relative to the tile."""

    layout: Layout
    dtype: DType
    origin: dict[str, Operand]  # Of this thread, along m and n.
    element: Callable[[int], Number]

    def offsets(self, register: int) -> dict[str, int]:
        """Return how far this register's element lies from the thread's origin."""
        return {axis: self.layout.offsets(axis)[register] for axis in "mn"}

    def in_bands(self, axis: str, length: int) -> Iterator[tuple[int, "Fragment"]]:
        """Yield where each band of that length starts along `axis`, and its registers. Only registers cross bands."""
        layout = self.layout
        digits = sorted(layout.register, key=lambda digit: (digit.axis == axis, digit.step))
        bands = layout.extent(axis) // length
        within, _ = divide(digits, layout.registers // bands) or ((), ())
        part = replace(layout, register=within)
        for first in range(0, bands * length, length):
            shift = {"m": 0, "n": 0, axis: first}
            origin = {each: self.origin[each] + shift[each] for each in "mn"}
            registers = self._registers_of(part, shift["m"], shift["n"])
            yield first, Fragment(part, self.dtype, origin, [*map(self.element, registers)].__getitem__)

    def _registers_of(self, part: Layout, first_m: int, first_n: int) -> list[int]:
        points = zip(self.layout.offsets("m"), self.layout.offsets("n"), strict=True)
        register_at = {point: index for index, point in enumerate(points)}
        own = zip(part.offsets("m"), part.offsets("n"), strict=True)
        return [register_at[first_m + m, first_n + n] for m, n in own]

    def in_slices(self, most: int, fastest: str) -> Iterator[tuple["Fragment", dict[str, Operand]]]:
        """Loop at run time over equal slices of at most `most` registers, which keep their runs along `fastest`.

        Registers cannot be indexed, so each pass branches to its own moves. It also gives how far the slice lies
        from the first one.
        """
        layout = self.layout
        digits = sorted(layout.register, key=lambda digit: (digit.axis != fastest, digit.step))
        within, across = next(filter(None, (divide(digits, size) for size in range(most, 0, -1))))
        part = replace(layout, register=within)
        types = [value.type for value in self.element(0)]
        for turn in counted(count(across)):
            held = [[variable(type) for type in types] for _ in range(part.registers)]
            for choice in range(count(across)):
                first_m, first_n = (coordinate(across, choice, axis) for axis in "mn")
                with when(turn.eq(choice)):
                    for variables, register in zip(held, self._registers_of(part, first_m, first_n), strict=True):
                        for var, value in zip(variables, self.element(register), strict=True):
                            var.set(value)
            shift = {axis: coordinate(across, turn, axis) for axis in "mn"}
            origin = {axis: self.origin[axis] + shift[axis] for axis in "mn"}
            yield Fragment(part, self.dtype, origin, [tuple(map(snapshot, each)) for each in held].__getitem__), shift


class Accumulator:
    """The registers that matrix instructions add into: one Var for each instruction tile and part."""

    def __init__(self, layout: Layout, dtype: DType, per_tile: int, *, special_registers: bool) -> None:
        self.layout, self.dtype, self.per_tile = layout, dtype, per_tile
        self.type = register_type(dtype)
        zero = constant(0, words(per_tile * self.type.words))
        self.tiles: list[Sequence[Var]] = [
            [variable(zero, uniform=False, accumulator=special_registers) for _ in range(dtype.parts)]
            for _ in range(layout.registers // per_tile)
        ]

    def clear(self) -> None:
        for tile in self.tiles:
            for part in tile:
                part.set(constant(0, part.type))

    def get(self, index: int) -> Number:
        tile, slot = divmod(index, self.per_tile)
        if self.dtype is F16:  # One to a register.
            return (unpack(extract(self.tiles[tile][0], slot), 0, F16),)
        return tuple(extract(part, slot * self.type.words, self.type) for part in self.tiles[tile])

    def set(self, index: int, number: Number) -> None:
        tile, slot = divmod(index, self.per_tile)
        for part, value in zip(self.tiles[tile], number, strict=True):
            part.set(pack([value], F16) if self.dtype is F16 else value, slot * self.type.words)

    def fragment(self, thread: Value) -> Fragment:
        origin = {axis: self.layout.origin(axis, thread) for axis in "mn"}
        return Fragment(self.layout, self.dtype, origin, self.get)
