"""Reading the parameters that a user asks for, under our names or Tensile's, into fields of `Solution`.

    fixed_fields({"DepthU": 32, "GlobalSplitU": 4, "swap": True})  ==  {"tile_k": 32, "split_k": 4, "swap": True}

An unknown name or an illegal value is `InvalidInput`. Legal values that cannot be honoured, alone or
together, are `Unsupported`.
"""

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from itertools import chain
from typing import Any

from gemmsmith.errors import InvalidInput, Unsupported, unknown
from gemmsmith.problem import ProblemType
from gemmsmith.problem.records import field_types, read_value
from gemmsmith.solution.parameters import RANGES, Solution
from gemmsmith.solution.tensile.policy import in_older_names, overridden_names
from gemmsmith.solution.tensile.predicates import requirements
from gemmsmith.solution.tensile.rules import LOAD_NAMES, dependent_settings, idle_names
from gemmsmith.solution.tensile.table import AMD_NAMES, NAMES
from gemmsmith.solution.tensile.tile import Settings
from gemmsmith.targets import Target

Asked = Solution | Mapping[str, Any] | None
_MAX_ITEMS = 16


def fixed_fields(asked: Asked, target: Target | None = None, problem_type: ProblemType | None = None) -> dict[str, Any]:
    """Return the fields that selection must keep as they are.

    A few of Tensile's names need `target` or `problem_type`.
    """
    if isinstance(asked, Solution):
        return asdict(asked)
    return translated({name: checked_value(name, value) for name, value in (asked or {}).items()}, target, problem_type)


def subsumed_names(asked: Asked, target: Target | None = None) -> list[str]:
    """Return the scheduling hints among `asked`, which set no field. Whoever shows the solution should list them."""
    names = asked if isinstance(asked, Mapping) else {}
    moved = (*LOAD_NAMES, "GlobalReadVectorWidth", "StaggerU") if names.get("TDMInst") else ()
    hints = [name for name in names if name in moved or (name in NAMES and NAMES[name].status == "subsumed")]
    return list(dict.fromkeys([*hints, *foreign_names(names, target), *overridden_names(names)]))


def foreign_names(names: Iterable[str], target: Target | None) -> list[str]:
    """Return the names that take effect on AMD chips alone, if `target` is not one."""
    return [name for name in names if name in AMD_NAMES] if target and target.vendor != "amd" else []


def checked_value(name: str, value: Any) -> Any:
    """Return `value` in hashable form, if the name exists and may take it."""
    types = field_types(Solution)
    if name in types:
        return read_value(types[name], value, name)
    if name not in NAMES:
        raise unknown("parameter", name, [*types, *NAMES])
    frozen, legal = _frozen(value), NAMES[name].values
    if not legal.holds(frozen):
        raise InvalidInput(f"{name}={_shown(value)} is not legal; it takes {legal.text}")
    return frozen


def _frozen(value: Any, depth: int = 2) -> Any:
    """Flags become numbers, a map its pairs, and what is longer or deeper than any legal value an ellipsis."""
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    if not isinstance(value, Mapping | list | tuple):
        return value
    if not depth or len(value) > _MAX_ITEMS:
        return ...
    return tuple(_frozen(item, depth - 1) for item in (value.items() if isinstance(value, Mapping) else value))


def translated(asked: Mapping[str, Any], target: Target | None, problem_type: ProblemType | None) -> dict[str, Any]:
    """Return `fixed_fields`, for values that have been through `checked_value`."""
    fields, askers = dict[str, Any](), dict[str, str]()
    in_tensile_terms = not NAMES.keys().isdisjoint(asked)
    if in_tensile_terms:
        asked = in_older_names(asked)
    dependent = dependent_settings(asked, target, problem_type) if in_tensile_terms else ()
    for name, field, value in chain(_plain_settings(asked, set(idle_names(asked, problem_type))), dependent):
        if fields.setdefault(field, value) != value:
            raise Unsupported(
                f"{askers[field]} asks for {field}={_shown(fields[field])} but {name} for {_shown(value)}; drop one"
            )
        askers[field] = name
        if name != field and field in RANGES and not RANGES[field][0] <= value <= RANGES[field][1]:
            low, high = RANGES[field]
            raise Unsupported(
                f"{name} asks for {field}={value}; the nearest valid value is {min(max(value, low), high)}"
            )
    if in_tensile_terms and (more := tuple(requirements(asked, fields, problem_type))):
        fields["requires"] = (*fields.get("requires", ()), *more)
    return fields


def _plain_settings(asked: Mapping[str, Any], idle: set[str]) -> Settings:
    types = field_types(Solution)
    for name, value in asked.items():
        row = NAMES.get(name)
        if row is None:
            yield name, name, value
        elif row.status == "refused" and value not in row.neutral:
            raise Unsupported(f"{name}={_shown(value)} is refused: {row.meaning}")
        elif row.field and value >= 0 and name not in idle:
            yield name, row.field, bool(value) if types[row.field] is bool else int(value)


def _shown(value: Any) -> str:
    return reprlib.repr(list(value) if isinstance(value, tuple) else value)
