"""Why a solution cannot serve a tensor contraction."""

from gemmsmith.problem import ProblemType
from gemmsmith.solution.parameters import Solution
from gemmsmith.solution.refusals import Refusal, Refusals
from gemmsmith.targets import Target

_AGAINST_INTERLEAVING = ("direct_to_shared_b", "direct_to_registers_b", "load_width_b", "loads_coalesced_b")


def contraction_refusals(problem_type: ProblemType, solution: Solution, target: Target) -> Refusals:
    if not problem_type.contraction:
        return
    if solution.loop != "cooperative" and not target.multiplies_from_shared:
        yield Refusal(
            f"loop={solution.loop} has no meaning for a contraction on {target.name}; use loop=cooperative",
            ["loop"],
            is_of_another_loop=True,
        )
    if (solution.pack_a or solution.pack_b) and solution.loop == "cooperative":
        yield Refusal("this loop packs no contraction; drop pack_a and pack_b, or use reorder", ["pack_a", "pack_b"])
    for name in _AGAINST_INTERLEAVING if problem_type.contraction.interleave > 1 else ():
        if getattr(solution, name):
            yield Refusal(
                f"A and B are contiguous along different summed indices, which fixes how B is loaded; drop {name}",
                [name],
            )
    yield from type_refusals(problem_type)


def type_refusals(problem_type: ProblemType) -> Refusals:
    """Yield what keeps every solution from serving a contraction."""
    if problem_type.batching not in ("single", "strided"):
        yield Refusal(f"a contraction cannot have {problem_type.batching} batching; give it batch indices")
    if problem_type.is_encoded:
        yield Refusal(
            "a contraction takes no block-scaled, sub-byte or sparse operand; use a matrix product, or plain operands"
        )
    if problem_type.epilogue.bias_gradient:
        yield Refusal("a contraction gives no bias gradient; sum that with a contraction of its own")
    if problem_type.batch_invariant:
        yield Refusal(
            "a contraction orders its sum by the strides, so it cannot be batch-invariant; use a matrix product"
        )
