"""Names for values in PTX, and the lines written so far.

A value of several words is a list of 32-bit registers, so that taking a part of it costs nothing.
64-bit numbers have a register of their own, and so has each double of the values that `doubles` names.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from gemmsmith.ir import F32, F64, I64, PRED, WINDOW, Op, Value, bits_of
from gemmsmith.targets import Target

REGISTER_TYPES = {"p": ".pred", "h": ".b16", "r": ".b32", "d": ".b64"}


class Writer:
    def __init__(self, target: Target, doubles: Collection[Value] = ()) -> None:
        self.target, self.doubles = target, doubles
        self.lines: list[str] = []
        self.counts: Counter[str] = Counter()
        self.names: dict[Value, list[str]] = {}

    def emit(self, opcode: str, *operands: str, guard: str = "") -> None:
        self.lines.append(f"    {f'@{guard} ' if guard else ''}{opcode} {', '.join(operands)}".rstrip() + ";")

    def temporary(self, kind: str) -> str:
        self.counts[kind] += 1
        return f"%{kind}{self.counts[kind] - 1}"

    def compute(self, kind: str, opcode: str, *operands: str) -> str:
        result = self.temporary(kind)
        self.emit(opcode, result, *operands)
        return result

    def new_label(self) -> str:
        return "$" + self.temporary("L")[1:]

    def place(self, label: str) -> None:
        self.lines.append(f"{label}:")

    def registers(self, value: Value) -> list[str]:
        if value not in self.names:
            kinds = {PRED: "p", I64: "d", F64: "d", WINDOW: "dp"}.get(value.type, "r" * value.type.words)
            if value in self.doubles:
                kinds = "d" * (value.type.words // 2)
            self.names[value] = [self.temporary(kind) for kind in kinds]
        return self.names[value]

    def name(self, value: Value) -> str:
        """Return one operand: a register, or an immediate in the value's type."""
        if value.const is None:
            return self.registers(value)[0]
        if value.type is PRED:
            return self.compute("p", "setp.eq.u32", str(int(value.const)), "1")
        return {F32: f"0f{bits_of(value):08X}", F64: f"0d{bits_of(value):016X}"}.get(value.type, str(value.const))

    def guard(self, mask: Value) -> str:
        return "" if mask.const else self.name(mask)

    def words(self, value: Value) -> list[str]:
        """Return its 32-bit parts, as registers or immediates."""
        if value.const is not None:
            return [hex((bits_of(value) >> (32 * word)) & 0xFFFFFFFF) for word in range(value.type.words)]
        if not self.has_wide_registers(value):
            return self.registers(value)
        words = []
        for register in self.registers(value):
            halves = [self.temporary("r"), self.temporary("r")]
            self.emit("mov.b64", vector(halves), register)
            words += halves
        return words

    def has_wide_registers(self, value: Value) -> bool:
        return value.type in (I64, F64) or value in self.doubles

    def wide_registers(self, value: Value) -> list[str]:
        """Return its 64-bit parts, as registers."""
        if value.const is None and self.has_wide_registers(value):
            return self.registers(value)
        words = self.word_registers(value)
        return [self.compute("d", "mov.b64", vector(words[i : i + 2])) for i in range(0, len(words), 2)]

    def word_registers(self, value: Value) -> list[str]:
        return [word if word[0] == "%" else self.compute("r", "mov.b32", word) for word in self.words(value)]

    def set_words(self, value: Value, words: Sequence[str], first: int = 0) -> None:
        if self.has_wide_registers(value):
            halves = [word if word[0] == "%" else self.compute("r", "mov.b32", word) for word in words]
            for index in range(0, len(halves), 2):
                self.emit("mov.b64", self.registers(value)[(first + index) // 2], vector(halves[index : index + 2]))
        else:
            for register, word in zip(self.registers(value)[first:], words, strict=False):
                self.emit("mov.b32", register, word)

    def shared(self, base: Value, offset: int) -> str:
        """Return a shared-memory address, to go between brackets."""
        return f"{self.compute('r', 'add.u32', '%shared', self.name(base))}+{offset}"


def vector(registers: Sequence[str]) -> str:
    return "{" + ", ".join(registers) + "}"


Rule = Callable[[Writer, Op], None]
RULES: dict[str, Rule] = {}


def lowers(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register
