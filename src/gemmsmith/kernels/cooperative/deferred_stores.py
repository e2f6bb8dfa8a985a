"""Storing a tile during the main loop of the next, a part after every few chunks.

The finished sums wait in a second set of registers. Every part has the same shape, so there is one short
epilogue, which a part's number moves about the tile.
"""

from dataclasses import replace

from gemmsmith import ir
from gemmsmith.ir import Accumulator, Fragment
from gemmsmith.kernels.epilogue.kept_place import KeptPlace
from gemmsmith.kernels.epilogue.output import Output
from gemmsmith.kernels.epilogue.tile import TileEpilogue
from gemmsmith.kernels.scheduler.work import WorkItem
from gemmsmith.solution import CooperativeGeometry
from gemmsmith.targets.layout import coordinate, count


class DeferredOutput(Output):
    def __init__(self, g: CooperativeGeometry) -> None:
        super().__init__(g, ir.thread_id())
        layout, (inner, self.places) = g.accumulator, g.deferred_part
        self.part, self.parts = replace(layout, register=inner), count(self.places)
        self.held = Accumulator(layout, g.partial_type, 1, special_registers=False)
        self.stored, self.countdown = ir.variable(self.parts), ir.variable(0)  # In parts, and in chunks.
        self.place = KeptPlace(g.kernel_type)

    def _store(self, epilogue: TileEpilogue, fragment: Fragment, item: WorkItem) -> None:
        self.flush()
        for register in range(fragment.layout.registers):
            self.held.set(register, fragment.element(register))
        self.place.set(item.product, item.corner)
        self.stored.set(0)
        self.countdown.set(0)

    def after_chunk(self) -> None:
        with ir.when((self.stored < self.parts) & (self.countdown <= 0)):
            self._store_part()
            self.countdown.set(self.g.solution.store_interval)
        self.countdown.set(self.countdown - 1)

    def flush(self) -> None:
        """Store what a short K has left over."""
        for _ in ir.counted(self.parts, start=ir.snapshot(self.stored)):
            self._store_part()

    def _store_part(self) -> None:
        g, size = self.g, self.part.registers
        sums = Accumulator(self.part, g.partial_type, 1, special_registers=False)
        for part in range(self.parts):
            with ir.when(self.stored.eq(part)):
                for register in range(size):
                    sums.set(register, self.held.get(part * size + register))
        product, corner = self.place.get()
        origin = {
            axis: self.part.origin(axis, self.thread) + coordinate(self.places, self.stored, axis) for axis in "mn"
        }
        self._tile_epilogue(product, corner).apply_with(Fragment(self.part, g.partial_type, origin, sums.get), {})
        self.stored.set(self.stored + 1)
