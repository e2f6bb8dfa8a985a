"""A code object: an ELF file with each kernel's machine code, its 64-byte descriptor, and notes of metadata.

The layouts are those of LLVM's AMDGPUUsage. A descriptor is decoded to the names of its `.amdhsa_` directives, so
the rest of the emulator need not know whether a kernel came as text.
"""

import struct
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from gemmsmith.emulator.chips import chip_named
from gemmsmith.emulator.faults import Fault

MAGIC = b"\x7fELF"
_AMDGPU, _METADATA_NOTE = 224, 32
_SYMBOL_TABLES, _NOTES = (2, 11), 7
_DESCRIPTOR_BYTES = 64
_PROCESSORS = {
    0x2A: "gfx803", 0x2C: "gfx900", 0x2F: "gfx906", 0x30: "gfx908", 0x3F: "gfx90a", 0x4C: "gfx942", 0x4F: "gfx950",
    0x33: "gfx1010", 0x36: "gfx1030", 0x41: "gfx1100", 0x46: "gfx1101", 0x47: "gfx1102", 0x44: "gfx1103",
    0x43: "gfx1150", 0x4A: "gfx1151", 0x48: "gfx1200", 0x4E: "gfx1201", 0x49: "gfx1250",
}  # fmt: skip
_XNACK = {2: ":xnack-", 3: ":xnack+"}
_RSRC3, _RSRC1, _RSRC2, _PROPERTIES, _PRELOAD = (8 * byte for byte in (44, 48, 52, 56, 58))
_FIELDS = {  # The first bit and the width of each.
    "group_segment_fixed_size": (0, 32),
    "kernarg_size": (64, 32),
    "float_round_mode_32": (_RSRC1 + 12, 2),
    "float_round_mode_16_64": (_RSRC1 + 14, 2),
    "float_denorm_mode_32": (_RSRC1 + 16, 2),
    "float_denorm_mode_16_64": (_RSRC1 + 18, 2),
    "user_sgpr_count": (_RSRC2 + 1, 6),
    "system_sgpr_workgroup_id_x": (_RSRC2 + 7, 1),
    "system_sgpr_workgroup_id_y": (_RSRC2 + 8, 1),
    "system_sgpr_workgroup_id_z": (_RSRC2 + 9, 1),
    "system_vgpr_workitem_id": (_RSRC2 + 11, 2),
    "user_sgpr_private_segment_buffer": (_PROPERTIES, 1),
    "user_sgpr_dispatch_ptr": (_PROPERTIES + 1, 1),
    "user_sgpr_queue_ptr": (_PROPERTIES + 2, 1),
    "user_sgpr_kernarg_segment_ptr": (_PROPERTIES + 3, 1),
    "user_sgpr_dispatch_id": (_PROPERTIES + 4, 1),
    "user_sgpr_flat_scratch_init": (_PROPERTIES + 5, 1),
    "user_sgpr_private_segment_size": (_PROPERTIES + 6, 1),
    "wavefront_size32": (_PROPERTIES + 10, 1),
    "user_sgpr_kernarg_preload_length": (_PRELOAD, 7),
    "user_sgpr_kernarg_preload_offset": (_PRELOAD + 7, 9),
}
_MOST_SCALARS = 102


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int


class Symbol(NamedTuple):
    address: int
    section: int


class CodeObject:
    def __init__(self, content: bytes) -> None:
        self._content = content
        if content[:4] != MAGIC or self._read("H", 18) != (_AMDGPU,):
            raise Fault("bad code object", "it is no ELF file for an AMD GPU")
        table, self._flags = self._read("QI", 40)
        entry_bytes, count = self._read("HH", 58)
        self._sections = [_Section(*self._read("IIQQQQI", table + index * entry_bytes)) for index in range(count)]

    def _read(self, fields: str, offset: int) -> tuple[int, ...]:
        if offset + struct.calcsize(f"<{fields}") > len(self._content):
            raise Fault("bad code object", "it is cut short")
        return struct.unpack_from(f"<{fields}", self._content, offset)

    def _section(self, number: int) -> _Section:
        if number >= len(self._sections):
            raise Fault("bad code object", f"it has no section {number}")
        return self._sections[number]

    @property
    def target(self) -> str:
        if (processor := self._flags & 0xFF) not in _PROCESSORS:
            raise Fault("unknown target", f"the emulator does not know the processor number {processor:#x}")
        return _PROCESSORS[processor] + _XNACK.get((self._flags >> 8) & 3, "")

    @cached_property
    def symbols(self) -> dict[str, Symbol]:
        found = {}
        for table in (section for section in self._sections if section.kind in _SYMBOL_TABLES):
            names = self._section(table.link).offset
            for offset in range(table.offset, table.offset + table.size, 24):
                name, _, section, address = self._read("IHHQ", offset)
                text = self._content[names + name : self._content.find(b"\0", names + name)]
                found[text.decode(errors="replace")] = Symbol(address, section)
        return found

    @property
    def kernels(self) -> list[str]:
        return [name[:-3] for name in self.symbols if name.endswith(".kd") and name[:-3] in self.symbols]

    def metadata_notes(self) -> Iterator[bytes]:
        """Yield MessagePack documents: one for each object file that was linked in."""
        for section in (section for section in self._sections if section.kind == _NOTES):
            offset = section.offset
            while offset < section.offset + section.size:
                name_bytes, size, kind = self._read("III", offset)
                start = offset + 12 + name_bytes + (-name_bytes % 4)
                if kind == _METADATA_NOTE:
                    yield self._content[start : start + size]
                offset = start + size + (-size % 4)

    def extent(self, kernel: str) -> range:
        """Return the addresses from a kernel's entry to the next kernel's, since hand-written ones state no size."""
        entry = self.symbols[kernel]
        section = self._section(entry.section)
        later = [address for name in self.kernels if (address := self.symbols[name].address) > entry.address]
        return range(entry.address, min([*later, section.address + section.size]))

    def descriptor(self, kernel: str) -> dict[str, int]:
        """Register counts are those that the hardware allocates: whole granules."""
        symbol = self.symbols[f"{kernel}.kd"]
        section = self._section(symbol.section)
        bits = int.from_bytes(
            self._read(f"{_DESCRIPTOR_BYTES}B", section.offset + symbol.address - section.address), "little"
        )

        def field(first: int, width: int) -> int:
            return (bits >> first) & ((1 << width) - 1)

        found = {name: field(*place) for name, place in _FIELDS.items()}
        chip = chip_named(self.target.partition(":")[0])
        granule = 16 if chip.generation == 12.5 else 8 if chip.cdna > 1 or found["wavefront_size32"] else 4
        found["next_free_vgpr"] = (field(_RSRC1, 6) + 1) * granule
        found["next_free_sgpr"] = min((field(_RSRC1 + 6, 4) + 1) * 8, _MOST_SCALARS)
        if chip.cdna > 1:
            found["accum_offset"] = (field(_RSRC3, 6) + 1) * 4
        return found
