"""`gemmsmith explain`: why a solution was chosen, and what its kernel takes. Nothing is run."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from itertools import chain, islice
from typing import Any

from gemmsmith.arithmetic import round_up
from gemmsmith.backends import CompiledKernel
from gemmsmith.backends.amdgpu.model import KernelModel
from gemmsmith.cli.options import ProblemFlags, takes_problem
from gemmsmith.cli.output import JsonFlag, finish
from gemmsmith.cli.summary import summary
from gemmsmith.ir import Kernel, Op, walk
from gemmsmith.kernels import MAIN
from gemmsmith.runtime import Prepared, prepare
from gemmsmith.runtime.prepared import active_libraries
from gemmsmith.selection import estimate_microseconds
from gemmsmith.solution import CooperativeGeometry, Geometry, geometry
from gemmsmith.solution.schedule import schedule
from gemmsmith.targets import AmdTarget
from gemmsmith.tuning.workers.cycle_model import bank_conflicts, kernel_model

RIVALS = 3
PIPES_PER_UNIT = 4
NVIDIA_THREADS_PER_UNIT, NVIDIA_REGISTER_GRANULE, NVIDIA_RESERVED_SHARED_BYTES = 2048, 8, 1024
_REASONS = {
    "exact": "a tuned library has it for this very problem",
    "neighbour": "a tuned library has it for a similar problem",
    "model": "the cost model ranks it first among those that can be built",
}
_MULTIPLIES = ("multiply", "multiply_async")


@takes_problem
def explain(flags: ProblemFlags, as_json: JsonFlag = False) -> None:
    """Say why a solution is chosen, and show its registers, shared memory, occupancy and main loop.

    Example: gemmsmith explain -m 4096 -n 4096 -k 4096 --target gfx942 --set DepthU=64
    """
    fixed = flags.fixed()
    prepared = prepare(flags.problem(), flags.open_device(), fixed=fixed)
    g, main = prepared.geometry, prepared.kernels[MAIN]
    kernel = main.build()
    if isinstance(g.target, AmdTarget):
        usage = _amd_usage(kernel, kernel_model(g.asked_type, g.solution, g.target))
    else:
        usage = _nvidia_usage(kernel, main.compile(), g)
    resident = usage["occupancy"]["work_groups"] * prepared.device.chip.compute_units
    record = {
        "target": g.target.id,
        "solution": asdict(prepared.solution),
        "subsumed": flags.subsumed(),
        "why": _why(prepared, fixed),
        "kernels": list(prepared.kernels),
        "tiles": schedule(prepared.problem, g, resident).tiles,
        "threads": kernel.signature.threads,
        "instruction": g.instruction.mnemonic or "multiply-add",
        "shared_bytes": kernel.signature.shared_bytes,
        "workspace_bytes": prepared.workspace_bytes,
        "bank_conflicts": bank_conflicts(g),
        **usage,
    }
    finish(as_json, record, summary(prepared, flags.subsumed(), _lines(prepared, record), ran=False))


def _why(prepared: Prepared, fixed: Mapping[str, Any]) -> dict[str, Any]:
    problem, device = prepared.problem, prepared.device
    choices, passed_over = active_libraries().choices(problem, device, fixed), []
    while (chosen := next(choices)).solution != prepared.solution:
        passed_over.append(chosen.solution.name)
    rivals = islice((choice.solution for choice in choices if choice.solution != chosen.solution), RIVALS)
    times = [
        (each.name, estimate_microseconds(problem, geometry(problem.type, each, device.target), device.chip))
        for each in chain([chosen.solution], rivals)
    ]
    return {
        "reason": chosen.reason,
        "fixed": sorted(fixed),
        "could_not_be_built": passed_over,
        "ranking": [{"solution": name, "modelled_microseconds": round(time, 1)} for name, time in times],
    }


def _occupancy(limits: Mapping[str, int], kernel: Kernel) -> dict[str, Any]:
    groups = max(1, min(limits.values()))
    waves = groups * kernel.signature.threads // kernel.lanes
    return {"work_groups": groups, "waves": waves, "limited_by": min(limits, key=limits.__getitem__)}


def _amd_usage(kernel: Kernel, model: KernelModel) -> dict[str, Any]:
    return {
        "registers": {file: count for file, count in model.registers.items() if count},
        "occupancy": _occupancy(model.limits, kernel),
        "main_loop": {"counted_in": "instructions", "counts": model.counts, "longest_run": model.longest_run},
        "modelled": {
            "cycles_per_pass": round(model.cycles_per_pass()),
            "busy_cycles": {pipe: round(cycles * model.resident_groups) for pipe, cycles in model.busy.items()},
            "matrix_use": round(model.matrix_use, 3),
            "bound": model.bound,
        },
    }


def _nvidia_usage(kernel: Kernel, compiled: CompiledKernel, g: Geometry) -> dict[str, Any]:
    """ptxas chooses the machine instructions and their order, so only the matrix pipe is modelled."""
    target, threads = g.target, kernel.signature.threads
    limits = {
        "threads": NVIDIA_THREADS_PER_UNIT // threads,
        "registers": target.registers_per_unit // (threads * round_up(compiled.registers, NVIDIA_REGISTER_GRANULE)),
        "shared memory": target.shared_bytes_per_unit // (kernel.signature.shared_bytes + NVIDIA_RESERVED_SHARED_BYTES),
    }
    occupancy, instruction = _occupancy(limits, kernel), g.instruction
    loops = ([*walk(op.blocks[0])] for op in walk(kernel.body) if op.name == "loop" and op.attrs["hot"])
    loop = max(loops, key=lambda ops: sum(op.name in _MULTIPLIES for op in ops), default=[])
    each = instruction.m * instruction.n * instruction.k * max(1, target.lanes // instruction.d.threads)
    products = g.solution.tile_m * g.solution.tile_n * g.solution.tile_k * g.kernel_type.acc_type.parts**2
    pipes = 1 if instruction.reads_shared else PIPES_PER_UNIT
    cycles = round(occupancy["work_groups"] * products / each * instruction.cycles / pipes)
    return {
        "registers": {"vector": compiled.registers},
        "occupancy": occupancy,
        "main_loop": {"counted_in": "operations before ptxas", "counts": dict(Counter(map(_kind, loop)).most_common())},
        "modelled": {"busy_cycles": {"multiplies": cycles}},
    }


def _kind(op: Op) -> str:
    if op.name in _MULTIPLIES:
        return "multiplies"
    patterns = {
        "shared reads": "load_(shared|matrices)",
        "shared writes": "store_(shared|matrices)",
        "global loads": "load|copy_.*",
        "waits and barriers": "wait|commit|signal_.*|.*barrier",
    }
    return next((kind for kind, pattern in patterns.items() if re.fullmatch(pattern, op.name)), "other")


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def _lines(prepared: Prepared, record: Mapping[str, Any]) -> dict[str, str]:
    why, occupancy, loop, chip = record["why"], record["occupancy"], record["main_loop"], prepared.device.chip
    reasons = [_REASONS[why["reason"]] + (f", given {', '.join(why['fixed'])}" if why["fixed"] else "")]
    reasons += [f"{name} ranks higher, but could not be built" for name in why["could_not_be_built"]]
    reasons += [f"{row['modelled_microseconds']:9.1f} us, modelled: {row['solution']}" for row in why["ranking"]]
    ways = "; ".join(
        f"{name.upper() if len(name) == 1 else name} " + ", ".join(f"{n:g}-way {way}s" for way, n in each.items())
        for name, each in record["bank_conflicts"].items()
    )
    is_cooperative = isinstance(prepared.geometry, CooperativeGeometry)
    no_ways = "no lane reads an operand from shared memory" if is_cooperative else "not counted in this loop"
    run = f"\nat most {loop['longest_run']} in a row without a multiply" if "longest_run" in loop else ""
    return {
        "why": "\n".join(reasons),
        "launch": f"{', '.join(record['kernels'])}; {record['tiles']} tiles on the {chip.compute_units} compute units "
        f"of {chip.name}; {record['workspace_bytes']} bytes of workspace",
        "threads": f"{record['threads']}, with {record['instruction']}; registers: {_listed(record['registers'])}",
        "shared": f"{record['shared_bytes']} of {prepared.device.target.shared_bytes} bytes",
        "banks": f"{ways} (1 is free of conflicts)" if ways else no_ways,
        "resident": f"{occupancy['work_groups']} work-group(s), {occupancy['waves']} waves, on a compute unit; "
        f"limited by {occupancy['limited_by']}",
        "loop": f"{sum(loop['counts'].values())} {loop['counted_in']}: {_listed(loop['counts'])}{run}",
        "modelled": _model_line(record["modelled"]),
    }


def _model_line(model: Mapping[str, Any]) -> str:
    if "cycles_per_pass" not in model:
        return f"at least {model['busy_cycles']['multiplies']} cycles for a pass of the resident work-groups"
    return (
        f"{model['cycles_per_pass']} cycles for a pass of the resident work-groups, bound by {model['bound']}; "
        f"multiplying {model['matrix_use']:.0%} of the time\nbusy cycles: {_listed(model['busy_cycles'])}"
    )
