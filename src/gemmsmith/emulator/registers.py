"""How registers are numbered.

Scalar and vector registers share one numbering, so that any set of them is the bits of one integer.
"""

from collections.abc import Iterator
from typing import NamedTuple

VCC, TTMP, M0, NULL, EXEC, SCC = 106, 108, 124, 125, 126, 128
SCALARS = 129  # Vector registers are numbered from here.
BANK = 256  # The vector registers that an operand can name.
ACCUMULATORS = BANK  # In the vector file, a0 follows v255.
BANKED = 2 * BANK  # A kernel that has more than one bank keeps v0 to v1023 here, after a255.
SCALAR_BITS = (1 << SCALARS) - 1
EXEC_BITS, VCC_BITS = 3 << EXEC, 3 << VCC
NAMED = {
    "vcc_lo": VCC,
    "vcc_hi": VCC + 1,
    "m0": M0,
    "null": NULL,
    "exec_lo": EXEC,
    "exec_hi": EXEC + 1,
    "scc": SCC,
    **{f"ttmp{index}": TTMP + index for index in range(16)},
}
_NAMES = {number: name for name, number in NAMED.items()}


class Register(NamedTuple):
    file: str  # "s" or "v".
    first: int
    size: int = 1
    half: int | None = None  # Set by v1.l and v1.h.
    changes: str = ""  # Any of "-" (negate), "|" (magnitude) and "x" (sign-extend).

    @property
    def number(self) -> int:
        return self.first + (SCALARS if self.file == "v" else 0)

    @property
    def is_null(self) -> bool:
        return self.file == "s" and self.first == NULL

    @property
    def bits(self) -> int:
        return 0 if self.is_null else ((1 << self.size) - 1) << self.number


def numbers(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


def name_of(number: int) -> str:
    if number < SCALARS:
        return _NAMES.get(number, f"s{number}")
    index = number - SCALARS
    return f"v{index - BANKED}" if index >= BANKED else f"{'va'[index // BANK]}{index % BANK}"


def first_name(bits: int) -> str:
    return name_of(next(numbers(bits)))
