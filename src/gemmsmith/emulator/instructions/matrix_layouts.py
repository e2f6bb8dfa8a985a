"""Where the matrix instructions keep each element, as indices into a wave's [lane, slot] array.

Slots are element-sized and packed upward from bit 0 of the first register. With M rows, B blocks, G = lanes / (M B)
groups of lanes, and `/` rounding down:

    A[b][i][k] is in lane i + M (b + B (k / c % G)), slot k % c + c (k / (c G)); B[b][k][j] likewise
    D[i][j]    is in lane j + M (i / r % G),         slot i % r + r (i / (r G))

The blocks of D fill the lanes that one block leaves free, and then follow each other in the registers.
A product of 32 rows by 16 columns is two of 16 by 16, stacked: the second A and D follow the first in the registers.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from gemmsmith.emulator.chips import Chip
from gemmsmith.emulator.memory import Array


class Shape(NamedTuple):
    size: int
    depth: int
    blocks: int
    groups: int  # Of lanes, among which K is shared.
    stacked: int = 1


class SparseRuns(NamedTuple):
    """c for A's kept values and for their positions, both counted in kept values, and for B."""

    kept: int
    positions: int
    dense: int


def factor_run(chip: Chip, bits: int, shape: Shape) -> int:
    """c: how many consecutive k one lane holds."""
    if chip.generation == 12 and bits == 16:
        return 4
    if chip.generation == 12.5:
        return {32: 2, 16: 8, 8: 8 if shape.depth == 64 else 16}.get(bits, 32)
    return min(shape.depth // shape.groups, 16) if bits == 8 else shape.depth // shape.groups


def sparse_runs(chip: Chip, bits: int, shape: Shape) -> SparseRuns:
    """Return the runs as in rocjitsu, AMD's own emulator, up to an order of k that all three operands share.

    On gfx950 a lane's part of B can be two runs of 128 bits, and then A's values meet k of other lanes. On gfx1250 it
    is the positions that are not beside their values.
    """
    slots = shape.depth // shape.groups
    if chip.cdna:
        return SparseRuns(slots // 2, slots // 2, min(slots, 128 // bits))
    if chip.generation == 12.5:
        return SparseRuns(slots // 4, slots // 2, slots // 2)
    run = 8 if bits == 16 else slots
    return SparseRuns(run // 2, run // 2, run)


def result_run(chip: Chip, bits: int) -> int:
    """r: how many consecutive rows one lane holds."""
    return 8 if chip.generation >= 12 else 1 if chip.generation == 11 or bits == 64 else 4


@cache
def factor_places(shape: Shape, run: int) -> Array:
    """[block, row, k]."""
    size, depth, blocks, groups, stacked = shape
    part, b, i, k = np.ogrid[:stacked, :blocks, :size, :depth]
    lane, slot = i + size * (b + blocks * (k // run % groups)), k % run + run * (k // (run * groups))
    places: Array = (lane * stacked + part) * (depth // groups) + slot
    return places.reshape(-1, size, depth)


@cache
def result_elements(size: int, blocks: int, lanes: int, run: int) -> Array:
    """Return the inverse: for each [slot, lane], which element of [block, row, column] it holds."""
    side_by_side = max(1, lanes * run // size**2)
    groups = lanes // (size * side_by_side)
    b, i, j = np.ogrid[:blocks, :size, :size]
    lane = j + size * (b % side_by_side + side_by_side * (i // run % groups))
    slot = i % run + run * (i // (run * groups)) + b // side_by_side * (size // groups)
    return np.argsort((slot * lanes + lane).ravel()).reshape(-1, lanes)


def in_wide_wave(elements: Array) -> Array:
    """On gfx12, lanes 32 to 63 take the later half of the slots that a wave of 32 has."""
    return np.concatenate(np.split(elements, 2), axis=1)
