"""The AMD back end. It writes the assembly itself; LLVM only assembles and links it."""

from contextlib import suppress

from gemmsmith.backends.amdgpu.assembler import assemble
from gemmsmith.backends.amdgpu.branches import shorten_branches
from gemmsmith.backends.amdgpu.machine import Program
from gemmsmith.backends.amdgpu.ordering.coexecution import separate_vector_work
from gemmsmith.backends.amdgpu.ordering.dependencies import settle_dependencies
from gemmsmith.backends.amdgpu.ordering.halves import separate_halves
from gemmsmith.backends.amdgpu.ordering.hazards import pad_hazards
from gemmsmith.backends.amdgpu.ordering.rdna1 import guard_accesses
from gemmsmith.backends.amdgpu.ordering.replay import protect_replays
from gemmsmith.backends.amdgpu.ordering.waits import insert_wait_counts
from gemmsmith.backends.amdgpu.printer import print_assembly
from gemmsmith.backends.amdgpu.registers.allocate import OutOfRegisters, allocate_registers
from gemmsmith.backends.amdgpu.registers.banks import switch_banks
from gemmsmith.backends.amdgpu.registers.occupancy import group_limits
from gemmsmith.backends.amdgpu.schedule import schedule_loops
from gemmsmith.backends.amdgpu.select.control import select_instructions
from gemmsmith.backends.amdgpu.shrink import shrink
from gemmsmith.backends.compiled import CompiledKernel
from gemmsmith.collector import paused_collector
from gemmsmith.ir import Kernel
from gemmsmith.targets import AmdTarget

READ_AHEAD = (1.0, 0.125, 0.0)  # Of a pass. The further reads run ahead, the more fragments are alive.
_AFTER_ALLOCATION = (
    insert_wait_counts,
    pad_hazards,
    settle_dependencies,
    separate_vector_work,
    protect_replays,
    switch_banks,
    shorten_branches,
    separate_halves,
    guard_accesses,
)


@paused_collector()
def lower(kernel: Kernel, target: AmdTarget) -> Program:
    program = _scheduled_and_allocated(shrink(select_instructions(kernel, target.with_lanes(kernel.lanes))))
    for finish in _AFTER_ALLOCATION:
        program = finish(program)
    return program


def _scheduled_and_allocated(program: Program) -> Program:
    """Put reads as far ahead as the registers allow, unless that leaves room for fewer work-groups."""
    for rank, ahead in enumerate(READ_AHEAD):
        with suppress(OutOfRegisters):
            allocated = allocate_registers(schedule_loops(program, ahead))
            limits = group_limits(allocated)
            if rank or limits.pop("registers") >= min(limits.values()) or not any(loop.hot for loop in program.loops):
                return allocated
            with suppress(OutOfRegisters):
                groups = group_limits(allocated)["registers"]
                leaner = allocate_registers(schedule_loops(program, READ_AHEAD[1]))
                if group_limits(leaner)["registers"] > groups:
                    return leaner
            return allocate_registers(schedule_loops(program, ahead))  # Registers hold only their latest places.
    return allocate_registers(program)


@paused_collector()
def compile_kernel(kernel: Kernel, target: AmdTarget) -> CompiledKernel:
    program = lower(kernel, target)
    source = print_assembly(program)
    return CompiledKernel(
        signature=kernel.signature,
        source=source,
        binary=assemble(source, program.target),
        registers=program.lane_registers,
    )
