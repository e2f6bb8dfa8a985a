"""Which part of each tile a wave asks the Tensor Data Mover for, and where that part starts.

Four waves, on tiles of 64 lines, take these lines:

    by default               A 0-15, B 0-15  |  A 16-31, B 16-31  |  A 32-47, B 32-47  |  A 48-63, B 48-63
    engine_separate_waves    A 0-31          |  B 0-31            |  A 32-63           |  B 32-63
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import zip_longest
from typing import Any, NamedTuple

from gemmsmith import ir
from gemmsmith.ir import I64, Operand, Value
from gemmsmith.ir.tdm import Bounded, Descriptor, Dimension
from gemmsmith.kernels.cooperative.shared_operand import SharedOperand
from gemmsmith.kernels.operands.multicast import receivers
from gemmsmith.kernels.operands.pairs import GatheredView
from gemmsmith.kernels.scheduler.work import WorkItem
from gemmsmith.solution.cooperative.tdm.geometry import TdmGeometry, TdmTile
from gemmsmith.targets.tdm import GROUP_WORDS


class Span(NamedTuple):
    """A slab along one dimension, in stored elements."""

    size: Operand
    left: Operand  # From the slab's start to the tensor's end. It may be negative.
    step: Operand = 0  # By which that shrinks with each chunk.
    units: Operand = 1  # In an element.

    def extent(self) -> Value:
        return ir.maximum(ir.minimum(self.left, self.size), 0) * self.units


@dataclass(frozen=True, kw_only=True)
class Slab:
    """One descriptor's part of a chunk."""

    steady: list[Value]  # The descriptor's words from group 1 on, with zeros in the fields that change.
    count: Operand  # 0 in a wave that has no slab.
    shared_address: Value  # In stage 0.
    address: Value
    step: Value
    spans: list[Span]


class Intervals(NamedTuple):
    """How iterate mode steps through a slab."""

    total: int
    lines: int  # In each.
    shared_bytes: int
    global_bytes: Value
    unit_bytes: int


def _either(condition: Value, first: Any, second: Any) -> Any:
    """Choose, field by field, between two slabs."""
    if isinstance(first, Slab):
        pairs = {field.name: (getattr(first, field.name), getattr(second, field.name)) for field in fields(first)}
        return Slab(**{name: _either(condition, *pair) for name, pair in pairs.items()})
    if isinstance(first, list | Span):
        chosen = [_either(condition, *pair) for pair in zip(first, second, strict=True)]
        return Span(*chosen) if isinstance(first, Span) else chosen
    return ir.select(condition, first, second)


def in_units(stride: Value, unit_bytes: int) -> Value:
    if not (shift := unit_bytes.bit_length() - 1):
        return stride
    low, high = ir.extract(stride, 0), ir.extract(stride, 1)
    return ir.concat([(low >> shift) | (high << (32 - shift)), high >> shift], I64)


class TdmOperand:
    """An operand, or its scales or metadata."""

    def __init__(self, g: TdmGeometry, name: str, shared: SharedOperand) -> None:
        assert isinstance(shared.tile, TdmTile)
        self.g, self.name, self.shared, self.tile = g, name, shared, shared.tile
        self.side, self.unit_bytes = g.kernel_type.operand_of(name), g.unit_bytes(name)
        self.count, self.halves = g.slabs(name, self.tile), g.halves(name)
        self.lines = self.tile.lines // (self.count * self.halves)
        self.cache: ir.Cache = g.asked("cache", name) or g.solution.of("cache", self.side)

    def _stored(self, axis: str, elements: Value) -> Value:
        """Rounded up, and without a product that could overflow."""
        times, per = self.g.stored_per_element(self.name, axis).as_integer_ratio()
        return elements // per * times + ir.ceil_div(elements % per * times, per)

    def _receivers(self) -> Bounded:
        mask = receivers(self.g, self.name)
        return Bounded(0, 0) if mask is None else Bounded(mask, (1 << self.g.solution.cluster) - 1)

    def _steady(self, strides: Sequence[Value]) -> list[Value]:
        tile, units = self.tile, self.tile.dtype.bytes // self.unit_bytes
        length = tile.line_length + tile.pad // tile.dtype.bytes * (tile.padding == "longer lines")
        across, along = (in_units(stride, self.unit_bytes) for stride in strides)
        lines = Dimension(tile.interval // tile.line_bytes if tile.iterates else self.lines, 0, across)
        line = [Dimension(length * units, 0)]
        if self.g.moves_elements(self.name):
            line = [Dimension(units, 0), Dimension(length, 0, along)]
        return Descriptor(
            count=0,
            address=0,
            shared_address=0,
            unit_bytes=self.unit_bytes,
            dimensions=(*line, lines),
            receivers=self._receivers(),
            pad=tile.pad * (tile.padding == "fields"),
            pad_interval=tile.interval,
        ).words()[GROUP_WORDS[0] :]

    def _span(self, item: WorkItem, chunk: Value, axis: str, first: Operand, size: int) -> Span:
        if not self.g.has_edge(axis):
            return Span(size, size)
        if axis != "k":
            inside = ir.maximum(ir.minimum(item.limit(axis), self.g.solution.tile(axis)), 0)
            return Span(size, self._stored(axis, inside) - first)
        each = int(self.g.stored_per_element(self.name, "k") * self.g.stage_k)
        return Span(size, self._stored("k", item.product.size("k")) - chunk * each - first, item.chunk_step * each)

    def slabs(self, item: WorkItem, chunk: Value) -> Iterator[Slab]:
        """Yield this wave's slabs, starting at `chunk`. Every offset is a 64-bit product."""
        g, tile, view = self.g, self.tile, item.product.view(self.name)
        (slow, fast), rows = tile.axes, tile.axes.replace("k", "")
        number = ir.wave_id() // 2 if g.solution.engine_separate_waves else ir.wave_id()
        chunk_bytes = view.stride("k") * int(g.stored_per_element(self.name, "k") * g.stage_k)
        times, per = g.stored_per_element(self.name, rows).as_integer_ratio()
        row_offset = view.stride(rows) * times * ir.widen(item.corner[rows] // per)
        corner = view.address + row_offset + chunk_bytes * ir.widen(chunk)
        line = self._span(item, chunk, fast, 0, tile.line_length)
        units = tile.dtype.bytes // self.unit_bytes
        spans = [Span(units, units), line] if g.moves_elements(self.name) else [line._replace(units=units)]
        for half in range(self.halves):
            part = number * self.halves + half
            lines = part * self.lines
            start = corner + view.stride(slow) * ir.widen(lines)
            span = self._span(item, chunk, slow, lines, self.lines)
            if isinstance(view, GatheredView):  # A slab lies within one half of the tile.
                start = corner + view.offset(slow, lines)
                span = Span(self.lines, view.left_after(lines))
            yield Slab(
                steady=self._steady([view.stride(slow), view.stride(fast)]),
                count=1 if self.count == g.issuing_waves else ir.select(number < self.count, 1, 0),
                shared_address=part * tile.padded(self.lines * tile.line_bytes) + self.shared.start,
                address=start,
                step=chunk_bytes * ir.widen(item.chunk_step),
                spans=[*spans, span],
            )

    def intervals(self, item: WorkItem) -> Intervals | None:
        tile, lines = self.tile, self.tile.interval // self.tile.line_bytes
        if not tile.iterates:
            return None
        stride = item.product.view(self.name).stride(tile.axes[0])
        return Intervals(self.lines // lines, lines, tile.interval + tile.pad, stride * lines, self.unit_bytes)


def by_wave(slabs: Sequence[tuple[TdmOperand, Slab]]) -> Iterator[tuple[TdmOperand, Slab]]:
    """Even waves take A's slabs and odd ones B's. Two of the same form become one descriptor."""
    is_even = (ir.wave_id() & 1).eq(0)
    sides = [[pair for pair in slabs if pair[0].side == side] for side in "ab"]
    for pairs in zip_longest(*sides):
        present = [pair for pair in pairs if pair]
        forms = {(operand.cache, len(slab.spans)) for operand, slab in present}
        if len(present) == 2 and len(forms) == 1 and not any(operand.tile.iterates for operand, _ in present):
            yield present[0][0], _either(is_even, present[0][1], present[1][1])
            continue
        for operand, slab in present:
            is_mine = is_even if operand.side == "a" else ~is_even
            yield operand, replace(slab, count=ir.select(is_mine, slab.count, 0))
