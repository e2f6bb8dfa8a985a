"""Which bits depend on a register or an LDS byte that nothing has written.

Unwritten storage holds all ones here, and all zeros in an imagined twin run. Only the difference between the two, the
*doubt*, is kept, and only for registers that have any. An instruction that reads such a register runs once on each
set of values, so no opcode needs a rule of its own, and garbage that is masked, shifted out or never selected leaves
no doubt behind. A report is therefore a proof that the value depends on the garbage.
"""

from typing import TYPE_CHECKING

import numpy as np

from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.memory import Array
from gemmsmith.emulator.registers import EXEC_BITS, NULL, SCALARS, Register, name_of, numbers

if TYPE_CHECKING:
    from gemmsmith.emulator.cohort import Cohort
    from gemmsmith.emulator.steps import Step

POISON = 0xFFFFFFFF  # Also a NaN, in 16, 32 and 64 bits.


class Undefined:
    def __init__(self, registers: int) -> None:
        self.suspects = (1 << registers) - 1 ^ 1 << NULL
        self._known: dict[int, tuple[Array, str]] = {}  # Doubt and its origin. Other suspects were never written.

    def part(self, waves: Array) -> "Undefined":
        part = Undefined(0)
        part.suspects = self.suspects
        part._known = {n: (doubt[waves], why) for n, (doubt, why) in self._known.items() if self.suspects >> n & 1}
        return part

    def was_written(self, number: int) -> bool:
        return not self.suspects >> number & 1 or number in self._known

    def doubt(self, c: "Cohort", number: int) -> Array:
        if not self.suspects >> number & 1:
            return np.zeros_like(c.row(number))
        return self._known[number][0] if number in self._known else np.full_like(c.row(number), POISON)

    def doubt_bytes(self, c: "Cohort", source: Register) -> Array | None:
        """[wave, lane, byte], or None where there is no doubt."""
        if not source.bits & self.suspects:
            return None
        return np.stack([self.doubt(c, number) for number in numbers(source.bits)], axis=-1).view(np.uint8)

    def origin(self, bits: int, line: int) -> str:
        number = next(numbers(bits & self.suspects))
        if number in self._known:
            return self._known[number][1]
        return f"{name_of(number)}, which line {line} reads before anything has written it"

    def _set(self, number: int, doubt: Array, origin: str) -> None:
        if doubt.any():
            self._known[number] = doubt, origin
            self.suspects |= 1 << number
        else:
            self.suspects &= ~(1 << number)

    def loaded(self, c: "Cohort", result: Register, doubt: Array | None = None, origin: str = "") -> None:
        """A load has filled the active lanes of `result`, with this doubt for each [wave, lane, byte]."""
        if doubt is None and (c.active is None or result.file == "s" or not result.bits & self.suspects):
            self.suspects &= ~result.bits
            return
        for index, number in enumerate(numbers(result.bits)):
            new = np.uint32(0) if doubt is None else doubt.view(np.uint32)[..., index]
            why = origin or f"lanes of {name_of(number)} that were switched off when it was loaded"
            self._set(number, np.where(c.enabled, new, self.doubt(c, number)), why)

    def require(self, c: "Cohort", bits: int, what: str, line: int) -> None:
        """Fault if the registers hold any doubt in an active lane."""
        for number in numbers(bits & self.suspects):
            doubtful = self.doubt(c, number) != 0
            doubtful = doubtful & c.enabled if number >= SCALARS else doubtful
            if doubtful.any():
                raise c.place(Fault("uninitialised", f"{what} depends on {self.origin(1 << number, line)}"), doubtful)

    def run_twice(self, c: "Cohort", step: "Step") -> None:
        suspects = (step.reads | step.writes) & self.suspects
        origin = self.origin(step.reads & suspects or suspects, step.line)
        saved = {number: c.row(number).copy() for number in numbers(suspects | step.writes)}
        for number in numbers(suspects):
            c.row(number)[...] ^= self.doubt(c, number)
        step.run(c)
        twin = {number: c.row(number).copy() for number in numbers(step.writes)}
        for number, values in saved.items():
            c.row(number)[...] = values
        step.run(c)
        for number, values in twin.items():
            self._set(number, values ^ c.row(number), origin)
        self.require(c, step.writes & EXEC_BITS, "the EXEC mask", step.line)
