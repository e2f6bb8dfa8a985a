"""One instruction to a function of a cohort.

An opcode's semantics ask a `Decoder` for readers and writers of its operands, once, and return the function that
runs it. The decoder thereby learns which registers are read and written, which is all that the checks need, and that
no operand or modifier was passed over.

    @implements("v_mov_b32")
    def _move(d: Decoder) -> Run:
        write, read = d.result(0, U32), d.source(1, U32)
        return lambda c: write(c, read(c))
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np

from gemmsmith.emulator.chips import Chip
from gemmsmith.emulator.cohort import Cohort, lanes_of
from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.memory import Array
from gemmsmith.emulator.parser import Instruction, Operand
from gemmsmith.emulator.registers import VCC, Register
from gemmsmith.emulator.steps import Run, Step, Unit

U8, U16, U32, U64 = np.uint8, np.uint16, np.uint32, np.uint64
I8, I16, I32, I64 = np.int8, np.int16, np.int32, np.int64
F16, BF16, F32, F64 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64
TYPES: dict[str, Any] = {
    **{"b16": U16, "u16": U16, "i16": I16, "f16": F16, "bf16": BF16},
    **{"b32": U32, "u32": U32, "i32": I32, "f32": F32},
    **{"b64": U64, "u64": U64, "i64": I64, "f64": F64},
}
_MOST_OPERANDS = 6
_FLOATS = (F16, BF16, F32, F64)
_FIELDS = {**{f"BYTE_{i}": (8 * i, 8) for i in range(4)}, "WORD_0": (0, 16), "WORD_1": (16, 16), "DWORD": (0, 32)}

Reader = Callable[[Cohort], Array]
Writer = Callable[[Cohort, Array], None]


@lru_cache(maxsize=4096)
def _constant(text: str, dtype: Any) -> Array:
    """Return the bits that an operand of type `dtype` sees.

    It is keyed by text because 0, 0.0 and -0.0 compare equal.
    """
    size = np.dtype(dtype).itemsize
    if not text.lstrip("-").isdigit():
        as_float = dtype if dtype in _FLOATS else np.dtype(f"f{size}")
        return np.asarray(np.array([float(text)]).astype(as_float).view(dtype))
    value = int(text)
    if not -(1 << (max(32, 8 * size) - 1)) <= value < 1 << max(32, 8 * size):
        raise Fault("truncated field", f"the constant {value:#x} does not fit its operand")
    if dtype is F64 and 64 < value < 2**32:
        value <<= 32  # A literal is the high half of a double.
    return np.asarray(np.array([value % (1 << (8 * size))], f"u{size}").view(dtype))


def _flushed(values: Array) -> Array:
    return np.where(np.abs(values) < np.finfo(F32).tiny, values * 0, values)


class Decoder:
    def __init__(self, inst: Instruction, opcode: str, chip: Chip, lanes: int, flushes: bool) -> None:
        if len(inst.operands) > _MOST_OPERANDS:
            raise Fault("bad operand", f"no instruction has {len(inst.operands)} operands")
        self.opcode, self.chip, self.lanes, self.line = opcode, chip, lanes, inst.line
        self.operands, self.modifiers = inst.operands, inst.modifiers
        self.following = inst.following
        self.step = Step(inst.line, inst.opcode, Unit.SALU if opcode.startswith("s_") else Unit.VALU)
        self.vcc = Register("s", VCC, lanes // 32)
        self.exchange: Callable[[Reader], Reader] | None = None  # DPP: how the first source moves between lanes.
        self._flushes = flushes  # Subnormal f32 values count as zero.
        self._unused: set[int | str] = {*range(len(inst.operands)), *inst.modifiers}

    def finish(self, run: Run) -> Step:
        for name in self._unused:
            what = f"operand {name + 1}" if isinstance(name, int) else f"the modifier {name}"
            raise Fault("unsupported", f"{self.step.opcode} does not take {what} in the emulator")
        self.step.run = run
        return self.step

    def require(self, is_there: bool) -> None:
        if not is_there:
            raise Fault("unknown instruction", f"this chip has no {self.step.opcode}")

    def mark(self, trait: str) -> None:
        self.step.traits |= {trait}

    def text(self, name: str, default: str = "") -> str:
        self._unused.discard(name)
        return self.modifiers.get(name, default)

    def flag(self, name: str) -> bool:
        self._unused.discard(name)
        return name in self.modifiers

    def number(self, name: str, low: int, high: int, default: int = 0) -> int:
        if not re.fullmatch(r"-?(0x[0-9a-fA-F]+|0|[1-9]\d*)", text := self.text(name, str(default))):
            raise Fault("bad operand", f"{name} must be a number, not {text!r}")
        return self.fitted(name, int(text, 0), low, high)

    def choice(self, name: str, values: dict[str, Any], default: str) -> Any:
        if (text := self.text(name, default)) not in values:
            raise Fault("unsupported", f"{name} must be one of {', '.join(values)}, not {text!r}")
        return values[text]

    def switches(self, name: str, default: int = 0, largest: int = 1) -> list[int]:
        """Return a modifier such as op_sel:[0,1], padded."""
        if name not in self.modifiers:
            return [default] * _MOST_OPERANDS
        if not re.fullmatch(rf"\[\s*[0-{largest}](\s*,\s*[0-{largest}]){{0,3}}\s*\]", text := self.text(name)):
            raise Fault("bad operand", f"{name} must list up to four numbers from 0 to {largest}, not {text!r}")
        return [*map(int, re.findall(r"\d", text)), *[default] * _MOST_OPERANDS]

    def fitted(self, name: str, value: int, low: int, high: int) -> int:
        if not low <= value <= high:
            raise Fault("truncated field", f"{name} of {self.step.opcode} holds {low} to {high}, not {value}")
        return value

    def operand(self, index: int | Register) -> Operand:
        if isinstance(index, Register):
            return index
        if not 0 <= index < len(self.operands):
            raise Fault("bad operand", f"{self.step.opcode} needs more than {len(self.operands)} operands")
        self._unused.discard(index)
        return self.operands[index]

    def immediate(self, index: int, low: int, high: int) -> int:
        if not isinstance(value := self.operand(index), int):
            raise Fault("bad operand", f"operand {index + 1} of {self.step.opcode} must be an integer")
        return self.fitted("the immediate", value, low, high)

    def register(self, index: int | Register, file: str, size: int, *, written: bool = False) -> Register:
        operand = self.operand(index)
        if not (isinstance(operand, Register) and operand.file == file and (operand.size == size or operand.is_null)):
            which = f"operand {index + 1}" if isinstance(index, int) else "an operand"
            kind = "scalar" if file == "s" else "vector"
            raise Fault("bad operand", f"{which} of {self.step.opcode} must be {size} {kind} register(s)")
        if written:
            self.step.writes |= operand.bits
        else:
            self.step.reads |= operand.bits
        return operand

    def is_vector(self, index: int) -> bool:
        return isinstance(operand := self.operand(index), Register) and operand.file == "v"

    def scalar(self, index: int | Register, dtype: Any = U32) -> Reader:
        """Values of a 4- or 8-byte type that broadcast to [wave]."""
        operand = self.operand(index)
        if isinstance(operand, int | float) or (isinstance(operand, Register) and operand.is_null):
            constant = _constant("0" if isinstance(operand, Register) else repr(operand), dtype)
            if isinstance(operand, float) and re.fullmatch(r"s_[a-z]+_f16", self.opcode):
                constant = _constant(repr(operand), U16).astype(dtype)
            return lambda c: constant
        words = np.dtype(dtype).itemsize // 4
        first = self.register(index, "s", words).first
        if words == 1:
            return lambda c: c.s[first].view(dtype)
        return lambda c: c.s[first : first + 2].T.copy().view(dtype)[:, 0]

    def scalar_result(self, index: int | Register, dtype: Any = U32) -> Writer:
        result = self.register(index, "s", np.dtype(dtype).itemsize // 4, written=True)
        first = result.first

        def write(c: Cohort, value: Array) -> None:
            if result.size == 2:
                c.s[first : first + 2] = value.astype(dtype).view(U32).reshape(-1, 2).T
            elif not result.is_null:
                c.s[first] = value.view(U32) if dtype is F32 else value

        return write

    def mask(self, index: int | Register) -> Reader:
        others = self.step.reads
        read = self.scalar(index, U64 if self.lanes == 64 else U32)
        self.step.lane_mask = self.step.reads & ~others
        return lambda c: lanes_of(read(c)[None, :])

    def mask_result(self, index: int | Register) -> Writer:
        dtype = U64 if self.lanes == 64 else U32
        write = self.scalar_result(index, dtype)
        return lambda c, lanes: write(c, np.packbits(c.enabled & lanes, axis=1, bitorder="little").view(dtype)[:, 0])

    def words(self, index: int, dtype: Any = U32) -> Reader:
        """Return an operand's bits as they are, in a 4- or 8-byte type that broadcasts to [wave, lane]."""
        if not self.is_vector(index):
            read = self.scalar(index, dtype)
            return lambda c: read(c)[:, None]
        source = self.register(index, "v", np.dtype(dtype).itemsize // 4)
        if source.size == 2:
            return lambda c: c.bytes(source).view(dtype)[..., 0]
        first = source.first
        return (lambda c: c.v[first]) if dtype is U32 else lambda c: c.v[first].view(dtype)

    def source(self, index: int, dtype: Any = U32, slot: int | None = None) -> Reader:
        """Return an operand after its selects and sign changes. `slot` is its place among the sources."""
        operand, size = self.operand(index), np.dtype(dtype).itemsize
        slot = index - 1 if slot is None else slot
        shift, width = self.choice(f"src{slot}_sel", _FIELDS, "DWORD") if self.modifiers else (0, 32)
        if size == 2 and (self.switches("op_sel")[slot] or getattr(operand, "half", 0)):
            shift, width = 16, 16
        if isinstance(operand, int | float) and not shift and width >= min(32, 8 * size):
            constant = _constant(repr(operand), dtype)[:, None]
            return lambda c: constant
        changes = operand.changes if isinstance(operand, Register) else ""
        if size == 2 or width < 32:
            read = _field(self.words(index, I32 if "x" in changes else U32), shift, width, dtype)
        else:
            read = self.words(index, dtype)
        if dtype is F32 and self._flushes:
            read = _then(read, _flushed)
        return signed(self.exchange(read) if self.exchange and slot == 0 else read, changes, dtype)

    def result(self, index: int, dtype: Any = U32, *, keeps_high: bool = False) -> Writer:
        """Write active lanes. A 16-bit result clears the other half on gfx9, unless it `keeps_high`."""
        size = np.dtype(dtype).itemsize
        result = self.register(index, "v", -(-size // 4), written=True)
        shift, width = self.choice("dst_sel", _FIELDS, "DWORD") if self.modifiers else (0, 32)
        keeps = width < 32
        if self.modifiers:
            keeps &= self.choice("dst_unused", {"UNUSED_PAD": False, "UNUSED_PRESERVE": True}, "UNUSED_PRESERVE")
        if size == 2 and "dst_sel" not in self.modifiers:
            high = result.half or self.switches("op_sel")[len(self.operands) - 1]
            shift = 16 * high
            width = 16
            keeps = bool(high) or keeps_high or self.chip.generation > 9
        if shift or ("dst_sel" in self.modifiers and width < 32):
            self.mark("shifted result")
        self.step.merges |= keeps
        first = result.first
        field = U32(((1 << width) - 1) << shift)
        flushes = dtype is F32 and self._flushes

        def write(c: Cohort, value: Array) -> None:
            value = value.astype(dtype, copy=False)
            if size == 8:
                return c.set_bytes(result, np.ascontiguousarray(value)[..., None].view(U32))
            value = value.view(U16).astype(U32) if size == 2 else (_flushed(value) if flushes else value).view(U32)
            if width < 32:
                value = value << shift & field | (c.v[first] & ~field if keeps else 0)
            if c.active is None:
                c.v[first] = value
                return None
            return np.copyto(c.v[first], value, where=c.active)

        return write


def _then(read: Reader, change: Callable[[Array], Array]) -> Reader:
    return lambda c: change(read(c))


def _field(read: Reader, shift: int, width: int, dtype: Any) -> Reader:
    unsigned = f"u{np.dtype(dtype).itemsize}"
    return lambda c: (read(c) << (32 - shift - width) >> (32 - width)).astype(unsigned).view(dtype)


def signed(read: Reader, changes: str, dtype: Any) -> Reader:
    """|x| and -x work on the sign bit, whatever the type."""
    if "|" not in changes and "-" not in changes:
        return read
    unsigned = np.dtype(f"u{np.dtype(dtype).itemsize}")
    sign = unsigned.type(1 << (8 * unsigned.itemsize - 1))
    keep, flip = ~(sign * ("|" in changes)), sign * ("-" in changes)
    return lambda c: (read(c).view(unsigned) & keep ^ flip).view(dtype)


Semantics = Callable[[Decoder], Run]
OPCODES: dict[str, Semantics] = {}


def implements(*opcodes: str) -> Callable[[Semantics], Semantics]:
    def record(semantics: Semantics) -> Semantics:
        OPCODES.update(dict.fromkeys(opcodes, semantics))
        return semantics

    return record
