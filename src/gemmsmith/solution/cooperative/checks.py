"""Why a solution with the cooperative loop cannot be built."""

from gemmsmith.arithmetic import is_power_of_two
from gemmsmith.solution.cooperative.encoded_checks import block_refusals, encoding_refusals
from gemmsmith.solution.cooperative.geometry import CooperativeGeometry
from gemmsmith.solution.refusals import Refusal, Refusals, not_a_multiple
from gemmsmith.targets.amd import SIMDS_PER_UNIT
from gemmsmith.targets.target import TransposingRead

_ABOUT_SHARED_MEMORY = ("direct_to_shared", "loads_coalesced", "wave_separate", "pad", "pad_interval")


def cooperative_refusals(g: CooperativeGeometry) -> Refusals:
    yield from block_refusals(g)
    yield from _step_refusals(g)
    yield from encoding_refusals(g)
    for side in (side for side in "ab" if g.solution.of("transposing_reads", side)):
        yield from _transposing_refusals(g, side)
    for side in (side for side in "ab" if not g.operands[side].by_engine):
        yield from _load_refusals(g, side)
        yield from _register_refusals(g, side) if g.operands[side].skips_shared else _staging_refusals(g, side)
        if g.solution.of("direct_to_shared", side):
            yield from _copy_refusals(g, side)
    yield from _pipeline_refusals(g)
    if g.solution.ping_pong:
        yield from _ping_pong_refusals(g)
    yield from _option_refusals(g)


def _step_refusals(g: CooperativeGeometry) -> Refusals:
    solution = g.solution
    for axis in "mn":
        if g.instruction.d.threads == 1 and (asked := solution.of("vector_width", axis)):
            yield from not_a_multiple(f"vector_width_{axis}", asked, g.span(axis), "a packed multiply-add")
        if g.repeats(axis) % (width := g.vector_width(axis)):
            yield Refusal(
                f"vector_width_{axis}={width} must divide a worker's {g.repeats(axis)} instruction tiles; use 0",
                [f"vector_width_{axis}"],
            )
    for name in ("local_read_width", "k_interleave"):
        if (width := getattr(solution, name)) and not is_power_of_two(width):
            yield Refusal(f"{name}={width} must be a power of two, such as {1 << (width.bit_length() - 1)}", [name])
    if solution.local_read_width and not {"a", "b"} & set(g.shared_sides):
        yield Refusal(
            "local_read_width has no effect when both operands skip shared memory; drop it", ["local_read_width"]
        )
    if solution.k_interleave > 1 and g.instruction.k == 1 and all(g.interleave(side) == 1 for side in "ab"):
        yield Refusal(
            f"k_interleave={solution.k_interleave} needs a tile-contiguous operand in shared memory; drop k_major_a",
            ["k_interleave", "k_major_a"],
        )
    depth = solution.shared_parts * solution.local_split * g.step_k
    yield from not_a_multiple(
        "tile_k", solution.tile_k, depth, "a step of every team, in each of shared_parts", ["shared_parts"]
    )


def _transposing_refusals(g: CooperativeGeometry, side: str) -> Refusals:
    plan = g.operands[side]
    name = f"transposing_reads_{side}"
    read = g.transposing_read(side)
    if not read:
        memory, dtype = ("global", plan.tensor.dtype) if plan.skips_shared else ("shared", plan.shared_type)
        yield Refusal(f"{g.target.name} cannot transpose {dtype} as it reads {memory} memory; drop {name}", [name])
        return
    if g.is_k_major(side) or g.interleave(side) > 1:
        yield Refusal(
            f"{name} is for an operand whose rows lie side by side, which those of {side.upper()} do not; drop it",
            [name, f"k_major_{side}", "k_interleave"],
        )
    if not g.transposed_layout(side):
        yield Refusal(
            f"{name} needs a matrix instruction, vector_width_{plan.axis}=1, and a multiple of {read.width} elements "
            "for each lane in a step; drop it",
            [name, "instruction", f"vector_width_{plan.axis}"],
        )
    if plan.skips_shared:
        is_plain = plan.source in ("dense", "packed") and plan.tensor.aligned_elements >= read.width
        if not (is_plain and g.solution.buffer_load) or g.solution.of("load_width", side):
            yield Refusal(
                f"{name} loads aligned vectors of {read.size} bytes from a matrix, with buffer_load=True and no "
                f"load_width_{side}; drop it",
                [name, f"load_width_{side}", "buffer_load"],
            )
    elif not g.smallest_tile(side) and not plan.is_copied:
        yield broken_vectors(side, read)


def broken_vectors(side: str, read: TransposingRead) -> Refusal:
    """Return the refusal of a padding that leaves no arrangement of the tile for a transposing read."""
    name, pad, interval = f"transposing_reads_{side}", f"pad_{side}", f"pad_interval_{side}"
    text = f"{name} reads aligned vectors of {read.size} bytes, which this padding breaks up; drop {pad} and {interval}"
    return Refusal(text, [name, pad, interval])


def _load_refusals(g: CooperativeGeometry, side: str) -> Refusals:
    if g.kernel_type.tensors[side].far and g.solution.buffer_load:
        yield Refusal(
            f"the strides of {side.upper()} are negative or too long for 32-bit offsets; use buffer_load=False",
            ["buffer_load"],
        )


def _register_refusals(g: CooperativeGeometry, side: str) -> Refusals:
    solution, name = g.solution, f"direct_to_registers_{side}"
    for parameter in _ABOUT_SHARED_MEMORY:
        if (value := solution.of(parameter, side)) and (parameter, value) != ("loads_coalesced", 1):
            yield Refusal(
                f"{parameter}_{side}={value} is for an operand in shared memory; drop it, or {name}",
                [f"{parameter}_{side}", name],
            )
    if g.transposes(side):
        yield Refusal(f"{name} keeps the order of {side.upper()}; drop k_major_{side}", [name, f"k_major_{side}"])


def _staging_refusals(g: CooperativeGeometry, side: str) -> Refusals:
    solution, pattern = g.solution, g.load_pattern(side)
    fast, loads = pattern.axes[1], pattern.loads_coalesced
    multiple = (
        (pattern.width / g.operands[side].density).numerator * solution.shared_parts if fast == "k" else pattern.width
    )
    yield from not_a_multiple(
        f"tile_{fast}", solution.tile(fast), multiple, f"load_width_{side}", [f"load_width_{side}"]
    )
    if loads and (pattern.line_vectors % loads or pattern.across > g.threads):
        yield Refusal(
            f"loads_coalesced_{side}={loads} must divide a line's {pattern.line_vectors} vectors, "
            f"leaving at most one for each of {g.threads} threads; use 0",
            [f"loads_coalesced_{side}"],
        )
    if pattern.wave_separate and (pattern.lanes % pattern.across or pattern.lines % pattern.waves):
        yield Refusal(
            f"wave_separate_{side} needs as many whole lines for each wave, but {pattern.waves} waves have "
            f"{pattern.lines} lines of {pattern.across} threads; use 0, or another load_width_{side}",
            [f"wave_separate_{side}", f"load_width_{side}"],
        )
    pad, interval = solution.of("pad", side) or 0, solution.of("pad_interval", side) or 0
    if not 0 <= pad <= 256 or interval < 0 or interval % g.operands[side].shared_type.bytes:
        yield Refusal(
            f"pad_{side}={pad} must be from 0 to 256, and pad_interval_{side}={interval} a whole number of elements",
            [f"pad_{side}", f"pad_interval_{side}"],
        )


def _copy_refusals(g: CooperativeGeometry, side: str) -> Refusals:
    solution, target, tensor, name = g.solution, g.target, g.kernel_type.tensors[side], f"direct_to_shared_{side}"
    size = g.access_width(side) * tensor.dtype.bytes
    if not target.direct_to_shared_bytes:
        yield Refusal(f"{target.name} cannot load straight to shared memory; drop {name}", [name])
    if "convert" in g.operands[side].transforms:
        yield Refusal(
            f"{name} cannot convert {tensor.dtype} to {g.operands[side].shared_type}; drop it, or use pack_{side}=True",
            [name, f"pack_{side}"],
        )
    if size not in target.direct_to_shared_bytes:
        yield Refusal(
            f"{name} moves {' or '.join(map(str, target.direct_to_shared_bytes))} bytes a lane on {target.name}, "
            f"but load_width_{side} and the alignment of {side.upper()} allow {size}; change one, or drop {name}",
            [name, f"load_width_{side}"],
        )
    if g.interleave(side) > 1 or (g.transposes(side) and (g.access_width(side) > 1 or g.copies_in_lane_order)):
        yield Refusal(
            f"{name} cannot reorder these vectors; drop k_major_{side} and k_interleave",
            [name, f"k_major_{side}", "k_interleave"],
        )
    if solution.shared_parts > 1:
        yield Refusal(
            f"shared_parts={solution.shared_parts} holds a chunk in registers, which {name} skips; drop one of them",
            ["shared_parts", name],
        )
    if solution.of("cache", side) and not g.copies_in_lane_order:
        yield Refusal(f"{name} takes no cache policy on {target.name}; drop cache_{side}", [name, f"cache_{side}"])
    if g.copies_in_lane_order and not solution.buffer_load:
        yield Refusal(f"{name} needs buffer_load=True on {target.name}; drop one of them", [name, "buffer_load"])
    fills_evenly = not g.copies_in_lane_order or g.copies_flat(side) or g.load_pattern(side).is_even
    if not fills_evenly or not g.smallest_tile(side):
        whole = size * target.lanes if g.copies_in_lane_order else size
        yield Refusal(
            f"{name} fills {whole} bytes of shared memory at once, which this tile, padding or order of loads "
            f"breaks up; drop pad_{side}, pad_interval_{side} and loads_coalesced_{side}, or drop {name}",
            [name, f"pad_{side}", f"pad_interval_{side}", f"loads_coalesced_{side}"],
        )


def _pipeline_refusals(g: CooperativeGeometry) -> Refusals:
    solution, ahead = g.solution, g.solution.prefetch_global
    copied = g.transported_by("copy") + g.transported_by("tdm")
    if ahead > 2 and (not copied or len(copied) < len(g.shared_sides)):
        yield Refusal(
            f"prefetch_global={ahead} needs direct_to_shared_a and direct_to_shared_b; without them use 2",
            ["prefetch_global", "direct_to_shared_a", "direct_to_shared_b"],
        )
    if g.stages > 2 and not copied:
        yield Refusal(
            f"stages={g.stages} needs direct_to_shared_a or direct_to_shared_b; without them use 2",
            ["stages", "direct_to_shared_a", "direct_to_shared_b"],
        )
    if g.stages > 1 and not ahead:
        yield Refusal(
            f"stages={g.stages} needs prefetch_global of at least 1; use stages=1", ["stages", "prefetch_global"]
        )
    if solution.unroll_stages and g.stages == 1:
        yield Refusal("unroll_stages needs two stages or more; drop it", ["unroll_stages", "stages"])
    if copied and g.stages < ahead:
        yield Refusal(
            f"prefetch_global={ahead} copies into {ahead} stages, but stages={g.stages}; use stages={ahead}",
            ["prefetch_global", "stages"],
        )
    if (needed := g.stages * g.least_stage_bytes) > g.shared_limit:
        fitting = solution.tile_k * g.shared_limit // needed // g.step_k * g.step_k
        yield Refusal(
            f"a {solution.tile_m} x {solution.tile_n} x {solution.tile_k} tile with stages={g.stages} needs {needed} "
            f"bytes of shared memory, but {g.target.name} has {g.shared_limit}; "
            f"use {f'tile_k<={fitting} or ' if fitting else ''}a smaller tile",
            ["stages"],
        )
    if solution.prefetch_across_tiles and not (solution.takes_many_tiles and ahead and g.shared_sides):
        yield Refusal(
            "prefetch_across_tiles needs persistent=True or Stream-K, prefetch_global, and a tile in shared memory",
            ["prefetch_across_tiles", "persistent", "prefetch_global"],
        )
    if solution.prefetch_across_tiles and copied and (solution.local_split > 1 or solution.store == "remap"):
        yield Refusal(
            "prefetch_across_tiles would copy into shared memory that the epilogue is using; drop it",
            ["prefetch_across_tiles"],
        )


def _ping_pong_refusals(g: CooperativeGeometry) -> Refusals:
    solution, waves = g.solution, g.threads // g.target.lanes
    if g.target.vendor != "amd":
        yield Refusal(
            f"ping_pong needs wave priorities with loop=cooperative, and {g.target.name} has none; drop it",
            ["ping_pong", "loop"],
            is_of_another_loop=True,
        )
    if waves != 2 * SIMDS_PER_UNIT or g.instruction.d.threads == 1:
        yield Refusal(
            f"ping_pong pairs the waves of a matrix instruction on each of {SIMDS_PER_UNIT} SIMDs, so it needs "
            f"{2 * SIMDS_PER_UNIT}, such as workers_m=2 and workers_n=4",
            ["ping_pong", "workers_m", "workers_n", "instruction"],
        )
    least = max(2, solution.prefetch_global + 1 if g.transported_by("copy") else 0)
    if g.stages < least or not g.shared_sides:
        yield Refusal(
            f"ping_pong fills a stage of shared memory while the later waves still read another; use stages={least}",
            ["ping_pong", "stages", "prefetch_global"],
        )
    if solution.prefetch_local != 1:
        yield Refusal(
            f"prefetch_local={solution.prefetch_local} has no meaning with ping_pong, where a wave reads one step "
            "while its partner multiplies; drop it",
            ["ping_pong", "prefetch_local"],
        )


def _option_refusals(g: CooperativeGeometry) -> Refusals:
    solution = g.solution
    if solution.accumulate_in_vgprs and not g.target.accumulator_registers:
        yield Refusal(f"{g.target.name} has one register file; drop accumulate_in_vgprs", ["accumulate_in_vgprs"])
    if solution.accumulate_in_vgprs and g.target.only_accumulator_registers and g.instruction.d.threads > 1:
        yield Refusal(
            f"the matrix instructions of {g.target.name} write only accumulator registers; drop accumulate_in_vgprs",
            ["accumulate_in_vgprs"],
        )
    if solution.stagger and (not is_power_of_two(solution.stagger) or g.problem_type.batch_invariant):
        yield Refusal(
            f"stagger={solution.stagger} must be a power of two, and 0 for a batch-invariant product", ["stagger"]
        )
    if solution.store == "bulk":
        yield Refusal("store=bulk needs loop=copy_engine; use store=direct or remap", ["store", "loop"])
    if solution.store_in_loop and (g.teams > 1 or g.has_finishing_kernel or solution.store != "direct"):
        yield Refusal(
            "store_in_loop is for direct stores of finished tiles; use store=direct, local_split=1 and split_k=1",
            ["store_in_loop", "store", "local_split", "split_k"],
        )
    if "shared_writes" in solution.disable and "global_reads" not in solution.disable and g.transported_by("copy"):
        yield Refusal(
            "with direct_to_shared the global reads are the shared writes; disable global_reads too", ["disable"]
        )
