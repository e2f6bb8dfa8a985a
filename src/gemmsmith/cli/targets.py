"""`gemmsmith targets`: what each target can do, read from the tables that the generator itself uses."""

from collections.abc import Iterable
from typing import Annotated, Any

from typer import Option

from gemmsmith.cli.output import JsonFlag, finish
from gemmsmith.problem import ProblemType, dense_problem
from gemmsmith.problem.dtypes import BF16, DTYPES
from gemmsmith.problem.epilogue.activations import FORMULAS
from gemmsmith.problem.epilogue.options import TENSOR_FIELDS
from gemmsmith.problem.operand_types import operand_type
from gemmsmith.solution.instructions import matrix_instructions
from gemmsmith.solution.operands.pieces import should_emulate_tf32
from gemmsmith.targets import TARGETS, Target, target_named

# Each table's JSON key, its columns, and what its cells mean.
_TABLES = {
    "types": (
        tuple(DTYPES),
        "yes: its own matrix instruction.  f16, f32: widened to that type's.  lane: multiply-adds in each lane.\n"
        "bf16x3: three products of bf16 pieces.",
    ),
    "scaled": (
        ("mxfp8", "mxfp6", "mxfp4", "e4m3_1x128", "e4m3fnuz_1x128"),
        "yes: the instruction takes the scales.  A type: its instruction multiplies, and the sums are then scaled.",
    ),
    "sparse": (
        ("f16", "bf16", "i8", "e4m3", "e4m3fnuz", "f32"),
        "yes: a 2:4 instruction of its own.  f16: widened to that type's.  dense: expanded on the way in.",
    ),
}


def targets(
    target: Annotated[str | None, Option(help="List only this one.")] = None, as_json: JsonFlag = False
) -> None:
    """List the targets, how each multiplies each type, its features, and how it was verified.

    \b
    Example: gemmsmith targets --target gfx942 --json
    """
    rows = [_facts(each) for each in ([target_named(target)] if target else TARGETS.values())]
    sections = [
        _table([key, *columns], ([row["name"], *(cell["how"] for cell in row[key].values())] for row in rows))
        + f"\n{legend}"
        for key, (columns, legend) in _TABLES.items()
    ]
    sections += [
        _table(["features", *rows[0]["features"]], ([row["name"], *row["features"].values()] for row in rows)),
        f"On every target\n  epilogue: {', '.join(TENSOR_FIELDS)}\n  activations: {', '.join(FORMULAS)}, or your own",
        _table(["target", "verified"], ([row["name"], row["verified"]] for row in rows)),
    ]
    finish(as_json, {"targets": rows, "epilogue": TENSOR_FIELDS, "activations": [*FORMULAS]}, "\n\n".join(sections))


def _facts(target: Target) -> dict[str, Any]:
    return {
        "name": target.name,
        "vendor": target.vendor,
        "experimental": target.experimental,
        **{
            key: {name: _multiplication(_kind(name, sparse=key == "sparse"), target) for name in columns}
            for key, (columns, _) in _TABLES.items()
        },
        "features": {
            "lanes": target.lanes,
            "shared_kib": target.shared_bytes // 1024,
            "direct_to_shared": bool(target.direct_to_shared_bytes),
            "copy_engine": target.copy_engine or False,
            "max_cluster": target.max_cluster,
            "dependent_launch": target.dependent_launch,
            "atomic_adds": sorted(dtype.name for dtype in target.atomic_adds),
        },
        "verified": target.verified,
    }


def _kind(name: str, *, sparse: bool) -> ProblemType:
    operand = operand_type(name)
    return dense_problem(1, 1, 128, operand.dtype, scaling=operand.scaling, sparse="a" * sparse).type


def _multiplication(problem_type: ProblemType, target: Target) -> dict[str, Any]:
    """Describe the best instructions: those that take the scales or metadata, and then those of the type itself."""
    if should_emulate_tf32(problem_type, target):
        return _multiplication(_kind(BF16.name, sparse=False), target) | {"how": "bf16x3"}
    found = [
        row
        for reads_shared in (False, True)
        for row in matrix_instructions(problem_type, target, swap=False, reads_shared=reads_shared)
        if row.m * row.n > 1
    ]
    special = [row for row in found if row.scale_or_index_bytes]
    own = [row for row in special or found if row.a_type is problem_type.factor_types[0].real]
    best = own or special or found
    if problem_type.sparse and not special:
        how = "dense"
    elif own and (special or not problem_type.scales_a):
        how = "yes"
    else:
        how = best[0].a_type.name if best else "lane"
    return {"how": how, "instructions": sorted({row.mnemonic for row in best})}


def _table(heading: list[str], rows: Iterable[list[Any]]) -> str:
    lines = [heading, *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(value) or "-"
    return "yes" if value is True else "-" if value is False else str(value)
