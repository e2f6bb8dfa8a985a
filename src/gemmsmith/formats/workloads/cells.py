"""Dividing a table's lines into cells: at a delimiter, or by their place under the header's titles."""

import csv
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from gemmsmith.errors import InvalidInput

DELIMITERS = ",;\t|& "
RULE = re.compile(r"[\s,;|:\"+=\-\u2500-\u257f]*$")  # An empty row, or a line that a printed table draws.
_BARS = re.compile("[\u2502\u2503\u2506\u250a\u2551]")
_WORD = re.compile(r"\S+")


class Word(NamedTuple):
    text: str
    start: int
    end: int


def words_of(line: str) -> list[Word]:
    return [Word(found[0], *found.span()) for found in _WORD.finditer(line)]


def cells(line: str, delimiter: str, more: Iterable[str] = ()) -> list[str]:
    """Return the cells of a row, which takes lines from `more` only where a quoted cell does."""
    if delimiter == "|":
        line = _BARS.sub("|", line)
    elif delimiter == "&":
        line = line.rstrip().removesuffix("\\\\")  # LaTeX ends a row so.
    elif delimiter == " ":
        line = " ".join(line.split())
    if '"' not in line:
        return [cell.strip() for cell in line.split(delimiter)]
    try:
        row = next(csv.reader(chain([line], more), delimiter=delimiter, skipinitialspace=True, strict=True), [])
    except csv.Error as error:
        raise InvalidInput(f"a quoted cell is not closed properly ({error}); correct its quotes") from error
    return [cell.strip() for cell in row]


def aligned_cells(line: str, titles: Sequence[Word], holds_text: Sequence[bool]) -> tuple[str, list[str]] | None:
    """Return a printed row's index and cells, or None if it does not line up with the titles.

    A cell starts or ends where its title does. Only in a column of text may it have several words:

              name    M     N
        0  up proj   16  6144
    """
    words = words_of(line)
    owners: list[int | None] = [None] * len(words)
    starts = {word.start: place for place, word in enumerate(words)}
    ends = {word.end: place for place, word in enumerate(words)}
    # Columns of numbers choose first, as a title of several words may line up with their cells by chance.
    for column in sorted(range(len(titles)), key=holds_text.__getitem__):
        title = titles[column]
        place = ends.get(title.end, starts.get(title.start))
        if place is not None and owners[place] is None:
            owners[place] = column
        elif not holds_text[column] and line[title.start : title.end].strip():
            return None
    pairs = [(place, place + 1) for place in range(len(words) - 1) if words[place + 1].start - words[place].end == 1]
    for taken, free in (*pairs, *((right, left) for left, right in reversed(pairs))):
        if owners[free] is None and (owner := owners[taken]) is not None and holds_text[owner]:
            owners[free] = owner
    index: list[str] = []
    found: list[list[str]] = [[] for _ in titles]
    for word, owner in zip(words, owners, strict=True):
        if owner is None and word.end > titles[0].start:
            return None
        (index if owner is None else found[owner]).append(word.text)
    return " ".join(index), [" ".join(parts) for parts in found]
