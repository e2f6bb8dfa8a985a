"""Which work-groups of a cluster receive one copy.

Ranks count along M first. In a cluster of 2 x 2, ranks 0 and 2 want the same tile of A, and 0 and 1 the same of B.
"""

from gemmsmith import ir
from gemmsmith.ir import Value
from gemmsmith.kernels.scheduler.work import cluster_position
from gemmsmith.solution.tiling import Tiling


def receivers(g: Tiling, name: str) -> Value | None:
    """Return a bit for each work-group that needs this one's tile of a tensor. None if no other does."""
    plan, rank = g.operands[name], cluster_position(g)
    if plan.sharers == 1:
        return None
    along_m, along_n = g.solution.cluster_m, g.solution.cluster_n
    layer = rank["k"] * (along_m * along_n)
    if plan.side == "a":
        first_row = sum(1 << (n * along_m) for n in range(along_n))
        return ir.constant(first_row) << (layer + rank["m"])
    first_column = (1 << along_m) - 1
    return ir.constant(first_column) << (layer + rank["n"] * along_m)
