"""`gemmsmith emulate`: run AMDGPU assembly, or a code object, as it stands on disk."""

import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from gemmsmith.api.dispatch.devices import check_emulated_work
from gemmsmith.cli.options import parse_settings
from gemmsmith.cli.output import JsonFlag, finish
from gemmsmith.cli.summary import problem_line
from gemmsmith.emulator import Dump, Fault, Inspector
from gemmsmith.errors import InvalidInput, unknown
from gemmsmith.formats.hipblaslt.custom_kernel import CONFIG, read_custom_kernel
from gemmsmith.problem import Problem
from gemmsmith.runtime.bundle import Bundle, read_bundle
from gemmsmith.runtime.emulated import EmulatedDevice, KernelFault
from gemmsmith.runtime.foreign import check_assembles, read_foreign
from gemmsmith.runtime.host import mistakes, sample_call
from gemmsmith.targets import AmdTarget, Target
from gemmsmith.tuning.hipblaslt.trial import NULLABLE, problem_for, ragged_sizes, try_kernel

_HINTS = {"no end": "; if it does end, raise --max-instructions"}
_AS_HIPBLASLT = "For a TensileLite kernel:"


@dataclass(frozen=True)
class _Watch:
    """How a run is made and watched, whoever wrote the kernel."""

    seed: int
    inspector: Inspector | None
    max_instructions: int
    device: str | None


@dataclass(frozen=True)
class _Outcome:
    problem: Problem
    target: Target
    faults: list[tuple[Path, Fault]]
    is_right: bool | None = None  # For a run that goes on past its findings: whether it ended with the right result.
    lines_are_addresses: bool = False


def emulate(
    source: Annotated[
        Path, Argument(metavar="FILE", help="From `gemmsmith generate`, or TensileLite's assembly or code object.")
    ],
    seed: Annotated[int, Option(min=0, max=2**31 - 1, help="Of the inputs and the order of work-groups.")] = 0,
    dump: Annotated[list[int] | None, Option(metavar="LINE", help="Print registers and LDS before this line.")] = None,
    dump_group: Annotated[int, Option(min=0, help="The work-group to dump.")] = 0,
    banks: Annotated[bool, Option("--banks", help="List each LDS instruction's bank conflicts.")] = False,
    max_instructions: Annotated[int, Option(min=1, help="For each wave; this ends an endless loop.")] = 500_000,
    device: Annotated[str | None, Option(help="`emulator` lifts the limit on the size of the product.")] = None,
    as_json: JsonFlag = False,
    m: Annotated[int | None, Option("-m", min=1, help=f"{_AS_HIPBLASLT} the rows of D.")] = None,
    n: Annotated[int | None, Option("-n", min=1, help=f"{_AS_HIPBLASLT} the columns of D.")] = None,
    k: Annotated[int | None, Option("-k", min=0, help=f"{_AS_HIPBLASLT} the length of each sum.")] = None,
    batch: Annotated[int | None, Option(min=1, help=f"{_AS_HIPBLASLT} matrices, or members of a group.")] = None,
    activation: Annotated[str | None, Option(help=f"{_AS_HIPBLASLT} relu by default.")] = None,
    null: Annotated[bool, Option("--null", help=f"{_AS_HIPBLASLT} pass no bias and no scales.")] = False,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help=f"{_AS_HIPBLASLT} such as GlobalSplitU=4.")
    ] = None,
    logic: Annotated[Path | None, Option(help=f"{_AS_HIPBLASLT} the logic file that names it.")] = None,
    kernel: Annotated[str | None, Option(help="Which kernel of a code object.")] = None,
) -> None:
    """Run a kernel as the NAME.json beside it describes, or else as hipBLASLt would launch it. Check the result, and
    report faults by line.

    \b
    Example: gemmsmith emulate kernels/NAME.s --banks
    """
    if device not in (None, "emulator"):
        raise unknown("device", device, ["emulator"])
    inspector = Inspector(dump or (), dump_group)
    watch = _Watch(seed, inspector if dump or banks else None, max_instructions, device)
    call: dict[str, Any] = {
        "-m": m,
        "-n": n,
        "-k": k,
        "--batch": batch,
        "--activation": activation,
        "--null": null or None,
        "--set": settings or None,
        "--logic": logic,
        "--kernel": kernel,
    }
    outcome = _as_hipblaslt(source, call, watch) or _as_described(source, call, watch)
    faults, target = outcome.faults, outcome.target.id
    for _, fault in faults:
        if fault.kind == "nothing to dump":
            raise InvalidInput(f"{fault}; correct --dump or --dump-group")
    records = [_fault_record(path, fault) for path, fault in faults]
    record: dict[str, Any] = {"passed": not faults, "faults": records, "target": target}
    if outcome.is_right is not None:
        record["right"] = outcome.is_right
    lines = []
    if dump:
        record["dumps"] = [_dump_record(each) for each in inspector.dumps]
        lines += [*map(str, inspector.dumps)] or [f"work-group {dump_group} never reached a line to dump"]
    if banks:
        record["banks"] = [{"line": line, **asdict(use)} for line, use in sorted(inspector.banks.items())]
        lines += [
            "line {line}: {cycles} LDS cycles, {conflicts} from conflicts".format(**use) for use in record["banks"]
        ]
    lines += [f"{path}: {fault}{_HINTS.get(fault.kind, '')}" for path, fault in faults]
    if outcome.lines_are_addresses:
        lines = [re.sub(r"\bline (\d+)", lambda match: f"address {int(match[1]):#x}", line) for line in lines]
    verdict = "passed" if not faults else "FAILED, though the result is right" if outcome.is_right else "FAILED"
    lines.append(f"{verdict}: {problem_line(outcome.problem)}, emulated {target}")
    finish(as_json, record, "\n".join(lines), passed=not faults)


def _as_hipblaslt(source: Path, call: dict[str, Any], watch: _Watch) -> _Outcome | None:
    """Returns None for a kernel that has a launch description, or no `custom.config`."""
    if source.with_suffix(".json").exists() or not (foreign := read_foreign(source, CONFIG, call["--kernel"])):
        return None
    asked = parse_settings(call["--set"])
    kernel = read_custom_kernel(source, foreign.name, foreign.metadata, foreign.target, asked, call["--logic"])
    sizes = ragged_sizes(kernel) | {axis: size for axis in "mnk" if (size := call[f"-{axis}"]) is not None}
    null = NULLABLE if call["--null"] else ()
    problem = problem_for(kernel, sizes, batch=call["--batch"] or 1, activation=call["--activation"], null=null)
    check_emulated_work([problem], EmulatedDevice(foreign.target), watch.device)
    try:
        faults, is_right = try_kernel(
            kernel,
            foreign.program(),
            problem,
            seed=watch.seed,
            inspector=watch.inspector,
            max_instructions=watch.max_instructions,
        )
    except Fault as fault:
        faults, is_right = [fault], False
    placed = [(source, fault) for fault in faults]
    return _Outcome(problem, foreign.target, placed, is_right, foreign.lines_are_addresses)


def _as_described(source: Path, call: dict[str, Any], watch: _Watch) -> _Outcome:
    bundle = read_bundle(source)
    if given := [flag for flag, value in call.items() if value is not None]:
        raise InvalidInput(f"{given[0]} is for TensileLite's kernels; this one runs the problem in its NAME.json")
    if not isinstance(bundle.target, AmdTarget):
        raise InvalidInput(f"the emulator reads AMD assembly, not PTX; use `gemmsmith run --target {bundle.target.id}`")
    inspectors = {bundle.kernels[bundle.named_role].key: watch.inspector} if watch.inspector else {}
    emulator = EmulatedDevice(
        bundle.target, seed=watch.seed, inspectors=inspectors, max_instructions=watch.max_instructions
    )
    check_emulated_work([bundle.problem], emulator, watch.device)
    faults = _faults(bundle, emulator, watch.seed) or _refusals(bundle, bundle.target)
    return _Outcome(bundle.problem, bundle.target, faults)


def _faults(bundle: Bundle, emulator: EmulatedDevice, seed: int) -> list[tuple[Path, Fault]]:
    call = replace(sample_call(bundle.problem, seed), scalars=bundle.scalars)
    expected = call.expected()
    try:
        call.run_on(emulator, emulator.bind(bundle.kernels, bundle.launches))
    except KernelFault as error:
        return [(bundle.files[error.role], error.fault)]
    return [(bundle.files[bundle.named_role], Fault("wrong result", mistake)) for mistake in mistakes(expected)]


def _refusals(bundle: Bundle, target: AmdTarget) -> list[tuple[Path, Fault]]:
    """The emulator runs any opcode and operand that it knows; the assembler knows which of them the chip has."""
    for role, kernel in bundle.kernels.items():
        try:
            check_assembles(kernel.compile().source, target)
        except Fault as fault:
            return [(bundle.files[role], fault)]
    return []


def _fault_record(path: Path, fault: Fault) -> dict[str, Any]:
    place = {"line": fault.line or None, "group": fault.group, "wave": fault.wave, "lane": fault.lane}
    return {"file": str(path), "kind": fault.kind, "message": fault.detail, **place}


def _dump_record(dump: Dump) -> dict[str, Any]:
    registers = {name: values.tolist() for name, values in dump.registers.items()}
    return {**vars(dump), "registers": registers, "lds": dump.lds.tobytes().hex()}
