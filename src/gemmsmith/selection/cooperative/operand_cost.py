"""What one chunk of K moves in the cooperative loop, and what its threads compute besides the multiplies."""

import math
from typing import NamedTuple

from gemmsmith.problem.dtypes import E2M1, E8M0
from gemmsmith.problem.weights import rounds_scales
from gemmsmith.solution import CooperativeGeometry

# Vector instructions for each element, counted in gfx942's main loops.
_WIDENING, _EXPANDING = 5, 4


class Traffic(NamedTuple):
    loaded_bytes: float
    loads: float  # By whole waves. A copy engine needs none.
    read_bytes: float  # From shared memory, counting every worker's reads.


def traffic(g: CooperativeGeometry) -> Traffic:
    solution, loaded, loads, read = g.solution, 0.0, 0.0, 0.0
    for name, plan in g.operands.items():
        axis = plan.axis
        units = math.prod(g.stored_extent(name, each) for each in (axis, "k")) * solution.shared_parts
        loaded += units * g.kernel_type.tensors[name].dtype.bytes
        loads += 0 if plan.by_engine else units / g.load_width(name) / g.target.lanes
        held = units / plan.density if plan.is_widened else units
        read += held * plan.shared_type.bytes * _sharers(g, axis)
    return Traffic(loaded, loads, read)


def multiply_cycles(g: CooperativeGeometry, moved: Traffic) -> float:
    """Return the cycles of one pipe that a chunk's multiplies take."""
    solution, instruction, lanes = g.solution, g.instruction, g.target.lanes
    each = instruction.m * instruction.n * instruction.k * instruction.blocks * max(1, lanes // instruction.d.threads)
    multiplies = solution.tile_m * solution.tile_n * solution.tile_k * g.kernel_type.acc_type.parts**2 / each
    # Multiply-adds take every issue slot, so each read, and each load with its address, holds them up.
    slots = moved.read_bytes / (16 * lanes) + 3 * moved.loads if instruction.d.threads == 1 else 0
    return float(multiplies * instruction.cycles + slots)


def _sharers(g: CooperativeGeometry, axis: str) -> int:
    return g.solution.workers_n if axis == "m" else g.solution.workers_m


def _decoding(g: CooperativeGeometry, side: str) -> float:
    """Vector instructions for each element that a lane dequantises."""
    stored, scales = (g.kernel_type.tensors[name].dtype for name in (side, f"{side}_scales"))
    to = g.kernel_type.factor_types["ab".index(side)]
    if stored in g.target.scaled_unpacks and scales is E8M0:
        return 0.7
    if to in g.target.pair_arithmetic and rounds_scales(stored, scales):
        return 2
    return 5 if to in g.target.packs or stored is E2M1 else 8


def decoding_cycles(g: CooperativeGeometry) -> float:
    """Return the cycles of one vector pipe, to widen, expand and scale what the instruction cannot take as it is."""
    solution, operations = g.solution, 0.0
    for side in "ab" if g.kernel_type.is_encoded else ():
        plan = g.operands[side]
        elements = solution.tile(plan.axis) * solution.tile_k
        if side in g.decodes:
            operations += elements * _decoding(g, side) * _sharers(g, plan.axis)
        if g.kernel_type.tensors[side].dtype is not plan.shared_type:
            operations += elements * _WIDENING
        if g.expands and side == g.kernel_type.sparse:
            operations += elements * _EXPANDING * _sharers(g, plan.axis)
    if g.promotes:
        varying = sum(not g.operands[name].has_one_row for name in g.scales)
        each = max(1, varying) * (2 if any(scales.is_halved for scales in g.scales.values()) else 1)
        operations += solution.tile_m * solution.tile_n * solution.tile_k / g.step_k * each
    return operations / (16 if g.target.lanes == 64 else 32)  # A wave of 64 takes four cycles.
