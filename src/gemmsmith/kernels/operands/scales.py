"""Finding, loading and decoding block scales, whichever loop carries them."""

from gemmsmith import ir
from gemmsmith.ir import F32, Bytes, Operand, Value
from gemmsmith.kernels.arguments import Product
from gemmsmith.problem.dtypes import BF16, E8M0
from gemmsmith.solution.operands.plan import OperandPlan
from gemmsmith.solution.operands.scales import ScalePlan

_NAN_CODE, _BF16_NAN = 0xFF, 0x7FC0


def entry_of(plan: OperandPlan, row: Operand, depth: Operand) -> dict[str, Operand]:
    """Return where a tensor of scales or metadata describes the operand's element at this row and depth."""
    if plan.scales:
        return plan.scales.entry(row, depth // plan.scales.depth)
    return {plan.axis: row, "k": depth // plan.block("k")}


def entries_along(plan: OperandPlan, product: Product, axis: str) -> Value:
    """Return how many blocks the operand has along `axis`. The last may be cut short."""
    return ir.ceil_div(product.size(axis), plan.block(axis))


def decoded_scale(scales: ScalePlan, stored: Bytes) -> Bytes:
    """Return one word: the scale in f32, or its two halves in bf16."""
    dtype = scales.blocks.tensor.dtype
    if not scales.is_halved:
        return Bytes(ir.extract(ir.unpack(stored.value, stored.offset // dtype.bytes, dtype), 0), 0)
    word, byte = divmod(stored.offset, 4)
    code = (ir.extract(stored.value, word) >> (8 * byte)) & 0xFF
    smaller, larger = (((code + E8M0.exponent_bias + up) >> 1) << BF16.mantissa_bits for up in (0, 1))
    return Bytes(smaller | (ir.select(code.eq(_NAN_CODE), _BF16_NAN, larger) << 16), 0)


def scale_factors(scales: ScalePlan, decoded: Bytes) -> list[Value]:
    """Return the numbers whose product is the scale."""
    value, offset = decoded
    if not scales.is_halved:
        return [ir.extract(value, offset // 4, F32)]
    halves = (0, 1) if scales.axis == "m" else (1, 0)  # A's smaller half meets B's larger one.
    return [ir.unpack(value, offset // 2 + half, BF16) for half in halves]
