"""Addressing for the small kernels round a layer's products. Their arguments are dense arrays, known by name."""

from gemmsmith import ir
from gemmsmith.ir import I64, Operand, Pointer, Value


def entry(table: str, position: Operand, mask: Value | bool = True, size: int = 4) -> Pointer:
    return Pointer(ir.param(table, I64) + ir.widen(position) * size, mask=mask)
