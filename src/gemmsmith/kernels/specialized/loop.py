"""The warp-specialised main loop, with waves in roles.

    producer    wait for an empty stage, start the copies into it, move on; it runs tiles ahead
                It is one thread, or whole waves where rows are gathered.
    supplier    the same for block scales and sparse metadata, if there are any
    consumers   wait for a full stage, start its multiplies, release the stage before it

The copy engine fills zeros past the end of K, so there are no masks and no tail. In ping-pong form two
sets of consumers take alternate tiles and hand over the turn to multiply, so one's stores hide behind
the other's multiplies.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from gemmsmith import ir
from gemmsmith.ir import Accumulator, Signal
from gemmsmith.kernels.cooperative.multiplier import new_accumulator
from gemmsmith.kernels.operands.pairs import as_loaded
from gemmsmith.kernels.scheduler.work import Work, WorkItem
from gemmsmith.kernels.specialized.copies import TileCopies, descriptor_names
from gemmsmith.kernels.specialized.multiply import Hooks, multiply_work_item
from gemmsmith.kernels.specialized.output import SpecializedOutput
from gemmsmith.kernels.specialized.ring import Cursor, StageRing
from gemmsmith.kernels.specialized.row_copies import RowCopies
from gemmsmith.kernels.specialized.supplier import supply_scales_and_metadata
from gemmsmith.kernels.specialized.window_copies import WindowCopies
from gemmsmith.solution import SpecializedGeometry
from gemmsmith.solution.specialized.boxes import SWIZZLE_PERIOD_BYTES

Multiply = Callable[[StageRing, Cursor, WorkItem, Accumulator, Hooks], None]


def specialized_gemm(g: SpecializedGeometry, multiply: Multiply = multiply_work_item) -> None:
    stages = ir.shared("stages", g.ring_bytes, align=SWIZZLE_PERIOD_BYTES)
    output = SpecializedOutput(g, ir.thread_id() % g.tile_threads)
    signals = ir.shared("stage signals", 2 * g.stage_slots * Signal.BYTES)
    ring = StageRing(g, stages, signals, ir.shared("scales and metadata", g.stages * g.supplied_bytes))
    turns = ir.shared("turns", 2 * Signal.BYTES)
    with ir.when(ir.wave_id().eq(0)), ir.when(ir.elect()):
        ring.initialise()
        output.initialise()
        for team in range(2 * g.solution.ping_pong):
            Signal(turns, team).initialise(g.tile_threads // g.target.lanes)
    with ir.when(ir.wave_id().eq(1)), ir.when(ir.elect()):
        for name in descriptor_names(g):
            ir.prefetch_tile(ir.tensor_map(name))
    if g.solution.cluster > 1:
        ir.cluster_barrier()
    else:
        ir.barrier()

    for_producer, for_consumers = g.register_split or (None, None)
    with ir.role(range(g.consumer_waves, g.threads // g.target.lanes), for_producer):
        if g.supplied:  # Before any lane is elected, or ptxas no longer treats the wave's values as uniform.
            ir.section("supplier")
            with ir.when(ir.wave_id().eq(g.consumer_waves + 1)):
                supply_scales_and_metadata(ring)
        ir.section("producer")
        with ir.when(ir.wave_id() >= g.producer_waves.start) if g.gathered else _leader(g):
            _produce(g, ring)
    with ir.role(range(g.consumer_waves), for_consumers):
        ir.section("consumers")
        _consume(g, ring, turns, output, multiply)


@contextmanager
def _leader(g: SpecializedGeometry) -> Iterator[None]:
    """Run the block in the one thread that drives the copy engine."""
    with ir.when(ir.wave_id().eq(g.producer_waves.start)), ir.when(ir.elect()):
        yield


def _produce(g: SpecializedGeometry, ring: StageRing) -> None:
    solution, cursor = g.solution, Cursor(ring.stages, phase=1)  # The first lap finds every stage empty.
    gathered = g.gathered
    waits_early = solution.dependent_launch and bool(g.kernel_type.ragged_axis or gathered)  # Tiles are in memory.
    if waits_early:
        ir.await_earlier_kernels()
    for item in Work(g).work_items():
        operands = [TileCopies(ring, side, item) for side in g.engine_sides]
        rows = (WindowCopies if g.kernel_type.contraction else RowCopies)(ring, gathered, item) if gathered else None
        expected = sum(operand.arriving_bytes for operand in operands)
        if solution.warm_chunks:
            for chunk in ir.counted(ir.select(item.round.eq(0), ir.minimum(item.chunks, solution.warm_chunks), 0)):
                for operand in (each for each in operands if each.side in solution.evict_first):
                    operand.prefetch(chunk)
        if solution.dependent_launch and not waits_early:
            ir.await_earlier_kernels()
        for chunk in ir.counted(item.chunks, hot=True):
            ring.empty(cursor.stage).wait(cursor.phase)
            with _leader(g) if rows else nullcontext():
                ring.full(cursor.stage).arrive(expect_bytes=expected)
                for operand in operands:
                    operand.start(chunk, cursor.stage)
            if rows:
                rows.start(chunk, cursor.stage)
            cursor.advance()
    if gathered:
        ir.wait(ir.commit("copy"))
    ring.drain(cursor)


def _consume(
    g: SpecializedGeometry, ring: StageRing, turns: ir.SharedBuffer, output: SpecializedOutput, multiply: Multiply
) -> None:
    if g.solution.dependent_launch:
        ir.await_earlier_kernels()
    cursor, ping_pong = Cursor(ring.stages), g.solution.ping_pong
    team = ir.wave_id() // (g.tile_threads // g.target.lanes)

    def pass_turn() -> None:
        if ping_pong:
            Signal(turns, 1 - team).arrive(mask=ir.lane_id().eq(0))

    output.begin()
    for item in Work(g).work_items():
        with ir.when((item.round & 1).eq(team) if ping_pong else True):
            output.anticipate(item)
            acc = new_accumulator(g)
            if ping_pong:
                turns_passed = (item.round + 1) >> 1  # By the other team, once it has passed this one.
                Signal(turns, team).wait((turns_passed + 1) & 1)
            multiply(ring, cursor, as_loaded(g, item), acc, Hooks(output.after_chunk, pass_turn))
            output.finish(acc, item)
        if ping_pong:
            with ir.otherwise():
                cursor.skip(item.chunks)
    output.end()
