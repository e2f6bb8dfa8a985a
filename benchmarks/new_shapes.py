"""Dense bf16 shapes that no fit or choice has seen, untuned, by the method of `gemmsmith bench`.

    python benchmarks/new_shapes.py SEED [--count 40] [--csv rows.csv]

Targets: a geometric mean of 1.03, and 0.94 at worst. A seed whose results have led to a change is used up.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from cost_problems import random_problems

import gemmsmith
from gemmsmith.tuning.bench import report
from gemmsmith.tuning.bench.run import measure, public_call
from gemmsmith.tuning.bench.suites import row_for


def new_rows(seed, count):
    return [replace(row_for(problem), suite="new shapes") for problem in random_problems(seed, count)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seed", type=int)
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--csv", type=Path)
    options, results = parser.parse_args(), []
    for row in new_rows(options.seed, options.count):
        results.append(measure(row, {"untuned": public_call(row, gemmsmith.matmul, gemmsmith.grouped_matmul)}))
        print(report.row_line(results[-1]), flush=True)
    print(report.table(results))
    if options.csv:
        report.write_csv(options.csv, results)
    return int(not all(result.correct for result in results))


if __name__ == "__main__":
    raise SystemExit(main())
