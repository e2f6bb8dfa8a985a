"""Times the public call beside the vendor library, by the method of docs/performance.md."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from gemmsmith.errors import DeviceError
from gemmsmith.problem import dtype_named
from gemmsmith.problem.dtypes import stored_as
from gemmsmith.problem.reference import reference
from gemmsmith.tuning.bench import cublaslt
from gemmsmith.tuning.bench.graphs import Side, Tensors, calls_for, graph_timer, timer_for
from gemmsmith.tuning.bench.layer_rows import LayerRow
from gemmsmith.tuning.bench.peers import LIBRARIES, peers, vendor_library
from gemmsmith.tuning.bench.suites import Row
from gemmsmith.tuning.workers.periodic import uneven_ends
from gemmsmith.tuning.workers.timing import Timer, interleaved_medians, sets_needed

TRIAL_MICROSECONDS = 1000
KEPT_ALGORITHMS = 2
ROUNDS = 31  # A throttling card switches between two speeds, which makes the median of fewer unsteady.
CHECKED_ELEMENTS = 2**25  # The reference works through the output in strips of this many.


@dataclass(frozen=True)
class Measurement:
    row: Row | LayerRow
    peer_microseconds: float
    microseconds: dict[str, float]  # For each of our sides.
    correct: bool
    peak_bytes: tuple[int, int] | None = None  # The peer's and ours, where memory is part of the claim.
    errors: tuple[float, float] | None = None  # The same for the norm of the error, over that of the result.

    def speedup(self, side: str) -> float:
        return self.peer_microseconds / self.microseconds[side]


def _random(shape: Sequence[int], dtype: str, column_major: bool = False) -> Any:
    element = getattr(torch, stored_as(dtype_named(dtype)).numpy.name)
    stored = (*shape[:-2], shape[-1], shape[-2]) if column_major else tuple(shape)
    if not (element.is_floating_point or element.is_complex):
        values = (torch.randn(stored, device="cuda") * 32).round().clamp(-127, 127).to(element)
    else:
        drawn = torch.bfloat16 if element.itemsize == 1 else element
        values = torch.randn(stored, device="cuda", dtype=drawn).to(element)
    return values.mT if column_major else values


def _tensors(row: Row) -> Tensors:
    batch, steps = [row.batch] * (row.batch > 1), row.steps
    a_order, b_order, d_order = (order == "c" for order in row.layout)
    t = {
        "a": _random((*batch, row.m, row.k), row.dtype, a_order),
        "b": _random((*([row.groups] if row.groups else batch), row.k, row.n), row.dtype, b_order),
    }
    epilogue = row.problem.type.epilogue
    for name in ("d", *["c"] * bool(epilogue.c), *["aux"] * bool(epilogue.aux)):
        t[name] = _random((*batch, row.m, row.n), row.out_dtype, d_order)
    if epilogue.bias:
        t["bias"] = _random((row.n,), row.out_dtype)
    if epilogue.scale_a:
        shapes = ((row.m, 1), (1, row.n)) if "rowscale" in steps else ((), ())
        t["scale_a"], t["scale_b"] = (torch.rand(shape, device="cuda") + 0.5 for shape in shapes)
    if row.groups:
        t["offsets"] = torch.from_numpy(uneven_ends(row.m, row.groups)).cuda()
    return t


def is_correct(row: Row, t: Tensors) -> bool:
    problem_type = row.problem.type
    wide = torch.complex128 if t["a"].is_complex() else torch.float64
    ends = t["offsets"].tolist() if row.groups else [row.m]
    strip = max(1, CHECKED_ELEMENTS // (row.n * row.batch))
    for group, (first, last) in enumerate(zip([0, *ends], ends, strict=False)):
        b = (t["b"][group] if row.groups else t["b"]).to(wide)
        for rows in (slice(top, min(top + strip, last)) for top in range(first, last, strip)):
            parts = {
                name: (t[name][..., rows, :] if "m" in tensor.axes else t[name]).to(wide)
                for name, tensor in problem_type.tensors.items()
                if name != "b"
            }
            expected = reference(problem_type, {**parts, "b": b}, {"beta": 1.0}, torch)
            if any(result.wrong(parts[name], torch).any() for name, result in expected.items()):
                return False
    return True


def input_sets(row: Row) -> list[Tensors]:
    torch.manual_seed(0)
    first = _tensors(row)
    size = sum(tensor.nbytes for tensor in first.values())
    return [
        first,
        *(_tensors(row) for _ in range(sets_needed(size, torch.cuda.get_device_properties().L2_cache_size) - 1)),
    ]


def _best_algorithms(row: Row, sets: Sequence[Tensors], stream: Any, apart: bool) -> list[Side]:
    """Return those of cuBLASLt's algorithms that lead in a short trial."""
    if row.dtype not in cublaslt.TYPES or row.epilogue or row.groups or row.layout[2] != "r":
        return []
    if sets[0]["d"].dtype != sets[0]["a"].dtype or not (found := cublaslt.algorithms(row.dtype, sets[0])):
        return []
    calls = calls_for(found[0], sets, stream, TRIAL_MICROSECONDS)
    medians = interleaved_medians({each: graph_timer(each, sets, calls, stream, apart=apart) for each in found}, 3)
    return sorted(medians, key=medians.__getitem__)[:KEPT_ALGORITHMS]


def _peer_timers(row: Row, sets: Sequence[Tensors], stream: Any, apart: bool = True) -> dict[object, Timer]:
    timers: dict[object, Timer] = {}
    for index, peer in enumerate(peers(row, sets[0]["offsets"].tolist() if row.groups else [])):
        for library in LIBRARIES:
            with vendor_library(library, row):
                timers[index, library] = timer_for(peer, sets, stream, apart=apart)
    for algorithm in _best_algorithms(row, sets, stream, apart):
        timers[algorithm] = timer_for(algorithm, sets, stream, apart=apart)
    return timers


def fastest_peer(row: Row, device: int) -> Timer | None:
    """Return the fastest peer, or None if PyTorch has no CUDA here, or refuses these types or sizes."""
    if not torch.cuda.is_available():
        return None
    torch.cuda.set_device(device)
    try:
        timers = _peer_timers(row, input_sets(row), torch.cuda.Stream())
    except (RuntimeError, DeviceError):
        return None
    medians = interleaved_medians(timers, rounds=3)
    return timers[min(medians, key=medians.__getitem__)]


def measure(row: Row, sides: Mapping[str, Side], *, apart: bool = True) -> Measurement:
    sets, stream = input_sets(row), torch.cuda.Stream()
    timers = _peer_timers(row, sets, stream, apart)
    timers |= {name: timer_for(side, sets, stream, apart=apart) for name, side in sides.items()}
    medians, correct = interleaved_medians(timers, ROUNDS), True
    for name in sides:  # The very graph that was timed must fill a poisoned output.
        for output in row.problem.type.outputs:
            sets[-1][output].fill_(-(2**31) if row.out_dtype == "i32" else math.nan)
        timers[name]()
        correct &= is_correct(row, sets[-1])
    ours = {name: medians.pop(name) for name in sides}
    return Measurement(row, min(medians.values()), ours, correct)


def public_call(row: Row, matmul: Callable[..., object], grouped_matmul: Callable[..., object], **options: Any) -> Side:
    """Return the row as a user would write it."""
    epilogue = row.problem.type.epilogue
    if row.groups:
        return lambda t: grouped_matmul(t["a"], t["b"], t["offsets"], out=t["d"], **options)
    options |= {"activation": row.activation, "precision": "tf32" if row.dtype == "tf32" else None}
    call = partial(matmul, **options, **({"beta": 1.0} if epilogue.c else {}))
    keywords = {name: "aux_out" if name in epilogue.outputs else name for name in epilogue.tensors}
    return lambda t: call(t["a"], t["b"], out=t["d"], **{keyword: t[name] for name, keyword in keywords.items()})


def versions() -> str:
    return f"PyTorch {torch.__version__}, CUDA {torch.version.cuda}"
