"""The running time of the cooperative loop on an AMD chip.

A product takes as long as the slowest of three things:

    the busiest compute unit    its chunks and epilogues at the peak clock, and the latency that it cannot hide
    the power budget            the whole chip's multiplies and traffic, at the clock that the card sustains
    memory                      each tensor once from DRAM, and what each chiplet's L2 misses

The MI300X's rates are fitted to the solutions that won on such cards, by `benchmarks/amd_cost_model.py`. Other chips
have nominal ones. Every figure may be an array, so that many kernels are priced at once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.problem import Problem
from gemmsmith.selection.cooperative.operand_cost import Traffic, decoding_cycles, multiply_cycles, traffic
from gemmsmith.selection.memory_cost import dram_microseconds, overlapped
from gemmsmith.solution import CooperativeGeometry
from gemmsmith.targets import AmdTarget, Chip
from gemmsmith.targets.amd import GFX942, SIMDS_PER_UNIT

CACHE_LINE_BYTES = 128
LAUNCH_MICROSECONDS = 2.0


class Rates(NamedTuple):
    """Times are in cycles of the peak clock. Shares and factors have no unit."""

    shared: float = 1.0  # Factor on the time that the banks need.
    load_byte: float = 1 / 48  # From L2 into one compute unit.
    load: float = 4.0  # For each wave's load instruction.
    part_line: float = 0.5  # Share of a cache line's unused bytes that is paid for.
    reorder: float = 1.0  # Factor on the vector instructions that decode and transpose.
    exposed: float = 0.25  # Share of the other pipes' time that a lone work-group adds to that of the busiest.
    barrier: float = 60.0
    latency: float = 1200.0  # Of a load on a busy chip.
    start: float = 2000.0  # Of a work item, before its first multiply.
    store_byte: float = 1 / 32
    store: float = 8.0  # For each wave's store instruction.
    tail: float = 1000.0  # For a chunk that K ends inside.
    last_round: float = 0.9  # Share of a ragged last round's idle time that is lost.
    traffic_power: float = 0.1  # Cycles of multiplying that draw as much as a cycle of loading,
    shared_power: float = 0.05  # and of the banks.
    dram: float = 1.25  # Factor on its nominal time.
    missed: float = 0.4  # Time of a byte that misses L2, as a share of one from DRAM.
    partial: float = 1.0  # The same for a byte of partial sums.
    finishing: float = 4000.0  # To launch the kernel that adds them.
    meeting: float = 4000.0  # For them to meet in the main kernel.
    part: float = 100.0  # For each that one tile has.


NOMINAL = Rates()
MI300X = Rates(
    shared=3.3, load_byte=0.0613, load=2.95, part_line=0.444, reorder=1.05, exposed=0.131, barrier=94.5, latency=1010.0,
    start=4130.0, store_byte=0.333, store=6.15, tail=4540.0, last_round=1.0, traffic_power=0.0478, shared_power=0.0403,
    dram=1.0, missed=0.4, partial=2.47, finishing=7920.0, meeting=3030.0, part=128.0,
)  # fmt: skip


class Demands(NamedTuple):
    """What one work-group asks of its compute unit. Cycles, bytes and instructions are those of one chunk."""

    tile_m: Any
    tile_n: Any
    tile_k: Any
    resident: Any  # Work-groups on a compute unit.
    multiply_cycles: Any  # On the busiest SIMD.
    busy_simds: Any  # As a share of all.
    shared_cycles: Any
    vector_cycles: Any
    a_bytes: Any
    b_bytes: Any
    unused_bytes: Any  # Of the cache lines that those lie in.
    loads: Any
    barriers: Any
    in_flight: Any  # Chunks.
    result_bytes: Any  # Of a tile, and so are the next three.
    stores: Any
    partial_bytes: Any
    exchange_cycles: Any
    split_k: Any
    is_stream_k: Any
    meets_in_kernel: Any


class Sizes(NamedTuple):
    m: Any
    n: Any
    k: Any
    batch: Any
    dram_microseconds: Any

    @staticmethod
    def of(problem: Problem, chip: Chip) -> "Sizes":
        """The groups of a ragged product count as batches of the mean size."""
        sizes = {axis: float(problem.sizes[axis]) for axis in "mnk"}
        batch = max(problem.batch, 1)
        if axis := problem.type.ragged_axis:
            sizes[axis] /= batch
        m, n, k = (max(size, 1) for size in sizes.values())
        return Sizes(m, n, k, batch, dram_microseconds(problem, chip))


def rates_of(g: CooperativeGeometry, chip: Chip) -> Rates:
    is_fitted = g.target.name == GFX942.name and chip.compute_units == GFX942.chip.compute_units
    return MI300X if is_fitted else NOMINAL


def demands(g: CooperativeGeometry, resident: int) -> Demands:
    """Return what a work-group asks for, when `resident` of them fit on a compute unit."""
    solution, instruction, target, result = g.solution, g.instruction, g.target, g.kernel_type.d
    assert isinstance(target, AmdTarget)
    area = solution.tile_m * solution.tile_n
    waves = g.threads // target.lanes
    banks = target.shared_bytes_per_cycle
    is_alone, simds = instruction.d.threads == 1, min(SIMDS_PER_UNIT, waves)
    loaded, loads, wanted = traffic(g)
    written = loaded
    for side in (side for side in "ab" if g.operands[side].skips_shared):  # Each worker loads its own.
        sharers = solution.workers_n if side == "a" else solution.workers_m
        written, wanted = written - _chunk_bytes(g, side), wanted - sharers * _chunk_bytes(g, side)
    a_bytes = sum(_chunk_bytes(g, name) for name, plan in g.operands.items() if plan.side == "a")
    is_brought = all(g.operands[side].transport in ("copy", "tdm") for side in "ab")
    meets_twice = g.stages == 1 or (is_brought and g.copies_in_lane_order and g.stages == solution.prefetch_global == 2)
    store_width = min(g.result.run(result.fastest), solution.store_width or 16, 16 // result.dtype.bytes)
    return Demands(
        tile_m=solution.tile_m,
        tile_n=solution.tile_n,
        tile_k=solution.tile_k,
        resident=resident,
        multiply_cycles=multiply_cycles(g, Traffic(loaded, loads, wanted)) / simds,
        busy_simds=simds / SIMDS_PER_UNIT,
        shared_cycles=(wanted / (4 if is_alone else 1) + written) / banks,  # Neighbours share a multiply-add's read.
        vector_cycles=(decoding_cycles(g) + _reordering_cycles(g)) / simds,
        a_bytes=a_bytes,
        b_bytes=loaded - a_bytes,
        unused_bytes=sum(_unused_bytes(g, side) for side in "ab"),
        loads=loads + (0 if is_brought else loads),  # Through registers each is followed by a write.
        barriers=2 * g.steps if solution.ping_pong else 1 + meets_twice,
        in_flight=_chunks_in_flight(g, is_brought),
        result_bytes=area * result.dtype.bytes,
        stores=area / (store_width * target.lanes),
        partial_bytes=area * g.partial_type.bytes,
        exchange_cycles=2 * area * solution.local_split * g.partial_type.bytes / banks * (solution.local_split > 1),
        split_k=solution.split_k,
        is_stream_k=solution.stream_k > 0,
        meets_in_kernel=solution.meets_in_kernel,
    )


def _chunk_bytes(g: CooperativeGeometry, name: str) -> int:
    units = g.stored_extent(name, g.operands[name].axis) * g.stored_extent(name, "k") * g.solution.shared_parts
    return units * g.kernel_type.tensors[name].dtype.bytes


def _unused_bytes(g: CooperativeGeometry, side: str) -> float:
    if g.operands[side].source == "shuffled":  # Threads that take it a row at a time hop from line to line.
        return 0 if g.operands[side].skips_shared or g.stays_shuffled(side) else _chunk_bytes(g, side)
    tensor = g.kernel_type.tensors[side]
    line = g.stored_extent(side, tensor.fastest) * tensor.dtype.bytes
    return _chunk_bytes(g, side) * (-line % CACHE_LINE_BYTES) / line


def _reordering_cycles(g: CooperativeGeometry) -> float:
    """Return the cycles of one vector pipe to gather narrow elements along K, where no read transposes them."""
    words = 0.0
    for side, sharers in (("a", g.solution.workers_n), ("b", g.solution.workers_m)):
        plan = g.operands[side]
        if plan.tensor.fastest != "k" and g.instruction.k > 1 and not g.transposing_read(side):
            permutes = 4 // plan.shared_type.bytes - 1 if plan.shared_type.bytes < 4 else 0
            words += permutes * _chunk_bytes(g, side) / 4 * (1 if g.is_k_major(side) else sharers)
    return words / (16 if g.target.lanes == 64 else 32)


def _chunks_in_flight(g: CooperativeGeometry, is_brought: bool) -> float:
    """Return the passes that a load has in which to arrive."""
    ahead = g.solution.prefetch_global
    if not is_brought:
        return min(ahead, 2) / 2 or 0.25
    return max(ahead - 0.5 * (ahead == g.stages), 0.25)


def microseconds(d: Demands, s: Sizes, chip: Chip, r: Rates) -> Any:
    tiles_m = np.ceil(s.m / d.tile_m)
    tiles_n = np.ceil(s.n / d.tile_n)
    units = chip.compute_units
    tiles = tiles_m * tiles_n * s.batch
    items, chunks = tiles * d.split_k, np.ceil(np.ceil(s.k / d.tile_k) / d.split_k)
    even = items / units
    ragged = np.maximum(even + r.last_round * (np.ceil(even) - even), 1)
    rounds = np.where(d.is_stream_k, even, ragged)
    together = np.clip(np.ceil(even), 1, d.resident)

    # Rows past an edge repeat the last one, and so stay in the compute unit's own cache.
    a_bytes, b_bytes = d.a_bytes * s.m / (tiles_m * d.tile_m), d.b_bytes * s.n / (tiles_n * d.tile_n)
    loading = (a_bytes + b_bytes + r.part_line * d.unused_bytes) * r.load_byte + r.load * d.loads
    pipes = (d.multiply_cycles, r.shared * d.shared_cycles, loading, r.reorder * d.vector_cycles)
    busiest = np.maximum.reduce(np.broadcast_arrays(*pipes))
    busy = busiest + (r.exposed * (sum(pipes) - busiest) + r.barrier * d.barriers) / together
    chunk = overlapped(busy, r.latency / (d.in_flight * together))
    storing = r.store_byte * d.result_bytes + r.store * d.stores + d.exchange_cycles
    ending = storing + (r.start + r.tail * (s.k % d.tile_k > 0)) / together
    peak_mhz = 1e3 * chip.clock_ghz / chip.clock_share
    on_unit = (rounds * chunks * chunk + np.maximum(rounds, 1) * ending) / peak_mhz

    drawn = d.multiply_cycles * d.busy_simds + r.traffic_power * loading + r.shared_power * d.shared_cycles
    powered = even * chunks * drawn / (1e3 * chip.clock_ghz)

    # The tiles that a chiplet has in flight share their reads, and lie in as square a block as the sizes allow.
    sharing = np.maximum(np.minimum(items, units * d.resident) / chip.chiplets, 1)
    across = np.minimum(np.maximum(np.sqrt(sharing), sharing / tiles_m), tiles_n)
    down = np.clip(sharing / across, 1, tiles_m)
    bytes_per_microsecond = 1e3 * chip.memory_gb_per_s
    missed = items * chunks * (a_bytes / across + b_bytes / down) / bytes_per_microsecond
    in_memory = np.maximum(r.dram * s.dram_microseconds, r.missed * missed)

    split_tiles = np.where(d.is_stream_k, np.minimum(tiles, units * d.resident), tiles * (d.split_k > 1))
    parts = np.where(d.is_stream_k, 1 + units * d.resident / np.maximum(split_tiles, 1), d.split_k)
    filled = s.m * s.n / (tiles_m * d.tile_m * tiles_n * d.tile_n)
    summing = 2 * r.partial * split_tiles * parts * filled * d.partial_bytes / bytes_per_microsecond
    # Where they meet in the kernel, one compute unit reads all of a tile's parts.
    gathering = np.where(d.meets_in_kernel, r.meeting + parts * d.partial_bytes * r.load_byte, r.finishing)
    summing = summing + (split_tiles > 0) * (gathering + r.part * parts) / peak_mhz
    return LAUNCH_MICROSECONDS + overlapped(np.maximum(on_unit, powered), in_memory) + summing


def estimates(
    problem: Problem, geometries: Sequence[CooperativeGeometry], resident: Sequence[int], chip: Chip
) -> list[float]:
    """`resident` has the work-groups of each geometry that fit on one compute unit."""
    table = np.array([demands(g, count) for g, count in zip(geometries, resident, strict=True)], float)
    times = microseconds(Demands(*table.T), Sizes.of(problem, chip), chip, rates_of(geometries[0], chip))
    return [float(time) for time in times]
