"""Why the warp-specialised loop cannot fetch or store the columns that an epilogue pairs or packs."""

from gemmsmith.solution.refusals import Refusal, Refusals, not_a_multiple
from gemmsmith.solution.specialized.geometry import SpecializedGeometry
from gemmsmith.solution.specialized.stores import STORE_ROWS

SWIZZLED_LINES = 8
LANE_COLUMNS = 8  # Four lanes hold two neighbouring sums each.


def pair_refusals(g: SpecializedGeometry) -> Refusals:
    solution, program, boxes = g.solution, g.kernel_type.epilogue.program, g.boxes("b")
    if boxes.halves > 1:
        least = SWIZZLED_LINES if boxes.axes[1] == "k" else boxes.line_length
        yield from not_a_multiple("tile_n", solution.tile_n, 2 * least, "a box for each half")
    if g.bulk_outputs and g.pairing and g.pairing.traded.step >= STORE_ROWS:
        yield Refusal(
            f"to pair columns that lie {g.pair_step} apart, lanes trade the sums of different instruction tiles, "
            "which no box of store=bulk holds; use store=remap, or one instruction tile for each worker",
            ["store", "instruction"],
        )
    for name in g.bulk_outputs:
        if solution.swap and (program.pairs or program.columns_of(name).pairs):
            yield Refusal("store=bulk needs pairs of columns to lie along its boxes; use store=direct", ["store"])
        if g.box_columns[-1] * g.place_bits(name) < 128:
            yield Refusal(f"store=bulk needs rows of at least 16 bytes of {name}; use store=direct", ["store"])
    # Columns that are paired within the lanes' own leave half as many places.
    lane_places = LANE_COLUMNS // 2 if 0 < g.pair_step < LANE_COLUMNS else LANE_COLUMNS
    if g.bulk_outputs and g.box_columns[-1] < lane_places:
        yield Refusal(
            f"store=bulk needs boxes of the {lane_places} columns that neighbouring lanes hold, "
            f"but a result lies in runs of {g.box_columns[-1]}; use store=remap",
            ["store"],
        )
