"""A call in the trace of cuBLASLt or hipBLASLt, as flags. Both write one descriptor for each matrix:

    Adesc=[type=R_16F rows=64 cols=96 ld=64] ... computeDesc=[computeType=COMPUTE_32F transa=OP_T] ... beta=0

`rows` and `cols` are the matrix as it is stored. cuBLASLt leaves out attributes that have their defaults.
"""

import functools
import re

from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.formats.workloads.flags import Flags, whole_number

_DESCRIPTOR = re.compile(r"\b([abcd]|compute|transform)desc=\[([^\]]*)\]")
_SCALAR = re.compile(r" (alphavector|alpha|beta)=(\S+)")
_ADDRESS = re.compile(r"=0x0*[1-9a-f][0-9a-f]*")
_ZERO = re.compile(r"[-+(,).e0]*0[-+(,).e0]*")
_TYPES = {
    "r_16f": "f16", "r_16bf": "bf16", "r_32f": "f32", "r_64f": "f64", "c_32f": "c64", "c_64f": "c128", "r_8i": "i8",
    "r_32i": "i32", "r_8f_e4m3": "e4m3", "r_8f_e5m2": "e5m2", "r_8f_e4m3_fnuz": "e4m3fnuz",
    "r_8f_e5m2_fnuz": "e5m2fnuz", "r_6f_e2m3": "e2m3", "r_6f_e3m2": "e3m2", "r_4f_e2m1": "e2m1",
}  # fmt: skip
# The emulated types promise the accuracy of the plain ones.
_FULL_PRECISION = re.compile(r"(16f|32f|64f|32i)(_pedantic|_emulated_\w+)?")
_CUBLAS_REDUCED = {"32f_fast_tf32": "xf32_r", "32f_fast_16f": "f32_f16_r", "32f_fast_16bf": "f32_bf16_r"}
_HIPBLAS_REDUCED = {"32xf": "xf32_r", "32f_16f": "f32_f16_r", "32f_16bf": "f32_bf16_r"}
_SCALE_MODES = {
    "scalar_32f": "s", "outer_vec_32f": "v", "vec32_ue8m0": "3", "vec128_32f": "1x128", "blk128x128_32f": "128x128",
}  # fmt: skip
_EPILOGUE_WORDS: dict[str, Flags] = {
    "default": {},
    "ext": {},
    "bias": {"bias_vector": "true"},
    "aux": {"use_e": "true"},
    "bgrad": {"gradient": "true", "bias_vector": "true"},
    **{f"bgrad{side}": {"gradient": "true", "bias_vector": "true", "bias_source": side} for side in "ab"},
    **{name: {"activation_type": name} for name in ("relu", "gelu", "swish", "clamp", "sigmoid")},
    **{f"d{name}": {"activation_type": name, "gradient": "true", "use_e": "true"} for name in ("relu", "gelu")},
}
_POINTER_MODES: dict[str, Flags] = {
    "mode_host": {},
    "mode_device": {"device_scalar_alpha": "true"},
    "alpha_device_vector_beta_host": {"scalealpha_vector": "true"},
    "alpha_device_vector_beta_zero": {"scalealpha_vector": "true", "beta": "0"},
}
_MATRIX_KEYS = {
    "type", "rows", "cols", "ld", "order", "batchcount", "batch_count", "stridedbatchoffset", "batch_stride",
    "batchmode", "batch_mode",
}  # fmt: skip
_COMPUTE_KEYS = {
    "computetype", "scaletype", "transa", "transb", "epilogue", "pointermode", "biaspointer", "biastype",
    "biasdatatype", "biasbatchstride", "epilogueauxpointer", "epilogueauxld", "epilogueauxbatchstride",
    "epilogueauxdatatype", "smcounttarget", "amaxdpointer", "fastaccumulationflag",
    *(f"{letter}scale{part}" for letter in "abcd" for part in ("pointer", "mode")),
}  # fmt: skip


def trace_flags(text: str) -> Flags:
    """Return the flags of the call whose line, from Adesc on, is `text`."""
    text = text.lower()
    found = dict(_DESCRIPTOR.findall(text))
    if "preference=[" in text or "transform" in found:
        raise Unsupported("a query for an algorithm, or a transform, is not a call")
    scalars = dict(_SCALAR.findall(text))
    if "beta" not in scalars or not {*"abcd", "compute"} <= found.keys():
        raise InvalidInput("the trace is cut short, or is not on one line")
    matrices = {name: _attributes(found[name], _MATRIX_KEYS) for name in "abcd"}
    flags = {"beta": "0" if _ZERO.fullmatch(scalars["beta"]) else "1", "alpha": scalars.get("alpha", "1")}
    if "alphavector" in scalars:
        flags["scalealpha_vector"] = "true"
    flags |= _computation(_ADDRESS.sub("=set", found["compute"]), matrices["a"].get("type", ""))
    for name, matrix in matrices.items():
        flags |= _storage(name, matrix)
    return {**flags, **_shape(matrices, flags)}


def _attributes(text: str, known: set[str]) -> dict[str, str]:
    attributes = {key: value for key, _, value in (word.partition("=") for word in text.split())}
    if strange := attributes.keys() - known:
        raise Unsupported(f"{min(strange)!r:.32} is not known, and could change the problem")
    return attributes


def _type(name: str) -> str:
    if name not in _TYPES:
        hint = ", and hipBLASLt's bench log would name it" * (name == "invalid")
        raise Unsupported(f"the type {name.upper()!r:.24} is not supported{hint}")
    return _TYPES[name]


def _storage(name: str, matrix: Flags) -> Flags:
    if not {"type", "rows", "cols", "ld"} <= matrix.keys():
        raise InvalidInput(f"{name.upper()}desc lacks its type or a size")
    if matrix.get("order", "order_col") not in ("order_col", "order_row"):
        raise Unsupported(f"the tiled order {matrix['order'].upper()!r:.24} is not supported")
    stride = matrix.get("stridedbatchoffset") or matrix.get("batch_stride", "0")
    return {f"{name}_type": _type(matrix["type"]), f"ld{name}": matrix["ld"], f"stride_{name}": stride}


def _shape(matrices: dict[str, dict[str, str]], flags: Flags) -> Flags:
    """A row-major operand is the transpose of a column-major one."""
    d, shape, extents = matrices["d"], {}, {}
    for side in "ab":
        matrix, turn = matrices[side], flags[f"trans{side}"]
        extents[side] = (matrix["rows"], matrix["cols"]) if turn == "n" else (matrix["cols"], matrix["rows"])
        if matrix.get("order") == "order_row":
            if turn == "c" and matrix["type"].startswith("c_"):
                raise Unsupported("a conjugated row-major operand is not supported")
            shape[f"trans{side}"] = "t" if turn == "n" else "n"
    (m, k), (depth, n) = extents["a"], extents["b"]
    if (m, n, k) != (d["rows"], d["cols"], depth):
        raise InvalidInput("the sizes of A, B and D do not fit together")
    if flags["beta"] != "0" and matrices["c"].get("order", "order_col") != d.get("order", "order_col"):
        raise Unsupported("C and D are stored in different orders")
    count = whole_number(d, "batchcount", whole_number(d, "batch_count", 1))
    shape |= {"m": m, "n": n, "k": k, "batch_count": str(count)}
    shape["batch_mode"] = d.get("batchmode") or d.get("batch_mode", "0")
    shape["order_d"] = d.get("order", "order_col").removeprefix("order_")
    return shape


@functools.lru_cache(maxsize=256)
def _computation(text: str, a_type: str) -> Flags:
    given = _attributes(text, _COMPUTE_KEYS)
    flags = {f"trans{side}": given.get(f"trans{side}", "op_n").removeprefix("op_") for side in "ab"}
    flags |= _precision(given.get("computetype", "").removeprefix("compute_"), a_type)
    for word in given.get("epilogue", "default").removeprefix("rocblaslt_").removeprefix("epilogue_").split("_"):
        if word not in _EPILOGUE_WORDS:
            raise Unsupported(f"the epilogue {given['epilogue'].upper()!r:.40} is not supported")
        flags |= _EPILOGUE_WORDS[word]
    if (mode := given.get("pointermode", "mode_host")) not in _POINTER_MODES:
        raise Unsupported(f"the pointer mode {mode.upper()!r:.40} is not supported")
    flags |= _POINTER_MODES[mode]
    for letter in "abcd":
        if given.get(f"{letter}scalepointer") == "set":
            mode = given.get(f"{letter}scalemode", "scalar_32f")
            flags[f"scale{letter}"] = _SCALE_MODES.get(mode, mode)
    types = {"biastype": "bias_type", "biasdatatype": "bias_type", "epilogueauxdatatype": "aux_type"}
    flags |= {ours: _type(given[key]) for key, ours in types.items() if key in given}
    numbers = {"epilogueauxld": "lde", "epilogueauxbatchstride": "stride_e", "fastaccumulationflag": "fast_accumulate"}
    flags |= {ours: given[key] for key, ours in numbers.items() if key in given}
    flags["scale_type"] = _TYPES.get(given.get("scaletype", ""), "")
    flags["amaxd"] = "true" if given.get("amaxdpointer") == "set" else "false"
    return flags


def _precision(compute: str, a_type: str) -> Flags:
    if _FULL_PRECISION.fullmatch(compute):
        return {"accumulate": "f16"} if compute.startswith("16f") else {}
    if compute in _CUBLAS_REDUCED:  # cuBLAS reduces only 32-bit operands.
        return {"compute_type": _CUBLAS_REDUCED[compute]} if a_type.endswith("_32f") else {}
    return {"compute_type": _HIPBLAS_REDUCED.get(compute, compute or "missing")}
