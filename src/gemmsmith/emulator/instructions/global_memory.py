"""Scalar loads, and loads, stores, atomics and cache control through buffer descriptors or 64-bit addresses."""

from collections.abc import Callable

import numpy as np

from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.counters import Ticket
from gemmsmith.emulator.decoder import I32, I64, U8, U32, Decoder, Reader, implements
from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.instructions.atomics import ATOMICS
from gemmsmith.emulator.instructions.widths import WIDTHS, Width, loader, storer
from gemmsmith.emulator.lds import Access
from gemmsmith.emulator.memory import Array
from gemmsmith.emulator.ordering import Transfer
from gemmsmith.emulator.registers import M0, Register
from gemmsmith.emulator.steps import Run, Unit

_SCALAR_WORDS = {name: n for n in (1, 2, 3, 4, 8, 16) for name in ("dword" if n == 1 else f"dwordx{n}", f"b{32 * n}")}
_ALL = slice(None)
_BUFFER_WORD_3 = {9: (0x00800000, 0), 10: (0x30800000, 0x30000000), 11: (0x30800000, 0x30000000)}  # Mask and value.

Part = tuple[slice, Array, Array]  # Some bytes of each lane's access, the lanes that get them, and their addresses.
Locator = Callable[[Cohort], list[Part]]


def _is_coherent(d: Decoder, *, is_atomic: bool = False) -> bool:
    """Whether it is of device scope. The other cache bits change no result."""
    for name in ("glc", "slc", "dlc", "scc", "sc0", "sc1", "nt", "th", "scope", "nv"):
        d.flag(name)
    if d.chip.generation >= 12:
        return d.text("scope") in ("SCOPE_DEV", "SCOPE_SYS")
    return is_atomic or d.flag("sc1" if d.chip.cdna > 2 else "glc")


@implements(*(f"s_load_{name}" for name in _SCALAR_WORDS))
def _scalar_load(d: Decoder) -> Run:
    d.step.unit, line = Unit.SCALAR_LOAD, d.line
    result, base = d.register(0, "s", _SCALAR_WORDS[d.opcode[7:]], written=True), d.scalar(1, I64)
    limit = 2 ** (23 if d.chip.generation >= 12 else 20)
    is_constant = len(d.operands) < 3 or isinstance(d.operand(2), int)
    immediate = d.immediate(2, -limit, limit - 1) if is_constant and len(d.operands) > 2 else 0
    immediate, offset = immediate + d.number("offset", -limit, limit - 1), None if is_constant else d.scalar(2)
    coherent, reads = _is_coherent(d) or d.flag("glc"), d.step.reads

    def run(c: Cohort) -> None:
        c.undefined.require(c, reads, "the address", line)
        addresses = base(c) + immediate + (offset(c) if offset else 0)
        if (misaligned := addresses % 4 != 0).any():
            raise c.place(Fault("misaligned", "a scalar load drops the low two bits of its address"), misaligned)
        ticket = c.counters.issue("scalar", line, result.bits)
        transfer = Transfer(line, ticket, np.ones((len(c), 1), bool), addresses, 4 * result.size, coherent)
        c.s[result.first : result.first + result.size] = c.memory.read(c, transfer).view(U32).T
        c.undefined.loaded(c, result)

    return run


def _pointer(d: Decoder, index: int, size: int) -> tuple[Locator, int]:
    """Operand `index` is a 64-bit address, or an offset from the scalar base in the last operand."""
    limit, last = 2 ** (d.chip.global_offset_bits - 1), len(d.operands) - 1
    immediate, scale = d.number("offset", -limit, limit - 1), size if d.flag("scale_offset") else 1
    base = None if d.operand(last) == "off" else d.scalar(last, I64)
    d.register(index, "v", 1 if base else 2)
    read = d.words(index, (I32 if d.chip.generation == 12.5 else U32) if base else I64)

    def locate(c: Cohort) -> list[Part]:
        addresses = read(c).astype(I64) * scale + immediate + (base(c)[:, None] if base else 0)
        return [(_ALL, c.enabled, addresses)]

    return locate, immediate


def _window(d: Decoder, first: int) -> Callable[[Cohort], tuple[Array, Array]]:
    """The base and the size of a raw buffer."""
    is_wide, (mask, raw) = d.chip.generation == 12.5, _BUFFER_WORD_3.get(min(int(d.chip.generation), 11), (0, 0))

    def read(c: Cohort) -> tuple[Array, Array]:
        w0, w1, w2, w3 = c.s[first : first + 4, :, None].astype(I64)
        if (is_other := (w3 >> 12 if is_wide else w1 >> 16 | w3 & mask ^ raw) != 0).any():
            raise c.place(Fault("unsupported", "the buffer descriptor is not a raw one with no stride"), is_other)
        if is_wide:
            return w0 | (w1 & 2**25 - 1) << 32, w1 >> 25 | w2 << 7 | (w3 & 63) << 39
        return w0 | w1 << 32, w2

    return read


def _buffer(d: Decoder, index: int, size: int) -> tuple[Locator, int]:
    """Operands from `index` are the lane's offset, the descriptor and the wave's offset."""
    immediate = d.number("offset", 0, 2**d.chip.buffer_offset_bits - 1)
    lane_offset: Reader = d.words(index) if d.flag("offen") else lambda c: np.zeros((len(c), c.lanes), U32)
    if d.is_vector(index) != d.flag("offen"):
        raise Fault("bad operand", "a buffer access takes either a vector offset and offen, or off")
    window, wave_offset = _window(d, d.register(index + 1, "s", 4).first), d.scalar(index + 2)
    splits = size > 4 and d.chip.generation in (9, 12.5) and "atomic" not in d.opcode

    def locate(c: Cohort) -> list[Part]:
        base, limit = window(c)
        own = (lane_offset(c) + U32(immediate)).astype(I64)
        offsets = own + wave_offset(c)[:, None]
        room, addresses = limit - offsets, base + offsets
        if (inside := room >= size).all():
            return [(_ALL, c.enabled, addresses)]
        if d.chip.generation == 9 and (disputed := c.enabled & (room < min(size, 4)) & (limit - own >= 4)).any():
            detail = "only the scalar offset puts this access beyond its buffer, and gfx9 may not count that offset"
            raise c.place(Fault("out of bounds", detail), disputed)
        parts = [(_ALL, c.enabled & inside, addresses)]
        if splits and (cut := c.enabled & ~inside & (room >= 4)).any():
            parts += [(slice(at, at + 4), cut & (room >= at + 4), addresses + at) for at in range(0, size - 4, 4)]
        return parts

    return locate, immediate


def _locator(d: Decoder, index: int, size: int) -> tuple[Locator, int]:
    """Call it before asking for any data operand. Also gives the immediate offset."""
    d.step.unit, line = Unit.MEMORY, d.line
    locate, immediate = (_buffer if d.opcode.startswith("buffer") else _pointer)(d, index, size)
    reads = d.step.reads
    if "async" not in d.opcode:  # The copy engine keeps its own operands for a replay.
        d.mark("translates")

    def checked(c: Cohort) -> list[Part]:
        if reads & c.undefined.suspects:
            c.undefined.require(c, reads, "the address", line)
        return locate(c)

    return checked, immediate


def _transfer(line: int, ticket: Ticket, part: Part, size: int, coherent: bool) -> Transfer:
    span, lanes, addresses = part
    return Transfer(line, ticket, lanes, addresses[lanes], size if span is _ALL else 4, coherent)


def _multicast(d: Decoder, locate: Locator, size: int) -> Locator:
    """The low half of M0 names the ranks of the cluster that make the same load."""
    d.require(d.chip.has_clusters)
    m0, line = d.register(Register("s", M0), "s", 1), d.line

    def requested(c: Cohort) -> list[Part]:
        c.undefined.require(c, m0.bits, "the multicast mask", line)
        ((_, lanes, addresses),) = parts = locate(c)
        for row, mask in enumerate((c.s[M0] & 0xFFFF).tolist()):
            if mask and lanes[row].any():
                c.clusters.request(c, row, line, mask, (size, addresses[row, lanes[row]].tobytes()))
        return parts

    return requested


def _fetcher(d: Decoder, index: int, size: int) -> tuple[Callable[[Cohort, Ticket], Array], int]:
    """Gives [wave, lane, byte], with zeros beyond the buffer."""
    (locate, immediate), coherent, line = _locator(d, index, size), _is_coherent(d), d.line
    locate = _multicast(d, locate, size) if d.opcode.startswith("cluster") else locate

    def fetch(c: Cohort, ticket: Ticket) -> Array:
        transfers = [(part[0], _transfer(line, ticket, part, size, coherent)) for part in locate(c)]
        if len(transfers[0][1].addresses) == len(c) * c.lanes:
            return c.memory.read(c, transfers[0][1]).reshape(len(c), c.lanes, size)
        data = np.zeros((len(c), c.lanes, size), U8)
        for span, transfer in transfers:
            data[transfer.lanes, span] = c.memory.read(c, transfer)
        return data

    return fetch, immediate


@implements(*(f"{space}_load_{name}" for space in ("buffer", "global") for name in WIDTHS))
@implements("cluster_load_b32", "cluster_load_b64", "cluster_load_b128")
def _load(d: Decoder) -> Run:
    if d.flag("lds"):
        return _load_to_lds(d)
    width, line = WIDTHS[d.opcode.split("_", 2)[2]], d.line
    fetch, load = _fetcher(d, 1, width.size)[0], loader(d, 0, width)
    results, d.step.queue = d.step.writes, None if d.chip.generation >= 12 else "load"
    return lambda c: load(c, fetch(c, c.counters.issue("load", line, results)), None)


@implements(*(f"global_load_lds_{name}" for name in WIDTHS))
def _load_to_lds(d: Decoder) -> Run:
    """Lane n fills slot n from the address in M0. Slots are 4 bytes, or 16 for the wide forms."""
    width, line = WIDTHS[d.opcode.replace("_lds", "").split("_", 2)[2]], d.line
    if d.chip.generation > 10 or (width.size > 4 and d.chip.cdna < 4) or width.size == 8:
        raise Fault("unknown instruction", f"this chip cannot load {width.size} bytes a lane straight to LDS")
    (fetch, immediate), m0 = _fetcher(d, 0, width.size), d.register(Register("s", M0), "s", 1)
    size, slot = max(width.size, 4), 4 if width.size <= 4 else 16
    address_mask = 2 ** (d.chip.lds_bytes - 1).bit_length() - 1
    d.mark("to lds")

    def run(c: Cohort) -> None:
        c.undefined.require(c, m0.bits, "the LDS address", line)
        data = fetch(c, ticket := c.counters.issue("load", line))
        if width.size < 4:
            data = data.view(f"{'i' if width.is_signed else 'u'}{width.size}").astype(I32).view(U8)
        offsets = (c.s[M0, :, None] & address_mask).astype(I64) + immediate + slot * np.arange(c.lanes)
        c.lds.write(c, Access(line, ticket, size, c.lds.locate(c, offsets, size, c.active, 4), data))

    return run


@implements(*(f"{space}_load_async_to_lds_b{bits}" for space in ("global", "cluster") for bits in (8, 32, 64, 128)))
def _copy_to_lds(d: Decoder) -> Run:
    d.require(d.chip.generation == 12.5)
    size, line = WIDTHS[d.opcode.rpartition("_")[2]].size, d.line
    (fetch, immediate), target, bits = _fetcher(d, 1, size), d.words(0), d.register(0, "v", 1).bits

    def run(c: Cohort) -> None:
        c.undefined.require(c, bits, "the LDS address", line)
        data = fetch(c, ticket := c.counters.issue("async", line))
        offsets = target(c) + U32(immediate % 2**32)
        lanes = c.enabled & (offsets < 2**31)  # A lane is dropped by giving it an address far beyond LDS.
        c.lds.write(c, Access(line, ticket, size, c.lds.locate(c, offsets, size, lanes, min(size, 4)), data))

    return run


def _stored(d: Decoder, index: int, width: Width) -> Callable[[Cohort, list[Part]], Array]:
    store, bits, line = storer(d, index, width), d.register(index, "v", -(-width.size // 4)).bits, d.line
    has_scalar_offset = d.opcode.startswith("buffer") and isinstance(d.operands[-1], Register)
    d.mark("stores")
    d.step.held = bits if width.size > 8 and not has_scalar_offset else 0

    def read(c: Cohort, parts: list[Part]) -> Array:
        data, doubt = store(c)
        for span, lanes, _ in parts if doubt is not None else ():
            if doubt is not None and (wrong := doubt[..., span].any(axis=2) & lanes).any():
                detail = f"the stored value depends on {c.undefined.origin(bits, line)}"
                raise c.place(Fault("uninitialised", detail), wrong)
        return data

    return read


@implements(*(f"{space}_store_{name}" for space in ("buffer", "global") for name in WIDTHS))
def _store(d: Decoder) -> Run:
    width, line, is_buffer = WIDTHS[d.opcode.split("_", 2)[2]], d.line, d.opcode.startswith("buffer")
    locate, coherent = _locator(d, int(is_buffer), width.size)[0], _is_coherent(d)
    read = _stored(d, int(not is_buffer), width)

    def run(c: Cohort) -> None:
        parts, ticket = locate(c), c.counters.issue(c.memory.store_queue, line)
        data = read(c, parts)
        for part in parts:
            c.memory.write(c, _transfer(line, ticket, part, width.size, coherent), data[part[1], part[0]])

    return run


@implements(*(f"{space}_atomic_{name}" for space in ("buffer", "global") for name in ATOMICS))
def _atomic(d: Decoder) -> Run:
    atomic, line, is_buffer = ATOMICS[d.opcode.split("_", 2)[2]], d.line, d.opcode.startswith("buffer")
    returns = d.flag("sc0" if d.chip.cdna > 2 else "glc") or "RETURN" in d.text("th")
    locate = _locator(d, int(is_buffer or returns), atomic.size)[0]
    read = _stored(d, 0 if is_buffer else 1 + returns, Width(atomic.size * atomic.operands))
    coherent = _is_coherent(d, is_atomic=True)
    d.mark("atomic")
    if returns and is_buffer:  # The old value replaces the start of the data.
        d.operands = (d.register(0, "v", atomic.size * atomic.operands // 4)._replace(size=atomic.size // 4),)
    load = loader(d, 0, Width(atomic.size)) if returns else None
    results = d.step.writes

    def run(c: Cohort) -> None:
        (part,) = parts = locate(c)
        ticket = c.counters.issue("load" if load else c.memory.store_queue, line, results)
        operands, old = read(c, parts)[part[1]], np.zeros((len(c), c.lanes, atomic.size), U8)
        transfer = _transfer(line, ticket, part, atomic.size, coherent)
        if (transfer.addresses % atomic.size).any():
            detail = f"an atomic needs an address that is a multiple of {atomic.size}"
            raise c.place(Fault("misaligned", detail), part[1] & (part[2] % atomic.size != 0))
        old[part[1]] = c.memory.update(c, transfer, lambda before, which: atomic.apply(before, operands[which]))
        if load:
            load(c, old, None)

    return run


@implements("buffer_wbl2", "global_wb")
def _write_back(d: Decoder) -> Run:
    d.step.unit, coherent, line = Unit.MEMORY, _is_coherent(d), d.line

    def run(c: Cohort) -> None:
        ticket = c.counters.issue(c.memory.store_queue, line)
        if coherent:
            c.memory.write_back(c, ticket)

    return run


@implements("buffer_inv", "global_inv", "buffer_wbinvl1", "buffer_gl0_inv", "buffer_gl1_inv", "buffer_invl2")
def _invalidate(d: Decoder) -> Run:
    d.step.unit, opcode, line = Unit.MEMORY, d.opcode, d.line
    is_scoped = opcode in ("buffer_inv", "global_inv")
    acquires = opcode in d.chip.invalidates and (not is_scoped or _is_coherent(d))

    def run(c: Cohort) -> None:
        if is_scoped:
            c.counters.issue("load", line)
        if acquires:
            c.memory.invalidate(c, opcode)

    return run
