"""Loading block scales, of which one may serve many rows, and several chunks of K."""

from collections.abc import Sequence

from gemmsmith import ir
from gemmsmith.ir import Bytes, Pointer, Value
from gemmsmith.kernels.cooperative.loader import Loader, Stream
from gemmsmith.kernels.operands.scales import decoded_scale, entries_along, entry_of
from gemmsmith.kernels.scheduler.work import WorkItem
from gemmsmith.solution import CooperativeGeometry
from gemmsmith.targets.layout import Vectors


class ScaleLoader(Loader):
    """Its layout counts rows of the operand, and blocks of K."""

    def __init__(self, g: CooperativeGeometry, side: str) -> None:
        super().__init__(g, side)
        self.scales = g.scales[side]

    def stream(self, item: WorkItem) -> Stream:
        g, view, scales = self.g, item.product.view(self.side), self.scales
        index = ir.widen if self.wide else ir.as_value
        corner = item.corner[self.axis]
        last = self._last_row(item)

        def offset(start: dict[str, int], skipped: int) -> Pointer:
            row, block, further = self._position(start)
            row = 0 if self.plan.has_one_row else corner % scales.blocks.rows + ir.minimum(row, last)
            place = self.scales.entry(row, block + further + skipped)
            return Pointer(index(sum(view.offset(axis, ir.as_value(place[axis]), wide=self.wide) for axis in place)))

        def address(depth: Value) -> Value:
            entry = entry_of(self.plan, corner, depth)  # Gathered rows have offsets from the tensor's start.
            return view.address + view.offset("k", entry["k"]) if view.is_split else view.at(entry)

        offsets = [[offset(start, skipped) for start in self.vectors.starts] for skipped in self.depths]
        first, step = (chunks * g.solution.tile_k for chunks in (item.first_chunk, ir.as_value(item.chunk_step)))
        if g.solution.tile_k % (period := scales.depth * scales.blocks.interleave) == 0:
            return Stream(address(first), view.stride("k") * ir.widen(step // period), offsets)
        # Chunks are not evenly spaced, so the stream counts elements of K.
        return Stream(ir.widen(first), ir.widen(step), offsets, lambda depth: address(ir.extract(depth, 0)))

    def elements(self, loaded: Sequence[Value], vectors: Vectors | None = None) -> list[Bytes]:
        stored = super().elements(loaded, vectors)
        return [decoded_scale(self.scales, scale) for scale in stored] if self.g.promotes else stored

    def _stored_size(self, item: WorkItem, axis: str) -> Value:
        return entries_along(self.plan, item.product, "k") if axis == "k" else item.product.size(axis)

    def load_guarded(self, item: WorkItem, depth: Value, *, exactly: bool = False) -> tuple[list[Value], Vectors]:
        if self.scales.blocks.rows == self.scales.blocks.interleave == 1:
            return super().load_guarded(item, depth)
        view, place = item.product.view(self.side), self.place(item, depth)
        vectors, loaded = self.layout.vectors(self.tensor.axes, 1), []
        for start in vectors.starts:
            row, block = (place.corner[axis] + place.origin[axis] + start[axis] for axis in (self.axis, "k"))
            pointer = Pointer(view.at(self.scales.entry(row, block)), mask=place.holds(start))
            loaded.append(ir.load(pointer, self.tensor.dtype.bytes, cache=self.cache))
        return loaded, vectors
