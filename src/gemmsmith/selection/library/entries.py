"""A tuned library: the best known solution for each device and problem.

    library = Library([Entry(target="gfx942", problem=problem, solution=solution, basis="modelled")])

`file` stores one, and `lookup` chooses from one.
"""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from gemmsmith.problem import Problem, ProblemType, Tensor
from gemmsmith.solution import Solution

Basis = Literal["modelled", "imported", "measured"]
_TRUST: dict[Basis, int] = {"modelled": 0, "imported": 1, "measured": 2}


@dataclass(frozen=True, kw_only=True)
class Entry:
    target: str
    device: str = ""  # The chip that it was measured on. Empty for any chip of the target.
    problem: Problem
    solution: Solution
    basis: Basis
    microseconds: float | None = None
    default_microseconds: float | None = None  # Of the cost model's choice, found in the same way.
    vendor_microseconds: float | None = None

    def outranks(self, other: "Entry") -> bool:
        """Say whether it leaves no use for `other`, an entry for the same target and problem."""
        return other.device in ("", self.device) and _TRUST[self.basis] > _TRUST[other.basis]


def family(problem_type: ProblemType) -> ProblemType:
    """Return the type without what sizes and addresses decide, so that neighbouring sizes have the same family."""
    return problem_type.with_tensors(
        {name: Tensor(tensor.dtype, tensor.axes) for name, tensor in problem_type.tensors.items()}
    )


def _core(problem_type: ProblemType) -> Hashable:
    """Return what the main loop depends on."""
    tensors = tuple((tensor.dtype, tensor.axes) for tensor in (problem_type.a, problem_type.b, problem_type.d))
    batching = "strided" if problem_type.batching == "single" else problem_type.batching
    scales = tuple(
        s and (s.tensor.dtype, s.depth, s.rows, s.interleave) for s in (problem_type.scales_a, problem_type.scales_b)
    )
    operands = (
        problem_type.factor_types,
        problem_type.pieces,
        problem_type.conjugate_a,
        problem_type.conjugate_b,
        scales,
        problem_type.sparse,
        tuple(bool(problem_type.shuffle(name)) for name in ("a", "b", "a_scales", "b_scales")),
    )
    return tensors, operands, problem_type.acc_type, batching, problem_type.contraction


_Sizes = dict[tuple[int, int, int, int], list[Entry]]


class Library:
    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._types: dict[tuple[str, Hashable], dict[ProblemType, _Sizes]] = {}
        self._latest: tuple[str, ProblemType, _Sizes] | None = None  # Types are slow to hash, and come in runs.
        for entry in entries:
            self.add(entry)

    def __iter__(self) -> Iterator[Entry]:
        groups = (sizes for types in self._types.values() for sizes in types.values())
        return (entry for sizes in groups for entries in sizes.values() for entry in entries)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def add(self, entry: Entry) -> None:
        """A measured entry replaces an imported one, and that a modelled one. Between equals the later stays."""
        problem, problem_type = entry.problem, entry.problem.type
        if not self._latest or self._latest[0] != entry.target or self._latest[1] is not problem_type:
            sizes = self._types.setdefault((entry.target, _core(problem_type)), {}).setdefault(problem_type, {})
            self._latest = entry.target, problem_type, sizes
        rivals = self._latest[2].setdefault((problem.m, problem.n, problem.k, problem.batch), [])
        if rivals:
            if any(rival.outranks(entry) for rival in rivals):
                return
            rivals[:] = [rival for rival in rivals if rival.device != entry.device and not entry.outranks(rival)]
        rivals.append(entry)

    def related(self, target: str, problem_type: ProblemType) -> list[Entry]:
        """Return the entries of any size and alignment for this kind of product.

        Imported ones count whatever their epilogue: Tensile tunes one kernel with every step, and a call
        turns off those that it does not want.
        """
        found, wanted = [], family(problem_type)
        for own, sizes in self._types.get((target, _core(problem_type)), {}).items():
            is_same = family(own) == wanted
            found += [entry for entries in sizes.values() for entry in entries if is_same or entry.basis == "imported"]
        return found

    def entries_for(self, target: str, problem: Problem) -> list[Entry]:
        """Return one entry for each device."""
        sizes = self._types.get((target, _core(problem.type)), {}).get(problem.type, {})
        return list(sizes.get((problem.m, problem.n, problem.k, problem.batch), ()))

    def for_target(self, target: str) -> "Library":
        return Library(entry for entry in self if entry.target == target)
