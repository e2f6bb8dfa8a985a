"""How many tiles and work-groups a problem takes, and how K is dealt among them: the host's half.

Tiles here are a cluster's: with cluster_m=2, two work-groups' tiles count as one, and a worker is the
cluster. `kernels.scheduler.work` turns the same numbers back into work items on the device.
"""

from dataclasses import dataclass

from gemmsmith.arithmetic import ceil_div, larger, round_up, smaller, where
from gemmsmith.errors import Unsupported
from gemmsmith.problem import Problem
from gemmsmith.solution.parameters import Solution
from gemmsmith.solution.tiling import Tiling

MAX_COUNT = 2**31 - 2**20
COUNTER_BYTES = 4
ROW_STEP = 8  # Of `tile_rows`.


@dataclass(frozen=True, kw_only=True)
class Schedule:
    rows: int  # That each work-group's tile takes of M.
    tiles_m: int
    tiles_n: int
    tiles: int  # Over all batches. Where groups are sized on the device, an upper bound.
    chunks: int  # Of K, and at least 1.
    workers: int
    split_tiles: int  # Those that Stream-K divides.
    slots: int  # Work-group tiles of partial sums in the workspace.
    counters: int

    def arguments(self, problem: Problem, solution: Solution) -> dict[str, int]:
        """Return what kernels are told, by name.

        Whatever the host can work out is ready-made, to shorten their start.
        """
        total, workers = self.split_tiles * self.chunks, larger(self.workers, 1)
        share, longer = (ceil_div(total, workers), 0) if solution.stream_k == 1 else divmod(total, workers)
        flipped = solution.mapping < 0
        length, breadth = (self.tiles_n, self.tiles_m) if flipped else (self.tiles_m, self.tiles_n)
        width = larger(1, smaller(abs(solution.mapping), breadth))
        divisors = {
            "tiles": self.tiles,
            "batch_tiles": self.tiles_m * self.tiles_n,
            "band_tiles": width * length,
            "band_width": width,
            "last_band_width": breadth % width,
            "chunks": self.chunks,
            "workers": self.workers,
            "share": share,
            "long_share": share + 1,
            "split_k": solution.split_k,
        }
        return {
            **problem.sizes,
            **{key: value for name, number in divisors.items() for key, value in divisor_arguments(name, number)},
            "stored_k": problem.k,  # A call with alpha = 0 overrides "k", but not this.
            "tile_rows": self.rows,
            "tiles_m": self.tiles_m,
            "tiles_n": self.tiles_n,
            "mapping": solution.mapping,
            "band_length": length,
            "full_bands": breadth // width,
            "split_tiles": self.split_tiles,
            "longer": longer,
        }


def divisor_arguments(name: str, divisor: int) -> list[tuple[str, int]]:
    """For 0 <= x < 2^31, x // divisor is the high word of 2x * magic, shifted right (Granlund and Montgomery)."""
    positive = larger(divisor, 1)
    shift = (positive - 1).bit_length()
    magic = ceil_div(1 << (31 + shift), positive)
    return [(name, divisor), (f"{name}.magic", magic - 2**32), (f"{name}.shift", shift)]  # As signed words.


def schedule(problem: Problem, g: Tiling, resident_groups: int, tiles: int | None = None) -> Schedule:
    """`tiles` overrides the count, for a list of problems."""
    solution, problem = g.solution, g.multiplied(problem)
    most_rows = solution.tile_rows or solution.tile_m
    tiles_m, rows = ceil_div(problem.m, most_rows * solution.cluster_m), solution.tile_m
    if solution.tile_rows:  # The rows are dealt evenly among that many tiles.
        rows = round_up(ceil_div(larger(problem.m, 1), larger(tiles_m, 1) * solution.cluster_m), ROW_STEP)
    tiles_n = ceil_div(problem.n, solution.tile_n * solution.cluster_n)
    if tiles is None and problem.type.batching == "ragged_m":
        tiles = smaller(tiles_m + problem.batch - 1, problem.m) * tiles_n if problem.batch else 0
    elif tiles is None:
        tiles = tiles_m * tiles_n * problem.batch
    chunks = larger(1, ceil_div(problem.k, solution.tile_k))
    units = tiles * (chunks if solution.stream_k else solution.split_k)
    workers = units
    if solution.takes_many_tiles:
        workers = smaller(units, larger(1, (solution.grid or resident_groups) // solution.cluster))
    split_tiles = _split_tiles(solution.stream_k, tiles, larger(workers, 1), solution.stream_k_rounds)
    counts = tiles * solution.split_k, split_tiles * chunks, workers * solution.cluster * g.tile_threads // 2
    if any(count > MAX_COUNT for count in counts):
        raise Unsupported(f"{units} work items are more than one launch can count; use a larger tile")
    if solution.is_atomic:
        slots, counters = (0 if g.adds_into_d else tiles), 0
    elif solution.stream_k:
        slots, counters = 2 * workers, workers
    else:
        slots = tiles * solution.split_k if solution.split_k > 1 else 0
        counters = tiles * solution.meets_in_kernel
    return Schedule(
        rows=rows,
        tiles_m=tiles_m,
        tiles_n=tiles_n,
        tiles=tiles,
        chunks=chunks,
        workers=workers,
        split_tiles=split_tiles,
        slots=slots * solution.cluster,
        counters=counters * solution.cluster * (g.tile_threads // g.target.lanes),
    )


def _split_tiles(mode: int, tiles: int, workers: int, rounds: int) -> int:
    if mode <= 1:
        return tiles * mode
    return smaller(tiles, where(tiles % workers, rounds * workers + tiles % workers, workers))


def slot_bytes(g: Tiling) -> int:
    if g.solution.meets_in_kernel:
        return g.result.registers * g.tile_threads * g.partial_type.bytes
    return g.solution.tile_m * g.solution.tile_n * g.partial_type.bytes
