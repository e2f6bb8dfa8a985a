"""A run's results as rows of plain values, for the terminal, JSON, CSV and the report."""

import csv
import io
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields

from gemmsmith.problem import Problem, ProblemType
from gemmsmith.problem.operand_types import operand_label
from gemmsmith.tuning.search.problem_search import Result

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True, kw_only=True)
class Row:
    name: str
    m: int
    n: int
    k: int
    batch: int
    type: str
    calls: int
    winner: str = ""
    basis: str = ""
    microseconds: float | None = None
    teraflops: float | None = None
    over_default: float | None = None  # Speed-ups.
    over_vendor: float | None = None
    trials: int = 0
    note: str = ""

    @property
    def sizes(self) -> str:
        return f"{self.m} x {self.n} x {self.k}" + f" x {self.batch}" * (self.batch > 1)


def type_label(problem_type: ProblemType) -> str:
    """Such as "e4m3>bf16 rcr scale_a scale_b"."""
    factors = "*".join(dict.fromkeys(operand_label(problem_type, side) for side in "ab"))
    epilogue = problem_type.epilogue
    steps = ["alpha"] * epilogue.alpha + epilogue.step_names
    output = f">{problem_type.d.dtype}" * (problem_type.d.dtype.name != factors)
    batching = [problem_type.batching] * (problem_type.batching not in ("single", "strided"))
    indices = [f"{each.a},{each.b}->{each.d}"] if (each := problem_type.contraction) else []
    return " ".join([factors + output, problem_type.layout, *batching, *indices, *steps])


def problem_row(problem: Problem, calls: int, names: Sequence[str] = ()) -> Row:
    m, n, k, batch = problem.sizes.values()
    return Row(name=", ".join(names), m=m, n=n, k=k, batch=batch, type=type_label(problem.type), calls=calls)


def result_row(result: Result, names: Sequence[str] = ()) -> Row:
    failed = Counter(trial.status for trial in result.trials if trial.status in ("wrong", "crashed"))
    note = result.failure or ", ".join(f"{count} {status}" for status, count in failed.items())
    values = {**vars(problem_row(result.problem, result.calls, names)), "trials": len(result.trials), "note": note}
    if (entry := result.entry) and (time := entry.microseconds):
        values |= {
            "winner": entry.solution.name,
            "basis": entry.basis,
            "microseconds": round(time, 3),
            "teraflops": float(f"{result.problem.flops / time / 1e6:.4g}"),
            "over_default": entry.default_microseconds and round(entry.default_microseconds / time, 3),
            "over_vendor": entry.vendor_microseconds and round(entry.vendor_microseconds / time, 3),
        }
    return Row(**values)


def overall(rows: Iterable[Row], column: str) -> tuple[float, float] | None:
    """Return a speed-up's geometric mean, and its value for the workload with each problem weighed by its calls."""
    known = [(row.calls * row.microseconds, gain) for row in rows if row.microseconds and (gain := vars(row)[column])]
    if not known:
        return None
    weights, gains = zip(*known, strict=True)
    return statistics.geometric_mean(gains), statistics.fmean(gains, weights)


def csv_text(rows: Iterable[Row]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(field.name for field in fields(Row))
    for row in rows:
        cells = vars(row).values()
        writer.writerow(
            f"'{x}" if isinstance(x, str) and x.lstrip(" ").startswith(_FORMULA_STARTS) else x for x in cells
        )
    return text.getvalue()
