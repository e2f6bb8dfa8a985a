"""A tuned library as hipBLASLt's logic files and custom kernels."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from gemmsmith.backends import compile_kernel
from gemmsmith.errors import Unsupported
from gemmsmith.formats.hipblaslt.contract import check_solution, column_major, contract_type, kernel_solution
from gemmsmith.formats.hipblaslt.files import Row, kernel_name, kernel_text, logic_file
from gemmsmith.kernels.hipblaslt import HipblasltGemm
from gemmsmith.kernels.program import described_kernel
from gemmsmith.problem import Problem, ProblemType
from gemmsmith.runtime.bundle import write_files
from gemmsmith.runtime.prepared import MAX_ATTEMPTS
from gemmsmith.selection import Entry, Library, ranked
from gemmsmith.solution import CooperativeGeometry, Geometry, Solution, geometry
from gemmsmith.targets import Target, target_named
from gemmsmith.tuning.build.report import Reasons

KERNEL_FOLDER = "CustomKernels"


@dataclass
class Export:
    sizes: int = 0
    files: list[Path] = field(default_factory=list)
    replaced: Reasons = field(default_factory=Reasons)  # Why sizes have another solution than the library's.
    refused: Reasons = field(default_factory=Reasons)

    def record(self) -> dict[str, Any]:
        counts = {"replaced": self.replaced.counts(), "refused": self.refused.counts()}
        return {"exported": self.sizes, "files": list(map(str, self.files)), **counts}

    def text(self) -> str:
        lines = [*map(str, self.files), f"exported {self.sizes} sizes"]
        lines += [f"{n} took the cost model's next choice: {reason}" for reason, n in self.replaced.counts().items()]
        return "\n".join(lines + [f"{n} left out: {reason}" for reason, n in self.refused.counts().items()])


def custom_kernel_text(g: Geometry) -> str:
    assert isinstance(g, CooperativeGeometry)
    return kernel_text(compile_kernel(described_kernel(g, HipblasltGemm(g), kernel_name(g)), g.target).source, g)


class Kernels:
    """Compiles each kernel once, however many sizes share it."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        self._refusals: dict[str, Unsupported] = {}

    def row(self, problem: Problem, solution: Solution, target: Target, microseconds: float | None = None) -> Row:
        problem, solution = column_major(problem, solution)
        check_solution(solution)
        g = geometry(contract_type(problem.type, target), kernel_solution(solution, problem.type), target)
        name = kernel_name(g)
        if name not in self.texts and name not in self._refusals:
            try:
                self.texts[name] = custom_kernel_text(g)
            except Unsupported as refusal:
                self._refusals[name] = refusal
        if name in self._refusals:
            raise self._refusals[name]
        return Row(problem, g, solution, microseconds)


def alternatives(problem: Problem, target: Target) -> Iterator[Solution]:
    """Yield the cost model's choices that hipBLASLt could launch, best first."""
    for solution in ranked(problem, target, fixed={"loop": "cooperative"} if target.copy_engine else None):
        if solution.split_k > 1 and not solution.takes_many_tiles:
            solution = replace(solution, split_algorithm="MultipleBuffer")
        try:
            check_solution(solution)
        except Unsupported:
            continue
        yield solution


def _row(entry: Entry, target: Target, kernels: Kernels, outcome: Export) -> Row:
    """A measured solution is exported as it is or not at all. Any other may give way to the model's next choice."""
    is_measured = entry.basis == "measured"
    try:
        return kernels.row(entry.problem, entry.solution, target, entry.microseconds if is_measured else None)
    except Unsupported as refusal:
        if is_measured:
            raise
        for solution in islice(alternatives(entry.problem, target), MAX_ATTEMPTS):
            try:
                row = kernels.row(entry.problem, solution, target)
            except Unsupported:
                continue
            outcome.replaced.add(str(refusal))
            return row
        raise


def export_to_hipblaslt(library: Library, folder: Path, compute_units: int | None = None) -> Export:
    """Entries that differ only in their epilogue become one row, for which a measured one is preferred."""
    outcome, kernels = Export(), Kernels()
    tables: dict[tuple[str, ProblemType], dict[tuple[int, ...], Row]] = {}
    for entry in sorted(library, key=lambda entry: entry.basis != "measured"):
        target = target_named(entry.target.partition(":")[0])
        try:
            problem, _ = column_major(entry.problem, entry.solution)
            key = (target.name, contract_type(problem.type, target))
            sizes = tuple(problem.sizes.values())
            if sizes in tables.get(key, {}):
                raise Unsupported("hipBLASLt keeps one solution for a size, and another entry has taken it")
            row = _row(entry, target, kernels, outcome)
            tables.setdefault(key, {})[sizes] = row
        except Unsupported as refusal:
            outcome.refused.add(str(refusal))
    if not tables:
        raise Unsupported(f"nothing can be exported: {next(iter(outcome.refused.counts()))}")
    logic = dict(logic_file(target_named(name), [*rows.values()], compute_units) for (name, _), rows in tables.items())
    # The kernels go first, so that no logic file ever names one that is missing.
    written = write_files(folder / KERNEL_FOLDER, {f"{name}.s": text.encode() for name, text in kernels.texts.items()})
    outcome.files = write_files(folder, {name: text.encode() for name, text in logic.items()}) + written
    outcome.sizes = sum(map(len, tables.values()))
    return outcome
