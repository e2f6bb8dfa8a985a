"""Having the driver compile PTX for a card that no cubin of ours fits.

The driver's compiler is a `ptxas` too, and leaves out the same waits. Loading PTX directly would hide its machine code,
so the linker is asked for the cubin, which is then checked like our own.
"""

import ctypes
import re

from cuda.bindings import driver as cu

from gemmsmith.backends.ptx.machine_code import KNOWN_MAJORS
from gemmsmith.backends.ptx.scoreboards import with_missing_waits
from gemmsmith.errors import Unsupported
from gemmsmith.runtime.cuda.driver import call


def compiled_by_driver(source: str, capability: tuple[int, int]) -> bytes:
    """Return an image that the current context can load. Its card has this compute capability."""
    major, minor = capability
    # The driver refuses PTX that names a later chip, even where the card has every instruction in it.
    source = re.sub(
        r"(?m)^\.target sm_(\d+)$", lambda named: f".target sm_{min(int(named[1]), 10 * major + minor)}", source
    )
    text = source.encode() + b"\0"
    if major not in KNOWN_MAJORS:
        if ".f64.f64.f64.f64" in source:
            raise Unsupported(
                f"f64 matrix instructions need a check of their machine code, which this release cannot read on "
                f"compute capability {major}; upgrade gemmsmith, or pass solution={{'instruction': None}}"
            )
        return text
    linker = call("cuLinkCreate", 0, [], [])
    try:
        call("cuLinkAddData", linker, cu.CUjitInputType.CU_JIT_INPUT_PTX, text, len(text), b"kernel.ptx", 0, [], [])
        address, size = call("cuLinkComplete", linker)
        return with_missing_waits(ctypes.string_at(int(address), size), major)
    finally:
        call("cuLinkDestroy", linker)
