"""Running a built kernel as its file describes, and comparing it with the reference.

The file's own data may prove little: with alpha = 0 nothing is multiplied. So one run always has random
operands and scalars that are not zero.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gemmsmith.errors import DeviceError, Unsupported
from gemmsmith.formats.tensile.conditions import Conditions
from gemmsmith.formats.tensile.size import Size
from gemmsmith.kernels.arguments import record_fields
from gemmsmith.problem import Problem, ProblemType
from gemmsmith.runtime import Device, Prepared
from gemmsmith.runtime.host import HostCall, merged_across_batches, mistakes
from gemmsmith.runtime.prepared import prepare_solution
from gemmsmith.runtime.scalars import scalar_arguments
from gemmsmith.solution.requirements import required_scalars, requirements
from gemmsmith.tuning.build.data import fill, sample_as_stated
from gemmsmith.tuning.build.plan import Job
from gemmsmith.tuning.build.report import Verdict
from gemmsmith.tuning.build.sizes import admitted, for_emulator
from gemmsmith.tuning.build.variants import Variant, other_variants

_TELLING = Conditions(alpha=2, beta=-1, activation_arguments=(0.5, 2))


def check_job(job: Job, device: Device, turn: int) -> Verdict:
    """`turn` varies which sizes are taken, where not all are."""
    sizes = asked = admitted(job.sizes, job.problem_type, job.solution)
    if device.is_emulated:
        sizes = for_emulator(asked, job.problem_type, job.solution, turn)
    verdict = Verdict(is_reduced=set(sizes) != set(asked))
    runs = [(*run, Variant()) for run in _runs(job, sizes)]
    runs += [(runs[-1][0], _TELLING, runs[-1][2], variant) for variant in other_variants(job.problem_type)]
    for members, conditions, activation, variant in runs:
        try:
            wrong = _run(job, device, members, conditions, activation, variant)
        except Unsupported as refusal:
            verdict.skipped = str(refusal)
            continue
        except DeviceError as fault:
            if not device.is_emulated:
                raise  # The context is spoilt, so the process has to go.
            wrong = [str(fault)]
        verdict.runs += 1
        if wrong:
            size = members[0]
            verdict.mistakes = [
                f"at {size.m} x {size.n} x {size.k}, batch {size.batch}{variant}: {line}" for line in wrong
            ]
            break
    return verdict


def _runs(job: Job, sizes: Sequence[Size]) -> Iterator[tuple[Sequence[Size], Conditions, int]]:
    """Yield every size and every activation at least once. The sizes of a grouped product are one group."""
    names = [activation.name for activation in job.problem_type.epilogue.activations]
    activations = [names.index(name) for name in job.activations if name in names] or list(range(len(names))) or [0]
    groups = [sizes] if job.problem_type.batching == "list" else [[size] for size in sizes]
    by_work = sorted(groups, key=lambda group: group[0].m * group[0].n * group[0].k)
    own = job.conditions
    for run in range(max(len(groups), len(activations))):
        yield groups[run] if run < len(groups) else by_work[0], own, activations[run % len(activations)]
    if own.constants.keys() & {"a", "b"} or not all(0 < abs(n) < np.inf for n in (own.alpha, own.beta)):
        yield by_work[-1], replace(_TELLING, c_is_d=own.c_is_d), activations[-1]


def _run(
    job: Job, device: Device, members: Sequence[Size], conditions: Conditions, activation: int, variant: Variant
) -> list[str]:
    scalars = scalars_for(job, conditions) | {"activation": activation}
    if job.problem_type.batching == "list":
        return _run_list(job, device, members, conditions, scalars)
    call = _call(job, variant.settled(job.problem_type), members[0], conditions, scalars)
    prepared = variant.prepare(job.problem_type, call, device, job.solution)
    _check_workspace(prepared, job.conditions)
    expected = call.expected()
    call.run(prepared)
    return mistakes(expected)


def scalars_for(job: Job, conditions: Conditions) -> dict[str, complex]:
    numbers = (conditions.alpha, conditions.beta, *conditions.activation_arguments)
    scalars = dict(zip(("alpha", "beta", "activation_a", "activation_b"), numbers, strict=True))
    if job.problem_type.compute_type.kind == "int":
        scalars = {name: round(value) if np.isfinite(value) else 1 for name, value in scalars.items()}
    return {**scalars, **required_scalars(job.solution)}


def _check_workspace(prepared: Prepared, conditions: Conditions) -> None:
    if conditions.workspace_bytes is not None and prepared.launches.workspace_bytes > conditions.workspace_bytes:
        raise Unsupported(f"it needs more workspace than MaxWorkspaceSize, {conditions.workspace_bytes} bytes")


def _call(
    job: Job, problem_type: ProblemType, size: Size, conditions: Conditions, scalars: Mapping[str, complex]
) -> HostCall:
    needs: dict[str, float] = {
        subject: value for subject, relation, value in requirements(job.solution) if relation == "=="
    }
    call = sample_as_stated(problem_type, size, needs, conditions.seed, scalars)
    arrays = dict(call.arrays)
    for name, value in conditions.constants.items():
        if name in arrays:
            fill(arrays[name], name, problem_type.tensors[name].dtype, value)
    if "c" in arrays and (conditions.c_is_d or needs.get("c_is_d")):
        if problem_type.contraction and call.strides["c"] != call.strides["d"]:
            raise Unsupported("C is D, but the file gives them different strides")
        arrays["d"] = arrays["c"]
    return replace(call, arrays=arrays)


def prepare_example(job: Job, device: Device, members: Sequence[Size]) -> Prepared:
    """Prepare the example for dense tensors. In a list, each matrix of a batch is a product of its own."""
    if job.problem_type.batching != "list":
        return prepare_solution(members[0].problem(job.problem_type), device, job.solution)
    shapes = [(size.m, size.n) for size in members for _ in range(size.batch)]
    m, n, k = (max(getattr(size, axis) for size in members) for axis in "mnk")
    return prepare_solution(Problem(job.problem_type, m, n, k, len(shapes)), device, job.solution, members=shapes)


def _run_list(
    job: Job, device: Device, members: Sequence[Size], conditions: Conditions, scalars: Mapping[str, complex]
) -> list[str]:
    problem_type, prepared = job.problem_type, prepare_example(job, device, members)
    _check_workspace(prepared, job.conditions)
    singles = [replace(size, batch=1) for size in members for _ in range(size.batch)]
    calls = [
        _call(
            job,
            replace(problem_type, batching="single"),
            size,
            replace(conditions, seed=conditions.seed + number),
            scalars,
        )
        for number, size in enumerate(singles)
    ]
    for call in calls:
        call.arrays.update({name: calls[0].arrays[name] for name in problem_type.epilogue.across_batches})
    expected = merged_across_batches([part for call in calls for part in call.expected()], problem_type)
    arrays = {f"{name} {at}": array for at, call in enumerate(calls) for name, array in call.arrays.items()}
    fields = record_fields(problem_type)
    written = [key for key in arrays if key.split()[0] in problem_type.outputs]
    table = np.zeros((len(calls), len(fields)), np.int64)
    with device.holding({**arrays, "records": table.copy()}, written) as held:
        places = [{name: held[f"{name} {at}"] for name in problem_type.tensors} for at in range(len(calls))]
        for row, call, place in zip(table, calls, places, strict=True):
            strides = {f"{name}.{axis}": own.along(axis) for name, own in call.strides.items() for axis in "mnk"}
            row[:] = [(call.problem.sizes | strides | place)[name] for name in fields]
        device.write(held["records"], table)
        prepared.run({**places[0], "records": held["records"]}, scalar_arguments(problem_type, calls[0].scalars), 0)
    return mistakes(expected)
