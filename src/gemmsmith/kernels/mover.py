"""Walking through the chunks of K with the Tensor Data Mover.

Each wave moves a slab of every tile. A descriptor's extents say how much of the tensor remains, and the mover loads
zeros past them, so edges and the end of K need no code of their own. With K = 80 and tile_k=32:

    chunk    address      extent along K    count
    0        start        32                1
    1        + step       32                1
    2        + 2 steps    16                1
    3                                       0, and nothing is moved
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import zip_longest
from typing import Any, NamedTuple

from gemmsmith import ir
from gemmsmith.ir import I64, Operand, Value
from gemmsmith.ir.mover import Bounded, Descriptor, Dimension, Iteration, move_tile
from gemmsmith.kernels.shared_operand import SharedOperand
from gemmsmith.kernels.work import Piece, cluster_position
from gemmsmith.solution.mover import MovedTile, MoverGeometry
from gemmsmith.targets.mover import GROUP_WORDS

_LARGEST_EXTENT = 2**16 - 1  # Extents are cut to the tile's sizes, which have 16 bits.


class _Span(NamedTuple):
    """A slab along one dimension, in stored elements."""

    size: Operand
    left: Operand  # From the slab's start to the tensor's end. It may be negative.
    step: Operand = 0  # By which that shrinks with each chunk.
    units: Operand = 1  # In an element.

    def extent(self) -> Value:
        return ir.maximum(ir.minimum(self.left, self.size), 0) * self.units


@dataclass(frozen=True, kw_only=True)
class _Slab:
    """One descriptor's part of a chunk."""

    steady: list[Value]  # The descriptor's words from group 1 on, with zeros in the fields that change.
    count: Operand  # 0 in a wave that has no slab.
    shared_address: Value  # In stage 0.
    address: Value
    step: Value
    spans: list[_Span]


class _Intervals(NamedTuple):
    """How iterate mode steps through a slab."""

    total: int
    lines: int  # In each.
    shared_bytes: int
    global_bytes: Value
    unit_bytes: int


def _either(condition: Value, first: Any, second: Any) -> Any:
    """Choose, field by field, between two slabs."""
    if isinstance(first, _Slab):
        pairs = {field.name: (getattr(first, field.name), getattr(second, field.name)) for field in fields(first)}
        return _Slab(**{name: _either(condition, *pair) for name, pair in pairs.items()})
    if isinstance(first, list | _Span):
        chosen = [_either(condition, *pair) for pair in zip(first, second, strict=True)]
        return _Span(*chosen) if isinstance(first, _Span) else chosen
    return ir.select(condition, first, second)


def _in_units(stride: Value, unit_bytes: int) -> Value:
    if not (shift := unit_bytes.bit_length() - 1):
        return stride
    low, high = ir.extract(stride, 0), ir.extract(stride, 1)
    return ir.concat([low >> shift | high << 32 - shift, high >> shift], I64)


class MovedOperand:
    """An operand, or its scales or metadata."""

    def __init__(self, g: MoverGeometry, name: str, shared: SharedOperand) -> None:
        assert isinstance(shared.tile, MovedTile)
        self.g, self.name, self.shared, self.tile = g, name, shared, shared.tile
        self.side, self.unit_bytes = g.kind.operand_of(name), g.unit_bytes(name)
        self.count, self.halves = g.slabs(name, self.tile), g.halves(name)
        self.lines = self.tile.lines // (self.count * self.halves)
        self.cache: ir.Cache = g.solution.of("cache", self.side)

    def _stored(self, axis: str, elements: Value) -> Value:
        """Rounded up, and without a product that could overflow."""
        times, per = self.g.stored_per_element(self.name, axis).as_integer_ratio()
        return elements // per * times + ir.ceil_div(elements % per * times, per)

    def _receivers(self) -> Bounded:
        """Work-groups in a row of the cluster want the same A, and those in a column the same B."""
        solution, rank = self.g.solution, cluster_position(self.g)
        rows, columns = solution.cluster_m, solution.cluster_n
        if (columns if self.side == "a" else rows) == 1:
            return Bounded(0, 0)
        first_row, first_column = sum(1 << rows * column for column in range(columns)), (1 << rows) - 1
        mask, shift = (first_row, rank["m"]) if self.side == "a" else (first_column, rank["n"] * rows)
        return Bounded(ir.constant(mask) << shift, (1 << solution.cluster) - 1)

    def _steady(self, strides: Sequence[Value]) -> list[Value]:
        tile, units = self.tile, self.tile.dtype.bytes // self.unit_bytes
        length = tile.line_length + tile.pad // tile.dtype.bytes * (tile.padding == "longer lines")
        across, along = (_in_units(stride, self.unit_bytes) for stride in strides)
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

    def _span(self, piece: Piece, chunk: Value, axis: str, first: Operand, size: int) -> _Span:
        if not self.g.has_edge(axis):
            return _Span(size, size)
        if axis != "k":
            inside = ir.maximum(ir.minimum(piece.limit(axis), self.g.solution.tile(axis)), 0)
            return _Span(size, self._stored(axis, inside) - first)
        each = int(self.g.stored_per_element(self.name, "k") * self.g.stage_k)
        return _Span(size, self._stored("k", piece.product.size("k")) - chunk * each - first, piece.chunk_step * each)

    def slabs(self, piece: Piece, chunk: Value) -> Iterator[_Slab]:
        """This wave's, starting at `chunk`. Every offset is a 64-bit product."""
        g, tile, view = self.g, self.tile, piece.product.view(self.name)
        (slow, fast), rows = tile.axes, tile.axes.replace("k", "")
        number = ir.wave_id() // 2 if g.solution.engine_separate_waves else ir.wave_id()
        chunk_bytes = view.stride("k") * int(g.stored_per_element(self.name, "k") * g.stage_k)
        times, per = g.stored_per_element(self.name, rows).as_integer_ratio()
        corner = (
            view.address
            + view.stride(rows) * times * ir.widen(piece.corner[rows] // per)
            + chunk_bytes * ir.widen(chunk)
        )
        line, units = self._span(piece, chunk, fast, 0, tile.line_length), tile.dtype.bytes // self.unit_bytes
        spans = [_Span(units, units), line] if g.moves_elements(self.name) else [line._replace(units=units)]
        for half in range(self.halves):
            part = number * self.halves + half
            yield _Slab(
                steady=self._steady([view.stride(slow), view.stride(fast)]),
                count=1 if self.count == g.movers else ir.select(number < self.count, 1, 0),
                shared_address=part * tile.padded(self.lines * tile.line_bytes) + self.shared.start,
                address=corner + view.stride(slow) * ir.widen(part * self.lines),
                step=chunk_bytes * ir.widen(piece.chunk_step),
                spans=[*spans, self._span(piece, chunk, slow, part * self.lines, self.lines)],
            )

    def intervals(self, piece: Piece) -> _Intervals | None:
        tile, lines = self.tile, self.tile.interval // self.tile.line_bytes
        if not tile.iterates:
            return None
        stride = piece.product.view(self.name).stride(tile.axes[0])
        return _Intervals(self.lines // lines, lines, tile.interval + tile.pad, stride * lines, self.unit_bytes)


class _Walk:
    """A slab's place in the next chunk."""

    def __init__(self, slab: _Slab, operand: MovedOperand, intervals: _Intervals | None) -> None:
        self.slab, self.buffer, self.cache, self.intervals = slab, operand.shared.buffer, operand.cache, intervals
        self.size, self.address = operand.lines * operand.tile.line_bytes, ir.variable(slab.address)
        self.spans = [
            span if ir.as_value(span.step).const == 0 else span._replace(left=ir.variable(span.left))
            for span in slab.spans
        ]

    def advance(self) -> None:
        self.address.set(self.address + self.slab.step)
        for span in self.spans:
            if isinstance(span.left, ir.Var):
                span.left.set(span.left - span.step)

    def _move(
        self,
        is_open: Value,
        shared: Value,
        address: Value,
        extents: Sequence[Operand],
        iteration: Iteration | None = None,
        size: int = 0,
    ) -> None:
        if is_open.const is False:
            return
        changing = Descriptor(
            count=Bounded(ir.select(is_open, self.slab.count, 0), 1),
            address=address,
            shared_address=Bounded(shared + self.buffer.offset, self.buffer.offset + self.buffer.size),
            unit_bytes=1,
            dimensions=tuple(Dimension(0, Bounded(extent, _LARGEST_EXTENT), 0) for extent in extents),
            iteration=iteration,
        )
        words = changing.words()
        rest = zip_longest(self.slab.steady, words[GROUP_WORDS[0] :], fillvalue=ir.constant(0))
        move_tile([*words[: GROUP_WORDS[0]], *(steady | word for steady, word in rest)], self.buffer, size, self.cache)

    def move(self, stage: Operand, is_open: Value) -> None:
        shared, extents = self.slab.shared_address + stage, [span.extent() for span in self.spans]
        if self.intervals:
            self._iterate(self.intervals, is_open, shared, *extents)
        else:
            self._move(is_open, shared, self.address, extents, size=self.size)

    def _iterate(self, each: _Intervals, is_open: Value, shared: Value, length: Value, lines: Value) -> None:
        """Sources differ on whether later iterations see a smaller extent, so none is left to cross the edge.

        The intervals inside, the one that the edge cuts, and those that are all zeros each have a descriptor.
        """
        steps = each.shared_bytes // each.unit_bytes, _in_units(each.global_bytes, each.unit_bytes)

        def iteration(count: Value) -> Iteration:
            return Iteration(Bounded(ir.maximum(count - 1, 0), each.total - 1), *steps)

        done = lines // each.lines
        self._move(is_open & (done > 0), shared, self.address, (length, lines), iteration(done), self.size)
        if each.lines > 1:
            place, address = shared + done * each.shared_bytes, self.address + each.global_bytes * ir.widen(done)
            self._move(is_open & (done < each.total), place, address, (length, lines % each.lines))
            done = done + 1
        rest = each.total - done
        self._move(is_open & (rest > 0), shared + done * each.shared_bytes, self.address, (0, 0), iteration(rest))


class Moves:
    """The next chunk of the tensors that are moved, from `chunk` on."""

    def __init__(self, operands: Sequence[MovedOperand], piece: Piece, chunk: Value) -> None:
        slabs = [(operand, slab) for operand in operands for slab in operand.slabs(piece, chunk)]
        if operands and operands[0].g.solution.engine_separate_waves:
            slabs = list(_by_wave(slabs))
        self.walks = [_Walk(slab, operand, operand.intervals(piece)) for operand, slab in slabs]

    def move(self, stage: Operand, is_open: Value | bool = True) -> None:
        for walk in self.walks:
            walk.move(stage, ir.as_value(is_open))

    def advance(self) -> None:
        for walk in self.walks:
            walk.advance()


def _by_wave(slabs: Sequence[tuple[MovedOperand, _Slab]]) -> Iterator[tuple[MovedOperand, _Slab]]:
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
