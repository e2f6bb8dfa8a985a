"""Kernel arguments that depend on an address, which only the runtime knows."""

from dataclasses import dataclass

MAX_ELEMENT_BYTES = 8  # Of a descriptor. A wider element counts as several.


@dataclass(frozen=True)
class Ref:
    name: str
    offset: int = 0


@dataclass(frozen=True, kw_only=True)
class TensorMap:
    """A copy-engine descriptor. Dimensions come fastest first."""

    base: Ref
    element_bytes: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # Bytes, for every dimension but the first.
    box: tuple[int, ...]
    promotion_bytes: int = 256  # What L2 fetches from DRAM for each line that misses: 128 or 256.

    @property
    def swizzle_bytes(self) -> int:
        return self.box[0] * self.element_bytes


Argument = int | float | Ref | TensorMap
