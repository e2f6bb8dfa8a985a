"""Which solutions to try: a varied shortlist from the cost model, then those that resemble the leaders."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import fields, replace
from itertools import chain, islice, zip_longest
from operator import attrgetter, ne
from typing import Any

from gemmsmith.errors import Error
from gemmsmith.problem import Problem
from gemmsmith.selection import ranked
from gemmsmith.solution import Solution, geometry
from gemmsmith.targets import Chip, Target

SHORTLIST = 64
FOLLOW_UPS = 36
# On an H100, the best tiles found for 21 skinny bf16 products were all in the model's first 41 of about 650.
FAVOURITES_PER_TURN = 3
PLAUSIBLE_SHARE = 0.3  # Of the ranking.

_VALUES = attrgetter(*(field.name for field in fields(Solution)))
_VIEWS: tuple[Callable[[Solution], Hashable], ...] = (
    lambda s: (s.loop, s.tile_m, s.tile_n),
    lambda s: (s.loop, s.cluster_m, s.cluster_n, s.cluster_k, s.ping_pong, s.stream_k, s.split_k > 1, s.occupancy),
)


def every_candidate(problem: Problem, target: Target, chip: Chip) -> list[Solution]:
    """Return every candidate: the default first, and the rest by the cost model."""
    return list(dict.fromkeys([ranked(problem, target, chip)[0], *ranked(problem, target, chip, broad=True)]))


def shortlist(pool: Sequence[Solution], count: int = SHORTLIST) -> list[Solution]:
    """Take in turn the model's next few, its best of another tile, and its best of another way to share the work.

    The model's favourites are near copies of each other, so where it is wrong they all are.
    """
    plausible = pool[: max(count, int(PLAUSIBLE_SHARE * len(pool)))]
    favourites = [plausible[start::FAVOURITES_PER_TURN] for start in range(FAVOURITES_PER_TURN)]
    return _in_turn([*favourites, *(_first_of_each(plausible, view) for view in _VIEWS)], (), count)


def follow_ups(
    problem: Problem, target: Target, pool: Sequence[Solution], leaders: Sequence[Solution], tried: Collection[Solution]
) -> list[Solution]:
    """Small changes to the best, and the candidates that differ least from each leader."""
    values = [_VALUES(solution) for solution in pool]

    def nearest(leader: Solution) -> list[Solution]:
        own = _VALUES(leader)
        return [pool[i] for i in sorted(range(len(pool)), key=lambda i: sum(map(ne, values[i], own)))]

    changes = _changes(problem, leaders[0])
    if target.vendor == "amd":
        changes = chain(_amd_changes(leaders[0]), changes)
    variations = [solution for solution in _changed(problem, target, leaders[0], changes) if solution not in tried]
    lists = [variations[::2], variations[1::2], *(nearest(leader) for leader in leaders)]
    return _in_turn([[solution for solution in each if solution not in tried] for each in lists], tried, FOLLOW_UPS)


def _first_of_each(pool: Sequence[Solution], view: Callable[[Solution], Hashable]) -> list[Solution]:
    firsts: dict[Hashable, Solution] = {}
    for solution in pool:
        firsts.setdefault(view(solution), solution)
    return list(firsts.values())


def _in_turn(lists: Sequence[Sequence[Solution]], tried: Collection[Solution], count: int) -> list[Solution]:
    mixed = dict.fromkeys(solution for solution in chain(*zip_longest(*lists)) if solution and solution not in tried)
    return list(islice(mixed, count))


def loop_variations(problem: Problem, target: Target, solution: Solution) -> list[Solution]:
    """Return the variations that change the main loop, which is all that a cycle model can judge."""
    return [other for other in _changed(problem, target, solution, _loop_changes(solution)) if other != solution]


def _changed(
    problem: Problem, target: Target, solution: Solution, ways: Iterator[dict[str, Any]]
) -> Iterator[Solution]:
    for changes in ways:
        try:
            yield geometry(problem.type, replace(solution, **changes), target).solution
        except Error:
            continue


def _changes(problem: Problem, s: Solution) -> Iterator[dict[str, Any]]:
    """Yield the changes that the candidates leave at one value, the most telling first. None makes a sum atomic."""
    has_bands = problem.m > s.tile_m * s.cluster_m and problem.n > s.tile_n * s.cluster_n  # Or there is one order.
    yield from ({"mapping": width} for width in (-8, 16, 4, -16) if has_bands)
    if s.split_k > 1:
        yield from ({"split_k": max(2, split)} for split in (s.split_k - 1, s.split_k + 1))
        other = "MultipleBuffer" if s.split_algorithm != "MultipleBuffer" else "MultipleBufferSingleKernel"
        yield {"split_algorithm": other}
    if s.stream_k:
        yield {"stream_k_rounds": 1 - min(s.stream_k_rounds, 1)}
    yield from ({"store": store, "store_in_loop": False} for store in ("bulk", "remap", "direct"))
    if s.store == "bulk":
        yield {"store_in_loop": True}
    yield from _loop_changes(s)
    yield {"persistent": not s.persistent, "store_in_loop": False, "serpentine_k": False}
    yield {"serpentine": s.serpentine != has_bands}
    yield from ({"mapping": width} for width in (8, -4, 1, 32) if has_bands)


def _amd_changes(s: Solution) -> Iterator[dict[str, Any]]:
    """Yield the opposite of each setting that selection makes by rule, since only a card can judge those."""
    yield from ({f"cache_{side}": "" if s.of("cache", side) else "streaming"} for side in "bad")
    yield from ({"stagger": 0, "stagger_mapping": 0}, {"stagger": 8}, {"stagger": 32})
    if s.stagger:
        yield {"stagger_mapping": 0 if s.stagger_mapping else 1}
    yield from ({name: not getattr(s, name)} for name in ("preload_arguments", "unroll_stages"))


def _loop_changes(s: Solution) -> Iterator[dict[str, Any]]:
    if s.loop == "copy_engine":
        yield from ({"warm_chunks": chunks} for chunks in (4, 2, 0, 8))
        yield from ({"evict_first": operands} for operands in ("", "b", "d", "a"))
        yield from ({"stages": stages} for stages in (0, 4, 6))
        # For a Tensor Data Mover. Each engine refuses the other's.
        yield from ({"prefetch_global": chunks, "stages": chunks + 1} for chunks in (1, 3, 4))
        yield from ({name: not getattr(s, name)} for name in ("engine_separate_waves", "engine_split"))
    else:
        yield from ({"tile_k": depth} for depth in (s.tile_k * 2, s.tile_k // 2))
        yield from ({"prefetch_global": chunks} for chunks in (1, 2, 3))
        yield {"direct_to_shared_a": not s.direct_to_shared_a, "direct_to_shared_b": not s.direct_to_shared_a}
        yield {"prefetch_local": 1 - min(s.prefetch_local, 1)}
        yield from ({"stages": stages} for stages in (1, 2, 3, 4))
