"""A tensor contraction, as a matrix product whose M, N, K and batch are each made of several indices.

    Contraction.of(a="ikl", b="ljk", d="ij")     # d[i, j] = sum of a[i, k, l] * b[l, j, k]

has m="i", n="j" and k="lk": position p along K is l = p % L, k = p // L. A `Contraction` is what a kernel
is compiled for, and `Extents` is what it is told at run time.

A convolution gives its input two indices for one axis in memory, and a `Padding` over the two: the element
counts as zero unless 0 <= stride * h + dilation * r - pad < height.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from gemmsmith.errors import InvalidInput, Unsupported

AXES = ("m", "n", "k", "batch")
MAX_INDICES = 24  # Each takes kernel arguments for every tensor, and a division for every address.
MAX_COORDINATE = 2**31 - 1


@dataclass(frozen=True)
class Padding:
    """The operand is zero wherever a linear function of these indices leaves its `Bound`."""

    side: Literal["a", "b"]
    indices: str
    is_axis: bool = False  # These indices move the operand along one axis of its memory, and in no other way.


@dataclass(frozen=True)
class Bound:
    """0 <= start + sum of step * index < length, with a step for each index of a `Padding`."""

    steps: tuple[int, ...]
    start: int
    length: int


@dataclass(frozen=True, kw_only=True)
class Contraction:
    # Each tensor's indices, a letter each, in memory order: slowest first. C and the like follow D.
    a: str
    b: str
    d: str
    # The indices that make up each axis of the product, fastest first.
    m: str
    n: str
    k: str
    batch: str = ""
    padded: tuple[Padding, ...] = ()
    # Indices that a dense operand walks from last to first. To a kernel that is just a negative stride.
    mirrored_a: str = ""
    mirrored_b: str = ""
    # "d.h": in d, index h carries on where the one before it in its axis ends, so one stride serves both.
    joined: tuple[str, ...] = ()
    # Above 1: K's first index has exactly this many values, and B is contiguous along the second.
    interleave: int = 1

    def __post_init__(self) -> None:
        for name, letters in (("a", self.a), ("b", self.b), ("d", self.d), ("the axes", self.indices)):
            if len(set(letters)) < len(letters):
                raise InvalidInput(f"an index is repeated in {name}, {letters!r}; name each once")
        if len(self.indices) > MAX_INDICES:
            raise Unsupported(f"{len(self.indices)} indices are more than a kernel takes; use at most {MAX_INDICES}")
        if self.interleave not in (1, 2, 4, 8, 16) or (self.interleave > 1 and len(self.runs("b", "k")) < 2):
            raise InvalidInput(f"interleave={self.interleave} needs two indices in K, and a power of two up to 16")
        claims = [
            ("a", self.a, self.m + self.k + self.batch),
            ("b", self.b, self.n + self.k + self.batch),
            ("d", self.d, self.m + self.n + self.batch),
            ("mirrored_a", self.mirrored_a, self.a),
            ("mirrored_b", self.mirrored_b, self.b),
            *((f"a padding of {each.side}", each.indices, self.indices_of(each.side)) for each in self.padded),
        ]
        for name, letters, allowed in claims:
            for letter in sorted(set(letters) - set(allowed)):
                raise InvalidInput(f"{name} cannot have the index {letter!r}; use some of {allowed!r}")

    @staticmethod
    def of(
        *, a: str, b: str, d: str, padded: tuple[Padding, ...] = (), mirrored_a: str = "", mirrored_b: str = ""
    ) -> "Contraction":
        """Each axis takes its order from the first tensor that can then be read in vectors along it."""
        axis_of = dict.fromkeys(a + b, "k") | {i: "m" if i not in b else "batch" if i in a else "n" for i in d}
        in_single_steps = {"a": mirrored_a, "b": mirrored_b, "d": ""}
        for padding in padded:
            in_single_steps[padding.side] += padding.indices
        orders = {"a": a, "b": b, "d": d}

        def ordered(axis: str, names: str) -> str:
            def gains_nothing(name: str) -> tuple[bool, bool]:
                fastest = orders[name][-1:]
                return axis_of.get(fastest) != axis, fastest in in_single_steps[name]

            letters = "".join(orders[name][::-1] for name in sorted(names, key=gains_nothing))
            return "".join(letter for letter in dict.fromkeys(letters) if axis_of[letter] == axis)

        m, n, k, batch = map(ordered, AXES, ("ad", "bd", "ab", "d"))
        return Contraction(
            a=a, b=b, d=d, m=m, n=n, k=k, batch=batch, padded=padded, mirrored_a=mirrored_a, mirrored_b=mirrored_b
        )

    @property
    def indices(self) -> str:
        return self.m + self.n + self.k + self.batch

    def along(self, axis: str) -> str:
        letters: str = getattr(self, axis)
        return letters

    def indices_of(self, name: str) -> str:
        return {"a": self.a, "b": self.b}.get(name, self.d)

    def padded_indices(self, name: str) -> str:
        return "".join(padding.indices for padding in self.padded if padding.side == name)

    def runs(self, name: str, axis: str) -> list[str]:
        """The indices of an axis, fastest first, in the runs that this tensor walks with one stride each."""
        runs: list[str] = []
        for letter in self.along(axis):
            runs.append(runs.pop() + letter if runs and f"{name}.{letter}" in self.joined else letter)
        return runs

    def fastest_run(self, name: str, axis: str) -> str:
        """The run along which this tensor is contiguous, if it is along this axis."""
        runs = self.runs(name, axis)
        return runs[1] if (name, axis) == ("b", "k") and self.interleave > 1 else "".join(runs[:1])


@dataclass(frozen=True)
class Extents:
    sizes: tuple[tuple[str, int], ...]  # Of each index.
    bounds: tuple[Bound, ...] = ()  # For each padding.

    def size(self, letters: str) -> int:
        return math.prod(size for letter, size in self.sizes if letter in letters)

    def reach(self, steps: Mapping[str, int]) -> tuple[int, int]:
        """The least and the greatest sum of step * index."""
        ends = [max(self.size(letter) - 1, 0) * step for letter, step in steps.items()]
        return sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)

    def check(self, contraction: Contraction, sizes: Mapping[str, int]) -> None:
        """Refuse extents that are not those of this contraction, with these sizes of M, N, K and the batch."""
        if sorted(letter for letter, _ in self.sizes) != sorted(contraction.indices):
            raise InvalidInput(f"sizes are given for {dict(self.sizes)}; give one for each of {contraction.indices!r}")
        for axis in AXES:
            if self.size(letters := contraction.along(axis)) != sizes[axis]:
                raise InvalidInput(f"{axis}={sizes[axis]} must be {self.size(letters)}, the product of {letters!r}")
        if contraction.interleave not in (1, self.size(contraction.k[:1])):
            raise InvalidInput(f"{contraction.k[0]!r} must have interleave={contraction.interleave} values")
        if [len(bound.steps) for bound in self.bounds] != [len(padding.indices) for padding in contraction.padded]:
            raise InvalidInput("each padding needs a bound, with a step for each of its indices")
        for padding, bound in zip(contraction.padded, self.bounds, strict=True):
            ends = [bound.start + end for end in self.reach(dict(zip(padding.indices, bound.steps, strict=True)))]
            if abs(farthest := max(*ends, *bound.steps, bound.length, key=abs)) > MAX_COORDINATE:
                raise Unsupported(
                    f"a padded axis of {padding.side} reaches position {farthest}; stay within {MAX_COORDINATE}"
                )


def extents_or_flat(contraction: Contraction, extents: Extents | None, sizes: Mapping[str, int]) -> Extents:
    """A problem that states only M, N, K and the batch has each in its fastest index, and no zero in its padding."""
    if extents is None:
        leading = {contraction.along(axis)[:1]: sizes[axis] for axis in AXES}
        if contraction.interleave > 1:
            leading |= zip(contraction.k, (contraction.interleave, sizes["k"] // contraction.interleave), strict=False)
        bounds = (Bound((0,) * len(padding.indices), 0, 1) for padding in contraction.padded)
        extents = Extents(tuple((letter, leading.get(letter, 1)) for letter in contraction.indices), tuple(bounds))
    extents.check(contraction, sizes)
    return extents
