"""Element types, as a table of facts.

`tf32` is a way of multiplying, not of storing: its values lie in memory as `f32`.

Types of 4 and 6 bits are packed along K, and the unit that they are stored in is the byte. So their
`bytes` is 1, their stride along K is 1, and `bytes_of(count)` is the room that `count` of them take.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gemmsmith.errors import unknown

Array = NDArray[Any]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    kind: Literal["float", "int", "complex"]
    bits: int
    numpy: np.dtype[Any]
    mantissa_bits: int = 0
    exponent_bias: int = 0
    largest: float = 0.0
    has_infinity: bool = True

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_named, (self.name,)  # Types compare by identity, also in a worker process.

    @property
    def bytes(self) -> int:
        """Of the unit that the type is stored in."""
        return max(1, self.bits // 8)

    def bytes_of(self, count: int) -> int:
        return -(-count * self.bits // 8)

    @property
    def fills_bytes(self) -> int:
        """The fewest values that make whole bytes."""
        return 8 // math.gcd(8, self.bits)

    @property
    def is_sub_byte(self) -> bool:
        return self.bits < 8

    @property
    def stored_numpy(self) -> np.dtype[Any]:
        """The type of an array that holds these values as a kernel reads them."""
        return np.dtype(np.uint8) if self.is_sub_byte else self.numpy

    @property
    def is_fp8(self) -> bool:
        return self.kind == "float" and self.bits == 8 and self.mantissa_bits > 0

    @property
    def has_negative_zero(self) -> bool:
        return not self.name.endswith("fnuz")

    @property
    def parts(self) -> int:
        return 2 if self.kind == "complex" else 1

    @property
    def real(self) -> "DType":
        """The type of one part of a complex number; any other type is its own."""
        return self if self.kind != "complex" else F32 if self.bits == 64 else F64

    @property
    def unit_roundoff(self) -> float:
        return 0.0 if self.kind == "int" else 2.0 ** -(self.mantissa_bits + 1)

    @property
    def smallest(self) -> float:
        """The least positive value."""
        return 1.0 if self.kind == "int" else 2.0 ** (1 - self.exponent_bias - self.mantissa_bits)


def _float(name: str, scalar: Any, *, has_infinity: bool = True) -> DType:
    info = ml_dtypes.finfo(scalar)  # type: ignore[no-untyped-call]
    return DType(name, "float", info.bits, np.dtype(scalar), info.nmant, 1 - info.minexp, float(info.max), has_infinity)


F64 = _float("f64", np.float64)
F32 = _float("f32", np.float32)
TF32 = DType("tf32", "float", 32, F32.numpy, 10, F32.exponent_bias, F32.largest)
F16 = _float("f16", np.float16)
BF16 = _float("bf16", ml_dtypes.bfloat16)
E4M3 = _float("e4m3", ml_dtypes.float8_e4m3fn, has_infinity=False)
E5M2 = _float("e5m2", ml_dtypes.float8_e5m2)
E4M3FNUZ = _float("e4m3fnuz", ml_dtypes.float8_e4m3fnuz, has_infinity=False)
E5M2FNUZ = _float("e5m2fnuz", ml_dtypes.float8_e5m2fnuz, has_infinity=False)
E2M3 = _float("e2m3", ml_dtypes.float6_e2m3fn, has_infinity=False)
E3M2 = _float("e3m2", ml_dtypes.float6_e3m2fn, has_infinity=False)
E2M1 = _float("e2m1", ml_dtypes.float4_e2m1fn, has_infinity=False)
E8M0 = DType("e8m0", "float", 8, np.dtype(ml_dtypes.float8_e8m0fnu), 0, 127, 2.0**127, False)  # 2^(byte - 127).
U4 = DType("u4", "int", 4, np.dtype(ml_dtypes.uint4), largest=15)
I4 = DType("i4", "int", 4, np.dtype(ml_dtypes.int4), largest=7)
U8 = DType("u8", "int", 8, np.dtype(np.uint8), largest=255)
I8 = DType("i8", "int", 8, np.dtype(np.int8), largest=127)
I32 = DType("i32", "int", 32, np.dtype(np.int32), largest=2**31 - 1)
I64 = DType("i64", "int", 64, np.dtype(np.int64), largest=2**63 - 1)  # Only an epilogue reads these two.
BOOL = DType("bool", "int", 8, np.dtype(np.bool_), largest=1)
C64 = DType("c64", "complex", 64, np.dtype(np.complex64), F32.mantissa_bits, F32.exponent_bias, F32.largest)
C128 = DType("c128", "complex", 128, np.dtype(np.complex128), F64.mantissa_bits, F64.exponent_bias, F64.largest)

DTYPES = {t.name: t for t in (F64, F32, TF32, F16, BF16, I8, I32, C64, C128, E4M3, E5M2, E4M3FNUZ, E5M2FNUZ)}
MX_ELEMENTS = (E4M3, E5M2, E2M3, E3M2, E2M1)  # Any of these multiplies any other.
ALL_DTYPES = {**DTYPES, **{t.name: t for t in (E2M3, E3M2, E2M1, E8M0, U8, U4, I4)}}  # With those of encoded operands.
_BY_NUMPY_NAME = {t.numpy.name: t for t in (*ALL_DTYPES.values(), I64, BOOL) if t is not TF32}
_BY_NUMPY_NAME[I64.name] = I64


def dtype_named(name: object) -> DType:
    """Return the type for one of our names, or for a NumPy or PyTorch type."""
    if isinstance(name, DType):
        return name
    text = name.__name__ if isinstance(name, type) else str(name).removeprefix("torch.")
    found = ALL_DTYPES.get(text) or _BY_NUMPY_NAME.get(text)
    if found is None:
        raise unknown("type", text, DTYPES)
    return found


def can_multiply(a: DType, b: DType) -> bool:
    return a is b or (a.is_fp8 and b.is_fp8) or (a in MX_ELEMENTS and b in MX_ELEMENTS)


def natural_accumulator(factor: DType) -> DType:
    return I32 if factor.kind == "int" else factor if factor in (F64, C64, C128) else F32


def stored_as(dtype: DType) -> DType:
    return F32 if dtype is TF32 else dtype


def quantize(values: Array, dtype: DType) -> Array:
    """Round to `dtype` as a kernel does: to nearest even, with finite fp8 and int8 results clamped."""
    if dtype is I32 and values.dtype.kind == "f":
        values = np.clip(np.rint(values), -(2.0**31), dtype.largest)
    elif dtype.kind == "int" and dtype.bits <= 8:
        values = np.clip(np.rint(values), dtype.largest + 1 - 2**dtype.bits, dtype.largest)
    elif dtype.is_fp8 or dtype.is_sub_byte:
        values = np.where(np.isfinite(values), np.clip(values, -dtype.largest, dtype.largest), values)
    with np.errstate(all="ignore"):
        return values.astype(dtype.numpy)
