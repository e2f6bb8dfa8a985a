"""Where each register holds something that is still needed.

Control flow is structured, so a register lives from its first mention to its last, or to the end of a
loop that it enters from outside. Within a block it is also dead from one mention up to the next, if that
and those after it overwrite all of it: a fragment that is read ahead for the next pass leaves its registers
free meanwhile, even if it takes several reads.
"""

from gemmsmith.backends.amdgpu.machine import Program, Ref, Reg, Unit

SHORTEST_HOLE = 8  # Anything that used a shorter one would only have to be waited for.


class Life:
    __slots__ = ("end", "holes", "mentions", "start")

    def __init__(self, start: int, index: int) -> None:
        self.start, self.end, self.mentions = start, index, 1
        self.holes: list[tuple[int, int]] = []

    @property
    def bits(self) -> int:
        """One for each instruction at which it is alive."""
        during = ((1 << (self.end - self.start + 1)) - 1) << self.start
        for first, stop in self.holes:
            during ^= ((1 << (stop - first)) - 1) << first
        return during


def find_lives(program: Program) -> dict[Reg, Life]:
    lives: dict[Reg, Life] = {}
    block_start = 0
    refills: dict[Reg, tuple[int, int, int]] = {}  # The hole that a register will have had, and the words written.
    for index, inst in enumerate(program.code):
        if inst.unit is Unit.LABEL or inst.unit is Unit.BRANCH:
            block_start = index + 1
            refills.clear()
        for refs in (inst.uses, inst.implied, inst.tied, inst.defs):
            for ref in refs:
                if type(ref) is not Ref:
                    continue
                if (life := lives.get(ref.reg)) is None:
                    lives[ref.reg] = Life(0 if ref.reg.fixed else index, index)
                    continue
                refill = refills.pop(ref.reg, None) if refills else None
                if refs is inst.defs and not inst.masked:
                    first, stop, words = refill or (max(life.end + 1, block_start), index, 0)
                    words |= ((1 << ref.size) - 1) << ref.offset
                    if words.bit_count() < ref.reg.size:
                        refills[ref.reg] = first, stop, words
                    elif stop - first >= SHORTEST_HOLE:
                        life.holes.append((first, stop))
                life.end = index
                life.mentions += 1
    labels = program.label_positions()
    for head, end in ((labels[loop.head], labels[loop.end]) for loop in program.loops):
        for life in lives.values():
            if life.start <= head <= life.end < end:
                life.end = end
    return {reg: life for reg, life in lives.items() if not reg.name}
