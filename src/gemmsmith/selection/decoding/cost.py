"""The running time of a warp-specialised kernel that decodes its weights in registers, and of decoding them once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from gemmsmith.arithmetic import ceil_div
from gemmsmith.problem import Problem
from gemmsmith.problem.dtypes import E2M1, I4, I8, U4, U8
from gemmsmith.problem.weights import rounds_scales
from gemmsmith.selection.divisions import Division
from gemmsmith.selection.memory_cost import dram_microseconds, overlapped, tensor_bytes
from gemmsmith.selection.specialized.cost import resident_groups
from gemmsmith.solution import Solution, SpecializedGeometry
from gemmsmith.solution.operands.decoding import has_moderate_scales
from gemmsmith.solution.schedule import schedule
from gemmsmith.targets import Chip

# Fitted to the timings of int4 kernels at 52 sizes on an H100, with other kernels between the calls, to within 5%.
BURST_MHZ = 1715  # The clock of a short launch.
LAUNCH_MICROSECONDS = 2.9  # Until the first stage is full, and after the last store.
ISSUE_CYCLES = 5  # For which a `wgmma` holds up its wave's decoding,
ACCUMULATOR_SHARE = 0.62  # besides this share of its own time.
LONE_WORKER_CYCLES = 12  # For each `wgmma`, where no other warpgroup fills the gaps.
SHALLOW_RING = 0.06  # For each stage fewer than four.
STORED_PER_MICROSECOND, EXCHANGED_PER_MICROSECOND = 12_500, 9500  # Sums of a tile.
GATHERED_PER_MICROSECOND = 22_000  # The same, by the work-group that adds up the parts of a divided K.
RESTART_MICROSECONDS, DIVIDING_MICROSECONDS = 2.0, 4.0
POWER_SHARE, DECODING_POWER = 1.1, 0.25  # Cycles of the sustained clock, for each of multiplying and each instruction.
MEMORY_SHARPNESS, POWER_SHARPNESS = 4, 12
STREAMED_AREA = 128 * 128  # Smaller tiles lose more by meeting than Stream-K gains.
DECODING_MICROSECONDS = 3.0  # The decoding kernel takes this long to start and end,
DECODING_TRAFFIC = 0.7  # and moves its bytes in this share of the time that packing would take.

_INSTRUCTIONS = {I4: 20, U4: 21, E2M1: 30, I8: 25, U8: 29}  # For each `wgmma`, of prepacked weights.

Estimates = Callable[[Problem, Sequence[Any], Chip], list[float]]
ChooseKernels = Callable[[Problem, Sequence[Any], Chip, int], set[tuple[Solution, Division]]]


def packed_bytes(problem: Problem, side: str, is_decoded: bool) -> float:
    """Return what the kernel that packs an operand reads and writes, or the bytes that take as long as decoding."""
    size = tensor_bytes(problem, side)
    return size * (DECODING_TRAFFIC * (1 + 16 / problem.type.tensors[side].dtype.bits) if is_decoded else 2)


def with_decoding(plain: Estimates) -> Estimates:
    """Return a loop's estimates, with those of its kernels that decode taken from here."""

    def estimates(problem: Problem, geometries: Sequence[SpecializedGeometry], chip: Chip) -> list[float]:
        others = [g for g in geometries if not g.decodes]
        times = iter(plain(problem, others, chip) if others else ())
        return [microseconds(problem, g, chip) if g.decodes else next(times) for g in geometries]

    return estimates


def decoding_instructions(g: SpecializedGeometry) -> float:
    """Return what a wave issues for each `wgmma`, as counted in the machine code."""
    kernel_type, side = g.kernel_type, g.decodes[0]
    stored, scales = (kernel_type.tensors[name].dtype for name in (side, f"{side}_scales"))
    if not rounds_scales(stored, scales):
        return 36
    count = 24 if has_moderate_scales(kernel_type, side) else _INSTRUCTIONS[stored]
    return count + (0 if kernel_type.order(side) else 5) + 256 / g.solution.tile_k


def microseconds(problem: Problem, g: SpecializedGeometry, chip: Chip) -> float:
    """Return the slowest of the busiest SM's instructions, DRAM, and the power that the multiplies draw."""
    solution, resident = g.solution, resident_groups(g, chip)
    plan, area = schedule(problem, g, resident), solution.tile_m * solution.tile_n
    groups: float = plan.tiles * solution.split_k * solution.cluster
    if problem.type.ragged_axis:  # The schedule counts the most tiles that the groups can make.
        groups = min(groups, plan.tiles_n * (plan.tiles_m + problem.batch / 2) * solution.split_k * solution.cluster)
    rounds = max(groups, 1) / (resident // solution.occupancy)
    rounds = rounds if solution.stream_k else math.ceil(rounds)
    count = area // (g.instruction.m * g.instruction.n) * solution.tile_k // g.instruction.k
    count *= ceil_div(plan.chunks, solution.split_k * solution.cluster_k)

    fitting = g.target.shared_bytes_per_unit // (g.stages * (g.stage_bytes + g.supplied_bytes) + g.exchange_bytes)
    together = min(max(rounds, 1), solution.occupancy if solution.takes_many_tiles else max(fitting, 1))

    issued, multiplying = decoding_instructions(g), g.instruction.cycles
    cycles = max(multiplying, issued + ISSUE_CYCLES + ACCUMULATOR_SHARE * multiplying)
    if g.tile_threads == g.instruction.d.threads and together == 1:
        cycles += LONE_WORKER_CYCLES
    ending = area / STORED_PER_MICROSECOND
    if solution.cluster_k > 1:
        ending += area / EXCHANGED_PER_MICROSECOND
    restart = 0 if solution.takes_many_tiles else RESTART_MICROSECONDS
    busiest = rounds * count * cycles / BURST_MHZ + max(rounds / together - 1, 0) * (ending + restart)

    reads = dram_microseconds(problem, chip)
    drawn = groups * count * (POWER_SHARE * multiplying + DECODING_POWER * issued) / chip.compute_units / BURST_MHZ
    computing = overlapped(busiest, drawn, sharpness=POWER_SHARPNESS)
    slowest: float = overlapped(computing, reads, sharpness=MEMORY_SHARPNESS)
    slowest *= 1 + SHALLOW_RING * max(0, 4 - g.stages)
    parts = max(1 / rounds, 1) if solution.stream_k else solution.split_k * (solution.split_k > 1)
    dividing = DIVIDING_MICROSECONDS + parts * area / GATHERED_PER_MICROSECOND if parts else 0
    return LAUNCH_MICROSECONDS + slowest + ending + dividing


def with_decoding_kernels(plain: ChooseKernels) -> ChooseKernels:
    """Return a loop's kernel set, and all of its kernels that decode, which are few."""

    def choose(
        problem: Problem, geometries: Sequence[SpecializedGeometry], chip: Chip, workspace_bytes: int
    ) -> set[tuple[Solution, Division]]:
        others = [g for g in geometries if not g.decodes]
        chosen = plain(problem, others, chip, workspace_bytes) if others else set()
        own = [g.solution for g in geometries if g.decodes]
        large = [solution for solution in own if solution.tile_m * solution.tile_n >= STREAMED_AREA and workspace_bytes]
        return chosen | {(solution, "") for solution in own} | {(solution, "stream_k") for solution in large}

    return choose
