"""The order of tiles that reads the least from DRAM.

Tiles are visited in bands. A band's panel of one operand is read once if it stays in L2, and the other
operand is then read once for each band. If it does not stay, only the tiles in flight share their reads.
"""

from gemmsmith.arithmetic import ceil_div
from gemmsmith.problem import Problem
from gemmsmith.solution import Geometry
from gemmsmith.solution.schedule import Schedule
from gemmsmith.targets import Chip

DEPENDABLE_L2_SHARE = 0.35  # Hopper's L2 keeps a line in both of its halves, and the other operand streams through.
WIDTHS = (8, 4, 6, 12, 16, 24, 32, 2)  # The first of equals wins.
LOPSIDED = 2.4  # One side of a tile over the other.


def best_mapping(problem: Problem, g: Geometry, plan: Schedule, resident: int, chip: Chip) -> int:
    solution = g.solution
    in_flight = max(1, resident // g.solution.cluster // chip.chiplets)
    room = DEPENDABLE_L2_SHARE * chip.l2_bytes / chip.chiplets
    panel_a = solution.tile_m * solution.cluster_m * problem.k * g.kernel_type.a.dtype.bytes
    panel_b = solution.tile_n * solution.cluster_n * problem.k * g.kernel_type.b.dtype.bytes
    tiles_m = ceil_div(plan.tiles_m, max(problem.batch, 1)) if problem.type.batching == "ragged_m" else plan.tiles_m

    def bytes_read(mapping: int) -> float:
        across, kept, along, streamed = (
            (plan.tiles_n, panel_b, tiles_m, panel_a) if mapping > 0 else (tiles_m, panel_a, plan.tiles_n, panel_b)
        )
        width = max(1, min(abs(mapping), across))
        rereads = 1 if width * kept <= room else max(1, along * width / in_flight)
        return across * kept * rereads + along * streamed * ceil_div(across, width)

    return min((sign * width for width in WIDTHS for sign in _signs(g)), key=bytes_read)


def _signs(g: Geometry) -> tuple[int, ...]:
    """Neighbours should share the long side of a lopsided tile. On an H100 the other order was 6 to 16% slower."""
    solution, (short, long) = g.solution, sorted((g.solution.tile_m, g.solution.tile_n))
    if g.loop != "specialized" or solution.cluster > 1 or short < 64 or long < LOPSIDED * short:
        return 1, -1
    return (1,) if solution.tile_m == long else (-1,)
