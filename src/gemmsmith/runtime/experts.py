"""The launches of the kernels round a layer of experts. Each takes dense arrays under the names that its kernel has."""

import math

from gemmsmith.arithmetic import ceil_div
from gemmsmith.kernels.description import AUXILIARY_THREADS
from gemmsmith.kernels.experts.routing import RoutingSizes, count_choices, place_choices
from gemmsmith.kernels.experts.sums import MOST_ROWS_IN_FLIGHT, RowSum, clear_ungrouped_rows, sum_rows
from gemmsmith.problem import DType
from gemmsmith.runtime.device import Device, Executable
from gemmsmith.runtime.tables import bound, source_of
from gemmsmith.targets import MAX_ACCESS_BYTES

_ROUTING_TABLES = ("index", "counts", "offsets", "tokens", "positions", "weights", "sorted_weights")


def routing(device: Device, sizes: RoutingSizes, index_type: DType, weight_type: DType | None) -> Executable:
    kernels = {
        "count": source_of(count_choices, device.target, index_type),
        "place": source_of(place_choices, device.target, index_type, weight_type),
    }
    return bound(device, kernels, sizes.groups, sizes.arguments, _ROUTING_TABLES)


def row_sums(
    device: Device, tokens: int, k: int, length: int, source: DType, result: DType, weights: DType | None
) -> Executable:
    width = math.gcd(length, MAX_ACCESS_BYTES // max(source.bytes, result.bytes))
    form = RowSum(source, result, weights, width, max(1, min(k, MOST_ROWS_IN_FLIGHT)))
    numbers = {"vectors": tokens * length // width, "row_vectors": length // width, "k": k}
    kernels = {"sum": source_of(sum_rows, device.target, form)}
    groups = ceil_div(numbers["vectors"], AUXILIARY_THREADS)
    return bound(device, kernels, groups, numbers, ("source", "positions", "weights", "out"))


def ungrouped_rows_clearing(device: Device, groups: int, rows: int, row_bytes: int) -> Executable:
    size = math.gcd(row_bytes, MAX_ACCESS_BYTES)
    workers = min(rows, device.chip.compute_units)
    numbers = {"groups": groups, "rows": rows, "row_vectors": row_bytes // size, "workers": workers}
    kernels = {"clear": source_of(clear_ungrouped_rows, device.target, size)}
    return bound(device, kernels, workers if row_bytes else 0, numbers, ("offsets", "out"))
