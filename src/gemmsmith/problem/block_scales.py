"""One scale for each block of an operand: the product is the sum of (scale_a * a) * (scale_b * b).

BlockScales(Tensor(E8M0, "mk"), depth=32)               # A in an MX format.
BlockScales(Tensor(F32, "nk"), depth=128, rows=128)     # B as DeepSeek-V3 stores its weights.
"""

from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith.arithmetic import ceil_div, is_power_of_two
from gemmsmith.errors import InvalidInput, unknown
from gemmsmith.problem.dtypes import BF16, E4M3, E8M0, F16, F32, U8, DType
from gemmsmith.problem.tensor import Tensor


class Scaling(NamedTuple):
    dtype: DType
    depth: int
    rows: int


WHOLE_ROW = 2**30  # The depth of a block that takes all of K.
GROUPS = {"1x32": 32, "1x64": 64, "1x128": 128, "1x256": 256, "row": WHOLE_ROW}  # Of integers.
GROUP_SCALE_TYPES = (BF16, F16, F32)
SCALINGS = {
    "mx": Scaling(E8M0, 32, 1),
    "1x128": Scaling(F32, 128, 1),
    "128x128": Scaling(F32, 128, 128),
    "row": Scaling(F32, WHOLE_ROW, 1),
    "nv": Scaling(E4M3, 16, 1),
    **{f"int {name}": Scaling(BF16, depth, 1) for name, depth in GROUPS.items()},  # Or any of GROUP_SCALE_TYPES.
}


@dataclass(frozen=True)
class BlockScales:
    tensor: Tensor  # It has its operand's axes, counted in blocks. The last block of an axis may be cut short.
    depth: int  # Elements of K that share a scale.
    rows: int = 1  # Rows of A, or columns of B, that share it.
    interleave: int = 1  # With 4, memory is [block // 4][row][block % 4], and the stored row is 4 * row + block % 4.
    # The entries that fill up the last four, past the end of K, may hold anything.
    dequantized: bool = False  # They scale the elements, as `problem.weights` says, rather than the sums.
    zeros: Tensor | None = None  # A u8 zero point for each block, in a tensor called "a_zeros" or "b_zeros".
    shuffled: bool = False  # They lie as `problem.shuffles` says.

    def __post_init__(self) -> None:
        if self.tensor.dtype not in (E8M0, E4M3, *GROUP_SCALE_TYPES):
            raise InvalidInput(f"block scales are e8m0, e4m3, f16, bf16 or f32, not {self.tensor.dtype}; convert them")
        if self.zeros and self.zeros.dtype is not U8:
            raise InvalidInput(f"zero points are u8, not {self.zeros.dtype}; convert them")
        if self.dequantized and self.interleave != 1:
            raise InvalidInput("an operand that is dequantised takes its scales in plain order; use interleave=1")
        if not (is_power_of_two(self.depth) and is_power_of_two(self.rows) and self.depth >= 16):
            raise InvalidInput(
                f"a block of {self.rows} x {self.depth} cannot be scaled; use powers of two, and 16 or more along K"
            )
        if self.shuffled and not (self.is_mx and self.interleave == 1):
            raise InvalidInput("only MX scales can be shuffled, and they are then not interleaved; use the plain order")
        if self.interleave != 1 and not (self.interleave == 4 and self.is_mx and self.tensor.fastest != "k"):
            raise InvalidInput(f"interleave={self.interleave} must be 1, or 4 for MX scales whose slow axis is K")

    @property
    def is_mx(self) -> bool:
        return (self.tensor.dtype, self.depth, self.rows) == SCALINGS["mx"]

    def block(self, axis: str) -> int:
        return self.depth if axis == "k" else self.rows

    def stored_size(self, axis: str, size: int) -> int:
        blocks = ceil_div(size, self.block(axis))
        return ceil_div(blocks, self.interleave) if axis == "k" else blocks * self.interleave


def named_scales(name: str, side: str) -> BlockScales:
    """Return the scales, in the order that `quantize` lays them out."""
    if name not in SCALINGS:
        raise unknown("scaling", name, SCALINGS)
    (dtype, depth, rows), free = SCALINGS[name], "m" if side == "a" else "n"
    return BlockScales(Tensor(dtype, free + "k" if name in ("mx", "nv", "128x128") else "k" + free), depth, rows)
