"""A whole product's modelled time on an AMD chip, from the cycle model of its kernel's own instructions.

Unlike the cost model, it sees the real registers, waits and bank conflicts, but it has to compile first.
"""

import functools
import math
import statistics
from typing import cast

from gemmsmith.arithmetic import ceil_div
from gemmsmith.backends.amdgpu.model import KernelModel, model_kernel
from gemmsmith.kernels import MAIN, build_kernel
from gemmsmith.problem import Problem, ProblemType
from gemmsmith.selection.contractions.cost import reordering_microseconds
from gemmsmith.selection.cooperative.cost import LAUNCH_MICROSECONDS, MEMORY_LATENCY_CYCLES
from gemmsmith.selection.memory_cost import dram_microseconds, tensor_bytes
from gemmsmith.solution import CooperativeGeometry, Geometry, Solution, geometry
from gemmsmith.solution.schedule import schedule, slot_bytes
from gemmsmith.targets import AmdTarget, Chip

UNHIDDEN_SHARE = 0.1  # Of the shorter of arithmetic and memory traffic, as in the cost model.


def bank_conflicts(g: Geometry) -> dict[str, dict[str, float]]:
    """Return, for each tile in shared memory, the passes through the banks for each that a conflict-free access takes.

    No lane writes a tile that the Tensor Data Mover brings. The warp-specialised loop's tiles are not counted.
    """
    if not isinstance(g, CooperativeGeometry):
        return {}
    ways = {name: {"read": g.reads(name, tile).conflict_ways(g.target, is_read=True)} for name, tile in g.tiles.items()}
    for name in g.tiles.keys() - g.transported_by("tdm"):
        filling = g.copies if g.operands[name].is_copied else g.writes
        ways[name]["write"] = filling(name, g.tiles[name]).conflict_ways(g.target, is_read=False)
    return ways


@functools.lru_cache(maxsize=1024)
def kernel_model(problem_type: ProblemType, solution: Solution, target: AmdTarget) -> KernelModel:
    g = cast(CooperativeGeometry, geometry(problem_type, solution, target))  # Every AMD loop has that geometry.
    sizes, ways = {name: tile.size for name, tile in g.tiles.items()}, bank_conflicts(g)
    read, write = (
        statistics.fmean([ways[name].get(way, 1) for name in sizes], [*sizes.values()]) if sizes else 1
        for way in ("read", "write")
    )
    return model_kernel(build_kernel(g, MAIN), target, read_conflicts=read, write_conflicts=write)


def _passes_per_chunk(g: Geometry, model: KernelModel) -> float:
    """Less than one where the loop is unrolled over several chunks of K. Its multiplies tell."""
    solution, instruction = g.solution, g.instruction
    work = solution.tile_m * solution.tile_n * solution.tile_k * g.problem_type.acc_type.parts**2
    per_wave = work / (g.threads // instruction.d.threads) / math.prod(instruction.shape)
    return 1 / max(1, round(model.counts.get("multiplies", 0) / per_wave))


def modelled_microseconds(problem: Problem, g: Geometry, target: AmdTarget, chip: Chip) -> float:
    solution = g.solution
    copying = reordering_microseconds(problem, g.reordering, chip) if g.reordering else 0
    model = kernel_model(g.asked_type, g.solution.compiled_part(), target)
    plan = schedule(problem, g, chip.compute_units * model.resident_groups)
    work_items = max(1, plan.tiles * solution.split_k)
    # The busiest compute unit takes this many work items, `together` at a time.
    each = work_items / chip.compute_units if solution.stream_k else ceil_div(work_items, chip.compute_units)
    together = max(1, min(model.resident_groups, ceil_div(plan.workers, chip.compute_units)))
    passes = ceil_div(plan.chunks, solution.split_k) * _passes_per_chunk(g, model)
    cycles = each * passes * model.cycles_per_pass(together) / together
    cycles += max(each, 1) * (model.cycles_outside + 2 * MEMORY_LATENCY_CYCLES / together)
    cycles += 5 * MEMORY_LATENCY_CYCLES * solution.meets_in_kernel
    compute, dram = cycles / (chip.clock_ghz * 1e3), dram_microseconds(problem, chip)
    packed = [tensor_bytes(problem, side) for side in "ab" if solution.of("pack", side)]
    partials = (min(plan.slots, plan.workers + plan.split_tiles) if solution.stream_k else plan.slots) * slot_bytes(g)
    launches = 1 + len(packed) + (solution.split_k > 1 and not solution.meets_in_kernel)
    written_and_read = 2 * (sum(packed) + partials) / (chip.memory_gb_per_s * 1e3)
    overlapped = max(compute, dram) + UNHIDDEN_SHARE * min(compute, dram)
    return copying + launches * LAUNCH_MICROSECONDS + overlapped + written_and_read
