"""The sizes at which solutions are chosen.

A program's count of tokens changes from call to call. It is M, K in a weight gradient, or the length of a batch.
Rounding it up leaves a few ranges, each of which is ranked once: 149 up to M = 8192. Those of M end where tiles do, so
the sizes in a range mostly have the same number of tiles.
"""

from dataclasses import replace

from gemmsmith.problem import Problem, ProblemType
from gemmsmith.problem.problem import MAX_SIZE

_ROW_STEPS = ((32, 8), (512, 16), (2048, 32), (4096, 64))  # Up to each M, the multiple that it is rounded to.


def standard_rows(m: int) -> int:
    if m <= 8:
        return m and 1 << (m - 1).bit_length()
    for end, step in _ROW_STEPS:
        if m <= end:
            return m + -m % step
    step = max(128, 1 << ((m - 1).bit_length() - 7))
    return min(m + -m % step, MAX_SIZE)


def standard_depth(k: int) -> int:
    """There are four to each doubling, since K only decides whether to divide it."""
    step = max(16, (1 << (k - 1).bit_length()) // 8)
    return min(k + -k % step, MAX_SIZE)


def standard_batch(batch: int) -> int:
    """It is exact up to 64, and then there are eight to each doubling."""
    step = 1 if batch <= 64 else (1 << (batch - 1).bit_length()) // 16
    return min(batch + -batch % step, MAX_SIZE)


def sums_over_tokens(problem_type: ProblemType) -> bool:
    """Say whether it has the form of a weight gradient.

    K is then the slow axis of both operands. In fp8 it is their fast one, but neither has a weight's square blocks.
    """
    if problem_type.ragged_axis == "k" or "k" not in (problem_type.a.fastest, problem_type.b.fastest):
        return True
    return all(scales and (scales.depth, scales.rows) == (128, 1) for scales in map(problem_type.scales, "ab"))


def standard_problem(problem: Problem) -> Problem:
    """Give the problem that stands for this one in selection. A contraction's sizes are tied to its indices."""
    if problem.type.contraction:
        return problem
    k = standard_depth(problem.k) if sums_over_tokens(problem.type) else problem.k
    batch = standard_batch(problem.batch) if problem.type.batching == "strided" else problem.batch
    return replace(problem, m=standard_rows(problem.m), k=k, batch=batch)
