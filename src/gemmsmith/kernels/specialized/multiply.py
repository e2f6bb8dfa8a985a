"""A consumer's multiplies for one work item.

One stage's multiplies keep running while the next stage's start. A product that is added up outside the
instruction, to scale it or to keep its bits, has to be waited for, and the other workers fill the gap.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.ir import Accumulator, Bytes, SharedMatrix, Value, Var
from gemmsmith.ir.asynchronous import SharedProduct
from gemmsmith.kernels.operands.promotion import promote
from gemmsmith.kernels.operands.scales import scale_factors
from gemmsmith.kernels.scheduler.work import WorkItem
from gemmsmith.kernels.specialized.ring import Cursor, StageRing
from gemmsmith.kernels.specialized.supplier import read_indices, read_scale, scales_of
from gemmsmith.kernels.specialized.weights import StagedWeights, restore_sums
from gemmsmith.solution import SpecializedGeometry
from gemmsmith.solution.operands.plan import AXIS_OF
from gemmsmith.solution.schedule import ROW_STEP
from gemmsmith.targets import MatrixInstruction

WIDTH_STEP = 32  # Between the instructions that serve the end of a group.


class Hooks(NamedTuple):
    """What a consumer does while its multiplies run."""

    after_chunk: Callable[[Value], None]  # Once those of the chunk with this number have started.
    pass_turn: Callable[[], None]  # Once all have.


def multiply_work_item(ring: StageRing, cursor: Cursor, item: WorkItem, acc: Accumulator, hooks: Hooks) -> None:
    """Branch to the main loop that suits the rows of this worker, and run it."""
    g, branches = ring.g, _Branches(ring, cursor, item, acc, hooks)
    if g.solution.tile_rows:
        branches.by_height(range(ROW_STEP, g.solution.tile_m + 1, ROW_STEP))
    elif g.kernel_type.ragged_axis == "m":
        branches.by_rows_left(list(_parts_of_tile(g)))
    else:
        branches.only(next(_parts_of_tile(g)))


class _Part(NamedTuple):
    """What one of a worker's main loops multiplies."""

    too_few_rows: int  # A smaller part serves up to this many.
    instruction: MatrixInstruction
    tiles: list[int]


class _Branches:
    """ptxas serialises multiplies that a path might leave running, so each loop's last wait lies in its own branch."""

    def __init__(self, ring: StageRing, cursor: Cursor, item: WorkItem, acc: Accumulator, hooks: Hooks) -> None:
        self.ring, self.cursor, self.item, self.acc, self.hooks = ring, cursor, item, acc, hooks
        self.g = ring.g
        self.rows = item.limit("m") - _worker_origin(self.g, "m")

    def only(self, part: _Part) -> None:
        """Run this part's loop, unless there is nothing of K."""
        with ir.when(self.item.chunks > 0):
            self._multiply(part)
        with ir.otherwise():
            self._clear()
            self.hooks.pass_turn()

    def by_height(self, heights: range) -> None:
        """Bisect the many heights of `tile_rows`, since every branch on the way is a miss in the instruction cache."""
        if len(heights) == 1:
            self.only(_Part(0, self.g.narrowed(heights[0]), list(range(len(self.acc.tiles)))))
            return
        half = len(heights) // 2
        with ir.when(self.rows <= heights[half - 1]):
            self.by_height(heights[:half])
        with ir.otherwise():
            self.by_height(heights[half:])

    def by_rows_left(self, parts: Sequence[_Part]) -> None:
        """Try the parts from the largest, since only the last tile of a group is ragged. A worker may have no rows."""
        if not parts:
            self._release_unread()
            return
        with ir.when((self.item.chunks > 0) & (self.rows > parts[0].too_few_rows)):
            self._multiply(parts[0])
        with ir.otherwise():
            self.by_rows_left(parts[1:])

    def _multiply(self, part: _Part) -> None:
        self._clear()
        loop = _Loop(self.ring, self.cursor, self.item, self.acc, part.instruction, part.tiles, self.hooks)
        (loop.decoding if self.g.decodes else loop.promoting if self.g.promotes else loop.overlapped)()

    def _release_unread(self) -> None:
        """Follow the ring without multiplying, since the producer waits for every worker."""
        ring, cursor = self.ring, self.cursor
        self._clear()
        for chunk in ir.counted(self.item.chunks):
            ring.full(cursor.stage).wait(cursor.phase)
            ring.release(cursor.stage)
            self.hooks.after_chunk(chunk)
            cursor.advance()
        self.hooks.pass_turn()

    def _clear(self) -> None:
        """Clear the sums again in this branch. Then ptxas drops every clearing that a multiply overwrites."""
        if _overwrites_sums(self.g):
            self.acc.clear()


def _overwrites_sums(g: SpecializedGeometry) -> bool:
    """With the stores out of the way, clearing the sums would be most of the gap between two tiles."""
    return g.solution.store_in_loop and not (g.instruction.indices or g.decodes or g.promotes)


def _parts_of_tile(g: SpecializedGeometry) -> Iterator[_Part]:
    """Yield a part for each number of rows that a worker may find at the end of a group, the whole tile first."""
    starts = g.accumulator.offsets("m")[:: g.instruction.d.registers]
    if g.solution.swap and g.repeats("m") == 1 and g.instruction.n % WIDTH_STEP == 0:
        for width in range(g.instruction.n, 0, -WIDTH_STEP):
            yield _Part(width - WIDTH_STEP, g.narrowed(width), list(range(len(starts))))
    else:
        for last in sorted(set(starts), reverse=True):
            yield _Part(last, g.instruction, [tile for tile, start in enumerate(starts) if start <= last])


def _worker_origin(g: SpecializedGeometry, axis: str) -> Value:
    threads = g.instruction.d.threads
    first_thread = ir.wave_id() * g.target.lanes % g.tile_threads // threads * threads
    return ir.as_value(g.accumulator.origin(axis, first_thread) if g.solution.of("workers", axis) > 1 else 0)


class _Running:
    """The multiplies that keep running while the next ones start, and the stage that they read."""

    def __init__(self, ring: StageRing, cursor: Cursor, hooks: Hooks) -> None:
        self.ring, self.cursor, self.hooks = ring, cursor, hooks
        self.token, self.last_stage, self.chunk = ir.token_variable(), ir.variable(0), ir.variable(0)

    def follow_with(self, started: Value) -> None:
        ir.wait(self.token)
        self.token.set(started)

    def release_last_stage(self) -> None:
        self.ring.release(self.last_stage, when=self.chunk > 0)

    def end_chunk(self) -> None:
        self.hooks.after_chunk(ir.snapshot(self.chunk))
        self.last_stage.set(self.cursor.stage)
        self.cursor.advance()
        self.chunk.set(self.chunk + 1)

    def finish(self) -> None:
        self.hooks.pass_turn()
        ir.wait(self.token)
        self.ring.release(self.last_stage)


@dataclass(frozen=True)
class _Loop:
    ring: StageRing
    cursor: Cursor
    item: WorkItem
    acc: Accumulator
    instruction: MatrixInstruction
    tiles: list[int]
    hooks: Hooks

    def overlapped(self) -> None:
        ring, cursor, depths = self.ring, self.cursor, range(0, self.ring.g.solution.tile_k, self.instruction.k)
        running = _Running(ring, cursor, self.hooks)

        def multiply_chunk(*, overwrite: bool = False) -> None:
            ring.await_filled(cursor)
            products = [self._product(cursor.stage, t, k, self.acc.tiles[t][0]) for k in depths for t in self.tiles]
            running.follow_with(ir.multiply_async(self.instruction, products, overwrite))
            running.release_last_stage()
            running.end_chunk()

        if starts_apart := _overwrites_sums(ring.g):
            multiply_chunk(overwrite=True)
        with ir.when(running.chunk < self.item.chunks if starts_apart else True), ir.loop(hot=True):
            # Running multiplies may still read their sparse positions, so two sets of registers take turns.
            for _ in range(2 if self.instruction.indices else 1):
                multiply_chunk()
                ir.break_if(running.chunk >= self.item.chunks)
        running.finish()

    def decoding(self) -> None:
        """Each batch of weights is decoded into registers while the batch before it is multiplied."""
        ring, cursor, g = self.ring, self.cursor, self.ring.g
        (first, second), step = g.instruction_sides, self.instruction.k
        rows = {tile: g.accumulator.offsets(AXIS_OF[first])[tile * g.instruction.d.registers] for tile in self.tiles}
        batches = [range(k, k + g.decoded_depth, step) for k in range(0, g.solution.tile_k, g.decoded_depth)]
        running = _Running(ring, cursor, self.hooks)
        with ir.loop(hot=True):
            stage = ir.snapshot(cursor.stage)
            ring.await_filled(cursor)
            weights = StagedWeights(ring, self.item, stage)
            for depths, following in zip_longest(batches, batches[1:], fillvalue=range(0)):
                weights.read_ahead(list(rows.values()), depths)
                weights.read_ahead(list(rows.values()), following)
                products = [
                    SharedProduct(self.acc.tiles[tile][0], weights.factor(row, k), self._matrix(stage, second, tile, k))
                    for k in depths
                    for tile, row in rows.items()
                ]
                running.follow_with(ir.multiply_async(self.instruction, products))
                if depths is batches[0]:
                    running.release_last_stage()
            running.end_chunk()
            ir.break_if(running.chunk >= self.item.chunks)
        running.finish()
        restore_sums(g, self.acc)

    def promoting(self) -> None:
        """Each run of K is multiplied into `partial`, and then scaled and added in full precision.

        Shared memory answers slowly while the tensor cores draw on it, so the next stage's signal and scales
        are asked for under this stage's last multiplies.
        """
        ring, cursor, g = self.ring, self.cursor, self.ring.g
        runs = [(depth, tile) for depth in range(0, g.solution.tile_k, g.run_depth) for tile in self.tiles]
        partial = ir.variable(ir.constant(0, ir.words(self.acc.per_tile)), uniform=False)
        needed = [key for depth, tile in runs for each in self._registers(tile) for key in scales_of(g, each, depth)]
        ahead = {key: ir.variable(ir.F32, uniform=False) for key in dict.fromkeys(needed)}
        left = ir.variable(self.item.chunks)

        def open_stage() -> None:
            ring.await_filled(cursor)
            for key, scale in ahead.items():
                scale.set(read_scale(ring, self.item, cursor.stage, key))

        open_stage()
        with ir.loop(hot=True):
            stage = ir.snapshot(cursor.stage)
            scales = {key: ir.snapshot(scale) for key, scale in ahead.items()}
            for depth, tile in runs:
                steps = range(depth, depth + g.run_depth, self.instruction.k)
                is_last = (depth, tile) == runs[-1]
                products = [self._product(stage, tile, k, partial) for k in steps]
                running = ir.multiply_async(self.instruction, products, overwrite=True)
                if is_last:
                    self.hooks.after_chunk(self.item.chunks - left)
                    cursor.advance()
                    left.set(left - 1)
                    with ir.when(left > 0):
                        open_stage()
                ir.wait(running)
                if is_last:
                    ring.release(stage)
                for slot, register in enumerate(self._registers(tile)):
                    keys = scales_of(g, register, depth)
                    factors = [scale_factors(g.scales[f"{key.side}_scales"], Bytes(scales[key], 0)) for key in keys]
                    promote(self.acc, register, ir.extract(partial, slot, ir.F32), factors)
            ir.break_if(left.eq(0))
        self.hooks.pass_turn()

    def _registers(self, tile: int) -> range:
        return range(tile * self.acc.per_tile, tile * self.acc.per_tile + self.instruction.d.registers)

    def _product(self, stage: Value, tile: int, k: int, into: Var) -> SharedProduct:
        g = self.ring.g
        first, second = (self._matrix(stage, side, tile, k) for side in g.instruction_sides)
        if not self.instruction.indices:
            return SharedProduct(into, first, second)
        index_set = k // self.instruction.k % g.index_sets
        row, depth = self._row(g.kernel_type.sparse, tile), k - index_set * self.instruction.k
        indices = read_indices(self.ring, self.instruction.indices, stage, row, depth)
        return SharedProduct(into, first, second, indices, index_set)

    def _row(self, side: str, tile: int) -> Value:
        g, axis = self.ring.g, AXIS_OF[side]
        return _worker_origin(g, axis) + g.accumulator.offsets(axis)[tile * g.instruction.d.registers]

    def _matrix(self, stage: Value, side: str, tile: int, k: int) -> SharedMatrix:
        g, boxes, row = self.ring.g, self.ring.g.boxes(side), self._row(side, tile)
        k_major, stored = boxes.axes[1] == "k", g.operands[side].stored_depth(k)
        if k_major:
            column, within = divmod(stored, boxes.line_length)
            offset = (
                row * boxes.line_bytes + column * boxes.box_bytes + within * g.kernel_type.tensors[side].dtype.bytes
            )
        else:
            offset = row * (boxes.box_bytes // boxes.line_length) + stored * boxes.line_bytes
        offset, filled = self.ring.offset(stage, side) + offset, self.item.limit(AXIS_OF[side]) - row
        return SharedMatrix(self.ring.buffer, offset, k_major, boxes.box_bytes, boxes.line_bytes, filled)
