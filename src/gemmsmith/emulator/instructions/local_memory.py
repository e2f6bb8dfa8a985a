"""LDS loads and stores, and the lane exchanges that go through its crossbar."""

import re
from collections.abc import Callable

import numpy as np

from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.counters import Ticket
from gemmsmith.emulator.decoder import U8, U32, Decoder, Reader, implements
from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.instructions.transposes import (
    BYTES_OF_WAVE32,
    BYTES_OF_WAVE64,
    HALVES_OF_WAVE32,
    HALVES_OF_WAVE64,
    transposing_loader,
)
from gemmsmith.emulator.instructions.widths import WIDTHS, Load, Store, Width, loader, storer
from gemmsmith.emulator.lds import Access
from gemmsmith.emulator.memory import Array
from gemmsmith.emulator.registers import M0, Register
from gemmsmith.emulator.steps import Run, Unit

_PAIRED = [f"2{stride}_b{bits}" for stride in ("", "st64") for bits in (32, 64)]
_TRANSPOSES = {
    "ds_read_b64_tr_b16": HALVES_OF_WAVE64,
    "ds_read_b64_tr_b8": BYTES_OF_WAVE64,
    "ds_read_tr16_b128": HALVES_OF_WAVE32,
    "ds_read_tr8_b64": BYTES_OF_WAVE32,
}


def _immediates(d: Decoder) -> tuple[Width, list[int]]:
    name = d.opcode.removeprefix("ds_read").removeprefix("ds_write")
    if name not in _PAIRED:
        return WIDTHS[name[1:]], [d.number("offset", 0, 0xFFFF)]
    width = WIDTHS[name[-3:]]
    return width, [d.number(f"offset{i}", 0, 0xFF) * width.size * (64 if "st64" in name else 1) for i in (0, 1)]


def _locator(d: Decoder, index: int, size: int, *, is_read: bool) -> Callable[[Cohort, int], Array]:
    d.step.unit, d.step.queue = Unit.LDS, "lds"
    address = d.register(index, "v", 1)
    line = d.line
    align = 8 if d.opcode in _TRANSPOSES else 1
    if d.chip.generation == 8 or d.chip.is_rdna1:
        align = 16 if size == 12 else size
    limit = d.register(Register("s", M0), "s", 1) if d.chip.generation == 8 else None

    def locate(c: Cohort, immediate: int) -> Array:
        if address.bits & c.undefined.suspects:
            c.undefined.require(c, address.bits, "the address", line)
        offsets = c.v[address.first] + U32(immediate)
        if limit:
            c.undefined.require(c, limit.bits, "the limit of LDS", line)
            if (dropped := c.enabled & (offsets >= c.s[M0, :, None])).any():
                raise c.place(Fault("out of bounds", "this chip drops an LDS access at or beyond M0"), dropped)
        if c.lds.on_access:
            c.lds.on_access(line, offsets, c.enabled, size, is_read)
        return c.lds.locate(c, offsets, size, c.active, align)

    return locate


def _joined(reads: list[tuple[Array, Array | None]]) -> tuple[Array, Array | None]:
    if len(reads) == 1:
        return reads[0]
    whole = np.concatenate([data for data, _ in reads], axis=2)
    if all(doubt is None for _, doubt in reads):
        return whole, None
    return whole, np.concatenate([np.zeros_like(data) if doubt is None else doubt for data, doubt in reads], axis=2)


def _reading(d: Decoder, size: int, immediates: list[int], load: Load) -> Run:
    locate, line, results = _locator(d, 1, size, is_read=True), d.line, d.step.writes

    def run(c: Cohort) -> None:
        ticket = c.counters.issue("lds", line, results)
        load(c, *_joined([c.lds.read(c, Access(line, ticket, size, locate(c, at), None)) for at in immediates]))

    return run


@implements(*(f"ds_read_{name}" for name in WIDTHS), *(f"ds_read{name}" for name in _PAIRED))
def _read(d: Decoder) -> Run:
    width, immediates = _immediates(d)
    return _reading(d, width.size, immediates, loader(d, 0, width._replace(size=width.size * len(immediates))))


@implements(*_TRANSPOSES)
def _read_transposed(d: Decoder) -> Run:
    transpose = _TRANSPOSES[d.opcode]
    return _reading(d, transpose.size, [d.number("offset", 0, 0xFFFF)], transposing_loader(d, transpose))


@implements(*(f"ds_write_{name}" for name in WIDTHS), *(f"ds_write{name}" for name in _PAIRED))
def _write(d: Decoder) -> Run:
    (width, immediates), line = _immediates(d), d.line
    locate = _locator(d, 0, width.size, is_read=False)
    stores = [(storer(d, index, width), immediate) for index, immediate in enumerate(immediates, 1)]

    def run(c: Cohort) -> None:
        ticket = c.counters.issue("lds", line)
        for store, immediate in stores:
            data, doubt = store(c)
            c.lds.write(c, Access(line, ticket, width.size, locate(c, immediate), data), doubt)

    return run


def _exchanging(d: Decoder, store: Store, sources: Reader) -> Run:
    """Each lane takes the word of its source lane, or 0 if that lane is off."""
    d.step.unit, d.step.queue = Unit.LDS, "lds"
    load, line, results = loader(d, 0, Width(4)), d.line, d.step.writes

    def run(c: Cohort) -> Ticket:
        lanes, (data, doubt) = sources(c)[..., None].astype(int), store(c)

        def moved(values: Array) -> Array:
            return np.take_along_axis(np.where(c.enabled[..., None], values, U8(0)), lanes, axis=1)

        load(c, moved(data), None if doubt is None else moved(doubt))
        return c.counters.issue("lds", line, results)

    return run


@implements("ds_bpermute_b32")
def _permute(d: Decoder) -> Run:
    address = d.register(1, "v", 1)
    immediate = d.number("offset", 0, 0xFFFF)
    line = d.line
    reach = 32 if d.chip.generation in (10, 11) else d.lanes  # These serve each half of a wave of 64 by itself.

    def sources(c: Cohort) -> Array:
        c.undefined.require(c, address.bits, "the address", line)
        lanes: Array = (c.v[address.first] + immediate) // 4 % reach + np.arange(c.lanes) // reach * reach
        return lanes

    return _exchanging(d, storer(d, 2, Width(4)), sources)


@implements("ds_swizzle_b32")
def _swizzle(d: Decoder) -> Run:
    lane, text = np.arange(d.lanes)[None, :], d.text("offset").replace(" ", "")
    if match := re.fullmatch(r"swizzle\(SWAP,(1|2|4|8|16)\)", text):
        sources = lane ^ int(match[1])
    elif text.startswith("swizzle") or (word := d.number("offset", 0, 0xFFFF)) >> 15:
        raise Fault("unsupported", "ds_swizzle_b32 takes only swizzle(SWAP, n) or the bit-mask form as a number")
    else:
        sources = lane & 32 | ((lane & word | word >> 5) ^ word >> 10) & 31
    return _exchanging(d, storer(d, 1, Width(4)), lambda c: sources)
