"""A search's candidates: a cross product that is indexed rather than stored, and each one as a `Solution`."""

import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.formats.tensile.document import Map, shown
from gemmsmith.formats.tensile.indices import Indices
from gemmsmith.problem import ProblemType
from gemmsmith.solution import Solution, geometry
from gemmsmith.solution.names import checked_value, translated
from gemmsmith.targets import Target

MAX_CANDIDATES = 100_000_000  # In one search.

Parameters = dict[str, Any]
# Where they are not ours, for each way of filling shared memory.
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
_TILE_NAMES = {"tile_m", "tile_n", "MacroTile0", "MacroTile1", "MIBlock"}


@dataclass(frozen=True)
class Space:
    axes: tuple[tuple[Parameters, ...], ...]  # A later axis overrides an earlier one.

    @property
    def count(self) -> int:
        return math.prod(map(len, self.axes))

    @property
    def names(self) -> Parameters:
        """Each with a value that turns it on, if any candidate has one."""
        pairs = [pair for axis in self.axes for choice in axis for pair in choice.items()]
        return dict(pairs) | {name: value for name, value in pairs if value}

    def __getitem__(self, index: int) -> Parameters:
        parameters: Parameters = {}
        for axis in self.axes:
            index, place = divmod(index, len(axis))
            parameters |= axis[place]
        if _TILE_NAMES.isdisjoint(parameters):
            span = (parameters.get("MatrixInstruction") or (1, 1))[1]
            return {"WorkGroup": (16, 16, 1), "ThreadTile": (4, 4 if span == 1 else span), **parameters}
        return parameters


def scattered(count: int, seed: str = "") -> Iterator[int]:
    """Every number below `count` once, in a random order that is the same on every run."""
    chance, moved = random.Random(seed), dict[int, int]()
    for left in range(count, 0, -1):  # A shuffle that stores only the places it has touched.
        place = int(chance.random() * left)
        number, moved[place] = moved.get(place, place), moved.get(left - 1, left - 1)
        moved.pop(left - 1, None)
        yield number


def read_space(group: Map) -> Space:
    plain: dict[str, tuple[Parameters, ...]] = {}
    grouped: list[tuple[Parameters, ...]] = []
    for section in ("BenchmarkCommonParameters", "ForkParameters"):
        for entry in group.maps(section):
            for name in entry:
                with entry.at(name):
                    if name == "Groups":
                        grouped += [_group(entry, members) for members in entry.listed(name)]
                    else:
                        plain[name] = _axis(name, entry[name])
    space = Space((*plain.values(), *grouped))
    if space.count > MAX_CANDIDATES:
        raise group.error(
            f"these parameters make more than the limit of {MAX_CANDIDATES:,} candidates; list fewer values",
            "ForkParameters",
        )
    return space


def _axis(name: Any, values: Any) -> tuple[Parameters, ...]:
    if not isinstance(values, list) or not values:
        checked_value(str(name), values)
        raise InvalidInput(f"{name} takes a list of values to try; write [{shown(values)}]")
    return tuple({name: value} for value in dict.fromkeys(_candidate_value(str(name), value) for value in values))


def _candidate_value(name: str, value: Any) -> Any:
    try:
        return checked_value(name, value)
    except InvalidInput as error:
        if "takes a list" in str(error) and not isinstance(value, list):
            raise InvalidInput(f"{error}, so its candidates are a list of lists") from error
        raise


def _group(entry: Map, members: Any) -> tuple[Parameters, ...]:
    if not isinstance(members, list) or not members or not all(isinstance(member, Map) for member in members):
        raise entry.error(f"each of Groups must be a list of maps, not {shown(members)}", "Groups")
    return tuple(map(checked_parameters, members))


def checked_parameters(entry: Map) -> Parameters:
    checked = {}
    for name, value in entry.items():
        with entry.at(name):
            checked[name] = checked_value(str(name), value)
    return checked


def completed(
    parameters: Mapping[str, Any], kind: ProblemType, target: Target, indices: Indices | None = None
) -> Solution:
    """With Tensile's defaults for the rest. It may still be one that `geometry` refuses.

    The problem type's `indices` may make dimension 0 our N, or each element a pack of several.
    """
    at_rest = {name: value for name, ours, value in _SWITCHES if name not in parameters and ours not in parameters}
    if parameters.get("GlobalSplitU") == -1:  # Left to the run, and a kernel is built for one choice.
        at_rest["GlobalSplitU"] = 1
    fields = translated({**parameters, **at_rest}, target, kind)
    if missing := [axis for axis in "mn" if f"tile_{axis}" not in fields]:
        raise Unsupported(f"nothing gives the tile's {missing[0].upper()}; add ThreadTile, or a MatrixInstruction of 9")
    if indices and indices.is_crossed:
        fields = _crossed(fields)
    if indices and indices.pack > 1:
        fields |= {name: fields[name] * indices.pack for name in _IN_ELEMENTS if fields.get(name)}
    engine = target.copy_engine if fields.get("loop") == "copy_engine" else ""
    defaults = dict[str, Any](_TENSILE_DEFAULTS[engine])
    if kind.sparse == "b" and fields.get("instruction"):
        defaults["swap"] = True  # The instruction's sparse operand is its first.
    if fields.get("split_k", 1) > 1:
        defaults["split_contiguous"] = False
    step = (fields.get("instruction") or (1, 1, 1))[2] * fields.get("local_split", 1)
    if fields.get("tile_k") == step and "prefetch_local" not in parameters and engine != "tma":
        fields["prefetch_local"] = 0  # Tensile keeps no more sets of registers than a chunk has steps.
    try:
        if "tile_k" in fields:
            return Solution(**(defaults | fields))
        return _with_depth(defaults | fields, kind, target)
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


def _with_depth(fields: dict[str, Any], kind: ProblemType, target: Target) -> Solution:
    """A negative DepthU asks for a search. Half a cache line of K is tried first, then its neighbours."""
    usual = 128 if kind.a.dtype.is_sub_byte else 64 // kind.a.dtype.bytes
    options = [Solution(**fields, tile_k=usual * 2**up // 2**down) for up, down in _DEPTH_STEPS if usual >> down]
    for solution in options:
        try:
            geometry(kind, solution, target)
        except Unsupported:
            continue
        return solution
    return options[0]


_DEPTH_STEPS = ((0, 0), (0, 1), (1, 0), (0, 2), (2, 0), (0, 3), (3, 0))
