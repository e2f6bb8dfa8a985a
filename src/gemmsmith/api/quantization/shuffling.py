"""Weights in the order that AMD's MFMA kernels read as plain runs, which `problem.shuffles` describes."""

from dataclasses import dataclass, field, replace
from typing import Any

from gemmsmith.api.arrays.libraries import element_type
from gemmsmith.api.arrays.math import in_module, readable
from gemmsmith.api.encoded import K_AXIS
from gemmsmith.api.operands import Quantized, quantized_type
from gemmsmith.api.operands.checks import check_dense
from gemmsmith.api.operands.operand import Operand
from gemmsmith.problem import shuffles
from gemmsmith.problem.dtypes import U8, natural_accumulator
from gemmsmith.problem.shuffles import SHUFFLED, Shuffle
from gemmsmith.solution.instructions import instructions_for
from gemmsmith.targets import Target


@dataclass(frozen=True, eq=False)
class Shuffled(Operand):
    """Plain (..., N, K) weights as `prepack` leaves them. `data` has their shape and type, but not their order."""

    _arrays = ("data",)
    _labels = ("order",)
    _fields = "data", "order"
    data: Any = field(repr=False)
    shape: tuple[int, ...] = field(init=False)
    axis: int = field(default=-1, kw_only=True)
    order: str = field(default=SHUFFLED, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        check_dense("data", self.data, self.axis)
        self._settle(self.axis)

    def _depth(self, stored: int) -> int:
        return stored

    def _in_plain_order(self) -> Any:
        """Return the matrix that it stands for, in a new array."""
        rows_first = self.data.swapaxes(self.axis, -1)
        return _reordered(rows_first, _of_values(rows_first), undo=True).swapaxes(self.axis, -1)

    def _beside(self, side: str, other: Any) -> tuple[Any, Any]:
        """A product that sums over the rows, as the gradient for the input does, takes a plain copy."""
        return (self if self.axis == K_AXIS[side] else self._in_plain_order()), other


def shuffled_array(weights: Any, target: Target) -> Any:
    """Return plain weights in the shuffled order, or as they are if the target has no use for that."""
    span = readable("weights", weights)[2]
    dtype = span.dtype
    if not (target.accumulator_registers and len(span.shape) >= 2 and dtype.bits in (8, 16) and dtype is not U8):
        return weights
    rows = instructions_for((dtype, dtype), natural_accumulator(dtype), target, reads_shared=False)
    is_taken_as_stored = bool(rows) and rows[0].a_type is dtype
    if not (is_taken_as_stored and _is_whole(weights, _of_values(weights))):
        return weights
    return Shuffled(_reordered(weights, _of_values(weights)))


def suits_shuffling(weights: Quantized, target: Target) -> bool:
    """Say whether the target's MFMA takes these (..., N, K) weights with their scales, and they need no filler."""
    operand_type = quantized_type(weights.format)
    is_native = target.accumulator_registers > 0 and any(
        row.a_type is operand_type.dtype for row in target.scaled_instructions
    )
    if not (is_native and operand_type.scaling == "mx" and shuffles.can_shuffle(operand_type.dtype)):
        return False
    return weights.permutation is None and weights.shape[-1] % 256 == 0 and _is_whole(weights.scales, shuffles.SCALES)


def shuffled_mx(weights: Quantized) -> Quantized:
    """Return plain (..., N, K) weights with their elements and their scales shuffled."""
    data, scales = _reordered(weights.data, shuffles.of_values(U8)), _reordered(weights.scales, shuffles.SCALES)
    return replace(weights, data=data, scales=scales, order=SHUFFLED)


def unshuffled_mx(weights: Quantized) -> Quantized:
    """Return shuffled weights in the plain order, and any others as they are."""
    if weights.order != SHUFFLED:
        return weights
    if weights.axis != -1:
        return unshuffled_mx(weights.mT).mT
    data = _reordered(weights.data, shuffles.of_values(U8), undo=True)
    return replace(weights, data=data, scales=_reordered(weights.scales, shuffles.SCALES, undo=True), order="")


def _of_values(array: Any) -> Shuffle:
    return shuffles.of_values(element_type("weights", array.dtype))


def _is_whole(array: Any, shuffle: Shuffle) -> bool:
    *_, rows, depth = array.shape
    return rows * depth > 0 and (shuffle.padded("n", rows), shuffle.padded("k", depth)) == (rows, depth)


def _reordered(array: Any, shuffle: Shuffle, *, undo: bool = False) -> Any:
    xp, array = in_module("weights", array)
    bits = array.view(getattr(xp, f"int{8 * array.itemsize}"))  # PyTorch cannot copy every float type.
    result = xp.empty(tuple(array.shape), dtype=bits.dtype, device=array.device)
    result[...] = shuffle.applied(bits, xp, undo=undo)
    return result.view(array.dtype)
