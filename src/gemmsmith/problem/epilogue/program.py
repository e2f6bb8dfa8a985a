"""An epilogue as kernels and the reference take it: named inputs, expressions, and sinks.

A bias, a ReLU and the largest magnitude are this program:

    inputs    bias, along n
    sinks     amax    the largest of abs(max(acc + bias, 0))
              d       max(acc + bias, 0)

Each sink is an output tensor of the same name. What evaluates a program knows no option by its name.

A reduction along rows or columns spans many tiles. Each leaves a partial result, and a second, smaller program turns
the whole ones into outputs. The root of each row's mean square is:

    reductions    reduced0    the sum of acc * acc, which keeps m
    finals, m     out0        sqrt(reduced0 * number0)
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from gemmsmith.problem.epilogue.columns import Columns, part_name
from gemmsmith.problem.epilogue.expression import Expr, walk
from gemmsmith.problem.tensor import Tensor

Fold = Literal["sum", "max", "min", "logsumexp"]
CHOSEN = "activated"  # The input that stands for the value of a program's `Choice`.
_POSITION = re.compile(r"row|place(\d{1,9})?")


def is_position(name: str) -> bool:
    """Say whether this input numbers an element: "row", "place", or "place8" for a column among pairs 8 apart."""
    return bool(_POSITION.fullmatch(name))


def numbered(name: str, position: Any) -> Any:
    """Return what such an input is at this row or place."""
    return Columns(int(name.removeprefix("place") or 0)).at(position, 0, 0) if name != "row" else position


@dataclass(frozen=True)
class Blocks:
    """The values of a sink are divided by one scale for each block of columns."""

    length: int
    scales: str  # The output that takes the scales.


@dataclass(frozen=True, eq=False)
class Sink:
    """Where the values of an expression go."""

    parts: tuple[Expr, ...]  # Two if the output's columns are pairs.
    is_largest: bool = False  # Only the largest value is kept, of every batch and group of a call.
    is_stochastic: bool = False  # It is rounded with noise.
    blocks: Blocks | None = None


@dataclass(frozen=True, eq=False)
class Reduction:
    fold: Fold
    kept: str  # "m" for a result in each row, and "n" for one at each place.
    terms: tuple[Expr, ...]  # What each element contributes.
    spans_groups: bool = False  # A column runs through all the groups of rows.


@dataclass(frozen=True)
class OperandSum:
    """An output that sums A or B along K. The product plays no part in it."""

    side: str


@dataclass(frozen=True, eq=False)
class Choice:
    """Functions of the same arguments, of which the run-time argument "activation" picks one."""

    arguments: tuple[Expr, ...]
    functions: tuple[Callable[..., Expr], ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Program:
    sums: tuple[str, ...] = ("acc",)  # The inputs that it is handed in registers.
    pairs: int = 0  # Of the product's columns, as in `Columns`.
    inputs: Mapping[str, Tensor]
    scalars: tuple[str, ...]  # The numbers that the host passes by value.
    sinks: Mapping[str, Sink]  # In the order in which they are evaluated.
    columns: Mapping[str, Columns] = field(default_factory=dict)  # Of the tensors whose columns are not places.
    reductions: Mapping[str, Reduction] = field(default_factory=dict)
    finals: Mapping[str, "Program"] = field(default_factory=dict)  # By the axis that their reductions keep.
    operand_sums: Mapping[str, OperandSum] = field(default_factory=dict)
    choice: Choice | None = None

    @cached_property
    def expressions(self) -> dict[str, Expr]:
        """One element of each part of each sink and reduction, before it is reduced or rounded."""
        parts = {name: sink.parts for name, sink in self.sinks.items()}
        parts |= {name: reduction.terms for name, reduction in self.reductions.items()}
        return {part_name(name, part): value for name, each in parts.items() for part, value in enumerate(each)}

    @cached_property
    def leaves(self) -> set[str]:
        """The names that its expressions read."""
        return {str(node.leaf) for node in walk(*self.expressions.values()) if node.op == "input"}

    @cached_property
    def positions(self) -> list[str]:
        return sorted(filter(is_position, self.leaves))

    def columns_of(self, name: str) -> Columns:
        return self.columns.get(name) or Columns()

    @property
    def largest(self) -> list[str]:
        return [name for name, sink in self.sinks.items() if sink.is_largest]

    @property
    def reduces(self) -> bool:
        return bool(self.operand_sums or self.reductions or self.largest)
