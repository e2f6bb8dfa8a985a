"""The problem in a row of a user's own table. Sizes are row-major, unless the row has transposes."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from gemmsmith.errors import InvalidInput
from gemmsmith.formats.workloads.blas import spacing_of
from gemmsmith.formats.workloads.flags import OF_THE_SIZE, TYPES
from gemmsmith.formats.workloads.template import Template
from gemmsmith.problem import Activation, DType, Epilogue, Problem, Tensor, dense_problem, dtype_named
from gemmsmith.problem.dtypes import F32, stored_as
from gemmsmith.problem.operand_types import OperandType, operand_type
from gemmsmith.problem.problem import default_output

YES = ("1", "1.0", "true", "yes", "y", "x")
NO = ("0", "0.0", "false", "no", "n", "none", "-")
_TURNS = {"n": "r", "t": "c", "false": "r", "true": "c", "0": "r", "1": "c"}
_ANY_SIZE = 1024  # Long enough that no tensor has an axis of length one.
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\u2019_\s])\d{3}(?:\1\d{3})*")
_POWER = re.compile(r"(?i)(\d)(?:[.,](\d{1,18}))?e\+?(\d\d?)")
_PLAIN = re.compile(r"\+?(\d{1,18})(?:[.,](?!000$)0*)?")


def count_in(column: str, text: str, delimiter: str) -> int:
    """Return the whole number in a cell, and refuse one that could be read in two ways."""
    if text.isdecimal() and len(text) < 19:
        return int(text)
    if plain := _PLAIN.fullmatch(text):
        return int(plain[1])
    if power := _POWER.fullmatch(text):
        digits, zeros = power[1] + (power[2] or ""), int(power[3]) - len(power[2] or "")
        if zeros > 0 and len(digits) > 1:  # A narrow cell shows 128256 as 1.28E+05, and is saved so.
            raise InvalidInput(f"{column} is {text!r}, which may have lost digits; write plain digits")
        if zeros >= 0 or not int(digits[zeros:]):
            return int(digits + "0" * zeros) if zeros >= 0 else int(digits[:zeros])
    if (grouped := _GROUPED.fullmatch(text)) and len(text) < 24:
        # 4.000 is four in some countries. 4.096 cannot be a count of anything, unless it is 4096.
        if not re.fullmatch(r"\d+[.,]000", text) or grouped[1] == delimiter:
            return int(re.sub(r"\D", "", text))
        raise InvalidInput(f"{column} is {text!r}, which could be {text[:-4]} or {text[:-4]}000; write plain digits")
    problem = f"is {text!r:.30}" if text else "is empty"
    raise InvalidInput(f"{column} {problem}; write a whole number that is not negative, such as 4096")


def check_defaults(defaults: Mapping[str, str]) -> None:
    """Refuse values that no row could use."""
    _template(tuple((column, text.lower()) for column, text in defaults.items()), False)


def row_problem(values: Mapping[str, str], delimiter: str) -> Problem:
    """Return the problem of a row, whose cells are given in lower case under our names for the columns."""
    m, n, k = (count_in(axis.upper(), values.get(axis, ""), delimiter) for axis in "mnk")
    batch = count_in("batch", values.get("batch", "1"), delimiter)
    pairs = tuple([pair for pair in values.items() if pair[0] not in OF_THE_SIZE and pair[0] != "batch"])
    template = _template(pairs, batch > 1)
    strides = {key: text for key, text in values.items() if len(key) > 1 and key in OF_THE_SIZE}
    if "transa" in values or "transb" in values:
        m, n = n, m
        strides = {key[:-1] + {"a": "b", "b": "a"}.get(key[-1], key[-1]): text for key, text in strides.items()}
    strides = {key: str(count_in(key, text, delimiter)) for key, text in strides.items()}
    return template.problem(m, n, k, batch, spacing_of(strides, template.type) if strides else {})


def _dtype(text: str) -> DType:
    return TYPES.get(text) or dtype_named(text)


def _operand(text: str) -> OperandType:
    return OperandType(TYPES[text]) if text in TYPES else operand_type(text.removeprefix("torch."))


def _scalar(values: Mapping[str, str], column: str, usual: int) -> bool:
    """Return whether it has to be applied."""
    try:
        return complex(values.get(column, str(usual)).replace(",", ".")) != usual
    except ValueError as error:
        raise InvalidInput(f"{column} is {values[column]!r:.30}; write a number") from error


def _epilogue(values: Mapping[str, str], out: DType, layout: str) -> Epilogue:
    if (bias := values.get("bias", "no")) not in YES + NO:
        raise InvalidInput(f"bias is {bias!r:.30}; write yes or no")
    activation = values.get("activation", "none")
    c_type = _dtype(values["c_dtype"]) if "c_dtype" in values else out
    return Epilogue(
        alpha=_scalar(values, "alpha", 1),
        c=Tensor(stored_as(c_type), "nm" if layout.endswith("c") else "mn") if _scalar(values, "beta", 0) else None,
        bias=Tensor(F32 if out.is_fp8 else stored_as(out), "n") if bias in YES else None,
        activations=() if activation in NO else (Activation(activation),),
    )


@functools.lru_cache(maxsize=256)
def _template(pairs: tuple[tuple[str, str], ...], is_batched: bool) -> Template:
    values = dict(pairs)
    a, layout = _operand(values.get("dtype", "bf16")), values.get("layout", "rcr")
    b = _operand(values["dtype_b"]) if "dtype_b" in values else a
    out = default_output(stored_as(a.dtype), stored_as(b.dtype), is_scaled=bool(a.scaling or b.scaling))
    if named := values.get("out_dtype") or values.get("c_dtype"):
        out = _dtype(named)
    if (sparse := values.get("sparse", "no")) not in ("a", "b", *NO):
        raise InvalidInput(f"sparse is {sparse!r:.30}; write a, b or no")
    if "transa" in values or "transb" in values:  # Column-major terms, so the operands change places.
        turns = [values.get(column, "n") for column in ("transb", "transa")]
        if set(turns) - _TURNS.keys():
            raise InvalidInput("transA and transB must be N or T")
        layout = "".join(_TURNS[turn] for turn in turns) + "r"
        a, b, sparse = b, a, {"a": "b", "b": "a"}.get(sparse, sparse)
    options: dict[str, Any] = {"out_dtype": out, "layout": layout, "epilogue": _epilogue(values, out, layout)}
    options |= {"dtype_b": b.dtype, "scaling": (a.scaling, b.scaling), "batch": 2 if is_batched else 1}
    options |= {} if sparse in NO else {"sparse": sparse, "metadata_layout": 1}
    return Template(dense_problem(_ANY_SIZE, _ANY_SIZE, _ANY_SIZE, a.dtype, **options).type)
