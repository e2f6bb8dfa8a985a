"""The A and B of a matrix instruction, from registers to values: unpacked, scaled, or spread out by a sparse index.

Each reader gives [wave, block, row or column, k], in a type that holds every product exactly.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from gemmsmith.emulator.chips import Chip
from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.decoder import BF16, F16, F32, F64, I8, TYPES, U8, U16, U32, U64, Decoder, Reader
from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.instructions.conversions import small_float
from gemmsmith.emulator.instructions.matrix_layouts import Shape, factor_places, factor_run, sparse_runs
from gemmsmith.emulator.memory import Array

_BITS = {"f64": 64, "f32": 32, "xf32": 32, "f16": 16, "bf16": 16, "fp6": 6, "bf6": 6, "fp4": 4, "i4": 4, "u4": 4}
_CODES: dict[str, Any] = {
    "f16": F16,
    "fp6": ml_dtypes.float6_e2m3fn,
    "bf6": ml_dtypes.float6_e3m2fn,
    "fp4": ml_dtypes.float4_e2m1fn,
    "i4": ml_dtypes.int4,
    "u4": ml_dtypes.uint4,
    "i8": I8,
    "u8": U8,
}
_BYTES = np.arange(256, dtype=U8)
_E8 = "MATRIX_SCALE_FMT_E8"
_SCALE_FORMATS: dict[str, Array] = {
    _E8: _BYTES.view(ml_dtypes.float8_e8m0fnu).astype(F64),
    "MATRIX_SCALE_FMT_E4M3": _BYTES.view(ml_dtypes.float8_e4m3fn).astype(F64),
    # Unsigned, with f16's bias, no infinity, and one NaN.
    "MATRIX_SCALE_FMT_E5M3": np.array(
        [*((code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 18) for code in range(255)), np.nan]
    ),
}


def bits_of(name: str) -> int:
    return _BITS.get(name, 8)


@cache
def _values_of(dtype: Any, bits: int) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.arange(1 << bits, dtype=U16 if bits > 8 else U8).view(dtype), F32)


def _unpacker(chip: Chip, name: str) -> Callable[[Array], Array]:
    """Return a function from [wave, lane, byte] to [wave, lane, slot]."""
    bits = bits_of(name)
    if name == "xf32":
        return lambda data: (data.view(U32) & 0xFFFFE000).view(F32).astype(F64)
    if bits >= 32:
        return lambda data: data.view(TYPES[name]).astype(F64)
    if name == "bf16":
        return lambda data: data.view(BF16).astype(F32)
    values = _values_of(_CODES.get(name) or small_float(chip, name), bits)
    if bits >= 8:
        return lambda data: values.take(data.view(f"u{bits // 8}"))

    def unpack(data: Array) -> Array:
        triples = data.reshape(*data.shape[:2], -1, bits // 2)  # Four values fill two or three bytes.
        words = triples.astype(U32) @ (1 << (8 * np.arange(bits // 2, dtype=U32)))
        codes = words[..., None] >> (bits * np.arange(4, dtype=U32)) & ((1 << bits) - 1)
        return values.take(codes.reshape(*data.shape[:2], -1))

    return unpack


def _signs(d: Decoder, side: int, name: str, slots: int) -> Array | None:
    """WMMA can negate a float operand: neg_lo the low half of each register, or all of an f32, and neg_hi the rest."""
    if d.chip.cdna or bits_of(name) < 16:
        return None
    low, high = d.switches("neg_lo")[side], d.switches("neg_lo" if name == "f32" else "neg_hi")[side]
    return np.resize(np.array([1 - 2 * low, 1 - 2 * high], F32), slots) if low or high else None


def _broadcast(d: Decoder, side: int, places: Array, shape: Shape) -> Array:
    """cbsz and abid hand one block of A to its neighbours; blgp rearranges the lanes of B."""
    if side == 0:
        spread = d.number("cbsz", 0, shape.blocks.bit_length() - 1)
        chosen = d.number("abid", 0, (1 << spread) - 1)
        return places[(np.arange(shape.blocks) >> spread << spread) + chosen] if spread else places
    if not (pattern := d.number("blgp", 0, 7)):
        return places
    lane, slot = np.divmod(places, slots := shape.depth // shape.groups)
    moved = {1: lane % 32, 2: lane % 32 + 32, 3: (lane + 16) % 64}.get(pattern, lane % 16 + 16 * (pattern - 4))
    rearranged: Array = moved * slots + slot
    return rearranged


def dense(d: Decoder, side: int, name: str, shape: Shape, run: int = 0) -> Reader:
    """`side` is 0 for A and 1 for B."""
    bits, slots = bits_of(name), shape.stacked * shape.depth // shape.groups
    source = d.register(side + 1, "v", slots * bits // 32)
    unpack = _unpacker(d.chip, name)
    places = factor_places(shape, run or factor_run(d.chip, bits, shape))
    signs, is_repeated = _signs(d, side, name, slots), d.chip.generation == 11
    if re.match(r"v_mfma(?!.*(f64|f8f6f4))", d.opcode):
        places = _broadcast(d, side, places, shape)

    def read(c: Cohort) -> Array:
        data = c.bytes(source)
        if is_repeated and (differs := data[:, :-16] != data[:, 16:]).any():
            detail = f"lanes 16 to {c.lanes - 1} of operand {side + 2} must repeat lanes 0 to 15"
            raise c.place(Fault("bad operand", detail), differs)
        values = unpack(data) if signs is None else unpack(data) * signs
        return values.reshape(len(c), -1).take(places, axis=1)

    return read


def _scale_values(d: Decoder, side: int, names: list[str]) -> Array:
    """Return what each byte means. Only fp4 may have other scales than E8M0, and two fp4 operands must agree."""
    if d.chip.cdna:
        return _SCALE_FORMATS[_E8]
    own, other = (f"matrix_{letter}_scale_fmt" for letter in ("ab", "ba")[side])
    is_free = d.text(own, _E8) == _E8 or names[side] == "fp4"
    if not is_free or (names == ["fp4", "fp4"] and d.text(own, _E8) != d.text(other, _E8)):
        raise Fault("bad operand", f"{own} must be E8 unless its operand is fp4, and the same for two fp4 operands")
    values: Array = d.choice(own, _SCALE_FORMATS, _E8)
    return values


def scaled(d: Decoder, side: int, names: list[str], shape: Shape, block_depth: int) -> Reader:
    """Apply one scale for each row and `block_depth` values of k."""
    factor, values = dense(d, side, names[side], shape), _scale_values(d, side, names)
    read = d.words(4 + side, U32 if block_depth == 32 else U64)
    part, row, block = np.ogrid[: shape.stacked, : shape.size, : shape.depth // block_depth]
    if d.chip.cdna:
        byte = d.switches("op_sel")[side] + 2 * d.switches("op_sel_hi")[side]
        lane, shift = part + row + shape.size * block, np.array(8 * byte, U32)
    else:
        rows = {"MATRIX_SCALE_ROW0": 0} | ({"MATRIX_SCALE_ROW1": 1} if shape.stacked == 1 else {})
        half = d.choice(f"matrix_{'ab'[side]}_scale", rows, "MATRIX_SCALE_ROW0")
        lane, shift = row + shape.size * (part + half), 8 * block.astype(U32)
    must_repeat = not d.chip.cdna and not d.is_vector(4 + side)

    def read_scaled(c: Cohort) -> Array:
        codes = np.broadcast_to(read(c), (len(c), c.lanes))[:, lane] >> shift & 0xFF
        if must_repeat and (codes != codes[..., :1]).any():
            raise Fault("unsupported", "no source says which byte of a scalar scale counts; repeat it in all of them")
        product: Array = factor(c) * values[codes].repeat(block_depth, axis=3)
        return product

    return read_scaled


def sparse(d: Decoder, names: list[str], shape: Shape) -> tuple[Reader, Reader]:
    """A keeps two of every four k. Operand 3 holds a 2-bit position for each, in one of several sets."""
    runs = sparse_runs(d.chip, bits_of(names[0]), shape)
    kept_shape = shape._replace(depth=shape.depth // 2)
    slots = kept_shape.depth // shape.groups
    kept = dense(d, 0, names[0], kept_shape, runs.kept)
    index = d.words(3, U64 if slots > 16 else U32)
    chosen = d.number("abid" if d.chip.cdna else "index_key", 0, max(0, 16 // slots - 1))
    lane, slot = np.divmod(factor_places(kept_shape, runs.positions), slots)
    shift = (2 * (slot + slots * chosen)).astype(U32)
    if not d.is_vector(3):
        raise Fault("bad operand", f"the index of {d.step.opcode} must be in vector registers")

    def read(c: Cohort) -> Array:
        values, positions = kept(c)[..., None], (index(c)[:, lane] >> shift & 3)[..., None]
        spread = np.where(positions == np.arange(4), values, 0)
        total: Array = spread[..., ::2, :] + spread[..., 1::2, :]
        return total.reshape(*total.shape[:3], shape.depth)

    return read, dense(d, 1, names[1], shape, runs.dense)
