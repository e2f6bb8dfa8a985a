"""Scalar loads, and loads, stores, atomics and cache control in global memory."""

from collections.abc import Callable

import numpy as np

from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.counters import Ticket
from gemmsmith.emulator.decoder import I32, I64, U8, U32, Decoder, implements
from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.instructions.atomics import ATOMICS
from gemmsmith.emulator.instructions.global_addresses import WHOLE, Part, locator
from gemmsmith.emulator.instructions.transposes import BYTES_OF_WAVE32, HALVES_OF_WAVE32, transposing_loader
from gemmsmith.emulator.instructions.widths import WIDTHS, Width, loader, storer
from gemmsmith.emulator.lds import Access
from gemmsmith.emulator.memory import Array
from gemmsmith.emulator.ordering import Transfer
from gemmsmith.emulator.registers import M0, Register
from gemmsmith.emulator.steps import Run, Unit

_SCALAR_WORDS = {name: n for n in (1, 2, 3, 4, 8, 16) for name in ("dword" if n == 1 else f"dwordx{n}", f"b{32 * n}")}


def _is_coherent(d: Decoder, *, is_atomic: bool = False) -> bool:
    """Say whether it is of device scope. The other cache bits change no result."""
    for name in ("glc", "slc", "dlc", "scc", "sc0", "sc1", "nt", "th", "scope", "nv"):
        d.flag(name)
    if d.chip.generation >= 12:
        return d.text("scope") in ("SCOPE_DEV", "SCOPE_SYS")
    return is_atomic or d.flag("sc1" if d.chip.cdna > 2 else "glc")


@implements(*(f"s_load_{name}" for name in _SCALAR_WORDS))
def _scalar_load(d: Decoder) -> Run:
    d.step.unit, line = Unit.SCALAR_LOAD, d.line
    result = d.register(0, "s", _SCALAR_WORDS[d.opcode[7:]], written=True)
    base = d.scalar(1, I64)
    limit = 2 ** (23 if d.chip.generation >= 12 else 20)
    is_constant = len(d.operands) < 3 or isinstance(d.operand(2), int)
    immediate = d.immediate(2, -limit, limit - 1) if is_constant and len(d.operands) > 2 else 0
    immediate = immediate + d.number("offset", -limit, limit - 1)
    offset = None if is_constant else d.scalar(2)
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


def _transfer(line: int, ticket: Ticket, part: Part, size: int, coherent: bool) -> Transfer:
    span, lanes, addresses = part
    return Transfer(line, ticket, lanes, addresses[lanes], size if span is WHOLE else 4, coherent)


def _fetcher(d: Decoder, index: int, size: int) -> tuple[Callable[[Cohort, Ticket], Array], int]:
    """Give [wave, lane, byte], with zeros beyond the buffer."""
    locate, immediate = locator(d, index, size)
    coherent = _is_coherent(d)
    line = d.line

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


@implements("global_load_tr_b128", "global_load_tr_b64", "global_load_tr16_b128", "global_load_tr8_b64")
def _load_transposed(d: Decoder) -> Run:
    d.require(d.chip.generation >= 12 and d.lanes == 32)
    transpose = HALVES_OF_WAVE32 if d.opcode.endswith("b128") else BYTES_OF_WAVE32
    line = d.line
    fetch, load = _fetcher(d, 1, transpose.size)[0], transposing_loader(d, transpose)
    results = d.step.writes
    return lambda c: load(c, fetch(c, c.counters.issue("load", line, results)), None)


@implements(*(f"global_load_lds_{name}" for name in WIDTHS))
def _load_to_lds(d: Decoder) -> Run:
    """Lane n fills slot n from the address in M0. Slots are 4 bytes, or 16 for the wide forms."""
    width, line = WIDTHS[d.opcode.replace("_lds", "").split("_", 2)[2]], d.line
    if d.chip.generation > 10 or (width.size > 4 and d.chip.cdna < 4) or width.size == 8:
        raise Fault("unknown instruction", f"this chip cannot load {width.size} bytes a lane straight to LDS")
    fetch, immediate = _fetcher(d, 0, width.size)
    m0 = d.register(Register("s", M0), "s", 1)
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
    fetch, immediate = _fetcher(d, 1, size)
    target = d.words(0)
    bits = d.register(0, "v", 1).bits

    def run(c: Cohort) -> None:
        c.undefined.require(c, bits, "the LDS address", line)
        data = fetch(c, ticket := c.counters.issue("async", line))
        offsets = target(c) + U32(immediate % 2**32)
        lanes = c.enabled & (offsets < 2**31)  # A lane is dropped by giving it an address far beyond LDS.
        c.lds.write(c, Access(line, ticket, size, c.lds.locate(c, offsets, size, lanes, min(size, 4)), data))

    return run


def _stored(d: Decoder, index: int, width: Width) -> Callable[[Cohort, list[Part]], Array]:
    store = storer(d, index, width)
    bits, line = d.register(index, "v", -(-width.size // 4)).bits, d.line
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
    width = WIDTHS[d.opcode.split("_", 2)[2]]
    line = d.line
    is_buffer = d.opcode.startswith("buffer")
    locate, coherent = locator(d, int(is_buffer), width.size)[0], _is_coherent(d)
    read = _stored(d, int(not is_buffer), width)

    def run(c: Cohort) -> None:
        parts, ticket = locate(c), c.counters.issue(c.memory.store_queue, line)
        data = read(c, parts)
        for part in parts:
            c.memory.write(c, _transfer(line, ticket, part, width.size, coherent), data[part[1], part[0]])

    return run


@implements(*(f"{space}_atomic_{name}" for space in ("buffer", "global") for name in ATOMICS))
def _atomic(d: Decoder) -> Run:
    atomic = ATOMICS[d.opcode.split("_", 2)[2]]
    line = d.line
    is_buffer = d.opcode.startswith("buffer")
    returns = d.flag("sc0" if d.chip.cdna > 2 else "glc") or "RETURN" in d.text("th")
    locate = locator(d, int(is_buffer or returns), atomic.size)[0]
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
        operands = read(c, parts)[part[1]]
        old = np.zeros((len(c), c.lanes, atomic.size), U8)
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
