"""One problem type at many sizes, each with the alignment that its sizes and strides give.

Working out a type's alignment takes most of a millisecond, and a workload may hold 100,000 sizes. But alignment
depends only on the powers of two that divide them, so M = 24 and M = 40 share one answer.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from gemmsmith.problem import Problem, ProblemType, Strides
from gemmsmith.problem.tensor import MAX_ALIGN, MAX_TILE, describe
from gemmsmith.selection.library.mirror import mirrored_problem

# For a tensor's name, its leading dimension and its batch stride in elements. None is that of a dense tensor.
Spacing = Mapping[str, tuple[int, int | None]]

_MAX_REMEMBERED = 2048
_NEAR_BYTES = 2**29 // MAX_TILE  # Rows that are closer than this never make a tensor `far`.


class Template:
    """Makes problems of one type. With `is_mirrored` they are given in column-major terms, and come out row-major."""

    def __init__(self, problem_type: ProblemType, *, is_mirrored: bool = False) -> None:
        self.type, self.is_mirrored = problem_type, is_mirrored
        self._widest = max(tensor.dtype.bytes for tensor in problem_type.tensors.values())
        self._encoded = list(problem_type.tensors) if problem_type.is_encoded else []
        self._known: dict[tuple[object, ...], ProblemType] = {}

    def problem(self, m: int, n: int, k: int, batch: int, spacing: Spacing) -> Problem:
        """Return the problem of these sizes. Tensors that `spacing` leaves out are dense."""
        sizes = {"m": m, "n": n, "k": k, "batch": batch}
        strides = {name: self._byte_strides(name, sizes, *each) for name, each in spacing.items()}
        key = self._alignment_key(sizes, strides)
        if (known := self._known.get(key)) is None:
            if len(self._known) >= _MAX_REMEMBERED:
                self._known.clear()
            known = self._known[key] = self._aligned(Problem(self.type, m, n, k, batch), strides)
        return Problem(known, n, m, k, batch) if self.is_mirrored else Problem(known, m, n, k, batch)

    def _byte_strides(self, name: str, sizes: Mapping[str, int], leading: int, batch: int | None) -> tuple[int, int]:
        """As in the bench programs, a leading dimension that is too small is raised."""
        tensor = self.type.tensors[name]
        stored = self.type.stored_sizes(name, sizes) if self._encoded else sizes
        slow, fast = tensor.axes
        row = max(tensor.dtype.bytes_of(leading), stored[fast] * tensor.dtype.bytes)
        return row, row * stored[slow] if batch is None else tensor.dtype.bytes_of(batch)

    def _alignment_key(self, sizes: Mapping[str, int], strides: Mapping[str, tuple[int, int]]) -> tuple[object, ...]:
        """Sizes and strides with equal keys give equal types."""
        lengths = [sizes["m"], sizes["n"], sizes["k"]]
        for name in self._encoded:
            lengths += self.type.stored_sizes(name, sizes).values()
        rows = [row for row, _ in strides.values()]
        if max(max(lengths) * self._widest, *rows, 0) >= _NEAR_BYTES:
            return "exact", *sizes.values(), *strides.items()
        return (
            min(sizes["batch"], 2),
            *[math.gcd(length, MAX_ALIGN) if length > 1 else -1 for length in lengths],
            *[row if row <= MAX_ALIGN else -math.gcd(row, MAX_ALIGN) for row in rows],
            *[(name, math.gcd(batch, MAX_ALIGN), batch < 0) for name, (_, batch) in strides.items()],
        )

    def _aligned(self, problem: Problem, strides: Mapping[str, tuple[int, int]]) -> ProblemType:
        problem, spaced = problem.densely_packed(), {}
        for name, (row, batch) in strides.items():
            tensor = self.type.tensors[name]
            slow, fast = tensor.axes
            steps = Strides(**{fast: tensor.dtype.bytes, slow: row}, batch=batch)
            spaced[name] = describe(tensor.dtype, tensor.axes, problem.stored_sizes(name), steps, address=0)
        if spaced:
            problem = replace(problem, type=problem.type.with_tensors(spaced))
        return mirrored_problem(problem).type if self.is_mirrored else problem.type
