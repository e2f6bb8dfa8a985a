"""How registers and LDS limit the work-groups that share a compute unit."""

from gemmsmith.arithmetic import ceil_div, round_up
from gemmsmith.backends.amdgpu.machine import Program
from gemmsmith.backends.compiled import CompiledKernel
from gemmsmith.ir import Kernel, Signature
from gemmsmith.targets import AmdTarget
from gemmsmith.targets.amd import SIMDS_PER_UNIT


def _file_depth(target: AmdTarget) -> int:
    """Registers for each lane of a SIMD, which its waves divide among them."""
    files = 2 if target.accumulator_registers and not target.joint_register_file else 1
    return target.registers_per_unit // (SIMDS_PER_UNIT * target.lanes * files)


def waves_per_group(kernel: Kernel) -> int:
    return ceil_div(kernel.signature.threads, kernel.lanes)


def register_budget(kernel: Kernel, target: AmdTarget) -> int:
    """Return the most that a lane may have, if `kernel.occupancy` work-groups are to fit."""
    waves = ceil_div(waves_per_group(kernel) * kernel.occupancy, SIMDS_PER_UNIT)
    return _file_depth(target) // waves // target.register_granule * target.register_granule


def waves_per_simd(target: AmdTarget, registers: int) -> int:
    return min(target.waves_per_simd, _file_depth(target) // round_up(registers, target.register_granule))


def group_limits(program: Program) -> dict[str, int]:
    """Return the work-groups on a compute unit that each resource allows."""
    return _limits(program.kernel.signature, program.lane_registers, program.target)


def groups_per_unit(kernel: CompiledKernel, target: AmdTarget) -> int:
    """Return how many of the kernel's work-groups a compute unit holds.

    HIP's own query is not used, since on RDNA it counts for half of the work-group processor that it calls a unit.
    """
    limits = _limits(kernel.signature, kernel.registers, target.with_lanes(kernel.signature.wave_lanes))
    return max(1, min(limits.values()))


def _limits(signature: Signature, registers: int, target: AmdTarget) -> dict[str, int]:
    waves, shared = ceil_div(signature.threads, target.lanes), signature.shared_bytes
    return {
        "wave slots": target.waves_per_simd * SIMDS_PER_UNIT // waves,
        "registers": waves_per_simd(target, max(registers, 1)) * SIMDS_PER_UNIT // waves,
        **({"shared memory": target.shared_bytes_per_unit // shared} if shared else {}),
    }
