"""The solutions that can serve a problem, fastest first by the cost model."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from gemmsmith import settings
from gemmsmith.errors import Unsupported
from gemmsmith.problem import Problem, ProblemType
from gemmsmith.selection.cooperative_menu import cooperative_menu
from gemmsmith.selection.cost import estimate_microseconds, resident_groups
from gemmsmith.selection.menu import Family, Fields
from gemmsmith.selection.mover_menu import mover_menu
from gemmsmith.selection.ring_menu import ring_menu
from gemmsmith.selection.tile_order import best_mapping
from gemmsmith.solution import CooperativeGeometry, Geometry, Solution, geometry
from gemmsmith.solution.schedule import schedule, slot_bytes
from gemmsmith.targets import Chip, Target

INVARIANT_ROWS = 256  # A batch-invariant product is always given the solution for this M.
_SPLIT_FIELDS = ("split_k", "stream_k", "cluster_k")


def ranked(
    problem: Problem,
    target: Target,
    chip: Chip | None = None,
    fixed: Mapping[str, Any] | None = None,
    broad: bool = False,
) -> list[Solution]:
    """`fixed` fields are kept as they are. `broad` offers the further candidates that only tuning can judge."""
    chip, fixed, limit = chip or target.chip, fixed or {}, settings.workspace_limit_bytes()
    if problem.type.batch_invariant:
        problem = replace(problem, m=INVARIANT_ROWS, batch=min(problem.batch, 1))
    costs: dict[Solution, float] = {}
    for base in _buildable(problem.type, target, tuple(sorted(fixed.items())), broad):
        for changes in _divisions(problem, base, chip, fixed, broad):
            try:
                g = geometry(problem.type, replace(base.solution, **{**changes, **fixed}), target) if changes else base
                plan = schedule(problem, g, resident := resident_groups(g, chip))
            except Unsupported:
                continue
            if plan.slots * slot_bytes(g) <= limit or not changes:
                order: Fields = (
                    {} if "mapping" in fixed else {"mapping": best_mapping(problem, g, plan, resident, chip)}
                )
                costs[replace(g.solution, **order)] = estimate_microseconds(problem, g, chip)
    if not costs:
        raise Unsupported("the problem has more tiles than one launch can count; split it into several calls")
    return sorted(costs, key=costs.__getitem__)


@functools.lru_cache(maxsize=256)
def _buildable(kind: ProblemType, target: Target, items: tuple[tuple[str, Any], ...], broad: bool) -> list[Geometry]:
    """One geometry for each family of the menus. If there is none, the commonest refusal is raised."""
    fixed, found, refusals = dict(items), dict[Solution, Geometry](), Counter[str]()
    menus = {"copy_engine": mover_menu if target.copy_engine == "tdm" else ring_menu, "cooperative": cooperative_menu}
    loops = (
        [fixed["loop"]] if "loop" in fixed else [loop for loop in menus if target.copy_engine or loop == "cooperative"]
    )

    def families() -> Iterator[Family]:
        for loop in loops:  # Where the copy engine can read the operands as they are, the other loop never wins.
            if all(solution.pack_a or solution.pack_b for solution in found):
                yield from menus[loop](kind, target, fixed, broad)

    for family in families():
        tight: Geometry | None = None
        for rank, fields in enumerate(family):
            try:
                g = geometry(kind, Solution(**{**fields, **fixed}), target)
            except Unsupported as refusal:
                refusals[str(refusal)] += rank == 0
                continue
            if _is_comfortable(g):
                found[g.solution] = g
                break
            tight = tight or g
        else:
            found.update({tight.solution: tight} if tight and fixed else {})
    if not found:
        raise Unsupported(max(refusals, key=lambda text: (_relevance(text, fixed), refusals[text])))
    return list(found.values())


def _relevance(refusal: str, fixed: Mapping[str, Any]) -> int:
    """A refusal should be about what the caller asked for, not about a loop or a packing step that a menu tried."""
    if "has no meaning" in refusal:
        return 2 if "loop" in fixed else -1
    if "pack_" in refusal and not any(name.startswith(("pack", "loop")) for name in fixed):
        return 0
    return 1 + any(name in refusal for name in fixed)


def _is_comfortable(g: Geometry) -> bool:
    """Whether its registers are sure to fit. A tighter one is tried only if the caller asked for it."""
    if not isinstance(g, CooperativeGeometry):  # The epilogue holds two boxes of each matrix that it reads.
        matrices = sum(len(tensor.axes) == 2 for tensor in g.kind.epilogue.inputs.values())
        return g.accumulator_words + 32 + 8 * bool(g.kind.epilogue.inputs) + 24 * matrices <= 240
    words = g.loop_words + (0 if g.uses_accumulator_registers else g.accumulator_words)
    return words <= min(g.target.registers, g.target.registers_per_unit // g.threads) - 16


def _divisions(problem: Problem, g: Geometry, chip: Chip, fixed: Mapping[str, Any], broad: bool) -> Iterator[Fields]:
    """Ways of dividing K that suit this size."""
    yield {}
    if any(name in fixed for name in _SPLIT_FIELDS) or problem.type.batch_invariant:
        return  # For a batch-invariant product, a split chosen at one M could outgrow the workspace at another.
    resident = resident_groups(g, chip)
    try:
        plan = schedule(problem, g, resident)
    except Unsupported:
        return
    workers = max(1, resident // g.solution.cluster)
    most = min(workers // max(plan.tiles, 1), plan.chunks // 4, 64)
    if most > 1 and not g.solution.ping_pong:
        for split in {most, max(2, most // 2)}:
            # With every tile in flight at once the operands are read once, and L2 is better spent on the partial sums.
            streamed = {"store": "remap", "evict_first": "ab"} if g.solution.store == "bulk" else {}
            yield {"split_k": split, **streamed}
    idle = -plan.tiles % workers  # In the last round. Split tiles share no reads, so a small gap is not worth closing.
    worthwhile = 0 if broad else 0.02 if isinstance(g, CooperativeGeometry) else 0.06
    if idle > worthwhile * plan.tiles and plan.chunks >= 8 and g.solution.cluster_k == 1:
        yield {"stream_k": 3, "stream_k_rounds": 0}
