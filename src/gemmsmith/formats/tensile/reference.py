"""Writes docs/parameters.md from `Solution` and the table of Tensile's names.

python -m gemmsmith.formats.tensile.reference > docs/parameters.md
"""

import inspect
import re
import types
import typing
from collections.abc import Iterator
from dataclasses import MISSING, Field, fields
from itertools import groupby
from typing import Any

from gemmsmith.problem.records import field_types
from gemmsmith.solution import Solution
from gemmsmith.solution.parameters import RANGES
from gemmsmith.solution.tensile.table import SECTIONS, Name

_INTRODUCTION = """\
# Parameters

A solution says how a product is computed. Give some of its parameters, under our names or Tensile's, and selection
chooses the rest:

```sh
gemmsmith run -m 512 -n 512 -k 512 --set tile_k=32 --set GlobalSplitU=2
```

```python
gemmsmith.matmul(a, b, solution={"MatrixInstruction": [16, 16, 16, 1, 1, 4, 2, 2, 2], "DepthU": 32})
```

A parameter is honoured or refused. Only scheduling hints are accepted without effect, and the output lists them.

This page is generated: `python -m gemmsmith.formats.tensile.reference > docs/parameters.md`.

## Our names

A zero or `None` width, padding or count of stages means "derive it".
"""

_TENSILE = """\
## Tensile's names

| Status | Meaning |
|---|---|
| built | It sets the fields shown, and so changes the kernel, its launch or the calls that it accepts. |
| met | Every kernel has the feature, whatever the value, so there is nothing to set. |
| subsumed | A hint about scheduling or instruction choice. It is listed in the output, and left to our generator. |
| refused | An error, unless its value asks for nothing. |

Dimension 0 is M. A negative width, padding or DepthU leaves the choice to us. A name for one operand overrides the name
for both, and the options of a feature that is off describe nothing.
"""


def _values(field: Field[Any]) -> str:
    if field.name in RANGES:
        return "{} to {}".format(*RANGES[field.name])
    return _type_text(field_types(Solution)[field.name])


def _type_text(kind: Any) -> str:
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return ", ".join(f"`{option!r}`" for option in options)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(map(_type_text, options))
    if origin is tuple:
        return "a list" if options[-1] is Ellipsis else f"{len(options)} numbers"
    return {bool: "a flag", int: "a number", type(None): "`None`"}[kind]


def _our_rows() -> Iterator[str]:
    """The comments in the class are the descriptions, and a comment on a line of its own opens a group."""
    by_name = {field.name: field for field in fields(Solution)}
    heading = "The main loop."
    declarations = inspect.getsource(Solution).partition("    def ")[0].replace("(\n", "(")  # Unwrapped.
    for line in declarations.splitlines():
        code, _, comment = (part.strip() for part in line.partition("# "))
        if not code and comment:
            heading = comment
        elif (name := re.match(r"\w+(?=:)", code)) and (field := by_name.get(name[0])):
            if heading:
                yield from ("", heading, "", "| Name | Values | Default | Meaning |", "|---|---|---|---|")
            default, heading = "" if field.default is MISSING else f"`{field.default!r}`", ""
            yield f"| `{field.name}` | {_values(field)} | {default} | {comment or _described_by_tensile(field.name)} |"


def _described_by_tensile(field: str) -> str:
    rows = (row for rows in SECTIONS.values() for row in rows if row.status == "built")
    names = [row.name for row in rows if row.field == field or re.search(f"`{field}[`=]", row.meaning)]
    return f"Tensile's {', '.join(names[:2])}." if names else ""


def _columns(row: Name) -> tuple[str, str, str]:
    meaning = f"`{row.field}`" if row.field else row.meaning[0].upper() + row.meaning[1:]
    return row.status, "" if row.status == "refused" else row.values.text, meaning


def _tensile_rows() -> Iterator[str]:
    for title, rows in SECTIONS.items():
        yield from ("", f"### {title}", "", "| Name | Status | Values | Effect |", "|---|---|---|---|")
        for columns, alike in groupby(rows, _columns):
            yield f"| {', '.join(row.name for row in alike)} | {' | '.join(columns)} |"


def page() -> str:
    return "\n".join([_INTRODUCTION.rstrip(), *_our_rows(), "", _TENSILE.rstrip(), *_tensile_rows(), ""])


if __name__ == "__main__":
    print(page(), end="")
