"""From the parameters that a file gives to a whole `Solution`."""

from collections.abc import Mapping
from typing import Any

from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.formats.tensile.adjustments import HAND_WRITTEN, adjusted
from gemmsmith.formats.tensile.indices import Indices
from gemmsmith.problem import ProblemType
from gemmsmith.solution import Solution, geometry
from gemmsmith.solution.tensile.names import translated
from gemmsmith.solution.tensile.policy import in_older_names
from gemmsmith.targets import Target

# Those that differ from ours, for each way of filling shared memory.
_TENSILE_DEFAULTS = {"": {"prefetch_global": 1, "stagger": 32}, "tdm": {"prefetch_global": 1}, "tma": {}}
# The switches that other parameters depend on: Tensile's name, ours, and the value at rest.
_SWITCHES = (
    ("GlobalSplitU", "split_k", 1),
    ("StreamK", "stream_k", 0),
    ("PersistentKernel", "persistent", 0),
    ("WorkGroupMappingXCC", "chiplets", 1),
    ("TDMInst", "loop", 0),
)
_IN_ELEMENTS = ("tile_k", "load_width_a", "load_width_b", "local_read_width", "pad_a", "pad_b")
_DEPTH_STEPS = ((0, 0), (0, 1), (1, 0), (0, 2), (2, 0), (0, 3), (3, 0))


def completed(
    parameters: Mapping[str, Any], problem_type: ProblemType, target: Target, indices: Indices | None = None
) -> Solution:
    """Return the solution with Tensile's defaults for the rest. It may still be one that `geometry` refuses.

    The problem type's `indices` may make dimension 0 our N, or each element a pack of several.
    """
    parameters = {name: value for name, value in in_older_names(parameters).items() if name not in HAND_WRITTEN}
    at_rest = {name: value for name, ours, value in _SWITCHES if name not in parameters and ours not in parameters}
    if parameters.get("GlobalSplitU") == -1:  # Left to the run, and a kernel is built for one choice.
        at_rest["GlobalSplitU"] = 1
    fields = translated({**parameters, **at_rest}, target, problem_type)
    if missing := [axis for axis in "mn" if f"tile_{axis}" not in fields]:
        raise Unsupported(f"nothing gives the tile's {missing[0].upper()}; add ThreadTile, or a MatrixInstruction of 9")
    fields = adjusted(fields, parameters, problem_type, target)
    if indices and indices.is_crossed:
        fields = _crossed(fields)
    if indices and indices.pack > 1:
        fields |= {name: fields[name] * indices.pack for name in _IN_ELEMENTS if fields.get(name)}
    engine = target.copy_engine if fields.get("loop") == "copy_engine" else ""
    defaults = dict[str, Any](_TENSILE_DEFAULTS[engine])
    if problem_type.sparse == "b" and fields.get("instruction"):
        defaults["swap"] = True  # The instruction's sparse operand is its first.
    if fields.get("split_k", 1) > 1:
        defaults["split_contiguous"] = False
    step = (fields.get("instruction") or (1, 1, 1))[2] * fields.get("local_split", 1)
    if fields.get("tile_k") == step and "prefetch_local" not in parameters and engine != "tma":
        fields["prefetch_local"] = 0  # Tensile keeps no more sets of registers than a chunk has steps.
    try:
        if "tile_k" in fields:
            return Solution(**(defaults | fields))
        return _with_depth(defaults | fields, problem_type, target)
    except InvalidInput as error:
        raise Unsupported(str(error)) from error


def _crossed(fields: dict[str, Any]) -> dict[str, Any]:
    other = {"m": "n", "n": "m"}
    turned = {
        name[:-1] + other[name[-1]]
        if name[:-2] in ("tile", "workers", "vector_width") and name[-1] in other
        else name: value
        for name, value in fields.items()
    }
    if instruction := fields.get("instruction"):
        turned["blocks_m"] = max(1, instruction[3] // fields.get("blocks_m", 1))
    multiples = (
        (other.get(axis, axis) if test == "multiple" else axis, test, n) for axis, test, n in fields.get("requires", ())
    )
    return turned | {"requires": tuple(multiples)}


def _with_depth(fields: dict[str, Any], problem_type: ProblemType, target: Target) -> Solution:
    """Settle a negative DepthU, which asks for a search. Half a cache line of K is tried first, then its neighbours."""
    usual = 128 if problem_type.a.dtype.is_sub_byte else 64 // problem_type.a.dtype.bytes
    options = [Solution(**fields, tile_k=usual * 2**up // 2**down) for up, down in _DEPTH_STEPS if usual >> down]
    for solution in options:
        try:
            geometry(problem_type, solution, target)
        except Unsupported:
            continue
        return solution
    return options[0]
