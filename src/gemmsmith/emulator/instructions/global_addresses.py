"""Which bytes of memory a vector access reaches: by a 64-bit address, or through a buffer descriptor."""

from collections.abc import Callable

import numpy as np

from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.decoder import I32, I64, U32, Decoder, Reader
from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.memory import Array
from gemmsmith.emulator.registers import M0, Register
from gemmsmith.emulator.steps import Unit

WHOLE = slice(None)
_SWIZZLE_BITS = 0xC0000000  # Of word 1.
_BUFFER_WORD_3 = {9: (0x00800000, 0), 10: (0x30800000, 0x30000000), 11: (0x30800000, 0x30000000)}  # Mask and value.

Part = tuple[slice, Array, Array]  # Some bytes of each lane's access, the lanes that get them, and their addresses.
Locator = Callable[[Cohort], list[Part]]


def _pointer(d: Decoder, index: int, size: int) -> tuple[Locator, int]:
    """Operand `index` is a 64-bit address, or an offset from the scalar base in the last operand."""
    limit, last = 2 ** (d.chip.global_offset_bits - 1), len(d.operands) - 1
    immediate = d.number("offset", -limit, limit - 1)
    scale = size if d.flag("scale_offset") else 1
    base = None if d.operand(last) == "off" else d.scalar(last, I64)
    d.register(index, "v", 1 if base else 2)
    read = d.words(index, (I32 if d.chip.generation == 12.5 else U32) if base else I64)

    def locate(c: Cohort) -> list[Part]:
        addresses = read(c).astype(I64) * scale + immediate + (base(c)[:, None] if base else 0)
        return [(WHOLE, c.enabled, addresses)]

    return locate, immediate


def _window(d: Decoder, first: int) -> Callable[[Cohort], tuple[Array, Array]]:
    """Return the base and the size of a raw buffer."""
    is_wide = d.chip.generation == 12.5
    mask, raw = _BUFFER_WORD_3[min(max(int(d.chip.generation), 9), 11)]

    def read(c: Cohort) -> tuple[Array, Array]:
        w0, w1, w2, w3 = c.s[first : first + 4, :, None].astype(I64)
        if d.chip.forgives_addresses and not is_wide:
            w1 &= ~_SWIZZLE_BITS
        if (is_other := (w3 >> 12 if is_wide else w1 >> 16 | w3 & mask ^ raw) != 0).any():
            raise c.place(Fault("unsupported", "the buffer descriptor is not a raw one with no stride"), is_other)
        if is_wide:
            return w0 | (w1 & (2**25 - 1)) << 32, w1 >> 25 | w2 << 7 | (w3 & 63) << 39
        return w0 | w1 << 32, w2

    return read


def _buffer(d: Decoder, index: int, size: int) -> tuple[Locator, int]:
    """Operands from `index` are the lane's offset, the descriptor and the wave's offset."""
    immediate = d.number("offset", 0, 2**d.chip.buffer_offset_bits - 1)
    lane_offset: Reader = d.words(index) if d.flag("offen") else lambda c: np.zeros((len(c), c.lanes), U32)
    if d.is_vector(index) != d.flag("offen"):
        raise Fault("bad operand", "a buffer access takes either a vector offset and offen, or off")
    window = _window(d, d.register(index + 1, "s", 4).first)
    wave_offset = d.scalar(index + 2)
    splits = size > 4 and d.chip.generation in (8, 9, 12.5) and "atomic" not in d.opcode
    is_in_doubt = d.chip.generation <= 9 and not d.chip.forgives_addresses

    def locate(c: Cohort) -> list[Part]:
        base, limit = window(c)
        own = (lane_offset(c) + U32(immediate)).astype(I64)
        offsets = own + wave_offset(c)[:, None]
        room, addresses = limit - offsets, base + offsets
        if (inside := room >= size).all():
            return [(WHOLE, c.enabled, addresses)]
        if is_in_doubt and (disputed := c.enabled & (room < min(size, 4)) & (limit - own >= 4)).any():
            detail = "only the scalar offset puts this access beyond its buffer, and gfx9 may not count that offset"
            raise c.place(Fault("out of bounds", detail), disputed)
        parts = [(WHOLE, c.enabled & inside, addresses)]
        if splits and (cut := c.enabled & ~inside & (room >= 4)).any():
            parts += [(slice(at, at + 4), cut & (room >= at + 4), addresses + at) for at in range(0, size - 4, 4)]
        return parts

    return locate, immediate


def _multicast(d: Decoder, locate: Locator, size: int) -> Locator:
    """The low half of M0 names the ranks of the cluster that make the same load."""
    d.require(d.chip.has_clusters)
    line = d.line
    d.register(Register("s", M0), "s", 1)

    def requested(c: Cohort) -> list[Part]:
        ((_, lanes, addresses),) = parts = locate(c)
        for row, mask in enumerate((c.s[M0] & 0xFFFF).tolist()):
            if mask and lanes[row].any():
                c.clusters.request(c, row, line, mask, (size, addresses[row, lanes[row]].tobytes()))
        return parts

    return requested


def locator(d: Decoder, index: int, size: int) -> tuple[Locator, int]:
    """Call it before asking for any data operand. Also gives the immediate offset."""
    d.step.unit, line = Unit.MEMORY, d.line
    locate, immediate = (_buffer if d.opcode.startswith("buffer") else _pointer)(d, index, size)
    locate = _multicast(d, locate, size) if d.opcode.startswith("cluster") else locate
    reads = d.step.reads
    if "async" not in d.opcode:  # The copy engine keeps its own operands for a replay.
        d.mark("translates")

    def checked(c: Cohort) -> list[Part]:
        if reads & c.undefined.suspects:
            c.undefined.require(c, reads, "the address", line)
        return locate(c)

    return checked, immediate
