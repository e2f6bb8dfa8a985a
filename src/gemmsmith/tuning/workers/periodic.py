"""Random inputs whose product can be checked in full at any size.

Rows of A repeat every 251, columns of B every 241 and batches every 3, so the float64 reference is
only that large. The periods are primes, so no misplaced tile lands on a copy of itself. Where rows
or columns share their scales in blocks, the period is five blocks. An epilogue function may pair or reduce
columns, so with one they do not repeat.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gemmsmith.problem import Problem, ProblemType
from gemmsmith.problem.dtypes import Array
from gemmsmith.problem.problem import MAX_SIZE
from gemmsmith.problem.problem_type import Batching
from gemmsmith.problem.reference import Expected
from gemmsmith.runtime.host import HostCall, blank, matrix_axes, mistakes, sample_call

PERIODS = {"batch": 3, "m": 251, "n": 241}
BLOCKS_IN_A_PERIOD = 5


def _periods(problem_type: ProblemType) -> dict[str, int]:
    blocks = {
        axis: scales.rows for axis, scales in (("m", problem_type.scales_a), ("n", problem_type.scales_b)) if scales
    }
    periods = PERIODS | {axis: BLOCKS_IN_A_PERIOD * rows for axis, rows in blocks.items() if rows > 1}
    return periods | {"n": MAX_SIZE} if problem_type.epilogue.function else periods


def _spans_periods(problem_type: ProblemType) -> bool:
    """Say whether some output depends on more than one period, or on which period it lies in."""
    program = problem_type.epilogue.program
    if problem_type.epilogue.function:
        return "n" in program.finals or any("row" in each.positions for each in (program, *program.finals.values()))
    return program.reduces


def uneven_ends(total: int, groups: int, seed: int = 0) -> Array:
    """Running ends of `groups` groups, whose sizes vary about as a router's do."""
    chance = np.random.default_rng(seed)
    ends: Array = np.cumsum(chance.multinomial(total, chance.dirichlet(np.full(groups, 4.0))), dtype=np.int32)
    return ends


def periodic_call(problem: Problem, seed: int = 0, **scalars: complex) -> tuple[HostCall, Callable[[], list[str]]]:
    """Return a call on dense arrays, and a function that says what is wrong with its outputs as they then stand."""
    problem_type = problem.type
    if _spans_periods(problem_type) or problem_type.batching == "ragged_k":
        call = sample_call(problem, seed, integers=False, **scalars)
        expected = call.expected()
        return call, lambda: mistakes(expected)
    sizes = {axis: min(problem.sizes[axis], period) for axis, period in _periods(problem_type).items()}
    batching: Batching = "single" if problem_type.batching == "single" else "strided"
    period = Problem(replace(problem_type, batching=batching), sizes["m"], sizes["n"], problem.k, sizes["batch"])
    small = sample_call(period, seed, integers=False, **scalars)
    arrays = {name: blank(problem, name, tensor) for name, tensor in problem_type.tensors.items()}
    for name in arrays.keys() - problem_type.outputs:
        if not problem_type.has_batches(name):
            small.arrays[name][1:] = small.arrays[name][:1]
        _tile(small.arrays[name], arrays[name], ("batch", *matrix_axes(name)))
    ends = uneven_ends(problem.m, problem.batch, seed) if problem_type.ragged_axis else None
    expected = small.expected()

    def verdict() -> list[str]:
        return [
            line
            for name, _, result in expected
            for line in _mistakes_in(name, arrays[name], result, ends, problem_type)
        ][:3]

    return HostCall(problem, arrays, small.scalars, ends), verdict


def _tile(small: Array, large: Array, axes: tuple[str, ...]) -> None:
    filled = [slice(min(have, want)) for have, want in zip(small.shape, large.shape, strict=True)]
    large[tuple(filled)] = small[tuple(filled)]
    for dimension in reversed(range(len(axes))):
        period = filled[dimension].stop
        for start in range(period, large.shape[dimension], max(period, 1)):
            length = min(period, large.shape[dimension] - start)
            before, after = filled[:dimension], filled[dimension + 1 :]
            large[(*before, slice(start, start + length), *after)] = large[(*before, slice(length), *after)]
        filled[dimension] = slice(None)


def _mistakes_in(
    name: str, actual: Array, result: Expected, ends: Array | None, problem_type: ProblemType
) -> list[str]:
    """Goes through it a period at a time. A block with the same bits as one that passed needs no second look."""
    rows, columns = (_periods(problem_type)[axis] for axis in "mn")
    bound = np.broadcast_to(result.bound, result.value.shape)
    starts = [0] * len(actual) if ends is None else [0, *ends[:-1].tolist()]
    passed: dict[tuple[int, ...], Array] = {}
    for product, first in enumerate(starts):
        matrix, last = (actual[product], actual.shape[1]) if ends is None else (actual[0], int(ends[product]))
        for top in range(first - first % rows, last, rows):
            cut = slice(max(first - top, 0), min(last - top, rows))
            for left in range(0, matrix.shape[1], columns):
                block = matrix[top + cut.start : top + cut.stop, left : left + columns]
                key = (product % PERIODS["batch"], cut.start, *block.shape)
                bits = block.view(f"V{block.itemsize}")
                bits = block.view(f"u{block.itemsize}") if block.itemsize <= 8 else bits
                if key in passed and np.array_equal(bits, passed[key]):
                    continue
                part = key[0], cut, slice(None if problem_type.epilogue.function else block.shape[1])
                if found := mistakes(
                    [
                        (
                            f"{name} from [{product}, {top + cut.start}, {left}]",
                            block,
                            Expected(result.value[part], bound[part]),
                        )
                    ]
                ):
                    return found
                passed[key] = bits
    return []
