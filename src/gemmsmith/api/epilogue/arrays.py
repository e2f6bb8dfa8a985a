"""The arrays that an epilogue function is called with. They have a shape, but no values.

Each knows how to give the expression for one of its elements, by asking its operands for theirs:

    acc[..., 1::2]    at (row, j)    is    acc at (row, 2j + 1)

An index along the columns is a NumPy array, with an entry for every place at once. Batches and rows are only named,
by a `Row`, since a kernel never moves an element to another row.
"""

import linecache
import math
import numbers
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial, partialmethod
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from gemmsmith.api.arrays.registry import find_library
from gemmsmith.api.shapes import common_shape
from gemmsmith.errors import Error, InvalidInput, Unsupported
from gemmsmith.formulas import varies
from gemmsmith.problem import DType
from gemmsmith.problem.dtypes import Array
from gemmsmith.problem.epilogue.expression import Expr, call

if TYPE_CHECKING:
    from gemmsmith.api.epilogue.reading import Reading

Kind = Literal["bool", "int", "float"]
Shape = tuple[int, ...]
_LIBRARY_FOLDERS = (str(Path(__file__).parents[1]), str(Path(np.__file__).parent))


@dataclass(frozen=True)
class Row:
    """Any index along this one of the product's leading axes: its batch axes, and then M."""

    axis: int


Index = tuple[Row | Array | int, ...]


class Line(NamedTuple):
    """A line of the user's function."""

    file: str
    number: int

    @staticmethod
    def of(frame: FrameType, number: int) -> "Line | None":
        return None if frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS) else Line(frame.f_code.co_filename, number)

    @staticmethod
    def current() -> "Line | None":
        frame: FrameType | None = sys._getframe()
        while frame and not Line.of(frame, 0):
            frame = frame.f_back
        return frame and Line.of(frame, frame.f_lineno)


def at_line(line: Line | None, text: str, kind: type[Error] = Unsupported) -> Error:
    """Return the error that gives this reason, followed by the line."""
    if line is None:
        return kind(text)
    return kind(f"{text}\n  {line.file}, line {line.number}: {linecache.getline(*line).strip()}".removesuffix(": "))


class Traced:
    """An array inside an epilogue function. It acts as NumPy's do, and notes how each of its elements is made.

    `source` is "acc" if it depends on the product directly, and "m" or "n" if on reductions that keep that axis.
    """

    __array_priority__ = 1000

    def __init__(
        self,
        shape: Sequence[int],
        kind: Kind,
        element: Callable[[Index, "Reading"], Expr],
        operands: Sequence["Traced"] = (),
        *,
        source: str = "",
        cast: DType | None = None,
        argument: str = "",
        stored_type: str = "",
    ) -> None:
        self.shape, self.kind, self._element = tuple(shape), kind, element
        self.line = Line.current()
        self.cast = cast  # The type that its last step converted it to.
        self.argument = argument  # The input that it is, in whatever shape.
        self.stored_type = stored_type  # NumPy's name for that input's type.
        self.source = source or _common_source(operands)
        # Of its trailing axes, and those of all that it is made from. One that varies counts rows, not columns.
        self.spans = {span for axis in range(self.ndim) if not varies(span := math.prod(self.shape[axis:]))}
        self.spans.update(*(operand.spans for operand in operands))

    def at(self, index: Index, reading: "Reading") -> Expr:
        key: Hashable = (id(self), *(id(each) if isinstance(each, np.ndarray) else (each,) for each in index))
        if key not in reading.known:
            reading.known[key] = self._element(index, reading), self, index  # Kept alive, as their ids are in the key.
        return reading.known[key][0]

    def broadcast_at(self, index: Index, shape: Shape, reading: "Reading") -> Expr:
        """Return its element at `index` of the larger `shape`."""
        first = len(shape) - self.ndim
        pairs = zip(index[first:], self.shape, shape[first:], strict=True)
        return self.at(tuple(each if size == full else 0 for each, size, full in pairs), reading)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.cast:
            return self.cast.numpy
        return np.dtype(self.stored_type or {"bool": "bool", "int": "int64", "float": "float64"}[self.kind])

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        return (self[position] for position in range(len(self)))

    def __repr__(self) -> str:
        return f"<traced {self.kind} array of shape {self.shape}>"

    def __bool__(self) -> bool:
        raise Unsupported("an epilogue cannot branch on a value; use numpy.where, maximum or minimum")

    def __float__(self) -> float:
        raise Unsupported("an epilogue's values are not known while it is traced; use NumPy's functions, not math's")

    def __index__(self) -> int:
        raise Unsupported("an epilogue's values are not known while it is traced, so none can be a size or an axis")

    def __array__(self, *given: Any, **options: Any) -> Array:
        raise Unsupported("an epilogue's values are not known while it is traced, so this function cannot be fused")

    def __setitem__(self, key: Any, value: Any) -> None:
        raise Unsupported("an epilogue cannot assign to elements; use numpy.where, concatenate or stack")

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        return _numpy(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}", args, options)

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], options: Any) -> Any:
        return _numpy(function.__name__, args, options)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any], options: Any = None) -> Any:
        changed = {name: value for name, value in (options or {}).items() if (name, value) != ("inplace", False)}
        return _numpy(function.__name__, args, changed)

    def _method(self, name: str, *args: Any, **options: Any) -> Any:
        return _numpy(name, (self, *args), options)

    def _reflected(self, name: str, other: Any) -> Any:
        return _numpy(name, (other, self), {})

    def _in_place(self, other: Any) -> Any:
        raise Unsupported("an epilogue cannot change an array in place; write x = x + y rather than x += y")

    def __getitem__(self, key: Any) -> Any:
        return self._method("getitem", key)

    def reshape(self, *shape: Any) -> Any:
        return self._method("reshape", shape[0] if len(shape) == 1 else shape)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return lambda *args, **options: self._method(name, *args, **options)
        if name.startswith("_"):
            raise AttributeError(name)
        raise Unsupported(f"an epilogue cannot use .{name}; its arrays have {', '.join(_METHODS)} and reshape")


_METHODS = ("astype", "clip", "copy", "max", "mean", "min", "repeat", "round", "squeeze", "sum")
_BINARY = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "power", "and": "bitwise_and",
    "or": "bitwise_or", "xor": "bitwise_xor", "floordiv": "floor_divide", "mod": "remainder", "matmul": "matmul",
}  # fmt: skip
_OTHERS = {
    "neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert", "lt": "less", "le": "less_equal",
    "gt": "greater", "ge": "greater_equal", "eq": "equal", "ne": "not_equal",
}  # fmt: skip
for _operator, _name in (_BINARY | _OTHERS).items():
    setattr(Traced, f"__{_operator}__", partialmethod(Traced._method, _name))
for _operator, _name in _BINARY.items():
    setattr(Traced, f"__r{_operator}__", partialmethod(Traced._reflected, _name))
    setattr(Traced, f"__i{_operator}__", Traced._in_place)


def _numpy(name: str, args: Sequence[Any], options: dict[str, Any]) -> Any:
    from gemmsmith.api.epilogue.numpy_functions import called  # It is written in terms of this module.

    return called(name, args, options)


def _common_source(operands: Sequence[Traced]) -> str:
    sources = {operand.source for operand in operands} - {""}
    if len(sources) > 1 and "acc" in sources:
        raise Unsupported(
            "a reduction cannot be used on the product's elements, which are stored before it is complete; "
            "return both, and apply it afterwards or in the next product's epilogue"
        )
    if len(sources) > 1:
        raise Unsupported("reductions along rows and along columns cannot be combined; return each of them")
    return min(sources, default="")


def lifted(value: Any) -> Traced:
    """Make an operand of a NumPy function traced. It may be a number, or an array that `positions` recognises."""
    if isinstance(value, Traced):
        return value
    if not isinstance(value, numbers.Real | np.generic | np.ndarray | list | tuple):
        if find_library(value):
            raise Unsupported("the function uses an array that it was not passed; pass it in epilogue_args")
        raise InvalidInput(f"an epilogue computes with arrays and real numbers, not with a {type(value).__name__}")
    values = np.array(value)  # A copy, since the function may go on to change it.
    if values.dtype.kind not in "biufV":
        raise InvalidInput(f"an epilogue computes with real numbers, not with {values.dtype}")
    kind: Kind = "bool" if values.dtype.kind == "b" else "int" if values.dtype.kind in "iu" else "float"
    line = Line.current()

    def element(index: Index, reading: "Reading") -> Expr:
        number = reading.constant(values, index, line)
        return as_condition(number) if kind == "bool" else number

    return Traced(values.shape, kind, element)


def as_condition(number: Expr) -> Expr:
    return number != 0


def as_number(condition: Expr) -> Expr:
    return call("where", condition, 1, 0)


def elementwise(
    formula: Callable[..., Expr], operands: Sequence[Any], kind: Kind, *, conditions: int = 0, cast: DType | None = None
) -> Traced:
    """Apply a formula, which takes the first `conditions` of its operands as conditions, and the rest as numbers."""
    arrays = [lifted(operand) for operand in operands]
    if (shape := common_shape(*(array.shape for array in arrays))) is None:
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise InvalidInput(f"the shapes {shapes} do not broadcast; for one value in each row, use x[:, None]")

    def element(index: Index, reading: "Reading") -> Expr:
        values = []
        for position, array in enumerate(arrays):
            value = array.broadcast_at(index, shape, reading)
            if (array.kind == "bool") != (position < conditions):
                value = as_number(value) if array.kind == "bool" else as_condition(value)
            values.append(value)
        return formula(*values)

    return Traced(shape, kind, element, arrays, cast=cast)


def where(condition: Any, x: Any, y: Any) -> Traced:
    kinds = {lifted(x).kind, lifted(y).kind}
    if kinds == {"bool"}:
        return elementwise(lambda c, a, b: (c & a) | (~c & b), [condition, x, y], "bool", conditions=3)
    return elementwise(partial(call, "where"), [condition, x, y], "float" if "float" in kinds else "int", conditions=1)
