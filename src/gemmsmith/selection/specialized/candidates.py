"""Candidates for the warp-specialised loop."""

from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any, NamedTuple

from gemmsmith.problem import ProblemType
from gemmsmith.problem.dtypes import stored_as
from gemmsmith.selection.candidates import Candidates, Family, Fields, either
from gemmsmith.solution.instructions import is_wide
from gemmsmith.solution.operands.matrices import can_be_gathered, is_matrix
from gemmsmith.solution.specialized.boxes import LINE_BYTES
from gemmsmith.solution.specialized.geometry import specialized_instructions
from gemmsmith.targets import MatrixInstruction, Target

HOLDING_AREA = 128 * 128  # Smaller tiles are for launches of one round, which have no next tile to store under.

Cluster = tuple[int, int, int]  # Along the rows, the columns and K.


class Form(NamedTuple):
    """A tile in the instruction's own terms: `rows` along its m, which is N when the operands are swapped."""

    rows: int
    columns: int
    workers: int = 1
    ping_pong: bool = False
    cluster: Cluster = (1, 1, 1)
    lines: int = 1  # Of 128 bytes of K in each stage.
    occupancy: int = 1
    skinny: bool = False  # The columns cover the short side of the problem, whatever D's order.
    across_d: bool = False  # The columns run across D's rows, so that both sides of the tile may have any length.
    varies: bool = False  # They are M, and a launch uses as many of them as suit it.


ALONE, ALONG_ROWS, ALONG_COLUMNS, SQUARE = (1, 1, 1), (2, 1, 1), (1, 2, 1), (2, 2, 1)


def _widths(rows: int, columns: Mapping[Cluster, Iterable[int]], **fields: Any) -> list[Form]:
    workers = 1 if fields.get("ping_pong") else 2 if rows == 256 else rows // 64
    return [Form(rows, n, workers, cluster=cluster, **fields) for cluster, widths in columns.items() for n in widths]


def _skinny(rows: int, columns: Mapping[int, Iterable[int]], **fields: Any) -> list[Form]:
    """`columns` is keyed by the work-groups of a cluster that divide K."""
    return _widths(rows, {(1, 1, split): widths for split, widths in columns.items()}, skinny=True, **fields)


def _in_pairs_or_alone(*widths: int) -> dict[Cluster, Iterable[int]]:
    return dict.fromkeys((ALONG_ROWS, ALONG_COLUMNS, ALONE), widths)


# Each costs a process half a millisecond for each problem type. These were fastest on some of 1200 timed problems.
_USUAL = (
    *_widths(128, {ALONG_ROWS: (256, 240, 192, 176, 128, 80, 64), ALONG_COLUMNS: (256, 224, 160, 128, 112, 80)}),
    *_widths(128, {ALONE: (256, 176, 144, 128, 112, 96, 80, 64), SQUARE: (256, 128)}),
    *_widths(128, {ALONG_ROWS: (208, 192, 176, 160, 128, 64), ALONG_COLUMNS: (192, 160, 112, 64)}, ping_pong=True),
    *_widths(128, {ALONE: range(208, 95, -16)}, ping_pong=True),
    *_widths(192, {ALONG_ROWS: (176, 96, 64), ALONG_COLUMNS: (192, 160, 96, 64)}),
    *_widths(192, {ALONE: (192, 176, 160, 128, 112, 96, 80, 64)}),
    *_widths(256, {ALONG_COLUMNS: (160, 128, 64), ALONE: (192,)}),
    *_widths(
        64, {ALONG_ROWS: (128, 96, 64, 48), ALONG_COLUMNS: (160, 128, 96), ALONE: (192, 160, 128, 96, 64, 48, 32)}
    ),
    *_widths(64, {ALONG_ROWS: (64, 32), ALONE: (128, 64, 32)}, lines=2),
    *_widths(128, {ALONG_ROWS: (176,), ALONE: (208, 176, 144, 112, 96)}, across_d=True),
    *_widths(192, {ALONG_COLUMNS: (176,), ALONE: (176, 160, 144, 112)}, across_d=True),
    *_skinny(64, {1: (8, 16, 32, 64, 96), 2: (8, 16, 32, 64, 96, 128), 4: (8, 16, 32, 64), 8: (16,)}, lines=2),
    *_skinny(64, {1: (16, 32, 64), 4: (16, 64), 8: (16, 32, 64)}),
    *_skinny(64, {1: (8, 16, 32), 2: (8, 16), 4: (8, 16, 32), 8: (16,)}, lines=2, occupancy=2),
    *_skinny(64, {1: (32, 64), 8: (16, 32)}, occupancy=2),
    *_skinny(128, {1: (16, 32)}),
)
# Each of these stands for every narrower one, so a weight's few kernels can fit any M to the SMs.
_VARYING = (
    *_widths(64, {ALONE: (256,)}, varies=True),
    *_widths(128, {ALONE: (256,), ALONG_COLUMNS: (256,)}, varies=True),
    *_widths(128, {ALONE: (208,), ALONG_COLUMNS: (208,)}, varies=True, ping_pong=True),
    *_widths(192, {ALONE: (192,), ALONG_COLUMNS: (192,)}, varies=True),
    *_widths(256, {ALONE: (160,), ALONG_COLUMNS: (160,)}, varies=True),
)
# A head, or a block of scales, needs a tile of 128 columns. These hide a long epilogue behind as many sums as fit.
_FOR_FUNCTIONS = (
    *_widths(192, _in_pairs_or_alone(128), ping_pong=True),
    *_widths(128, {ALONG_COLUMNS: (128,)}, ping_pong=True),
)
# A gathered operand is never multicast. A second work-group on the SM has a second producer to gather it.
_FOR_GATHERING = (
    *_widths(128, {ALONE: (96, 64)}, occupancy=2),
    *_widths(64, {ALONE: (192, 128, 96, 64)}, occupancy=2),
    *_widths(128, {ALONE: (64,)}, ping_pong=True),
    *_widths(64, {ALONE: (256, 128)}, ping_pong=True),
    *_widths(128, {ALONE: (192,)}),
    *_widths(192, {ALONE: (64,)}),
    *_widths(256, {ALONE: (128, 64)}),
)
_EVERY = (
    *_USUAL,
    *_widths(128, _in_pairs_or_alone(*range(256, 63, -16))),
    *_widths(128, _in_pairs_or_alone(*range(208, 63, -16)), ping_pong=True),
    *_widths(192, _in_pairs_or_alone(*range(192, 63, -16))),
    *_widths(256, {**_in_pairs_or_alone(192, 176, 160, 128, 64), SQUARE: (176, 160)}),
    *_widths(64, _in_pairs_or_alone(192, 160, 128, 96, 64, 48, 32)),
    *_widths(64, _in_pairs_or_alone(128, 96, 64, 32), lines=2),
    # These win by up to 7% on a few short products, but lose 13% on others that the model cannot tell from those.
    *_widths(64, _in_pairs_or_alone(128, 96, 64, 32), occupancy=2),
    *_widths(128, {ALONE: (128, 96, 64)}, lines=2),
    *_widths(128, {ALONE: (224, 160, 80)}, across_d=True),
    *_widths(192, _in_pairs_or_alone(160, 112), across_d=True),
    *(form for rows in (128, 192, 256) for form in _widths(rows, _in_pairs_or_alone(176, 144), across_d=True)),
    *(
        form
        for lines, occupancy in product((2, 1), (1, 2))
        for rows, widths, splits in ((64, (8, 16, 32, 64, 128), (1, 2, 4, 8)), (128, (16, 32, 64), (1, 2)))
        for form in _skinny(rows, dict.fromkeys(splits, widths), lines=lines, occupancy=occupancy)
    ),
)


def fixes_shape(fixed: Mapping[str, Any]) -> bool:
    names = (name for name, value in fixed.items() if name != "tile_rows" or value)
    return any(name.startswith(("tile", "workers", "cluster", "instruction", "ping", "swap")) for name in names)


def specialized_candidates(
    problem_type: ProblemType, target: Target, fixed: Mapping[str, Any], broad: bool
) -> Candidates:
    available = specialized_instructions(problem_type, target, swap=problem_type.sparse == "b")
    if not available and fixed.get("loop") != "copy_engine":
        return
    instruction = (available or target.instructions)[0]
    is_open = broad or fixes_shape(fixed)
    forms = (*(_EVERY if is_open else _USUAL), *(_FOR_FUNCTIONS if problem_type.epilogue.function else ()))
    if fixed.get("tile_rows", not (fixes_shape(fixed) or problem_type.batch_invariant)):
        forms += _VARYING
    packings = _packings(problem_type, instruction.a_type.bits, is_open=is_open)
    is_gathering = not all(is_packed for packing in packings for is_packed in packing.values())
    for form in dict.fromkeys((*forms, *(_FOR_GATHERING if is_gathering else ()))):
        if problem_type.ragged_axis and form.cluster[2] > 1 and "cluster_k" not in fixed:
            continue  # Not persistent, so every work-group would walk through the groups for one tile.
        if form.skinny and max(fixed.get("tile_m", 0), fixed.get("tile_n", 0)) > 128:
            continue
        for swap in either(fixed, "swap", _swaps(problem_type, form)):
            for packing in packings:
                family = _variations(problem_type, fixed, _for_pairs(problem_type, form, swap), swap, instruction)
                yield [fields | packing for fields in family] if packing else family


def _packings(problem_type: ProblemType, bits: int, *, is_open: bool) -> list[Fields]:
    """A contraction's operands that are no matrices are packed, but for one that can be gathered.

    Where a copy of that one would pay, `reorder` makes it faster. So it is packed too only if the choice `is_open`.
    """
    others = [side for side in "ab" if not is_matrix(problem_type, side)]
    gathered = [side for side in others if can_be_gathered(problem_type, side) and _suits(problem_type, side, bits)]
    choices = ["", *gathered] if is_open or not gathered else gathered
    return [{f"pack_{side}": side != each for side in others} for each in choices]


def _suits(problem_type: ProblemType, side: str, bits: int) -> bool:
    """Whether an instruction that multiplies `bits`-bit values takes the operand's type, and its order."""
    tensor, factor = problem_type.tensors[side], problem_type.factor_types[side == "b"]
    is_in_order = tensor.fastest == "k" or bits == 16 or is_wide(problem_type)
    return tensor.dtype is stored_as(factor) and tensor.dtype.bits == bits and is_in_order


def _for_pairs(problem_type: ProblemType, form: Form, swap: bool) -> Form:
    """An instruction's rows lie in four waves. Where they run along N, distant partners need an instruction each."""
    is_distant = problem_type.epilogue.pairs not in (0, 1, 2, 4, 8)
    return form._replace(rows=128, workers=1) if is_distant and swap and form.rows <= 128 else form


def _swaps(problem_type: ProblemType, form: Form) -> tuple[bool, ...]:
    if problem_type.sparse:
        return (problem_type.sparse == "b",)
    if form.varies:
        return (True,)
    return (True, False) if form.skinny else ((problem_type.d.fastest == "m") != form.across_d,)


def ring_fields(problem_type: ProblemType, bits: int) -> Fields:
    """Return the fields of every candidate that multiplies `bits`-bit values: above all, what must be packed."""
    shape: Fields = {
        "loop": "copy_engine",
        "serpentine": True,
        "dependent_launch": True,
        "buffer_store": not any(tensor.far for name, tensor in problem_type.tensors.items() if name not in "ab"),
    }
    for side in "ab":
        tensor = problem_type.tensors[side]
        if tensor.align < 16 or tensor.strided or tensor.backwards or not _suits(problem_type, side, bits):
            shape |= {f"pack_{side}": True}
    return shape


def _walks_k_both_ways(problem_type: ProblemType, form: Form) -> bool:
    """Large products read 15% less from DRAM with `serpentine_k`. On an H100 at its power limit that gained 0.5%."""
    is_plain = not (problem_type.is_encoded or problem_type.contraction or problem_type.gathered)
    is_free = not (problem_type.batch_invariant or problem_type.promotes_sums or problem_type.ragged_axis)
    return is_plain and is_free and form.rows * form.columns > HOLDING_AREA and not form.varies


def _stores(problem_type: ProblemType, form: Form, swap: bool) -> tuple[str, ...]:
    """Across D's rows, only `remap` reads an epilogue's matrices in whole sectors."""
    if form.skinny:
        return ("direct",)
    is_across = swap != (problem_type.d.fastest == "m")
    reads_matrices = any(len(tensor.axes) == 2 for tensor in problem_type.epilogue.program.inputs.values())
    return ("remap", "direct") if is_across and reads_matrices else ("bulk", "remap", "direct")


def _variations(
    problem_type: ProblemType, fixed: Mapping[str, Any], form: Form, swap: bool, instruction: MatrixInstruction
) -> Family:
    first, second = "nm" if swap else "mn"
    columns = fixed.get(f"tile_{second}", form.columns) // max(fixed.get(f"workers_{second}", 1), 1)
    depth, bits = instruction.k, instruction.a_type.bits
    line = LINE_BYTES * 8 // bits
    shape: Fields = {
        **ring_fields(problem_type, bits),
        "swap": swap,
        f"tile_{first}": form.rows,
        f"tile_{second}": form.columns,
        "tile_k": form.lines * line,
        f"workers_{first}": form.workers,
        f"cluster_{first}": form.cluster[0],
        f"cluster_{second}": form.cluster[1],
        "cluster_k": form.cluster[2],
        "ping_pong": form.ping_pong,
        "occupancy": form.occupancy,
        "persistent": fixed.get("cluster_k", form.cluster[2]) == 1,
    }
    if form.skinny:  # The long operand is read once.
        shape["evict_first"] = "b" if swap else "a"
        can_warm = fixed.get("dependent_launch", True) and set(fixed.get("evict_first", "ab")) & set("ab")
        if form.occupancy == 1 and can_warm and not problem_type.ragged_axis:
            shape["warm_chunks"] = 3
    if _walks_k_both_ways(problem_type, form) and shape["persistent"] and fixed.get("persistent", True):
        shape["serpentine_k"] = True
    stores = _stores(problem_type, form, swap)
    if form.varies:
        yield from (
            shape | {"instruction": (64, columns, depth, 1), "store": store, "tile_rows": columns} for store in stores
        )
        return
    for width, store in product((columns, columns // 2) if columns % 16 == 0 else (columns,), stores):
        fields = {**shape, "instruction": (64, width, depth, 1), "store": store}
        if store == "bulk" and not form.ping_pong and form.rows * form.columns >= HOLDING_AREA:
            yield fields | {"store_in_loop": True}
        yield fields
