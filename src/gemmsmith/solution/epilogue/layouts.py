"""Finding, in a layout, the two sums of a pair and the threads that hold one row or column.

Columns that lie `step` apart differ in one binary digit. Taking that digit out of a layout leaves a layout of places.
In `wgmma`'s accumulator of 256 columns, the halves are told apart by the top of the register digit:

    register=(n 2, m 2 by 8, n 32 by 8)      becomes      register=(n 2, m 2 by 8, n 16 by 8)

If a lane digit tells them apart, the two lanes first trade half of their registers, so that a register digit does.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gemmsmith.problem.epilogue.columns import Columns
from gemmsmith.targets import Digit, Layout
from gemmsmith.targets.layout import Digits


def cut_at(digits: Sequence[Digit], axis: str, *steps: int) -> Digits:
    """Return the same digits, with those split in two that reach across one of these steps and divide evenly there."""
    for step in steps:
        pieces: list[Digit] = []
        for digit in digits:
            end = digit.step * digit.size
            if digit.axis == axis and digit.step < step < end and step % digit.step == end % step == 0:
                pieces += [Digit(axis, step // digit.step, digit.step), Digit(axis, end // step, step)]
            else:
                pieces.append(digit)
        digits = pieces
    return tuple(digits)


def lane_bits(layout: Layout, lanes: int) -> list[Digit]:
    """Return what each bit of a lane's number moves, the lowest first. They end where a digit is not a power of two."""
    bits: list[Digit] = []
    for digit in layout.thread:
        while digit.size % 2 == 0 and 1 << len(bits) < lanes:
            bits.append(Digit(digit.axis, 2, digit.step))
            digit = Digit(digit.axis, digit.size // 2, digit.step * 2)
        if digit.size > 1:
            break
    return bits


@dataclass(frozen=True)
class Pairing:
    step: int  # From a column of the tile to its partner.
    places: Layout
    lane_mask: int = 0  # The lane that holds the partners, if it is another,
    traded: Digit = Digit("", 1)  # and the register digit that the two lanes trade along.

    def place_of(self, column: Any) -> Any:
        return column // (2 * self.step) * self.step + column % self.step


def pairing(layout: Layout, step: int, lanes: int) -> Pairing | None:
    """Find the pairs in a layout, or return None if the two sums of a pair lie in different waves."""
    pair = Digit("n", 2, step)
    register, thread = (list(cut_at(digits, "n", step, 2 * step)) for digits in (layout.register, layout.thread))
    found = Pairing(step, layout)
    if pair in register:
        register.remove(pair)
    else:
        even = [digit for digit in register if digit.size % 2 == 0]
        if not even or pair not in (bits := lane_bits(layout, lanes)):
            return None
        whole = max(even, key=lambda digit: digit.step)  # The furthest, so that runs of neighbours stay together.
        traded = replace(whole, size=2)
        register[register.index(whole)] = Digit(whole.axis, whole.size // 2, whole.step * 2)
        thread[thread.index(pair)] = traded
        found = replace(found, lane_mask=1 << bits.index(pair), traded=traded)

    def closed_up(digits: Sequence[Digit]) -> Digits:
        return tuple(
            replace(d, step=d.step // 2) if d.axis == "n" and d.step > step else d for d in digits if d.size > 1
        )

    return replace(found, places=Layout(closed_up(register), closed_up(thread)))


def with_pairs_first(digits: Digits, step: int) -> Digits:
    """Return the register digits in an order in which any leading run of them holds whole pairs."""
    pair, cut = Digit("n", 2, step), cut_at(digits, "n", step, 2 * step)
    return (pair, *(digit for digit in cut if digit != pair)) if pair in cut else digits


def lanes_along(layout: Layout, axis: str, lanes: int, extent: int) -> dict[int, Digit]:
    """Return, by its mask, each bit of a lane's number that moves along this axis within an aligned `extent`."""
    bits = enumerate(lane_bits(layout, lanes))
    return {1 << bit: digit for bit, digit in bits if digit.axis == axis and extent % (2 * digit.step) == 0}


def wave_digits(layout: Layout, axis: str, lanes: int, extent: int) -> list[Digit]:
    """Return the digits along which one wave reduces by itself, in a tile of that extent. The widest comes first."""
    own = (digit for digit in layout.register if digit.axis == axis and digit.size > 1)
    return sorted((*own, *lanes_along(layout, axis, lanes, extent).values()), key=lambda digit: -digit.step)


def holds_blocks(layout: Layout, length: int, lanes: int) -> bool:
    """Say whether each aligned run of that many columns lies within one wave."""
    digits = cut_at((*layout.register, *lane_bits(layout, lanes)), "n", length)
    reach = 1
    for digit in sorted((d for d in digits if d.axis == "n" and d.size > 1), key=lambda digit: digit.step):
        reach *= digit.size if digit.step == reach < length else 1
    return reach == length


def block_places(columns: Columns, length: int) -> int:
    """Return the places in a block of that many columns. It holds both parts of each, if they lie that close."""
    return length // 2 if 0 < columns.pairs < length else length


def is_separable(layout: Layout, columns: Columns) -> bool:
    """Say whether a register's column is that of the thread's origin plus a number that all threads share."""

    def runs() -> Iterator[int]:
        return (run for run in (columns.period, columns.pairs) if run > 0)

    digits = [digit for digit in cut_at(layout.register, "n", *runs()) if digit.axis == "n" and digit.size > 1]
    return all(d.step % run == 0 or run % (d.step * d.size) == 0 for d in digits for run in runs())
