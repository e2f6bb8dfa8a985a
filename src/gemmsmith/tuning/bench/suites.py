"""The products on which speed is stated."""

import csv
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import resources
from typing import Any

from gemmsmith.errors import Error, unknown
from gemmsmith.problem import Activation, Epilogue, Problem, Tensor, dense_problem, dtype_named
from gemmsmith.problem.dtypes import F32
from gemmsmith.problem.epilogue.activations import FORMULAS
from gemmsmith.selection.memory_cost import tensor_bytes
from gemmsmith.tuning.bench.layer_rows import LAYER_SUITES


@dataclass(frozen=True)
class Row:
    suite: str
    m: int
    n: int
    k: int
    batch: int
    groups: int  # If not 0, M is the total of that many uneven groups.
    dtype: str
    out_dtype: str
    layout: str
    epilogue: str

    @property
    def steps(self) -> list[str]:
        return self.epilogue.split("+")

    @property
    def activation(self) -> str | None:
        return next((step for step in self.steps if step in FORMULAS), None)

    @property
    def label(self) -> str:
        count = f" x{self.batch}" * (self.batch > 1) + f" in {self.groups}" * (self.groups > 0)
        return f"{self.m}x{self.n}x{self.k}{count} {self.dtype} {self.layout} {self.epilogue}".strip()

    @property
    def flops(self) -> int:
        return self.problem.flops

    @property
    def bytes(self) -> int:
        """To move every tensor once."""
        return sum(tensor_bytes(self.problem, name) for name in self.problem.type.tensors)

    @property
    def problem(self) -> Problem:
        """What the benchmark's call comes to."""
        out, steps = dtype_named(self.out_dtype), self.steps
        activations = (Activation(self.activation),) if self.activation else ()
        scale_a, scale_b = ((Tensor(F32, axis * ("rowscale" in steps))) for axis in "mn")
        scaled = "scale" in steps or "rowscale" in steps
        epilogue = Epilogue(
            scale_a=scale_a if scaled else None,
            scale_b=scale_b if scaled else None,
            c=Tensor(out, "mn") if "beta" in steps else None,
            bias=Tensor(out, "n") if "bias" in steps else None,
            aux=Tensor(out, "mn") if "aux" in steps or any(each.is_gradient for each in activations) else None,
            activations=activations,
        )
        options: dict[str, Any] = (
            {"batch": self.groups, "batching": "ragged_m"} if self.groups else {"batch": self.batch}
        )
        sizes = self.m, self.n, self.k
        return dense_problem(
            *sizes, dtype_named(self.dtype), out_dtype=out, layout=self.layout, epilogue=epilogue, **options
        )


def suite_rows(names: Sequence[str] = ()) -> list[Row]:
    """Return the plain products of the named suites, or of all."""
    text = resources.files(__package__).joinpath("suites.csv").read_text()
    rows = [
        Row(suite, int(m), int(n), int(k), int(batch), int(groups or 0), *rest)
        for suite, m, n, k, batch, groups, *rest in list(csv.reader(text.splitlines()))[1:]
    ]
    suites = dict.fromkeys((*(row.suite for row in rows), *LAYER_SUITES))
    for name in set(names) - set(suites):
        raise unknown("suite", name, suites)
    return [row for row in rows if not names or row.suite in names]


def row_for(problem: Problem) -> Row | None:
    """Return the row that describes `problem`, if it is of a kind that the suites have a peer for."""
    problem_type = problem.type
    batch, groups = (1, problem.batch) if problem_type.ragged_axis else (problem.batch, 0)
    for epilogue in dict.fromkeys(row.epilogue for row in suite_rows()):
        names = problem_type.factor_types[0].name, problem_type.d.dtype.name, problem_type.layout
        row = Row("", problem.m, problem.n, problem.k, batch, groups, *names, epilogue)
        with suppress(Error):
            if row.problem == problem:
                return row
    return None
