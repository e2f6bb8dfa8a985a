"""What a call needs of an operand that is more than one plain array. It takes the wrapper apart:

{"a": Quantized(data, scales, "mxfp4")}   becomes   {"a": data, "a.scales": scales, "a.format": "mxfp4"}
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Self

from gemmsmith.api.arrays.registry import is_traced_by_jax
from gemmsmith.api.operators import is_transforming, is_watched
from gemmsmith.api.options import Arguments
from gemmsmith.errors import InvalidInput

K_AXIS = {"a": -1, "b": -2}


class Encoded:
    """A matrix, or a batch of them, that is encoded along `axis`: the K of the product that it is for."""

    _arrays: ClassVar[tuple[str, ...]]  # The fields that hold the values, and what goes with them.
    _labels: ClassVar[tuple[str, ...]] = ()  # The fields that say how to read them.
    _fields: ClassVar[tuple[str, ...]]  # All that the constructor takes, but for the axis.
    axis: int
    shape: tuple[int, ...]  # Of the matrix that it stands for.
    _kept_turned: Self | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @classmethod
    def _unchecked(cls, fields: Mapping[str, Any], axis: int) -> Self:
        """Make one from arrays that are known to fit together. Dynamo can trace this."""
        made = object.__new__(cls)
        for name, value in fields.items():
            object.__setattr__(made, name, value)
        made._settle(axis)
        return made

    def _settle(self, axis: int) -> None:
        """Set the axis, and the shape that follows from the values."""
        shape = list(getattr(self, self._arrays[0]).shape)
        shape[axis] = self._depth(shape[axis])
        object.__setattr__(self, "axis", axis)
        object.__setattr__(self, "shape", tuple(shape))

    def _depth(self, stored: int) -> int:
        """K, from the length of the values along it."""
        raise NotImplementedError

    @property
    def mT(self) -> Self:
        """With the last two axes exchanged. It shares memory with this one."""
        return self._turned() if is_watched(self) else self._kept_turned or self._turned_and_kept()

    def _turned(self) -> Self:
        fields = {name: getattr(self, name) for name in self._fields}
        arrays = {name: fields[name].swapaxes(-1, -2) for name in self._arrays if fields[name] is not None}
        return self._unchecked({**fields, **arrays}, -3 - self.axis)

    def _turned_and_kept(self) -> Self:
        """Keep the transpose for later calls, unless its arrays belong to a trace, which they must not outlive."""
        turned = self._turned()
        if not (is_transforming() or is_traced_by_jax(stored_array(turned))):
            object.__setattr__(self, "_kept_turned", turned)
        return turned

    @property
    def T(self) -> Self:
        if self.ndim != 2:
            raise InvalidInput(f".T is for one matrix, not shape {self.shape}; use .mT to transpose each of a batch")
        return self.mT

    @cached_property
    def _parts(self) -> Arguments:
        """As the arguments of a call. The axis says which operand it can be."""
        side, (values, *others) = "a" if self.axis == K_AXIS["a"] else "b", self._arrays
        parts = {f"{side}.{name}": part for name in others if (part := getattr(self, name)) is not None}
        labels = {f"{side}.{name}": label for name in self._labels if (label := getattr(self, name))}
        return {side: getattr(self, values), **parts, **labels}

    def _beside(self, side: str, other: Any) -> tuple[Any, Any]:
        """Give this operand and the other one, in a form that a kernel takes."""
        return self, other

    def _in_plain_order(self) -> Any:
        """Give a copy without what `prepack` did."""
        return self


def turned_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-2], shape[-1], shape[-2]


def parts_of(a: Any, b: Any) -> Arguments:
    """Return A and B as plain arrays, and whatever goes with them."""
    if isinstance(b, Encoded):
        b, a = b._beside("b", a)
    if isinstance(a, Encoded):
        a, b = a._beside("a", b)
    parts = {"a": a, "b": b}
    for side, operand in (("a", a), ("b", b)):
        if isinstance(operand, Encoded):
            if operand.axis != K_AXIS[side]:
                raise InvalidInput(
                    f"{side} of shape {operand.shape} is encoded along axis {operand.axis}, but its K is axis "
                    f"{K_AXIS[side]}; pass its transpose (.T or .mT), or encode it with axis={K_AXIS[side]}"
                )
            parts |= operand._parts
    return parts


def stored_array(operand: Any) -> Any:
    return getattr(operand, operand._arrays[0]) if isinstance(operand, Encoded) else operand
