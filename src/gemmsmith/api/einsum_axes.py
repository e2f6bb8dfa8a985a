"""Dealing the indices of a contraction among M, N, K and the batch, with as few of them as the strides allow.

On dense arrays, a and b of "abk,kc->abc" merge into one index, which leaves a plain matrix product. Each index
has a stride in every tensor, and a step in every window, which counts here as one more tensor.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations

from gemmsmith.api.shapes import Axis
from gemmsmith.problem.indexed import SECTOR_BYTES
from gemmsmith.problem.tensor import MAX_ALIGN

LEAST_BATCHED_ROWS = 32  # A batch of shorter matrices leaves most of each tile empty.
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


def dealt(kept: Sequence[Axis], summed: Sequence[Axis], memory: Memory) -> dict[str, list[Axis]]:
    """The indices of each axis, fastest first. One that B is broadcast along joins M, and likewise for A and N."""
    groups: dict[str, list[Axis]] = {"m": [], "n": [], "k": [*summed], "batch": []}
    for index in kept:
        groups["m" if not memory.moves("b", index) else "batch" if memory.moves("a", index) else "n"].append(index)
    groups = {axis: _ordered(_merged(indices), _HOLDERS[axis], memory) for axis, indices in groups.items()}
    return _as_batched_product(groups, memory) or {
        axis: _interleaved(indices, _HOLDERS[axis], memory) for axis, indices in groups.items()
    }


def _merged(indices: Sequence[Axis]) -> list[Axis]:
    left = [index for index in indices if index.size != 1]
    while pair := next(((i, j) for i, j in permutations(range(len(left)), 2) if left[j].continues(left[i])), None):
        inner, outer = pair
        left[inner] = Axis(left[inner].size * left[outer].size, left[inner].strides)
        del left[outer]
    return left


def _ordered(indices: Sequence[Axis], holders: str, memory: Memory) -> list[Axis]:
    """As in the first tensor that can be read in vectors along one of them."""
    role = next((r for r in holders if any(memory.is_contiguous(r, index) for index in indices)), holders[0])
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


def _interleaved(indices: list[Axis], holders: str, memory: Memory) -> list[Axis]:
    """Where two tensors are contiguous along different indices, a tile should span whole sectors of both.

    So the first index is cut after one sector, and the other tensor's comes next: i, j becomes i % 8, j, i // 8.
    """
    other = next((index for index in indices[1:] if memory.is_contiguous(holders[-1], index)), None)
    if other is None:
        return indices
    first, rest = indices[0], [index for index in indices[1:] if index is not other]
    size = memory.element_bytes[holders[0]]
    length = math.gcd(first.size, SECTOR_BYTES // size)
    if length == first.size or length * size < MAX_ALIGN // 2:
        return [first, other, *rest]
    slow_part = Axis(first.size // length, {role: stride * length for role, stride in first.strides.items()})
    return [Axis(length, first.strides), other, slow_part, *rest]
