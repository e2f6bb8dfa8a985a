"""How the columns of a tensor line up with those that an epilogue works on.

An epilogue is evaluated once for each row and *place*. Ordinarily a place is a column. A function such as SwiGLU
takes two columns at once, and then a place is a pair, whose two *parts* lie some distance apart. Of eight columns:

    pairs=1         0 0'  1 1'  2 2'  3 3'        acc[..., 0::2] and acc[..., 1::2]
    pairs=2         0 1 0' 1'   2 3 2' 3'         the halves of each head of four, as RoPE takes them
    pairs=HALVES    0 1 2 3     0' 1' 2' 3'       numpy.split(acc, 2, axis=-1)

Each tensor has its own order, so a function can read halves and write alternating columns.
"""

from dataclasses import dataclass
from typing import Any

from gemmsmith.arithmetic import is_power_of_two
from gemmsmith.errors import InvalidInput

HALVES = -1
MOST_STEP_IN_PLACE = 128


def gathers(pairs: int) -> bool:
    """Say whether the product's paired columns must be brought into one tile, since no tile holds both as they lie."""
    return pairs != 0 and not (0 < pairs <= MOST_STEP_IN_PLACE and is_power_of_two(pairs))


def part_name(name: str, part: int) -> str:
    """Return what expressions call one part of a tensor: "acc" and "acc.1"."""
    return f"{name}.{part}" if part else name


@dataclass(frozen=True)
class Columns:
    pairs: int = 0  # From a column to its partner, or 0 if a place is one column.
    period: int = 0  # An input repeats after this many places, as one head's table serves every head.

    def __post_init__(self) -> None:
        if self.pairs < HALVES or self.period < 0 or (self.period and (self.pairs < 0 or self.period % self.run)):
            raise InvalidInput(f"columns cannot be paired {self.pairs} apart with a period of {self.period}")

    @property
    def parts(self) -> int:
        return 2 if self.pairs else 1

    @property
    def run(self) -> int:
        """The places that lie side by side before their partners do, where that is fixed."""
        return max(self.pairs, 1)

    def width(self, places: int) -> int:
        """Return the tensor's own number of columns."""
        return (self.period or places) * self.parts

    def at(self, place: Any, part: Any, places: Any) -> Any:
        """Return the column of one part of a place. The arguments may be ints, arrays or IR values."""
        if self.period:
            place = place % self.period
        if self.pairs == HALVES:
            return place + part * places
        return place + (place // self.pairs + part) * self.pairs if self.pairs else place
