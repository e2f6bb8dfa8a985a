"""What a back end hands over, and the one way in which it runs a tool."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gemmsmith.errors import ToolError
from gemmsmith.ir import Signature


@dataclass(frozen=True, kw_only=True)
class CompiledKernel:
    signature: Signature
    source: str = field(repr=False)
    binary: bytes = field(repr=False)
    registers: int  # For each lane, accumulator registers included.


def executable(name: str) -> str:
    """Return the name of a tool's file on this system."""
    return f"{name}.exe" if os.name == "nt" else name


def run_tool(command: Sequence[str | Path], folder: str) -> str:
    """Return what the tool reported."""
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise ToolError(f"cannot run {command[0]}: {error.strerror}; check its path and permissions") from error
    if done.returncode:
        raise ToolError(f"{Path(command[0]).name} failed: {done.stderr.strip()[:1500]}")
    return done.stderr
