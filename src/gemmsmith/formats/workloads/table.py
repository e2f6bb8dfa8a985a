"""A table under a header that names M, N and K: as typed, as a spreadsheet saves it, or as a program prints it."""

import re
from collections.abc import Iterable, Mapping, Sequence

from gemmsmith.errors import InvalidInput
from gemmsmith.formats.workloads.blas import blas_problem
from gemmsmith.formats.workloads.cells import DELIMITERS, Word, aligned_cells, cells, words_of
from gemmsmith.formats.workloads.columns import KNOWN_TITLES, check_ignorable, columns_of, dialect_of, plain_title
from gemmsmith.formats.workloads.flags import OF_THE_SIZE
from gemmsmith.formats.workloads.results import bench_flags, cutlass_flags
from gemmsmith.formats.workloads.values import count_in, row_problem
from gemmsmith.formats.workloads.workload import Call
from gemmsmith.problem import Problem

BARE_SIZES = re.compile(r"\W*\d+(\W+\d+)+\W*")
SHORTENED = "the table was shortened or wrapped when it was printed; save it with to_csv or write_csv"

_AXIS_TITLES = [re.compile(rf"(?i)(?<![a-z0-9]){axis}(?![a-z0-9])") for axis in "kmn"]
_OF_A_PROGRAM = {"hipblasltgflops", "rocblasgflops", "provider"}
_NUMBERED = re.compile(r"\[\d+\]:")  # hipblaslt-bench starts each header with the number of its solution.
_ELLIPSES = {"...", "\u2026"}
_MISSING = {"", "nan", "<na>", "null"}
_TOTAL = re.compile(r"(?i)(grand |sub)?(total|sum)s?:?")
_NUMERIC = re.compile(r"[-+']?\d[^A-Za-z]*([eE][-+]?\d+)?$|\d+\w$")
_UNIT = re.compile(r"[iuf](8|16|32|64)|-|[(\[]\D*[)\]]")  # In a row under the titles, where Polars prints types.
_TRAILING_COMMENT = re.compile(r"\s+#\s.*")


class Table:
    """Reads the rows under one header. `spans` are the titles' places, if they are aligned with spaces."""

    def __init__(self, titles: Sequence[str], delimiter: str, spans: Sequence[Word] = ()) -> None:
        self.titles, self.delimiter, self.spans = titles, delimiter, spans
        self.dialect = dialect_of(titles)
        self.columns = columns_of(titles, self.dialect)
        self.ignored = {place: title for place, title in enumerate(titles) if not self.columns[place]}
        self.ignored_titles = [title[:40] for title in self.ignored.values() if title][:20]
        # A program's results lie among its other output, and list a problem once for each kernel that it timed.
        self.is_results = any(plain_title(title) in _OF_A_PROGRAM or _NUMBERED.match(title) for title in titles)
        self._holds_text = [column in ("", "name") for column in self.columns]
        self._sums, self._subtotals = [0, 0, 0], [0, 0, 0]  # Of M, N and K.

    @property
    def names_sizes(self) -> bool:
        return {"m", "n", "k"} <= set(self.columns)

    @staticmethod
    def under(line: str, *, is_first: bool) -> "Table | None":
        """Return the table that this line is the header of. Only a file's first may look like a sentence."""
        if not all(axis.search(line) for axis in _AXIS_TITLES):
            return None
        for delimiter in DELIMITERS:
            try:
                table = _spaced(line) if delimiter == " " else Table(cells(line, delimiter), delimiter)
            except InvalidInput:
                continue
            is_prose = delimiter == " " and (re.search(r"[,;=]", line) or (table.ignored and not is_first))
            if table.names_sizes and not is_prose:
                return table
        return None

    def check_header(self) -> None:
        named = [column for column in self.columns if column]
        if repeated := [column for column in named if named.count(column) > 1]:
            raise InvalidInput(f"two columns give {repeated[0]}; remove or rename one")
        if not _ELLIPSES.isdisjoint(self.titles) or self.titles[-1] == "\\":
            raise InvalidInput(SHORTENED)

    def split(self, line: str, more: Iterable[str]) -> tuple[str, list[str]]:
        """Return the label that pandas prints to the left of a row, and the row's cells."""
        if self.spans and (aligned := aligned_cells(line, self.spans, self._holds_text)):
            return aligned
        found = cells(line, self.delimiter, more)
        if "#" in line and '"' not in line:
            uncommented = cells(_TRAILING_COMMENT.sub("", line), self.delimiter)
            if self.delimiter == " " or len(uncommented) >= len(self.columns) or len(uncommented) == len(found):
                found = uncommented
        if len(found) == 1 and BARE_SIZES.fullmatch(line) and len(re.findall(r"\d+", line)) >= 3:
            raise InvalidInput(f"its cells are not divided by {self.delimiter!r}, as the header's are; use that")
        return "", found

    def call(self, found: list[str], defaults: Mapping[str, str], *, label: str = "", fnuz: bool) -> Call | None:
        """Return None for a note or a total."""
        values = {column: cell for column, cell in zip(self.columns, found, strict=False) if column and cell}
        sizes = [values.get(axis, "") for axis in "mnk"]
        if not _ELLIPSES.isdisjoint(sizes):
            raise InvalidInput(SHORTENED)
        if not all(map(str.isdecimal, sizes)) and self._is_note(sizes, found):
            return None
        self._check_cells(found)
        name = values.pop("name", "" if label.isdecimal() else label)
        if "\ufffd" in name or any("\ufffd" in cell for cell in values.values()):
            raise InvalidInput("a cell is not UTF-8 text; save the file as UTF-8, which Excel calls CSV UTF-8")
        numbers = [count_in(axis, size.lower(), self.delimiter) for axis, size in zip("MNK", sizes, strict=True)]
        if self._is_total(numbers, [label, *found]):
            return None
        values = {column: lower for column, cell in values.items() if (lower := cell.lower()) not in _MISSING}
        calls = count_in("calls", values.pop("calls", "1"), self.delimiter)
        return Call(self._problem(values, defaults, fnuz), calls, name)

    def _is_note(self, sizes: list[str], found: list[str]) -> bool:
        if all(map(_UNIT.fullmatch, sizes)) or any(map(_TOTAL.fullmatch, sizes)):
            return True
        if not all(sizes) and any(map(_TOTAL.fullmatch, found)):
            return True
        is_sentence = not all(sizes) or self.delimiter == " " or self.is_results
        return is_sentence and not any(map(_NUMERIC.match, sizes))

    def _check_cells(self, found: list[str]) -> None:
        counts = f"{len(found)} cells under {len(self.columns)} columns"
        if any(found[len(self.columns) :]):
            advice = "quote text that has spaces" if self.delimiter == " " else "write numbers without separators"
            raise InvalidInput(f"{counts}; {advice}")
        may_end_early = self.dialect == "own" and not (self.delimiter == " " and self.ignored)
        if not may_end_early and any(self.columns[len(found) :]):
            raise InvalidInput(f"{counts}; the row is cut short")
        for place, title in self.ignored.items():
            if place < len(found) and found[place]:
                check_ignorable(title, found[place])

    def _is_total(self, sizes: list[int], found: list[str]) -> bool:
        """A row may be named `sum`, so only one that does add up the rows above it is a total."""
        if sizes in (self._sums, self._subtotals) and any(map(_TOTAL.fullmatch, found)):
            self._subtotals = [0, 0, 0]
            return True
        for place, size in enumerate(sizes):
            self._sums[place] += size
            self._subtotals[place] += size
        return False

    def _problem(self, values: dict[str, str], defaults: Mapping[str, str], fnuz: bool) -> Problem:
        if "layout" in values and ("transa" in values or "transb" in values):
            raise InvalidInput("both the layout and the transposes give the operands' order; leave one empty")
        if self.dialect == "own":
            return row_problem({key: text.lower() for key, text in defaults.items()} | values, self.delimiter)
        for key, text in values.items():
            if key in OF_THE_SIZE or key == "batch_count":
                values[key] = str(count_in(key, text, self.delimiter))
            elif key in ("alpha", "beta"):
                values[key] = text.replace(",", ".")
        flags = cutlass_flags(values) if self.dialect == "cutlass" else bench_flags(values, defaults)
        return blas_problem(flags, fp8_is_fnuz=fnuz)


def _spaced(line: str) -> Table:
    """Return the table under titles that spaces divide. Two words are one title if they make one that we know."""
    if '"' in line:
        return Table(cells(line, " "), " ")
    spans: list[Word] = []
    for word in words_of(line):
        if spans and word.start == spans[-1].end + 1:
            joined = Word(f"{spans[-1].text} {word.text}", spans[-1].start, word.end)
            is_unit = word.text.startswith("(") or spans[-1].text.count("(") > spans[-1].text.count(")")
            is_pair = plain_title(word.text) and plain_title(joined.text) in KNOWN_TITLES
            if is_unit or (is_pair and plain_title(spans[-1].text)):
                spans[-1] = joined
                continue
        spans.append(word)
    is_aligned = line.startswith(" ") or "  " in line.strip()
    return Table([span.text for span in spans], " ", spans if is_aligned else ())
