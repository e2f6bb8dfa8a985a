"""A tuned library as JSON: sorted, with a line for each size, so that two versions diff well.

{"format": "gemmsmith-library", "version": 1, "groups": [
  {"target": "sm_90a", "device": "NVIDIA H100", "type": {...}, "entries": [
    {"m": 16, "n": 4096, "k": 4096, "basis": "measured", "microseconds": 13.2, "solution": {...}}
  ]}
]}
"""

import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

from filelock import FileLock

from gemmsmith.errors import Error, InvalidInput, ToolError
from gemmsmith.problem import Problem, ProblemType
from gemmsmith.problem.records import from_record, read_value, to_record
from gemmsmith.selection.library.entries import Basis, Entry, Library
from gemmsmith.solution import Solution

FORMAT = "gemmsmith-library"
VERSION = 1
_TIMES = ("microseconds", "default_microseconds", "vendor_microseconds")
_FIELDS = {"m", "n", "k", "batch", "basis", "solution", *_TIMES}


def is_library(path: Path) -> bool:
    """Say whether the file claims to be a library, whole or not. A pipe is not read, as that would use it up."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return f'"{FORMAT}"'.encode() in file.read(256)
    except OSError:
        return False


def read_library(path: Path) -> Library:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise InvalidInput(f"cannot read the library {path}: {error.strerror}; check the path") from error
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"it is not JSON ({error})") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InvalidInput(f"{path} is not a gemmsmith library; name one that `gemmsmith tune` wrote, or a new file")
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise _damaged(path, f"its version is {version!r:.40}")
    if version > VERSION:
        raise InvalidInput(
            f"the library {path} has format version {version}, and this release reads up to {VERSION}; "
            "upgrade gemmsmith, or name another file"
        )
    try:
        return Library(entry for group in _listed(document, "groups") for entry in _read_group(group))
    except (Error, ValueError, TypeError, LookupError, RecursionError) as error:
        raise _damaged(path, str(error)) from error


def _damaged(path: Path, cause: str) -> InvalidInput:
    return InvalidInput(f"the library {path} is damaged: {cause}; restore it from a copy, or name another file")


def _listed(record: dict[str, Any], key: str) -> list[dict[str, Any]]:
    items = record.get(key)
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InvalidInput(f"{key!r} must be a list of objects")
    return items


def _read_group(group: dict[str, Any]) -> Iterator[Entry]:
    problem_type = from_record(ProblemType, group.get("type"))
    solutions = dict[str, Solution]()
    place = {key: read_value(str, group.get(key), key) for key in ("target", "device")}
    for record in _listed(group, "entries"):
        if strange := record.keys() - _FIELDS:
            raise InvalidInput(f"an entry has the unknown field {min(strange)!r:.40}")
        sizes = record.get("m"), record.get("n"), record.get("k"), record.get("batch", 1)
        times = {key: record[key] for key in _TIMES if key in record}
        if any(type(size) is not int for size in sizes):
            raise InvalidInput(f"the sizes {sizes!r:.80} are not whole numbers")
        if any(type(time) not in (int, float) or not 0 < time < 1e300 for time in times.values()):
            raise InvalidInput(f"a time for the sizes {sizes} is not a positive number")
        if (text := repr(record.get("solution"))) not in solutions:  # A large library repeats a few solutions.
            solutions[text] = from_record(Solution, record.get("solution"))
        problem = Problem(problem_type, record["m"], record["n"], record["k"], sizes[3])
        basis = read_value(Basis, record.get("basis"), "basis")
        yield Entry(**place, problem=problem, solution=solutions[text], basis=basis, **times)


def library_text(library: Library) -> str:
    texts: dict[int, str] = {}

    def text_of(value: ProblemType | Solution) -> str:
        if id(value) not in texts:
            texts[id(value)] = json.dumps(to_record(value))
        return texts[id(value)]

    groups: dict[tuple[str, str, str], list[Entry]] = {}
    for entry in library:
        groups.setdefault((entry.target, entry.device, text_of(entry.problem.type)), []).append(entry)
    blocks = []
    for (target, device, problem_type), entries in sorted(groups.items()):
        entries.sort(key=attrgetter("problem.m", "problem.n", "problem.k", "problem.batch"))
        lines = ",\n".join(f'    {{{_facts(entry)}, "solution": {text_of(entry.solution)}}}' for entry in entries)
        head = f'"target": {json.dumps(target)}, "device": {json.dumps(device)}, "type": {problem_type}'
        blocks.append(f'  {{{head}, "entries": [\n{lines}\n  ]}}')
    return f'{{"format": "{FORMAT}", "version": {VERSION}, "groups": [\n' + ",\n".join(blocks) + "\n]}\n"


def _facts(entry: Entry) -> str:
    """Times have no more digits than a timing does."""
    problem = entry.problem
    text = f'"m": {problem.m}, "n": {problem.n}, "k": {problem.k}'
    if problem.batch != 1:
        text += f', "batch": {problem.batch}'
    text += f', "basis": "{entry.basis}"'
    for key in _TIMES:
        if (time := getattr(entry, key)) and 0 < time < math.inf:
            text += f', "{key}": {float(format(time, ".4g"))}'
    return text


def update_library(path: Path, entries: Iterable[Entry]) -> Library:
    """Merge `entries` into the file, which is made if need be. One that cannot be read is left alone."""
    real = path.resolve()
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(real.with_name(f".{real.name}.lock")):
            library = read_library(path) if real.exists() else Library()
            for entry in entries:
                library.add(entry)
            replace_file(real, library_text(library))
    except OSError as error:
        raise ToolError(f"cannot write the library {path}: {error.strerror}; choose another place") from error
    return library


def replace_file(path: Path, text: str) -> None:
    """Whenever the process dies, the file is either as it was or wholly new."""
    draft = path.with_name(f".{path.name}.new")
    with draft.open("w", encoding="utf-8", newline="\n") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    if path.exists():
        shutil.copymode(path, draft)
    draft.replace(path)
