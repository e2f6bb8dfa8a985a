"""The index lists of a Tensile problem type, and the `Contraction` that they describe.

Tensile numbers the indices, lists each tensor's fastest first, and gives C and D the lowest numbers in order.
With two of those, A = [2, 0, 3] and B = [2, 1, 3] are `Contraction.of(a="lik", b="ljk", d="ji")`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from gemmsmith.formats.tensile.document import Map, shown
from gemmsmith.problem.contraction import Contraction, Padding

MAX_INDICES = 18
LETTERS = "ijklmnopqrstuvwxyza"  # Tensile's, and one for a pack.


class ZeroPad(NamedTuple):
    free: int
    summed: int
    start: int = -1  # In elements, or -1 where each size gives its own.
    end: int = -1


@dataclass(frozen=True)
class Indices:
    a: tuple[int, ...]
    b: tuple[int, ...]
    outputs: int
    mirrored_a: tuple[int, ...] = ()
    mirrored_b: tuple[int, ...] = ()
    pads: tuple[ZeroPad, ...] = ()  # Of A.
    pack: int = 1  # Values of K in each element of A and B.

    @property
    def count(self) -> int:
        return max(*self.a, *self.b, self.outputs - 1) + 1

    def of(self, name: str) -> tuple[int, ...]:
        """Every tensor but A and B is laid out like D."""
        return {"a": self.a, "b": self.b}.get(name, tuple(range(self.outputs)))

    def along(self, axis: str) -> list[int]:
        if axis == "k":
            return list(range(self.outputs, self.count))
        wanted = {"m": (True, False), "n": (False, True), "batch": (True, True)}[axis]
        return [index for index in range(self.outputs) if (index in self.a, index in self.b) == wanted]

    @property
    def is_product(self) -> bool:
        """Whether this is one matrix product, batched or not."""
        k, batch = (3, (2,)) if self.outputs == 3 else (2, ())
        plain = all(own in ((free, k, *batch), (k, free, *batch)) for free, own in enumerate((self.a, self.b)))
        return plain and self.outputs in (2, 3) and not (self.mirrored_a or self.mirrored_b or self.pads)

    @property
    def is_crossed(self) -> bool:
        """Whether Tensile's dimension 0, which has the lowest free index, is B's."""
        m, n = self.along("m"), self.along("n")
        return bool(m and n and n[0] < m[0])

    def folded(self, side: str) -> "Indices":
        """Make the batch more free indices of one operand, so that the other is the same for every batch."""
        batch = self.along("batch")
        kept = tuple(index for index in (self.b if side == "a" else self.a) if index not in batch)
        return replace(self, b=kept) if side == "a" else replace(self, a=kept)

    def unpacked(self) -> "Indices":
        """Return the indices with one more summed index, the fastest of both operands, for the values of a pack."""
        return replace(self, a=(self.count, *self.a), b=(self.count, *self.b), pack=1) if self.pack > 1 else self

    def contraction(self) -> Contraction:
        a, b, d = (letters(self.of(name))[::-1] for name in "abd")
        padded = tuple(Padding("a", letters((pad.free, pad.summed))) for pad in self.pads)
        return Contraction.of(
            a=a, b=b, d=d, padded=padded, mirrored_a=letters(self.mirrored_a), mirrored_b=letters(self.mirrored_b)
        )


def letters(indices: tuple[int, ...]) -> str:
    return "".join(LETTERS[index] for index in indices)


def read_indices(entry: Map, *, is_gemm: bool) -> Indices:
    found = _of_a_gemm(entry) if is_gemm else _as_listed(entry)
    mirrored_a, mirrored_b = (_mirrored(entry, f"MirrorDims{side}", found) for side in "AB")
    return replace(found, mirrored_a=mirrored_a, mirrored_b=mirrored_b, pads=tuple(_pads(entry, found)))


def _of_a_gemm(entry: Map) -> Indices:
    k, batch = (3, (2,)) if entry.flag("Batched") else (2, ())
    a, b = (k, 0) if entry.flag("TransposeA") else (0, k), (1, k) if entry.flag("TransposeB", True) else (k, 1)
    return Indices((*a, *batch), (*b, *batch), 2 + len(batch))


def _as_listed(entry: Map) -> Indices:
    lists, outputs = [], entry.integer("NumIndicesC", 2)
    for key, default in (("IndexAssignmentsA", [0, 2]), ("IndexAssignmentsB", [1, 2])):
        items = entry.listed(key) or default
        if not all(type(i) is int and 0 <= i < MAX_INDICES for i in items) or len(set(items)) < len(items):
            raise entry.error(f"{key} must list distinct index numbers below {MAX_INDICES}", key)
        lists.append(tuple(items))
    first, second = map(set, lists)
    used = first | second
    if used != set(range(len(used))) or not 0 < outputs < len(used) or any(i >= outputs for i in first ^ second):
        raise entry.error(
            "each index below NumIndicesC must be in A or B, and each one above it, which is summed, in both",
            "IndexAssignmentsA",
        )
    return Indices(lists[0], lists[1], outputs)


def _mirrored(entry: Map, key: str, indices: Indices) -> tuple[int, ...]:
    items, summed = entry.listed(key), indices.along("k")
    if not all(type(item) is int and item in summed for item in items):
        raise entry.error(f"{key} is {shown(items)}; it takes summation indices, which are {summed}", key)
    return tuple(sorted(set(items)))


def _pads(entry: Map, indices: Indices) -> Iterator[ZeroPad]:
    free, summed = indices.along("m"), indices.along("k")
    for pad in entry.listed("ZeroPadA"):
        is_numbers = isinstance(pad, list) and list(map(type, pad)) == [int] * 4
        if not (is_numbers and pad[0] in free and pad[1] in summed and -1 <= min(pad[2:]) <= max(pad[2:]) < 2**30):
            raise entry.error(
                f"ZeroPadA takes [free index of A, summation index, start, end] with each index once, not {shown(pad)}",
                "ZeroPadA",
            )
        free.remove(pad[0])
        summed.remove(pad[1])
        yield ZeroPad(*pad)
