"""Dealing the indices of a contraction among M, N, K and the batch, with as few of them as the strides allow.

On dense arrays, a and b of "abk,kc->abc" merge into one index, which leaves a plain matrix product. Each index
has a stride in every tensor, and a step in every window, which counts here as one more tensor.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations

from gemmsmith.api.shapes import Axis
from gemmsmith.arithmetic import alignment
from gemmsmith.problem.indexed import SECTOR_BYTES
from gemmsmith.problem.tensor import MAX_ALIGN

LEAST_BATCHED_ROWS = 32  # A batch of shorter matrices leaves most of each tile empty.
COPY_LAUNCH_BYTES = 4 * 2**20  # What a card could move in the time that it takes to launch a copy.
_HOLDERS = {"m": "ad", "n": "bd", "k": "ab", "batch": "d"}  # Who has a say in an axis's order, the first most.


@dataclass(frozen=True)
class Memory:
    element_bytes: Mapping[str, int]  # Of a, b and d.
    windows: Mapping[str, str]  # The operand of each.

    def is_padded(self, role: str, index: Axis) -> bool:
        return any(index.strides[name] for name, side in self.windows.items() if side == role)

    def moves(self, role: str, index: Axis) -> bool:
        return bool(index.strides[role]) or self.is_padded(role, index)

    def is_contiguous(self, role: str, index: Axis) -> bool:
        return index.strides[role] == self.element_bytes[role] and not self.is_padded(role, index)

    def vector_length(self, role: str, index: Axis) -> int:
        """0 if the tensor is not contiguous along it."""
        return alignment(MAX_ALIGN // self.element_bytes[role], index.size) if self.is_contiguous(role, index) else 0


def dealt(kept: Sequence[Axis], summed: Sequence[Axis], memory: Memory) -> dict[str, list[Axis]]:
    """The indices of each axis, fastest first. One that B is broadcast along joins M, and likewise for A and N."""
    groups: dict[str, list[Axis]] = {"m": [], "n": [], "k": [*summed], "batch": []}
    for index in kept:
        groups["m" if not memory.moves("b", index) else "batch" if memory.moves("a", index) else "n"].append(index)
    groups = {axis: _ordered(_merged(indices), _HOLDERS[axis], memory) for axis, indices in groups.items()}
    return _as_batched_product(groups, memory) or {
        axis: _ordered(each, "d", memory) if _follows_result(groups, axis, memory) else _interleaved(each, axis, memory)
        for axis, each in groups.items()
    }


def _follows_result(groups: Mapping[str, list[Axis]], axis: str, memory: Memory) -> bool:
    """Whether a copy of the operand, in the result's order, costs less than to store the result by elements.

    Such a store costs a whole sector. The copy is read once and written once.
    """
    if axis not in ("m", "n") or not any(memory.is_contiguous("d", index) for index in groups[axis][1:]):
        return False
    sizes = {name: math.prod(index.size for index in indices) for name, indices in groups.items()}
    operand_bytes = sizes["batch"] * sizes[axis] * sizes["k"] * memory.element_bytes[_HOLDERS[axis][0]]
    return COPY_LAUNCH_BYTES + 2 * operand_bytes < sizes["batch"] * sizes["m"] * sizes["n"] * SECTOR_BYTES


def interleave(summed: Sequence[Axis], memory: Memory) -> int:
    """`Contraction.interleave`, for K as it was dealt."""
    suits = len(summed) > 1 and memory.vector_length("b", summed[1]) > 1 and MAX_ALIGN % max(summed[0].size, 1) == 0
    return summed[0].size if suits and not memory.is_contiguous("b", summed[0]) else 1


def _merged(indices: Sequence[Axis]) -> list[Axis]:
    left = [index for index in indices if index.size != 1]
    while pair := next(((i, j) for i, j in permutations(range(len(left)), 2) if left[j].continues(left[i])), None):
        inner, outer = pair
        left[inner] = Axis(left[inner].size * left[outer].size, left[inner].strides)
        del left[outer]
    return left


def _ordered(indices: Sequence[Axis], holders: str, memory: Memory) -> list[Axis]:
    """As in the first tensor that can be read in vectors along one of them, or else is contiguous along one."""
    role = max(holders, key=lambda r: min(2, max((memory.vector_length(r, index) for index in indices), default=0)))
    return sorted(indices, key=lambda i: (not memory.is_contiguous(role, i), abs(i.strides[role]) or math.inf))


def _as_batched_product(groups: Mapping[str, list[Axis]], memory: Memory) -> dict[str, list[Axis]] | None:
    """Where one free index too many is all that stands in the way of a matrix product, it becomes the batch."""
    crowded = [axis for axis, indices in groups.items() if len(indices) > 1]
    if memory.windows or groups["batch"] or crowded not in (["m"], ["n"]) or len(groups[axis := crowded[0]]) > 2:
        return None
    contiguous = [index for index in groups[axis] if any(memory.is_contiguous(r, index) for r in _HOLDERS[axis])]
    batch, rows = sorted(groups[axis], key=lambda index: (index in contiguous, index.size))
    suits = rows.size >= LEAST_BATCHED_ROWS and len(contiguous) < 2
    return {**groups, axis: [rows], "batch": [batch]} if suits else None


def _interleaved(indices: list[Axis], axis: str, memory: Memory) -> list[Axis]:
    """Where two tensors are contiguous along different indices, a tile should hold long runs of both.

    So the first index is cut short, and the other tensor's comes next: i, j becomes i % 8, j, i // 8. The cut is
    after one sector, or along K, where tiles are shorter, after one vector.
    """
    holders = _HOLDERS[axis]
    other = next((index for index in indices[1:] if memory.is_contiguous(holders[-1], index)), None)
    if other is None:
        return indices
    first, rest = indices[0], [index for index in indices[1:] if index is not other]
    length = math.gcd(first.size, (MAX_ALIGN if axis == "k" else SECTOR_BYTES) // memory.element_bytes[holders[0]])
    if length in (1, first.size):
        return [first, other, *rest]
    slow_part = Axis(first.size // length, {role: stride * length for role, stride in first.strides.items()})
    return [Axis(length, first.strides), other, slow_part, *rest]
