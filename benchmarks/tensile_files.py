"""How much of a folder of Tensile's files builds, and how fast.

    python benchmarks/tensile_files.py coverage FOLDER     # Candidates accepted, and why the rest are not.
    python benchmarks/tensile_files.py check FOLDER        # Build and check a sample of each problem type.
    python benchmarks/tensile_files.py throughput          # Start-up, then 1,000 kernels.
    python benchmarks/tensile_files.py import              # Logic files of 4 and 40 MB.

CPU seconds count every process. Each run has an empty kernel cache.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import islice
from pathlib import Path

import yaml

from gemmsmith.tuning.build.plan import Job, plan_file
from gemmsmith.tuning.build.report import Reasons

# Rejections that no generator could avoid. Any other one counts against us.
UNAVOIDABLE = {
    "registers or LDS": r"needs (\d+ accumulator|more than the \d+ \w+) registers|needs \d+ bytes of shared memory",
    "no such instruction": r"has no \w+ instruction",
    "Tensile rejects it too": r"must divide a worker's",  # A vector of more rows than a thread has.
}
HALF = {"DataType": 4, "ComputeDataType": 0, "HighPrecisionAccumulate": True, "TransposeA": True, "Batched": True}


def files_in(folder):
    return sorted([*folder.glob("configs/*.yaml"), *folder.glob("logic/*.yaml")]) or sorted(folder.rglob("*.yaml"))


def tree_bytes(pid):
    """The resident memory of a process and its descendants."""
    with suppress(OSError):
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
        return own + sum(map(tree_bytes, children.split()))
    return 0


def gemmsmith(scratch, *arguments):
    """The command's JSON, with its wall time, CPU time and peak memory."""
    program = [sys.executable, "-c", "from gemmsmith.cli import main; main()", *map(str, arguments), "--json"]
    before, start, peak, done = os.times(), time.perf_counter(), [0], threading.Event()
    process = subprocess.Popen(
        program, stdout=subprocess.PIPE, env={**os.environ, "GEMMSMITH_CACHE": f"{scratch}/cache"}
    )

    def watch():
        while not done.wait(0.1):
            peak.append(tree_bytes(process.pid))

    threading.Thread(target=watch, daemon=True).start()
    output = process.communicate()[0]
    done.set()
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return json.loads(output), f"{time.perf_counter() - start:.2f} s, {cpu:.2f} CPU s, {max(peak) / 1e6:.0f} MB"


def verdict_on(reason):
    return next((name for name, pattern in UNAVOIDABLE.items() if re.search(pattern, reason)), "other")


def summary(counts):
    return ", ".join(f"{count:.0f} {verdict}" for verdict, count in counts.items())


def share(counts, good):
    return counts[good] / max(1, counts[good] + counts["other"] + counts["failed"])


def coverage(options, scratch):
    """By geometry alone. `check` counts what is given up only when it is compiled."""
    totals, reasons, shares = Counter(), defaultdict(Reasons), []
    for path in files_in(options.folder):
        own = Counter()
        for section in plan_file(path, None).sections:
            outcomes = list(islice(section.outcomes, options.sample))
            for outcome in outcomes:
                verdict = "accepted" if isinstance(outcome, Job) else verdict_on(str(outcome))
                own[verdict] += section.count / len(outcomes)
                if verdict != "accepted":
                    reasons[verdict].add(str(outcome))
        totals.update(own)
        shares.append(share(own, "accepted"))
        print(f"{path.name:72}", summary(own))
    print(f"All: {summary(totals)}")
    print(f"Accepted {share(totals, 'accepted'):.1%} of the possible candidates; the worst file has {min(shares):.1%}.")
    for verdict, group in reasons.items():
        print(f"In the sample, {verdict}:", *(f"{n:6} {text}" for text, n in group.counts().items()), sep="\n")


def check(options, scratch):
    totals, empty = Counter(), 0
    for path in files_in(options.folder):
        limit = () if path.parent.name == "logic" else ("--limit", options.limit)
        report, cost = gemmsmith(scratch, "build", path, "-o", scratch / "out", "--check", "-j", options.jobs, *limit)
        own = Counter({key: report[key] for key in ("built", "checked", "failed")})
        for reason, count in report["rejected"].items():
            own[verdict_on(reason)] += count
        totals.update(own)
        empty += len(report["empty"])
        print(f"{path.name:72} {' '.join(report['targets']):8} {summary(own)}; {cost}", flush=True)
        others = [reason for reason in report["rejected"] if verdict_on(reason) == "other"]
        for line in {*report["failures"].values(), *report["why_empty"].values(), *others}:
            print("   ", line)
    print(f"All: {summary(totals)}; {empty} problem types have no kernel.")
    print(f"Built {share(totals, 'built'):.1%} of the possible candidates that were drawn.")


def throughput(options, scratch):
    tiles = [[16, 16, 16, 1, 1, m, n, 2, 2] for m in (1, 2, 3, 4) for n in (1, 2, 3, 4)]
    flags = ("SourceSwap", "1LDSBuffer", "PrefetchLocalRead", "TransposeLDS")
    fork = [{"MatrixInstruction": tiles}, {"DepthU": [32, 64]}, {"PrefetchGlobalRead": [1, 2]}]
    fork += [{name: [0, 1]} for name in flags]
    path = scratch / "config.yaml"
    rejected = [{"MatrixInstruction": tiles[:1]}, {"DepthU": [3]}]
    path.write_text(yaml.safe_dump({"BenchmarkProblems": [[HALF, {"ForkParameters": rejected}]]}))
    report, cost = gemmsmith(scratch, "build", path, "-o", scratch)
    assert not report["built"]
    print("Start-up, to the end of a config that needs no kernel:", cost)
    path.write_text(yaml.safe_dump({"BenchmarkProblems": [[HALF, {"ForkParameters": fork}]]}))
    print("To the end of one kernel:", gemmsmith(scratch, "build", path, "-o", scratch / "one", "--limit", 1)[1])
    arguments = ("build", path, "-o", scratch / "out", "--limit", options.kernels, "-j", options.jobs)
    for label in ("First build", "Again"):
        report, cost = gemmsmith(scratch, *arguments)
        print(f"{label}: {report['built']} kernels, {report['unchanged']} unchanged, {report['failed']} failed; {cost}")


def logic_text(size):
    """Half solutions of 200 lines each, as Tensile writes them, and half the table."""
    chance = random.Random(0)
    derived = "".join(f"    _Derived{number}: {number % 7}\n" for number in range(195))
    solutions = [
        f"  - SolutionIndex: {index}\n    MIBlock: [16, 16, 16, 1, 1, 1]\n    MIWaveGroup: [2, 2]\n    DepthU: 32\n"
        f"    MIWaveTile: [{index % 4 + 1}, {index // 4 % 4 + 1}]\n    WorkGroupMapping: {index // 16 + 1}\n{derived}"
        for index in range(size // 2 // (len(derived) + 150))
    ]
    rows = []
    for _ in range(size // 2 // 73):
        m, n, k = (chance.randrange(64, 8192, 16) for _ in "mnk")
        rows.append(
            f"  - - {[m, n, 1, k, m, m, k, k]}\n    - [{chance.randrange(len(solutions))}, {chance.random():.5f}]\n"
        )
    head = f"- {{MinimumRequiredVersion: 4.33.0}}\n- aquavanjaram\n- gfx942\n- fallback\n- {json.dumps(HALF)}\n"
    return "".join([head, "-\n", *solutions, "- [2, 3, 0, 1]\n-\n", *rows, "- null\n" * 3, "- GridBased\n"])


def importing(options, scratch):
    for megabytes in (4, 40):
        size = (scratch / "logic.yaml").write_text(logic_text(megabytes * 10**6))
        report, cost = gemmsmith(scratch, "convert", scratch / "logic.yaml", "-o", scratch / f"{megabytes}.json")
        print(f"{size / 1e6:.1f} MB, {report['imported']} sizes: {cost}")


def main():
    parts = {"coverage": coverage, "check": check, "throughput": throughput, "import": importing}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=Path, nargs="?", default=Path())
    parser.add_argument("--sample", type=int, default=300, help="candidates of each problem type, for coverage")
    parser.add_argument("--limit", type=int, default=2, help="kernels of each problem type, for check")
    parser.add_argument("--kernels", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts[options.part](options, Path(scratch))


if __name__ == "__main__":
    main()
