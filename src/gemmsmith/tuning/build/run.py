"""Building the kernels of Tensile configs, logic files and tuned libraries, on every core.

Jobs are drawn from each problem type only as workers come free, so a search of millions takes no more memory
than one of ten, and `limit` stops drawing once it has its kernels.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from filelock import FileLock

from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.formats.tensile.config import unused_notes
from gemmsmith.selection import Library, is_library, read_library
from gemmsmith.targets import Target, target_named
from gemmsmith.tuning.build.manifest import Manifest, read_manifest
from gemmsmith.tuning.build.plan import Job, Section, WholeSection, entry_jobs, library_sections, plan_file
from gemmsmith.tuning.build.report import Reasons, Report, Verdict
from gemmsmith.tuning.build.sizes import MAX_EMULATED_SIZES
from gemmsmith.tuning.workers.child import Crash
from gemmsmith.tuning.workers.cores import Cores, Pending

MAX_REJECTED_IN_A_ROW = 20_000  # Duplicates included. With a limit, a problem type is then given up.
MAX_UNLIMITED = 1_000_000  # Candidates of one problem type that are built without a limit.
_QUEUED_PER_CORE = 4

Progress = Callable[[int, int], None]  # Candidates that are settled, and those that there are.


@dataclass(frozen=True, kw_only=True)
class Options:
    target: str | None = None
    device: str | None = None
    limit: int | None = None
    solution: int | None = None
    check: bool = False
    jobs: int | None = None
    header: str | None = None  # The name of a C launcher for the tuned libraries.
    run_time_epilogue: bool = False


@dataclass(frozen=True)
class _Made:
    files: dict[str, str] | None  # None if nothing had to be written.
    verdict: Verdict | None


def _make(job: Job, name: str, folder: Path | None, options: Options) -> _Made:
    """Build in a worker. Only workers load the generator, which takes as long as the rest of start-up."""
    from gemmsmith.tuning.build.worker import checked, written

    files = written(job, name, folder) if folder else None
    return _Made(files, checked(job, name, options.device) if options.check else None)


def _stamp(target: Target) -> str:
    from gemmsmith.tuning.build.worker import stamp

    return stamp(target)


@dataclass(eq=False)
class _Stream:
    section: Section
    writes: bool = True
    wanted: int = 0  # Kernels that may still be started.
    made: int = 0
    rejected_in_a_row: int = 0
    seen: set[str] = field(default_factory=set)
    reasons: Reasons = field(default_factory=Reasons)


def build_files(paths: Sequence[Path], folder: Path, options: Options, progress: Progress = lambda *_: None) -> Report:
    """Every file is read before anything is written, so bad input leaves the folder as it was."""
    if options.device and not options.check:
        raise InvalidInput("--device says where --check runs; add --check, or drop --device")
    report, streams, libraries = Report(), list[_Stream](), dict[Path, Library]()
    unused: list[str] = []
    target = target_named(options.target) if options.target else None
    if options.device and options.device != "emulator":
        from gemmsmith.runtime import open_device

        target = open_device(options.target, options.device).target
    for path in dict.fromkeys(paths):
        if is_library(path):
            if options.solution is not None:
                raise InvalidInput(f"--solution picks from a logic file, and {path} is a tuned library; use --limit")
            if options.run_time_epilogue:
                raise InvalidInput(f"--run-time-epilogue is for Tensile's files, and {path} is a tuned library")
            libraries[path] = read_library(path).for_target(target.name) if target else read_library(path)
            continue
        if options.header is not None:
            raise InvalidInput(
                f"--header needs a tuned library, which {path} is not; "
                "`gemmsmith tune` makes one from a config, and `gemmsmith convert` from logic files"
            )
        plan = plan_file(path, target, options.solution, run_time=options.run_time_epilogue)
        streams += [
            _Stream(section, wanted=min(options.limit or section.count, section.count) or 1)
            for section in plan.sections
        ]
        report.subsumed.update(plan.subsumed)
        report.notes |= dict.fromkeys(plan.notes)
        unused += plan.unused
    report.notes |= dict.fromkeys(unused_notes(unused))
    if huge := [stream.section for stream in streams if stream.wanted > MAX_UNLIMITED]:
        raise InvalidInput(
            f"{huge[0].label} has {huge[0].count:,} candidates, over the limit of {MAX_UNLIMITED:,} for one build; "
            "sample them with --limit"
        )
    if options.header is not None:
        from gemmsmith.tuning.build.launcher import check_launcher, write_launcher

        check_launcher(options.header, libraries.values())
    read_manifest(folder)  # Refuses another program's file before any work is done.
    folder.mkdir(parents=True, exist_ok=True)
    for path, library in libraries.items():
        streams += _build_library(path, library, folder, options, report)
    with FileLock(folder / ".lock"), closing(Cores(options.jobs)) as cores:
        manifest = Manifest(folder, cache(lambda target: cores.submit(_stamp, target).result()))
        try:
            _Run(streams, folder, options, manifest, report).finish(cores, progress)
        finally:
            manifest.save()
    if options.header is not None and report.built and not report.failures:
        write_launcher(options.header, libraries.values(), folder, report)
    return report


def _build_library(path: Path, library: Library, folder: Path, options: Options, report: Report) -> list[_Stream]:
    """Build into the form that GEMMSMITH_LIBRARY loads. What is returned is left to check."""
    from gemmsmith.tuning.build.ahead import build_library

    sections = dict(library_sections(library, path.name, options.limit))
    if not sections:
        report.empty[path.name] = f"it has no entries{f' for {options.target}' * bool(options.target)}"
        return []
    outcome = build_library(Library(entry for entries in sections.values() for entry in entries), folder, options.jobs)
    streams = []
    for label, entries in sections.items():
        refused = {entry.solution: outcome.rejected[entry] for entry in entries if entry in outcome.rejected}
        for reason in refused.values():
            report.rejected.add(reason)
        if jobs := entry_jobs(label, (entry for entry in entries if entry.solution not in refused)):
            streams.append(_Stream(Section(label, len(jobs), iter(jobs)), writes=False, wanted=len(jobs)))
        else:
            report.empty[label] = next(iter(refused.values()))
    return streams


class _Run:
    def __init__(self, streams: list[_Stream], folder: Path, options: Options, manifest: Manifest, report: Report):
        self.streams, self.folder, self.options, self.manifest, self.report = streams, folder, options, manifest, report
        self.pending = deque[tuple[_Stream, Job, str, Pending[_Made]]]()
        self.settled = 0

    def finish(self, cores: Cores, progress: Progress) -> None:
        total = sum(min(stream.wanted, stream.section.count) for stream in self.streams)
        waiting = deque(self.streams)
        while waiting or self.pending:
            if waiting and len(self.pending) < _QUEUED_PER_CORE * cores.jobs:
                if not self._draw(waiting[0], cores):
                    waiting.popleft()
            elif (short := self._collect()) and short not in waiting:
                waiting.appendleft(short)
            progress(self.settled, total)
        for stream in self.streams:
            if not stream.made:
                self.report.empty[stream.section.label] = next(iter(stream.reasons.counts()), "it has no solutions")

    def _draw(self, stream: _Stream, cores: Cores) -> bool:
        """Say whether there was a candidate to draw."""
        if self.options.limit and stream.rejected_in_a_row >= MAX_REJECTED_IN_A_ROW:
            self.report.note(f"{stream.section.label} was given up after {MAX_REJECTED_IN_A_ROW:,} fruitless tries")
            return False
        job = next(stream.section.outcomes, None) if stream.wanted else None
        if job is None:
            return False
        if isinstance(job, Unsupported):
            self._reject(stream, str(job), stream.section.count if isinstance(job, WholeSection) else 1)
            return True
        name = job.name
        if name in stream.seen:
            self.report.duplicates += 1
            stream.rejected_in_a_row += 1
            self.settled += not self.options.limit
        elif stream.writes and (refusal := self.manifest.refusal(name, job)):
            self._reject(stream, refusal)
        else:
            stream.wanted -= 1
            self._start(stream, job, name, cores)
        stream.seen.add(name)
        return True

    def _start(self, stream: _Stream, job: Job, name: str, cores: Cores) -> None:
        is_there = not stream.writes or self.manifest.holds(name, job)
        if stream.writes and is_there and name not in self.report.built:
            self.report.unchanged.add(name)
        if is_there and not self.options.check:
            self._accept(stream, job, name, _Made(None, None))
        else:
            work = cores.submit(_make, job, name, None if is_there else self.folder, self.options)
            self.pending.append((stream, job, name, work))

    def _collect(self) -> _Stream | None:
        """Return a stream that now wants another candidate."""
        stream, job, name, work = self.pending.popleft()
        try:
            self._accept(stream, job, name, work.result())
        except Unsupported as refusal:
            if "workspace" not in str(refusal):  # That depends on a setting.
                self.manifest.record(name, job, rejected=str(refusal))
            self._reject(stream, str(refusal))
            stream.wanted += 1
            return stream
        except Crash as crash:
            cause = str(crash).partition("\n")[0]
            self.report.failures[name] = f"{job.origin}: {cause}"
            stream.reasons.add(cause)
            self.settled += 1
        return None

    def _reject(self, stream: _Stream, reason: str, count: int = 1) -> None:
        for reasons in (stream.reasons, self.report.rejected):
            reasons.add(reason, count)
        stream.rejected_in_a_row += 1
        self.settled += 0 if self.options.limit else count

    def _accept(self, stream: _Stream, job: Job, name: str, made: _Made) -> None:
        report, verdict = self.report, made.verdict
        stream.made, stream.rejected_in_a_row, self.settled = stream.made + 1, 0, self.settled + 1
        report.built.add(name)
        report.targets.add(job.target.id)
        if made.files:
            self.manifest.record(name, job, files=made.files)
        if verdict is None:
            return
        if verdict.runs:
            report.checked.add(name)
        if verdict.mistakes:
            report.failures[name] = f"{job.origin}: {'; '.join(verdict.mistakes)}"
        if verdict.skipped:
            report.note(f"{'some sizes were' if verdict.runs else name + ' was'} not checked: {verdict.skipped}")
        if verdict.is_reduced:
            report.note(
                "checked in the emulator at reduced sizes that keep each remainder by the tile, "
                f"up to {MAX_EMULATED_SIZES} for each kernel"
            )
