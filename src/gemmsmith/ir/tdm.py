"""Copies by the Tensor Data Mover, whose descriptor a wave builds for itself in scalar registers.

    rows = Dimension(size=16, extent=Bounded(rows_left, 16), stride=pitch)
    descriptor = Descriptor(address=corner, shared_address=0, unit_bytes=2, dimensions=(Dimension(64, 64), rows))
    move_tile(descriptor.words(), tiles, size=2048)
    wait(commit("copy"))

That brings 16 rows of 64 halves, with zeros for the rows past `rows_left`. No field can spill into its neighbour: a
number is checked, a 32-bit value states its bound, and a 64-bit one is cut to the 48 or 57 bits that address memory.
"""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from gemmsmith.errors import Unsupported
from gemmsmith.ir.builder import current
from gemmsmith.ir.core import I64, Operand, SharedBuffer, Value
from gemmsmith.ir.fold import as_value, extract
from gemmsmith.ir.memory import Cache
from gemmsmith.targets.tdm import FIELDS, GROUP_WORDS, PAD_BYTES, PAD_INTERVAL_BYTES, UNIT_BYTES

MAX_DIMENSIONS = 5
IMAGE_TYPE = 2


class Bounded(NamedTuple):
    """A 32-bit value from 0 to `largest`."""

    value: Operand
    largest: int


Setting = int | Bounded | Value


class Dimension(NamedTuple):
    size: Setting  # Of the tile.
    extent: Setting  # Of the tensor, from the tile's start. Beyond it, zeros are loaded.
    stride: Setting = 1  # Dimension 0 is always contiguous.


class Iteration(NamedTuple):
    """The tile is copied again `repeats` times, each a step further on both sides."""

    repeats: Setting
    shared_step: Setting
    global_step: Setting


@dataclass(frozen=True, kw_only=True)
class Descriptor:
    """Sizes, extents, strides and steps count units. Addresses and padding count bytes."""

    address: Setting
    shared_address: Setting
    unit_bytes: int
    dimensions: tuple[Dimension, ...]  # Fastest first.
    count: Setting = 1  # With 0, nothing is copied.
    receivers: Setting = 0  # A bit for each work-group of the cluster that asks for the same tile.
    pad: int = 0  # Skipped in shared memory after every `pad_interval` bytes.
    pad_interval: int = 0
    iteration: Iteration | None = None

    def __post_init__(self) -> None:
        most = 3 if self.iteration else MAX_DIMENSIONS
        if not 1 <= len(self.dimensions) <= most:
            raise Unsupported(f"this descriptor has room for {most} dimensions, not {len(self.dimensions)}")
        if self.unit_bytes not in UNIT_BYTES:
            raise Unsupported(f"a descriptor cannot count units of {self.unit_bytes} bytes; use 1, 2, 4 or 8")
        if self.pad and (self.pad not in PAD_BYTES or self.pad_interval not in PAD_INTERVAL_BYTES):
            raise Unsupported(
                f"a descriptor cannot pad {self.pad} bytes after every {self.pad_interval}; use a multiple of 4 up to "
                f"{PAD_BYTES[-1]}, after a power of two from {PAD_INTERVAL_BYTES[0]} to {PAD_INTERVAL_BYTES[-1]}"
            )

    def _fields(self) -> Iterator[tuple[str, Setting]]:
        yield from {"count": self.count, "shared_address": self.shared_address, "address": self.address}.items()
        yield from {"type": IMAGE_TYPE, "receivers": self.receivers}.items()
        yield "log2_unit", UNIT_BYTES.index(self.unit_bytes)
        if self.pad:
            yield from {"pads": 1, "pad_amount": PAD_BYTES.index(self.pad)}.items()
            yield "pad_interval", PAD_INTERVAL_BYTES.index(self.pad_interval)
        for number, (size, extent, stride) in enumerate(self.dimensions):
            yield from {f"size{number}": size, f"extent{number}": extent}.items()
            yield from {f"stride{number}": stride}.items() if number else ()
        if self.iteration:
            yield from {"iterates": 1, **self.iteration._asdict()}.items()

    def words(self) -> list[Value]:
        """Return the words of groups 0 and 1, and of 2 and 3 if it needs them."""
        groups = 4 if self.iteration or len(self.dimensions) > 2 else 2
        terms: list[list[Value]] = [[as_value(0)] for _ in range(sum(GROUP_WORDS[:groups]))]
        for name, setting in self._fields():
            position = FIELDS[name].first_bit
            for part, bits in _parts(name, setting):
                word, shift = divmod(position, 32)
                terms[word].append(part << shift)
                if shift + bits > 32:
                    terms[word + 1].append(part >> (32 - shift))
                position += 32
        # Constants first, so that they fold into one.
        return [functools.reduce(operator.or_, sorted(word, key=lambda term: term.const is None)) for word in terms]


def _parts(name: str, setting: Setting) -> list[tuple[Value, int]]:
    """Return a field's words, low first, and how many bits each may use."""
    bits = FIELDS[name].bits
    if isinstance(setting, Value):
        assert setting.type is I64
        assert bits > 32
        return [(extract(setting, 0), 32), (extract(setting, 1) & ((1 << (bits - 32)) - 1), bits - 32)]
    largest = setting.largest if isinstance(setting, Bounded) else setting
    if not 0 <= largest < 1 << bits:
        raise Unsupported(f"{name}={largest} does not fit the {bits} bits that a descriptor has for it")
    if isinstance(setting, Bounded):
        return [(as_value(setting.value), largest.bit_length())]
    return [(as_value((setting >> low) & (2**32 - 1)), min(32, bits - low)) for low in range(0, bits, 32)]


def move_tile(words: list[Value], buffer: SharedBuffer, size: int, cache: Cache = "") -> None:
    """The wave starts the copy that a descriptor's `words` name, into `buffer`. `commit("copy")` gives the token.

    `size` is the bytes that it usually moves, for the cycle model.
    """
    groups = [span for span in pairwise(accumulate(GROUP_WORDS, initial=0)) if span[0] < len(words)]
    current().emit("move_tile", words, buffer=buffer, groups=groups, size=size, cache=cache)
