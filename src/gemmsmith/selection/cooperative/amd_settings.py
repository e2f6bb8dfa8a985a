"""What selection adds to an AMD solution for one size. These settings move no tile, so the cost model ignores them."""

from collections.abc import Iterator

from gemmsmith.problem import Problem
from gemmsmith.selection.candidates import Fields
from gemmsmith.selection.memory_cost import tensor_bytes
from gemmsmith.solution import CooperativeGeometry
from gemmsmith.targets import AmdTarget, Chip

STAGGER, STAGGER_BYTES = 8, 256  # Each is the commonest choice among hipBLASLt's gfx942 winners that stagger.
ALIASING_ROW_BYTES = 2048  # Rows that are a multiple of this apart start in few of the memory channels.


def settings_for_size(problem: Problem, g: CooperativeGeometry, chip: Chip) -> Iterator[Fields]:
    """Yield each setting that suits this size. Its fields are taken together, or not at all."""
    if not isinstance(g.target, AmdTarget):
        return
    yield from ({f"cache_{side}": "streaming"} for side in "ab" if _is_streamed(problem, g, chip, side))
    if chip.chiplets > 1 and g.target.preloaded_words:
        yield {"preload_arguments": True}
    if chip.chiplets > 1 and _rows_alias(problem, g):
        is_tall = problem.m * g.solution.tile_n >= problem.n * g.solution.tile_m
        yield {"stagger": STAGGER, "stagger_stride": STAGGER_BYTES, "stagger_mapping": 0 if is_tall else 1}


def _is_streamed(problem: Problem, g: CooperativeGeometry, chip: Chip, side: str) -> bool:
    """Say whether one tile alone reads each byte of the operand, and there are enough to push the other out of L2."""
    other, other_axis = ("b", "n") if side == "a" else ("a", "m")
    is_read_once = problem.sizes[other_axis] <= g.solution.tile(other_axis) and not problem.type.contraction
    size = tensor_bytes(problem, side)
    return is_read_once and size > max(chip.l2_bytes // 2, tensor_bytes(problem, other))


def _rows_alias(problem: Problem, g: CooperativeGeometry) -> bool:
    """Say whether work-groups that all start K at 0 would queue for the same channels. Rows are taken to be dense."""
    kernel_type = g.kernel_type
    if kernel_type.batch_invariant or kernel_type.contraction or g.transported_by("tdm"):
        return False
    along_k = [side for side in "ab" if kernel_type.tensors[side].fastest == "k" and not kernel_type.shuffle(side)]
    rows = [problem.stored_sizes(side)["k"] * kernel_type.tensors[side].dtype.bytes for side in along_k]
    return any(row > 0 and row % ALIASING_ROW_BYTES == 0 for row in rows)
