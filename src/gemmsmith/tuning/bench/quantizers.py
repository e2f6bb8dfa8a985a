"""Times `quantize`, and checks it against the host's bits.

The peer of the suite `quantize` is the bandwidth bound: the time to read the input once and write the results once.
That of `fp8_layer`, which quantises its activations and multiplies by fp8 weights, is the vendor's product in bf16.
"""

import math
from typing import Any

import torch

from gemmsmith.targets import Chip
from gemmsmith.tuning.bench.graphs import Tensors, timer_for
from gemmsmith.tuning.bench.layer_rows import LayerRow
from gemmsmith.tuning.bench.layers import ERRORS, Library, keeping, layer_tensors, vendor_timers
from gemmsmith.tuning.bench.run import Measurement
from gemmsmith.tuning.workers.timing import ROUNDS, interleaved_medians

SETS = 4
CHECKED_ROWS = 128
_ARRAYS = ("data", "scales", "zeros", "global_scale")


def _arrays(quantized: Any) -> list[Any]:
    return [array for name in _ARRAYS if (array := getattr(quantized, name)) is not None]


def measure_quantizer(row: LayerRow, library: Library, chip: Chip) -> Measurement:
    torch.manual_seed(0)
    sets = [{"x": torch.randn((row.m, row.k), device="cuda", dtype=torch.bfloat16)} for _ in range(SETS)]
    x, results = sets[-1]["x"], dict[str, Any]()
    x[0, 0] = 8  # So the rows that are checked hold the matrix's largest value, on which nvfp4 depends.
    side = keeping(lambda t: library.quantize(t["x"], row.work), results, "untuned")
    medians = interleaved_medians({"untuned": timer_for(side, sets, torch.cuda.Stream())}, ROUNDS)
    found, wanted = _arrays(results["untuned"]), _arrays(library.quantize(x[:CHECKED_ROWS].cpu(), row.work))
    correct = all(
        torch.equal(ours[: len(theirs)].cpu().float(), theirs.float())
        for ours, theirs in zip(found, wanted, strict=True)
    )
    moved = sum(array.numel() * array.element_size() for array in (x, *found))
    bound = moved / (chip.memory_gb_per_s * 1e3)
    return Measurement(row, bound, {"untuned": medians["untuned"]}, correct)


def measure_fp8_layer(row: LayerRow, library: Library) -> Measurement:
    def layer(t: Tensors) -> Any:
        return library.matmul(library.quantize(t["x"], row.work), t["rounded"].T)

    torch.manual_seed(0)
    sets = [layer_tensors(row) for _ in range(SETS)]
    stream = torch.cuda.Stream()
    results = dict[str, Any]()
    for t in sets:
        t["rounded"] = library.quantize(t["w"], row.work.replace("1x128", "128x128"))
    timers = vendor_timers(lambda t: t["x"] @ t["w"].T, sets, stream)
    timers["untuned"] = timer_for(keeping(layer, results, "untuned"), sets, stream)
    medians = interleaved_medians(timers, ROUNDS)
    results["untuned"].fill_(math.nan)
    timers["untuned"]()
    wanted = sets[-1]["x"].double() @ sets[-1]["w"].double().T
    correct = bool((results["untuned"] - wanted).norm() <= ERRORS["e4m3_1x128"] * wanted.norm())
    ours = {"untuned": medians.pop("untuned")}
    return Measurement(row, min(medians.values()), ours, correct)
