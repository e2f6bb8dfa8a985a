"""The search for one problem, as its GPU slot's thread runs it.

1. Heats. Each candidate is timed beside the anchor, which is the first one that worked. The first heat is
   the cost model's shortlist, and each later one resembles the leaders so far.
2. The final. The best are timed together, with successive halving.
3. The check. If the winner's result is wrong, the final is run again without it.

Every step asks the trial store first, so a rerun retraces its steps without repeating any work.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from gemmsmith.errors import Error, ToolError, Unsupported
from gemmsmith.problem import Problem
from gemmsmith.selection import Entry
from gemmsmith.solution import Solution
from gemmsmith.tuning.search import candidates
from gemmsmith.tuning.search.store import Trial, TrialStore
from gemmsmith.tuning.workers import worker as tasks
from gemmsmith.tuning.workers.child import Crash, Moved, Stopped
from gemmsmith.tuning.workers.cores import PATIENCE_SECONDS, Pending
from gemmsmith.tuning.workers.pool import GpuSlot, Pool
from gemmsmith.tuning.workers.worker import Kernels, Verdict

T = TypeVar("T")

MODELLED_SHORTLIST, MODELLED_VARIATIONS = 16, 8
LEAST_HEATS, MOST_HEATS = 3, 6
LEAST_TRIALS = 8
LEADERS = 3
FINALISTS = 16
WITHIN_REACH = 1.10  # Of the last leader's ratio. A throttling card moves a single sample by about that much.
FIRST_HEAT_SHARE = 0.6  # Of the time for heats.
PROGRESS = 0.99  # A heat that gains less is the last.
SLOWEST_FLOPS = 2e11  # For large problems, the time allowed grows at this rate.


@dataclass(frozen=True)
class Request:
    problem: Problem
    calls: int = 1
    given: tuple[Solution, ...] | None = None  # Try these and no others.
    incumbent: Solution | None = None  # What the library has now. It always reaches the final.
    checks_each: bool = False
    with_vendor: bool = False


@dataclass(frozen=True)
class Result:
    problem: Problem
    calls: int = 1
    entry: Entry | None = None
    trials: list[Trial] = field(default_factory=list)
    resumed: int = 0  # Trials that an earlier run had finished.
    failure: str = ""  # Why there is no entry.


class ProblemSearch:
    def __init__(self, request: Request, pool: Pool, slot: GpuSlot, store: TrialStore, heats_end: float) -> None:
        self.request, self.problem, self.pool, self.slot, self.store = request, request.problem, pool, slot, store
        self.heats_end, self.hardware = heats_end, pool.hardware
        self.trials: dict[Solution, Trial] = {}
        self.anchor: Solution | None = None
        self.key, self.resumed, self.is_loaded = "", 0, False

    def run(self, ranking: Pending[list[Solution]] | None) -> Result:
        """`ranking` brings every candidate, unless the request gives them."""
        try:
            entry = self._winner(ranking.result() if ranking else self.request.given or ())
            failure = ""
        except (Stopped, ToolError):
            raise
        except Error as error:
            entry, failure = None, str(error)
        return Result(self.problem, self.request.calls, entry, list(self.trials.values()), self.resumed, failure)

    def _winner(self, pool: Sequence[Solution]) -> Entry:
        hardware, given = self.hardware, self.request.given
        if not pool:
            raise Unsupported("it has no candidates")
        self.key = self.store.search_key(hardware, self.problem, pool[0])
        if not given and (leaders := self.store.earlier_leaders(hardware, self.problem, LEADERS)):
            self._heat([pool[0], *leaders], self.heats_end)
        if given:
            self._heat(given, self.heats_end)
        elif hardware.is_emulated:
            self._modelled_heats(pool)
        else:
            self._heats(pool)
        if self.request.incumbent:
            self._heat([self.request.incumbent], math.inf)
        verdict = self._checked_verdict()
        return Entry(
            target=hardware.target.name,
            device="" if hardware.is_emulated else hardware.chip.name,
            problem=self.problem,
            solution=verdict.solution,
            basis="modelled" if hardware.is_emulated else "measured",
            microseconds=verdict.microseconds,
            default_microseconds=verdict.anchor_microseconds if self.anchor == pool[0] and not given else None,
            vendor_microseconds=verdict.vendor_microseconds,
        )

    def _heats(self, pool: Sequence[Solution]) -> None:
        heat, best, now = candidates.shortlist(pool), 1.0, time.monotonic()
        for number in range(1, MOST_HEATS + 1):
            count = len(self.trials)
            self._heat(heat, now + FIRST_HEAT_SHARE * (self.heats_end - now) if number == 1 else self.heats_end)
            if not (standing := self._standing()):
                return
            if len(self.trials) == count or (number >= LEAST_HEATS and standing[0].ratio > PROGRESS * best):
                return
            best, leaders = standing[0].ratio, [trial.solution for trial in standing[:LEADERS]]
            heat = candidates.follow_ups(self.problem, self.hardware.target, pool, leaders, self.trials)

    def _modelled_heats(self, pool: Sequence[Solution]) -> None:
        self._heat(candidates.shortlist(pool, MODELLED_SHORTLIST), self.heats_end)
        for leader in self._standing()[:1]:
            others = candidates.loop_variations(self.problem, self.hardware.target, leader.solution)
            self._heat(others[:MODELLED_VARIATIONS], self.heats_end)

    def _standing(self) -> list[Trial]:
        return sorted((trial for trial in self.trials.values() if trial.status == "ok"), key=lambda trial: trial.ratio)

    def _heat(self, solutions: Sequence[Solution], end: float) -> None:
        """No trial starts after `end`, once there is an anchor. Compilers work a few candidates ahead of the GPU."""
        solutions = [solution for solution in dict.fromkeys(solutions) if solution not in self.trials]
        stored = {solution: self.store.trial(self.key, solution) for solution in solutions}
        waiting = [solution for solution in reversed(solutions) if not stored[solution]]
        compiling: dict[Solution, Pending[Kernels]] = {}
        for solution in solutions:
            if trial := stored[solution]:
                self.resumed += 1
                self.trials[solution] = trial
            elif self.anchor and time.monotonic() > end and not self._is_just_begun():
                continue
            else:
                while waiting and len(compiling) < self.pool.jobs:
                    ahead = waiting.pop()
                    compiling[ahead] = self.pool.submit(
                        self.slot.worker.compile, self.problem.type, ahead, self.hardware.target
                    )
                self._try(solution, compiling.pop(solution))
            if self.anchor is None and self.trials[solution].microseconds:
                self.anchor = solution
            if self.request.checks_each and self.trials[solution].status == "ok":
                self._passes(solution)

    def _is_just_begun(self) -> bool:
        """Putting the inputs on a GPU costs as much as several trials, so it is never done for fewer."""
        return not self.hardware.is_emulated and len(self.trials) < LEAST_TRIALS

    def _try(self, solution: Solution, compiling: Pending[Kernels]) -> None:
        try:
            self._load()  # While the compilers work.
            kernels = compiling.result()
            own, anchor = self._in_slot(tasks.time_beside, solution, kernels, self.anchor or solution)
            self._record(Trial(solution, "ok", own, anchor))
        except Crash as crash:
            self._record(Trial(solution, "crashed", detail=str(crash)))
        except Unsupported as refusal:  # Not stored: it costs little, and may be a matter of settings.
            self.trials[solution] = Trial(solution, "rejected", detail=str(refusal))
        except ToolError as error:
            if " failed: " not in str(error):  # The tool is missing, rather than unhappy with this kernel.
                raise
            self.trials[solution] = Trial(solution, "rejected", detail=str(error))

    def _record(self, trial: Trial) -> None:
        self.trials[trial.solution] = trial
        self.store.add_trial(self.key, trial)

    def _passes(self, solution: Solution) -> bool:
        trial = self.trials[solution]
        if not trial.is_checked:
            try:
                wrong = self._in_slot(tasks.check_solution, solution)
                self._record(
                    replace(trial, status="wrong" if wrong else "ok", is_checked=True, detail="; ".join(wrong))
                )
                self.is_loaded &= not wrong  # It may have written over the inputs as well.
            except (Crash, Unsupported) as error:
                status: Any = "crashed" if isinstance(error, Crash) else "rejected"
                self._record(replace(trial, status=status, detail=str(error)))
        return self.trials[solution].status == "ok"

    def _checked_verdict(self) -> Verdict:
        count = FINALISTS
        while standing := self._standing():
            reach = WITHIN_REACH * standing[:LEADERS][-1].ratio
            near = [trial.solution for trial in standing[:count] if trial.ratio <= reach]
            working = {trial.solution for trial in standing}
            seeded = [solution for solution in (self.anchor, self.request.incumbent) if solution in working]
            try:
                verdict = self._final(list(dict.fromkeys(filter(None, [*seeded, *near]))))
            except Crash:
                if not count:
                    raise
                count //= 2  # One of them fails only now and then, and there is no telling which.
                continue
            if self._passes(verdict.solution):
                return verdict
        first = next(iter(self.trials.values()))
        raise Unsupported(f"none of {len(self.trials)} candidates passed; the first was {first.status}: {first.detail}")

    def _final(self, finalists: Sequence[Solution]) -> Verdict:
        if not finalists:
            raise Crash("the worker process died in every final")
        key = self.key + " with vendor" * self.request.with_vendor
        if not (verdict := self.store.verdict(key, finalists)):
            anchor = self.anchor if self.anchor and self.trials[self.anchor].status != "crashed" else finalists[0]
            verdict = self._in_slot(tasks.run_final, finalists, anchor, self.request.with_vendor, patience=10)
            self.store.add_verdict(key, finalists, verdict)
        return verdict

    def _load(self) -> None:
        while not self.is_loaded:
            try:
                self.slot.call(tasks.make_inputs, self.problem, timeout=PATIENCE_SECONDS, uses_gpu=False)
                self.slot.call(tasks.load_inputs, timeout=PATIENCE_SECONDS)
                self.is_loaded = True
            except Moved:
                continue
            except (Crash, Unsupported) as error:  # No candidate is to blame.
                raise Error(f"its inputs could not be set up: {error}") from error

    def _in_slot(self, function: Callable[..., T], *args: Any, patience: int = 1) -> T:
        seconds = patience * (self.slot.worker.hang_seconds + self.problem.flops / SLOWEST_FLOPS)
        while True:
            self._load()
            try:
                return self.slot.call(
                    function, *args, timeout=PATIENCE_SECONDS if self.hardware.is_emulated else seconds
                )
            except Moved:
                self.is_loaded = False
            except Crash:
                self.is_loaded = False
                raise
