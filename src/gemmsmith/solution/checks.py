"""Why a solution cannot be built. Each refusal names the parameter, its value and the remedy."""

import functools
from dataclasses import fields, replace
from itertools import chain

from gemmsmith.problem import ProblemType
from gemmsmith.problem.dtypes import stored_as
from gemmsmith.solution.amd_checks import CACHE_BITS, amd_refusals
from gemmsmith.solution.epilogue.checks import epilogue_refusals
from gemmsmith.solution.loops import Geometry, loop_asked_as
from gemmsmith.solution.operands.contraction_checks import contraction_refusals
from gemmsmith.solution.operands.fallback import FALLBACK, may_leave_bf16
from gemmsmith.solution.operands.pieces import piece_refusals, scheme_for, type_of_pieces
from gemmsmith.solution.operands.reordering import reordering, reordering_refusals
from gemmsmith.solution.operands.shuffle_checks import shuffle_refusals
from gemmsmith.solution.parameters import Solution, not_honoured_by
from gemmsmith.solution.refusals import Refusal, Refusals, Refused, not_a_multiple
from gemmsmith.solution.requirements import requirement_refusals
from gemmsmith.solution.tiling import UNPACKABLE_BATCHINGS, Tiling
from gemmsmith.targets import AmdTarget, Target

_DEFAULTS = {field.name: field.default for field in fields(Solution)}


@functools.lru_cache(maxsize=4096)
def geometry(problem_type: ProblemType, solution: Solution, target: Target) -> Geometry:
    """Everything that follows from `solution`. Raises `Unsupported` if it cannot be built."""
    target = target.with_lanes(solution.wave_lanes)
    for refusal in amd_refusals(problem_type, solution, target):
        raise Refused(refusal)
    for refusal in chain(piece_refusals(problem_type, solution), _reordering_refusals(problem_type, solution)):
        raise Refused(refusal)
    scheme = scheme_for(problem_type, solution.emulate_tf32)
    multiplied = type_of_pieces(problem_type, scheme) if scheme else problem_type
    loop = loop_asked_as(solution.loop, multiplied, target)
    if scheme:
        g = replace(loop.geometry(multiplied, solution, target), pieces_of=problem_type)
    elif solution.reorder:
        plan = reordering(problem_type, solution.reorder)
        g = replace(loop.geometry(plan.type, solution, target), reordering=plan)
    else:
        g = loop.geometry(problem_type, solution, target)
    for refusal in chain(
        _tiling_refusals(g), epilogue_refusals(g), loop.refusals(g), _split_refusals(g), _store_refusals(g)
    ):
        raise Refused(refusal)
    fallback_of(g)
    return g


def _reordering_refusals(problem_type: ProblemType, solution: Solution) -> Refusals:
    yield from reordering_refusals(problem_type, solution.reorder)
    if solution.reorder and solution.requires:
        yield Refusal("copies have sizes and strides of their own; drop requires or reorder", ["requires", "reorder"])


def fallback_of(g: Tiling) -> Geometry | None:
    """Return the kernel that stands by for MX scales which take the elements out of bf16's range, if `g` needs one."""
    if g.multiplied_as is g.problem_type or not may_leave_bf16(g.problem_type):
        return None
    varies_with_rows = g.problem_type.scales("a") or g.problem_type.batching not in ("single", "ragged_m")
    if g.problem_type.batch_invariant and varies_with_rows:
        text = "one row's MX scales could send all rows to another kernel, which is not batch-invariant"
        raise Refused(Refusal(f"{text}; use loop=cooperative", ["loop"]))
    for side in g.decodes:
        text = f"the range of {side.upper()} is checked only where it is decoded once; use pack_{side}=True"
        raise Refused(Refusal(text, [f"pack_{side}", "loop"]))
    return geometry(g.problem_type, FALLBACK, g.target)


def loop_refusals(loop: str, target: Target) -> Refusals:
    if loop == "copy_engine" and not target.copy_engine:
        yield Refusal(f"{target.name} has no copy engine; use loop=cooperative", ["loop"])


def _tiling_refusals(g: Tiling) -> Refusals:
    solution, target = g.solution, g.target
    yield from contraction_refusals(g.problem_type, solution, target)
    yield from shuffle_refusals(g)
    yield from loop_refusals(solution.loop, target)
    for name in not_honoured_by(g.loop):
        if (value := getattr(solution, name)) != _DEFAULTS[name]:
            text = f"{name}={value} has no meaning with loop={solution.loop} on {target.name}; drop it"
            yield Refusal(text, [name, "loop"], is_of_another_loop=True)
    if solution.dependent_launch and not target.dependent_launch:
        yield Refusal(f"{target.name} has no dependent launch; use dependent_launch=False", ["dependent_launch"])
    if solution.preload_arguments and not (isinstance(target, AmdTarget) and target.preloaded_words):
        yield Refusal(f"{target.name} cannot preload arguments; use preload_arguments=False", ["preload_arguments"])
    yield from requirement_refusals(g.problem_type, solution)
    yield from _worker_refusals(g)
    for axis in "mn":
        covered = g.span(axis) * solution.of("workers", axis)
        yield from not_a_multiple(
            f"tile_{axis}",
            solution.tile(axis),
            covered,
            f"instruction x workers_{axis}",
            ["instruction", f"workers_{axis}"],
        )
    if g.tile_threads % target.lanes or g.tile_threads > target.max_threads:
        yield Refusal(
            f"workers_m x workers_n x local_split makes {g.tile_threads} threads; "
            f"use a multiple of {target.lanes}, up to {target.max_threads}",
            ["workers_m", "workers_n", "local_split"],
        )
    room = min(target.registers + target.accumulator_registers, target.registers_per_unit // g.tile_threads) - 16
    if g.accumulator_words > min(room, max(target.registers - 16, target.accumulator_registers)):
        yield Refusal(
            f"a {solution.tile_m} x {solution.tile_n} tile needs {g.accumulator_words} accumulator registers a thread, "
            f"more than {target.name} has for {g.tile_threads} threads; use a smaller tile"
        )
    yield from _tensor_refusals(g)


def _tensor_refusals(g: Tiling) -> Refusals:
    solution = g.solution
    for name, tensor in g.problem_type.tensors.items():
        if tensor.align < tensor.dtype.bytes and not g.target.unaligned_access:
            yield Refusal(
                f"{g.target.name} needs {name} aligned to its {tensor.dtype.bytes}-byte elements; pass a copy of it"
            )
    for side, factor in zip("ab", g.problem_type.factor_types, strict=True):
        rounds_twice = stored_as(factor) not in (g.problem_type.tensors[side].dtype, stored_as(g.multiplied_type(side)))
        if rounds_twice and (solution.pack_a or solution.pack_b) and not solution.of("pack", side):
            yield Refusal(
                f"{side.upper()} is rounded to {factor} and then widened, so pack it too; use pack_{side}=True",
                [f"pack_{side}"],
            )
    if (solution.pack_a or solution.pack_b) and g.problem_type.promotes_sums:
        yield Refusal("16-bit pieces are packed as they are cut; drop pack_a and pack_b", ["pack_a", "pack_b"])
    if (solution.pack_a or solution.pack_b) and g.problem_type.batching in UNPACKABLE_BATCHINGS:
        yield Refusal(
            f"operands cannot be packed with {g.problem_type.batching} batching; use pack_a=False and pack_b=False",
            ["pack_a", "pack_b"],
        )


def _worker_refusals(g: Tiling) -> Refusals:
    solution, blocks, lanes = g.solution, g.instruction.blocks, g.target.lanes
    if blocks % solution.blocks_m:
        yield Refusal(
            f"blocks_m={solution.blocks_m} must divide the instruction's {blocks} blocks; use 1", ["blocks_m"]
        )
    if solution.lanes_m and g.instruction.d.threads > 1:
        yield Refusal(
            f"lanes_m={solution.lanes_m} is for multiply-adds, as a matrix instruction places its own lanes; drop it",
            ["lanes_m"],
        )
    if (rows := solution.lanes_m) and (lanes % rows or solution.workers_m % rows or solution.workers_n * rows % lanes):
        yield Refusal(
            f"lanes_m={rows} must cut a wave of {lanes} into a block that divides "
            f"workers_m={solution.workers_m} by workers_n={solution.workers_n}; use 0",
            ["lanes_m", "workers_m", "workers_n"],
        )


def _refinements(solution: Solution) -> dict[str, tuple[str, bool]]:
    """Return each parameter that refines another: what it needs, and whether it has that."""
    splits, staggers = ("split_k of 2 or more", solution.split_k > 1), ("stagger of 2 or more", solution.stagger > 1)
    return {
        **dict.fromkeys(("split_algorithm", "split_contiguous", "split_slices_last"), splits),
        **dict.fromkeys(("stagger_stride", "stagger_mapping"), staggers),
        "stream_k_rounds": ("stream_k of 2 or 3", solution.stream_k > 1),
        "serpentine_k": ("persistent=True or Stream-K", solution.takes_many_tiles),
        "chiplet_group": ("chiplets of 2 or more", solution.chiplets > 1),
    }


def _split_refusals(g: Tiling) -> Refusals:
    solution, problem_type = g.solution, g.problem_type
    if solution.stream_k and solution.split_k > 1:
        yield Refusal(f"stream_k={solution.stream_k} divides K by itself; use split_k=1", ["stream_k", "split_k"])
    if solution.stream_k and problem_type.batching in ("ragged_m", "ragged_k", "list"):
        yield Refusal(
            "Stream-K needs tiles of one depth, counted on the host, which groups do not have; use split_k",
            ["stream_k", "split_k"],
        )
    if solution.stream_k and problem_type.batch_invariant:
        yield Refusal(
            "Stream-K divides K in a way that depends on M, so it cannot be batch-invariant; use split_k",
            ["stream_k", "split_k"],
        )
    if solution.serpentine_k and (problem_type.batch_invariant or problem_type.gathered):
        yield Refusal(
            "serpentine_k orders a sum by its tile's place, and cannot follow an index of rows; "
            "drop it where the product is batch-invariant or gathered",
            ["serpentine_k"],
        )
    if solution.serpentine_k and problem_type.promotes_sums:
        yield Refusal(
            "the pieces of f32 are summed from the smallest, so K cannot go backwards; drop serpentine_k",
            ["serpentine_k"],
        )
    if solution.stream_k_atomic and not solution.stream_k:
        yield Refusal("stream_k_atomic needs stream_k of 1, 2 or 3", ["stream_k_atomic", "stream_k"])
    if solution.is_atomic and problem_type.batch_invariant:
        yield Refusal(
            "atomic sums have no fixed order, so they cannot be batch-invariant; use another algorithm",
            ["split_algorithm", "stream_k_atomic"],
        )
    for name, (needed, is_on) in _refinements(solution).items():
        if not is_on and getattr(solution, name) != _DEFAULTS[name]:
            yield Refusal(
                f"{name}={getattr(solution, name)} has no effect without {needed}; set that, or drop it", [name]
            )
    if solution.split_slices_last and problem_type.batching in ("ragged_m", "list"):
        yield Refusal(
            "split_slices_last needs tiles that are counted on the host, which groups do not have; drop it",
            ["split_slices_last"],
        )
    if solution.grid and not solution.takes_many_tiles:
        yield Refusal(f"grid={solution.grid} needs persistent=True or Stream-K", ["grid", "persistent"])
    if solution.grid % solution.cluster:
        yield from not_a_multiple("grid", solution.grid, solution.cluster, "the cluster")


def _store_refusals(g: Geometry) -> Refusals:
    solution, kernel_type = g.solution, g.kernel_type
    if solution.store_interval > 1 and not solution.store_in_loop:
        yield Refusal(
            f"store_interval={solution.store_interval} needs store_in_loop=True", ["store_interval", "store_in_loop"]
        )
    if solution.store_in_loop and not solution.takes_many_tiles:
        yield Refusal(
            "store_in_loop needs persistent=True or Stream-K, so that there is a next tile",
            ["store_in_loop", "persistent"],
        )
    for name, tensor in {"d": kernel_type.d, **kernel_type.epilogue.tensors}.items():
        if tensor.far and solution.buffer_store:
            yield Refusal(
                f"the strides of {name} are negative or too long for 32-bit offsets; use buffer_store=False",
                ["buffer_store"],
            )
    if solution.store == "bulk" and (solution.store_width or solution.cache_d or solution.atomic_add_c):
        yield Refusal(
            "store=bulk takes no store_width, cache_d or atomic_add_c; use store=direct",
            ["store", "store_width", "cache_d", "atomic_add_c"],
        )
    if solution.store == "remap" and g.instruction.d.threads == 1:
        yield Refusal("store=remap needs a matrix instruction; use store=direct", ["store"])
    # Bits come from Tensile's solutions, which serve many epilogues, so they may find nothing to apply to.
    cache_c, cache_d = (policy and policy not in CACHE_BITS for policy in (solution.cache_c, solution.cache_d))
    if cache_d and (solution.is_atomic or solution.atomic_add_c or g.has_finishing_kernel):
        yield Refusal(
            f"cache_d={solution.cache_d} is for plain stores of D by the main kernel, which makes none; drop it",
            ["cache_d"],
        )
    if cache_c and (not kernel_type.epilogue.c or g.adds_into_d or solution.atomic_add_c or g.has_finishing_kernel):
        yield Refusal(
            f"cache_c={solution.cache_c} is for loads of C by the main kernel, which makes none; drop it", ["cache_c"]
        )
    if solution.atomic_add_c:
        yield from _atomic_add_refusals(g)


def _atomic_add_refusals(g: Geometry) -> Refusals:
    kernel_type, dtype = g.kernel_type, g.kernel_type.d.dtype
    if not kernel_type.epilogue.is_linear or kernel_type.epilogue.scale_c:
        yield Refusal(
            "atomic_add_c adds to D as it is, so no activation, scale or second output may follow; drop it",
            ["atomic_add_c"],
        )
    if (
        dtype is not kernel_type.compute_type
        or dtype.real not in g.target.atomic_adds
        or kernel_type.tensors["c"].dtype is not dtype
    ):
        yield Refusal(
            f"atomic_add_c needs C and D in {kernel_type.compute_type}, "
            f"and an atomic add for it on {g.target.name}; drop it",
            ["atomic_add_c"],
        )
    if g.solution.is_atomic or g.has_finishing_kernel:
        yield Refusal(
            "atomic_add_c needs a main kernel that finishes its tiles; use split_k=1 and stream_k_atomic=False",
            ["atomic_add_c", "split_k", "stream_k_atomic"],
        )
