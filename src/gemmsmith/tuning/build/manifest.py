"""build.json: what a folder of kernels holds, so that a later build makes only what changed."""

import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from gemmsmith.errors import InvalidInput
from gemmsmith.selection.library.file import replace_file
from gemmsmith.targets import Target
from gemmsmith.tuning.build.plan import Job

FORMAT = "gemmsmith-build"
VERSION = 1
MANIFEST = "build.json"


def checksums(paths: Iterable[Path]) -> dict[str, str]:
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest()[:32] for path in paths}


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return the facts of each kernel, by name."""
    path, kernels = folder / MANIFEST, {}
    if not path.exists():
        return {}
    try:
        record = json.loads(path.read_bytes())
        is_ours, is_newer = record["format"] == FORMAT, record["version"] > VERSION
        kernels = {name: dict(facts) for name, facts in record["kernels"].items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        is_ours = is_newer = False
    if not is_ours or is_newer:
        raise InvalidInput(f"{path} is not a list of kernels that this release reads; move it, or change -o")
    return kernels


class Manifest:
    def __init__(self, folder: Path, stamp: Callable[[Target], str]) -> None:
        """`stamp` names the generator and the assembler."""
        self.path = folder / MANIFEST
        self._stamp = stamp
        self._kernels = read_manifest(folder)

    def _current(self, name: str, job: Job) -> dict[str, Any]:
        facts: dict[str, Any] = self._kernels.get(name, {})
        return facts if facts and facts.get("stamp") == self._stamp(job.target) else {}

    def holds(self, name: str, job: Job) -> bool:
        """Say whether this release built it, and its files are still as they were."""
        files = self._current(name, job).get("files")
        try:
            return bool(files) and checksums(self.path.with_name(file) for file in files or ()) == files
        except (OSError, ValueError, TypeError):
            return False

    def refusal(self, name: str, job: Job) -> str:
        """Return why compiling it was given up before. Finding that out again would take as long as a build."""
        return str(self._current(name, job).get("rejected", ""))

    def record(self, name: str, job: Job, **facts: object) -> None:
        self._kernels[name] = {"from": job.origin, "target": job.target.id, "stamp": self._stamp(job.target), **facts}

    def save(self) -> None:
        if self._kernels:
            record = {"format": FORMAT, "version": VERSION, "kernels": dict(sorted(self._kernels.items()))}
            replace_file(self.path, json.dumps(record, indent=1) + "\n")
