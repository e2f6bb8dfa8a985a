"""A run's results as one HTML page that needs no other file, and has no script."""

import importlib.util
import io
import math
from collections.abc import Mapping, Sequence
from html import escape

from gemmsmith.errors import ToolError
from gemmsmith.tuning.search.problem_search import Result
from gemmsmith.tuning.search.roofline import moved_bytes, peak_teraflops
from gemmsmith.tuning.search.summary import Row, overall
from gemmsmith.tuning.workers.worker import Hardware

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0 } h2 { margin-top: 2rem } p { margin: .4rem 0 }
svg { width: 100%; max-width: 56rem; height: auto }
.scroll { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-size: 14px }
th, td { padding: .3rem .6rem; border-bottom: 1px solid #dde2e8; text-align: left; vertical-align: top }
th { background: #f1f4f7 } td.text { overflow-wrap: anywhere; min-width: 7rem } td.whole { white-space: nowrap }
.number { text-align: right; font-variant-numeric: tabular-nums } .faster { color: #0a6b35 } .slower { color: #b3261e }
"""
_HEADINGS = ("Calls", "µs", "TFLOP/s", "Over default", "Over vendor", "Trials")
NOTICEABLE = 0.02


def require_plots() -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise ToolError("a report needs matplotlib; install gemmsmith's `report` extra")


def report_page(
    hardware: Hardware, results: Sequence[Result], rows: Sequence[Row], passed_over: Mapping[str, int]
) -> str:
    """There is a row for each result."""
    title = escape(f"Tuning for {hardware.chip.name} ({hardware.target.name})")
    basis = (
        "No GPU was used. Every time is <b>modelled</b>, and each winner was checked in the emulator at a reduced size."
        if hardware.is_emulated
        else "Times are <b>measured</b>, interleaved with the default's, and each winner passed the reference check."
    )
    lines = [f"{sum(bool(row.winner) for row in rows)} of {len(rows)} problems tuned. {basis}"]
    for column, peer in (("over_default", "the default"), ("over_vendor", "the vendor library")):
        if gains := overall(rows, column):
            lines.append(f"Speed-up over {peer}: <b>{gains[1]:.2f}x</b> by calls, {gains[0]:.2f}x geometric mean.")
        elif column == "over_vendor":
            lines.append("The vendor library was not timed: that needs a GPU and PyTorch.")
    skipped = "".join(f"<li>{count} x {escape(reason)}</li>" for reason, count in passed_over.items())
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title><style>{_STYLE}</style></head><body>
<h1>{title}</h1>
{"".join(f"<p>{line}</p>" for line in lines)}
<h2>Winners</h2>
{_table(rows)}
<h2>Roofline</h2>
<p>Each point is the row of that number. The roofs are the chip's nominal rates.</p>
{_roofline(hardware, results, rows)}
{f"<h2>Lines passed over</h2><ul>{skipped}</ul>" if skipped else ""}
</body></html>
"""


def _table(rows: Sequence[Row]) -> str:
    texts = [column for column in ("name", "note") if any(vars(row)[column] for row in rows)]
    head = "".join(f"<th>{title}</th>" for title in ("#", "M x N x K x batch", "Type", "Winner"))
    head += "".join(f'<th class="number">{title}</th>' for title in _HEADINGS)
    head += "".join(f"<th>{column.title()}</th>" for column in texts)
    body = []
    for number, row in enumerate(rows, 1):
        cells = [
            *(f'<td class="whole">{text}</td>' for text in (number, row.sizes)),
            *(f"<td>{escape(text)}</td>" for text in (row.type, row.winner)),
            _number(row.calls, ","),
            _number(row.microseconds, ",.1f"),
            _number(row.teraflops, ",.1f"),
            *map(_speed_up, (row.over_default, row.over_vendor)),
            _number(row.trials, ","),
            *(f'<td class="text">{escape(vars(row)[column])}</td>' for column in texts),
        ]
        body.append(f"<tr>{''.join(cells)}</tr>\n")
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>\n{"".join(body)}</tbody></table></div>'


def _number(value: float | None, form: str) -> str:
    return f'<td class="number">{"&ndash;" if value is None else format(value, form)}</td>'


def _speed_up(gain: float | None) -> str:
    if gain is None:
        return _number(None, "")
    tone = " faster" if gain > 1 + NOTICEABLE else " slower" if gain < 1 - NOTICEABLE else ""
    return f'<td class="number{tone}">{gain:.2f}x</td>'


def _roofline(hardware: Hardware, results: Sequence[Result], rows: Sequence[Row]) -> str:
    from matplotlib.figure import Figure

    points: dict[float, list[tuple[float, float, int]]] = {}  # By the roof above them.
    names: dict[float, set[str]] = {}
    for number, (result, row) in enumerate(zip(results, rows, strict=True), 1):
        if row.teraflops:
            problem = result.problem
            peak = peak_teraflops(result.problem.type, hardware.target, hardware.chip)
            points.setdefault(peak, []).append((problem.flops / moved_bytes(problem), row.teraflops, number))
            names.setdefault(peak, set()).add(problem.type.factor_types[0].name)
    if not points:
        return "<p>There is nothing to plot.</p>"
    figure = Figure(figsize=(9, 5), layout="constrained")
    bandwidth = hardware.chip.memory_gb_per_s / 1e3
    axes = figure.subplots()
    intensities = [x for group in points.values() for x, _, _ in group] + [peak / bandwidth for peak in points]
    low, high = min(intensities) / 2, max(intensities) * 2
    labelled = set[tuple[int, int]]()
    for peak, group in sorted(points.items(), reverse=True):
        label = f"{', '.join(sorted(names[peak]))}: {peak:,.0f} TFLOP/s"
        (line,) = axes.loglog([low, peak / bandwidth, high], [low * bandwidth, peak, peak], lw=1, label=label)
        axes.scatter([x for x, _, _ in group], [y for _, y, _ in group], s=22, color=line.get_color(), zorder=3)
        for x, y, number in group:
            if (spot := (round(2 * math.log(x)), round(4 * math.log(y)))) not in labelled:  # Or they would overlap.
                labelled.add(spot)
                axes.annotate(str(number), (x, y), (3, -10), textcoords="offset points", fontsize=8)
    axes.set(xlabel="FLOP per byte", ylabel="TFLOP/s" + ", modelled" * hardware.is_emulated)
    axes.legend(title=f"Memory: {bandwidth:.1f} TB/s", loc="lower right")
    axes.grid(alpha=0.25)
    image = io.StringIO()
    figure.savefig(image, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return image.getvalue()[image.getvalue().index("<svg") :]
