"""What a problem's tensors cost to move, whichever loop multiplies them."""

import math
from typing import Any

from gemmsmith.problem import Problem
from gemmsmith.problem.stored_axes import stored_axes
from gemmsmith.targets import Chip


def tensor_bytes(problem: Problem, name: str) -> int:
    """What a contraction's windows read more than once counts once."""
    if (contraction := problem.type.contraction) and contraction.padded_indices(name):
        axes = stored_axes(contraction, problem.index_extents, name)
        folded = math.prod(axis.size for axis in axes) * problem.type.tensors[name].dtype.bytes
        return min(folded, matrix_bytes(problem, name))
    return matrix_bytes(problem, name)


def matrix_bytes(problem: Problem, name: str) -> int:
    tensor, stored = problem.type.tensors[name], problem.stored_sizes(name)
    return math.prod(stored[axis] for axis in (*tensor.axes, "batch")) * tensor.dtype.bytes


def dram_microseconds(problem: Problem, chip: Chip) -> float:
    """Return the time to move every tensor once."""
    return sum(tensor_bytes(problem, name) for name in problem.type.tensors) / (chip.memory_gb_per_s * 1e3)


def overlapped(*times: Any, sharpness: Any = 4) -> Any:
    """Return the maximum of times that overlap, but never perfectly. They may be arrays."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)
