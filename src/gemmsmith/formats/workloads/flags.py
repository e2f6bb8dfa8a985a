"""The words in which BLAS logs describe a call. Every log is brought to hipblaslt-bench's flags.

Keys are the flags in lower case and without dashes, and a bare switch has the value "true". A key that is in
none of these lists could change the problem, so a call that switches one on is not used.
"""

from collections.abc import Mapping

from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.problem import DType, dtypes

Flags = Mapping[str, str]

SYNONYMS = {
    "sizem": "m", "sizen": "n", "sizek": "k", "transposea": "transa", "transposeb": "transb", "r": "precision",
    "f": "function", "rocblas_function": "function", "batch": "batch_count",
}  # fmt: skip
# These may differ among problems of one type, and among the members of a group.
OF_THE_SIZE = frozenset(("m", "n", "k", *(f"{stem}{letter}" for stem in ("ld", "stride_") for letter in "abcde")))
OF_THE_TYPE = frozenset((
    "function", "precision", "a_type", "b_type", "c_type", "d_type", "scale_type", "compute_type",
    "compute_input_typea", "compute_input_typeb", "math_mode", "flags", "transa", "transb", "batch_mode", "alpha",
    "alphai", "beta", "betai", "device_scalar_alpha", "scalea", "scaleb", "scalec", "scaled", "scalealpha_vector",
    "bias_vector", "bias_type", "bias_source", "activation_type", "gradient", "use_e", "aux_type", "amaxd", "swizzlea",
    "swizzleb", "grouped_gemm",
    # These are ours, for what the bench programs cannot say.
    "order_d", "accumulate", "fast_accumulate",
))  # fmt: skip
# These say how a run is made, or are values that a kernel takes at run time.
OF_THE_RUN = frozenset((
    "activation_arg1", "activation_arg2", "algo", "algo_method", "any_stride", "api", "api_method", "atomics_allowed",
    "atomics_mode", "atomics_not_allowed", "bias_stride", "c_equal_d", "c_noalias_d", "call_count", "cold_iters",
    "cotenant-cus", "cotenant-max-occupancy", "device", "dump_matrix", "flush", "flush_batch_count",
    "flush_memory_size", "fortran", "function_filter", "hmm", "hybrid_assignment_policy", "i", "initialization",
    "int4_encoding", "iters", "j", "kernel_name", "log_datatype", "log_function_name", "name", "norm_check",
    "outofplace", "parallel_devices", "print_kernel_info", "requested_solution", "requested_solution_num", "rotating",
    "skip_slow_solution_ratio", "sm_count_target", "solution_index", "solution_name", "splitk",
    "streamk_tile_scheduling", "streams", "t", "threads", "ulp", "unit_check", "use_gpu_timer", "use_hipblaslt",
    "use_user_args", "v", "verify", "wgm", "workspace", "adaptive", "adaptive_warmup_time", "adaptive_sample_time",
    "adaptive_measure_time", "adaptive_max_measure_time", "adaptive_min_iters", "adaptive_max_iters",
    "adaptive_noise_threshold", "adaptive_stability_threshold", "adaptive_stability_window",
    "adaptive_stability_interval",
))  # fmt: skip
KNOWN = OF_THE_SIZE | OF_THE_TYPE | OF_THE_RUN | {"batch_count"}

TYPES = {
    "f16_r": dtypes.F16, "bf16_r": dtypes.BF16, "f32_r": dtypes.F32, "f64_r": dtypes.F64, "f32_c": dtypes.C64,
    "f64_c": dtypes.C128, "i8_r": dtypes.I8, "i32_r": dtypes.I32, "f8_r": dtypes.E4M3, "bf8_r": dtypes.E5M2,
    "f8_fnuz_r": dtypes.E4M3FNUZ, "bf8_fnuz_r": dtypes.E5M2FNUZ, "f4_r": dtypes.E2M1, "f6_r": dtypes.E2M3,
    "bf6_r": dtypes.E3M2,
    "h": dtypes.F16, "s": dtypes.F32, "d": dtypes.F64, "c": dtypes.C64, "z": dtypes.C128, "i": dtypes.I32,
    "fp16": dtypes.F16, "fp32": dtypes.F32, "fp64": dtypes.F64, "half": dtypes.F16, "double": dtypes.F64,
}  # fmt: skip
OFF = ("", "0", "0.0", "false", "none", "off", "no")
_ON = ("1", "1.0", "true", "on", "yes")
_UNSET_TYPES = ("", "default", "invalid", "non-supported", "non-supported type")


def is_on(flags: Flags, key: str) -> bool:
    """Return the state of a switch, and refuse a value that is neither on nor off."""
    if (value := flags.get(key, "")) not in OFF and value not in _ON:
        raise InvalidInput(f"{key} is {value!r:.24}, not true or false")
    return value in _ON


def whole_number(flags: Flags, key: str, default: int) -> int:
    if (text := flags.get(key)) is None:
        return default
    if len(text) > 18 or not text.removeprefix("-").isdecimal():
        raise InvalidInput(f"{key} is {text!r:.24}, not a whole number")
    return int(text)


def differs(flags: Flags, key: str, usual: int) -> bool:
    """Return whether a scalar, with its imaginary part, is other than `usual`."""
    try:
        return complex(float(flags.get(key, usual)), float(flags.get(f"{key}i", 0))) != usual
    except ValueError as error:
        raise InvalidInput(f"{key} is {flags.get(key)!r:.24}, not a number") from error


def type_of(flags: Flags, key: str, default: DType) -> DType:
    if (name := flags.get(key, "")) in _UNSET_TYPES:
        return default
    try:
        return TYPES.get(name) or dtypes.dtype_named(name)
    except InvalidInput:
        raise Unsupported(f"the type {name!r:.24} is not supported") from None


def check_known(flags: Flags) -> None:
    """Refuse a key that is switched on and that no list above has."""
    for key in sorted(flags.keys() - KNOWN):
        if flags[key] not in OFF:
            raise Unsupported(f"{key!r:.32} is not known, and could change the problem")
