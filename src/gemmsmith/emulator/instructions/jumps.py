"""Reading the program counter, and jumping to or calling an address that was computed from it."""

import numpy as np

from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.decoder import U64, Decoder, implements
from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.memory import Array
from gemmsmith.emulator.steps import Run, Unit

CODE_BASE = 0x7F5A_0000_0000  # Where the code is loaded. A kernel that drops the high word goes astray.


def _return_address(d: Decoder) -> Run:
    """Write the address of the next instruction to the first operand."""
    if d.following is None:
        raise Fault("unsupported", f"{d.opcode} needs the code's addresses, which only a disassembly gives")
    write, address = d.scalar_result(0, U64), np.array([CODE_BASE + d.following], U64)
    return lambda c: write(c, address)


@implements("s_getpc_b64", "s_get_pc_i64")
def _get(d: Decoder) -> Run:
    return _return_address(d)


@implements("s_setpc_b64", "s_set_pc_i64")
def _jump(d: Decoder) -> Run:
    d.step.unit = Unit.BRANCH
    read = d.scalar(0, U64)
    return lambda c: read(c).astype(np.int64) - CODE_BASE


@implements("s_swappc_b64", "s_swap_pc_i64")
def _call(d: Decoder) -> Run:
    d.step.unit = Unit.BRANCH
    link, read, written = _return_address(d), d.scalar(1, U64), d.step.writes

    def run(c: Cohort) -> Array:
        addresses = read(c).astype(np.int64) - CODE_BASE
        link(c)
        c.undefined.suspects &= ~written
        return addresses

    return run
