"""Walking through the chunks of K with the Tensor Data Mover.

Each wave moves a slab of every tile. A descriptor's extents say how much of the tensor remains, and the TDM loads
zeros past them, so edges and the end of K need no code of their own. With K = 80 and tile_k=32:

    chunk    address      extent along K    count
    0        start        32                1
    1        + step       32                1
    2        + 2 steps    16                1
    3                                       0, and nothing is moved
"""

from collections.abc import Sequence
from itertools import zip_longest

from gemmsmith import ir
from gemmsmith.ir import Operand, Value
from gemmsmith.ir.tdm import Bounded, Descriptor, Dimension, Iteration, move_tile
from gemmsmith.kernels.cooperative.tdm.slabs import Intervals, Slab, TdmOperand, by_wave, in_units
from gemmsmith.kernels.scheduler.work import WorkItem
from gemmsmith.targets.tdm import GROUP_WORDS

_LARGEST_EXTENT = 2**16 - 1  # Extents are cut to the tile's sizes, which have 16 bits.


class _Walk:
    """A slab's place in the next chunk."""

    def __init__(self, slab: Slab, operand: TdmOperand, intervals: Intervals | None) -> None:
        self.slab, self.buffer, self.cache, self.intervals = slab, operand.shared.buffer, operand.cache, intervals
        self.size = operand.lines * operand.tile.line_bytes
        self.address = ir.variable(slab.address)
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
        shared = self.slab.shared_address + stage
        extents = [span.extent() for span in self.spans]
        if self.intervals:
            self._iterate(self.intervals, is_open, shared, *extents)
        else:
            self._move(is_open, shared, self.address, extents, size=self.size)

    def _iterate(self, each: Intervals, is_open: Value, shared: Value, length: Value, lines: Value) -> None:
        """Sources differ on whether later iterations see a smaller extent, so none is left to cross the edge.

        The intervals inside, the one that the edge cuts, and those that are all zeros each have a descriptor.
        """
        steps = each.shared_bytes // each.unit_bytes, in_units(each.global_bytes, each.unit_bytes)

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


class TdmCopies:
    """The next chunk of the tensors that are moved, from `chunk` on."""

    def __init__(self, operands: Sequence[TdmOperand], item: WorkItem, chunk: Value) -> None:
        slabs = [(operand, slab) for operand in operands for slab in operand.slabs(item, chunk)]
        if operands and operands[0].g.solution.engine_separate_waves:
            slabs = list(by_wave(slabs))
        self.walks = [_Walk(slab, operand, operand.intervals(item)) for operand, slab in slabs]

    def move(self, stage: Operand, is_open: Value | bool = True) -> None:
        for walk in self.walks:
            walk.move(stage, ir.as_value(is_open))

    def advance(self) -> None:
        for walk in self.walks:
            walk.advance()
