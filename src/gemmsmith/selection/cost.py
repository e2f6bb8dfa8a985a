"""A solution's running time: its main loop's model, and the kernels that pack its operands."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from gemmsmith.problem import Problem
from gemmsmith.selection.contractions.cost import contraction_microseconds, reordering_microseconds
from gemmsmith.selection.cooperative.cost import LAUNCH_MICROSECONDS
from gemmsmith.selection.decoding.cost import DECODING_MICROSECONDS, packed_bytes
from gemmsmith.selection.loops import LOOPS, by_loop
from gemmsmith.selection.memory_cost import tensor_bytes
from gemmsmith.solution import Geometry, geometry
from gemmsmith.targets import Chip

PACK_BANDWIDTH_SHARE = 0.7


def resident_groups(g: Geometry, chip: Chip) -> int:
    return LOOPS[g.loop].resident_groups(g, chip)


def estimate_microseconds(problem: Problem, g: Geometry, chip: Chip) -> float:
    return estimates(problem, [g], chip)[0]


def estimates(problem: Problem, geometries: Sequence[Geometry], chip: Chip) -> list[float]:
    """Each loop prices all of its kernels at once."""
    if not problem.type.promotes_sums and any(g.scheme for g in geometries):
        return [_with_pieces(problem, g, chip) for g in geometries]
    if any(g.reordering for g in geometries):
        return [_with_reordering(problem, g, chip) for g in geometries]
    times = {loop: iter(LOOPS[loop].estimates(problem, own, chip)) for loop, own in by_loop(geometries).items()}
    rate = PACK_BANDWIDTH_SHARE * chip.memory_gb_per_s * 1e3

    @functools.cache
    def packing(side: str, is_decoded: bool) -> float:
        launch = DECODING_MICROSECONDS if is_decoded else LAUNCH_MICROSECONDS / 2
        return launch + packed_bytes(problem, side, is_decoded) / rate

    def multiplying(g: Geometry) -> float:
        time = next(times[g.loop])
        return contraction_microseconds(problem, g, time, chip) if problem.type.contraction else time

    return [
        multiplying(g) + sum(packing(side, g.decodes_once(side)) for side in "ab" if g.solution.of("pack", side))
        for g in geometries
    ]


def _with_pieces(problem: Problem, g: Geometry, chip: Chip) -> float:
    """Each operand is read, and its pieces are written."""
    if (pieces := g.multiplied(problem)) is problem:
        return estimate_microseconds(problem, g, chip)
    moved = sum(tensor_bytes(each, side) for each in (problem, pieces) for side in "ab")
    cutting = LAUNCH_MICROSECONDS + moved / (PACK_BANDWIDTH_SHARE * chip.memory_gb_per_s * 1e3)
    return estimate_microseconds(pieces, g, chip) + cutting


def _with_reordering(problem: Problem, g: Geometry, chip: Chip) -> float:
    if not g.reordering:
        return estimate_microseconds(problem, g, chip)
    on_copies = geometry(g.problem_type, replace(g.solution, reorder=""), g.target)
    copying = reordering_microseconds(problem, g.reordering, chip)
    return copying + estimate_microseconds(g.multiplied(problem), on_copies, chip)
