"""An f32 or c64 product as one 16-bit product, which is several times as deep.

Each operand's pieces lie side by side along K, one range for each term. With two pieces:

    A' = [a1 | a0 | a0]        B' = [b0 | b1 | b0]

A complex product is a real one of twice the depth and twice the width. A's parts alternate along K, and each column
of B becomes two: (re, -im) gives the real part of the result, and (im, re) the imaginary one.
"""

from dataclasses import replace
from functools import lru_cache

from gemmsmith.arithmetic import round_up
from gemmsmith.errors import Unsupported
from gemmsmith.problem import Epilogue, Problem, ProblemType, Tensor
from gemmsmith.problem.dtypes import F32, TF32
from gemmsmith.problem.piece_schemes import SCHEMES, TERM_MULTIPLE, Scheme
from gemmsmith.problem.problem import MAX_SIZE
from gemmsmith.solution.parameters import Solution
from gemmsmith.solution.refusals import Refusal, Refusals
from gemmsmith.targets import Target

ROW_SCALES = {"a": "piece_scale_a", "b": "piece_scale_b"}
_BATCHINGS = {"float": ("single", "strided", "ragged_m"), "complex": ("single", "strided")}


def scheme_for(problem_type: ProblemType, emulates_tf32: bool) -> Scheme | None:
    return SCHEMES.get(problem_type.pieces or ("bf16x3" if emulates_tf32 else ""))


def _obstacle(problem_type: ProblemType) -> str:
    """Return what keeps this product from being made of pieces, if anything does."""
    epilogue, kind = problem_type.epilogue.program, problem_type.acc_type.kind
    if problem_type.contraction or problem_type.is_encoded:
        return "a contraction, or a scaled or sparse operand"
    if problem_type.batching not in _BATCHINGS[kind]:
        return f"{problem_type.batching} batching"
    if problem_type.run_time or any(map(problem_type.shuffle, "ab")) or problem_type.gathered:
        return "a run-time epilogue, or an operand that is prepacked or gathered"
    if (function := problem_type.epilogue.function) and function.has_halves_apart:
        return "the halves of B in two arrays"
    if epilogue.operand_sums or (kind == "complex" and (epilogue.reductions or epilogue.largest or epilogue.pairs)):
        return "these sums in its epilogue"
    return ""


def piece_refusals(problem_type: ProblemType, solution: Solution) -> Refusals:
    if solution.emulate_tf32 and problem_type.factor_types != (TF32, TF32):
        yield Refusal("emulate_tf32 is for a tf32 product; drop it", ["emulate_tf32"])
    if scheme_for(problem_type, solution.emulate_tf32) and (obstacle := _obstacle(problem_type)):
        yield Refusal(f"a product with {obstacle} cannot be made of 16-bit pieces; use another precision")
    for subject, _, _ in solution.requires if scheme_for(problem_type, solution.emulate_tf32) else ():
        if subject.startswith(("a.", "b.")):
            yield Refusal(f"pieces have strides of their own, so nothing may be required of {subject}", ["requires"])


def should_emulate_tf32(problem_type: ProblemType, target: Target) -> bool:
    """Say whether the target lacks a tf32 instruction, but can do better than f32 with those for bf16."""
    if problem_type.factor_types != (TF32, TF32):
        return False
    if problem_type.batch_invariant:  # Whether pieces fit in the workspace depends on M.
        return False
    types = {instruction.a_type for instruction in target.instructions}
    return TF32 not in types and SCHEMES["bf16x3"].dtype in types and not _obstacle(problem_type)


@lru_cache(maxsize=256)
def type_of_pieces(problem_type: ProblemType, scheme: Scheme) -> ProblemType:
    """Return the product that the main kernel makes.

    A complex one goes to the workspace, and a last kernel finishes it.
    """
    d, epilogue = problem_type.d, problem_type.epilogue
    if d.dtype.kind == "complex":
        d, epilogue = Tensor(F32, "mn"), Epilogue()
    if scheme.is_scaled:
        rows, columns = (Tensor(F32, axis, align=F32.bytes, whole=F32.bytes) for axis in "mn")
        epilogue = replace(epilogue, piece_scale_a=rows, piece_scale_b=columns)
    return ProblemType(
        a=Tensor(scheme.dtype, "mk"),
        b=Tensor(scheme.dtype, "nk", far=problem_type.has_far_copy("b")),
        d=d,
        epilogue=epilogue,
        batching=problem_type.batching,
        batch_invariant=problem_type.batch_invariant,
        promotes_sums=True,
    )


def term_depth(problem: Problem) -> int:
    return round_up(problem.k * problem.type.acc_type.parts, TERM_MULTIPLE)


def problem_of_pieces(problem: Problem, scheme: Scheme) -> Problem:
    """A complex product's width is rounded up, so that the rows of its sums are whole vectors."""
    n = round_up(2 * problem.n, 4) if problem.type.acc_type.kind == "complex" else problem.n
    depth = term_depth(problem) * len(scheme.terms)
    if n > MAX_SIZE or depth > MAX_SIZE:
        raise Unsupported(
            f"as pieces, this product would have n={n} and k={depth}, but sizes run up to {MAX_SIZE}; "
            "use another precision, or split it into several calls"
        )
    return Problem(type_of_pieces(problem.type, scheme), problem.m, n, depth, problem.batch)
