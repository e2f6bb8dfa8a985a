"""How the transposing reads of LDS, and the transposing loads of global memory, deal elements among the lanes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.decoder import Decoder
from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.instructions.widths import Load, Width, loader
from gemmsmith.emulator.memory import Array


class Transpose(NamedTuple):
    size: int  # Bytes for each lane.
    element: int  # Bytes.
    source: Callable[[Array, Array], tuple[Array, Array]]  # The lane and element that element e of lane l comes from.


HALVES_OF_WAVE64 = Transpose(8, 2, lambda lane, e: ((lane & ~15) + 4 * e + lane % 16 // 4, lane % 4))
BYTES_OF_WAVE64 = Transpose(8, 1, lambda lane, e: ((lane & ~15) + 2 * e + lane % 16 // 8, lane % 8))
HALVES_OF_WAVE32 = Transpose(16, 2, lambda lane, e: ((lane & ~7) + e, lane % 8))
BYTES_OF_WAVE32 = Transpose(8, 1, lambda lane, e: ((lane & ~15) + lane % 16 // 8 * 4 + e % 4 + e // 4 * 8, lane % 8))


def transposing_loader(d: Decoder, transpose: Transpose) -> Load:
    """Return what fills the first operand from the vectors that the lanes have read."""
    size, element, source = transpose
    lane, byte = np.ogrid[: d.lanes, :size]
    source_lane, source_element = source(lane, byte // element)
    places = source_lane * size + source_element * element + byte % element
    load = loader(d, 0, Width(size))

    def transposed(data: Array) -> Array:
        moved: Array = data.reshape(len(data), -1).take(places, axis=1)
        return moved

    def load_transposed(c: Cohort, data: Array, doubt: Array | None) -> None:
        if c.active is not None:
            raise c.place(Fault("bad operand", "a transposing read needs every lane to be on"), ~c.active)
        load(c, transposed(data), None if doubt is None else transposed(doubt))

    return load_transposed
