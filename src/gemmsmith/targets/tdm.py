"""The descriptor of the Tensor Data Mover, as facts. `ir.tdm` fills one in.

The positions are those on which TensileLite, Triton, MLIR and Composable Kernel agree. Groups are laid end to end
here: group 0 is words 0 to 3, group 1 words 4 to 11, group 2 words 12 to 15, and group 3 words 16 to 19.
"""

from typing import NamedTuple

GROUP_WORDS = (4, 8, 4, 4)
UNIT_BYTES = (1, 2, 4, 8)
PAD_BYTES = range(4, 512 + 1, 4)
PAD_INTERVAL_BYTES = tuple(8 << power for power in range(8))
MAX_ITERATIONS = 256


class Field(NamedTuple):
    first_bit: int
    bits: int


def _at(group: int, word: int, bit: int, bits: int) -> Field:
    return Field(32 * (sum(GROUP_WORDS[:group]) + word) + bit, bits)


FIELDS = {
    "count": _at(0, 0, 0, 2),
    "shared_address": _at(0, 1, 0, 32),
    "address": _at(0, 2, 0, 57),
    "type": _at(0, 3, 30, 2),
    "receivers": _at(1, 0, 0, 16),
    "log2_unit": _at(1, 0, 16, 2),
    "iterates": _at(1, 0, 19, 1),
    "pads": _at(1, 0, 20, 1),
    "pad_interval": _at(1, 0, 22, 3),
    "pad_amount": _at(1, 0, 25, 7),
    "extent0": _at(1, 1, 16, 32),
    "extent1": _at(1, 2, 16, 32),
    "size0": _at(1, 3, 16, 16),
    "size1": _at(1, 4, 0, 16),
    "size2": _at(1, 4, 16, 16),
    "stride1": _at(1, 5, 0, 48),
    "stride2": _at(1, 6, 16, 48),
    "extent2": _at(2, 0, 0, 32),
    "extent3": _at(2, 1, 0, 32),
    "stride3": _at(2, 2, 0, 48),
    "size3": _at(2, 3, 16, 16),
    "stride4": _at(3, 0, 0, 48),
    "extent4": _at(3, 1, 16, 32),
    "size4": _at(3, 2, 16, 16),
    # In iterate mode, these take the place of dimension 3.
    "shared_step": _at(2, 1, 0, 32),
    "global_step": _at(2, 2, 0, 48),
    "repeats": _at(2, 3, 16, 8),
}
