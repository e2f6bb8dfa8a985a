"""Whole models from transformers and timm, with random bf16 weights: stock PyTorch beside gemmsmith, in the same mode.

python benchmarks/models.py                        # Every row.
python benchmarks/models.py "*8b*" "vit*"          # The rows whose names match. `--list` names them all.
python benchmarks/models.py --jobs 8 --profile     # Prepare eight rows at once, and list each side's kernels.

Each row has a process of its own. Those of one batch build and compile side by side, wait for each other, and are
then timed one at a time. A training step is the forward and backward passes, with no optimiser.
"""

import argparse
import copy
import functools
import multiprocessing
import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from fnmatch import fnmatch
from typing import NamedTuple


class Shape(NamedTuple):
    family: str
    layers: int
    batch: int
    length: int
    config: dict


def decoder(width, hidden, heads, kv_heads, vocabulary, **more):
    sizes = {"hidden_size": width, "intermediate_size": hidden, "vocab_size": vocabulary}
    return {**sizes, "num_attention_heads": heads, "num_key_value_heads": kv_heads, "pad_token_id": 0, **more}


LLAMA_1B = Shape("llama", 4, 4, 2048, decoder(2048, 8192, 32, 8, 128256, tie_word_embeddings=True))
LLAMA_8B = Shape("llama", 4, 2, 2048, decoder(4096, 14336, 32, 8, 128256))
EXPERTS = {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "head_dim": 128}
QWEN_30B = Shape("qwen3_moe", 2, 4, 2048, decoder(2048, 6144, 32, 4, 151936, **EXPERTS))
VIT_B = Shape("timm", 4, 256, 197, {})
NO_DROPOUT = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
FAMILIES = {
    "llama": LLAMA_1B._replace(layers=2, batch=2),
    "mistral": Shape("mistral", 2, 2, 2048, decoder(4096, 14336, 32, 8, 32768, sliding_window=None)),
    "qwen2": Shape("qwen2", 2, 2, 2048, decoder(1536, 8960, 12, 2, 151936)),
    "gemma2": Shape("gemma2", 2, 2, 1024, decoder(2304, 9216, 8, 4, 256000)),
    "phi3": Shape("phi3", 2, 2, 2048, decoder(3072, 8192, 32, 32, 32064)),
    "qwen3_moe": QWEN_30B._replace(layers=1, batch=2),
    "gpt2": Shape("gpt2", 2, 8, 1024, NO_DROPOUT),
    "gpt_neox": Shape("gpt_neox", 2, 2, 2048, decoder(2048, 8192, 16, 16, 50304)),
    "bert": Shape("bert", 2, 32, 512, {}),
    "vit": Shape("vit", 2, 256, 197, {"num_labels": 1000}),
}


class Comparison(NamedTuple):
    """A row that is ready to be timed. `measure` gives the speed-up, and a remark."""

    measure: Callable[[float], tuple[float, str]]
    sides: dict


class Output(NamedTuple):
    loss: object


def built(shape):
    """The model, and the arguments of a training step."""
    import torch

    torch.manual_seed(0)
    if shape.family == "timm":
        return built_by_timm(shape)
    import transformers

    config = transformers.AutoConfig.for_model(shape.family, num_hidden_layers=shape.layers, **shape.config)
    heads = {"vit": "AutoModelForImageClassification", "bert": "AutoModelForMaskedLM"}
    with torch.device("cuda"):
        model = getattr(transformers, heads.get(shape.family, "AutoModelForCausalLM")).from_config(
            config, dtype=torch.bfloat16
        )
        if shape.family == "vit":
            images = torch.randn(shape.batch, 3, 224, 224, dtype=torch.bfloat16)
            return model, {"pixel_values": images, "labels": torch.randint(1000, (shape.batch,))}
        tokens = torch.randint(config.vocab_size, (shape.batch, shape.length))
    if shape.family == "bert":
        return model, {"input_ids": tokens, "labels": tokens}
    model.loss_type = "ForCausalLM"
    return model, {"input_ids": tokens, "labels": tokens, "use_cache": False}


def built_by_timm(shape):
    import timm
    import torch

    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = timm.create_model("vit_base_patch16_224", depth=shape.layers)

        def forward(self, images, labels):
            return Output(torch.nn.functional.cross_entropy(self.model(images), labels))

    with torch.device("cuda"):
        images = torch.randn(shape.batch, 3, 224, 224, dtype=torch.bfloat16)
        return Classifier().bfloat16(), {"images": images, "labels": torch.randint(1000, (shape.batch,))}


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


def compared(sides, remark):
    def measure(seconds):
        times = in_turn(sides, seconds)
        (stock, stock_host), (ours, our_host) = times["stock"], times["ours"]
        return stock / ours, f"{stock:.3f} ms, ours {ours:.3f}; host {stock_host:.1f}, ours {our_host:.1f}; {remark}"

    return Comparison(measure, sides)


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
    remark = "loss differs by {:.1e}, gradients by {:.1e}".format(*errors)
    return compared({name: functools.partial(step, model) for name, model in models.items()}, remark)


def prefill(shape, compiled=False):
    import torch

    models, inputs = pair(shape, compiled)
    del inputs["labels"]
    inputs |= {"logits_to_keep": 1} if "use_cache" in inputs else {}

    @torch.no_grad()
    def run(model):
        return model(**inputs).logits

    sides = {name: functools.partial(run, model.eval()) for name, model in models.items()}
    return compared(sides, f"logits differ by {first_run(lambda: error(sides['ours'](), sides['stock']())):.1e}")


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
    return compared(sides, f"logits differ by {error(logits['ours'], logits['stock']):.1e}")


def prompts(shape):
    """`prompts.py` starts fresh processes, which print `warmup`'s times and the percentiles."""
    from prompts import cold_and_warm

    return Comparison(lambda seconds: (cold_and_warm(shape.layers, 300), "the lines above have the rest"), {})


class Row(NamedTuple):
    prepare: Callable[..., Comparison]
    shape: Shape
    goal: float
    options: dict


ROWS = {
    "warmup-and-prompts": Row(prompts, LLAMA_8B, 0.98, {}),
    "llama-1b-train-eager": Row(training, LLAMA_1B, 1.15, {"fuse_loss": True}),
    "llama-1b-train-compiled": Row(training, LLAMA_1B, 1.06, {"fuse_loss": True, "compiled": True}),
    "llama-8b-train-eager": Row(training, LLAMA_8B, 1.05, {}),
    "llama-8b-train-compiled": Row(training, LLAMA_8B, 1.04, {"compiled": True}),
    "llama-8b-train-fp8": Row(training, LLAMA_8B, 1.25, {"precision": "fp8", "compiled": True}),
    "qwen3-30b-train-eager": Row(training, QWEN_30B, 1.25, {}),
    # What the products alone gain, without PyTorch's fused norms.
    "llama-8b-train-eager-products": Row(training, LLAMA_8B, 1.05, {"skip": ["*norm"]}),
    "qwen3-30b-train-eager-products": Row(training, QWEN_30B, 1.25, {"skip": ["*norm"]}),
    "vit-b-train-compiled": Row(training, VIT_B, 1.05, {"compiled": True}),
    "llama-8b-decode-int4": Row(decoding, LLAMA_8B._replace(batch=1, length=1024), 1.8, {}),
    **{
        f"family-{name}-{work}-{mode}": Row(prepare, shape, 0.99, {"compiled": mode == "compiled"})
        for name, shape in FAMILIES.items()
        for work, prepare in (("train", training), ("prefill", prefill))
        for mode in ("eager", "compiled")
    },
}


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


def run_row(name, options, parent):
    """Prepare, and then take each further step when the parent says so."""
    began = time.perf_counter()
    import torch

    row = ROWS[name]
    shape = row.shape._replace(layers=options.layers or row.shape.layers)
    comparison = row.prepare(shape, **row.options)
    took = f"{time.perf_counter() - began:.0f} s and {torch.cuda.max_memory_reserved() / 2**30:.0f} GiB"
    print(f"{name} is ready; that took {took}", file=sys.stderr, flush=True)
    torch.cuda.empty_cache()
    parent.send(None)
    parent.recv()
    speed_up, remark = comparison.measure(options.seconds)
    verdict = "met" if speed_up >= row.goal else "NOT MET"
    sizes = f"{shape.layers} layers, {shape.batch:3} x {shape.length:<4}"
    print(f"{name:34} {sizes} {speed_up:6.3f}x  goal {row.goal:.2f} {verdict:8} {remark}", flush=True)
    torch.cuda.empty_cache()
    parent.send(None)
    if options.profile:  # The profiler takes a second to start, which the next row's timing hides.
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
            pass
    parent.recv()
    if options.profile:
        print(name)
        print_kernels(comparison.sides)
        torch.cuda.empty_cache()
    parent.send(None)


def run_batch(names, options, context):
    """Return the rows that did not run."""
    processes, pipes = [], {}
    for name in names:
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=run_row, args=(name, options, theirs)))
        processes[-1].start()
        theirs.close()
    deadline = time.monotonic() + options.patience
    for name, process in zip(names, processes, strict=True):
        if not answers(pipes[name], max(deadline - time.monotonic(), 0)):
            print(f"{name} failed, or was not ready in time", flush=True)
            process.kill()
            del pipes[name]
    for _ in ("time", "profile"):
        for name, pipe in list(pipes.items()):
            pipe.send(None)
            if not answers(pipe, None):
                del pipes[name]
    for process in processes:
        process.join()
    return [name for name in names if name not in pipes]


def answers(pipe, seconds):
    try:
        return pipe.poll(seconds) and pipe.recv() is None
    except EOFError:
        return False


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", default=["*"], help="names, or patterns with *")
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--layers", type=int, help="in place of each row's own number")
    parser.add_argument("--jobs", type=int, default=1, help="rows that are prepared, and held on the GPU, at once")
    parser.add_argument("--seconds", type=float, default=3, help="of timing for each row")
    parser.add_argument("--patience", type=float, default=1800, help="seconds that a row may take to get ready")
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    names = list(dict.fromkeys(name for pattern in options.rows for name in ROWS if fnmatch(name, pattern)))
    if not names:
        parser.error("no row matches; --list names them")
    if options.list:
        return print(*names, sep="\n")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # So that the imports leave CUDA fit for forking.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gemmsmith.torch", "torch._inductor.compile_fx", "transformers.modeling_utils"])
    batches = [names[start : start + options.jobs] for start in range(0, len(names), options.jobs)]
    failed = [name for batch in batches for name in run_batch(batch, options, context)]
    return f"These rows did not run: {' '.join(failed)}" if failed else 0


if __name__ == "__main__":
    raise SystemExit(main())
