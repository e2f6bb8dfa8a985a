"""What follows the main loop: sum the teams, meet the other parts of K, then apply the epilogue and store."""

from dataclasses import replace

from gemmsmith import ir
from gemmsmith.ir import I64, Accumulator, Fragment, Number, Operand, SharedBuffer, Value
from gemmsmith.kernels.arguments import Product, View
from gemmsmith.kernels.epilogue.pairs import paired
from gemmsmith.kernels.epilogue.partial_sums import exchange_in_group, meet_other_parts
from gemmsmith.kernels.epilogue.remap import remap_bytes, remapped
from gemmsmith.kernels.epilogue.tile import BATCH_WORDS, TileEpilogue, cache_policies, places_of
from gemmsmith.kernels.scheduler.work import WorkItem, cluster_position
from gemmsmith.problem import Epilogue, Tensor
from gemmsmith.solution import Geometry
from gemmsmith.solution.requirements import required_scalars
from gemmsmith.solution.schedule import slot_bytes
from gemmsmith.solution.tiling import Tiling
from gemmsmith.targets import MAX_ACCESS_BYTES, Layout


def slot_view(g: Tiling, slot: Value) -> View:
    """Return a cluster's tile of partial sums in the workspace, in D's order."""
    solution, fast = g.solution, g.kernel_type.d.fastest
    row_bytes = solution.tile(fast) * solution.of("cluster", fast) * g.partial_type.bytes
    align = min(MAX_ACCESS_BYTES, row_bytes & -row_bytes)
    address = ir.param("partials", I64) + ir.widen(slot) * (slot_bytes(g) * solution.cluster)
    return View(
        Tensor(g.partial_type, g.kernel_type.d.axes, align, align), address, lambda _: ir.constant(row_bytes, I64)
    )


def whole_vectors(limit: dict[str, Operand], tensor: Tensor) -> dict[str, Operand]:
    """A slot has room for the whole tile, so a vector that only starts inside the edge may pass."""
    width = tensor.whole_elements
    return {**limit, tensor.fastest: (ir.as_value(limit[tensor.fastest]) + (width - 1)) & -width}


class _InShareOrder(Accumulator):
    """The same registers, numbered so that each team's share is one run of them."""

    def __init__(self, g: Tiling, acc: Accumulator) -> None:
        vars(self).update(vars(acc))
        self.acc = acc
        own = acc.layout
        wanted = Layout((*g.share[0].register, *g.share[1])) if g.share else acc.layout
        register_at = {point: index for index, point in enumerate(zip(*map(own.offsets, "mn"), strict=True))}
        self.order = [register_at[point] for point in zip(*map(wanted.offsets, "mn"), strict=True)]

    def get(self, index: int) -> Number:
        return self.acc.get(self.order[index])


class Output:
    """`scratch` is shared memory that is free once the main loop is done."""

    def __init__(self, g: Geometry, thread: Value, scratch: SharedBuffer | None = None, scratch_limit: int = 0) -> None:
        self.g, self.thread, self.scratch, self.scratch_limit = g, thread, scratch, scratch_limit

    def finish(self, acc: Accumulator, item: WorkItem) -> None:
        g = self.g
        fragment, stores = acc.fragment(self.thread), ir.as_value(True)
        if g.teams > 1:
            ir.section("sum the teams")
            acc, fragment = self._sum_teams(_InShareOrder(g, acc))
        if g.solution.store == "remap" and self.scratch:
            ir.barrier()
            self.patches = ir.shared(
                "staging", g.threads // g.target.lanes * remap_bytes(g.target.lanes), reuse=self.scratch
            )
        if g.solution.meets_in_kernel:
            stores = meet_other_parts(g, acc, item, self.thread)
        ir.section("epilogue")
        with ir.when(stores):
            epilogue = self._epilogue(item)
            if g.pairing and not g.has_finishing_kernel:
                fragment = paired(fragment, g.pairing)
            if not g.share:  # Every team holds the whole sum; only the first finds room to store it.
                first_team = self.thread < g.team_threads
                origin = {**fragment.origin, "m": ir.select(first_team, fragment.origin["m"], g.solution.tile_m)}
                limit = {**epilogue.limit, "m": ir.minimum(epilogue.limit["m"], g.solution.tile_m)}
                replace(epilogue, limit=limit).apply_with(replace(fragment, origin=origin), {})
            else:
                self._store(epilogue, fragment, item)
        with ir.otherwise():
            self._skip_store()

    def _skip_store(self) -> None:
        """Run in place of `_store` where another part of K will finish the tile."""

    def _sum_teams(self, acc: Accumulator) -> tuple[Accumulator, Fragment]:
        return exchange_in_group(self.g, acc, self.scratch, self.scratch_limit)

    def _store(self, epilogue: TileEpilogue, fragment: Fragment, item: WorkItem) -> None:
        if self.g.solution.store == "remap":
            self._store_remapped(epilogue, fragment)
        else:
            # Sums in accumulator registers must be moved out anyway, so a loop over them adds no move.
            loops = self.g.uses_accumulator_registers and self.g.teams == 1
            epilogue.apply(fragment, epilogue.tile, loops_on_edge=loops)

    def _tile_epilogue(self, product: Product, corner: dict[str, Operand]) -> TileEpilogue:
        g, solution, epilogue = self.g, self.g.solution, self.g.kernel_type.epilogue
        known = required_scalars(solution)
        if g.adds_into_d:  # The first kernel has written the terms that do not depend on the sum.
            epilogue = replace(epilogue, c=None, scale_c=None, bias=None)
        elif solution.atomic_add_c or known.get("beta") == 0:
            epilogue = replace(epilogue, c=None, scale_c=None)
        edges = [axis for axis in "mn" if g.has_edge(axis) or g.has_finishing_kernel or not g.share]
        corner = {**corner, "n": corner["n"] // (2 if epilogue.pairs else 1)}
        return TileEpilogue(
            product=product,
            program=epilogue.program,
            compute_type=g.kernel_type.compute_type,
            corner=corner,
            limit={axis: places_of(product, axis) - corner[axis] for axis in edges},
            tile=g.tile_of_places,
            wide=not solution.buffer_store,
            store_width=solution.store_width,
            atomic=solution.is_atomic or solution.atomic_add_c,
            known=known,
            caches=cache_policies(solution),
        )

    def _epilogue(self, item: WorkItem) -> TileEpilogue:
        g, solution = self.g, self.g.solution
        whole = self._tile_epilogue(item.product, item.corner)
        if solution.tile_rows:
            return replace(whole, limit=whole.limit | {"m": item.limit("m")})
        if not g.has_finishing_kernel:
            return whole
        slot = slot_view(g, item.tile.number if solution.is_atomic else item.slot(item.part))
        limit: dict[str, Operand] = {axis: item.limit(axis) for axis in "mn"}
        if g.gathers_pairs:  # Each half of the tile has an edge of its own.
            limit["n"] = solution.tile_n
        return replace(
            whole,
            program=Epilogue().program,
            tile={axis: solution.tile(axis) for axis in "mn"},
            compute_type=g.partial_type,
            corner={axis: cluster_position(g)[axis] * solution.tile(axis) for axis in "mn"},
            limit=whole_vectors(limit, slot.tensor),
            d=slot,
            caches={"d": solution.cache_partials or solution.cache_d},
        )

    def _store_remapped(self, epilogue: TileEpilogue, fragment: Fragment) -> None:
        d = epilogue.d.tensor if epilogue.d else self.g.kernel_type.d
        width = self.g.solution.store_width or min(d.whole_elements, d.aligned_elements)
        dtype, count = self.g.partial_type, len(epilogue.program.sums)

        def one_sum(index: int) -> Fragment:
            own = slice(index * dtype.parts, (index + 1) * dtype.parts)
            alone = replace(fragment, dtype=dtype, element=lambda register: fragment.element(register)[own])
            return remapped(alone, self.thread, d, width, self.patches)

        sums = [one_sum(index) for index in range(count)]
        dealt = replace(sums[0], element=lambda register: tuple(x for each in sums for x in each.element(register)))
        size = min(dealt.layout.registers, BATCH_WORDS // 2)
        registers = range(dealt.layout.registers)
        epilogue.apply_with(dealt, {}, [registers[start : start + size] for start in registers[::size]])
