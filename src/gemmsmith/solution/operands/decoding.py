"""What a main loop sees of an operand that is dequantised."""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from gemmsmith.problem import DType, ProblemType, Tensor
from gemmsmith.problem.dtypes import BF16, E2M1, E8M0, MX_ELEMENTS
from gemmsmith.problem.orders import MODERATE, MODERATE_SCALES
from gemmsmith.problem.weights import rounds_scales
from gemmsmith.solution.operands.plan import AXIS_OF

if TYPE_CHECKING:
    from gemmsmith.solution.tiling import Tiling


def decoded_once(problem_type: ProblemType, sides: Iterable[str]) -> ProblemType:
    """Return the product that is left once these operands lie in the workspace as plain 16-bit matrices."""
    changes: dict[str, Any] = {}
    for side in sides:
        dtype = problem_type.factor_types["ab".index(side)]
        changes[side] = Tensor(dtype, AXIS_OF[side] + "k", whole=dtype.bytes, far=problem_type.has_far_copy(side))
        changes |= {f"multiply_{side}": None, f"scales_{side}": None, f"order_{side}": ""}
    return replace(problem_type, **changes) if changes else problem_type


@lru_cache(maxsize=256)
def mx_as_bf16(problem_type: ProblemType) -> ProblemType:
    """Return the same product with its MX operands dequantised, for an instruction that takes no such scales.

    bf16 holds every MX element times its scale exactly, unless that is out of range: see `fallback`.
    """
    scales = {side: found for side in "ab" if (found := problem_type.scales(side))}

    def is_held_exactly(side: str, factor: DType) -> bool:
        stored = problem_type.tensors[side].dtype
        if factor not in (stored, BF16):
            return False
        if side not in scales:
            return stored is BF16 or stored.is_fp8
        return stored in MX_ELEMENTS and scales[side].is_mx and scales[side].interleave == 1

    is_done = any(found.dequantized for found in scales.values())
    if not scales or is_done or problem_type.sparse or not all(map(is_held_exactly, "ab", problem_type.factor_types)):
        return problem_type
    changes: dict[str, Any] = {f"scales_{side}": replace(found, dequantized=True) for side, found in scales.items()}
    return replace(problem_type, multiply_a=BF16, multiply_b=BF16, input_rounding="nearest", **changes)


def pairs_stored_halves(g: "Tiling") -> bool:
    """Say whether a lane multiplies codes in the pairs that lie 16 bits apart, and regroups the other operand to match.

    That saves a byte permutation for each pair of codes, and costs one for each pair of the other operand.
    """
    if len(g.decodes) != 1 or g.kernel_type.order(side := g.decodes[0]):
        return False
    stored, scales = (g.kernel_type.tensors[name].dtype for name in (side, f"{side}_scales"))
    if stored in g.target.scaled_unpacks and scales is E8M0:
        return False
    on_pairs = g.kernel_type.factor_types[0] in g.target.pair_arithmetic and rounds_scales(stored, scales)
    return on_pairs and g.factor(side).registers >= g.factor("a" if side == "b" else "b").registers


def has_moderate_scales(problem_type: ProblemType, side: str) -> bool:
    """Say whether decoding to bf16 can fold a power of two into the scales, as `problem.orders` describes."""
    is_fp4 = (
        problem_type.tensors[side].dtype is E2M1 and problem_type.tensors[f"{side}_scales"].dtype in MODERATE_SCALES
    )
    return problem_type.order(side) == MODERATE and is_fp4 and problem_type.factor_types["ab".index(side)] is BF16
