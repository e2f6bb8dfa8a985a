"""Where a finished tile belongs, for a main loop that stores it during the next one."""

from collections.abc import Mapping

from gemmsmith import ir
from gemmsmith.ir import Operand
from gemmsmith.kernels.arguments import Product
from gemmsmith.problem import ProblemType


class KeptPlace:
    """A product and a corner in it, in variables that outlast their work item."""

    def __init__(self, problem_type: ProblemType) -> None:
        self.problem_type = problem_type
        self.corner = {axis: ir.variable(0) for axis in "mn"}
        self.index, self.start, self.length = (ir.variable(0) for _ in range(3))

    def set(self, product: Product, corner: Mapping[str, Operand]) -> None:
        for axis, variable in self.corner.items():
            variable.set(corner[axis])
        self.index.set(product.index)
        self.start.set(product.start)
        self.length.set(0 if product.length is None else product.length)

    def get(self) -> tuple[Product, dict[str, Operand]]:
        product = Product(self.problem_type, ir.snapshot(self.index), ir.snapshot(self.start), ir.snapshot(self.length))
        return product, {axis: ir.snapshot(variable) for axis, variable in self.corner.items()}
