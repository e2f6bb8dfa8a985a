"""From a problem to launches that are ready to queue: select, compile, load and bind."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gemmsmith import settings
from gemmsmith.arithmetic import ceil_div
from gemmsmith.errors import Unsupported
from gemmsmith.kernels import MAIN, Launch, Launches, build_kernel, launches, roles
from gemmsmith.kernels.auxiliary.whole_sums import as_compiled
from gemmsmith.problem import Problem, Strides
from gemmsmith.runtime.cache import cached_source, kernel_key
from gemmsmith.runtime.device import Addresses, Device, Executable, KernelSource, Scalars
from gemmsmith.runtime.tuned import Tuned
from gemmsmith.solution import Geometry, Solution, geometry
from gemmsmith.solution.requirements import check_call, restricts_calls

MAX_ATTEMPTS = 8  # Only the assembler knows for certain whether a kernel's registers fit.

Members = Sequence[tuple[int, int]]  # M and N of each product in a list.

_tuned: Tuned | None = None


def active_libraries() -> Tuned:
    global _tuned
    _tuned = _tuned or Tuned(settings.library_paths())
    return _tuned


def activate_libraries(tuned: Tuned) -> None:
    global _tuned
    _tuned = tuned


@dataclass(frozen=True)
class Prepared:
    problem: Problem
    geometry: Geometry
    device: Device
    kernels: dict[str, KernelSource]
    launches: Launches
    run: Executable

    @property
    def solution(self) -> Solution:
        return self.geometry.solution

    @property
    def workspace_bytes(self) -> int:
        return self.launches.workspace_bytes + self.launches.counter_bytes

    def rebound(self, steps: tuple[Launch, ...]) -> Executable:
        """Bind only some of its launches."""
        if steps == self.launches.steps:
            return self.run
        return self.device.bind(self.kernels, replace(self.launches, steps=steps))


def kernel_sources(g: Geometry) -> dict[str, KernelSource]:
    shared = geometry(g.asked_type, g.solution.compiled_part(), g.target)

    def source(role: str) -> KernelSource:
        return cached_source(kernel_key(shared, role), g.target, functools.partial(build_kernel, shared, role))

    return active_libraries().sources(shared) or {role: source(role) for role in roles(shared)}


def prepare(
    problem: Problem,
    device: Device,
    strides: Mapping[str, Strides] | None = None,
    fixed: Mapping[str, Any] | None = None,
    members: Members | None = None,
) -> Prepared:
    """Prepare the launches, with the best solution that has the `fixed` fields.

    Tensors are dense unless `strides` says otherwise.
    """
    solutions = (choice.solution for choice in active_libraries().choices(problem, device, fixed))
    return prepare_first(problem, device, solutions, strides, members)


def prepare_first(
    problem: Problem,
    device: Device,
    solutions: Iterable[Solution],
    strides: Mapping[str, Strides] | None = None,
    members: Members | None = None,
) -> Prepared:
    refusals: list[Unsupported] = []
    for solution in solutions:
        try:
            return prepare_solution(problem, device, solution, strides, members)
        except Unsupported as refusal:
            if problem.type.batch_invariant and isinstance(refusal, _OverWorkspace):
                raise  # That depends on M, and the next solution would sum in another order.
            refusals.append(refusal)
        if sum(not isinstance(refusal, _OverWorkspace) for refusal in refusals) == MAX_ATTEMPTS:
            break
    raise refusals[0]


class _OverWorkspace(Unsupported):
    pass


def prepare_solution(
    problem: Problem,
    device: Device,
    solution: Solution,
    strides: Mapping[str, Strides] | None = None,
    members: Members | None = None,
) -> Prepared:
    g = geometry(problem.type, solution, device.target)
    strides = strides or {name: problem.dense_strides(name) for name in problem.type.tensors}
    rows, columns = solution.tile_m * solution.cluster_m, solution.tile_n * solution.cluster_n
    tiles = None if members is None else sum(ceil_div(m, rows) * ceil_div(n, columns) for m, n in members)
    _check_workspace(launches(problem, g, strides, 1, tiles), g)  # Before any time goes into compiling.
    kernels = kernel_sources(g)
    if (sums := kernels.get("bias_gradient")) and device.name != "interpreter":  # That runs no stored kernel.
        g = as_compiled(g, [sums.compile().signature])
    steps = launches(problem, g, strides, device.resident_groups(kernels[MAIN]), tiles)
    _check_workspace(steps, g)
    return Prepared(problem, g, device, kernels, steps, _guarded(device.bind(kernels, steps), solution, strides))


def _guarded(run: Executable, solution: Solution, strides: Mapping[str, Strides]) -> Executable:
    """A kernel may rely on the alpha, beta or C that its solution requires."""

    def checked(addresses: Addresses, scalars: Scalars, stream: int) -> None:
        check_call(solution, addresses, strides, scalars)
        run(addresses, scalars, stream)

    return checked if restricts_calls(solution) else run


def _check_workspace(steps: Launches, g: Geometry) -> None:
    needed = steps.workspace_bytes + steps.counter_bytes
    limit = settings.workspace_limit_bytes()
    if needed > limit:
        mebibytes = ceil_div(needed, settings.MIB)
        raise _OverWorkspace(
            f"this call needs {mebibytes} MiB of workspace, over the limit of {limit // settings.MIB}; "
            f"set GEMMSMITH_WORKSPACE_MIB={mebibytes}, or {_way_to_less_workspace(g)}"
        )


def _way_to_less_workspace(g: Geometry) -> str:
    if g.scheme:
        return f"split the product into several calls, since it is the {g.scheme.dtype} pieces of A and B that take it"
    if g.solution.split_k > 1 or g.solution.stream_k:
        return "use a solution that does not split K"
    if g.solution.pack_a or g.solution.pack_b:
        return "use a solution that packs neither operand"
    if g.reordering:
        return "use a solution that reorders neither operand"
    return "split the product into several calls"
