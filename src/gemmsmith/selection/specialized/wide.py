"""Candidates and costs for the warp-specialised loop in f32, f64 and complex.

The figures are fitted to 512 timings of 76 problems on an H200, with a median error of 4%.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gemmsmith.arithmetic import ceil_div
from gemmsmith.problem import Problem, ProblemType
from gemmsmith.problem.dtypes import C64, C128, F32, F64
from gemmsmith.selection.candidates import Candidates, Family, Fields
from gemmsmith.selection.memory_cost import dram_microseconds, tensor_bytes
from gemmsmith.selection.specialized.candidates import ring_fields
from gemmsmith.selection.specialized.cost import resident_groups
from gemmsmith.solution.instructions import matrix_instructions
from gemmsmith.solution.schedule import schedule
from gemmsmith.solution.specialized.boxes import LINE_BYTES
from gemmsmith.solution.specialized.wide import WideGeometry
from gemmsmith.targets import Chip, Target


class _Form(NamedTuple):
    tile: tuple[int, int]
    workers: tuple[int, int]
    lines: int = 1  # Of 128 bytes of K in each stage.
    store: str = "direct"


_FORMS = {
    F64: (
        _Form((128, 128), (2, 4)),
        _Form((128, 96), (4, 2)),
        _Form((128, 64), (4, 2)),
        _Form((64, 64), (2, 4), 2),
        _Form((32, 64), (2, 4), 2),
        _Form((32, 32), (2, 4), 4),
        _Form((16, 64), (1, 8), 2),
        _Form((64, 16), (4, 2), 2),
        _Form((16, 32), (1, 4), 4),
    ),
    C128: (
        _Form((64, 128), (4, 2), store="remap"),  # Half a percent faster than with two lines and direct stores.
        _Form((64, 96), (4, 2), 2),
        _Form((64, 64), (4, 2), 2),
        _Form((32, 64), (2, 4), 2),
        _Form((32, 32), (4, 2), 4),
        _Form((16, 32), (2, 4), 4),
        _Form((8, 64), (1, 8), 2),
        _Form((64, 8), (8, 1), 2),
    ),
    F32: (
        _Form((128, 256), (16, 16)),
        _Form((128, 192), (16, 16)),
        _Form((128, 128), (16, 16)),
        _Form((64, 128), (16, 16)),
        _Form((64, 64), (8, 16)),
        _Form((32, 64), (8, 16)),
        _Form((16, 64), (8, 16)),
        _Form((64, 16), (16, 8)),
        _Form((16, 32), (8, 16)),
    ),
    C64: (
        _Form((128, 128), (16, 16), 2),
        _Form((128, 96), (16, 16)),
        _Form((64, 128), (16, 16)),
        _Form((64, 64), (16, 16)),
        _Form((32, 64), (8, 16)),
        _Form((16, 64), (8, 16)),
        _Form((64, 16), (16, 8)),
        _Form((16, 32), (8, 16)),
    ),
}
LEAST_TURNED_AREA = 128 * 128  # Smaller tiles serve products that are too small to pay for a copy.

START_MICROSECONDS, SPLIT_MICROSECONDS = 2.45, 1.1
# In cycles of one compute unit, at the peak clock. Only long f64 products fall below it, on any tile alike.
MULTIPLY_ADDS_PER_CYCLE = 128  # Real ones, in f32 or on the f64 tensor cores.
CHUNK_CYCLES = 100  # With matrix instructions, a chunk of 8 takes half of that.
LONE_READ_CYCLES, MATRIX_READ_CYCLES = 0.375, 0.03  # For each line of a stage, and each row or column of workers.
STORE_CYCLES, WORD_STORE_CYCLES = 0.012, 0.11  # For each byte of a tile.
STREAM_K_CYCLES, MEETING_CYCLES, PART_CYCLES = 3400, 0.11, 0.011  # Once, for each byte of a tile, and for each part's.
# The share that they add where a thread's sums fill 128 registers, by the type and the number of K-major operands.
BANK_CONFLICTS = {(F32, 2): 0.17, (F32, 1): 0.085, (C64, 1): 0.05}
UNSHARED_READS = 0.1  # The share of Stream-K's loads that miss L2, since its tiles are at different depths.
PARTIAL_SUM_TRIPS = 1.7
EXPOSED = 0.3  # The share of the shorter that adds to the longer, of the time to multiply and the time in DRAM.


def wide_candidates(problem_type: ProblemType, target: Target, fixed: Mapping[str, Any], broad: bool) -> Candidates:
    dtype = problem_type.acc_type
    rows = matrix_instructions(problem_type, target, swap=False)
    common = ring_fields(problem_type, dtype.bits) | {"persistent": fixed.get("cluster_k", 1) == 1}
    common["instruction"] = fixed.get("instruction", rows[0].shape if rows else None)
    turned = _turned(problem_type, common)
    for form in _FORMS[dtype]:
        depth = form.lines * LINE_BYTES // dtype.bytes
        fields = common | {"tile_m": form.tile[0], "tile_n": form.tile[1], "tile_k": depth, "store": form.store}
        yield _variations(fields, form)
        if turned and math.prod(form.tile) >= LEAST_TURNED_AREA:
            yield _variations(fields | turned, form)
        if broad:
            yield _variations(fields | {"cluster_m": 2}, form)
            yield _variations(fields | {"tile_k": 2 * depth}, form)


def _turned(problem_type: ProblemType, common: Fields) -> Fields:
    """Return the fields that pack the operands into the order in which multiply-adds have the fewest bank conflicts.

    In f32 that is along the tile: a vector along K puts both factors of every multiply-add in one register bank, where
    half of the sums lie too. In c64 either order serves, if both operands have it.
    """
    k_major = [side for side in "ab" if problem_type.tensors[side].fastest == "k" or common.get(f"pack_{side}")]
    if problem_type.acc_type is F32:
        return {f"pack_{side}": True for side in k_major} | {f"k_major_{side}": False for side in k_major}
    if problem_type.acc_type is C64 and len(k_major) == 1:
        return {f"pack_{side}": True for side in "ab" if side not in k_major}
    return {}


def _variations(fields: Fields, form: _Form) -> Family:
    """Yield the form's own workers, and then others, for a tile or an instruction that the caller fixed."""
    is_alone = fields["instruction"] is None
    for workers_m, workers_n in (form.workers, *(((16, 16), (8, 16)) if is_alone else ((2, 4), (2, 2)))):
        yield fields | {"workers_m": workers_m, "workers_n": workers_n, "lanes_m": 8 if is_alone else 0}


def estimates(problem: Problem, geometries: Sequence[WideGeometry], chip: Chip) -> list[float]:
    dram = dram_microseconds(problem, chip)
    crowding = min(1, sum(tensor_bytes(problem, side) for side in "ab") / chip.l2_bytes)
    return [_microseconds(problem, g, chip, dram, crowding) for g in geometries]


def _chunk_cycles(g: WideGeometry) -> float:
    solution, dtype = g.solution, g.kernel_type.acc_type
    multiplying = solution.tile_m * solution.tile_n * solution.tile_k * dtype.parts**2 / MULTIPLY_ADDS_PER_CYCLE
    lines = (g.boxes("a").size * solution.workers_n + g.boxes("b").size * solution.workers_m) / LINE_BYTES
    if not g.has_lone_workers:
        return CHUNK_CYCLES * min(solution.tile_k / 16, 1) + multiplying + MATRIX_READ_CYCLES * lines
    k_major = sum(g.boxes(side).axes[1] == "k" for side in "ab")
    multiplying *= 1 + BANK_CONFLICTS.get((dtype, k_major), 0) * g.accumulator_words / 128
    return CHUNK_CYCLES + multiplying * g.instruction.cycles + LONE_READ_CYCLES * lines


def _microseconds(problem: Problem, g: WideGeometry, chip: Chip, dram: float, crowding: float) -> float:
    solution, resident, bytes_per_microsecond = g.solution, resident_groups(g, chip), 1e3 * chip.memory_gb_per_s
    plan = schedule(problem, g, resident)
    units = max(1, min(resident // solution.occupancy // solution.cluster, plan.workers))
    items, tile_bytes = plan.tiles * solution.split_k, solution.tile_m * solution.tile_n * g.element_bytes
    rounds = items / units if solution.stream_k else ceil_div(items, units)
    stores_words = g.kernel_type.acc_type is F32 and g.vector_width(g.kernel_type.d.fastest) == 1
    cycles = rounds * ceil_div(plan.chunks, solution.split_k * solution.cluster_k) * _chunk_cycles(g)
    cycles += max(rounds, 1) * tile_bytes * (WORD_STORE_CYCLES if stores_words else STORE_CYCLES)
    if solution.stream_k:
        cycles += STREAM_K_CYCLES + tile_bytes * (MEETING_CYCLES + PART_CYCLES * units / max(plan.split_tiles, 1))
        streamed = plan.split_tiles * solution.cluster * plan.chunks * g.stage_bytes
        dram += UNSHARED_READS * crowding * streamed / bytes_per_microsecond
    compute = cycles / (1e3 * chip.clock_ghz / chip.clock_share)
    total = START_MICROSECONDS + max(compute, dram) + EXPOSED * min(compute, dram)
    if solution.split_k > 1:
        total += SPLIT_MICROSECONDS + PARTIAL_SUM_TRIPS * items * solution.cluster * tile_bytes / bytes_per_microsecond
    return total
