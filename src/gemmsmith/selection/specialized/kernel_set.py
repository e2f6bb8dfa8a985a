"""The few warp-specialised kernels that serve every M of one weight matrix.

A program's M varies from call to call, and each new kernel costs it a compile. So for an N and a K, every
candidate is priced at every M up to 4096, and kernels are taken greedily, by how much they lower the mean loss,
until `MOST_KERNELS` are spent. By the model that costs about 1%. Each further range of M, 16 times as long, has
its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from gemmsmith.problem import Problem
from gemmsmith.problem.dtypes import Array
from gemmsmith.problem.problem import MAX_SIZE
from gemmsmith.selection.divisions import Division, deepest_split, is_worth_streaming
from gemmsmith.selection.memory_cost import dram_microseconds
from gemmsmith.selection.specialized import cost
from gemmsmith.selection.specialized.cost import specialized_tables
from gemmsmith.selection.specialized.demands import Sizes, Traits, with_rows
from gemmsmith.selection.specialized.heights import SKINNY_ROWS, heights
from gemmsmith.solution import Solution, SpecializedGeometry
from gemmsmith.targets import Chip

RESERVE_REGISTERS = (64, 96, 160)  # What each further reserve must leave a thread.
MOST_KERNELS = 15  # A single row may be a problem type of its own, which makes 16.
FIRST_RANGE = 4096
STREAM_K_GAIN = 0.06
POWER_OF_TWO_WEIGHT = 0.5  # Sizes count by their logarithm, 0.69 for each doubling; these are commoner than the rest.
DREAD = 10  # A loss of a tenth at one size counts double.
# A model's time goes into decoding, with a few rows, and into long prompts and training. Those sizes count more.
FEW_ROWS, MANY_ROWS, BUSY_WEIGHT = 16, 128, 3
_KERNELS: dict[Division, int] = {"": 1, "split_k": 2, "stream_k": 1}  # A split has a finishing kernel.
_FIRST_ROWS = (8, 16, 32, 48, 64, *range(96, 512, 32), *range(512, FIRST_RANGE + 1, 64))
_FURTHER_ROWS = (*range(4224, 8192, 128), *range(8192, 16384, 512), *range(16384, 16 * FIRST_RANGE + 1, 2048))


def stand_in(problem: Problem) -> Problem:
    """Return one problem for all that share a kernel set. A weight gradient's K varies too, so K is rounded."""
    end = FIRST_RANGE
    while end < problem.m and end * 16 <= MAX_SIZE:
        end *= 16
    step = max(64, (1 << problem.k.bit_length()) >> 4)
    straddle = max(8, problem.type.k_multiple) * bool(problem.k % 64)  # Line-straddling rows stay so.
    return replace(problem, m=end, k=problem.k // step * step + straddle)


def kernel_set(
    problem: Problem, candidates: Sequence[SpecializedGeometry], chip: Chip, workspace_bytes: int
) -> set[tuple[Solution, Division]]:
    """Pick candidates, and how each divides K, for all M in the range that ends at this problem's."""
    end = problem.m
    rows = np.array(_FIRST_ROWS if end == FIRST_RANGE else np.array(_FURTHER_ROWS) * (end // (16 * FIRST_RANGE)), float)
    weights = np.diff(np.log(rows), prepend=np.log(2 if end == FIRST_RANGE else end // 16))
    weights += POWER_OF_TWO_WEIGHT * (np.log2(rows) % 1 == 0)
    weights *= np.where((rows <= FEW_ROWS) | (rows > MANY_ROWS), BUSY_WEIGHT, 1)
    tables = _prices(problem, rows, candidates, chip, workspace_bytes)
    times = np.concatenate(list(tables.values()))
    losses = np.log(times / times.min(axis=0))
    prices = losses * (1 + DREAD * losses)
    entries = [(g.solution, division) for division in tables for g in candidates]
    kernels = np.array([_KERNELS[division] for _, division in entries])
    first = int((prices[: len(candidates)] @ weights).argmin())

    def filled(picks: list[int]) -> list[int]:
        left = MOST_KERNELS - kernels[picks].sum()
        gains = np.maximum(prices[picks].min(axis=0) - prices, 0) @ weights / kernels * (kernels <= left)
        return filled([*picks, int(gains.argmax())]) if gains.max() > 0 else picks

    # An early pick is a compromise for many sizes, which later picks serve better. So each is then made again.
    chosen = filled([first])
    for pick in list(chosen):
        again = filled([each for each in chosen if each != pick] or chosen)
        if any(entries[each][1] == "" for each in again):  # One must need no workspace, to serve under any limit.
            chosen = min(chosen, again, key=lambda picks: prices[picks].min(axis=0) @ weights)
    return {entries[pick] for pick in chosen}


def reserves(ranked: Sequence[SpecializedGeometry]) -> Iterator[SpecializedGeometry]:
    """Yield kernels for when ptxas refuses the best. A set may hold only large tiles, which all spill alike."""
    for spare in RESERVE_REGISTERS:
        yield from islice((g for g in ranked if g.spare_registers >= spare), 1)


def _prices(
    problem: Problem, rows: Array, candidates: Sequence[SpecializedGeometry], chip: Chip, workspace_bytes: int
) -> dict[Division, Array]:
    """Return each division's times as [kernel, M]. They are infinite where it does not suit."""
    t, s = specialized_tables(problem, candidates, chip)
    t, s = Traits._make(column[:, None] for column in t), Sizes._make(column[:, None] for column in s)
    none, some = (dram_microseconds(replace(problem, m=m), chip) for m in (0, FIRST_RANGE))
    s = s._replace(m=rows, dram_microseconds=none + (some - none) * rows / FIRST_RANGE)
    tiles = np.ceil(rows / (t.tile_m * t.cluster_m)) * np.ceil(s.n / (t.tile_n * t.cluster_n)) * s.batch
    counts = tiles, np.ceil(s.k / t.tile_k), s.units * t.occupancy // (t.cluster_m * t.cluster_n * t.cluster_k)
    varies = t.varies > 0
    tables: dict[Division, Array] = {"": np.where(varies, np.inf, cost.microseconds(t, s, chip))}
    for each in heights(rows, t.tile_m, t.cluster_m, np.ceil(s.n / t.tile_n) * s.batch, counts[2]):
        tables[""] = np.minimum(tables[""], _where(varies & (rows > SKINNY_ROWS), with_rows(t, each), s, chip))
    if workspace_bytes:
        has_room = (2 * s.units * t.occupancy * t.tile_m * t.tile_n * 4 <= workspace_bytes) & ~varies
        slices = deepest_split(*counts)
        suits = has_room & (slices > 1) & (t.hides_stores == 0)
        tables["split_k"] = _where(suits, _when_split(t, s), s._replace(split_k=slices), chip)
        suits = has_room & is_worth_streaming(*counts, STREAM_K_GAIN) & (t.cluster_k == 1) & (s.is_ragged == 0)
        streamed = t._replace(meets=np.ones(1), is_stream_k=np.ones(1), shares_requests=np.zeros(1))
        tables["stream_k"] = _where(suits, streamed, s._replace(whole_rounds_split=np.zeros(1)), chip)
    return tables


def _when_split(t: Traits, s: Sizes) -> Traits:
    """Return the traits as `divisions.split` leaves them. That would need a geometry for each, which is too slow."""
    is_bulk = 1 - t.remaps - t.stores_directly
    return t._replace(
        **{name: np.maximum(getattr(t, name), is_bulk) for name in ("remaps", "evicts_a", "evicts_b")},
        has_finishing=np.ones(1),
        held_share=np.zeros(1),
        shares_requests=t.shares_requests * (1 - s.is_ragged),  # Groups cannot be launched slice by slice.
    )


def _where(suits: Array, t: Traits, s: Sizes, chip: Chip) -> Array:
    prices = np.full(suits.shape, np.inf)
    picked = ([np.broadcast_to(column, suits.shape)[suits] for column in table] for table in (t, s))
    prices[suits] = cost.microseconds(Traits._make(next(picked)), Sizes._make(next(picked)), chip)
    return prices
