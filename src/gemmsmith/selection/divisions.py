"""Which ways of dividing K suit a size. The counts may be arrays."""

from typing import Any, Literal

import numpy as np

from gemmsmith.selection.candidates import Fields
from gemmsmith.solution import Geometry

Division = Literal["", "split_k", "stream_k"]

STREAM_K: Fields = {"stream_k": 3, "stream_k_rounds": 0}


def deepest_split(tiles: Any, chunks: Any, workers: Any) -> Any:
    """Return the most slices that are all resident together, and still of four chunks each."""
    return np.minimum(np.minimum(workers // np.maximum(tiles, 1), chunks // 4), 64)


def is_worth_streaming(tiles: Any, chunks: Any, workers: Any, least_gain: float) -> Any:
    """Split tiles share no reads, so a small gap in the last round is not worth closing."""
    return (-tiles % workers > least_gain * tiles) & (chunks >= 8)


def split(g: Geometry, slices: int) -> Fields:
    """With every tile in flight at once the operands are read once, and L2 is better spent on the partial sums.

    On Hopper, neighbours outside a cluster share their requests if they take the same slice. That gained up to 60%.
    `specialized.kernel_set` makes the same changes to whole tables of traits.
    """
    fields: Fields = {"split_k": slices}
    if g.solution.store == "bulk":
        fields |= {"store": "remap", "store_in_loop": False, "evict_first": "ab"}
    if g.loop == "specialized" and g.solution.cluster == 1 and g.kernel_type.ragged_axis != "m":
        fields["split_slices_last"] = True
    return fields
