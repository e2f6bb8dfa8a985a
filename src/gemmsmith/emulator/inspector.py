"""Looking at a run: register and LDS dumps, bank conflicts, and what was executed."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from gemmsmith.emulator.chips import Chip
from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.memory import Array
from gemmsmith.emulator.registers import NULL, SCALARS, name_of
from gemmsmith.emulator.steps import Step

_LDS_ROW_BYTES = 32


@dataclass(frozen=True)
class Dump:
    """One wave just before it ran a line. Registers that it has never written are left out."""

    line: int
    group: int
    wave: int
    registers: dict[str, Array]
    lds: Array

    def __str__(self) -> str:
        lines = [f"before line {self.line}, work-group {self.group}, wave {self.wave}"]
        for name, values in self.registers.items():
            words = np.atleast_1d(values)
            shown = words[:1] if (words == words[0]).all() else words
            lines.append(f"{name:>8} " + " ".join(f"{word:08x}" for word in shown.tolist()))
        for start in range(0, len(self.lds), _LDS_ROW_BYTES):
            if ((row := self.lds[start : start + _LDS_ROW_BYTES]) != 0xFF).any():
                lines.append(f"lds {start:#07x} {row.tobytes().hex(' ', -4)}")
        return "\n".join(lines)


@dataclass
class BankUse:
    """Totals over every wave that ran one LDS instruction. `conflicts` are the cycles beyond the fewest possible."""

    accesses: int = 0
    cycles: int = 0
    conflicts: int = 0


def _phases(chip: Chip, lanes: int, size: int, is_read: bool) -> Array:
    """[phase, lane]: the lanes that LDS serves together."""
    if size == 16 and is_read and chip.wide_read_phases:
        return np.concatenate([np.array(chip.wide_read_phases) + first for first in range(0, lanes, 32)])
    dwords = 1 << (-(-size // 4) - 1).bit_length()
    return np.arange(lanes).reshape(-1, min(lanes, chip.lds_banks // dwords))


class Inspector:
    """Pass one to `launch`. It dumps each wave of `dump_group` before `dump_lines`, up to `max_dumps` times in all."""

    def __init__(self, dump_lines: Iterable[int] = (), dump_group: int = 0, max_dumps: int = 16) -> None:
        self.dump_lines = frozenset(dump_lines)
        self.dump_group, self.max_dumps = dump_group, max_dumps
        self.dumps: list[Dump] = []
        self.banks: dict[int, BankUse] = {}
        self.executed = Counter[str]()

    @property
    def conflicts(self) -> int:
        return sum(use.conflicts for use in self.banks.values())

    def note_step(self, c: Cohort, step: Step) -> None:
        self.executed[step.opcode] += len(c)
        if step.line not in self.dump_lines:
            return
        written = [n for n in range(SCALARS + len(c.v)) if n != NULL and c.undefined.was_written(n)]
        for row in np.flatnonzero(c.groups == self.dump_group)[: self.max_dumps - len(self.dumps)]:
            registers = {name_of(number): np.array(c.row(number)[row]) for number in written}
            lds = c.lds.of_group(int(c.slots[row])).copy()
            self.dumps.append(Dump(step.line, self.dump_group, int(c.waves[row]), registers, lds))

    def note_lds(self, chip: Chip, line: int, offsets: Array, lanes: Array, size: int, is_read: bool) -> None:
        """A phase takes a cycle for each different word in its busiest bank. Lanes may share a word."""
        phases = _phases(chip, lanes.shape[1], size, is_read)
        words = offsets.astype(np.int64)[..., None] // 4 + np.arange(-(-size // 4))
        words = np.sort(np.where(lanes[..., None], words, -1)[:, phases].reshape(len(lanes) * len(phases), -1))
        distinct = (np.diff(words, prepend=-1) > 0).nonzero()
        keys = distinct[0] * chip.lds_banks + words[distinct] % chip.lds_banks
        cycles = np.bincount(keys, minlength=len(words) * chip.lds_banks).reshape(len(words), -1).max(axis=1)
        use = self.banks.setdefault(line, BankUse())
        use.accesses += len(lanes)
        use.cycles += int(cycles.sum())
        use.conflicts += int(cycles.sum() - np.count_nonzero(cycles))
