"""From a call's options to what the kernel computes: its types, its epilogue and its run-time numbers."""

import cmath
import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gemmsmith.api.options import Arguments
from gemmsmith.errors import InvalidInput
from gemmsmith.problem import Activation, BlockScales, DType, Epilogue, ProblemType, Tensor, dtype_named
from gemmsmith.problem.block_scales import SCALINGS
from gemmsmith.problem.dtypes import BF16, F32, TF32, can_multiply, stored_as
from gemmsmith.problem.epilogue.function import SECOND_HALF
from gemmsmith.problem.epilogue.options import TENSOR_FIELDS
from gemmsmith.problem.operand_types import QUANTIZED
from gemmsmith.problem.piece_schemes import SCHEMES
from gemmsmith.problem.problem import default_output
from gemmsmith.problem.problem_type import Batching
from gemmsmith.problem.records import field_types, read_value
from gemmsmith.problem.shuffles import SHUFFLED
from gemmsmith.problem.weights import dequantizing_fields
from gemmsmith.runtime.scalars import scalar_arguments

_EXACT_ON_INTEGERS = ("none", "abs", "relu", "leakyrelu", "clippedrelu", "clamp", "drelu")
_SWITCHES = ("conjugate_a", "conjugate_b", "input_rounding", "fast_accumulate", "batch_invariant")


def result_type(a: DType, b: DType, out: DType | None, arguments: Arguments) -> DType:
    asked = stored_as(dtype_named(arguments["out_dtype"])) if "out_dtype" in arguments else None
    if asked and out and asked is not out:
        raise InvalidInput(f"out holds {out}, but out_dtype is {asked}; drop one of them")
    return asked or out or default_output(a, b, is_scaled=any(f"{side}.format" in arguments for side in "ab"))


def traced(activation: Any) -> tuple[Activation, ...]:
    choices = activation if isinstance(activation, list | tuple) else (activation,)
    for choice in choices:
        if not (isinstance(choice, str | Activation) or callable(choice)):
            raise InvalidInput(f"activation must be a name, a function or a list of them, not {choice!r:.60}")
    return tuple(choice if isinstance(choice, Activation) else Activation.of(choice) for choice in choices)


def is_whole(number: Any) -> bool:
    """Say whether an i32 epilogue can hold it."""
    return bool(number.imag == 0 and abs(number.real) < 2**31 and number.real % 1 == 0)


def type_of_call(tensors: Mapping[str, Tensor], batching: Batching, arguments: Arguments) -> ProblemType:
    epilogue = _epilogue({role: t for role, t in tensors.items() if role in TENSOR_FIELDS}, arguments)
    a, b, d = (_in_its_order(role, tensors[role], arguments) for role in "abd")
    if fused := arguments.get("epilogue"):
        function = replace(fused.trace.function.with_tensors(tensors), has_halves_apart=SECOND_HALF in arguments)
        epilogue = replace(epilogue, function=function)
    fields = {name: _choice(ProblemType, name, name, arguments) for name in _SWITCHES if name in arguments}
    fields |= _factor_types(a.dtype, b.dtype, arguments.get("precision"))
    fields |= _encoding(tensors, arguments)
    fields |= dequantizing_fields({"a": a, "b": b, **fields})
    is_converted = "multiply_a" in fields or "multiply_b" in fields
    if not is_converted and a.dtype.kind == b.dtype.kind and not can_multiply(a.dtype, b.dtype):
        raise InvalidInput(
            f"a holds {a.dtype} but b holds {b.dtype}; convert one, or name a type for both with precision="
        )
    if "accumulate" in arguments:
        fields["accumulate"] = dtype_named(arguments["accumulate"])
    if a.dtype.kind != "complex":  # A real number is its own conjugate.
        fields |= {"conjugate_a": False, "conjugate_b": False}
    if a.dtype.kind == "int" and "scales_a" not in fields and not _stays_whole(tensors, epilogue, arguments):
        fields["compute"] = F32
    if fields.get("input_rounding", "nearest") != "nearest" and BF16 not in fields.values():
        raise InvalidInput("input_rounding applies to operands that are rounded to bf16; add precision='bf16'")
    problem_type = ProblemType(a=a, b=b, d=d, epilogue=epilogue, batching=batching, **fields)
    for factor in problem_type.factor_types:
        if problem_type.fast_accumulate and not factor.is_fp8:
            raise InvalidInput(f"fast_accumulate is for fp8 products, not {factor}; drop it")
    return problem_type


def _in_its_order(role: str, tensor: Tensor, arguments: Arguments) -> Tensor:
    """Return a shuffled operand as contiguous along K, which it must be from the start."""
    is_shuffled = arguments.get(f"{role}.order") == SHUFFLED
    return replace(tensor, axes=tensor.axes.replace("k", "") + "k") if is_shuffled else tensor


def _encoding(tensors: Mapping[str, Tensor], arguments: Arguments) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for side in "ab":
        if scales := tensors.get(f"{side}_scales"):
            _, depth, rows = SCALINGS[QUANTIZED[arguments[f"{side}.format"]].scaling]
            fields[f"scales_{side}"] = BlockScales(scales, depth, rows, zeros=tensors.get(f"{side}_zeros"))
        if (order := arguments.get(f"{side}.order")) == SHUFFLED:
            fields[f"shuffled_{side}"] = True
            fields |= {f"scales_{side}": replace(fields[f"scales_{side}"], shuffled=True)} if scales else {}
        elif order:
            fields[f"order_{side}"] = order
        if f"{side}.metadata" in arguments:
            fields |= {"sparse": side, "metadata": tensors["metadata"]}
    return fields


def _choice(owner: type, field: str, name: str, arguments: Arguments) -> Any:
    value = arguments[name]
    return read_value(field_types(owner)[field], bool(value) if isinstance(value, np.bool_) else value, name)


def _factor_types(a: DType, b: DType, precision: Any) -> dict[str, Any]:
    if precision is None:
        return {}
    if isinstance(precision, str) and precision in SCHEMES:
        return {"pieces": precision}
    names = precision if isinstance(precision, list | tuple) and len(precision) == 2 else (precision, precision)
    fields = {}
    for side, stored, factor in zip("ab", (a, b), map(dtype_named, names), strict=True):
        if factor is TF32 and stored is not F32:
            raise InvalidInput(f"precision='tf32' is for f32 operands, but {side} holds {stored}; drop it")
        fields[f"multiply_{side}"] = None if factor is stored else factor
    return fields


def _epilogue(tensors: Mapping[str, Tensor], arguments: Arguments) -> Epilogue:
    activations = traced(arguments.get("activation", ()))
    is_gradient = any(activation.is_gradient for activation in activations)
    if "aux" in arguments and not is_gradient:
        raise InvalidInput("aux is read by a gradient activation such as 'dgelu'; to have it written, pass aux_out")
    if is_gradient and ("aux" not in arguments or "aux_out" in arguments):
        raise InvalidInput("a gradient activation reads aux, which the forward call wrote; pass aux, and no aux_out")
    if _number("beta", arguments.get("beta", 0)) != 0 and "c" not in arguments:
        raise InvalidInput(f"beta={arguments['beta']} multiplies c, which is missing; pass c, or leave beta at 0")
    if "bias_gradient_of" in arguments and "bias_gradient_out" not in arguments:
        raise InvalidInput("bias_gradient_of needs somewhere to put the sums; pass bias_gradient_out")
    fields: dict[str, Any] = dict(tensors)
    for field, name in (("bias_source", "bias_gradient_of"), ("stochastic_rounding", "stochastic_rounding")):
        fields |= {field: _choice(Epilogue, field, name, arguments)} if name in arguments else {}
    if "seed" in arguments and not fields.get("stochastic_rounding"):
        raise InvalidInput("seed is for stochastic rounding; add stochastic_rounding=True, or drop it")
    return Epilogue(
        alpha=_number("alpha", arguments.get("alpha", 1)) != 1,
        activations=() if activations == (Activation("none"),) else activations,
        **fields,
    )


def _stays_whole(tensors: Mapping[str, Tensor], epilogue: Epilogue, arguments: Arguments) -> bool:
    values = [arguments.get("alpha", 1), arguments.get("beta", 0), *_activation_numbers(epilogue, arguments).values()]
    return (
        not epilogue.function
        and all(tensor.dtype.kind == "int" for tensor in tensors.values())
        and all(activation.name in _EXACT_ON_INTEGERS for activation in epilogue.activations)
        and all(map(is_whole, values))
    )


def _number(name: str, value: Any) -> complex:
    if not isinstance(value, numbers.Complex):
        remedy = "; for one on the device, use scale_a or scale_c" if name in ("alpha", "beta") else ""
        raise InvalidInput(f"{name} must be a number, not a {type(value).__name__}{remedy}")
    try:
        return complex(value)
    except OverflowError:
        raise InvalidInput(f"{name} is too large for any floating-point type; scale it down") from None


def _activation_numbers(epilogue: Epilogue, arguments: Arguments) -> dict[str, complex]:
    choices = epilogue.activations or (Activation("none"),)
    index = arguments.get("activation_index", 0 if len(choices) == 1 else None)
    if not isinstance(index, numbers.Integral) or int(index) not in range(len(choices)):
        raise InvalidInput(f"activation_index={index!r} must pick one of the activations: 0 to {len(choices) - 1}")
    chosen, supplied = choices[int(index)], arguments.get("activation_args", ())
    supplied = supplied if isinstance(supplied, list | tuple) else (supplied,)
    if len(supplied) > len(chosen.defaults):
        raise InvalidInput(f"{chosen.name} takes {len(chosen.defaults)} activation_args, not {len(supplied)}")
    values = [*(_number("activation_args", value) for value in supplied), *chosen.defaults[len(supplied) :], 0, 0]
    return {"activation": int(index), "activation_a": values[0], "activation_b": values[1]}


def kernel_scalars(problem_type: ProblemType, arguments: Arguments) -> dict[str, float]:
    values = {name: _number(name, arguments.get(name, default)) for name, default in (("alpha", 1), ("beta", 0))}
    values |= _activation_numbers(problem_type.epilogue, arguments)
    if function := problem_type.epilogue.function:
        values |= {name: complex(arguments[name]) for name in function.numbers}
    compute = problem_type.compute_type
    for name, value in values.items():
        if value.imag and compute.kind != "complex":
            raise InvalidInput(f"{name}={value} is complex, but the product is {compute}; pass a real number")
        if cmath.isfinite(value) and max(abs(value.real), abs(value.imag)) > compute.largest:
            raise InvalidInput(f"{name}={value.real:g} does not fit in {compute}; scale it down")
    seed = arguments.get("seed", 0)
    if not isinstance(seed, numbers.Integral):
        raise InvalidInput(f"seed must be an integer, not {seed!r:.40}")
    return scalar_arguments(problem_type, {**values, "seed": wrapped(int(seed))})


def wrapped(seed: int) -> int:
    return (seed + 2**31) % 2**32 - 2**31
