"""A consumer that takes f32, f64 or complex factors from the stages with plain reads, and multiplies them in registers.

The last multiplies of each pass wait, with their factors in registers, until the next pass has started its first reads.
So neither the latency of those reads nor the wait for a stage leaves the multipliers idle. The first pass of a work
item finds zeros there.
"""

from collections.abc import Iterator, Mapping, Sequence

from gemmsmith import ir
from gemmsmith.ir import Accumulator, Bytes, Operand, Value
from gemmsmith.kernels.cooperative.multiplier import Multiplier, break_register_coalescing
from gemmsmith.kernels.scheduler.work import WorkItem
from gemmsmith.kernels.specialized.multiply import Hooks
from gemmsmith.kernels.specialized.ring import Cursor, StageRing
from gemmsmith.solution.operands.plan import AXIS_OF
from gemmsmith.solution.specialized.boxes import LINE_BYTES
from gemmsmith.solution.specialized.pair_checks import SWIZZLED_LINES
from gemmsmith.solution.specialized.wide import WideGeometry

Step = Mapping[str, Sequence[Bytes]]  # The registers of each operand's factor layout.


def multiply_wide(ring: StageRing, cursor: Cursor, item: WorkItem, acc: Accumulator, hooks: Hooks) -> None:
    g = ring.g
    assert isinstance(g, WideGeometry)
    *prompt, deferred = _multipliers(g)
    zero = ir.constant(0, ir.words(g.element_bytes // 4))
    held = {side: [ir.variable(zero, uniform=False) for _ in range(g.factor(side).registers)] for side in "ab"}
    held_step: Step = {side: [Bytes(variable, 0) for variable in held[side]] for side in "ab"}
    for _ in ir.counted(item.chunks, hot=True):
        stage = ir.snapshot(cursor.stage)
        ring.full(stage).wait(cursor.phase)
        for depth in _passes(g):
            readers = {side: _Reader(g, ring, side, stage, depth) for side in "ab"}
            previous = held_step
            for first in range(0, g.pass_depth, g.instruction.k):
                step = {side: reader.factor(first) for side, reader in readers.items()}
                deferred.multiply(acc, previous)
                for multiplier in prompt:
                    multiplier.multiply(acc, step)
                previous = step
            for side in "ab":
                for variable, element in zip(held[side], previous[side], strict=True):
                    variable.set(ir.gather([element], g.element_bytes))
        ring.release_after_reads(stage)
        cursor.advance()
    hooks.pass_turn()
    deferred.multiply(acc, held_step)
    break_register_coalescing(g, acc)


def _multipliers(g: WideGeometry) -> list[Multiplier]:
    """Return the parts of a step, of which the last is deferred. One row of matrix instructions takes long enough."""
    return [Multiplier(g)] if g.has_lone_workers else [Multiplier(g, [row]) for row in range(g.repeats("m"))]


def _passes(g: WideGeometry) -> Iterator[Operand]:
    """Yield the depth at which each pass over a stage starts. Those of multiply-adds are a loop at run time."""
    if g.has_lone_workers and g.solution.tile_k > g.pass_depth:
        yield from (number * g.pass_depth for number in ir.counted(g.solution.tile_k // g.pass_depth, hot=True))
    else:
        yield from range(0, g.solution.tile_k, g.pass_depth)


class _Reader:
    """This thread's reads of one operand in one pass, which starts at `depth`. Each is made when first needed."""

    def __init__(self, g: WideGeometry, ring: StageRing, side: str, stage: Value, depth: Operand) -> None:
        self.g, self.side, self.layout, self.buffer = g, side, g.factor(side), ring.buffer
        self.is_k_major = g.boxes(side).axes[1] == "k"
        self.vectors: dict[tuple[int, int], Value] = {}
        thread = ir.thread_id() % g.tile_threads
        row, own_depth = self.layout.origin(AXIS_OF[side], thread), g.permuted(self.layout.origin("k", thread))
        first = ring.offset(stage, side) + g.offset(side, row, own_depth)
        keeps_swizzle = not self.is_k_major and g.pass_depth % SWIZZLED_LINES == 0
        self.start = first + depth * LINE_BYTES if keeps_swizzle else self._moved(first, g.offset(side, 0, depth))

    def factor(self, first: int) -> list[Bytes]:
        """Return the registers of the instructions that start `first` into the pass."""
        g, layout, width, elements = self.g, self.layout, self.g.read_width(self.side), []
        for row, ahead in zip(layout.offsets(AXIS_OF[self.side]), layout.offsets("k"), strict=True):
            depth = g.permuted(first + ahead)
            place = (depth if self.is_k_major else row) % width
            corner = (row, depth - place) if self.is_k_major else (row - place, depth)
            if corner not in self.vectors:
                address = self._moved(self.start, g.offset(self.side, *corner))
                self.vectors[corner] = ir.load_shared(self.buffer, address, width * g.element_bytes)
            elements.append(Bytes(self.vectors[corner], place * g.element_bytes))
        return elements

    def _moved(self, address: Value, offset: Operand) -> Value:
        """Return the address moved on by `offset`. Within a line, and among permuted lines, that takes an xor."""
        are_lines_permuted = not (self.is_k_major or self.g.has_lone_workers)
        period = LINE_BYTES * (self.g.pass_depth if are_lines_permuted else 1)
        return (address ^ (offset % period)) + offset // period * period
