"""How one tensor lies in memory.

A `Tensor` holds what a kernel is compiled for, and `Strides` what it is told at run time. A
row-major bf16 A is `Tensor(BF16, "mk")`, a bias along the columns `Tensor(F32, "n")`, and a scale
that is one number `Tensor(F32, "")`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from gemmsmith.arithmetic import alignment, is_power_of_two, larger, smaller, where
from gemmsmith.errors import InvalidInput
from gemmsmith.problem.dtypes import DType

MAX_ALIGN = 16
MAX_TILE = 1024  # No tile is longer on any axis.
NEAR_BYTES = 2**30  # A tile that spans fewer needs only 32-bit offsets.


@dataclass(frozen=True)
class Tensor:
    dtype: DType
    axes: str  # Slowest first.
    align: int = MAX_ALIGN  # Bytes that divide the address and every stride but the fastest.
    whole: int = MAX_ALIGN  # Bytes that divide the length of the fastest axis.
    strided: bool = False  # The fastest axis has a run-time stride too.
    far: bool = False  # A stride is negative, or so long that offsets within a tile need 64 bits.
    backwards: bool = False  # A stride is negative, or zero along an axis.

    def __post_init__(self) -> None:
        if not (is_power_of_two(self.align) and is_power_of_two(self.whole)):
            raise InvalidInput(f"align={self.align} and whole={self.whole} must each be a power of two, such as 16")

    @property
    def fastest(self) -> str:
        return self.axes[-1:]

    @property
    def aligned_elements(self) -> int:
        """The longest vector whose address is always a multiple of its size."""
        return 1 if self.strided else max(1, self.align // self.dtype.bytes)

    @property
    def whole_elements(self) -> int:
        """The longest vector that never straddles the end of the fastest axis."""
        return 1 if self.strided else max(1, self.whole // self.dtype.bytes)

    def serves(self, actual: "Tensor") -> bool:
        """Say whether a kernel compiled for this tensor is right for `actual`."""
        return (
            (self.dtype, self.axes) == (actual.dtype, actual.axes)
            and self.align <= actual.align
            and self.whole <= actual.whole
            and self.strided >= actual.strided
            and self.far >= actual.far
            and self.backwards >= actual.backwards
        )


@dataclass(frozen=True)
class Strides:
    """Bytes from one index to the next. An axis that the tensor lacks, or is broadcast along, has 0."""

    m: int = 0
    n: int = 0
    k: int = 0
    batch: int = 0

    def along(self, axis: str) -> int:
        stride: int = getattr(self, axis)
        return stride


def packed_strides(tensor: Tensor, sizes: Mapping[str, int], *, pad_to: int = 1) -> Strides:
    """Return the strides of a dense tensor whose rows are padded to a multiple of `pad_to` bytes."""
    steps, step = {}, tensor.dtype.bytes
    for axis in reversed(tensor.axes):
        steps[axis] = step
        step *= larger(sizes[axis], 1)
        step += -step % pad_to
    return Strides(**steps, batch=where(sizes["batch"] > 1, step, 0))


def tile_reach(axes: str, sizes: Mapping[str, int], strides: Strides) -> int:
    """Return the bytes that the largest tile spans."""
    return sum(where(sizes[axis] > 1, strides.along(axis), 0) * smaller(sizes[axis], MAX_TILE) for axis in axes)


def describe(dtype: DType, axes: str, sizes: Mapping[str, int], strides: Strides, address: int) -> Tensor:
    """Return the most demanding `Tensor` that memory of these stored sizes satisfies. `axes` is the order for a tie."""

    def slowness(axis: str) -> tuple[int, float]:
        stride = strides.along(axis)
        if sizes[axis] <= 1:
            return 1, 0  # Its stride is never used, so it may pass for the contiguous axis.
        return (0, 0) if stride == dtype.bytes else (2, abs(stride) or math.inf)

    if not dtype.is_sub_byte:  # Those are packed along the last of `axes`, whatever the strides.
        axes = "".join(sorted(axes, key=slowness, reverse=True))
    used = {axis: strides.along(axis) for axis in (*axes, "batch") if sizes[axis] > 1}
    fastest = axes[-1:]
    return Tensor(
        dtype,
        axes,
        align=alignment(MAX_ALIGN, address, *(stride for axis, stride in used.items() if axis != fastest)),
        whole=alignment(MAX_ALIGN, sizes[fastest] * dtype.bytes if axes else MAX_ALIGN),
        strided=used.get(fastest, dtype.bytes) != dtype.bytes,
        far=tile_reach(axes, sizes, strides) >= NEAR_BYTES or any(stride < 0 for stride in used.values()),
        backwards=any(stride < 0 or (stride == 0 and axis != "batch") for axis, stride in used.items()),
    )
