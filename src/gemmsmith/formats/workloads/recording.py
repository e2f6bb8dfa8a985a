"""What gemmsmith records of a running program: a line of JSON for each problem, with a count of calls.

    {"gemmsmith": 1, "calls": 4, "problem": {"type": {...}, "m": 16, "n": 4096, "k": 4096}}

A problem's count is appended each time that it doubles, and the rest at exit. So the file stays small, a
killed program leaves at least half of every count, and many processes may share one file.
"""

import atexit
import errno
import functools
import json
import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path

from gemmsmith.errors import InvalidInput, ToolError
from gemmsmith.problem import Problem
from gemmsmith.problem.records import from_record, to_record

VERSION = 1
OPENING = '{"gemmsmith":'
_opened: set[Path] = set()
_failed: set[Path] = set()  # Those whose last write did.


class _Tally:
    def __init__(self, path: Path, problem: Problem) -> None:
        self._path, self._record = path, to_record(problem)
        self.forget()

    def forget(self) -> None:
        self._written, self._unwritten, self._lock = 0, 0, threading.Lock()
        self._patience = 0  # After a failure, the count at which to try again.

    def count(self) -> None:
        with self._lock:
            self._unwritten += 1
        if self._unwritten >= max(self._written, self._patience):
            self.flush()

    def flush(self) -> None:
        with self._lock:
            if not self._unwritten:
                return
            line = json.dumps({"gemmsmith": VERSION, "calls": self._unwritten, "problem": self._record})
            try:
                self._append(line.encode() + b"\n")
            except OSError as error:
                self._report(error)
                return
            self._written, self._unwritten, self._patience = self._written + self._unwritten, 0, 0

    def _append(self, line: bytes) -> None:
        """A full disk may have cut the last line short, so the next one starts afresh."""
        with self._path.open("ab") as file:
            _opened.add(self._path)
            file.write(b"\n" * (self._path in _failed) + line)
        _failed.discard(self._path)

    def _report(self, error: OSError) -> None:
        """A path that never worked is the user's to correct. Any other failure must not stop the program."""
        cause = f"cannot record to {self._path}: {error.strerror}"
        if self._path not in _opened and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            self._unwritten = 0  # The call is refused.
            raise ToolError(f"{cause}; set GEMMSMITH_RECORD to another file") from error
        self._patience = 2 * self._unwritten
        if self._path not in _failed:
            _failed.add(self._path)
            logging.getLogger("gemmsmith").warning("%s; calls are still counted, and written if it clears", cause)


@functools.cache
def call_counter(path: Path, problem: Problem) -> Callable[[], None]:
    """Return a function to call once for each product of this problem."""
    tally = _Tally(path.absolute(), problem)
    atexit.register(tally.flush)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=tally.forget)
    return tally.count


def recorded_call(line: str) -> tuple[Problem, int]:
    try:
        record = json.loads(line)
        version, calls, problem = record["gemmsmith"], record["calls"], record["problem"]
    except (ValueError, KeyError, RecursionError) as error:
        raise InvalidInput("the record is cut short or damaged") from error
    if version != VERSION:
        raise InvalidInput(f"the record has format version {version!r:.20}; upgrade gemmsmith")
    if type(calls) is not int or calls < 0:
        raise InvalidInput(f"calls must be a whole number, not {calls!r:.20}")
    return from_record(Problem, problem), calls
