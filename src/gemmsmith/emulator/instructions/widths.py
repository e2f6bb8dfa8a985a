"""How the data of a load or a store sits in registers, for global memory and LDS alike."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gemmsmith.emulator.cohort import Cohort
from gemmsmith.emulator.decoder import I8, I16, I32, U8, Decoder
from gemmsmith.emulator.memory import Array

Load = Callable[[Cohort, Array, Array | None], None]  # Takes [wave, lane, byte] and its doubt.
Store = Callable[[Cohort], tuple[Array, Array | None]]


class Width(NamedTuple):
    size: int
    is_signed: bool = False
    half: int | None = None  # It moves only this half of a register.


def _spellings() -> dict[str, Width]:
    plain = {
        **dict.fromkeys(("byte", "ubyte", "b8", "u8"), Width(1)),
        **dict.fromkeys(("short", "ushort", "b16", "u16"), Width(2)),
        **dict.fromkeys(("sbyte", "i8"), Width(1, True)),
        **dict.fromkeys(("sshort", "i16"), Width(2, True)),
    }
    halves = {
        spelling: width._replace(half=half)
        for name, width in plain.items()
        for half, d16 in enumerate(("d16", "d16_hi"))
        for spelling in (f"{name}_{d16}", f"{d16}_{name}")
    }
    words = {name: Width(4 * n) for n in (1, 2, 3, 4) for name in (re.sub("x1", "", f"dwordx{n}"), f"b{32 * n}")}
    return plain | halves | words


WIDTHS = _spellings()


def _extended(data: Array, is_signed: bool) -> Array:
    narrow = (I8 if data.shape[2] == 1 else I16) if is_signed else f"u{data.shape[2]}"
    return np.ascontiguousarray(data).view(narrow).astype(I32).view(U8)


def loader(d: Decoder, index: int, width: Width) -> Load:
    result = d.register(index, "v", -(-width.size // 4), written=True)
    origin = f"LDS that line {d.line} reads before anything has written it"
    half = result.half or width.half or 0
    part = slice(2 * half, 2 * half + 2)
    clears = d.chip.generation == 9 and d.chip.cdna > 0  # With ECC, a load of one half does not keep the other.

    def merged(new: Array, old: Array | None) -> Array:
        whole = np.zeros_like(new) if old is None or clears else old
        whole[..., part] = new[..., :2]
        return whole

    def load(c: Cohort, data: Array, doubt: Array | None) -> None:
        if width.size < 4:
            data = _extended(data, width.is_signed)
            doubt = None if doubt is None else _extended(doubt, width.is_signed)
        if width.half is not None:
            doubt = merged(np.zeros_like(data) if doubt is None else doubt, c.undefined.doubt_bytes(c, result))
            data = merged(data, c.bytes(result))
        c.set_bytes(result, data)
        c.undefined.loaded(c, result, doubt, origin if doubt is not None else "")

    return load


def storer(d: Decoder, index: int, width: Width) -> Store:
    source = d.register(index, "v", -(-width.size // 4))
    first = 2 * (source.half or width.half or 0)
    part = slice(first, first + width.size)

    def store(c: Cohort) -> tuple[Array, Array | None]:
        doubt = c.undefined.doubt_bytes(c, source)
        return c.bytes(source)[..., part], None if doubt is None else doubt[..., part]

    return store
