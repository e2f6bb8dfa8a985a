"""The products that are one call each."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from gemmsmith.api.dispatch.keys import Routines
from gemmsmith.api.operators import as_operator, is_watched
from gemmsmith.api.options import GroupedOptions, Options
from gemmsmith.errors import InvalidInput
from gemmsmith.runtime.prepared import activate_libraries
from gemmsmith.runtime.tuned import Tuned

ROUTINES = Routines(limit=4096)
_shortcuts = ROUTINES.shortcuts  # Each function tries them itself: one more call would cost 0.3 us.
_NOT_ARRAYS = (AttributeError, RuntimeError, TypeError)  # The general way says what is wrong.


def einsum(
    subscripts: str, a: Any, b: Any, *, sizes: Mapping[str, int] | None = None, **options: Unpack[Options]
) -> Any:
    """Contract two arrays as `numpy.einsum` would, with no transposed copy of either.

    An axis of a or b may also be a sum in parentheses, and is zero wherever that sum lies outside it:

        einsum("(i + r - 1), r -> i", signal, taps, sizes={"i": len(signal)})     # Padded by one at each end.
        einsum("(4 - i), i", a, b)                                                # a, from last to first.

    sizes       Of the indices that appear only in parentheses. With `out`, those in its shape are known.
    options     Those of `matmul`. c, bias and the scales broadcast against the result.

    docs/contractions.md has the rules.
    """
    if is_watched(a, b, options):
        return as_operator("einsum", subscripts, a, b, sizes=sizes, **options)
    passed: Mapping[str, Any] = options if sizes is None else {"sizes": sizes, **options}
    try:
        attempts = _shortcuts.get(label := ("einsum", subscripts, a.shape, b.shape, *passed), ())
    except _NOT_ARRAYS:
        attempts = label = ()
    for attempt in attempts:
        if (result := attempt(a, b, passed)) is not None:
            return result
    arguments = {"a": a, "b": b, "subscripts": subscripts, "sizes": sizes, **options}
    return ROUTINES.call(arguments, ("a", "b", "subscripts", "sizes"), passed, label)


def use_library(*paths: str | os.PathLike[str]) -> None:
    """Select from these tuned libraries or built folders from now on; with none, from the cost model alone."""
    if strays := [each for each in paths if not isinstance(each, str | os.PathLike)]:
        raise InvalidInput(f"use_library takes each path as an argument, not a {type(strays[0]).__name__}")
    activate_libraries(Tuned(map(Path, paths)))
    ROUTINES.clear()


def matmul(a: Any, b: Any, **options: Unpack[Options]) -> Any:
    """activation(alpha * scale_a * scale_b * (a @ b) + beta * c + bias), with the shape rules of `numpy.matmul`.

    Arrays on a GPU run there, on the current stream. Host arrays run on a GPU if there is one, else emulated.
    a and b may be `Quantized` or `Sparse`.

    c, alpha=1, beta=0      c may be the same array as out, and is not read when beta is 0.
    bias, scale_a, scale_b  Arrays of one element, of shape (N,) for the columns, or (M, 1) for the rows.
    activation              A name such as "gelu", or a Python function of one value.
    epilogue                A NumPy function of the whole product, in place of activation. It may pair or reduce
                            columns, and return a tuple. `epilogue_args` are its keywords. See docs/epilogues.md.
    out, out_dtype          Where the result goes, and its type.
    precision               The type to multiply in, such as "tf32", or "f16x3" for pieces. By default, their own.
    target, device          Such as "gfx942" and "emulator".
    solution                A `Solution`, or some of its parameters; selection picks the rest.

    docs/api.md lists the further options.
    """
    if is_watched(a, b, options):
        return as_operator("matmul", a, b, **options)
    try:
        attempts = _shortcuts.get(label := (a.shape, b.shape, *options), ())
    except _NOT_ARRAYS:
        attempts = label = ()
    for attempt in attempts:
        if (result := attempt(a, b, options)) is not None:
            return result
    return ROUTINES.call({"a": a, "b": b, **options}, ("a", "b"), options, label)


def grouped_matmul(a: Any, b: Any, offsets: Any, **options: Unpack[GroupedOptions]) -> Any:
    """Run G products whose sizes only the device knows, in one launch. `offsets` holds each group's running end.

    Forward, a is (rows, K) and b is (G, K, N): each group's rows meet its own matrix, giving (rows, N).
    For the weight gradient, a is (M, rows) and b is (rows, N): each group sums over its rows, giving (G, M, N).

    rows       Integers. The groups' rows are `a[rows]`, or `a[:, rows]` in a weight gradient, read with no copy.
    rows_of    "b" makes a weight gradient read `b[rows]` instead.

    The other options are those of `matmul`.
    """
    if is_watched(a, b, options):
        return as_operator("grouped_matmul", a, b, offsets, **options)
    passed = {"offsets": offsets, **options}
    try:
        attempts = _shortcuts.get(label := ("grouped", a.shape, b.shape, *options), ())
    except _NOT_ARRAYS:
        attempts = label = ()
    for attempt in attempts:
        if (result := attempt(a, b, passed)) is not None:
            return result
    return ROUTINES.call({"a": a, "b": b, **passed}, ("a", "b", "offsets"), passed, label)
