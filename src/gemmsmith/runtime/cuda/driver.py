"""Calling the CUDA driver: errors become exceptions, and a few hot calls skip the bindings' wrappers."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cu

from gemmsmith.backends.ptx.toolkit import LEAST_DRIVERS, driver_major
from gemmsmith.errors import DeviceError
from gemmsmith.runtime.memory import out_of_memory, release_caches

API_VERSION = 12000  # Of the signatures that `raw` is given.
_REMEDIES = {
    "CUDA_ERROR_NO_DEVICE": "no NVIDIA GPU is visible; check CUDA_VISIBLE_DEVICES, or use device='emulator'",
    "CUDA_ERROR_INVALID_DEVICE": "there is no GPU with that number; `nvidia-smi -L` lists them",
    "CUDA_ERROR_OUT_OF_MEMORY": "free some GPU memory, or lower GEMMSMITH_WORKSPACE_MIB",
}
_TOO_OLD = ("INVALID_IMAGE", "UNSUPPORTED_PTX_VERSION", "CALL_REQUIRES_NEWER_DRIVER")


def driver_advice() -> str:
    """Return what to do about a driver that may be older than the assembler or the bindings."""
    needs = ", and ".join(f"CUDA {major} needs driver {least} or later" for major, least in LEAST_DRIVERS.items())
    return (
        f"this driver runs CUDA {driver_major()}; {needs}. Update it, or install gemmsmith's `cuda12` extra, "
        "and unset GEMMSMITH_PTXAS"
    )


def failure(status: int, doing: str) -> DeviceError:
    name = cu.CUresult(status).name
    kind = out_of_memory if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
    remedy = driver_advice() if name.endswith(_TOO_OLD) else _REMEDIES.get(name)
    return kind(f"{doing} failed with {name}: {remedy or cu.cuGetErrorString(status)[1].decode()}")


def call(name: str, *args: Any) -> Any:
    """Return the function's result, or its results, without the status."""
    status, *results = getattr(cu, name)(*args)
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        release_caches()
        status, *results = getattr(cu, name)(*args)
    if status:
        raise failure(status, name)
    return results[0] if len(results) == 1 else results


@functools.cache
def raw(name: str, *argument_types: Any, may_block: bool = True) -> Callable[..., int]:
    """Return a driver function that takes plain addresses, and returns its status.

    One that cannot block keeps the GIL.
    """
    address, _ = call("cuGetProcAddress", name.encode(), API_VERSION, 0)
    return (ctypes.CFUNCTYPE if may_block else ctypes.PYFUNCTYPE)(ctypes.c_int, *argument_types)(int(address))


@contextmanager
def outside_capture() -> Iterator[None]:
    """Lets this thread allocate and load while some stream is being captured into a graph."""
    before = call("cuThreadExchangeStreamCaptureMode", cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", before)
