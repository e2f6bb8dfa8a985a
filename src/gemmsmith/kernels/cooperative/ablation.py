"""Leaving parts out of a kernel, to time the rest.

What only an omitted part would have read must not be removed as dead code. So one word of each such
value is folded into a sum, which is stored under a condition that never holds.
"""

from collections.abc import Iterable

from gemmsmith import ir
from gemmsmith.ir import I64, Pointer, Value
from gemmsmith.solution.tiling import Tiling


def never() -> Value:
    """False, though no compiler can know it."""
    return ir.param("tiles") < 0


class Ablation:
    def __init__(self, g: Tiling) -> None:
        self.disabled = g.solution.disable
        self.output = next(iter(g.kernel_type.outputs))  # D, unless an epilogue function returns no matrix.
        self.residue = ir.variable(0, uniform=False)

    def __contains__(self, name: str) -> bool:
        return name in self.disabled

    def keep(self, values: Iterable[Value]) -> None:
        for value in dict.fromkeys(values):
            self.residue.set(self.residue ^ ir.extract(value, 0))

    def finish(self) -> None:
        if self.disabled:
            with ir.when(never()):
                ir.store(Pointer(ir.window(ir.param(self.output, I64))), self.residue, 4)
