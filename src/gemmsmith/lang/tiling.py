"""Which thread holds which element, and the multiply.

With `block=(16, 16, 32)`, `blocks=(2, 2)` and 2 x 2 waves, each wave owns a 32 x 32 corner of a 64 x 64
tile, and one step of K is 32. Every layout here calls a tile's rows "m" and its columns "n".
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Literal, cast

from gemmsmith import ir
from gemmsmith.errors import InvalidInput, Unsupported, unknown
from gemmsmith.lang.tracing import counts, current, expect, statement
from gemmsmith.lang.values import Accumulator, Fragment, Scalar, element_type, single
from gemmsmith.problem import DType, Tensor, dtypes
from gemmsmith.problem.tensor import MAX_TILE
from gemmsmith.solution.instructions import instructions_for
from gemmsmith.targets import MAX_ACCESS_BYTES, Digit, Layout, MatrixInstruction
from gemmsmith.targets.target import multiply_add

Level = Literal["block", "wave", "group"]
LEVELS = ("block", "wave", "group")
_AXES = {"a": "mk", "b": "kn", "accumulator": "mn"}
_LANES_ACROSS = 8  # Of a wave that has only multiply-adds.


class Tiling:
    """The shape of a work-group's product: each wave multiplies `blocks` blocks of `block` = (M, N, K)."""

    def __init__(self, dtype: object, *, block: tuple[int, int, int], blocks: tuple[int, int] = (1, 1)) -> None:
        self._waves = dict(zip("mn", current().waves, strict=True))
        self._block = dict(zip("mnk", counts(block, 3, "block"), strict=True))
        self._blocks = dict(zip("mn", counts(blocks, 2, "blocks"), strict=True))
        self.dtype = element_type(dtype)
        self.m = self._strip("m") * self._waves["m"]
        self.n = self._strip("n") * self._waves["n"]
        self.k = block[2]
        if max(self.m, self.n, self.k) > MAX_TILE:
            raise Unsupported(f"the tile is {self.m} x {self.n} x {self.k}; keep each side within {MAX_TILE}")
        is_wide = self.dtype is dtypes.F64
        self._sum_type = dtypes.I32 if self.dtype.kind == "int" else dtypes.F64 if is_wide else dtypes.F32
        self._instruction = self._choose_instruction()
        self.a, self.b, self.accumulator = (Role(self, name) for name in _AXES)
        target = ir.current().target
        words = self.accumulator.layout.registers * self._sum_type.bytes // 4
        if words > target.registers:
            raise Unsupported(
                f"the accumulator takes {words} registers, and {target.name} has {target.registers}; "
                "use fewer blocks or more waves"
            )

    def _strip(self, axis: str) -> int:
        return self._block[axis] * self._blocks[axis]

    def _choose_instruction(self) -> MatrixInstruction:
        target = ir.current().target
        found = instructions_for((self.dtype, self.dtype), self._sum_type, target, reads_shared=False)
        options = [each for each in found if each.blocks == 1 and each.d.threads == target.lanes]
        if not options:
            plain = multiply_add(self._sum_type, target.lanes)
            down = target.lanes // _LANES_ACROSS
            self._lanes = (Digit("n", _LANES_ACROSS), Digit("m", down))
            spans = {plain: (down, _LANES_ACROSS, 1)}
        else:
            self._lanes, spans = (), {each: (each.m, each.n, each.k) for each in options}  # type: ignore[assignment]
        block = tuple(self._block.values())
        fitting = [each for each, span in spans.items() if not any(x % y for x, y in zip(block, span, strict=True))]
        if not fitting:
            raise Unsupported(
                f"block={block} is not made of whole {self.dtype} instructions on {target.name}; "
                f"use multiples of {min(spans.values(), key=math.prod)}"
            )
        chosen = max(fitting, key=lambda each: math.prod(spans[each]))
        self._span = dict(zip("mnk", spans[chosen], strict=True))
        return chosen

    def _repeats(self, axis: str) -> int:
        return (self.k if axis == "k" else self._strip(axis)) // self._span[axis]

    def _layout(self, axes: str) -> Layout:
        """Registers go by instruction: along M, then N, then K.

        A thread takes the K values of several instructions side by side, to read them at once. That is
        another order than the instruction's, and A and B agree on it.
        """
        instruction = self._instruction
        layout = {"mk": instruction.a, "kn": instruction.b, "mn": instruction.d}[axes]
        repeats = [Digit(axis, self._repeats(axis), self._span[axis]) for axis in "mn" if axis in axes]
        if "k" in axes:
            run = instruction.a.run("k")
            joined = math.gcd(self._repeats("k"), max(1, MAX_ACCESS_BYTES // (run * self.dtype.bytes)))
            layout = layout.stretched("k", joined, from_step=run)
            repeats += [Digit("k", joined, run), Digit("k", self._repeats("k") // joined, instruction.k * joined)]
        around = (*self._lanes, *(Digit(axis, self._waves[axis], self._strip(axis)) for axis in "nm"))
        copied = (digit if digit.axis in axes else replace(digit, axis="") for digit in around)
        return Layout((*layout.register, *repeats), (*layout.thread, *copied))


@dataclass(frozen=True, repr=False)
class Role:
    """The part that a tile plays: `tiling.a`, `tiling.b` or `tiling.accumulator`."""

    tiling: Tiling
    name: str

    def __repr__(self) -> str:
        return f"{self.shape[0]} x {self.shape[1]} tile for `{self.name}`"

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = (getattr(self.tiling, axis) for axis in _AXES[self.name])
        return rows, columns

    @property
    def _own_axes(self) -> dict[str, str]:
        return dict(zip(_AXES[self.name], "mn", strict=True))

    @cached_property
    def layout(self) -> Layout:
        """As the multiply wants it."""
        return self.tiling._layout(_AXES[self.name]).renamed(self._own_axes)

    def shared_load(self, level: str, tensor: Tensor) -> Layout:
        """Each element goes to one thread of those that load a unit together, neighbours to neighbours."""
        if level not in LEVELS:
            raise unknown("level", level, LEVELS)
        if self.name == "accumulator":
            raise InvalidInput("no two waves share a part of the accumulator; load it without `level`")
        tiling, axis = self.tiling, "m" if self.name == "a" else "n"
        unit = dict(zip("mn", self.shape, strict=True))
        unit[axis] = {"block": tiling._block[axis], "wave": tiling._strip(axis), "group": unit[axis]}[level]
        sharing = [along for along in "nm" if level == "group" or along != axis]
        lanes, slow, fast = ir.current().target.lanes, tensor.axes[0], tensor.fastest
        each = max(1, unit["m"] * unit["n"] // (lanes * math.prod(tiling._waves[along] for along in sharing)))
        width = math.gcd(unit[fast], tensor.aligned_elements, tensor.whole_elements, 1 << (each.bit_length() - 1))
        covered = {fast: width, slow: 1}

        def deal(threads: int) -> list[Digit]:
            digits = []
            for along in covered:
                digits.append(Digit(along, math.gcd(threads, unit[along] // covered[along]), covered[along]))
                covered[along] *= digits[-1].size
                threads //= digits[-1].size
            return [*digits, Digit("", threads)]

        thread = deal(lanes)
        for along in "nm":
            waves = tiling._waves[along]
            thread += deal(waves) if along in sharing else [Digit(axis, waves, tiling._strip(axis))]
        rest = [Digit(along, unit[along] // step, step) for along, step in covered.items()]
        units = Digit(axis, tiling._blocks[axis] if level == "block" else 1, unit[axis])
        return Layout((Digit(fast, width), *rest, units), tuple(thread))


def origin(layout: Layout) -> dict[str, ir.Operand]:
    return {axis: layout.origin(axis, ir.thread_id()) for axis in "mn"}


def holds_first_copy(layout: Layout) -> ir.Value:
    """Of the threads that hold the same elements, only one writes them."""
    return ir.as_value(layout.origin("", ir.thread_id())).eq(0)


def fill(role: Role, value: Scalar | float) -> Fragment:
    """Return a fragment with `value` everywhere. One for `tiling.accumulator` can be added into."""
    tiling = expect(role, Role, "the first argument, such as tiling.accumulator,").tiling
    number = single(value, ir.register_type(tiling._sum_type), "the value to fill with")
    if role.name != "accumulator":
        return Fragment(role, role.layout, [number] * role.layout.registers).to(tiling.dtype)
    instruction = tiling._instruction
    special = bool(instruction.mnemonic and ir.current().target.accumulator_registers)
    registers = ir.Accumulator(role.layout, tiling._sum_type, instruction.d.registers, special_registers=special)
    accumulator = Accumulator(role, registers)
    if number.const is None or ir.bits_of(number):
        accumulator.set(Scalar(number))
    return accumulator


def positions(like: Fragment) -> tuple[Fragment, Fragment]:
    """Return the row and the column, within its tile, of each element of `like`."""
    layout = expect(like, Fragment, "the argument")._layout
    rows, columns = (
        Fragment(like._role, layout, [ir.as_value(first + offset) for offset in layout.offsets(axis)])
        for axis, first in origin(layout).items()
    )
    return rows, columns


def mma(accumulator: Fragment, a: Fragment, b: Fragment) -> None:
    """accumulator += a @ b, over all the blocks of every wave."""
    statement(whole_wave="`mma`")
    if not isinstance(accumulator, Accumulator):
        raise InvalidInput("the first argument must come from `lang.fill(tiling.accumulator, ...)`; `set` changes one")
    tiling = cast(Role, accumulator._role).tiling
    instruction = tiling._instruction
    rows, columns, depth = map(tiling._repeats, "mnk")
    x = _factors(a, tiling.a, instruction.a_type, instruction.a.registers)
    y = _factors(b, tiling.b, instruction.b_type, instruction.b.registers)
    for step, j, i in product(range(depth), range(columns), range(rows)):
        tile = accumulator._registers.tiles[i + j * rows][0]
        ir.multiply(instruction, tile, x[i + step * rows], y[j + step * columns])


def _factors(fragment: Fragment, role: Role, dtype: DType, each: int) -> list[ir.Value]:
    """Return an operand for each instruction."""
    if expect(fragment, Fragment, f"`{role.name}`")._layout != role.layout:
        raise InvalidInput(
            f"`mma` needs a {role} here, not {fragment}; "
            f"write it to a `lang.Shared(tiling.{role.name})` and multiply what that reads"
        )
    if fragment.dtype is not role.tiling.dtype:
        raise InvalidInput(f"`{role.name}` is {fragment.dtype}; convert it with .to('{role.tiling.dtype}')")
    registers = range(role.layout.registers)
    return fragment._vectors([registers[start : start + each] for start in registers[::each]], dtype)
