"""Every size of one type of product on one device, at a cost of microseconds for each.

A table holds the solution for each range of sizes, and is filled as the ranges come up. A formula then gives the
launches' numbers. Where either has no answer, `prepare` does all the work, and gives the same result.
"""

import copy
import functools
import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from gemmsmith import settings
from gemmsmith.errors import Unsupported
from gemmsmith.formulas import Formulas, Trace
from gemmsmith.kernels import MAIN, launches
from gemmsmith.memo import Memo
from gemmsmith.problem import Problem, ProblemType, Strides
from gemmsmith.runtime.arguments import Binder, Numbers, numbers_of
from gemmsmith.runtime.device import Device, Executable
from gemmsmith.runtime.gpu import Gpu
from gemmsmith.runtime.prepared import Prepared, active_libraries, prepare, prepare_solution
from gemmsmith.runtime.tuned import Tuned
from gemmsmith.selection.library.lookup import singled_out
from gemmsmith.selection.standard_sizes import standard_batch, standard_depth, standard_rows, sums_over_tokens
from gemmsmith.solution import Solution
from gemmsmith.solution.requirements import restricts_calls

TABLE_ROWS = 2**14
PATHS_PER_KERNEL = 48
_TRACED = ("mapping", "split_k", "tile_rows")  # A formula takes these, and then the `dimensions`.
_traced_fields = operator.attrgetter(*_TRACED)

Sizes = tuple[int, ...]  # M, N, K and the batch.


def dimensions(problem: Problem, strides: Mapping[str, Strides]) -> tuple[int, ...]:
    """List the sizes, and then the four strides of each tensor."""
    steps = (strides[name].along(axis) for name in problem.type.tensors for axis in problem.sizes)
    return *problem.sizes.values(), *steps


class _Row(NamedTuple):
    solution: Solution
    formulas: Formulas[Binder]  # Solutions that differ only in `_TRACED` fields share them.


class Product:
    def __init__(self, problem_type: ProblemType, device: Device, fixed: Mapping[str, Any], tuned: Tuned) -> None:
        self.type, self.device, self.fixed = problem_type, device, fixed
        self._rounds = True, False, sums_over_tokens(problem_type), problem_type.batching == "strided"
        self._has_formulas = isinstance(device, Gpu)
        self._exact = None if problem_type.contraction else singled_out(tuned.library, problem_type, device.target)
        self._table = Memo[tuple[Sizes, int], _Row | None](TABLE_ROWS)  # By sizes and the limit on workspace.
        self._formulas: dict[Solution, Formulas[Binder]] = {}

    @property
    def follows_the_model(self) -> bool:
        """Say whether no tuned library has a say in its solutions."""
        return self._exact == set()

    def rounds(self, position: int) -> bool:
        """Say whether ranges of this one of the sizes share a row."""
        return self._exact is not None and self._rounds[position]

    def standard(self, sizes: Sizes) -> Sizes:
        """Give the sizes under which the table holds the solution for these."""
        if self._exact is None or sizes in self._exact:
            return sizes
        (m, n, k, batch), (_, _, rounds_k, rounds_batch) = sizes, self._rounds
        return (
            standard_rows(m),
            n,
            standard_depth(k) if rounds_k else k,
            standard_batch(batch) if rounds_batch else batch,
        )

    def enter(self, standard: Sizes, solution: Solution) -> _Row:
        shared = replace(solution.compiled_part(), grid=solution.grid, stream_k_rounds=solution.stream_k_rounds)
        row = _Row(solution, self._formulas.setdefault(shared, Formulas(PATHS_PER_KERNEL)))
        self._table[standard, settings.workspace_limit_bytes()] = row
        return row

    def _row(self, sizes: Sizes, limit: int) -> _Row | None:
        """There is none if the standard size is refused. The true one may still be served."""
        standard = self.standard(sizes)
        if (row := self._table.get((standard, limit))) or (standard, limit) in self._table:
            return row
        m, n, k, batch = standard
        try:
            found = prepare(Problem(self.type, m, n, k, batch), self.device, None, self.fixed)
        except Unsupported:
            self._table[standard, limit] = None
            return None
        return self.enter(standard, found.solution)

    def solution(self, sizes: Sizes) -> Solution | None:
        row = self._row(sizes, settings.workspace_limit_bytes())
        return row.solution if row else None

    def prepared(self, problem: Problem, strides: Mapping[str, Strides]) -> Prepared:
        if self._exact is not None and (solution := self.solution(tuple(problem.sizes.values()))):
            with suppress(Unsupported):
                return prepare_solution(problem, self.device, solution, strides)
        return prepare(problem, self.device, strides, self.fixed)

    def numbers(self, given: Sequence[int]) -> tuple[Numbers, Binder] | None:
        """Work out what a GPU needs for these `dimensions`, or give None if only `prepared` can."""
        if not self._has_formulas or self.type.contraction:
            return None
        limit = settings.workspace_limit_bytes()
        if not (row := self._row(tuple(given[:4]), limit)):
            return None
        values = *_traced_fields(row.solution), *given
        if not (found := row.formulas.apply(values)) and row.formulas.can_learn:
            with suppress(Unsupported):
                self._learn(row, values)
            found = row.formulas.apply(values)
        return found if found and found[0][0] + found[0][1] <= limit else None

    def bound(self, given: Sequence[int]) -> tuple[Executable, int] | None:
        """Give the launches for these `dimensions`, and their bytes of scratch."""
        if not (found := self.numbers(given)):
            return None
        numbers, binder = found
        return binder.bind(numbers), numbers[0]

    def _described(self, given: Sequence[int]) -> tuple[Problem, dict[str, Strides]]:
        (m, n, k, batch), steps = given[:4], given[4:]
        strides = {name: Strides(*steps[4 * index : 4 * index + 4]) for index, name in enumerate(self.type.tensors)}
        return Problem(self.type, m, n, k, batch), strides

    def _learn(self, row: _Row, values: Sequence[int]) -> None:
        if restricts_calls(row.solution):
            return
        assert isinstance(self.device, Gpu)
        problem, strides = self._described(values[len(_TRACED) :])
        plain = prepare_solution(problem, self.device, row.solution, strides)
        binder = self.device.binder(plain.kernels, plain.launches)
        resident = self.device.resident_groups(plain.kernels[MAIN])

        def run(trace: Trace) -> tuple[Numbers, Binder]:
            solution = copy.copy(row.solution)
            problem, strides = self._described(trace.sizes[len(_TRACED) :])
            vars(solution).update(zip(_TRACED, trace.sizes, strict=False))
            steps = launches(problem, replace(plain.geometry, solution=solution), strides, resident)
            return numbers_of(steps, binder), binder

        row.formulas.learn(values, numbers_of(plain.launches, binder), run)


def product_for(problem_type: ProblemType, device: Device, fixed: Mapping[str, Any]) -> Product:
    return _product(problem_type, device, tuple(fixed.items()), active_libraries())


@functools.lru_cache(maxsize=1024)
def _product(problem_type: ProblemType, device: Device, fixed: tuple[tuple[str, Any], ...], tuned: Tuned) -> Product:
    return Product(problem_type, device, dict(fixed), tuned)
