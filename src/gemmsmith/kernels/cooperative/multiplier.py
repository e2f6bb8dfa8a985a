"""The multiplies of one step, from the registers of each operand's read layout."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import product

from gemmsmith import ir
from gemmsmith.ir import Accumulator, Bytes, Number, Value
from gemmsmith.kernels.cooperative.ablation import never
from gemmsmith.problem import ProblemType
from gemmsmith.problem.dtypes import F16, F32, F64
from gemmsmith.solution.operands.plan import AXIS_OF
from gemmsmith.solution.tiling import Tiling

# The parts of A and B in the four real products of a complex one. If multiply-adds make each for the whole tile before
# the next, in this order, `ptxas` leaves the fewest conflicts between register banks: 2% faster on an H100.
_PART_ORDER = ((0, 0), (1, 0), (1, 1), (0, 1))


class _PairedHalves(Accumulator):
    """The sums of an instruction that keeps two f16 to a register."""

    def __init__(self, g: Tiling) -> None:
        self.layout, self.dtype, self.per_tile, self.type = g.accumulator, F16, g.instruction.d.registers, ir.F32
        zero = ir.constant(0, ir.words(self.per_tile // 2))
        self.tiles = [[ir.variable(zero, uniform=False)] for _ in range(self.layout.registers // self.per_tile)]

    def get(self, index: int) -> Number:
        return (ir.unpack(self.tiles[index // self.per_tile][0], index % self.per_tile, F16),)

    def set(self, index: int, number: Number) -> None:
        tile, word = self.tiles[index // self.per_tile][0], index % self.per_tile // 2
        picks = (0, 1, 4, 5) if index % 2 else (4, 5, 2, 3)
        tile.set(ir.permute(ir.extract(tile, word), ir.pack(number, F16), picks), word)


class _PairedParts(Accumulator):
    """Complex sums of which each instruction tile holds the real parts, and then the imaginary ones."""

    def __init__(self, g: Tiling) -> None:
        self.layout, self.dtype, self.per_tile = g.accumulator, g.kernel_type.acc_type, g.instruction.d.registers
        self.type = ir.register_type(self.dtype)
        zero = ir.constant(0, ir.words(2 * self.per_tile * self.type.words))
        self.tiles = [[ir.variable(zero, uniform=False)] for _ in range(self.layout.registers // self.per_tile)]

    def _words(self, index: int) -> list[int]:
        return [(index % self.per_tile + part * self.per_tile) * self.type.words for part in (0, 1)]

    def get(self, index: int) -> Number:
        return tuple(ir.extract(self.tiles[index // self.per_tile][0], word, self.type) for word in self._words(index))

    def set(self, index: int, number: Number) -> None:
        for word, part in zip(self._words(index), number, strict=True):
            self.tiles[index // self.per_tile][0].set(part, word)


def new_accumulator(g: Tiling) -> Accumulator:
    results = g.instruction.d
    if g.pairs_parts:
        return _PairedParts(g)
    if g.instruction.pairs_sums:
        return _PairedHalves(g)
    return Accumulator(
        g.accumulator, g.kernel_type.acc_type, results.registers, special_registers=g.uses_accumulator_registers
    )


def break_register_coalescing(g: Tiling, acc: Accumulator) -> None:
    """Multiply the finished sums by a one that `ptxas` cannot see through.

    Otherwise it keeps them in the registers from which vectors are stored. The main loop then pays with
    conflicts between register banks, or for complex numbers with a move of every sum in every pass.
    """
    is_tied = g.instruction.d.threads == 1 or acc.dtype.parts == 2
    if g.target.vendor == "nvidia" and is_tied and acc.dtype.real in (F32, F64):
        one = ir.select(never(), ir.constant(0, acc.type), 1.0)
        for register in range(acc.layout.registers):
            acc.set(register, tuple(part * one for part in acc.get(register)))


class Multiplier:
    def __init__(self, g: Tiling, only_rows: Sequence[int] = ()) -> None:
        """`only_rows` keeps it to some of a worker's instruction tiles along M."""
        self.g, self.repeats = g, {side: g.repeats(AXIS_OF[side]) for side in "ab"}
        self.sizes = {side: g.factor(side).registers // self.repeats[side] for side in "ab"}
        height, columns = self.repeats["a"], range(self.repeats["b"])
        rows = only_rows or range(height)
        # Each column of B, with the result tiles and the rows of A that it meets. Multiply-adds go to and fro, so
        # that each shares an operand with the last and can reuse its fetch.
        is_alone = g.instruction.d.threads == 1
        self.goes_by_parts = is_alone and g.target.vendor == "nvidia"
        snakes = self.goes_by_parts or (is_alone and g.kernel_type.acc_type.parts == 1)
        self.sweeps = [
            (
                self._registers("b", j, depth),
                [(i + j * height, self._registers("a", i, depth)) for i in rows][:: -1 if snakes and j % 2 else 1],
            )
            for depth in range(g.instructions_per_step)
            for j in columns
        ]

    def _registers(self, side: str, repeat: int, depth: int) -> range:
        first = (repeat + depth * self.repeats[side]) * self.sizes[side]
        return range(first, first + self.sizes[side])

    def first_uses(self) -> Iterator[tuple[str, int]]:
        """The registers of both read layouts, in the order in which they are needed."""
        uses = (use for b, sweep in self.sweeps for _, a in sweep for use in (("a", a), ("b", b)))
        for side, registers in dict.fromkeys(uses):
            yield from ((side, register) for register in registers)

    def multiply(self, acc: Accumulator, elements: Mapping[str, Sequence[Bytes]]) -> None:
        if self.g.pairs_parts:
            self._multiply_paired(acc, elements)
        else:
            self._multiply_parts(acc, elements)

    def _multiply_paired(self, acc: Accumulator, elements: Mapping[str, Sequence[Bytes]]) -> None:
        g, size = self.g, self.g.kernel_type.acc_type.real.bytes
        first = "b" if g.solution.swap else "a"
        conjugates = {"a": g.kernel_type.conjugate_a, "b": g.kernel_type.conjugate_b}
        other = conjugates["a" if g.solution.swap else "b"]
        zero = ir.select(never(), 1, 0)

        @cache
        def factor(side: str, registers: range) -> Value:
            parts = []
            for value, offset in (elements[side][register] for register in registers):
                real, imaginary = (ir.gather([Bytes(value, offset + part * size)], size) for part in (0, 1))
                if side != first:
                    parts += [real, imaginary]
                    continue
                own = conjugates[side]  # The second column of the 2 x 2 block also conjugates the other factor.
                copies = _copied(imaginary, own == other, zero), _copied(real, other, zero)
                parts += [real, _flipped(imaginary, own), *copies]
            return ir.concat(parts)

        products = [(tile, {"a": a, "b": b}) for b, sweep in self.sweeps for tile, a in sweep]
        # One doubled factor is in registers at a time.
        for tile, registers in sorted(products, key=lambda each: each[1][first].start):
            pair = [factor(side, registers[side]) for side in g.instruction_sides]
            ir.multiply(g.issued_instruction, acc.tiles[tile][0], *pair)

    def _multiply_parts(self, acc: Accumulator, elements: Mapping[str, Sequence[Bytes]]) -> None:
        g, factors = self.g, dict[tuple[str, range], list[Value]]()

        def factor(side: str, registers: range) -> list[Value]:
            """Return one instruction's operand, or the real and imaginary parts of it."""
            if (side, registers) not in factors:
                dtype = g.operands[side].shared_type
                chosen = [elements[side][register] for register in registers]
                size = dtype.real.bytes
                factors[side, registers] = [
                    ir.gather([Bytes(value, offset + part * size) for value, offset in chosen], size)
                    for part in range(dtype.parts)
                ]
            return factors[side, registers]

        for tile, a, b, a_part, b_part in self._real_products():
            y, x = factor("b", b)[b_part], factor("a", a)[a_part]
            pair = x, _negated(y, g.kernel_type) if _is_negative(g.kernel_type, a_part, b_part) else y
            sums, ordered = acc.tiles[tile][a_part ^ b_part], pair[:: -1 if g.solution.swap else 1]
            ir.multiply(g.instruction, sums, *ordered, may_shorten=g.kernel_type.fast_accumulate)

    def _real_products(self) -> Iterator[tuple[int, range, range, int, int]]:
        """Yield each instruction's result tile, its registers of A and B, and the part of each that it takes."""
        parts = range(self.g.kernel_type.acc_type.parts)
        if self.goes_by_parts:
            for (a_part, b_part), (b, sweep) in product(_PART_ORDER[: len(parts) ** 2], self.sweeps):
                yield from ((tile, a, b, a_part, b_part) for tile, a in sweep)
            return
        for (b, sweep), b_part in product(self.sweeps, parts):
            for (tile, a), a_part in product(sweep[:: -1 if b_part else 1], parts):
                yield tile, a, b, a_part, b_part


def _is_negative(problem_type: ProblemType, a_part: int, b_part: int) -> bool:
    """Return the sign of one of the four real products in a complex one. Part 1 is the imaginary one."""
    return bool((a_part & b_part) ^ (a_part & problem_type.conjugate_a) ^ (b_part & problem_type.conjugate_b))


def _flipped(number: Value, negative: bool) -> Value:
    """Negated by its sign bit, which keeps the f64 pipe free for the matrix instructions."""
    if not negative:
        return number
    *low, high = (ir.extract(number, word) for word in range(number.type.words))
    return ir.concat([*low, high ^ (1 << 31)])


def _copied(number: Value, negative: bool, zero: Value) -> Value:
    """Return a copy that `ptxas` cannot see through. A register that an operand holds twice costs it many moves."""
    low, high = (ir.extract(number, word) for word in (0, 1))
    return ir.concat([low ^ zero, high ^ ((1 << 31) if negative else zero)])


def _negated(value: Value, problem_type: ProblemType) -> Value:
    type = ir.register_type(problem_type.acc_type)
    return ir.concat([-ir.extract(value, word, type) for word in range(0, value.type.words, type.words)])
