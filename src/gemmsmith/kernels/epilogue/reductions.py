"""Reducing along rows or columns: a wave's share of it, and where its partial results go.

A wave reduces what it holds, first within each thread and then across its lanes, and stores one partial result for each
row or column that it touches. The workspace has a line of them for every part, and `auxiliary.combine` reduces the
lines. Every step has a fixed order, so the bits repeat.

A part's number is the position of its first element, with the digits that the wave reduces along squeezed out. Where a
wave holds 16 whole rows, rows 32 to 47 are part 2.
"""

import copy
import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gemmsmith import ir
from gemmsmith.ir import F32, I64, Fragment, Number, Operand, Pointer, Value, functions
from gemmsmith.kernels.access import Place, packed
from gemmsmith.kernels.arguments import Product
from gemmsmith.kernels.epilogue.pairs import traded
from gemmsmith.kernels.epilogue.partial_sums import added
from gemmsmith.kernels.epilogue.sinks import Writer
from gemmsmith.problem import DType, Problem, dtypes
from gemmsmith.problem.epilogue.program import Fold, Reduction
from gemmsmith.solution.epilogue.layouts import lanes_along, wave_digits
from gemmsmith.targets import Digit, Layout
from gemmsmith.targets.layout import count

_MERGES: dict[Fold, Callable[[Number, Number], Number]] = {
    "sum": added,
    "max": lambda a, b: (ir.maximum(a[0], b[0]),),
    "min": lambda a, b: (ir.minimum(a[0], b[0]),),
}
_IDENTITIES: dict[Fold, float] = {"sum": 0, "max": -math.inf, "min": math.inf, "logsumexp": -math.inf}


def other_axis(axis: str) -> str:
    return "mn".replace(axis, "")


def identity(fold: Fold, dtype: DType) -> Number:
    """Return what an element outside the edges counts as."""
    return (ir.constant(_IDENTITIES[fold], ir.register_type(dtype)),) * dtype.parts


def in_pairs(merge: Callable[[Any, Any], Any], terms: Sequence[Any]) -> Any:
    """Merge neighbours, and then their results, so that few steps wait for each other."""
    middle = len(terms) // 2
    return merge(in_pairs(merge, terms[:middle]), in_pairs(merge, terms[middle:])) if middle else terms[0]


class Running:
    """A reduction of the terms so far. A log-sum-exp is kept as the largest term and a sum that is scaled by it."""

    def __init__(self, fold: Fold) -> None:
        self.fold = fold
        self.state: Number = ()

    def add(self, terms: Sequence[Number]) -> None:
        if self.fold != "logsumexp":
            merge, total = _MERGES[self.fold], in_pairs(_MERGES[self.fold], terms)
            self.state = merge(self.state, total) if self.state else total
            return
        values = [value for (value,) in terms]
        largest = (dtypes.F32 if values[0].type is F32 else dtypes.F64).largest
        # The peak stays finite, since the difference of two equal infinities is NaN.
        peak = ir.minimum(ir.maximum(in_pairs(ir.maximum, values), self.state[0] if self.state else -largest), largest)
        total = in_pairs(Value.__add__, [functions.exp(value - peak) for value in values])
        self.state = peak, ir.fma(self.state[1], functions.exp(self.state[0] - peak), total) if self.state else total

    @property
    def result(self) -> Number:
        return (self.state[0] + functions.log(self.state[1]),) if self.fold == "logsumexp" else self.state


def folded(fold: Fold, terms: Sequence[Number]) -> Number:
    running = Running(fold)
    running.add(terms)
    return running.result


@dataclass(frozen=True)
class Partials:
    """One reduction's lines of partial results in the workspace."""

    name: str
    reduction: Reduction
    dtype: DType
    digits: Sequence[Digit]  # Those that a wave reduces along, the widest first.

    @staticmethod
    def of(
        name: str, reduction: Reduction, dtype: DType, layout: Layout, tile: Mapping[str, int], lanes: int
    ) -> "Partials":
        axis = other_axis(reduction.kept)
        return Partials(name, reduction, dtype, wave_digits(layout, axis, lanes, tile[axis]))

    def parts_before(self, position: Any, smaller: Callable[[Any, Any], Any] = ir.minimum) -> Any:
        """Return how many parts start before this position along the reduced axis."""
        for digit in self.digits:
            span = digit.step * digit.size
            position = position // span * digit.step + smaller(position % span, digit.step)
        return position

    def _first_line(self, start: Any, group: Any) -> Any:
        """Groups of rows start anywhere, so each is given lines for one more span than it needs at the least."""
        span = self.digits[0].step * self.digits[0].size if self.digits else 1
        return (start // span + group) * (span // count(self.digits))

    def extents(self, problem: Problem) -> tuple[int, int, int]:
        """Return its batches, its lines in each, and the results in a line."""
        sizes = {"m": problem.m, "n": problem.places}
        kept, is_ragged = self.reduction.kept, problem.type.ragged_axis == "m"
        lines = self.parts_before(sizes[other_axis(kept)], min)
        if is_ragged and kept == "n":
            lines = self._first_line(problem.m, problem.batch)
        return 1 if is_ragged else problem.batch, lines, sizes[kept]

    def address(self, product: Product, part: Operand, position: Operand) -> Value:
        address = ir.param(self.name, I64)
        if product.problem_type.ragged_axis != "m":
            address = address + ir.widen(product.index) * ir.param(f"{self.name}.batch", I64)
        elif self.reduction.kept == "m":
            position = product.start + position
        else:
            part = self._first_line(product.start, product.index) + part
        return address + ir.widen(part) * ir.param(f"{self.name}.line", I64) + ir.widen(position) * self.dtype.bytes


class ReductionWriter(Writer):
    """It stores a row's or column's partial result as soon as it has been given all of that."""

    def __init__(
        self, partials: Partials, product: Product, fragment: Fragment, place: Place, tile: Mapping[str, int]
    ) -> None:
        self.partials, self.product, self.fragment, self.place = partials, product, fragment, place
        self.fold, self.kept = partials.reduction.fold, partials.reduction.kept
        self.terms = len(partials.reduction.terms)
        self.axis = other_axis(self.kept)
        self.lanes = lanes_along(fragment.layout, self.axis, ir.current().target.lanes, tile[self.axis])
        self.missing = Counter(fragment.layout.offsets(self.kept) * self.terms)
        self.running = {offset: Running(self.fold) for offset in self.missing}
        self.is_whole = ir.as_value(place.limit.get(self.axis, tile[self.axis])) >= tile[self.axis]

    def write(self, numbers: Mapping[int, Number], noises: Mapping[int, Value] | None) -> None:
        slots: dict[int, dict[int, Number]] = {}
        for slot, number in numbers.items():
            slots.setdefault(self.fragment.offsets(slot // self.terms)[self.kept], {})[slot] = number
        words = len(identity(self.fold, self.partials.dtype)) * (2 if self.fold == "logsumexp" else 1)
        type = ir.register_type(self.partials.dtype)
        states = {offset: [ir.variable(type, uniform=False) for _ in range(words)] for offset in slots}

        def add(terms_of: Callable[[Mapping[int, Number]], list[Number]]) -> None:
            for offset, own in slots.items():
                running = copy.copy(self.running[offset])
                running.add(terms_of(own))
                for var, value in zip(states[offset], running.state, strict=True):
                    var.set(value)

        # The branch spares most tiles their masks. It also keeps ptxas from putting off the sums, and so spilling.
        with ir.when(self.is_whole):
            add(lambda own: list(own.values()))
        with ir.otherwise():
            add(lambda own: [self._masked(slot, number) for slot, number in own.items()])
        for offset, own in slots.items():
            self.running[offset].state = tuple(map(ir.snapshot, states[offset]))
            self.missing[offset] -= len(own)
        if complete := sorted(offset for offset in slots if not self.missing[offset]):
            self._store({offset: self.running[offset].result for offset in complete})

    def _masked(self, slot: int, number: Number) -> Number:
        is_inside = self.place.holds({self.axis: self.fragment.offsets(slot // self.terms)[self.axis]})
        return tuple(map(functools.partial(ir.select, is_inside), number, identity(self.fold, self.partials.dtype)))

    def _store(self, results: dict[int, Number]) -> None:
        """Two lanes that hold parts of the same results each take on half of them, which halves the exchanges."""
        place, lane = self.place, ir.lane_id()
        origin, is_writer = dict(place.origin), ir.as_value(True)
        for mask, digit in self.lanes.items():
            offsets, is_upper = list(results), lane // mask % 2
            origin[self.axis] = origin[self.axis] - is_upper * digit.step
            lower, upper = offsets[: len(offsets) // 2], offsets[len(offsets) // 2 :]
            if len(lower) == len(upper) and len({high - low for low, high in zip(lower, upper, strict=True)}) == 1:
                origin[self.kept] = origin[self.kept] + is_upper * (upper[0] - lower[0])
                both = {
                    low: [traded(x, y, mask) for x, y in zip(results[low], results[high], strict=True)]
                    for low, high in zip(lower, upper, strict=True)
                }
            else:
                is_writer = is_writer & is_upper.eq(0)
                both = {offset: [(x, ir.exchange_lanes(x, mask)) for x in own] for offset, own in results.items()}
            results = {offset: folded(self.fold, list(zip(*parts, strict=True))) for offset, parts in both.items()}
        first = {axis: place.corner[axis] + origin[axis] for axis in "mn"}
        address = self.partials.address(self.product, self.partials.parts_before(first[self.axis]), first[self.kept])
        dtype, own_place = self.partials.dtype, Place(place.corner, origin, place.limit)
        for offset, result in results.items():
            is_stored = own_place.holds({self.axis: 0, self.kept: offset}) & is_writer
            ir.store(
                Pointer(address, mask=is_stored, immediate=offset * dtype.bytes), packed([result], dtype), dtype.bytes
            )
