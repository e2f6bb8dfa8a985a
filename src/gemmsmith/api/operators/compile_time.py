"""Running a function for real while Dynamo traces its caller, on what Dynamo knows of its arguments.

Dynamo would otherwise trace the function itself. `torch.compiler.assume_constant_result` alone is not enough: it
runs the graph to get tensors, takes no closure, and does not notice when a later call passes another function.
"""

import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from gemmsmith.errors import Unsupported

_outcome = threading.local()


def while_compiling(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, which gives constants. Under Dynamo it gets fake tensors and symbolic numbers."""
    if not torch.compiler.is_dynamo_compiling():
        return function(*arguments)
    from torch._dynamo.comptime import comptime

    comptime(_run)
    return _result()


def _run(context: Any) -> None:
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    function, arguments = (tracer.symbolic_locals[name] for name in ("function", "arguments"))
    _outcome.value = function.get_function()(*_value(arguments, tracer))


def _result() -> Any:
    return vars(_outcome).pop("value")


_result._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _value(variable: Any, tracer: Any, is_captured: bool = False) -> Any:
    """Return what Dynamo's `variable` stands for. A guard compiles again if a later call has something else."""
    from torch._dynamo import variables
    from torch._dynamo.guards import GuardBuilder, install_guard

    variable = variable.realize()
    if isinstance(variable, variables.SymNodeVariable):
        return variable.evaluate_expr(tracer.output) if is_captured else variable.sym_num
    if isinstance(variable, variables.TensorVariable):
        if is_captured:
            raise Unsupported("the function captures an array; pass arrays to an epilogue in epilogue_args")
        return variable.as_proxy().node.meta["example_value"]
    if isinstance(variable, variables.NestedUserFunctionVariable):
        return _function(variable, tracer)
    if isinstance(variable, variables.BaseListVariable):
        items = [_value(item, tracer, is_captured) for item in variable.items]
        return items if isinstance(variable, variables.ListVariable) else tuple(items)
    if isinstance(variable, variables.ConstantVariable):
        return variable.value
    if variable.source is not None:
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
        if isinstance(variable, variables.UserDefinedObjectVariable | variables.NumpyVariable):
            return variable.value
    return variable.as_python_constant()


def _function(variable: Any, tracer: Any) -> Callable[..., Any]:
    """Make the function that the traced code defines, with the values that it captures."""
    captured = (
        [tracer.output.side_effects.load_cell(cell) for cell in variable.closure.items] if variable.closure else []
    )
    cells = tuple(types.CellType(_value(each, tracer, True)) for each in captured)
    defaults = _value(variable.defaults, tracer, True) if variable.defaults else None
    function = types.FunctionType(variable.get_code(), variable.f_globals, None, defaults, cells)
    function.__kwdefaults__ = variable.kwdefaults.as_python_constant() if variable.kwdefaults else None
    return function
