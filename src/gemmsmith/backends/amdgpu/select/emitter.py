"""Appends instructions, moving operands to where each encoding can reach them.

Uniform integers live in scalar registers, and everything else in vector registers. A condition is a
lane mask in scalar registers; a uniform one is all ones or all zeros.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from gemmsmith.backends.amdgpu.machine import (
    TTMP9,
    File,
    Inst,
    Loop,
    Ref,
    Source,
    Unit,
    file_of,
    is_literal,
    new,
    preloaded_words,
)
from gemmsmith.backends.amdgpu.select.sharing import find_sharing
from gemmsmith.ir import F32, F64, PRED, Kernel, Op, Value, Var, bits_of
from gemmsmith.targets import AmdTarget

ALL_ONES = 0xFFFFFFFF
REMEMBERED = 8  # Each holds a register for as long as it is reused.
_KEEPS_SCC = ("s_mov", "s_cselect", "s_mul")


class Emitter:
    def __init__(self, kernel: Kernel, target: AmdTarget) -> None:
        self.kernel, self.target, self.dialect = kernel, target, target.dialect
        self.sharing = find_sharing(kernel.body)
        self.code: list[Inst] = []
        self.loops: list[Loop] = []
        self.places: dict[Value, Ref] = {}
        self.labels = 0
        self.in_scc: Value | None = None  # The condition that SCC holds.
        self.recent: dict[object, Ref] = {}
        self.hoisted: dict[object, Ref] = {}
        self.preheader: list[Inst] | None = None  # Where invariants go while a hot loop is being written.
        self.before_loop: set[Value] = set()  # What had been computed when that loop began.
        self.masked = False  # Whether some lanes may be off.
        self.mask_words, self.mask_type = target.lanes // 32, f"b{target.lanes}"
        self.exec = "exec" if target.lanes == 64 else "exec_lo"
        self.arguments, self.thread_id = new("s", 2, fixed=0), new("v", fixed=0)
        self.preloaded: dict[int, Ref] = {}  # Arguments that arrive in registers, by the first of them.
        first = target.group_id_in
        self.group_id = TTMP9 if first == "ttmp9" else new("s", fixed=first + preloaded_words(kernel, target))

    def new_mask(self) -> Ref:
        return new("s", self.mask_words)

    def place(self, value: Value) -> Ref:
        """Return the registers of a value that is not a constant."""
        if (place := self.places.get(value)) is None:
            size = self.mask_words if value.type is PRED else value.type.words
            if home := self.sharing.homes.get(value):
                place = self.place(home[0]).part(home[1], size)
            else:
                place = new(self._file(value), size)
            self.places[value] = place
        return place

    def _file(self, value: Value) -> File:
        if isinstance(value, Var) and value.accumulator and self.target.accumulator_registers:
            return "a"
        return "s" if value.type is PRED or (value.uniform and value.type not in (F32, F64)) else "v"

    def adds_to_zero(self, op: Op) -> bool:
        """Say whether this is a multiply that adds to the constant zero, or the assignment that this spares."""
        return op in self.sharing.from_zero and self.dialect.constant_addend

    def words(self, value: Value) -> list[Source]:
        if value.const is None:
            return [*self.place(value).words]
        if value.type is PRED:
            return [ALL_ONES * value.const] * self.mask_words
        return [(bits_of(value) >> (32 * word)) & ALL_ONES for word in range(value.type.words)]

    def source(self, value: Value) -> Source:
        """Return the whole value as one operand."""
        if value.const is None:
            return self.place(value)
        words = self.words(value)
        return words[0] if len(words) == 1 or value.type is PRED or not any(words) else self.constant("s", *words)

    def remember(self, key: object, values: Sequence[Value], compute: Callable[[], Ref]) -> Ref:
        """Reuse a recent result that depends only on `key` and `values`. If it can, it leaves a hot loop."""
        if any(isinstance(value, Var) for value in values):
            return compute()
        key = (key, *values)
        if self.preheader is not None and all(value.const is not None or value in self.before_loop for value in values):
            if key not in self.hoisted:
                state, self.code = (self.code, self.in_scc), self.preheader
                self.hoisted[key] = compute()
                self.code, self.in_scc = state
            return self.hoisted[key]
        result = self.recent[key] = self.recent.pop(key) if key in self.recent else compute()
        if len(self.recent) > REMEMBERED:
            del self.recent[next(iter(self.recent))]
        return result

    def forget(self) -> None:
        """Forget what is known, at a point that other paths reach, or where lanes come back on."""
        self.in_scc = None
        self.recent.clear()

    def constant(self, file: File, *words: Source) -> Ref:
        return self.remember((file, *words), (), lambda: self.copy(file, words))

    def copy(self, file: File, words: Sequence[Source]) -> Ref:
        self.move(result := new(file, len(words)), words)
        return result

    def in_vector(self, source: Source, size: int = 1) -> Ref:
        if isinstance(source, Ref) and source.reg.file == "v":
            return source
        if not isinstance(source, Ref):
            return self.constant("v", *[source] * size)
        return self.copy("v", source.words)

    def in_scalar(self, source: Source) -> Source:
        """Return a scalar register for a uniform value, which a float operation may have left in a vector register."""
        if file_of(source) not in ("v", "a"):
            return source
        assert isinstance(source, Ref)
        return self.copy("s", source.words)

    def move(self, to: Ref, words: Sequence[Source]) -> None:
        overlaps = len(words) > 1 and any(
            type(word) is Ref and word.reg is to.reg and word.offset < to.offset for word in words
        )
        for index, word in reversed([*enumerate(words)]) if overlaps else enumerate(words):
            part, source_file = to.part(index), file_of(word)
            if part == word:
                continue
            if to.reg.file == "s" and source_file in ("", "s"):
                self.salu("s_mov_b32", part, word)
            elif to.reg.file == "s":
                self.emit("v_readfirstlane_b32", Unit.VALU, (part,), (self.in_vector(word),))
            elif to.reg.file == "a":
                direct = source_file == "v" or not (source_file or is_literal(word))
                self.emit("v_accvgpr_write_b32", Unit.VALU, (part,), (word if direct else self.in_vector(word),))
            else:
                self.emit("v_accvgpr_read_b32" if source_file == "a" else "v_mov_b32", Unit.VALU, (part,), (word,))

    def emit(self, op: str, unit: Unit, defs: tuple[Ref | str, ...] = (), uses: tuple[Source, ...] = ()) -> Inst:
        self.code.append(inst := Inst(op, unit, defs, uses, masked=self.masked))
        return inst

    def salu(self, op: str, result: Ref | str | None, *sources: Source) -> None:
        operands = [self.in_scalar(source) for source in sources]
        if len(operands) == 2 and all(map(is_literal, operands)) and operands[0] != operands[1]:
            operands[0] = self.constant("s", operands[0])
        self.emit(op, Unit.SALU, () if result is None else (result,), tuple(operands))
        if not op.startswith(_KEEPS_SCC):
            self.in_scc = None

    def valu(
        self, op: str, result: Ref | tuple[Ref, Ref], *sources: Source, short: bool = False, unit: Unit = Unit.VALU
    ) -> Inst:
        """`short` says that it has a 32-bit encoding, which can always take a literal as its first source.

        Few scalar registers and literals may feed an instruction. A lane mask, which comes last, has first claim.
        """
        operands, dialect = list(sources), self.dialect
        scalars: list[Source] = []
        for index in reversed(range(len(operands))):
            source = operands[index]
            file = source.reg.file if type(source) is Ref else ""
            if file == "v" or source in scalars or not (file or is_literal(source)):
                continue
            if file == "a" or len(scalars) == dialect.scalar_sources:
                operands[index] = self.in_vector(source)
                continue
            fits = dialect.long_literals or (short and index == 0 and all(file_of(x) == "v" for x in operands[1:]))
            if not file and (not fits or any(map(is_literal, scalars))):
                operands[index] = self.constant("s", source)
            scalars.append(operands[index])
        defs = (result,) if isinstance(result, Ref) else result
        if defs[0].reg.file == "s" and not op.startswith("v_cmp"):  # A uniform result of a vector operation.
            vector = new("v", defs[0].size)
            inst = self.emit(op, unit, (vector, *defs[1:]), tuple(operands))
            self.move(defs[0], vector.words)
            return inst
        return self.emit(op, unit, defs, tuple(operands))

    def test_mask(self, mask: Source) -> None:
        self.salu(f"s_cmp_lg_u{self.target.lanes}", None, mask, 0)

    def test(self, condition: Value) -> None:
        """Put a uniform condition in SCC."""
        if self.in_scc is not condition:
            self.test_mask(self.source(condition))
            self.in_scc = None if isinstance(condition, Var) else condition

    def keep_scc(self, condition: Value) -> None:
        """SCC is this condition. The mask goes again later if nothing reads it."""
        self.salu(f"s_cselect_{self.mask_type}", self.place(condition), ALL_ONES, 0)
        self.in_scc = condition

    @contextmanager
    def only_in(self, mask: Source | None) -> Iterator[Ref]:
        """Switch off the other lanes for a while. Gives those that were on before."""
        saved, was_masked, known = self.new_mask(), self.masked, dict(self.recent)
        if mask is None:
            self.salu(f"s_mov_{self.mask_type}", saved, self.exec)
        else:
            self.salu(f"s_and_saveexec_{self.mask_type}", saved, mask)
        self.masked = True
        yield saved
        self.salu(f"s_mov_{self.mask_type}", self.exec, saved)
        self.masked = was_masked
        self.recent = {key: ref for key, ref in self.recent.items() if known.get(key) == ref}

    def new_label(self, purpose: str) -> str:
        self.labels += 1
        return f".L{purpose}_{self.labels}"

    def place_label(self, label: str) -> None:
        self.emit(label, Unit.LABEL)
        self.forget()

    def wait(self, **counts: int) -> None:
        self.emit("s_waitcnt", Unit.WAIT).counts = counts


Rule = Callable[[Emitter, Op], None]
RULES: dict[str, Rule] = {}


def selects(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register
