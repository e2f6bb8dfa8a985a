"""What a kernel must do to stand in for hipBLASLt's own, and which of ours can.

hipBLASLt ships one problem type for each set of element types and layouts, with every step of the epilogue in it. A
call turns steps off with null pointers. Its library looks for an exact size only among solutions of that same type,
so a tuned `x @ w.T` is exported with a bias, a vector of alphas and all the activations, whether it had them or not.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from gemmsmith.arithmetic import is_power_of_two
from gemmsmith.errors import Unsupported
from gemmsmith.problem import Activation, DType, Epilogue, Problem, ProblemType, Tensor
from gemmsmith.problem.dtypes import BF16, DTYPES, F16, F32, F64, I8, I32, TF32
from gemmsmith.problem.epilogue.run_time import MAY_BE_NULL, RunTimeChoices
from gemmsmith.selection.library.mirror import mirrored_problem, mirrored_solution
from gemmsmith.solution import Solution
from gemmsmith.solution.requirements import known_multiple
from gemmsmith.targets import AmdTarget, Target

TARGETS = (
    "gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151",
    "gfx1200", "gfx1201", "gfx1250",
)  # fmt: skip
LARGEST_MULTIPLES = {"m": 16, "n": 16, "k": 128}  # That `custom.config` may assert.
_ACTIVATIONS = {F32: ("none", "relu", "gelu_tanh", "sigmoid", "silu", "clamp"), I32: ("none", "relu", "clamp")}
_KNOWN_STEPS = (*MAY_BE_NULL, "c")
_MOST_PARTS, _MOST_CHIPLET_GROUP = 1024, 1023


def column_major(problem: Problem, solution: Solution) -> tuple[Problem, Solution]:
    """Give the same product as a BLAS sees it."""
    if reason := next(_type_refusals(problem.type), None):
        raise Unsupported(reason)
    if problem.type.d.axes == "nm":
        return problem, solution
    return mirrored_problem(problem), mirrored_solution(solution)


def _type_refusals(own: ProblemType) -> Iterator[str]:
    (a, b), steps = own.factor_types, own.epilogue
    if own.batching not in ("single", "strided") or own.contraction:
        yield "only single products and strided batches are exported, not groups, pointer arrays or contractions"
    if own.is_encoded:
        yield "block-scaled, sub-byte and sparse operands are not exported; their arguments change between releases"
    if own.pieces:
        yield "products from 16-bit pieces are not exported"
    if a.kind == "complex" or own.acc_type is F16:
        yield "complex products and sums in f16 are not exported"
    for stored, factor in ((own.a.dtype, a), (own.b.dtype, b)):
        if factor not in (stored, TF32) and factor.bits <= stored.bits:
            yield f"hipBLASLt scales {stored} before it rounds it to {factor}, which our kernels do not"
    if a is not b and not (a.is_fp8 and b.is_fp8):
        yield f"hipBLASLt has no type for {a} times {b}"
    if own.d.dtype not in _outputs(a, own.compute_type):
        yield f"hipBLASLt has no product of {a} into {own.d.dtype}"
    if any(tensor.strided or tensor.backwards or tensor.far for tensor in own.tensors.values()):
        yield "a tensor with no contiguous axis, or with negative or very long strides, is not exported"
    if steps.is_gradient or steps.stochastic_rounding or steps.function:
        yield "gradients, stochastic rounding and epilogue functions are not exported"
    for name in steps.tensors:
        if name not in _KNOWN_STEPS or name == "gate":
            yield f"an epilogue with {name} is not exported"
        elif name in ("bias", "alpha_vector") and steps.tensors[name].axes != own.d.fastest:
            yield f"hipBLASLt's {name} runs along the contiguous axis of D, and this one does not"
    if steps.c and (steps.c.dtype, steps.c.axes) != (own.d.dtype, own.d.axes):
        yield "hipBLASLt's C has the type and layout of D, and this one does not"
    if own.compute_type is F64 and (steps.activations or steps.tensors.keys() - {"c"}):
        yield "hipBLASLt's f64 products have no epilogue but alpha and beta"
    if own.compute_type is I32 and steps.tensors.keys() - {"c", "alpha_vector"}:
        yield "hipBLASLt's i32 epilogue has no bias and no scales; compute it in f32"


def _outputs(factor: DType, compute: DType) -> tuple[DType, ...]:
    if factor.is_fp8:
        return (F32, F16, BF16, *(dtype for dtype in DTYPES.values() if dtype.is_fp8))
    if factor is I8:
        return (I8, I32) if compute is I32 else (I8, I32, F16, BF16)
    return {F16: (F16, F32), BF16: (BF16, F32), F32: (F32,), TF32: (F32,), F64: (F64,)}.get(factor, ())


def _bias_types(own: ProblemType) -> list[DType]:
    """List f32 first. Where no matrix is of 16 bits but one is narrower, either 16-bit type may come."""
    matrices = [own.d.dtype, *own.factor_types, *([own.epilogue.bias.dtype] if own.epilogue.bias else [])]
    is_narrow = any(dtype.bits < 16 for dtype in matrices) and own.d.dtype.bits != 16
    return [F32, *(dtype for dtype in (F16, BF16) if is_narrow or dtype in matrices)]


def contract_type(own: ProblemType, target: Target) -> ProblemType:
    """Widen a column-major type to hipBLASLt's. The host promises nothing about addresses and strides."""
    if not isinstance(target, AmdTarget) or target.name not in TARGETS:
        raise Unsupported(f"hipBLASLt is not built for {target.name}")
    native = {dtype for instruction in target.instructions for dtype in (instruction.a_type, instruction.b_type)}
    for dtype in (*own.factor_types, own.a.dtype, own.b.dtype, own.d.dtype):
        if (dtype.is_fp8 or dtype is TF32) and dtype not in native:
            raise Unsupported(f"hipBLASLt has no {dtype} on {target.name}")
    steps, compute, d = own.epilogue, own.compute_type, Tensor(own.d.dtype, "nm")
    epilogue, bias_types = Epilogue(alpha=True, c=d), _bias_types(own)
    if compute in _ACTIVATIONS:
        activations = tuple(map(Activation, _ACTIVATIONS[compute]))
        epilogue = replace(epilogue, alpha_vector=Tensor(compute, "m"), activations=activations)
    if compute is F32:
        epilogue = replace(epilogue, bias=Tensor(F32, "m"), aux=steps.aux and Tensor(steps.aux.dtype, "nm"))
        scales = [scale for scale in (steps.scale_a, steps.scale_b) if scale]
        if scales or own.a.dtype.is_fp8 or own.b.dtype.is_fp8:
            a, b = "mn" if any(scale.axes for scale in scales) else ("", "")
            epilogue = replace(epilogue, scale_a=Tensor(F32, a), scale_b=Tensor(F32, b))
        if steps.scale_c or steps.scale_d or d.dtype.is_fp8:
            epilogue = replace(epilogue, scale_c=Tensor(F32, ""), scale_d=Tensor(F32, ""))
    choices = RunTimeChoices(
        optional=tuple(name for name in epilogue.tensors if name in MAY_BE_NULL),
        other_types=tuple(("bias", dtype) for dtype in bias_types[1:] if epilogue.bias),
    )
    widened = replace(
        own, epilogue=epilogue, batching="strided", batch_invariant=False, run_time=choices
    ).for_any_size()
    # Where the hardware takes any address, D's alignment decides only how long the stores are.
    return replace(widened, d=replace(widened.d, align=d.align)) if target.unaligned_access else widened


def check_solution(solution: Solution) -> None:
    """Refuse what hipBLASLt's grid, workspace or predicates cannot express."""
    s = solution
    for reason, holds in {
        "Stream-K and persistent kernels are not exported": s.takes_many_tiles,
        "only a split that hipBLASLt's own kernel finishes, MultipleBuffer, is exported": (
            s.is_atomic or s.meets_in_kernel or s.atomic_add_c
        ),
        "hipBLASLt launches no kernel to pack an operand": s.pack_a or s.pack_b,
        "kernels that use a copy engine are not exported": s.loop != "cooperative",
        "TensileLite describes a tile only by a matrix instruction of 16 x 16 or 32 x 32": (
            s.instruction is None or s.instruction[:2] not in ((16, 16), (32, 32)) or s.instruction[3] > 1
        ),
        "TensileLite's local split is a power of two": not is_power_of_two(s.local_split),
        f"hipBLASLt splits K into at most {_MOST_PARTS} parts": s.split_k > _MOST_PARTS,
        "hipBLASLt maps to a power of two of chiplets, in groups that they divide": (
            not is_power_of_two(s.chiplets) or s.chiplet_group % s.chiplets or s.chiplet_group > _MOST_CHIPLET_GROUP
        ),
        "a kernel with parts disabled gives wrong results": s.disable,
    }.items():
        if holds:
            raise Unsupported(reason)
    for subject, relation, value in s.requires:
        if relation != "multiple" or subject not in LARGEST_MULTIPLES or LARGEST_MULTIPLES[subject] % value:
            raise Unsupported(f"custom.config cannot assert that {subject} is {relation} {value}")


def kernel_solution(solution: Solution, own: ProblemType) -> Solution:
    """Leave out what the host passes at each launch, and assert the sizes for which `own` has whole vectors."""
    multiples = {axis: known_multiple(solution, axis) for axis in "mnk"}
    for tensor in (own.a, own.b, own.d):
        multiples[tensor.fastest] = math.lcm(multiples[tensor.fastest], tensor.whole_elements)
    plain = Solution(tile_m=1, tile_n=1, tile_k=1)
    at_launch = (
        "split_k", "split_algorithm", "split_contiguous", "split_slices_last", "mapping", "chiplets", "chiplet_group",
        "stagger_stride", "stagger_mapping",
    )  # fmt: skip
    return replace(
        solution,
        **{name: getattr(plain, name) for name in at_launch},
        stagger=solution.stagger and 64,
        requires=tuple((axis, "multiple", n) for axis in ("m", "n", "k") if (n := multiples[axis]) > 1),
    )
