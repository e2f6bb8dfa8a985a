"""The cooperative main loop: all threads load a chunk of K together, then multiply it.

With prefetch_local=1, one pass is:

    read step 1     multiply step 0
    ...
    read step last  multiply step last - 1
    turn to the next stage, as `stages` describes
    read its step 0, multiply step last

An operand that skips shared memory has registers for each step, which are loaded again, for the next
chunk, as soon as they have been multiplied. It is written in that order; a back end may interleave it further.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

from gemmsmith import ir
from gemmsmith.ir import Accumulator, Bytes, Operand, Value, Var
from gemmsmith.kernels.cooperative.ablation import Ablation, never
from gemmsmith.kernels.cooperative.deferred_stores import DeferredOutput
from gemmsmith.kernels.cooperative.encoded_multiplier import EncodedMultiplier
from gemmsmith.kernels.cooperative.feed import Feed, needs_guards, unguarded_chunks
from gemmsmith.kernels.cooperative.gathering import GatheringLoader
from gemmsmith.kernels.cooperative.loader import Loader
from gemmsmith.kernels.cooperative.multiplier import Multiplier, break_register_coalescing, new_accumulator
from gemmsmith.kernels.cooperative.ping_pong import multiplying_phase, out_of_step, raised_priority
from gemmsmith.kernels.cooperative.row_loader import gathered_rows_loader
from gemmsmith.kernels.cooperative.scale_loader import ScaleLoader
from gemmsmith.kernels.cooperative.shuffled_loader import ShuffledLoader, ShuffledScaleLoader
from gemmsmith.kernels.cooperative.stages import Registers, SharedTiles, Stages
from gemmsmith.kernels.cooperative.transposing_loader import TransposingLoader
from gemmsmith.kernels.epilogue.output import Output
from gemmsmith.kernels.operands.pairs import as_loaded
from gemmsmith.kernels.scheduler.work import Work, WorkItem
from gemmsmith.solution import CooperativeGeometry
from gemmsmith.solution.operands.plan import Source

_LOADERS: dict[Source, Callable[[CooperativeGeometry, str], Loader]] = {
    "gathered": gathered_rows_loader,
    "dense": Loader,
    "packed": Loader,
    "contraction": GatheringLoader,
}
_LOOP_PRIORITY = 2  # One is left above it, for multiplying.

Reads = Mapping[str, Sequence[Value]]  # One step's registers, for each operand in shared memory.


def cooperative_gemm(g: CooperativeGeometry, work_type: type[Work] = Work, output_type: type[Output] = Output) -> None:
    """A kernel that another library launches brings its own work items and output."""
    if g.solution.dependent_launch:
        ir.await_earlier_kernels()
    if "everything" in (ablation := Ablation(g)):
        return
    work, loop = work_type(g), CooperativeLoop(g, ablation)
    deferred = DeferredOutput(g) if g.solution.store_in_loop else None
    output = deferred or output_type(g, ir.thread_id(), scratch=loop.tiles.buffer, scratch_limit=g.shared_limit)
    ahead = loop.tiles.registers() if g.solution.prefetch_across_tiles else None
    if ahead is not None:
        loop.start_loading(work.work_item(ir.constant(0)), ahead)
    for item in work.work_items():
        acc = loop.multiply_tile(item, ahead, deferred.after_chunk if deferred else lambda: None)
        if ahead is not None:
            ir.section("start loading the next tile")
            loop.start_loading(work.work_item(item.round + 1), ahead)
        with ir.when(never() if "stores" in ablation else True):
            output.finish(acc, item)
    if deferred:
        deferred.flush()
    if ahead is not None and loop.tiles.copies:
        ir.wait(ir.commit("copy"))  # Shared memory must not be written once it is another work-group's.
    ablation.finish()


def _loader(g: CooperativeGeometry, side: str) -> Loader:
    plan = g.operands[side]
    if plan.skips_shared and g.transposing_read(side):
        return TransposingLoader(g, side)
    if plan.source == "shuffled":
        return (ShuffledScaleLoader if plan.scales else ShuffledLoader)(g, side)
    return ScaleLoader(g, side) if plan.scales else _LOADERS[plan.source](g, side)


class DirectOperands:
    """Those that skip shared memory, for one work item."""

    def __init__(self, g: CooperativeGeometry, loaders: Sequence[Loader], item: WorkItem, chunks: Value) -> None:
        self.loaders, self.feed = loaders, Feed(g, loaders, item, chunks)
        self.registers = {loader.side: loader.registers() for loader in loaders}
        self.steps = g.solution.shared_parts * g.steps
        self.transposes = any(g.transposing_read(loader.side) for loader in loaders)

    def load(self, step: int) -> None:
        for side, slices in self.registers.items():
            self.feed.load(side, step, slices[step])
        if step == self.steps - 1:
            self.feed.advance()

    def load_chunk(self) -> None:
        for step in range(self.steps):
            self.load(step)

    def load_first_chunk(self) -> None:
        """Load it before the loop. There may be none, and a transposing load cannot be switched off."""
        with ir.when(self.feed.left > 0) if self.transposes else nullcontext():
            self.load_chunk()

    def elements(self, step: int) -> dict[str, list[Bytes]]:
        return {loader.side: loader.elements(self.registers[loader.side][step]) for loader in self.loaders}


class CooperativeLoop:
    def __init__(self, g: CooperativeGeometry, ablation: Ablation) -> None:
        self.g, self.ablation = g, ablation
        self.multiplier = EncodedMultiplier(g) if g.kernel_type.is_encoded else Multiplier(g)
        loaders = {side: _loader(g, side) for side in g.operands if not g.operands[side].by_engine}
        self.loaders, self.tiles = list(loaders.values()), SharedTiles(g, loaders, ablation)
        self.direct = [loader for loader in self.loaders if g.operands[loader.side].skips_shared]
        # Read in the order of first use, so that the first multiply waits for the least.
        operands, uses = self.tiles.operands, self.multiplier.first_uses()
        reads = ((side, operands[side].sources[register][0]) for side, register in uses if side in operands)
        self.read_order = list(dict.fromkeys(reads))

    def _stages(self, item: WorkItem, chunks: Value, registers: Registers) -> Stages:
        return Stages(self.tiles, Feed(self.g, list(self.tiles.loaders.values()), item, chunks), registers)

    def start_loading(self, item: WorkItem, registers: Registers) -> None:
        item = as_loaded(self.g, item)
        self._stages(item, unguarded_chunks(self.g, self.loaders, item), registers).fetch_first()

    def multiply_tile(
        self, item: WorkItem, prefetched: Registers | None, after_chunk: Callable[[], None]
    ) -> Accumulator:
        g, ahead = self.g, self.g.solution.prefetch_global
        if "setup" in self.ablation:
            return new_accumulator(g)
        ir.section("fill the pipeline")
        if g.solution.loop_priority:
            ir.set_priority(_LOOP_PRIORITY)
        item = as_loaded(g, item)
        chunks = unguarded_chunks(g, self.loaders, item)
        stages = self._stages(item, chunks, self.tiles.registers() if prefetched is None else prefetched)
        direct = DirectOperands(g, self.direct, item, chunks)
        if ahead and prefetched is None:
            stages.fetch_first()
        if ahead:
            direct.load_first_chunk()
        acc = new_accumulator(g)
        if ahead:
            stages.fill()
        lead = g.steps_ahead if ahead and not g.solution.ping_pong else 0
        early = [self._read(step, 0, self._registers()) for step in range(lead)]
        ir.section("main loop")
        with ir.when(chunks > 0), out_of_step(g, self.tiles), ir.loop(hot=True):
            for _ in range(g.stages if g.solution.unroll_stages else 1):
                for part in range(g.solution.shared_parts):
                    self._pass(acc, stages, direct, part, early)
                after_chunk()
                ir.break_if(stages.is_exhausted)
        stages.drain()
        ir.forget_subexpressions()
        if needs_guards(g, self.loaders):
            self._guarded_chunks(item, chunks, acc)
            ir.forget_subexpressions()
        if g.solution.loop_priority:
            ir.set_priority(0)
        break_register_coalescing(g, acc)
        return acc

    def _pass(
        self, acc: Accumulator, stages: Stages, direct: DirectOperands, part: int, early: Sequence[Reads]
    ) -> None:
        if self.g.solution.ping_pong:
            self._ping_pong_pass(acc, stages, direct, part)
        elif self.g.solution.prefetch_global:
            self._pipelined_pass(acc, stages, direct, part, early)
        else:
            self._plain_pass(acc, stages, direct, part)

    def _ping_pong_pass(self, acc: Accumulator, stages: Stages, direct: DirectOperands, part: int) -> None:
        """Every step is a phase that reads and a phase that multiplies, and each ends in one barrier."""
        steps = self.g.steps
        for step in range(steps):
            reads = self._read(step, stages.reading)
            if step == 0:
                stages.start_pass(part)
            if step == steps - 1:
                stages.turn(part)
            else:
                self.tiles.barrier()
            with multiplying_phase(self.tiles):
                self._multiply(acc, reads, direct.elements(part * steps + step))
            direct.load(part * steps + step)

    def _pipelined_pass(
        self, acc: Accumulator, stages: Stages, direct: DirectOperands, part: int, early: Sequence[Reads]
    ) -> None:
        """`early` holds the first steps, read in the pass before, and is left holding those of the next."""
        steps, lead, reads = self.g.steps, len(early), list(early)
        turn = steps - max(lead, 1)
        stages.start_pass(part)
        for step in range(steps):
            if step + lead < steps:
                reads.append(self._read(step + lead, stages.reading))
            if step == turn:
                stages.turn(part)
            following = step + lead - steps
            if 0 <= following < step:
                self._read(following, stages.reading, early[following])
            self._multiply(acc, reads[step], direct.elements(part * steps + step))
            direct.load(part * steps + step)
            if following == step:  # A stage of one step has one set of registers.
                self._read(following, stages.reading, early[following])

    def _plain_pass(self, acc: Accumulator, stages: Stages, direct: DirectOperands, part: int) -> None:
        steps, reads = self.g.steps, list[Reads]()
        if part == 0:
            direct.load_chunk()
        stages.refill(part)
        for step in range(steps):
            reads += [self._read(later, 0) for later in range(len(reads), min(step + self.g.steps_ahead + 1, steps))]
            self._multiply(acc, reads[step], direct.elements(part * steps + step))

    def _guarded_chunks(self, item: WorkItem, done: Value, acc: Accumulator) -> None:
        g, parts = self.g, self.g.solution.shared_parts
        ir.section("the end of K")
        for index in ir.counted(item.chunks * parts, start=done * parts):
            depth = item.chunk_number(index // parts) * g.solution.tile_k + index % parts * g.stage_k
            self.tiles.fill_guarded(item, depth)
            left = item.product.size("k") - depth
            if all(operand.step_bytes for operand in self.tiles.operands.values()):  # A loop keeps the kernel short.
                for step in ir.counted(ir.minimum(ir.ceil_div(ir.maximum(left, 1), g.step_k), g.steps)):
                    reads = self._read(0, 0, later=step)
                    self._multiply(acc, reads, self._guarded_step(item, depth + step * g.step_k))
                continue
            for number in range(g.steps):
                with ir.when(number == 0 or left > number * g.step_k):
                    self._multiply(acc, self._read(number, 0), self._guarded_step(item, depth + number * g.step_k))

    def _guarded_step(self, item: WorkItem, depth: Value) -> dict[str, list[Bytes]]:
        if "global_reads" in self.ablation:
            return {loader.side: loader.elements(loader.registers()[0]) for loader in self.direct}
        return {loader.side: loader.elements(*loader.load_guarded(item, depth, exactly=True)) for loader in self.direct}

    def _registers(self) -> dict[str, list[Var]]:
        return {side: operand.registers() for side, operand in self.tiles.operands.items()}

    def _read(self, step: int, stage: Operand, into: Reads | None = None, later: Operand = 0) -> Reads:
        """`later` is a run-time number of steps to add."""
        if "shared_reads" in self.ablation:
            return into or self._registers()
        operands, found = self.tiles.operands, {}
        for side, index in self.read_order:
            register = into[side][index] if into else None
            assert register is None or isinstance(register, Var)
            found[side, index] = operands[side].read(step, index, stage + later * operands[side].step_bytes, register)
        return {side: [found[side, index] for index in range(operand.read_count)] for side, operand in operands.items()}

    def _multiply(self, acc: Accumulator, reads: Reads, direct: Mapping[str, list[Bytes]]) -> None:
        elements = dict(direct)
        for side, operand in self.tiles.operands.items():
            elements[side] = [Bytes(reads[side][read], offset) for read, offset in operand.sources]
        if "multiplies" in self.ablation:
            self.ablation.keep(element.value for side in self.g.operands for element in elements[side])
        elif self.g.solution.multiply_priority:
            usual = _LOOP_PRIORITY * self.g.solution.loop_priority
            with raised_priority(usual):
                self.multiplier.multiply(acc, elements)
        else:
            self.multiplier.multiply(acc, elements)
