"""How long tuning takes from an empty cache, and how near it comes to an exhaustive search. Needs a GPU.

    python benchmarks/tuning.py [--budget SECONDS] [--exhaustive-budget SECONDS]

Targets: 33 language-model shapes in under 3 minutes, and five of them within 2% of the best of every
candidate. The two winners are compared in a fresh, interleaved timing.
"""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from gemmsmith.problem import dense_problem
from gemmsmith.problem.dtypes import BF16
from gemmsmith.problem.records import to_record
from gemmsmith.runtime import open_device
from gemmsmith.runtime.prepared import prepare_solution
from gemmsmith.tuning.search.candidates import every_candidate
from gemmsmith.tuning.search.problem_search import Request, Result
from gemmsmith.tuning.search.run import search, tune, workers_for
from gemmsmith.tuning.search.summary import overall, result_row
from gemmsmith.tuning.workers.timing import Workbench, interleaved_medians

LLAMA = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
DEEPSEEK = [(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)]
SHAPES = [
    *((m, n, k) for m in (1, 16, 128, 4096) for n, k in LLAMA),
    *((m, n, k) for m in (64, 4096) for n, k in DEEPSEEK),
    (1, 128256, 4096),
    (1024, 50257, 768),
    (197, 2304, 768),
    (37, 4608, 3584),
    (8192, 8192, 8192),
]
SAMPLE = [(16, 6144, 4096), (128, 4096, 14336), (64, 7168, 2048), (197, 2304, 768), (4096, 4096, 4096)]
TARGET_SECONDS, TARGET_RATIO = 180, 1.02


def describe(result: Result) -> None:
    row = result_row(result)
    gain = f"{row.over_default:.3f}x the default, " if row.over_default else ""
    print(f"{row.sizes:22} {row.microseconds} us, {gain}{row.trials} trials {row.note}")
    if result.entry:
        print("   ", " ".join(f"{name}={value}" for name, value in to_record(result.entry.solution).items()))
    for trial in [trial for trial in result.trials if trial.status in ("wrong", "crashed")][:2]:
        print(f"    {trial.status}: {trial.solution.name}: {trial.detail:.160}")


def tune_table(folder: Path, budget: float) -> tuple[dict[tuple[int, int, int], Result], bool]:
    start = time.monotonic()
    results = tune(
        [dense_problem(*shape, BF16) for shape in SHAPES], folder / "tuned.json", device="cuda", budget=budget
    )
    seconds, tuned = time.monotonic() - start, sum(result.entry is not None for result in results)
    for result in results:
        describe(result)
    statuses = Counter(trial.status for result in results for trial in result.trials)
    mean, _ = overall(map(result_row, results), "over_default") or (1, 1)
    print(f"{tuned} of {len(SHAPES)} in {seconds:.0f} s, {mean:.3f}x over the default, {dict(statuses)}", flush=True)
    return dict(zip(SHAPES, results, strict=True)), tuned == len(SHAPES) and seconds < TARGET_SECONDS


def compare_with_exhaustive(tuned: dict[tuple[int, int, int], Result], budget: float | None) -> bool:
    device, holds = open_device(device="cuda"), True
    problems = [tuned[shape].problem for shape in SAMPLE]
    requests = [Request(p, given=tuple(every_candidate(p, device.target, device.chip))) for p in problems]
    start = time.monotonic()
    _, results = search(requests, workers_for(None, "cuda"), budget=budget)
    print(f"the exhaustive search took {time.monotonic() - start:.0f} s", flush=True)
    for shape, request, exhaustive in zip(SAMPLE, requests, results, strict=True):
        ours, best = tuned[shape].entry, exhaustive.entry
        if not ours or not best:
            print(f"{shape}: no winner: {tuned[shape].failure or exhaustive.failure}")
            holds = False
            continue
        prepared = [prepare_solution(request.problem, device, entry.solution) for entry in (ours, best)]
        with Workbench(request.problem, device) as bench:
            times = interleaved_medians(dict(enumerate(map(bench.timer, prepared))), rounds=31)
        tried, total = len(exhaustive.trials), len(request.given or ())
        print(f"{shape}: {times[0] / times[1]:.3f} of {best.solution.name}, the best of {tried} of {total} candidates")
        describe(exhaustive)
        holds &= times[0] <= TARGET_RATIO * times[1] and tried == total
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=80)
    parser.add_argument("--exhaustive-budget", type=float, help="By default it runs to the end.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GEMMSMITH_CACHE"] = f"{folder}/cache"
        print(open_device(device="cuda").chip.name)
        tuned, is_in_time = tune_table(Path(folder), options.budget)
        is_near = compare_with_exhaustive(tuned, options.exhaustive_budget)
    print(f"in time: {is_in_time}; within 2% of a complete exhaustive search: {is_near}")
    return 0 if is_in_time and is_near else 1


if __name__ == "__main__":
    sys.exit(main())
