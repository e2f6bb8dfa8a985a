"""Storing a tile under the next one's multiplies, for `store_in_loop`.

Between two tiles the tensor cores stand idle, mostly while boxes of results queue for a wave's two buffers, and every
SM sends its tile to L2 at the same moment. Rounded results take few registers: 64 beside 128 sums. So the epilogue
leaves as many boxes there as fit, and the next main loop stores one after every few chunks.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.ir import Operand, Value, Var
from gemmsmith.kernels.epilogue.kept_place import KeptPlace
from gemmsmith.kernels.specialized.bulk_stores import Box, OutputBoxes, Staging, WavePlace


class _Held(NamedTuple):
    box: Box
    pieces: list[Var]


class HeldStores:
    """The last boxes of the tile that a wave has finished, and where they belong."""

    def __init__(self, staging: Staging, outputs: Sequence[OutputBoxes]) -> None:
        g = staging.g
        self.staging, self.interval, self.is_holding = staging, g.solution.store_interval, ir.variable(False)
        self.place = KeptPlace(g.kernel_type)
        boxes = sorted((box for output in outputs for box in output.boxes), key=lambda box: box.number)
        while sum(box.words for box in boxes) > g.held_words:
            del boxes[0]
        self.held = [_Held(box, [ir.variable(box.piece_type) for _ in box.pieces]) for box in boxes]

    def begin_tile(self, place: WavePlace) -> None:
        self.place.set(place.product, place.corner)
        self.is_holding.set(True)

    def store(self, box: Box, pieces: Sequence[Value], place: WavePlace) -> None:
        """Keep this box if it has registers, and otherwise store it now."""
        if not (own := [held for held in self.held if held.box is box]):
            return self.staging.store(box, pieces, place)
        for variable, piece in zip(own[0].pieces, pieces, strict=True):
            variable.set(piece)
        return None

    def hold_nothing(self) -> None:
        """Another part of K stores this tile. Setting the registers tells ptxas that they were free meanwhile."""
        self.is_holding.set(False)
        for held in self.held:
            for variable in held.pieces:
                variable.set(ir.constant(0, variable.type))

    def after_chunk(self, chunk: Value) -> None:
        with ir.when(self.is_holding & (chunk < len(self.held) * self.interval)):
            for turn, held in enumerate(self.held):
                with ir.when(chunk.eq(turn * self.interval)):
                    self._release(held)

    def flush(self, chunks: Operand) -> None:
        """Store the boxes whose turn did not come in that many chunks."""
        with ir.when(self.is_holding & (ir.as_value(chunks) <= (len(self.held) - 1) * self.interval)):
            for turn, held in enumerate(self.held):
                with ir.when(ir.as_value(chunks) <= turn * self.interval):
                    self._release(held)

    def _release(self, held: _Held) -> None:
        place = WavePlace(*self.place.get())
        self.staging.store(held.box, [ir.snapshot(piece) for piece in held.pieces], place)
