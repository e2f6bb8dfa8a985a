"""Reading a cubin's instructions, as far as is needed to follow registers and scoreboards through them.

From sm_70 on an instruction has 128 bits. NVIDIA does not publish them, so tests hold this reading to `nvdisasm`'s.

    bits 0-8     the operation                bits 105-108  cycles before the next instruction may issue
    bits 9-11    what kind B and C are        bits 110-112  the scoreboard that counts it until its result is written
    bits 12-15   the guard; 7 is "always"     bits 113-115  the one that counts it until its operands are read
    bits 16-23   the result's register        bits 116-121  a mask of the scoreboards that must first reach zero
    bits 24-31, 32-39 and 64-71               the registers of A, B and C
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

INSTRUCTION_BYTES = 16
WAIT_MASK_BIT = 116
SCOREBOARDS = 6
KNOWN_MAJORS = range(8, 13)  # The compute capabilities whose encoding this is.

DMMA, HMMA, IMMA, QMMA = 0x03F, 0x03C, 0x037, 0x07A
DMUL, DADD, DFMA = 0x028, 0x029, 0x02B
_DEPBAR, _CALL, _BRA, _EXIT = 0x11A, 0x144, 0x147, 0x14D
_INDIRECT_JUMPS = {0x143, 0x149, 0x14A, 0x14C, 0x150, 0x158, 0x159}  # An absolute CALL, BRX, JMP, JMX, RET, BRXU, JMXU.
_MEMORY = range(0x180, 0x200)
_UNIFORM = {*range(0x080, 0x100), *range(0x04A, 0x05E), 0x1AC, 0x1C3}  # Integers, sm_120's floats, LDCU and S2UR.
_WITHOUT_REGISTERS = {*_UNIFORM, *range(0x11A, 0x180), 0x01C}  # Also control flow, barriers and PLOP3.
_COMPARISONS = {0x00B, 0x00C, 0x02A}  # FSETP, ISETP and DSETP, which have a predicate for C.
_TO_UNIFORM = {0x0CA, 0x1C4}  # R2UR and REDUX, which read A from an ordinary register.
_LOADS = {0x180, 0x181, 0x182, 0x183, 0x184, 0x03B}  # LD, LDG, LDC, LDL, LDS and LDSM. Their B is a uniform register.
_LDGSTS = 0x1AE  # It has two addresses, and the first stands where a result would.
_ALWAYS = 7
_EXECUTABLE_SECTION = 4


@dataclass(frozen=True)
class Instruction:
    bits: int
    major: int  # Of the compute capability.

    def field(self, first: int, count: int) -> int:
        return (self.bits >> first) & ((1 << count) - 1)

    @property
    def operation(self) -> int:
        return self.bits & 0x1FF

    @property
    def is_guarded(self) -> bool:
        return self.field(12, 4) != _ALWAYS

    @property
    def stall_cycles(self) -> int:
        return self.field(105, 4)

    @property
    def write_scoreboard(self) -> int | None:
        return number if (number := self.field(110, 3)) < SCOREBOARDS else None

    @property
    def read_scoreboard(self) -> int | None:
        return number if (number := self.field(113, 3)) < SCOREBOARDS else None

    @property
    def waits(self) -> dict[int, int]:
        """For each scoreboard that it waits for, the count that may remain. Only DEPBAR lets any remain."""
        mask, counted = self.field(WAIT_MASK_BIT, SCOREBOARDS), {}
        if self.operation == _DEPBAR and not self.is_guarded:
            mask |= self.field(32, SCOREBOARDS)
            counted = {self.field(44, 3): self.field(38, 6)} if self.field(47, 1) else {}
        return counted | {number: 0 for number in range(SCOREBOARDS) if mask & (1 << number)}

    @property
    def result(self) -> int | None:
        """The first register that it writes. An instruction that writes none leaves the field at 0."""
        operation = self.operation
        writes_none = operation in _WITHOUT_REGISTERS or operation in _TO_UNIFORM or operation == _LDGSTS
        return None if writes_none else self.field(16, 8)

    @property
    def operands(self) -> tuple[int, ...]:
        """The first register of each value that it reads. A field that it does not use is 0 or 255."""
        operation, form = self.operation, self.field(9, 3)
        a, b, c = self.field(24, 8), self.field(32, 8), self.field(64, 8)
        if operation in _LOADS or operation in _TO_UNIFORM:
            return (a,)
        if operation in _WITHOUT_REGISTERS:
            return ()
        if operation == _LDGSTS:
            return self.field(16, 8), a
        if operation in _MEMORY:
            return (a, b, c) if form == 1 else (a, b)
        if operation in _COMPARISONS:
            return (a, b) if form == 1 else (a,)
        return (a, b, c) if form == 1 else (a, c)

    @property
    def jumps_indirectly(self) -> bool:
        return self.operation in _INDIRECT_JUMPS

    def successors(self, index: int) -> tuple[int, ...]:
        """Return the instructions that may follow it, if it stands at `index`.

        Where an indirect jump leads is unknown.
        """
        has_condition = self.is_guarded or self.field(87, 4) != _ALWAYS
        if self.operation == _EXIT or self.jumps_indirectly:
            return (index + 1,) if has_condition else ()
        if self.operation not in (_BRA, _CALL):
            return (index + 1,)
        words = self.field(34, 47) - (self.field(81, 1) << 47)
        if self.major >= 9:
            words = (words << 8) | self.field(16, 8)
        destination = index + 1 + 4 * words // INSTRUCTION_BYTES
        is_plain_branch = self.field(0, 12) == 0x800 | _BRA and not self.field(32, 2)  # Not on divergence, say.
        return (destination,) if is_plain_branch and not has_condition else (destination, index + 1)


def code_sections(cubin: bytes) -> Iterator[range]:
    """Yield where each function's instructions begin in the file, which is a 64-bit ELF object."""
    (table,) = struct.unpack_from("<Q", cubin, 0x28)
    entry_bytes, entries = struct.unpack_from("<HH", cubin, 0x3A)
    for entry in range(entries):
        flags, _, offset, size = struct.unpack_from("<QQQQ", cubin, table + entry * entry_bytes + 8)
        if flags & _EXECUTABLE_SECTION:
            yield range(offset, offset + size, INSTRUCTION_BYTES)


def instructions(cubin: bytes, section: range, major: int) -> list[Instruction]:
    return [Instruction(int.from_bytes(cubin[at : at + INSTRUCTION_BYTES], "little"), major) for at in section]
