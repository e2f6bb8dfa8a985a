"""Telling when a function must be traced again.

A function computes the same as before if its code, and all that the code can see, are the same. That is certain only
where all of it is immutable: numbers, strings, other such functions, and the libraries that we know. A function that
sees anything else, such as an attribute of `self`, is traced on every call.
"""

import dis
import functools
from collections.abc import Hashable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

_LIBRARIES = frozenset({"builtins", "math", "operator", "numpy", "ml_dtypes", "scipy", "torch", "gemmsmith"})
_PLAIN = frozenset({type(None), bool, int, str, type(...)})
_NUMPY_FUNCTION = type(np.sum)
_MOST_NESTING = 12


class Changeable(Exception):
    """The function sees something that may change without our noticing."""


@functools.lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    """List the names that it may look up. A module that it imports for itself is among no globals, and may change."""
    if any(each.opname == "IMPORT_NAME" and not _is_library(each.argval) for each in dis.get_instructions(code)):
        raise Changeable
    if any(name.startswith("rand") for name in code.co_names):  # The libraries' generators are not immutable.
        raise Changeable
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _global_names(constant))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def identity_of(value: Any, nesting: int = 0) -> Any:
    """Return a key that is equal for two values only if a function would compute the same from both."""
    kind = type(value)
    if kind in _PLAIN or isinstance(value, np.ufunc | np.dtype | _NUMPY_FUNCTION):
        return kind, value
    if kind is float or isinstance(value, np.number):
        return kind, repr(value)  # It tells the two zeros apart, and NaN equals itself.
    if nesting > _MOST_NESTING:
        raise Changeable
    if kind is FunctionType:
        return _of_function(value, nesting + 1)
    if kind is tuple:
        return tuple(identity_of(item, nesting + 1) for item in value)
    if kind is functools.partial:
        return kind, identity_of((value.func, value.args, tuple(value.keywords.items())), nesting + 1)
    if kind is ModuleType or isinstance(value, type | BuiltinFunctionType):
        home = value.__name__ if kind is ModuleType else value.__module__
        if _is_library(home) and ".random" not in home:
            return value
    elif (kind.__module__, kind.__name__) == ("torch", "dtype"):
        return value
    raise Changeable


def _of_function(function: FunctionType, nesting: int) -> Hashable:
    try:
        seen = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # A variable that has not been set yet.
        raise Changeable from None
    seen += [function.__defaults__, tuple((function.__kwdefaults__ or {}).items())]
    if not _is_library(function.__globals__.get("__name__")):
        seen += [function.__globals__.get(name) for name in _global_names(function.__code__)]
        seen += function.__dict__.values()  # Its attributes, which it or its caller may read.
    return function.__code__, *(identity_of(each, nesting) for each in seen)
