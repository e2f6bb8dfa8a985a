"""What a call costs the host, beside torch.mm. It needs a GPU and PyTorch.

    python benchmarks/host_time.py

A burst is short enough that the launch queue never fills, so the GPU's own time is not measured.
"""

import random
import statistics
import time
from collections.abc import Callable
from importlib.util import find_spec

import torch

import gemmsmith
import gemmsmith.torch

BURST, ROUNDS, SETS = 200, 21, 64
SIZES = ((128, 128, 128), (16, 4096, 4096))


def tensors(*shape: int) -> list[torch.Tensor]:
    return [torch.randn(shape, device="cuda").bfloat16() for _ in range(SETS)]


def microseconds(calls: dict[str, Callable[[int], object]]) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name in random.sample(list(calls), len(calls)):
            call = calls[name]
            torch.cuda.synchronize()
            start = time.perf_counter()
            for index in range(BURST):
                call(index % SETS)
            samples[name].append((time.perf_counter() - start) / BURST * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}


def added(acc, *, h):
    return acc + h


def compare(m: int, n: int, k: int) -> dict[str, float]:
    a, b, d, bias = tensors(m, k), [w.T for w in tensors(n, k)], tensors(m, n), tensors(n)
    plan = gemmsmith.plan(a[0], b[0])
    return microseconds(
        {
            "torch.mm": lambda i: torch.mm(a[i], b[i]),
            "matmul": lambda i: gemmsmith.matmul(a[i], b[i]),
            "torch.mm out=": lambda i: torch.mm(a[0], b[0], out=d[0]),
            "plan, same tensors": lambda i: plan(a[0], b[0], out=d[0]),
            "plan, others": lambda i: plan(a[i], b[i], out=d[i]),
            "torch.addmm": lambda i: torch.addmm(bias[i], a[i], b[i]),
            "matmul bias=": lambda i: gemmsmith.matmul(a[i], b[i], bias=bias[i]),
            "matmul epilogue=": lambda i: gemmsmith.matmul(a[i], b[i], epilogue=added, epilogue_args={"h": d[i]}),
        }
    )


def on_cupy(m: int, n: int, k: int) -> dict[str, float]:
    if not find_spec("cupy"):
        return {}
    import cupy

    a, b = ([cupy.from_dlpack(each.half()) for each in tensors(rows, k)] for rows in (m, n))
    b = [weight.T for weight in b]
    return microseconds(
        {"cupy.matmul": lambda i: cupy.matmul(a[i], b[i]), "matmul on CuPy": lambda i: gemmsmith.matmul(a[i], b[i])}
    )


def on_new_sizes(n: int, k: int) -> dict[str, float]:
    """Time the first call at each odd M up to 1024, after a call at each even one."""
    x, w = torch.randn(1, 1024, k, device="cuda").bfloat16(), tensors(n, k)[0]
    flat, turned, narrower = x[0], w.T, w[: n // 2]  # Another N, since cuBLAS has seen each M with the first.
    calls = {
        "torch.mm, new M": (flat, lambda rows: torch.mm(rows, turned)),
        "matmul, new M": (flat, lambda rows: gemmsmith.matmul(rows, turned)),
        "F.linear, new M": (x, lambda rows: torch.nn.functional.linear(rows, narrower)),
        "linear, new M": (x, lambda rows: gemmsmith.torch.linear(rows, narrower)),
    }
    medians = {}
    for name, (source, call) in calls.items():
        times = []
        for count in (*range(2, 1024, 2), *range(3, 1024, 2)):
            rows = source[..., :count, :]
            torch.cuda.synchronize()
            start = time.perf_counter()
            call(rows)
            times += [(time.perf_counter() - start) * 1e6] * (count % 2)
        medians[name] = statistics.median(times)
    return medians


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; microseconds of host time for each call")
    rows = {"x".join(map(str, size)): compare(*size) | on_cupy(*size) | on_new_sizes(*size[1:]) for size in SIZES}
    print(" " * 20 + "".join(f"{size:>16}" for size in rows))
    for name in next(iter(rows.values())):
        print(f"{name:20}" + "".join(f"{row[name]:16.1f}" for row in rows.values()))


if __name__ == "__main__":
    main()
