"""gfx1250's `s_wait_xcnt`: an access that page-faults is run again, so its operands must outlive its translation.

These are the rules of LLVM's wait insertion. They hold once the kernel's `s_setreg` has let the hardware replay
several accesses together; before that it waits by itself.
"""

from collections.abc import Callable
from typing import NamedTuple

from gemmsmith.emulator.counters import Counters, Ticket
from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.registers import EXEC_BITS, first_name
from gemmsmith.emulator.steps import Step, Unit


class _Untranslated(NamedTuple):
    line: int
    ticket: Ticket
    operands: int


class Replay:
    def __init__(self) -> None:
        self._accesses: list[_Untranslated] = []  # All scalar, or all vector: a change of kind waits for the rest.
        self._operands = 0

    def copy(self) -> "Replay":
        twin = Replay()
        twin._keep(self._accesses)
        return twin

    def _keep(self, accesses: list[_Untranslated]) -> None:
        self._accesses, self._operands = list(accesses), 0
        for access in accesses:
            self._operands |= access.operands

    @property
    def _is_scalar(self) -> bool:
        return bool(self._accesses) and self._accesses[0].ticket.queue == "scalar"

    def wait(self, left: int) -> None:
        if not (left and self._is_scalar):  # Scalar addresses are translated in any order.
            self._keep(self._accesses[-left:] if left else [])

    def _forget_through(self, is_translated: Callable[[_Untranslated], bool]) -> None:
        if translated := [index for index, access in enumerate(self._accesses) if is_translated(access)]:
            self._keep(self._accesses[translated[-1] + 1 :])

    def issue(self, step: Step, counters: Counters) -> None:
        """Call it once the step has run."""
        is_vector, is_scalar = step.unit is Unit.MEMORY, step.unit is Unit.SCALAR_LOAD
        if (
            step.unit is Unit.BRANCH
            or "drains" in step.traits
            or ((is_vector or is_scalar) and is_scalar != self._is_scalar)
        ):
            self._keep([])
        if "atomic" in step.traits:
            self._forget_through(lambda access: counters.is_finished(access.ticket))
            if self._accesses:
                detail = f"a replay of line {self._accesses[-1].line} would repeat this atomic; it needs s_wait_xcnt 0"
                raise Fault("missing wait", detail)
        elif step.writes & self._operands and is_vector:  # Its own address is translated after theirs.
            self._forget_through(lambda access: bool(access.operands & step.writes))
        elif step.writes & self._operands:
            self._forget_through(lambda access: counters.is_finished(access.ticket))
            if clash := step.writes & self._operands:
                line = next(access.line for access in reversed(self._accesses) if access.operands & clash)
                detail = f"{first_name(clash)} is overwritten while line {line} may be replayed; it needs s_wait_xcnt"
                raise Fault("missing wait", detail)
        if is_scalar or "translates" in step.traits:
            operands = step.reads | (EXEC_BITS if is_vector else 0)
            self._accesses.append(_Untranslated(step.line, counters.newest, operands))
            self._operands |= operands
