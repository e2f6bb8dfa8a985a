"""Bringing the two sums of each pair of columns to one thread."""

from dataclasses import replace

from gemmsmith import ir
from gemmsmith.ir import Fragment, Number, Value
from gemmsmith.problem.epilogue.columns import Columns
from gemmsmith.solution.epilogue.layouts import Pairing


def traded(first: Value, second: Value, mask: int) -> tuple[Value, Value]:
    """Of two lanes that differ in `mask`, the lower ends with both their firsts, and the upper with both seconds.

    Each has the lower lane's value first.
    """
    is_upper = (ir.lane_id() & mask).ne(0)
    received = ir.exchange_lanes(ir.select(is_upper, first, second), mask)
    return ir.select(is_upper, received, first), ir.select(is_upper, second, received)


def paired(sums: Fragment, pairing: Pairing) -> Fragment:
    """Return a fragment of places, each of whose elements is the two sums of a pair."""
    layout, columns, origin = pairing.places, Columns(pairing.step), dict(sums.origin)
    points = zip(sums.layout.offsets("m"), sums.layout.offsets("n"), strict=True)
    register_at = {point: register for register, point in enumerate(points)}
    other = {"m": 0, "n": pairing.step}  # From the register that is read first to the second.
    if pairing.lane_mask:
        is_upper = ir.lane_id() // pairing.lane_mask % 2
        other = {"m": 0, "n": 0, pairing.traded.axis: pairing.traded.step}
        origin = {axis: origin[axis] + is_upper * other[axis] for axis in "mn"}
        origin["n"] = origin["n"] - is_upper * pairing.step

    def element(register: int) -> Number:
        m = layout.offsets("m")[register]
        n = columns.at(layout.offsets("n")[register], 0, 0)
        (first,), (second,) = sums.element(register_at[m, n]), sums.element(register_at[m + other["m"], n + other["n"]])
        return traded(first, second, pairing.lane_mask) if pairing.lane_mask else (first, second)

    return replace(sums, layout=layout, origin={**origin, "n": pairing.place_of(origin["n"])}, element=element)
