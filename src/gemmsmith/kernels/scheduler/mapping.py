"""Orders of visiting tiles and K that are kind to caches and memory channels."""

from dataclasses import dataclass

from gemmsmith import ir
from gemmsmith.ir import Operand, Value
from gemmsmith.solution import Solution


@dataclass(frozen=True)
class Divisor:
    """A run-time divisor. With the host's multiplier, dividing takes three instructions rather than twenty."""

    value: Value
    multiplier: tuple[Value, Value] | None = None  # As `schedule.divisor_arguments` makes it.

    @staticmethod
    def named(name: str) -> "Divisor":
        return Divisor(ir.param(name), (ir.param(f"{name}.magic"), ir.param(f"{name}.shift")))

    @staticmethod
    def either(condition: Value, a: "Divisor", b: "Divisor") -> "Divisor":
        value = ir.select(condition, a.value, b.value)
        if not (a.multiplier and b.multiplier):
            return Divisor(value)
        magic, shift = (ir.select(condition, x, y) for x, y in zip(a.multiplier, b.multiplier, strict=True))
        return Divisor(value, (magic, shift))

    def quotient(self, x: Value) -> Value:
        return ir.mulhi(x << 1, self.multiplier[0]) >> self.multiplier[1] if self.multiplier else x // self.value

    def ceiling(self, x: Value) -> Value:
        return self.quotient(x + self.value - 1)

    def divmod(self, x: Value) -> tuple[Value, Value]:
        quotient = self.quotient(x)
        return quotient, x - quotient * self.value


@dataclass(frozen=True)
class Bands:
    """Tiles in bands along N, each walked down M; or if `flipped`, the reverse.

    With a width of 2 and three tiles each way: (0,0) (0,1) (1,0) (1,1) (2,0) (2,1), then (0,2) (1,2) (2,2).
    """

    flipped: Value
    length: Value
    tiles: Divisor  # In each full band.
    width: Divisor
    full: Value  # The number of full bands. One narrower band may follow them.
    last_width: Divisor

    @staticmethod
    def from_host() -> "Bands":
        tiles, width, last_width = map(Divisor.named, ("band_tiles", "band_width", "last_band_width"))
        return Bands(ir.param("mapping") < 0, ir.param("band_length"), tiles, width, ir.param("full_bands"), last_width)

    @staticmethod
    def over(tiles_m: Value, tiles_n: Value) -> "Bands":
        """Return the bands for a group, whose size only the device knows."""
        mapping = ir.param("mapping")
        length, breadth = ir.select(mapping < 0, tiles_n, tiles_m), ir.select(mapping < 0, tiles_m, tiles_n)
        width = Divisor(ir.maximum(ir.minimum(ir.maximum(mapping, -mapping), breadth), 1))
        full, rest = width.divmod(breadth)
        tiles, last_width = (Divisor(ir.maximum(count, 1)) for count in (width.value * length, rest))
        return Bands(mapping < 0, length, tiles, width, full, last_width)

    def tile(self, index: Value, *, serpentine: bool) -> dict[str, Value]:
        band, within = self.tiles.divmod(index)
        along, across = Divisor.either(band < self.full, self.width, self.last_width).divmod(within)
        across = across + band * self.width.value
        if serpentine:
            along = ir.select((band & 1).eq(1), self.length - 1 - along, along)
        return {"m": ir.select(self.flipped, across, along), "n": ir.select(self.flipped, along, across)}


def by_chiplet(worker: Value, workers: Value, solution: Solution) -> Value:
    """Renumber workers, which hardware deals round-robin, so that each chiplet's are consecutive.

    Those past the last whole round keep their numbers, except under Stream-K, where they join their chiplets.
    """
    chiplets, group = solution.chiplets, solution.chiplet_group
    if chiplets == 1:
        return worker
    first: Operand = worker // group * group if group else 0
    count = ir.minimum(workers - first, group) if group else workers
    round, chiplet = (worker - first) // chiplets, (worker - first) % chiplets
    renumbered = first + round + chiplet * (count // chiplets)
    if solution.stream_k:
        return renumbered + ir.minimum(chiplet, count % chiplets)
    return ir.select(round < count // chiplets, renumbered, worker)


def staggered_start(solution: Solution, element_bytes: int, identity: Operand, chunks: Value) -> Value:
    """Return the chunk at which a work-group enters K. The number of distinct starts halves until they all fit."""
    shift = (max(1, -(-solution.stagger_stride // (solution.tile_k * element_bytes))) - 1).bit_length()
    mask: Operand = 0
    for starts in (1 << bit for bit in range(1, solution.stagger.bit_length())):
        mask = ir.select(chunks >= starts << shift, starts - 1, mask)
    return (ir.as_value(identity) & mask) << shift
