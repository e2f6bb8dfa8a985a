"""An operand's tile in shared memory, and the bank conflicts of reaching it.

Rows of 64 halves are 128 bytes, so every row starts in the same bank. `pad=16, interval=128` moves
each row on by four banks; `swizzle=8` does the same with no space lost, by xoring the index of each
16-byte unit with the row's number. `swizzle=4` moves units of 32 bytes, and 2 of 64. Other swizzles are
lists of `flips`, which `swizzles` describes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import xor
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.arithmetic import is_power_of_two, round_up
from gemmsmith.problem import DType
from gemmsmith.problem.dtypes import Array
from gemmsmith.solution.folding import folded
from gemmsmith.targets import MAX_ACCESS_BYTES, Layout, Target
from gemmsmith.targets.layout import Vectors

BANK_ROW_BYTES = 128


class Flip(NamedTuple):
    """In every second run of `period` bytes, neighbouring units of `unit` bytes change places."""

    period: int
    unit: int


@dataclass(frozen=True, kw_only=True)
class SharedTile:
    dtype: DType
    axes: str  # Slowest first.
    lines: int
    line_length: int
    pad: int = 0  # Bytes inserted after every `interval` bytes.
    interval: int = 1  # With `swizzle`, the bytes after which its pattern steps.
    swizzle: int = 1
    flips: tuple[Flip, ...] = ()
    spare: int = 0  # Bytes after the last line, for the lanes of a copy that have nothing to bring.
    interleave: int = 1  # A line is this many values of K, taken in turn. `arranged` and `interleaved` allow for it.

    @property
    def line_bytes(self) -> int:
        return self.line_length * self.dtype.bytes

    @property
    def size(self) -> int:
        dense = self.lines * self.line_bytes + self.spare
        return round_up(dense + (dense - 1) // self.interval * self.pad, MAX_ACCESS_BYTES)

    @property
    def is_swizzled(self) -> bool:
        return self.swizzle > 1 or bool(self.flips)

    @property
    def unswizzled(self) -> "SharedTile":
        return replace(self, swizzle=1, flips=())

    @property
    def widest_access(self) -> int:
        limits = (self.pad, self.interval) if self.pad else ()
        return math.gcd(MAX_ACCESS_BYTES, self.line_bytes, *limits)

    def arranged(self, layout: Layout) -> Layout:
        """Return a layout of the operand, as a layout of this tile's lines."""
        if self.interleave == 1:
            return layout
        along = self.axes[1]
        return folded(layout.stretched(along, self.interleave), "k", self.interleave, (along, 1), ("k", 1))

    def interleaved(self, position: dict[str, Any]) -> dict[str, Any]:
        """Do for one position what `arranged` does for a layout."""
        (slow, fast), group = self.axes, self.interleave
        return {slow: position[slow] // group, fast: position[fast] * group + position[slow] % group}

    def swizzled(self, position: dict[str, Any]) -> dict[str, Any]:
        """Return the element that the swizzle puts where `position` would be without it."""
        offset = replace(self, pad=0).offset(position)
        return {self.axes[0]: offset // self.line_bytes, self.axes[1]: offset % self.line_bytes // self.dtype.bytes}

    def offset(self, position: dict[str, Any]) -> Any:
        """Return the bytes from the tile's start, for a position of ints, arrays or IR values."""
        dense = position[self.axes[0]] * self.line_bytes + position[self.axes[1]] * self.dtype.bytes
        if self.flips:
            return reduce(xor, (dense // period % 2 * unit for period, unit in self.flips), dense)
        if self.swizzle > 1:
            return dense ^ (dense // self.interval % self.swizzle * (BANK_ROW_BYTES // self.swizzle))
        return dense + dense // self.interval * self.pad if self.pad else dense

    def arrangements(self, pad: int | None, interval: int | None, least_interval: int = 1) -> Iterator["SharedTile"]:
        """Ways to avoid conflicts that respect what the solution fixes, those with simple addresses first."""
        line = self.line_bytes
        intervals = [line << n for n in range(4)] if interval is None else [interval or line]
        padded = [max(line, least_interval) << n for n in range(4)] if interval is None else intervals
        for size in (0, 8, 16, 32, 64, 128, 4) if pad is None else (self.dtype.bytes_of(pad),):
            if size % self.dtype.bytes == 0:
                yield from (replace(self, pad=size, interval=every) for every in (padded if size else padded[:1]))
        if pad is None and interval is None and is_power_of_two(line) and self.lines * line % BANK_ROW_BYTES == 0:
            yield from (replace(self, swizzle=8, interval=max(every, BANK_ROW_BYTES)) for every in intervals)
            yield from (replace(self, swizzle=units, interval=max(line, BANK_ROW_BYTES)) for units in (4, 2))


@dataclass(frozen=True)
class SharedAccess:
    """The threads of `layout` reading or writing their elements of `tile`, in vectors."""

    tile: SharedTile
    layout: Layout
    limit_bytes: int = MAX_ACCESS_BYTES

    @cached_property
    def vectors(self) -> Vectors:
        widest = min(self.tile.widest_access, self.limit_bytes) // self.tile.dtype.bytes
        return self.layout.vectors(self.tile.axes, min(self.layout.run(self.tile.axes[1]), max(1, widest)))

    @property
    def size(self) -> int:
        return self.vectors.width * self.tile.dtype.bytes

    def offsets(self, starts: Sequence[dict[str, int]]) -> Array:
        """Return the byte offset for each of these vectors (rows) in each thread (columns)."""
        threads = np.arange(self.layout.threads)
        position = {
            axis: np.array([start[axis] for start in starts])[:, None] + self.layout.origin(axis, threads)
            for axis in self.tile.axes
        }
        return np.broadcast_to(self.tile.offset(position), (len(starts), len(threads)))

    def is_in_lane_order(self, lanes: int) -> bool:
        """Say whether each access of each wave covers one range, lane after lane."""
        table = self.offsets(self.vectors.starts)
        return table.shape[1] % lanes == 0 and bool((np.diff(table.reshape(-1, lanes)) == self.size).all())

    def conflict_ways(self, target: Target, *, is_read: bool) -> float:
        """Passes through the banks for each one that a conflict-free access would take."""
        served = min(target.lanes, target.shared_banks * 4 // max(self.size, 4))
        groups = np.arange(target.lanes).reshape(-1, served)
        if is_read and self.size == MAX_ACCESS_BYTES and target.wide_read_lanes:
            groups = np.array(target.wide_read_lanes)
        units = np.sort(self.offsets(self.vectors.starts[:2])[:, groups] // max(self.size, 4), axis=-1)
        is_new = np.diff(units, axis=-1, prepend=-1) != 0  # Lanes that want the same word share one pass.
        columns = target.shared_banks * 4 // max(self.size, 4)
        hits = (units[..., None] % columns == np.arange(columns)) & is_new[..., None]
        return float(hits.sum(axis=-2).max(axis=-1).mean())

    def passes(self, target: Target, *, is_read: bool) -> float:
        """Return the cycles of the shared-memory pipe that one wave's accesses take.

        None takes less than one for 8 bytes.
        """
        each = target.lanes * max(self.size, 4) / (4 * target.shared_banks)
        return len(self.vectors.starts) * (each * self.conflict_ways(target, is_read=is_read) + 1)
