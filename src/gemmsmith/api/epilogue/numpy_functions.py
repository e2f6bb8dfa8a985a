"""What each NumPy function does to traced arrays."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gemmsmith.api.epilogue import reductions, shaping
from gemmsmith.api.epilogue.arrays import Traced, elementwise, lifted, where
from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.problem import dtype_named
from gemmsmith.problem.dtypes import ALL_DTYPES, BOOL, DTYPES, F64, I64, stored_as
from gemmsmith.problem.epilogue.elementwise import ARITHMETIC, LOGIC, TESTS, WHOLE
from gemmsmith.problem.epilogue.expression import call
from gemmsmith.problem.epilogue.program import Fold

# What these mean where every operand is a condition.
_ON_CONDITIONS = {
    **dict.fromkeys(("bitwise_and", "multiply", "minimum"), "logical_and"),
    **dict.fromkeys(("bitwise_or", "add", "maximum"), "logical_or"),
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
}
_FOLDS: dict[str, Fold] = {"add": "sum", "maximum": "max", "minimum": "min", "logaddexp": "logsumexp"}


def _ufunc(name: str, *operands: Any) -> Traced:
    kinds = {lifted(operand).kind for operand in operands}
    name = _ON_CONDITIONS.get(name, name) if kinds == {"bool"} else name
    if name in LOGIC:
        return elementwise(LOGIC[name], operands, "bool", conditions=len(operands))
    if name in TESTS:
        return elementwise(TESTS[name], operands, "bool")
    if name not in ARITHMETIC:
        raise Unsupported(f"an epilogue takes {name} of conditions only; put comparisons in parentheses")
    return elementwise(ARITHMETIC[name], operands, "int" if name in WHOLE and "float" not in kinds else "float")


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for name, limits in (("maximum", (a_min, min)), ("minimum", (a_max, max))):
        for limit in limits:
            a = a if limit is None else _ufunc(name, a, limit)
    return a


def _astype(x: Traced, dtype: Any, *, copy: bool = True) -> Traced:
    """A result keeps the type. Inside the function the value is rounded to it, and computed with as before."""
    if isinstance(dtype, str) and (dtype not in ALL_DTYPES or dtype == "i8"):  # To NumPy, that is 8 bytes.
        dtype = np.dtype(dtype)
    if dtype in (bool, np.bool_):
        return elementwise(lambda condition: condition, [x], "bool", conditions=1, cast=BOOL)
    if dtype in (int, np.int64):
        return elementwise(WHOLE["trunc"], [x], "int", cast=I64)
    wanted = stored_as(dtype_named(dtype if dtype is not float else F64))
    if wanted.name not in DTYPES or wanted.kind == "complex":
        raise Unsupported(
            f"an epilogue cannot convert to {wanted}; for block formats, return gemmsmith.quantize(x, ...)"
        )
    if wanted.kind == "int":
        return elementwise(WHOLE["trunc" if x.kind == "float" else "positive"], [x], "int", cast=wanted)
    return elementwise(WHOLE["positive"] if wanted is F64 else partial(call, f"to_{wanted}"), [x], "float", cast=wanted)


def _round(a: Any, decimals: int = 0) -> Traced:
    return elementwise(lambda x: call("rint", x * 10.0**decimals) * 10.0**-decimals, [a], "float")


def _nan_to_num(x: Any, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Traced:
    """By default an infinity becomes the largest f32."""
    largest = float(np.finfo(np.float32).max)
    x = where(_ufunc("equal", x, math.inf), largest if posinf is None else posinf, x)
    x = where(_ufunc("equal", x, -math.inf), -largest if neginf is None else neginf, x)
    return where(_ufunc("isnan", x), nan, x)


def _full_like(a: Traced, fill_value: Any) -> Traced:
    """Fill the shape of `a` with a value of its kind: a condition, an integer or a real number."""
    if a.kind == "float":
        return shaping.broadcast_to(elementwise(WHOLE["positive"], [fill_value], "float"), a.shape)
    return shaping.broadcast_to(_astype(lifted(fill_value), bool if a.kind == "bool" else int), a.shape)


def _triangle(comparison: str, m: Traced, k: int = 0) -> Traced:
    """Keep the elements whose diagonal compares in that way with `k`, and zero the others."""
    rows, columns = (lifted(np.arange(size)) for size in m.shape[-2:])
    diagonal = _ufunc("subtract", columns, rows[:, None])
    return where(_ufunc(comparison, diagonal, k), m, False)


def _getitem(x: Traced, key: Any) -> Any:
    picked = reductions.picked_by_rows(x, key)
    return shaping.getitem(x, key) if picked is None else picked


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(_ufunc, name) for name in (*ARITHMETIC, *TESTS, *LOGIC, *_ON_CONDITIONS)},
    "where": where,
    "clip": _clip,
    "astype": _astype,
    **dict.fromkeys(("round", "around"), _round),
    "nan_to_num": _nan_to_num,
    "copy": lambda a: a,
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
    "full_like": _full_like,
    "zeros_like": partial(_full_like, fill_value=0),
    "ones_like": partial(_full_like, fill_value=1),
    "tril": partial(_triangle, "less_equal"),
    "triu": partial(_triangle, "greater_equal"),
    "getitem": _getitem,
    **{name: getattr(shaping, name) for name in ("reshape", "expand_dims", "squeeze", "broadcast_to", "flip")},
    **{name: getattr(shaping, name) for name in ("split", "unstack", "concatenate", "stack", "repeat", "tile")},
    "hstack": lambda tup: shaping.concatenate(tup, int(lifted(tup[0]).ndim > 1)),
    "hsplit": lambda ary, indices_or_sections: shaping.split(ary, indices_or_sections, int(ary.ndim > 1)),
    "sum": reductions.reducer("sum"),
    **dict.fromkeys(("max", "amax"), reductions.reducer("max")),
    **dict.fromkeys(("min", "amin"), reductions.reducer("min")),
    **{f"{name}.reduce": reductions.reducer(fold, default_axis=0) for name, fold in _FOLDS.items()},
    "mean": reductions.mean,
    "take_along_axis": reductions.take_along_axis,
}


def called(name: str, args: Sequence[Any], options: dict[str, Any]) -> Any:
    if name not in _FUNCTIONS:
        raise Unsupported(f"an epilogue cannot fuse {name}; docs/epilogues.md lists the functions that it can")
    function = _FUNCTIONS[name]
    try:
        return function(*args, **options)
    except TypeError:
        for option in sorted(options.keys() - inspect.signature(function).parameters.keys()):
            raise InvalidInput(f"in an epilogue, {name} takes no {option}=; drop it") from None
        raise
