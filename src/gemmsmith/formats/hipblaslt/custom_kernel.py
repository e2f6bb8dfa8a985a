"""What TensileLite's host library knows of an assembly kernel, read from the kernel's own metadata.

hipBLASLt merges `custom.config` over the solution in a logic file. With no logic file, what the block leaves out is
taken from the names of the kernel and of its arguments, and then from defaults:

    Custom_Cijk_Alik_Bljk_BBS_BH_MT16x16x128    A transposed; bf16 in and out, f32 sums; a tile of 16 x 16 x 128
    ... AddressScaleAlphaVec bias biasType      UseScaleAlphaVec and UseBias
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemmsmith.errors import InvalidInput, Unsupported, unknown
from gemmsmith.formats.tensile import Logic, read_file
from gemmsmith.formats.tensile.data_types import dtype_of
from gemmsmith.formats.tensile.document import Map, shown
from gemmsmith.formats.tensile.problem_type import TensileType, read_type
from gemmsmith.solution.tensile.predicates import MULTIPLES
from gemmsmith.targets import Target

CONFIG = "custom.config"
NEWEST_VERSION = 2  # Of the argument block.
# The parameters that the host passes at each launch, with a default and the values that fit their field.
LAUNCH_PARAMETERS = {
    "GlobalSplitU": (1, range(1, 2**14)),
    "GlobalSplitUCoalesced": (0, range(2)),
    "GlobalSplitUWorkGroupMappingRoundRobin": (0, range(2)),
    "WorkGroupMapping": (8, range(-1024, 1025)),
    "WorkGroupMappingXCC": (1, range(1, 64)),
    "WorkGroupMappingXCCGroup": (-1, range(-1, 1024)),
    "StaggerU": (0, range(256)),
    "StaggerUStride": (256, range(-1, 2**16)),
    "StaggerUMapping": (0, range(5)),
}
_NEEDS_SUPPORT = {
    "GlobalSplitU": "SupportUserGSU",
    "WorkGroupMapping": "SupportCustomWGM",
    "StaggerU": "SupportCustomStaggerU",
}
_LETTERS = r"(F8B8N?|B8F8N?|F8N?|B8N?|I8|[SDHBI])"
_TYPES = rf"(?:{_LETTERS}{_LETTERS}_)?{_LETTERS}(?:{_LETTERS}{_LETTERS}_BH?|(_MX)?_?B)"
_NAME = re.compile(rf"Cijk_A(ilk|lik)_B(ljk|jlk)_{_TYPES}(?![^_])")
_TILE = re.compile(r"_MT(\d{1,4})x(\d{1,4})x(\d{1,4})")


@dataclass(frozen=True, kw_only=True)
class CustomKernel:
    name: str
    target: Target
    type: TensileType
    tile: Mapping[str, int]  # By "m", "n" and "k".
    multiples: Mapping[str, int]  # What it asserts of each size.
    states_multiples: bool  # If not, it may still need some, which only its logic file knows.
    threads: int
    version: int  # KernArgsVersion.
    is_universal: bool  # The block begins with the count of products and the launch parameters.
    supports: frozenset[str]  # Those of InternalSupportParams' flags that are set.
    reduces_itself: bool  # MultipleBufferSingleKernel: the last part of a split adds up the others.
    parameters: Mapping[str, int]  # One for each of `LAUNCH_PARAMETERS`.

    @property
    def split(self) -> int:
        return self.parameters["GlobalSplitU"]

    @property
    def stagger_shift(self) -> int:
        """The log of the chunks of K from one staggered start to the next."""
        chunk_bytes = self.tile["k"] * dtype_of(self.type.types["MacDataTypeA"], self.target).bytes
        stride = self.parameters["StaggerUStride"] if self.parameters["StaggerU"] else 0
        return math.ceil(math.log2(max(1, stride / chunk_bytes)))


def read_custom_kernel(
    path: Path,
    name: str,
    metadata: Mapping[str, Any],
    target: Target,
    asked: Mapping[str, int],
    logic: Path | None = None,
) -> CustomKernel:
    """`asked` holds launch parameters to use in place of the kernel's own."""
    config = _as_map(path, metadata[CONFIG], CONFIG)
    if logic:
        config = _as_map(path, _solution_in(logic, name) | config, CONFIG)
    support = config.section("InternalSupportParams")
    if support.get("KernArgsVersion") not in range(NEWEST_VERSION + 1):
        raise InvalidInput(f"{path}: {CONFIG} needs a KernArgsVersion from 0 to {NEWEST_VERSION}")
    described = _as_map(path, next(each for each in metadata["amdhsa.kernels"] if each.get(".name") == name), name)
    arguments = {argument.get(".name") for argument in described.listed(".args") if isinstance(argument, dict)}
    if config.get("StreamK") or "AddressFlags" in arguments:
        raise Unsupported(f"{name} is a Stream-K kernel, whose arguments change with each release of hipBLASLt")
    algorithm = config.get("GlobalSplitUAlgorithm", "MultipleBufferSingleKernel" if "dstD" in arguments else None)
    reduces_itself = algorithm == "MultipleBufferSingleKernel"
    if reduces_itself:  # Some of these kernels have no path for a whole product.
        config.setdefault("GlobalSplitU", 2)
    supports = frozenset(flag for flag in _NEEDS_SUPPORT.values() if support.flag(flag, True))
    kernel = CustomKernel(
        name=name,
        target=target,
        type=read_type(config.section("ProblemType") or _as_map(path, _type_from(name, arguments), name), "lite"),
        tile=_tile(config, name),
        multiples={axis: max(1, config.integer(key, 1)) for axis, key in MULTIPLES.items()},
        states_multiples=any(key in config for key in MULTIPLES.values()),
        threads=described.integer(".max_flat_workgroup_size", 256),
        version=support["KernArgsVersion"],
        is_universal=support.flag("UseUniversalArgs", True),
        supports=supports,
        reduces_itself=reduces_itself,
        parameters=_launch_parameters(config, supports, asked),
    )
    if algorithm == "SingleBuffer" and kernel.split > 1:
        raise Unsupported(f"{name} splits K with atomics, which needs two more kernels; use --set GlobalSplitU=1")
    return kernel


def _solution_in(path: Path, name: str) -> dict[str, Any]:
    if not isinstance(logic := read_file(path), Logic):
        raise InvalidInput(f"{path} is a config; name the logic file that lists this kernel")
    for solution in logic.solutions.values():
        if name in (solution.get("CustomKernelName"), solution.get("KernelNameMin")):
            return {**solution, "ProblemType": logic.entry}
    raise InvalidInput(f"no solution in {path} has the CustomKernelName {name}")


def _as_map(path: Path, value: Any, what: str) -> Map:
    if not isinstance(value, dict):
        raise InvalidInput(f"{path}: {what} must be a map of names to values, not {shown(value)}")
    found = _Unplaced(path, 0)
    for key, item in value.items():
        if item in ("True", "False"):  # LLVM keeps these as text in a code object.
            found[key] = item == "True"
        else:
            found[key] = _as_map(path, item, key) if isinstance(item, dict) else item
    return found


class _Unplaced(Map):
    """A map from a code object's notes has no lines."""

    def error(self, message: object, key: object = None) -> InvalidInput:
        return InvalidInput(f"{self.path}, in its metadata: {message}")


def _launch_parameters(config: Map, supports: frozenset[str], asked: Mapping[str, int]) -> dict[str, int]:
    for name in asked:
        if name not in LAUNCH_PARAMETERS:
            raise unknown("launch parameter", name, LAUNCH_PARAMETERS)
        flag = next(flag for start, flag in _NEEDS_SUPPORT.items() if name.startswith(start))
        if flag not in supports and name != "GlobalSplitU":  # The grid follows the split in any case.
            raise InvalidInput(f"this kernel does not take {name} at run time, since its {flag} is False")
    parameters = {}
    for name, (default, values) in LAUNCH_PARAMETERS.items():
        value = asked.get(name, config.integer(name, default))
        if not isinstance(value, int) or value not in values:
            raise InvalidInput(f"{name}={value} is out of range; it runs from {values[0]} to {values[-1]}")
        parameters[name] = value
    return parameters


def _type_from(name: str, arguments: set[Any]) -> dict[str, Any]:
    if not (match := _NAME.search(name)):
        raise InvalidInput(f"{CONFIG} has no ProblemType, and the name {name} does not show one; add it")
    a_order, b_order, a, b, data, output, compute, is_xf32 = match.groups()
    directions = 3 if "factorDim" in arguments else 1
    return {
        "OperationType": "GEMM",
        "TransposeA": a_order == "lik",
        "TransposeB": b_order == "jlk",
        "DataType": data,
        "DataTypeA": a,
        "DataTypeB": b,
        "DestDataType": output,
        "ComputeDataType": compute,
        "F32XdlMathOp": is_xf32 and "X",
        "HighPrecisionAccumulate": compute not in (None, data),
        "Batched": True,
        "GroupedGemm": "_GG_" in name,
        "Gradient": "_Grad" in name,
        "UseScaleAB": ("Vector" if "_SABV" in name else "Scalar") * ("AddressScaleA" in arguments),
        "UseScaleCD": "AddressScaleC" in arguments,
        "UseScaleAlphaVec": directions * ("AddressScaleAlphaVec" in arguments),
        "UseBias": directions * ("bias" in arguments),
        "UseE": "E" in arguments,
        "Activation": "activationType" in arguments,
        "OutputAmaxD": "AddrAmaxOut" in arguments,
        "Sparse": int("MetaData" in arguments),
    }


def _tile(config: Map, name: str) -> dict[str, int]:
    named = _TILE.search(name)
    m, n, k = map(int, named.groups()) if named else (0, 0, 0)
    numbers = config.listed("MatrixInstruction")
    if len(numbers) == 4 and config.get("MIBlock"):
        numbers = [*config.listed("MIBlock")[:5], *config.listed("MIWaveTile"), *config.listed("MIWaveGroup")]
    if len(numbers) == 9 and all(type(number) is int and number > 0 for number in numbers):
        rows, columns, _, blocks, blocks_m, each_m, each_n, waves_m, waves_n = numbers
        m, n = rows * blocks_m * each_m * waves_m, columns * (blocks // blocks_m) * each_n * waves_n
    tile = {"m": m, "n": n, "k": config.integer("DepthU", k)}
    if min(tile.values()) < 1:
        raise InvalidInput(
            f"the tile of {name} is unknown; add MatrixInstruction, of 9 numbers, and DepthU to {CONFIG}"
        )
    return tile
