"""What selection knows of each main loop. The functions of a row take that loop's geometry."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gemmsmith.problem import Problem, ProblemType
from gemmsmith.selection.candidates import Candidates, Fields
from gemmsmith.selection.cooperative import amd_settings
from gemmsmith.selection.cooperative import cost as cooperative_cost
from gemmsmith.selection.cooperative.candidates import cooperative_candidates
from gemmsmith.selection.cooperative.tdm_candidates import tdm_candidates
from gemmsmith.selection.decoding.candidates import decoding_cooperatively, decoding_specialized
from gemmsmith.selection.decoding.cost import with_decoding, with_decoding_kernels
from gemmsmith.selection.divisions import Division
from gemmsmith.selection.specialized import cost as specialized_cost
from gemmsmith.selection.specialized import kernel_set, warps, wide
from gemmsmith.selection.specialized.candidates import specialized_candidates
from gemmsmith.solution import Geometry, Solution
from gemmsmith.solution.parameters import LoopName
from gemmsmith.targets import Chip, Target

KernelSet = set[tuple[Solution, Division]]


@dataclass(frozen=True, kw_only=True)
class LoopSelection:
    candidates: Callable[[ProblemType, Target, Mapping[str, Any], bool], Candidates]
    resident_groups: Callable[[Any, Chip], int]
    estimates: Callable[[Problem, Sequence[Any], Chip], list[float]]  # In microseconds.
    is_comfortable: Callable[[Any], bool]  # Whether its registers are sure to fit.
    asks_for_tight: Callable[[Mapping[str, Any]], bool]  # Whether the fixed fields call for one that may not.
    least_stream_k_gain: float  # The share of the tiles by which the last round must fall short.
    kernel_set: Callable[[Problem, Sequence[Any], Chip, int], KernelSet] | None = None  # Bounds a process's compiles.
    settings_for_size: Callable[[Problem, Any, Chip], Iterable[Fields]] = lambda problem, g, chip: ()
    reserves: Callable[[Sequence[Any]], Iterable[Geometry]] = lambda ranked: ()


_COOPERATIVE = LoopSelection(
    candidates=decoding_cooperatively(cooperative_candidates),
    resident_groups=cooperative_cost.resident_groups,
    estimates=cooperative_cost.estimates,
    is_comfortable=cooperative_cost.is_comfortable,
    asks_for_tight=bool,
    least_stream_k_gain=0.02,
    settings_for_size=amd_settings.settings_for_size,
)
LOOPS: dict[LoopName, LoopSelection] = {
    "cooperative": _COOPERATIVE,
    "tdm": replace(_COOPERATIVE, candidates=decoding_cooperatively(tdm_candidates)),
    "specialized": LoopSelection(
        candidates=decoding_specialized(specialized_candidates),
        resident_groups=specialized_cost.resident_groups,
        estimates=with_decoding(specialized_cost.estimates),
        is_comfortable=specialized_cost.is_comfortable,
        asks_for_tight=lambda fixed: any(name.startswith("tile") for name in fixed),
        least_stream_k_gain=kernel_set.STREAM_K_GAIN,
        kernel_set=with_decoding_kernels(kernel_set.kernel_set),
        reserves=kernel_set.reserves,
    ),
    "specialized warps": LoopSelection(
        candidates=warps.warp_candidates,
        resident_groups=warps.resident_groups,
        estimates=warps.estimates,
        is_comfortable=warps.is_comfortable,
        asks_for_tight=bool,
        least_stream_k_gain=kernel_set.STREAM_K_GAIN,
        reserves=kernel_set.reserves,
    ),
    "specialized wide": LoopSelection(
        candidates=wide.wide_candidates,
        resident_groups=specialized_cost.resident_groups,
        estimates=wide.estimates,
        is_comfortable=lambda g: True,  # Its checks leave a margin, and the epilogue has the factors' registers too.
        asks_for_tight=bool,
        least_stream_k_gain=_COOPERATIVE.least_stream_k_gain,
        reserves=kernel_set.reserves,
    ),
}


def by_loop(geometries: Iterable[Geometry]) -> dict[LoopName, list[Geometry]]:
    """Within each loop they keep their order."""
    groups: dict[LoopName, list[Geometry]] = {}
    for g in geometries:
        groups.setdefault(g.loop, []).append(g)
    return groups
