"""Scalars and fragments, and the elementwise work that both allow.

Arithmetic is done in i32, f32 or f64, whichever is the widest among the operands. A fragment that was
loaded keeps its elements packed, so one that only passes through is never converted.
"""

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, overload

from gemmsmith import ir
from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.ir import F32, F64, I32, PRED, Bytes, functions
from gemmsmith.lang.tracing import current
from gemmsmith.problem import DType, dtype_named, dtypes
from gemmsmith.targets import Layout

_WIDENING = (PRED, I32, F32, F64)
_DTYPE_OF = {PRED: dtypes.I32, I32: dtypes.I32, F32: dtypes.F32, F64: dtypes.F64}


class TileRole(Protocol):
    """What a fragment knows of the part that it plays in a tiling."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def layout(self) -> Layout: ...


def element_type(name: object) -> DType:
    dtype = dtype_named(name)
    if dtype.kind == "complex" or dtype.name not in dtypes.DTYPES:
        raise Unsupported(f"a fragment cannot hold {dtype}; use a real type of at least 8 bits")
    return dtype


def _type_of(operand: object) -> ir.Type:
    if isinstance(operand, Elementwise):
        return operand._values()[0].type
    if not isinstance(operand, numbers.Real):
        raise InvalidInput(f"expected a number, a Scalar or a Fragment, not {type(operand).__name__}")
    return PRED if isinstance(operand, bool) else I32 if isinstance(operand, numbers.Integral) else F32


def _cast(value: ir.Value, type: ir.Type) -> ir.Value:
    return ir.convert(ir.select(value, 1, 0) if value.type is PRED and type is not PRED else value, type)


def values_of(operand: Any, type: ir.Type, count: int = 1) -> list[ir.Value]:
    """A thread's `count` elements of `operand`, as a `type` that is at least as wide."""
    if _WIDENING.index(_type_of(operand)) > _WIDENING.index(type):
        remedy = "compare it with something" if type is PRED else f"convert it with .to('{type}')"
        raise InvalidInput(f"expected {'a condition' if type is PRED else type}, not {_type_of(operand)}; {remedy}")
    if isinstance(operand, Fragment):
        return [_cast(value, type) for value in operand._values()]
    if isinstance(operand, Elementwise):
        return [_cast(operand._values()[0], type)] * count
    if type is I32 and not -(2**31) <= operand < 2**31:
        raise InvalidInput(f"{operand} does not fit a 32-bit integer; write it as a float")
    return [ir.constant(operand, type)] * count


def single(operand: object, type: ir.Type, what: str, *, uniform: bool = False) -> ir.Value:
    if isinstance(operand, Fragment):
        raise InvalidInput(f"{what} must be one number, not a Fragment")
    value = values_of(operand, type)[0]
    if uniform and not value.uniform:
        raise InvalidInput(f"{what} must be the same in all lanes of a wave; derive it from arguments and group_id")
    return value


def _common_shape(operands: Sequence[object]) -> "Fragment | None":
    fragments = [operand for operand in operands if isinstance(operand, Fragment)]
    for other in fragments[1:]:
        if other._layout != fragments[0]._layout:
            raise InvalidInput(f"threads hold different elements of {fragments[0]} and {other}; load both alike")
    return fragments[0] if fragments else None


def _result(values: list[ir.Value], like: "Fragment | None") -> Any:
    return Scalar(values[0]) if like is None else Fragment(like._role, like._layout, values)


def elementwise(function: Callable[..., ir.Value], *operands: object, least: ir.Type = I32, most: ir.Type = F64) -> Any:
    current()
    like = _common_shape(operands)
    type = max(least, *map(_type_of, operands), key=_WIDENING.index)
    type = min(type, most, key=_WIDENING.index)
    columns = [values_of(operand, type, 1 if like is None else like._layout.registers) for operand in operands]
    return _result([function(*row) for row in zip(*columns, strict=True)], like)


def _floor_divide(a: ir.Value, b: ir.Value) -> ir.Value:
    """Rounds down, as Python does. The IR divides only numbers that are not negative."""
    if b.const == 0:
        raise InvalidInput("division by zero; check the divisor")
    a, b = ir.select(b < 0, -a, a), ir.maximum(b, -b)
    return ir.select(a < 0, ~(ir.maximum(~a, 0) // b), ir.maximum(a, 0) // b)


def _remainder(a: ir.Value, b: ir.Value) -> ir.Value:
    return a - _floor_divide(a, b) * b


def _operator(function: Callable[..., ir.Value], *, reflected: bool = False, **types: ir.Type) -> Callable[..., Any]:
    return lambda *operands: elementwise(function, *(operands[::-1] if reflected else operands), **types)


def _both_ways(function: Callable[..., ir.Value], **types: ir.Type) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(function, reflected=False, **types), _operator(function, reflected=True, **types)


def _in_place(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def update(self: "Elementwise", other: object) -> "Elementwise":
        self.set(function(self, other))
        return self

    return update


class Elementwise:
    __array_ufunc__ = None

    def _values(self) -> list[ir.Value]:
        raise NotImplementedError

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(functions.divide, least=F32)
    __floordiv__, __rfloordiv__ = _both_ways(_floor_divide, most=I32)
    __mod__, __rmod__ = _both_ways(_remainder, most=I32)
    __and__, __rand__ = _both_ways(operator.and_, least=PRED, most=I32)
    __or__, __ror__ = _both_ways(operator.or_, least=PRED, most=I32)
    __xor__, __rxor__ = _both_ways(operator.xor, least=PRED, most=I32)
    __lt__, __gt__ = _both_ways(operator.lt)
    __le__, __ge__ = _both_ways(operator.le)
    __eq__, __ne__ = _operator(ir.Value.eq), _operator(ir.Value.ne)
    __neg__ = _operator(operator.neg)
    __invert__ = _operator(operator.invert, reflected=False, least=PRED, most=I32)
    __abs__ = _operator(lambda x: ir.maximum(x, -x) if x.type is I32 else ir.unary("fabs", x))

    def __bool__(self) -> bool:
        raise InvalidInput("this value is known only when the kernel runs; use `with lang.when(...)`, `&` and `|`")

    def __index__(self) -> int:
        raise InvalidInput("this value is known only when the kernel runs; loop with `lang.range`, or pass a constant")

    def set(self, value: "Elementwise | float") -> None:
        """Overwrite a variable or an accumulator."""
        raise InvalidInput("this value cannot change; make a copy that can with `lang.variable`")


class Changeable(Elementwise):
    """`x += y` changes it in place, so it carries a value around a loop or out of a `when`."""

    __iadd__, __isub__ = _in_place(operator.add), _in_place(operator.sub)
    __imul__, __itruediv__ = _in_place(operator.mul), _in_place(operator.truediv)


class Scalar(Elementwise):
    """One number or condition in each thread."""

    def __init__(self, value: ir.Value) -> None:
        self._value = value

    def _values(self) -> list[ir.Value]:
        return [ir.snapshot(self._value)]

    def to(self, dtype: object) -> "Scalar":
        """Rounded to the nearest value of `dtype`."""
        wanted = element_type(dtype)
        return Scalar(ir.unpack(ir.pack([_numeric(self._values()[0])], wanted), 0, wanted))


def _numeric(value: ir.Value) -> ir.Value:
    return _cast(value, I32) if value.type is PRED else value


class _ScalarVariable(Scalar, Changeable):
    _value: ir.Var

    def set(self, value: Elementwise | float) -> None:
        new = single(value, self._value.type, "a scalar variable's value")
        if self._value.uniform and (current().divergence or not new.uniform):
            raise InvalidInput("this variable is shared by a wave's lanes; make it with `per_lane=True`")
        self._value.set(new)


class Fragment(Elementwise):
    """One tile of a matrix, spread over the registers of the work-group."""

    def __init__(self, role: TileRole, layout: Layout, values: Sequence[ir.Value] = ()) -> None:
        self._role, self._layout, self._computed = role, layout, list(values)

    def __repr__(self) -> str:
        shared_load = "" if self._layout == self._role.layout else ", as a shared load dealt it"
        return f"<{self._role} of {self.dtype}{shared_load}>"

    @property
    def shape(self) -> tuple[int, int]:
        return self._role.shape

    @property
    def dtype(self) -> DType:
        return _DTYPE_OF[self._values()[0].type]

    def to(self, dtype: object) -> "Fragment":
        """Rounded to the nearest value of `dtype`."""
        wanted = element_type(dtype)
        return Packed.of_words(self, wanted, self._words(wanted))

    def _values(self) -> list[ir.Value]:
        return self._computed

    def _vectors(self, groups: Sequence[Sequence[int]], dtype: DType) -> list[ir.Value]:
        """Return, for each group of registers, their elements side by side."""
        values = self._values()
        return [ir.pack([_numeric(values[register]) for register in group], dtype) for group in groups]

    def _words(self, dtype: DType) -> list[ir.Value]:
        registers, step = range(self._layout.registers), max(1, 4 // dtype.bytes)
        return self._vectors([registers[start : start + step] for start in registers[::step]], dtype)

    def _assigned(self, value: object) -> "Fragment":
        _common_shape([self, value])
        values = values_of(value, ir.register_type(self.dtype), self._layout.registers)
        return value if isinstance(value, Packed) else Fragment(self._role, self._layout, values)


class Packed(Fragment):
    def __init__(self, role: TileRole, layout: Layout, dtype: DType, elements: Sequence[Bytes]) -> None:
        super().__init__(role, layout)
        self._dtype, self._elements = dtype, elements

    @classmethod
    def of_words(cls, like: Fragment, dtype: DType, words: Sequence[ir.Value]) -> Self:
        places = (divmod(register, max(1, 4 // dtype.bytes)) for register in range(like._layout.registers))
        return cls(like._role, like._layout, dtype, [Bytes(words[word], at * dtype.bytes) for word, at in places])

    @property
    def dtype(self) -> DType:
        return self._dtype

    def _values(self) -> list[ir.Value]:
        return [ir.unpack(value, offset // self._dtype.bytes, self._dtype) for value, offset in self._elements]

    def _vectors(self, groups: Sequence[Sequence[int]], dtype: DType) -> list[ir.Value]:
        if dtype is not self._dtype:
            return super()._vectors(groups, dtype)
        return [ir.gather([self._elements[register] for register in group], dtype.bytes) for group in groups]


class _FragmentVariable(Packed, Changeable):
    def set(self, value: Elementwise | float) -> None:
        variables = dict.fromkeys(element.value for element in self._elements)
        for var, word in zip(variables, self._assigned(value)._words(self._dtype), strict=True):
            assert isinstance(var, ir.Var)
            var.set(word)


class Accumulator(Fragment, Changeable):
    """The registers that `mma` adds into."""

    def __init__(self, role: TileRole, registers: ir.Accumulator) -> None:
        super().__init__(role, role.layout)
        self._registers = registers

    def _values(self) -> list[ir.Value]:
        return [self._registers.get(index)[0] for index in range(self._layout.registers)]

    def set(self, value: Elementwise | float) -> None:
        for index, number in enumerate(values_of(self._assigned(value), self._registers.type)):
            self._registers.set(index, (number,))


@overload
def variable(initial: Fragment, *, per_lane: bool = False) -> Fragment: ...
@overload
def variable(initial: Scalar | float, *, per_lane: bool = False) -> Scalar: ...
def variable(initial: Elementwise | float, *, per_lane: bool = False) -> Elementwise:
    """Return a copy that `set` and `+=` change.

    The lanes of a wave share a scalar one, if they can, unless `per_lane`.
    """
    trace = current()
    if isinstance(initial, Fragment):
        words = [ir.variable(word, uniform=False) for word in initial._words(initial.dtype)]
        return _FragmentVariable.of_words(initial, initial.dtype, words)
    value = single(initial, _type_of(initial), "a variable's value")
    return _ScalarVariable(ir.variable(value, uniform=value.uniform and not per_lane and not trace.divergence))


def where(condition: Elementwise, if_true: Elementwise | float, if_false: Elementwise | float) -> Any:
    """Return one of two values, chosen for each element."""
    current()
    like = _common_shape([condition, if_true, if_false])
    count = 1 if like is None else like._layout.registers
    type = max(_type_of(if_true), _type_of(if_false), key=_WIDENING.index)
    columns = values_of(condition, PRED, count), values_of(if_true, type, count), values_of(if_false, type, count)
    return _result(list(map(ir.select, *columns)), like)


def maximum(a: Elementwise | float, b: Elementwise | float) -> Any:
    """NaN if either is."""
    return elementwise(ir.maximum, a, b)


def minimum(a: Elementwise | float, b: Elementwise | float) -> Any:
    """NaN if either is."""
    return elementwise(ir.minimum, a, b)


def _of_floats(function: Callable[[ir.Value], ir.Value]) -> Callable[[Elementwise | float], Any]:
    return lambda x: elementwise(function, x, least=F32)


erf, exp, log = _of_floats(functions.erf), _of_floats(functions.exp), _of_floats(functions.log)
sigmoid, sqrt, tanh = _of_floats(functions.sigmoid), _of_floats(functions.sqrt), _of_floats(functions.tanh)
