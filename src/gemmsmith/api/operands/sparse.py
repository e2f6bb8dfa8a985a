"""`Sparse`: the values that a 2:4 sparse matrix keeps, with their places."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gemmsmith.api.operands.checks import check_depth, check_shape, check_type, k_axis, on_the_host, type_name
from gemmsmith.api.operands.operand import Operand
from gemmsmith.api.operators import is_compiling
from gemmsmith.errors import InvalidInput
from gemmsmith.problem.dtypes import DTYPES, Array
from gemmsmith.problem.encoding import GROUP, METADATA_DEPTH, positions_in

_SPARSE_TYPES = tuple(dict.fromkeys(dtype.numpy.name for dtype in DTYPES.values() if dtype.kind != "complex"))


@dataclass(frozen=True, eq=False)
class Sparse(Operand):
    """An operand with at most two values in each four along K. `compress` makes one.

    values     The two that are kept of each four.
    metadata   uint8. Each half of a byte, the low one first, has the places of two values in bits 1:0 and 3:2.
    axis       -1 if K is the last axis, as in A or a weight matrix, and -2 if it is the one before, as in B.
    """

    _arrays = _fields = "values", "metadata"
    values: Any = field(repr=False)
    metadata: Any = field(repr=False)
    axis: int = field(default=-1, kw_only=True)
    shape: tuple[int, ...] = field(init=False)

    def _depth(self, stored: int) -> int:
        return 2 * stored

    def __post_init__(self) -> None:
        if is_compiling():
            return self._check_while_compiling()
        axis, shape = k_axis("values", self.values, self.axis), list(self.values.shape)
        check_sparse_type("values", self.values)
        check_type("metadata", self.metadata, ["uint8"])
        metadata = on_the_host("metadata", self.metadata)
        shape[axis] *= 2
        check_depth(shape[axis], METADATA_DEPTH, "a sparse operand")
        vars(self).update(axis=axis, shape=tuple(shape))
        shape[axis] //= METADATA_DEPTH
        check_shape("metadata", self.metadata, tuple(shape), f"a sparse operand of shape {self.shape}")
        if metadata is not None:
            _check_metadata(metadata)


def check_sparse_type(name: str, array: Any) -> None:
    if type_name(array) not in _SPARSE_TYPES:
        raise InvalidInput(
            f"{name} holds {type_name(array)}, which cannot be sparse; convert it to one of {', '.join(_SPARSE_TYPES)}"
        )


def _check_metadata(metadata: Array) -> None:
    places = positions_in(np.arange(256, dtype=np.uint8)[:, None])
    is_bad = (places[:, 0::2] >= places[:, 1::2]).any(1)[metadata]
    if is_bad.any():
        at = tuple(map(int, np.unravel_index(is_bad.argmax(), is_bad.shape)))
        first, second, *rest = places[metadata[at]].tolist()
        raise InvalidInput(
            f"metadata{list(at)} is {metadata[at]:#04x}, which keeps the places {(first, second)} and {tuple(rest)} "
            f"of two groups of {GROUP}; in each, the first must be below the second, as gemmsmith.compress writes them"
        )
