"""One attempt to read a function's results, with the product's columns paired in one way.

Every result is asked for its elements at all places at once. That ends in requests for columns of the product and of
the inputs, and each must be one that a kernel can make: part 0 or part 1 of some `Columns`.
"""

import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gemmsmith.api.epilogue.arrays import Index, Line, Row, Shape, Traced, at_line
from gemmsmith.api.epilogue.positions import is_uniform, of_matrix
from gemmsmith.api.epilogue.reductions import Product
from gemmsmith.api.epilogue.shaping import Mismatch
from gemmsmith.problem.dtypes import Array
from gemmsmith.problem.epilogue.columns import HALVES, Columns, part_name
from gemmsmith.problem.epilogue.expression import Expr, Node, named
from gemmsmith.problem.epilogue.function import Steps, reduction_name
from gemmsmith.problem.epilogue.program import Fold, Reduction, numbered

_ROWS_STAY = "an epilogue cannot move elements between rows or batches, nor transpose; do that to its result"


@dataclass(frozen=True)
class Placement:
    """How an array's own axes line up with the product's."""

    rows: tuple[int | None, ...]  # Its axis for each batch axis and for M, or None where it is broadcast.
    columns: tuple[int, ...]  # The axes that together count its columns.


@dataclass(frozen=True)
class Use:
    placement: Placement
    columns: Columns
    has_rows: bool  # A column of one row is still a column.


class Reading:
    """The inputs and reductions that one attempt has met so far. Its methods give the leaves of the expressions."""

    def __init__(self, product: Product, pairs: int, spans: set[int]) -> None:
        self.product, self.pairs, self.spans = product, Columns(pairs), spans
        self.places = product.n // self.pairs.parts
        self._place = np.arange(self.places)
        self.known: dict[Hashable, tuple[Expr, Traced, Index]] = {}
        self.uses: dict[str, Use] = {}
        self.reductions: dict[tuple[Fold, str, tuple[Node, ...], tuple[int, ...]], tuple[str, Reduction]] = {}

    def pairings(self, places: int) -> list[int]:
        """Return the distances at which that many pairs might lie, the likeliest first."""
        runs = {span // halves for span in self.spans for halves in (1, 2)} | {1}
        fitting = sorted((run for run in runs if 0 < run < places and places % run == 0), reverse=True)
        as_the_product = [self.pairs.pairs] if self.pairs.pairs in fitting else []
        return list(dict.fromkeys([*as_the_product, HALVES, *fitting]))

    def parts(self, matrix: Traced, rows: Index) -> tuple[Columns, tuple[Expr, ...]]:
        """Return the expressions for all the columns of an array whose last axis counts them."""
        width = matrix.shape[-1]
        if width == self.places:
            return Columns(), (matrix.at((*rows, self._place), self),)
        first: Mismatch | None = None
        for columns in map(Columns, self.pairings(self.places) if width == 2 * self.places else ()):
            before = dict(self.known), dict(self.uses), dict(self.reductions)
            try:
                wanted = (columns.at(self._place, part, self.places) for part in (0, 1))
                return columns, tuple(matrix.at((*rows, each), self) for each in wanted)
            except Mismatch as mismatch:
                first = mismatch if not first or (mismatch.text and not first.text) else first
                self.known, self.uses, self.reductions = before
        raise first or Mismatch(None, f"a result with {width} columns cannot come from a product with {self.product.n}")

    def _part(self, columns: Columns, wanted: Any) -> int | None:
        """Return the part that lies in these columns."""
        wanted = np.broadcast_to(wanted, self.places)
        parts = range(columns.parts)
        return next((p for p in parts if np.array_equal(wanted, columns.at(self._place, p, self.places))), None)

    def _check_rows(self, index: Index, shape: Shape, line: Line | None) -> None:
        for axis, (position, size) in enumerate(zip(index, shape, strict=True)):
            if size != 1 and not (isinstance(position, Row) and position.axis == axis):
                raise at_line(line, _ROWS_STAY)

    def _columns(self, position: Any, size: int, line: Line | None) -> Any:
        if isinstance(position, Row) and size != 1:
            raise at_line(line, _ROWS_STAY)
        return 0 if size == 1 else position

    def sum(self, index: Index) -> Expr:
        """Return an element of the product, which has the axes (*batch, M, N)."""
        product = self.product
        self._check_rows(index[:-1], (*product.batch, product.m), None)
        if (part := self._part(self.pairs, self._columns(index[-1], product.n, None))) is None:
            raise Mismatch
        return named(part_name("acc", part))

    def reduction(self, fold: Fold, kept: str, matrix: Traced, index: Index, line: Line | None) -> Expr:
        """Return an element of a reduction, which has the axes (*batch, M, 1) or (*batch, 1, columns)."""
        product = self.product
        self._check_rows(index[:-1], (*product.batch, product.m if kept == "m" else 1), line)
        if kept == "m":
            terms = self.parts(matrix, product.rows)[1]
        else:
            terms = (matrix.at((*product.rows, self._columns(index[-1], matrix.shape[-1], line)), self),)
        steps = Steps()
        roots = steps.add(terms)
        new = reduction_name(len(self.reductions)), Reduction(fold, kept, terms)
        return named(self.reductions.setdefault((fold, kept, steps.nodes, roots), new)[0])

    def _placed(self, shape: Shape, index: Index) -> tuple[Placement, Any]:
        """Return how an array lies that is read at this index, and which of its columns are read."""
        rows: list[int | None] = [None] * len(self.product.rows)
        axes: list[int] = []
        wanted: Any = 0
        for axis, (position, size) in enumerate(zip(index, shape, strict=True)):
            if size != 1 and isinstance(position, Row):
                rows[position.axis] = axis
            elif size != 1:
                axes.append(axis)
                wanted = wanted * size + position
        return Placement(tuple(rows), tuple(axes)), wanted

    def _orders(self, width: int) -> Iterator[Columns]:
        """Yield the ways in which an input with that many columns might serve the places."""
        if width == self.places:
            yield Columns()
        if width == 2 * self.places:
            yield from map(Columns, self.pairings(self.places))
        if 0 < width < self.places:
            yield Columns(period=width)
        if 0 < width < 2 * self.places and width % 2 == 0:
            yield from (Columns(width // 2 if run == HALVES else run, width // 2) for run in self.pairings(width // 2))

    def input(self, name: str, label: str, shape: Shape, index: Index) -> Expr:
        placement, wanted = self._placed(shape, index)
        has_rows = any(isinstance(position, Row) and position == self.product.rows[-1] for position in index)
        earlier = self.uses.get(name)
        if earlier and earlier.placement != placement:
            raise Mismatch(None, f"{label} is used along different axes of the product; pass it once for each")
        orders: Iterable[Columns] = [Columns()]
        if earlier:
            orders = [earlier.columns]
        elif placement.columns:
            orders = self._orders(math.prod(shape[axis] for axis in placement.columns))
        for columns in orders:
            if (part := self._part(columns, wanted) if placement.columns else 0) is not None:
                self.uses[name] = Use(placement, columns, has_rows or bool(earlier and earlier.has_rows))
                return named(part_name(name, part))
        raise Mismatch(
            None,
            f"{label}, of shape {shape}, is not read whole, in pairs of columns or repeated for each head; "
            "pass just the part that is used, in the shape in which it is used",
        )

    def constant(self, values: Array, index: Index, line: Line | None) -> Expr:
        """Give an element of an array that the function made itself, if it follows from the element's position."""
        if is_uniform(values):
            return Expr("constant", leaf=float(values.flat[0]) if values.size else 0.0)
        placement, wanted = self._placed(values.shape, index)
        *batch, row = placement.rows
        if all(axis is None for axis in batch):
            matrix = (
                values.reshape(1, -1) if row is None else np.moveaxis(values, row, 0).reshape(values.shape[row], -1)
            )
            names = ["place", *(f"place{run}" for run in self.pairings(self.places) if run > 1)]
            counters = {name: numbered(name, self._place) for name in names}
            if (formula := of_matrix(matrix, np.broadcast_to(wanted, self.places), counters)) is not None:
                return formula
        raise Mismatch(
            line, f"the function uses an array of shape {values.shape} that it was not passed; pass it in epilogue_args"
        )
