"""Which work-group takes which tile and which part of K, read back from the kernels' own index arithmetic."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gemmsmith import emulator, ir
from gemmsmith.ir.interpreter import interpret
from gemmsmith.kernels.scheduler.mapping import Divisor
from gemmsmith.kernels.scheduler.work import Work
from gemmsmith.problem import dense_problem
from gemmsmith.problem.dtypes import BF16
from gemmsmith.solution import Solution
from gemmsmith.solution.schedule import divisor_arguments, schedule
from gemmsmith.solution.tiling import Tiling
from gemmsmith.targets import target_named

TARGET, TILE, MOST_ROUNDS = target_named("sm_90a"), 8, 512
seeded = settings(max_examples=15, deadline=None, derandomize=True, database=None)
counts = st.integers(1, 6)


class Taken(NamedTuple):
    group: int
    batch: int
    m: int
    n: int
    first: int
    chunks: int
    step: int
    part: int
    parts: int
    slot: int
    counter: int


def work_items(tiles_m, tiles_n, chunks=1, batch=1, ends=None, **parameters):
    """Every work item, by work-group and then by round. `ends` are those of ragged groups, in rows."""
    options = {"batching": "ragged_m", "batch": len(ends)} if ends else {"batch": batch}
    problem = dense_problem(tiles_m * TILE - 1, tiles_n * TILE - 1, chunks * TILE - 1, BF16, **options)
    g = Tiling(problem.type, Solution(tile_m=TILE, tile_n=TILE, tile_k=TILE, **parameters), TARGET)
    with ir.building("record", TARGET, TARGET.lanes) as builder:
        for p in Work(g).work_items():
            place = ir.widen(ir.group_id() * MOST_ROUNDS + p.round) * (4 * len(Taken._fields))
            row = ir.Pointer(ir.window(ir.param("table", ir.I64) + place))
            fields = [ir.group_id(), p.product.index, p.corner["m"] // TILE, p.corner["n"] // TILE, p.first_chunk]
            for index, field in enumerate(
                [*fields, p.chunks, p.chunk_step, p.part, p.parts, p.slot(p.part), p.counter]
            ):
                ir.store(row + 4 * index, ir.as_value(field), 4)
    plan, memory = schedule(problem, g, resident_groups=1), emulator.Memory()
    table = np.full((plan.workers * g.solution.cluster * MOST_ROUNDS, len(Taken._fields)), -1, np.int32)
    arguments = {"table": memory.map(table), "offsets": memory.map(np.int32(ends or [0]))}
    arguments |= plan.arguments(problem, g.solution)
    interpret(builder.finish(), arguments, groups=plan.workers * g.solution.cluster, memory=memory)
    return [Taken(*row) for row in table[table[:, 0] >= 0].tolist()]


def coverage(taken):
    return Counter((p.batch, p.m, p.n, p.first + i * p.step) for p in taken for i in range(p.chunks))


def assert_covers_once(taken, *shape):
    assert coverage(taken) == Counter(np.ndindex(shape))


@seeded
@given(st.integers(1, 2**31 - 1) | st.integers(1, 300), st.integers(0, 2**31 - 1))
@example(1, 0)
@example(2**31 - 1, 0)
@example(2**30 + 1, 0)
def test_both_ways_of_dividing_are_exact(divisor, seed):
    top = (2**31 - 1) // divisor * divisor
    x = np.int32(
        [0, 1, divisor - 1, divisor, top - 1, top, 2**31 - 1, *np.random.default_rng(seed).integers(2**31, size=25)]
    )
    with ir.building("divide", TARGET, TARGET.lanes) as builder:
        place = ir.Pointer(ir.window(ir.param("x", ir.I64)), ir.thread_id() * 4)
        dividend = ir.load(place, 4)
        quotients = Divisor.named("d").quotient(dividend), dividend // ir.param("d"), dividend // divisor
        for index, quotient in enumerate(quotients):
            ir.store(place + 128 * index, quotient, 4)
    memory, results = emulator.Memory(), np.stack([x] * 3)
    interpret(
        builder.finish(), {"x": memory.map(results), **dict(divisor_arguments("d", divisor))}, groups=1, memory=memory
    )
    assert (results == x // divisor).all()


def tensile_mapping(position, n0, n1, width):
    y, x = divmod(position, n0)
    band = y // width
    height, serial = min(width, n1 - band * width), x + y % width * n0
    return serial // height, band * width + serial % height


@seeded
@given(counts, counts, st.integers(-7, 7), st.booleans())
def test_mapping_follows_tensiles_formula(tiles_m, tiles_n, mapping, ragged):
    taken = work_items(tiles_m, tiles_n, mapping=mapping, ends=[tiles_m * TILE - 1] if ragged else None)
    if mapping < 0:
        wanted = [tensile_mapping(i, tiles_n, tiles_m, -mapping)[::-1] for i in range(tiles_m * tiles_n)]
    else:
        wanted = [tensile_mapping(i, tiles_m, tiles_n, mapping or 1) for i in range(tiles_m * tiles_n)]
    assert [(p.m, p.n) for p in taken] == wanted
    assert_covers_once(taken, 1, tiles_m, tiles_n, 1)


def test_serpentine_walks_every_second_band_backwards():
    order = [(p.m, p.n) for p in work_items(3, 3, mapping=1, serpentine=True)]
    assert order == [(0, 0), (1, 0), (2, 0), (2, 1), (1, 1), (0, 1), (0, 2), (1, 2), (2, 2)]


def test_serpentine_k_starts_each_round_where_the_last_one_ended():
    taken = work_items(3, 1, chunks=4, persistent=True, serpentine_k=True)
    assert [[p.first + chunk * p.step for chunk in range(p.chunks)] for p in taken] == [
        [0, 1, 2, 3],
        [3, 2, 1, 0],
        [0, 1, 2, 3],
    ]


@seeded
@given(st.integers(1, 30), st.integers(2, 8))
def test_stream_k_gives_each_chiplet_neighbouring_work(workers, chiplets):
    wanted = [
        w // chiplets + w % chiplets * (workers // chiplets) + min(w % chiplets, workers % chiplets)
        for w in range(workers)
    ]
    assert [p.m for p in work_items(workers, 1, stream_k=1, grid=workers, chiplets=chiplets)] == wanted
    assert sorted(wanted) == list(range(workers))


@seeded
@given(st.integers(1, 30), st.sampled_from([2, 4, 8]), st.sampled_from([0, 5, 8, 16]))
def test_chiplet_mapping_undoes_the_deal_within_each_run(workers, chiplets, run):
    wanted = []
    for members in np.split(np.arange(workers), range(run or workers, workers, run or workers)):
        dealt = len(members) // chiplets * chiplets
        wanted += [*members[:dealt].reshape(chiplets, -1).T.ravel(), *members[dealt:]]
    assert [p.m for p in work_items(workers, 1, chiplets=chiplets, chiplet_group=run)] == wanted


ORDERS = st.fixed_dictionaries(
    {"mapping": st.integers(-3, 3), "serpentine": st.booleans(), "chiplets": st.sampled_from([1, 3, 8])}
)
WALKS = st.just({}) | st.fixed_dictionaries({"persistent": st.just(True), "grid": counts})
SLICES = st.fixed_dictionaries({"split_k": st.integers(2, 5), "split_contiguous": st.booleans()})
few = st.integers(1, 3)


@seeded
@given(few, few, st.integers(1, 11), few, SLICES, st.booleans(), ORDERS, WALKS)
def test_slices_cover_every_chunk_once(tiles_m, tiles_n, chunks, batch, slices, last, order, walk):
    taken = work_items(tiles_m, tiles_n, chunks, batch, **slices, split_slices_last=last, **order, **walk)
    assert_covers_once(taken, batch, tiles_m, tiles_n, chunks)
    assert sorted(p.slot for p in taken) == list(range(batch * tiles_m * tiles_n * slices["split_k"]))
    assert all(p.chunks == len(range(p.part, chunks, p.parts)) for p in taken)


@seeded
@given(few, st.integers(1, 11), st.sampled_from([(2, 1, 1), (1, 2, 2), (2, 2, 1), (1, 1, 4)]), st.just({}) | SLICES)
def test_clusters_cover_every_chunk_once(pairs, chunks, cluster, slices):
    shape = dict(zip(("cluster_m", "cluster_n", "cluster_k"), cluster, strict=True))
    assert_covers_once(work_items(2 * pairs, 2, chunks, **shape, **slices), 1, 2 * pairs, 2, chunks)


@seeded
@given(st.lists(st.sampled_from([0, 0, 1, 8, 9, 20]), min_size=1, max_size=5), few, st.just({}) | SLICES, ORDERS, WALKS)
def test_ragged_groups_cover_every_chunk_once(rows, tiles_n, slices, order, walk):
    taken = work_items(sum(rows) // TILE + 1, tiles_n, 3, ends=np.cumsum(rows).tolist(), **slices, **order, **walk)
    wanted = [(group, *rest) for group, count in enumerate(rows) for rest in np.ndindex(-(-count // TILE), tiles_n, 3)]
    assert coverage(taken) == Counter(wanted)


@pytest.mark.parametrize("mode", [1, 2, 3])
@seeded
@given(st.integers(1, 9), few, st.integers(1, 7), st.integers(1, 12), st.integers(0, 2))
def test_stream_k_deals_chunks_by_tensiles_rule(mode, per_batch, batch, chunks, grid, rounds):
    taken = work_items(per_batch, 1, chunks, batch, stream_k=mode, grid=grid, stream_k_rounds=rounds)
    tiles = per_batch * batch
    workers = min(grid, tiles * chunks)
    split = tiles if mode == 1 else min(tiles, rounds * workers + tiles % workers if tiles % workers else workers)
    first_split, first_whole = (tiles - split, 0) if mode == 3 else (0, split)
    shared = np.arange(split * chunks) + first_split * chunks
    runs = np.array_split(shared, np.arange(1, workers) * -(-len(shared) // workers) if mode == 1 else workers)
    for worker, run in enumerate(runs):
        whole = [(first_whole + t) * chunks + i for t in range(worker, tiles - split, workers) for i in range(chunks)]
        mine = [p for p in taken if p.group == worker]
        found = [(p.batch * per_batch + p.m) * chunks + p.first + i for p in mine for i in range(p.chunks)]
        assert found == ([*whole, *run] if mode == 3 else [*run, *whole])
    assert_covers_once(taken, batch, per_batch, 1, chunks)

    partial = [p for p in taken if p.parts > 1]
    assert len({p.slot for p in partial}) == len(partial)
    assert all(p.slot < 2 * workers and p.counter < workers for p in partial)
    assert len({p.counter for p in partial}) == len({(p.batch, p.m) for p in partial})
    for p in taken:
        starts = sorted(other.first for other in taken if (other.batch, other.m) == (p.batch, p.m))
        assert (p.part, p.parts) == (starts.index(p.first), len(starts))
