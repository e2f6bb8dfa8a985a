"""Which calls can read an operand in the order that `prepack` gave it. The others get a plain copy."""

from typing import Any

from gemmsmith.api.encoded import Encoded
from gemmsmith.api.options import Arguments
from gemmsmith.errors import Error
from gemmsmith.problem import dtype_named, shuffles
from gemmsmith.problem.dtypes import U8
from gemmsmith.problem.weights import HALF_TYPES


def with_readable_orders(arguments: Arguments) -> Arguments:
    """Replace each prepacked operand that this call could not read by a plain copy, so that `prepack` fails no call."""
    for side in "ab":
        operand = arguments[side]
        order: str = getattr(operand, "order", "") if isinstance(operand, Encoded) else ""
        if order and not (_reads_shuffled if order == shuffles.SHUFFLED else _decodes)(side, arguments):
            arguments = {**arguments, side: operand._in_plain_order()}
    return arguments


def _reads_shuffled(side: str, arguments: Arguments) -> bool:
    """Say whether a kernel for this call can read that operand shuffled."""
    operand, fused = arguments[side], arguments.get("epilogue")
    if "subscripts" in arguments or arguments.get("bias_gradient_of") in ("a", "b"):
        return False
    has_one_for_each_group = side == "b" and operand.ndim == 3
    if arguments.get("offsets") is not None and not has_one_for_each_group:
        return False
    widest = shuffles.SCALES if hasattr(operand, "scales") else shuffles.of_values(U8)
    return side == "a" or not fused or widest.holds_pairs(fused.trace.function.pairs, operand.shape[-1])


def _decodes(side: str, arguments: Arguments) -> bool:
    """Say whether this call can decode that operand to 16 bits, which is the only way to read the other orders."""
    other = arguments["b" if side == "a" else "a"]
    precision = arguments.get("precision")
    is_sparse = isinstance(other, Encoded) and hasattr(other, "metadata")
    return not is_sparse and (precision is None or _names_16_bits(precision))


def _names_16_bits(precision: Any) -> bool:
    names = precision if isinstance(precision, list | tuple) else [precision]
    try:
        return all(dtype_named(name) in HALF_TYPES for name in names)
    except Error:  # Lowering will refuse it, in any order.
        return True
