"""Moving values between lanes, and between lanes and scalar registers."""

import numpy as np

from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.decoder import U32, U64, Decoder, Reader, Semantics, implements
from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.memory import Array
from gemmsmith.emulator.steps import Run

_ROW_MOVES = ("row_shl", "row_shr", "row_ror", "row_share", "row_newbcast", "row_xmask")
DPP_CONTROLS = frozenset(("quad_perm", *_ROW_MOVES, "row_mirror", "row_half_mirror", "row_bcast"))


def _dpp_sources(d: Decoder) -> Array:
    """Return the lane that each lane reads, or -1 for none."""
    lane = np.arange(d.lanes)
    row, place = lane & ~15, lane & 15
    if "quad_perm" in d.modifiers:
        quad = d.switches("quad_perm", largest=3)[:4]
        return np.add.outer(lane[::4], quad).ravel()
    if d.flag("row_mirror") or d.flag("row_half_mirror"):
        return lane ^ (15 if "row_mirror" in d.modifiers else 7)
    if "row_bcast" in d.modifiers:
        return row - 1 if d.choice("row_bcast", {"15": True, "31": False}, "") else np.where(lane > 31, 31, -1)
    name = next(name for name in _ROW_MOVES if name in d.modifiers)
    n = d.number(name, 0, 15)
    moves = {"row_shl": place + n, "row_shr": place - n, "row_ror": (place - n) & 15, "row_xmask": place ^ n}
    place = moves.get(name, np.full_like(place, n))
    return np.where((place >= 0) & (place < 16), row + place, -1)


def with_dpp(d: Decoder, semantics: Semantics) -> Run:
    """A lane with no live source gets 0 under bound_ctrl, and is otherwise switched off."""
    sources = _dpp_sources(d)
    lane = np.arange(d.lanes)
    zero_fills = d.flag("bound_ctrl")
    rows, banks = d.number("row_mask", 0, 15, 15), d.number("bank_mask", 0, 15, 15)
    unmasked = rows >> (lane // 16) & banks >> (lane // 4 % 4) & 1 == 1
    is_live = list[Array]()

    def exchange(read: Reader) -> Reader:
        if not d.is_vector(2 if "_co_" in d.opcode else 0 if "cmpx" in d.opcode and len(d.operands) == 2 else 1):
            raise Fault("bad operand", "the first source of a DPP instruction must be a vector register")
        return lambda c: np.where(is_live[0], np.broadcast_to(read(c), is_live[0].shape)[:, sources], 0)

    d.exchange, d.step.merges = exchange, True
    d.mark("dpp")
    inner = semantics(d)

    def run(c: Cohort) -> None:
        is_live[:], before = [(sources >= 0) & c.enabled[:, sources]], c.active
        c.active = c.enabled & unmasked & (is_live[0] | zero_fills)
        inner(c)
        c.active = before

    return run


def _lane_select(d: Decoder) -> Reader:
    d.mark("lane access")
    read = d.scalar(2)
    d.step.held = getattr(d.operand(2), "bits", 0)
    return lambda c: read(c) % c.lanes


@implements("v_readfirstlane_b32", "v_readlane_b32")
def _read_lane(d: Decoder) -> Run:
    d.mark("lane read")
    d.mark("lane access")
    write, first = d.scalar_result(0), d.register(1, "v", 1).first
    lane = _lane_select(d) if d.opcode == "v_readlane_b32" else lambda c: c.enabled.argmax(axis=1)
    return lambda c: write(c, c.v[first, np.arange(len(c)), lane(c)])


@implements("v_writelane_b32")
def _write_lane(d: Decoder) -> Run:
    first = d.register(0, "v", 1, written=True).first
    read = d.scalar(1)
    lane = _lane_select(d)
    d.step.merges = True

    def run(c: Cohort) -> None:
        c.v[first, np.arange(len(c)), lane(c)] = read(c)

    return run


@implements("v_mbcnt_lo_u32_b32", "v_mbcnt_hi_u32_b32")
def _count_lanes_below(d: Decoder) -> Run:
    below = (((1 << np.arange(d.lanes, dtype=U64)) - 1) >> (32 if "hi" in d.opcode else 0)).astype(U32)
    write, mask, start = d.result(0), d.source(1), d.source(2)
    return lambda c: write(c, np.bitwise_count(mask(c) & below) + start(c))


@implements("v_permlane16_b32", "v_permlanex16_b32")
def _permute_rows(d: Decoder) -> Run:
    lane = np.arange(d.lanes)
    write = d.result(0)
    read = d.source(1)
    low = d.words(2)
    high = d.words(3)
    d.register(1, "v", 1)
    row = lane & ~15 ^ (16 if "x16" in d.opcode else 0)
    reads_idle_lanes, zero_fills = d.switches("op_sel")[:2]
    old, d.step.merges = d.register(0, "v", 1, written=True).first, True

    def run(c: Cohort) -> None:
        places = (high(c).astype(U64) << 32 | low(c)) >> (4 * (lane & 15)).astype(U64) & 15
        sources = row + places.astype(int)
        is_live = np.take_along_axis(c.enabled, sources, axis=1) | bool(reads_idle_lanes)
        write(c, np.where(is_live, np.take_along_axis(read(c), sources, axis=1), 0 if zero_fills else c.v[old]))

    return run


@implements("v_permlane64_b32")
def _swap_halves(d: Decoder) -> Run:
    d.require(d.chip.generation >= 11 and d.lanes == 64)
    write, first, others = d.result(0), d.register(1, "v", 1).first, np.arange(64) ^ 32
    return lambda c: write(c, c.v[first][:, others])


@implements("v_permlane16_swap_b32", "v_permlane32_swap_b32")
def _swap_rows(d: Decoder) -> Run:
    """The upper lanes of the first register change places with the lower lanes of the second."""
    d.mark("dpp")
    distance, lane = int(d.opcode[10:12]), np.arange(d.lanes)
    d.require(distance < d.lanes)
    is_upper = lane & distance != 0
    read_a, read_b, write_a, write_b = d.words(0), d.words(1), d.result(0), d.result(1)

    def run(c: Cohort) -> None:
        a, b = read_a(c).copy(), read_b(c).copy()
        write_a(c, np.where(is_upper, b[:, lane ^ distance], a))
        write_b(c, np.where(is_upper, b, a[:, lane ^ distance]))

    return run
