"""What a table's titles mean, and which of the other columns are safe to ignore.

The titles also tell a table's dialect. In our own, sizes are row-major. One with transposes and hipblaslt-bench's
names is read as that program's flags, and one with the columns A and B as the CUTLASS profiler's.
"""

import functools
import re
from collections.abc import Sequence
from typing import Literal

from gemmsmith.errors import InvalidInput
from gemmsmith.formats.workloads.flags import OF_THE_SIZE, OF_THE_TYPE, OFF
from gemmsmith.formats.workloads.values import NO, YES

Dialect = Literal["own", "blas", "cutlass"]


def plain_title(title: str) -> str:
    """Return a title without its case, punctuation and unit, or the `[0]:` that hipblaslt-bench puts first."""
    return re.sub(r"^\[\d+\]:|\(.*\)|[\W_]", "", title.lower())


_SHARED = {
    **{plain_title(key): key for key in (*OF_THE_SIZE, "alpha", "beta")},
    **{f"{stem}{side}": f"trans{side}" for stem in ("trans", "transpose", "op", "t") for side in "ab"},
    **dict.fromkeys(("calls", "count", "callcount", "numcalls", "ncalls"), "calls"),
    **dict.fromkeys(("name", "label", "layer", "layername"), "name"),
}
_OWN = {
    **_SHARED,
    **{name: name for name in ("layout", "sparse")},
    **dict.fromkeys(("batch", "batches", "batchcount", "batchsize", "numbatches", "bs", "b"), "batch"),
    **dict.fromkeys(("dtype", "type", "datatype", "precision", "indtype", "inputdtype", "inputtype"), "dtype"),
    **dict.fromkeys(("atype", "adtype", "dtypea", "typea"), "dtype"),
    **dict.fromkeys(("btype", "bdtype", "dtypeb", "typeb"), "dtype_b"),
    **dict.fromkeys(("ctype", "cdtype", "dtypec", "typec"), "c_dtype"),
    **dict.fromkeys(("outdtype", "outtype", "outputtype", "outputdtype"), "out_dtype"),
    **dict.fromkeys(("bias", "hasbias", "usebias", "biasvector"), "bias"),
    **dict.fromkeys(("activation", "activationtype", "act"), "activation"),
}
_OURS_AS_FLAGS = {
    "batch": "batch_count", "dtype": "precision", "dtype_b": "b_type", "c_dtype": "c_type", "out_dtype": "d_type",
    "bias": "bias_vector", "activation": "activation_type",
}  # fmt: skip
_FLAGS = {plain_title(key): key for key in OF_THE_TYPE}
_BLAS = {
    **{title: _OURS_AS_FLAGS.get(ours, ours) for title, ours in _OWN.items() if ours not in ("layout", "sparse")},
    **_FLAGS,
    "dtype": "precision",
}
_CUTLASS = {
    **{plain_title(key): key for key in ("a", "b", "c", "d", "accum", "op_class", "operation", "batch_count")},
    **{plain_title(key): key for key in ("gemm_kind", "operation_kind", "m", "n", "k", "alpha", "beta")},
    **{plain_title(key): key for key in ("lda", "ldb", "ldc", "runtime_input_datatype_a", "runtime_input_datatype_b")},
}
_TITLES: dict[Dialect, dict[str, str]] = {"own": _OWN, "blas": _BLAS, "cutlass": _CUTLASS}
KNOWN_TITLES = _OWN.keys() | _BLAS.keys()

_TYPE = (
    r"(\w+\.|c_)?"
    r"((mx|nv)?(bf|fp|f|tf|xf|u?int|i|b?float|complex)(4|6|8|16|32|64|128)|(cuda_|hip_)?[rc]_\d+(b?f|i)|e\dm\d"
    r"|[su](8|32)|w(4|8|16)a(4|8|16)|half|float|double)(fn|fnuz|(_(r|c|fnuz|fast|b?f16|e\dm\d\w*|\d+x\d+))*)(:\w+)?"
)
_DESCRIBING = re.compile(
    rf"(?P<type>(<class ')?{_TYPE}(\W+{_TYPE}){{0,3}}\W*)"  # Such as fp16, fp8 (e4m3) or bf16/f32.
    r"|(?P<layout>[nt]{2}|[rc]{3}|(row|col|column)[ _-]?major)"
    r"|(?P<epilogue>(bias[ _+])?(relu|gelu|gelu_tanh|silu|swish)([ _+]bias)?)"
)
_COLUMNS_FOR = {"type": "dtype, dtype_b or out_dtype", "layout": "layout", "epilogue": "activation"}
_OF_THE_PROBLEM = re.compile(r".*(batch|bias|spars|transpos).*|trans|(num)?(groups|experts)")


def dialect_of(titles: Sequence[str]) -> Dialect:
    plain = {plain_title(title) for title in titles}
    if {"a", "b"} <= plain:
        return "cutlass"
    has_turns = any(_SHARED.get(title, "").startswith("trans") for title in plain)
    names_flags = any(title.lower() == "d_type" for title in titles) or any(
        title in ("atype", "rocblasgflops") or (title in _FLAGS and title not in _OWN) for title in plain
    )
    return "blas" if has_turns and names_flags else "own"


def columns_of(titles: Sequence[str], dialect: Dialect) -> tuple[str, ...]:
    """Return our name for each column, or "" for one that we do not read."""
    columns: list[str] = []
    operand_types = sum(_OWN.get(plain_title(title)) == "dtype" for title in titles)
    for title in titles:
        column = _TITLES[dialect].get(plain_title(title), "")
        # Without punctuation, the type of D and the type of the data are both "dtype".
        if plain_title(title) == "dtype" and title.lower() != "dtype" and (operand_types > 1 or dialect == "blas"):
            column = {"own": "out_dtype", "blas": "d_type"}.get(dialect, "")
        columns.append("" if column == "name" and column in columns else column)
    return tuple(columns)


def check_ignorable(title: str, cell: str) -> None:
    """Refuse a cell of a column that we do not read, if it seems to describe the product."""
    cell = cell.lower()
    if found := _DESCRIBING.fullmatch(cell):
        what = str(found.lastgroup)
        raise InvalidInput(
            f"the column {title!r:.40} holds the {what} {cell!r:.24}, and is not read; "
            f"rename it to {_COLUMNS_FOR[what]}, or remove it"
        )
    is_flag, is_like_one = _suspicion_of(title)
    if (is_flag or (is_like_one and (cell.isdecimal() or cell in YES))) and cell not in OFF and cell not in NO:
        raise InvalidInput(f"the column {title!r:.40} could change the problem, and is not read; rename or remove it")


@functools.lru_cache(maxsize=1024)
def _suspicion_of(title: str) -> tuple[bool, bool]:
    """Return whether another dialect reads this title, and whether it resembles one that is read."""
    plain = plain_title(title)
    is_flag = plain in ("layout", "sparse") or (plain in _FLAGS and plain not in ("function", "flags"))
    return is_flag, bool(_OF_THE_PROBLEM.fullmatch(plain))
