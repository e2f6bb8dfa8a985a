"""Which tile, and which part of K, a work-group takes in each round.

Every way of dividing a product ends in a stream of `WorkItem`s, so the main loops and the epilogue are
the same for all of them. With Stream-K, three tiles of four chunks on two workers:

    worker 0:  tile 0, chunks 0-3;  tile 1, chunks 0-1 (part 0 of 2)
    worker 1:  tile 1, chunks 2-3 (part 1 of 2);  tile 2, chunks 0-3
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from gemmsmith import ir
from gemmsmith.ir import Operand, Value
from gemmsmith.kernels.arguments import Product
from gemmsmith.kernels.scheduler.mapping import Bands, Divisor, by_chiplet
from gemmsmith.solution import Solution
from gemmsmith.solution.tiling import Tiling


@dataclass(frozen=True)
class Tile:
    """A cluster's tile."""

    number: Value
    exists: Value
    product: Product
    index: dict[str, Value]  # Along m and n, within its product.


@dataclass(frozen=True, kw_only=True)
class WorkItem:
    round: Value
    exists: Value
    tile: Tile
    corner: dict[str, Operand]  # Of this work-group's own tile.
    first_chunk: Value
    chunks: Value
    chunk_step: Operand = 1
    part: Value  # Its place, in K order, among the work items that share the tile.
    parts: Value
    slot: Callable[[Value], Value]  # Where a part leaves its sums in the workspace.
    counter: Value  # Counts the parts that have.
    staggered_start: Callable[[Value], Value] | None = None  # From a count of chunks, if the launch chooses it.
    rows: Operand | None = None  # That a tile takes, if the launch chooses them.

    @property
    def product(self) -> Product:
        return self.tile.product

    def limit(self, axis: str) -> Value:
        left = self.product.size(axis) - self.corner[axis]
        return ir.minimum(left, self.rows) if axis == "m" and self.rows is not None else left

    def chunk_number(self, chunk: Value) -> Value:
        """Return which chunk of all of K this work item's `chunk`-th is."""
        return self.first_chunk + chunk * self.chunk_step

    def backwards_if(self, condition: Value) -> "WorkItem":
        first = ir.select(condition, self.chunk_number(self.chunks - 1), self.first_chunk)
        return replace(self, first_chunk=first, chunk_step=ir.select(condition, -self.chunk_step, self.chunk_step))


def tile_extent(solution: Solution, axis: str) -> Operand:
    """Return how far one work-group's tile starts from the next one's."""
    return ir.param("tile_rows") if axis == "m" and solution.tile_rows else solution.tile(axis)


class Tiles:
    """Finds tiles by number. Groups differ in size, so there a cursor walks forward through them."""

    def __init__(self, g: Tiling) -> None:
        self.kernel_type, self.solution = g.kernel_type, g.solution
        self.walks = self.kernel_type.batching in ("ragged_m", "list")
        if self.walks:
            self.group, self.start, self.length, self.first, self.end = (ir.variable(n) for n in (-1, 0, 0, 0, 0))

    def extent(self, axis: str) -> Operand:
        return tile_extent(self.solution, axis) * int(self.solution.of("cluster", axis))

    def _counts(self, product: Product) -> list[Value]:
        return [ir.ceil_div(product.size(axis), self.extent(axis)) for axis in "mn"]

    def locate(self, number: Value) -> Tile:
        """Numbers must not decrease from one call to the next."""
        if self.walks:
            product, local, exists = self._walk_to(number)
            bands = Bands.over(*self._counts(product))
        else:
            batch = ir.constant(0)
            local = number
            bands = Bands.from_host()
            exists = number < ir.param("tiles")
            if self.kernel_type.batching != "single":
                batch, local = Divisor.named("batch_tiles").divmod(number)
                batch = ir.minimum(batch, ir.param("batch") - 1)
            product = Product.numbered(self.kernel_type, batch)
        return Tile(number, exists, product, bands.tile(local, serpentine=self.solution.serpentine))

    def _walk_to(self, number: Value) -> tuple[Product, Value, Value]:
        with ir.loop():
            ir.break_if((number < self.end) | (self.group + 1 >= ir.param("batch")))
            self.group.set(self.group + 1)
            self.start.set(self.start + self.length)
            product = Product.numbered(self.kernel_type, self.group, self.start)
            self.length.set(0 if product.length is None else product.length)
            tiles_m, tiles_n = self._counts(product)
            self.first.set(self.end)
            self.end.set(self.end + tiles_m * tiles_n)
        group, start, length = map(ir.snapshot, (self.group, self.start, self.length))
        return Product(self.kernel_type, group, start, length), number - self.first, number < self.end


def cluster_position(g: Tiling) -> dict[str, Value]:
    solution = g.solution
    rank = ir.group_id() % solution.cluster
    return {
        "m": rank % solution.cluster_m,
        "n": rank // solution.cluster_m % solution.cluster_n,
        "k": rank // (solution.cluster_m * solution.cluster_n) % solution.cluster_k,
    }


def _even_share(total: Value, shares: Divisor, index: Value) -> tuple[Value, Value]:
    """Start and length. The first `total % shares` are one longer."""
    each, extra = shares.divmod(total)
    return index * each + ir.minimum(index, extra), each + ir.select(index < extra, 1, 0)


class Work:
    def __init__(self, g: Tiling) -> None:
        self.g, self.solution, self.tiles = g, g.solution, Tiles(g)
        worker = ir.group_id() // self.solution.cluster
        self.worker = by_chiplet(worker, ir.param("workers"), self.solution)

    def work_items(self) -> Iterator[WorkItem]:
        if not self.solution.takes_many_tiles:
            item = self.work_item(ir.constant(0))
            with ir.when(item.exists if self.tiles.walks else True):
                yield item
            return
        round = ir.variable(0)
        with ir.loop():
            item = self.work_item(ir.snapshot(round))
            ir.break_if(~item.exists)
            yield item
            round.set(round + 1)

    def work_item(self, round: Value) -> WorkItem:
        item = self._stream_k_work_item(round) if self.solution.stream_k else self._sliced_work_item(round)
        return item.backwards_if((round & 1).eq(1)) if self.solution.serpentine_k else item

    def _corner(self, tile: Tile) -> dict[str, Operand]:
        rank = cluster_position(self.g)
        return {
            axis: tile.index[axis] * self.tiles.extent(axis) + rank[axis] * tile_extent(self.solution, axis)
            for axis in "mn"
        }

    def _sliced_work_item(self, round: Value) -> WorkItem:
        solution = self.solution
        unit = self.worker + round * ir.param("workers")
        slices = Divisor.named("split_k") if solution.split_k > 1 else Divisor(ir.constant(1))
        parts = slices.value
        if solution.split_slices_last and not self.tiles.walks:
            part, number = Divisor.named("tiles").divmod(unit)
        else:
            number, part = slices.divmod(unit)
        tile = self.tiles.locate(number)
        total = ir.ceil_div(tile.product.size("k"), solution.tile_k)
        step: Operand = 1 if solution.split_contiguous else parts
        first, chunks = _even_share(total, slices, part) if solution.split_k > 1 else (part, total)
        first = first if solution.split_contiguous else part
        if solution.cluster_k > 1:
            layers = Divisor(ir.constant(solution.cluster_k))
            skipped, chunks = _even_share(chunks, layers, cluster_position(self.g)["k"])
            first = first + skipped * step
        return WorkItem(
            round=round,
            exists=tile.exists & (part < parts),
            tile=tile,
            corner=self._corner(tile),
            first_chunk=first,
            chunks=chunks,
            chunk_step=step,
            part=part,
            parts=parts,
            slot=lambda which: number * parts + which,
            counter=number,
            rows=tile_extent(solution, "m") if solution.tile_rows else None,
        )

    def _stream_k_work_item(self, round: Value) -> WorkItem:
        """Workers take consecutive runs of the split tiles' chunks: `share` each, and the first `longer` one more."""
        per_tile, share, longer, split_tiles = map(ir.param, ("chunks", "share", "longer", "split_tiles"))
        worker = self.worker
        workers = ir.param("workers")
        whole_tiles = ir.param("tiles") - split_tiles

        def start_of(which: Value) -> Value:
            return ir.minimum(which * share + ir.minimum(which, longer), split_tiles * per_tile)

        def owner_of(chunk: Value) -> Value:
            in_longer = chunk < longer * (share + 1)
            run = Divisor.either(in_longer, Divisor.named("long_share"), Divisor.named("share"))
            return run.quotient(ir.select(in_longer, chunk, chunk - longer))

        start, end = start_of(worker), start_of(worker + 1)
        first_tile = Divisor.named("chunks").quotient(start)
        split_rounds = ir.select(start < end, Divisor.named("chunks").ceiling(end) - first_tile, 0)
        if self.solution.stream_k == 3:
            whole_rounds = Divisor.named("workers").ceiling(ir.maximum(whole_tiles - worker, 0))
            split_round, whole_round = round - whole_rounds, round
            is_split, exists = split_round >= 0, split_round < split_rounds
            split_base, whole_base = whole_tiles, ir.constant(0)
        else:
            split_round, whole_round = round, round - split_rounds
            is_split = round < split_rounds
            exists = is_split | (worker + whole_round * workers < whole_tiles)
            split_base, whole_base = ir.constant(0), split_tiles
        split_tile = ir.select(is_split, first_tile + split_round, 0)
        tile = self.tiles.locate(
            ir.select(is_split, split_base + split_tile, whole_base + worker + whole_round * workers)
        )
        tile_start = split_tile * per_tile
        total = ir.ceil_div(ir.param("k"), self.solution.tile_k)
        first = ir.select(is_split, ir.maximum(start - tile_start, 0), 0)
        first_owner = owner_of(tile_start)
        return WorkItem(
            round=round,
            exists=exists,
            tile=tile,
            corner=self._corner(tile),
            first_chunk=first,
            chunks=ir.select(is_split, ir.minimum(end - tile_start, total), total) - first,
            part=ir.select(is_split, worker - first_owner, 0),
            parts=ir.select(is_split, owner_of(tile_start + per_tile - 1) - first_owner + 1, 1),
            # Only a worker's first work item can be a later part, and only its last an unfinished part 0.
            slot=lambda which: (first_owner + which) * 2 + ir.select(which.eq(0), 1, 0),
            counter=first_owner,
        )
