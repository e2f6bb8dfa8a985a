"""Reading the regular stretches of a YAML file in bulk.

A logic file is nearly all lines such as `DepthU: 32`, or table rows such as `- - [128, 64, 1, 512]`, and the
parser spends microseconds on each word. So a run of them is cut out, and a tagged number takes its place:

    DepthU: 32                  !run 0: 0
    ISA: [9, 4, 2]       ->
    StaggerU: 0                 StaggerU: 0

Blank lines keep the numbering. The last item of a run is left to the parser, as the next line may continue it.
A run inside a string of many lines changes that string, but no such string means anything in these files.
"""

import json
import re
from collections.abc import Callable
from typing import Any

RUN_TAG = "!run"

_WORD = rb"-?[\w.]++"
_NUMBER = rb"-?(?:0|[1-9][0-9]{0,17})(?:\.[0-9]{1,24})?"
# Groups are atomic, not possessive, since early releases of Python 3.11 match possessive groups wrongly.
_NUMBERS = rb"\[%b(?>(?:, %b)*)\]" % (_NUMBER, _NUMBER)
_PAIR = rb"\w{1,200}+: (?:%b|\[(?:%b(?>(?:, %b)*))?\])\r?\n\1(?=\w)" % (_WORD, _WORD, _WORD)
_ROW = rb"- - %b\r?\n\1  - %b\r?\n\1(?=- )" % (_NUMBERS, _NUMBERS)
_RUN = re.compile(rb"^( *+)(?:(?>(?:%b){4,})|(?>(?:%b){4,}))" % (_PAIR, _ROW), re.MULTILINE)


class Runs:
    def __init__(self, text: bytes, scalar: Callable[[str], Any]) -> None:
        """`scalar` gives the value of an unquoted word."""
        self._cut, self._pairs = dict[str, str](), _Pairs(scalar)
        self.rest = _RUN.sub(self._stand_in, text)

    def _stand_in(self, run: re.Match[bytes]) -> bytes:
        text, indent, number = run[0].decode().strip(), run[1].decode(), str(len(self._cut))
        self._cut[number] = text
        stand_in = f"- {RUN_TAG} {number}" if text.startswith("-") else f"{RUN_TAG} {number}: 0"
        return (indent + stand_in + "\n" * (text.count("\n") + 1) + indent).encode()

    def rows(self, number: str) -> list[Any] | None:
        if not self._cut.get(number, "").startswith("-"):
            return None
        text = self._cut.pop(number).replace("- - ", "],[").replace("- [", ",[")
        rows: list[Any] = json.loads(f"[{text.removeprefix('],')}]]")
        return rows

    def pairs(self, number: str) -> list[tuple[Any, Any]] | None:
        """Return one pair for each line."""
        if self._cut.get(number, "-").startswith("-"):
            return None
        return list(map(self._pairs.__getitem__, self._cut.pop(number).split("\n")))


class _Pairs(dict[str, tuple[Any, Any]]):
    """A line's key and value. Solutions repeat most of one another's lines, and then share their lists."""

    def __init__(self, scalar: Callable[[str], Any]) -> None:
        self._scalar = scalar

    def __missing__(self, line: str) -> tuple[Any, Any]:
        key, _, text = line.strip().partition(": ")
        is_list = text.startswith("[")
        value = list(map(self._scalar, text[1:-1].replace(",", "").split())) if is_list else self._scalar(text)
        self[line] = self._scalar(key), value
        return self[line]
