"""What `warmup` costs, and what serving prompts of every length then takes beside stock PyTorch. It needs a GPU.

    python benchmarks/prompts.py [--layers 4] [--prompts 300]

The model has Llama-8B's shapes. A first process warms up with an empty cache. A second does so from that cache, and
then prefills each prompt once on each side, in alternating order, so every length is as new to both as it would be in a
server. Each side has run one prompt before.
"""

import argparse
import copy
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from model_comparisons import LARGEST_ERROR, error
from model_shapes import LLAMA_8B, built
from torch.nn.attention import SDPBackend, sdpa_kernel

import gemmsmith.torch

MAX_TOKENS = 8192
MEDIAN_TOKENS, SIGMA = 256, 1.0


def llama(layers: int):
    config = {**LLAMA_8B.config, "max_position_embeddings": MAX_TOKENS}
    return built(LLAMA_8B._replace(layers=layers, config=config))[0].eval()


def measure(layers: int, prompts: int, cache: str) -> float | None:
    os.environ["GEMMSMITH_CACHE"] = cache

    def prefill(model, ids):
        torch.cuda.synchronize()
        start = time.perf_counter()
        logits = model(ids, logits_to_keep=1).logits
        torch.cuda.synchronize()
        return time.perf_counter() - start, logits

    # cuDNN's attention plans for each new length, which would charge tens of milliseconds to the side that goes first.
    with torch.no_grad(), sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        stock = llama(layers)
        ours, ids = gemmsmith.torch.swap(copy.deepcopy(stock)), torch.randint(128256, (1, MAX_TOKENS), device="cuda")
        prefill(stock, ids)  # Loads PyTorch's own kernels, and fills its allocator.
        start = time.perf_counter()
        gemmsmith.torch.warmup(ours, max_tokens=MAX_TOKENS)
        origin = "from the cache" if prompts else f"cold, on {len(os.sched_getaffinity(0))} cores"
        print(f"warmup {origin}: {time.perf_counter() - start:.2f} s", flush=True)
        if not prompts:
            return None
        prefill(ours, ids)
        lengths = np.random.default_rng(0).lognormal(np.log(MEDIAN_TOKENS), SIGMA, prompts).clip(1, MAX_TOKENS)
        seconds, errors = {stock: [], ours: []}, []
        for index, length in enumerate(lengths.astype(int)):
            results = {}
            for model in (stock, ours) if index % 2 else (ours, stock):
                taken, results[model] = prefill(model, ids[:, :length])
                seconds[model].append(taken)
            errors.append(error(results[ours], results[stock]))
    print(
        f"{torch.cuda.get_device_name()}, {layers} layers, {prompts} prompts, {len(set(lengths.astype(int)))} lengths"
    )
    for name, model in (("stock", stock), ("ours", ours)):
        median, p99 = 1e3 * np.percentile(seconds[model], [50, 99])
        print(f"{name:6} total {sum(seconds[model]):.3f} s, median {median:.2f} ms, p99 {p99:.2f} ms")
    p99_ratio = np.percentile(seconds[ours], 99) / np.percentile(seconds[stock], 99)
    print(f"speed {sum(seconds[stock]) / sum(seconds[ours]):.3f}x; p99 is {p99_ratio:.2f} of stock's")
    print(f"the logits differ by at most {np.max(errors):.4f} of their norm", flush=True)
    assert np.max(errors) <= LARGEST_ERROR
    return sum(seconds[stock]) / sum(seconds[ours])


def cold_and_warm(layers: int, prompts: int) -> float:
    """Return the speed-up. This process must not have used the GPU, since it forks."""
    with tempfile.TemporaryDirectory() as cache:
        for count in (0, prompts):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                speed_up = process.submit(measure, layers, count, cache).result()
    return speed_up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--prompts", type=int, default=300)
    options = parser.parse_args()
    cold_and_warm(options.layers, options.prompts)


if __name__ == "__main__":
    main()
