"""The kernels that one solution needs, by role, in the order in which they are launched."""

import json
from dataclasses import replace

from gemmsmith import ir
from gemmsmith.kernels.auxiliary.clear import Clear
from gemmsmith.kernels.auxiliary.combine import Combine
from gemmsmith.kernels.auxiliary.decode import Decode
from gemmsmith.kernels.auxiliary.finish import Finish
from gemmsmith.kernels.auxiliary.pack import Pack
from gemmsmith.kernels.auxiliary.pieces import Cut, FinishComplex
from gemmsmith.kernels.auxiliary.reorder import Reorder
from gemmsmith.kernels.auxiliary.sums import Sum
from gemmsmith.kernels.description import KernelDescription
from gemmsmith.kernels.fallback import both_ways
from gemmsmith.kernels.loops import MAIN, Gemm
from gemmsmith.problem.records import to_record
from gemmsmith.solution import Geometry
from gemmsmith.solution.checks import fallback_of

_SHARED_GRANULE = 256

# A few words that an epilogue function spills once for each tile cost less than a smaller tile would.
FUNCTION_SPILL_BYTES = 32


def roles(g: Geometry) -> dict[str, KernelDescription]:
    packed = [side for side in "ab" if g.operands[side].source == "packed"]
    kernels: list[KernelDescription] = [Cut(g, side, g.scheme) for side in "ab"] if g.scheme else []
    kernels += [Reorder(g.reordering)] if g.reordering else []
    kernels += [Decode(g, side) if g.decodes_once(side) else Pack(g, side) for side in packed]
    if (clear := Clear(g)).outputs or clear.clears_partials:
        kernels.append(clear)
    if g.adds_into_d:
        kernels.append(Finish(g, before=True))
    kernels.append(Gemm(g))
    if g.has_finishing_kernel:
        kernels.append(Finish(g, before=False))
    program = g.kernel_type.epilogue.program
    kernels += [*(Combine(g, kept) for kept in program.finals), *(Sum(g, name) for name in program.operand_sums)]
    if g.scheme and g.asked_type.acc_type.kind == "complex":
        kernels.append(FinishComplex(g))
    by_role = {kernel.role: kernel for kernel in kernels}
    return both_ways(by_role, roles(fallback)) if (fallback := fallback_of(g)) else by_role


def program_name(g: Geometry) -> str:
    problem_type = g.asked_type
    factor = problem_type.pieces or problem_type.factor_types[0]
    return f"gemm_{factor}_{problem_type.d.dtype}_{problem_type.layout}_{g.solution.name}"


def build_kernel(g: Geometry, role: str) -> ir.Kernel:
    name = program_name(g) if role == MAIN else f"{program_name(g)}_{role}"
    return described_kernel(g, roles(g)[role], name)


def described_kernel(g: Geometry, description: KernelDescription, name: str) -> ir.Kernel:
    with ir.building(name, g.target, description.threads) as builder:
        if g.solution.dependent_launch and description.role != MAIN:  # A main loop has work to do before it waits.
            ir.await_earlier_kernels()
        description.write()
    records = {"problem": g.asked_type, "solution": g.solution}
    kernel = builder.finish(
        cluster=description.cluster,
        occupancy=description.occupancy,
        layout=description.layout,
        header=[f"{label}: {json.dumps(to_record(value))}" for label, value in records.items()],
    )
    kernel = replace(
        kernel,
        signature=replace(kernel.signature, wave_lanes=g.solution.wave_lanes),
        preload_arguments=description.preloads_arguments,
        code_object_version=g.solution.code_object_version,
        harmless_spill_bytes=FUNCTION_SPILL_BYTES if g.problem_type.epilogue.function else 0,
    )
    return _limited(kernel, g) if description.role == MAIN else kernel


def _limited(kernel: ir.Kernel, g: Geometry) -> ir.Kernel:
    """Return the main kernel with the solution's limits on its registers, and on the work-groups beside it."""
    most = g.solution.max_occupancy
    least_shared = most and g.target.shared_bytes // most // _SHARED_GRANULE * _SHARED_GRANULE
    signature = replace(kernel.signature, shared_bytes=max(kernel.signature.shared_bytes, least_shared))
    return replace(kernel, signature=signature, max_registers=g.solution.max_registers)
