"""Separate products in one launch.

Each member is checked as a call of `matmul` would be, and one kernel is compiled for the weakest promises
among them. It finds each product in a table: of addresses alone when all are alike, else of whole records.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from gemmsmith.api.arrays.spans import check_separate
from gemmsmith.api.dispatch.devices import check_emulated_work
from gemmsmith.api.dispatch.memory import with_scratch
from gemmsmith.api.dispatch.routine import Routine
from gemmsmith.api.functions import ROUTINES
from gemmsmith.api.lowering import Lowered
from gemmsmith.api.operators import as_operator, is_watched
from gemmsmith.api.options import OUTPUTS, ROLES, Arguments, Options, given
from gemmsmith.errors import Error, InvalidInput, Unsupported
from gemmsmith.kernels.arguments import record_fields
from gemmsmith.problem import Problem, Tensor
from gemmsmith.problem.dtypes import Array
from gemmsmith.runtime import Prepared, prepare
from gemmsmith.runtime.device import Addresses, Scalars

Member = tuple[Routine, Arguments, dict[str, int]]


def matmul_list(a: Sequence[Any], b: Sequence[Any], **options: Unpack[Options]) -> list[Any]:
    """Compute `[matmul(x, y, ...) for x, y in zip(a, b)]` in one launch, for matrices of any sizes and addresses.

    An option that is an array is a list too, or one array that all products read. `amax_out` covers them all.
    """
    if is_watched(a, b, options):
        return as_operator("matmul_list", a, b, **options)  # type: ignore[no-any-return]
    members = list(_members(given({"a": a, "b": b, **options}, ("a", "b"))))
    if not members:
        return []
    routines = tuple(routine for routine, _, _ in members)
    first, scalars = routines[0], routines[0].scalars(members[0][1])
    _check_overlap(members)
    vectors = [role for role, tensor in first.lowered.problem.type.tensors.items() if len(tensor.axes) < 2]
    alike = all(routine is first and all(at[r] == members[0][2][r] for r in vectors) for routine, _, at in members)
    prepared, results = _prepared(routines, alike), []
    for routine, arguments, addresses in members:
        result, addresses["d"] = routine.allocate() if routine.allocate else (arguments["out"], addresses["d"])
        results.append(result)
    if first.stream:
        places = [addresses for _, _, addresses in members]
        table = first.lowered.library.from_host(_table(prepared, routines, places), members[0][1]["a"])
        run = with_scratch(prepared.run, prepared.launches.workspace_bytes, first.library, first.place)
        run(_addresses(prepared, places[0], first.lowered.library.read(table)[0]), scalars, first.stream())
    else:
        _run_host_arrays(prepared, members, scalars)
    if first.finished:
        first.finished([arguments[name] for _, arguments, _ in members for name in first.written], first.device)
    return results


def separate_calls(arguments: Arguments) -> Iterator[Arguments]:
    """Yield the arguments of `matmul` for each product of a list."""
    if arguments.keys() & {"epilogue", "epilogue_args"}:
        raise Unsupported("matmul_list takes no epilogue function; use activation, grouped_matmul, or a call for each")
    lists = {name: value for name, value in arguments.items() if name in ROLES and isinstance(value, list | tuple)}
    if "a" not in lists or "amax_out" in lists:
        raise InvalidInput("a must be a list of matrices, and amax_out one array for all of them")
    for name, values in lists.items():
        if len(values) != len(lists["a"]) or any(value is None for value in values):
            raise InvalidInput(f"{name} must have an array for each of the {len(lists['a'])} products")
    for index in range(len(lists["a"])):
        yield arguments | {name: values[index] for name, values in lists.items()}


def _members(arguments: Arguments) -> Iterator[Member]:
    for index, call in enumerate(separate_calls(arguments)):
        try:
            member = ROUTINES.find(call, ("a", "b"))
            if any(len(member[0].lowered.spans[name].shape) != 2 for name in "ab"):
                raise InvalidInput("a and b must be matrices; use matmul for batches and vectors")
        except Error as error:
            raise type(error)(f"product {index}: {error}") from error
        yield member


def _check_overlap(members: Sequence[Member]) -> None:
    arrays = [
        (index, name, span, addresses[ROLES[name]])
        for index, (routine, arguments, addresses) in enumerate(members)
        for name, span in routine.lowered.spans.items()
        if name in arguments and span.size and (name != "amax_out" or not index)
    ]
    if not members[0][0].written:
        return
    for routine, _, addresses in members:
        routine.check_overlap(addresses)
    low, high = (np.array([span.reach for _, _, span, _ in arrays]).reshape(-1, 2).T) + [at for *_, at in arrays]
    for position, (index, name, span, address) in enumerate(arrays):
        for near in np.flatnonzero((low < high[position]) & (low[position] < high)) if name in OUTPUTS else ():
            other_index, other_name, other, other_address = arrays[near]
            if other_index != index:
                check_separate(
                    f"{name}[{index}]", span.at(address), f"{other_name}[{other_index}]", other.at(other_address)
                )


@functools.lru_cache(maxsize=64)
def _prepared(routines: tuple[Routine, ...], alike: bool) -> Prepared:
    first, members = routines[0], [routine.lowered for routine in routines]
    problems = [member.problem for member in members]
    check_emulated_work(problems, first.device, first.asked_device)
    if alike:
        problem = replace(problems[0], type=replace(problems[0].type, batching="pointers"), batch=len(members))
        return prepare(problem, first.device, first.lowered.batches.strides, first.fixed)
    for index, member in enumerate(members):
        if _essence(member) != _essence(first.lowered):
            raise InvalidInput(
                f"product {index} differs from product 0 in a type, format, prepacking, device or library; "
                "use two calls"
            )
    tensors = {role: _weakest(role, members) for role in problems[0].type.tensors}
    problem_type = replace(problems[0].type.with_tensors(tensors), batching="list")
    m, n, k = (max(each.sizes[axis] for each in problems) for axis in "mnk")
    problem = Problem(problem_type, m, n, k, len(members))
    return prepare(problem, first.device, None, first.fixed, [(each.m, each.n) for each in problems])


def _essence(member: Lowered) -> object:
    """Give all that the members' one kernel takes for granted, other than where their tensors lie."""
    problem_type = member.problem.type
    types = {role: tensor.dtype for role, tensor in problem_type.tensors.items()}
    blocks = [scales and _fields_of(scales, "tensor", "zeros") for scales in map(problem_type.scales, "ab")]
    others = _fields_of(problem_type, "a", "b", "d", "metadata", "epilogue", "scales_a", "scales_b")
    return member.place, member.library, types, blocks, others


def _fields_of(record: Any, *left_out: str) -> list[object]:
    return [getattr(record, field.name) for field in dataclasses.fields(record) if field.name not in left_out]


def _weakest(role: str, members: Sequence[Lowered]) -> Tensor:
    def telling(member: Lowered) -> int:
        """An axis of length one says nothing about the order."""
        return sum(member.problem.stored_sizes(role)[axis] > 1 for axis in member.problem.type.tensors[role].axes)

    model = max(members, key=telling).problem.type.tensors[role]
    tensors = [_in_order_of(model, role, member) for member in members]
    return replace(
        model,
        align=math.gcd(*(tensor.align for tensor in tensors)),
        whole=math.gcd(*(tensor.whole for tensor in tensors)),
        strided=any(tensor.strided for tensor in tensors),
        far=any(tensor.far for tensor in tensors),
        backwards=any(tensor.backwards for tensor in tensors),
    )


def _in_order_of(model: Tensor, role: str, member: Lowered) -> Tensor:
    tensor, strides = member.problem.type.tensors[role], member.batches.strides[role]
    sizes = member.problem.stored_sizes(role)
    if tensor.axes == model.axes:
        return tensor
    if any(sizes[axis] > 1 for axis in set(tensor.axes) - set(model.axes)):
        raise InvalidInput(f"{role} runs along rows in one product and along columns in another; use two calls")
    strided = any(sizes[axis] > 1 and strides.along(axis) != model.dtype.bytes for axis in model.fastest)
    loose = replace(tensor, axes=model.axes, align=model.dtype.bytes, whole=model.dtype.bytes, strided=strided)
    return replace(loose, backwards=tensor.backwards or len(tensor.axes) < len(model.axes))


def _table(prepared: Prepared, routines: Sequence[Routine], places: Sequence[Addresses]) -> Array:
    problem_type = prepared.problem.type
    if problem_type.batching == "pointers":
        return np.array(
            [[at[role] for at in places] for role in filter(problem_type.is_indirect, problem_type.tensors)], np.int64
        )
    fields = record_fields(problem_type)
    records = ({**_layout(routine), **addresses} for routine, addresses in zip(routines, places, strict=True))
    return np.array([[record[field] for field in fields] for record in records], np.int64)


@functools.lru_cache(maxsize=1024)
def _layout(routine: Routine) -> Mapping[str, int]:
    strides = routine.lowered.batches.strides
    return routine.lowered.problem.sizes | {f"{r}.{axis}": strides[r].along(axis) for r in strides for axis in "mnk"}


def _addresses(prepared: Prepared, first: Addresses, table: int) -> Addresses:
    problem_type, row_bytes = prepared.problem.type, prepared.problem.batch * 8
    rows = {
        role: table + row * row_bytes for row, role in enumerate(filter(problem_type.is_indirect, problem_type.tensors))
    }
    return {**first, **rows, "records": table}


def _run_host_arrays(prepared: Prepared, members: Sequence[Member], scalars: Scalars) -> None:
    problem_type, device = prepared.problem.type, prepared.device
    routines = [routine for routine, _, _ in members]
    arrays = {
        f"{ROLES[name]} {index}": span.at(addresses[ROLES[name]])
        for index, (routine, _, addresses) in enumerate(members)
        for name, span in routine.lowered.spans.items()
    }
    written = [f"{role} {index}" for role in problem_type.outputs for index in range(len(members))]
    room = _table(prepared, routines, [addresses for _, _, addresses in members])
    with device.holding({**arrays, "table": room}, written) as held:
        places = [{role: held[f"{role} {index}"] for role in problem_type.tensors} for index in range(len(members))]
        device.write(held["table"], _table(prepared, routines, places))
        prepared.run(_addresses(prepared, places[0], held["table"]), scalars, 0)
