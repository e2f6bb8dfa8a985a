"""Register allocation. Nothing spills to memory: a GEMM that does is not worth running.

The longest lives are placed first, which packs them at the bottom of the file and leaves one gap for the
short ones. When scalar registers run out, some are parked in lanes. When vector registers do, values that
only memory and matrix instructions touch move to spare accumulator registers.

Where there are several banks of vector registers, a kernel that outgrows the first has the factors and sums of its
matrix instructions placed last. All else then shares a bank, and few instructions need to switch.
"""

from dataclasses import replace

from gemmsmith.backends.amdgpu.machine import BANK_REGISTERS, FILE_NAMES, Inst, Program, Ref, Reg, Unit
from gemmsmith.backends.amdgpu.registers.lives import Life, find_lives
from gemmsmith.backends.amdgpu.registers.occupancy import register_budget
from gemmsmith.backends.amdgpu.registers.spill import spill_scalars
from gemmsmith.errors import Unsupported

SPILL_MARGINS = (10, 24, 48)  # Left free for values on their way to and from lanes, and for gaps between tuples.


class OutOfRegisters(Unsupported):
    def __init__(self, file: str = "v", limit: int = 0) -> None:
        super().__init__(
            f"the kernel needs more than the {max(limit, 0)} {FILE_NAMES[file]} registers that it can have; "
            "use a smaller tile, a shorter tile_k, wider loads or less prefetch"
        )

    def __reduce__(self) -> tuple[object, ...]:
        return Unsupported, self.args


class _File:
    def __init__(self, name: str, limit: int) -> None:
        self.name, self.limit, self.used, self.hint = name, limit, 0, 0
        self.busy = [0] * max(limit, 0)  # For each register, a bit for each instruction at which it is taken.

    def place(self, reg: Reg, life: Life) -> bool:
        during, size, busy = life.bits, reg.size, self.busy
        align = 1 if size == 1 else 4 if self.name == "s" and size > 2 else 2
        if reg.fixed:
            orders = [range(reg.index, min(reg.index + 1, self.limit))]
        else:  # Short lives take turns, so that neighbouring instructions seldom share a register.
            hint = self.hint // align * align if life.end - life.start < 16 else self.used
            orders = [range(hint, self.used - size + 1, align), range(0, self.limit - size + 1, align)]
        for order in orders:
            for index in order:
                if busy[index] & during or index % BANK_REGISTERS + size > BANK_REGISTERS:
                    continue
                if size == 1 or not any(busy[index + word] & during for word in range(1, size)):
                    reg.index, self.hint, self.used = index, index, max(self.used, index + size)
                    for word in range(size):
                        busy[index + word] |= during
                    return True
        return False


def _longest_first(lives: dict[Reg, Life], file: str) -> list[tuple[Reg, Life]]:
    def rank(entry: tuple[Reg, Life]) -> tuple[bool, int, int]:
        return not entry[0].fixed, -(entry[1].end - entry[1].start).bit_length(), -entry[0].size

    return sorted((entry for entry in lives.items() if entry[0].file == file), key=rank)


def _filled(lives: dict[Reg, Life], name: str, limit: int) -> _File:
    file = _File(name, limit)
    if not all(file.place(reg, life) for reg, life in _longest_first(lives, name)):
        raise OutOfRegisters(name, limit)
    return file


def allocate_registers(program: Program) -> Program:
    program, lives, scalars = _with_scalars(program)
    used = {"s": scalars.used, **_place_vectors(program, lives)}
    for inst in program.code:
        reads = writes = 0
        for ref in inst.uses + inst.implied:
            if type(ref) is Ref:
                reads |= ref.bits
        for ref in inst.defs + inst.tied if inst.op else ():
            if type(ref) is Ref:
                writes |= ref.bits
        inst.reads, inst.writes = reads, writes
    return replace(program, used=used)


def _with_scalars(program: Program) -> tuple[Program, dict[Reg, Life], _File]:
    limit, unspilled = program.target.dialect.scalar_registers, find_lives(program)
    for margin in (0, *SPILL_MARGINS):
        spilled = spill_scalars(program, unspilled, limit - margin) if margin else program
        lives = find_lives(spilled) if margin else unspilled
        try:
            return spilled, lives, _filled(lives, "s", limit)
        except OutOfRegisters:
            continue
    raise OutOfRegisters("s", limit)


def _place_vectors(program: Program, lives: dict[Reg, Life]) -> dict[str, int]:
    target, budget = program.target, register_budget(program.kernel, program.target)
    accumulators = _filled(lives, "a", min(target.accumulator_registers, budget))
    most = min(target.registers, program.kernel.max_registers or target.registers)
    room = min(most, (budget - accumulators.used * target.joint_register_file) // 4 * 4)
    try:
        return {"a": accumulators.used, "v": _filled(lives, "v", min(room, BANK_REGISTERS)).used}
    except OutOfRegisters:
        if room > BANK_REGISTERS:
            return {"a": 0, "v": _filled_in_banks(program, lives, room).used}
        accumulators.limit = min(accumulators.limit, budget - room)
        if not target.joint_register_file or accumulators.limit <= accumulators.used:
            raise
    bound = {ref.reg for inst in program.code for ref in _needing_vector_file(inst)}
    moved = [reg for reg, life in _longest_first(lives, "v") if reg not in bound and accumulators.place(reg, life)]
    for reg in moved:
        reg.file = "a"
    try:
        return {"a": accumulators.used, "v": _filled(lives, "v", room).used}
    except OutOfRegisters:
        for reg in moved:
            reg.file = "v"
        raise


def _filled_in_banks(program: Program, lives: dict[Reg, Life], limit: int) -> _File:
    """Scales go first, since they can lie only in the first bank."""
    multiplies = [inst for inst in program.code if inst.unit is Unit.MATRIX]
    labels = program.label_positions()
    hot = (inst for loop in program.loops if loop.hot for inst in program.code[labels[loop.head] : labels[loop.end]])
    turn = {ref.reg: 1 for inst in multiplies for ref in inst.read}
    turn |= {inst.written[0].reg: 2 for inst in multiplies}
    turn |= {ref.reg: 0 for inst in hot if inst.unit is Unit.VALU for ref in inst.read + inst.written}
    turn |= {ref.reg: -1 for inst in multiplies for ref in inst.uses[3:] if type(ref) is Ref}
    file = _File("v", limit)
    for reg, life in sorted(_longest_first(lives, "v"), key=lambda entry: (not entry[0].fixed, turn.get(entry[0], 0))):
        if not file.place(reg, life) or (turn.get(reg) == -1 and reg.index >= BANK_REGISTERS):
            raise OutOfRegisters("v", limit)
    return file


def _needing_vector_file(inst: Inst) -> list[Ref]:
    if inst.unit is Unit.COMMENT:
        return []
    if inst.unit is Unit.MATRIX:
        return inst.written + inst.read[2:]  # Only the factors can be anywhere.
    if inst.unit is Unit.LDS and inst.offset is not None:
        return inst.read[:1]
    if inst.unit is Unit.LOAD and "atomic" not in inst.op:
        return inst.read
    return inst.read + inst.written
