"""What the warp-specialised loop adds to `Output`: sums across a cluster, and bulk stores."""

import math
from functools import partial
from itertools import product

from gemmsmith import ir
from gemmsmith.arithmetic import ceil_div
from gemmsmith.ir import Accumulator, Fragment, Operand, Signal, Value
from gemmsmith.kernels.access import Place
from gemmsmith.kernels.epilogue.columns import alternates
from gemmsmith.kernels.epilogue.output import Output
from gemmsmith.kernels.epilogue.partial_sums import exchange_in_cluster
from gemmsmith.kernels.epilogue.tile import TileEpilogue, places_of
from gemmsmith.kernels.scheduler.work import WorkItem
from gemmsmith.kernels.specialized.bulk_stores import BulkWriter, OutputBoxes, Staging, WavePlace, box_registers
from gemmsmith.kernels.specialized.held_stores import HeldStores
from gemmsmith.kernels.specialized.staged_inputs import InputBuffer, StagedEpilogue
from gemmsmith.solution import SpecializedGeometry
from gemmsmith.solution.specialized.boxes import LINE_BYTES, SWIZZLE_PERIOD_BYTES
from gemmsmith.targets import Digit, Layout

BAND_ROWS = 32


class SpecializedOutput(Output):
    g: SpecializedGeometry

    def __init__(self, g: SpecializedGeometry, thread: Value) -> None:
        super().__init__(g, thread)
        self.staging: Staging | None = None
        self.held: HeldStores | None = None
        self.boxes = [OutputBoxes(g, name) for name in g.bulk_outputs]
        self.patches = ir.shared("staging", g.staging_bytes, align=SWIZZLE_PERIOD_BYTES)
        self.input_buffers: list[InputBuffer] = []
        self.input_memory = ir.shared("input buffers", g.all_input_buffer_bytes, align=LINE_BYTES)
        self.shares = ir.shared("shares", g.exchange_bytes)
        self.shares_arrived = Signal(ir.shared("shares arrived", Signal.BYTES))

    def initialise(self) -> None:
        """Set up the signal of the cluster's exchange. One thread calls this, before the first cluster barrier."""
        if self.g.solution.cluster_k > 1:
            self.shares_arrived.initialise(1)
            self.shares_arrived.arrive(expect_bytes=self.shares.size)

    def begin(self) -> None:
        if self.g.bulk_outputs:
            self.staging = Staging(self.g, self.patches)
            self.held = HeldStores(self.staging, self.boxes) if self.g.solution.store_in_loop else None
        self.input_buffers = [InputBuffer(self.g, self.input_memory, i) for i in range(len(self.g.staged_inputs))]

    def after_chunk(self, chunk: Value) -> None:
        """Do what is due of the tile before, while this chunk's multiplies run."""
        if self.held:
            self.held.after_chunk(chunk)

    def finish(self, acc: Accumulator, item: WorkItem) -> None:
        if self.held:
            self.held.flush(item.chunks)
        super().finish(acc, item)

    def end(self) -> None:
        if self.held:
            self.held.flush(0)
        if self.staging:
            self.staging.drain()
        for input_buffer in self.input_buffers:
            input_buffer.drain()

    def anticipate(self, item: WorkItem) -> None:
        """Ask the cache for the matrices that the epilogue will read, while the main loop runs."""
        g, epilogue = self.g, self._epilogue(item)
        for name, tensor in epilogue.program.inputs.items():
            if len(tensor.axes) == 2 and not tensor.strided:
                (slow, fast), columns = tensor.axes, epilogue.program.columns_of(name)
                tile = {**epilogue.tile, "n": min(epilogue.tile["n"], columns.period or epilogue.tile["n"])}
                per_line = LINE_BYTES // tensor.dtype.bytes // (2 if alternates(tensor, columns) else 1)
                lines = (
                    Digit(fast, ceil_div(tile[fast], per_line), per_line),
                    Digit(slow, ceil_div(tile[slow], g.tile_threads), g.tile_threads),
                )
                limit: dict[str, Operand] = {
                    axis: ir.minimum(places_of(item.product, axis) - epilogue.corner[axis], tile[axis]) for axis in "mn"
                }
                if g.solution.tile_rows:
                    limit["m"] = item.limit("m")
                place = Place(epilogue.corner, {slow: self.thread, fast: 0}, limit)
                access = epilogue.access_at(name, Layout(lines), place, 1)
                for vector in range(len(access.vectors.starts)):
                    ir.prefetch(access.pointer(vector))
        for input_buffer in self.input_buffers:
            input_buffer.drain()  # A tile that another part of K finished has left its first boxes uncollected.
        for box, input_buffer in product(range(g.input_depth), self.input_buffers):
            input_buffer.request(epilogue, self._wave_origin(), box)
        ir.forget_subexpressions()

    def _wave_origin(self) -> dict[str, Operand]:
        first_thread = ir.wave_id() * self.g.target.lanes % self.g.tile_threads
        return {axis: self.g.places.origin(axis, first_thread) for axis in "mn"}

    def _sum_teams(self, acc: Accumulator) -> tuple[Accumulator, Fragment]:
        return exchange_in_cluster(self.g, acc, self.thread, self.shares, self.shares_arrived)

    def _store(self, epilogue: TileEpilogue, fragment: Fragment, item: WorkItem) -> None:
        if self.staging:
            self._store_in_bulk(self.staging, epilogue, fragment, item)
        elif self.g.solution.tile_rows:  # The rows that the tile did not take are not worth masking.
            for first, part in fragment.in_bands("m", math.gcd(self.g.solution.tile_m, BAND_ROWS)):
                with ir.when(item.limit("m") > first):
                    super()._store(epilogue, part, item)
        else:
            super()._store(epilogue, fragment, item)

    def _skip_store(self) -> None:
        if self.held:
            self.held.hold_nothing()

    def _store_in_bulk(self, staging: Staging, epilogue: TileEpilogue, fragment: Fragment, item: WorkItem) -> None:
        g, wave_origin = self.g, self._wave_origin()
        staged = StagedEpilogue(**vars(epilogue), input_buffers=self.input_buffers, wave_origin=wave_origin)
        place = WavePlace(item.product, {axis: epilogue.corner[axis] + wave_origin[axis] for axis in "mn"})
        if self.held:
            self.held.begin_tile(place)
        store = partial((self.held or staging).store, place=place)
        writers = {output.name: BulkWriter(output, store) for output in self.boxes}
        staged.apply_with(fragment, writers, box_registers(g, g.batch_columns))
