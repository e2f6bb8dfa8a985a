"""What Tensile changes in a candidate, where it could have rejected it. Files rely on each of these.

A config may cross `VectorWidth: [4]` with tiles of any height, because Tensile takes 1 where 4 does not fit.
"""

import math
from collections.abc import Mapping
from typing import Any

from gemmsmith.problem import ProblemType
from gemmsmith.problem.dtypes import BF16, TF32
from gemmsmith.targets import Target

# A hand-written kernel stands in for the one that the other parameters describe, and that one can be generated.
HAND_WRITTEN = ("CustomKernelName", "CustomKernel", "ReplacementKernel")
HAND_WRITTEN_NOTE = "for a solution that names a hand-written kernel, ours is generated from its parameters"
EMULATED_NOTE = "where Tensile emulates xf32 with bf16 instructions, we do so too, and cut the pieces in a first kernel"

_COPY_BYTES = 4  # Tensile narrows a direct-to-LDS load to this.


def adjusted(
    fields: Mapping[str, Any], parameters: Mapping[str, Any], problem_type: ProblemType, target: Target
) -> dict[str, Any]:
    """Return `fields`, the translation of `parameters`, with Tensile's changes."""
    changed = dict(fields)
    if fields.get("instruction") and "VectorWidth" in parameters:  # TensileLite lacks that name, and rejects instead.
        changed |= _vector_widths(fields)
    if fields.get("instruction") and problem_type.factor_types == (TF32, TF32):
        changed |= _emulated_xf32(fields["instruction"], target)
    if not fields.get("instruction") and fields.get("local_read_width", 0) > fields.get("tile_k", math.inf):
        del changed["local_read_width"]  # Without a matrix instruction, Tensile does not read it.
    if fields.get("stream_k") and "GlobalSplitU" in parameters:
        changed = {name: value for name, value in changed.items() if not name.startswith("split_")}
    for side in "ab":
        if fields.get(f"direct_to_shared_{side}"):
            changed |= _copy(fields, side, problem_type, target)
    return changed


def _vector_widths(fields: Mapping[str, Any]) -> dict[str, int]:
    """A width that does not divide a wave's instructions becomes 1. Along M, SourceSwap makes that a rejection."""
    m, n, _, blocks = fields["instruction"]
    blocks_m = fields.get("blocks_m", 1)
    widths = {}
    for axis, span in (("m", m * blocks_m), ("n", n * blocks // blocks_m)):
        repeats = fields[f"tile_{axis}"] // (span * fields.get(f"workers_{axis}", 1))
        if repeats % (fields.get(f"vector_width_{axis}") or 1) and not (axis == "m" and fields.get("swap")):
            widths[f"vector_width_{axis}"] = 1
    return widths


def _emulated_xf32(shape: tuple[int, ...], target: Target) -> dict[str, Any]:
    """A chip with no xf32 instruction has files that name a bf16 one, which multiplies pieces."""
    types = {each.a_type for each in target.instructions if each.a_type is TF32 or each.shape == shape}
    return {"emulate_tf32": True} if BF16 in types and TF32 not in types else {}


def _copy(fields: Mapping[str, Any], side: str, problem_type: ProblemType, target: Target) -> dict[str, Any]:
    """DirectToVgpr overrides DirectToLds, and a load that is wider than the chip can copy is narrowed."""
    if fields.get(f"direct_to_registers_{side}"):
        return {f"direct_to_shared_{side}": False}
    dtype = problem_type.tensors[side].dtype
    size = dtype.bytes_of(fields.get(f"load_width_{side}", 0))
    if not dtype.is_sub_byte and dtype.bytes <= _COPY_BYTES < size and size not in target.direct_to_shared_bytes:
        return {f"load_width_{side}": _COPY_BYTES // dtype.bytes}
    return {}
