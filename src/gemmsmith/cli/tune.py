"""`gemmsmith tune`: from workload files to a tuned library."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from typer import Argument, Option

from gemmsmith.cli.output import JsonFlag, TargetFlag, finish
from gemmsmith.errors import InvalidInput
from gemmsmith.formats.workloads import Workload, read_workload
from gemmsmith.formats.workloads.values import check_defaults
from gemmsmith.problem.dtypes import E4M3FNUZ
from gemmsmith.problem.records import to_record
from gemmsmith.runtime import open_device
from gemmsmith.selection import Entry, is_library, read_library, update_library
from gemmsmith.selection.library.file import replace_file
from gemmsmith.targets import Target, target_named
from gemmsmith.tuning.build.search import is_config, read_searches
from gemmsmith.tuning.search.problem_search import Request, Result
from gemmsmith.tuning.search.report import report_page, require_plots
from gemmsmith.tuning.search.run import OUT_OF_TIME, check_limits, search, trials_path, workers_for
from gemmsmith.tuning.search.summary import Row, csv_text, overall, problem_row, result_row

_FOR_TABLES = "For tables that have no such column"


@dataclass
class _Inputs:
    workload: Workload
    requests: list[Request]
    merged: list[Entry] = field(default_factory=list)

    def names(self, request: Request | Result) -> list[str]:
        demand = self.workload.demands.get(request.problem)
        return demand.names if demand else []


def tune(
    files: Annotated[list[Path], Argument(metavar="WORKLOAD...", help="Logs, tables, libraries or configs.")],
    output: Annotated[Path | None, Option("-o", "--output", help="The library to make or add to.")] = None,
    budget: Annotated[float | None, Option(metavar="SECONDS", help="Stop by then, with the best found.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the problems, and write nothing.")] = False,
    target: TargetFlag = None,
    device: Annotated[str | None, Option(help="cuda:N, hip:N or emulator; several GPUs as cuda:0,cuda:1.")] = None,
    jobs: Annotated[int | None, Option(min=1, max=1024, help="Compilers at a time. By default, one a core.")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    report: Annotated[Path | None, Option(help="Write an HTML page, and time the vendor library for it.")] = None,
    table: Annotated[Path | None, Option("--csv", help="Write the results as CSV.")] = None,
    dtype: Annotated[str | None, Option(help=f"{_FOR_TABLES}; bf16 by default.")] = None,
    out_dtype: Annotated[str | None, Option(help=f"{_FOR_TABLES}.")] = None,
    layout: Annotated[str | None, Option(help=f"{_FOR_TABLES}; rcr by default.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Search for each problem's fastest kernel, check it, and store it in a library.

    An interrupted run resumes when the command is given again.

    Example: gemmsmith tune shapes.csv -o tuned.json --budget 120 --report tuned.html
    """
    workers = workers_for(target, device)
    check_limits(workers, budget, jobs, scheduler)
    _check_outputs(files, output, [path for path in (report, table) if path], dry_run)
    if report:
        require_plots()
    defaults = {key: text for key, text in (("dtype", dtype), ("out_dtype", out_dtype), ("layout", layout)) if text}
    check_defaults(defaults)
    configs = [path for path in files if is_config(path)]
    if configs and (defaults or len(configs) < len(files)):
        raise InvalidInput("a Tensile config is a whole search; tune it without other workloads, types or layouts")
    if searches := configs and read_searches(configs, target, workers[0].device):
        target, files = searches.target.id, []
        workers = workers_for(target, device)
    chosen = None if scheduler else open_device(target, workers[0].device).target
    inputs = _read(files, defaults, target_named(target) if target else chosen, with_vendor=bool(report))
    record, lines = searches.account() if searches else _account(inputs)
    if searches:
        inputs.requests = [replace(request, with_vendor=bool(report)) for request in searches.requests]
    if dry_run or output is None:
        rows = [problem_row(each.problem, each.calls, inputs.names(each)) for each in inputs.requests]
        return finish(as_json, {"problems": list(map(vars, rows)), **record}, "\n".join([*_listing(rows), *lines]))
    if not inputs.requests and (report or table):
        raise InvalidInput("merging libraries times nothing; drop --report and --csv, or add a workload")
    update_library(output, inputs.merged)  # Also finds out, before any time is spent, that it can be written.
    if not inputs.requests:
        return finish(as_json, {"problems": [], **record, "library": str(output)}, "\n".join(lines))

    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), disable=not sys.stderr.isatty()) as progress:
        bar = progress.add_task("Tuning", total=len(inputs.requests))
        limits: dict[str, Any] = {"budget": budget, "jobs": jobs, "scheduler": scheduler}
        hardware, results = search(
            inputs.requests, workers, library=output, observer=lambda result: progress.advance(bar), **limits
        )
    rows = [result_row(result, inputs.names(result)) for result in results]
    if report:
        skipped = {reason: each.lines for reason, each in inputs.workload.passed_over.items()}
        replace_file(report, report_page(hardware, results, rows, skipped))
    if table:
        replace_file(table, csv_text(rows))
    if searches:
        written = searches.write_results(results, output, hardware.chip.compute_units, hardware.is_emulated)
        record["results"] = list(map(str, written))
        lines += [f"Wrote {path}" for path in written]
    record |= {"library": str(output), "target": hardware.target.name, "device": hardware.chip.name}
    _conclude(results, rows, record, lines, as_json)


def _check_outputs(files: Sequence[Path], library: Path | None, extras: Sequence[Path], dry_run: bool) -> None:
    """Before any time is spent."""
    if dry_run and extras:
        raise InvalidInput("--dry-run times nothing and writes nothing; drop --report and --csv")
    if library is None:
        if not dry_run:
            raise InvalidInput("name the library to write with -o, or ask for --dry-run")
        return
    if library.exists():
        read_library(library)
    taken = {path.resolve() for path in (*files, library, trials_path(library))}
    for path in extras:
        if path.resolve() in taken or is_library(path):
            raise InvalidInput(f"{path} is an input, a library or another output; choose another name")
        if path.is_dir() or not path.parent.is_dir():
            raise InvalidInput(f"cannot write {path}; name a file in a folder that exists")
        taken.add(path.resolve())


def _read(files: Sequence[Path], defaults: dict[str, str], target: Target | None, *, with_vendor: bool) -> _Inputs:
    libraries = [path for path in files if is_library(path)]
    has_fnuz = target is not None and any(each.a_type is E4M3FNUZ for each in target.instructions)
    workload = read_workload([path for path in files if path not in libraries], defaults, old_fp8_is_fnuz=has_fnuz)
    requests = [Request(problem, calls, with_vendor=with_vendor) for problem, calls in workload.calls.items()]
    return _Inputs(workload, requests, [entry for path in libraries for entry in read_library(path)])


def _account(inputs: _Inputs) -> tuple[dict[str, Any], list[str]]:
    """Return an account of what was read, and what was not."""
    workload, lines = inputs.workload, []
    if workload.lines_used:
        lines.append(f"{workload.lines_used} lines gave {len(workload.demands)} problems.")
    if workload.passed_over:
        lines.append(f"Passed over {sum(each.lines for each in workload.passed_over.values())} lines:")
        lines += [f"  {each.lines} x {reason} (first: {each.first})" for reason, each in workload.passed_over.items()]
    if workload.ignored_columns:
        lines.append(f"Ignored the columns: {', '.join(sorted(workload.ignored_columns))}")
    lines += sorted(workload.notes)
    if inputs.merged:
        lines.append(f"{len(inputs.merged)} entries come from other libraries.")
    record = {
        "passed_over": {reason: each.lines for reason, each in workload.passed_over.items()},
        "ignored_columns": sorted(workload.ignored_columns),
        "notes": sorted(workload.notes),
        "merged": len(inputs.merged),
    }
    return record, [_printable(line) for line in lines]


def _conclude(
    results: Sequence[Result], rows: Sequence[Row], record: dict[str, Any], lines: list[str], as_json: bool
) -> None:
    entries = [result.entry for result in results if result.entry]
    trials, resumed = sum(len(result.trials) for result in results), sum(result.resumed for result in results)
    lines.append(
        f"Tuned {len(entries)} of {len(results)} problems for {record['device']} into {record['library']}: "
        f"{trials} trials, {resumed} of them from earlier runs."
    )
    if gains := overall(rows, "over_default"):
        lines.append(f"Speed-up over the default, {entries[0].basis}: {gains[1]:.2f}x by calls, {gains[0]:.2f}x mean.")
    problems = [
        {**vars(row), "solution": result.entry and to_record(result.entry.solution)}
        for row, result in zip(rows, results, strict=True)
    ]
    record = {"problems": problems, "tuned": len(entries), "trials": trials, "resumed": resumed, **record}
    lost = [result for result in results if not result.entry and result.failure != OUT_OF_TIME]
    has_fault = any(trial.status in ("wrong", "crashed") for result in lost for trial in result.trials)
    finish(as_json, record, "\n".join([*_listing(rows), *lines]), passed=not has_fault and len(lost) < len(results))


def _listing(rows: Sequence[Row]) -> list[str]:
    """Return the table, with only the columns that hold something."""
    columns = {
        "M x N x K": [row.sizes for row in rows],
        "type": [row.type for row in rows],
        "calls": [str(row.calls) for row in rows],
        "winner": [row.winner for row in rows],
        "time": [f"{row.microseconds:.1f} us {row.basis}" if row.microseconds else "" for row in rows],
        "over default": [f"{row.over_default:.2f}x" if row.over_default else "" for row in rows],
        "name": [_printable(row.name) for row in rows],
        "note": [_printable(row.note) for row in rows],
    }
    filled = [[title, *cells] for title, cells in columns.items() if any(cells)]
    widths = [max(map(len, cells)) for cells in filled]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in zip(*filled, strict=True)]


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
