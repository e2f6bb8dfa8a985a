"""A cycle model of a kernel's main loop. It is a model: no figure in it has been checked against an AMD GPU.

One work-group is followed through a few passes, its waves in step. Instructions issue in order; matrix,
LDS and memory operations queue for their pipes, and a wait lasts until enough of them have come back.
More work-groups fill each other's stalls, until one pipe is full, and so do the two sets of waves in ping-pong.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import groupby

from gemmsmith.backends.amdgpu import lower
from gemmsmith.backends.amdgpu.machine import COUNTED_AS, FILE_NAMES, MARKERS, VECTOR_ALU, Inst, Program, Unit
from gemmsmith.backends.amdgpu.registers.occupancy import group_limits, waves_per_group
from gemmsmith.backends.amdgpu.timing import LDS_LATENCY, MEMORY_BYTES_PER_CYCLE, issue_cycles
from gemmsmith.ir import Kernel
from gemmsmith.targets import AmdTarget
from gemmsmith.targets.amd import SIMDS_PER_UNIT

PASSES = 4  # The last is timed; by then the queues have settled.
BARRIER_CYCLES = 16
BUSY_MEMORY_LATENCY = 1200  # While every compute unit is loading. It is the cost model's nominal figure.
_CATEGORIES = {
    **dict.fromkeys(VECTOR_ALU, "vector"),
    **dict.fromkeys((Unit.SALU, Unit.SCALAR_LOAD), "scalar"),
    **dict.fromkeys((Unit.LOAD, Unit.COPY), "global loads"),
    Unit.TENSOR: "tensor loads",
    **dict.fromkeys((Unit.STORE, Unit.INVALIDATE), "global stores"),
    Unit.WAIT: "waits",
    Unit.BARRIER: "barriers",
    Unit.NOP: "nops",
    Unit.BRANCH: "branches",
}


@dataclass(frozen=True, kw_only=True)
class KernelModel:
    registers: dict[str, int]  # Of each file.
    limits: dict[str, int]  # The work-groups on a compute unit that each resource allows.
    counts: dict[str, int]  # Instructions of each kind in one pass of the main loop.
    longest_run: int  # Of instructions in it without a multiply.
    longest_run_across_passes: int
    busy: dict[str, float]  # Cycles for which one work-group's pass occupies each pipe.
    cycles_alone: float  # Of a pass, when the work-group has the compute unit to itself.
    cycles_outside: float  # To issue every instruction outside the main loop once.

    @property
    def resident_groups(self) -> int:
        return max(1, min(self.limits.values()))

    def cycles_per_pass(self, groups: int | None = None) -> float:
        """Return the cycles in which this many work-groups on a unit, by default all that fit, each do one pass."""
        return max(self.cycles_alone, (groups or self.resident_groups) * max(self.busy.values()))

    @property
    def matrix_use(self) -> float:
        """The fraction of the time for which the pipe that multiplies is at work."""
        return self.resident_groups * self.busy["multiplies"] / max(self.cycles_per_pass(), 1)

    @property
    def bound(self) -> str:
        busiest = max(self.busy, key=self.busy.__getitem__)
        return busiest if self.resident_groups * self.busy[busiest] >= 0.95 * self.cycles_per_pass() else "latency"


def model_kernel(
    kernel: Kernel, target: AmdTarget, *, read_conflicts: float = 1.0, write_conflicts: float = 1.0
) -> KernelModel:
    """Conflicts are the passes through the LDS banks for each one that a conflict-free access would take."""
    program = lower(kernel, target)
    loop, conflicts = main_loop(program), {True: read_conflicts, False: write_conflicts}
    runs = [0 if multiplies else len([*run]) for multiplies, run in groupby(loop, lambda inst: bool(inst.multiply))]
    demands = [_demands(inst, program, conflicts) for inst in loop]
    issued = sum(issue_cycles(inst, target) for inst in program.code) - sum(issue_cycles(i, target) for i in loop)
    share = 0.5 if _plays_ping_pong(loop) else 1  # Of the waves, that are in step.
    in_step = [{pipe: share * cycles for pipe, cycles in demand.items()} for demand in demands]
    return KernelModel(
        registers={name: program.used[file] for file, name in FILE_NAMES.items()},
        limits=group_limits(program),
        counts=dict(Counter(map(_category, loop)).most_common()),
        longest_run=max(runs, default=0),
        longest_run_across_passes=max(*runs, runs[0] + runs[-1]) if len(runs) > 1 else len(loop),
        busy={
            pipe: sum(demand.get(pipe, 0) for demand in demands) for pipe in ("multiplies", "issue", "LDS", "memory")
        },
        cycles_alone=_timed(loop, in_step, program),
        cycles_outside=issued * max(1, waves_per_group(kernel) / SIMDS_PER_UNIT),
    )


def main_loop(program: Program) -> list[Inst]:
    """Return the instructions of the hot loop that multiplies most."""
    labels = program.label_positions()
    loops = (program.code[labels[loop.head] : labels[loop.end]] for loop in program.loops if loop.hot)
    code = max(loops, key=lambda code: sum(bool(inst.multiply) for inst in code), default=[])
    return [inst for inst in code if inst.unit not in MARKERS]


def _plays_ping_pong(loop: list[Inst]) -> bool:
    """Return whether the loop changes priority, with a barrier for each change."""
    return 0 < sum(inst.op == "s_setprio" for inst in loop) <= sum(inst.unit is Unit.BARRIER for inst in loop)


def _category(inst: Inst) -> str:
    if inst.unit is Unit.LDS:
        return "LDS reads" if inst.defs else "LDS writes"
    if inst.op == "s_set_vgpr_msb":
        return "bank switches"
    return "multiplies" if inst.multiply else _CATEGORIES[inst.unit]


def _demands(inst: Inst, program: Program, conflicts: dict[bool, float]) -> dict[str, float]:
    """Return the cycles of each pipe that all waves of the work-group take for one instruction."""
    target, waves = program.target, waves_per_group(program.kernel)
    per_simd = waves / SIMDS_PER_UNIT
    issue = issue_cycles(inst, target)
    moved = waves * target.lanes * max(inst.size, 4)
    if inst.multiply and inst.unit is Unit.MATRIX:
        return {"multiplies": per_simd * inst.multiply.cycles, "issue": per_simd * issue}
    if inst.unit in VECTOR_ALU:
        return {"issue": per_simd * issue, "multiplies": per_simd * issue * bool(inst.multiply)}
    if inst.unit is Unit.LDS:
        return {"LDS": moved / target.shared_bytes_per_cycle * conflicts[bool(inst.defs)]}
    if inst.unit in (Unit.COPY, Unit.TENSOR):
        moved = waves * inst.size if inst.unit is Unit.TENSOR else moved
        return {"memory": moved / MEMORY_BYTES_PER_CYCLE, "LDS": moved / target.shared_bytes_per_cycle}
    return {"memory": moved / MEMORY_BYTES_PER_CYCLE} if inst.unit in (Unit.LOAD, Unit.STORE) else {}


def _timed(loop: list[Inst], demands: list[dict[str, float]], program: Program) -> float:
    target = program.target
    crowding = max(1, SIMDS_PER_UNIT / waves_per_group(program.kernel))  # Few waves cannot use all SIMDs.
    free: dict[str, float] = defaultdict(float)  # When each pipe can take more.
    returns: dict[str, list[float]] = defaultdict(list)  # When each counter's operations come back, oldest first.
    now = began = 0.0
    for _ in range(PASSES):
        began = now
        for inst, demand in zip(loop, demands, strict=True):
            for name, count in (inst.counts or {}).items():
                now = max([now, *returns[name][-count - 1 :][: len(returns[name]) > count]])
            if inst.unit is Unit.MATRIX:
                now = max(now, free["multiplies"])
                free["multiplies"] = now + demand["multiplies"] * crowding
            elif inst.unit in COUNTED_AS:
                pipe, latency = ("LDS", LDS_LATENCY) if inst.unit is Unit.LDS else ("memory", BUSY_MEMORY_LATENCY)
                start = max(now, free[pipe])
                free[pipe] = start + demand[pipe]
                returns[target.dialect.counters[COUNTED_AS[inst.unit]].name].append(max(start + latency, free[pipe]))
            now += max(issue_cycles(inst, target), demand.get("issue", 0))
            now += BARRIER_CYCLES / len(target.dialect.barrier) * (inst.unit is Unit.BARRIER)
    return now - began
