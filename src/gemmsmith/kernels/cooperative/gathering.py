"""Loading an operand of a contraction straight from where it lies.

An element's offset is a part for its row plus a part for its depth. The first is worked out once for a tile,
and the second for each chunk. Depths past the end of K, and elements in a padding, are masked off and
arrive as zeros, so the main loop serves every chunk and nothing is left for a guarded one.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gemmsmith import ir
from gemmsmith.ir import Operand, Pointer, Value
from gemmsmith.kernels.arguments import Product
from gemmsmith.kernels.cooperative.loader import Loader, Stream
from gemmsmith.kernels.operands.indices import Indices
from gemmsmith.kernels.scheduler.work import WorkItem


@dataclass(frozen=True, kw_only=True)
class _Element(Pointer):
    """Where a vector's row starts, and what it takes to find the vector in any chunk."""

    product: Product
    indices: Indices
    row: Value
    depth: Operand  # Within the chunk.


class GatheringLoader(Loader):
    """Its stream counts positions along K, where that of a plain `Loader` counts bytes."""

    @cached_property
    def _waves_share_depths(self) -> bool:
        """Then the divisions along K are scalar work."""
        depths = self.layout.origin("k", np.arange(self.g.threads)) + np.zeros(self.g.threads, int)
        return not self.plan.is_copied and not np.ptp(depths.reshape(-1, self.g.target.lanes), axis=1).any()

    def stream(self, item: WorkItem) -> Stream:
        view, tile_k = item.product.view(self.side), self.g.solution.tile_k
        indices = view.indices
        assert indices
        last = self._last_row(item)

        def element(start: dict[str, int], skipped: int) -> Pointer:
            within, depth, further = self._position(start)
            row = ir.minimum(within, last) + item.corner[self.axis]
            depth = (ir.first_lane(ir.as_value(depth)) if self._waves_share_depths else depth) + (skipped + further)
            offset = indices.offset(self.tensor, self.axis, row, wide=self.wide)
            base = view.address + offset if self.wide else view.address - ir.widen(indices.below)
            lane_offset = 0 if self.wide else offset + indices.below
            return _Element(base, lane_offset, product=item.product, indices=indices, row=row, depth=depth)

        elements = [[element(start, skipped) for start in self.vectors.starts] for skipped in self.depths]
        return Stream(ir.widen(item.first_chunk * tile_k), ir.widen(item.chunk_step * tile_k), elements)

    def pointer(self, offset: Pointer, address: Value, is_open: Value) -> Pointer:
        assert isinstance(offset, _Element)
        product, indices = offset.product, offset.indices
        depth = ir.extract(address, 0) + offset.depth
        along_k = indices.offset(self.tensor, "k", depth, wide=self.wide)
        mask = indices.is_inside({"batch": product.index, self.axis: offset.row, "k": depth})
        mask = mask & (depth < product.size("k")) if self.g.has_edge("k") else mask
        if self.wide:
            return Pointer(offset.base + along_k, mask=mask & is_open)
        return Pointer(ir.window(offset.base, is_open), offset.lane_offset + along_k, mask=mask)
