"""Why a solution with the warp-specialised loop cannot be built."""

from gemmsmith.arithmetic import ceil_div, is_power_of_two
from gemmsmith.problem.dtypes import F32, stored_as
from gemmsmith.solution.instructions import is_wide
from gemmsmith.solution.operands.matrices import can_be_gathered, is_matrix
from gemmsmith.solution.operands.plan import AXIS_OF
from gemmsmith.solution.refusals import Refusal, Refusals, not_a_multiple
from gemmsmith.solution.specialized.boxes import LINE_BYTES, MAX_BOX_LINES
from gemmsmith.solution.specialized.geometry import SpecializedGeometry
from gemmsmith.solution.specialized.varying_rows import varying_rows_refusals
from gemmsmith.targets import MAX_ACCESS_BYTES
from gemmsmith.targets.nvidia import MOST_PRODUCER_REGISTERS

_GATHERING_WORDS = 14  # What a gathering thread needs besides its rows' addresses.


def specialized_refusals(g: SpecializedGeometry) -> Refusals:
    solution, target = g.solution, g.target
    is_narrow_complex = g.problem_type.acc_type.kind == "complex" and not is_wide(g.problem_type)
    if is_narrow_complex or g.problem_type.batching in ("pointers", "list"):
        yield Refusal(
            f"the copy engine cannot serve a {g.problem_type.acc_type} product "
            f"with {g.problem_type.batching} batching; use loop=cooperative",
            ["loop"],
        )
    if solution.cluster > target.max_cluster:
        yield Refusal(
            f"a cluster of {solution.cluster} is more than {target.name} allows; use at most {target.max_cluster}"
        )
    if solution.cluster_k > 1 and (solution.takes_many_tiles or solution.ping_pong or not g.share):
        yield Refusal(
            f"cluster_k={solution.cluster_k} needs one tile a work-group (no persistent, Stream-K or ping_pong), "
            f"and must divide a thread's {g.accumulator.registers} accumulators",
            ["cluster_k", "persistent", "ping_pong"],
        )
    if solution.warm_chunks and (not solution.dependent_launch or g.problem_type.ragged_axis):
        yield Refusal(
            f"warm_chunks={solution.warm_chunks} needs dependent_launch=True, and sizes that the host knows",
            ["warm_chunks", "dependent_launch"],
        )
    if solution.warm_chunks and not set(solution.evict_first) & set("ab"):
        yield Refusal(
            f"warm_chunks={solution.warm_chunks} draws in the operands that evict_first names; name a or b there",
            ["warm_chunks", "evict_first"],
        )
    if "d" in solution.evict_first and solution.store != "bulk":
        yield Refusal(
            f"evict_first={solution.evict_first} is a hint to bulk stores; use store=bulk, or cache_d=streaming",
            ["evict_first", "store", "cache_d"],
        )
    if g.register_split and g.register_split.consumer <= MOST_PRODUCER_REGISTERS:
        yield Refusal(f"occupancy={solution.occupancy} leaves the consumers too few registers; lower it", ["occupancy"])
    if solution.ping_pong and not solution.takes_many_tiles:
        yield Refusal(
            "ping_pong needs persistent=True, so that a work-group has tiles to alternate", ["ping_pong", "persistent"]
        )
    yield from _encoding_refusals(g)
    if g.kernel_type.contraction and g.kernel_type.epilogue.pairs:
        yield Refusal("this loop does not pair the columns of a contraction; use loop=cooperative", ["loop"])
    if g.gathered:
        yield from _gathering_refusals(g, g.gathered)
    for side in "ab":
        if solution.of("pack", side) and g.problem_type.tensors[side].dtype.is_sub_byte and not g.decodes_once(side):
            yield Refusal(f"the copy engine cannot widen {side.upper()}; use loop=cooperative", ["loop"])
        yield from _box_refusals(g, side)
    is_cramped = g.spare_registers < (28 if g.supplies_groups else 20)
    if g.threads > target.max_threads or is_cramped or g.instruction.d.registers + 26 > g.even_registers:
        yield Refusal(
            f"{g.consumer_words} accumulators in each of {g.consumer_waves} waves do not fit; use a smaller tile"
        )
    if not 2 <= g.stages <= g.most_stages:
        remedy = f"stages from 2 to {g.most_stages}" if g.most_stages >= 2 else "a smaller tile"
        yield Refusal(
            f"{max(g.stages, 2)} stages of {g.stage_bytes} bytes are needed, but {g.most_stages} fit in the shared "
            f"memory of {target.name} at occupancy={solution.occupancy}; use {remedy}",
            ["occupancy"],
        )
    if solution.tile_rows:
        yield from varying_rows_refusals(g)
    if solution.store == "bulk":
        yield from _bulk_store_refusals(g)
    if solution.store_in_loop:
        yield from _held_store_refusals(g)


def _encoding_refusals(g: SpecializedGeometry) -> Refusals:
    solution, problem_type = g.solution, g.kernel_type
    if g.decodes:
        yield from _decoding_refusals(g)
    elif problem_type.a.dtype.is_sub_byte or problem_type.b.dtype.is_sub_byte:
        yield Refusal(
            f"the copy engine cannot widen {problem_type.a.dtype} and {problem_type.b.dtype}; use loop=cooperative",
            ["loop"],
        )
    if problem_type.sparse and solution.swap != (problem_type.sparse == "b"):
        yield Refusal(f"the sparse operand must be the instruction's first; use swap={not solution.swap}", ["swap"])
    if problem_type.sparse and not g.instruction.is_sparse:
        yield Refusal(
            f"instruction={list(g.instruction.shape)} is not sparse; use one twice as deep, or loop=cooperative",
            ["instruction", "loop"],
        )
    if problem_type.sparse and solution.of("pack", problem_type.sparse):
        yield Refusal(
            f"a sparse operand cannot be packed; use pack_{problem_type.sparse}=False or loop=cooperative", ["loop"]
        )
    for side in "ab":
        if not (scales := problem_type.scales(side)) or scales.dequantized:
            continue
        if scales.tensor.dtype is not F32:
            yield Refusal(
                f"this loop takes block scales in f32, not {scales.tensor.dtype}; use loop=cooperative", ["loop"]
            )
        if max(scales.depth, solution.tile_k) % min(scales.depth, solution.tile_k) or g.run_depth % g.instruction.k:
            yield Refusal(
                f"blocks of {scales.depth} along K must divide tile_k={solution.tile_k} or be a multiple of it, "
                f"in whole instructions of {g.instruction.k}; change tile_k, or use loop=cooperative",
                ["tile_k", "loop"],
            )
    for name, tile in g.supplied.items():
        if tile.vector_bytes not in g.target.direct_to_shared_bytes:
            yield Refusal(
                f"this loop needs the address, strides and rows of {name} in whole words; use loop=cooperative",
                ["loop"],
            )
    if problem_type.sparse and g.run_depth % (g.instruction.k * g.index_sets):
        yield Refusal(
            f"blocks of {g.run_depth} along K are too short for the sparse instruction; use loop=cooperative", ["loop"]
        )


def _gathering_refusals(g: SpecializedGeometry, side: str) -> Refusals:
    if g.kernel_type.contraction and not (g.engine_sides and can_be_gathered(g.kernel_type, side)):
        yield Refusal(
            f"{side.upper()} is no matrix; this loop gathers one operand, in units of 16 bytes; use pack_{side}=True",
            [f"pack_{side}", "loop"],
        )
    if g.kernel_type.tensors[side].whole < 16:
        yield Refusal(f"this loop gathers {side.upper()} in whole units of 16 bytes; use loop=cooperative", ["loop"])
    if g.kernel_type.contraction and g.register_split:
        yield from _window_register_refusals(g, side, g.register_split.producer)
    sharing = "cluster_n" if side == "a" else "cluster_m"
    if (sharers := getattr(g.solution, sharing)) > 1:
        yield Refusal(
            f"{sharing}={sharers} shares {side.upper()}, but gathered rows cannot be multicast; use the other axis",
            [sharing],
        )


def _window_register_refusals(g: SpecializedGeometry, side: str, registers: int) -> Refusals:
    """Each of the producer's threads keeps an offset for each of its rows, and the row's place in each padding."""
    assert g.kernel_type.contraction
    axis, boxes = AXIS_OF[side], g.boxes(side)
    lines_at_once = len(g.producer_waves) * g.target.lanes * MAX_ACCESS_BYTES // LINE_BYTES
    rows = ceil_div(boxes.lines, lines_at_once) if boxes.axes[0] == axis else boxes.columns
    paddings = sum(padding.side == side for padding in g.kernel_type.contraction.padded)
    if rows * (1 + paddings) + _GATHERING_WORDS > registers:
        yield Refusal(
            f"the windows of tile_{axis}={g.solution.tile(axis)} rows do not fit in the producer's registers; "
            "use a smaller tile"
        )


def _decoding_refusals(g: SpecializedGeometry) -> Refusals:
    solution = g.solution
    for side in g.decodes:
        tensor, remedy = g.kernel_type.tensors[side], f"use pack_{side}=True"
        if side != g.instruction_sides[0]:
            yield Refusal(
                f"only the instruction's first operand is decoded in registers; use swap={not solution.swap}, "
                f"or pack_{side}=True",
                ["swap", f"pack_{side}"],
            )
        if tensor.fastest != "k" or tensor.dtype.bits == 6 or g.kernel_type.order(side) == "pairs":
            yield Refusal(
                f"this loop decodes 4 or 8 bits that are contiguous along K, plain or prepacked for {g.target.name}; "
                f"{remedy}",
                [f"pack_{side}", "loop"],
            )
        if not is_power_of_two(solution.tile_k):
            yield Refusal(f"tile_k={solution.tile_k} must be a power of two to decode {side.upper()}", ["tile_k"])
    if any(g.kernel_type.tensors[side].dtype.is_sub_byte for side in "ab" if side not in g.decodes):
        yield Refusal("the copy engine cannot widen a sub-byte operand; use loop=cooperative", ["loop"])


def _box_refusals(g: SpecializedGeometry, side: str) -> Refusals:
    solution, tensor, dtype = g.solution, g.kernel_type.tensors[side], g.multiplied_type(side)
    remedy = f"use pack_{side}=True or loop=cooperative"
    is_window = side == g.gathered and g.kernel_type.contraction
    if tensor.align < 16 or tensor.strided or (tensor.backwards and not is_window):
        yield Refusal(
            f"the copy engine needs the address and strides of {side.upper()} in multiples of 16 bytes; {remedy}",
            [f"pack_{side}", "loop"],
        )
    if tensor.dtype is not stored_as(dtype) and side not in g.decodes:
        yield Refusal(
            f"the copy engine cannot convert {side.upper()} from {tensor.dtype} to {dtype}; {remedy}",
            [f"pack_{side}", "loop"],
        )
    if tensor.fastest != "k" and dtype.bits != 16 and not is_wide(g.problem_type):
        yield Refusal(
            f"{dtype} is multiplied only with K contiguous, which {side.upper()} is not; {remedy}",
            [f"pack_{side}", "loop"],
        )
    if solution.of("k_major", side) not in (None, tensor.fastest == "k"):
        yield Refusal(
            f"the copy engine keeps the order of {side.upper()}; drop k_major_{side}, or {remedy}",
            [f"k_major_{side}", f"pack_{side}", "loop"],
        )
    length = LINE_BYTES // dtype.bytes
    yield from not_a_multiple("tile_k", solution.tile_k, length, "one swizzled line")
    is_described = g.operands[side].taken_from == "shared"  # Then each instruction tile starts a box.
    if is_described and tensor.fastest != "k" and solution.tile(tensor.fastest) > g.span(tensor.fastest):
        yield from not_a_multiple("the instruction's extent", g.span(AXIS_OF[side]), length, "one swizzled line")
    boxes = g.boxes(side)
    yield from not_a_multiple(f"tile_{boxes.axes[0]}", boxes.lines, 8, "the swizzle's period")
    if boxes.fetched_lines > MAX_BOX_LINES:
        yield Refusal(f"tile_{boxes.axes[0]}={boxes.lines} is more than a box holds; use at most {MAX_BOX_LINES}")


def _bulk_store_refusals(g: SpecializedGeometry) -> Refusals:
    kernel_type = g.kernel_type
    if not g.bulk_outputs or g.teams > 1:
        yield Refusal(
            "store=bulk is for whole tiles of D, which this way of dividing K does not store; use store=direct",
            ["store"],
        )
    along = kernel_type.d.fastest
    if g.transposes_boxes:
        yield from _transposed_box_refusals(g)
    for name in g.bulk_outputs:
        tensor = kernel_type.outputs[name]
        if tensor.fastest != along or tensor.align < 16 or tensor.strided or tensor.backwards:
            yield Refusal(
                f"store=bulk needs {name} contiguous along {along} in 16-byte strides; use store=remap", ["store"]
            )
        if not is_matrix(kernel_type, name):
            yield Refusal(f"store=bulk needs one stride for the rows of {name}; use store=remap", ["store"])
        if tensor.whole < 16:  # Seen on an H100: it fills the rest of a row's last 16 bytes, which are not ours.
            yield Refusal(
                f"store=bulk writes whole 16-byte units, which the rows of {name} are not; use store=remap", ["store"]
            )
        if g.box_columns[-1] * tensor.dtype.bytes < 16:
            yield Refusal(f"store=bulk needs rows of at least 16 bytes of {name}; use store=direct", ["store"])


def _transposed_box_refusals(g: SpecializedGeometry) -> Refusals:
    kernel_type = g.kernel_type
    are_halves = all(kernel_type.outputs[name].dtype.bits == 16 for name in g.bulk_outputs)
    is_paired = any(kernel_type.epilogue.program.columns_of(name).parts > 1 for name in g.bulk_outputs)
    if not are_halves or is_paired or kernel_type.epilogue.pairs or kernel_type.ragged_axis == "m" or g.store_span % 16:
        yield Refusal(
            f"with swap={g.solution.swap}, store=bulk transposes its boxes, which needs 16-bit results that are "
            "neither paired nor in groups of rows, and an instruction whose n is a multiple of 16; use store=remap",
            ["store"],
        )


def _held_store_refusals(g: SpecializedGeometry) -> Refusals:
    if g.solution.store != "bulk" or g.solution.ping_pong:
        yield Refusal(
            "store_in_loop holds back bulk stores, which ping_pong hides already; use store=bulk and ping_pong=False",
            ["store_in_loop", "store", "ping_pong"],
        )
    elif g.held_words < (box_words := g.widest_box_words):
        yield Refusal(
            f"store_in_loop needs {box_words} registers beside the {g.consumer_words} of the sums; use a smaller tile",
            ["store_in_loop"],
        )
