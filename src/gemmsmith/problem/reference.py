"""The float64 reference, and how far a right kernel may be from it.

The bound on the sum follows from the accumulator's unit roundoff u and from K:

    u * (2 * sqrt(K) * sum|a*b|  +  K / 4 * |sum a*b|)

The first term is rounding that behaves like a random walk (Higham and Mary, 2019). The second is the
drift of matrix units that truncate. `bounds` then carries that error through the epilogue.
For bf16 at K = 4096 on normal inputs the bound is about 0.03, while one dropped product is about 1.

Arrays may be NumPy's or PyTorch's; `xp` is the module that made them.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from gemmsmith.problem.bounds import Arithmetic, Expected, wrapped
from gemmsmith.problem.dtypes import BF16, E8M0, F32, I8, TF32, Array, DType, quantize
from gemmsmith.problem.epilogue.columns import Columns, part_name
from gemmsmith.problem.epilogue.expression import Expr, evaluate
from gemmsmith.problem.epilogue.function import INPUT_NAMES
from gemmsmith.problem.epilogue.program import Program, numbered
from gemmsmith.problem.piece_schemes import SCHEMES, Scheme
from gemmsmith.problem.problem_type import ProblemType
from gemmsmith.problem.reference_epilogue import in_blocks, joined, part_of, reduced
from gemmsmith.problem.weights import dequantized

__all__ = ["Expected", "as_multiplied", "reference", "widen"]

_SHORT_ROUNDOFF = 2.0**-13  # Hopper's fp8 instruction keeps 14 bits of each partial sum,
_SHORT_DEPTH = 128  # and sums leave it after this much of K, unless fast accumulation is asked for.
# gfx11 adds two products at a time, and loses up to a last place for each whose sign is not the sum's. Only a short
# sum needs room for that. See https://github.com/ROCm/rocm-systems/issues/12056.
_PAIRED_ROUNDOFFS = 4


def widen(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def as_multiplied(values: Array, problem_type: ProblemType, side: str) -> Array:
    """Return A or B after the conversion on the way in. tf32 is left to the bound, since hardware differs."""
    stored, factor = problem_type.tensors[side].dtype, problem_type.factor_types["ab".index(side)]
    if factor in (stored, TF32) or problem_type.dequantizes(side):
        return values
    if factor is BF16 and problem_type.input_rounding != "nearest":
        bits = values.astype(np.float32).view(np.uint32)
        bits = bits + np.uint32(0x7FFF if problem_type.input_rounding == "ties_to_zero" else 0)
        return np.where(np.isnan(values), values, (bits & np.uint32(0xFFFF0000)).view(np.float32))
    return widen(quantize(values, factor))


def _scaled(values: Any, arrays: Mapping[str, Any], problem_type: ProblemType, side: str, xp: Any) -> Any:
    if not (scales := problem_type.scales(side)):
        return values
    rows, columns = (
        xp.arange(size, device=values.device) // scales.block(axis)
        for axis, size in zip("mk" if side == "a" else "kn", values.shape[-2:], strict=True)
    )
    factors = arrays[f"{side}_scales"][..., rows, :][..., columns]
    if not scales.dequantized:
        return values * factors
    if scales.zeros:
        values = values - arrays[f"{side}_zeros"][..., rows, :][..., columns]
    stored, factor = problem_type.tensors[side].dtype, problem_type.factor_types["ab".index(side)]
    return dequantized(values, factors, stored, scales.tensor.dtype, factor)


def reference(
    problem_type: ProblemType,
    arrays: Mapping[str, Any],
    scalars: Mapping[str, Any],
    xp: Any = np,
    *,
    ends: Sequence[int] | None = None,
) -> dict[str, Expected]:
    """Return every output.

    Inputs are float64 or complex128, and broadcast against (batch, M, K), (.., K, N) or (.., M, N).
    A and B hold every logical element, zeros of a sparse operand included. Their scales hold one for each block.
    With `ends`, the batches are groups of the rows of one matrix, which end there.
    """
    with np.errstate(all="ignore"):
        a, b = (
            _scaled(as_multiplied(arrays[side], problem_type, side), arrays, problem_type, side, xp) for side in "ab"
        )
        a, b = (a.conj() if problem_type.conjugate_a else a), (b.conj() if problem_type.conjugate_b else b)
        depth = 0 if problem_type.epilogue.alpha and scalars["alpha"] == 0 else a.shape[-1]
        if ends is None:
            total = _sum(problem_type, a[..., :depth], b[..., :depth, :], xp)
        else:
            total, arrays = _in_groups(problem_type, a[..., :depth], b[..., :depth, :], arrays, ends, xp)
        program = problem_type.epilogue.program_with(int(scalars.get("activation", 0)))
        results = _epilogue(problem_type, program, total, arrays, scalars, xp)
        for name, summed in program.operand_sums.items():
            operand, kept = a if summed.side == "a" else b, problem_type.tensors[name].axes
            results[name] = reduced("sum", [Expected(operand, 0 * abs(operand))], kept, problem_type.compute_type, xp)
        for name in program.largest:
            reduce = xp.sum if 0 in results[name].value.shape else xp.max
            results[name] = Expected(reduce(results[name].value), reduce(results[name].bound))
        return {name: _rounded(result, problem_type, name, xp) for name, result in results.items()}


def _in_groups(
    problem_type: ProblemType, a: Any, b: Any, arrays: Mapping[str, Any], ends: Sequence[int], xp: Any
) -> tuple[Expected, Mapping[str, Any]]:
    """Join all groups' sums into one matrix, and repeat each group's own inputs for each of its rows."""
    cuts = list(pairwise([0, *ends]))
    sums = [_sum(problem_type, a[:, start:end], b[group % len(b)], xp) for group, (start, end) in enumerate(cuts)]
    total = Expected(*(xp.concatenate([getattr(each, part) for each in sums], -2) for part in ("value", "bound")))
    groups = [group for group, (start, end) in enumerate(cuts) for _ in range(start, end)]
    own = (name for name in problem_type.epilogue.inputs if len(arrays[name]) > 1)
    return total, {**arrays, **{name: arrays[name][groups].swapaxes(0, 1) for name in own}}


def _sum(problem_type: ProblemType, a: Any, b: Any, xp: Any) -> Expected:
    acc, factor, total = problem_type.acc_type, problem_type.factor_types[0], a @ b
    if acc.kind == "int":
        return Expected(wrapped(total), problem_type.compute_type.unit_roundoff * abs(total))
    magnitude, depth = abs(a) @ abs(b), a.shape[-1] * acc.parts
    error = acc.unit_roundoff * (2 * math.sqrt(depth) * magnitude + depth / 4 * abs(total)) + depth * acc.smallest
    if factor is TF32:
        error = error + 4 * TF32.unit_roundoff * magnitude  # Both inputs may be truncated.
    if problem_type.pieces:
        error = error + _pieces_error(SCHEMES[problem_type.pieces], a, b, magnitude, xp) * acc.parts
    if factor.bits <= 16 and acc.bits == 32:
        error = error + _PAIRED_ROUNDOFFS * acc.unit_roundoff * magnitude
    if problem_type.scales_a or problem_type.scales_b:
        error = error + 2 * acc.unit_roundoff * magnitude  # The product of the scales, and that with a block's sum.
    if any(dtype.is_fp8 for dtype in problem_type.factor_types):
        drift = max(min(depth, _SHORT_DEPTH) / 4, problem_type.fast_accumulate * depth / 16)
        error = error + _SHORT_ROUNDOFF * (4 * magnitude + drift * abs(total))
    return Expected(total, xp.where(xp.isfinite(total), error, 0.0))


def _pieces_error(scheme: Scheme, a: Any, b: Any, magnitude: Any, xp: Any) -> Any:
    """What the pieces leave of a factor is a share of it, or at least a step that follows from its row's largest."""
    error = (scheme.relative_error + _PAIRED_ROUNDOFFS * F32.unit_roundoff) * magnitude
    least = scheme.least_step
    if not a.shape[-1]:
        return error
    a, b = (xp.nan_to_num(abs(each), nan=0.0, posinf=0.0) for each in (a, b))
    steps_a, steps_b = (
        least * (xp.amax(each, axis, keepdims=True) if scheme.is_scaled else 1) for each, axis in ((a, -1), (b, -2))
    )
    return error + steps_a * b.sum(-2, keepdims=True) + a.sum(-1, keepdims=True) * steps_b


def _epilogue(
    problem_type: ProblemType,
    program: Program,
    total: Expected,
    arrays: Mapping[str, Any],
    scalars: Mapping[str, Any],
    xp: Any,
) -> dict[str, Expected]:
    compute = problem_type.compute_type
    arithmetic = Arithmetic(problem_type.compute_type, xp)

    def given(value: Any, *, exact: bool = False) -> Expected:
        """Return an input, which the kernel holds in the type that it computes in."""
        value = xp.asarray(value, dtype=total.value.dtype, device=total.value.device)
        return Expected(value, xp.nan_to_num(abs(value), nan=0.0, posinf=0.0) * (0 if exact else compute.unit_roundoff))

    def number(value: Any) -> Expected:
        return given(round(value.real) if compute.kind == "int" else value, exact=complex(np.complex64(value)) == value)

    def apply(op: str, *args: Any) -> Expected:
        return number(*args) if op == "constant" else arithmetic.apply(op, *args)

    columns = Columns(program.pairs)
    places = xp.arange(total.value.shape[-1] // columns.parts, device=total.value.device)
    rows = xp.arange(total.value.shape[-2], device=total.value.device)[:, None]

    def evaluated(own: Program, sums: Mapping[str, Expected]) -> dict[str, Expected]:
        """Return the sinks and the reductions of one program."""
        inputs = {**sums, **{name: number(scalars[name]) for name in own.scalars}}
        inputs |= {name: given(numbered(name, rows if name == "row" else places), exact=True) for name in own.positions}
        for name, tensor in own.inputs.items():
            exact = tensor.dtype.kind != "int" and tensor.dtype.mantissa_bits <= compute.mantissa_bits
            exact |= tensor.dtype.kind == "int" and name in INPUT_NAMES and bool(xp.all(abs(arrays[name]) < 2**24))
            is_unread, order = name == "c" and scalars["beta"] == 0, own.columns_of(name)
            for part in range(order.parts):
                whole = number(0) if is_unread else part_of(given(arrays[name], exact=exact), order, part, places)
                inputs[part_name(name, part)] = whole
        known = dict[int, Expected]()
        everywhere = xp.zeros_like(next(iter(sums.values())).bound)

        def values(parts: tuple[Expr, ...]) -> list[Expected]:
            found = (evaluate(part, inputs, apply, known) for part in parts)
            return [Expected(each.value + everywhere, each.bound + everywhere) for each in found]

        results = {name: reduced(r.fold, values(r.terms), r.kept, compute, xp) for name, r in own.reductions.items()}
        for name, sink in own.sinks.items():
            results[name] = joined(values(sink.parts), own.columns_of(name), places, xp)
            if sink.blocks:
                dtype, scale_type = (problem_type.tensors[each].dtype for each in (name, sink.blocks.scales))
                results[name], results[sink.blocks.scales] = in_blocks(
                    results[name], sink.blocks.length, dtype, scale_type, xp
                )
        return results

    results = evaluated(program, {name: part_of(total, columns, p, places) for p, name in enumerate(program.sums)})
    for final in program.finals.values():
        results |= evaluated(final, {name: results.pop(name) for name in final.sums})
    return results


def _rounded(exact: Expected, problem_type: ProblemType, name: str, xp: Any) -> Expected:
    """Add the one rounding to the output's type, and its clamp or overflow."""
    dtype: DType = problem_type.outputs[name].dtype
    value, bound, may_overflow = exact.value, exact.bound, None
    if dtype.kind == "int":
        low = -128 if dtype is I8 else -(2**31)
        return Expected(
            xp.clip(value, low, dtype.largest), bound + (0 if problem_type.compute_type.kind == "int" else 0.5)
        )
    if dtype is E8M0:  # A scale is a power of two already.
        return exact
    if dtype.is_fp8 or dtype.is_sub_byte:
        infinite = value if dtype.has_infinity else value * math.nan
        value = xp.where(xp.isfinite(value), xp.clip(value, -dtype.largest, dtype.largest), infinite)
    elif dtype.kind == "float":
        overflow = dtype.largest * (1 + dtype.unit_roundoff / 2)
        may_overflow = abs(value) + bound >= overflow
        value = xp.where(abs(value) - bound >= overflow, value * math.inf, value)
    half_steps = 2 if name == "d" and problem_type.epilogue.stochastic_rounding else 1
    rounding = half_steps * (dtype.unit_roundoff * (abs(value) + bound) + dtype.smallest / 2)
    return Expected(value, bound + rounding, may_overflow)
