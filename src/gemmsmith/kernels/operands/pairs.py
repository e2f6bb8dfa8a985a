"""Gathering both columns of each pair into one tile of B, where they lie far apart in memory.

With 1000 columns paired as halves, the third tile of 128 is made of columns 128 to 191 and 628 to 691. A loader sees a
product that is just that tile wide, so it needs to know nothing of this. Places past the edge repeat the first.
"""

from dataclasses import dataclass, field, replace

from gemmsmith import ir
from gemmsmith.errors import Unsupported
from gemmsmith.ir import I64, Operand, Value
from gemmsmith.kernels.arguments import Product, View
from gemmsmith.kernels.description import WORKSPACE, Call, Placed
from gemmsmith.kernels.references import Ref
from gemmsmith.kernels.scheduler.work import WorkItem
from gemmsmith.problem import Tensor
from gemmsmith.problem.epilogue.columns import HALVES, Columns, part_name
from gemmsmith.problem.epilogue.function import SECOND_HALF
from gemmsmith.problem.indexed import WINDOW_BYTES
from gemmsmith.solution.tiling import Tiling


@dataclass(frozen=True)
class GatheredView(View):
    """Its positions along N are those of the tile. Everything counts this tensor's own entries."""

    columns: Columns = field(kw_only=True)
    first: Value = field(kw_only=True)  # The tile's first place.
    places: Value = field(kw_only=True)  # Of the whole product.
    half: int = field(kw_only=True)  # The places in a tile.
    to_partner: Value = field(kw_only=True)  # In bytes.

    @property
    def is_split(self) -> bool:
        return True

    def left_after(self, position: Operand) -> Value:
        """Return the places from this position of the tile to the product's edge. It is negative past the edge."""
        return self.places - self.first - ir.as_value(position) % self.half

    def column(self, position: Operand) -> Value:
        """Give the tensor's column at this position of the tile. Its halves must be one array."""
        position = ir.as_value(position)
        column: Value = self.columns.at(self._place(position), ir.select(position < self.half, 0, 1), self.places)
        return column

    def _place(self, position: Value) -> Value:
        place = self.first + position % self.half
        return ir.select(place < self.places, place, 0)

    def offset(self, axis: str, position: Operand, *, wide: bool = True) -> Value:
        if axis != "n":
            return super().offset(axis, position, wide=wide)
        position = ir.as_value(position)
        column = self.columns.at(self._place(position), 0, 0)
        to_partner = self.to_partner if wide else ir.extract(self.to_partner, 0)
        return super().offset(axis, column, wide=wide) + ir.select(position < self.half, 0, to_partner)


@dataclass(frozen=True)
class _OneTile(Product):
    g: Tiling = field(kw_only=True)
    corner: Value = field(kw_only=True)  # Along N, in the whole product.

    def size(self, axis: str) -> Value:
        return ir.constant(self.g.solution.tile_n) if axis == "n" else super().size(axis)

    def view(self, name: str, tensor: Tensor | None = None) -> View:
        g, view = self.g, super().view(name, tensor)
        if g.kernel_type.operand_of(name) != "b":
            return view
        pairs, rows = g.kernel_type.epilogue.pairs, g.operands[name].block("n")
        places = super().size("n") // (2 * rows)
        if pairs == HALVES and name == "b":  # The second half may be an array of its own.
            to_partner = ir.param(part_name(name, 1), I64) - ir.param(name, I64)
        else:
            to_partner = view.stride("n") * ir.widen(places if pairs == HALVES else pairs // rows)
        return GatheredView(
            view.tensor,
            view.address,
            view.long_stride,
            columns=Columns(pairs if pairs == HALVES else pairs // rows),
            first=self.corner // (2 * rows),
            places=places,
            half=g.pair_step // rows,
            to_partner=to_partner,
        )


def as_loaded(g: Tiling, item: WorkItem) -> WorkItem:
    """Return the work item as the threads that load or multiply B are to see it."""
    if not g.gathers_pairs:
        return item
    product = _OneTile(**vars(item.product), g=g, corner=ir.as_value(item.corner["n"]))
    return replace(item, corner={**item.corner, "n": ir.constant(0)}, tile=replace(item.tile, product=product))


def check_reach_of_copy(call: Call, g: Tiling) -> None:
    """Refuse a copy of B whose last columns lie beyond 32-bit offsets from its start. They would be read as zeros."""
    base, strides = call.placed["b"]
    plan = g.operands["b"]
    if not (g.gathers_pairs and base.name == WORKSPACE and g.solution.buffer_load) or plan.by_engine:
        return
    slow = plan.tensor.axes[0]
    if strides.along(slow) * call.problem.sizes[slow] >= WINDOW_BYTES:
        raise Unsupported("the paired columns of B's copy lie too far apart for 32-bit offsets; use buffer_load=False")


def second_halves(call: Call, g: Tiling) -> dict[str, Placed]:
    """Return where the second half starts, of B and of each output whose columns are paired as halves."""
    problem, function = call.problem, g.kernel_type.epilogue.function
    if not function:
        return {}
    names = [each.name for each in function.outputs if each.columns.pairs == HALVES]
    if function.pairs == HALVES:
        names.append("b")
    halves = {}
    for name in names:
        base, strides = call.placed[name]
        columns = g.kernel_type.stored_sizes(name, {"n": problem.n})["n"] // 2
        halves[part_name(name, 1)] = Ref(base.name, base.offset + columns * strides.n), strides
    if function.has_halves_apart:
        halves[part_name("b", 1)] = Ref(SECOND_HALF), call.placed["b"][1]
    return halves
