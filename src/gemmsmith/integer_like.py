"""Python's integer operators, for the objects that stand in for a size: `formulas.Size` and `symbolic.Term`."""

from collections.abc import Callable
from typing import Any

COMMUTATIVE = ("+", "*")
_NEUTRAL = {"+": 0, "-": 0, "<<": 0, ">>": 0, "*": 1, "//": 1}


def unchanged_operand(symbol: str, left: Any, right: Any) -> Any:
    """Give the operand that is the result because the other is neutral, as in `x * 1`, or else None."""
    if isinstance(right, int) and right == _NEUTRAL.get(symbol):
        return left
    if symbol in COMMUTATIVE and isinstance(left, int) and left == _NEUTRAL[symbol]:
        return right
    return None


def _methods(symbol: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Make the method for an operator, and the one for when the object is on its right."""
    return (
        lambda self, other: self._operate(symbol, self, other),
        lambda self, other: self._operate(symbol, other, self),
    )


class IntegerLike:
    """An object whose arithmetic all goes through `_operate`."""

    __slots__ = ()

    def _operate(self, symbol: str, left: Any, right: Any) -> Any:
        """Give the result of the operator with this symbol. One of the operands is this object."""
        raise NotImplementedError

    __add__, __radd__ = _methods("+")
    __sub__, __rsub__ = _methods("-")
    __mul__, __rmul__ = _methods("*")
    __floordiv__, __rfloordiv__ = _methods("//")
    __mod__, __rmod__ = _methods("%")
    __lshift__, __rlshift__ = _methods("<<")
    __rshift__, __rrshift__ = _methods(">>")

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self
