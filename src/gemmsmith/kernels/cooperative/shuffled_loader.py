"""Loading values or scales that were shuffled in advance, as `problem.shuffles` describes.

An element's offset is a part for its group of rows, and a position in that. A group past the edge is replaced by the
last one inside. A chunk that K ends in is loaded with masks, which also keep the filler out.
"""

from gemmsmith import ir
from gemmsmith.ir import Operand, Pointer, Value
from gemmsmith.kernels.cooperative.loader import Loader, Stream
from gemmsmith.kernels.cooperative.scale_loader import ScaleLoader
from gemmsmith.kernels.operands.pairs import GatheredView
from gemmsmith.kernels.scheduler.work import WorkItem
from gemmsmith.solution import CooperativeGeometry
from gemmsmith.targets.layout import Vectors


class ShuffledLoader(Loader):
    def __init__(self, g: CooperativeGeometry, side: str) -> None:
        super().__init__(g, side)
        shuffle = g.kernel_type.shuffle(side)
        assert shuffle
        self.shuffle = shuffle
        self.is_exact, self.can_straddle = True, False
        self.is_gathered = g.gathers_pairs and self.plan.side == "b"

    def _width(self) -> int:
        return self.g.copy_width(self.side)

    def _offset(self, item: WorkItem, group: Operand, position: Operand, *, wide: bool) -> Value:
        """Return the bytes to a position in a group. The matrix is dense, so K says how long a group is."""
        shuffle, index = self.shuffle, ir.widen if wide else ir.as_value
        padded = ir.ceil_div(self._stored_size(item, "k"), shuffle.padding) * shuffle.padding
        return (index(group) * index(padded) * shuffle.rows + index(position)) * self.tensor.dtype.bytes

    def _address(self, item: WorkItem, row: Operand, k: Operand) -> Value:
        shuffle, start = self.shuffle, item.product.view(self.side).address
        within = ir.widen(k // shuffle.depth) * (shuffle.rows * shuffle.depth)
        within = within + ir.widen(shuffle.position(row, k % shuffle.depth))
        return start + self._offset(item, row // shuffle.rows, within, wide=True)

    def _stored_row(self, item: WorkItem, row: Operand) -> Operand:
        """Return the row that is loaded for this one, which is another if B's paired columns are gathered."""
        view = item.product.view(self.side)
        return view.column(row) if isinstance(view, GatheredView) else row

    def _place(self, start: dict[str, int], skipped: int) -> tuple[Operand, Operand, int]:
        """Return a vector's group, and its position as a part for this thread and a part for all."""
        g, shuffle = self.g, self.shuffle
        if self.plan.is_copied and g.stays_shuffled(self.side):
            flat, length = self._origin(self.layout)["k"] + start["k"], self._tile.line_length
            return flat // length, flat % length, 0
        row, depth, further = self._position(start)
        row = ir.minimum(row, g.solution.tile(self.axis) - 1)
        blocks, within = divmod(further + skipped, shuffle.depth)
        return row // shuffle.rows, shuffle.position(row, depth + within), shuffle.position(0, blocks * shuffle.depth)

    def stream(self, item: WorkItem) -> Stream:
        shuffle, tile_k, corner = self.shuffle, self.g.solution.tile_k, item.corner[self.axis]
        last_group, size = self._last_row(item) // shuffle.rows, self.tensor.dtype.bytes

        def offset(start: dict[str, int], skipped: int) -> Pointer:
            group, own, common = self._place(start, skipped)
            group = ir.minimum(group, last_group)
            if self.is_gathered:  # The corner is then 0, and each group lies whole in one of the tile's halves.
                group = self._stored_row(item, group * shuffle.rows) // shuffle.rows
            return Pointer(self._offset(item, group, own, wide=self.wide), immediate=common * size)

        def address(depth: Value) -> Value:
            return self._address(item, corner, self._stored(depth))

        offsets = [[offset(start, skipped) for start in self.vectors.starts] for skipped in self.depths]
        first = ir.as_value(item.first_chunk * tile_k)
        chunk = self.plan.stored_depth(tile_k)
        if chunk and chunk % shuffle.depth == 0:
            return Stream(address(first), ir.widen(item.chunk_step) * (chunk * shuffle.rows * size), offsets)
        # Chunks are not evenly spaced, so the stream counts elements of K.
        step = ir.widen(item.chunk_step * tile_k)
        return Stream(ir.widen(first), step, offsets, lambda depth: address(ir.extract(depth, 0)))

    def load_guarded(self, item: WorkItem, depth: Value, *, exactly: bool = False) -> tuple[list[Value], Vectors]:
        place = self.place(item, depth)
        width = self.g.access_width(self.side)
        unit = self.tensor.dtype.bytes
        vectors, loaded = self.g.load_layout(self.side).vectors(self.tensor.axes, width), []
        for start in vectors.starts:
            row, k = (place.corner[axis] + place.origin[axis] + start[axis] for axis in (self.axis, "k"))
            address = self._address(item, self._stored_row(item, row), k)
            vector = ir.load(Pointer(address, mask=place.holds(start)), width * unit, cache=self.cache)
            inside = ir.minimum(ir.as_value(place.limit["k"]) - place.origin["k"] - start["k"], width) * unit
            loaded.append(_first_bytes(vector, inside) if width > 1 else vector)
        return loaded, vectors


class ShuffledScaleLoader(ShuffledLoader, ScaleLoader):
    """It finds scales as shuffled tensors are found, and counts and decodes them as scales."""


def _first_bytes(vector: Value, count: Value) -> Value:
    """Return the vector with zeros from byte `count` on."""
    words = []
    for word in range(vector.type.words):
        left = count - 4 * word
        partial = (ir.constant(1) << (8 * (ir.maximum(left, 0) & 3))) - 1
        words.append(ir.extract(vector, word) & ir.select(left >= 4, -1, partial))
    return ir.concat(words)
