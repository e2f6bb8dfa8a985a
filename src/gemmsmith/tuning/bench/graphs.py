"""Timing calls on PyTorch tensors in CUDA graphs, apart or back to back.

In a model another kernel stands between two products. So by default a small PyTorch kernel runs before each call,
and its time alone is taken off.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmsmith.tuning.workers.timing import (
    GRAPH_MICROSECONDS,
    LEAST_MICROSECONDS,
    SPACERS_ALONE,
    Timer,
    calls_per_graph,
    interleaved_medians,
)

Tensors = dict[str, Any]
Side = Callable[[Tensors], object]
SPACER_FLOATS = 1024


def _replay(side: Side, sets: Sequence[Tensors], calls: int, stream: Any) -> Timer:
    graph = torch.cuda.CUDAGraph()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        side(sets[0])
        graph.capture_begin()
        for index in range(calls):
            side(sets[index % len(sets)])
        graph.capture_end()
    torch.cuda.synchronize()

    def replay(inputs: object = (sets, side)) -> float:  # The graph holds only their addresses.
        events[0].record()
        graph.replay()
        events[1].record()
        events[1].synchronize()
        return float(events[0].elapsed_time(events[1])) * 1e3 / calls

    replay()
    return replay


@functools.cache
def _spacer(device: int) -> tuple[Any, float]:
    """Return the spacer's tensor, and its microseconds."""
    floats = torch.zeros(SPACER_FLOATS, device=torch.device("cuda", device))
    alone = _replay(lambda tensors: floats.add_(1), [{}], SPACERS_ALONE, torch.cuda.Stream())
    return floats, interleaved_medians({"": alone})[""]


def graph_timer(side: Side, sets: Sequence[Tensors], calls: int, stream: Any, *, apart: bool = True) -> Timer:
    if not apart:
        return _replay(side, sets, calls, stream)
    floats, alone = _spacer(torch.cuda.current_device())
    replay = _replay(lambda tensors: (floats.add_(1), side(tensors)), sets, calls, stream)
    return lambda: max(replay() - alone, LEAST_MICROSECONDS)


def calls_for(side: Side, sets: Sequence[Tensors], stream: Any, microseconds: float = GRAPH_MICROSECONDS) -> int:
    return calls_per_graph(_replay(side, sets, len(sets), stream)(), len(sets), microseconds)


def timer_for(side: Side, sets: Sequence[Tensors], stream: Any, *, apart: bool = True) -> Timer:
    """Return a timer, with as many calls as make a graph of the usual length."""
    return graph_timer(side, sets, calls_for(side, sets, stream), stream, apart=apart)
