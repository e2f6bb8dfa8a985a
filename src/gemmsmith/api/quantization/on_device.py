"""Quantising an array with a generated kernel, where the array lies."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.api.arrays.libraries import LOW_BITS, Library
from gemmsmith.api.arrays.spans import Span
from gemmsmith.api.dispatch.bound import BoundKernels
from gemmsmith.api.dispatch.families import PATHS_PER_FAMILY
from gemmsmith.api.encoded import turned_shape
from gemmsmith.api.quantization import scale_layout
from gemmsmith.arithmetic import alignment, ceil_div, round_up
from gemmsmith.formulas import Formulas, Trace
from gemmsmith.kernels import Launches
from gemmsmith.kernels.quantize.kernel import NOT_FINITE, SQUARE_TILE
from gemmsmith.problem import DType, Strides
from gemmsmith.problem.block_scales import SCALINGS, Scaling
from gemmsmith.problem.dtypes import BF16, F16, F32, I32, U8
from gemmsmith.problem.operand_types import OperandType
from gemmsmith.problem.quantization import Quantization
from gemmsmith.problem.tensor import MAX_ALIGN, describe
from gemmsmith.problem.weights import HAS_ZERO_POINTS
from gemmsmith.runtime import Device, Executable
from gemmsmith.runtime.arguments import Binder, numbers_of
from gemmsmith.runtime.device import Addresses, KernelSource, Scalars
from gemmsmith.runtime.gpu import Gpu
from gemmsmith.runtime.quantizer import quantizer_kernels, quantizer_launches
from gemmsmith.targets import Target

_AXES = {-1: "mn", -2: "nm"}  # Of a result, which has its K last, by the input's axis that is K.


@dataclass(frozen=True)
class _Result:
    """An array that the kernel fills."""

    allocated: Span
    span: Span  # The matrices that it holds, with K last.
    axes: str

    def view(self, array: Any) -> Any:
        """Scales that run along the rows are allocated as one padded row for each block of K."""
        if self.allocated is self.span or self.allocated == self.span:
            return array
        if len(self.allocated.shape) == len(self.span.shape):
            return array[..., : self.span.shape[-2]].swapaxes(-1, -2)
        return scale_layout.view_of(array, self.span.shape)


def _scaling(x: Span, operand_type: OperandType) -> Scaling | None:
    scaling = SCALINGS.get(operand_type.scaling)
    return scaling._replace(dtype=F16) if scaling and (scaling.dtype, x.dtype) == (BF16, F16) else scaling


def _along_rows(dtype: DType, shape: tuple[int, ...], place: str) -> tuple[Span, Span]:
    """Return the allocation and its view, as `weights.along_rows` lays them out."""
    *batch, rows, blocks = shape
    allocated = Span.dense(dtype, (*batch, blocks, round_up(rows, MAX_ALIGN)), place)
    return allocated, replace(allocated, shape=shape, strides=(*allocated.strides[:-2], *allocated.strides[:-3:-1]))


def _results(x: Span, operand_type: OperandType, axis: int) -> dict[str, _Result]:
    """Return the results by their names in `Quantized`."""
    (*batch, _, _), axes, dtype = x.shape, _AXES[axis], operand_type.dtype
    rows, depth = x.shape[-3 - axis], x.shape[axis]
    data = Span.dense(U8 if dtype.is_sub_byte else dtype, (*batch, rows, dtype.bytes_of(depth)), x.place)
    results = {"data": _Result(data, data, axes)}
    if not (scaling := _scaling(x, operand_type)):
        return results
    shape = (*batch, ceil_div(rows, scaling.rows), ceil_div(depth, scaling.depth))
    allocated = scales = Span.dense(scaling.dtype, shape, x.place)
    if operand_type.scaling == "1x128":
        allocated = Span.dense(F32, scale_layout.stored_shape(shape), x.place)
        scales = scale_layout.span_of_view(shape, x.place)
    elif dtype.kind == "int":
        allocated, scales = _along_rows(scaling.dtype, shape, x.place)
    results["scales"] = _Result(allocated, scales, axes)
    if dtype in HAS_ZERO_POINTS:
        results["zeros"] = _Result(*_along_rows(U8, shape, x.place), axes)
    if operand_type.scaling == "nv":
        results["global_scale"] = _Result(outer := Span.dense(F32, (*batch, 1, 1), x.place), outer, axes)
    return results


def result_spans(x: Span, operand_type: OperandType, axis: int) -> dict[str, Span]:
    """Return the arrays of a `Quantized` by name, with K last. The sizes may be a compiler's symbols."""
    return {name: result.span for name, result in _results(x, operand_type, axis).items()}


def takes_one_pass(operand_type: OperandType) -> bool:
    """Say whether one kernel can quantise along both axes."""
    return not operand_type.scaling or SCALINGS[operand_type.scaling].depth <= SQUARE_TILE


@dataclass(frozen=True)
class _Plan:
    results: dict[str, _Result]
    run: Executable


def _at_each(shifts: Sequence[dict[str, int]], run: Executable) -> Executable:
    """Repeat the launches along the batch axes that one stride cannot walk."""

    def run_at_each(addresses: Addresses, scalars: Scalars, stream: int) -> None:
        for shift in shifts:
            run({name: address + shift.get(name, 0) for name, address in addresses.items()}, scalars, stream)

    return run if len(shifts) == 1 else run_at_each


def _stacked_axes(x: Span) -> int:
    """Return how many of the last batch axes one stride walks."""
    count, reach = 0, None
    for size, stride in zip(x.shape[-3::-1], x.strides[-3::-1], strict=True):
        if size > 1 and reach not in (None, stride):
            break
        count, reach = count + 1, size * stride if size > 1 else reach
    return count


class _Work(NamedTuple):
    results: dict[str, _Result]
    shifts: list[dict[str, int]]  # For each launch, the bytes from every array's start.
    kernels: dict[str, KernelSource]
    launches: Launches


@lru_cache(maxsize=256)
def _formulas(*family: Hashable) -> Formulas[Binder]:
    return Formulas(PATHS_PER_FAMILY)


@lru_cache(maxsize=4096)
def _plan(x: Span, operand_type: OperandType, axes: tuple[int, ...], device: Device) -> _Plan:
    """The address of `x` counts only for its alignment. On a GPU, a formula serves other shapes and strides."""
    values, rank = (*x.shape, *x.strides), len(x.shape)
    formulas = _formulas(x.dtype, x.address, x.place, rank, operand_type, axes, device)
    if found := formulas.apply(values):
        (results, shifts, numbers), binder = found
        return _Plan(results, _at_each(shifts, binder.bind(numbers)))
    plain = _work(x, operand_type, axes, device.target)
    if isinstance(device, Gpu):
        binder = device.binder(plain.kernels, plain.launches)

        def run(trace: Trace) -> tuple[object, Binder]:
            varying = replace(x, shape=tuple(trace.sizes[:rank]), strides=tuple(trace.sizes[rank:]))
            work = _work(varying, operand_type, axes, device.target)
            return (work.results, work.shifts, numbers_of(work.launches, binder)), binder

        formulas.learn(values, (plain.results, plain.shifts, numbers_of(plain.launches, binder)), run)
    return _Plan(plain.results, _at_each(plain.shifts, device.bind(plain.kernels, plain.launches)))


def _work(x: Span, operand_type: OperandType, axes: tuple[int, ...], target: Target) -> _Work:
    results = {
        f"{name}_{each.axes[1]}": each for axis in axes for name, each in _results(x, operand_type, axis).items()
    }
    placed = {"x": (x, "mn"), **{name: (result.span, result.axes) for name, result in results.items()}}
    outer = len(x.shape) - 2 - _stacked_axes(x)
    sizes = {"m": x.shape[-2], "n": x.shape[-1], "batch": math.prod(x.shape[outer:-2])}
    strides, tensors = {}, {}
    for name, (span, order) in placed.items():
        batch = next((step for step in reversed(span.steps[outer:-2]) if step), 0)
        strides[name] = Strides(**dict(zip(order, span.strides[-2:], strict=True)), batch=batch)
        own = {**dict(zip(order, span.shape[-2:], strict=True)), "batch": sizes["batch"]}
        address = alignment(MAX_ALIGN, span.address, *span.steps[:outer])
        tensors[name] = describe(span.dtype, order, own, strides[name], address)
        if name.startswith("data") and tensors[name].axes != order:  # A row is one byte long.
            tensors[name] = replace(tensors[name], axes=order, align=1, whole=1)
    outputs = tuple(tensor for name, tensor in tensors.items() if name.startswith("data"))
    quantization = Quantization(tensors["x"], operand_type.dtype, _scaling(x, operand_type), outputs)
    shifts = [
        {name: int(np.dot(index, span.strides[:outer])) for name, (span, _) in placed.items()}
        for index in np.ndindex(*x.shape[:outer])
    ]
    launches = quantizer_launches(quantization, sizes, strides, target)
    return _Work(results, shifts, quantizer_kernels(quantization, target), launches)


class Quantizer:
    """The launches for arrays of one type, shape, strides, alignment and device. It holds no array."""

    def __init__(
        self, x: Any, span: Span, library: Library, operand_type: OperandType, axes: Sequence[int], device: Device
    ) -> None:
        span = replace(span, address=span.address & LOW_BITS)
        plan = _plan(span, operand_type, tuple(axes), device)
        held = {
            name: replace(each.allocated, dtype=library.holding_type(each.allocated.dtype))
            for name, each in plan.results.items()
        }
        written = {**held, NOT_FINITE: Span.dense(I32, (1,), span.place)}
        self.axes = tuple(axes)
        self.kernels = BoundKernels(plan.run, device, library, {"x": span, **written}, written)
        self._results, self._library, self._has_scales = plan.results, library, bool(operand_type.scaling)
        self._allocators = {name: library.allocator(each, x) for name, each in held.items()}
        self._places = [(name, axes.index(-1 if name[-1] == "n" else -2), name[:-2]) for name in held]

    def launch(self, addresses: dict[str, int]) -> dict[str, Any]:
        """Return the dense arrays that the kernel fills, by role. Their addresses are added to that of "x"."""
        made = {}
        for name, allocate in self._allocators.items():
            made[name], addresses[name] = allocate()
        self.kernels.launch(addresses)
        if self._library.must_finish:
            self._library.finished([], self.kernels.device)
        return made

    def views(self, made: dict[str, Any]) -> list[dict[str, Any]]:
        """Return the arrays of a `Quantized` for each axis, with K last."""
        arrays: list[dict[str, Any]] = [{} for _ in self.axes]
        for name, position, field in self._places:
            arrays[position][field] = self._results[name].view(made[name])
        return arrays

    @cached_property
    def strided_views(self) -> list[tuple[str, tuple[int, ...], tuple[int, ...]]]:
        """The role, shape and strides in elements of each array that `quantize` returns, in their order."""
        views = []
        for name, position, _ in self._places:
            span = self._results[name].span
            shape, strides = span.shape, tuple(stride // span.dtype.bytes for stride in span.strides)
            if self.axes[position] == -2:
                shape, strides = turned_shape(shape), turned_shape(strides)
            views.append((name, shape, strides))
        return views

    def quantized(self, x: Any, address: int) -> tuple[list[dict[str, Any]], bool]:
        """Return the `views` for `x`, and whether the format held every input. Only one with no scales may not."""
        library, flag = self._library, None
        addresses = {"x": address}
        if not self._has_scales:
            flag = library.from_host(np.zeros(1, np.int32), x)
            addresses[NOT_FINITE] = library.span(NOT_FINITE, flag).address
        return self.views(self.launch(addresses)), flag is None or not int(flag[0])
