"""The running time of the cooperative loop, by a model that is small enough to read. `amd_cost` has AMD's."""

from collections.abc import Sequence

from gemmsmith.arithmetic import ceil_div
from gemmsmith.problem import Problem
from gemmsmith.selection.cooperative import amd_cost
from gemmsmith.selection.cooperative.operand_cost import decoding_cycles, multiply_cycles, traffic
from gemmsmith.selection.memory_cost import dram_microseconds
from gemmsmith.solution import CooperativeGeometry
from gemmsmith.solution.amd_checks import most_groups
from gemmsmith.solution.schedule import schedule
from gemmsmith.targets import Chip

PIPES_PER_UNIT = 4
LAUNCH_MICROSECONDS = 2.0
L2_BYTES_PER_CYCLE = 32  # For each compute unit.
MEMORY_LATENCY_CYCLES = 900
BARRIER_CYCLES = 60


def resident_groups(g: CooperativeGeometry, chip: Chip) -> int:
    by_registers = g.target.registers_per_unit // (g.threads * (g.loop_words + g.accumulator_words))
    by_shared = g.target.shared_bytes_per_unit // max(1, g.stages * g.least_stage_bytes)
    return chip.compute_units * max(1, min(by_registers, by_shared, most_groups(g.solution, g.target) or 8, 8))


def is_comfortable(g: CooperativeGeometry) -> bool:
    words = g.loop_words + (0 if g.uses_accumulator_registers else g.accumulator_words)
    return words <= min(g.solution.max_registers or g.target.registers, g.target.registers_per_unit // g.threads) - 16


def estimates(problem: Problem, geometries: Sequence[CooperativeGeometry], chip: Chip) -> list[float]:
    if geometries[0].target.vendor == "amd":
        resident = [resident_groups(g, chip) // chip.compute_units for g in geometries]
        return amd_cost.estimates(problem, geometries, resident, chip)
    dram = dram_microseconds(problem, chip)
    return [_microseconds(problem, g, chip, dram) for g in geometries]


def _microseconds(problem: Problem, g: CooperativeGeometry, chip: Chip, dram: float) -> float:
    """A chunk costs its slowest pipe, and whatever latency the other work-groups on its unit cannot cover."""
    resident = resident_groups(g, chip)
    plan = schedule(problem, g, resident)
    solution, instruction, kernel_type, target = g.solution, g.instruction, g.kernel_type, g.target
    area, waves = solution.tile_m * solution.tile_n, g.threads // target.lanes
    loaded, loads, wanted = moved = traffic(g)
    read = wanted / (4 if instruction.d.threads == 1 else 1)  # Neighbours share a read.
    pipes = (
        multiply_cycles(g, moved) / min(PIPES_PER_UNIT, waves),
        (read + loaded) / (4 * target.shared_banks),
        loaded / L2_BYTES_PER_CYCLE + 2 * loads,
        decoding_cycles(g) / min(PIPES_PER_UNIT, waves),
    )
    work_items = max(1, plan.tiles * solution.split_k)
    rounds = work_items / chip.compute_units if solution.stream_k else ceil_div(work_items, chip.compute_units)
    together = max(1, min(resident // chip.compute_units, rounds))
    all_copied = all(g.operands[side].transport in ("copy", "tdm") for side in "ab")
    exposed = 0.05 if all_copied and instruction.d.threads > 1 else 0.3  # H100, f64.
    busy = max(pipes) + (exposed * (sum(pipes) - max(pipes)) + BARRIER_CYCLES) / together**0.5
    busy += 0.05 * pipes[2]  # Of tiles that are otherwise alike, the larger draws less from L2, and less power.
    chunk = max(busy, MEMORY_LATENCY_CYCLES / together)
    ending = area * kernel_type.d.dtype.bytes / L2_BYTES_PER_CYCLE + 2 * MEMORY_LATENCY_CYCLES / together
    if solution.local_split > 1:  # Each team writes its sums to shared memory, and reads its share of everyone's.
        ending += 2 * (BARRIER_CYCLES + area * solution.local_split * g.partial_type.bytes / (4 * target.shared_banks))
    cycles = rounds * ceil_div(plan.chunks, solution.split_k) * chunk + max(rounds, 1) * ending
    if solution.stream_k:
        cycles += 5 * MEMORY_LATENCY_CYCLES + area / 4 * (1 + plan.workers / max(plan.split_tiles, 1))
    compute = cycles / (chip.clock_ghz * 1e3)
    partials = (solution.split_k > 1) * (LAUNCH_MICROSECONDS + work_items * area * 8 / (chip.memory_gb_per_s * 1e3))
    return LAUNCH_MICROSECONDS + max(compute, dram) + 0.1 * min(compute, dram) + partials
