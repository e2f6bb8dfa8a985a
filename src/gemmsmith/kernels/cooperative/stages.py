"""The stages of shared memory in the cooperative loop: when each is filled, and when it may be read.

Every pass of the loop has one turn, where the work-group stops reading one stage and starts on the next.
With prefetch_global=P, the pass that multiplies chunk i fetches chunk i + P:

    through registers, P = 1          load at the start of the pass; write to the next stage at the turn
    through registers, P = 2          write to the next stage at the turn, and load into the freed registers
    copied, P < stages                copy, at the start of the pass, into a stage that is free
    copied, P = stages                copy, just after the turn, into the stage that it freed
    direct-to-LDS, P = stages = 2     free the stage and copy into it, and only then wait for the next

The last takes a second barrier, but the newest chunk stays in flight, so the queue of loads never drains.
What the Tensor Data Mover brings counts as copied.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

from gemmsmith import ir
from gemmsmith.ir import Bytes, Operand, Value, Var
from gemmsmith.kernels.cooperative.ablation import Ablation
from gemmsmith.kernels.cooperative.feed import Feed
from gemmsmith.kernels.cooperative.loader import Loader
from gemmsmith.kernels.cooperative.shared_operand import SharedOperand
from gemmsmith.kernels.cooperative.tdm.copies import TdmCopies
from gemmsmith.kernels.cooperative.tdm.filler import clear_filler, moved_with_filler
from gemmsmith.kernels.cooperative.tdm.slabs import TdmOperand
from gemmsmith.kernels.scheduler.work import WorkItem
from gemmsmith.solution import CooperativeGeometry, TdmGeometry

Registers = dict[str, list[list[Var]]]  # By operand and slice.


class SharedTiles:
    """The operands that pass through shared memory."""

    def __init__(self, g: CooperativeGeometry, loaders: Mapping[str, Loader], ablation: Ablation) -> None:
        self.g, self.ablation = g, ablation
        self.buffer = ir.shared("tiles", g.stages * g.stage_bytes)
        self.loaders = {side: loaders[side] for side in g.shared_sides if not g.operands[side].by_engine}
        self.operands = {side: SharedOperand(g, side, self.buffer) for side in g.shared_sides}
        copied = [side for side in g.shared_sides if g.operands[side].is_copied and "global_reads" not in ablation]
        self.vectors = [(side, vector) for side in copied for vector in range(len(loaders[side].vectors.starts))]
        moved = [] if "global_reads" in ablation else g.transported_by("tdm")
        self.moved = [TdmOperand(cast(TdmGeometry, g), name, self.operands[name]) for name in moved]
        self.copies = bool(self.vectors or self.moved)

    def registers(self) -> Registers:
        return {
            side: loader.registers() for side, loader in self.loaders.items() if not self.g.operands[side].is_copied
        }

    def barrier(self) -> None:
        """A cluster meets as a whole, so that its requests for one tile come close enough together to be merged."""
        if self.operands and "waits" not in self.ablation:
            (ir.cluster_barrier if self.g.solution.cluster > 1 else ir.barrier)()

    def write(self, side: str, elements: Sequence[Bytes], stage: Operand) -> None:
        if "shared_writes" in self.ablation:
            self.ablation.keep(element.value for element in elements)
        else:
            self.operands[side].write(elements, stage)

    def fill_guarded(self, item: WorkItem, depth: Value) -> None:
        """Fill stage 0 from `depth` on, with zeros past the edges."""
        loaders = {} if "global_reads" in self.ablation else self.loaders
        loaded = {side: loader.load_guarded(item, depth) for side, loader in loaders.items()}
        self.barrier()
        TdmCopies(self.moved, item, depth // self.g.stage_k).move(0)
        for side, loader in loaders.items():
            self.write(side, loader.elements(*loaded[side]), 0)
        if self.moved:
            ir.wait(ir.commit("copy"))
        self.barrier()
        straddling = [
            loader for loader in loaders.values() if loader.can_straddle and "shared_writes" not in self.ablation
        ]
        for loader in straddling:
            for position, element in loader.straddling_elements(item, depth):
                self.operands[loader.side].write_element(position, element)
        for name in (with_filler := moved_with_filler(self.g)):
            clear_filler(self.operands[name], item, depth)
        if straddling or with_filler:
            self.barrier()


class Stages:
    """One work item's journey through `tiles`. `reading` is the offset of the stage to multiply from."""

    def __init__(self, tiles: SharedTiles, feed: Feed, registers: Registers) -> None:
        self.g, self.tiles, self.feed, self.registers = tiles.g, tiles, feed, registers
        self.ahead = self.g.solution.prefetch_global
        self.last_part = self.g.solution.shared_parts - 1
        self.moves = TdmCopies(tiles.moved, feed.item, feed.item.first_chunk)
        self.fetched = 0  # Chunks fetched before the loop.
        self.reading: Operand = 0
        self.filling: Operand = 0
        self.in_flight: list[Var] = []  # The copies of chunks after the one being read, oldest first.

    def _load(self) -> None:
        for side, slices in self.registers.items():
            for index, registers in enumerate(slices):
                self.feed.load(side, index, registers)

    def _write(self, part: int, stage: Operand) -> None:
        for side, slices in self.registers.items():
            self.tiles.write(side, self.tiles.loaders[side].elements(slices[part]), stage)

    def _copy(self, stage: Operand) -> None:
        for side, vector in self.tiles.vectors:
            start = self.tiles.loaders[side].vectors.starts[vector]
            self.tiles.operands[side].copy(vector, start, self.feed.pointer(side, vector), stage)
        self.moves.move(stage, self.feed.left > 0)

    def _advance(self) -> None:
        self.feed.advance()
        self.moves.advance()

    def _commit(self) -> list[Value]:
        return [ir.commit("copy")] if self.tiles.copies else []

    def _wait(self, tokens: Sequence[Value]) -> None:
        """Wait for the first of them, if there is one."""
        if tokens and "waits" not in self.tiles.ablation:
            ir.wait(tokens[0])

    def fetch_first(self) -> None:
        if self.tiles.copies and self.g.solution.takes_many_tiles:
            self.tiles.barrier()  # The last tile may still be using shared memory.
        self._load()
        self._copy(0)

    def fill(self) -> None:
        """Make the first stage ready to read, and get the loads ahead. This follows `fetch_first`."""
        g, tokens = self.g, self._commit()
        self._advance()
        if g.solution.takes_many_tiles and not self.tiles.copies:
            self.tiles.barrier()
        self._write(0, 0)
        self.fetched = 1 if self.last_part else self.ahead
        for chunk in range(1, self.fetched):
            self._load()
            self._copy(chunk * g.stage_bytes)
            tokens += self._commit()
            self._advance()
        self._meet(tokens)
        self.in_flight = [ir.variable(token) for token in tokens[1:]]
        self.reading, self.filling = 0, self.ahead % g.stages * g.stage_bytes
        if g.stages > 1 and not g.solution.unroll_stages:
            self.reading, self.filling = ir.variable(self.reading), ir.variable(self.filling)

    def start_pass(self, part: int) -> None:
        if self.ahead == 1 and part == self.last_part:
            self._load()
        if self.ahead < self.g.stages:
            self._copy(self.filling)  # All together: ptxas pads every run of copies that follows a read.

    def turn(self, part: int) -> None:
        """Leave the stage that holds `part` of a chunk, all of whose reads have been issued, for the next."""
        tokens = self._schedule()(part)
        self.filling = self._after(self.filling)
        for variable, token in zip(self.in_flight, tokens[1:], strict=True):
            variable.set(token)

    def _schedule(self) -> Callable[[int], list[Value]]:
        """Each schedule makes the next stage readable. It returns the token of that stage, and then the later ones."""
        g = self.g
        if g.stages == 1:
            return self._refill_only_stage
        if self.ahead < g.stages or not self.tiles.copies:
            return self._enter_next_stage
        if g.stages == 2 and g.copies_in_lane_order:
            return self._copy_then_enter
        return self._enter_then_copy

    def _refill_only_stage(self, part: int) -> list[Value]:
        self.tiles.barrier()
        self._copy(0)
        return self._enter_next_stage(part)

    def _enter_next_stage(self, part: int) -> list[Value]:
        tokens = [*self.in_flight, *self._commit()]
        if self._pass_on_registers(part):
            self._advance()
        self._meet(tokens)
        return tokens

    def _enter_then_copy(self, part: int) -> list[Value]:
        self._pass_on_registers(part)
        self._meet(self.in_flight)
        return self._copy_into_freed_stage()

    def _copy_then_enter(self, part: int) -> list[Value]:
        self._pass_on_registers(part)
        self.tiles.barrier()
        tokens = self._copy_into_freed_stage()
        self._meet(tokens)
        return tokens

    def _pass_on_registers(self, part: int) -> bool:
        """Move to the next stage, and write to it what the threads hold. Return whether this pass fetches a chunk."""
        following = 0 if part == self.last_part else part + 1
        self.reading = self._after(self.reading)
        self._write(following, self.reading)
        fetches = part == self.last_part if self.ahead == 1 else following == self.last_part
        if fetches and self.ahead > 1:
            self._load()
        return fetches

    def _copy_into_freed_stage(self) -> list[Value]:
        self._copy(self.filling)
        tokens = [*self.in_flight, *self._commit()]
        self._advance()
        return tokens

    def _meet(self, tokens: Sequence[Value]) -> None:
        """Wait until every wave's part of the oldest chunk has landed."""
        self._wait(tokens)
        self.tiles.barrier()

    def _after(self, stage: Operand) -> Operand:
        """Return the offset of the next stage. A variable is moved on in place."""
        count, size = self.g.stages, self.g.stage_bytes
        if not isinstance(stage, Var):
            return (stage + size) % (count * size) if count > 1 and size else stage
        stage.set(stage ^ size if count == 2 else ir.select(stage.eq((count - 1) * size), 0, stage + size))
        return stage

    def refill(self, part: int) -> None:
        """Fetch into the only stage, and wait for it, as a loop without prefetch must."""
        if part == 0:
            self._load()
        self.tiles.barrier()
        self._copy(0)
        tokens = self._commit()
        self._write(part, 0)
        if part == 0:
            self._advance()
        self._meet(tokens)

    @property
    def is_exhausted(self) -> Value:
        """At the end of a pass, whether it was the last."""
        return self.feed.left <= -self.fetched

    def drain(self) -> None:
        """Copies past the last chunk fetch nothing, but they still write."""
        self._wait(self._commit())
