"""The launches of the kernels round a layer of experts. Each takes dense arrays under the names that its kernel has."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence

from gemmsmith import ir
from gemmsmith.arithmetic import ceil_div
from gemmsmith.errors import Unsupported
from gemmsmith.kernels import Argument, Launch, Launches, Ref
from gemmsmith.kernels.description import AUXILIARY_THREADS
from gemmsmith.kernels.experts.routing import RoutingSizes, count_choices, place_choices
from gemmsmith.kernels.experts.sums import MOST_ROWS_IN_FLIGHT, RowSum, clear_ungrouped_rows, sum_rows
from gemmsmith.problem import DType
from gemmsmith.problem.problem import MAX_SIZE
from gemmsmith.runtime.cache import cached_source
from gemmsmith.runtime.device import Device, Executable, KernelSource
from gemmsmith.targets import MAX_ACCESS_BYTES, Target

_ROUTING_TABLES = ("index", "counts", "offsets", "tokens", "positions", "weights", "sorted_weights")


@functools.lru_cache(maxsize=256)
def _source(write: Callable[..., None], target: Target, *form: Hashable) -> KernelSource:
    key = f"{target.id} {write.__name__} {form!r}"

    def build() -> ir.Kernel:
        with ir.building(write.__name__, target, AUXILIARY_THREADS) as builder:
            if target.dependent_launch:
                ir.await_earlier_kernels()
            write(*form)
        return builder.finish()

    return cached_source(key, target, build)


def _bound(
    device: Device, kernels: Mapping[str, KernelSource], groups: int, numbers: Mapping[str, int], tables: Sequence[str]
) -> Executable:
    if (largest := max(numbers.values())) > MAX_SIZE:
        raise Unsupported(f"{largest} rows or vectors are more than one launch can count; pass fewer tokens at a time")
    arguments: dict[str, Argument] = {**numbers, **{name: Ref(name) for name in tables}}
    steps = tuple(Launch(role, groups, arguments) for role in kernels if groups)
    return device.bind(kernels, Launches(steps, 0, 0))


def routing(device: Device, sizes: RoutingSizes, index_type: DType, weight_type: DType | None) -> Executable:
    kernels = {
        "count": _source(count_choices, device.target, index_type),
        "place": _source(place_choices, device.target, index_type, weight_type),
    }
    return _bound(device, kernels, sizes.groups, sizes.arguments, _ROUTING_TABLES)


def row_sums(
    device: Device, tokens: int, k: int, length: int, source: DType, result: DType, weights: DType | None
) -> Executable:
    width = math.gcd(length, MAX_ACCESS_BYTES // max(source.bytes, result.bytes))
    form = RowSum(source, result, weights, width, max(1, min(k, MOST_ROWS_IN_FLIGHT)))
    numbers = {"vectors": tokens * length // width, "row_vectors": length // width, "k": k}
    kernels = {"sum": _source(sum_rows, device.target, form)}
    groups = ceil_div(numbers["vectors"], AUXILIARY_THREADS)
    return _bound(device, kernels, groups, numbers, ("source", "positions", "weights", "out"))


def ungrouped_rows_clearing(device: Device, groups: int, rows: int, row_bytes: int) -> Executable:
    size = math.gcd(row_bytes, MAX_ACCESS_BYTES)
    workers = min(rows, device.chip.compute_units)
    numbers = {"groups": groups, "rows": rows, "row_vectors": row_bytes // size, "workers": workers}
    kernels = {"clear": _source(clear_ungrouped_rows, device.target, size)}
    return _bound(device, kernels, workers if row_bytes else 0, numbers, ("offsets", "out"))
