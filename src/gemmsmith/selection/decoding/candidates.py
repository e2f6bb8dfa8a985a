"""Candidates for a low-bit operand. Each loop's plain candidates serve once it has been decoded into the workspace."""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain, product, tee
from typing import Any, NamedTuple

from gemmsmith.problem import ProblemType
from gemmsmith.selection.candidates import Candidates, Family, Fields
from gemmsmith.solution.operands.decoding import decoded_once, mx_as_bf16
from gemmsmith.targets import Target

Generator = Callable[[ProblemType, Target, Mapping[str, Any], bool], Candidates]
THIN_ROWS = 32  # A tile with at most this many rows of activations has room for a deep chunk.
AMPLE_STAGES = 6  # More only delay the first, as every SM asks for all of its stages at once.
WORKER_ROWS = 64  # Of the weights, for each worker of such a tile.
_FOR_COPIES = (
    "direct_to_", "transposing_reads", "k_interleave", "prefetch_global", "stages", "unroll_stages", "ping_pong",
)  # fmt: skip


class Form(NamedTuple):
    """A tile of `wgmma`s whose register operand is the weights."""

    rows: int  # Of the weights.
    columns: int  # Rows of the activations.
    depth: int
    workers: int
    cluster_k: int = 1
    occupancy: int = 1
    sharers: int = 1  # Work-groups that take the same activations.


_USUAL = (
    *(Form(128, columns, 256, 2) for columns in (8, 16, 32, 64)),
    *(Form(64, columns, 256, 1, cluster_k=2) for columns in (8, 16, 32, 64)),
    *(Form(64, columns, 256, 1, cluster_k=split) for columns in (16, 64) for split in (1, 4)),
    *(Form(64, columns, 256, 1, occupancy=2) for columns in (16, 32)),
    Form(64, 128, 128, 1),
    Form(64, 128, 128, 1, cluster_k=2),
    Form(128, 96, 128, 2),
    Form(128, 128, 128, 2),
    Form(128, 192, 64, 2),
    Form(128, 256, 64, 2, sharers=2),
    Form(256, 128, 128, 2),
)
_EVERY = (
    *_USUAL,
    *(
        Form(64 * workers, columns, depth, workers, split, occupancy)
        for workers, columns, depth, split, occupancy in product((1, 2), (8, 16, 32, 64), (128, 256), (1, 2, 8), (1, 2))
    ),
    *(Form(rows, 128, 128, rows // 64, sharers=sharers) for rows in (128, 192) for sharers in (1, 2)),
    *(Form(128, columns, 64, 2, sharers=sharers) for columns in (160, 192, 224, 256) for sharers in (1, 2)),
)


def _sides(problem_type: ProblemType) -> list[str]:
    return [side for side in "ab" if problem_type.dequantizes(side)]


def _with(family: Iterable[Fields], changes: Fields) -> Family:
    return ({**fields, **changes} for fields in family)


def decoding_cooperatively(plain: Generator) -> Generator:
    """Return the loop's candidates, with the low-bit operands decoded in registers or once."""

    def candidates(problem_type: ProblemType, target: Target, fixed: Mapping[str, Any], broad: bool) -> Candidates:
        if not (sides := _sides(problem_type)):
            yield from plain(problem_type, target, fixed, broad)
            return
        once = {f"pack_{side}": True for side in sides}
        for family in plain(decoded_once(problem_type, sides), target, fixed, broad):
            first, second = tee(family)
            yield chain.from_iterable(_in_registers(fields, sides[-1], fixed) for fields in first)
            yield _with(second, once)

    return candidates


def _in_registers(fields: Fields, weights: str, fixed: Mapping[str, Any]) -> Family:
    """Variations of a plain candidate. Scales come through registers, which cannot run far ahead as copies do."""
    fields = {name: value for name, value in fields.items() if not name.startswith(_FOR_COPIES)}
    along, across = "nm" if weights == "b" else "mn"
    rows, is_matrix = fields[f"tile_{along}"], (fields["instruction"] or (1,))[0] > 2
    if is_matrix and fields[f"tile_{across}"] <= THIN_ROWS:
        if rows < WORKER_ROWS and not (fixed.keys() - {"split_k", "stream_k", f"pack_{weights}"}):
            return
        # Workers divide K rather than the weights, so that each read of the activations serves more of those.
        waves = fields[f"workers_{along}"] * fields.get("local_split", 1)
        workers = max(1, rows // WORKER_ROWS)
        teams = {f"workers_{along}": workers, "local_split": max(1, waves // workers)}
        may_divide = fixed.keys().isdisjoint(teams)
        # A lane reads a whole vector of codes for each scale.
        for grid, width, depth in product((teams, {}) if may_divide else ({},), (32, 16), (512, 256, 128)):
            yield {**fields, **grid, "tile_k": depth, "local_read_width": width}
    for depth in (0, 64, 128):
        yield {**fields, "tile_k": max(fields["tile_k"], depth)}


def decoding_specialized(plain: Generator) -> Generator:
    """Return the same for the warp-specialised loop, which also takes MX operands so."""

    def candidates(problem_type: ProblemType, target: Target, fixed: Mapping[str, Any], broad: bool) -> Candidates:
        problem_type = mx_as_bf16(problem_type)
        if not (sides := _sides(problem_type)):
            yield from plain(problem_type, target, fixed, broad)
            return
        weights = "a" if sides == ["a"] or fixed.get("pack_b") else "b"
        if weights in sides and not fixed.get(f"pack_{weights}"):
            forms = dict.fromkeys(_EVERY) if broad else _USUAL
            yield from (_register_operand(problem_type, weights, form, fixed) for form in forms)
        once = {f"pack_{side}": True for side in sides}
        yield from (_with(family, once) for family in plain(decoded_once(problem_type, sides), target, fixed, broad))

    return candidates


def _register_operand(problem_type: ProblemType, weights: str, form: Form, fixed: Mapping[str, Any]) -> Family:
    first, second = "nm" if weights == "b" else "mn"
    other = "a" if weights == "b" else "b"
    activations, factor = problem_type.tensors[other], problem_type.factor_types[0]
    cluster_k = 1 if problem_type.ragged_axis else form.cluster_k
    shape: Fields = {
        "loop": "copy_engine",
        "swap": weights == "b",
        f"tile_{first}": form.rows,
        f"tile_{second}": form.columns,
        f"workers_{first}": max(1, min(form.workers, fixed.get(f"tile_{first}", form.rows) // 64)),
        f"cluster_{first}": form.sharers,
        "cluster_k": cluster_k,
        "occupancy": form.occupancy,
        "persistent": fixed.get("cluster_k", cluster_k) == 1,
        "instruction": (64, fixed.get(f"tile_{second}", form.columns) // fixed.get(f"workers_{second}", 1), 16, 1),
        "serpentine": True,
        "dependent_launch": True,
        "buffer_store": not any(t.far for name, t in problem_type.tensors.items() if name not in "ab"),
    }
    if activations.dtype is not factor or activations.align < 16 or activations.strided or activations.backwards:
        shape[f"pack_{other}"] = True
    if form.columns <= 64:  # The weights are read once. Drawing them into L2 early only slowed these kernels.
        shape["evict_first"] = weights
    depths = dict.fromkeys((form.depth, 128, 256))  # The scales of a chunk must be whole words.
    stores = ("direct",) if form.columns <= 32 else ("bulk", "remap", "direct")
    for depth, store, stages in product(depths, stores, (AMPLE_STAGES, 0) if form.occupancy == 1 else (0,)):
        yield {**shape, "tile_k": depth, "store": store, "stages": stages}
