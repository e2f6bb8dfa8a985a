"""Trials in SQLite, each committed as it finishes, so that an interrupted run resumes.

A trial belongs to a search: one problem on one kind of device, with one release of the generator. So
another card or a changed generator measures afresh. Old trials stay, and their leaders are tried again first.
The file's tables call a search a "contest".
"""

import hashlib
import json
import sqlite3
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from gemmsmith.errors import Error, InvalidInput, ToolError
from gemmsmith.problem import Problem
from gemmsmith.problem.records import field_types, from_record, read_value, to_record
from gemmsmith.solution import Solution
from gemmsmith.tuning.workers.worker import Hardware, Verdict

T = TypeVar("T")

APPLICATION_ID = int.from_bytes(b"GSmT")
VERSION = 1
_DAMAGE = sqlite3.Error, UnicodeDecodeError  # SQLite quotes damaged text in its messages.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS contests (
    contest TEXT PRIMARY KEY, target TEXT NOT NULL, device TEXT NOT NULL, problem TEXT NOT NULL, generator TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS trials (
    contest TEXT, solution TEXT, status TEXT NOT NULL, microseconds REAL, anchor_microseconds REAL,
    is_checked INTEGER NOT NULL, detail TEXT NOT NULL, PRIMARY KEY (contest, solution)
);
CREATE TABLE IF NOT EXISTS finals (contest TEXT, field TEXT, verdict TEXT NOT NULL, PRIMARY KEY (contest, field));
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
COMMIT;
"""


@dataclass(frozen=True)
class Trial:
    solution: Solution
    status: Literal["ok", "rejected", "wrong", "crashed"]
    microseconds: float | None = None
    anchor_microseconds: float | None = None  # Of the search's first working solution, timed in between.
    is_checked: bool = False
    detail: str = ""

    @property
    def ratio(self) -> float:
        """The card's clock drifts, so this is what compares between trials."""
        return self.microseconds / self.anchor_microseconds if self.microseconds and self.anchor_microseconds else 1.0


def _text(value: Any) -> str:
    return json.dumps(to_record(value), sort_keys=True)


def _place(hardware: Hardware, problem: Problem) -> tuple[str, str, str]:
    return hardware.target.name, "" if hardware.is_emulated else hardware.chip.name, _text(problem)


class TrialStore:
    """With no path, it lasts as long as the run."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._lock = path, threading.Lock()
        try:
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(path or ":memory:", 60, isolation_level=None, check_same_thread=False)
        except (OSError, sqlite3.Error) as error:
            raise self._unusable(error) from error
        try:
            self._adopt()
        except Error:
            self.close()
            raise

    def _adopt(self) -> None:
        owner, version = (self._execute(f"PRAGMA {name}")[0][0] for name in ("application_id", "user_version"))
        if owner != APPLICATION_ID and self._execute("SELECT name FROM sqlite_master"):
            raise InvalidInput(f"{self._path} is not a gemmsmith trial store; move it away")
        if version > VERSION:
            raise InvalidInput(f"the trial store {self._path} has the newer format {version}; upgrade gemmsmith")
        try:
            self._database.executescript(_SCHEMA)
        except _DAMAGE as error:
            raise self._unusable(error) from error

    def _unusable(self, error: Exception) -> ToolError:
        return ToolError(f"cannot use the trial store {self._path}: {error}; delete it, or write somewhere else")

    def _execute(self, statement: str, *values: object) -> list[Any]:
        try:
            with self._lock:
                return self._database.execute(statement, values).fetchall()
        except _DAMAGE as error:
            raise self._unusable(error) from error

    def _read(self, kind: type[T], text: Any) -> T:
        try:
            return from_record(kind, json.loads(text))
        except (Error, ValueError, TypeError, RecursionError) as error:
            raise self._unusable(error) from error

    def search_key(self, hardware: Hardware, problem: Problem, anchor: Solution) -> str:
        """Return the search's key. Times compare only beside the same anchor."""
        facts = *_place(hardware, problem), hardware.generator
        key = hashlib.sha256(json.dumps([*facts, _text(anchor)]).encode()).hexdigest()
        self._execute("INSERT OR IGNORE INTO contests VALUES (?, ?, ?, ?, ?)", key, *facts)
        return key

    def earlier_leaders(self, hardware: Hardware, problem: Problem, count: int) -> list[Solution]:
        """Return the fastest that other releases of the generator found for this problem and device."""
        query = """SELECT solution FROM trials JOIN contests USING (contest)
            WHERE target = ? AND device = ? AND problem = ? AND generator != ? AND status = 'ok'
            GROUP BY solution ORDER BY min(microseconds / anchor_microseconds), solution LIMIT ?"""
        rows = self._execute(query, *_place(hardware, problem), hardware.generator, count)
        return [self._read(Solution, row[0]) for row in rows]

    def trial(self, key: str, solution: Solution) -> Trial | None:
        columns = "status", "microseconds", "anchor_microseconds", "is_checked", "detail"
        query = f"SELECT {', '.join(columns)} FROM trials WHERE contest = ? AND solution = ?"
        for row in self._execute(query, key, _text(solution)):
            try:
                facts = (
                    read_value(field_types(Trial)[name], cell, name) for name, cell in zip(columns, row, strict=True)
                )
                return Trial(solution, *facts)
            except Error as error:
                raise self._unusable(error) from error
        return None

    def add_trial(self, key: str, trial: Trial) -> None:
        facts = trial.status, trial.microseconds, trial.anchor_microseconds, trial.is_checked, trial.detail
        self._execute("REPLACE INTO trials VALUES (?, ?, ?, ?, ?, ?, ?)", key, _text(trial.solution), *facts)

    def verdict(self, key: str, finalists: Sequence[Solution]) -> Verdict | None:
        rows = self._execute("SELECT verdict FROM finals WHERE contest = ? AND field = ?", key, _field(finalists))
        return self._read(Verdict, rows[0][0]) if rows else None

    def add_verdict(self, key: str, finalists: Sequence[Solution], verdict: Verdict) -> None:
        self._execute("REPLACE INTO finals VALUES (?, ?, ?)", key, _field(finalists), _text(verdict))

    def close(self) -> None:
        with self._lock:
            self._database.close()


def _field(finalists: Sequence[Solution]) -> str:
    return "\n".join(sorted(map(_text, finalists)))
