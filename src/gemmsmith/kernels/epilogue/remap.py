"""Passing results through a wave's own patch of shared memory, so that its stores are long.

A matrix instruction leaves each lane with a few neighbouring elements of many rows. `remapped` deals them out
again, so that lanes lie side by side along D. It needs no barrier between waves.
"""

import math
from dataclasses import replace

from gemmsmith import ir
from gemmsmith.errors import Unsupported
from gemmsmith.ir import Fragment, Number, Operand, SharedBuffer, Value
from gemmsmith.kernels.access import numbers_in, packed
from gemmsmith.problem import Tensor
from gemmsmith.solution.specialized.boxes import LINE_BYTES
from gemmsmith.solution.specialized.stores import REMAP_BYTES
from gemmsmith.targets import MAX_ACCESS_BYTES, Digit, Layout
from gemmsmith.targets.layout import Digits, coordinate, count, divide

REMAP_WORDS = 16


def remap_bytes(lanes: int) -> int:
    """Return what each wave needs, padding included."""
    return REMAP_BYTES * lanes // 32


def remapped(fragment: Fragment, thread: Value, d: Tensor, width: int, buffer: SharedBuffer) -> Fragment:
    """Return the same elements, with each wave's lanes side by side along D in vectors of up to `width`.

    A part of the registers is exchanged when the first of its elements is asked for, so ask in order.
    """
    lanes, dtype, layout = ir.current().target.lanes, fragment.dtype, fragment.layout
    slow, fast = d.axes
    lane_digits, wave_digits = divide(layout.thread, lanes) or ((), ())
    inner, outer = _nearest_registers(layout.register, fast, REMAP_WORDS * 4 // max(dtype.bytes, 4))

    # Number a part's elements in D's order. That number is an element's place in the buffer.
    moving = sorted((*inner, *lane_digits), key=lambda digit: (digit.axis != fast, digit.step))
    place = {digit: Digit("p", digit.size, count(moving[:index])) for index, digit in enumerate(moving)}
    before = Layout(tuple(place[digit] for digit in inner), tuple(place[digit] for digit in lane_digits))
    width = math.gcd(width, Layout(tuple(moving)).run(fast), count(inner))
    own, rest = divide(moving, width) or ((), ())
    across, further = divide(rest, lanes) or ((), ())
    if count(across) != lanes:
        raise Unsupported("store=remap cannot deal this instruction's results among the lanes; use store=direct")
    line = max(count([digit for digit in moving if digit.axis == fast]), LINE_BYTES // dtype.bytes)
    start, lane = ir.wave_id() * remap_bytes(lanes), thread % lanes

    def offset(position: Operand) -> Operand:
        return position * dtype.bytes + position // line * MAX_ACCESS_BYTES

    def exchange(part: int) -> list[Number]:
        widest = MAX_ACCESS_BYTES // dtype.bytes
        sources = _registers_of(layout, inner, outer, part)
        vectors = before.vectors("p", math.gcd(before.run("p"), widest))
        ir.wave_barrier()
        for first, members in zip(vectors.starts, vectors.members, strict=True):
            value = packed([fragment.element(sources[member]) for member in members], dtype)
            where = start + offset(before.origin("p", lane)) + offset(first["p"])
            ir.store_shared(buffer, where, value, vectors.width * dtype.bytes)
        ir.wave_barrier()
        access_width, mine = min(width, widest), start + offset(lane * width)
        firsts = (
            vector * width * lanes + within
            for vector in range(count(further))
            for within in range(0, width, access_width)
        )
        values = [ir.load_shared(buffer, mine + offset(first), access_width * dtype.bytes) for first in firsts]
        return [numbers_in(value, position, dtype) for value in values for position in range(access_width)]

    parts: dict[int, list[Number]] = {}

    def element(register: int) -> Number:
        part, index = divmod(register, count(inner))
        if part not in parts:
            parts[part] = exchange(part)
        return parts[part][index]

    shift = {axis: coordinate(across, lane, axis) - coordinate(lane_digits, lane, axis) for axis in (slow, fast)}
    origin = {axis: fragment.origin[axis] + shift[axis] for axis in shift}
    return Fragment(Layout((*own, *further, *outer), (*across, *wave_digits)), dtype, origin, element)


def _nearest_registers(digits: Digits, fast: str, limit: int) -> tuple[Digits, Digits]:
    """Return up to `limit` registers that lie closest together, along `fast` first; and the digits for the rest."""
    inner, outer = list[Digit](), list[Digit]()
    for digit in sorted(digits, key=lambda digit: (digit.axis != fast, digit.step)):
        taken = math.gcd(digit.size, limit // count(inner))
        inner += [replace(digit, size=taken)] * (taken > 1)
        outer += [Digit(digit.axis, digit.size // taken, digit.step * taken)] * (taken < digit.size)
    return tuple(inner), tuple(outer)


def _registers_of(layout: Layout, inner: Digits, outer: Digits, part: int) -> list[int]:
    holder = {
        point: register for register, point in enumerate(zip(layout.offsets("m"), layout.offsets("n"), strict=True))
    }
    first_m, first_n = (coordinate(outer, part, axis) for axis in "mn")
    within = Layout(inner)
    return [holder[first_m + m, first_n + n] for m, n in zip(within.offsets("m"), within.offsets("n"), strict=True)]
