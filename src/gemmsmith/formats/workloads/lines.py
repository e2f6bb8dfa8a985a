"""A text file's lines, counted, with a look at the next one and a limit on their length."""

from collections.abc import Callable
from typing import TextIO

MAX_LINE = 2**16


class Lines:
    """Iterates over the lines. `on_overlong` is told of each line that is left out for its length."""

    def __init__(self, file: TextIO, on_overlong: Callable[[], None]) -> None:
        self._file, self._on_overlong = file, on_overlong
        self._ahead = file.readline(MAX_LINE)
        self.number = 0  # Of the line that was given last.

    def __iter__(self) -> "Lines":
        return self

    def __next__(self) -> str:
        while line := self._advance():
            self.number += 1
            if len(line) < MAX_LINE or line.endswith("\n"):
                return line
            self._on_overlong()
            while line and not line.endswith("\n"):
                line = self._advance()
        raise StopIteration

    def peek(self) -> str:
        """Return the start of the next line, or nothing at the end of the file."""
        return self._ahead

    def _advance(self) -> str:
        line, self._ahead = self._ahead, self._file.readline(MAX_LINE)
        return line
