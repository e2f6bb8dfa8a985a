"""Stock PyTorch beside gemmsmith on one model: a training step, a prefill or a decoded token, checked and timed."""

import copy
import functools
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from model_shapes import built

# Of the norm of the difference, over that of stock's result. Two bf16 steps differ by up to 0.022 in their gradients,
# and fp8 rounds 16 times as coarsely. `model_accuracy.py` has the finer checks.
LARGEST_ERROR, LARGEST_FP8_ERROR = 0.04, 0.5


class Comparison(NamedTuple):
    """A row that is ready to be timed. `measure` gives the speed-up, and a remark."""

    measure: Callable[[float], tuple[float, str]]
    sides: dict
    is_right: bool


def pair(shape, compiled, **options):
    """Compiled, ours is the back end alone unless the row asks `swap` for something."""
    import torch

    import gemmsmith.torch

    stock, inputs = built(shape)
    ours = copy.deepcopy(stock, {id(each): each for each in stock.parameters()})  # The two share their weights.
    if options or not compiled:
        gemmsmith.torch.swap(ours, **options)
    if compiled:
        stock, ours = torch.compile(stock), torch.compile(ours, backend="gemmsmith")
    return {"stock": stock, "ours": ours}, inputs


def error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def first_run(function, *arguments):
    """Rows get ready side by side, so one may have to wait for the memory that another's first step takes."""
    import torch

    for attempts_left in reversed(range(40)):
        try:
            return function(*arguments)
        except Exception as failure:  # Inductor, cuBLAS and gemmsmith each raise a type of their own.
            if not attempts_left or not any(sign in str(failure) for sign in ("out of memory", "ALLOC_FAILED")):
                raise
        finally:
            torch.cuda.empty_cache()
        time.sleep(os.getpid() % 7 / 10 + 0.2)  # Two that failed together do not come back together.
    return None


def in_turn(sides, seconds):
    """Return each side's median milliseconds, and those in which the host had queued its work.

    Sides take turns, in both orders, so that they meet the same clocks.
    """
    import torch

    def timed(side, calls):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            side()
        queued = time.perf_counter()
        torch.cuda.synchronize()
        return [1000 * (end - began) / calls for end in (time.perf_counter(), queued)]

    for side in sides.values():  # This call also fills the allocator.
        side()
    calls = max(2, round(50 / max(timed(side, 1)[0] for side in sides.values())))
    times, deadline = {name: [] for name in sides}, time.perf_counter() + seconds
    while len(times["ours"]) < 10 or time.perf_counter() < deadline:
        for name in list(sides)[:: -1 if len(times["ours"]) % 2 else 1]:
            times[name].append(timed(sides[name], calls))
    return {name: [*map(statistics.median, zip(*each, strict=True))] for name, each in times.items()}


def compared(sides, errors, largest=LARGEST_ERROR):
    """`errors` says how far each of our results is from stock's."""
    remark = ", ".join(f"{name} off by {each:.1e}" for name, each in errors.items())

    def measure(seconds):
        times = in_turn(sides, seconds)
        (stock, stock_host), (ours, our_host) = times["stock"], times["ours"]
        return stock / ours, f"{stock:.3f} ms, ours {ours:.3f}; host {stock_host:.1f}, ours {our_host:.1f}; {remark}"

    return Comparison(measure, sides, all(each <= largest for each in errors.values()))


def training(shape, compiled=False, **options):
    import torch

    models, inputs = pair(shape, compiled, **options)

    def step(model):
        loss = model(**inputs).loss
        return loss.detach(), torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)

    def first_step(model):
        torch.manual_seed(1)
        loss, gradients = step(model.eval() if shape.family == "bert" else model)  # BERT's dropout would differ.
        return loss, torch.cat([each.flatten()[: 2**20] for each in gradients if each is not None])

    errors = map(error, first_run(first_step, models["ours"]), first_run(first_step, models["stock"]))
    sides = {name: functools.partial(step, model) for name, model in models.items()}
    largest = LARGEST_FP8_ERROR if options.get("precision") else LARGEST_ERROR
    return compared(sides, dict(zip(("loss", "gradients"), errors, strict=True)), largest)


def prefill(shape, compiled=False):
    import torch

    models, inputs = pair(shape, compiled)
    del inputs["labels"]
    inputs |= {"logits_to_keep": 1} if "use_cache" in inputs else {}

    @torch.no_grad()
    def run(model):
        return model(**inputs).logits

    sides = {name: functools.partial(run, model.eval()) for name, model in models.items()}
    return compared(sides, {"logits": first_run(lambda: error(sides["ours"](), sides["stock"]()))})


def decoding(shape):
    """One token under a CUDA graph. Both sides are compiled, as a server's small kernels are fused."""
    import torch
    import transformers

    import gemmsmith.torch

    stock, context = built(shape)[0], shape.length
    stock.eval().requires_grad_(False)
    models = {"stock": stock, "ours": gemmsmith.torch.swap(copy.deepcopy(stock), weights="i4_1x128")}
    for plain, rounded in zip(stock.modules(), models["ours"].modules(), strict=True):
        if isinstance(plain, torch.nn.Linear):  # With the same values on both sides, their logits must agree.
            plain.weight.copy_(gemmsmith.dequantize(rounded.quantized()))
    prompt, sides, logits = torch.randint(1000, (1, context), device="cuda"), {}, {}
    for name, model in models.items():
        cache, graph = transformers.StaticCache(config=model.config, max_cache_len=context + 16), torch.cuda.CUDAGraph()
        with torch.no_grad():
            model(prompt, past_key_values=cache, logits_to_keep=1)
            step = functools.partial(torch.compile(model), prompt[:, :1].clone(), past_key_values=cache)
            step()
            with torch.cuda.graph(graph):
                logits[name] = step().logits
                torch._foreach_sub_([layer.cumulative_length for layer in cache.layers], 1)  # Each replay is the same.
        graph.replay()
        sides[name] = lambda graph=graph, held=step: graph.replay()
    return compared(sides, {"logits": error(logits["ours"], logits["stock"])})


def prompts(shape):
    """`prompts.py` starts fresh processes, which print `warmup`'s times and the percentiles, and check the logits."""
    from prompts import cold_and_warm

    return Comparison(lambda seconds: (cold_and_warm(shape.layers, 300), "the lines above have the rest"), {}, True)


def print_kernels(sides, rows=32):
    """A kernel may start while the one before it drains. Each is charged only from the end of that one."""
    import torch

    for name, side in sides.items():
        side()
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            side()
            torch.cuda.synchronize()
        kernels = [each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA]
        kernels.sort(key=lambda kernel: kernel.time_range.end)
        microseconds, first = Counter(), kernels[0].time_range.start
        counts, end = Counter(kernel.name for kernel in kernels), first
        for kernel in kernels:
            microseconds[kernel.name] += kernel.time_range.end - max(kernel.time_range.start, end)
            end = kernel.time_range.end
        print(f"  {name}: {microseconds.total():.0f} us in kernels, {end - first - microseconds.total():.0f} idle")
        for kernel, total in microseconds.most_common(rows):
            print(f"  {total:9.1f} us {counts[kernel]:4} x {kernel[:110]}", flush=True)
