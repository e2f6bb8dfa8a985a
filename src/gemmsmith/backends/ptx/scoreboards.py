"""Adding the waits for multiplies that `ptxas` leaves out.

A multiply of variable latency counts on a scoreboard until it is done, and whatever uses its registers must first wait
for that scoreboard. `ptxas` 12.9 to 13.5 can forget this across a loop's back edge:

    loop:  DMMA R8, R16, R4, R8     counts on 5, and waits for 1, 2 and 3. It must wait for 5 too
           ...
           DMMA R8, R24, R32, R8    counts on 5
           @P0 BRA loop

So each such multiply is followed along every path, until a wait proves that it is done. Multiplies of one pipe finish
in order, so that is so once a scoreboard is down to fewer than it has counted from this multiply on.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gemmsmith.backends.ptx import machine_code as code
from gemmsmith.backends.ptx.machine_code import Instruction
from gemmsmith.errors import Unsupported

# The pipe of each multiply. All but DMMA have a fixed latency on most chips, and then name no scoreboard.
_PIPES = {
    **dict.fromkeys((code.HMMA, code.IMMA, code.QMMA), "tensor"),
    **dict.fromkeys((code.DMUL, code.DADD, code.DFMA), "f64"),
    code.DMMA: "f64 tensor",
}
# The registers of a DMMA's D, A and B, by its shape in bits 76 and 77: 8x8x4, 16x8x4, 16x8x8 and 16x8x16.
_DMMA_REGISTERS = ((4, 2, 2), (8, 4, 2), (8, 8, 4), (8, 16, 8))
_SCOREBOARD_DELAY_CYCLES = 2  # An instruction shows on its scoreboard only this long after it has issued.


@dataclass(frozen=True)
class MissingWait:
    multiply: int  # Both are indices of instructions.
    user: int


def with_missing_waits(cubin: bytes, major: int) -> bytes:
    """Return the cubin, for compute capability `major`, with every missing wait added.

    If one cannot be, it is refused.
    """
    repaired = bytearray(cubin)
    for section in code.code_sections(cubin):
        program = code.instructions(cubin, section, major)
        for index in range(len(program)):
            while missing := next(missing_waits(program, index), None):
                program[missing.user] = _waiting(program, missing)
                at = section[missing.user]
                repaired[at : at + section.step] = program[missing.user].bits.to_bytes(section.step, "little")
    return bytes(repaired)


def _waiting(program: Sequence[Instruction], missing: MissingWait) -> Instruction:
    multiply, user = program[missing.multiply], program[missing.user]
    is_too_soon = missing.user == missing.multiply + 1 and multiply.stall_cycles < _SCOREBOARD_DELAY_CYCLES
    if multiply.write_scoreboard is None or is_too_soon:
        raise Unsupported("ptxas left out a wait for a multiply, and it cannot be added; use another tile")
    return Instruction(user.bits | (1 << (code.WAIT_MASK_BIT + multiply.write_scoreboard)), user.major)


def missing_waits(program: Sequence[Instruction], index: int) -> Iterator[MissingWait]:
    """Yield the instructions that may use a register of the multiply at `index` too early. Others have none."""
    multiply = program[index]
    pipe = _PIPES.get(multiply.operation)
    if pipe is None or (multiply.write_scoreboard is None and multiply.operation != code.DMMA):
        return
    result, factors = _registers(multiply)
    for place in _while_in_flight(program, index, lambda each: (each.write_scoreboard,)):
        user = program[place]
        overwrites = user.result in result and _PIPES.get(user.operation) != pipe
        if overwrites or user.jumps_indirectly or any(register in result for register in user.operands):
            yield MissingWait(index, place)
    if multiply.operation == code.DMMA:
        for place in _while_in_flight(program, index, lambda each: (each.write_scoreboard, each.read_scoreboard)):
            if program[place].result in factors and _PIPES.get(program[place].operation) != pipe:
                yield MissingWait(index, place)


def _registers(multiply: Instruction) -> tuple[set[int], set[int]]:
    """Return those of its result, and for a DMMA those of its factors. R0 is left out, since unused fields name it."""
    sizes = (2 if _PIPES[multiply.operation] == "f64" else 4, 0, 0)
    if multiply.operation == code.DMMA:
        sizes = _DMMA_REGISTERS[multiply.field(76, 2)]
    firsts = (multiply.field(bit, 8) for bit in (16, 24, 32))
    d, a, b = (set(range(first, first + size)) - {0, 255} for first, size in zip(firsts, sizes, strict=True))
    return d, a | b


def _while_in_flight(
    program: Sequence[Instruction], index: int, scoreboards_of: Callable[[Instruction], Sequence[int | None]]
) -> Iterator[int]:
    """Yield every instruction that some path lets issue before the multiply at `index` has left its scoreboards."""
    pipe = _PIPES[program[index].operation]

    def counting(counts: Sequence[int], multiply: Instruction) -> tuple[int, ...]:
        own = scoreboards_of(multiply)
        return tuple(count + own.count(number) for number, count in enumerate(counts))

    # For each instruction, the least that each scoreboard holds there while the multiply is in flight.
    least: dict[int, tuple[int, ...]] = {}
    paths = [(index + 1, counting([0] * code.SCOREBOARDS, program[index]))]
    while paths:
        place, counts = paths.pop()
        if place in least:
            counts = tuple(map(min, counts, least[place]))
        if least.get(place) == counts or not 0 <= place < len(program):
            continue
        least[place], instruction = counts, program[place]
        if any(counts[number] > remaining for number, remaining in instruction.waits.items()):
            continue
        yield place
        if _PIPES.get(instruction.operation) == pipe and not instruction.is_guarded:
            counts = counting(counts, instruction)
        paths += [(successor, counts) for successor in instruction.successors(place)]
