"""Candidates for the copy-engine loop."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

from gemmsmith.problem import ProblemType
from gemmsmith.problem.dtypes import stored_as
from gemmsmith.selection.menu import Family, Fields, Menu, either
from gemmsmith.solution.ring import LINE_BYTES, ring_instructions
from gemmsmith.targets import MatrixInstruction, Target


class Form(NamedTuple):
    """A tile in the instruction's own terms: `rows` along its m, which is N when the operands are swapped."""

    rows: int
    columns: int
    workers: int = 1
    ping_pong: bool = False
    cluster: tuple[int, int, int] = (1, 1, 1)
    lines: int = 1  # Of 128 bytes of K in each stage.
    occupancy: int = 1
    skinny: bool = False  # The columns cover the short side of the problem, whatever D's order.
    wide: bool = False


ALONG_ROWS, ALONG_COLUMNS, SQUARE = (2, 1, 1), (1, 2, 1), (2, 2, 1)

# Few, so that a program whose M varies compiles few kernels. Picked greedily from timings of the broad list.
_USUAL = (
    Form(128, 256, 2, cluster=ALONG_ROWS),
    Form(128, 192, 1, True, ALONG_ROWS),
    Form(128, 176, 1, True, ALONG_ROWS),
    Form(128, 128, 1, True, ALONG_ROWS),
    Form(128, 192, 1, True),
    Form(128, 160, 1, True),
    Form(256, 128, 2, cluster=ALONG_COLUMNS),
    Form(128, 256, 2, cluster=ALONG_COLUMNS),
    Form(128, 160, 2, cluster=ALONG_COLUMNS),
    Form(128, 128, 2, cluster=ALONG_ROWS),
    Form(192, 96, 3, cluster=ALONG_ROWS),
    Form(128, 64, 2),
    Form(64, 64, occupancy=2),
    Form(128, 224, 2, cluster=ALONG_COLUMNS),
    Form(128, 128, 2, cluster=ALONG_COLUMNS),
    Form(128, 256, 2, cluster=SQUARE),
    Form(128, 128, 2, cluster=SQUARE),
    Form(64, 128),
    Form(64, 64, lines=2),
    *(Form(64, n, 1, False, (1, 1, 1), 2, 2, skinny=True) for n in (16, 32)),
    *(Form(64, n, 1, False, (1, 1, 2), 2, 1, skinny=True) for n in (16, 32, 64, 128)),
    Form(64, 64, 1, False, (1, 1, 1), 2, 1, skinny=True),
    Form(64, 16, 1, False, (1, 1, 4), 2, 2, skinny=True),
    Form(64, 64, 1, False, (1, 1, 1), 1, 2, skinny=True),
)
_PROMOTED = (Form(128, 192, 2, cluster=ALONG_ROWS), Form(128, 176, 2, cluster=ALONG_ROWS))  # For fp8.


def _every_form() -> Iterator[Form]:
    for cluster in (ALONG_ROWS, ALONG_COLUMNS, (1, 1, 1)):
        yield from (Form(128, n, 2, cluster=cluster) for n in range(256, 47, -16))
        yield from (Form(192, n, 3, cluster=cluster) for n in range(192, 63, -16))
        yield from (Form(256, n, 2, cluster=cluster) for n in (192, 176, 160, 152, 144, 128, 112, 96, 64))
        yield from (Form(128, n, 1, True, cluster) for n in range(208, 63, -16))
        yield from (Form(64, n, cluster=cluster) for n in (256, 192, 160, 128, 96, 64, 48, 32))
        yield from (Form(64, n, cluster=cluster, occupancy=2) for n in (128, 96, 64, 32))
        yield from (Form(m, n, m // 64, cluster=cluster, lines=2) for m, n in product((64, 128), (32, 64, 96, 128)))
        yield from (Form(m, n, 2 + (m == 192), cluster=cluster, wide=True) for m, n in product((128, 192, 256), (144, 176)))
        yield Form(128, 208, 2, cluster=cluster, wide=True)
    yield from (Form(m, n, 2, cluster=SQUARE) for m, n in ((128, 256), (128, 192), (128, 128), (256, 176), (256, 160)))
    for m, n, split in product((64, 128), (32, 64, 128), (2, 4, 8)):
        yield Form(m, n, m // 64, cluster=(1, 1, split))
    for m, n, split, lines, occupancy in product((64, 128), (8, 16, 32, 64, 96, 128), (1, 2, 4, 8), (2, 1), (1, 2)):
        yield Form(m, n, m // 64, False, (1, 1, split), lines, occupancy, skinny=True)


def fixes_shape(fixed: Mapping[str, Any]) -> bool:
    return any(name.startswith(("tile", "workers", "cluster", "instruction", "ping", "swap")) for name in fixed)


def ring_menu(kind: ProblemType, target: Target, fixed: Mapping[str, Any], broad: bool) -> Menu:
    available = ring_instructions(kind, target, swap=kind.sparse == "b")
    if not available and fixed.get("loop") != "copy_engine":
        return
    instruction = (available or target.instructions)[0]
    usual = (*_USUAL, *(_PROMOTED if instruction.short_accumulator else ()))
    if kind.ragged_axis:  # Measured: two workers on one tile of 128 rows lose a tenth to ping-pong on uneven groups.
        usual = tuple(form for form in usual if (form.rows, form.workers) != (128, 2) or form in _PROMOTED)
    for form in (*usual, *_every_form()) if broad or fixes_shape(fixed) else usual:
        if kind.ragged_axis and form.cluster[2] > 1 and "cluster_k" not in fixed:
            continue  # Not persistent, so every work-group would walk through the groups for one tile.
        if form.skinny and max(fixed.get("tile_m", 0), fixed.get("tile_n", 0)) > 128:
            continue
        swaps = (kind.sparse == "b",) if kind.sparse else (True, False) if form.skinny else ((kind.d.fastest == "m") != form.wide,)
        for swap in either(fixed, "swap", swaps):
            yield _variations(kind, fixed, form, swap, instruction)


def _variations(
    kind: ProblemType, fixed: Mapping[str, Any], form: Form, swap: bool, instruction: MatrixInstruction
) -> Family:
    first, second = "nm" if swap else "mn"
    columns = fixed.get(f"tile_{second}", form.columns) // fixed.get(f"workers_{second}", 1)
    depth, bits = instruction.k, instruction.a_type.bits
    line = LINE_BYTES * 8 // bits
    shape: Fields = {
        "loop": "copy_engine",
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
        "serpentine": True,
        "dependent_launch": True,
        "buffer_store": not any(tensor.far for name, tensor in kind.tensors.items() if name not in "ab"),
    }
    for side in "ab":
        tensor, factor = kind.tensors[side], kind.factor_types[side == "b"]
        converts = tensor.dtype is not stored_as(factor) or tensor.dtype.bits != bits
        unaligned = tensor.align < 16 or tensor.strided or tensor.backwards
        if unaligned or converts or (tensor.fastest != "k" and bits != 16):
            shape |= {f"pack_{side}": True}
    if form.skinny:  # The long operand is read once.
        shape["evict_first"] = "b" if swap else "a"
        can_warm = fixed.get("dependent_launch", True) and set(fixed.get("evict_first", "ab")) & set("ab")
        if form.occupancy == 1 and can_warm and not kind.ragged_axis:
            shape["warm_chunks"] = 3
    stores = ("direct",) if form.skinny else ("bulk", "remap", "direct")
    for width, store in product((columns, columns // 2), stores):
        yield {**shape, "instruction": (64, width, depth, 1), "store": store}
