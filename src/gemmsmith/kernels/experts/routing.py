"""Sorting a router's choices by expert, stably and with no atomics, so that every run gives the same order.

A choice is one entry of the (tokens, k) index. With three experts and k = 2:

    index       2 0   0 9   1 2      The 9 names no expert, so it is skipped.
    offsets     2 3 5                Each expert's running end, among the sorted rows.
    tokens      0 1 2 0 2            The token of each sorted row.
    positions   3 0   1 -1  2 4      The sorted row of each choice.

The choices are cut into blocks. A work-group has one block and a thread for each expert, which walks through it. The
first kernel counts, for each block and expert, the choices of that expert or a lower one. Sums of those counts tell
the second where each expert's rows from each block start, so no scan across threads is needed.

Arguments: "choices", "experts", "k", "blocks", "block_length", and the addresses of the tables above and "counts".
"""

from collections.abc import Iterator
from dataclasses import dataclass

from gemmsmith import ir
from gemmsmith.arithmetic import ceil_div, round_up
from gemmsmith.ir import Pointer, Value
from gemmsmith.kernels.description import AUXILIARY_THREADS as THREADS
from gemmsmith.kernels.tables import entry
from gemmsmith.problem import DType

MOST_BLOCKS = 128  # Every work-group sums the counts of all blocks.
LEAST_BLOCK = 64
UNROLLED = 16
NO_EXPERT = 2**31 - 1
_WORD = 4


@dataclass(frozen=True)
class RoutingSizes:
    choices: int
    experts: int
    k: int

    @property
    def block_length(self) -> int:
        return max(LEAST_BLOCK, round_up(ceil_div(self.choices, MOST_BLOCKS), UNROLLED))

    @property
    def blocks(self) -> int:
        return max(1, ceil_div(self.choices, self.block_length))

    @property
    def groups(self) -> int:
        return self.blocks * ceil_div(self.experts, THREADS)

    @property
    def arguments(self) -> dict[str, int]:
        return {**vars(self), "blocks": self.blocks, "block_length": self.block_length}


class _Block:
    """A work-group's choices, which pass through shared memory one for each thread at a time."""

    def __init__(self, index_type: DType) -> None:
        self.index_type, self.number = index_type, ir.group_id() % ir.param("blocks")
        self.first_expert = ir.group_id() // ir.param("blocks") * THREADS
        self.expert = self.first_expert + ir.thread_id()
        self.has_expert = self.expert < ir.param("experts")
        self.start = self.number * ir.param("block_length")
        self.end = ir.minimum(self.start + ir.param("block_length"), ir.param("choices"))
        self.buffer = ir.shared("choices", THREADS * _WORD)

    def pieces(self) -> Iterator[tuple[Value, Value]]:
        """Yield the first choice of each piece, once it is in shared memory, and the expert of this thread's choice."""
        for first in ir.counted(self.end, start=self.start, step=THREADS):
            choice, size = first + ir.thread_id(), self.index_type.bytes
            stored = ir.load(entry("index", choice, choice < self.end, size), size, cache="constant")
            low = ir.extract(stored, 0)
            is_expert = (choice < self.end) & (low >= 0) & (low < ir.param("experts"))
            if size > _WORD:
                is_expert = is_expert & ir.extract(stored, 1).eq(0)
            chosen = ir.select(is_expert, low, NO_EXPERT)
            ir.store_shared(self.buffer, ir.thread_id() * _WORD, chosen, _WORD)
            ir.barrier()
            yield first, chosen
            ir.barrier()

    def walk(self, first: Value) -> Iterator[tuple[Value, Value]]:
        """Yield the place in the piece, and the expert, of each of its choices in turn."""
        wave_has_experts = ir.first_lane(self.expert) < ir.param("experts")
        length = ir.select(wave_has_experts, ir.minimum(self.end - first, THREADS), 0)
        for base in ir.counted(length, step=UNROLLED):
            vectors = [ir.load_shared(self.buffer, (base + ahead) * _WORD, 16) for ahead in range(0, UNROLLED, 4)]
            for ahead in range(UNROLLED):
                yield base + ahead, ir.extract(vectors[ahead // 4], ahead % 4)

    def count_of(self, block: Value, expert: Value, mask: Value) -> Pointer:
        return entry("counts", block * ir.param("experts") + expert, mask & self.has_expert)


def count_choices(index_type: DType) -> None:
    block, total = _Block(index_type), ir.variable(0, uniform=False)
    for first, _ in block.pieces():
        for _, chosen in block.walk(first):
            total.set(total + ((chosen - (block.expert + 1)) >> 31))  # The sign says that it is no higher.
    ir.store(block.count_of(block.number, block.expert, ir.as_value(True)), total, _WORD)


def _first_row(block: _Block) -> Value:
    """Return where this expert's rows from this block start. The first block also writes the offsets."""
    start, end = ir.variable(0, uniform=False), ir.variable(0, uniform=False)
    for base in ir.counted(ir.param("blocks"), step=UNROLLED):
        others = [base + ahead for ahead in range(UNROLLED)]
        exist = [other < ir.param("blocks") for other in others]
        through, below = (
            [
                ir.load(block.count_of(other, expert, exists & (expert >= 0)), _WORD)
                for other, exists in zip(others, exist, strict=True)
            ]
            for expert in (block.expert, block.expert - 1)
        )
        for other, with_own, without in zip(others, through, below, strict=True):
            start.set(start + ir.select(other < block.number, with_own, without))
            end.set(end + with_own)
    ir.store(entry("offsets", block.expert, block.has_expert & block.number.eq(0)), end, _WORD)
    return ir.snapshot(start)


def place_choices(index_type: DType, weight_type: DType | None) -> None:
    """With a `weight_type`, the router's "weights" are also written in the order of the rows, as "sorted_weights"."""
    block, thread = _Block(index_type), ir.thread_id()
    rows = ir.shared("rows", 2 * THREADS * _WORD)  # The second half takes the stores of choices that do not match.
    following = ir.variable(_first_row(block), uniform=False)
    for first, own in block.pieces():
        for place, chosen in block.walk(first):
            matches = chosen.eq(block.expert)
            ir.store_shared(rows, ir.select(matches, place, thread + THREADS) * _WORD, following, _WORD)
            following.set(following + ir.select(matches, 1, 0))
        ir.barrier()
        choice = first + thread
        with ir.when((own >= block.first_expert) & (own < block.first_expert + THREADS)):
            row = ir.load_shared(rows, thread * _WORD, _WORD)
            ir.store(entry("positions", choice), row, _WORD)
            ir.store(entry("tokens", row), choice // ir.param("k"), _WORD)
            if weight_type:
                weight = ir.load(entry("weights", choice, size=weight_type.bytes), weight_type.bytes, cache="constant")
                ir.store(entry("sorted_weights", row, size=weight_type.bytes), weight, weight_type.bytes)
        is_skipped = own.eq(NO_EXPERT) & (choice < block.end) & block.first_expert.eq(0)
        ir.store(entry("positions", choice, is_skipped), ir.constant(-1), _WORD)
