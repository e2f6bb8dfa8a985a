"""The solutions that can serve a problem, fastest first by the cost model."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gemmsmith import settings
from gemmsmith.errors import Unsupported
from gemmsmith.problem import Problem, ProblemType
from gemmsmith.selection.candidates import Family, Fields, either
from gemmsmith.selection.contractions.cost import least_microseconds, reordering_microseconds
from gemmsmith.selection.contractions.routes import reorderings
from gemmsmith.selection.cost import estimates, resident_groups
from gemmsmith.selection.divisions import STREAM_K, Division, deepest_split, is_worth_streaming, split
from gemmsmith.selection.loops import LOOPS, KernelSet, by_loop
from gemmsmith.selection.specialized.candidates import fixes_shape
from gemmsmith.selection.specialized.heights import SKINNY_ROWS, heights
from gemmsmith.selection.specialized.kernel_set import stand_in
from gemmsmith.selection.tile_order import best_mapping
from gemmsmith.solution import Geometry, Solution, geometry
from gemmsmith.solution.checks import loop_refusals
from gemmsmith.solution.instructions import is_wide
from gemmsmith.solution.loops import loop_asked_as, loops_of
from gemmsmith.solution.operands.pieces import piece_refusals, problem_of_pieces, scheme_for, should_emulate_tf32
from gemmsmith.solution.operands.reordering import reordering, reordering_refusals
from gemmsmith.solution.parameters import LoopName, Reordered
from gemmsmith.solution.refusals import Refusal, Refused
from gemmsmith.solution.schedule import schedule, slot_bytes
from gemmsmith.targets import Chip, Target

INVARIANT_ROWS = 256  # A batch-invariant product is always given the solution for this M.
_SPLIT_FIELDS = ("split_k", "stream_k", "cluster_k")
_PACKING = frozenset({"pack_a", "pack_b"})
_DIVISIONS: tuple[Division, ...] = ("", "split_k", "stream_k")

Items = tuple[tuple[str, Any], ...]


def ranked(
    problem: Problem,
    target: Target,
    chip: Chip | None = None,
    fixed: Mapping[str, Any] | None = None,
    broad: bool = False,
) -> list[Solution]:
    """`fixed` fields are kept as they are. `broad` offers the further candidates that only tuning can judge."""
    chip, fixed = chip or target.chip, fixed or {}
    if "emulate_tf32" not in fixed and "instruction" not in fixed and should_emulate_tf32(problem.type, target):
        return _emulated_first(problem, target, chip, fixed, broad)
    if scheme := scheme_for(problem.type, emulates := fixed.get("emulate_tf32", False)):
        for refusal in piece_refusals(problem.type, Solution(tile_m=1, tile_n=1, tile_k=1, emulate_tf32=emulates)):
            raise Refused(refusal)
        rest = {name: value for name, value in fixed.items() if name != "emulate_tf32"}
        of_pieces = ranked(problem_of_pieces(problem, scheme), target, chip, rest, broad)
        return [replace(solution, emulate_tf32=emulates) for solution in of_pieces]
    if problem.type.batch_invariant:
        problem = replace(problem, m=INVARIANT_ROWS, batch=min(problem.batch, 1))
    if problem.type.contraction or fixed.get("reorder"):
        costs = _contraction_costs(problem, target, chip, fixed, broad)
    else:
        costs = _costs(problem, target, chip, fixed, broad, keeps_to_set=not broad)
    return sorted(costs, key=costs.__getitem__)


def _contraction_costs(
    problem: Problem, target: Target, chip: Chip, fixed: Mapping[str, Any], broad: bool
) -> dict[Solution, float]:
    """Price the operands as they lie, and then each set of copies that could be faster."""
    for refusal in reordering_refusals(problem.type, fixed.get("reorder", "")):
        raise Refused(refusal)
    offered: tuple[Reordered, ...] = ("", *reorderings(problem, fixed, settings.workspace_limit_bytes()))
    rest = {name: value for name, value in fixed.items() if name != "reorder"}
    costs, refusals = dict[Solution, float](), list[Unsupported]()
    for sides in either(fixed, "reorder", offered):
        left, copying = problem, 0.0
        if sides:
            plan = reordering(problem.type, sides)
            left, copying = plan.problem(problem), reordering_microseconds(problem, plan, chip)
        if not broad and copying + least_microseconds(left, chip) >= min(costs.values(), default=math.inf):
            continue
        try:
            own = _costs(left, target, chip, rest, broad, keeps_to_set=False)
        except Unsupported as refusal:
            refusals.append(refusal)
            continue
        costs |= {replace(solution, reorder=sides): copying + cost for solution, cost in own.items()}
    if not costs:
        raise refusals[0]
    return costs


def _costs(
    problem: Problem, target: Target, chip: Chip, fixed: Mapping[str, Any], broad: bool, *, keeps_to_set: bool
) -> dict[Solution, float]:
    """Return each candidate's microseconds. With `keeps_to_set`, a loop that has a kernel set offers only that."""
    items = tuple(sorted(fixed.items()))
    found = dict[Solution, Geometry]()
    limit = settings.workspace_limit_bytes()
    candidates = _buildable(problem.type, target, items, broad)
    # For a batch-invariant product, a split chosen at one M could outgrow the workspace at another.
    may_divide = not (any(name in fixed for name in _SPLIT_FIELDS) or problem.type.batch_invariant)
    usual = _kernel_sets(stand_in(problem), target, chip, items, limit * may_divide) if keeps_to_set else {}
    for base in candidates:
        if base.solution.tile_rows and problem.m <= SKINNY_ROWS and "tile_rows" not in fixed:
            continue
        wanted = _DIVISIONS if may_divide else ("",)
        if base.loop in usual:
            wanted = tuple(division for division in wanted if (base.solution, division) in usual[base.loop])
        for changes in _divided(problem, base, chip, wanted, broad):
            try:
                g = geometry(problem.type, replace(base.solution, **{**changes, **fixed}), target) if changes else base
                plan = schedule(problem, g, resident := resident_groups(g, chip))
            except Unsupported:
                continue
            if plan.slots * slot_bytes(g) <= limit or not changes:
                mapping = fixed["mapping"] if "mapping" in fixed else best_mapping(problem, g, plan, resident, chip)
                found[replace(_with_settings(problem, g, chip, fixed), mapping=mapping)] = g
    if not found:
        raise Unsupported("the problem has more tiles than one launch can count; split it into several calls")
    return dict(zip(found, estimates(problem, list(found.values()), chip), strict=True))


def _emulated_first(
    problem: Problem, target: Target, chip: Chip, fixed: Mapping[str, Any], broad: bool
) -> list[Solution]:
    """Those in f32 are for when the pieces outgrow the workspace, or what the caller fixed does not suit them."""
    try:
        emulated = ranked(problem, target, chip, {**fixed, "emulate_tf32": True}, broad)
    except Unsupported:
        emulated = []
    try:
        return emulated + ranked(problem, target, chip, {**fixed, "emulate_tf32": False}, broad)
    except Unsupported:
        if not emulated:
            raise
        return emulated


def _with_settings(problem: Problem, g: Geometry, chip: Chip, fixed: Mapping[str, Any]) -> Solution:
    """Return the solution with its loop's settings for this size, but for those that the caller has a say in."""
    allowed = (each for each in LOOPS[g.loop].settings_for_size(problem, g, chip) if fixed.keys().isdisjoint(each))
    changes = {name: value for each in allowed for name, value in each.items()}
    return replace(g.solution, **changes) if changes else g.solution


def reserves(problem: Problem, target: Target, chip: Chip, fixed: Mapping[str, Any]) -> Iterator[Solution]:
    """Solutions with registers to spare, for when the assembler refuses the best."""
    found = [geometry(problem.type, solution, target) for solution in ranked(problem, target, chip, fixed, broad=True)]
    yield from dict.fromkeys(g.solution for loop, own in by_loop(found).items() for g in LOOPS[loop].reserves(own))


@functools.lru_cache(maxsize=1024)
def _kernel_sets(
    problem: Problem, target: Target, chip: Chip, items: Items, workspace_bytes: int
) -> dict[LoopName, KernelSet]:
    """There are none where a caller has fixed the kernel's shape, or M does not vary: there is nothing to bound."""
    if fixes_shape(dict(items)) or problem.type.batch_invariant or problem.type.ragged_axis == "k":
        return {}
    return {
        loop: choose(problem, own, chip, workspace_bytes)
        for loop, own in by_loop(_buildable(problem.type, target, items, False)).items()
        if (choose := LOOPS[loop].kernel_set)
    }


@functools.lru_cache(maxsize=256)
def _buildable(problem_type: ProblemType, target: Target, items: Items, broad: bool) -> list[Geometry]:
    """Return one geometry for each family of candidates. If there is none, the most relevant refusal is raised."""
    fixed = dict(items)
    target = target.with_lanes(fixed.get("wave_lanes", 0))
    for refusal in loop_refusals(fixed.get("loop", ""), target):  # Its candidates could not even be listed.
        raise Refused(refusal)
    found: dict[Solution, Geometry] = {}
    refusals = Counter[Refusal]()
    loops = [loop_asked_as(fixed["loop"], problem_type, target)] if "loop" in fixed else loops_of(problem_type, target)

    def families() -> Iterator[Family]:
        for loop in loops:  # Where the copy engine feeds narrow operands as they are, the other loop never wins.
            if is_wide(problem_type) or all(solution.pack_a or solution.pack_b for solution in found):
                yield from LOOPS[loop.name].candidates(problem_type, target, fixed, broad)

    @functools.cache  # What the caller fixed makes many entries the same.
    def built(fields: frozenset[tuple[str, Any]]) -> Geometry | Refusal:
        try:
            return geometry(problem_type, Solution(**dict(fields)), target)
        except Refused as error:
            return error.refusal

    for family in families():
        tight: Geometry | None = None
        for rank, fields in enumerate(family):
            if isinstance(g := built(frozenset({**fields, **fixed}.items())), Refusal):
                refusals[g] += rank == 0
                continue
            if LOOPS[g.loop].is_comfortable(g):
                found[g.solution] = g
                if tight and g.instruction.d.threads >= tight.instruction.d.threads:
                    tight = None  # Otherwise a matrix instruction that may just fit would be lost to multiply-adds.
                break
            tight = tight or g
        if tight and LOOPS[tight.loop].asks_for_tight(fixed):
            found[tight.solution] = tight
    if not found:
        raise Refused(max(refusals, key=lambda refusal: (_relevance(refusal, fixed), refusals[refusal])))
    return list(found.values())


def _relevance(refusal: Refusal, fixed: Mapping[str, Any]) -> int:
    """A refusal should be about what the caller asked for, not about a loop or a packing step that was only tried."""
    if refusal.is_of_another_loop:
        return 2 if "loop" in fixed else -1
    if _PACKING.intersection(refusal.parameters) and fixed.keys().isdisjoint({*_PACKING, "loop"}):
        return 0
    return 1 + any(name in fixed for name in refusal.parameters)


def _divided(problem: Problem, g: Geometry, chip: Chip, wanted: Sequence[Division], broad: bool) -> Iterator[Fields]:
    """Yield those of the wanted ways of dividing K that suit this size, or the heights of a tile that varies."""
    if not wanted:
        return
    resident = resident_groups(g, chip)
    try:
        plan = schedule(problem, g, resident)
    except Unsupported:  # A launch cannot count a work-group for each tile, so let each take many.
        yield {"persistent": True}
        return
    if (solution := g.solution).tile_rows:
        across, places = max(plan.tiles_n * problem.batch, 1), max(1, resident // solution.cluster)
        own = heights(max(problem.m, 1), solution.tile_m, solution.cluster_m, across, places)
        yield from ({"tile_rows": rows} for rows in sorted({*map(int, own)}) if "" in wanted)
        return
    if "" in wanted:
        yield {}
    counts = plan.tiles, plan.chunks, max(1, resident // g.solution.cluster)
    if "split_k" in wanted and (most := int(deepest_split(*counts))) > 1 and not g.solution.ping_pong:
        yield from (split(g, slices) for slices in {most, max(2, most // 2)})
    least_gain = 0 if broad else LOOPS[g.loop].least_stream_k_gain
    if "stream_k" in wanted and is_worth_streaming(*counts, least_gain) and g.solution.cluster_k == 1:
        yield STREAM_K
