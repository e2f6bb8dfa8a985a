"""A column-major BLAS call, given as flags, as the row-major problem that `matmul` sees.

A linear layer over T tokens is logged as transA=T, transB=N, m=outputs, n=T. It becomes `x @ w.T`: layout
rcr with m=T.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.formats.workloads.flags import OF_THE_TYPE, OFF, Flags, differs, is_on, type_of, whole_number
from gemmsmith.formats.workloads.template import Spacing, Template
from gemmsmith.problem import Activation, DType, Epilogue, Problem, ProblemType, Tensor
from gemmsmith.problem.block_scales import named_scales
from gemmsmith.problem.dtypes import BF16, F16, F32, TF32, stored_as

DEFAULT_SIZE = 128  # Of both bench programs.

# For each compute type, the type that it multiplies in. hipBLASLt's commands and its profile spell them differently.
_REDUCED: dict[str, DType | None] = {
    **dict.fromkeys(("", "s", "d", "c", "z", "h", "i", "f16_r", "f32_r", "f64_r", "f32_c", "f64_c", "i32_r")),
    **dict.fromkeys(("f16", "f32", "f64", "i32", "fp16", "fp32", "fp64")),
    **dict.fromkeys(("x", "xf32_r", "tf32"), TF32),
    **dict.fromkeys(("f32_f16_r", "f32_fast_f16_r"), F16),
    **dict.fromkeys(("f32_bf16_r", "f32_fast_bf16_r"), BF16),
}
_ACTIVATIONS = {"gelu": "gelu_tanh", "swish": "silu"}
_BLOCK_SCALES = {"3": "mx", "1x128": "1x128", "128x128": "128x128"}
_FNUZ = {"f8_r": "f8_fnuz_r", "bf8_r": "bf8_fnuz_r"}
_BATCH_MODES = {"0": "strided", "strided": "strided", "1": "pointers", "pointer_array": "pointers"}
# The bits of rocBLAS's flags. The alternate forms multiply f16 data as bf16, truncated or rounded.
_FLAG_BITS = {
    "none": 0, "use_cu_efficiency": 2, "fp16_alt_impl": 4, "check_solution_index": 8, "fp16_alt_impl_round": 16,
    "stochastic_rounding": 32,
}  # fmt: skip


def blas_problem(flags: Flags, *, fp8_is_fnuz: bool = False) -> Problem:
    """The libraries write f8_r for both encodings of fp8, so `fp8_is_fnuz` says which the chip has."""
    m, n, k = (whole_number(flags, axis, DEFAULT_SIZE) for axis in "mnk")
    batch = whole_number(flags, "batch_count", 1)
    template = _template(tuple([pair for pair in flags.items() if pair[0] in OF_THE_TYPE]), batch > 1, fp8_is_fnuz)
    return template.problem(m, n, k, batch, spacing_of(flags, template.type))


def spacing_of(flags: Flags, problem_type: ProblemType) -> Spacing:
    """Return the leading dimension and batch stride of each matrix. Where a call has no D, it writes to C."""
    spacing = {}
    for name, letter in (("a", "a"), ("b", "b"), ("c", "c"), ("d", "d" if "ldd" in flags else "c"), ("aux", "e")):
        if name in problem_type.tensors and (name != "aux" or "lde" in flags):
            batch = whole_number(flags, f"stride_{letter}", 0) if f"stride_{letter}" in flags else None
            spacing[name] = whole_number(flags, f"ld{letter}", 0), batch
    return spacing


def grouped_problem(members: Sequence[Flags], *, fp8_is_fnuz: bool) -> Problem:
    """Join members that differ only in their number of tokens, as the experts of a layer do."""
    problems = [blas_problem(flags, fp8_is_fnuz=fp8_is_fnuz) for flags in members]
    first = problems[0]
    for axis, others in (("m", "nk"), ("k", "mn")):
        if all(p.batch == 1 and p.sizes[other] == first.sizes[other] for p in problems for other in others):
            problem_type = replace(first.type, batching="ragged_m" if axis == "m" else "ragged_k")
            sizes = first.sizes | {axis: sum(p.sizes[axis] for p in problems)}
            return Problem(problem_type, sizes["m"], first.n, sizes["k"], len(problems)).densely_packed()
    raise Unsupported("only groups whose members differ in n alone, or in k alone, can be tuned")


@functools.lru_cache(maxsize=256)
def _template(pairs: tuple[tuple[str, str], ...], is_batched: bool, fp8_is_fnuz: bool) -> Template:
    flags = dict(pairs)
    if fp8_is_fnuz and not any(flags.get(f"scale{side}") in _BLOCK_SCALES for side in "ab"):  # MX is always OCP.
        flags = {key: _FNUZ.get(value, value) for key, value in pairs}
    problem_type = _problem_type(flags, is_batched)
    return Template(problem_type, is_mirrored=problem_type.d.axes == "nm")


def _problem_type(flags: Flags, is_batched: bool) -> ProblemType:
    if is_on(flags, "swizzlea") or is_on(flags, "swizzleb"):
        raise Unsupported("swizzled operands are not supported")
    turns = {side: flags.get(f"trans{side}", "n") for side in "ab"}
    if strange := set(turns.values()) - set("ntc"):
        raise InvalidInput(f"a transpose is {min(strange)!r:.24}, not N, T or C")
    if (batching := _BATCH_MODES.get(flags.get("batch_mode", "0"))) is None:
        raise Unsupported(f"the batch mode {flags['batch_mode']!r:.24} is not supported")
    precision = type_of(flags, "precision", F32)
    a, b, c = (type_of(flags, f"{name}_type", precision) for name in "abc")
    d = Tensor(stored_as(type_of(flags, "d_type", c)), "mn" if flags.get("order_d") == "row" else "nm")
    needs_f32 = a.kind == "int" and (d.dtype.kind != "int" or type_of(flags, "scale_type", a) is F32)
    fields = _multiplication(flags, a, b)
    for side in "ab":
        if scaling := _BLOCK_SCALES.get(flags.get(f"scale{side}", "")):
            fields[f"scales_{side}"] = named_scales(scaling, side)
    fields["batching"] = batching if is_batched else "single"
    return ProblemType(
        a=Tensor(stored_as(a), "km" if turns["a"] == "n" else "mk"),
        b=Tensor(stored_as(b), "nk" if turns["b"] == "n" else "kn"),
        d=d,
        epilogue=_epilogue(flags, stored_as(c), d),
        conjugate_a=turns["a"] == "c" and a.kind == "complex",
        conjugate_b=turns["b"] == "c" and b.kind == "complex",
        compute=F32 if needs_f32 else None,
        accumulate=F16 if a is F16 and flags.get("accumulate") == "f16" else None,
        fast_accumulate=a.is_fp8 and is_on(flags, "fast_accumulate"),
        **fields,
    )


def _flag_bits(flags: Flags) -> int:
    """The profile names a single bit, and writes "invalid" for several."""
    text = flags.get("flags", "0")
    bits = whole_number(flags, "flags", 0) if text.isdecimal() else _FLAG_BITS.get(text, -1)
    if bits & ~sum(_FLAG_BITS.values()):
        raise Unsupported(f"rocBLAS's flags {text!r:.24} are not supported")
    return bits


def _multiplication(flags: Flags, a: DType, b: DType) -> dict[str, Any]:
    compute, bits = flags.get("compute_type", "").removeprefix("c_"), _flag_bits(flags)
    if compute not in _REDUCED:
        raise Unsupported(f"the compute type {compute!r:.24} is not supported")
    reduced = TF32 if is_on(flags, "math_mode") else _REDUCED[compute]
    if reduced is TF32 and not (a is b is F32):
        reduced = None
    fields: dict[str, Any] = {}
    is_rounded = bits & _FLAG_BITS["fp16_alt_impl_round"]
    if a is F16 and (is_rounded or bits & _FLAG_BITS["fp16_alt_impl"]):
        reduced, fields["input_rounding"] = BF16, "ties_to_zero" if is_rounded else "truncate"
    for side, given in (("a", a), ("b", b)):
        factor = type_of(flags, f"compute_input_type{side}", reduced or given)
        fields[f"multiply_{side}"] = None if factor is stored_as(given) else factor
    return fields


def _scale(flags: Flags, key: str, axis: str) -> Tensor | None:
    mode = flags.get(key, "")
    if mode in OFF or (axis and mode in _BLOCK_SCALES):
        return None
    if mode not in ("true", "s", "1", "v", "2"):
        raise Unsupported(f"the scale mode {mode!r:.24} is not supported")
    return Tensor(F32, axis if mode in ("v", "2") else "")


def _epilogue(flags: Flags, c: DType, d: Tensor) -> Epilogue:
    is_gradient = is_on(flags, "gradient")
    reads_c = differs(flags, "beta", 0)
    source = flags.get("bias_source", "d")
    if source not in ("a", "b", "d"):
        raise InvalidInput(f"bias_source is {source!r:.24}, not a, b or d")
    steps: dict[str, Any] = {}
    if is_on(flags, "bias_vector"):
        usual = d.dtype if not d.dtype.is_fp8 else c if not c.is_fp8 else BF16
        bias = Tensor(type_of(flags, "bias_type", usual), "n" if is_gradient and source == "b" else "m")
        steps = {"bias_gradient": bias, "bias_source": source} if is_gradient else {"bias": bias}
    if (name := flags.get("activation_type", "")[:24]) not in OFF:
        name = _ACTIVATIONS.get(name, name)
        steps["activations"] = (Activation(f"d{name}" if is_gradient else name),)
    return Epilogue(
        scale_a=_scale(flags, "scalea", "m"),
        scale_b=_scale(flags, "scaleb", "n"),
        scale_c=_scale(flags, "scalec", "") if reads_c else None,
        scale_d=_scale(flags, "scaled", ""),
        alpha=differs(flags, "alpha", 1) or is_on(flags, "device_scalar_alpha"),
        alpha_vector=Tensor(F32, "m") if is_on(flags, "scalealpha_vector") else None,
        c=Tensor(c, d.axes) if reads_c else None,
        aux=Tensor(type_of(flags, "aux_type", d.dtype), d.axes) if is_on(flags, "use_e") else None,
        amax=Tensor(F32, "") if is_on(flags, "amaxd") else None,
        stochastic_rounding=d.dtype.is_fp8 and bool(_flag_bits(flags) & _FLAG_BITS["stochastic_rounding"]),
        **steps,
    )
