"""The shape of a row of hardware facts. Code asks a target what it can do, never what it is called."""

import functools
from dataclasses import dataclass, field
from typing import Any, Literal

from gemmsmith.problem.dtypes import F16, DType
from gemmsmith.targets.layout import Layout

KIB = 1024
Place = Literal["registers", "shared"]
MAX_ACCESS_BYTES = 16  # That a lane loads or stores with one instruction, in global or shared memory, on every target.


@dataclass(frozen=True, kw_only=True, eq=False)
class MatrixInstruction:
    """D += A @ B by the threads of `d` together.

    Layouts use the axes m, n and k. An instruction with several blocks also has the axis b: each
    block is a product of its own. One whose `d` has a single thread is a dot product or a packed
    multiply-add, which every lane runs for itself.

    A scaled instruction multiplies each block of `scale_depth` values of K by an E8M0 byte. The registers
    of `a_scales` and `b_scales` are those bytes, and their k is the block's first.

    In a sparse instruction A keeps two of every four values of K, and the k of `a` and `indices` counts
    only those. A register of `indices` is two bits: the place of that value among its four.
    """

    mnemonic: str  # Empty for a plain multiply-add.
    m: int
    n: int
    k: int
    blocks: int = 1
    a_type: DType
    b_type: DType
    acc_type: DType
    a: Layout = field(repr=False)
    b: Layout = field(repr=False)
    d: Layout = field(repr=False)
    cycles: int  # For which it occupies one of a compute unit's matrix pipes.
    a_from: tuple[Place, ...] = ("registers",)  # Where it can take A from. The layout `a` is that in registers.
    b_from: tuple[Place, ...] = ("registers",)
    modifiers: str = ""  # What follows its operands, to say how they are read.
    short_accumulator: bool = False  # It keeps fewer bits of the running sum than acc_type has.
    spreads_sums: bool = False  # Each 16-bit sum has the low half of a register, rather than sharing one.
    scale_depth: int = 0
    a_scales: Layout | None = field(default=None, repr=False)
    b_scales: Layout | None = field(default=None, repr=False)
    indices: Layout | None = field(default=None, repr=False)

    @property
    def reads_shared(self) -> bool:
        """Whether it takes an operand from shared memory. Such an instruction runs asynchronously."""
        return "shared" in (*self.a_from, *self.b_from)

    @property
    def pairs_sums(self) -> bool:
        """Whether its sums lie two to a register."""
        return self.acc_type.bits == 16 and self.d.registers > 1 and not self.spreads_sums

    @property
    def is_scaled(self) -> bool:
        return self.scale_depth > 0

    @property
    def is_sparse(self) -> bool:
        return self.indices is not None

    @functools.cached_property
    def scale_or_index_bytes(self) -> tuple[int, ...]:
        """What a lane gives besides the factors: the scales of A and of B, or the indices."""
        scales = (layout.registers for layout in (self.a_scales, self.b_scales) if layout)
        return (self.indices.registers // 4,) if self.indices else tuple(scales)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.m, self.n, self.k, self.blocks


@functools.cache
def multiply_add(dtype: DType, lanes: int) -> MatrixInstruction:
    """Return a fused multiply-add, as the 1 x 1 x 1 instruction of a single thread."""
    nothing = Layout()
    return MatrixInstruction(
        mnemonic="", m=1, n=1, k=1, a_type=dtype, b_type=dtype, acc_type=dtype, a=nothing, b=nothing, d=nothing,
        cycles=lanes // 32 * max(1, dtype.bits // 32),
    )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class TransposingRead:
    """A read in which each lane names a vector, and receives one element from each of as many vectors.

    Lane l always receives element `l % width`. Its element e comes from the lane whose number `source` spells out,
    fastest digit first, from the digits of e and of `l // width`. Further digits are those of l. With a width of 4
    and `source=(("lane", 4), ("element", 4))`, that is lane `l // 4 % 4 + 4 * e` of each 16.
    """

    mnemonic: str
    memory: Literal["shared", "global"]
    element_bytes: int
    width: int
    source: tuple[tuple[Literal["lane", "element"], int], ...]

    @property
    def size(self) -> int:
        return self.width * self.element_bytes

    def source_lane(self, lane: Any, element: Any) -> Any:
        """Return the lane that named the vector from which `lane` gets this element, for ints or arrays."""
        left, number, step = {"lane": lane // self.width, "element": element}, 0, 1
        for kind, size in self.source:
            left[kind], digit = divmod(left[kind], size)
            number, step = number + digit * step, step * size
        return number + left["lane"] * step


@dataclass(frozen=True, kw_only=True)
class Chip:
    """One product's size and rates, for the cost model. A device that is present reports its own."""

    name: str
    compute_units: int
    clock_ghz: float  # That it sustains under full load.
    memory_gb_per_s: float
    l2_bytes: int
    chiplets: int = 1
    clock_share: float = 1.0  # The sustained clock over the peak that a card of this kind reports.


@dataclass(frozen=True, kw_only=True, eq=False)
class Target:
    name: str
    vendor: Literal["amd", "nvidia"]
    chip: Chip
    lanes: int
    shared_bytes: int  # For one work-group.
    shared_bytes_per_unit: int
    shared_banks: int = 32
    wide_read_lanes: tuple[tuple[int, ...], ...] = ()  # Lanes served together in a 16-byte read, if not neighbours.
    registers: int  # 32-bit registers that one lane can name.
    accumulator_registers: int = 0  # Further ones that hold only matrix results.
    only_accumulator_registers: bool = False  # Matrix results cannot go to ordinary registers.
    registers_per_unit: int  # Over all the lanes of a compute unit.
    max_threads: int = 1024
    instructions: tuple[MatrixInstruction, ...] = field(repr=False)  # Dense, and without scales.
    scaled_instructions: tuple[MatrixInstruction, ...] = field(default=(), repr=False)
    sparse_instructions: tuple[MatrixInstruction, ...] = field(default=(), repr=False)
    lane_instructions: tuple[MatrixInstruction, ...] = field(default=(), repr=False)  # Dot and packed multiply-adds.
    packs: frozenset[DType]  # Types that one instruction rounds f32 to.
    unpacks: frozenset[DType]
    pair_arithmetic: frozenset[DType] = frozenset({F16})  # Types of which one instruction adds or multiplies two.
    scaled_unpacks: frozenset[DType] = frozenset()  # One instruction widens two to 16 bits, times an e8m0 scale.
    atomic_adds: frozenset[DType]
    unaligned_access: bool = False  # A vector in global memory needs only its element's alignment.
    matrix_transfers: frozenset[str] = frozenset()  # "load" and "store": 8 x 8 tiles to and from shared memory.
    transposing_reads: tuple[TransposingRead, ...] = field(default=(), repr=False)
    direct_to_shared_bytes: tuple[int, ...] = ()  # Sizes that a lane can copy without passing registers.
    direct_to_shared_in_lane_order: bool = False  # Such copies need a window, and land side by side, lane 0 first.
    copy_engine: Literal["", "tma", "tdm"] = ""
    max_cluster: int = 1
    dependent_launch: bool = False
    capability: tuple[int, int] = (0, 0)  # NVIDIA's compute capability, for which it is assembled,
    least_capability: tuple[int, int] | None = None  # and the least that has all its PTX uses. None: no other has.
    ptx_version: str = "8.4"
    supersedes: str = ""  # The target that its cards had in earlier releases.
    experimental: bool = False  # The facts come from compilers and emulators that predate the hardware.
    verified: str  # How kernels for it were checked.

    @functools.cached_property
    def multiplies_from_shared(self) -> bool:
        """Whether it has matrix instructions that read shared memory. A copy engine does not imply that."""
        return any(instruction.reads_shared for instruction in self.instructions)

    def transposing_read(self, memory: str, dtype: DType) -> TransposingRead | None:
        """Return the instruction that reads elements of this type transposed from that memory, if there is one."""
        wanted = memory, dtype.bits
        return next((row for row in self.transposing_reads if (row.memory, 8 * row.element_bytes) == wanted), None)

    def with_lanes(self, lanes: int) -> "Target":
        """Return the facts for waves of this many lanes. For 0, or a width that it lacks, those of its usual waves."""
        return self

    @property
    def id(self) -> str:
        """What `target_named` takes to find it again: the name, with any features that were asked for."""
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        from gemmsmith.targets import target_named

        return target_named, (self.id,)
