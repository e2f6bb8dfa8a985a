"""AMDGPU instructions on virtual registers: the form that every pass reads and writes.

    Inst("v_add_u32", Unit.VALU, defs=(v1,), uses=(4, v0))       # v_add_u32 v1, 4, v0

An operand is a `Ref` to part of a register, an int (its 32 bits), or a word such as "off" or a label.
"""

import enum
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gemmsmith.arithmetic import round_up
from gemmsmith.ir import Kernel
from gemmsmith.targets import AmdTarget, MatrixInstruction

File = Literal["s", "v", "a"]
FILE_NAMES = {"v": "vector", "a": "accumulator", "s": "scalar"}
BANK_REGISTERS = 256  # The vector registers that an instruction's field can name.
_FIRST_BIT = {"s": 0, "v": 128, "a": 128 + BANK_REGISTERS}  # A target with several banks has no accumulator registers.
SCALAR_BITS = (1 << _FIRST_BIT["v"]) - 1
ACCUMULATOR_BITS = ((1 << BANK_REGISTERS) - 1) << _FIRST_BIT["a"]
EXEC_BIT = 1 << 126
FIRST_SPARE_BIT = _FIRST_BIT["v"] + 4 * BANK_REGISTERS  # No register has this bit, or a higher one.
# The fields of a dependency wait.
VECTOR_RESULTS, SCALAR_FROM_VECTOR, ACCESS_OPERANDS, VCC_FROM_VECTOR, SCALAR_FROM_SCALAR = 0xF000, 0xE00, 0x1C, 2, 1
_INLINE_FLOATS = frozenset(
    sign | bits for sign in (0, 1 << 31) for bits in (0x3F000000, 0x3F800000, 0x40000000, 0x40800000)
)


class Reg:
    """Consecutive registers. `index` is the first, once it is allocated, or from the start if it is `fixed`."""

    __slots__ = ("file", "fixed", "index", "name", "size")

    def __init__(self, file: File, size: int, fixed: int | None = None, name: str = "") -> None:
        self.file, self.size = file, size
        self.fixed = fixed is not None
        self.index = fixed or 0
        self.name = name  # A special register has one, and is never allocated.


class Ref(NamedTuple):
    reg: Reg
    offset: int
    size: int

    def part(self, offset: int, size: int = 1) -> "Ref":
        return self if size == self.size and not offset else Ref(self.reg, self.offset + offset, size)

    @property
    def words(self) -> list["Ref"]:
        return [self] if self.size == 1 else [Ref(self.reg, self.offset + word, 1) for word in range(self.size)]

    @property
    def bits(self) -> int:
        """One bit for each allocated register, over all three files."""
        return ((1 << self.size) - 1) << (_FIRST_BIT[self.reg.file] + self.reg.index + self.offset)


Source = Ref | int | str


def new(file: File, size: int = 1, fixed: int | None = None) -> Ref:
    return Ref(Reg(file, size, fixed), 0, size)


M0 = Ref(Reg("s", 1, 124, "m0"), 0, 1)
VCC = Ref(Reg("s", 2, 106, "vcc"), 0, 2)
VCC_LO = Ref(Reg("s", 1, 106, "vcc_lo"), 0, 1)
TTMP6 = Ref(Reg("s", 1, 114, "ttmp6"), 0, 1)
TTMP7 = Ref(Reg("s", 1, 115, "ttmp7"), 0, 1)
TTMP9 = Ref(Reg("s", 1, 117, "ttmp9"), 0, 1)


def file_of(source: Source) -> str:
    return source.reg.file if type(source) is Ref else ""


def is_literal(source: Source) -> bool:
    """Say whether it takes an extra word after the instruction, rather than a code in the operand field."""
    return isinstance(source, int) and not (source <= 64 or source >= 2**32 - 16 or source in _INLINE_FLOATS)


class Unit(enum.IntEnum):
    SALU = enum.auto()
    VALU = enum.auto()
    TRANSCENDENTAL = enum.auto()
    DOT = enum.auto()
    MATRIX = enum.auto()
    SCALAR_LOAD = enum.auto()
    LOAD = enum.auto()  # Also an atomic that returns a value.
    STORE = enum.auto()
    COPY = enum.auto()  # From global memory straight to LDS.
    TENSOR = enum.auto()  # The same for a whole tile, by the Tensor Data Mover.
    INVALIDATE = enum.auto()
    LDS = enum.auto()
    BARRIER = enum.auto()
    BRANCH = enum.auto()
    WAIT = enum.auto()
    NOP = enum.auto()
    LABEL = enum.auto()
    COMMENT = enum.auto()
    COMMIT = enum.auto()  # Closes a batch of copies.


VECTOR_ALU = frozenset({Unit.VALU, Unit.TRANSCENDENTAL, Unit.DOT})
VECTOR_MEMORY = frozenset({Unit.LOAD, Unit.STORE, Unit.COPY, Unit.INVALIDATE})
COUNTED_AS = {Unit.LOAD: "load", Unit.COPY: "load", Unit.TENSOR: "tensor", Unit.STORE: "store", Unit.LDS: "lds"}
MARKERS = frozenset({Unit.LABEL, Unit.COMMENT, Unit.COMMIT})  # These are not instructions.


@dataclass(slots=True, eq=False)
class Inst:
    op: str
    unit: Unit
    defs: tuple[Ref | str, ...] = ()
    uses: tuple[Source, ...] = ()
    modifiers: str = ""
    offset: int | None = None
    tied: tuple[Ref, ...] = ()  # Written, but printed among the uses or not at all.
    implied: tuple[Ref, ...] = ()  # Read, but not printed.
    masked: bool = False  # Some lanes may be off, and keep what their registers held.
    size: int = 0  # The bytes that each lane moves to or from memory; for a tensor load, the whole wave.
    multiply: MatrixInstruction | None = None  # Also set on a main loop's plain multiply-adds.
    counts: dict[str, int] | None = None  # For a wait: how many operations of each kind may stay in flight.
    note: str = ""  # For whoever reads the text.
    reads: int = 0  # The `bits` of its operands, after allocation.
    writes: int = 0

    @property
    def written(self) -> list[Ref]:
        return [ref for ref in self.defs + self.tied if type(ref) is Ref]

    @property
    def read(self) -> list[Ref]:
        return [ref for ref in self.uses + self.implied if type(ref) is Ref]

    @property
    def sets_lanes(self) -> bool:
        return self.unit is Unit.SALU and ("saveexec" in self.op or self.defs in (("exec",), ("exec_lo",)))


def dependency_wait(*fields: int) -> Inst:
    """Return the instruction that waits for these counts of the ALUs to reach zero. All ones waits for nothing."""
    return Inst("s_waitcnt_depctr", Unit.WAIT, uses=(0xFFFF ^ sum(fields),))


def preloaded_words(kernel: Kernel, target: AmdTarget) -> int:
    """Words of the arguments that arrive in scalar registers, after the pointer to them."""
    return min(target.preloaded_words, kernel.signature.param_bytes // 4) if kernel.preload_arguments else 0


class Loop(NamedTuple):
    head: str
    end: str
    hot: bool


@dataclass(frozen=True)
class Program:
    kernel: Kernel
    target: AmdTarget
    code: list[Inst]
    loops: list[Loop]  # Inner loops first.
    used: dict[str, int] = field(default_factory=dict)  # Registers of each file, after allocation.

    @property
    def accumulator_offset(self) -> int:
        return round_up(max(self.used["v"], 1), 4)

    @property
    def lane_registers(self) -> int:
        """What decides how many waves fit. Two separate files are always given out in equal amounts."""
        if self.target.joint_register_file and self.used["a"]:
            return self.accumulator_offset + self.used["a"]
        return max(self.used["v"], self.used["a"], 1)

    @property
    def preloaded_words(self) -> int:
        return preloaded_words(self.kernel, self.target)

    def label_positions(self) -> dict[str, int]:
        return {inst.op: index for index, inst in enumerate(self.code) if inst.unit is Unit.LABEL}
