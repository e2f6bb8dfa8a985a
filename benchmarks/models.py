"""Whole models from transformers and timm, with random bf16 weights: stock PyTorch beside gemmsmith, in the same mode.

python benchmarks/models.py                        # Every row.
python benchmarks/models.py "*8b*" "vit*"          # The rows whose names match. `--list` names them all.
python benchmarks/models.py --jobs 8 --profile     # Prepare eight rows at once, and list each side's kernels.

Each row has a process of its own. Those of one batch build and compile side by side, wait for each other, and are
then timed one at a time. A training step is the forward and backward passes, with no optimiser.
"""

import argparse
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from fnmatch import fnmatch
from typing import NamedTuple

from model_comparisons import Comparison, decoding, prefill, print_kernels, prompts, training
from model_shapes import FAMILIES, LLAMA_1B, LLAMA_8B, QWEN_30B, VIT_B, Shape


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
    verdict = "WRONG" if not comparison.is_right else "met" if speed_up >= row.goal else "NOT MET"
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
    sys.exit(not comparison.is_right)


def run_batch(names, options, context):
    """Return the rows that did not run, or were wrong."""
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
    return [name for name, process in zip(names, processes, strict=True) if name not in pipes or process.exitcode]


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
    return f"These rows did not run, or were wrong: {' '.join(failed)}" if failed else 0


if __name__ == "__main__":
    raise SystemExit(main())
