"""Instructions for arithmetic and moves."""

from gemmsmith.backends.amdgpu.machine import VCC, Ref, Source, Unit, file_of, new
from gemmsmith.backends.amdgpu.select.emitter import ALL_ONES, Emitter, selects
from gemmsmith.errors import Unsupported
from gemmsmith.ir import F32, F64, I32, PRED, Op, Value
from gemmsmith.targets import MatrixInstruction

# The scalar opcode, the vector one, and the vector one that takes its sources the other way round.
_INTEGER = {
    "add": ("s_add_u32", "v_add_u32", "v_add_u32"),
    "sub": ("s_sub_u32", "v_sub_u32", "v_subrev_u32"),
    "mul": ("s_mul_i32", "v_mul_lo_u32", ""),
    "mulhi": ("s_mul_hi_u32", "v_mul_hi_u32", ""),
    "shl": ("s_lshl_b32", "", "v_lshlrev_b32"),
    "shr": ("s_lshr_b32", "", "v_lshrrev_b32"),
    "sar": ("s_ashr_i32", "", "v_ashrrev_i32"),
    **{name: (f"s_{name}_b32", f"v_{name}_b32", f"v_{name}_b32") for name in ("and", "or", "xor")},
    **{name: (f"s_{name}_i32", f"v_{name}_i32", f"v_{name}_i32") for name in ("min", "max")},
}
_FLOAT_REVERSED = {"fadd": "v_add_f32", "fmul": "v_mul_f32", "fsub": "v_subrev_f32"}
_TRANSCENDENTAL = {"frcp": "v_rcp_f32", "fexp2": "v_exp_f32", "flog2": "v_log_f32", "fsqrt": "v_sqrt_f32"}
_SIGN, _QUIET_NAN = 0x80000000, 0x7FF80000  # The second is a NaN both as f32 and as the high word of f64.


def integer(e: Emitter, name: str, result: Ref, a: Source, b: Source) -> Ref:
    scalar, forward, backward = _INTEGER[name]
    if result.reg.file == "s" and (name != "mulhi" or e.dialect.scalar_high_products):
        e.salu(scalar, result, a, b)
        return result
    opcode, sources = (backward, (b, a)) if backward and (not forward or file_of(b) != "v") else (forward, (a, b))
    if name in ("add", "sub") and not e.dialect.plain_adds:
        e.valu(opcode.replace("_u32", "_co_u32"), (result, VCC), *sources, short=True)
    else:
        e.valu(opcode, result, *sources, short=bool(backward))
    return result


@selects(*_INTEGER)
def _integer(e: Emitter, op: Op) -> None:
    (a, b), value = op.args, op.results[0]
    result = e.place(value)
    if value.type is PRED:
        e.salu(f"s_{op.name}_{e.mask_type}", result, e.source(a), e.source(b))
        e.in_scc = value if value.uniform else None
    elif value.type is I32:
        integer(e, op.name, result, e.source(a), e.source(b))
    elif op.name == "mul":
        _long_product(e, result, e.words(a), e.words(b))
    elif op.name in ("add", "sub"):
        long_sum(e, op.name, result, e.words(a), e.words(b))
    elif op.name in ("and", "or", "xor"):
        for part, x, y in zip(result.words, e.words(a), e.words(b), strict=True):
            integer(e, op.name, part, x, y)
    else:
        raise Unsupported(f"{e.target.name} kernels have no 64-bit {op.name}; work on the two words")


def long_sum(e: Emitter, name: str, result: Ref, a: list[Source], b: list[Source]) -> None:
    with_carry = "addc" if name == "add" else "subb"
    if result.reg.file == "s":
        e.salu(f"s_{name}_u32", result.part(0), a[0], b[0])
        e.salu(f"s_{with_carry}_u32", result.part(1), a[1], b[1])
    else:
        carry = e.new_mask()
        e.valu(f"v_{name}_co_u32", (result.part(0), carry), a[0], b[0])
        e.valu(f"v_{with_carry}_co_u32", (result.part(1), carry), a[1], b[1], carry)


def _long_product(e: Emitter, result: Ref, a: list[Source], b: list[Source]) -> None:
    file = result.reg.file
    high = integer(e, "mulhi", new(file), a[0], b[0])
    for x, y in ((a[0], b[1]), (a[1], b[0])):
        if x != 0 and y != 0:
            high = integer(e, "add", new(file), high, integer(e, "mul", new(file), x, y))
    integer(e, "mul", result.part(0), a[0], b[0])
    e.move(result.part(1), [high])


@selects("widen")
def _widen(e: Emitter, op: Op) -> None:
    result, source = e.place(op.results[0]), e.source(op.args[0])
    e.move(result.part(0), [source])
    integer(e, "sar", result.part(1), source, 31)


@selects("lt", "le", "eq", "ne", "flt", "fle", "feq", "fne")
def _compare(e: Emitter, op: Op) -> None:
    value = op.results[0]
    type = op.args[0].type
    sources = [e.source(arg) for arg in op.args]
    if type is PRED:
        return e.salu(f"s_{'xnor' if op.name == 'eq' else 'xor'}_{e.mask_type}", e.place(value), *sources)
    if value.uniform and (type is I32 or op.name in ("eq", "ne")):
        e.salu(f"s_cmp_{op.name.replace('ne', 'lg')}_{'i32' if type is I32 else 'u64'}", None, *sources)
        return e.keep_scc(value)
    mask = e.new_mask() if value.uniform else e.place(value)
    e.valu(f"v_cmp_{op.name.replace('fne', 'neq').removeprefix('f')}_{type}", mask, *sources)
    if value.uniform:
        e.test_mask(mask)
        e.keep_scc(value)
    return None


@selects("select")
def _select(e: Emitter, op: Op) -> None:
    (test, a, b), result = op.args, e.place(op.results[0])
    if result.reg.file == "s":
        e.test(test)
    for word, (x, y) in enumerate(zip(e.words(a), e.words(b), strict=True)):
        if result.reg.file == "s":
            e.salu("s_cselect_b32", result.part(word), x, y)
        else:
            e.valu("v_cndmask_b32", result.part(word), y, x, e.source(test))


def _float_sources(e: Emitter, op: Op) -> list[Source]:
    return [e.source(arg) for arg in op.args]


@selects("fadd", "fsub", "fmul")
def _float(e: Emitter, op: Op) -> None:
    result, (a, b) = e.place(op.results[0]), _float_sources(e, op)
    if op.results[0].type is F64 and op.name == "fsub":
        e.valu("v_fma_f64", result, b, e.constant("s", 0, 0xBFF00000), a)
    elif op.results[0].type is F64:
        e.valu(f"v_{op.name[1:]}_f64", result, a, b)
    elif file_of(b) != "v":
        e.valu(_FLOAT_REVERSED[op.name], result, b, a, short=True)
    else:
        e.valu(f"v_{op.name[1:]}_f32", result, a, b, short=True)


@selects("fma", "frint")
def _plain_float(e: Emitter, op: Op) -> None:
    name = "fma" if op.name == "fma" else "rndne"
    e.valu(f"v_{name}_{op.results[0].type}", e.place(op.results[0]), *_float_sources(e, op))


@selects("fneg", "fabs")
def _sign(e: Emitter, op: Op) -> None:
    result, (*low, high) = e.place(op.results[0]), e.words(op.args[0])
    e.move(result, low)
    name, bits = ("xor", _SIGN) if op.name == "fneg" else ("and", ALL_ONES ^ _SIGN)
    integer(e, name, result.part(len(low)), high, bits)


@selects("fmin", "fmax")
def _extreme(e: Emitter, op: Op) -> None:
    """The instruction prefers a number to a NaN, so NaN is put back."""
    result = e.place(op.results[0])
    type = op.results[0].type
    sources = _float_sources(e, op)
    unordered, top = e.new_mask(), result.part(result.size - 1)
    e.valu(f"v_cmp_u_{type}", unordered, *sources)
    e.valu(f"v_{op.name[1:]}_{type}", result, *sources)
    e.valu("v_cndmask_b32", top, top, _QUIET_NAN, unordered)


@selects(*_TRANSCENDENTAL)
def _transcendental(e: Emitter, op: Op) -> None:
    result, x = e.place(op.results[0]), e.source(op.args[0])
    if op.results[0].type is F32:
        e.valu(_TRANSCENDENTAL[op.name], result, x, short=True, unit=Unit.TRANSCENDENTAL)
        return
    # v_rcp_f64 gives about half the bits. Two Newton steps give the rest, and the fix-up mends 0 and infinity.
    estimate, error, minus_x = new("v", 2), new("v", 2), new("v", 2)
    one, minus_one = e.constant("s", 0, 0x3FF00000), e.constant("s", 0, 0xBFF00000)
    e.valu("v_rcp_f64", estimate, x, unit=Unit.TRANSCENDENTAL)
    e.valu("v_mul_f64", minus_x, x, minus_one)
    for _ in range(2):
        e.valu("v_fma_f64", error, minus_x, estimate, one)
        e.valu("v_fma_f64", estimate, estimate, error, estimate)
    e.valu("v_div_fixup_f64", result, estimate, x, one)


@selects("extract")
def _extract(e: Emitter, op: Op) -> None:
    source, value = op.args[0], op.results[0]
    if not value.type.words:
        return
    part = e.place(source) if value.type is PRED else e.place(source).part(op.attrs["word"], value.type.words)
    aligned = part.size == 1 or part.offset % 2 == 0
    stays_scalar = part.reg.file == "s" or not value.uniform or value.type in (F32, F64)
    if value in e.sharing.views and aligned and stays_scalar and part.reg.file != "a":
        e.places[value] = part
    else:
        e.move(e.place(value), part.words)


@selects("concat")
def _concat(e: Emitter, op: Op) -> None:
    e.move(e.place(op.results[0]), [word for part in op.args for word in e.words(part)])


def _clearing_multiply(e: Emitter, var: Value) -> MatrixInstruction | None:
    """Return a multiply that clears an accumulator no slower than a move for each register does."""
    instruction = e.sharing.multiplied_by.get(var)
    if not (instruction and instruction.d.threads > 1 and e.target.joint_register_file) or e.masked:
        return None
    is_plain = not (instruction.modifiers or instruction.scale_or_index_bytes)
    return instruction if is_plain and instruction.cycles <= var.type.words * e.target.vector_issue_cycles else None


@selects("assign")
def _assign(e: Emitter, op: Op) -> None:
    var = op.results[0]
    if e.adds_to_zero(op):
        return
    if var.type is PRED and e.masked and not var.uniform:  # Lanes that are off keep their bits.
        e.salu(f"s_and_{e.mask_type}", fresh := e.new_mask(), e.source(op.args[0]), e.exec)
        e.salu(f"s_andn2_{e.mask_type}", kept := e.new_mask(), e.place(var), e.exec)
        e.salu(f"s_or_{e.mask_type}", e.place(var), fresh, kept)
    elif op.args[0].const == 0 and op.args[0].type is var.type and (instruction := _clearing_multiply(e, var)):
        zeros = e.constant("v", *[0] * (instruction.a.registers * instruction.a_type.bits // 32))
        e.emit(instruction.mnemonic, Unit.MATRIX, (e.place(var),), (zeros, zeros, 0)).multiply = instruction
    elif var.type.words:  # A token has none.
        words = e.words(op.args[0])
        e.move(e.place(var).part(op.attrs["word"], len(words)), words)


@selects("declare")
def _declare(e: Emitter, op: Op) -> None:
    """Marks where the variable's life begins, which matters if it is first written inside a loop."""
    if op.results[0].type.words:
        e.emit("", Unit.COMMENT).tied = (e.place(op.results[0]),)
