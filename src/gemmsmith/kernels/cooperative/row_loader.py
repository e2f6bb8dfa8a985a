"""Loading an operand whose rows are gathered along K, as in the weight gradient of a layer of experts.

Rows that are gathered along M need no loader of their own, since their offsets are worked out once for a tile.
"""

from dataclasses import dataclass

from gemmsmith import ir
from gemmsmith.ir import Operand, Pointer, Value
from gemmsmith.kernels.arguments import View
from gemmsmith.kernels.cooperative.loader import Loader, Stream
from gemmsmith.kernels.operands.rows import named_row
from gemmsmith.kernels.scheduler.work import WorkItem
from gemmsmith.solution import CooperativeGeometry


@dataclass(frozen=True, kw_only=True)
class _Vector(Pointer):
    """Its base is the offset within any row of the tensor."""

    view: View
    entry: Value  # Of the index, for its row in the next chunk.


class DepthGatheringLoader(Loader):
    """Its stream counts positions along K, and the index is read a chunk ahead."""

    def unguarded_depth(self, item: WorkItem) -> Value:
        """Any row may be the tensor's last, so no vector may overhang one."""
        depth, limit = item.product.size("k"), item.limit(self.axis)
        if not self.may_overhang:
            return depth
        return ir.select((limit < self.g.solution.tile(self.axis)) & (limit % self.width).ne(0), 0, depth)

    def stream(self, item: WorkItem) -> Stream:
        view = item.product.view(self.side)
        tile_k = self.g.solution.tile_k
        last = self._last_row(item)
        entries: dict[tuple[Operand, int], ir.Var] = {}  # By their depth in a chunk: this thread's part, and the rest.

        def vector(start: dict[str, int], skipped: int) -> Pointer:
            within, depth, further = self._position(start)
            offset = view.offset(self.axis, ir.minimum(within, last) + item.corner[self.axis], wide=self.wide)
            if (key := (depth, skipped + further)) not in entries:
                entries[key] = ir.variable(ir.I32, uniform=False)
            return _Vector(offset, view=view, entry=entries[key])

        def look_up(address: Value, is_open: Value) -> None:
            assert view.rows
            for (depth, further), entry in entries.items():
                view.rows.load_inside(ir.extract(address, 0), depth, further, is_open, entry)

        vectors = [[vector(start, skipped) for start in self.vectors.starts] for skipped in self.depths]
        first, step = ir.widen(item.first_chunk * tile_k), ir.widen(item.chunk_step * tile_k)
        return Stream(first, step, vectors, look_ahead=look_up)

    def pointer(self, offset: Pointer, address: Value, is_open: Value) -> Pointer:
        assert isinstance(offset, _Vector)
        view, row = offset.view, named_row(offset.entry)
        within = offset.base + (ir.widen(row) if self.wide else row) * view.stride("k", wide=self.wide)
        if self.wide:
            return Pointer(view.address + within, mask=is_open)
        return Pointer(ir.window(view.address, is_open), within)


def gathered_rows_loader(g: CooperativeGeometry, side: str) -> Loader:
    is_along_k = g.operands[side].tensor.axes[0] == "k"
    return DepthGatheringLoader(g, side) if is_along_k else Loader(g, side)
