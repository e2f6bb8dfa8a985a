"""MFMA and WMMA: dense, multi-block, block-scaled and 2:4 sparse. The opcode spells out the shape and the types."""

import re
from functools import partial
from typing import Any

import numpy as np

from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.decoder import F32, F64, I32, I64, TYPES, U32, Decoder, Reader, Semantics, Writer
from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.instructions import matrix_factors
from gemmsmith.emulator.instructions.functions import saturated
from gemmsmith.emulator.instructions.matrix_factors import bits_of
from gemmsmith.emulator.instructions.matrix_layouts import Shape, in_wide_wave, result_elements, result_run
from gemmsmith.emulator.memory import Array
from gemmsmith.emulator.registers import Register
from gemmsmith.emulator.steps import Multiply, Run, Unit

_OPCODE = re.compile(
    r"v_(?P<family>mfma|smfmac|wmma|swmmac)(?P<scaled>_scale|_scale16)?"
    r"_(?P<result>f32|i32|f64|f16|bf16)(?P<addend>(?<=bf16)f32)?"
    r"_(?P<rows>4|16|32)x(?P<size>(?P=rows)|(?<=32x)16(?=x128_f4))x(?P<depth>1|2|4|8|16|32|64|128)_?(?:\d+b_)?"
    r"(?P<a>f8f6f4|f4|xf32|bf16|f16|f32|f64|i8|iu8|iu4|fp8|bf8)(?:_(?P<b>fp8|bf8)|_1k)?"
)
_FORMATS = ("fp8", "bf8", "fp6", "bf6", "fp4")


def semantics_of(opcode: str) -> Semantics | None:
    match = _OPCODE.fullmatch(opcode)
    return partial(_multiply, match) if match else None


def _input_names(d: Decoder, match: re.Match[str]) -> list[str]:
    name = "fp4" if match["a"] == "f4" else match["a"]
    if name.startswith("iu"):
        return ["ui"[is_signed] + name[2:] for is_signed in d.switches("neg_lo")[:2]]
    if name != "f8f6f4":
        return [name, match["b"] or name]
    if d.chip.cdna:
        return [_FORMATS[d.number(field, 0, 4)] for field in ("cbsz", "blgp")]
    formats = {f"MATRIX_FMT_{name.upper()}": name for name in _FORMATS}
    return [d.choice(f"matrix_{side}_fmt", formats, "MATRIX_FMT_FP8") for side in "ab"]


def _shape(d: Decoder, match: re.Match[str], result_bits: int) -> Shape:
    size, depth = int(match["size"]), int(match["depth"])
    is_mfma = "mfma" in match["family"]
    d.require(d.chip.cdna > 0 if is_mfma else d.chip.generation >= 11 and size == 16)
    if match["a"] == "iu4" and d.lanes != 32:
        raise Fault("unsupported", f"the emulator has {d.step.opcode} only for waves of 32")
    if not is_mfma:
        return Shape(size, depth, 1, 1 if d.chip.generation == 11 else d.lanes // size, int(match["rows"]) // size)
    blocks = getattr(d.operand(0), "size", 0) * 32 // result_bits * d.lanes // size**2
    groups = d.lanes // (size * blocks) if blocks else 0
    if not groups or groups * size * blocks != d.lanes or depth % groups:
        raise Fault("bad operand", f"the result of {d.step.opcode} has the wrong number of registers")
    return Shape(size, depth, blocks, groups)


def _mfma_passes(d: Decoder, shape: Shape, names: list[str]) -> int:
    """Return its passes, of 4 cycles each."""
    if names[0] == "f64":
        return 4 if shape.size == 4 else 16 if d.chip.cdna == 4 else 8
    is_slow = names[0] == "f32" or ("f8f6f4" in d.opcode and 8 in map(bits_of, names))
    return shape.size // (4 if d.chip.cdna > 2 and shape.blocks == 1 and not is_slow else 2)


def _wmma_shadow(d: Decoder, shape: Shape, names: list[str]) -> int:
    """Return how many vector instructions run beside it on gfx1250."""
    widest = max(map(bits_of, names))
    if d.chip.generation < 12.5 or widest == 32:
        return 0
    if "swmmac" in d.opcode:
        return 4 if "iu" in d.opcode else 2
    if "iu" in d.opcode:
        return 8
    if d.chip.quick_narrow_wmma:
        return 1 if widest * shape.depth * shape.stacked <= 512 and widest <= 8 else 4
    return 8 if "f8f6f4" in d.opcode and widest == 8 else 4


class _Accumulator:
    """Reads and writes [slot, wave, lane]."""

    def __init__(self, d: Decoder, index: int, dtype: Any, slots: int) -> None:
        self._d, self._index, self._dtype, self._size = d, index, dtype, np.dtype(dtype).itemsize
        self._is_spread = self._size == 2 and d.chip.generation == 11  # One value a register, in the half it names.
        self._half = d.switches("op_sel")[2] if self._is_spread else 0
        self._words = slots if self._is_spread else slots * self._size // 4

    def _view(self, c: Cohort, registers: Register) -> Array:
        """[register, part, wave, lane], where the parts of one register or pair are adjacent slots."""
        words = c.v[registers.first : registers.first + registers.size]
        parts: Array = np.moveaxis(words[..., None].view(self._dtype), 3, 1)
        return parts

    def reader(self) -> Reader:
        if not self._d.is_vector(self._index):
            return self._d.source(self._index, self._dtype)
        source = self._d.register(self._index, "v", self._words)
        if self._size == 4:
            return lambda c: c.v[source.first : source.first + source.size].view(self._dtype)
        if self._size == 8:
            return lambda c: c.bytes(source).view(F64).transpose(2, 0, 1)
        if self._is_spread:
            return lambda c: self._view(c, source)[:, self._half].astype(F32)
        return lambda c: self._view(c, source).reshape(-1, len(c), c.lanes).astype(F32)

    def writer(self) -> Writer:
        result = self._d.register(self._index, "v", self._words, written=True)
        self._d.step.merges = self._is_spread

        def write(c: Cohort, values: Array) -> None:
            words = c.v[result.first : result.first + result.size]
            if self._size == 4:
                words.view(self._dtype)[...] = values
            elif self._size == 8:
                words[...] = values.transpose(1, 2, 0).copy().view(U32).transpose(2, 0, 1)
            elif self._is_spread:
                self._view(c, result)[:, self._half] = values
            else:
                self._view(c, result)[...] = values.reshape(-1, 2, len(c), c.lanes)

        return write


def _factors(d: Decoder, match: re.Match[str], names: list[str], shape: Shape) -> tuple[Reader, Reader]:
    if d.chip.generation == 12.5:  # Hints that the next instruction has the same operand.
        d.flag("matrix_a_reuse"), d.flag("matrix_b_reuse")
    if match["family"].startswith("s"):
        d.require(d.chip.cdna > 2 or d.chip.generation >= 12)
        return matrix_factors.sparse(d, names, shape)
    shapes = shape, shape._replace(stacked=1)
    if match["scaled"]:
        d.require((d.chip.cdna == 4 or d.chip.generation == 12.5) and "f4" in match["a"] and shape.depth >= 64)
        a, b = (matrix_factors.scaled(d, i, names, shapes[i], 16 if "16" in match["scaled"] else 32) for i in (0, 1))
    else:
        a, b = (matrix_factors.dense(d, i, names[i], shapes[i]) for i in (0, 1))
    return a, b


def _signed_addend(d: Decoder, read: Reader, dtype: Any) -> Reader:
    if dtype is F64:
        negates, is_magnitude = d.switches("neg")[2], 0
    elif dtype is not I32 and not d.chip.cdna:
        negates, is_magnitude = d.switches("neg_lo")[2], d.switches("neg_hi")[2]
    else:
        return read
    if not negates and not is_magnitude:
        return read
    return lambda c: (np.abs(read(c)) if is_magnitude else read(c)) * (1 - 2 * negates)


def _multiply(match: re.Match[str], d: Decoder) -> Run:
    dtype, names = TYPES[match["result"]], _input_names(d, match)
    result_bits = 8 * np.dtype(dtype).itemsize
    addend_index = 0 if match["family"].startswith("s") else 3
    shape = _shape(d, match, result_bits)
    if match["addend"] and not addend_index:
        raise Fault("unsupported", f"no source says where in its f32 registers {d.step.opcode} puts a bf16 result")
    (a, b), factors = _factors(d, match, names, shape), d.step.reads
    if match["scaled"] and not d.chip.cdna:  # A separate instruction has fetched the scales.
        factors = getattr(d.operand(1), "bits", 0) | getattr(d.operand(2), "bits", 0)
    lanes = 32 if d.chip.generation == 12 else d.lanes
    elements = result_elements(shape.size, shape.blocks * shape.stacked, lanes, result_run(d.chip, result_bits))
    if lanes < d.lanes:
        elements = in_wide_wave(elements)
    write = _Accumulator(d, 0, dtype, len(elements)).writer()
    clamps = dtype is I32 and d.flag("clamp")
    addend = _Accumulator(d, addend_index, F32 if match["addend"] else dtype, len(elements)).reader()
    addend = _signed_addend(d, addend, dtype)
    negates = dtype is F64 and sum(d.switches("neg")[:2]) == 1
    passes = (_mfma_passes if d.chip.cdna else _wmma_shadow)(d, shape, names)
    d.step.unit = Unit.MATRIX
    d.step.multiply = Multiply(shape.size, names[0], passes, factors, getattr(d.operand(addend_index), "bits", 0))

    def run(c: Cohort) -> None:
        if c.active is not None and not d.chip.cdna:  # MFMA ignores the mask.
            raise c.place(Fault("bad operand", f"{d.step.opcode} needs every lane to be on"), ~c.active)
        product = (a(c) @ b(c).swapaxes(2, 3)).reshape(len(c), -1).take(elements, axis=1).swapaxes(0, 1)
        if dtype is I32:
            total = product.astype(I64) + addend(c)
            write(c, saturated(I32)(total) if clamps else total)
        else:
            write(c, addend(c) - product if negates else product + addend(c))

    return run
