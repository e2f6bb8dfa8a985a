"""What all wrapped operands can do, beyond what a call needs of them."""

from typing import Any

from gemmsmith.api.encoded import Encoded
from gemmsmith.api.functions import matmul


class Operand(Encoded):
    """A wrapper that users hold. It multiplies with `@`, and can be made inside `torch.compile`."""

    __array_ufunc__ = None  # So that NumPy leaves `array @ self` to us.

    def _check_while_compiling(self) -> None:
        from gemmsmith.api.operators.compile_time import while_compiling

        fields = [getattr(self, name) for name in self._fields]
        self._settle(while_compiling(_checked_axis, type(self), self.axis, *fields))

    def __matmul__(self, other: Any) -> Any:
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matmul(other, self)


def _checked_axis(kind: Any, axis: int, *fields: Any) -> int:
    return int(kind(**dict(zip(kind._fields, fields, strict=True)), axis=axis).axis)
