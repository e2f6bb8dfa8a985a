"""The multiplies of one step, where an operand is block-scaled, sub-byte or sparse.

An instruction that takes scales or metadata is simply given them. For any other, a sparse operand is
expanded first and a low-bit one decoded, or else each instruction tile is summed from zero over the step and then
scaled into the accumulator.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from typing import TypeVar

from gemmsmith import ir
from gemmsmith.ir import Accumulator, Bytes, Value, Var
from gemmsmith.kernels.cooperative.decoded_step import decoded_step
from gemmsmith.kernels.operands.expansion import expanded
from gemmsmith.kernels.operands.promotion import promote
from gemmsmith.kernels.operands.scales import scale_factors
from gemmsmith.solution import CooperativeGeometry

T = TypeVar("T")
Elements = Mapping[str, Sequence[Bytes]]
Issue = Callable[[Var, int, int], None]  # Into these sums, multiply this instruction tile at this depth.
_ONES = 0x7F7F7F7F  # Four E8M0 scales of 1.


class EncodedMultiplier:
    def __init__(self, g: CooperativeGeometry) -> None:
        self.g, self.sides = g, g.instruction_sides
        self.tiles, self.depths = range(g.repeats("m") * g.repeats("n")), range(g.instructions_per_step)

    def _share(self, registers: Sequence[T], name: str, tile: int, depth: int) -> Sequence[T]:
        """Return the part of a step's registers that one instruction takes."""
        axis = self.g.operands[name].axis
        repeats = self.g.repeats(axis)
        repeat = divmod(tile, self.g.repeats("m"))[axis == "m"]
        index, count = repeat + depth * repeats, repeats * len(self.depths)
        return registers[len(registers) * index // count : len(registers) * (index + 1) // count]

    def first_uses(self) -> Iterator[tuple[str, int]]:
        """The registers of every read layout, in about the order in which they are needed."""
        g = self.g
        late = [name for name in g.scales if g.promotes]
        for tile, depth in product(self.tiles, self.depths):
            for name in (name for name in g.operands if name not in late):
                yield from ((name, at) for at in self._share(range(g.read_layout(name).registers), name, tile, depth))
        yield from ((name, at) for name in late for at in range(g.read_layout(name).registers))

    def multiply(self, acc: Accumulator, elements: Elements) -> None:
        g = self.g
        if g.expands:
            elements = {
                **elements,
                g.kernel_type.sparse: expanded(g, elements[g.kernel_type.sparse], elements["metadata"]),
            }
        issue = self._issuer(decoded_step(g, elements) if g.decodes else elements)
        if not g.promotes:
            for depth, tile in product(self.depths, self.tiles):
                issue(acc.tiles[tile][0], tile, depth)
            return
        zero = ir.constant(0, acc.tiles[0][0].type)
        needs_special = g.target.only_accumulator_registers and g.instruction.d.threads > 1
        for tile in self.tiles:
            sums = ir.variable(zero, uniform=False, accumulator=needs_special)
            for depth in self.depths:
                issue(sums, tile, depth)
            for slot in range(acc.per_tile):  # `elements` hold a decoded scale for each register of the accumulator.
                register, term = tile * acc.per_tile + slot, ir.extract(sums, slot, ir.F32)
                scales = [scale_factors(plan, elements[name][register]) for name, plan in g.scales.items()]
                promote(acc, register, term, scales)

    def _issuer(self, elements: Elements) -> Issue:
        g, instruction = self.g, self.g.instruction

        @cache
        def gathered(name: str, registers: range) -> Value:
            dtype = g.multiplied_type(name) if name in g.decodes else g.operands[name].shared_type
            return ir.gather([elements[name][register] for register in registers], dtype.bytes)

        def scale_or_indices(name: str, tile: int, depth: int) -> Bytes:
            """Bytes that already lie side by side stay where they are, since the instruction can pick them."""
            if name not in elements:
                return Bytes(ir.constant(_ONES), 0)
            registers = self._share(range(len(elements[name])), name, tile, depth)
            value, offset = elements[name][registers[0]]
            parts = enumerate(elements[name][register] for register in registers)
            in_place = all(part.value is value and part.offset == offset + index for index, part in parts)
            return Bytes(value, offset) if in_place else Bytes(gathered(name, registers), 0)

        def issue(sums: Var, tile: int, depth: int) -> None:
            a, b = (gathered(side, self._share(range(len(elements[side])), side, tile, depth)) for side in self.sides)
            if instruction.is_scaled:
                first, second = (scale_or_indices(f"{side}_scales", tile, depth) for side in self.sides)
                ir.multiply(instruction, sums, a, b, scales=(first, second))
            else:
                indices = scale_or_indices("metadata", tile, depth) if instruction.is_sparse else None
                may_shorten = g.promotes or g.kernel_type.fast_accumulate
                ir.multiply(instruction, sums, a, b, indices=indices, may_shorten=may_shorten)

        return issue
