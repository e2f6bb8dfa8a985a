"""Tensile's names for cache bits, priorities and limits. For a chip of another vendor they are only hints."""

from collections.abc import Mapping
from typing import Any

from gemmsmith.errors import Unsupported
from gemmsmith.problem import ProblemType
from gemmsmith.problem.dtypes import F64
from gemmsmith.solution.amd_checks import CACHE_BITS, cached_tensors, has_nt_bit
from gemmsmith.solution.parameters import Solution
from gemmsmith.solution.tensile.tile import Settings
from gemmsmith.targets import AmdTarget, Target

Asked = Mapping[str, Any]

CACHE_NAMES = {
    **{f"NonTemporal{tensor}": f"cache_{tensor.lower()}" for tensor in "ABCD"},
    "NonTemporalE": "cache_aux",
    "NonTemporalWS": "cache_partials",
    "NonTemporalMetadata": "cache_metadata",
    "NonTemporalMXSA": "cache_scales_a",
    "NonTemporalMXSB": "cache_scales_b",
}
_UNDER_ONE_NAME = tuple(f"NonTemporal{tensor}" for tensor in (*"ABCD", "Metadata"))
_STORED = ("NonTemporalD", "NonTemporalE", "NonTemporalWS")
_SC0_AND_SC1, _ALL_BITS = 3, 7
_UNLIMITED = {"MaxVgprNumber": ("max_registers", 256), "MaxOccupancy": ("max_occupancy", 40)}  # Tensile's defaults.


def amd_settings(
    asked: Asked, target: Target | None, problem_type: ProblemType | None, *, has_matrix_instruction: bool
) -> Settings:
    if target is not None and not isinstance(target, AmdTarget):
        return
    yield from _cache_bits(asked, target, problem_type)
    if asked.get("StorePriorityOpt"):
        yield "StorePriorityOpt", "loop_priority", True
    if asked.get("AggressivePerfMode") and not has_matrix_instruction:
        yield "AggressivePerfMode", "multiply_priority", True
    if _is_held_to_two_groups(asked, problem_type) and asked.get("MaxOccupancy", 40) >= 40:
        yield "AggressivePerfMode", "max_occupancy", 2
    for name, (field, default) in _UNLIMITED.items():
        if 0 < asked.get(name, 0) < default:
            yield name, field, asked[name]
    if asked.get("MaxVgprNumber") == 0:
        raise Unsupported("MaxVgprNumber=0 leaves a kernel no registers; drop it")
    version = str(asked.get("CodeObjectVersion")).removeprefix("V")
    if version in ("4", "5", "6") and not (isinstance(target, AmdTarget) and target.dialect.code_object_version == 6):
        yield "CodeObjectVersion", "code_object_version", int(version)


def _is_held_to_two_groups(asked: Asked, problem_type: ProblemType | None) -> bool:
    """Say whether this is the one kernel to which AggressivePerfMode=2 gives half of the LDS."""
    is_double = problem_type is not None and problem_type.factor_types[0] is F64
    shape = asked.get("ThreadTile"), asked.get("WorkGroup")
    return asked.get("AggressivePerfMode") == 2 and is_double and shape == ((4, 4), (16, 16, 1))


def _stores_partials(asked: Asked) -> bool:
    if asked.get("StreamK", asked.get("stream_k")):
        return not (asked.get("StreamKForceDPOnly") or asked.get("StreamKAtomic", asked.get("stream_k_atomic")))
    algorithm = asked.get("GlobalSplitUAlgorithm", asked.get("split_algorithm"))
    return bool(asked.get("GlobalSplitU", asked.get("split_k", 1)) > 1 and algorithm != "SingleBuffer")


def _cache_bits(asked: Asked, target: AmdTarget | None, problem_type: ProblemType | None) -> Settings:
    """As in Tensile, a bit that the chip lacks is dropped, and so are those of a tensor that is not there."""
    if problem_type:
        is_there = cached_tensors(problem_type)
    else:  # Only its own name says that there is such a tensor.
        is_there = {CACHE_NAMES[name]: name in asked for name in ("NonTemporalE", "NonTemporalMetadata")}
    is_there["cache_partials"] = _stores_partials(asked)
    for own, field in CACHE_NAMES.items():
        name = "NonTemporal" if own in _UNDER_ONE_NAME and asked.get("NonTemporal", -1) >= 0 else own
        bits = asked.get(name, 0) & (_ALL_BITS if target is None or has_nt_bit(target) else _SC0_AND_SC1)
        if own in _STORED and asked.get("ForceStoreSC1") == 1:
            name, bits = "ForceStoreSC1", bits | _SC0_AND_SC1
        if bits and is_there.get(field, True):
            yield name, field, CACHE_BITS[bits - 1]


def amd_names(solution: Solution) -> dict[str, Any]:
    """Return those of Tensile's names that `amd_settings` reads back as this solution's fields."""
    policies = {name: getattr(solution, field) for name, field in CACHE_NAMES.items()}
    names: dict[str, Any] = {name: CACHE_BITS.index(bits) + 1 for name, bits in policies.items() if bits in CACHE_BITS}
    names |= {name: getattr(solution, field) for name, (field, _) in _UNLIMITED.items()}
    names |= {"StorePriorityOpt": solution.loop_priority, "AggressivePerfMode": int(solution.multiply_priority)}
    names["CodeObjectVersion"] = solution.code_object_version and f"V{solution.code_object_version}"
    return {name: value for name, value in names.items() if value}
