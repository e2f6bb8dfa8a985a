"""Finding libamdhip64, and calling it. Declarations are those of hip_runtime_api.h in ROCm 6 and 7."""

import ctypes
import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gemmsmith.errors import DeviceError
from gemmsmith.runtime.memory import out_of_memory, release_caches

# Each returns a hipError_t.
FUNCTIONS = {
    "hipDeviceSynchronize": (),
    "hipEventCreate": ("hipEvent_t*",),
    "hipEventDestroy": ("hipEvent_t",),
    "hipEventElapsedTime": ("float*", "hipEvent_t", "hipEvent_t"),
    "hipEventRecord": ("hipEvent_t", "hipStream_t"),
    "hipEventSynchronize": ("hipEvent_t",),
    "hipFree": ("void*",),
    "hipGetDevice": ("int*",),
    "hipGetDeviceCount": ("int*",),
    "hipGetDevicePropertiesR0600": ("hipDeviceProp_tR0600*", "int"),
    "hipGetLastError": (),
    "hipGraphDestroy": ("hipGraph_t",),
    "hipGraphExecDestroy": ("hipGraphExec_t",),
    "hipGraphInstantiate": ("hipGraphExec_t*", "hipGraph_t", "hipGraphNode_t*", "char*", "size_t"),
    "hipGraphLaunch": ("hipGraphExec_t", "hipStream_t"),
    "hipGraphRetainUserObject": ("hipGraph_t", "hipUserObject_t", "unsigned", "unsigned"),
    "hipMalloc": ("void**", "size_t"),
    "hipMemcpy": ("void*", "const void*", "size_t", "hipMemcpyKind"),
    "hipMemcpyAsync": ("void*", "const void*", "size_t", "hipMemcpyKind", "hipStream_t"),
    "hipMemsetAsync": ("void*", "int", "size_t", "hipStream_t"),
    "hipModuleGetFunction": ("hipFunction_t*", "hipModule_t", "const char*"),
    "hipModuleLaunchKernel": ("hipFunction_t", *["unsigned"] * 7, "hipStream_t", "void**", "void**"),
    "hipModuleLoadData": ("hipModule_t*", "const void*"),
    "hipSetDevice": ("int",),
    "hipStreamBeginCapture": ("hipStream_t", "hipStreamCaptureMode"),
    "hipStreamCreate": ("hipStream_t*",),
    "hipStreamCreateWithFlags": ("hipStream_t*", "unsigned"),
    "hipStreamDestroy": ("hipStream_t",),
    "hipStreamEndCapture": ("hipStream_t", "hipGraph_t*"),
    "hipStreamGetCaptureInfo_v2": (
        "hipStream_t",
        "hipStreamCaptureStatus*",
        "unsigned long long*",
        "hipGraph_t*",
        "const hipGraphNode_t**",
        "size_t*",
    ),
    "hipStreamSynchronize": ("hipStream_t",),
    "hipThreadExchangeStreamCaptureMode": ("hipStreamCaptureMode*",),
    "hipUserObjectCreate": ("hipUserObject_t*", "void*", "hipHostFn_t", "unsigned", "unsigned"),
}
CLUSTER_LAUNCH = "hipDrvLaunchKernelEx"  # Older runtimes lack it.
CLUSTER_LAUNCH_TYPES = ("const HIP_LAUNCH_CONFIG*", "hipFunction_t", "void**", "void**")
NUMBERS: dict[str, Any] = {  # Every other type is a pointer.
    "int": ctypes.c_int,
    "unsigned": ctypes.c_uint,
    "size_t": ctypes.c_size_t,
    "hipMemcpyKind": ctypes.c_int,
    "hipStreamCaptureMode": ctypes.c_int,
}
CONSTANTS = {
    "HIP_LAUNCH_PARAM_BUFFER_POINTER": 1,
    "HIP_LAUNCH_PARAM_BUFFER_SIZE": 2,
    "HIP_LAUNCH_PARAM_END": 3,
    "hipErrorOutOfMemory": 2,
    "hipGraphUserObjectMove": 1,
    "hipMemcpyHostToDevice": 1,
    "hipMemcpyDeviceToHost": 2,
    "hipStreamCaptureModeThreadLocal": 1,
    "hipStreamCaptureModeRelaxed": 2,
    "hipStreamCaptureStatusNone": 0,
    "hipStreamNonBlocking": 1,
    "hipStreamPerThread": 2,
    "hipUserObjectNoDestructorSync": 1,
}
PROPERTIES_BYTES = 1472  # Of hipDeviceProp_tR0600. The suffix fixes the layout.
PROPERTIES = {"name": (0, "256s"), "multiProcessorCount": (388, "i"), "gcnArchName": (1160, "256s")}
_REMEDIES = {
    "hipErrorNoDevice": "no AMD GPU is visible; check HIP_VISIBLE_DEVICES and access to /dev/kfd",
    "hipErrorOutOfMemory": "free some GPU memory, or lower GEMMSMITH_WORKSPACE_MIB",
    "hipErrorNoBinaryForGpu": "this ROCm does not take code for this chip; update it",
}


def candidates() -> list[str]:
    """Streams mean nothing to a second runtime, so one that is loaded wins, then the one that PyTorch would load."""
    with suppress(OSError):
        maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
        if loaded := re.search(r"/.*/libamdhip64[^/\n]*$", maps, re.MULTILINE):
            return [loaded[0]]
    packages = filter(None, map(find_spec, ("torch", "_rocm_sdk_core")))  # The second is ROCm, installed by pip.
    folders = [folder for package in packages for folder in package.submodule_search_locations or ()]
    folders.append(os.environ.get("ROCM_PATH") or "/opt/rocm")
    installed = [str(path) for folder in folders for path in sorted(Path(folder, "lib").glob("libamdhip64.so*"))]
    return [*installed, "libamdhip64.so.7", "libamdhip64.so.6"]


class Hip:
    def __init__(self, path: str) -> None:
        self.path, self._library = path, ctypes.CDLL(path)
        for name, types in FUNCTIONS.items():
            if not hasattr(self._library, name):
                raise DeviceError(f"{path} has no {name}; install ROCm 6 or later")
            getattr(self._library, name).argtypes = [NUMBERS.get(type, ctypes.c_void_p) for type in types]
        self.launches_clusters = hasattr(self._library, CLUSTER_LAUNCH)
        if self.launches_clusters:
            getattr(self._library, CLUSTER_LAUNCH).argtypes = [ctypes.c_void_p] * len(CLUSTER_LAUNCH_TYPES)
        self._library.hipGetErrorName.restype = self._library.hipGetErrorString.restype = ctypes.c_char_p

    def call(self, name: str, *arguments: Any) -> None:
        if (status := getattr(self._library, name)(*arguments)) == CONSTANTS["hipErrorOutOfMemory"]:
            self._library.hipGetLastError()
            release_caches()
            status = getattr(self._library, name)(*arguments)
        if status:
            self._library.hipGetLastError()  # Or PyTorch would report it as its own.
            error = self._library.hipGetErrorName(status).decode()
            remedy = (
                _REMEDIES.get(error) or f"{self._library.hipGetErrorString(status).decode()}; AMD_LOG_LEVEL=3 says more"
            )
            kind = out_of_memory if status == CONSTANTS["hipErrorOutOfMemory"] else DeviceError
            raise kind(f"{name} failed with {error}: {remedy}")

    def get(self, kind: Any, name: str, *arguments: Any) -> Any:
        """Return what the function leaves in its first argument."""
        result = kind()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value

    def handle(self, name: str, *arguments: Any) -> int:
        return int(self.get(ctypes.c_void_p, name, *arguments))

    def clean_up(self, name: str, handle: int) -> None:
        """After a fault this fails too, and would hide the first error."""
        with suppress(DeviceError):
            self.call(name, handle)

    @contextmanager
    def outside_capture(self) -> Iterator[None]:
        """Lets this thread allocate and load while some stream is being captured into a graph."""
        mode = ctypes.c_int(CONSTANTS["hipStreamCaptureModeRelaxed"])
        self.call("hipThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        try:
            yield
        finally:
            self.call("hipThreadExchangeStreamCaptureMode", ctypes.byref(mode))


@functools.cache
def runtime() -> Hip:
    failures = []
    for path in candidates():
        try:
            return Hip(path)
        except OSError as error:
            failures.append(error)
    raise DeviceError(
        f"no HIP runtime was found ({failures[0]}); install ROCm 6 or later, set ROCM_PATH, or use device='emulator'"
    )
