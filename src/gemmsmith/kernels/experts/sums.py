"""Summing each token's rows, and clearing the rows that no group has.

    out[token] = sum over j of weights[token, j] * source[positions[token, j]]

The terms are added in the order of j, in f32 or f64, and a position of -1 adds nothing. A thread has one vector of
one token. Arguments: "vectors" in all, "row_vectors" in a row, "k", and the addresses of the four dense tables.
"""

from dataclasses import dataclass

from gemmsmith import ir
from gemmsmith.ir import I32, I64
from gemmsmith.kernels.description import AUXILIARY_THREADS
from gemmsmith.kernels.tables import entry
from gemmsmith.problem import DType

MOST_ROWS_IN_FLIGHT = 8


@dataclass(frozen=True)
class RowSum:
    """What the summing kernel is compiled for."""

    source: DType
    result: DType
    weights: DType | None
    width: int  # The elements of a vector.
    in_flight: int  # The rows that are loaded together.


def sum_rows(form: RowSum) -> None:
    vector, k = ir.group_id() * AUXILIARY_THREADS + ir.thread_id(), ir.param("k")
    exists, token = vector < ir.param("vectors"), vector // ir.param("row_vectors")
    within = vector - token * ir.param("row_vectors")
    type = ir.register_type(form.source)
    size = form.width * form.source.bytes
    totals = [ir.variable(ir.constant(0, type), uniform=False) for _ in range(form.width)]
    for first in ir.counted(k, step=form.in_flight):
        choices = [(token * k + first + ahead, exists & (first + ahead < k)) for ahead in range(form.in_flight)]
        rows = [ir.load(entry("positions", choice, is_asked), 4, cache="constant") for choice, is_asked in choices]
        terms = []
        for (choice, is_asked), row in zip(choices, rows, strict=True):
            is_taken = is_asked & (row >= 0)
            weight_size = form.weights.bytes if form.weights else 0
            place = ir.widen(row) * ir.widen(ir.param("row_vectors")) + ir.widen(within)
            stored = ir.load(entry("weights", choice, is_taken, weight_size), weight_size) if form.weights else None
            terms.append((ir.load(entry("source", place, is_taken, size), size, cache="streaming"), stored))
        for values, stored in terms:  # Every load has started before any is waited for.
            weight = ir.constant(1.0, type)
            if form.weights and stored is not None:
                weight = ir.convert(ir.unpack(stored, 0, form.weights), type)
            for element, total in enumerate(totals):
                total.set(ir.fma(ir.unpack(values, element, form.source), weight, total))
    results = [ir.convert(total, ir.register_type(form.result)) for total in totals]
    size = form.width * form.result.bytes
    ir.store(entry("out", vector, exists, size), ir.pack(results, form.result), size)


def clear_ungrouped_rows(size: int) -> None:
    """Zero the rows of "out" from the largest of "offsets" on, in vectors of `size` bytes.

    Arguments: "groups", "rows", "row_vectors", and "workers", which is how many work-groups deal the rows.
    """
    last = ir.variable(0)
    for group in ir.counted(ir.param("groups")):  # Products clamp offsets that fall, so the last may not be the end.
        last.set(ir.maximum(last, ir.load_uniform(ir.param("offsets", I64) + ir.widen(group) * 4, I32)))
    first = ir.minimum(last, ir.param("rows")) + ir.group_id()
    length = ir.param("row_vectors")
    zeros = ir.constant(0, ir.words(max(1, size // 4)))
    for row in ir.counted(ir.param("rows"), start=first, step=ir.param("workers")):
        for start in ir.counted(length, step=AUXILIARY_THREADS):
            within = start + ir.thread_id()
            place = ir.widen(row) * ir.widen(length) + ir.widen(within)
            ir.store(entry("out", place, within < length, size), zeros, size)
