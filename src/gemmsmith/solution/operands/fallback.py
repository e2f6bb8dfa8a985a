"""The kernel that stands by where MX operands are decoded to bf16, for scales that take them out of its range."""

from functools import lru_cache

from gemmsmith.problem import ProblemType
from gemmsmith.problem.dtypes import E2M1
from gemmsmith.solution.operands.decoding import mx_as_bf16
from gemmsmith.solution.parameters import Solution

# The e8m0 codes under which every MX element, from 2^-16 to below 2^16, is a normal bf16.
SAFE_CODES = range(17, 239)

# It scales the sums, so it is right for any scales. It takes any strides, and launches few work-groups.
FALLBACK = Solution(
    tile_m=64, tile_n=64, tile_k=32, instruction=(16, 8, 16, 1), workers_m=4, persistent=True, buffer_load=False,
    buffer_store=False, dependent_launch=True,
)  # fmt: skip


@lru_cache(maxsize=256)
def may_leave_bf16(problem_type: ProblemType) -> bool:
    """Say whether `mx_as_bf16` could change a product whose operands and result f32 holds.

    Every mxfp4 value that f32 holds is a bf16, so that cannot happen beside an operand that has no scales.
    """
    scaled = [problem_type.tensors[side].dtype for side in "ab" if problem_type.scales(side)]
    return scaled != [E2M1] and mx_as_bf16(problem_type) != problem_type
