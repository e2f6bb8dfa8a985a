"""Block scales and sparse metadata in the ring: the wave that supplies them, and how consumers read them."""

from dataclasses import replace
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.ir import Bytes, Operand, Value
from gemmsmith.ir.asynchronous import copy_line
from gemmsmith.kernels.access import Place, TileAccess
from gemmsmith.kernels.operands.scales import decoded_scale, entries_along, entry_of
from gemmsmith.kernels.scheduler.work import Work, WorkItem
from gemmsmith.kernels.specialized.ring import Cursor, StageRing
from gemmsmith.problem.encoding import METADATA_DEPTH
from gemmsmith.solution import SpecializedGeometry
from gemmsmith.solution.operands.plan import AXIS_OF
from gemmsmith.targets import Layout

POSITIONS_PER_BYTE = 4


def supply_scales_and_metadata(ring: StageRing) -> None:
    """Fill each stage's scales and metadata. One wave runs this, and follows the producer round the ring."""
    g, cursor = ring.g, Cursor(ring.g.stages, phase=1)
    if g.solution.dependent_launch:
        ir.await_earlier_kernels()
    for item in Work(g).work_items():
        for chunk in ir.counted(item.chunks, hot=True):
            ring.empty(cursor.stage).wait(cursor.phase)
            for name, tile in g.supplied.items():
                for half in range(tile.halves):
                    _copy(ring, name, half, item, chunk, cursor.stage)
            ring.full(cursor.stage).arrive_after_copies()
            cursor.advance()
    ir.wait(ir.commit("copy"))


def _copy(ring: StageRing, name: str, half: int, item: WorkItem, chunk: Value, stage: Value) -> None:
    g, view = ring.g, item.product.view(name)
    plan, tile = g.operands[name], g.supplied[name]
    axis, offset = plan.axis, ring.supplied_offset(stage, name) + half * tile.half_size
    first_row = (item.corner[axis] + half * item.product.size(axis)) // tile.halves
    corner = entry_of(plan, first_row, item.chunk_number(chunk) * g.solution.tile_k)
    left = {each: entries_along(plan, item.product, each) - corner[each] for each in corner}
    along_k = ir.widen(corner["k"]) * view.stride("k")  # Added last, so that the rest of an address leaves the loop.
    with ir.when(tile.is_one_line and left[axis] >= tile.extents[axis]):
        size = tile.extents[axis] * tile.tensor.dtype.bytes
        copy_line(view.at({axis: corner[axis]}) + along_k, ring.supplied, offset, size, ring.full(stage))
    with ir.otherwise():
        origin = {each: tile.copies.origin(each, ir.lane_id()) for each in corner}
        own = replace(view, address=view.at({axis: corner[axis] + origin[axis], "k": origin["k"]}) + along_k)
        limit: dict[str, Operand] = {each: ir.minimum(left[each], tile.extents[each]) - origin[each] for each in left}
        here: dict[str, Operand] = dict.fromkeys(corner, 0)
        access = TileAccess(own, tile.copies, Place(here, here, limit), tile.width, wide=True)
        for vector, place in enumerate(access.vectors.starts):  # Entries past the tensor's end arrive as zeros.
            within = sum((origin[each] + place[each]) * tile.stride(each) for each in place)
            ir.copy_to_shared(access.pointer(vector), ring.supplied, offset + within, tile.vector_bytes)


class ScaleKey(NamedTuple):
    side: str
    row: int  # Of the operand, counted from the thread's first.
    block: int  # Of K, within the stage.


def scales_of(g: SpecializedGeometry, register: int, depth: int) -> list[ScaleKey]:
    """Name the scales of this register of the accumulator, at `depth` into a stage."""
    keys = []
    for side, axis in AXIS_OF.items():
        if scales := g.kernel_type.scales(side):
            span = g.scale_span(side)
            keys.append(ScaleKey(side, g.accumulator.offsets(axis)[register] // span * span, depth // scales.depth))
    return keys


def read_scale(ring: StageRing, item: WorkItem, stage: Value, key: ScaleKey) -> Value:
    g, name, axis = ring.g, f"{key.side}_scales", AXIS_OF[key.side]
    tile, row = g.supplied[name], g.accumulator.origin(axis, ir.thread_id() % g.tile_threads) + key.row
    half: Operand = 0
    if tile.halves > 1:  # Each half is whole blocks, or lies within one.
        half, row = row // g.pair_step, row % g.pair_step
    elif g.solution.tile(axis) % tile.blocks[axis]:
        row = row + ir.as_value(item.corner[axis]) % tile.blocks[axis]
    place = row // tile.blocks[axis] * tile.stride(axis) + key.block * tile.stride("k") + half * tile.half_size
    stored = ir.load_shared(ring.supplied, ring.supplied_offset(stage, name) + place, tile.tensor.dtype.bytes)
    return ir.extract(decoded_scale(g.scales[name], Bytes(stored, 0)).value, 0, ir.F32)


def read_indices(ring: StageRing, layout: Layout, stage: Value, row: Value, depth: int) -> Value:
    """Read the kept values' positions, for the instructions that start at `row` of the tile and at `depth`."""
    g, tile = ring.g, ring.g.supplied["metadata"]
    axis, thread = AXIS_OF[g.kernel_type.sparse], ir.thread_id() % g.instruction.d.threads
    kept = layout.origin("k", thread) + layout.renamed({"": "set"}).origin("set", thread) * (g.instruction.k // 2)
    start = ring.supplied_offset(stage, "metadata") + (row + layout.origin("m", thread)) * tile.stride(axis)
    start = start + (kept // POSITIONS_PER_BYTE + depth // METADATA_DEPTH) * tile.stride("k")
    size = layout.run("k") // POSITIONS_PER_BYTE if tile.tensor.fastest == "k" else 1
    parts = []
    for register in range(0, layout.registers, size * POSITIONS_PER_BYTE):
        offset = layout.offsets("m")[register] * tile.stride(axis)
        offset += layout.offsets("k")[register] // POSITIONS_PER_BYTE * tile.stride("k")
        parts.append(Bytes(ir.load_shared(ring.supplied, start + offset, size), 0))
    return _made_valid(ir.gather(parts, size))


def _made_valid(indices: Value) -> Value:
    """Metadata past an edge arrives as 0b0000, which the PTX ISA leaves undefined. It becomes positions 0 and 1."""
    second_is_low = ((indices >> 1) & 0x44444444) ^ 0x44444444
    return indices | second_is_low  # A valid second position below 2 is 1 already.
