"""Times fused layers beside their peers, and checks them against float64.

The peer of `swiglu` and `cross_entropy` is the same layer in PyTorch under `torch.compile`, on either vendor library.
That of `epilogue` is our own plain product, so there a speed-up of 1 says that the epilogue is free.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from gemmsmith.tuning.bench.graphs import Side, Tensors, timer_for
from gemmsmith.tuning.bench.layer_rows import LayerRow
from gemmsmith.tuning.bench.peers import LIBRARIES
from gemmsmith.tuning.bench.run import Measurement
from gemmsmith.tuning.workers.timing import ROUNDS, Timer, interleaved_medians

HEAD = 128
SETS = 2  # Each is larger than the L2 cache, with its results.
CHECKED_ROWS = 1024  # At a time.
ERRORS = {"e4m3_1x128": 0.04}  # Of the norm of the difference, over that of the reference. Others are bf16's.
BF16_ERROR = 0.005


def swiglu(acc: Any, *, xp: Any = np) -> Any:
    gate, up = acc[:, : acc.shape[1] // 2], acc[:, acc.shape[1] // 2 :]
    return (gate / (1 + xp.exp(-gate)) * up,)


def rope(acc: Any, *, cos: Any, sin: Any, xp: Any = np) -> Any:
    heads = acc.reshape(len(acc), -1, 2, HEAD // 2)
    cos = cos[:, None]
    sin = sin[:, None]
    first, second = heads[:, :, 0], heads[:, :, 1]
    return (xp.stack([first * cos - second * sin, second * cos + first * sin], 2).reshape(acc.shape),)


def residual_squares(acc: Any, *, h: Any, weight: Any, xp: Any = np) -> Any:
    total = acc + h
    return total * weight, (total * total).sum(-1)


def _stock_swiglu(x: Any, w: Any) -> Any:
    gate, up = functional.linear(x, w).chunk(2, -1)
    return functional.silu(gate) * up


def _stock_loss(x: Any, w: Any, target: Any) -> Any:
    return functional.cross_entropy(functional.linear(x, w).float(), target)


def _both_ways(loss: Callable[..., Any], t: Tensors) -> tuple[Any, ...]:
    x, w = (t[name].detach().requires_grad_() for name in "xw")
    value = loss(x, w, t["target"])
    return value.detach(), *torch.autograd.grad(value, (x, w))


def layer_tensors(row: LayerRow) -> Tensors:
    def normal(*shape: int) -> Any:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    t = {"x": normal(row.m, row.k), "w": normal(row.n, row.k) / math.sqrt(row.k), "inputs": {}}
    if row.work == "cross_entropy":
        t["target"] = torch.randint(row.n, (row.m,), device="cuda")
    elif row.work == "rope":
        angles = torch.arange(row.m, device="cuda")[:, None] * torch.logspace(0, -4, HEAD // 2, device="cuda")
        t["inputs"] = {"cos": angles.cos(), "sin": angles.sin()}
    elif row.work == "residual_squares":
        t["inputs"] = {"h": normal(row.m, row.n), "weight": normal(row.n)}
    return t


_FUNCTIONS: dict[str, Callable[..., Any]] = {each.__name__: each for each in (swiglu, rope, residual_squares)}


@dataclass(frozen=True)
class Library:
    """The public functions that are timed. They live in a layer above this one."""

    matmul: Callable[..., Any]
    quantize: Callable[..., Any]
    dequantize: Callable[..., Any]
    linear_cross_entropy: Callable[..., Any]

    def options(self, row: LayerRow, t: Tensors) -> dict[str, Any]:
        """Return the options of a row that is one product."""
        quantize, format = self.quantize, row.work
        function = _FUNCTIONS.get(row.work) or (lambda acc: (quantize(acc, format),))
        return {"epilogue": function, "epilogue_args": t["inputs"]}

    def call(self, row: LayerRow, solution: Any) -> Side:
        if not row.is_one_product:
            return lambda t: _both_ways(self.linear_cross_entropy, t)
        return lambda t: self.matmul(t["x"], t["w"].T, solution=solution, **self.options(row, t))

    def peer(self, row: LayerRow) -> Side:
        if row.suite == "epilogue":
            return lambda t: self.matmul(t["x"], t["w"].T)
        compiled = torch.compile(_stock_swiglu if row.is_one_product else _stock_loss, dynamic=False)
        return (lambda t: compiled(t["x"], t["w"])) if row.is_one_product else (lambda t: _both_ways(compiled, t))


def _exact(row: LayerRow, t: Tensors) -> list[Any]:
    """Compute the result in float64, a strip of rows at a time."""
    w, strips, of_weight = t["w"].double(), [], 0
    for rows in (slice(top, top + CHECKED_ROWS) for top in range(0, row.m, CHECKED_ROWS)):
        x = t["x"][rows].double()
        if row.is_one_product:
            inputs = {name: (each[rows] if each.ndim == 2 else each).double() for name, each in t["inputs"].items()}
            strips.append(_FUNCTIONS[row.work](x @ w.T, **inputs, xp=torch) if row.work in _FUNCTIONS else (x @ w.T,))
            continue
        logits = (x @ w.T).requires_grad_()
        losses = functional.cross_entropy(logits, t["target"][rows], reduction="none")
        (of_logits,) = torch.autograd.grad(losses.sum() / row.m, logits)
        strips.append((losses.detach(), of_logits @ w))
        of_weight = of_weight + of_logits.T @ x
    whole = [torch.cat(parts) for parts in zip(*strips, strict=True)]
    return whole if row.is_one_product else [whole[0].mean(), whole[1], of_weight]


def _peak_bytes(side: Side, t: Tensors) -> int:
    """Beyond its inputs."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    side(t)
    return int(torch.cuda.max_memory_allocated() - before)


def keeping(side: Side, results: dict[str, Any], name: str) -> Side:
    """Its latest results stay alive, so that they can be checked."""
    return lambda t: results.update({name: side(t)})


def vendor_timers(
    peer: Side, sets: list[Tensors], stream: Any, vendors: Sequence[str] = LIBRARIES
) -> dict[object, Timer]:
    timers: dict[object, Timer] = {}
    for vendor in vendors:
        before = torch.backends.cuda.preferred_blas_library()
        torch.backends.cuda.preferred_blas_library(vendor)
        timers["peer", vendor] = timer_for(peer, sets, stream)
        torch.backends.cuda.preferred_blas_library(before)
    return timers


def measure_layer(row: LayerRow, library: Library, solutions: Mapping[str, Any]) -> Measurement:
    torch.manual_seed(0)
    sets = [layer_tensors(row) for _ in range(SETS)]
    stream = torch.cuda.Stream()
    peer = library.peer(row)
    sides = {name: library.call(row, solution) for name, solution in solutions.items()}
    results: dict[str, Any] = {}
    timers = vendor_timers(peer, sets, stream, LIBRARIES[: 1 if row.suite == "epilogue" else None])
    for name, side in sides.items():
        timers[name] = timer_for(keeping(side, results, name), sets, stream)
    medians = interleaved_medians(timers, ROUNDS)
    exact = _exact(row, sets[-1])
    correct = True
    for name in sides:  # The very graph that was timed must fill its poisoned results.
        for result in results[name]:
            (result.data if row.work in ERRORS else result).fill_(math.nan)
        timers[name]()
        for result, wanted in zip(results[name], exact, strict=True):
            values = library.dequantize(result) if row.work in ERRORS else result
            correct &= bool((values - wanted).norm() <= ERRORS.get(row.work, BF16_ERROR) * wanted.norm())
    ours = {name: medians.pop(name) for name in sides}
    peaks = None if row.is_one_product else (_peak_bytes(peer, sets[0]), _peak_bytes(sides["untuned"], sets[0]))
    return Measurement(row, min(medians.values()), ours, correct, peaks)
