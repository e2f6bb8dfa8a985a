"""Selecting and compiling once, ahead of the calls."""

import copy
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from gemmsmith.api.arithmetic import traced
from gemmsmith.api.arrays.registry import find_library
from gemmsmith.api.dispatch.keys import Routines
from gemmsmith.api.dispatch.memory import Constant
from gemmsmith.api.dispatch.routine import Routine
from gemmsmith.api.epilogue.arguments import flattened
from gemmsmith.api.epilogue.routine import routine_type
from gemmsmith.api.lowering import with_arrays
from gemmsmith.api.operators import as_operator, is_compiling, is_watched, outside_the_graph
from gemmsmith.api.options import FUSED_OUTPUTS, NUMBERS, PARTS, ROLES, SCALES, Arguments, GroupedOptions, given
from gemmsmith.api.rows import clamped_to_i32
from gemmsmith.errors import InvalidInput
from gemmsmith.problem import DType
from gemmsmith.solution import Solution

_COPIED = ("solution", "precision", "activation_args")  # The caller may change a list later.
_MAY_CHANGE = (*NUMBERS, "activation_index", "epilogue_args")


def _is_plain(value: object) -> bool:
    """Say whether this is a number or a list, which becomes an array that the caller never sees."""
    return isinstance(value, numbers.Real | list | tuple | range)


def _contents(name: str, value: Any, dtype: DType) -> bytes:
    """Give the bytes of the array that `with_arrays` makes of a number or a list."""
    return (np.array(value, dtype.numpy) if name in SCALES else clamped_to_i32(value)).tobytes()


class _Variants(Routines):
    """The planned routine, and others for the same product on other strides or alignments."""

    planned: Routine | None = None

    def with_result_types(self, arguments: Arguments) -> Arguments:
        """Give the results their planned types, which may have come from arrays in `out` that the plan did not keep."""
        assert self.planned
        spans = self.planned.lowered.spans
        if fused := arguments.get("epilogue"):
            others = {name: value for name, value in arguments.items() if name != "out_dtype"}
            return {**others, "epilogue": fused.with_result_types(spans)}
        return arguments if arguments.get("out") is not None else {"out_dtype": spans["out"].dtype, **arguments}

    def build(self, arguments: Arguments, operands: Sequence[str], key: tuple[Any, ...] | None) -> Routine:
        arguments = given(arguments, operands)
        kind = routine_type(arguments)
        if not self.planned:
            self.planned = kind(arguments)
            return self.planned
        spans = self.planned.lowered.spans
        routine = kind(self.with_result_types(arguments))
        routine.constants = self.planned.constants
        for name in (spans.keys() & PARTS.keys()) - routine.lowered.spans.keys():
            raise InvalidInput(f"this plan was made with {name}; pass {name[0]} in its wrapper, or make another")
        for name, span in routine.lowered.spans.items():
            if name not in spans:
                raise InvalidInput(f"this plan was made without {name}; make another with it")
            was, now = (f"{each.dtype} of shape {each.shape} on {each.place}" for each in (spans[name], span))
            if was != now:
                raise InvalidInput(f"{name} is {now}, but this plan is for {was}; make another, or call matmul")
        return routine


class Plan:
    """A product of fixed shapes and types. A call may replace any array or number, and keeps the others."""

    def __init__(self, arguments: Arguments) -> None:
        self._operands = ("a", "b", "offsets") if "offsets" in arguments else ("a", "b")
        plain = {
            name: value
            for name, value in arguments.items()
            if name in (*SCALES, "offsets", "rows") and _is_plain(value)
        }
        offsets = arguments.get("offsets")
        arguments = with_arrays(flattened(given(arguments, self._operands)))
        if "activation" in arguments:
            arguments["activation"] = traced(arguments["activation"])
        if isinstance(arguments.get("solution"), Mapping):
            arguments["solution"] = dict(arguments["solution"])
        arguments = {name: copy.deepcopy(value) if name in _COPIED else value for name, value in arguments.items()}
        self._variants = _Variants(limit=64)
        self._shortcuts = self._variants.shortcuts
        routine, _, addresses = self._variants.find(arguments, self._operands)
        routine.check_overlap(addresses)
        routine.constants = {
            ROLES[name]: Constant(_contents(name, value, routine.lowered.spans[name].dtype), addresses[ROLES[name]])
            for name, value in plain.items()
        }
        self._prepared = routine.prepared
        self._kept = {name: value for name, value in arguments.items() if name not in ("a", "b", "out", *FUSED_OUTPUTS)}
        if find_library(offsets):  # Not a 32-bit copy of it, which would miss what is written to it later.
            self._kept["offsets"] = offsets

    def __call__(self, a: Any, b: Any, **changes: Any) -> Any:
        if "epilogue" in self._kept and not isinstance(changes.get("out", ()), tuple | list):
            changes["out"] = None if changes["out"] is None else (changes["out"],)  # Alone, it would be taken for D.
        if is_watched(a, b, changes):  # The graph must see the kept arrays too, since it may write them.
            arrays = {name: value for name, value in self._kept.items() if name in ROLES}
            return as_operator("plan", self, a, b, **{**arrays, **changes})
        for attempt in self._shortcuts.get(label := (*changes,), ()):
            if (result := attempt(a, b, changes)) is not None:
                return result
        for name, value in changes.items():
            if (name not in ROLES and name not in _MAY_CHANGE) or (value is None and name != "out"):
                raise InvalidInput(f"a plan's call may replace its arrays and numbers; for {name}, make another plan")
        return self._variants.call({"a": a, "b": b, **self._kept, **changes}, self._operands, changes, label)

    def _completed(self, changes: Arguments) -> Arguments:
        """Give all the arguments of a call with these, for a compiler that must know its results."""
        kept = {name: value for name, value in self._kept.items() if name not in changes}
        return self._variants.with_result_types(changes | kept)

    @property
    def solution(self) -> Solution:
        return self._prepared.solution

    @property
    def target(self) -> str:
        return self._prepared.device.target.name

    @property
    def device(self) -> str:
        return self._prepared.device.name

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that a call takes on each stream that it runs on."""
        return self._prepared.workspace_bytes

    def __repr__(self) -> str:
        return f"<gemmsmith.Plan {self.solution.name} for {self.target} on {self.device}>"


def plan(a: Any, b: Any, *, offsets: Any = None, **options: Unpack[GroupedOptions]) -> Plan:
    """Select and compile for `matmul`, or with `offsets` for `grouped_matmul`. Nothing runs until `plan(a, b)`."""
    if is_compiling():
        return outside_the_graph(plan, a, b, offsets=offsets, **options)  # type: ignore[no-any-return]
    return Plan({"a": a, "b": b, **options, **({} if offsets is None else {"offsets": offsets})})
