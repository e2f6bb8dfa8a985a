"""The main loops. `selection.loops` and `kernels.loops` hold each one's part in those layers, under the same name."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from gemmsmith.problem import ProblemType
from gemmsmith.solution.cooperative.checks import cooperative_refusals
from gemmsmith.solution.cooperative.geometry import CooperativeGeometry
from gemmsmith.solution.cooperative.tdm.checks import tdm_refusals
from gemmsmith.solution.cooperative.tdm.geometry import TdmGeometry
from gemmsmith.solution.instructions import is_wide
from gemmsmith.solution.parameters import LoopName, Solution
from gemmsmith.solution.refusals import Refusals
from gemmsmith.solution.specialized.checks import specialized_refusals
from gemmsmith.solution.specialized.geometry import SpecializedGeometry
from gemmsmith.solution.specialized.pair_checks import pair_refusals
from gemmsmith.solution.specialized.warps import WarpGeometry, warp_refusals
from gemmsmith.solution.specialized.wide import WideGeometry, wide_refusals
from gemmsmith.targets import Target

Geometry = CooperativeGeometry | SpecializedGeometry


def _with_pairs(refusals: Callable[[Any], Refusals]) -> Callable[[Any], Refusals]:
    return lambda g: chain(refusals(g), pair_refusals(g))


@dataclass(frozen=True)
class MainLoop:
    name: LoopName
    copy_engine: str  # The one that a target must have for it.
    geometry: Callable[[ProblemType, Solution, Target], Geometry]
    refusals: Callable[[Any], Refusals]  # It takes that geometry.
    multiplies_from_shared: bool = False  # Whether it is for targets whose instructions read shared memory.
    serves: Callable[[ProblemType], bool] = lambda problem_type: True

    @property
    def asked_as(self) -> str:
        """The value of `Solution.loop` that stands for it."""
        return "copy_engine" if self.copy_engine else "cooperative"


MAIN_LOOPS = (  # The one to prefer comes first.
    MainLoop(
        "specialized",
        "tma",
        SpecializedGeometry,
        _with_pairs(specialized_refusals),
        multiplies_from_shared=True,
        serves=lambda problem_type: not is_wide(problem_type),
    ),
    MainLoop(
        "specialized wide", "tma", WideGeometry, _with_pairs(wide_refusals), multiplies_from_shared=True, serves=is_wide
    ),
    MainLoop("specialized warps", "tma", WarpGeometry, _with_pairs(warp_refusals)),
    MainLoop("tdm", "tdm", TdmGeometry, tdm_refusals),
    MainLoop("cooperative", "", CooperativeGeometry, cooperative_refusals),
)


def loops_of(problem_type: ProblemType, target: Target) -> list[MainLoop]:
    engine = target.copy_engine, target.multiplies_from_shared
    own = (loop for loop in MAIN_LOOPS if (loop.copy_engine, loop.multiplies_from_shared) in (engine, ("", False)))
    return [loop for loop in own if loop.serves(problem_type)]


def loop_asked_as(asked: str, problem_type: ProblemType, target: Target) -> MainLoop:
    """Where the target lacks it, this gives one whose checks say so."""
    return next(loop for loop in (*loops_of(problem_type, target), *MAIN_LOOPS) if loop.asked_as == asked)
