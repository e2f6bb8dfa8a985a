"""The quantising kernel. A work-group reads one tile once, and writes it along either axis, or both.

Along the input's contiguous axis a thread holds runs of 16. Otherwise it holds a block of 8 x 8, which gives it a
run along each axis, so turning the tile takes no shared memory. Where a scale serves a whole row, a work-group walks
along its rows twice: for their peaks, and then, from the cache, for their elements.

Arguments: "m" and "n", "x", and for each quantised axis, such as n, "data_n" and "scales_n". Tensors have strides in
bytes, such as "x.m" and "x.batch". A format with no scales has "not_finite", a word that is set if an input is so.
One with zero points has "zeros_n". nvfp4 has "global_scale_n", and "peaks", which a first kernel fills.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from gemmsmith import ir
from gemmsmith.ir import F32, I64, Operand, Pointer, Value
from gemmsmith.kernels.access import Place, TileAccess, safe_width
from gemmsmith.kernels.arguments import View
from gemmsmith.kernels.auxiliary.blocks import Blocks
from gemmsmith.kernels.description import AUXILIARY_THREADS
from gemmsmith.kernels.quantize.elements import encoded
from gemmsmith.kernels.quantize.peaks import Corner, block_peaks, corners, sharing_bits, thread_peaks, thread_reaches
from gemmsmith.kernels.quantize.scaling import BlockScale, block_scale, global_scale, group_scale, unscaled
from gemmsmith.problem import DType, Tensor, dtypes
from gemmsmith.problem.quantization import Quantization
from gemmsmith.problem.weights import HAS_ZERO_POINTS
from gemmsmith.targets import Digit, Layout, Target

RUN, SQUARE = 16, 8
SQUARE_TILE = 128  # Longer blocks are quantised along one axis at a time.
NOT_FINITE = "not_finite"
MAX_PEAKS = 4 * AUXILIARY_THREADS  # Of a matrix. The first kernel has a work-group for each of its "peak_count".
_WHOLE_TILE = {"m": 1 << 30, "n": 1 << 30}


def tile_layout(quantization: Quantization, lanes: int) -> Layout:
    (slow, fast), scaling = quantization.source.axes, quantization.scaling
    if quantization.axes == fast and not (scaling and scaling.rows > 1):
        across, lines = (128, 1) if quantization.scales_whole_rows else (16, 4 if quantization.has_global_scale else 2)
        down = AUXILIARY_THREADS // across
        runs = Digit(fast, 2, across * RUN) if quantization.scales_whole_rows else Digit(slow, lines, down)
        return Layout((Digit(fast, RUN), runs), (Digit(fast, across, RUN), Digit(slow, down)))
    square = Digit(fast, SQUARE), Digit(slow, SQUARE)
    if quantization.scales_whole_rows:  # A narrow strip, so that there are enough work-groups.
        return Layout(square, (Digit(fast, 4, SQUARE), Digit(slow, AUXILIARY_THREADS // 4, SQUARE)))
    # A wave's loads fill cache lines, and its stores along either axis fill sectors.
    down = lanes // 8
    wave = Digit(fast, 8, SQUARE), Digit(slow, down, SQUARE)
    if scaling and scaling.depth > SQUARE_TILE:
        return Layout(square, (*wave, Digit(slow, 32 // down, down * SQUARE)))
    return Layout(square, (*wave, Digit(fast, 2, 8 * SQUARE), Digit(slow, 16 // down, down * SQUARE)))


def covered(quantization: Quantization, sizes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the sizes that work-groups are dealt over."""
    return {**sizes, quantization.axes: 1} if quantization.scales_whole_rows else dict(sizes)


def tiles(quantization: Quantization, target: Target) -> Blocks:
    return Blocks(tile_layout(quantization, target.lanes), quantization.source.axes)


def build_quantizer(quantization: Quantization, target: Target, role: str) -> ir.Kernel:
    """The role is "quantize" or "peaks"."""
    name = f"{role}_{quantization.source.dtype}_{quantization.dtype}_{quantization.axes}"
    with ir.building(name, target, AUXILIARY_THREADS) as builder:
        if target.dependent_launch:
            ir.await_earlier_kernels()
        tile = _Tile(quantization, tiles(quantization, target))
        if role == "peaks":
            tile.store_finite_peak()
        elif quantization.scales_whole_rows:
            tile.quantize_rows()
        else:
            tile.quantize_blocks()
    return builder.finish()


class _Tile:
    def __init__(self, quantization: Quantization, blocks: Blocks) -> None:
        self.quantization, self.blocks, self.layout = quantization, blocks, blocks.layout
        self.sizes: dict[str, Operand] = {axis: ir.param(axis) for axis in "mn"}
        self.batch, self.place = blocks.place(ir.group_id(), covered(quantization, self.sizes))

    def store_finite_peak(self) -> None:
        """The work-groups of one matrix take its tiles in turn."""
        self.batch, turn = ir.group_id() // ir.param("peak_count"), ir.group_id() % ir.param("peak_count")
        count = ir.as_value(self.blocks.count("m", self.sizes["m"]) * self.blocks.count("n", self.sizes["n"]))
        peak = ir.variable(ir.constant(0, F32), uniform=False)
        for start in ir.counted(ir.maximum(count - turn, 0), step=MAX_PEAKS):
            magnitudes = (ir.unary("fabs", each) for each in self._load(self.blocks.place(start + turn, self.sizes)[1]))
            finite = (ir.select(each < math.inf, each, 0.0) for each in magnitudes)
            peak.set(functools.reduce(ir.maximum, finite, ir.snapshot(peak)))
        (total,) = block_peaks(self.layout, _WHOLE_TILE, {(): ir.snapshot(peak)}).values()
        address = ir.param("peaks", I64) + ir.widen(ir.group_id()) * 4
        ir.store(Pointer(address, mask=ir.thread_id().eq(0)), ir.extract(total, 0), 4)

    @functools.cached_property
    def _outer(self) -> Value | None:
        """nvfp4's global scale. The work-group of a matrix's first tile stores it."""
        if not self.quantization.has_global_scale:
            return None
        first, count = ir.thread_id() * 4, ir.param("peak_count")
        address = ir.param("peaks", I64) + ir.widen(self.batch * count + first) * 4
        four = ir.load(Pointer(address, mask=first < count), 16)
        own = functools.reduce(ir.maximum, (ir.extract(four, index, F32) for index in range(4)))
        outer = global_scale(*block_peaks(self.layout, _WHOLE_TILE, {(): own}).values())
        is_first = (ir.thread_id() | self.place.corner["m"] | self.place.corner["n"]).eq(0)
        for axis in self.quantization.axes:
            view = self._view(f"global_scale_{axis}", Tensor(dtypes.F32, ""))
            ir.store(Pointer(view.at({}), mask=is_first), ir.extract(outer, 0), 4)
        return outer

    def _peaks(self, block: dict[str, int], values: Sequence[Value]) -> dict[Corner, Value]:
        has_zeros = self.quantization.dtype in HAS_ZERO_POINTS
        return (thread_reaches if has_zeros else thread_peaks)(self.layout, block, values)

    def quantize_blocks(self) -> None:
        values, scaling = self._load(self.place), self.quantization.scaling
        for output in self.quantization.outputs:
            if scaling:
                block = dict(zip(output.axes, (scaling.rows, scaling.depth), strict=True))
                scales = self._scales(output, block, self._peaks(block, values))
                self._store(output, self.place, values, [scales[corner] for corner in corners(self.layout, block)])
            else:
                self._store(output, self.place, values, [unscaled()] * len(values))
        if not scaling:
            (peak,) = thread_peaks(self.layout, _WHOLE_TILE, values).values()
            ir.store(Pointer(ir.window(ir.param(NOT_FINITE, I64)), mask=~(peak < math.inf)), ir.constant(1), 4)

    def quantize_rows(self) -> None:
        (output,) = self.quantization.outputs
        block = dict(zip(output.axes, (1, self.layout.extent(output.fastest)), strict=True))
        zero = ir.constant(0, F32)
        peaks = {
            corner: ir.variable(zero, uniform=False) for corner in self._peaks(block, [zero] * self.layout.registers)
        }
        for place in self._along(output.fastest):
            for corner, peak in self._peaks(block, self._load(place)).items():
                peaks[corner].set(ir.maximum(peaks[corner], peak))
        scales = self._scales(output, block, {corner: ir.snapshot(peak) for corner, peak in peaks.items()})
        for place in self._along(output.fastest):
            self._store(output, place, self._load(place), [scales[corner] for corner in corners(self.layout, block)])

    def _along(self, axis: str) -> Iterator[Place]:
        place = self.place
        for start in ir.counted(self.sizes[axis], step=self.layout.extent(axis)):
            yield Place({**place.corner, axis: start}, place.origin, {**place.limit, axis: self.sizes[axis] - start})

    def _view(self, name: str, tensor: Tensor) -> View:
        address = ir.param(name, I64) + ir.widen(self.batch) * ir.param(f"{name}.batch", I64)
        return View(tensor, address, lambda axis: ir.param(f"{name}.{axis}", I64))

    def _load(self, place: Place) -> list[Value]:
        """Load the registers of the layout, in f32. Those past an edge are zero."""
        source = self.quantization.source
        width = safe_width(source, self.layout)
        access = TileAccess(self._view("x", source), self.layout, place, width, source.far, cache="constant")
        loaded = [access.load(vector) for vector in range(len(access.vectors.starts))]
        return [ir.convert(ir.unpack(loaded[vector], at, source.dtype), F32) for vector, at in access.vectors.place]

    def _scales(self, output: Tensor, block: dict[str, int], own: Mapping[Corner, Value]) -> dict[Corner, BlockScale]:
        """Work out each block's scale. The first of the threads that share a block stores it."""
        scaling, place = self.quantization.scaling, self.place
        assert scaling
        is_first = (ir.thread_id() & sum(sharing_bits(self.layout, block))).eq(0)
        peaks, scales = block_peaks(self.layout, block, own), {}
        for corner in dict.fromkeys(corners(self.layout, block)):
            scale = scales[corner] = self._scale(peaks, corner, scaling.dtype)
            start = dict(zip(block, corner, strict=True))
            entry = {axis: (place.corner[axis] + place.origin[axis] + start[axis]) // block[axis] for axis in block}
            for name, dtype, stored in (
                ("scales", scaling.dtype, scale.stored),
                ("zeros", dtypes.U8, scale.zero_point),
            ):
                if stored is not None:
                    view = self._view(f"{name}_{output.fastest}", Tensor(dtype, output.axes, strided=True))
                    ir.store(Pointer(view.at(entry), mask=is_first & place.holds(start)), stored, dtype.bytes)
        return scales

    def _scale(self, peaks: Mapping[Corner, Value], corner: Corner, scale_type: DType) -> BlockScale:
        dtype = self.quantization.dtype
        if dtype in HAS_ZERO_POINTS:
            return group_scale(peaks[*corner, 1], peaks[*corner, -1], dtype, scale_type, None)
        if scale_type in (dtypes.E8M0, dtypes.F32):
            return block_scale(peaks[corner], dtype, scale_type)
        return group_scale(peaks[corner], None, dtype, scale_type, self._outer)

    def _store(self, output: Tensor, place: Place, values: Sequence[Value], scales: Sequence[BlockScale]) -> None:
        dtype, along = self.quantization.dtype, output.fastest
        density = Fraction(dtype.bits, 8)
        runs = self.layout.vectors(output.axes, self.layout.run(along))

        def in_bytes(position: dict[str, Operand]) -> dict[str, Operand]:
            return {**position, along: position[along] // density.denominator * density.numerator}

        run_bytes = dtype.bytes_of(runs.width)
        width = math.gcd(run_bytes, output.aligned_elements, output.whole_elements)
        view = self._view(f"data_{along}", output)
        whole = Place(*map(in_bytes, (place.corner, place.origin, place.limit)))
        for start, members in zip(runs.starts, runs.members, strict=True):
            scale = scales[members[0]]
            stored = encoded([scale.divided(values[each]) for each in members], dtype, scale.is_finite)
            origin = {axis: whole.origin[axis] + offset for axis, offset in in_bytes(dict(start)).items()}
            run = TileAccess(view, Layout((Digit(along, run_bytes),)), replace(whole, origin=origin), width, output.far)
            for vector, own in enumerate(run.vectors.members):
                run.store(vector, ir.gather([stored[byte] for byte in own], 1))
