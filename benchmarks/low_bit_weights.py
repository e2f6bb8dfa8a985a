"""Low-bit weights beside Humming and cuBLAS, by the method of docs/performance.md. Needs the GPU and PyTorch.

    python benchmarks/low_bit_weights.py [--formats i4_1x128,mxfp4] [--rows 1,16] [--outputs 14336] [--plain-order]
    python benchmarks/low_bit_weights.py --mx-both-sides

Humming (`pip install humming-kernels`) is timed on int4 in groups of 128 where it is installed.
"""

import argparse
import copy
import importlib.util
import statistics
from collections import defaultdict
from dataclasses import replace

import torch

import gemmsmith
from gemmsmith.tuning.bench.graphs import calls_for, graph_timer
from gemmsmith.tuning.workers.timing import GRAPH_MICROSECONDS, ROUNDS, interleaved_medians, sets_needed

K = 4096
INT4 = "i4_1x128"
FORMATS = (INT4, "u4_1x128", "mxfp4", "nvfp4", "i8_row", "e4m3_128x128")


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def copies_needed(size):
    return sets_needed(size, torch.cuda.get_device_properties().L2_cache_size)


def cloned(q):
    def clone(t):
        return None if t is None else torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda").copy_(t)

    return replace(q, data=clone(q.data), scales=clone(q.scales), zeros=clone(q.zeros))


def humming_layers(w):
    from humming.layer import HummingLayer

    config = {"dtype": "uint4", "weight_scale_group_size": 128}
    layer = HummingLayer(shape_n=len(w), shape_k=K, weight_config=config, torch_dtype=torch.bfloat16).cuda()
    layer.load_from_unquantized(w)
    layer.transform()
    return [copy.deepcopy(layer) for _ in range(copies_needed(w.numel() // 2))]


def is_right(y, a, b):
    """Within the roundings of the weights and of the result to bf16, and a single wrong element is not."""
    a, b = a.double(), b.double()
    exact, spread = a @ b.T, ((a * a) @ (b * b).T).sqrt()
    return bool(((y.double() - exact).abs() <= 2**-8 * (exact.abs() + 4 * spread)).all())


def timed(sides, options):
    """`sides` maps a name to its call and its input sets. The outputs are poisoned once the graphs exist."""
    stream, timers = torch.cuda.Stream(), {}
    for name, (side, sets) in sides.items():
        timers[name] = graph_timer(side, sets, calls_for(side, sets, stream, options.graph_microseconds), stream)
        sets[0]["y"].fill_(torch.nan)
    return interleaved_medians(timers, options.rounds)


def ours(t):
    gemmsmith.matmul(t["x"], t["w"].T, out=t["y"])


def cublas(t):
    torch.mm(t["x"], t["w"].T, out=t["y"])


def humming(t):
    t["w"](t["x"], t["y"])


def weights_only(options):
    """Return whether every result was right."""
    ratios, are_right = defaultdict(list), True
    for n in options.outputs:
        w = normal(n, K)
        weights = {"bf16": (cublas, [w.clone() for _ in range(copies_needed(w.nbytes))])}
        if importlib.util.find_spec("humming"):
            weights["Humming"] = humming, humming_layers(w)
        for name in options.formats:
            q = gemmsmith.quantize(w, name)
            q = q if options.plain_order else gemmsmith.prepack(q)
            weights[name] = ours, [cloned(q) for _ in range(copies_needed(q.data.nbytes))]
        matrices = {name: gemmsmith.dequantize(weights[name][1][0]) for name in options.formats}
        for m in options.rows:
            most = copies_needed(2 * m * (n + K) + w.numel() // 2)
            xs = [normal(m, K) for _ in range(most)]
            sides = {
                name: (side, [{"x": x, "w": each, "y": x.new_empty(m, n)} for x, each in zip(xs, own, strict=False)])
                for name, (side, own) in weights.items()
            }
            times = timed(sides, options)
            wrong = [
                name for name in matrices if not is_right(sides[name][1][0]["y"][:256], xs[0][:256], matrices[name])
            ]
            are_right &= not wrong
            figures = "  ".join(f"{name} {time:.1f}" for name, time in times.items())
            print(f"{m} x {n} x {K}: {figures}{'  WRONG: ' + ', '.join(wrong) if wrong else ''}", flush=True)
            for name in options.formats:
                peer = "Humming" if name == INT4 else INT4 if "fp4" in name else None
                for other in (each for each in (peer, "bf16") if each in times):
                    ratios[name, other].append(times[other] / times[name])
    for (name, other), found in ratios.items():
        print(f"{name} over {other}: geometric mean {statistics.geometric_mean(found):.2f}, worst {min(found):.2f}")
    return are_right


def mx_on_both_sides(options, m=8192, n=4096):
    plain = [{"x": normal(m, K), "w": normal(n, K), "y": normal(m, n)} for _ in range(2)]
    mx = [{**{name: gemmsmith.quantize(t[name], "mxfp8") for name in "xw"}, "y": t["y"].clone()} for t in plain]
    times = timed({"bf16": (cublas, plain), "mxfp8": (ours, mx)}, options)
    right = is_right(mx[0]["y"][:256], gemmsmith.dequantize(mx[0]["x"])[:256], gemmsmith.dequantize(mx[0]["w"]))
    print(f"{m} x {n} x {K}: bf16 {times['bf16']:.1f}  mxfp8 on both sides {times['mxfp8']:.1f}", end="  ")
    print(f"{times['bf16'] / times['mxfp8']:.2f}x{'' if right else '  WRONG'}")
    return right


def main():
    def numbers(text):
        return [int(each) for each in text.split(",")]

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--formats", type=lambda text: text.split(","), default=FORMATS)
    parser.add_argument("--rows", type=numbers, default=(1, 16, 64, 128, 256, 1024, 4096), help="values of M")
    parser.add_argument("--outputs", type=numbers, default=(14336, 4096), help="values of N")
    parser.add_argument("--plain-order", action="store_true", help="do not prepack the weights")
    parser.add_argument("--mx-both-sides", action="store_true")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--graph-microseconds", type=float, default=GRAPH_MICROSECONDS)
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; microseconds")
    return int(not (mx_on_both_sides if options.mx_both_sides else weights_only)(options))


if __name__ == "__main__":
    raise SystemExit(main())
