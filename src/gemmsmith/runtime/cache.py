"""Compiled kernels on disk, shared between processes.

An entry's name is a hash of everything that changes the code: the problem type, the solution, the
target, the assembler, and gemmsmith's own source. It is one zip file, whose checksums reveal damage,
and it appears by an atomic rename. Nothing in it is unpickled. The tables of solutions that `warmup` fills are kept
in the same way.
"""

import functools
import hashlib
import json
import math
import os
import re
import shutil
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from gemmsmith import settings
from gemmsmith.backends import CompiledKernel, compile_kernel
from gemmsmith.backends.amdgpu.assembler import llvm_tool
from gemmsmith.backends.ptx.toolkit import find_ptxas
from gemmsmith.errors import Error, ToolError
from gemmsmith.ir import Kernel, Signature
from gemmsmith.problem.records import from_record, to_record
from gemmsmith.runtime.device import KernelSource
from gemmsmith.solution import Geometry
from gemmsmith.targets import Target

_GENERATOR = ("problem", "targets", "ir", "solution", "kernels", "backends")
KEPT_SOURCES = 16
_DAMAGE = (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error, Error)
OVERSHOOT = 0.01  # Trimming lists every entry, so after its first write a process waits for this share of the limit.
ABANDONED_SECONDS = 3600  # A draft this old belongs to a process that was killed.
# The folder may hold the user's own files too, so only names like ours are ever deleted.
_ENTRY, _DRAFT, _SOURCES = (
    re.compile(r"[0-9a-f]{40}\.(kernel|table)"),
    re.compile(r"tmp\w{8}\.draft"),
    re.compile(r"[0-9a-f]{12}"),
)
_untrimmed: dict[Path, float] = {}  # Bytes that this process has written to each folder since it trimmed it.


@functools.cache
def generator_digest() -> str:
    digest, package = hashlib.sha256(), Path(__file__).parent.parent
    for path in sorted(path for layer in _GENERATOR for path in (package / layer).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def assembler_identity(target: Target) -> str:
    tool = Path(llvm_tool("clang")[0] if target.vendor == "amd" else find_ptxas())
    try:
        status = tool.stat()
    except OSError as error:
        raise ToolError(f"the assembler {tool} is missing; correct GEMMSMITH_LLVM or GEMMSMITH_PTXAS") from error
    return f"{tool}:{status.st_size}:{status.st_mtime_ns}"


def kernel_key(g: Geometry, role: str) -> str:
    """Names a kernel within one version of gemmsmith."""
    description = [g.target.id, role, to_record(g.asked_type), to_record(g.solution.compiled_part())]
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()[:32]


def _entry(key: str, target: Target, suffix: str) -> Path:
    name = hashlib.sha256(f"{key} {generator_digest()} {assembler_identity(target)}".encode()).hexdigest()[:40]
    return _private_folder() / f"{name}.{suffix}"


def holds(key: str, target: Target) -> bool:
    return _entry(key, target, "kernel").exists()


@functools.cache
def _selection_digest() -> str:
    package = Path(__file__).parent.parent
    paths = sorted(path for path in (package / "selection").rglob("*") if path.suffix in (".py", ".json"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def read_table(key: str, target: Target) -> str | None:
    """Give a table of solutions that this very source chose, if one is kept."""
    path = _entry(f"{key} {_selection_digest()}", target, "table")
    with suppress(*_DAMAGE), zipfile.ZipFile(path) as entry:
        with suppress(OSError):
            path.touch()
        return entry.read("table").decode()
    return None


def write_table(key: str, target: Target, text: str) -> None:
    """A cache that cannot be written only costs the next process some time."""
    with suppress(OSError):
        _write_members(_entry(f"{key} {_selection_digest()}", target, "table"), {"table": text})


def cached(key: str, target: Target, compile: Callable[[], CompiledKernel]) -> CompiledKernel:
    path = _entry(key, target, "kernel")
    with suppress(*_DAMAGE):  # Absent or damaged: build it again.
        return _read(path)
    try:
        kernel = compile()
    except OSError as error:
        raise ToolError(
            f"the assembler has no room for its files: {error.strerror}; set TMPDIR to another folder"
        ) from error
    try:
        _write(path, kernel)
    except OSError as error:
        raise _unusable(path.parent, error) from error
    _untrimmed[path.parent] = _untrimmed.get(path.parent, math.inf) + len(kernel.source) + len(kernel.binary)
    if _untrimmed[path.parent] > OVERSHOOT * settings.cache_limit_bytes():
        _untrimmed[path.parent] = 0
        _trim(path.parent)
    return kernel


def cached_source(key: str, target: Target, build: Callable[[], Kernel]) -> KernelSource:
    """Return the kernel that `build` writes. It is compiled only if the cache lacks it."""
    return KernelSource(key, build, lambda: cached(key, target, lambda: compile_kernel(build(), target)))


def source_folder(key: str) -> Path:
    """Return where `gemmsmith run` leaves a kernel for people to read. Only the latest few are kept."""
    parent = _private_folder() / "sources"
    try:
        (parent / key[:12]).mkdir(parents=True, exist_ok=True)
        os.utime(parent / key[:12])
    except OSError as error:
        raise _unusable(parent.parent, error) from error
    with suppress(FileNotFoundError):
        ours = (folder for folder in parent.iterdir() if _SOURCES.fullmatch(folder.name))
        for old in sorted(ours, key=lambda folder: -folder.stat().st_mtime_ns)[KEPT_SOURCES:]:
            shutil.rmtree(old, ignore_errors=True)
    return parent / key[:12]


def _unusable(folder: Path, error: OSError) -> ToolError:
    return ToolError(f"cannot write the kernel cache {folder}: {error.strerror}; set GEMMSMITH_CACHE to another folder")


def _private_folder() -> Path:
    folder = settings.cache_folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        raise _unusable(folder, error) from error
    if os.name == "posix" and _others_can_write(status):
        raise ToolError(
            f"others could put code in the kernel cache {folder}; "
            "`chmod go-w` it, or set GEMMSMITH_CACHE to a folder of your own"
        )
    return folder


def _others_can_write(status: os.stat_result) -> bool:
    """Many systems give each user a group of their own, numbered alike, and let it write to every new folder."""
    is_own_group = status.st_gid == os.getgid() == os.getuid()
    return status.st_uid != os.getuid() or bool(status.st_mode & (0o002 if is_own_group else 0o022))


def _read(path: Path) -> CompiledKernel:
    with zipfile.ZipFile(path) as entry:
        facts = json.loads(entry.read("kernel.json"))
        kernel = CompiledKernel(
            signature=from_record(Signature, facts["signature"]),
            source=entry.read("source").decode(),
            binary=entry.read("binary"),
            registers=facts["registers"],
        )
    with suppress(OSError):
        path.touch()
    return kernel


def _write(path: Path, kernel: CompiledKernel) -> None:
    facts = json.dumps({"signature": to_record(kernel.signature), "registers": kernel.registers})
    _write_members(path, {"kernel.json": facts, "source": kernel.source, "binary": kernel.binary})


def _write_members(path: Path, members: Mapping[str, str | bytes]) -> None:
    with tempfile.TemporaryDirectory(".draft", dir=path.parent) as scratch:
        with zipfile.ZipFile(Path(scratch, "entry"), "w") as entry:
            for name, content in members.items():
                entry.writestr(name, content)
        try:
            Path(scratch, "entry").replace(path)
        except PermissionError:  # Windows replaces no file that is open, as when another process built it first.
            if not path.exists():
                raise


def _trim(folder: Path) -> None:
    """Drop the entries that were used longest ago. Another process may be doing the same."""
    room = settings.cache_limit_bytes()
    entries = []
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):
            if _ENTRY.fullmatch(entry.name):
                entries.append((entry.stat(), Path(entry)))
            elif _DRAFT.fullmatch(entry.name) and entry.stat().st_mtime < time.time() - ABANDONED_SECONDS:
                shutil.rmtree(entry, ignore_errors=True)
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        room -= status.st_size
        if room < 0:
            with suppress(FileNotFoundError, PermissionError):  # On Windows, one that is being read stays.
                path.unlink()
