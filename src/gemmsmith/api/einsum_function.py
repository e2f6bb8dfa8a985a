"""Tensor contractions, written as `numpy.einsum` writes them.

The first call of a kind goes `einsum_subscripts` (parse), `einsum_indices` (give each index its size and strides)
and `einsum_lowering` (state the problem). From there on it is like any other product.
"""

from collections.abc import Mapping
from typing import Any, Unpack

from gemmsmith.api.functions import ROUTINES
from gemmsmith.api.options import Options


def einsum(
    subscripts: str, a: Any, b: Any, *, sizes: Mapping[str, int] | None = None, **options: Unpack[Options]
) -> Any:
    """The contraction of two arrays that `numpy.einsum` would give, with no transposed copy of either.

    An axis of a or b may also be a sum in parentheses, and is zero wherever that sum lies outside it:

        einsum("(i + r - 1), r -> i", signal, taps, sizes={"i": len(signal)})     # Padded by one at each end.
        einsum("(4 - i), i", a, b)                                                # a, from last to first.

    sizes       Of the indices that appear only in parentheses. With `out`, those in its shape are known.
    options     Those of `matmul`. c, bias and the scales broadcast against the result.

    docs/contractions.md has the rules.
    """
    passed: Mapping[str, Any] = options if sizes is None else {"sizes": sizes, **options}
    try:
        attempts = ROUTINES.shortcuts.get(label := ("einsum", subscripts, a.shape, b.shape, *passed), ())
    except (AttributeError, RuntimeError, TypeError):  # The general way says what is wrong.
        attempts = label = ()
    for attempt in attempts:
        if (result := attempt(a, b, passed)) is not None:
            return result
    arguments = {"a": a, "b": b, "subscripts": subscripts, "sizes": sizes, **options}
    return ROUTINES.call(arguments, ("a", "b", "subscripts", "sizes"), passed, label)
