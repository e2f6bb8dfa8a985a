"""The largest magnitude of each block of a tile: first within a thread, then a wave, then the work-group.

Every size in the layout and in a block is a power of two.
"""

import functools
from collections.abc import Mapping, Sequence

from gemmsmith import ir
from gemmsmith.ir import F32, Value
from gemmsmith.targets import Layout

Corner = tuple[int, ...]  # Of a block, from the thread's origin, along each axis of the block in turn.


def corners(layout: Layout, block: Mapping[str, int]) -> list[Corner]:
    """Return, for each register, the block that it lies in."""
    along = ([offset // size * size for offset in layout.offsets(axis)] for axis, size in block.items())
    return list(zip(*along, strict=True))


def sharing_bits(layout: Layout, block: Mapping[str, int]) -> list[int]:
    """Return the bits of a thread's number that lead to other threads of the same blocks."""
    bits = (1 << place for place in range(layout.threads.bit_length() - 1))
    return [bit for bit in bits if all(layout.origin(axis, bit) < size for axis, size in block.items())]


def thread_peaks(layout: Layout, block: Mapping[str, int], values: Sequence[Value]) -> dict[Corner, Value]:
    peaks: dict[Corner, Value] = {}
    for corner, value in zip(corners(layout, block), values, strict=True):
        magnitude = ir.unary("fabs", value)
        peaks[corner] = ir.maximum(peaks[corner], magnitude) if corner in peaks else magnitude
    return peaks


def thread_reaches(layout: Layout, block: Mapping[str, int], values: Sequence[Value]) -> dict[Corner, Value]:
    """Return how far each block reaches above zero and below it, under its corner and then +1 or -1."""
    reaches: dict[Corner, Value] = {}
    for corner, value in zip(corners(layout, block), values, strict=True):
        for sign, signed in ((1, value), (-1, -value)):
            reaches[*corner, sign] = ir.maximum(signed, reaches.get((*corner, sign), 0.0))
    return reaches


def block_peaks(layout: Layout, block: Mapping[str, int], own: Mapping[Corner, Value]) -> dict[Corner, Value]:
    """Return the blocks' peaks, from each thread's `own` peaks. Every thread of the work-group must call this."""
    lanes = ir.current().target.lanes
    bits = sharing_bits(layout, block)
    peaks = dict(own)
    for bit in (bit for bit in bits if bit < lanes):
        peaks = {corner: ir.maximum(peak, ir.exchange_lanes(peak, bit)) for corner, peak in peaks.items()}
    partners = [0]
    for bit in (bit for bit in bits if bit >= lanes):
        partners += [partner | bit for partner in partners]
    if len(partners) == 1:
        return peaks
    plane, thread = 4 * layout.threads, ir.thread_id()
    buffer = ir.shared(f"peaks of {dict(block)}", len(peaks) * plane)
    for index, peak in enumerate(peaks.values()):
        ir.store_shared(buffer, thread * 4 + index * plane, ir.extract(peak, 0), 4)
    ir.barrier()
    for index, corner in enumerate(peaks):
        words = (ir.load_shared(buffer, (thread ^ partner) * 4 + index * plane, 4) for partner in partners[1:])
        peaks[corner] = functools.reduce(ir.maximum, (ir.extract(word, 0, F32) for word in words), peaks[corner])
    return peaks
