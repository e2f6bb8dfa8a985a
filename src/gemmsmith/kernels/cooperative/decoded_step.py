"""Dequantising one step of an operand that waited in shared memory, or came to registers, as it is stored.

A lane may give its values of K to a step's instructions in any order, as long as A and B agree. So each instruction
takes neighbours, which lie in one word of codes and in adjacent registers of the other operand.
"""

from collections.abc import Mapping, Sequence
from functools import cache

from gemmsmith import ir
from gemmsmith.ir import Bytes, Value
from gemmsmith.kernels.operands.decoding import Code, Decoder, Group
from gemmsmith.problem.orders import place_of
from gemmsmith.solution import CooperativeGeometry
from gemmsmith.solution.operands.decoding import pairs_stored_halves
from gemmsmith.targets import Layout

Elements = Mapping[str, Sequence[Bytes]]


def decoded_step(g: CooperativeGeometry, elements: Elements) -> Elements:
    """Return the registers that A and B would have as plain operands."""
    depths = _dealt_depths(g)
    found: dict[str, Sequence[Bytes]] = {}
    for side in "ab":
        if side in g.decodes:
            found[side] = _Decoded(g, side, elements, depths)
        else:
            points = _points(g, side, g.step_layout(side))
            held = dict(zip(points, elements[side], strict=True))
            found[side] = [held[row, depths[k]] for row, k in points]
    return found


def _points(g: CooperativeGeometry, side: str, layout: Layout) -> list[tuple[int, int]]:
    return list(zip(layout.offsets(g.operands[side].axis), layout.offsets("k"), strict=True))


def _dealt_depths(g: CooperativeGeometry) -> dict[int, int]:
    """Return, for each k of a lane's step layout, the k that it takes in its place."""
    in_order_of_use = list(dict.fromkeys(g.step_layout("a").offsets("k")))
    depths = sorted(in_order_of_use)
    if pairs_stored_halves(g):
        depths = [place_of(k, "pairs", g.kernel_type.tensors[g.decodes[0]].dtype.bits) for k in depths]
    return dict(zip(in_order_of_use, depths, strict=True))


class _Decoded(Sequence[Bytes]):
    """Each register is decoded where it is first used, so that few are live."""

    def __init__(self, g: CooperativeGeometry, side: str, elements: Elements, depths: Mapping[int, int]) -> None:
        self.g, self.side, self.elements = g, side, elements
        self.decoder = Decoder.of(g.kernel_type, side)
        self.points, self.depths = _points(g, side, g.step_layout(side)), depths
        self.units = dict(zip(_points(g, side, g.read_layout(side)), elements[side], strict=True))
        self.register_at = {point: register for register, point in enumerate(self.points)}
        self.pair = cache(self._pair)

    def _code(self, row: int, k: int) -> Code:
        bits = self.decoder.stored.bits
        byte, bit = divmod(place_of(k, self.g.kernel_type.order(self.side), bits) * bits, 8)
        return Code.within(self.units[row, byte], bit)

    def _pair(self, row: int, low: int, high: int) -> Value:
        register = self.register_at[row, low]
        zeros = self.elements.get(f"{self.side}_zeros")
        group = Group(self.elements[f"{self.side}_scales"][register], zeros[register] if zeros else None)
        return self.decoder.pair(self._code(row, low), self._code(row, high), group)

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, register: int) -> Bytes:  # type: ignore[override]  # Nothing slices it.
        (row, k), to = self.points[register], self.decoder.to
        half = k % 2
        pair = self.pair(row, self.depths[k - half], self.depths[k - half + 1])
        if self.g.multiplied_type(self.side) is to:
            return Bytes(pair, half * to.bytes)
        return Bytes(ir.extract(ir.unpack(pair, half, to), 0), 0)
