"""Block scales and sparse metadata in the ring: the wave that supplies them, and how consumers read them."""

import math

from gemmsmith import ir
from gemmsmith.ir import Bytes, Operand, Pointer, Value
from gemmsmith.kernels.ring import Cursor, StageRing
from gemmsmith.kernels.work import Piece, Work
from gemmsmith.problem.encoding import METADATA_DEPTH
from gemmsmith.solution.tiling import AXIS_OF
from gemmsmith.targets import Layout

POSITIONS_PER_BYTE = 4


def supply_extras(ring: StageRing) -> None:
    """For one wave. It follows the producer round the ring, and never waits for its own copies."""
    g, cursor = ring.g, Cursor(ring.g.stages, phase=1)
    if g.solution.dependent_launch:
        ir.await_earlier_kernels()
    for piece in Work(g).pieces():
        for chunk in ir.counted(piece.chunks):
            ring.empty(cursor.stage).wait(cursor.phase)
            for name in g.extras:
                _copy(ring, name, piece, piece.chunk_number(chunk) * g.solution.tile_k, cursor.stage)
            ring.full(cursor.stage).arrive_after_copies()
            cursor.advance()
    ir.wait(ir.commit("copy"))


def _copy(ring: StageRing, name: str, piece: Piece, depth: Value, stage: Value) -> None:
    """Entries past the tensor's end arrive as zeros."""
    extra, product = ring.g.extras[name], piece.product
    (slow, fast), corner = extra.tensor.axes, {**piece.corner, "k": depth}
    count = math.prod(extra.extents.values())
    for first in ir.counted(count, step=extra.width * ring.g.target.lanes):
        entry = first + ir.lane_id() * extra.width
        within = {slow: entry // extra.extents[fast], fast: entry % extra.extents[fast]}
        position: dict[str, Operand] = {axis: corner[axis] // extra.blocks[axis] + within[axis] for axis in within}
        inside = entry < count
        for axis, block in extra.blocks.items():
            inside = inside & (ir.ceil_div(product.size(axis), block) > position[axis])
        offset = ring.extra_offset(stage, name) + entry * extra.tensor.dtype.bytes
        pointer = Pointer(product.view(name).at(position), mask=inside)
        ir.copy_to_shared(pointer, ring.extras, offset, extra.vector_bytes)


def read_scales(ring: StageRing, piece: Piece, stage: Value, depth: int, registers: range) -> list[list[Value]]:
    """For each of these registers of the accumulator, its scales of A and B at `depth` into the stage."""
    g, found = ring.g, list[list[Value]]([] for _ in registers)
    for side in (side for side in "ab" if g.kind.scales(side)):
        name, axis, span = f"{side}_scales", AXIS_OF[side], g.scale_span(side)
        extra, loaded = g.extras[name], dict[int, Value]()
        rows, origin = extra.blocks[axis], g.accumulator.origin(axis, ir.thread_id() % g.tile_threads)
        origin = origin + (ir.as_value(piece.corner[axis]) % rows if g.solution.tile(axis) % rows else 0)
        start = ring.extra_offset(stage, name) + depth // extra.blocks["k"] * extra.stride("k")
        for scales, register in zip(found, registers, strict=True):
            offset = g.accumulator.offsets(axis)[register] // span * span
            if offset not in loaded:
                place = start + (origin + offset) // rows * extra.stride(axis)
                loaded[offset] = ir.extract(ir.load_shared(ring.extras, place, 4), 0, ir.F32)
            scales.append(loaded[offset])
    return found


def read_indices(ring: StageRing, layout: Layout, stage: Value, row: Value, depth: int) -> Value:
    """The positions of the kept values, for the instructions that start at `row` of the tile and at `depth`."""
    g, extra = ring.g, ring.g.extras["metadata"]
    axis, thread = AXIS_OF[g.kind.sparse], ir.thread_id() % g.instruction.d.threads
    kept = layout.origin("k", thread) + layout.renamed({"": "set"}).origin("set", thread) * (g.instruction.k // 2)
    start = ring.extra_offset(stage, "metadata") + (row + layout.origin("m", thread)) * extra.stride(axis)
    start = start + (kept // POSITIONS_PER_BYTE + depth // METADATA_DEPTH) * extra.stride("k")
    size = layout.run("k") // POSITIONS_PER_BYTE if extra.tensor.fastest == "k" else 1
    parts = []
    for register in range(0, layout.registers, size * POSITIONS_PER_BYTE):
        offset = layout.offsets("m")[register] * extra.stride(axis)
        offset += layout.offsets("k")[register] // POSITIONS_PER_BYTE * extra.stride("k")
        parts.append(Bytes(ir.load_shared(ring.extras, start + offset, size), 0))
    return ir.gather(parts, size)
