"""What a launch of the warp-specialised loop asks of the card, counted from its kernel and its sizes.

Every number may be an array, so that many kernels at many sizes are counted at once.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.problem import Epilogue, Problem
from gemmsmith.problem.epilogue.expression import walk
from gemmsmith.problem.tensor import MAX_ALIGN
from gemmsmith.selection.tile_order import NEIGHBOURS, patch_height, shared_requests, shares_requests
from gemmsmith.solution import SpecializedGeometry
from gemmsmith.solution.specialized.boxes import LINE_BYTES
from gemmsmith.solution.specialized.stores import STORE_ROWS
from gemmsmith.solution.specialized.varying_rows import stages_that_fit
from gemmsmith.targets import Chip
from gemmsmith.targets.target import KIB

MB = 1e6
_SLOW_STEPS = {"sigmoid": 5, "exp": 3, "erf": 14, "tanh": 14, "div": 3, "log": 3, "sqrt": 3, "input": 0, "constant": 0}
_SLOW_STEPS |= {"log1p": 16, "sin": 24, "cos": 24}
_QUANTIZING_STEPS = 6
_SECTOR_BYTES = 32
_INSTRUCTION_ROWS = 64
_SHARED_SECTOR_PRICE = 3  # Tiles of 88 places, whose rows end inside a sector, took 1.5 times as long as tiles of 96.
_WIDE = 2**20  # Columns enough that an input which repeats counts for nothing.


class Traits(NamedTuple):
    """A kernel, whatever the sizes. Work is for one work-group: thousands of cycles, and KiB."""

    tile_m: Any
    tile_n: Any
    tile_k: Any
    cluster_m: Any
    cluster_n: Any
    cluster_k: Any
    occupancy: Any
    stages: Any
    workers: Any
    is_persistent: Any
    hides_stores: Any
    is_swapped: Any
    warm_chunks: Any
    evicts_a: Any
    evicts_b: Any
    shares_requests: Any
    varies: Any  # It has `tile_rows`.
    ring_bytes: Any
    stage_slots: Any  # The most stages that any launch has.
    # One stage.
    multiply: Any
    operand_reads: Any
    promotion: Any
    scales: Any
    bytes_a: Any
    bytes_b: Any
    boxes: Any
    gathered: Any  # KiB that threads copy.
    # One tile.
    stored: Any
    stores_directly: Any
    remaps: Any
    narrow_boxes: Any
    epilogue_steps: Any
    held_share: Any  # Of its results, which wait in registers for the next tile's main loop.
    unstaged: Any  # KiB of matrices that the epilogue reads straight into registers.
    # Dividing K.
    has_finishing: Any
    meets: Any
    is_stream_k: Any


def traits(g: SpecializedGeometry) -> Traits:
    whole = _of_whole_tile(g)
    return with_rows(whole, g.solution.tile_rows) if g.solution.tile_rows else whole


def with_rows(t: Traits, rows: Any) -> Traits:
    """Return the traits of kernels with `tile_rows`, when each tile takes that many."""
    share = rows / t.tile_m
    return t._replace(
        **{name: getattr(t, name) * share for name in ("multiply", "bytes_a", "stored", "unstaged")},
        tile_m=rows,
        operand_reads=t.operand_reads * (_INSTRUCTION_ROWS + rows) / (_INSTRUCTION_ROWS + t.tile_m),
        stages=stages_that_fit(rows, t.bytes_b * KIB, t.ring_bytes, t.stage_slots),
    )


def _of_whole_tile(g: SpecializedGeometry) -> Traits:
    solution, instruction, kernel_type = g.solution, g.instruction, g.kernel_type
    area = solution.tile_m * solution.tile_n
    count = area * solution.tile_k / (instruction.m * instruction.n * instruction.k)
    rows_read = instruction.m + instruction.n * (2 if instruction.is_sparse else 1)
    return Traits(
        **{f"{name}_{axis}": solution.of(name, axis) for name in ("tile", "cluster") for axis in "mnk"},
        occupancy=solution.occupancy,
        stages=g.stages,
        workers=g.tile_threads // instruction.d.threads,
        is_persistent=solution.takes_many_tiles,
        hides_stores=solution.ping_pong,
        is_swapped=solution.swap != (kernel_type.d.fastest == "m"),
        warm_chunks=solution.warm_chunks,
        **{f"evicts_{name}": name in solution.evict_first for name in "ab"},
        shares_requests=shares_requests(solution),
        varies=solution.tile_rows > 0,
        ring_bytes=g.ring_bytes,
        stage_slots=g.stage_slots,
        multiply=count * instruction.cycles / 1000,
        operand_reads=count * rows_read / 4 / 1000,
        promotion=g.promotes * area / 128 * (solution.tile_k // g.run_depth) / 1000,
        scales=g.scale_words,
        bytes_a=g.boxes("a").size / KIB,
        bytes_b=g.boxes("b").size / KIB,
        boxes=g.boxes("a").columns + g.boxes("b").columns,
        gathered=g.boxes(g.gathered).size / KIB if g.gathered else 0,
        stored=area * sum(_store_price(g, name) for name in kernel_type.tensors) / KIB,
        stores_directly=solution.store == "direct",
        remaps=solution.store == "remap",
        narrow_boxes=_narrow_boxes(g),
        epilogue_steps=_steps_per_sum(kernel_type.epilogue),
        held_share=min(g.held_words / g.result_words, 1) if solution.store_in_loop else 0,
        unstaged=area * sum(_store_price(g, name, solution.tile_n) for name in _unstaged_inputs(g)) / KIB,
        has_finishing=g.has_finishing_kernel,
        meets=solution.meets_in_kernel,
        is_stream_k=solution.stream_k > 0,
    )


def _narrow_boxes(g: SpecializedGeometry) -> float:
    """Return the runs in which 64 neighbouring results are stored."""
    if not g.bulk_outputs:
        return 64 / math.gcd(64, g.instruction.n)
    return 64 / STORE_ROWS if g.transposes_boxes else len(g.box_columns) * 64 / g.store_span


def _unstaged_inputs(g: SpecializedGeometry) -> list[str]:
    staged = {name for name, _ in g.staged_inputs}
    return [name for name in g.kernel_type.epilogue.program.inputs if name not in staged]


def _store_price(g: SpecializedGeometry, name: str, columns: int = _WIDE) -> float:
    """Price one sum in bytes of whole vectors. On an H100, 2-byte stores took about four times as long."""
    kernel_type = g.kernel_type
    if (tensor := kernel_type.tensors[name]).axes not in ("mn", "nm"):
        return 0
    share = kernel_type.stored_sizes(name, {"n": columns})["n"] / columns
    if g.pair_step and g.tile_of_places["n"] * tensor.dtype.bytes % _SECTOR_BYTES:
        share *= _SHARED_SECTOR_PRICE
    return float(share * tensor.dtype.bytes * (MAX_ALIGN / min(tensor.align, tensor.whole)) ** (2 / 3))


@functools.lru_cache(maxsize=256)
def _steps_per_sum(epilogue: Epilogue) -> float:
    program = epilogue.program_with(0)
    steps = sum(_SLOW_STEPS.get(node.op, 1) for node in walk(*program.expressions.values()))
    steps += sum(len(each.terms) * (7 if each.fold == "logsumexp" else 2) for each in program.reductions.values())
    steps += sum(len(sink.parts) * _QUANTIZING_STEPS for sink in program.sinks.values() if sink.blocks)
    return steps / len(program.sums)


class Sizes(NamedTuple):
    m: Any
    n: Any
    k: Any
    batch: Any
    is_ragged: Any
    is_ragged_k: Any
    straddles_a: Any  # Its lines lie across cache lines, which doubles the requests.
    straddles_b: Any
    split_k: Any
    whole_rounds_split: Any  # By Stream-K, besides the last, ragged one.
    mapping: Any  # 0 stands for the one that shares the most requests, since selection chooses it last.
    units: Any  # SMs that can hold these clusters.
    dram_microseconds: Any
    card_units: Any
    clock_ghz: Any
    memory_gb_per_s: Any


class Demands(NamedTuple):
    chunks: Any  # Of one work-group's tile.
    work_items: Any  # Tiles on all SMs,
    rounds: Any  # and on the busiest.
    busy_units: Any
    together: Any  # Work-groups on one SM.
    places_taken: Any  # The share of the card's room for such work-groups that the launch fills.
    imbalance: Any  # The share of the last round in which some SMs have nothing left.
    filled: Any  # The share of an average tile that lies inside D.
    # KiB for each stage: what lands in the fullest tile, what it asks for itself, and what an average one does.
    landed: Any
    own_requests: Any
    requests: Any
    reaching_l2: Any  # Of the average one's requests, once neighbours have shared theirs.
    stored: Any  # KiB for each tile.
    rereads_long: Any  # How often the larger operand is fetched from L2,
    rereads_short: Any  # and the smaller.
    shares_long: Any  # Work-groups that fetch it together.
    shares_short: Any
    evicts_long: Any
    evicts_short: Any
    split_share: Any  # Of the tiles, under Stream-K.
    met_parts: Any
    partial_megabytes: Any


def demands(t: Traits, s: Sizes) -> Demands:
    cluster, area = t.cluster_m * t.cluster_n * t.cluster_k, t.tile_m * t.tile_n
    across_m, across_n = np.ceil(s.m / (t.tile_m * t.cluster_m)), np.ceil(s.n / (t.tile_n * t.cluster_n))
    # On average each group wastes almost half a tile.
    rows_of_tiles = np.where(s.is_ragged, np.minimum(across_m + 0.45 * s.batch, s.m), across_m * s.batch)
    rows = np.where(s.is_ragged, s.m, s.m * s.batch) / rows_of_tiles / t.cluster_m
    across_m = rows_of_tiles / s.batch
    work_items = rows_of_tiles * across_n * s.split_k * cluster
    rounds = np.where(t.is_stream_k, work_items / s.units, np.ceil(work_items / s.units))
    fullest = np.minimum(s.m / t.tile_m, 1), np.minimum(s.n / t.tile_n, 1)
    average = rows / t.tile_m, s.n / across_n / t.cluster_n / t.tile_n
    asked = t.bytes_a / t.cluster_n * (1 + s.straddles_a), t.bytes_b / t.cluster_m * (1 + s.straddles_b)
    places = s.units * t.occupancy
    split = t.is_stream_k * np.minimum(work_items, s.whole_rounds_split * places + (work_items - 1) % places + 1)
    b_is_long = s.n * np.where(s.is_ragged, s.batch, 1) >= s.m
    of_a, of_b = asked[0] * average[0], asked[1] * average[1]
    height = np.where(s.mapping, patch_height(s.mapping, across_m, across_n), (NEIGHBOURS * of_b / of_a) ** 0.5)
    return Demands(
        chunks=np.ceil(np.ceil(s.k / t.tile_k) / (s.split_k * t.cluster_k)),
        work_items=work_items,
        rounds=rounds,
        busy_units=np.where(t.is_stream_k, s.units, np.minimum(work_items, s.units)),
        together=np.clip(rounds, 1, t.occupancy),
        places_taken=np.where(t.is_stream_k, 1, np.minimum(work_items / places, 1)),
        imbalance=(rounds - work_items / s.units) / rounds * (rounds > 1),
        filled=average[0] * average[1],
        landed=t.bytes_a * fullest[0] + t.bytes_b * fullest[1],
        own_requests=asked[0] * fullest[0] + asked[1] * fullest[1],
        requests=of_a + of_b,
        reaching_l2=np.where(t.shares_requests, shared_requests(of_a, of_b, height, across_m, across_n), of_a + of_b),
        stored=np.where(t.has_finishing, area * 4 / KIB, t.stored) / t.cluster_k,
        rereads_long=np.where(b_is_long, across_m, across_n),
        rereads_short=np.where(b_is_long, across_n, across_m),
        shares_long=np.where(b_is_long, t.cluster_m, t.cluster_n),
        shares_short=np.where(b_is_long, t.cluster_n, t.cluster_m),
        evicts_long=np.where(b_is_long, t.evicts_b, t.evicts_a),
        evicts_short=np.where(b_is_long, t.evicts_a, t.evicts_b),
        split_share=split / work_items,
        met_parts=t.meets * area * 4 / KIB * np.where(t.is_stream_k, 1 + places / np.maximum(split, 1), s.split_k),
        partial_megabytes=t.has_finishing * s.split_k * s.m * s.n * np.where(s.is_ragged, 1, s.batch) * 4 / MB,
    )


def sizes(problem: Problem, g: SpecializedGeometry, units: int, dram_microseconds: float, chip: Chip) -> Sizes:
    straddles = [_straddles_lines(problem, g, side) for side in "ab"]
    division = g.solution.split_k, g.solution.stream_k_rounds, 0
    depth = problem.k
    if problem.type.ragged_axis == "k":  # An average group's, whose last chunk is half empty.
        depth = problem.k // max(problem.batch, 1) + g.solution.tile_k // 2
    shape = (max(size, 1) for size in (problem.m, problem.n, depth, problem.batch))
    return Sizes._make(
        (
            *shape,
            g.kernel_type.ragged_axis == "m",
            g.kernel_type.ragged_axis == "k",
            *straddles,
            *division,
            units,
            dram_microseconds,
            chip.compute_units,
            chip.clock_ghz,
            chip.memory_gb_per_s,
        )
    )


def _straddles_lines(problem: Problem, g: SpecializedGeometry, side: str) -> bool:
    """Say whether the operand's lines lie across cache lines, if its rows are dense."""
    tensor = g.kernel_type.tensors[side]
    row = 0 if g.solution.of("pack", side) else problem.sizes[tensor.fastest]
    return math.gcd(row, g.solution.tile(tensor.fastest)) * tensor.dtype.bytes % LINE_BYTES != 0
