"""The kernel that reduces the tiles' partial results, and makes the outputs that follow from them."""

from collections.abc import Iterator

from gemmsmith import ir
from gemmsmith.arithmetic import ceil_div, round_up
from gemmsmith.ir import Fragment, Number, Operand, Pointer, Value, Var
from gemmsmith.kernels.access import numbers_in, packed
from gemmsmith.kernels.arguments import Product
from gemmsmith.kernels.auxiliary import whole_sums
from gemmsmith.kernels.description import AUXILIARY_THREADS, CACHE_LINE_BYTES, Call, KernelDescription, Launch
from gemmsmith.kernels.epilogue.partial_sums import LOADS_IN_FLIGHT
from gemmsmith.kernels.epilogue.reductions import Partials, folded, identity, other_axis
from gemmsmith.kernels.epilogue.tile import TileEpilogue, places_of
from gemmsmith.solution.requirements import required_scalars
from gemmsmith.solution.tiling import Tiling
from gemmsmith.targets import Layout

RESULTS = 32  # For each work-group. Its threads make teams of this many, which take the parts in turn.
TEAMS = AUXILIARY_THREADS // RESULTS


class Combine(KernelDescription):
    """It serves the reductions that keep one axis."""

    def __init__(self, g: Tiling, kept: str) -> None:
        program, dtype = g.kernel_type.epilogue.program, g.kernel_type.compute_type
        self.g, self.kept, self.program = g, kept, program.finals[kept]
        self.role = "bias_gradient" if "bias_gradient" in self.program.sinks else f"combine_{kept}"
        self.partials = [
            Partials.of(name, program.reductions[name], dtype, g.places, g.tile_of_places, g.target.lanes)
            for name in self.program.sums
        ]
        # Each row lies in one group, and the columns of a function run through them all.
        spans_groups = kept == "m" or any(each.reduction.spans_groups for each in self.partials)
        self.joins_groups = g.kernel_type.ragged_axis == "m" and spans_groups

    def write(self) -> None:
        kernel_type, kept, thread = self.g.kernel_type, self.kept, ir.thread_id()
        per_product = ir.ceil_div(ir.param(kept) // (2 if kept == "n" and self.program.pairs else 1), RESULTS)
        if self.joins_groups:
            product = Product.numbered(kernel_type, ir.param("batch") - 1, ir.constant(0))
        else:
            product = Product.numbered(kernel_type, ir.group_id() // per_product)
        first = ir.group_id() % per_product * RESULTS
        limit = ir.minimum(places_of(product, kept) - first, RESULTS)
        own = [
            self._team_result(each, product, first + thread % RESULTS, thread % RESULTS < limit)
            for each in self.partials
        ]
        results = tuple(
            part for each, result in zip(self.partials, own, strict=True) for part in _of_all_teams(each, result)
        )
        origin: dict[str, Operand] = {kept: thread, other_axis(kept): 0}
        TileEpilogue(
            product=product,
            program=self.program,
            compute_type=kernel_type.compute_type,
            corner={kept: first, other_axis(kept): 0},
            limit={kept: limit},
            tile={kept: RESULTS, other_axis(kept): 1},
            wide=True,
            known=required_scalars(self.g.solution),
        ).apply_with(Fragment(Layout(), kernel_type.compute_type, origin, lambda register: results), {})

    def _team_result(self, partials: Partials, product: Product, position: Value, is_inside: Value) -> Number:
        fold, dtype = partials.reduction.fold, partials.dtype
        team = ir.thread_id() // RESULTS
        total: list[Var] = [ir.variable(part, uniform=False) for part in identity(fold, dtype)]
        for source in self._sources(product):
            parts = partials.parts_before(places_of(source, other_axis(self.kept)))
            for start in ir.counted(parts, step=TEAMS * LOADS_IN_FLIGHT):
                terms = [tuple(map(ir.snapshot, total))]
                for part in (start + team + ahead * TEAMS for ahead in range(LOADS_IN_FLIGHT)):
                    pointer = Pointer(partials.address(source, part, position), mask=is_inside & (part < parts))
                    loaded = zip(
                        numbers_in(ir.load(pointer, dtype.bytes), 0, dtype), identity(fold, dtype), strict=True
                    )
                    terms.append(tuple(ir.select(part < parts, value, nothing) for value, nothing in loaded))
                for var, value in zip(total, folded(fold, terms), strict=True):
                    var.set(value)
        return tuple(map(ir.snapshot, total))

    def _sources(self, product: Product) -> Iterator[Product]:
        """Yield the products whose partial results go into those of this one."""
        if self.joins_groups and self.kept == "n":
            for group in ir.counted(ir.param("batch")):
                yield Product.numbered(self.g.kernel_type, group)
        else:
            yield product

    def reserve(self, call: Call) -> None:
        for each in () if self.g.sums_whole_matrix else self.partials:
            batches, lines, results = each.extents(call.problem)
            line_bytes = round_up(results * each.dtype.bytes, CACHE_LINE_BYTES)
            call.arguments[each.name] = call.reserve(batches * lines * line_bytes)
            call.arguments |= {f"{each.name}.line": line_bytes, f"{each.name}.batch": lines * line_bytes}

    def launches(self, call: Call) -> Iterator[Launch]:
        problem = call.problem
        products = min(problem.batch, 1) if self.joins_groups else problem.batch
        each = whole_sums.RESULTS if self.g.sums_whole_matrix else RESULTS
        yield Launch(
            self.role, products * ceil_div(problem.m if self.kept == "m" else problem.places, each), call.arguments
        )


def _of_all_teams(partials: Partials, own: Number) -> Number:
    """Every team's threads end with the whole result."""
    dtype, thread = partials.dtype, ir.thread_id()
    buffer = ir.shared(partials.name, AUXILIARY_THREADS * dtype.bytes)
    ir.store_shared(buffer, thread * dtype.bytes, packed([own], dtype), dtype.bytes)
    ir.barrier()
    places = ((thread % RESULTS + team * RESULTS) * dtype.bytes for team in range(TEAMS))
    terms = [numbers_in(ir.load_shared(buffer, place, dtype.bytes), 0, dtype) for place in places]
    return folded(partials.reduction.fold, terms)
