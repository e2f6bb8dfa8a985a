"""Running `ptxas`. The driver's own compiler and nvJitLink will not do: they ignore `setmaxnreg`."""

import re
import tempfile
from pathlib import Path

from gemmsmith.backends.compiled import run_tool
from gemmsmith.backends.ptx.scoreboards import with_missing_waits
from gemmsmith.backends.ptx.toolkit import find_ptxas
from gemmsmith.errors import ToolError, Unsupported
from gemmsmith.targets import Target

# ptxas may spill a few addresses around the cooperative loop, which serves whatever nothing else can. That costs
# little. A `wgmma` kernel is there only for speed, and may spill only what it says is harmless.
TOLERATED_SPILL_BYTES = 256


def assemble(source: str, target: Target, harmless_spill_bytes: int = 0) -> tuple[bytes, int]:
    """Return the cubin, and the registers that a thread starts with. A kernel that would run slowly is refused."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_bytes(source.encode())
        try:
            report = run_tool([find_ptxas(), f"-arch={target.name}", "-v", "kernel.ptx", "-o", "kernel.cubin"], folder)
        except ToolError as error:
            if lack := re.search(r"(Register allocation failed|Insufficient registers)[^.\n]*", str(error)):
                raise Unsupported(f"ptxas gave up: {lack[0]}; use a smaller tile or more workers") from error
            raise
        binary = Path(folder, "kernel.cubin").read_bytes()
    spill = re.search(r"\b([1-9]\d*) bytes spill stores", report)
    if spill and int(spill[1]) > (harmless_spill_bytes if "wgmma" in source else TOLERATED_SPILL_BYTES):
        raise Unsupported(
            f"this tile spills {spill[1]} bytes of registers a thread; use a smaller tile or more workers"
        )
    if note := re.search(r"\(C75\d\d\).*", report):
        raise Unsupported(f"ptxas could not keep the pipeline {note[0][:200]}; use a smaller tile")
    used = re.search(r"Used (\d+) registers", report)
    return repaired(binary, target), int(used[1]) if used else 0


def repaired(cubin: bytes, target: Target) -> bytes:
    """Return the cubin with the waits that `ptxas` left out."""
    return with_missing_waits(cubin, target.capability[0])
