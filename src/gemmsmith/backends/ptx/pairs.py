"""PTX for arithmetic on pairs of 16-bit numbers, and for logic of three inputs."""

from gemmsmith.backends.ptx.writer import Writer, lowers
from gemmsmith.ir import Op
from gemmsmith.problem.dtypes import F16

_X, _MASK, _BITS = 0xF0, 0xCC, 0xAA  # `lop3` takes its function's value on these three inputs.
_TRUTH_TABLES = {"masked_or": (_X & _MASK) | _BITS, "masked_xor": (_X & _MASK) ^ _BITS}
_BF16_ONES, _NEGATIVE_ZEROS = "0x3F803F80", "0x80008000"


@lowers(*_TRUTH_TABLES)
def _logic(w: Writer, op: Op) -> None:
    w.emit("lop3.b32", w.name(op.results[0]), *map(w.name, op.args), hex(_TRUTH_TABLES[op.name]))


@lowers("pair_add", "pair_mul")
def _pair(w: Writer, op: Op) -> None:
    result = w.name(op.results[0])
    a, b = (w.word_registers(arg)[0] for arg in op.args)
    if op.attrs["dtype"] is F16:
        w.emit(f"{op.name.removeprefix('pair_')}.rn.f16x2", result, a, b)
    elif op.name == "pair_add":  # Before sm_90, the fused multiply-add is all that bf16 has.
        w.emit("fma.rn.bf16x2", result, a, w.compute("r", "mov.b32", _BF16_ONES), b)
    else:
        w.emit("fma.rn.bf16x2", result, a, b, w.compute("r", "mov.b32", _NEGATIVE_ZEROS))
