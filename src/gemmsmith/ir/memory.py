"""Loads, stores, atomics and the fences that order them.

Global memory is reached through a `Pointer`: either a window with 32-bit offsets, which AMD's buffer
instructions take directly, or a full 64-bit address in each lane. A lane that is masked off, or whose
window is closed, touches nothing and loads zeros.
"""

from dataclasses import dataclass, replace
from typing import Literal

from gemmsmith.arithmetic import ceil_div
from gemmsmith.ir.builder import current
from gemmsmith.ir.core import WINDOW, Operand, SharedBuffer, Type, Value, Var, words
from gemmsmith.ir.fold import as_value, constant, split_constant
from gemmsmith.targets.target import TransposingRead

Cache = Literal[
    "",
    "constant",  # Nothing writes it while this kernel runs.
    "streaming",  # It will not be used again.
    "coherent",  # Other work-groups write it while this kernel runs.
    "sc0", "sc1", "sc0+sc1", "nt", "sc0+nt", "sc1+nt", "sc0+sc1+nt",  # AMD's own bits.
]  # fmt: skip


@dataclass(frozen=True)
class Pointer:
    """base + lane_offset + wave_offset. Offsets are not negative, and apply to windows only."""

    base: Value
    lane_offset: Operand = 0
    wave_offset: Operand = 0  # Uniform.
    mask: Value | bool = True
    immediate: int = 0

    def __add__(self, size: int) -> "Pointer":
        return replace(self, immediate=self.immediate + size)

    def masked(self, mask: Value | bool) -> "Pointer":
        return replace(self, mask=as_value(mask) & self.mask)

    def operands(self) -> tuple[Value, ...]:
        return self.base, as_value(self.lane_offset), as_value(self.wave_offset), as_value(self.mask)


def window(base: Value, is_open: Value | bool = True) -> Value:
    return current().pure("window", WINDOW, (base, as_value(is_open)))


def _destination(size: int, into: Var | None) -> Value:
    return current().fresh(words(ceil_div(size, 4))) if into is None else into


def load(pointer: Pointer, size: int, *, into: Var | None = None, cache: Cache = "") -> Value:
    """Load `size` bytes (1, 2, 4, 8 or 16) into the low end of whole words, with zeros above."""
    result = _destination(size, into)
    current().emit("load", pointer.operands(), (result,), pure=True, size=size, offset=pointer.immediate, cache=cache)
    return result


def load_transposed(
    read: TransposingRead, address: Value, lane_offset: Operand, *, into: Var | None = None, cache: Cache = ""
) -> Value:
    """Load the vectors at a uniform address plus each lane's offset, and deal their elements as `read` describes.

    Every lane takes part, so every address must be valid.
    """
    result = _destination(read.size, into)
    operands = Pointer(address, lane_offset).operands()
    current().emit("load", operands, (result,), pure=True, size=read.size, offset=0, cache=cache, transposing=read)
    return result


def load_uniform(address: Value, type: Type) -> Value:
    """Load one value for the whole wave, from memory that this kernel does not write."""
    result = current().fresh(type, uniform=True)
    current().emit("load_uniform", (address,), (result,), pure=True)
    return result


def store(pointer: Pointer, value: Value, size: int, *, cache: Cache = "") -> None:
    current().emit("store", (*pointer.operands(), value), size=size, offset=pointer.immediate, cache=cache)


def prefetch(pointer: Pointer) -> None:
    """Hint that the cache line of this address should be brought closer."""
    current().emit("prefetch", pointer.operands(), offset=pointer.immediate)


def atomic(
    operation: Literal["add", "max", "swap_if"], pointer: Pointer, value: Value, expected: Value | None = None
) -> Value:
    """Run a device-wide atomic, which orders nothing else, and return what memory held. `max` is unsigned."""
    result = current().fresh(value.type)
    args = (*pointer.operands(), value, *(() if expected is None else (expected,)))
    current().emit("atomic", args, (result,), operation=operation, offset=pointer.immediate)
    return result


def release(*, only_coherent: bool = False) -> None:
    """This wave's earlier stores become visible to whoever sees its next atomic and then acquires.

    With `only_coherent` that need hold only for coherent stores and loads, so no cache has to be flushed.
    """
    current().emit("release", scope="device", only_coherent=only_coherent)


def acquire(*, only_coherent: bool = False) -> None:
    current().emit("acquire", scope="device", only_coherent=only_coherent)


def shared(name: str, size: int, *, align: int = 16, reuse: SharedBuffer | None = None) -> SharedBuffer:
    """Return a new buffer. With `reuse` it takes the place of one that is no longer needed."""
    return current().allocate(name, size, align, reuse)


def shared_address(buffer: SharedBuffer, offset: Operand) -> tuple[Value, int]:
    """Return a place in a buffer, as a register and a constant."""
    base, immediate = split_constant(as_value(offset))
    return constant(0) if base is None else base, buffer.offset + immediate


def load_shared(buffer: SharedBuffer, offset: Operand, size: int, *, into: Var | None = None) -> Value:
    result, (base, immediate) = _destination(size, into), shared_address(buffer, offset)
    current().emit("load_shared", (base,), (result,), pure=True, buffer=buffer, size=size, offset=immediate)
    return result


def load_shared_transposed(
    read: TransposingRead, buffer: SharedBuffer, offset: Operand, *, into: Var | None = None
) -> Value:
    """Read the vector at each lane's offset, and deal their elements as `read` describes. Every lane takes part."""
    result = _destination(read.size, into)
    base, immediate = shared_address(buffer, offset)
    current().emit(
        "load_shared", (base,), (result,), pure=True, buffer=buffer, size=read.size, offset=immediate, transposing=read
    )
    return result


def store_shared(buffer: SharedBuffer, offset: Operand, value: Value, size: int) -> None:
    base, immediate = shared_address(buffer, offset)
    current().emit("store_shared", (base, value), buffer=buffer, size=size, offset=immediate)


def load_matrices(
    buffer: SharedBuffer, offset: Value, count: int, *, transpose: bool = False, into: Var | None = None
) -> Value:
    """`count` 8 x 8 matrices of 16-bit elements, a word of each for every lane.

    Lane 8i + r gives the offset of row r of matrix i, and lane 4r + c receives word c of each row r.
    """
    result = _destination(4 * count, into)
    base, immediate = shared_address(buffer, offset)
    current().emit("load_matrices", (base,), (result,), pure=True, buffer=buffer, offset=immediate, transpose=transpose)
    return result


def store_matrices(buffer: SharedBuffer, offset: Value, value: Value, *, transpose: bool = False) -> None:
    """Store 8 x 8 matrices, as the reverse of `load_matrices`."""
    base, immediate = shared_address(buffer, offset)
    current().emit("store_matrices", (base, value), buffer=buffer, offset=immediate, transpose=transpose)


def barrier() -> None:
    """All waves of the work-group meet, and see each other's shared-memory accesses as done."""
    current().emit("barrier")


def wave_barrier() -> None:
    """Make the lanes of one wave meet, as `barrier` does the waves."""
    current().emit("wave_barrier")
