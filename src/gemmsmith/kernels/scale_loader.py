"""Loading block scales, of which one may serve several chunks of K and many rows."""

from dataclasses import replace

from gemmsmith import ir
from gemmsmith.ir import Operand, Pointer, Value
from gemmsmith.kernels.loader import Loader, Stream
from gemmsmith.kernels.work import Piece
from gemmsmith.targets.layout import Vectors


class ScaleLoader(Loader):
    def _first_row(self, piece: Piece) -> Operand:
        return piece.corner[self.axis] // self.g.block_rows(self.side)

    def _stored_row(self, piece: Piece, row: Operand) -> Operand:
        rows = self.g.block_rows(self.side)
        return 0 if self.g.has_one_row(self.side) else (piece.corner[self.axis] % rows + row) // rows

    def stream(self, piece: Piece) -> Stream:
        """Where a block is deeper than a chunk, the stream counts elements of K, and finds the block of each."""
        stream, tile_k = super().stream(piece), self.g.solution.tile_k
        if tile_k % self.g.block_depths[self.side] == 0:
            return stream
        view, row = piece.product.view(self.side), self._first_row(piece)
        first, stride = view.at({self.axis: row}), view.stride("k")
        return replace(
            stream,
            start=ir.widen(piece.first_chunk * tile_k),
            step=ir.widen(piece.chunk_step * tile_k),
            address=lambda depth: first + ir.widen(self._stored(ir.extract(depth, 0))) * stride,
        )

    def _stored_size(self, piece: Piece, axis: str) -> Value:
        size = piece.product.size(axis)
        return ir.ceil_div(size, self.g.block_depths[self.side]) if axis == "k" else size

    def load_guarded(self, piece: Piece, depth: Value, *, exactly: bool = False) -> tuple[list[Value], Vectors]:
        if self.g.block_rows(self.side) == 1:
            return super().load_guarded(piece, depth)
        view, place = piece.product.view(self.side), self.place(piece, depth)
        vectors, loaded = self.layout.vectors(self.tensor.axes, 1), []
        for start in vectors.starts:
            row, block = (place.corner[axis] + place.origin[axis] + start[axis] for axis in (self.axis, "k"))
            address = view.at({self.axis: row // self.g.block_rows(self.side), "k": block})
            loaded.append(ir.load(Pointer(address, mask=place.holds(start)), self.tensor.dtype.bytes, cache=self.cache))
        return loaded, vectors
