"""The checks that wrapped operands and their encoders make of an array. Each refusal names the remedy."""

import numbers
from collections.abc import Sequence
from typing import Any

from gemmsmith.api.arrays.registry import library_of
from gemmsmith.api.arrays.spans import HOST
from gemmsmith.api.encoded import turned_shape
from gemmsmith.errors import InvalidInput
from gemmsmith.problem.dtypes import Array


def k_axis(name: str, array: Any, axis: object) -> int:
    """Check an array and the axis along which its K runs, and return that as -1 or -2."""
    library_of(name, array)
    return normal_axis(name, array.shape, axis)


def normal_axis(name: str, shape: Sequence[Any], axis: object) -> int:
    """Return one of the last two axes of this shape as -1 or -2, and refuse any other."""
    if (rank := len(shape)) < 2:
        raise InvalidInput(f"{name} has shape {tuple(shape)}, but must be a matrix or a batch; add an axis")
    if not isinstance(axis, numbers.Integral) or int(axis) not in (-1, -2, rank - 1, rank - 2):
        raise InvalidInput(f"axis={axis!r:.40} must be one of the last two, which K runs along; use -1 or -2")
    return int(axis) % rank - rank


def check_dense(name: str, array: Any, axis: int) -> None:
    """Refuse a shuffled array whose matrices are not each one run of memory, with K along `axis`."""
    span = library_of(name, array).span(name, array)
    if (span.strides[axis], span.strides[-3 - axis]) != (span.dtype.bytes, span.dtype.bytes * span.shape[axis]):
        raise InvalidInput(f"{name} is shuffled, so each matrix must be dense; pass it as prepack left it")


def check_depth(k: int, multiple: int, what: str) -> None:
    if k % multiple:
        raise InvalidInput(f"K is {k}, but {what} needs a multiple of {multiple} to fill its bytes; pad it with zeros")


def on_the_host(name: str, array: Any) -> Array | None:
    """Give the values of an array, unless it is on a GPU or is being traced."""
    library = library_of(name, array)
    if type(array).__name__ in ("FakeTensor", "FunctionalTensor"):
        return None
    span = library.span(name, array)
    return span.at(span.address) if span.place == HOST else None


def type_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def check_type(what: str, array: Any, wanted: Sequence[str]) -> None:
    if library_of(what, array).name == "CuPy":  # It has no fp8 types.
        wanted = ["uint8" if name.startswith("float8") else name for name in wanted]
    if type_name(array) not in wanted:
        raise InvalidInput(
            f"{what} must be {' or '.join(wanted)}, not {type_name(array)}; "
            "convert it, or let gemmsmith.quantize or gemmsmith.compress encode the matrix"
        )


def check_shape(name: str, array: Any, wanted: tuple[int, ...], owner: str) -> None:
    if (shape := tuple(array.shape)) != wanted:
        remedy = (
            "pass its transpose" if len(wanted) > 1 and shape == turned_shape(wanted) else "pass an array of that shape"
        )
        raise InvalidInput(f"{name} has shape {shape}, but {owner} needs {wanted}; {remedy}")
