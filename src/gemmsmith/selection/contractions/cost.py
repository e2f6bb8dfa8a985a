"""What a contraction costs beyond the matrix product of its sizes, which each loop's own model prices.

Memory moves in cache lines. A tensor whose contiguous runs are shorter is moved in pieces, and each piece takes about
as long as a line would. Threads that gather an operand also work out its addresses. A copy avoids both, and costs its
bytes and a launch.
"""

from gemmsmith.arithmetic import ceil_div
from gemmsmith.problem import Problem, ProblemType
from gemmsmith.problem.stored_axes import stored_letters
from gemmsmith.selection.cooperative.cost import LAUNCH_MICROSECONDS
from gemmsmith.selection.memory_cost import dram_microseconds, matrix_bytes, tensor_bytes
from gemmsmith.solution import Geometry, SpecializedGeometry
from gemmsmith.solution.operands.plan import AXIS_OF
from gemmsmith.solution.operands.reordering import Reordering
from gemmsmith.targets import Chip

LINE_BYTES = 128
COPY_MICROSECONDS = 2.0
COPY_BANDWIDTH_SHARE = 0.85
# In cycles of one compute unit.
LOADED_PIECE = 1.0
STORED_PIECE = 4.0
ADDRESS_STEP = 3.0  # For each division and each padding, in each load of a wave.
GATHERED_LINE = 3.0
GATHERED_CHUNK = 100.0
_SHARPNESS = 4


def reordering_microseconds(problem: Problem, plan: Reordering, chip: Chip) -> float:
    moved = sum(tensor_bytes(problem, side) + plan.copy_bytes(problem, side) for side in plan.sides)
    return COPY_MICROSECONDS + moved / (COPY_BANDWIDTH_SHARE * chip.memory_gb_per_s * 1e3)


def least_microseconds(problem: Problem, chip: Chip) -> float:
    """Return a time that no kernel for this product is priced below."""
    return LAUNCH_MICROSECONDS + dram_microseconds(problem, chip)


def contraction_microseconds(problem: Problem, g: Geometry, as_product: float, chip: Chip) -> float:
    """Return the main kernel's time, given that of the same kernel on matrices."""
    solution, cycles_per_microsecond = g.solution, 1e3 * chip.clock_ghz
    tiles = ceil_div(problem.m, solution.tile_m) * ceil_div(problem.n, solution.tile_n) * problem.batch
    parts = solution.split_k * solution.cluster_k
    rounds = tiles / chip.compute_units if solution.stream_k else ceil_div(tiles * parts, chip.compute_units) / parts
    chunks = rounds * ceil_div(problem.k, solution.tile_k)
    storing = max(rounds, 1 / parts) * STORED_PIECE * _extra_pieces(problem, g, "d") / cycles_per_microsecond
    unfolding = sum(_unfolding(problem, g, side, chip) for side in "ab" if solution.of("pack", side))
    if isinstance(g, SpecializedGeometry):
        gathering = chunks * _gathering_cycles(problem, g) / cycles_per_microsecond
        return float((as_product**_SHARPNESS + gathering**_SHARPNESS) ** (1 / _SHARPNESS) + storing + unfolding)
    loading = chunks * sum(_loading_cycles(problem, g, side) for side in "ab") / cycles_per_microsecond
    return as_product + loading + storing


def _piece_bytes(problem: Problem, problem_type: ProblemType, name: str) -> int:
    """Return the bytes that lie side by side in memory, of those that follow each other along the fastest axis."""
    contraction, tensor = problem_type.contraction, problem_type.tensors[name]
    assert contraction
    run = contraction.fastest_run(name, tensor.fastest)
    # A window along the contiguous axis is read by elements, but neighbouring threads still share their sectors.
    slides = name in ("a", "b") and any(letter in stored_letters(contraction, name)[0] for letter in run[:1])
    length = problem.index_extents.size(run) if slides or not tensor.strided else 1
    return max(length, 1) * tensor.dtype.bytes


def _extra_pieces(problem: Problem, g: Geometry, name: str) -> float:
    """Return the pieces in one tile of a tensor, beyond those that a matrix has."""
    tensor, contraction = g.kernel_type.tensors[name], g.kernel_type.contraction
    assert contraction
    lines, length = (min(g.solution.tile(axis), problem.sizes[axis]) for axis in tensor.axes)
    is_spaced = name == "b" and tensor.fastest == "k" and contraction.interleave > 1
    whole = min(max(length, 1) * tensor.dtype.bytes, LINE_BYTES)
    piece = min(_piece_bytes(problem, g.kernel_type, name), whole / contraction.interleave if is_spaced else whole)
    return lines * length * tensor.dtype.bytes * (1 / piece - 1 / whole)


def _address_steps(problem_type: ProblemType, side: str) -> int:
    """Return the divisions and the tests of paddings that it takes to find an element at a new depth."""
    contraction = problem_type.contraction
    assert contraction
    return len(contraction.runs(side, "k")[1:]) + sum(padding.side == side for padding in contraction.padded)


def _loading_cycles(problem: Problem, g: Geometry, side: str) -> float:
    """Return what one chunk of an operand adds to the cooperative loop."""
    width = g.kernel_type.tensors[side].whole_elements
    loads = g.solution.tile(AXIS_OF[side]) * g.solution.tile_k / width / g.target.lanes
    return LOADED_PIECE * _extra_pieces(problem, g, side) + ADDRESS_STEP * loads * _address_steps(g.kernel_type, side)


def _gathering_cycles(problem: Problem, g: SpecializedGeometry) -> float:
    """Return what the producer's threads take for one chunk."""
    if not g.gathered:
        return 0
    lines = g.boxes(g.gathered).size / LINE_BYTES
    return GATHERED_CHUNK + GATHERED_LINE * lines + LOADED_PIECE * _extra_pieces(problem, g, g.gathered)


def _unfolding(problem: Problem, g: Geometry, side: str, chip: Chip) -> float:
    """Return the microseconds that packing an operand takes beyond those for a matrix."""
    pieces = matrix_bytes(problem, side) / min(_piece_bytes(problem, g.problem_type, side), LINE_BYTES)
    in_pieces = LOADED_PIECE * pieces / (chip.compute_units * 1e3 * chip.clock_ghz)
    repeated = 3 * (matrix_bytes(problem, side) - tensor_bytes(problem, side))  # Read, written, and read again.
    return in_pieces + repeated / (chip.memory_gb_per_s * 1e3)
