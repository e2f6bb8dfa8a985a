"""Tensile's letters, names and numbers for element types."""

from typing import Any, Literal

from gemmsmith.errors import InvalidInput, Unsupported, unknown
from gemmsmith.formats.tensile.document import shown
from gemmsmith.problem import DType, dtypes
from gemmsmith.targets import Target

Dialect = Literal["classic", "lite"] | None  # None where the file does not show which.

_COMMON = ("S", "D", "C", "Z", "H", "4xi8", "I", "B", "I8")
# Older TensileLite files have no FNUZ letters, so 11 to 14 go by the target in every version.
_NUMBERED = {
    "classic": (*_COMMON, "X", "F8", "B8", "F8B8", "B8F8"),
    "lite": (*_COMMON, "I64", "X", "F8", "B8", "F8B8", "B8F8", "F8O", "B8O", "F8B8O", "B8F8O", "F6", "B6", "F4", "E8"),
}
_LONG_NAMES = {
    "single": "S", "float": "S", "double": "D", "complexSingle": "C", "complexFloat": "C", "complexDouble": "Z",
    "half": "H", "int8x4": "4xi8", "int32": "I", "bfloat16": "B", "int8": "I8", "int64": "I64", "xfloat32": "X",
    "float8": "F8", "bfloat8": "B8", "float8Bfloat8": "F8B8", "bfloat8Float8": "B8F8", "float8_fnuz": "F8N",
    "bfloat8_fnuz": "B8N", "float8Bfloat8_fnuz": "F8B8N", "bfloat8Float8_fnuz": "B8F8N", "float6": "F6",
    "bfloat6": "B6", "float4": "F4",
}  # fmt: skip
_PLAIN = {
    "S": dtypes.F32, "D": dtypes.F64, "C": dtypes.C64, "Z": dtypes.C128, "H": dtypes.F16, "I": dtypes.I32,
    "B": dtypes.BF16, "I8": dtypes.I8, "X": dtypes.TF32, "F8N": dtypes.E4M3FNUZ, "B8N": dtypes.E5M2FNUZ,
    "F8O": dtypes.E4M3, "B8O": dtypes.E5M2, "F6": dtypes.E2M3, "B6": dtypes.E3M2, "F4": dtypes.E2M1,
    "E8": dtypes.E8M0, "4xi8": dtypes.I8,
}  # fmt: skip
K_MULTIPLES = {"F4": 2, "F6": 4, "B6": 4}  # Values that fill whole bytes.
_NARROW = ("F8", "B8", "F6", "B6", "F4")
_PAIRS = {
    a + b + suffix: (a + suffix, b + suffix)
    for a in _NARROW
    for b in _NARROW
    for suffix in (("", "N", "O") if a[1] == b[1] == "8" else ("",))
    if a != b
}
_WITHOUT_KERNELS = {
    "I64": "there are no kernels for 64-bit integers",
    "E5M3": "no kernel reads E5M3",
}
_LETTERS = [name for name in (*_PLAIN, "F8", "B8", *_PAIRS, *_WITHOUT_KERNELS) if not name.endswith("O")]
_SPELLINGS = {name.lower(): letters for name, letters in (_LONG_NAMES | {name: name for name in _LETTERS}).items()}


def letters_of(value: Any, dialect: Dialect) -> str:
    if isinstance(value, str):
        if value.lower() not in _SPELLINGS:
            raise unknown("data type", value[:40], [*_LETTERS, *_LONG_NAMES])
        return _SPELLINGS[value.lower()]
    names = _NUMBERED[dialect] if dialect else _COMMON
    if type(value) is not int or not 0 <= value < len(names):
        hint = "numbers from 9 up differ between Tensile and TensileLite, so " if type(value) is int else ""
        raise InvalidInput(f"{shown(value)} names no data type here; {hint}write its letters, such as H or F8")
    return names[value]


def for_operand(letters: str, side: str) -> str:
    return _PAIRS[letters]["ab".index(side)] if letters in _PAIRS else letters


def refusal_of(letters: str) -> str | None:
    return _WITHOUT_KERNELS.get(letters)


def dtype_of(letters: str, target: Target) -> DType:
    """F8 and B8 are the encodings that the target multiplies."""
    if reason := refusal_of(letters):
        raise Unsupported(reason)
    if letters in ("F8", "B8"):
        letters += "N" if any(i.a_type is dtypes.E4M3FNUZ for i in target.instructions) else "O"
    return _PLAIN[letters]


def letters_for(dtype: DType) -> str:
    return next(letters for letters, plain in _PLAIN.items() if plain is dtype)


def number_for(a: DType, b: DType | None = None) -> int:
    """Return the type's number, as current TensileLite numbers it.

    Only pairs of 8-bit types have numbers, so any other goes by A.
    """
    first, second = letters_for(a), letters_for(b or a)
    letters = first if first == second or not (a.is_fp8 and b and b.is_fp8) else first[:2] + second
    return _NUMBERED["lite"].index(letters.removesuffix("N"))
