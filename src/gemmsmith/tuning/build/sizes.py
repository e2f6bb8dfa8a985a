"""The sizes at which a built kernel is checked.

The emulator gets smaller ones with the same remainders: with a 128-row tile, M = 4103 becomes 135, which is
one whole tile and the same edge of seven rows.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gemmsmith.arithmetic import round_up
from gemmsmith.errors import Unsupported
from gemmsmith.formats.tensile.indices import LETTERS
from gemmsmith.formats.tensile.size import IndexedSize, Size
from gemmsmith.problem import ProblemType
from gemmsmith.problem.contraction import AXES
from gemmsmith.problem.tensor import MAX_ALIGN
from gemmsmith.solution import Solution
from gemmsmith.solution.requirements import check_problem, conforming, known_multiple

MAX_EMULATED_SIZES = 4  # For one kernel. Different kernels of a search take different ones.
_MAX_PADDING = 1024
_MAX_SLICES = 8


def admitted(sizes: Sequence[Size], problem_type: ProblemType, solution: Solution) -> list[Size]:
    """Return the sizes that meet the solution's requirements, or else the nearest that do."""
    passing = []
    for size in sizes:
        with suppress(Unsupported):
            check_problem(solution, size.problem(problem_type))
            passing.append(size)
    return passing or [_conforming(size, problem_type, solution) for size in sizes]


def _conforming(size: Size, problem_type: ProblemType, solution: Solution) -> Size:
    near = Size.of(conforming(size.problem(problem_type), solution))
    if not isinstance(size, IndexedSize):
        return replace(near, strides=size.strides)
    extents = list(size.extents)
    for axis in AXES:
        if own := _along(problem_type, axis):
            rounded = round_up(extents[own[0]], known_multiple(solution, axis))
            extents[own[0]] = rounded if own[1:] else getattr(near, axis)
    return IndexedSize.made(size.indices, extents, dict(size.strides), size.pads)


def _along(problem_type: ProblemType, axis: str) -> list[int]:
    """Return the numbers of the axis's indices, fastest first."""
    assert problem_type.contraction
    return [LETTERS.index(letter) for letter in problem_type.contraction.along(axis)]


def _shortened(length: int, axis: str, problem_type: ProblemType, solution: Solution) -> int:
    if axis == "batch":
        return min(length, 2)
    aligned = MAX_ALIGN if problem_type != problem_type.for_any_size() else 1
    period = math.lcm(solution.tile(axis) * solution.of("cluster", axis), aligned, known_multiple(solution, axis))
    if axis == "k":
        period = math.lcm(period, problem_type.k_multiple * aligned)
    # K needs a chunk for the prologue, the loop and each slice; M and N need a whole tile beside the edge.
    whole = 1 if axis != "k" else max(3, min(solution.split_k, _MAX_SLICES) + 1)
    return min(length, whole * period + (length - 1) % period + 1)


def _reduced_indices(size: IndexedSize, problem_type: ProblemType, solution: Solution) -> Size:
    """The fastest index of an axis is shortened as a matrix would be. The strides that the file gives stay."""
    extents = list(size.extents)
    for axis in AXES:
        for rank, index in enumerate(_along(problem_type, axis)):
            slow = min(extents[index], 3 if rank < 3 and axis == "k" else 2)
            extents[index] = slow if rank else _shortened(extents[index], axis, problem_type, solution)
    for pad in size.indices.pads:
        taps = min(pad.free, pad.summed, key=size.extents.__getitem__)
        extents[taps] = size.extents[taps]  # Or the pads might cover all that is left, and the check see only zeros.
    return _conforming(IndexedSize.made(size.indices, extents, dict(size.strides), size.pads), problem_type, solution)


def reduced(size: Size, problem_type: ProblemType, solution: Solution) -> Size:
    if isinstance(size, IndexedSize):
        return _reduced_indices(size, problem_type, solution)
    extents: dict[str, Any] = {axis: _shortened(getattr(size, axis), axis, problem_type, solution) for axis in AXES}
    smaller = _conforming(replace(size, **extents), problem_type, solution)
    if smaller == size:
        return size
    smaller = replace(smaller, strides=tuple(_reduced_strides(size, smaller, problem_type)))
    try:
        check_problem(solution, smaller.problem(problem_type))
    except Unsupported:
        return size
    return smaller


def _reduced_strides(size: Size, smaller: Size, problem_type: ProblemType) -> Iterator[tuple[str, int]]:
    """Each leading dimension keeps its padding, and a batch that is shared stays so."""
    for key, stride in size.strides:
        name, position = key.split(".")
        if name in problem_type.tensors and position == "1":
            step, fastest = size.element_strides(problem_type, name)[0], problem_type.tensors[name].fastest
            padding = max(0, stride - step * getattr(size, fastest)) % _MAX_PADDING
            yield key, step * getattr(smaller, fastest) + padding
        elif position == "0" or stride == 0:
            yield key, stride


def for_emulator(sizes: Sequence[Size], problem_type: ProblemType, solution: Solution, turn: int) -> list[Size]:
    distinct = list(dict.fromkeys(reduced(size, problem_type, solution) for size in sizes))
    if len(distinct) <= MAX_EMULATED_SIZES or problem_type.batching == "list":
        return distinct[: 4 * MAX_EMULATED_SIZES]
    stride = len(distinct) / MAX_EMULATED_SIZES
    return [distinct[(turn + round(place * stride)) % len(distinct)] for place in range(MAX_EMULATED_SIZES)]
