"""Benchmark results as a table, a CSV file and a plot. A speed-up is the peer's time over ours."""

import csv
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

from gemmsmith.tuning.bench.layer_rows import LayerRow
from gemmsmith.tuning.bench.run import Measurement
from gemmsmith.tuning.bench.suites import Row

Summary = dict[str, dict[str, dict[str, float]]]


def _sides(results: Sequence[Measurement]) -> list[str]:
    return list(dict.fromkeys(side for result in results for side in result.microseconds))


def row_line(result: Measurement) -> str:
    ours = "  ".join(f"{side} {time:.1f} us {result.speedup(side):.2f}x" for side, time in result.microseconds.items())
    if result.peak_bytes:
        ours += "  in {1:.0f} MiB, the peer {0:.0f}".format(*(size / 2**20 for size in result.peak_bytes))
    if result.errors:
        ours += "  error {1:.1e}, the peer's {0:.1e}".format(*result.errors)
    return f"{result.row.label:46} peer {result.peer_microseconds:.1f} us  {ours}{'' if result.correct else '  WRONG'}"


def _ceiling_shares(results: Sequence[Measurement], side: str) -> dict[Row | LayerRow, float]:
    """Return each row's floor over its time. The ceilings are the best rates that either side reached in this run."""
    work = {result.row: (result.row.flops, result.row.bytes) for result in results}
    fastest = {r.row: min(r.peer_microseconds, *r.microseconds.values()) for r in results}
    bandwidth = max(size / fastest[row] for row, (_, size) in work.items())
    shares = {}
    for result in (result for result in results if side in result.microseconds):
        rate = max(flops / fastest[row] for row, (flops, _) in work.items() if row.dtype == result.row.dtype)
        flops, size = work[result.row]
        shares[result.row] = max(flops and flops / rate, size / bandwidth) / result.microseconds[side]
    return shares


def summary(results: Sequence[Measurement]) -> Summary:
    """Summarise the results by suite and side."""
    found: Summary = {}
    shares = {side: _ceiling_shares(results, side) for side in _sides(results)}
    for suite in dict.fromkeys(result.row.suite for result in results):
        mine = [result for result in results if result.row.suite == suite]
        speedups = {side: [result.speedup(side) for result in mine] for side in _sides(mine)}
        found[suite] = {
            side: {
                "geometric_mean": geometric_mean(each),
                "worst": min(each),
                "share_of_ceiling": geometric_mean(shares[side][result.row] for result in mine),
            }
            for side, each in speedups.items()
        }
    return found


def table(results: Sequence[Measurement]) -> str:
    lines = [f"{'suite':20} {'side':10} {'geometric mean':>14} {'worst row':>10} {'of ceiling':>11}"]
    for suite, sides in summary(results).items():
        for side, s in sides.items():
            lines.append(
                f"{suite:20} {side:10} {s['geometric_mean']:14.3f} {s['worst']:10.3f} {s['share_of_ceiling']:11.0%}"
            )
    return "\n".join(lines)


def write_csv(path: Path, results: Sequence[Measurement]) -> None:
    sides = _sides(results)
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["suite", "row", "correct", "peer_us", *(f"{side.replace(' ', '_')}_us" for side in sides)])
        for result in results:
            times = [result.peer_microseconds, *(result.microseconds.get(side) for side in sides)]
            writer.writerow([result.row.suite, result.row.label, result.correct, *(t and round(t, 2) for t in times)])


def draw(path: Path, results: Sequence[Measurement], title: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 1.4 + 0.17 * len(results)), layout="constrained")
    axes, rows = figure.add_subplot(), range(len(results))
    for side, marker in (("tuned", "o"), ("untuned", "|")):
        if side in _sides(results):
            speedups = [result.speedup(side) if side in result.microseconds else math.nan for result in results]
            axes.plot(speedups, rows, marker, label=side, markersize=6)
    for index in rows:
        if index == 0 or results[index].row.suite != results[index - 1].row.suite:
            axes.axhline(index - 0.5, color="0.8", linewidth=0.8)
            axes.annotate(results[index].row.suite, (0.99, index + 0.3), xycoords=("axes fraction", "data"), ha="right")
    ticks = [0.5, 0.8, 1, 1.25, 1.5, 2, 3, 5, 8]
    axes.set_xscale("log")
    axes.axvline(1, color="black", linewidth=0.8)
    low, high = axes.get_xlim()
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(rows, [result.row.label for result in results], fontsize=7)
    axes.set(xlim=(low, high), ylim=(len(results) - 0.5, -0.5), xlabel="speed-up over the vendor library")
    axes.set_title(title, fontsize=9)
    axes.grid(axis="x", color="0.92")
    figure.legend(loc="outside lower right", ncols=2)
    figure.savefig(path)
