"""Establishing what a module's `forward` computes, for every input, or giving up.

The function is run with a stand-in for everything that it can reach: its arguments, `self` and its globals. What
it does to tensors becomes an FX graph, and what it reads from its module becomes `Facts`. Anything else, such as a
branch on a tensor, an assignment to an attribute or a look at PyTorch's state, ends the trace. So the graph is the
whole of the function for as long as the facts hold. `torch.fx.symbolic_trace` would miss such effects in silence.
"""

import dis
import functools
import inspect
import math
import operator
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.fx.proxy import GraphAppendingTracer
from torch.overrides import get_overridable_functions

from gemmsmith.torch.swapping.facts import Facts, is_unwatched

_PLAIN = (type(None), bool, int, float, str, torch.dtype)
_UNSEEN = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR", "STORE_SLICE", "DELETE", "IS_OP", "PUSH_EXC")
_MOST_DEPTH = 6


class Trace(NamedTuple):
    graph: fx.Graph
    facts: Facts


class _Untraceable(Exception):
    pass


def stock_forward(kind: type) -> Any:
    """Return the `forward` that the model's author wrote, if `kind` is one of our replacements for their class."""
    return vars(kind).get("_stock", kind).forward


def traced(module: nn.Module, is_training: bool, opaque: Collection[nn.Module] = ()) -> Trace | None:
    """Trace a call with only the required arguments, by position. Children that have children stay calls."""
    graph, facts, forward = fx.Graph(), Facts(type(module)), stock_forward(type(module))
    tracer = _Tracer(graph, is_training, opaque)
    try:
        parameters = list(inspect.signature(forward).parameters.values())[1:]
        if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters):
            return None  # Its callers will pass more than was traced, so the trace would never be used.
        names = [each.name for each in parameters if each.default is each.empty]
        inputs = [tracer.create_proxy("placeholder", name, (), {}) for name in names]
        result = tracer.run(forward, (_Object(tracer, module, facts, ""), *inputs), {})
        graph.output(tracer.create_arg(result))
    except Exception:  # It is the user's code, on stand-ins, so anything may be raised.
        return None
    return Trace(graph, facts)


class _Value(fx.Proxy):  # type: ignore[misc]
    """A tensor, or something that was worked out from one. FX's own would turn `x += y` into `x = x + y`."""

    def __getattr__(self, name: str) -> Any:
        return _Attribute(self, name)


class _Attribute(fx.proxy.Attribute, _Value):  # type: ignore[misc]
    pass


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda value, other: value.tracer.create_proxy("call_function", function, (value, other), {})


for _name in ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul", "iand", "ior", "ixor"):
    setattr(_Value, f"__{_name}__", _in_place(getattr(operator, _name)))


class _StandIn:
    """It allows only what a subclass defines."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise _Untraceable

    __bool__ = __eq__ = __ne__ = __hash__ = __str__ = __format__ = _refuse


class _Function(_StandIn):
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._call(arguments, options)


class _Namespace(_StandIn):
    """`torch`, one of its modules, or `math`."""

    def __init__(self, tracer: "_Tracer", module: types.ModuleType) -> None:
        self._tracer, self._module = tracer, module

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return value if isinstance(value, float | torch.dtype) else self._tracer.lifted(value)


class _Object(_StandIn):
    """A module, or something that one holds, such as its configuration."""

    def __init__(self, tracer: "_Tracer", value: Any, facts: Facts, path: str) -> None:
        self._tracer, self._value, self._facts, self._path = tracer, value, facts, path

    def __getattr__(self, name: str) -> Any:
        tracer, owner, facts = self._tracer, self._value, self._facts
        path = f"{self._path}.{name}".lstrip(".")
        if isinstance(inspect.getattr_static(type(owner), name, None), property) and isinstance(owner, nn.Module):
            raise _Untraceable  # It may compute something, as a parametrised weight does.
        value = tracer.is_training if name == "training" else getattr(owner, name)
        if isinstance(value, Tensor):
            facts.tensors.append(name)
            proxy = tracer.create_proxy("get_attr", path, (), {})
            proxy.node.meta["example_value"] = value
            return proxy
        if isinstance(value, types.MethodType) and value.__self__ is owner:
            facts.values[name] = value
            return _Function(lambda arguments, options: tracer.run(value.__func__, (self, *arguments), options))
        if type(value) in _PLAIN or (callable(value) and not isinstance(value, nn.Module)):
            facts.values[name] = value
            return value if type(value) in _PLAIN else tracer.lifted(value)
        return _Object(tracer, value, facts.parts.setdefault(name, Facts(type(value))), path)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        tracer, module = self._tracer, self._value
        if not isinstance(module, nn.Module) or not self._path:
            raise _Untraceable
        is_plain = type(module).__call__ is nn.Module.__call__ and is_unwatched(module)
        if is_plain and not module._modules and module not in tracer.opaque:
            before = set(tracer.graph.nodes)
            try:
                result = tracer.run(stock_forward(type(module)), (self, *arguments), options)
            except Exception:
                for node in sorted(set(tracer.graph.nodes) - before, reverse=True):
                    tracer.graph.erase_node(node)
            else:
                self._facts.forward = type(module).forward
                return result
        return tracer.create_proxy("call_module", self._path, arguments, options)


class _Tracer(GraphAppendingTracer):  # type: ignore[misc]
    def __init__(self, graph: fx.Graph, is_training: bool, opaque: Collection[nn.Module]) -> None:
        super().__init__(graph)
        self.is_training, self.opaque, self.depth = is_training, opaque, 0

    def proxy(self, node: fx.Node) -> _Value:
        return _Value(node, self)

    def lifted(self, value: Any) -> _StandIn:
        """Return the stand-in for a global, or for a function that a module holds."""
        if isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] in ("torch", "math"):
            return _Namespace(self, value)
        if not callable(value) or isinstance(value, type | nn.Module):
            raise _Untraceable
        return _Function(functools.partial(self.run, value))

    def run(self, function: Any, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
        if isinstance(function, functools.partial):
            _check_plain(*function.args, *function.keywords.values())
            return self.run(function.func, (*function.args, *arguments), {**function.keywords, **options})
        if getattr(function, "__module__", None) == math.__name__:
            return function(*arguments, **options)
        if function in _tensor_functions():
            return self.create_proxy("call_function", function, arguments, options)
        if not isinstance(function, types.FunctionType) or function.__closure__ or self.depth > _MOST_DEPTH:
            raise _Untraceable
        _check_plain(*function.__defaults__ or (), *(function.__kwdefaults__ or {}).values())
        reachable = {name: self.lifted(function.__globals__[name]) for name in _globals_of(function.__code__)}
        copy = types.FunctionType(function.__code__, {**reachable, "__builtins__": {}}, None, function.__defaults__)
        copy.__kwdefaults__ = function.__kwdefaults__
        self.depth += 1
        try:
            return copy(*arguments, **options)
        finally:
            self.depth -= 1


def _check_plain(*values: Any) -> None:
    if any(type(value) not in _PLAIN for value in values):
        raise _Untraceable


@functools.cache
def _tensor_functions() -> frozenset[Any]:
    """PyTorch's functions of tensors. They run when the graph does, so they need no tracing."""
    return frozenset(function for functions in get_overridable_functions().values() for function in functions)


@functools.cache
def _globals_of(code: types.CodeType) -> frozenset[str]:
    """Return the globals that it loads. It may have no instruction whose effect a stand-in would miss."""
    instructions = list(dis.get_instructions(code))
    has_inner_code = any(isinstance(constant, types.CodeType) for constant in code.co_consts)
    if has_inner_code or any(each.opname.startswith(_UNSEEN) for each in instructions):
        raise _Untraceable
    return frozenset(each.argval for each in instructions if each.opname == "LOAD_GLOBAL")
