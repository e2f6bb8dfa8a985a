"""The kernels around a product of 16-bit pieces: those that cut the operands, and the one that finishes complex sums.

They see the problem as the caller stated it. `solution.operands.pieces` describes what they leave in the workspace.
"""

from collections.abc import Iterator
from dataclasses import replace

from gemmsmith import ir
from gemmsmith.ir import F32, Fragment, Number, Operand, Pointer, Value
from gemmsmith.kernels.access import Place, TileAccess, numbers_in, safe_width
from gemmsmith.kernels.arguments import Product
from gemmsmith.kernels.auxiliary.blocks import Blocks
from gemmsmith.kernels.description import AUXILIARY_THREADS, Call, KernelDescription, Launch, tensor_arguments
from gemmsmith.kernels.epilogue.tile import TileEpilogue
from gemmsmith.kernels.operands.pieces import finite_or_zero, pieces_of, row_factors
from gemmsmith.kernels.quantize.peaks import block_peaks, corners, sharing_bits, thread_peaks
from gemmsmith.problem import Tensor, dtypes
from gemmsmith.problem.piece_schemes import Scheme
from gemmsmith.solution.operands.pieces import ROW_SCALES, term_depth
from gemmsmith.solution.operands.plan import AXIS_OF
from gemmsmith.solution.tiling import Tiling
from gemmsmith.targets import MAX_ACCESS_BYTES, Digit, Layout

RUN = 8  # Pieces in one store.


class Cut(KernelDescription):
    """A work-group walks along a strip of rows. If they are scaled it does so twice, first for their peaks."""

    def __init__(self, g: Tiling, side: str, scheme: Scheme) -> None:
        self.g, self.side, self.scheme, self.role = g, side, scheme, f"pieces_{side}"
        self.axis, self.source = AXIS_OF[side], g.asked_type.tensors[side]
        self.parts = self.source.dtype.parts
        self.copies = self.parts if side == "b" else 1  # The rows that each of the source's becomes.
        self.blocks = Blocks(self._layout(), self.axis + "k")

    def _layout(self) -> Layout:
        run = Digit("k", RUN // self.parts)
        if self.source.fastest == "k":
            return Layout((run,), (Digit("k", 128, run.size), Digit(self.axis, AUXILIARY_THREADS // 128)))
        rows = MAX_ACCESS_BYTES // self.source.dtype.bytes
        threads = Digit(self.axis, 4, rows), Digit("k", AUXILIARY_THREADS // 4, run.size)
        return Layout((run, Digit(self.axis, rows)), threads)

    def write(self) -> None:
        layout, rows = self.blocks.layout, ir.param("rows")
        batch, strip = self.blocks.place(ir.group_id(), {self.axis: rows, "k": 1})
        product = Product(replace(self.g.asked_type, batching="strided"), batch)
        factors = self._factors(product, strip) if self.scheme.is_scaled else {}
        result = product.view("pieces", self.g.problem_type.tensors[self.side])
        depth = ir.param("term_depth")
        runs = layout.vectors(self.axis + "k", layout.run("k"))
        for start in ir.counted(depth // self.parts, step=layout.extent("k")):
            numbers = self._load(product, strip, start)
            for first, members in zip(runs.starts, runs.members, strict=True):
                row = strip.corner[self.axis] + strip.origin[self.axis] + first[self.axis]
                along = (start + strip.origin["k"]) * self.parts
                is_inside = (ir.as_value(row) < rows) & (along < depth)
                for copy, values in enumerate(self._real_rows([numbers[each] for each in members])):
                    address = result.at({self.axis: row * self.copies + copy, "k": along})
                    self._store(Pointer(address, mask=is_inside), values, factors.get(first[self.axis]))

    def _load(self, product: Product, strip: Place, start: Value) -> list[Number]:
        """Those past an edge are zero. With alpha at zero, "k" is too, and nothing is read."""
        layout, corner = self.blocks.layout, {**strip.corner, "k": start}
        place = Place(corner, strip.origin, {axis: ir.param(axis) - corner[axis] for axis in corner})
        width = safe_width(self.source, layout)
        access = TileAccess(product.view(self.side), layout, place, width, self.source.far, cache="constant")
        loaded = [access.load(vector) for vector in range(len(access.vectors.starts))]
        return [numbers_in(loaded[vector], at, self.source.dtype) for vector, at in access.vectors.place]

    def _real_rows(self, numbers: list[Number]) -> list[list[Value]]:
        if self.parts == 1:
            return [[real for (real,) in numbers]]
        is_conjugate = self.g.asked_type.conjugate_a if self.side == "a" else self.g.asked_type.conjugate_b
        pairs = [(real, -imaginary if is_conjugate else imaginary) for real, imaginary in numbers]
        if self.side == "a":
            return [[part for pair in pairs for part in pair]]
        return [[part for re, im in pairs for part in (re, -im)], [part for re, im in pairs for part in (im, re)]]

    def _store(self, first: Pointer, values: list[Value], factor: Value | None) -> None:
        pieces = pieces_of(values, factor, self.scheme)
        term_bytes = ir.widen(ir.param("term_depth")) * 2
        for index, term in enumerate(self.scheme.terms):
            value = pieces.finite[term[self.side == "b"]] if any(term) else pieces.leading
            ir.store(replace(first, base=first.base + term_bytes * index), value, 2 * RUN)

    def _factors(self, product: Product, strip: Place) -> dict[int, Value]:
        """Return the factor for each of the thread's rows, by its offset.

        What undoes them is stored for the epilogue.
        """
        layout = self.blocks.layout
        block = {self.axis: 1, "k": layout.extent("k")}
        zero = ir.constant(0, F32)
        peaks = {corner: ir.variable(zero, uniform=False) for corner in dict.fromkeys(corners(layout, block))}
        for start in ir.counted(ir.param("k"), step=layout.extent("k")):
            for parts in zip(*self._load(product, strip, start), strict=True):
                for corner, peak in thread_peaks(layout, block, [*map(finite_or_zero, parts)]).items():
                    peaks[corner].set(ir.maximum(peaks[corner], peak))
        roots, factors = product.view("roots", Tensor(dtypes.F32, self.axis)), {}
        is_first = (ir.thread_id() & sum(sharing_bits(layout, block))).eq(0)
        for (offset, _), peak in block_peaks(
            layout, block, {at: ir.snapshot(each) for at, each in peaks.items()}
        ).items():
            factors[offset], root = row_factors(peak)
            row = ir.as_value(strip.corner[self.axis] + strip.origin[self.axis] + offset)
            for copy in range(self.copies):
                address = roots.at({self.axis: row * self.copies + copy})
                ir.store(Pointer(address, mask=is_first & (row < ir.param("rows"))), ir.extract(root, 0), 4)
        return factors

    def reserve(self, call: Call) -> None:
        tensors = self.g.problem_type.tensors
        for name in (self.side, *[ROW_SCALES[self.side]] * self.scheme.is_scaled):
            near = name == self.side and not self.g.operands[name].by_engine
            call.place(name, call.reserve_tensor(tensors[name], call.sizes_of_copy(self.side), near=near))

    def launches(self, call: Call) -> Iterator[Launch]:
        sizes = call.sizes_of_copy(self.side)
        rows = sizes[self.axis] // self.copies  # With those that only pad the sums, which become zeros.
        arguments = {**call.asked_arguments, "rows": rows, "term_depth": term_depth(call.asked)}
        arguments |= tensor_arguments("pieces", *call.placed[self.side])
        if self.scheme.is_scaled:
            arguments |= tensor_arguments("roots", *call.placed[ROW_SCALES[self.side]])
        yield Launch(self.role, self.blocks.groups({self.axis: rows, "k": 1}) * sizes["batch"], arguments)


class FinishComplex(KernelDescription):
    """It reads the real product's neighbouring sums as complex numbers, and applies the epilogue."""

    role = "complex"
    _SUMS = Tensor(dtypes.C64, "mn")
    _BLOCKS = Blocks(
        Layout((Digit("n", 2), Digit("m", 4)), (Digit("n", 32, 2), Digit("m", AUXILIARY_THREADS // 32, 4))), "mn"
    )

    def __init__(self, g: Tiling) -> None:
        self.g = g

    def write(self) -> None:
        asked, layout = self.g.asked_type, self._BLOCKS.layout
        batch, place = self._BLOCKS.place(ir.group_id(), {axis: ir.param(axis) for axis in "mn"})
        product = Product(asked, batch)
        view = product.view("sums", self._SUMS)
        padded: dict[str, Operand] = {**place.limit, "n": place.limit["n"] + 1}
        access = TileAccess(view, layout, replace(place, limit=padded), 2, wide=True)
        loaded = [access.load(vector) for vector in range(len(access.vectors.starts))]
        sums = [numbers_in(loaded[vector], at, dtypes.C64) for vector, at in access.vectors.place]
        TileEpilogue(
            product=product,
            program=asked.epilogue.program,
            compute_type=asked.compute_type,
            corner=place.corner,
            limit=place.limit,
            tile=(extents := {axis: layout.extent(axis) for axis in "mn"}),
            wide=True,
        ).apply(Fragment(layout, dtypes.C64, place.origin, sums.__getitem__), extents)

    def reserve(self, call: Call) -> None:
        near = self.g.solution.buffer_store
        call.place("d", call.reserve_tensor(self.g.problem_type.d, call.problem.sizes, near=near))

    def launches(self, call: Call) -> Iterator[Launch]:
        arguments = call.asked_arguments | tensor_arguments("sums", *call.placed["d"])
        yield Launch(self.role, self._BLOCKS.groups(call.asked.sizes) * call.asked.batch, arguments)
