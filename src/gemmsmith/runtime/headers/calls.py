"""What a caller of the serving launcher gives, and the launches that follow from it, as terms."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from gemmsmith.arithmetic import larger, where
from gemmsmith.backends import CompiledKernel
from gemmsmith.errors import Unsupported
from gemmsmith.kernels import Launch, Launches, launches
from gemmsmith.problem import Problem, ProblemType, Strides
from gemmsmith.problem.problem import MAX_SIZE
from gemmsmith.problem.tensor import MAX_ALIGN, NEAR_BYTES, tile_reach
from gemmsmith.runtime.clearing import CLEAR_COUNTERS, clearing_launch
from gemmsmith.runtime.headers.steps import scratch_offset
from gemmsmith.runtime.hip.executable import check_launch
from gemmsmith.solution import Geometry
from gemmsmith.symbolic import Terms

PACKED = -1  # A stride that follows from the sizes.
MAX_STRIDE = 2**36  # Elements. The copy engine takes strides below 2^40 bytes.
_MOST_RESIDENT = 2**20


def stride_fields(problem_type: ProblemType) -> dict[str, tuple[str, str]]:
    """Give the tensor and the axis of each stride that the caller may set. The fastest axis is always contiguous."""
    fields = {}
    for name, tensor in problem_type.tensors.items():
        if len(tensor.axes) == 2:
            fields[f"{name}_stride"] = name, tensor.axes[0]
        if problem_type.has_batches(name) and not problem_type.is_indirect(name):
            fields[f"{name}_batch_stride"] = name, "batch"
    return fields


class Planned(NamedTuple):
    serves: Any
    scratch_offset: int
    workspace_bytes: int
    steps: list[Launch]  # One that a call does not need has no work-groups.


class UnknownCall:
    """Its sizes and strides are fields of `arguments`, which C has found to be in range. Only K may be 0."""

    def __init__(self, problem_type: ProblemType) -> None:
        self.type, self.terms = problem_type, Terms()
        m, n, k, batch = (
            self.terms.unknown(f"arguments->{axis}", int(axis != "k"), MAX_SIZE) for axis in ("m", "n", "k", "batch")
        )
        self._fits_batching = batch == 1 if problem_type.batching == "single" else 1
        self._sizes = m, n, k, 1 if problem_type.batching == "single" else batch

    def _strides(self, problem: Problem) -> dict[str, Strides]:
        strides = {name: problem.dense_strides(name) for name in self.type.tensors}
        for field, (name, axis) in stride_fields(self.type).items():
            given, own, tensor = self._stride(field), strides[name], self.type.tensors[name]
            if axis == "batch" and len(tensor.axes) == 2:
                rows = larger(problem.stored_sizes(name)[tensor.axes[0]], 1)
                own = replace(own, batch=own.along(tensor.axes[0]) * rows)
            stride = where(given < 0, own.along(axis), larger(given, 0) * tensor.dtype.bytes)
            strides[name] = replace(own, **{axis: where(problem.batch > 1, stride, 0) if axis == "batch" else stride})
        return strides

    def _stride(self, field: str) -> Any:
        return self.terms.unknown(f"arguments->{field}", PACKED, MAX_STRIDE)

    def _memory_conditions(self, problem: Problem, strides: Mapping[str, Strides]) -> Iterator[Any]:
        """Yield what `Tensor.serves` asks of `describe`. Rows must not overlap, nor the batches of an output be one."""
        for name, tensor in self.type.tensors.items():
            sizes, own = problem.stored_sizes(name), strides[name]
            address = self.terms.unknown(f"(int64_t)((uintptr_t)arguments->{name} % {MAX_ALIGN})", 0, MAX_ALIGN - 1)
            yield address % (8 if self.type.is_indirect(name) else tensor.align) == 0
            yield own.batch % tensor.align == 0
            if name in self.type.outputs and not self.type.is_indirect(name):
                yield where(sizes["batch"] > 1, own.batch > 0, 1)
            if tensor.axes:
                yield (sizes[tensor.fastest] * tensor.dtype.bytes) % tensor.whole == 0
            if len(tensor.axes) == 2:
                rows, step = sizes[tensor.axes[0]], own.along(tensor.axes[0])
                is_sound = (step % tensor.align == 0) * (step >= larger(sizes[tensor.fastest], 1) * tensor.dtype.bytes)
                yield where(rows > 1, is_sound, 1)
            yield tensor.far or tile_reach(tensor.axes, sizes, own) < NEAR_BYTES

    def planned(self, g: Geometry, kernels: Mapping[str, CompiledKernel], resident: str) -> Planned:
        """`resident` is the C that gives the main kernel's resident work-groups."""
        groups = self.terms.unknown(resident, 0, _MOST_RESIDENT)

        def run() -> tuple[Any, int, int, dict[tuple[str, int], Launch], dict[tuple[str, int], int]]:
            problem = Problem(self.type, *self._sizes)
            strides = self._strides(problem)
            plan = launches(problem, g, strides, groups)
            steps = _by_place(plan, kernels)
            for step in steps.values() if g.target.vendor == "amd" else ():
                check_launch(step.groups, kernels[step.role].signature)
            conditions = (*self._memory_conditions(problem, strides), *_argument_conditions(steps, kernels))
            counts = {(role, turn): 0 for role in kernels for turn in range(len(plan.steps))}
            counts |= {place: step.groups for place, step in steps.items()}
            return math.prod(conditions), scratch_offset(plan), plan.workspace_bytes, steps, counts

        try:
            is_served, found = self.terms.explored(run)
        except TypeError as error:
            raise Unsupported(f"its launches cannot be worked out in C: {error}") from error
        if found is None:
            raise Unsupported("it serves no size")
        fits, offset, scratch, steps, counts = found
        order = sorted(steps, key=lambda place: (place[0] != CLEAR_COUNTERS, list(kernels).index(place[0]), place[1]))
        ordered = [replace(steps[place], groups=counts[place]) for place in order]
        return Planned(self._fits_batching * is_served * fits, offset, offset + scratch, ordered)


def _by_place(plan: Launches, kernels: Mapping[str, CompiledKernel]) -> dict[tuple[str, int], Launch]:
    """Each launch is known by its role and its turn among that role's. It keeps the arguments that the kernel reads."""
    steps: dict[tuple[str, int], Launch] = {}
    for step in (*([clearing_launch(plan.counter_bytes)] if CLEAR_COUNTERS in kernels else []), *plan.steps):
        names = (param.name for param in kernels[step.role].signature.params)
        read = {name: step.arguments[name] for name in names if name in step.arguments}
        steps[step.role, sum(role == step.role for role, _ in steps)] = replace(step, arguments=read)
    return steps


def _argument_conditions(
    steps: Mapping[tuple[str, int], Launch], kernels: Mapping[str, CompiledKernel]
) -> Iterator[Any]:
    for step in steps.values():
        yield step.groups < 2**31
        for param in kernels[step.role].signature.params:
            if param.type == "i32" and param.name in step.arguments:
                value: Any = step.arguments[param.name]
                yield (value >= -(2**31)) * (value < 2**31)
