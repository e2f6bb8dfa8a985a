"""The Tensor Data Mover of gfx1250: each wave copies one tile between memory and LDS, as a descriptor says."""

import numpy as np

from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.counters import Ticket
from gemmsmith.emulator.decoder import I64, U8, Decoder, implements
from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.instructions.tensor_descriptor import GROUP_WORDS, Descriptor, decode, pieces
from gemmsmith.emulator.lds import Access
from gemmsmith.emulator.memory import Array
from gemmsmith.emulator.ordering import Transfer
from gemmsmith.emulator.registers import Register
from gemmsmith.emulator.steps import Run, Unit

_MOST_IN_FLIGHT = 11  # LLVM, after version 22, works round the hardware with s_wait_tensorcnt 10 between copies.


def _descriptors(c: Cohort, groups: list[Register], *, is_load: bool) -> dict[int, Descriptor]:
    """By row of the cohort, for the waves whose descriptor is switched on."""
    descriptors = {}
    for row in range(len(c)):
        words = [b"" if g.is_null else c.s[g.first : g.first + g.size, row].tobytes() for g in groups]
        try:
            descriptor = decode([*(int.from_bytes(group, "little") for group in words), 0, 0], is_load=is_load)
            if descriptor and descriptor.lds_address % (size := descriptor.tile.element_bytes):
                raise Fault("misaligned", f"LDS address {descriptor.lds_address} is no multiple of {size}")
        except Fault as fault:
            raise fault.at(c.groups[row], c.waves[row], 0) from None
        if descriptor:
            descriptors[row] = descriptor
    return descriptors


def _move(c: Cohort, line: int, ticket: Ticket, descriptors: dict[int, Descriptor], *, is_load: bool) -> None:
    """The pieces of a tile take the place of lanes."""
    size = min(tile.widest_piece for tile in {descriptor.tile for descriptor in descriptors.values()})
    shape = len(c), max(descriptor.tile.size for descriptor in descriptors.values()) // size
    (offsets, addresses), (is_used, is_inside) = np.zeros((2, *shape), I64), np.zeros((2, *shape), bool)
    for row, descriptor in descriptors.items():
        tile, span = pieces(descriptor.tile, size), (row, slice(descriptor.tile.size // size))
        offsets[span], addresses[span] = descriptor.lds_address + tile.in_lds, descriptor.address + tile.in_memory
        is_used[span], is_inside[span] = True, tile.is_inside
    transfer = Transfer(line, ticket, is_inside, addresses[is_inside], size, False)
    (_load if is_load else _store)(c, transfer, c.lds.locate(c, offsets, size, is_used if is_load else is_inside, 1))


def _load(c: Cohort, transfer: Transfer, places: Array) -> None:
    data = np.zeros((*places.shape, transfer.size), U8)
    data[transfer.lanes] = c.memory.read(c, transfer)
    c.lds.write(c, Access(transfer.line, transfer.ticket, transfer.size, places, data))


def _store(c: Cohort, transfer: Transfer, places: Array) -> None:
    data, doubt = c.lds.read(c, Access(transfer.line, transfer.ticket, transfer.size, places, None))
    if doubt is not None:
        raise c.place(Fault("uninitialised", "the stored tile holds LDS that nothing has written"), doubt != 0)
    c.memory.write(c, transfer, data[transfer.lanes])


def _signal(c: Cohort, line: int, ticket: Ticket, barriers: dict[int, int]) -> None:
    offsets, is_used = np.zeros((len(c), 1), I64), np.zeros((len(c), 1), bool)
    offsets[list(barriers), 0], is_used[list(barriers)] = list(barriers.values()), True
    c.lds.arrive(c, line, ticket, offsets, is_used, np.ones_like(offsets))


@implements(*(f"tensor_{name}_lds{form}" for name in ("load_to", "store_from") for form in ("", "_d2")))
def _copy(d: Decoder) -> Run:
    d.require(d.chip.generation == 12.5)
    d.step.unit, line, is_load = Unit.MEMORY, d.line, "load" in d.opcode
    groups = [d.register(index, "s", GROUP_WORDS[index]) for index in range(4 if len(d.operands) > 2 else 2)]
    d.flag("th"), d.flag("scope")

    def run(c: Cohort) -> None:
        c.undefined.require(c, d.step.reads, "the tensor descriptor", line)
        ticket, descriptors = c.counters.issue("tensor", line), _descriptors(c, groups, is_load=is_load)
        if ticket.serial - c.counters.finished["tensor"] > _MOST_IN_FLIGHT:
            detail = f"a wave may have {_MOST_IN_FLIGHT} tensor copies that no s_wait_tensorcnt has covered"
            raise Fault("missing wait", detail)
        for row, descriptor in descriptors.items():
            if descriptor.mask:
                c.clusters.request(c, row, line, descriptor.mask, (descriptor.address, *descriptor.tile[:4]))
        try:
            if moving := {row: descriptor for row, descriptor in descriptors.items() if descriptor.tile.size}:
                _move(c, line, ticket, moving, is_load=is_load)
            if barriers := {row: each.barrier for row, each in descriptors.items() if each.barrier is not None}:
                _signal(c, line, ticket, barriers)
        except Fault as fault:
            fault.lane = 0  # The copy belongs to no lane.
            raise

    return run
