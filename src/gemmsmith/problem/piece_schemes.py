"""Ways of writing an f32 number as a sum of 16-bit pieces, so that the tensor cores can multiply it.

With two pieces, a = a0 + a1 and b = b0 + b1, where a1 is what rounding a to 16 bits lost. Then

    a b  =  a1 b0 + a0 b1 + a0 b0,     less a1 b1, which is too small to matter.
"""

from dataclasses import dataclass
from typing import Literal

from gemmsmith.problem.dtypes import BF16, F16, DType

SchemeName = Literal["", "bf16x3", "bf16x6", "f16x3"]
TERM_MULTIPLE = 64  # Each term starts on a cache line. Zeros fill the gap before it.
PEAK_EXPONENT = 14  # A scaled row's largest magnitude is below 2^15, and at least 2^13.


@dataclass(frozen=True)
class Scheme:
    dtype: DType
    pieces: int
    is_scaled: bool = False  # The type's range is short, so each row is first scaled by a power of two.

    @property
    def terms(self) -> list[tuple[int, int]]:
        """The pieces of A and of B whose products are summed, the smallest products first."""
        return [(order - b, b) for order in reversed(range(self.pieces)) for b in range(order + 1)]

    @property
    def relative_error(self) -> float:
        """The most that one product loses: what the pieces leave of each factor, and the terms that are dropped."""
        return (self.pieces + 1) * self.dtype.unit_roundoff**self.pieces

    @property
    def least_step(self) -> float:
        """The most that a small factor loses: as a share of its row's largest, if that is scaled. Chips may flush."""
        return 2.0 ** (1 - self.dtype.exponent_bias - (PEAK_EXPONENT - 1) * self.is_scaled)


SCHEMES = {"bf16x3": Scheme(BF16, 2), "bf16x6": Scheme(BF16, 3), "f16x3": Scheme(F16, 2, is_scaled=True)}
