"""One name for an operand's elements together with their scales, the same in Python, commands and tables.

operand_type("mxfp4")         ==  OperandType(E2M1, "mx")
operand_type("e4m3_128x128")  ==  OperandType(E4M3, "128x128")
operand_type("bf16")          ==  OperandType(BF16)
"""

from dataclasses import dataclass

from gemmsmith.errors import InvalidInput, unknown
from gemmsmith.problem.block_scales import GROUPS, SCALINGS, WHOLE_ROW
from gemmsmith.problem.dtypes import DTYPES, E2M1, E2M3, E3M2, E4M3, E5M2, I4, I8, U4, U8, DType, dtype_named
from gemmsmith.problem.problem_type import ProblemType


@dataclass(frozen=True)
class OperandType:
    dtype: DType
    scaling: str = ""  # A key of SCALINGS, if it has scales.


QUANTIZED = {
    "mxfp8": OperandType(E4M3, "mx"),
    "mxfp6": OperandType(E2M3, "mx"),
    "mxfp4": OperandType(E2M1, "mx"),
    **{f"mxfp{t.bits}_{t}": OperandType(t, "mx") for t in (E4M3, E5M2, E2M3, E3M2, E2M1)},
    **{f"{t}_{block}": OperandType(t, block) for t in DTYPES.values() if t.is_fp8 for block in ("1x128", "128x128")},
    **{t.name: OperandType(t) for t in (E2M3, E3M2, E2M1)},
    **{f"{t}_row": OperandType(t, "row") for t in DTYPES.values() if t.is_fp8},
    **{f"{t}_{group}": OperandType(t, f"int {group}") for t in (I4, U4, I8, U8) for group in GROUPS},
    "nvfp4": OperandType(E2M1, "nv"),
}
_NAMES = {operand_type: name for name, operand_type in reversed(QUANTIZED.items())}


def operand_type(name: str) -> OperandType:
    try:
        return QUANTIZED.get(name) or OperandType(dtype_named(name))
    except InvalidInput:
        raise unknown("type", name, [*DTYPES, *QUANTIZED]) from None


def operand_label(problem_type: ProblemType, side: str) -> str:
    """Name the operand as it is multiplied or dequantised, such as "bf16", "f16x3", "mxfp4" or "sparse f16"."""
    factor = problem_type.factor_types["ab".index(side)]
    scales = problem_type.scales(side)
    label = problem_type.pieces or factor.name
    if scales:
        factor = problem_type.tensors[side].dtype if scales.dequantized else factor
        block = "row" if scales.depth == WHOLE_ROW else f"{scales.rows}x{scales.depth}"
        named = (name for name, facts in SCALINGS.items() if facts == (scales.tensor.dtype, scales.depth, scales.rows))
        label = _NAMES.get(OperandType(factor, next(named, "other")), f"{factor}_{block}")
    return f"sparse {label}" if side == problem_type.sparse else label
