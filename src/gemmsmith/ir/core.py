"""The IR's data: typed values, operations on them, and kernels.

A `Value` is assigned once. A `Var` is a register that many operations may write, which is how
loops carry state and accumulators stay in place. Each lane has its own copy of a value unless it
is `uniform`, the same across a wave. Control flow is structured: `if` and `loop` own their blocks.

Narrow numbers have no type of their own. They travel packed in 32-bit words, and `pack` and
`unpack` convert them to and from f32.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from gemmsmith.errors import InvalidInput

if TYPE_CHECKING:
    from gemmsmith.ir.builder import Scope


@dataclass(frozen=True, eq=False)
class Type:
    name: str
    words: int

    def __repr__(self) -> str:
        return self.name


PRED = Type("pred", 1)
I32 = Type("i32", 1)  # Also a word of packed bits. Comparisons are signed; division needs operands >= 0.
I64 = Type("i64", 2)
F32 = Type("f32", 1)
F64 = Type("f64", 2)
WINDOW = Type("window", 4)  # 2 GiB of global memory from a uniform base, reached by 32-bit offsets.
TOKEN = Type("token", 0)  # Names asynchronous work that can be waited for.


@functools.cache
def _fold() -> "Arithmetic":
    from gemmsmith.ir import fold  # It is written in terms of this module, so it loads later.

    return fold


class Arithmetic(Protocol):
    def binary(self, name: str, a: "Operand", b: "Operand") -> "Value": ...
    def remainder(self, x: "Value", divisor: "Operand") -> "Value": ...
    def negate(self, x: "Value") -> "Value": ...
    def assign(self, var: "Var", operand: "Operand", word: int) -> None: ...


@functools.cache
def words(count: int) -> Type:
    return I32 if count == 1 else Type(f"b32x{count}", count)


class Value:
    """Python's operators on a value add operations to the kernel being built."""

    __slots__ = ("const", "scope", "split", "type", "uniform", "version")
    __array_ufunc__ = None

    def __init__(self, type: Type, uniform: bool, scope: "Scope | None" = None, const: Any = None) -> None:
        self.type, self.uniform, self.scope, self.const = type, uniform, scope, const
        self.split: tuple[Value, int, object] | None = None  # This value as (another + a constant), and since when.
        self.version = 0  # Counts the writes to a Var.

    def __add__(self, other: "Operand") -> "Value":
        return _fold().binary("add", self, other)

    def __sub__(self, other: "Operand") -> "Value":
        return _fold().binary("sub", self, other)

    def __rsub__(self, other: "Operand") -> "Value":
        return _fold().binary("sub", other, self)

    def __mul__(self, other: "Operand") -> "Value":
        return _fold().binary("mul", self, other)

    def __floordiv__(self, other: "Operand") -> "Value":
        return _fold().binary("div", self, other)

    def __rfloordiv__(self, other: "Operand") -> "Value":
        return _fold().binary("div", other, self)

    def __mod__(self, other: "Operand") -> "Value":
        return _fold().remainder(self, other)

    def __lshift__(self, other: "Operand") -> "Value":
        return _fold().binary("shl", self, other)

    def __rshift__(self, other: "Operand") -> "Value":
        """Shifts zeros in."""
        return _fold().binary("shr", self, other)

    def __and__(self, other: "Operand") -> "Value":
        return _fold().binary("and", self, other)

    def __or__(self, other: "Operand") -> "Value":
        return _fold().binary("or", self, other)

    def __xor__(self, other: "Operand") -> "Value":
        return _fold().binary("xor", self, other)

    __radd__, __rmul__, __rand__, __ror__, __rxor__ = __add__, __mul__, __and__, __or__, __xor__

    def __invert__(self) -> "Value":
        return self ^ (True if self.type is PRED else -1)

    def __neg__(self) -> "Value":
        return _fold().negate(self)

    def __lt__(self, other: "Operand") -> "Value":
        return _fold().binary("lt", self, other)

    def __le__(self, other: "Operand") -> "Value":
        return _fold().binary("le", self, other)

    def __gt__(self, other: "Operand") -> "Value":
        return _fold().binary("lt", other, self)

    def __ge__(self, other: "Operand") -> "Value":
        return _fold().binary("le", other, self)

    def eq(self, other: "Operand") -> "Value":
        return _fold().binary("eq", self, other)

    def ne(self, other: "Operand") -> "Value":
        return _fold().binary("ne", self, other)

    def __bool__(self) -> bool:
        raise InvalidInput("a kernel's value is not known while it is being built; use `with when(condition):`")


class Var(Value):
    __slots__ = ("accumulator",)

    def __init__(self, type: Type, uniform: bool, scope: "Scope", accumulator: bool = False) -> None:
        super().__init__(type, uniform, scope)
        self.accumulator = accumulator

    def set(self, value: "Operand", word: int = 0) -> None:
        """Overwrite this variable, or the part of it that starts at `word`."""
        _fold().assign(self, value, word)


Operand = Value | int | float
Block = list["Op"]
_NO_ATTRS: dict[str, Any] = {}


class Op:
    __slots__ = ("args", "attrs", "blocks", "name", "pure", "results")

    def __init__(
        self,
        name: str,
        args: Sequence[Value] = (),
        results: Sequence[Value] = (),
        attrs: dict[str, Any] = _NO_ATTRS,
        blocks: Sequence[Block] = (),
        pure: bool = False,
    ) -> None:
        self.name, self.args, self.results, self.attrs, self.blocks = name, args, results, attrs, blocks
        self.pure = pure  # It has no effect but its results, so it goes when nothing reads them.

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(str(arg.type) for arg in self.args)}) {self.attrs or ''}"


def walk(block: Block) -> list[Op]:
    """Return every operation, each before those of its own blocks."""
    ops = []
    for op in block:
        ops.append(op)
        for inner in op.blocks:
            ops += walk(inner)
    return ops


@dataclass(frozen=True)
class SharedBuffer:
    """A named range of the work-group's shared memory. Every access says which buffer it touches."""

    name: str
    offset: int
    size: int

    def overlaps(self, other: "SharedBuffer") -> bool:
        return self.offset < other.offset + other.size and other.offset < self.offset + self.size


@dataclass(frozen=True)
class Param:
    name: str
    type: str  # i32, i64, f32, f64 or tensor_map.
    offset: int

    @property
    def size(self) -> int:
        return PARAM_BYTES[self.type]


PARAM_BYTES = {"i32": 4, "f32": 4, "i64": 8, "f64": 8, "tensor_map": 128}


@dataclass(frozen=True, kw_only=True)
class Signature:
    """All that a launch needs to know about a kernel."""

    name: str
    params: tuple[Param, ...]
    threads: int
    shared_bytes: int
    cluster: int = 1
    dependent_launch: bool = False  # It waits for earlier kernels itself, so it may start before they end.
    wave_lanes: int = 0  # If the kernel chooses the width of its waves.

    @property
    def param_bytes(self) -> int:
        return max((param.offset + param.size for param in self.params), default=0)


@dataclass(frozen=True, kw_only=True)
class Kernel:
    signature: Signature
    body: Block = field(repr=False)
    lanes: int
    occupancy: int = 1  # Work-groups that must fit on one compute unit, which limits the registers.
    preload_arguments: bool = False  # The first arguments arrive in registers, where the target can do that.
    max_registers: int = 0  # For AMD: a limit on ordinary vector registers, below the target's own.
    code_object_version: int = 0  # For AMD: another than the target's own.
    harmless_spill_bytes: int = 0  # For Hopper's own loop, which otherwise may not spill.
    header: tuple[str, ...] = ()  # Comment lines for the top of the generated source.
