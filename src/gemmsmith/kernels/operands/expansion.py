"""Putting the kept values of a sparse operand back among their zeros, for an instruction that is dense."""

from collections.abc import Sequence

from gemmsmith import ir
from gemmsmith.ir import Bytes, Value
from gemmsmith.problem.encoding import GROUP
from gemmsmith.solution import CooperativeGeometry
from gemmsmith.targets import Layout


def expanded(g: CooperativeGeometry, values: Sequence[Bytes], metadata: Sequence[Bytes]) -> list[Bytes]:
    """From the registers of the two read layouts, those that a dense operand would have."""
    side = g.kernel_type.sparse
    axis, size = g.operands[side].axis, g.operands[side].shared_type.bytes

    def points(layout: Layout) -> list[tuple[int, int]]:
        return list(zip(layout.offsets(axis), layout.offsets("k"), strict=True))

    kept = dict(zip(points(g.read_layout(side)), values, strict=True))
    described = dict(zip(points(g.read_layout("metadata")), metadata, strict=True))
    wanted, groups = points(g.step_layout(side)), {}
    for row, group in dict.fromkeys((row, depth // GROUP) for row, depth in wanted):
        value, offset = described[row, group // 2]
        bits = ir.extract(value, offset // 4) >> (offset % 4 * 8 + group % 2 * 4)
        pair = kept[row, 2 * group], kept[row, 2 * group + 1]
        groups[row, group] = _shifted(pair, bits, size) if size < 4 else _selected(pair, bits, size)
    return [groups[row, depth // GROUP][depth % GROUP] for row, depth in wanted]


def _shifted(pair: Sequence[Bytes], positions: Value, size: int) -> list[Bytes]:
    """Four narrow elements fill one or two words, so a value reaches its place by a shift."""
    first, second = ((ir.extract(value, at // 4) >> (at % 4 * 8)) & ((1 << (8 * size)) - 1) for value, at in pair)
    if size == 1:
        word = (first << ((positions << 3) & 24)) | (second << ((positions << 1) & 24))
        return [Bytes(word, place) for place in range(GROUP)]
    first, second = first << ((positions << 4) & 16), second << ((positions << 2) & 16)
    low = ir.select((positions & 2).eq(0), first, 0) ^ ir.select((positions & 8).eq(0), second, 0)
    return [Bytes(word, offset) for word in (low, first ^ second ^ low) for offset in (0, 2)]


def _selected(pair: Sequence[Bytes], positions: Value, size: int) -> list[Bytes]:
    def word(place: int, offset: int) -> Value:
        first, second = (ir.extract(value, (at + offset) // 4) for value, at in pair)
        return ir.select((positions & 3).eq(place), first, ir.select((positions & 12).eq(4 * place), second, 0))

    return [Bytes(ir.concat([word(place, offset) for offset in range(0, size, 4)]), 0) for place in range(GROUP)]
