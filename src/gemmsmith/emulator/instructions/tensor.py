"""The Tensor Data Mover of gfx1250: each wave copies one tile between memory and LDS, as a descriptor says."""

import numpy as np

from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.counters import Ticket
from gemmsmith.emulator.decoder import I64, U8, Decoder, implements
from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.instructions.tensor_descriptor import GROUP_WORDS, Descriptor, Tile, decode, pieces
from gemmsmith.emulator.lds import Access
from gemmsmith.emulator.memory import Array
from gemmsmith.emulator.ordering import Transfer
from gemmsmith.emulator.registers import Register
from gemmsmith.emulator.steps import Run, Unit

_MOST_IN_FLIGHT = 11  # LLVM, after version 22, works round the hardware with s_wait_tensorcnt 10 between copies.


def _descriptors(c: Cohort, groups: list[Register], *, is_load: bool) -> dict[int, Descriptor]:
    """Return the descriptors by row of the cohort, for the waves whose descriptor is switched on."""
    by_group = [[0] * len(c) for _ in GROUP_WORDS]
    for integers, group in zip(by_group, groups, strict=False):
        if not group.is_null:
            words = c.s[group.first : group.first + group.size].T.copy().view(f"V{4 * group.size}")[:, 0]
            integers[:] = [int.from_bytes(data, "little") for data in words.tolist()]
    descriptors = {}
    for row, bits in enumerate(zip(*by_group, strict=True)):
        try:
            descriptor = decode(bits, is_load=is_load)
            if descriptor and descriptor.lds_address % (size := descriptor.tile.element_bytes):
                raise Fault("misaligned", f"LDS address {descriptor.lds_address} is no multiple of {size}")
        except Fault as fault:
            raise fault.at(c.groups[row], c.waves[row], 0) from None
        if descriptor:
            descriptors[row] = descriptor
    return descriptors


def _move(c: Cohort, line: int, ticket: Ticket, descriptors: dict[int, Descriptor], *, is_load: bool) -> None:
    """The pieces of a tile take the place of lanes."""
    rows_of: dict[Tile, list[int]] = {}
    for row, descriptor in descriptors.items():
        rows_of.setdefault(descriptor.tile, []).append(row)
    if not (tiles := [tile for tile in rows_of if tile.size]):
        return
    size = min(tile.widest_piece for tile in tiles)
    shape = len(c), max(tile.size for tile in tiles) // size
    (offsets, addresses), (is_used, is_inside) = np.zeros((2, *shape), I64), np.zeros((2, *shape), bool)
    for tile in tiles:
        places, span = pieces(tile, size), (rows_of[tile], slice(tile.size // size))
        offsets[span] = np.add.outer([descriptors[row].lds_address for row in rows_of[tile]], places.in_lds)
        addresses[span] = np.add.outer([descriptors[row].address for row in rows_of[tile]], places.in_memory)
        is_used[span], is_inside[span] = True, places.is_inside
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
        ticket = c.counters.issue("tensor", line)
        descriptors = _descriptors(c, groups, is_load=is_load)
        if ticket.serial - c.counters.finished["tensor"] > _MOST_IN_FLIGHT:
            detail = f"a wave may have {_MOST_IN_FLIGHT} tensor copies that no s_wait_tensorcnt has covered"
            raise Fault("missing wait", detail)
        for row, descriptor in descriptors.items():
            if descriptor.mask:
                c.clusters.request(c, row, line, descriptor.mask, (descriptor.address, *descriptor.tile[:4]))
        try:
            _move(c, line, ticket, descriptors, is_load=is_load)
            if barriers := {row: each.barrier for row, each in descriptors.items() if each.barrier is not None}:
                _signal(c, line, ticket, barriers)
        except Fault as fault:
            fault.lane = 0  # The copy belongs to no lane.
            raise

    return run
