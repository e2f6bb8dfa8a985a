"""Convolutions and tensor contractions on the GPU, untuned, beside PyTorch (cuDNN; or permuted copies and cuBLAS).

python benchmarks/contractions.py
python benchmarks/contractions.py others                                # Also a wider range of cases.
python benchmarks/contractions.py '{"tile_m": 128, "tile_n": 128}'      # Also with those parameters, and any more.

Calls are timed apart, on inputs that rotate, as `gemmsmith bench` times them.
"""

import json
import math
import runpy
import statistics
import sys
from functools import partial
from pathlib import Path

import torch

import gemmsmith
from gemmsmith.tuning.bench.graphs import timer_for
from gemmsmith.tuning.workers.timing import interleaved_medians

conv2d = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "convolution.py"))["conv2d"]
ROTATED_BYTES = 200 * 2**20
BF16, LAST, FIRST = torch.bfloat16, "channels last", "channels first"
CONVOLUTIONS = (  # The image's shape, filters, taps, stride and memory format.
    ((32, 64, 56, 56), 64, 3, 1, LAST),
    ((32, 256, 14, 14), 256, 3, 1, LAST),
    ((32, 128, 56, 56), 128, 3, 2, LAST),
    ((32, 128, 28, 28), 128, 3, 1, FIRST),
)
CONTRACTIONS = (
    ("abk,kc->abc", {"a": 64, "b": 64, "c": 2048, "k": 2048}, BF16),
    ("aebf,dfce->abcd", dict.fromkeys("abcdef", 48), BF16),
    ("akbc,kd->adcb", {"a": 128, "b": 64, "c": 64, "d": 32, "k": 64}, BF16),
    ("bqhd,bkhd->bhqk", {"b": 8, "h": 16, "q": 512, "k": 512, "d": 64}, BF16),
    ("aebf,dfce->abcd", dict.fromkeys("abcdef", 48), torch.float64),
)
OTHER_CONVOLUTIONS = (
    ((32, 512, 7, 7), 512, 3, 1, LAST),
    ((16, 96, 40, 40), 160, 3, 1, LAST),
    ((32, 256, 56, 56), 512, 1, 2, LAST),
    ((32, 3, 224, 224), 64, 7, 2, LAST),
    ((4, 64, 16, 28, 28), 128, 3, 1, LAST),
    ((32, 64, 56, 56), 64, 3, 1, FIRST),
    ((32, 256, 14, 14), 256, 3, 1, FIRST),
    ((32, 128, 56, 56), 256, 3, 2, FIRST),
    ((32, 512, 28, 28), 128, 1, 1, FIRST),
    ((32, 3, 224, 224), 64, 7, 2, FIRST),
    ((4, 64, 16, 28, 28), 128, 3, 1, FIRST),
)
OTHER_CONTRACTIONS = (
    ("bda,dc->abc", {"a": 384, "b": 384, "c": 64, "d": 384}, BF16),
    ("dca,bd->abc", {"a": 256, "b": 128, "c": 256, "d": 256}, BF16),
    ("adec,ebd->abc", {"a": 96, "b": 512, "c": 96, "d": 64, "e": 64}, BF16),
    ("ecbfa,fd->abcde", {"a": 48, "b": 24, "c": 24, "d": 32, "e": 48, "f": 32}, BF16),
    ("eafb,fdec->abcd", dict.fromkeys("abcdef", 45), BF16),
    ("aebf,fdec->abcd", dict.fromkeys("abcdef", 40), torch.float32),
    ("akbc,kd->adcb", {"a": 32, "b": 64, "c": 64, "d": 32, "k": 64}, torch.float64),
)


def normal(shape, dtype, order=FIRST, device="cuda"):
    if order == FIRST:
        return torch.randn(shape, device=device, dtype=dtype)
    return normal((shape[0], *shape[2:], shape[1]), dtype, device=device).movedim(-1, 1)


def conv3d(image, weight, stride, padding, **options):
    area = [(size + 2 * padding - weight.shape[-1]) // stride + 1 for size in image.shape[2:]]
    order = torch.channels_last_3d if image.stride(1) == 1 else torch.contiguous_format
    out = torch.empty((len(image), len(weight), *area), dtype=image.dtype, device=image.device, memory_format=order)
    windows = " ".join(f"({stride}*{position} + {tap} - {padding})" for position, tap in ("dt", "hr", "ws"))
    return gemmsmith.einsum(f"n c {windows}, k c t r s -> n k d h w", image, weight, out=out, **options)


def convolution_cases(convolutions):
    """Yield a name, its flops, what makes each operand, our call and PyTorch's."""
    for image, filters, taps, stride, order in convolutions:
        batch, channels, *area = image
        weight = (filters, channels, *[taps] * len(area))
        name = f"conv {image} by {filters} of {'x'.join(map(str, weight[2:]))}, stride {stride}, {order}"
        flops = 2 * batch * math.prod(side // stride for side in area) * math.prod(weight)
        makers = [partial(normal, shape, BF16, order) for shape in (image, weight)]
        calls, geometry = (conv3d, torch.nn.functional.conv3d), {"stride": stride, "padding": taps // 2}
        if len(area) == 2:
            calls, geometry = (conv2d, torch.nn.functional.conv2d), {key: (x, x) for key, x in geometry.items()}
        yield name, flops, makers, *(partial(call, **geometry) for call in calls)


def contraction_cases(contractions):
    for subscripts, sizes, dtype in contractions:
        terms = subscripts.split("->")[0].split(",")
        makers = [partial(normal, [sizes[index] for index in term], dtype) for term in terms]
        calls = (partial(call, subscripts) for call in (gemmsmith.einsum, dense_torch_einsum))
        yield f"{subscripts} {tuple(sizes.values())} {dtype}", 2 * math.prod(sizes.values()), makers, *calls


def dense_torch_einsum(*arguments):
    return torch.einsum(*arguments).contiguous()


def timer(call, sets, stream):
    return timer_for(lambda tensors: call(*tensors.values()), sets, stream)


def speed_up(case, solutions, stream):
    """Print one case's times, and return PyTorch's over that of our default."""
    name, flops, makers, ours, theirs = case
    operands = [make() for make in makers]
    count = max(2, math.ceil(ROTATED_BYTES / sum(each.nbytes for each in operands)))
    sets = [{side: make() for side, make in zip("ab", makers, strict=True)} for _ in range(count)]
    expected, timers = theirs(*operands).double(), {"torch": timer(theirs, sets, stream)}
    print(name)
    for label in ("{}", *solutions):
        call = partial(ours, solution=json.loads(label))
        try:
            assert (call(*operands).double() - expected).norm() < 0.01 * expected.norm(), name
            timers[label] = timer(call, sets, stream)
        except gemmsmith.Error as refusal:
            print(f"  {label}: {refusal}")
    times = interleaved_medians(timers)
    for label, time in times.items():
        print(f"  {time:8.1f} us {flops / time / 1e6:6.1f} TFLOP/s {times['torch'] / time:5.2f}x  {label}", flush=True)
    return times["torch"] / times["{}"]


def main(*arguments):
    torch.backends.cudnn.benchmark, stream = True, torch.cuda.Stream()
    print(torch.cuda.get_device_name())
    solutions = [argument for argument in arguments if argument != "others"]
    suites = {"convolutions": convolution_cases(CONVOLUTIONS), "contractions": contraction_cases(CONTRACTIONS)}
    if "others" in arguments:
        suites["other convolutions"] = convolution_cases(OTHER_CONVOLUTIONS)
        suites["other contractions"] = contraction_cases(OTHER_CONTRACTIONS)
    for title, cases in suites.items():
        gains = [speed_up(case, solutions, stream) for case in cases]
        print(f"{title}: geometric mean {statistics.geometric_mean(gains):.2f}, worst {min(gains):.2f}\n", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
