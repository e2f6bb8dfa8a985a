"""The axes of memory that an operand of a contraction reads, with each window folded back into one.

An image that is read at (h + r - 1) has two indices for one axis. With 28 values of h and 3 of r, that axis has 28
positions rather than 84. Its `origin` is -1: where h = r = 0, the read is one position before the first.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from gemmsmith.arithmetic import ceil_div
from gemmsmith.errors import InvalidInput
from gemmsmith.problem.contraction import Bound, Contraction, Extents


@dataclass(frozen=True)
class StoredAxis:
    size: int
    steps: dict[str, int]  # The positions by which each of its indices moves.
    origin: int = 0  # The position where they are all 0.

    def stride(self, strides: Mapping[str, int]) -> int:
        """Return its bytes from one position to the next, given those of each index."""
        stride = next((strides[letter] // step for letter, step in self.steps.items() if step), 0)
        if any(strides[letter] != step * stride for letter, step in self.steps.items()):
            raise InvalidInput(
                f"the strides {dict(strides)} do not walk one axis in the steps {self.steps}; "
                "describe that padding without is_axis"
            )
        return stride


def stored_letters(contraction: Contraction, side: str) -> list[str]:
    """Return the indices of each axis, from the fastest axis to the slowest."""
    windows = [padding.indices for padding in contraction.padded if padding.side == side and padding.is_axis]
    own = contraction.along("m" if side == "a" else "n") + contraction.k + contraction.batch
    letters = contraction.indices_of(side)[::-1] + own  # It is broadcast along those that it lacks.
    return list(dict.fromkeys(next((each for each in windows if letter in each), letter) for letter in letters))


def stored_axes(contraction: Contraction, extents: Extents, side: str) -> list[StoredAxis]:
    """Return them from the fastest to the slowest."""
    paddings = zip(contraction.padded, extents.bounds, strict=True)
    bounds = {padding.indices: bound for padding, bound in paddings if padding.side == side and padding.is_axis}
    return [
        _folded(letters, bounds[letters], extents)
        if letters in bounds
        else StoredAxis(extents.size(letters), {letters: 1})
        for letters in stored_letters(contraction, side)
    ]


def _folded(letters: str, bound: Bound, extents: Extents) -> StoredAxis:
    """Return the part of a window's axis that is both inside the array and within the indices' reach."""
    unit = math.gcd(*bound.steps) or 1  # No position between the multiples of this is ever read.
    steps = {letter: step // unit for letter, step in zip(letters, bound.steps, strict=True)}
    low, high = extents.reach(steps)
    first = max(low, ceil_div(-bound.start, unit))
    last = min(high, (bound.length - 1 - bound.start) // unit)
    return StoredAxis(max(last - first + 1, 0), steps, -first)
