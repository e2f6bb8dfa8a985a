"""PTX for arithmetic, conversions and moves."""

from gemmsmith.backends.ptx.writer import Writer, lowers, vector
from gemmsmith.ir import F32, F64, I32, I64, PRED, Op, Var
from gemmsmith.problem.dtypes import F16

_TYPE = {I32: "s32", I64: "s64", F32: "f32", F64: "f64"}
_SIMPLE = {
    **{name: name + ".{type}" for name in ("add", "sub", "min", "max")},
    **{name: name + ".{bits}" for name in ("and", "or", "xor", "shl")},
    **{name: f"setp.{name}.{{type}}" for name in ("lt", "le", "eq", "ne")},
    **{"f" + name: f"setp.{name}.{{type}}" for name in ("lt", "le", "eq")},
    **{"f" + name: name + ".rn.{type}" for name in ("add", "sub", "mul")},
    **{"f" + name: name + ".{type}" for name in ("neg", "abs")},
    "mul": "mul.lo.{type}",
    "mulhi": "mul.hi.u32",
    "shr": "shr.u32",
    "sar": "shr.s32",
    "widen": "cvt.s64.s32",
    "truncate_unsigned": "cvt.rzi.u32.f32",
    "fne": "setp.neu.{type}",
    "fma": "fma.rn.{type}",
    "frint": "cvt.rni.{type}.{type}",
    "fexp2": "ex2.approx.ftz.f32",
    "flog2": "lg2.approx.f32",
    "fsqrt": "sqrt.approx.f32",
}


@lowers(*_SIMPLE)
def _simple(w: Writer, op: Op) -> None:
    type = op.args[0].type
    opcode = _SIMPLE[op.name].format(type=_TYPE.get(type), bits="pred" if type is PRED else f"b{32 * type.words}")
    w.emit(opcode, w.name(op.results[0]), *map(w.name, op.args))


@lowers("frcp")
def _reciprocal(w: Writer, op: Op) -> None:
    w.emit("rcp.approx.ftz.f32" if op.args[0].type is F32 else "rcp.rn.f64", w.name(op.results[0]), w.name(op.args[0]))


@lowers("fmin", "fmax")
def _extreme(w: Writer, op: Op) -> None:
    result, (a, b) = w.name(op.results[0]), map(w.name, op.args)
    if op.args[0].type is F32:
        w.emit(f"{op.name[1:]}.NaN.f32", result, a, b)
    else:
        either_nan, plain = w.compute("p", "setp.nan.f64", a, b), w.compute("d", f"{op.name[1:]}.f64", a, b)
        w.emit("selp.f64", result, "0d7FF8000000000000", plain, either_nan)


@lowers("select")
def _select(w: Writer, op: Op) -> None:
    test, a, b = map(w.name, op.args)
    w.emit(f"selp.{_TYPE[op.results[0].type]}", w.name(op.results[0]), a, b, test)


@lowers("convert")
def _convert(w: Writer, op: Op) -> None:
    source, result = op.args[0], op.results[0]
    rounding = ".rni" if result.type is I32 else "" if (source.type, result.type) == (F32, F64) else ".rn"
    w.emit(f"cvt{rounding}.{_TYPE[result.type]}.{_TYPE[source.type]}", w.name(result), w.name(source))


@lowers("permute")
def _permute(w: Writer, op: Op) -> None:
    if (picks := op.attrs["picks"]) in ((0, 1, 0, 1), (2, 3, 2, 3)):  # So written, packed arithmetic takes it for free.
        half = _halves(w, w.word_registers(op.args[0])[0])[picks[0] // 2]
        w.emit("mov.b32", w.name(op.results[0]), vector([half, half]))
        return
    selector = sum(pick << (4 * index) for index, pick in enumerate(op.attrs["picks"]))
    w.emit("prmt.b32", w.name(op.results[0]), *map(w.name, op.args), hex(selector))


@lowers("pack")
def _pack(w: Writer, op: Op) -> None:
    dtype, result = op.attrs["dtype"], w.name(op.results[0])
    high, low = w.name(op.args[-1]), w.name(op.args[0])
    if dtype.is_fp8:
        w.emit("cvt.u32.u16", result, w.compute("h", f"cvt.rn.satfinite.{dtype.name}x2.f32", high, low))
    else:
        w.emit(f"cvt.rn.{dtype.name}x2.f32", result, high, low)


def _halves(w: Writer, word: str) -> list[str]:
    halves = [w.temporary("h"), w.temporary("h")]
    w.emit("mov.b32", vector(halves), word)
    return halves


@lowers("unpack")
def _unpack(w: Writer, op: Op) -> None:
    dtype, position, word = op.attrs["dtype"], op.attrs["position"], w.word_registers(op.args[0])[0]
    if dtype.is_fp8:
        word = w.compute("r", f"cvt.rn.f16x2.{dtype.name}x2", _halves(w, word)[position // 2])
    w.emit("cvt.f32.f16", w.name(op.results[0]), _halves(w, word)[position % 2])


@lowers("extract")
def _extract(w: Writer, op: Op) -> None:
    source, result, first = op.args[0], op.results[0], op.attrs["word"]
    if source.type is PRED:
        w.emit("mov.pred", w.name(result), w.name(source))
    elif isinstance(source, Var) or result.type in (I64, F64):
        w.set_words(result, w.words(source)[first : first + result.type.words])
    else:
        w.names[result] = w.word_registers(source)[first : first + result.type.words]


@lowers("concat")
def _concat(w: Writer, op: Op) -> None:
    w.set_words(op.results[0], [word for part in op.args for word in w.words(part)])


@lowers("assign")
def _assign(w: Writer, op: Op) -> None:
    source, var = op.args[0], op.results[0]
    if source.type is var.type and var.type in (PRED, I64, F64):
        w.emit("mov.pred" if var.type is PRED else f"mov.{_TYPE[var.type]}", w.name(var), w.name(source))
    else:
        w.set_words(var, w.words(source), op.attrs["word"])


@lowers("declare", "scheduling_fence", "priority")
def _nothing(w: Writer, op: Op) -> None:
    """Registers are declared at the top, and `ptxas` does its own scheduling."""


@lowers("multiply")
def _multiply(w: Writer, op: Op) -> None:
    instruction, (acc, a, b) = op.attrs["instruction"], op.args
    is_double = instruction.acc_type.bits == 64
    total, x, y = map(w.wide_registers if is_double else w.word_registers, (acc, a, b))
    if instruction.mnemonic:
        w.emit(instruction.mnemonic, vector(total), vector(x), vector(y), vector(total))
    elif instruction.acc_type is F16:
        w.emit("cvt.u32.u16", total[0], w.compute("h", "fma.rn.f16", *(_halves(w, g[0])[0] for g in (x, y, total))))
    else:
        opcode = "mad.lo.s32" if instruction.acc_type.kind == "int" else f"fma.rn.{instruction.acc_type.name}"
        w.emit(opcode, total[0], x[0], y[0], total[0])
    for index, double in enumerate(total if is_double and not w.has_wide_registers(acc) else ()):
        w.emit("mov.b64", vector(w.registers(acc)[2 * index : 2 * index + 2]), double)
