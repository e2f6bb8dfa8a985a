"""One size of a problem type, with the strides that its file gives."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.formats.tensile.indices import LETTERS, Indices
from gemmsmith.problem import Problem, ProblemType
from gemmsmith.problem.contracted import contraction_problem
from gemmsmith.problem.contraction import AXES, Bound
from gemmsmith.problem.indexed import IndexStrides
from gemmsmith.problem.problem import MAX_SIZE


@dataclass(frozen=True, slots=True)
class Size:
    m: int
    n: int
    k: int
    batch: int = 1
    strides: tuple[tuple[str, int], ...] = ()  # In elements, by "a.1": position 1 of A, fastest first.

    @staticmethod
    def of(problem: Problem) -> "Size":
        return Size(problem.m, problem.n, problem.k, problem.batch)

    def problem(self, problem_type: ProblemType) -> Problem:
        return Problem(problem_type, self.m, self.n, self.k, self.batch)

    def element_strides(self, problem_type: ProblemType, name: str) -> tuple[int, ...]:
        """Return a matrix's fastest, leading and batch strides.

        As in Tensile, a leading one that is too small is raised.
        """
        given = dict(self.strides)
        slow, fast = (getattr(self, axis) for axis in problem_type.tensors[name].axes)
        step = given.get(f"{name}.0", 1)
        leading = max(given.get(f"{name}.1", 0), step * fast, 1)
        return step, leading, given.get(f"{name}.2", leading * slow)


@dataclass(frozen=True, slots=True, kw_only=True)
class IndexedSize(Size):
    """Of a contraction. M, N, K and the batch are products of the extents."""

    indices: Indices
    extents: tuple[int, ...]  # By index number.
    pads: tuple[tuple[int, int], ...] = ()  # The start and end of each of `indices.pads`.

    @staticmethod
    def made(
        indices: Indices, extents: Sequence[int], strides: Mapping[str, int], pads: Sequence[tuple[int, int]] = ()
    ) -> "IndexedSize":
        m, n, k, batch = (math.prod(extents[index] for index in indices.along(axis)) for axis in AXES)
        if max(m * batch, n * batch, k, *extents) > MAX_SIZE:
            raise InvalidInput(f"the sizes {list(extents)} make an M, N or K above {MAX_SIZE}; use smaller ones")
        pads = pads or [(max(pad.start, 0), max(pad.end, 0)) for pad in indices.pads]
        return IndexedSize(
            m, n, k, batch, tuple(strides.items()), indices=indices, extents=tuple(extents), pads=tuple(pads)
        )

    def problem(self, problem_type: ProblemType) -> Problem:
        return contraction_problem(problem_type, dict(zip(LETTERS, self.extents, strict=False)), self._bounds())

    def element_strides(self, problem_type: ProblemType, name: str) -> tuple[int, ...]:
        """Fastest first, and one more: the size of the tensor."""
        return self._strides(name)

    def _strides(self, name: str) -> tuple[int, ...]:
        given, strides, dense = dict(self.strides), [], 1
        for position, index in enumerate(self.indices.of(name)):
            strides.append(given.get(f"{name}.{position}", dense))
            dense = max(dense, strides[-1] * self.extents[index])
        return (*strides, dense)

    def _walk(self, name: str, index: int) -> tuple[int, int]:
        """Return the offset at which an index starts, and its step. A mirrored one goes from last to first."""
        stride = self._strides(name)[self.indices.of(name).index(index)]
        if index in {"a": self.indices.mirrored_a, "b": self.indices.mirrored_b}.get(name, ()):
            return max(self.extents[index] - 1, 0) * stride, -stride
        return 0, stride

    def _bounds(self) -> list[Bound]:
        """Return the bounds in the largest unit that keeps them whole, as a bound's numbers have 32 bits."""
        bounds = []
        for pad, (start, end) in zip(self.indices.pads, self.pads, strict=True):
            (_, free), (first, summed) = self._walk("a", pad.free), self._walk("a", pad.summed)
            length = self.extents[pad.free] * free + (self.extents[pad.summed] - 1) * abs(summed) - start - end
            unit = math.gcd(free, summed, start, length) or 1
            bounds.append(Bound((free // unit, summed // unit), (first - start) // unit, max(length, 0) // unit))
        return bounds

    def index_strides(self, problem_type: ProblemType, name: str) -> IndexStrides:
        """Return the strides of A, B, C or D."""
        assert problem_type.contraction
        walks = {LETTERS[index]: self._walk(name, index) for index in self.indices.of(name)}
        if any(step for letter, (_, step) in walks.items() if letter not in problem_type.contraction.indices_of(name)):
            key = f"SetConstStride{name.upper()}"
            raise Unsupported(f"PackBatchDims needs every batch stride of {name.upper()} to be 0; use {key}")
        start = sum(first for first, _ in walks.values()) - sum(pad for pad, _ in self.pads) * (name == "a")
        size = problem_type.tensors[name].dtype.bytes
        return IndexStrides.of(
            problem_type.contraction, {i: step * size for i, (_, step) in walks.items()}, start * size
        )


def for_type(size: Size, indices: Indices, problem_type: ProblemType) -> Size:
    """A matrix product is a contraction too, if its elements are packs or a solution folds its batch into a tile."""
    if problem_type.contraction and indices.is_product and not isinstance(size, IndexedSize):
        extents = (size.m, size.n, size.batch, size.k) if indices.count == 4 else (size.m, size.n, size.k)
        size = IndexedSize.made(indices, extents, dict(size.strides))
    if problem_type.contraction and isinstance(size, IndexedSize):
        # With PackBatchDims, Tensile requires the other operand to be the same for every batch.
        shared = {
            f"{name}.{position}": 0
            for name in "ab"
            for position, index in enumerate(indices.of(name))
            if LETTERS[index] not in problem_type.contraction.indices_of(name)
        }
        size = replace(size, strides=tuple((shared | dict(size.strides)).items()))
    if not isinstance(size, IndexedSize) or (pack := indices.pack) == 1:
        return size
    strides = dict[str, int]()
    for key, stride in size.strides:
        name, _, position = key.partition(".")
        strides |= {f"{name}.{int(position) + 1}": stride * pack} if name in ("a", "b") else {key: stride}
    pads = [(start * pack, end * pack) for start, end in size.pads]
    return IndexedSize.made(indices.unpacked(), (*size.extents, pack), strides, pads)
