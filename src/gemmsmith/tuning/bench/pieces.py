"""Times f32 and c64 from 16-bit pieces beside the vendor's native product, and compares their errors."""

import math
from typing import Any

import torch

from gemmsmith.problem.piece_schemes import SCHEMES
from gemmsmith.tuning.bench.graphs import timer_for
from gemmsmith.tuning.bench.layer_rows import LayerRow
from gemmsmith.tuning.bench.layers import SETS, Library, keeping, vendor_timers
from gemmsmith.tuning.bench.run import Measurement
from gemmsmith.tuning.workers.timing import ROUNDS, interleaved_medians

_TYPES = {"f32": (torch.float32, torch.float64), "c64": (torch.complex64, torch.complex128)}


def measure_pieces(row: LayerRow, library: Library) -> Measurement:
    """A row is correct if its error is no larger than the peer's, or than what its pieces drop."""
    torch.manual_seed(0)
    dtype, wide = _TYPES[row.dtype]
    stream = torch.cuda.Stream()
    results = dict[str, Any]()
    shapes = {"x": (row.m, row.k), "w": (row.n, row.k)}
    sets = [
        {name: torch.randn(shape, device="cuda", dtype=dtype) for name, shape in shapes.items()} for _ in range(SETS)
    ]
    timers = vendor_timers(keeping(lambda t: t["x"] @ t["w"].T, results, "peer"), sets, stream)
    side = keeping(lambda t: library.matmul(t["x"], t["w"].T, precision=row.work), results, "untuned")
    timers["untuned"] = timer_for(side, sets, stream)
    medians = interleaved_medians(timers, ROUNDS)
    results["untuned"].fill_(math.nan)
    timers["untuned"]()
    wanted = sets[-1]["x"].to(wide) @ sets[-1]["w"].to(wide).T
    theirs, ours = (float((results[name] - wanted).norm() / wanted.norm()) for name in ("peer", "untuned"))
    allowed = max(theirs, SCHEMES[row.work].relative_error) if row.work == "bf16x3" else theirs
    times = {"untuned": medians.pop("untuned")}
    return Measurement(row, min(medians.values()), times, ours <= allowed, errors=(theirs, ours))
