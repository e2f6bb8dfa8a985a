"""The heights of tile that are worth pricing, for a kernel with `tile_rows`. Every number may be an array."""

from typing import Any

import numpy as np

from gemmsmith.solution.schedule import ROW_STEP

SKINNY_ROWS = 64  # Up to this M the skinny kernels serve, which stream the other operand better.
FURTHER_ROUNDS = 3
LEAST_ROWS = 32  # A lower tile spends its time on the other operand.


def heights(m: Any, tile_m: Any, cluster_m: Any, tiles_across: Any, places: Any) -> list[Any]:
    """Return the height of the fewest tiles, and then of the most that fit in each of the next few counts of rounds.

    `tiles_across` are those of all batches in one row of tiles, and `places` are the clusters that run at once.
    """
    fewest = np.ceil(m / (tile_m * cluster_m))
    rounds = np.ceil(fewest * tiles_across / places)
    counts = fewest, *((rounds + further) * places // tiles_across for further in range(FURTHER_ROUNDS))
    even = [ROW_STEP * np.ceil(m / (count * cluster_m * ROW_STEP)) for count in counts]
    return [np.maximum(each, np.minimum(even[0], LEAST_ROWS)) for each in even]
