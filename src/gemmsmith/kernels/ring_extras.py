"""Block scales and sparse metadata in the ring: the wave that supplies them, and how consumers read them."""

from gemmsmith import ir
from gemmsmith.ir import Bytes, Operand, Value
from gemmsmith.kernels.access import Place, TileAccess
from gemmsmith.kernels.ring import Cursor, StageRing
from gemmsmith.kernels.work import Piece, Work
from gemmsmith.problem.encoding import METADATA_DEPTH
from gemmsmith.solution import RingGeometry
from gemmsmith.solution.tiling import AXIS_OF
from gemmsmith.targets import Layout

POSITIONS_PER_BYTE = 4
ScaleKey = tuple[str, int]  # An operand, and a row of it counted from the thread's first.


def supply_extras(ring: StageRing) -> None:
    """For one wave. It follows the producer round the ring, and never waits for its own copies."""
    g, cursor = ring.g, Cursor(ring.g.stages, phase=1)
    if g.solution.dependent_launch:
        ir.await_earlier_kernels()
    for piece in Work(g).pieces():
        for chunk in ir.counted(piece.chunks, hot=True):
            ring.empty(cursor.stage).wait(cursor.phase)
            for name in g.extras:
                _copy(ring, name, piece, piece.chunk_number(chunk) * g.solution.tile_k, cursor.stage)
            ring.full(cursor.stage).arrive_after_copies()
            cursor.advance()
    ir.wait(ir.commit("copy"))


def _copy(ring: StageRing, name: str, piece: Piece, depth: Value, stage: Value) -> None:
    """Entries past the tensor's end arrive as zeros."""
    extra, product, start = ring.g.extras[name], piece.product, {**piece.corner, "k": depth}
    corner: dict[str, Operand] = {axis: start[axis] // block for axis, block in extra.blocks.items()}
    origin = {axis: extra.copies.origin(axis, ir.lane_id()) for axis in corner}
    limit: dict[str, Operand] = {
        axis: ir.minimum(ir.ceil_div(product.size(axis), block) - corner[axis], extra.extents[axis])
        for axis, block in extra.blocks.items()
    }
    access = TileAccess(product.view(name), extra.copies, Place(corner, origin, limit), extra.width, wide=True)
    own = ring.extra_offset(stage, name) + sum(origin[axis] * extra.stride(axis) for axis in origin)
    for vector, place in enumerate(access.vectors.starts):
        offset = own + sum(place[axis] * extra.stride(axis) for axis in place)
        ir.copy_to_shared(access.pointer(vector), ring.extras, offset, extra.vector_bytes)


def scales_of(g: RingGeometry, register: int) -> list[ScaleKey]:
    """Which of a thread's scales apply to this register of the accumulator."""
    spans = {side: g.scale_span(side) for side in "ab" if g.kind.scales(side)}
    return [(side, g.accumulator.offsets(AXIS_OF[side])[register] // span * span) for side, span in spans.items()]


def read_scales(ring: StageRing, piece: Piece, stage: Value, depth: int, registers: range) -> dict[ScaleKey, Value]:
    """Those that these registers need, at `depth` into the stage."""
    g, found = ring.g, {}
    for side, offset in dict.fromkeys(key for register in registers for key in scales_of(g, register)):
        name, axis = f"{side}_scales", AXIS_OF[side]
        extra, row = g.extras[name], g.accumulator.origin(axis, ir.thread_id() % g.tile_threads) + offset
        if g.solution.tile(axis) % extra.blocks[axis]:
            row = row + ir.as_value(piece.corner[axis]) % extra.blocks[axis]
        place = row // extra.blocks[axis] * extra.stride(axis) + depth // extra.blocks["k"] * extra.stride("k")
        found[side, offset] = ir.extract(ir.load_shared(ring.extras, ring.extra_offset(stage, name) + place, 4), 0, ir.F32)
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
