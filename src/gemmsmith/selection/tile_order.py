"""The order of tiles that reads the least from DRAM, and from L2.

Tiles are visited in bands. A band's panel of one operand is read once if it stays in L2, and the other
operand is then read once for each band. If it does not stay, only the tiles in flight share their reads.

On Hopper, neighbouring work-groups outside a cluster also share their requests to L2. Small tiles depend on that: on an
H100, 773 x 896 x 6464 in tiles of 64 x 96 took 19 microseconds in bands of 4 rows, and 28 row by row.
"""

from typing import Any

import numpy as np

from gemmsmith.arithmetic import ceil_div
from gemmsmith.problem import Problem
from gemmsmith.solution import Geometry, Solution
from gemmsmith.solution.schedule import Schedule
from gemmsmith.targets import Chip

DEPENDABLE_L2_SHARE = 0.35  # Hopper's L2 keeps a line in both of its halves, and the other operand streams through.
WIDTHS = (8, 4, 6, 12, 16, 24, 32, 2)  # The first of equals wins.
NEIGHBOURS = 12  # Consecutive work-groups that share requests. It is the best fit to 343 timings on an H100.
L2_PRICE = 0.2  # Of a byte from L2, over that of one from DRAM.
_MAPPINGS = tuple(sign * width for width in WIDTHS for sign in (1, -1))
_PATCHES = (-4, 4, -8, 8)  # Bands of 3 or 6 tiles share less than these, and wider ones store more slowly.


def best_mapping(problem: Problem, g: Geometry, plan: Schedule, resident: int, chip: Chip) -> int:
    solution = g.solution
    in_flight = max(1, resident // g.solution.cluster // chip.chiplets)
    room = DEPENDABLE_L2_SHARE * chip.l2_bytes / chip.chiplets
    panel_a = plan.rows * solution.cluster_m * problem.k * g.kernel_type.a.dtype.bytes
    panel_b = solution.tile_n * solution.cluster_n * problem.k * g.kernel_type.b.dtype.bytes
    tiles_m = ceil_div(plan.tiles_m, max(problem.batch, 1)) if problem.type.batching == "ragged_m" else plan.tiles_m

    def bytes_read(mapping: int) -> float:
        across, kept, along, streamed = (
            (plan.tiles_n, panel_b, tiles_m, panel_a) if mapping > 0 else (tiles_m, panel_a, plan.tiles_n, panel_b)
        )
        width = max(1, min(abs(mapping), across))
        rereads = 1 if width * kept <= room else max(1, along * width / in_flight)
        return across * kept * rereads + along * streamed * ceil_div(across, width)

    if g.loop != "specialized" or not shares_requests(solution) or not plan.tiles:
        return min(_MAPPINGS, key=bytes_read)
    prices = L2_PRICE * _l2_bytes(np.array(_PATCHES), panel_a, panel_b, tiles_m, plan.tiles_n)
    if tiles_m * plan.tiles_n > in_flight:  # In one round, any order reads each operand once.
        prices += [*map(bytes_read, _PATCHES)]
    return _PATCHES[int(prices.argmin())]


def shares_requests(solution: Solution) -> bool:
    """Say whether consecutive work-groups lie side by side on the chip, and are at the same depth of K."""
    return solution.cluster == 1 and not solution.stream_k and (solution.split_k == 1 or solution.split_slices_last)


def patch_height(mapping: Any, tiles_m: Any, tiles_n: Any) -> Any:
    """Return how many rows of tiles `NEIGHBOURS` work-groups cover."""
    return np.where(mapping < 0, np.minimum(-mapping, tiles_m), NEIGHBOURS / np.clip(mapping, 1, tiles_n))


def shared_requests(of_a: Any, of_b: Any, height: Any, tiles_m: Any, tiles_n: Any) -> Any:
    """Return a work-group's share of what a patch of that height asks for, if alone it would ask for these amounts."""
    rows = np.minimum(np.maximum(height, NEIGHBOURS / tiles_n), tiles_m).clip(1, NEIGHBOURS)
    return of_a / np.minimum(NEIGHBOURS / rows, tiles_n) + of_b / rows


def _l2_bytes(mappings: Any, panel_a: int, panel_b: int, tiles_m: int, tiles_n: int) -> Any:
    """The last band may be narrower than the others."""
    across = np.where(mappings > 0, tiles_n, tiles_m)
    in_last = across % abs(mappings)
    bands, shares = np.array([mappings, np.sign(mappings) * in_last]), np.array([across - in_last, in_last]) / across
    each = shared_requests(panel_a, panel_b, patch_height(bands, tiles_m, tiles_n), tiles_m, tiles_n)
    return tiles_m * tiles_n * (shares * each).sum(axis=0)
