"""Reducing along whole rows or whole columns, and picking one element from each."""

import math
import operator
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gemmsmith.api.epilogue.arrays import Index, Line, Row, Shape, Traced, elementwise, lifted, where
from gemmsmith.api.epilogue.shaping import reshape
from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.problem.epilogue.expression import Expr, named
from gemmsmith.problem.epilogue.function import MAX_ARGUMENTS, NUMBER_NAMES
from gemmsmith.problem.epilogue.program import Fold

if TYPE_CHECKING:
    from gemmsmith.api.epilogue.reading import Reading


@dataclass(frozen=True)
class Product:
    """The shape of `acc`."""

    batch: Shape
    m: int
    n: int
    dropped: str = ""  # The axes that it lacks because an operand is 1-D.

    @property
    def leading(self) -> Shape:
        """Its axes before the columns, as the function sees them."""
        return self.batch if "m" in self.dropped else (*self.batch, self.m)

    @property
    def rows_and_batches(self) -> Shape:
        return *self.batch, self.m

    @property
    def shape(self) -> Shape:
        return self.leading if "n" in self.dropped else (*self.leading, self.n)

    @property
    def rows(self) -> tuple[Row, ...]:
        return tuple(Row(axis) for axis in range(len(self.batch) + 1))

    def as_matrix(self, x: Traced) -> Traced | None:
        """Return `x` with the axes (*batch, M, columns), if it has the product's rows."""
        if x.shape[: len(self.leading)] != self.leading:
            return None
        return reshape(x, (*self.batch, self.m, math.prod(x.shape[len(self.leading) :])))


class Pick(NamedTuple):
    """An input that holds indices."""

    argument: str
    length: int
    line: Line | None


@dataclass
class Call:
    """What one call of the function has asked for so far, besides its results."""

    product: Product
    numbers: int  # The run-time numbers that have a name.
    sizes: dict[str, float] = field(default_factory=dict)
    picks: list[Pick] = field(default_factory=list)

    def size(self, value: float) -> Traced:
        """Return a number that follows from the shapes.

        It is passed at run time, so that other shapes share the kernel.
        """
        if self.numbers == MAX_ARGUMENTS:
            raise Unsupported(f"an epilogue takes up to {MAX_ARGUMENTS} numbers, counting one for each mean and pick")
        name = NUMBER_NAMES[self.numbers]
        self.numbers += 1
        self.sizes[name] = value
        return Traced((), "float", lambda index, reading: named(name))


CALL: ContextVar[Call] = ContextVar("call")


def _kept_axis(x: Traced, axes: tuple[int, ...], product: Product) -> str:
    first_column = len(product.leading)
    if x.source in ("m", "n"):
        raise Unsupported("a reduction cannot be reduced again in the kernel; return it, and finish outside")
    if product.as_matrix(x) is None:
        raise Unsupported(
            f"only an array with the product's rows, {product.leading}, can be reduced, not one of shape {x.shape}; "
            "reduce it outside, and pass the result in epilogue_args"
        )
    long = {axis for axis in axes if x.shape[axis] != 1}
    columns = range(first_column, x.ndim)
    if "m" not in product.dropped and first_column - 1 in axes and long <= {first_column - 1}:
        return "n"
    if long == {axis for axis in columns if x.shape[axis] != 1}:
        return "m"
    raise Unsupported(
        f"an epilogue reduces along whole rows (axis=-1) or whole columns (axis=-2), but this takes the axes {axes} of "
        f"shape {x.shape}; reduce along one of those, and finish outside"
    )


def _axes(x: Traced, axis: Any) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def reduced(fold: Fold, x: Traced, axis: Any, keepdims: bool) -> Traced:
    axes, product, line = _axes(x, axis), CALL.get().product, Line.current()
    kept = _kept_axis(x, axes, product)
    numbers = elementwise(lambda value: value, [x], "float")
    if fold in ("max", "min") and any(x.shape[each] == 0 for each in axes):
        raise InvalidInput(f"the {fold} of no elements is not defined; the array has shape {x.shape}")
    matrix = product.as_matrix(numbers)
    assert matrix is not None

    def element(index: Index, reading: "Reading") -> Expr:
        return reading.reduction(fold, kept, matrix, index, line)

    own = (product.m, 1) if kept == "m" else (1, matrix.shape[-1])
    result = Traced((*product.batch, *own), "float", element, [matrix], source=kept)
    sizes = ((1 if each in axes else size, each in axes) for each, size in enumerate(x.shape))
    return reshape(result, [size for size, is_reduced in sizes if keepdims or not is_reduced])


def reducer(fold: Fold, default_axis: int | None = None) -> Callable[..., Traced]:
    """A ufunc's `reduce` takes axis 0 by default, and NumPy's functions take all axes."""

    def reduce(a: Traced, axis: Any = default_axis, *, keepdims: bool = False) -> Traced:
        return reduced(fold, a, axis, keepdims)

    return reduce


def mean(a: Traced, axis: Any = None, *, keepdims: bool = False) -> Any:
    count = math.prod(a.shape[each] for each in _axes(a, axis))
    share = CALL.get().size(1 / count if count else math.nan)
    return elementwise(operator.mul, [reduced("sum", a, axis, keepdims), share], "float")


def take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Any:
    """It is the sum of the one element whose position matches. An index out of range gives NaN."""
    x, index, call = lifted(arr), lifted(indices), CALL.get()
    axis = normalize_axis_index(axis, x.ndim)
    if index.kind != "int":
        raise InvalidInput(f"the indices of take_along_axis must be integers, not {index.kind}s")
    if index.ndim != x.ndim or index.shape[axis] != 1:
        raise Unsupported(
            f"an epilogue picks one element from each row or column, so the indices need {x.ndim} axes, with length 1 "
            f"along axis {axis}, not the shape {index.shape}; for one in each row, use index[..., None]"
        )
    if index.argument:
        call.picks.append(Pick(index.argument, x.shape[axis], Line.current()))
    positions = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis))
    signed: Any = index  # Its operators are set by name, where a type checker cannot see them.
    length: Any = call.size(x.shape[axis])
    is_picked = where(signed < 0, signed + length, signed) == positions
    picked = reduced("sum", where(is_picked, x, 0), axis, keepdims=True)
    return where((signed >= -length) & (signed < length), picked, math.nan)


def picked_by_rows(x: Traced, key: Any) -> Any:
    """Return `x[numpy.arange(M), index]`, or None if the key is not of that form."""
    is_pair = isinstance(key, tuple) and len(key) == x.ndim == 2 and isinstance(key[1], Traced)
    if not (is_pair and isinstance(key[0], np.ndarray) and np.array_equal(key[0], np.arange(len(x)))):
        return None
    return take_along_axis(x, key[1][..., None], -1)[:, 0]
