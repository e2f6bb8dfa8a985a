"""A table of row-major sizes under a header that names M, N and K, as typed or as a spreadsheet saves it."""

import csv
import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from gemmsmith.errors import InvalidInput
from gemmsmith.formats.workloads.blas import TYPES
from gemmsmith.problem import Activation, DType, Epilogue, Problem, Tensor, dense_problem, dtype_named
from gemmsmith.problem.dtypes import F32, stored_as
from gemmsmith.problem.operand_types import OperandType, operand_type
from gemmsmith.problem.problem import default_output

DELIMITERS = ",;\t| "
_COLUMNS = {
    **{name: name for name in ("m", "n", "k", "layout", "bias", "activation", "alpha", "beta", "transa", "transb")},
    **{"dtypeb": "dtype_b", "sparse": "sparse"},
    **dict.fromkeys(("batch", "batches", "batchcount", "batchsize", "b"), "batch"),
    **dict.fromkeys(("dtype", "type", "datatype", "precision"), "dtype"),
    **dict.fromkeys(("outdtype", "outtype", "outputtype"), "out_dtype"),
    **dict.fromkeys(("calls", "count", "callcount"), "calls"),
    **dict.fromkeys(("name", "label", "layer"), "name"),
}
_TYPE_NAMES = {**TYPES, **{name: dtype_named(name.replace("fp", "f")) for name in ("fp16", "fp32", "fp64")}}
_YES, _NO = ("1", "true", "yes", "y", "x"), ("0", "false", "no", "none", "-")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\u2019_\s])\d{3}(?:\1\d{3})*")
_POWER = re.compile(r"(?i)(\d)(?:[.,](\d{1,18}))?e\+?(\d\d?)")
_PLAIN = re.compile(r"\+?(\d{1,18})(?:[.,](?!000$)0*)?")


def cells(lines: Iterable[str], delimiter: str) -> list[str]:
    """Of the next row, which takes more than a line only where a quoted cell does."""
    try:
        row = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), [])
    except csv.Error as error:
        raise InvalidInput(f"a quoted cell is not closed properly ({error}); correct its quotes") from error
    return [cell.strip() for cell in row]


@dataclass(frozen=True)
class Header:
    delimiter: str
    columns: tuple[str, ...]  # Our name for each, or "" for one that we do not read.
    ignored: tuple[str, ...]

    @staticmethod
    def of(line: str) -> "Header | None":
        for delimiter in DELIMITERS:
            try:
                titles = cells([line.strip() if delimiter == " " else line], delimiter)
            except InvalidInput:
                continue
            columns = tuple(_COLUMNS.get(re.sub(r"\(.*\)|[\W_]", "", title.lower()), "") for title in titles)
            named = [column for column in columns if column]
            is_prose = delimiter == " " and (len(named) < len(columns) or re.search(r"[,;]", line))
            if {"m", "n", "k"} <= set(named) and not is_prose:
                if repeated := [column for column in named if named.count(column) > 1]:
                    raise InvalidInput(f"two columns give {repeated[0]}; remove or rename one")
                return Header(delimiter, columns, tuple(t for t, c in zip(titles, columns, strict=True) if t and not c))
        return None

    def row(self, found: list[str], defaults: Mapping[str, str]) -> tuple[Problem, int, str] | None:
        """A problem with its calls and name, or None for a note or total: a row with no digit among its sizes."""
        values = {column: cell for column, cell in zip(self.columns, found, strict=False) if column and cell}
        sizes = [values.get(axis, "") for axis in "mnk"]
        if any(re.fullmatch(r"(?i)(grand |sub)?total:?|sum", cell) for cell in found):
            return None
        if not any(re.match(r"[-+']?\d[^A-Za-z]*$|\d+\w$", size) for size in sizes) and not all(sizes):
            return None
        if any(found[len(self.columns) :]):
            raise InvalidInput(
                f"{len(found)} cells under {len(self.columns)} columns; write numbers without separators"
            )
        name = values.pop("name", "")
        calls = _count("calls", values.pop("calls", "1"), self.delimiter)
        return _problem(tuple({**defaults, **values}.items()), self.delimiter), calls, name


def _count(column: str, text: str, delimiter: str) -> int:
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
    _problem(tuple({**dict.fromkeys("mnk", "8"), **defaults}.items()), ",")


def _dtype(text: str) -> DType:
    return _TYPE_NAMES.get(text) or dtype_named(text)


def _operand(text: str) -> OperandType:
    return OperandType(_TYPE_NAMES[text]) if text in _TYPE_NAMES else operand_type(text)


def _scalar(values: Mapping[str, str], column: str, usual: int) -> bool:
    """Whether it has to be applied."""
    try:
        return complex(values.get(column, str(usual)).replace(",", ".")) != usual
    except ValueError as error:
        raise InvalidInput(f"{column} is {values[column]!r:.30}; write a number") from error


@functools.lru_cache(maxsize=1024)
def _problem(items: tuple[tuple[str, str], ...], delimiter: str) -> Problem:
    values = {column: text.lower() for column, text in items}
    m, n, k = (_count(axis.upper(), values.get(axis, ""), delimiter) for axis in "mnk")
    a, layout = _operand(values.get("dtype", "bf16")), values.get("layout", "rcr")
    b = _operand(values["dtype_b"]) if "dtype_b" in values else a
    out = default_output(stored_as(a.dtype), stored_as(b.dtype), is_scaled=bool(a.scaling or b.scaling))
    out = _dtype(values["out_dtype"]) if "out_dtype" in values else out
    if (sparse := values.get("sparse", "no")) not in ("a", "b", *_NO):
        raise InvalidInput(f"sparse is {sparse!r:.30}; write a, b or no")
    if "transa" in values or "transb" in values:  # Column-major terms, so the operands change places.
        turns = [values.get(column, "n") for column in ("transb", "transa")]
        if set(turns) - {"n", "t"}:
            raise InvalidInput("transA and transB must be N or T")
        m, n, layout = n, m, "".join("r" if turn == "n" else "c" for turn in turns) + "r"
        a, b, sparse = b, a, {"a": "b", "b": "a"}.get(sparse, sparse)
    if (bias := values.get("bias", "no")) not in _YES + _NO:
        raise InvalidInput(f"bias is {bias!r:.30}; write yes or no")
    activation = values.get("activation", "none")
    epilogue = Epilogue(
        alpha=_scalar(values, "alpha", 1),
        c=Tensor(stored_as(out), "nm" if layout.endswith("c") else "mn") if _scalar(values, "beta", 0) else None,
        bias=Tensor(F32 if out.is_fp8 else stored_as(out), "n") if bias in _YES else None,
        activations=() if activation in _NO else (Activation(activation),),
    )
    options: dict[str, Any] = {"out_dtype": out, "layout": layout, "epilogue": epilogue}
    options |= {"dtype_b": b.dtype, "scaling": (a.scaling, b.scaling)}
    options |= {} if sparse in _NO else {"sparse": sparse, "metadata_layout": 1}
    return dense_problem(m, n, k, a.dtype, batch=_count("batch", values.get("batch", "1"), delimiter), **options)
