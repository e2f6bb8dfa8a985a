"""A row of the results that hipblaslt-bench, rocblas-bench or the CUTLASS profiler prints, as flags."""

import re

from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.formats.workloads.flags import OFF, Flags
from gemmsmith.formats.workloads.logs import with_function

_CUTLASS_TYPES = {"s8": "i8", "s32": "i32", "cf32": "c64", "cf64": "c128", "fe4m3": "e4m3", "fe5m2": "e5m2"}
_CUTLASS_MATRIX = re.compile(r"(\w+):(row|col|column|t|n)")
# CUTLASS names a kernel that rounds f32 operands for the type that it multiplies in, as in s1688tf32gemm.
_CUTLASS_REDUCED = re.compile(r"\d(tf32|bf16|f16)gemm")


def bench_flags(values: dict[str, str], defaults: Flags) -> Flags:
    """`defaults` are the command line's types, for a table that states none."""
    if values.get("grouped_gemm", "") not in OFF:
        raise Unsupported("the row is of a group, and does not list its members")
    flags = with_function(values, is_rocblas=False)
    if "dtype" in defaults:
        flags.setdefault("precision", defaults["dtype"].lower())
    if "out_dtype" in defaults and "c_type" not in flags:
        flags.setdefault("d_type", defaults["out_dtype"].lower())
    if "precision" not in flags:
        if "a_type" not in flags:
            raise InvalidInput("the row has no type; give --dtype, or run rocblas-bench with --log_datatype")
        flags["precision"] = flags["a_type"]
    if "d_type" in flags:
        flags.setdefault("c_type", flags["d_type"])
    return flags


def cutlass_flags(values: Flags) -> Flags:
    for key, plain in (("operation_kind", ("gemm",)), ("gemm_kind", ("gemm", "universal"))):
        if values.get(key, "gemm") not in plain:
            raise Unsupported(f"CUTLASS's {values[key]!r:.24} is not supported")
    flags = {key: values[key] for key in ("m", "n", "k", "batch_count", "alpha", "beta", "lda", "ldb") if key in values}
    for side in "ab":
        flags[f"{side}_type"], is_row_major = _cutlass_matrix(values, side)
        flags[f"trans{side}"] = "t" if is_row_major else "n"
    flags["d_type"], is_row_major = _cutlass_matrix(values, "d" if "d" in values else "c")
    flags["order_d"] = "row" if is_row_major else "column"
    if values.get("c", "void").startswith("void"):
        flags["beta"] = "0"
    else:
        flags["c_type"] = _cutlass_matrix(values, "c")[0]
    if "ldc" in values:
        flags["ldc"] = values["ldc"]
    flags["accumulate"] = values.get("accum", "")
    if flags["a_type"] == "f32" and values.get("op_class", "").endswith("tensorop"):
        operation = values.get("operation", "")
        named = _CUTLASS_REDUCED.search(operation)
        factor = named[1] if named else "tf32" if operation.startswith("cutlass3x") else "f32"
        flags["compute_input_typea"] = flags["compute_input_typeb"] = factor
    return flags


def _cutlass_matrix(values: Flags, name: str) -> tuple[str, bool]:
    """Return a matrix's type, and whether it is row-major."""
    if not (found := _CUTLASS_MATRIX.fullmatch(text := values.get(name, ""))):
        raise InvalidInput(f"{name.upper()} is {text!r:.24}, not a type and an order such as f16:row")
    chosen = values.get(f"runtime_input_datatype_{name}", "invalid")
    dtype = found[1] if chosen in ("invalid", "static") else chosen
    return _CUTLASS_TYPES.get(dtype, dtype), found[2] in ("row", "t")
