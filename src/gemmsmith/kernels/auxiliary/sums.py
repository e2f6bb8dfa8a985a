"""The kernel that sums A or B along K."""

import functools
import math
from collections.abc import Iterator

from gemmsmith import ir
from gemmsmith.arithmetic import ceil_div
from gemmsmith.ir import Bytes, Operand
from gemmsmith.kernels.access import Place, TileAccess, numbers_in, packed
from gemmsmith.kernels.arguments import Product
from gemmsmith.kernels.description import AUXILIARY_THREADS, Call, KernelDescription, Launch
from gemmsmith.kernels.epilogue.partial_sums import added
from gemmsmith.kernels.operands.conversion import converted
from gemmsmith.solution.tiling import Tiling
from gemmsmith.targets import Digit, Layout

KEPT_PER_GROUP = 16
LOADS_IN_FLIGHT = 16  # A tall operand has few work-groups, so each must keep much of the memory's latency covered.


def sum_along_k(g: Tiling, name: str) -> None:
    """Each work-group takes a few of the results."""
    problem_type, summed = g.problem_type, "k"
    source, kept = problem_type.epilogue.program.operand_sums[name].side, problem_type.tensors[name].axes
    dtype, thread = problem_type.compute_type, ir.thread_id()
    per_product = ir.ceil_div(ir.param(kept), KEPT_PER_GROUP)
    product = Product.numbered(problem_type, ir.group_id() // per_product, depth="stored_k")
    view = product.view(source)
    tensor = view.tensor
    width = math.gcd(tensor.aligned_elements, tensor.whole_elements, KEPT_PER_GROUP)
    across, along = (width, 1) if tensor.fastest == kept else (1, width)  # One vector, as results by terms.
    teams = AUXILIARY_THREADS * across // KEPT_PER_GROUP
    digits = (Digit(kept, KEPT_PER_GROUP // across, across), Digit(summed, teams, along))
    layout = Layout(
        (Digit(tensor.fastest, width), Digit(summed, LOADS_IN_FLIGHT, teams * along)),
        digits if tensor.fastest == kept else digits[::-1],
    )
    origin = {axis: layout.origin(axis, thread) for axis in (kept, summed)}
    first, type = ir.group_id() % per_product * KEPT_PER_GROUP, ir.register_type(dtype)
    totals = ir.Accumulator(Layout((Digit(kept, across),)), dtype, 1, special_registers=False)
    for start in ir.counted(product.size(summed), step=layout.extent(summed)):
        corner: dict[str, Operand] = {kept: first, summed: start}
        place = Place(corner, origin, {axis: product.size(axis) - corner[axis] for axis in corner})
        access = TileAccess(view, layout, place, width, wide=True)
        for value in [access.load(vector) for vector in range(LOADS_IN_FLIGHT)]:
            vector = [Bytes(value, index * tensor.dtype.bytes) for index in range(width)]
            held = g.multiplied_type(source)
            for index, term in enumerate(converted(vector, problem_type, source, held)):
                parts = numbers_in(term.value, term.offset // held.bytes, held)
                totals.set(index % across, added(totals.get(index % across), tuple(ir.convert(x, type) for x in parts)))
    row_bytes = KEPT_PER_GROUP * dtype.bytes
    buffer = ir.shared("sums", teams * row_bytes)
    mine = origin[summed] // along * row_bytes + origin[kept] * dtype.bytes
    for index in range(across):
        ir.store_shared(buffer, mine + index * dtype.bytes, packed([totals.get(index)], dtype), dtype.bytes)
    ir.barrier()
    column = thread % KEPT_PER_GROUP * dtype.bytes
    terms = (ir.load_shared(buffer, column + team * row_bytes, dtype.bytes) for team in range(teams))
    number = functools.reduce(added, (numbers_in(term, 0, dtype) for term in terms))
    if len(number) == 2 and {"a": problem_type.conjugate_a, "b": problem_type.conjugate_b}.get(source):
        number = (number[0], -number[1])
    result = product.view(name)
    place = Place({kept: first}, {kept: thread}, {kept: ir.minimum(product.size(kept) - first, KEPT_PER_GROUP)})
    TileAccess(result, Layout(), place, 1, wide=True).store(0, packed([number], result.tensor.dtype))


class Sum(KernelDescription):
    """It writes the output that its role names."""

    def __init__(self, g: Tiling, name: str) -> None:
        self.g, self.role = g, name

    def write(self) -> None:
        sum_along_k(self.g, self.role)

    def launches(self, call: Call) -> Iterator[Launch]:
        kept = call.problem.sizes[self.g.problem_type.tensors[self.role].axes]
        yield Launch(self.role, call.problem.batch * ceil_div(kept, KEPT_PER_GROUP), call.arguments)
