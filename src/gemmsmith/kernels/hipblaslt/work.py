"""Each work-group's tile and part of K, from the split, mapping and stagger that hipBLASLt passes at each launch.

The grid has one work-group for each part of each tile. Our own host would have prepared multipliers for these
divisions; here the rarer ones are skipped where they can be.
"""

from collections.abc import Iterator
from functools import partial

from gemmsmith import ir
from gemmsmith.ir import Value
from gemmsmith.kernels.arguments import Product
from gemmsmith.kernels.hipblaslt import block
from gemmsmith.kernels.scheduler.mapping import Bands, Divisor
from gemmsmith.kernels.scheduler.work import Tile, Work, WorkItem
from gemmsmith.solution.tiling import Tiling
from gemmsmith.targets import AmdTarget


def _group_number(g: Tiling, tiles_n: Value) -> Value:
    """On gfx12, earlier releases launch a grid of tiles along M, tiles along N times parts, and batches."""
    if not (isinstance(g.target, AmdTarget) and g.target.group_id_in == "ttmp9"):
        return ir.group_id()
    y, z = ir.group_yz() & 0xFFFF, ir.group_yz() >> 16
    return (z * tiles_n * block.SPLIT.read() + y) * ir.param("numWG") + ir.group_id()


def _by_chiplet(worker: Value, workers: Value) -> Value:
    """Renumber work-groups as `mapping.by_chiplet` does, for counts that are arguments."""
    chiplets, group = block.CHIPLETS.read(), block.CHIPLET_GROUP.read()
    renumbered = ir.variable(worker)
    with ir.when(chiplets > 1):
        span = ir.select(group > 0, group, workers)
        first = worker // span * span
        each = ir.minimum(workers - first, span) // chiplets
        round, chiplet = Divisor(chiplets).divmod(worker - first)
        renumbered.set(ir.select(round < each, first + round + chiplet * each, worker))
    return ir.snapshot(renumbered)


def _staggered_start(tile: Tile, chunks: Value) -> Value:
    """The number of distinct starts halves until they all fit."""
    shift = block.STAGGER_SHIFT.read()
    mapping = block.STAGGER_MAPPING.read()
    identity = ir.constant(-1)
    for number, value in enumerate((tile.index["m"], tile.index["n"], tile.product.index, tile.number)):
        identity = ir.select(mapping.eq(number), value, identity)
    room, mask = ir.minimum(chunks >> shift, block.STAGGER.read()), ir.constant(0)
    for starts in (2, 4, 8, 16, 32, 64):
        mask = ir.select(room >= starts, starts - 1, mask)
    return (identity & mask) << shift


class LaunchedWork(Work):
    def __init__(self, g: Tiling) -> None:
        self.g, self.solution = g, g.solution
        self.counts = [ir.ceil_div(ir.param(axis), g.solution.tile(axis)) for axis in "mn"]
        self.tile_count = self.counts[0] * self.counts[1] * ir.param("batch")
        self.worker = _by_chiplet(_group_number(g, self.counts[1]), self.tile_count * block.SPLIT.read())

    def _tile(self, number: Value) -> Tile:
        batch, local = ir.variable(0), ir.variable(number)
        with ir.when(ir.param("batch") > 1):
            quotient, remainder = Divisor(self.counts[0] * self.counts[1]).divmod(number)
            batch.set(quotient)
            local.set(remainder)
        index = Bands.over(*self.counts).tile(ir.snapshot(local), serpentine=self.solution.serpentine)
        return Tile(number, ir.as_value(True), Product(self.g.kernel_type, ir.snapshot(batch)), index)

    def work_item(self, round: Value) -> WorkItem:
        parts, total = block.SPLIT.read(), ir.ceil_div(ir.param("k"), self.solution.tile_k)
        number, part, first, chunks, step = (ir.variable(value) for value in (self.worker, 0, 0, total, 1))
        with ir.when(parts > 1):
            slices_last = block.SLICES_LAST.read().eq(1)
            contiguous = block.CONTIGUOUS_SLICES.read().eq(1)
            slow, fast = Divisor(ir.select(slices_last, self.tile_count, parts)).divmod(self.worker)
            own = ir.select(slices_last, slow, fast)
            each, extra = Divisor(parts).divmod(total)
            number.set(ir.select(slices_last, fast, slow))
            part.set(own)
            first.set(ir.select(contiguous, own * each + ir.minimum(own, extra), own))
            chunks.set(each + ir.select(own < extra, 1, 0))
            step.set(ir.select(contiguous, 1, parts))
        tile = self._tile(ir.snapshot(number))
        return WorkItem(
            round=round,
            exists=tile.exists,
            tile=tile,
            corner={axis: tile.index[axis] * self.solution.tile(axis) for axis in "mn"},
            first_chunk=ir.snapshot(first),
            chunks=ir.snapshot(chunks),
            chunk_step=ir.snapshot(step),
            part=ir.snapshot(part),
            parts=parts,
            slot=lambda which: which * ir.param("batch") + tile.product.index,
            counter=tile.number,
            staggered_start=partial(_staggered_start, tile),
        )

    def work_items(self) -> Iterator[WorkItem]:
        yield self.work_item(ir.constant(0))
