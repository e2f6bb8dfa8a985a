"""How finished sums reach the epilogue: as places, which are pairs of columns where the epilogue takes pairs.

Partners that lie close together are in one tile anyway. Others, such as halves, are *gathered*: the first half of a
tile's columns is loaded from one part of B, and the second half from their partners.
"""

import math
from functools import cached_property
from typing import TYPE_CHECKING

from gemmsmith.problem import DType, ProblemType
from gemmsmith.problem.epilogue.columns import gathers
from gemmsmith.solution.epilogue.layouts import Pairing, pairing
from gemmsmith.solution.parameters import Solution
from gemmsmith.targets import MAX_ACCESS_BYTES, Digit, Layout, Target
from gemmsmith.targets.layout import Digits, divide

FINISHING_THREADS = 256
DEFERRED_WORDS = 8  # What `store_in_loop` stores at a time.


class EpilogueGeometry:
    """The part of `Tiling` that follows from the epilogue."""

    problem_type: ProblemType
    solution: Solution
    target: Target

    if TYPE_CHECKING:

        @cached_property
        def kernel_type(self) -> ProblemType: ...
        @cached_property
        def accumulator(self) -> Layout: ...
        @property
        def result(self) -> Layout: ...
        @property
        def has_finishing_kernel(self) -> bool: ...
        @property
        def partial_type(self) -> DType: ...

    @property
    def gathers_pairs(self) -> bool:
        return gathers(self.problem_type.epilogue.pairs)

    @property
    def pair_step(self) -> int:
        """From a column of the tile to its partner, or 0."""
        return max(1, self.solution.tile_n // 2) if self.gathers_pairs else self.problem_type.epilogue.pairs

    def paired_vector(self, name: str) -> int:
        """Return the longest vector along N of a gathered tensor that crosses no edge, nor into other columns."""
        tensor = self.kernel_type.tensors[name]
        rows = max(self.problem_type.epilogue.pairs, 0)
        return math.gcd(tensor.whole_elements, self.pair_step, rows) if name == "b" else 1

    @cached_property
    def pairing(self) -> Pairing | None:
        """How the main kernel finds the pairs in its `result`, if there are any and it can."""
        return pairing(self.result, self.pair_step, self.target.lanes) if self.pair_step else None

    @property
    def tile_of_places(self) -> dict[str, int]:
        return {"m": self.solution.tile_m, "n": self.solution.tile_n // (2 if self.pair_step else 1)}

    @property
    def cluster_places(self) -> dict[str, int]:
        return {axis: extent * self.solution.of("cluster", axis) for axis, extent in self.tile_of_places.items()}

    @cached_property
    def finishing_layout(self) -> Layout:
        """The places of one work-group of the kernel that sums the slices of a split K."""
        slow, fast = self.problem_type.d.axes
        width = math.gcd(self.cluster_places[fast], MAX_ACCESS_BYTES // self.partial_type.bytes)
        across = math.gcd(self.cluster_places[fast] // width, FINISHING_THREADS)
        return Layout((Digit(fast, width),), (Digit(fast, across, width), Digit(slow, FINISHING_THREADS // across)))

    @property
    def defers_parts(self) -> bool:
        """Whether the epilogue itself waits for the next main loop. With bulk stores only its results do."""
        return self.solution.store_in_loop and self.solution.store != "bulk"

    @cached_property
    def deferred_part(self) -> tuple[Digits, Digits]:
        """The register digits of what `store_in_loop` stores at a time, and those that count such parts."""
        sizes = range(max(1, DEFERRED_WORDS * 4 // self.partial_type.bytes), 0, -1)
        return next(filter(None, (divide(self.accumulator.register, size) for size in sizes)))

    @cached_property
    def places(self) -> Layout:
        """What a thread applies the epilogue to at one time, in whichever kernel does that."""
        if self.has_finishing_kernel:
            return self.finishing_layout
        if self.defers_parts:
            return Layout(self.deferred_part[0], self.accumulator.thread)
        return self.pairing.places if self.pairing else self.result
