"""Under `jax.grad`, a call is a bare product and then its epilogue in `jax.numpy`, which XLA differentiates and fuses.

The gradients of a bare product are bare products, which read their operands in place. So it has derivatives of every
order, in reverse mode.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from gemmsmith.api.encoded import Encoded
from gemmsmith.api.epilogue.tracing import Trace
from gemmsmith.api.jax.batching import batchable
from gemmsmith.api.jax.calls import Arrays, Call, Letters, taken_apart
from gemmsmith.api.jax.launching import operation, zeroed_past_groups
from gemmsmith.api.jax.numpy_functions import in_jax
from gemmsmith.api.options import Arguments
from gemmsmith.api.rows import row_axis
from gemmsmith.api.shapes import MATRICES
from gemmsmith.errors import Unsupported
from gemmsmith.problem.epilogue.expression import ROUNDINGS, evaluate

_OF_THE_PRODUCT = ("subscripts", "sizes", "precision", "input_rounding", "accumulate", "target", "device")
_OF_THE_FORWARD_PRODUCT = ("solution", "batch_invariant")
_PRIMITIVES: dict[str, Callable[..., Any]] = {
    "constant": lambda number: number,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "max": lambda x, y: jnp.where((x > y) | (x != x), x, y),  # So that ReLU's slope at 0 is 0, as in jax.nn.relu.
    "min": lambda x, y: jnp.where((x < y) | (x != x), x, y),
    "lt": jnp.less,
    "le": jnp.less_equal,
    "eq": jnp.equal,
    "and": jnp.logical_and,
    "or": jnp.logical_or,
    "not": jnp.logical_not,
    "erf": jax.lax.erf,
    "sigmoid": jax.nn.sigmoid,
}


def traced_product(arguments: Arguments, operands: Sequence[str]) -> Any:
    return _fused(*taken_apart(arguments, operands))


def _apply(primitive: str, *values: Any) -> Any:
    if primitive in ROUNDINGS:
        return values[0].astype(ROUNDINGS[primitive].numpy).astype(values[0].dtype)
    return (_PRIMITIVES.get(primitive) or getattr(jnp, primitive))(*values)


def _check_differentiable(call: Call, a: Any, b: Any) -> None:
    if isinstance(a, Encoded) or isinstance(b, Encoded) or a.dtype != b.dtype or a.dtype.itemsize < 2:
        raise Unsupported(
            "JAX can differentiate a product of two plain arrays of one type, of 16 bits or more; "
            "convert them, or put the call under jax.lax.stop_gradient"
        )
    if call.options.get("stochastic_rounding"):
        raise Unsupported("stochastic rounding has no derivative; drop it, or use jax.lax.stop_gradient")


def _check_epilogue(trace: Trace, ragged_axis: str) -> None:
    if any(result.format for result in trace.results):
        raise Unsupported("quantizing has no derivative; return the values, or use jax.lax.stop_gradient")
    if ragged_axis == "m" and any(result.axes == "n" for result in trace.results):
        raise Unsupported(
            "JAX cannot differentiate a reduction over the rows of groups, which leaves out those past the last; "
            "return the matrix, and reduce it outside"
        )


def _gathered(call: Call, arrays: Arrays) -> tuple[Call, Arrays]:
    """Give the same call on a copy of the rows, whose gradient JAX scatters back."""
    options, arrays = dict(call.options), dict(arrays)
    side, rows = options.pop("rows_of", "a"), arrays.pop("rows")
    array, axis = arrays[side], row_axis(side, arrays["b"].shape)
    arrays[side] = jnp.take(array, jnp.where(rows < 0, rows + array.shape[axis], rows), axis, mode="clip")
    return replace(call, options=options), arrays


def _unfused(call: Call, arrays: Arrays) -> Any:
    if "rows" in arrays:
        call, arrays = _gathered(call, arrays)
    a, b, options = arrays["a"], arrays["b"], call.options
    _check_differentiable(call, a, b)
    planned, flat = operation(call, arrays)
    if "epilogue" in options:
        _check_epilogue(flat["epilogue"].trace, planned.likely.product.type.ragged_axis)
    problem_type, scalars = planned.likely.product.type, planned.scalars
    epilogue, wide = problem_type.epilogue, problem_type.compute_type.numpy
    inputs = {name: array for name, array in arrays.items() if name not in ("a", "b", "offsets", "epilogue_args")}
    is_bare = not (inputs or epilogue.scalars or epilogue.activations or "epilogue" in options)
    kept = {name: options[name] for name in (*_OF_THE_PRODUCT, *_OF_THE_FORWARD_PRODUCT) if name in options}
    bare = replace(call, options={**kept, "out_dtype": problem_type.d.dtype.numpy if is_bare else wide})
    a, b = (jnp.conj(arrays[side]) if options.get(f"conjugate_{side}") else arrays[side] for side in "ab")
    values = {"acc": _bare(bare, a, b, arrays.get("offsets"))}
    if is_bare:
        return values["acc"]
    for name, array in inputs.items():
        is_by_group = problem_type.ragged_axis == "m" and name not in MATRICES
        values[name] = (_for_each_row(array, arrays) if is_by_group else array).astype(wide)
    for name in set(epilogue.scalars) & {"alpha", "beta", "activation_a", "activation_b"}:
        values[name] = scalars[name] + 1j * scalars[f"{name}.imag"] if wide.kind == "c" else scalars[name]
    for factor, name in (("alpha", "acc"), ("beta", "c")):
        if values.get(factor) == 0:  # The kernel does not read it, so it may hold NaN.
            values[name] = jnp.zeros_like(values[name])
    if "epilogue" in options:
        acc = evaluate(epilogue.biased_sum, values, _apply)
        results = in_jax(options["epilogue"], acc, call.arguments(arrays).get("epilogue_args", {}))
    else:
        results = evaluate(epilogue.program_with(int(scalars["activation"])).sinks["d"].parts[0], values, _apply)
    wanted = planned.likely.result(planned.results)
    results = jax.tree.map(lambda like, result: result.astype(like.dtype), wanted, results)
    return zeroed_past_groups(results, planned.likely, arrays.get("offsets"))


def _for_each_row(array: Any, arrays: Arrays) -> Any:
    """Give each row the vector of its group, if the groups have their own."""
    if array.ndim < 2:
        return array
    rows, groups = len(arrays["a"]), len(arrays["offsets"])
    if array.shape[-2:] == (rows, 1) and array.size == rows:  # It has a value for each row already.
        return array.reshape(rows, 1)
    if len(array) != groups:  # All groups share it.
        return array.reshape(-1)
    group = jnp.searchsorted(arrays["offsets"], jnp.arange(rows), side="right").clip(None, groups - 1)
    return array.reshape(groups, -1)[group]


_fused: Any = jax.custom_vjp(batchable, nondiff_argnums=(0,))
_fused.defvjp(
    lambda call, arrays: jax.vjp(functools.partial(_unfused, call), arrays),
    lambda call, backward, gradient: backward(gradient),
)


def _product(call: Call, a: Any, b: Any, offsets: Any) -> Any:
    return batchable(call, {"a": a, "b": b} | ({} if offsets is None else {"offsets": offsets}))


def _bare_gradients(call: Call, saved: tuple[Any, Any, Any], gradient: Any) -> tuple[Any, Any, None]:
    a, b, offsets = saved
    options = {name: value for name, value in call.options.items() if name in _OF_THE_PRODUCT}
    gradient = gradient.astype(a.dtype)
    call = replace(call, options={**options, "out_dtype": a.dtype})
    if offsets is not None:
        return *_grouped_gradients(call, a, b, offsets, gradient), None
    letters = call.letters(a.ndim, b.ndim)
    if not letters or any(len(set(each)) < len(each) for each in letters):
        raise Unsupported("JAX cannot differentiate an einsum with a diagonal or a window; index the operand first")
    first, second, result = letters
    return (
        _contracted(call, (result, second, first), gradient, b, a.shape),
        _contracted(call, (result, first, second), gradient, a, b.shape),
        None,
    )


def _contracted(call: Call, letters: Letters, gradient: Any, other: Any, shape: tuple[int, ...]) -> Any:
    """Give one operand's gradient. It is summed where the operand was broadcast, and spread where it was summed."""
    sizes = dict(zip(letters[1], other.shape, strict=True)) | dict(zip(letters[0], gradient.shape, strict=True))
    kept = {
        index: size for index, size in zip(letters[2], shape, strict=True) if size != 1 and sizes.get(index) == size
    }
    found = _bare(call.as_einsum((*letters[:2], "".join(kept))), gradient, other, None)
    return jnp.broadcast_to(found.reshape([kept.get(index, 1) for index in letters[2]]), shape)


def _grouped_gradients(call: Call, a: Any, b: Any, offsets: Any, gradient: Any) -> tuple[Any, Any]:
    def grouped(x: Any, y: Any, *, turns_x: bool = False, turns_y: bool = False) -> Any:
        return _bare(replace(call, turned=frozenset("a" * turns_x + "b" * turns_y)), x, y, offsets)

    was_a, was_b = "a" in call.turned, "b" in call.turned
    if b.ndim == 3:
        for_a = grouped(gradient, b, turns_y=not was_b)
    else:
        for_a = grouped(b, gradient, turns_x=was_b, turns_y=True).mT
    for_b = grouped(a, gradient, turns_x=not was_a)
    return for_a.mT if was_a else for_a, for_b.mT if was_b else for_b


_bare: Any = jax.custom_vjp(_product, nondiff_argnums=(0,))
_bare.defvjp(lambda call, *given: (_bare(call, *given), given), _bare_gradients)
