"""Whether this release calls a stored program exactly as the release that compiled it did.

A binary's argument layout is stored with it, but the values come from today's host code. So a build notes, for a
few sizes, a digest of all that the host tells the kernels: the launches in order, their grids, the value of every
argument in their signatures, the workspace, and the layout of a list's records. A later release works the same
sizes out again. Arguments that it has added since are in no stored signature, and change nothing.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from gemmsmith.errors import Error
from gemmsmith.ir import Signature
from gemmsmith.kernels import TensorMap, launches
from gemmsmith.kernels.arguments import RECORD_FIELD_BYTES, record_fields
from gemmsmith.kernels.auxiliary.whole_sums import as_compiled
from gemmsmith.problem import Problem
from gemmsmith.problem.records import to_record
from gemmsmith.runtime.scalars import scalar_arguments
from gemmsmith.solution import Solution, geometry
from gemmsmith.targets import Target

Signatures = Mapping[str, Signature]  # By role.

# These are part of the format: a stored digest means nothing with other values.
_SCALARS = {"alpha": 3, "beta": 5, "activation_a": 7, "activation_b": 11, "activation": 1, "seed": 13}


@dataclass(frozen=True)
class Probe:
    problem: Problem
    solution: Solution
    resident_groups: int
    digest: str = ""


def take_probes(problem: Problem, solution: Solution, target: Target, signatures: Signatures) -> tuple[Probe, ...]:
    """Probe at the problem's own size, and at multiples with more tiles than work-groups, in another order."""
    other = replace(solution, mapping=-3, split_k=5 if solution.split_k > 1 else 1)
    probes = []
    for scale, tried, resident in (((1, 1, 1), solution, 120), ((7, 11, 13), solution, 48), ((37, 29, 3), other, 16)):
        with suppress(Error):  # The solution may require its very size.
            m, n, k = (size * times for size, times in zip((problem.m, problem.n, problem.k), scale, strict=True))
            probe = Probe(problem if problem.extents else replace(problem, m=m, n=n, k=k), tried, resident)
            probes.append(replace(probe, digest=_digest(probe, target, signatures)))
    return tuple(probes)


def is_called_alike(probes: tuple[Probe, ...], target: Target, signatures: Signatures) -> bool:
    try:
        return bool(probes) and all(_digest(probe, target, signatures) == probe.digest for probe in probes)
    except (Error, KeyError):  # The solution is refused now, a launch is new, or an argument is gone.
        return False


def _digest(probe: Probe, target: Target, signatures: Signatures) -> str:
    problem, problem_type = probe.problem, probe.problem.type
    strides = {name: problem.dense_strides(name) for name in problem_type.tensors}
    g = as_compiled(geometry(problem_type, probe.solution, target), signatures.values())
    plan = launches(problem, g, strides, probe.resident_groups)
    told: list[object] = [plan.workspace_bytes, plan.counter_bytes]
    for step in plan.steps:
        values = {
            **step.arguments,
            **scalar_arguments(problem_type, dict.fromkeys(problem_type.epilogue.scalars, 17) | _SCALARS),
        }
        told += [step.role, step.groups, [_as_told(values[param.name]) for param in signatures[step.role].params]]
    if problem_type.batching == "list":
        told += [RECORD_FIELD_BYTES, record_fields(problem_type)]
    return hashlib.sha256(json.dumps(told, sort_keys=True).encode()).hexdigest()[:32]


def _as_told(value: object) -> object:
    """Return an argument's record, without the hint to L2 in a descriptor. No kernel depends on that."""
    if isinstance(value, TensorMap):
        value = replace(value, promotion_bytes=TensorMap.promotion_bytes)
    return to_record(value)
