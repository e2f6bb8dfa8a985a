"""What a contraction costs beyond the matrix product of its sizes, which each loop's own model prices.

Memory moves in cache lines. A tensor whose contiguous runs are shorter is moved in pieces, and each piece has a price.
Threads that gather an operand also work out its addresses. A copy avoids both, and costs its bytes and a launch.

The figures were set by 348 timings of 23 contractions on an H100. They suit that card's model with or without its
correction, and other chips take them as they are.
"""

import math

from gemmsmith.arithmetic import ceil_div
from gemmsmith.problem import Problem, ProblemType
from gemmsmith.problem.indexed import SECTOR_BYTES
from gemmsmith.problem.stored_axes import stored_letters
from gemmsmith.selection.cooperative.cost import LAUNCH_MICROSECONDS
from gemmsmith.selection.memory_cost import dram_microseconds, matrix_bytes, overlapped, tensor_bytes
from gemmsmith.solution import Geometry
from gemmsmith.solution.operands.plan import AXIS_OF
from gemmsmith.solution.operands.reordering import Reordering
from gemmsmith.targets import Chip

LINE_BYTES = 128
COPY_BANDWIDTH_SHARE = 0.9
# In cycles of one compute unit.
LOADED_PIECE = 0.6
STORED_PIECE = 4.0
ADDRESS_STEP = 2.0  # For each of a wave's loads, and again for each of its divisions and paddings.
# The same where a producer's threads gather for wgmma.
GATHERED_CHUNK, GATHERED_LINE, GATHERED_IN_CLUSTER = 145.0, 2.2, 60.0
GATHERED_PART_SECTOR = 3.0  # Its copies pass L1 by, so nothing keeps the rest of the sector for later.
GATHERING_START_MICROSECONDS, GATHERING_SPLIT_MICROSECONDS = 5.6, 4.4


def reordering_microseconds(problem: Problem, plan: Reordering, chip: Chip) -> float:
    moved = sum(tensor_bytes(problem, side) + plan.copy_bytes(problem, side) for side in plan.sides)
    return LAUNCH_MICROSECONDS + moved / (COPY_BANDWIDTH_SHARE * chip.memory_gb_per_s * 1e3)


def least_microseconds(problem: Problem, chip: Chip) -> float:
    """Return about the least at which any kernel for this product is priced."""
    return LAUNCH_MICROSECONDS + dram_microseconds(problem, chip)


def contraction_microseconds(problem: Problem, g: Geometry, as_product: float, chip: Chip) -> float:
    """Return the main kernel's time, given that of the same kernel on matrices."""
    solution, megahertz = g.solution, 1e3 * chip.clock_ghz
    tiles = ceil_div(problem.m, solution.tile_m) * ceil_div(problem.n, solution.tile_n) * problem.batch
    parts = solution.split_k * solution.cluster_k
    # The tiles that the busiest compute unit multiplies, and their chunks.
    rounds = tiles / chip.compute_units if solution.stream_k else ceil_div(tiles * parts, chip.compute_units) / parts
    chunks = rounds * ceil_div(problem.k, solution.tile_k)
    storing = rounds * STORED_PIECE * _extra_pieces(problem, g, "d") / megahertz
    if solution.loop == "cooperative":
        return as_product + storing + chunks * sum(_loading_cycles(problem, g, side) for side in "ab") / megahertz

    gathering = 0.0
    for side in (side for side in "ab" if not g.operands[side].by_engine):
        producers = min(solution.occupancy, max(rounds * parts, 1))
        gathering = GATHERING_START_MICROSECONDS + GATHERING_SPLIT_MICROSECONDS * (parts > 1)
        gathering += chunks * _gathering_cycles(problem, g, side, producers) / megahertz
    unfolding = sum(_unfolding_microseconds(problem, g, side, chip) for side in "ab" if solution.of("pack", side))
    return float(overlapped(as_product, gathering) + storing + unfolding)


def _run_bytes(problem: Problem, problem_type: ProblemType, name: str) -> int:
    """Return the bytes that lie side by side in memory, of those that follow each other along the fastest axis."""
    contraction, tensor = problem_type.contraction, problem_type.tensors[name]
    assert contraction
    run = contraction.fastest_run(name, tensor.fastest)
    # A window along the contiguous axis is read by elements, but neighbouring threads still share their sectors.
    slides = name in ("a", "b") and any(letter in stored_letters(contraction, name)[0] for letter in run[:1])
    if _is_next_in_memory(problem_type, name) and not contraction.padded_indices(name):  # As in a dense array.
        run += contraction.runs(name, tensor.fastest)[1]
    length = problem.index_extents.size(run) if slides or not tensor.strided else 1
    return max(length, 1) * tensor.dtype.bytes


def _is_next_in_memory(problem_type: ProblemType, name: str) -> bool:
    """Whether the second run along an operand's fastest axis walks the second axis of its memory."""
    contraction = problem_type.contraction
    assert contraction
    runs = contraction.runs(name, problem_type.tensors[name].fastest)
    stored = stored_letters(contraction, name) if name in ("a", "b") else []
    return min(len(runs), len(stored)) > 1 and runs[0] == stored[0] and runs[1][0] in stored[1]


def _extra_pieces(problem: Problem, g: Geometry, name: str) -> float:
    """Return the pieces in one tile of a tensor, beyond those that a matrix has."""
    tensor, contraction = g.kernel_type.tensors[name], g.kernel_type.contraction
    assert contraction
    if len(contraction.runs(name, tensor.fastest)) <= 1 and not tensor.strided:
        return 0
    lines, length = (min(g.solution.tile(axis), problem.sizes[axis]) for axis in tensor.axes)
    line, run = min(max(length, 1) * tensor.dtype.bytes, LINE_BYTES), _run_bytes(problem, g.kernel_type, name)
    if name == "b" and tensor.fastest == "k" and contraction.interleave > 1:
        run = min(run, max(line // contraction.interleave, tensor.dtype.bytes))
    ends = (line - math.gcd(run, line)) / run  # Of runs, inside an average line.
    return lines * length * tensor.dtype.bytes / line * ends


def _loading_cycles(problem: Problem, g: Geometry, side: str) -> float:
    """Return what one chunk of an operand adds to the cooperative loop."""
    contraction = g.kernel_type.contraction
    assert contraction
    vectors = g.solution.tile(AXIS_OF[side]) * g.solution.tile_k / g.kernel_type.tensors[side].whole_elements
    steps = len(contraction.runs(side, "k")) + sum(padding.side == side for padding in contraction.padded)
    return LOADED_PIECE * _extra_pieces(problem, g, side) + ADDRESS_STEP * steps * vectors / g.target.lanes


def _gathering_cycles(problem: Problem, g: Geometry, side: str, producers: float) -> float:
    """Return what one chunk takes, where a compute unit has this many producers at work."""
    solution, tensor = g.solution, g.kernel_type.tensors[side]
    lines = solution.tile(AXIS_OF[side]) * solution.tile_k * tensor.dtype.bytes / LINE_BYTES
    is_short = _run_bytes(problem, g.kernel_type, side) < SECTOR_BYTES
    piece = GATHERED_PART_SECTOR if is_short and not _is_next_in_memory(g.kernel_type, side) else LOADED_PIECE
    waiting = GATHERED_CHUNK / producers + GATHERED_IN_CLUSTER * (solution.cluster > 1)
    return waiting + GATHERED_LINE * lines + piece * _extra_pieces(problem, g, side)


def _unfolding_microseconds(problem: Problem, g: Geometry, side: str, chip: Chip) -> float:
    """Return what packing an operand takes beyond the time for a matrix."""
    pieces = matrix_bytes(problem, side) / min(_run_bytes(problem, g.problem_type, side), LINE_BYTES)
    in_pieces = LOADED_PIECE * pieces / (chip.compute_units * 1e3 * chip.clock_ghz)
    repeated = 3 * (matrix_bytes(problem, side) - tensor_bytes(problem, side))  # Read, written, and read again.
    return in_pieces + repeated / (chip.memory_gb_per_s * 1e3)
