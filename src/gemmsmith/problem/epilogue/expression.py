"""Scalar expressions: the form in which an epilogue is stored, compared and handed on.

An expression is built by running ordinary Python on an `Expr`, and NumPy's functions work on one:

    leaky = trace(lambda x: np.where(x > 0, x, 0.1 * x))
    evaluate(leaky, {"x": values}, apply)     # `apply` gives each primitive its meaning

The reference applies the primitives to float64 arrays, and a kernel to registers.
"""

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from gemmsmith.errors import InvalidInput, unknown
from gemmsmith.problem.dtypes import DTYPES

T = TypeVar("T")

ROUNDINGS = {f"to_{name}": dtype for name, dtype in DTYPES.items() if dtype.kind == "float" and dtype.bits < 64}
FUNCTIONS = ("exp", "log", "log1p", "sqrt", "tanh", "erf", "sigmoid", "sin", "cos", "rint")  # Of one real number.
ARITY = {
    **dict.fromkeys(("neg", "abs", "not", *FUNCTIONS, *ROUNDINGS), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "max", "min", "lt", "le", "eq", "and", "or"), 2),
    "where": 3,
}
CONDITIONS = frozenset({"lt", "le", "eq", "and", "or", "not"})
MAX_NODES = 400


class Expr:
    """One node: a primitive on `args`, an input called `leaf`, or the constant `leaf`."""

    __slots__ = ("args", "leaf", "op")

    def __init__(self, op: str, args: Sequence["Operand"] = (), leaf: str | float = "") -> None:
        self.op, self.args, self.leaf = op, tuple(map(_lift, args)), leaf
        conditions = len(args) if op in ("and", "or", "not") else 1 if op == "where" else 0
        if any((arg.op in CONDITIONS) != (index < conditions) for index, arg in enumerate(self.args)):
            raise InvalidInput(f"the activation mixes conditions and numbers in {op!r}; use numpy.where(x > 0, a, b)")

    def __add__(self, other: "Operand") -> "Expr":
        return Expr("add", (self, other))

    def __sub__(self, other: "Operand") -> "Expr":
        return Expr("sub", (self, other))

    def __rsub__(self, other: "Operand") -> "Expr":
        return Expr("sub", (other, self))

    def __mul__(self, other: "Operand") -> "Expr":
        return Expr("mul", (self, other))

    def __truediv__(self, other: "Operand") -> "Expr":
        return Expr("div", (self, other))

    def __rtruediv__(self, other: "Operand") -> "Expr":
        return Expr("div", (other, self))

    __radd__, __rmul__ = __add__, __mul__

    def __pow__(self, power: float) -> "Expr":
        if isinstance(power, Expr) or power not in range(1, 17):
            raise InvalidInput("an activation may raise to a whole power from 1 to 16; else use numpy.exp and log")
        return self if power == 1 else self * self ** (power - 1)

    def __neg__(self) -> "Expr":
        return Expr("neg", (self,))

    def __abs__(self) -> "Expr":
        return Expr("abs", (self,))

    def __lt__(self, other: "Operand") -> "Expr":
        return Expr("lt", (self, other))

    def __le__(self, other: "Operand") -> "Expr":
        return Expr("le", (self, other))

    def __gt__(self, other: "Operand") -> "Expr":
        return Expr("lt", (other, self))

    def __ge__(self, other: "Operand") -> "Expr":
        return Expr("le", (other, self))

    def __eq__(self, other: "Operand") -> "Expr":  # type: ignore[override]
        return Expr("eq", (self, other))

    def __ne__(self, other: "Operand") -> "Expr":  # type: ignore[override]
        return ~(self == other)

    def __and__(self, other: "Expr") -> "Expr":
        return Expr("and", (self, other))

    def __or__(self, other: "Expr") -> "Expr":
        return Expr("or", (self, other))

    def __invert__(self) -> "Expr":
        return Expr("not", (self,))

    def __bool__(self) -> bool:
        raise InvalidInput("an activation cannot branch on its value; use numpy.where, maximum or minimum")

    def __float__(self) -> float:
        raise InvalidInput("an activation cannot use the math module; use NumPy's function of the same name")

    def __array_ufunc__(self, ufunc: Any, method: str, *args: "Operand", **options: Any) -> "Expr":
        return _call_numpy(ufunc.__name__, args, options)

    def __array_function__(self, function: Any, types: Any, args: Sequence["Operand"], options: Any) -> "Expr":
        return _call_numpy(function.__name__, args, options)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence["Operand"], options: Any = None) -> "Expr":
        return _call_numpy(function.__name__, args, options)


Operand = Expr | float
Node = tuple[str | float | int, ...]


def _lift(value: Operand) -> Expr:
    if isinstance(value, Expr):
        return value
    if not isinstance(value, numbers.Real):
        raise InvalidInput(f"an activation may use only its argument and real numbers, not a {type(value).__name__}")
    return Expr("constant", leaf=float(value))


def named(name: str) -> Expr:
    return Expr("input", leaf=name)


def call(op: str, *args: Operand) -> Expr:
    return Expr(op, args)


def _primitive(op: str) -> Callable[..., Expr]:
    return lambda *args: Expr(op, args)


_NUMPY: dict[str, Callable[..., Expr]] = {
    **{op: _primitive(op) for op in ("add", "abs", "exp", "log", "sqrt", "tanh", "erf", "sigmoid", "where")},
    "subtract": _primitive("sub"),
    "multiply": _primitive("mul"),
    "divide": _primitive("div"),
    "negative": _primitive("neg"),
    "absolute": _primitive("abs"),
    "maximum": _primitive("max"),
    "minimum": _primitive("min"),
    "less": _primitive("lt"),
    "less_equal": _primitive("le"),
    "greater": lambda a, b: call("lt", b, a),
    "greater_equal": lambda a, b: call("le", b, a),
    "square": lambda x: x * x,
    "power": lambda x, power: _lift(x) ** power,
    "clip": lambda x, low, high: call("min", call("max", x, low), high),
}


def _call_numpy(name: str, args: Sequence[Operand], options: Mapping[str, Any] | None) -> Expr:
    if name not in _NUMPY:
        raise unknown("function in an activation", name, _NUMPY)
    if options:
        raise InvalidInput(f"an activation must call {name} without keyword arguments")
    return _NUMPY[name](*args)


def trace(function: Callable[[Any], Any]) -> Expr:
    """Return what `function` computes from an input called x."""
    try:
        result = _lift(function(named("x")))
    except (TypeError, AttributeError) as error:
        raise InvalidInput(f"cannot trace the activation ({error}); use operators and NumPy's functions") from error
    if result.op in CONDITIONS:
        raise InvalidInput("the activation returns a condition; use numpy.where(condition, 1.0, 0.0)")
    return result


def walk(*roots: Expr) -> Iterator[Expr]:
    """Yield every node once, each after its arguments."""
    seen: set[int] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif id(node) not in seen:
            seen.add(id(node))
            stack += [(node, True), *((arg, False) for arg in reversed(node.args))]


def evaluate(root: Expr, inputs: Mapping[str, T], apply: Callable[..., T], known: dict[int, T] | None = None) -> T:
    """Fold the expression with `apply(op, *args)`. A constant is `apply("constant", number)`.

    Expressions that share nodes share the work when they are given one `known`.
    """
    known = {} if known is None else known
    if id(root) not in known:
        if root.op == "input":
            known[id(root)] = inputs[str(root.leaf)]
        elif root.op == "constant":
            known[id(root)] = apply("constant", root.leaf)
        else:
            known[id(root)] = apply(root.op, *(evaluate(arg, inputs, apply, known) for arg in root.args))
    return known[id(root)]


def flatten(root: Expr) -> tuple[Node, ...]:
    """Return a hashable form that JSON can hold: `x * 2` is (("input", "x"), ("constant", "2.0"), ("mul", 0, 1))."""
    index: dict[int, int] = {}
    nodes: list[Node] = []
    for node in walk(root):
        index[id(node)] = len(nodes)
        nodes.append((node.op, *(index[id(arg)] for arg in node.args)) if node.args else (node.op, str(node.leaf)))
        if len(nodes) > MAX_NODES:
            raise InvalidInput(f"the activation has more than {MAX_NODES} steps; apply part of it outside the kernel")
    return tuple(nodes)


def unflatten(nodes: Sequence[Node], x: Expr) -> Expr:
    """Return the inverse of `flatten`, with `x` as the input."""
    built: list[Expr] = []
    try:
        for op, *rest in nodes:
            if op in ("input", "constant"):
                built.append(x if op == "input" else _lift(float(rest[0])))
            elif ARITY[str(op)] == len(rest) and min(map(int, rest)) >= 0:
                built.append(Expr(str(op), [built[int(index)] for index in rest]))
            else:
                raise ValueError(op)
        if built[-1].op in CONDITIONS or len(built) > MAX_NODES:
            raise ValueError(built[-1].op)
        return built[-1]
    except (KeyError, IndexError, TypeError, ValueError, OverflowError) as error:
        raise InvalidInput(f"the stored activation is damaged at step {len(built)}") from error
