"""Which of a target's instructions can multiply a problem's operands."""

from collections.abc import Iterable
from functools import cache

from gemmsmith.problem import DType, ProblemType
from gemmsmith.problem.dtypes import BF16, E8M0, F16, F32, F64, I8, I32, TF32
from gemmsmith.targets import MatrixInstruction, Target

Rows = tuple[MatrixInstruction, ...]
_HOLDS_EXACTLY = {F16: F32, BF16: F32, TF32: F32, I8: I32}


def _wider(dtype: DType) -> DType | None:
    return F16 if dtype.is_fp8 or dtype.is_sub_byte else _HOLDS_EXACTLY.get(dtype)


def _matching(rows: Iterable[MatrixInstruction], factors: tuple[DType, DType], acc: DType, reads_shared: bool) -> Rows:
    wanted = (factors[0].real, factors[1].real, acc.real, reads_shared)
    return tuple(row for row in rows if (row.a_type, row.b_type, row.acc_type, row.reads_shared) == wanted)


def _narrowest(rows: Rows, factors: tuple[DType, DType], acc: DType, reads_shared: bool) -> Rows:
    found, wider = _matching(rows, factors, acc, reads_shared), _wider(factors[0].real)
    return found if found or not wider else _narrowest(rows, (wider, wider), acc, reads_shared)


@cache
def instructions_for(factors: tuple[DType, DType], acc: DType, target: Target, *, reads_shared: bool) -> Rows:
    """Return the dense matrix instructions for these types, or else for the narrowest types that hold them exactly."""
    return _narrowest(target.instructions, factors, acc, reads_shared)


def is_wide(problem_type: ProblemType) -> bool:
    """Whether it multiplies in full f32 or f64, real or complex."""
    return all(factor is problem_type.acc_type and factor.real in (F32, F64) for factor in problem_type.factor_types)


def lane_instructions_for(problem_type: ProblemType, target: Target) -> Rows:
    """Return the dot products and packed multiply-adds for exactly these types."""
    return _matching(target.lane_instructions, problem_type.factor_types, problem_type.acc_type, reads_shared=False)


def matrix_instructions(problem_type: ProblemType, target: Target, *, swap: bool, reads_shared: bool = False) -> Rows:
    """Return all that can serve, those that take scales or metadata first.

    Of two with one shape, the first is meant.
    """
    a, b = problem_type.factor_types
    factors, acc = (b, a) if swap else (a, b), problem_type.acc_type
    dense = instructions_for(factors, acc, target, reads_shared=reads_shared)
    if not problem_type.is_encoded or any(map(problem_type.dequantizes, "ab")):
        return dense
    scales = [found for side in "ab" if (found := problem_type.scales(side))]
    special: Rows = ()
    if problem_type.sparse == ("b" if swap else "a"):
        special = _matching(target.sparse_instructions, factors, acc, reads_shared)
        if not special and dense:  # The types that the dense instructions widen it to.
            special = _matching(target.sparse_instructions, (dense[0].a_type, dense[0].b_type), acc, reads_shared)
    if scales and all(found.tensor.dtype is E8M0 for found in scales):
        rows = _matching(target.scaled_instructions, factors, acc, reads_shared)
        fitting = (row for row in rows if all(found.depth >= row.scale_depth for found in scales))
        special = (*sorted(fitting, key=lambda row: -row.scale_depth), *special)
    if scales and _wider(a) is F16:  # A block may be shorter than every instruction of the narrow type.
        dense += instructions_for((F16, F16), acc, target, reads_shared=reads_shared)
    return tuple(dict.fromkeys((*special, *dense)))
