"""A table as Python's values: JSON, JSON Lines, or a printed list of dicts.

    [{"M": 16, "N": 64, "K": 32}]    {"M": [16], "N": [64], "K": [32]}    {"M": {"0": 16}, "N": {"0": 64}, ...}

pandas' "split" and "table" forms are read too. Nothing in the text is run.
"""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

from gemmsmith.errors import InvalidInput
from gemmsmith.formats.workloads.logs import START

MAX_CHARACTERS = 2**26
MAX_LITERAL_CHARACTERS = 2**23  # Python's parser takes hundreds of bytes for each value.

_OPENING = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_NUMPY_SCALAR = re.compile(r"np\.((u?int|float)\d+|str_)")
_SIZE_KEY = re.compile(r"""(?i)["'][mnk]["']""")


def holds_records(start: str) -> bool:
    """Return whether a file that starts so is a table of this kind, and not a log."""
    return bool(_OPENING.match(start) and _SIZE_KEY.search(start) and not START.search(start))


def records_in(text: str) -> Iterator[dict[str, str]]:
    """Yield each row's cells by their titles."""
    if len(text) > MAX_CHARACTERS:
        raise InvalidInput(f"a table of JSON is limited to {MAX_CHARACTERS:,} characters; save it as CSV")
    for row in _rows(_parsed(text)):
        if not isinstance(row, dict) or any(isinstance(cell, dict) for cell in row.values()):
            raise InvalidInput("each row must be a flat map of titles to cells")
        yield {str(title): "" if cell is None else str(cell).strip() for title, cell in row.items()}


def _parsed(text: str) -> Any:
    is_json = (opening := _OPENING.match(text)) is not None and opening[0].endswith('"')
    if not is_json and len(text) > MAX_LITERAL_CHARACTERS:
        raise InvalidInput(f"a table of Python's values is limited to {MAX_LITERAL_CHARACTERS:,} characters; use CSV")
    lines = [line for line in text.split("\n") if line.strip()]
    if len(lines) > 1 and all(line.lstrip().startswith("{") and line.rstrip().endswith("}") for line in lines):
        text = "[" + ",\n".join(lines) + "]"
    try:
        if is_json:
            return json.loads(text)
        return ast.literal_eval(_PrintedValues().visit(ast.parse(text.strip(), mode="eval")))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        place = f" at line {line}" if (line := getattr(error, "lineno", None)) else ""
        raise InvalidInput(f"it is not valid {'JSON' if is_json else 'Python'}{place}; correct it") from error


class _PrintedValues(ast.NodeTransformer):
    """Makes literals of the values that print as code: `nan`, `np.int64(16)` and `torch.float16`."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(None) if node.id == "nan" else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        return ast.Constant(node.attr) if ast.unparse(node.value) == "torch" else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_scalar = _NUMPY_SCALAR.fullmatch(ast.unparse(node.func)) and len(node.args) == 1
        return self.visit(node.args[0]) if is_scalar else node


def _rows(value: Any) -> list[Any]:
    if not isinstance(value, dict):
        return list(value)
    try:
        if "data" in value:
            titles = value.get("columns")
            return [dict(zip(titles, row, strict=True)) if titles else row for row in value["data"]]
        parts = list(value.values())
        if len(parts) == 1 and isinstance(parts[0], list):
            return parts[0]
        if all(isinstance(part, list) for part in parts):
            return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
        if not all(isinstance(part, dict) for part in parts):
            return [value]
        if any(str(title).lower() == "k" for title in parts[0]):  # A row for each name.
            return [{"name": "" if str(name).isdecimal() else name, **row} for name, row in value.items()]
        return [{title: column[index] for title, column in value.items()} for index in parts[0]]
    except (ValueError, TypeError, KeyError) as error:
        raise InvalidInput("its columns differ in length; correct them") from error
