"""From a fragment of finished sums to the outputs in memory, for every kernel and layout.

Registers go through in batches. The inputs of the next batch are requested before this one is
computed, so their latency hides behind it, and only two batches are ever in registers.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import and_

from gemmsmith import ir
from gemmsmith.ir import Fragment, Number, Operand, Value
from gemmsmith.ir.fold import split_constant
from gemmsmith.kernels.access import Place, TileAccess
from gemmsmith.kernels.arguments import Product, View
from gemmsmith.kernels.epilogue.columns import ColumnAccess, is_mapped, vector_width
from gemmsmith.kernels.epilogue.formulas import Formulas, noise
from gemmsmith.kernels.epilogue.inputs import Inputs
from gemmsmith.kernels.epilogue.quantizing import QuantizingWriter
from gemmsmith.kernels.epilogue.reductions import Partials, ReductionWriter
from gemmsmith.kernels.epilogue.run_time import InputForms, is_given
from gemmsmith.kernels.epilogue.sinks import DirectWriter, LargestWriter, Writer
from gemmsmith.problem import DType, Tensor
from gemmsmith.problem.epilogue.columns import part_name
from gemmsmith.problem.epilogue.program import Program, numbered
from gemmsmith.solution import Solution
from gemmsmith.targets import Layout

BATCH_WORDS = 32
LEAST_LOOPED_REGISTERS = 64


def scalar(name: str, dtype: DType) -> Number:
    type = ir.register_type(dtype)
    return tuple(ir.param(name + suffix, type) for suffix in ("", ".imag")[: dtype.parts])


def places_of(product: Product, axis: str) -> Value:
    """Return the product's size along this axis, with a pair of columns counted as one."""
    return product.size(axis) // (2 if axis == "n" and product.problem_type.epilogue.pairs else 1)


@dataclass(frozen=True, kw_only=True)
class TileEpilogue:
    """Applies `program` to one tile of `product`. Along N everything counts places."""

    product: Product
    program: Program
    compute_type: DType
    corner: dict[str, Operand]
    limit: dict[str, Operand]
    tile: Mapping[str, int]  # Its extents. Each corner is a multiple of them, plus one of the fragment's own.
    wide: bool
    store_width: int = 0
    atomic: bool = False
    d: View | None = None  # Somewhere else than the problem's D.
    known: Mapping[str, float] = field(default_factory=dict)  # Scalars that every call must give this value.
    caches: Mapping[str, ir.Cache] = field(default_factory=dict)

    def _scalar(self, name: str) -> Number:
        if name not in self.known:
            return scalar(name, self.compute_type)
        type = ir.register_type(self.compute_type)
        parts = (int(self.known[name]) if type is ir.I32 else self.known[name], 0)
        return tuple(ir.constant(part, type) for part in parts[: self.compute_type.parts])

    def _tensor(self, name: str) -> Tensor:
        if name == "d":
            return self.d.tensor if self.d else self.product.problem_type.d
        return self.product.problem_type.tensors[name]

    def _view(self, name: str) -> View:
        return self.d if name == "d" and self.d else self.product.view(name)

    def _width(self, name: str, fragment: Fragment, *, interior: bool) -> int:
        tensor = self._tensor(name)
        interior = interior and not self.product.problem_type.contraction  # Its fastest index ends inside a tile too.
        width = vector_width(tensor, self.program.columns_of(name), fragment.layout, interior=interior)
        is_limited = len(tensor.axes) == 2 and not tensor.dtype.is_sub_byte
        return 1 if self.atomic and name == "d" else math.gcd(width, self.store_width if is_limited else 0)

    def apply(self, fragment: Fragment, tile: Mapping[str, int], *, loops_on_edge: bool = False) -> None:
        """Through direct stores. A tile inside the edges gets its own code, if its vectors can be longer.

        The code for the other tiles is then by far the longest of the kernel, unless it `loops_on_edge`.
        """
        if self._width("d", fragment, interior=True) == self._width("d", fragment, interior=not self.limit):
            return self.apply_with(fragment, {})
        with ir.when(reduce(and_, (ir.as_value(limit) >= tile[axis] for axis, limit in self.limit.items()))):
            ir.section("store a whole tile")
            replace(self, limit={}).apply_with(fragment, {})
        with ir.otherwise():
            ir.section("store a tile on the edge")
            spans_registers = self.program.reductions or any(sink.blocks for sink in self.program.sinks.values())
            if loops_on_edge and fragment.layout.registers >= LEAST_LOOPED_REGISTERS and not spans_registers:
                self._apply_in_slices(fragment)
            else:
                self.apply_with(fragment, {})
        return None

    def _apply_in_slices(self, fragment: Fragment) -> None:
        most = BATCH_WORDS * 4 // max(4, fragment.dtype.bytes) // len(self.program.sums)
        for part, shift in fragment.in_slices(most, self._tensor("d").fastest):
            with ir.when(reduce(and_, (ir.as_value(limit) > shift[axis] for axis, limit in self.limit.items()))):
                self.apply_with(part, {})

    def reads(self, name: str) -> Value:
        """C is not read when beta is zero. That is compared as a number, so -0.0 is zero too."""
        is_read = is_given(self.product, name) & (name != "c")
        for part in scalar("beta", self.compute_type) if name == "c" else ():
            is_read = is_read | part.ne(0)
        return is_read

    def access(self, name: str, fragment: Fragment) -> TileAccess:
        place = Place(self.corner, fragment.origin, self.limit)
        # A matrix may be the same memory as D.
        is_constant = len(self._tensor(name).axes) < 2 and name in self.program.inputs
        access = self.access_at(name, fragment.layout, place, self._width(name, fragment, interior=not self.limit))
        return replace(access, cache="constant" if is_constant else self.caches.get(name, ""))

    def access_at(self, name: str, layout: Layout, place: Place, width: int) -> TileAccess:
        view, columns = self._view(name), self.program.columns_of(name)
        if not is_mapped(view.tensor, columns):
            return TileAccess(view, layout, place, width, self.wide, self.reads(name))
        places = places_of(self.product, "n")
        return ColumnAccess(view, layout, place, width, is_open=self.reads(name), columns=columns, places=places)

    def apply_with(
        self, fragment: Fragment, stores: Mapping[str, Writer], batches: Sequence[Sequence[int]] | None = None
    ) -> None:
        """An element of the fragment is all the program's sums. Outputs not in `stores` are stored directly."""
        program, type = self.program, ir.register_type(self.compute_type)
        names = sorted(program.sinks, key=lambda name: (name not in stores, program.sinks[name].is_largest))
        writers = {name: self._writer(name, fragment, stores.get(name)) for name in (*names, *program.reductions)}
        forms = InputForms(self.product, {name: self.access(name, fragment) for name in program.inputs}, type)
        program, inputs = forms.with_optional_gate(program), Inputs(program, forms.accesses, type)
        scalars = {name: self._scalar(name) for name in program.scalars}
        batches = batches or self._batches(fragment)
        inputs.request(batches[0], keep=())
        for batch, following in zip(batches, [*batches[1:], ()], strict=True):
            inputs.request(following, keep=batch)
            values = [{**scalars, **forms.chosen(inputs.at(at)), **self._own(fragment, at, type)} for at in batch]
            results = dict(zip(batch, Formulas(type).run(program, values), strict=True))
            for name, writer in writers.items():
                sink = program.sinks.get(name)
                parts = len(sink.parts if sink else program.reductions[name].terms)
                numbers = {
                    register * parts + part: result[part_name(name, part)]
                    for register, result in results.items()
                    for part in range(parts)
                }
                is_stochastic = sink and sink.is_stochastic
                writer.write(numbers, {each: self._noise(fragment, each) for each in batch} if is_stochastic else None)
            ir.forget_subexpressions()
        for writer in writers.values():
            writer.finish()

    def _own(self, fragment: Fragment, register: int, type: ir.Type) -> dict[str, Number]:
        """Return the element's sums, and those of its positions that the program reads."""
        values = [ir.convert(value, type) for value in fragment.element(register)]
        size = self.compute_type.parts
        own = {name: tuple(values[index * size : (index + 1) * size]) for index, name in enumerate(self.program.sums)}
        offsets = fragment.offsets(register)
        for name in self.program.positions:
            axis = "m" if name == "row" else "n"
            position = ir.as_value(self.corner[axis]) + fragment.origin[axis] + offsets[axis]
            if axis == self.product.problem_type.ragged_axis:
                position = position + self.product.start
            base, further = split_constant(numbered(name, position))  # Adding as floats spares conversions.
            own[name] = (ir.constant(further, type) if base is None else ir.convert(base, type) + float(further),)
        return own

    def _writer(self, name: str, fragment: Fragment, store: Writer | None) -> Writer:
        program, place = self.program, Place(self.corner, fragment.origin, self.limit)
        if reduction := program.reductions.get(name):
            lanes = ir.current().target.lanes
            partials = Partials.of(name, reduction, self.compute_type, fragment.layout, self.tile, lanes)
            return ReductionWriter(partials, self.product, fragment, place, self.tile)
        if program.sinks[name].is_largest:
            return LargestWriter(name, fragment, place, ir.register_type(self.compute_type))
        store = store or DirectWriter(self.access(name, fragment), atomic=self.atomic)
        if not (blocks := program.sinks[name].blocks):
            return store
        return QuantizingWriter(
            inner=store,
            dtype=self._tensor(name).dtype,
            scales=self._view(blocks.scales),
            length=blocks.length,
            columns=program.columns_of(name),
            places=places_of(self.product, "n"),
            fragment=fragment,
            place=place,
        )

    def _batches(self, fragment: Fragment) -> list[list[int]]:
        program = self.program
        matrices = sum(program.columns_of(name).parts for name, each in program.inputs.items() if len(each.axes) == 2)
        size = max(1, ((BATCH_WORDS * 4 // self.compute_type.bytes) >> min(matrices, 2)) // len(program.sums))
        order = [members[0] for members in fragment.layout.vectors(self._tensor("d").axes, 1).members]
        return [order[start : start + size] for start in range(0, len(order), size)]

    def _noise(self, fragment: Fragment, register: int) -> Value:
        offsets = fragment.offsets(register)
        place = (self.corner[axis] + fragment.origin[axis] + offsets[axis] for axis in "mn")
        return noise(ir.param("seed"), self.product.index, *place)


def cache_policies(solution: Solution) -> dict[str, ir.Cache]:
    """Return what the solution asks for each of the epilogue's tensors."""
    return {name: solution.of("cache", name) for name in ("c", "d", "aux")}
