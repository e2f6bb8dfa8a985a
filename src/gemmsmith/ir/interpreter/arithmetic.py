"""The meaning of arithmetic and conversions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gemmsmith.ir.core import F32, I32, PRED, TOKEN, Op
from gemmsmith.ir.interpreter.state import NUMPY_TYPES, Wave, as_words, filled, from_words, runs
from gemmsmith.problem.dtypes import Array

POISON = 0x7FC0DEAD


def _unsigned(x: Array) -> Array:
    return x.astype(np.int64) & 0xFFFFFFFF


_ANY_NUMBER: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_LANEWISE: dict[str, Callable[..., Any]] = {
    **_ANY_NUMBER,
    **{"f" + name: function for name, function in _ANY_NUMBER.items()},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
    **{"f" + name: getattr(np, name) for name in ("abs", "rint", "exp2", "log2", "sqrt")},
    "fneg": np.negative,
    "frcp": np.reciprocal,
    "fma": lambda a, b, c: a.astype(np.float64 if a.itemsize == 4 else np.longdouble) * b + c,
    "shl": lambda a, b: a << (b & 31),
    "sar": lambda a, b: a >> (b & 31),
    "shr": lambda a, b: _unsigned(a) >> (b & 31),
    "mulhi": lambda a, b: (_unsigned(a) * _unsigned(b)) >> 32,
    "select": np.where,
    "widen": lambda a: a,
    "truncate_unsigned": lambda a: np.clip(np.nan_to_num(a.astype(np.float64)), 0, 2**32 - 1).astype(np.int64),
}


# Operations whose results follow from their arguments alone, whichever lanes are on.
STATELESS = frozenset({*_LANEWISE, "convert", "extract", "concat", "permute", "window", "param", "thread_id"})


@runs(*_LANEWISE)
def _lanewise(w: Wave, op: Op) -> None:
    result = op.results[0]
    w.values[result] = _LANEWISE[op.name](*[w[arg] for arg in op.args]).astype(NUMPY_TYPES[result.type], copy=False)


@runs("convert")
def _convert(w: Wave, op: Op) -> None:
    x, result = w[op.args[0]], op.results[0]
    if result.type is I32:
        x = np.clip(np.rint(np.nan_to_num(x.astype(np.float64))), -(2**31), 2**31 - 1)
    w.values[result] = x.astype(NUMPY_TYPES[result.type])


@runs("permute")
def _permute(w: Wave, op: Op) -> None:
    w.set_bytes(op.results[0], slice(None), np.hstack([w.bytes(arg) for arg in op.args])[:, list(op.attrs["picks"])])


@runs("pack")
def _pack(w: Wave, op: Op) -> None:
    dtype = op.attrs["dtype"]
    pair = np.stack([w.per_lane(arg) for arg in op.args], axis=1)
    pair = np.clip(pair, -dtype.largest, dtype.largest) if dtype.is_fp8 else pair
    w.set_bytes(op.results[0], slice(None), pair.astype(dtype.numpy).view(np.uint8))


@runs("unpack")
def _unpack(w: Wave, op: Op) -> None:
    w.values[op.results[0]] = (
        w.bytes(op.args[0]).view(op.attrs["dtype"].numpy)[:, op.attrs["position"]].astype(np.float32)
    )


@runs("extract")
def _extract(w: Wave, op: Op) -> None:
    source, result, first = op.args[0], op.results[0], op.attrs["word"]
    contents = w[source]
    if source.type is result.type:
        w.values[result] = contents
    elif result.type in (I32, F32) and contents.itemsize == 4:
        w.values[result] = (contents[first] if contents.ndim == 2 else contents).view(NUMPY_TYPES[result.type])
    else:
        w.values[result] = from_words(as_words(contents)[first : first + result.type.words], result.type)


@runs("concat")
def _concat(w: Wave, op: Op) -> None:
    w.set_bytes(op.results[0], slice(None), np.hstack([w.bytes(part) for part in op.args]))


@runs("declare")
def _declare(w: Wave, op: Op) -> None:
    var = op.results[0]
    w.values[var] = filled(var.type, np.nan if var.type is F32 else POISON if var.type is not PRED else 0)


@runs("assign")
def _assign(w: Wave, op: Op) -> None:
    source, var, first = op.args[0], op.results[0], op.attrs["word"]
    if source.type is var.type or var.type is TOKEN:
        return w.set(var, w[source])
    rows = as_words(w.per_lane(var)).copy()
    rows[first : first + source.type.words] = as_words(w[source])
    return w.set(var, from_words(rows, var.type))
