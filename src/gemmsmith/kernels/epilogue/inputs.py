"""Loading what an epilogue reads besides the sums."""

from collections.abc import Mapping, Sequence

from gemmsmith import ir
from gemmsmith.ir import Number, Value
from gemmsmith.kernels.access import TileAccess, numbers_in
from gemmsmith.problem import DType, dtypes
from gemmsmith.problem.epilogue.columns import part_name
from gemmsmith.problem.epilogue.program import Program


class Inputs:
    """The loaded vectors of the epilogue's input tensors."""

    def __init__(self, program: Program, accesses: Mapping[str, TileAccess], type: ir.Type) -> None:
        self.accesses, self.type = accesses, type
        self.parts = {name: program.columns_of(name).parts for name in accesses}
        self.loaded: dict[tuple[str, int], Value] = {}

    def _places(self, name: str, register: int) -> list[tuple[int, int]]:
        """Return the vector, and the position in it, of each part."""
        parts = self.parts[name]
        return self.accesses[name].vectors.place[register * parts : (register + 1) * parts]

    def request(self, registers: Sequence[int], keep: Sequence[int]) -> None:
        """Load what the registers to `keep` need now, and start the slow loads for those that follow."""
        before, self.loaded = self.loaded, {}
        for name, access in self.accesses.items():
            needed = keep if access.is_near else (*keep, *registers)
            wanted = (vector for register in needed for vector, _ in self._places(name, register))
            for vector in dict.fromkeys(wanted):
                self.loaded[name, vector] = before[name, vector] if (name, vector) in before else access.load(vector)

    def at(self, register: int) -> dict[str, Number]:
        return {
            part_name(name, part): _number(self.loaded[name, vector], position, access.view.tensor.dtype, self.type)
            for name, access in self.accesses.items()
            for part, (vector, position) in enumerate(self._places(name, register))
        }


def _number(vector: Value, position: int, dtype: DType, type: ir.Type) -> Number:
    if dtype in (dtypes.U8, dtypes.BOOL):
        return (ir.convert((ir.extract(vector, position // 4) >> (8 * (position % 4))) & 0xFF, type),)
    if dtype is dtypes.I64:  # The low word is taken as signed, so that a small negative number is all in it.
        low, high = ir.extract(vector, 2 * position), ir.extract(vector, 2 * position + 1)
        return (ir.fma(ir.convert(high + (low >> 31), type), 2.0**32, ir.convert(low, type)),)
    return tuple(ir.convert(part, type) for part in numbers_in(vector, position, dtype))
