"""The calls on one line of a log, whatever precedes them on the line."""

import functools
import re
from collections.abc import Iterator

from gemmsmith.errors import InvalidInput, Unsupported
from gemmsmith.formats.workloads import recording
from gemmsmith.formats.workloads.blas import blas_problem, grouped_problem
from gemmsmith.formats.workloads.commands import PROGRAM, Pairs, commands_in, whole_command
from gemmsmith.formats.workloads.flags import OF_THE_SIZE, OFF, SYNONYMS, Flags, check_known, whole_number
from gemmsmith.formats.workloads.lines import Lines
from gemmsmith.formats.workloads.traces import trace_flags
from gemmsmith.formats.workloads.tunable import tunable_flags
from gemmsmith.formats.workloads.workload import Call
from gemmsmith.problem import Problem

START = re.compile(
    rf"{PROGRAM.pattern}"
    r"|\{\s*[\"']?(?:rocblas_)?function[\"']?\s*:"
    r"|Adesc=\["
    r"|(?:Scaled)?Gemm(?:AndBias|StridedBatched)?TunableOp_"
    rf"|{re.escape(recording.OPENING)}"
)
_FUNCTION = re.compile(r"(?:rocblas_)?([hsdcz]?)(?:gemm|matmul)(_strided)?(_batched)?(?:_ex)?(?:_64)?")
_UNSCALED = "hipBLASLt's trace does not show scales, so its fp8 products have none; HIPBLASLT_LOG_MASK=32 shows them"


def logged_calls(line: str, start: int, lines: Lines, *, fp8_is_fnuz: bool) -> Iterator[Call]:
    """Yield the calls of a line in which `START` matches at `start`. A command may go on in `lines`."""
    if not line.startswith(("hipblaslt", "rocblas"), start):
        yield _entry(line[start:].strip(), fp8_is_fnuz)
        return
    text = whole_command(line, start, lines)
    quotes = "".join(re.findall("[\"']", text[:start]))  # The rest of a prefix, such as a time, would spoil the cache.
    if len(text) - start < 2048 and text.count("-bench", start) == 1:
        yield from _remembered_commands(quotes + text[start:], fp8_is_fnuz)
    else:
        yield from _commands(text, fp8_is_fnuz)


def _commands(text: str, fp8_is_fnuz: bool) -> Iterator[Call]:
    for library, pairs in commands_in(text):
        flags = dict(pairs)
        if "yaml" in flags or "data" in flags:
            raise Unsupported("the command replays a YAML file; name that file as a workload")
        if "api_method" in flags and "lda" in flags and not {"compute_type", "d_type"} & flags.keys():
            raise InvalidInput("the line is cut short before its types")  # The library logs them all, and last.
        if library == "hipblaslt":
            flags.setdefault("precision", "f16_r")
        flags = with_function(flags, is_rocblas=library == "rocblas")
        check_known(flags)
        yield Call(_command_problem(pairs, flags, fp8_is_fnuz))


@functools.lru_cache(maxsize=1024)
def _remembered_commands(text: str, fp8_is_fnuz: bool) -> tuple[Call, ...]:
    return tuple(_commands(text, fp8_is_fnuz))


@functools.lru_cache(maxsize=1024)
def _entry(text: str, fp8_is_fnuz: bool) -> Call:
    if text.startswith(recording.OPENING):
        return Call(*recording.recorded_call(text))
    if text.startswith(("Gemm", "Scaled")):
        return Call(blas_problem(tunable_flags(text)))
    if text.startswith("Adesc"):
        problem = blas_problem(trace_flags(text))
        may_have_scales = " transA=" in text and problem.type.a.dtype.kind == "float" and problem.type.a.dtype.bits <= 8
        return Call(problem, note=_UNSCALED if may_have_scales else "")
    flags = _profile_flags(text)
    if (calls := whole_number(flags, "call_count", 1)) < 0:
        raise InvalidInput("call_count is negative")
    return Call(blas_problem(flags, fp8_is_fnuz=fp8_is_fnuz), calls)


def _profile_flags(text: str) -> Flags:
    body, closed, _ = text[1:].lower().replace('"', "").replace("'", "").partition("}")
    if not closed or "{" in body or "[" in body:
        raise InvalidInput("the entry is cut short, or is not one flat map on one line")
    flags = {}
    for item in body.rstrip(", ").split(","):
        key, colon, value = item.partition(":")
        if not colon or ":" in value:
            raise InvalidInput("the entry is not valid YAML")
        key = key.strip()
        flags[SYNONYMS.get(key, key)] = value.strip()
    flags = with_function(flags, is_rocblas="rocblas_" in body)
    # PyTorch writes entries of this form too, and has its own words for a bias and for scales.
    if "activation" in flags:
        flags |= {"activation_type": flags.pop("activation"), "bias_vector": "true"}
    if flags.get("scalea") == "f32_r":
        flags |= {"scalea": "s", "scaleb": "s", "bias_vector": "true" if "bias_type" in flags else "false"}
    check_known(flags)
    has_types = "precision" in flags or {"a_type", "b_type", "c_type"} <= flags.keys()
    if not (has_types and {"m", "n", "k"} <= flags.keys()):
        raise InvalidInput("the entry lacks a size or a type")
    if flags.get("grouped_gemm", "") not in OFF:
        raise Unsupported("the entry is of a group, and does not list its members")
    return flags


def with_function(flags: dict[str, str], *, is_rocblas: bool) -> dict[str, str]:
    """Add what the function's name says: rocblas_sgemm_batched is f32, and takes arrays of pointers."""
    name = flags.get("function", "gemm")
    if not (function := _FUNCTION.fullmatch(name)):
        raise Unsupported(f"{name:.32} is not {'supported' if 'gemm' in name else 'a GEMM'}")
    if function[1]:
        flags["precision"] = function[1]
    if function[3] and not function[2]:
        flags["batch_mode"] = "pointer_array"
    if is_rocblas and flags.get("compute_type") in ("f16_r", "h"):  # hipBLASLt sums in f32 even then.
        flags["accumulate"] = "f16"
    return flags


def _command_problem(pairs: Pairs, flags: Flags, fp8_is_fnuz: bool) -> Problem:
    """In a group, the i-th value of a flag is the i-th member's. A flag with too few gives its last to all."""
    is_grouped = flags.get("grouped_gemm", "") not in OFF
    lists: dict[str, list[str]] = {}
    if is_grouped or len(dict(pairs)) < len(pairs):
        for key, value in pairs:
            if key in OF_THE_SIZE:
                lists.setdefault(key, []).append(value)
    if not is_grouped:
        if repeated := [key for key, values in lists.items() if len(set(values)) > 1]:
            raise InvalidInput(f"{repeated[0]} has several values, but there is no --grouped_gemm")
        return blas_problem(flags, fp8_is_fnuz=fp8_is_fnuz)
    count = max(map(len, lists.values()), default=1)
    members = [
        {**flags, **{key: values[i if len(values) == count else -1] for key, values in lists.items()}}
        for i in range(count)
    ]
    return grouped_problem(members, fp8_is_fnuz=fp8_is_fnuz)
