"""A consumer that takes its factors from the stages with matrix loads, and multiplies them in registers.

A word of a factor is one 8 x 8 matrix of `ldmatrix`: 8 rows of 16 bytes of K. Eight lanes name its lines, and the copy
engine's swizzle has put those in different banks. An operand that is contiguous along M or N is loaded transposed.
"""

from itertools import product

from gemmsmith import ir
from gemmsmith.ir import Accumulator, Bytes, Value
from gemmsmith.kernels.operands.promotion import promote
from gemmsmith.kernels.operands.scales import scale_factors
from gemmsmith.kernels.scheduler.work import WorkItem
from gemmsmith.kernels.specialized.multiply import Hooks
from gemmsmith.kernels.specialized.ring import Cursor, StageRing
from gemmsmith.kernels.specialized.supplier import read_scale, scales_of
from gemmsmith.solution.operands.plan import AXIS_OF

MATRIX_LINES, MATRIX_LINE_BYTES = 8, 16


def multiply_in_warps(ring: StageRing, cursor: Cursor, item: WorkItem, acc: Accumulator, hooks: Hooks) -> None:
    g = ring.g
    for _ in ir.counted(item.chunks, hot=True):
        stage = ir.snapshot(cursor.stage)
        ring.full(stage).wait(cursor.phase)
        for depth in range(0, g.solution.tile_k, g.instruction.k):
            _multiply_step(ring, item, stage, depth, acc)
        ring.release_after_reads(stage)
        cursor.advance()
    hooks.pass_turn()


def _multiply_step(ring: StageRing, item: WorkItem, stage: Value, depth: int, acc: Accumulator) -> None:
    """Add one instruction's depth to every instruction tile."""
    g = ring.g
    a, b = (_factors(ring, stage, side, depth) for side in "ab")
    keys = dict.fromkeys(key for register in range(acc.layout.registers) for key in scales_of(g, register, depth))
    scales = {
        key: scale_factors(g.scales[f"{key.side}_scales"], Bytes(read_scale(ring, item, stage, key), 0)) for key in keys
    }
    for tile, (right, left) in enumerate(product(b, a)):
        factors, sums = (right, left) if g.solution.swap else (left, right), acc.tiles[tile][0]
        if not scales:
            ir.multiply(g.instruction, sums, *factors, may_shorten=g.kernel_type.fast_accumulate)
            continue
        partial = ir.variable(ir.constant(0, sums.type), uniform=False)
        ir.multiply(g.instruction, partial, *factors, may_shorten=True)
        for slot, register in enumerate(range(tile * acc.per_tile, (tile + 1) * acc.per_tile)):
            own = [scales[key] for key in scales_of(g, register, depth)]
            promote(acc, register, ir.extract(partial, slot, ir.F32), own)


def _factors(ring: StageRing, stage: Value, side: str, depth: int) -> list[Value]:
    """Load this warp's factor for each of its instruction tiles along the operand's rows."""
    g, axis, lane = ring.g, AXIS_OF[side], ir.lane_id()
    layout, boxes, size = g.factor(side), g.boxes(side), g.multiplied_type(side).bytes
    first_thread = ir.wave_id() * g.target.lanes % g.tile_threads
    origin = {axis: layout.origin(axis, first_thread), "k": depth}
    (slow, fast), count = boxes.axes, 2 if layout.registers * size % 16 else 4  # Matrices in one load.
    corners = {each: layout.offsets(each)[:: 4 // size] for each in boxes.axes}  # Of each word's matrix.

    def named(along: str, first: int) -> Value:
        """Return where the matrix starts whose line this lane names, if the load begins with the word `first`."""
        own, matrix = corners[along][first : first + count], lane // MATRIX_LINES
        steps = (((matrix >> bit) & 1) * (own[1 << bit] - own[0]) for bit in range(count // 2))
        return ir.as_value(sum(steps, origin[along] + own[0]))

    words = []
    for first in range(0, len(corners[slow]), count):
        line, byte = named(slow, first) + lane % MATRIX_LINES, named(fast, first) * size
        swizzled = (byte % boxes.line_bytes) ^ (lane % MATRIX_LINES * MATRIX_LINE_BYTES)
        offset = byte // boxes.line_bytes * boxes.box_bytes + swizzled + line * boxes.line_bytes
        loaded = ir.load_matrices(ring.buffer, ring.offset(stage, side) + offset, count, transpose=slow == "k")
        words += [ir.extract(loaded, word) for word in range(count)]
    each = len(words) // g.repeats(axis)
    return [ir.concat(words[start : start + each]) for start in range(0, len(words), each)]
