"""The two kinds of file that hipBLASLt's build takes: a custom kernel, and the logic that selects it.

TensileLite lays a kernel's `custom.config` over its solution in the logic file. So the block holds what the code
relies on, and the logic what the host passes at each launch. The tile is in the logic too, because releases disagree
about how `custom.config` may state it. Booleans and integers are kept apart, as the host's reader insists.
"""

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from gemmsmith.formats.hipblaslt.custom_kernel import CONFIG, NEWEST_VERSION
from gemmsmith.formats.tensile.architectures import SCHEDULES
from gemmsmith.formats.tensile.data_types import number_for
from gemmsmith.formats.tensile.document import Map
from gemmsmith.formats.tensile.problem_type import read_type
from gemmsmith.formats.tensile.records import type_record
from gemmsmith.problem import Problem, ProblemType
from gemmsmith.problem.dtypes import BF16, TF32
from gemmsmith.problem.records import to_record
from gemmsmith.solution import Geometry, Solution
from gemmsmith.solution.requirements import known_multiple
from gemmsmith.solution.tensile.predicates import MULTIPLES
from gemmsmith.targets import Target

_VERSION = "4.33.0"
# Only on gfx950 do device ids select anything. Every card of that family falls back on this one.
_DEVICES = {"gfx950": ["Device 75a0"]}
_METADATA = re.compile(r"^---\n(.*)^\.\.\.\n", re.M | re.S)
# Objects of different versions cannot be linked together, so hipBLASLt's build must choose.
_OBJECT_VERSION = re.compile(r"^\.amdhsa_code_object_version .*\n", re.M)


class Row(NamedTuple):
    problem: Problem
    kernel: Geometry
    solution: Solution  # With what the host passes at each launch.
    microseconds: float | None


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _dumped(document: Any) -> str:
    return yaml.dump(document, Dumper=_Dumper, default_flow_style=None, sort_keys=False, width=120)


def problem_record(problem_type: ProblemType) -> dict[str, Any]:
    """Types go by number, since only later releases have letters for the FNUZ ones."""
    record = type_record(problem_type)
    bias, choices = problem_type.epilogue.bias, problem_type.run_time
    del record["UseGateResidual"]
    return record | {
        "ActivationType": "hipblaslt_all" if record["Activation"] else "none",
        "ActivationComputeDataType": record["ComputeDataType"],
        "BiasDataTypeList": [number_for(dtype) for dtype in choices.types_of("bias", bias)] if bias and choices else [],
        "SupportUserArgs": True,  # It only concerns groups, but is part of the type under which solutions are filed.
    }


def _index_record(problem_type: ProblemType) -> dict[str, Any]:
    """A logic file must state what a config may leave to be derived. M, N, the batch and K are indices 0 to 3."""
    along_m, along_n = problem_type.a.fastest == "m", problem_type.b.fastest == "n"
    return {
        "IndexAssignmentsA": [0, 3, 2] if along_m else [3, 0, 2],
        "IndexAssignmentsB": [1, 3, 2] if along_n else [3, 1, 2],
        "IndicesFree": [0, 1],
        "IndicesBatch": [2],
        "IndicesSummation": [3],
        "NumIndicesC": 3,
        "TotalIndices": 4,
        "TLUA": along_m,
        "TLUB": along_n,
    }


def _type_name(problem_type: ProblemType) -> str:
    fields = Map(Path(), 0)
    fields.update(problem_record(problem_type))
    return read_type(fields, "lite").name


def _digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps([to_record(value) for value in values]).encode()).hexdigest()[:8]


def kernel_name(g: Geometry) -> str:
    tile = "x".join(str(g.solution.tile(axis)) for axis in "mnk")
    digest = _digest(g.problem_type, g.solution)
    return f"Custom_{_type_name(g.problem_type)}_Gemmsmith_MT{tile}_{digest}_{g.target.name}"


def _custom_config(g: Geometry) -> dict[str, Any]:
    return {
        "ProblemType": problem_record(g.problem_type),
        **{key: known_multiple(g.solution, axis) for axis, key in MULTIPLES.items()},
        "NoReject": True,
        "InternalSupportParams": {
            "KernArgsVersion": NEWEST_VERSION,
            "SupportUserGSU": True,
            "SupportCustomWGM": True,
            "SupportCustomStaggerU": g.solution.stagger > 0,
            "UseUniversalArgs": True,
        },
    }


def kernel_text(source: str, g: Geometry) -> str:
    """Give the printer's assembly TensileLite's metadata, from whose argument names later releases learn the block."""
    match = _METADATA.search(source)
    assert match
    (kernel,) = json.loads(match[1])["amdhsa.kernels"]
    for argument in kernel[".args"]:
        argument[".name"] = argument[".name"].removeprefix("arg.")
        if argument[".size"] == 8 and argument[".name"] not in ("alpha", "beta"):
            argument |= {".value_kind": "global_buffer", ".address_space": "generic"}
    metadata = {CONFIG: _custom_config(g), "amdhsa.version": [1, 1], "amdhsa.kernels": [kernel]}
    return _OBJECT_VERSION.sub("", source[: match.start(1)] + _dumped(metadata) + source[match.end(1) :])


def _tile_record(g: Geometry) -> dict[str, Any]:
    """The host takes only the tile and the threads from these. The build checks that the rest agree with them."""
    s, lanes, factor, isa = g.solution, g.target.lanes, g.problem_type.factor_types[0], g.target.name[3:]
    assert s.instruction
    m, n, k, _ = s.instruction
    each = k if g.target.name.startswith("gfx11") else m * k // lanes
    return {
        "ISA": [int(isa[:-2]), int(isa[-2]), int(isa[-1], 16)],
        "EnableMatrixInstruction": True,
        "EnableF32XdlMathOp": factor is TF32,
        "MatrixInstruction": [m, n, k, 1],
        **dict(zip((f"MatrixInst{end}" for end in ("M", "N", "K", "B", "BM", "BN")), (m, n, k, 1, 1, 1), strict=True)),
        "MIBlock": [m, n, k, 1, 1, 1],
        "MIWaveGroup": [s.workers_m, s.workers_n],
        "MIWaveTile": [s.tile_m // (m * s.workers_m), s.tile_n // (n * s.workers_n)],
        **{f"MIInputPerThread{suffix}": each for suffix in ("", "A", "B", "Metadata")},
        "MFMA_BF16_1K": factor is BF16 and (lanes, each) == (64, 4),
        "WavefrontSize": lanes,
        "WorkGroup": [m * s.workers_m, lanes * s.workers_n // m, s.local_split],
        "ThreadTile": [1, 1],
        "DepthU": s.tile_k,
        # Later releases learn these while they generate a kernel, which they do not do for a custom one.
        "CUOccupancy": -1,
        "MathClocksUnrolledLoop": 0,
        # The host would refuse sizes below these widths.
        "GlobalReadVectorWidthA": 1,
        "GlobalReadVectorWidthB": 1,
    }


def _launch_record(s: Solution, problem_type: ProblemType, compute_units: int | None) -> dict[str, Any]:
    chunk_bytes = s.tile_k * problem_type.factor_types[0].bytes
    return {
        "GlobalSplitU": s.split_k,
        "GlobalSplitUAlgorithm": "MultipleBuffer",
        "GlobalSplitUCoalesced": s.split_contiguous,
        "GlobalSplitUWorkGroupMappingRoundRobin": s.split_slices_last,
        "WorkGroupMapping": s.mapping or 1,
        "WorkGroupMappingXCC": math.gcd(s.chiplets, compute_units or 0),
        "WorkGroupMappingXCCGroup": s.chiplet_group,
        "StaggerU": s.stagger,
        "StaggerUStride": max(s.stagger_stride, chunk_bytes),
        "StaggerUMapping": s.stagger_mapping,
    }


def logic_file(target: Target, rows: Sequence[Row], compute_units: int | None) -> tuple[str, str]:
    """Give the name and text of an Equality file for rows of one problem type."""
    problem_type, indices = rows[0].kernel.problem_type, dict[str, int]()
    solutions: list[Mapping[str, Any]] = []
    table = []
    for problem, g, solution, microseconds in rows:
        record = {
            "SolutionNameMin": kernel_name(g),
            "KernelNameMin": kernel_name(g),
            "CustomKernelName": kernel_name(g),
            "KernelLanguage": "Assembly",
            **_tile_record(g),
            **_launch_record(solution, problem_type, compute_units),
            **{key: value for key, value in _custom_config(g).items() if key != "ProblemType"},
        }
        index = indices.setdefault(json.dumps(record), len(indices))
        if index == len(solutions):
            solutions.append({"SolutionIndex": index, **record})
        speed = round(problem.flops / microseconds / 1e3, 2) if microseconds else 0.0
        table.append([[problem.m, problem.n, problem.batch, problem.k], [index, speed]])
    schedule = next((code for code, chip in SCHEDULES.items() if chip == target.name), target.name)
    document = [
        {"MinimumRequiredVersion": _VERSION},
        schedule,
        {"Architecture": target.name, "CUCount": compute_units} if compute_units else target.name,
        _DEVICES.get(target.name, ["Device 0049", "Device 0050"]),
        problem_record(problem_type) | _index_record(problem_type),
        solutions,
        [2, 3, 0, 1],
        sorted(table),
        None,
        None,
        "DeviceEfficiency",
        "Equality",
    ]
    file_name = f"{schedule}_{_type_name(problem_type)}_Gemmsmith_{_digest(problem_type, compute_units)}.yaml"
    return file_name, _dumped(document)
