"""The host's side of the kernels: which to launch, on how many work-groups, with what arguments."""

from collections.abc import Mapping

from gemmsmith.kernels.description import COUNTERS, Call, Launches, tensor_arguments
from gemmsmith.kernels.fallback import joined
from gemmsmith.kernels.operands.indices import checked_strides, index_arguments
from gemmsmith.kernels.program import roles
from gemmsmith.kernels.references import Argument, Ref
from gemmsmith.problem import Problem, Strides
from gemmsmith.problem.indexed import IndexStrides
from gemmsmith.solution import Geometry
from gemmsmith.solution.checks import fallback_of
from gemmsmith.solution.requirements import check_problem
from gemmsmith.solution.schedule import COUNTER_BYTES, schedule


def launches(
    problem: Problem, g: Geometry, strides: Mapping[str, Strides], resident_groups: int, tiles: int | None = None
) -> Launches:
    """For a list of problems, `problem` has the largest of each size, and `tiles` their total."""
    check_problem(g.solution, problem, strides)
    if (problem := g.multiplied(asked := problem)) is not asked:
        check_problem(g.solution, problem)
    asked_strides = strides
    if g.reordering:
        strides = g.reordering.strides(
            asked, {name: checked_strides(asked, name, strides[name]) for name in asked.type.tensors}
        )
    plan = schedule(problem, g, resident_groups, tiles)
    placed = {name: (_first_element(name, strides[name]), strides[name]) for name in g.asked_type.tensors}
    arguments: dict[str, Argument] = {name: Ref(name) for name in ("offsets", "rows", "records", COUNTERS)}
    arguments |= plan.arguments(problem, g.solution)
    for name, place in placed.items():
        arguments |= tensor_arguments(name, *place)
    if problem.type.contraction:
        arguments |= index_arguments(problem, strides)
    call = Call(problem, strides, plan, arguments, placed, asked, {**arguments, **asked.sizes}, asked_strides)
    kernels = roles(g).values()
    for kernel in kernels:
        kernel.reserve(call)
    steps = tuple(step for kernel in kernels for step in kernel.launches(call) if step.groups)
    own = Launches(steps, call.workspace_bytes, plan.counters * COUNTER_BYTES)
    fallback = fallback_of(g)
    return joined(own, launches(problem, fallback, strides, resident_groups)) if fallback else own


def _first_element(name: str, strides: Strides) -> Ref:
    return Ref(name, strides.start if isinstance(strides, IndexStrides) else 0)
