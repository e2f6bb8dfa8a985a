"""The names that Tensile's files give to chips."""

import re
from typing import Any

from gemmsmith.errors import Unsupported
from gemmsmith.targets import TARGETS, Target

SCHEDULES = {
    "vega10": "gfx900", "vega20": "gfx906", "arcturus": "gfx908", "aldebaran": "gfx90a", "aquavanjaram": "gfx942",
    "aquavanjaram942": "gfx942", "navi10": "gfx1010", "navi21": "gfx1030", "navi31": "gfx1100", "navi32": "gfx1101",
    "navi33": "gfx1102", "fiji": "gfx803", "r9nano": "gfx803",
}  # fmt: skip
# Early steppings of the MI300, which LLVM has dropped. Their files describe the same kernels.
_SUCCESSORS = {"gfx940": "gfx942", "gfx941": "gfx942"}


def architecture_in(value: Any) -> str | None:
    """Read a chip from `gfx90a:xnack-`, a code name, or an ISA such as [9, 0, 10]."""
    if isinstance(value, list | tuple) and len(value) == 3 and all(type(n) is int and 0 <= n < 16 for n in value):
        value = f"gfx{value[0]}{value[1]}{value[2]:x}"
    if not isinstance(value, str):
        return None
    found = re.match(r"gfx[1-9][0-9a-f]{2,3}(?![0-9a-f])", SCHEDULES.get(value.lower(), value.lower()))
    return _SUCCESSORS.get(found[0], found[0]) if found else None


def target_for(architecture: str) -> Target:
    if architecture not in TARGETS:
        raise Unsupported(f"the file is for {architecture}, which has no kernels; name another chip with --target")
    return TARGETS[architecture]
