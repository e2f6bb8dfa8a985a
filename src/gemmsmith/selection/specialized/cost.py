"""The running time of a warp-specialised kernel.

Four things can bound it: the busiest SM's multiplies, the loads that feed them, DRAM, and power, since a card at
full load slows its clock. `bounded` prices each of them. What it misses is mostly how neighbouring launches
overlap and how L2 is shared, and a small fitted network corrects that, by at most a factor of 1.5. The network sees
how close each bound is and how the kernel is built, never a size.

The rates follow a chip's own clock, size and bandwidth. The correction applies only to the cards that it was fitted
on; `fit` holds both. Everything here works on arrays, and `t`, `s`, `d` and `r` are always the traits, sizes,
demands and rates.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gemmsmith.problem import Problem
from gemmsmith.selection.memory_cost import dram_microseconds, overlapped
from gemmsmith.selection.specialized.demands import MB, Demands, Sizes, Traits, demands, sizes, traits
from gemmsmith.selection.specialized.fit import Rates, fitted
from gemmsmith.solution import SpecializedGeometry
from gemmsmith.solution.specialized.registers import MOST_CONSUMER_REGISTERS, WARPGROUP_WAVES
from gemmsmith.targets import Chip
from gemmsmith.targets.target import KIB

LARGE_CLUSTER_SHARE = 120 / 132  # The driver fits 30 clusters of four on an H100: its SMs come in uneven groups.
DRAM_READ_SHARE = 0.95  # A stream of reads runs a little faster than the copy that gives a chip its bandwidth.
TILE_CYCLES = 1000  # From a tile's first multiply to the next tile's, however small. Few timings are near it.
LEAST_GROUP_ROWS = 48  # Hardly any shorter groups were timed, so for those the correction would only guess.
TIMED_MICROSECONDS = 1300  # Few longer launches were timed, so by twice this the correction counts only half.
IDLE_PRICE = 0.02  # Where DRAM hides everything else, a tile that is mostly empty should not win by the fit's noise.
# A consumer's registers besides its sums: for addresses, for vectors or a narrow box, and for a matrix's two boxes.
ADDRESS_WORDS, VECTOR_WORDS, MATRIX_WORDS = 32, 8, 24
# Kernels that are timed in turn share one clock, so none pays for its own power. In a long run of one kernel on an
# H100, 16 KiB more from L2 for each 1000 cycles of multiplies cost a further 1 to 7%. Instructions of 128 columns,
# which read a fifth more of shared memory than those of 256, cost 4 to 7%, and those of 192 cost 1 to 4%.
SUSTAINED_KILOCYCLES = 130
L2_POWER_PRICE, USUAL_REQUESTS = 0.036 / 16, (32, 64)
SHARED_POWER_PRICE, USUAL_READS = 0.055 / 0.125, (0.625, 0.75)
# Over so long a K, Stream-K's work-groups are too far apart to share their loads, and DRAM gives each SM this many
# bytes a cycle. On an H100, 3328 x 2048 x 128256 took 3.33 ms that way, where its multiplies need 2.2.
LONG_DEPTH, UNSHARED_BYTES_PER_CYCLE = 2**15, 14


def resident_groups(g: SpecializedGeometry, chip: Chip) -> int:
    share = LARGE_CLUSTER_SHARE if g.solution.cluster > 2 else 1
    return max(g.solution.cluster, round(chip.compute_units * share)) * g.solution.occupancy


def is_comfortable(g: SpecializedGeometry) -> bool:
    """Say whether the sums and the epilogue's inputs fit in the most registers that any consumer has.

    Four consumers have only 112 each, so they are also held to what they really have to spare.
    """
    has_inputs = bool(g.kernel_type.epilogue.program.inputs)
    if g.consumer_waves >= 4 * WARPGROUP_WAVES and g.spare_registers < ADDRESS_WORDS + VECTOR_WORDS * has_inputs:
        return False
    return g.accumulator_words + ADDRESS_WORDS + _input_words(g) <= MOST_CONSUMER_REGISTERS


def _input_words(g: SpecializedGeometry) -> int:
    """The epilogue holds two boxes of each matrix that it reads, but a function only one narrow box of a staged one."""
    program = g.kernel_type.epilogue.program
    matrices = sum(program.columns_of(name).parts for name, tensor in program.inputs.items() if len(tensor.axes) == 2)
    if not g.kernel_type.epilogue.function:
        return VECTOR_WORDS * bool(program.inputs) + MATRIX_WORDS * matrices
    has_vectors = any(len(tensor.axes) == 1 for tensor in program.inputs.values())
    staged = len(g.staged_inputs)
    is_wide = staged > 1 and g.instruction.n > 128  # Its sums are then freed too late to make room.
    return VECTOR_WORDS * (has_vectors + staged + is_wide) + MATRIX_WORDS * (matrices - staged)


def specialized_tables(problem: Problem, geometries: Sequence[SpecializedGeometry], chip: Chip) -> tuple[Traits, Sizes]:
    """Return the traits and sizes of these kernels. Each field is an array, with an entry for each kernel."""
    dram = dram_microseconds(problem, chip)
    launches = [sizes(problem, g, resident_groups(g, chip) // g.solution.occupancy, dram, chip) for g in geometries]
    return Traits._make(np.array([*map(traits, geometries)], float).T), Sizes._make(np.array(launches, float).T)


def estimates(problem: Problem, geometries: Sequence[SpecializedGeometry], chip: Chip) -> list[float]:
    return list(microseconds(*specialized_tables(problem, geometries, chip), chip).tolist())


def microseconds(t: Traits, s: Sizes, chip: Chip) -> Any:
    fit, d = fitted(), demands(t, s)
    time, shares = bounded(t, s, d, fit.rates)
    correction = fit.correction(shares | features(t, s, d, time)) if fit.is_of(chip) else 0
    correction = correction * (s.m >= s.is_ragged * LEAST_GROUP_ROWS * s.batch) / (time / TIMED_MICROSECONDS).clip(1, 2)
    in_turn = TILE_CYCLES * d.rounds / (d.together * (1 + t.hides_stores) * 1000 * s.clock_ghz)
    least = np.maximum(DRAM_READ_SHARE * s.dram_microseconds, in_turn)
    floor = np.log(np.maximum(least, _out_of_step(s, d, time)) + 1e-9)
    corrected = np.logaddexp(100 * (np.log(time) + correction), 100 * floor) / 100
    idle = IDLE_PRICE * np.log(np.maximum(0.5 / d.filled, 1))
    return np.exp(corrected + idle + heat(t, d))


def heat(t: Traits, d: Demands) -> Any:
    """Return the share by which a long launch's own power slows it, beyond that of the thriftiest kernel."""
    requests = (d.requests / t.multiply).clip(*USUAL_REQUESTS) - USUAL_REQUESTS[0]
    reads = (t.operand_reads / t.multiply).clip(*USUAL_READS) - USUAL_READS[0]
    is_sustained = (d.filled * d.rounds * d.chunks * t.multiply / SUSTAINED_KILOCYCLES - 1).clip(0, 1)
    return is_sustained * (L2_POWER_PRICE * requests + SHARED_POWER_PRICE * reads)


def _out_of_step(s: Sizes, d: Demands, time: Any) -> Any:
    """Return the time if Stream-K's split tiles share no loads, where that is known to happen, and otherwise 0."""
    cycles = d.split_share * d.rounds * d.chunks * d.requests * KIB / UNSHARED_BYTES_PER_CYCLE
    unshared = (1 - d.split_share) * time + cycles / (1000 * s.clock_ghz)
    return (s.k >= LONG_DEPTH) * (d.rounds > 1) * (d.split_share > 0) * unshared


def bounded(t: Traits, s: Sizes, d: Demands, r: Rates) -> tuple[Any, dict[str, Any]]:
    """Return the time, and each bound's share of it."""
    requests = d.requests * (1 + r.out_of_step * d.split_share) * KIB / MB
    multiplying = overlapped(r.multiply * t.multiply, r.operand_reads * t.operand_reads, sharpness=16)
    alone = t.multiply * (t.promotion > 0) * (t.workers == 1)  # No other worker multiplies while this one adds.
    in_stage = {
        "multiplying": multiplying + r.promotion * t.promotion + r.lone_promotion * alone + r.scale * t.scales,
        "turning": (r.stage_turn + r.box_turn * t.boxes) / d.together,
        "ingesting": r.ingest * d.landed,
        "issuing": r.issue * d.own_requests + r.gather * t.gathered,
        "l2": r.l2 * requests * d.busy_units,
        "shared l2": r.shared_l2 * t.shares_requests * d.reaching_l2 * KIB / MB * d.busy_units,
        "latency": (r.latency + r.refill * d.landed) / (t.stages - 1) / d.together,
    }
    stage = overlapped(*in_stage.values(), sharpness=r.sharpness) * (1 + r.sharing * (t.cluster_m * t.cluster_n > 1))
    slowness = fitted().cards[0].clock_ghz / s.clock_ghz  # Of all that happens on the chip.
    tile = slowness * d.chunks * stage
    storing, computing = (slowness * part for part in _ending(t, d, r))
    ending = storing + computing
    hidden = overlapped(tile, (tile + ending) / 2, sharpness=r.sharpness)
    exposed = storing / (1 + r.held * t.held_share) + computing + r.restart * (t.held_share == 0) + r.walk * s.is_ragged
    between = t.hides_stores * hidden + (1 - t.hides_stores) * overlapped(tile + exposed, ending, sharpness=r.sharpness)
    busiest = tile + (d.rounds - 1) * (between * (d.rounds >= 1) + tile * (d.rounds < 1))

    hinted = (d.rereads_long <= 1) * d.evicts_long
    scattered = d.split_share * (d.rereads_long.clip(1, 8) ** 0.5 - 1)  # Split tiles are out of step, and reread.
    waste = r.unhinted * (1 - hinted) + r.dram_imbalance * d.imbalance + r.scattered * scattered
    dram = s.dram_microseconds * (r.dram + waste)
    energy = r.flop_energy * t.multiply + r.operand_energy * t.operand_reads + r.l2_energy * requests
    power = slowness * energy * d.chunks * d.work_items / s.card_units + r.dram_energy * s.dram_microseconds
    power = power * busiest / (busiest + r.burst)  # Short launches leave the card time to cool.

    launch = r.launch + r.exposed_launch * (d.places_taken > 0.5) - r.warmed * (t.warm_chunks > 0) * d.evicts_long
    launch = launch + r.cluster_launch * (t.cluster_m * t.cluster_n * t.cluster_k > 1)
    dividing = r.meeting * t.meets + r.meeting_part * d.met_parts
    dividing = dividing + r.finishing * t.has_finishing + r.partials * d.partial_megabytes
    time = launch + overlapped(busiest, dram, power, sharpness=r.launch_sharpness) + ending + dividing
    in_launch = {
        "busiest": busiest,
        "dram": dram,
        "power": power,
        "ending": ending,
        "dividing": dividing,
        "launch": launch,
    }
    shares = {f"{name}, of a stage": part / stage for name, part in in_stage.items()}
    return time, shares | {f"{name}, of the time": part / time for name, part in in_launch.items()}


def _ending(t: Traits, d: Demands, r: Rates) -> tuple[Any, Any]:
    """Return the time from a tile's last multiply to its last store: that of storing, and all the rest."""
    area, staged = t.tile_m * t.tile_n, r.remap * t.remaps + r.narrow_store * (t.narrow_boxes - 1)
    storing = d.stored * (r.store + r.direct_store * t.stores_directly + staged * (1 - t.stores_directly))
    computing = r.epilogue_step * t.epilogue_steps * area / 1000 / t.cluster_k * (1 - t.has_finishing)
    computing = computing + r.unstaged * t.unstaged * (1 - t.has_finishing)
    return storing * 2 / t.workers, computing * 2 / t.workers + r.exchange * (t.cluster_k > 1) * area * 4 / KIB


def features(t: Traits, s: Sizes, d: Demands, time: Any) -> dict[str, Any]:
    """Return the correction's inputs, besides the bounds' shares. Counts are held to the range that was timed."""
    counts = {
        "time": time.clip(1, 2000),
        "rounds": d.rounds.clip(0.1, 64),
        "chunks": d.chunks.clip(1, 256),
        "rereads_long": d.rereads_long.clip(1, 64),
        "rereads_short": d.rereads_short.clip(1, 256),
        **_named(d, "shares_long", "shares_short", "landed"),
        **_named(t, "multiply", "stages", "cluster_k", "narrow_boxes", "boxes"),
    }
    return {
        **{f"log {name}": np.log(count) for name, count in counts.items()},
        "places_taken": d.places_taken,
        "fills most places": d.places_taken > 0.5,
        "busy share": d.busy_units / s.units,
        **_named(d, "imbalance", "filled", "split_share"),
        "reads the long operand once": d.rereads_long <= 1,
        **_named(d, "evicts_long", "evicts_short"),
        "warm_chunks": t.warm_chunks.clip(0, 6) / 3,
        "occupancy": t.occupancy.clip(1, 2),
        **_named(t, "workers", "is_persistent", "hides_stores", "is_swapped", "stores_directly", "remaps"),
        **_named(t, "has_finishing", "meets"),
        "promotes": t.promotion > 0,
        "is_ragged": s.is_ragged,
        "log bandwidth": np.log(s.memory_gb_per_s),
        "is_ragged_k": s.is_ragged_k,
        "gathers": t.gathered > 0,
        "held_share": t.held_share,
        "log epilogue_steps": np.log(1 + t.epilogue_steps),
        "operand reads for each multiply": t.operand_reads / t.multiply,
        **_named(t, "shares_requests", "varies"),
        "share of requests that reach l2": d.reaching_l2 / d.requests,
        "requests for each byte landed": d.requests / d.landed,
    }


def _named(table: Traits | Demands, *names: str) -> dict[str, Any]:
    return {name: getattr(table, name) for name in names}
