"""A block of scratch memory on any GPU. Each vendor's `workspace` decides whose it is, and when it goes.

A block starts with the arrival counters, which are zeroed once: every kernel leaves them at zero.
"""

from typing import NamedTuple

from gemmsmith.arithmetic import round_up

COUNTER_GRAIN, SCRATCH_GRAIN = 2**16, 2**21
# Nothing says when a stream is destroyed, so past this many the block that was made longest ago goes.
# PyTorch alone deals out 32 streams beside the default one.
MAX_STREAMS = 128


class Block(NamedTuple):
    counters: int
    counter_bytes: int
    scratch_bytes: int

    @property
    def scratch(self) -> int:
        return self.counters + self.counter_bytes

    def holds(self, counter_bytes: int, scratch_bytes: int) -> bool:
        return self.counter_bytes >= counter_bytes and self.scratch_bytes >= scratch_bytes


def grown(counter_bytes: int, scratch_bytes: int, outgrown: Block | None = None) -> tuple[int, int]:
    """The sizes for a new block. Neither part shrinks, so two kinds of call do not keep replacing each other's."""
    least = outgrown or Block(0, COUNTER_GRAIN, 0)
    return (
        round_up(max(counter_bytes, least.counter_bytes), COUNTER_GRAIN),
        round_up(max(scratch_bytes, least.scratch_bytes), SCRATCH_GRAIN),
    )
