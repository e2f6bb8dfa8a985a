"""Block scales and sparse metadata in the ring: the wave that supplies them, and how consumers read them."""

from dataclasses import replace
from typing import NamedTuple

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
CHUNKS_AHEAD = 8  # Unprefetched, 1x128 scales that came from DRAM cost a large product 6% of its cycles on an H100.


def supply_extras(ring: StageRing) -> None:
    """For one wave, which follows the producer round the ring."""
    g, cursor = ring.g, Cursor(ring.g.stages, phase=1)
    if g.solution.dependent_launch:
        ir.await_earlier_kernels()
    for piece in Work(g).pieces():
        for chunk in ir.counted(ir.minimum(piece.chunks, CHUNKS_AHEAD)):
            _prefetch(g, piece, chunk)
        for chunk in ir.counted(piece.chunks, hot=True):
            with ir.when(chunk + CHUNKS_AHEAD < piece.chunks):
                _prefetch(g, piece, chunk + CHUNKS_AHEAD)
            ring.empty(cursor.stage).wait(cursor.phase)
            for name in g.extras:
                _copy(ring, name, _entries(g, name, piece, chunk), cursor.stage)
            ring.full(cursor.stage).arrive_after_copies()
            cursor.advance()
    ir.wait(ir.commit("copy"))


def _entries(g: RingGeometry, name: str, piece: Piece, chunk: Value) -> TileAccess:
    """Seen from each lane's own first entry. K is added last, so that the rest of the address leaves the loop."""
    extra, view, axis = g.extras[name], piece.product.view(name), AXIS_OF[g.kind.operand_of(name)]
    start = {axis: ir.as_value(piece.corner[axis]), "k": piece.chunk_number(chunk) * g.solution.tile_k}
    corner = {each: start[each] // block for each, block in extra.blocks.items()}
    origin = {each: extra.copies.origin(each, ir.lane_id()) for each in corner}
    limit: dict[str, Operand] = {
        each: ir.minimum(ir.ceil_div(piece.product.size(each), block) - corner[each], extra.extents[each])
        - origin[each]
        for each, block in extra.blocks.items()
    }
    address = view.at({axis: corner[axis] + origin[axis], "k": origin["k"]}) + ir.widen(corner["k"]) * view.stride("k")
    here: dict[str, Operand] = dict.fromkeys(corner, 0)
    return TileAccess(replace(view, address=address), extra.copies, Place(here, here, limit), extra.width, wide=True)


def _prefetch(g: RingGeometry, piece: Piece, chunk: Value) -> None:
    """Into L2. Many short lines along K are left out: each serves several chunks, and asking again is dear."""
    for name, extra in g.extras.items():
        access = _entries(g, name, piece, chunk)
        vectors = len(access.vectors.starts)
        for vector in range(vectors) if extra.tensor.fastest != "k" or vectors == 1 else ():
            ir.prefetch(access.pointer(vector))


def _copy(ring: StageRing, name: str, access: TileAccess, stage: Value) -> None:
    """Entries past the tensor's end arrive as zeros."""
    extra = ring.g.extras[name]
    own = sum(extra.copies.origin(axis, ir.lane_id()) * extra.stride(axis) for axis in extra.blocks)
    own = ring.extra_offset(stage, name) + own
    for vector, place in enumerate(access.vectors.starts):
        offset = own + sum(place[axis] * extra.stride(axis) for axis in place)
        ir.copy_to_shared(access.pointer(vector), ring.extras, offset, extra.vector_bytes)


class ScaleKey(NamedTuple):
    side: str
    row: int  # Of the operand, counted from the thread's first.
    block: int  # Of K, within the stage.


def scales_of(g: RingGeometry, register: int, depth: int) -> list[ScaleKey]:
    """The scales of this register of the accumulator, at `depth` into a stage."""
    keys = []
    for side, axis in AXIS_OF.items():
        if scales := g.kind.scales(side):
            span = g.scale_span(side)
            keys.append(ScaleKey(side, g.accumulator.offsets(axis)[register] // span * span, depth // scales.depth))
    return keys


def read_scale(ring: StageRing, piece: Piece, stage: Value, key: ScaleKey) -> Value:
    g, name, axis = ring.g, f"{key.side}_scales", AXIS_OF[key.side]
    extra, row = g.extras[name], g.accumulator.origin(axis, ir.thread_id() % g.tile_threads) + key.row
    if g.solution.tile(axis) % extra.blocks[axis]:
        row = row + ir.as_value(piece.corner[axis]) % extra.blocks[axis]
    place = row // extra.blocks[axis] * extra.stride(axis) + key.block * extra.stride("k")
    return ir.extract(ir.load_shared(ring.extras, ring.extra_offset(stage, name) + place, 4), 0, ir.F32)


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
    return _made_valid(ir.gather(parts, size))


def _made_valid(indices: Value) -> Value:
    """Metadata past an edge arrives as 0b0000, which the PTX ISA leaves undefined. It becomes positions 0 and 1."""
    return indices | (indices >> 1 & 0x44444444 ^ 0x44444444)  # A valid second position below 2 is 1 already.
