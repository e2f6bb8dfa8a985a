"""One NVIDIA GPU."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from cuda.bindings import driver as cu

from gemmsmith.backends import CompiledKernel
from gemmsmith.backends.ptx.toolkit import LEAST_DRIVERS, driver_major
from gemmsmith.errors import DeviceError
from gemmsmith.forking import fork_safe_lock
from gemmsmith.ir import Signature
from gemmsmith.kernels import Launches
from gemmsmith.problem.dtypes import Array
from gemmsmith.runtime.arguments import Binder, numbers_of
from gemmsmith.runtime.cuda.driver import call, driver_advice, outside_capture
from gemmsmith.runtime.cuda.executable import CudaBinder, launch_config
from gemmsmith.runtime.cuda.images import compiled_by_driver
from gemmsmith.runtime.cuda.stream import CudaStream
from gemmsmith.runtime.cuda.tensor_maps import TensorMaps
from gemmsmith.runtime.cuda.workspace import CudaMemory
from gemmsmith.runtime.device import Executable, KernelSource
from gemmsmith.runtime.gpu import Stream, staged
from gemmsmith.runtime.workspace import Workspaces
from gemmsmith.targets import Target
from gemmsmith.targets.nvidia import runs_cubin, targets_for

ACHIEVED_BANDWIDTH = 0.9  # Of the memory clock times the bus width: 3.0 of 3.35 TB/s on an H100.
_SHARED_BYTES = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


def open_cuda(index: int, target: Target | None = None) -> "CudaDevice":
    """Open a card. With no `target`, it gets the best one for it."""
    try:
        call("cuInit", 0)
    except (RuntimeError, OSError) as error:  # The bindings load libcuda on their first call.
        advice = f"install version {min(LEAST_DRIVERS.values())} or later, or use device='emulator'"
        raise DeviceError(f"no NVIDIA driver was found; {advice}") from error
    card = _card(index)
    if (major := driver_major()) and major < min(LEAST_DRIVERS):
        raise DeviceError(f"the NVIDIA driver is too old: {driver_advice()}")
    targets = targets_for(card.capability)
    if not targets or (target and target not in targets):
        usable = " or ".join(each.name for each in targets) or "device='emulator'"
        raise DeviceError(f"{card.name} cannot run {target.name if target else 'any target'}; use {usable}")
    return _device(index, target or targets[0])


class _Card:
    """What every target on one GPU shares."""

    def __init__(self, index: int) -> None:
        self.handle = call("cuDeviceGet", index)
        self.name: str = call("cuDeviceGetName", 128, self.handle).split(b"\0")[0].decode().strip()
        self.capability = self.attribute("COMPUTE_CAPABILITY_MAJOR"), self.attribute("COMPUTE_CAPABILITY_MINOR")
        self.lock = fork_safe_lock()  # A call's launches share a workspace, so calls must not interleave.

    def attribute(self, name: str) -> int:
        return int(
            call("cuDeviceGetAttribute", getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), self.handle)
        )


_card = functools.cache(_Card)


class CudaDevice:
    is_emulated = False

    def __init__(self, index: int, target: Target) -> None:
        card = _card(index)
        self.index, self.name, self.target, self.lock = index, f"cuda:{index}", target, card.lock
        peak = card.attribute("MEMORY_CLOCK_RATE") * 2e-6 * card.attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
        self.chip = replace(
            target.chip,
            name=card.name,
            compute_units=card.attribute("MULTIPROCESSOR_COUNT"),
            clock_ghz=round(target.chip.clock_share * card.attribute("CLOCK_RATE") * 1e-6, 2),
            memory_gb_per_s=round(ACHIEVED_BANDWIDTH * peak),
            l2_bytes=card.attribute("L2_CACHE_SIZE"),
        )
        self._capability = card.capability
        self._context = call("cuDevicePrimaryCtxRetain", card.handle)
        self.context_address = int(self._context)
        self._functions: dict[str, tuple[Any, Signature]] = {}
        self._context_free: dict[str, Any] = {}
        self._handle = card.handle
        self.tensor_maps = TensorMaps()
        self.workspaces = Workspaces(CudaMemory(self.primary), self.lock)

    @contextmanager
    def primary(self) -> Iterator[None]:
        call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")

    def is_current(self) -> bool:
        """Say whether this thread is in one of the card's contexts."""
        status, handle = cu.cuCtxGetDevice()
        return not status and int(handle) == int(self._handle)

    def current(self) -> AbstractContextManager[None]:
        return nullcontext() if self.is_current() else self.primary()

    def _image(self, kernel: CompiledKernel) -> bytes:
        if runs_cubin(self._capability, self.target):
            return kernel.binary
        return compiled_by_driver(kernel.source, self._capability)

    def function(self, source: KernelSource) -> tuple[Any, Signature]:
        """Load a kernel into the primary context."""
        if source.key not in self._functions:
            kernel = source.compile()
            with self.primary(), outside_capture():
                module = call("cuModuleLoadData", self._image(kernel))
                function = call("cuModuleGetFunction", module, kernel.signature.name.encode())
                call("cuFuncSetAttribute", function, _SHARED_BYTES, kernel.signature.shared_bytes)
            self._functions[source.key] = function, kernel.signature
        return self._functions[source.key]

    def context_free_kernel(self, source: KernelSource) -> Any:
        """Load a kernel that the driver launches in the context of the stream, or the thread's for stream 0."""
        if source.key not in self._context_free:
            kernel = source.compile()
            with outside_capture():
                library = call("cuLibraryLoadData", self._image(kernel), [], [], 0, [], [], 0)
                handle = call("cuLibraryGetKernel", library, kernel.signature.name.encode())
                call("cuKernelSetAttribute", _SHARED_BYTES, kernel.signature.shared_bytes, handle, self._handle)
            self._context_free[source.key] = handle
        return self._context_free[source.key]

    def resident_groups(self, kernel: KernelSource) -> int:
        function, signature = self.function(kernel)
        with self.primary():
            if signature.cluster > 1:  # A cluster lies within one group of SMs, and those differ in size.
                config = launch_config(signature, signature.cluster, overlapping=False)
                return int(call("cuOccupancyMaxActiveClusters", function, config)) * signature.cluster
            each = call(
                "cuOccupancyMaxActiveBlocksPerMultiprocessor", function, signature.threads, signature.shared_bytes
            )
        return int(each) * self.chip.compute_units

    def binder(self, kernels: Mapping[str, KernelSource], launches: Launches) -> Binder:
        return CudaBinder(self, kernels, launches)

    def bind(self, kernels: Mapping[str, KernelSource], launches: Launches) -> Executable:
        binder = self.binder(kernels, launches)
        return binder.bind(numbers_of(launches, binder))

    @contextmanager
    def allocation(self, size: int) -> Iterator[int]:
        with self.current():
            address = call("cuMemAlloc", max(size, 1))
            try:
                yield int(address)
            finally:
                cu.cuMemFree(address)  # Unchecked: after a fault it fails too, and would hide the first error.

    def upload(self, address: int, host_address: int, size: int) -> None:
        with self.current():
            call("cuMemcpyHtoD", address, host_address, size)

    def download(self, host_address: int, address: int, size: int) -> None:
        with self.current():
            call("cuMemcpyDtoH", host_address, address, size)

    def synchronize(self) -> None:
        with self.current():
            call("cuCtxSynchronize")

    @contextmanager
    def stream(self) -> Iterator[Stream]:
        with self.current(), ExitStack() as stack:
            stream = CudaStream(stack)
            with self.workspaces.owning(stream.handle):
                try:
                    yield stream
                finally:
                    cu.cuStreamSynchronize(stream.handle)  # Unchecked, like the freeing that follows.

    def holding(self, arrays: Mapping[str, Array], written: Sequence[str]) -> AbstractContextManager[dict[str, int]]:
        return staged(self, arrays, written)

    def zero(self, address: int, size: int, stream: int) -> None:
        with self.current():
            call("cuMemsetD8Async", address, 0, size, stream)

    def write(self, address: int, data: Array) -> None:
        with self.current():
            call("cuMemcpyHtoD", address, data.tobytes(), data.nbytes)
            call("cuCtxSynchronize")


_device = functools.cache(CudaDevice)
