"""The kernel that dequantises a whole operand once, so that a main loop can take it as a plain one.

A thread takes eight neighbours along K in each of several rows, so that a wave's stores fill whole lines.
"""

import functools
import operator
from collections.abc import Iterator
from dataclasses import replace

from gemmsmith import ir
from gemmsmith.ir import Bytes, Operand, Pointer, Value
from gemmsmith.kernels.access import Place, TileAccess, safe_width
from gemmsmith.kernels.arguments import Product
from gemmsmith.kernels.auxiliary.blocks import Blocks
from gemmsmith.kernels.description import AUXILIARY_THREADS, Call, KernelDescription, Launch, tensor_arguments
from gemmsmith.kernels.operands.decoding import Code, Decoder, Group
from gemmsmith.problem import DType, ProblemType, Tensor
from gemmsmith.problem.orders import order_block, place_of
from gemmsmith.solution.checks import fallback_of
from gemmsmith.solution.operands.fallback import SAFE_CODES
from gemmsmith.solution.operands.plan import AXIS_OF
from gemmsmith.solution.tiling import Tiling
from gemmsmith.targets import Digit, Layout, Target

RUN, ROWS, THREADS_ALONG_K = 8, 8, 32
OUT_OF_RANGE = "out_of_range"  # The argument with the address of the flag that `kernels.fallback` describes.


def decoding_blocks(side: str) -> Blocks:
    axis, down = AXIS_OF[side], AUXILIARY_THREADS // THREADS_ALONG_K
    threads = (Digit("k", THREADS_ALONG_K, RUN), Digit(axis, down, ROWS))
    return Blocks(Layout((Digit("k", RUN), Digit(axis, ROWS)), threads), axis + "k")


def build_decoder(problem_type: ProblemType, target: Target) -> ir.Kernel:
    """Return a kernel that decodes B for no main loop, so it also applies the scale that an epilogue would."""
    dtype = problem_type.factor_types[1]
    with ir.building(f"decode_{problem_type.b.dtype}_{dtype}", target, AUXILIARY_THREADS) as builder:
        decode(problem_type, "b", Tensor(dtype, "nk"), applies_global_scale=problem_type.epilogue.scale_b is not None)
    return builder.finish()


def decode(
    problem_type: ProblemType,
    side: str,
    result: Tensor,
    *,
    applies_global_scale: bool = False,
    checks_range: bool = False,
) -> None:
    """Write the operand to the tensor "packed", whose rows have room for whole runs."""
    blocks = decoding_blocks(side)
    axis = AXIS_OF[side]
    decoder = Decoder.of(problem_type, side)
    batch, place = blocks.place(ir.group_id(), {each: ir.param(each) for each in blocks.axes})
    product = Product(replace(problem_type, batching="strided"), batch)
    rows = list(zip(_codes(product, side, place), _groups(product, side, place, applies_global_scale), strict=True))
    padded = replace(place, limit={axis: place.limit[axis], "k": ir.ceil_div(place.limit["k"], RUN) * RUN})
    target = TileAccess(product.view("packed", result), blocks.layout, padded, RUN, wide=True)
    for row, (codes, group) in enumerate(rows):
        target.store(row, ir.concat([decoder.pair(codes[k], codes[k + 1], group) for k in range(0, RUN, 2)]))
    if checks_range:
        is_out = functools.reduce(operator.or_, (_is_out_of_range(*row, decoder.stored) for row in rows))
        ir.atomic("max", Pointer(ir.param(OUT_OF_RANGE, ir.I64), mask=is_out), ir.constant(1))


def _is_out_of_range(codes: list[Code], group: Group, dtype: DType) -> Value:
    """Say whether a run of MX elements that are not all zero has a scale that is not safe."""
    magnitudes = sum(((1 << (dtype.bits - 1)) - 1) << code.bit for code in codes)
    packed = codes[0].value
    masked = (
        ir.extract(packed, word) & ((magnitudes >> (32 * word)) & 0xFFFFFFFF) for word in range(packed.type.words)
    )
    scale = group.scale.value
    return functools.reduce(operator.or_, masked).ne(0) & ((scale < SAFE_CODES.start) | (scale >= SAFE_CODES.stop))


def _codes(product: Product, side: str, place: Place) -> list[list[Code]]:
    """Load the codes for each of the thread's rows.

    It loads the whole block of a prepacked order that its run lies in.
    """
    view = product.view(side)
    order = product.problem_type.order(side)
    axis = AXIS_OF[side]
    bits = view.tensor.dtype.bits
    span = max(RUN, order_block(order, bits))
    size, run_in_block = span * bits // 8, ir.as_value(place.origin["k"]) % span // RUN

    def in_bytes(position: dict[str, Operand], multiple: int) -> dict[str, Operand]:
        return {axis: position[axis], "k": ir.as_value(position["k"]) // multiple * (multiple * bits // 8)}

    whole = view.tensor.dtype.fills_bytes
    stored = Place(in_bytes(place.corner, span), in_bytes(place.origin, span), in_bytes(place.limit, whole))
    layout = Layout((Digit("k", size), Digit(axis, ROWS)))
    source = TileAccess(view, layout, stored, safe_width(view.tensor, layout), wide=True, cache="constant")
    loaded = [source.load(vector) for vector in range(len(source.vectors.starts))]
    units = [Bytes(loaded[vector], position) for vector, position in source.vectors.place]
    rows = []
    for row in range(ROWS):
        packed = ir.gather(units[row * size : (row + 1) * size], 1)
        if span > RUN:  # Each later run of the block lies one code higher in the same words.
            packed = ir.concat([ir.extract(packed, word) >> (run_in_block * bits) for word in range(size // 4)])
        rows.append([Code(packed, place_of(k, order, bits) * bits) for k in range(RUN)])
    return rows


def _groups(product: Product, side: str, place: Place, applies_global_scale: bool) -> Iterator[Group]:
    scales, axis = product.problem_type.scales(side), AXIS_OF[side]
    assert scales
    first_row, k = (place.corner[each] + place.origin[each] for each in (axis, "k"))

    def entry(name: str, row: int) -> Bytes:
        view, block = product.view(name), ir.as_value(k) // scales.depth
        line = ir.as_value(first_row + row) // scales.rows * scales.interleave + block % scales.interleave
        address: Value = view.at({axis: line, "k": block // scales.interleave})
        pointer = Pointer(address, mask=place.holds({axis: row, "k": 0}))
        return Bytes(ir.load(pointer, view.tensor.dtype.bytes, cache="constant"), 0)

    for row in range(ROWS):
        zero = entry(f"{side}_zeros", row) if scales.zeros else None
        outer = ir.extract(entry(f"scale_{side}", row).value, 0, ir.F32) if applies_global_scale else None
        yield Group(entry(f"{side}_scales", row), zero, outer)


class Decode(KernelDescription):
    def __init__(self, g: Tiling, side: str) -> None:
        self.g, self.side, self.role = g, side, f"decode_{side}"

    def write(self) -> None:
        with ir.when(ir.param("k") > 0):  # With alpha at zero it is launched all the same, and must read nothing.
            g, checks_range = self.g, fallback_of(self.g) is not None
            decode(g.multiplied_as, self.side, g.kernel_type.tensors[self.side], checks_range=checks_range)

    def reserve(self, call: Call) -> None:
        plan = self.g.operands[self.side]
        call.placed[self.side] = call.reserve_tensor(
            plan.tensor, call.sizes_of_copy(self.side), near=not plan.by_engine
        )

    def launches(self, call: Call) -> Iterator[Launch]:
        sizes = call.sizes_of_copy(self.side)
        groups = decoding_blocks(self.side).groups(sizes) * sizes["batch"]
        yield Launch(self.role, groups, call.arguments | tensor_arguments("packed", *call.placed[self.side]))
