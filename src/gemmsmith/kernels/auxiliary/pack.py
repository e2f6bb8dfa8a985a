"""The kernel that copies an operand into the form that the main loop reads best."""

import math
from collections.abc import Iterator
from dataclasses import replace

from gemmsmith import ir
from gemmsmith.ir import Bytes, Value
from gemmsmith.kernels.access import TileAccess, interior_width, safe_width
from gemmsmith.kernels.arguments import Product
from gemmsmith.kernels.auxiliary.blocks import Blocks
from gemmsmith.kernels.description import AUXILIARY_THREADS, Call, KernelDescription, Launch, tensor_arguments
from gemmsmith.kernels.epilogue.output import whole_vectors
from gemmsmith.kernels.operands.conversion import converted
from gemmsmith.solution.tiling import Tiling
from gemmsmith.targets import MAX_ACCESS_BYTES, Digit, Layout


def packing_blocks(g: Tiling, side: str) -> Blocks:
    source, result = g.problem_type.tensors[side], g.kernel_type.tensors[side]
    slow, fast = source.axes
    run = max(math.gcd(source.aligned_elements, source.whole_elements), 4 // result.dtype.bytes)
    if source.fastest == result.fastest:
        layout = Layout(
            (Digit(fast, run), Digit(slow, 8, AUXILIARY_THREADS // 64)),
            (Digit(fast, 64, run), Digit(slow, AUXILIARY_THREADS // 64)),
        )
    else:  # A thread turns a small block, so that its loads and its stores both fill whole sectors.
        run = min(run, max(1, 4 // source.dtype.bytes))
        lines = MAX_ACCESS_BYTES // result.dtype.bytes
        thread = (Digit(fast, 8, run), Digit(slow, 8, lines), Digit(fast, AUXILIARY_THREADS // 64, 8 * run))
        layout = Layout(
            (Digit(fast, run), Digit(slow, lines), Digit(fast, max(1, 16 // (run * lines)), 32 * run)), thread
        )
    return Blocks(layout, source.axes)


def pack(g: Tiling, side: str) -> None:
    """Copy an operand into the workspace with aligned rows, in the order and type that the main loop reads."""
    with ir.when(ir.param("k") > 0):  # With alpha at zero it is launched all the same, and must read nothing.
        _pack_block(g, side)


def _pack_block(g: Tiling, side: str) -> None:
    blocks, result = packing_blocks(g, side), g.kernel_type.tensors[side]
    layout = blocks.layout
    batch, place = blocks.place(ir.group_id(), {axis: ir.param(axis) for axis in blocks.axes})
    product = Product(replace(g.problem_type, batching="strided"), batch)
    view = product.view(side)
    width = 1 if _is_spaced(g, side) else safe_width(view.tensor, layout)
    source = TileAccess(view, layout, place, width, view.tensor.far or bool(view.indices), cache="constant")
    loaded = [_load(source, vector, batch) for vector in range(len(source.vectors.starts))]
    elements = [Bytes(loaded[vector], position * view.tensor.dtype.bytes) for vector, position in source.vectors.place]
    elements = converted(elements, g.problem_type, side, g.multiplied_type(side))
    padded = replace(place, limit=whole_vectors(place.limit, replace(result, whole=MAX_ACCESS_BYTES)))
    matrices = Product(replace(product.problem_type, contraction=None), batch)
    target = TileAccess(matrices.view("packed", result), layout, padded, interior_width(result, layout), wide=True)
    for vector, members in enumerate(target.vectors.members):
        target.store(vector, ir.gather([elements[member] for member in members], result.dtype.bytes))


def _is_spaced(g: Tiling, side: str) -> bool:
    """Say whether neighbours in memory lie apart along K."""
    return side == "b" and g.problem_type.contraction is not None and g.problem_type.contraction.interleave > 1


def _load(source: TileAccess, vector: int, batch: Value) -> Value:
    """What lies in a contraction's padding is zero."""
    if not (indices := source.view.indices):
        return source.load(vector)
    place, start = source.place, source.vectors.starts[vector]
    position = {axis: place.corner[axis] + place.origin[axis] + start[axis] for axis in start}
    pointer = source.pointer(vector).masked(indices.is_inside({"batch": batch, **position}))
    return ir.load(pointer, source.size, cache=source.cache)


class Pack(KernelDescription):
    def __init__(self, g: Tiling, side: str) -> None:
        self.g, self.side, self.role = g, side, f"pack_{side}"

    def write(self) -> None:
        pack(self.g, self.side)

    def reserve(self, call: Call) -> None:
        plan, sizes = self.g.operands[self.side], call.sizes_of_copy(self.side)
        call.placed[self.side] = call.reserve_tensor(plan.tensor, sizes, near=not plan.by_engine)
        if call.problem.type.contraction:
            call.arguments[f"{self.side}.batched"] = 1

    def launches(self, call: Call) -> Iterator[Launch]:
        sizes = call.sizes_of_copy(self.side)
        groups = packing_blocks(self.g, self.side).groups(sizes) * sizes["batch"]
        yield Launch(self.role, groups, call.arguments | tensor_arguments("packed", *call.placed[self.side]))
