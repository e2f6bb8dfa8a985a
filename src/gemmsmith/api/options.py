"""The keyword arguments that every product takes, and the part that each array plays in a kernel."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from gemmsmith.errors import unknown
from gemmsmith.problem.epilogue.function import INPUT_NAMES, NUMBER_NAMES, OUTPUT_NAMES, SCALE_NAMES, SECOND_HALF
from gemmsmith.solution import Solution

Arguments = dict[str, Any]  # The options, with the operands under "a", "b" and "offsets".
Shortcut = Callable[[Any, Any, Any], Any]  # Takes a, b and the options. Gives the result, or None to decline.
Activator = str | Callable[[Any], Any]


class Options(TypedDict, total=False):
    """None, for any of them, means the default."""

    c: Any
    alpha: complex
    beta: complex
    bias: Any
    activation: Activator | Sequence[Activator] | None
    epilogue: Callable[..., Any] | None
    epilogue_args: Mapping[str, Any] | None
    scale_a: Any
    scale_b: Any
    out: Any
    out_dtype: Any
    precision: Any
    target: str | None
    device: Any
    solution: Solution | Mapping[str, Any] | None

    alpha_vector: Any
    scale_c: Any
    scale_d: Any
    gate: Any
    activation_args: Sequence[float] | None
    activation_index: int | None
    aux: Any
    aux_out: Any
    amax_out: Any
    bias_gradient_out: Any
    bias_gradient_of: Literal["a", "b", "d"] | None

    conjugate_a: bool
    conjugate_b: bool
    input_rounding: Literal["nearest", "truncate", "ties_to_zero"] | None
    accumulate: Any
    fast_accumulate: bool
    stochastic_rounding: bool
    seed: int | None
    batch_invariant: bool


class GroupedOptions(Options, total=False):
    rows: Any
    rows_of: Literal["a", "b"] | None


SCALES = ("scale_a", "scale_b", "scale_c", "scale_d")
# What a wrapped operand brings beside its values. These are no keywords, so only `operands` supplies them.
PARTS = {"a.scales": "a_scales", "b.scales": "b_scales", "a.metadata": "metadata", "b.metadata": "metadata"}
PARTS |= {"a.zeros": "a_zeros", "b.zeros": "b_zeros"}
GLOBAL_SCALES = {"a.global_scale": "scale_a", "b.global_scale": "scale_b"}  # The epilogue applies them.
FORMATS = ("a.format", "b.format", "a.order", "b.order")
INPUTS = ("a", "b", "offsets", "rows", "c", "bias", *SCALES, "alpha_vector", "gate", "aux")
OUTPUTS = {"out": "d", "aux_out": "aux", "amax_out": "amax", "bias_gradient_out": "bias_gradient"}
# What `epilogue.arguments` makes of a function's arrays and numbers. These are no keywords either.
FUSED_OUTPUTS = {name: name for name in (*OUTPUT_NAMES, *SCALE_NAMES)}
FUSED_ARRAYS = {name: name for name in (*INPUT_NAMES, SECOND_HALF)} | FUSED_OUTPUTS
OUTPUTS |= FUSED_OUTPUTS
ROLES = {**{name: name for name in INPUTS}, **PARTS, **GLOBAL_SCALES, **OUTPUTS}  # From an argument to its tensor.
ROLES |= FUSED_ARRAYS
NUMBERS = ("alpha", "beta", "seed", "activation_args", *NUMBER_NAMES)  # They may change at no cost.


def given(arguments: Mapping[str, Any], operands: Sequence[str]) -> Arguments:
    """Return the arguments that are not left at their defaults."""
    fused = (*FUSED_ARRAYS, *NUMBER_NAMES) if arguments.get("epilogue") else ()
    options = (GroupedOptions if "offsets" in operands else Options).__annotations__
    for name in arguments.keys() - options.keys() - {*operands, *PARTS, *GLOBAL_SCALES, *FORMATS, *fused}:
        raise unknown("argument", name, options)
    return {name: value for name, value in arguments.items() if value is not None or name in operands}
