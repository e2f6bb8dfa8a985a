"""Finding a `ptxas` whose cubins this machine's driver can load.

A driver loads the cubins of its own major version of CUDA and of earlier ones. The `cuda` extra brings the assemblers
of CUDA 13 and 12, so the newer is taken unless the driver is too old for it.
"""

import ctypes
import functools
import os
import shutil
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from gemmsmith import settings
from gemmsmith.backends.compiled import executable
from gemmsmith.errors import ToolError

LEAST_DRIVERS = {12: 525, 13: 580}  # By CUDA's major version.
_WHEELS = {13: ("nvidia-cuda-nvcc", "nvidia/cu13/bin"), 12: ("nvidia-cuda-nvcc-cu12", "nvidia/cuda_nvcc/bin")}


@functools.cache
def driver_major() -> int | None:
    """Return the newest major version of CUDA that the installed driver runs, if there is one. This starts no GPU."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 or None


def _from_wheels() -> dict[int, Path]:
    """Return the wheels' assemblers, by CUDA's major version, newest first."""
    found = {}
    for major, (package, folder) in _WHEELS.items():
        with suppress(metadata.PackageNotFoundError):
            found[major] = Path(str(metadata.distribution(package).locate_file(folder)), executable("ptxas"))
    return {major: path for major, path in found.items() if path.exists()}


def _from_toolkit() -> str | None:
    try:
        from cuda.pathfinder import find_nvidia_binary_utility
    except ImportError:
        return shutil.which("ptxas")
    found: str | None = find_nvidia_binary_utility("ptxas")
    return found or shutil.which("ptxas")


@functools.cache
def _installed_ptxas() -> Path | str | None:
    newest = driver_major() or max(_WHEELS)
    return next((path for major, path in _from_wheels().items() if major <= newest), None) or _from_toolkit()


def find_ptxas() -> Path:
    if found := settings.ptxas() or _installed_ptxas():
        return Path(found)
    raise ToolError("ptxas was not found; install gemmsmith's `cuda` extra, or set GEMMSMITH_PTXAS to its path")
