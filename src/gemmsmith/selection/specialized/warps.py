"""Candidates and costs for the warp-specialised loop with `mma.sync`. The rates are nominal, and nothing is fitted."""

from collections.abc import Mapping, Sequence
from typing import Any

from gemmsmith.arithmetic import ceil_div
from gemmsmith.problem import Problem, ProblemType
from gemmsmith.selection.candidates import Candidates, Family, Fields
from gemmsmith.selection.cooperative.cost import (
    L2_BYTES_PER_CYCLE,
    LAUNCH_MICROSECONDS,
    MEMORY_LATENCY_CYCLES,
    PIPES_PER_UNIT,
)
from gemmsmith.selection.memory_cost import dram_microseconds
from gemmsmith.selection.specialized.candidates import ring_fields
from gemmsmith.solution.schedule import schedule
from gemmsmith.solution.specialized.boxes import LINE_BYTES
from gemmsmith.solution.specialized.warps import WarpGeometry, warp_instruction
from gemmsmith.targets import Chip, MatrixInstruction, Target

# The tile's M and N, and the warps along each. 99 KiB hold three stages of the largest.
_TILES = (
    (128, 128, 4, 2),
    (128, 96, 4, 2),
    (128, 64, 4, 2),
    (64, 128, 2, 4),
    (64, 64, 2, 2),
    (32, 128, 1, 4),
    (32, 64, 1, 4),
    (16, 64, 1, 4),
    (128, 32, 4, 1),
    (64, 16, 4, 1),
)
_PING_PONG_TILES = ((64, 128, 2, 2), (128, 64, 2, 2))
DIRECT_STORE_PRICE = 2  # A warp's instruction tile is 16 bytes wide in a 16-bit type, which is half a sector.


def warp_candidates(problem_type: ProblemType, target: Target, fixed: Mapping[str, Any], broad: bool) -> Candidates:
    instruction = warp_instruction(problem_type, target)
    if not instruction and fixed.get("loop") != "copy_engine":
        return
    instruction = instruction or target.instructions[0]  # So that the checks can say why it is refused.
    for ping_pong, tiles in ((False, _TILES), (True, _PING_PONG_TILES)):
        for tile in tiles:
            for store in ("direct", "remap"):  # The second takes room from the stages, so the cost decides.
                yield _variations(problem_type, instruction, tile, {"ping_pong": ping_pong, "store": store})


def _variations(
    problem_type: ProblemType, instruction: MatrixInstruction, tile: tuple[int, ...], fields: Fields
) -> Family:
    shape = dict(zip(("tile_m", "tile_n", "workers_m", "workers_n"), tile, strict=True))
    shape["tile_k"] = LINE_BYTES // instruction.a_type.bytes
    common = ring_fields(problem_type, instruction.a_type.bits)
    return [{**common, **shape, **fields, "instruction": instruction.shape, "persistent": True}]


def resident_groups(g: WarpGeometry, chip: Chip) -> int:
    return chip.compute_units * g.solution.occupancy


def is_comfortable(g: WarpGeometry) -> bool:
    return g.spare_registers >= 32


def estimates(problem: Problem, geometries: Sequence[WarpGeometry], chip: Chip) -> list[float]:
    dram = dram_microseconds(problem, chip)
    return [_microseconds(problem, g, chip, dram) for g in geometries]


def _chunk_cycles(g: WarpGeometry) -> float:
    """A chunk costs its slowest pipe, or the latency that the other stages cannot cover."""
    solution, instruction = g.solution, g.instruction
    count = solution.tile_m * solution.tile_n * solution.tile_k / (instruction.m * instruction.n * instruction.k)
    read = g.boxes("a").size * solution.workers_n + g.boxes("b").size * solution.workers_m
    pipes = (
        count * instruction.cycles / min(PIPES_PER_UNIT, g.tile_threads // g.target.lanes),
        (read + g.stage_bytes) / (4 * g.target.shared_banks),
        g.stage_bytes / L2_BYTES_PER_CYCLE,
        (MEMORY_LATENCY_CYCLES + g.stage_bytes / L2_BYTES_PER_CYCLE) / (g.stages - 1),
    )
    # The pipes overlap imperfectly, so of tiles that are otherwise alike, less traffic and more stages win.
    return max(pipes) + 0.1 * (sum(pipes) - max(pipes))


def _microseconds(problem: Problem, g: WarpGeometry, chip: Chip, dram: float) -> float:
    solution, plan = g.solution, schedule(problem, g, resident_groups(g, chip))
    area, work_items = solution.tile_m * solution.tile_n, max(1, plan.tiles * solution.split_k)
    rounds = work_items / chip.compute_units if solution.stream_k else ceil_div(work_items, chip.compute_units)
    tile = ceil_div(plan.chunks, solution.split_k) * _chunk_cycles(g)
    price = DIRECT_STORE_PRICE if solution.store == "direct" else 1
    ending = price * area * g.kernel_type.d.dtype.bytes / L2_BYTES_PER_CYCLE
    exposed = max(ending - tile, 0) if solution.ping_pong else ending  # Of every ending but the last.
    cycles = MEMORY_LATENCY_CYCLES + rounds * tile + max(rounds - 1, 0) * exposed + ending
    if solution.stream_k:
        cycles += 5 * MEMORY_LATENCY_CYCLES + area / 4 * (1 + plan.workers / max(plan.split_tiles, 1))
    compute = cycles / (chip.clock_ghz * 1e3)
    partials = (solution.split_k > 1) * (LAUNCH_MICROSECONDS + work_items * area * 8 / (chip.memory_gb_per_s * 1e3))
    return LAUNCH_MICROSECONDS + max(compute, dram) + 0.1 * min(compute, dram) + partials
