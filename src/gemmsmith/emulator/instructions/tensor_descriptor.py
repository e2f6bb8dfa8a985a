"""The descriptor of gfx1250's Tensor Data Mover, and the bytes that it moves.

It is four groups of 4, 8, 4 and 4 scalar registers, of which a plain 2-D copy names the first two. A tile has up to
five dimensions. Dimension 0 is contiguous, and everything but the addresses and the padding counts elements.
"""

from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.lds import WIDEST
from gemmsmith.emulator.memory import Array

GROUP_WORDS = (4, 8, 4, 4)
_MAX_ITERATIONS = 256
_MAX_BYTES = 2**22  # Iterations may write one place many times.
_FIELDS = {  # Group, first bit and width. Every bit belongs to one.
    "count": (0, 0, 2),
    "reserved_low": (0, 2, 28),
    "wide_indices": (0, 30, 1),
    "gathers": (0, 31, 1),
    "lds_address": (0, 32, 32),
    "address": (0, 64, 57),
    "reserved_high": (0, 121, 5),
    "type": (0, 126, 2),
    "mask": (1, 0, 16),
    "log2_element": (1, 16, 2),
    "signals": (1, 18, 1),
    "iterates": (1, 19, 1),
    "pads": (1, 20, 1),
    "early_timeout": (1, 21, 1),  # How long a multicast waits for its peers, which changes no result.
    "pad_interval": (1, 22, 3),
    "pad_amount": (1, 25, 7),
    "barrier": (1, 32, 16),
    "extent0": (1, 48, 32),
    "extent1": (1, 80, 32),
    "tile0": (1, 112, 16),
    "tile1": (1, 128, 16),
    "tile2": (1, 144, 16),
    "stride1": (1, 160, 48),
    "stride2": (1, 208, 48),
    "extent2": (2, 0, 32),
    "extent3": (2, 32, 32),  # Or the LDS increment.
    "stride3": (2, 64, 48),  # Or the global increment.
    "tile3": (2, 112, 16),  # Or the iterations, less one.
    "stride4": (3, 0, 48),
    "extent4": (3, 48, 32),
    "tile4": (3, 80, 16),
    "reserved_last": (3, 96, 32),
}
_ADDRESS_BITS = sum(((1 << width) - 1) << first for _, first, width in (_FIELDS["address"], _FIELDS["lds_address"]))

Groups = tuple[int, ...]  # Each of the four as one integer.


class Axis(NamedTuple):
    indices: range | tuple[int, ...]
    extent: int
    stride: int


class Tile(NamedTuple):
    """What is read, and how it is laid down."""

    element_bytes: int
    axes: tuple[Axis, ...]
    iterations: int = 1
    increment: int = 0
    lds_increment: int = 0
    pad_interval_bytes: int = 0
    pad_bytes: int = 0

    @property
    def size(self) -> int:
        return self.element_bytes * prod(len(axis.indices) for axis in self.axes) * self.iterations

    @property
    def widest_piece(self) -> int:
        """The most bytes that are always adjacent on both sides, and all inside the extents or all outside."""
        row = self.axes[0]
        origins = (origin[0] for origin in self.origins())
        elements = gcd(
            len(row.indices), self.lds_increment, *(min(row.extent - at, len(row.indices)) for at in origins)
        )
        return gcd(elements * self.element_bytes, self.pad_interval_bytes, WIDEST)

    def origins(self) -> list[list[int]]:
        """Return where in the tensor each iteration starts. The extents count from the first."""
        if self.iterations == 1:
            return [[0] * len(self.axes)]
        strided = [(axis.stride, n) for n, axis in enumerate(self.axes) if n and axis.stride and axis.extent > 1]
        origins = [[turn * self.increment, *[0] * (len(self.axes) - 1)] for turn in range(self.iterations)]
        for origin in origins:
            for stride, n in sorted(strided, reverse=True):
                origin[n], origin[0] = divmod(origin[0], stride)
        return origins


class Descriptor(NamedTuple):
    address: int
    lds_address: int
    tile: Tile
    mask: int  # The ranks of the cluster that load the same tile.
    barrier: int | None  # The LDS address at which it arrives when it is done.


class Pieces(NamedTuple):
    """One entry for each piece of a tile, as offsets in bytes."""

    in_lds: Array
    in_memory: Array
    is_inside: Array


def _gathered(f: dict[str, int], groups: Groups) -> tuple[Axis, ...]:
    rows = np.frombuffer((groups[2] | groups[3] << 128).to_bytes(32, "little"), f"<u{2 << f['wide_indices']}")
    if f["tile1"] > len(rows):
        raise Fault("bad descriptor", f"a gather has room for {len(rows)} row numbers, not {f['tile1']}")
    return Axis(range(f["tile0"]), f["extent0"], 1), Axis(
        tuple(rows[: f["tile1"]].tolist()), f["extent1"], f["stride1"]
    )


def _tile(f: dict[str, int], groups: Groups) -> Tile:
    element_bytes = 1 << f["log2_element"]
    if f["gathers"]:
        return Tile(element_bytes, _gathered(f, groups))
    if f["wide_indices"] or f["reserved_last"]:
        raise Fault("bad descriptor", "outside a gather, bit 30 of group 0 and the last word of group 3 must be 0")
    if not f["tile0"]:
        return Tile(element_bytes, (Axis(range(0), 0, 1),))
    sizes = [0 if n == 3 and f["iterates"] else f[f"tile{n}"] for n in range(5)]
    rank = np.count_nonzero(sizes)
    if any(sizes[rank:]):
        raise Fault("bad descriptor", f"the tile's sizes are {sizes}, but only the last ones may be 0")
    axes = tuple(Axis(range(sizes[n]), f[f"extent{n}"], f[f"stride{n}"] if n else 1) for n in range(rank))
    if not f["iterates"]:
        return Tile(element_bytes, axes)
    if rank < 2 or f["tile3"] >= _MAX_ITERATIONS:
        detail = f"iterate mode repeats a tile of 2 or 3 dimensions up to {_MAX_ITERATIONS} times"
        raise Fault("bad descriptor", f"{detail}, not one of {rank} for {f['tile3'] + 1}")
    return Tile(element_bytes, axes, f["tile3"] + 1, f["stride3"], f["extent3"])


def _field(groups: Groups, name: str) -> int:
    group, first, width = _FIELDS[name]
    return groups[group] >> first & ((1 << width) - 1)


def decode(groups: Groups, *, is_load: bool) -> Descriptor | None:
    """A descriptor that is switched off gives None."""
    rest = _decode_but_addresses((groups[0] & ~_ADDRESS_BITS, *groups[1:]), is_load)
    return rest and Descriptor(_field(groups, "address"), _field(groups, "lds_address"), *rest)


@lru_cache(maxsize=1024)
def _decode_but_addresses(groups: Groups, is_load: bool) -> tuple[Tile, int, int | None] | None:
    f = {name: _field(groups, name) for name in _FIELDS}
    if not f["count"]:
        return None
    if f["count"] != 1 or f["type"] != 2 or f["reserved_low"] or f["reserved_high"]:
        raise Fault("bad descriptor", "group 0 needs a count of 0 or 1, type 2, and zeros in its reserved bits")
    tile = _tile(f, groups)
    if tile.size > _MAX_BYTES:
        raise Fault("out of bounds", f"a tile of {tile.size} bytes is far larger than LDS")
    if f["pads"] and is_load:  # A store reads LDS densely.
        tile = tile._replace(pad_interval_bytes=8 << f["pad_interval"], pad_bytes=4 * (f["pad_amount"] + 1))
    barrier = 8 * f["barrier"] if f["signals"] else None
    return tile, f["mask"] if is_load else 0, barrier


@lru_cache(maxsize=256)
def pieces(tile: Tile, piece_bytes: int) -> Pieces:
    """`piece_bytes` divides the tile's widest piece."""
    # Dimension 0 counts bytes here, so that a piece may be wider or narrower than an element.
    size, (row, *others) = tile.element_bytes, tile.axes
    origins = np.array(tile.origins())
    in_row = np.arange(0, len(row.indices) * size, piece_bytes)
    in_memory, is_inside = in_row, in_row < (row.extent - origins[:, :1]) * size
    for n, axis in enumerate(others, 1):
        indices = np.array(axis.indices, np.int64)
        in_memory = (indices[:, None] * axis.stride * size + in_memory).ravel()
        is_inside = (indices < axis.extent - origins[:, n, None])[..., None] & is_inside[:, None]
        is_inside = is_inside.reshape(tile.iterations, len(in_memory))
    turns = np.arange(tile.iterations)[:, None] * size
    in_lds = (np.arange(len(in_memory)) * piece_bytes + turns * tile.lds_increment).ravel()
    if tile.pad_bytes:
        in_lds += in_lds // tile.pad_interval_bytes * tile.pad_bytes
    return Pieces(in_lds, (in_memory + turns * tile.increment).ravel(), is_inside.ravel())
