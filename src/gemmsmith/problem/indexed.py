"""How the tensors of a contraction lie in memory: a stride for every index.

A `Tensor` then speaks of the fastest run of indices along each axis. Its `whole` is what divides that run,
so a vector no longer than that never crosses from one value of a slower index to the next.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from gemmsmith.problem.contraction import AXES, Contraction, Extents
from gemmsmith.problem.dtypes import Array
from gemmsmith.problem.tensor import MAX_ALIGN, Strides, Tensor

WINDOW_BYTES = 2**31 - MAX_ALIGN
SECTOR_BYTES = 32
_SAMPLED = 32  # Positions along an axis by which to judge how well its loads coalesce.


@dataclass(frozen=True, kw_only=True)
class IndexStrides(Strides):
    """The strides that it inherits are those of each axis's fastest index."""

    by_index: tuple[tuple[str, int], ...]
    start: int = 0  # Bytes from the tensor's address to where every index is 0. With padding that may lie outside.

    @staticmethod
    def of(contraction: Contraction, steps: Mapping[str, int], start: int = 0) -> "IndexStrides":
        """`steps` are bytes. The tensor is broadcast along the indices that they lack."""
        m, n, k, batch = (steps.get(contraction.along(axis)[:1], 0) for axis in AXES)
        by_index = tuple((letter, steps.get(letter, 0)) for letter in contraction.indices)
        return IndexStrides(m=m, n=n, k=k, batch=batch, by_index=by_index, start=start)

    def steps(self, letters: str) -> dict[str, int]:
        return {letter: step for letter, step in self.by_index if letter in letters}


def own_indices(contraction: Contraction, tensor: Tensor) -> str:
    """Return the indices that move within one matrix or vector of a batch."""
    return "".join(map(contraction.along, tensor.axes))


def dense_index_strides(
    contraction: Contraction, extents: Extents, name: str, tensor: Tensor, *, is_batched: bool = True
) -> IndexStrides:
    varying = own_indices(contraction, tensor) + contraction.batch * is_batched
    mirrored = {"a": contraction.mirrored_a, "b": contraction.mirrored_b}.get(name, "")
    steps, step = {}, tensor.dtype.bytes
    for letter in reversed(contraction.indices_of(name)):
        if letter in varying:
            steps[letter] = -step if letter in mirrored else step
            step *= max(extents.size(letter), 1)
    return IndexStrides.of(contraction, steps, -extents.reach(steps)[0])


def sums_along(letters: str, extents: Extents, steps: Mapping[str, int], count: int | None = None) -> Array:
    """Return the sum of step * index at each position of an axis, or at the first `count`."""
    rest = np.arange(extents.size(letters) if count is None else min(count, extents.size(letters)))
    total = np.zeros_like(rest)
    for letter in letters:
        rest, index = np.divmod(rest, max(extents.size(letter), 1))
        total += index * steps.get(letter, 0)
    return total


def coalescing_order(contraction: Contraction, extents: Extents, axes: str, strides: IndexStrides) -> str:
    """Return `axes`, ending with the one along which neighbouring threads touch the fewest sectors."""

    def sectors_per_element(axis: str) -> float:
        offsets = sums_along(contraction.along(axis), extents, dict(strides.by_index), _SAMPLED)
        return len(set(offsets // SECTOR_BYTES)) / len(set(offsets)) if len(offsets) else 1

    if contraction.interleave > 1 and set(axes) == set("nk"):
        return "nk"
    return "".join(sorted(axes, key=sectors_per_element, reverse=True))


def joins(
    contraction: Contraction, extents: Extents, name: str, tensor: Tensor, strides: IndexStrides
) -> Iterator[str]:
    """Yield the entries of `Contraction.joined` that hold for this tensor."""
    steps, padded = dict(strides.by_index), contraction.padded_indices(name)
    for axis in (*tensor.axes, "batch"):
        for inner, outer in pairwise(contraction.along(axis)):
            if steps[outer] == steps[inner] * extents.size(inner) and inner not in padded and outer not in padded:
                yield f"{name}.{outer}"


def describe_indexed(
    contraction: Contraction, extents: Extents, name: str, tensor: Tensor, strides: IndexStrides, address: int
) -> Tensor:
    """Return the most demanding `Tensor`, with the type and axes of `tensor`, that this memory satisfies."""
    run = contraction.fastest_run(name, tensor.fastest) if tensor.axes else ""
    used = {letter: step for letter, step in strides.by_index if extents.size(letter) > 1}
    own = {letter: step for letter, step in used.items() if letter in own_indices(contraction, tensor)}
    (low, high), size = extents.reach(own), tensor.dtype.bytes
    is_contiguous = extents.size(run) <= 1 or strides.steps(run)[run[0]] == size
    is_strided = not is_contiguous or bool(set(run) & set(contraction.padded_indices(name)))
    others = (step for letter, step in used.items() if letter not in run)
    return replace(
        tensor,
        align=size if is_strided else math.gcd(MAX_ALIGN, address + strides.start, *others),
        whole=size if is_strided else math.gcd(MAX_ALIGN, extents.size(run) * size if tensor.axes else 0),
        strided=is_strided,
        far=high - low >= WINDOW_BYTES or (low < 0 and name not in ("a", "b")),
        backwards=any(step < 0 for step in used.values()) or 0 in own.values(),
    )
