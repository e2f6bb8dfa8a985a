"""A contraction whose operands are first copied into the workspace, with K contiguous.

An operand with no window becomes a plain matrix. One with windows keeps them folded, so a channels-first image becomes
a channels-last one of the same size:

    n c (h+r-1) (w+s-1), k c r s        becomes        n (h+r-1) (w+s-1) c, k r s c

K is put in the order of the operand that stays. If neither does, zeros fill K's first index to a whole vector. Where
every tensor is then a matrix, what remains is an ordinary product, and any kernel for that serves.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from gemmsmith.arithmetic import round_up
from gemmsmith.errors import Unsupported
from gemmsmith.problem import Problem, ProblemType, Strides, Tensor
from gemmsmith.problem.contraction import Contraction, Extents
from gemmsmith.problem.indexed import IndexStrides
from gemmsmith.problem.problem import MAX_SIZE
from gemmsmith.problem.stored_axes import StoredAxis, stored_axes, stored_letters
from gemmsmith.problem.tensor import MAX_ALIGN, NEAR_BYTES
from gemmsmith.solution.operands.contraction_checks import type_refusals
from gemmsmith.solution.operands.matrices import is_matrix, with_packed
from gemmsmith.solution.operands.plan import AXIS_OF
from gemmsmith.solution.refusals import Refusal, Refusals

ROW_BYTES = 128  # A long row of a matrix starts on a cache line.


class Copy(NamedTuple):
    """How one operand lies in the workspace."""

    axes: list[tuple[StoredAxis, int]]  # Each with its stride in bytes. The first is K's first index.
    size: int  # In bytes.

    def index_strides(self, contraction: Contraction) -> IndexStrides:
        steps = {letter: step * stride for axis, stride in self.axes for letter, step in axis.steps.items()}
        return IndexStrides.of(contraction, steps, sum(axis.origin * stride for axis, stride in self.axes))


@dataclass(frozen=True)
class Reordering:
    asked_type: ProblemType
    sides: str  # The operands that are copied.

    @property
    def asked(self) -> Contraction:
        assert self.asked_type.contraction
        return self.asked_type.contraction

    @cached_property
    def depth_order(self) -> str:
        """K's indices afterwards, fastest first."""
        asked = self.asked
        leader = "b" if self.sides == "a" else "a"
        by_speed = asked.indices_of(leader)[::-1] + asked.k
        if self.sides == "ab":
            padded = asked.padded_indices("a") + asked.padded_indices("b")
            return "".join(sorted(asked.k, key=lambda each: (each in padded, each != asked.k[0], by_speed.index(each))))
        first = asked.fastest_run(leader, "k")
        return "".join(sorted(asked.runs(leader, "k"), key=lambda run: (run != first, by_speed.index(run[0]))))

    @property
    def lead(self) -> str:
        """The index along which the copies are contiguous."""
        return self.depth_order[:1]

    def _copy_order(self, side: str) -> list[str]:
        """Return the indices of each of a copy's axes, fastest first."""
        if not self.asked.padded_indices(side):
            return [*self.depth_order, *self.asked.along(AXIS_OF[side]), *self.asked.batch]
        return sorted(stored_letters(self.asked, side), key=lambda letters: letters != self.lead)

    @cached_property
    def contraction(self) -> Contraction:
        """What is left to do, whether or not that is a matrix product."""
        joined = tuple(entry for entry in self.asked.joined if entry.partition(".")[0] not in tuple(self.sides))
        a, b = (
            "".join(self._copy_order(side))[::-1] if side in self.sides else self.asked.indices_of(side)
            for side in "ab"
        )
        mirrored_a, mirrored_b = (
            "" if side in self.sides else getattr(self.asked, f"mirrored_{side}") for side in "ab"
        )
        left = replace(self.asked, a=a, b=b, k=self.depth_order, joined=joined, interleave=1)
        left = replace(left, mirrored_a=mirrored_a, mirrored_b=mirrored_b)
        for side in self.sides:
            left = left if left.padded_indices(side) else with_packed(left, side)
        return left

    @cached_property
    def type(self) -> ProblemType:
        """The product that the main kernel makes."""
        copies = {
            # A window may be walked in either direction.
            side: Tensor(tensor.dtype, AXIS_OF[side] + "k", backwards=bool(self.asked.padded_indices(side)))
            for side, tensor in self.asked_type.tensors.items()
            if side in tuple(self.sides)
        }
        left = replace(self.asked_type, contraction=self.contraction).with_tensors(copies)
        has_one_batch_stride = all(len(self.contraction.runs(name, "batch")) <= 1 for name in left.tensors)
        if left.epilogue.pairs or not has_one_batch_stride or not all(is_matrix(left, name) for name in left.tensors):
            return left
        # Only a contraction's loads take a negative stride in 32 bits.
        a, b = (replace(tensor, far=tensor.far or tensor.backwards) for tensor in (left.a, left.b))
        return replace(left, contraction=None, a=a, b=b)

    @property
    def vector_length(self) -> int:
        """What must divide the size of the leading index."""
        return max(MAX_ALIGN // self.asked_type.tensors[side].dtype.bytes for side in self.sides)

    def extents(self, asked: Extents) -> Extents:
        size = asked.size(self.lead)
        whole = round_up(size, self.vector_length)
        if whole != size and self.sides != "ab":
            raise Unsupported(
                f"reorder={self.sides} needs K's first index to have a multiple of {self.vector_length} values, "
                f"not {size}; use reorder=ab"
            )
        return replace(asked, sizes=tuple((each, whole if each == self.lead else n) for each, n in asked.sizes))

    def copy(self, extents: Extents, side: str) -> Copy:
        """Lay one operand out. The extents are those that `extents` gave."""
        by_letters = {"".join(axis.steps): axis for axis in stored_axes(self.asked, extents, side)}
        is_a_matrix = not self.asked.padded_indices(side)
        axes, stride = [], self.asked_type.tensors[side].dtype.bytes
        for letters in self._copy_order(side):
            axes.append((by_letters[letters], stride))
            stride *= max(by_letters[letters].size, 1)
            if is_a_matrix and letters == self.depth_order[-1] and stride > ROW_BYTES:
                stride = round_up(stride, ROW_BYTES)
        return Copy(axes, stride)

    def copy_bytes(self, asked: Problem, side: str) -> int:
        return self.copy(self.extents(asked.index_extents), side).size

    def problem(self, asked: Problem) -> Problem:
        """Return the product that is left, or raise `Unsupported` if the copies do not suit these sizes."""
        if not asked.type.contraction:  # It is that product already.
            return asked
        return _problem_left(self, asked)

    def strides(self, asked: Problem, strides: Mapping[str, IndexStrides]) -> dict[str, Strides]:
        """Return those of the product that is left. A copy's count from the start of its room in the workspace."""
        extents, found = self.extents(asked.index_extents), dict[str, Strides]()
        for name, own in strides.items():
            if name in tuple(self.sides):
                found[name] = self.copy(extents, name).index_strides(self.contraction)
            else:
                found[name] = IndexStrides.of(self.contraction, dict(own.by_index), own.start)
        return found


@lru_cache(maxsize=256)
def reordering(problem_type: ProblemType, sides: str) -> Reordering:
    return Reordering(problem_type, sides)


@lru_cache(maxsize=256)
def _problem_left(plan: Reordering, asked: Problem) -> Problem:
    extents = plan.extents(asked.index_extents)
    depth = extents.size(plan.depth_order)
    if depth > MAX_SIZE or any(plan.copy_bytes(asked, side) >= NEAR_BYTES for side in plan.sides):
        raise Unsupported(f"reorder={plan.sides} would make a copy of {NEAR_BYTES} bytes or more; drop it")
    return Problem(plan.type, asked.m, asked.n, depth, asked.batch, extents if plan.type.contraction else None)


def reordering_refusals(problem_type: ProblemType, sides: str) -> Refusals:
    if not sides:
        return
    if not (contraction := problem_type.contraction) or not contraction.k:
        yield Refusal(
            f"reorder={sides} is for a contraction that sums over an index; use pack_a or pack_b", ["reorder"]
        )
        return
    yield from type_refusals(problem_type)
    for side in sides:
        if (tensor := problem_type.tensors[side]).align < tensor.dtype.bytes:
            yield Refusal(f"reorder={sides} needs {side.upper()} aligned to its elements; drop it", ["reorder"])
        paddings = [padding for padding in contraction.padded if padding.side == side]
        letters = contraction.padded_indices(side)
        if not all(padding.is_axis and padding.indices for padding in paddings) or len(set(letters)) < len(letters):
            yield Refusal(f"a window of {side.upper()} is no axis of its own, so it cannot be reordered", ["reorder"])
        if reordering(problem_type, sides).lead in letters:
            yield Refusal(
                f"reorder={sides} needs K to start with an index that is in no window of {side.upper()}; "
                f"{'drop it' if sides == 'ab' else 'use reorder=ab'}",
                ["reorder"],
            )
