"""Disassembling with `llvm-objdump`. The `ziglang` package has none, so it comes from ROCm or the system."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from gemmsmith import settings
from gemmsmith.errors import ToolError

_VERSIONS = range(30, 17, -1)  # Debian's tools end in theirs. LLVM 18 is the first to decode all of gfx942.


def objdump() -> str | None:
    """Find the first of GEMMSMITH_LLVM's, ROCm's, and the newest on the path."""
    folders = [settings.llvm_folder(), Path(os.environ.get("ROCM_PATH") or "/opt/rocm", "llvm", "bin")]
    names = [str(folder / "llvm-objdump") for folder in folders if folder]
    names += [*(f"llvm-objdump-{version}" for version in _VERSIONS), "llvm-objdump"]
    return next(filter(None, map(shutil.which, names)), None)


def disassemble(code_object: bytes, processor: str, addresses: range, lanes: int) -> str:
    """Return the listing. The width of a wave decides how many registers an operand names."""
    if not (tool := objdump()):
        raise ToolError(
            "code objects, and assembly with macros or raw data, need llvm-objdump; "
            "install ROCm or LLVM, or set GEMMSMITH_LLVM to LLVM's bin folder"
        )
    limits = [f"--start-address={addresses.start}", f"--stop-address={addresses.stop}"]
    chip = [f"--mcpu={processor}", f"--mattr=+wavefrontsize{lanes}"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.co").write_bytes(code_object)
        command = [tool, "--disassemble", "--disassemble-zeroes", *chip, *limits, "kernel.co"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode or "not a recognized processor" in done.stderr:
        raise ToolError(
            f"{tool} cannot disassemble {processor}: {done.stderr.strip()[:300]}; "
            "set GEMMSMITH_LLVM to the bin folder of a newer LLVM"
        )
    return done.stdout
