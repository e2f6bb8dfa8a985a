"""`gemmsmith run`: one product from selection to a checked result."""

import functools
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from gemmsmith.api.dispatch.devices import check_emulated_work
from gemmsmith.cli.options import ProblemFlags, takes_problem
from gemmsmith.cli.output import JsonFlag, finish
from gemmsmith.cli.summary import summary
from gemmsmith.errors import ToolError
from gemmsmith.kernels import MAIN
from gemmsmith.problem.records import to_record
from gemmsmith.runtime import Prepared, prepare
from gemmsmith.runtime.bundle import write_bundle
from gemmsmith.runtime.cache import assembler_identity, source_folder
from gemmsmith.runtime.emulated import KernelFault
from gemmsmith.runtime.host import mistakes, sample_call
from gemmsmith.tuning.workers.periodic import periodic_call
from gemmsmith.tuning.workers.timing import time_prepared

# Past these the float64 reference takes the host minutes, so the inputs repeat with a period and it takes a moment.
REFERENCE_FLOPS, REFERENCE_ELEMENTS = 2**34, 2**21


@takes_problem
def run(
    flags: ProblemFlags,
    seed: Annotated[int, Option(min=0, max=2**31 - 1, help="Of the random inputs.")] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Select, generate and run a kernel, and check it against float64. On a GPU, also time it.

    \b
    Example: gemmsmith run -m 200 -n 136 -k 328 --dtype bf16 --bias --activation gelu
    Example: gemmsmith run --dtype mxfp8 --dtype-b mxfp4 --target gfx950
    Example: gemmsmith run --dtype e4m3_1x128 --dtype-b e4m3_128x128 --target sm_90a
    Example: gemmsmith run --dtype f16 --sparse a
    """
    problem = flags.problem()
    device = flags.open_device()
    fixed = flags.fixed()
    scalars = flags.scalars()
    check_emulated_work([problem], device, flags.device)
    prepared = prepare(problem, device, fixed=fixed)
    source = _kept_source(prepared, scalars)
    is_checked = not prepared.solution.disable  # Such a kernel is wrong by design, and exists to be timed.
    faults = _faults(prepared, seed, scalars) if is_checked else []
    record: dict[str, Any] = {
        "passed": not faults if is_checked else None,
        "faults": faults,
        "target": device.target.name,
        "device": device.name,
        "problem": to_record(problem),
        "solution": asdict(prepared.solution),
        "subsumed": flags.subsumed(),
        "workspace_bytes": prepared.workspace_bytes,
        "source": source,
    }
    lines = {
        "source": source or "not written, as there is no assembler",
        "check": "FAILED: " + "; ".join(faults) if faults else "passed, against float64",
    }
    if not is_checked:
        lines["check"] = f"not checked: the kernel leaves out {', '.join(prepared.solution.disable)}"
    if problem.flops and not faults and not device.is_emulated:
        microseconds = time_prepared(prepared)
        record |= {"gpu": device.chip.name, "microseconds": microseconds, "tflops": problem.flops / microseconds / 1e6}
        lines["time"] = f"{microseconds:.1f} us, {record['tflops']:.1f} TFLOP/s on {device.chip.name}"
    finish(as_json, record, summary(prepared, flags.subsumed(), lines), passed=not faults)


def _kept_source(prepared: Prepared, scalars: dict[str, complex]) -> str | None:
    try:
        assembler_identity(prepared.device.target)
    except ToolError:  # The IR interpreter needs no assembler.
        return None
    return str(write_bundle(source_folder(prepared.kernels[MAIN].key), prepared, scalars)[0])


def _faults(prepared: Prepared, seed: int, scalars: dict[str, complex]) -> list[str]:
    problem = prepared.problem
    if problem.flops > REFERENCE_FLOPS or problem.m * problem.n * problem.batch > REFERENCE_ELEMENTS:
        call, verdict = periodic_call(problem, seed, **scalars)
    else:
        call = sample_call(problem, seed, integers=False, **scalars)
        verdict = functools.partial(mistakes, call.expected())
    try:
        call.run(prepared)
    except KernelFault as fault:
        return [str(fault)]
    return verdict()
