"""Which thread loads which vectors of an operand's tile.

Threads lie side by side along the contiguous axis, and the loads stack across it. Two waves of four
lanes, on eight lines of two vectors, take these lines in their first load:

    wave_separate=0:  0 0 1 1 | 2 2 3 3
    wave_separate=1:  0 0 1 1 | 4 4 5 5
    wave_separate=2:  0 0 2 2 | 1 1 3 3
"""

import math
from dataclasses import dataclass
from functools import cached_property

from gemmsmith.arithmetic import ceil_div
from gemmsmith.targets import Digit, Layout


@dataclass(frozen=True, kw_only=True)
class LoadPattern:
    axes: str  # Slowest first.
    lines: int
    line_length: int
    width: int  # Neighbouring elements that one thread takes.
    threads: int
    lanes: int
    loads_coalesced: int
    wave_separate: int
    transposed_width: int  # Where shared memory has the other order: the lines that one write can take.

    @property
    def line_vectors(self) -> int:
        return self.line_length // self.width

    @property
    def across(self) -> int:
        """Threads in one line."""
        if self.loads_coalesced:
            return self.line_vectors // self.loads_coalesced
        return math.gcd(self.line_vectors, self.lanes if self.wave_separate else self.threads)

    @property
    def waves(self) -> int:
        return self.threads // self.lanes

    @property
    def down(self) -> int:
        """Lines in one load."""
        if self.wave_separate:  # Lanes that a wave has no line for repeat the others.
            return self.waves * math.gcd(self.lanes // self.across, self.lines // self.waves)
        return self.threads // self.across

    @property
    def is_even(self) -> bool:
        """Otherwise some threads are spare in every load, or the last load reaches past the tile."""
        return self.threads % self.across == 0 and self.lines % self.down == 0

    @cached_property
    def layout(self) -> Layout:
        (slow, fast), width, across = self.axes, self.width, self.across
        stacked, waves = ceil_div(self.lines, self.down), self.waves
        # A thread takes neighbouring lines if it must transpose them.
        block = math.gcd(stacked, self.transposed_width) if self.is_even else 1
        step, in_wave = self.down * block, max(1, self.down // waves)
        spare = Digit("", self.lanes // across // in_wave)
        threads = [Digit(slow, ceil_div(self.threads, across), block)]
        if self.wave_separate == 1:
            step = in_wave * block
            threads = [Digit(slow, in_wave, block), spare, Digit(slow, waves, self.lines // waves)]
        elif self.wave_separate == 2:
            threads = [Digit(slow, in_wave, waves * block), spare, Digit(slow, waves, block)]
        return Layout(
            register=(
                Digit(fast, width),
                Digit(fast, self.line_vectors // across, width * across),
                Digit(slow, block),
                Digit(slow, stacked // block, step),
            ),
            thread=(Digit(fast, across, width), *threads),
        )
